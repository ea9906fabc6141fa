# shellcheck shell=bash
# Made-up hosts for the scripts of these tests, which run in namespaces of their own.
set -eu
PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs private /run
echo '127.0.0.1 localhost' >/run/hosts
echo 'hosts: files' >/run/nsswitch.conf
mount --bind /run/hosts /etc/hosts
mount --bind /run/nsswitch.conf /etc/nsswitch.conf
unset BTL_TCP_IF_INCLUDE
export BTL_KEY=networks BTL_TRANSPORTS=^openib

hosts() {
  for name; do
    ip netns add "$name"
    on "$name" sh -c 'echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; ip link set lo up'
  done
}

on() { ip netns exec "$@"; }

# cable HOST INTERFACE HOST INTERFACE [MTU]
cable() {
  ip link add name "$2" netns "$1" mtu "${5:-1500}" type veth peer name "$4" netns "$3" mtu "${5:-1500}"
  ip -n "$1" link set "$2" up
  ip -n "$3" link set "$4" up
  until [[ $(ip -n "$1" link show "$2") == *'state UP'* && $(ip -n "$3" link show "$4") == *'state UP'* ]]; do
    sleep 0.05
  done
}

# address HOST INTERFACE ADDRESS
address() { ip -n "$1" address add "$3" dev "$2"; }

# Hosts a and b, at 10.0.0.1 and 10.0.0.2.
two_hosts() {
  hosts a b
  cable a eth0 b eth0
  address a eth0 10.0.0.1/24
  address b eth0 10.0.0.2/24
}

# switch NAME MTU HOST...: joins the hosts' eth0, at 10.0.0.1 and on.
switch() {
  local number=0 host
  hosts "$1"
  ip -n "$1" link add br0 up type bridge
  for host in "${@:3}"; do
    cable "$host" eth0 "$1" "to-$host" "$2"
    ip -n "$1" link set "to-$host" master br0
    address "$host" eth0 "10.0.0.$((++number))/24"
  done
}

# rank HOST RANK ARGUMENT...: starts the harness as a rank of $SIZE, which meet at $ROOT.
ranks=()
rank() {
  BTL_SIZE=${SIZE:-2} BTL_RANK=$2 BTL_ROOT=${ROOT:-10.0.0.1:7000} \
    on "$1" "${wrapper[@]}" timeout 100 "$HARNESS" "${@:3}" --json &
  ranks+=($!)
}
wrapper=()
pingpong=(pingpong --sizes "8,1m" --seconds 0.02 --verify)

# Ends the script with the highest status of a rank.
finish() {
  local worst=0 status
  for pid in "${ranks[@]}"; do
    wait "$pid" && status=0 || status=$?
    ((status <= worst)) || worst=$status
  done
  exit "$worst"
}

# Waits until a rank has written this to standard error.
said() { until grep -q "$1" "/proc/$$/fd/2"; do sleep 0.1; done; }
