#!/usr/bin/env bash
# What each of two guests does for two_guests.rs, which judges the files left in $RXE_OUT.
# RDMA uses 10.77.0.0/24. Bootstrap and the control sockets use 10.77.1.0/24 on the same link,
# so that RDMA alone can be cut.
set -u
harness=$1 me=$RXE_HOST other=$((3 - RXE_HOST)) job=0
ip addr add "10.77.1.$me/24" dev roce0
export BTL_KEY=two-guests BTL_OPENIB_CONTROL_IF_INCLUDE=10.77.1.0/24 BTL_OPENIB_GID_INDEX=1

meet() {
  touch "$RXE_OUT/$1.met.$me"
  until [[ -e $RXE_OUT/$1.met.$other ]]; do sleep 0.1; done
}

# rank NAME RANK SIZE ARGUMENT...
rank() {
  local out=$RXE_OUT/$1.$2
  BTL_RANK=$2 BTL_SIZE=$3 BTL_ROOT=10.77.1.1:$((7000 + job)) \
    timeout 300 nice "$harness" "${@:4}" --btl "${transports:-openib}" --json >"$out.stdout" 2>"$out.stderr"
  echo $? >"$out.status"
}

# pair NAME ARGUMENT...: one rank in each guest.
pair() {
  job=$((job + 1))
  meet "$1"
  rank "$1" $((me - 1)) 2 "${@:2}"
}

# cut NAME COMMAND...: ranks 0 and 1 here and rank 2 there, which COMMAND cuts off.
cut() {
  local stress=(stress -v --seconds 240 --mix "small,large" --param btl.peer_timeout=8s --param btl.close_timeout=1s)
  job=$((job + 1))
  meet "$1"
  if ((me == 1)); then
    rank "$1" 0 3 "${stress[@]}" &
    rank "$1" 1 3 "${stress[@]}" &
  else
    rank "$1" 2 3 "${stress[@]}" &
    until [[ -e $RXE_OUT/$1.2.status ]] || grep -qs 'has heard from every' "$RXE_OUT/$1.2.stderr"; do
      sleep 0.2
    done
    "${@:2}"
  fi
  wait
  meet "$1-over"
}

pingpong=(pingpong --sizes "0,8,4k,256k" --seconds 0.2 --verify)
for method in socket rdmacm; do
  pair "$method" "${pingpong[@]}" --param "openib.cpc_include=$method"
done

# A server in one guest and its clients in the other. The second may not use the network
# of openib's control port.
if ((me == 1)); then
  "$harness" serve --listen 10.77.1.1:7999 --btl openib,tcp >"$RXE_OUT/service.log" 2>&1 &
  meet service
  kill $!
else
  rank service 0 1 "${pingpong[@]}" --connect 10.77.1.1:7999
  BTL_TRANSPORTS=openib,tcp BTL_OPENIB_CONTROL_IF_INCLUDE=10.77.0.0/24 \
    timeout 300 "$harness" "${pingpong[@]}" --connect 10.77.1.1:7999 --json >"$RXE_OUT/service-walled" 2>&1
  meet service
fi

meet loss
tc qdisc add dev roce0 root netem loss 3%
for method in socket rdmacm; do
  pair "$method-lossy" "${pingpong[@]}" --param "openib.cpc_include=$method" --param openib.ib_timeout=13
done
meet loss-over
tc -s qdisc show dev roce0 >"$RXE_OUT/netem.$me"
tc qdisc del dev roce0 root

# filtered NAME RULE ARGUMENT...: a job during which each guest drops what RULE matches.
filtered() {
  nft "table inet test { chain in { type filter hook input priority 0; $2 drop; }; }"
  pair "$1" "${@:3}"
  meet "$1-over"
  nft delete table inet test
}
transports=openib,tcp filtered firewall 'udp dport 4791' doctor
filtered mtu-doctor 'meta length > 1500' doctor --timeout 4
filtered mtu-job 'meta length > 1500' pingpong --sizes 8,4k --seconds 0.1 --param btl.peer_timeout=8s

# Nobody has the gateway's address.
ip route add "10.77.0.$other" via 10.77.1.99
pair address-error pingpong --sizes 8 --param openib.cpc_include=rdmacm --param btl.connect_attempts=2
meet address-error-over
ip route del "10.77.0.$other"

cut rdma-cut ip route add "10.77.0.$other" via 10.77.1.99
((me == 1)) || ip route del "10.77.0.$other"

# As with a pulled cable further along: the ports stay up, and nothing comes back.
cut link-cut tc qdisc add dev roce0 root netem loss 100%
((me == 1)) || tc qdisc del dev roce0 root

# A second rail, which is cut in the middle of long transfers, and is dead when the next job starts.
meet spare
ip link add spare0 link roce0 type macvlan
ip addr add "10.77.2.$me/24" dev spare0
ip link set spare0 up
rdma link add rxe2 type rxe netdev spare0
rails=(--param openib.gid_index=auto --param btl.peer_timeout=8s)
pair spare-cut stress --seconds 6 --mix "large,one-sided" "${rails[@]}" &
if ((me == 2)); then
  until [[ -e $RXE_OUT/spare-cut.1.status ]] || (($(</sys/class/net/spare0/statistics/rx_bytes) > 1000000)); do
    sleep 0.1
  done
  tc qdisc add dev spare0 root netem loss 100%
fi
wait
job=$((job + 1))
pair spare-dead pingpong --sizes "0,8,4k,256k" --seconds 0.6 --verify "${rails[@]}" --param openib.ib_timeout=14
pair spare-doctor doctor "${rails[@]}" --param openib.ib_timeout=14
meet spare-over
rdma link delete rxe2
ip link delete spare0

# Two hosts of a ring of /30 cables: rxe1 leads to a third host. On the first host, the first
# address of rxe0 is on a network that the other is not on; arp_ignore stands in for its VLAN.
ip addr flush dev roce0 scope global
((me == 2)) || ip addr add 192.168.50.1/24 dev roce0
ip addr add "10.77.1.$me/30" dev roce0
echo 2 >/proc/sys/net/ipv4/conf/roce0/arp_ignore
ip link add ring1 type dummy
ip addr add "10.77.1.$((1 + 4 * me))/30" dev ring1
ip link set ring1 mtu 9000 up
rdma link add rxe1 type rxe netdev ring1
pair ring "${pingpong[@]}" -vv --param openib.gid_index=auto
