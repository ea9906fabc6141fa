//! Hosts that are not what they seem.

use crate::{carried, scenario};

/// Gives each rank the boot id, the namespace numbers and the process id of the other.
const CLONES: &str = r#"two_hosts; touch /run/net /run/pid
    wrapper=(unshare --pid --fork --mount-proc sh -ec '
        mkdir -p /run/proc$BTL_RANK; mount --rbind /proc /run/proc$BTL_RANK; mount -t tmpfs clone /proc
        mkdir -p /proc/thread-self/ns; ln -s /run/net /run/pid /proc/thread-self/ns
        ln -s /run/proc$BTL_RANK/self /run/proc$BTL_RANK/sys /proc; exec "$@"' sh)
"#;

#[test]
fn machines_from_one_snapshot_talk() {
    let job = r#"rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"; finish"#;
    let run = carried(scenario(&[CLONES, job].concat())).says("same boot id");
    assert!(!run.stderr.contains("has ended"), "{run}");
}

#[test]
fn a_client_reaches_a_server_from_the_same_snapshot() {
    let service = r#"BTL_RANK=a on a "${wrapper[@]}" env -u BTL_RANK "$HARNESS" serve --listen 0.0.0.0:7000 >&2 &
        BTL_RANK=b on b "${wrapper[@]}" env -u BTL_RANK "$HARNESS" "${pingpong[@]}" --connect 10.0.0.1:7000 --json"#;
    carried(scenario(&[CLONES, service].concat()));
}

/// The rendezvous takes a network that the nodes may not use, so nothing marks the right address.
#[test]
fn the_one_useful_address_among_dozens_is_found() {
    carried(scenario(
        r#"two_hosts; export BTL_TCP_IF_EXCLUDE=eth0
        for host in a:1 b:2; do
          for n in {1..60}; do
            echo "link add pod$n up type veth peer name end$n"; echo "link set end$n up"
            echo "address add 10.$n.${host#*:}.1/24 dev pod$n"
          done | ip -n ${host%:*} -batch -
          ip -n ${host%:*} route add default dev pod1
        done
        cable a eth1 b eth1; address a eth1 10.200.0.1/24; address b eth1 10.200.0.2/24
        rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"; finish"#,
    ));
}

#[test]
fn the_address_of_the_rendezvous_is_found_among_hundreds() {
    carried(scenario(
        r#"hosts a b; cable a eth0 b eth0
        for host in a:1 b:2; do
          for n in {1..250}; do echo "address add 10.9.${host#*:}.$n/32 dev eth0"; done | ip -n ${host%:*} -batch -
          address ${host%:*} eth0 10.0.0.${host#*:}/24
        done
        rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"; finish"#,
    ));
}

/// The manual's recipe for Docker: two containers at 172.17.0.2, on hosts that publish their ports.
#[test]
fn containers_with_one_address_talk_through_port_mapping() {
    let docker = r#"two_hosts; hosts a1 b1
        for host in a b; do
          cable $host docker0 ${host}1 eth0; address $host docker0 172.17.0.1/16
          address ${host}1 eth0 172.17.0.2/16; ip -n ${host}1 route add default via 172.17.0.1
          on $host sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
          on $host nft 'table ip nat {
            chain in { type nat hook prerouting priority -100; iif eth0 meta l4proto tcp dnat to 172.17.0.2 : tcp dport map {
              31000 : 7000, 31001 : 7001, 31002 : 7002 }; }
            chain out { type nat hook postrouting priority 100; oif eth0 masquerade; }; }'
        done
        ROOT=10.0.0.1:31000; export BTL_BOOTSTRAP_LISTEN=0.0.0.0:7000 BTL_LISTEN_PORT_MIN=7001 BTL_LISTEN_PORT_RANGE=2
    "#;
    let job = |a, b| {
        scenario(&format!(
            r#"{docker} BTL_ADVERTISE={a} rank a1 0 "${{pingpong[@]}}"
            BTL_ADVERTISE={b} rank b1 1 "${{pingpong[@]}}"; finish"#
        ))
    };
    let run = carried(job("10.0.0.1:31001", "10.0.0.2:31001"));
    assert_eq!(run.stderr, "");
    let doctor =
        format!("{docker} BTL_ADVERTISE=10.0.0.1:31001 rank a1 0 doctor; rank b 1 doctor; finish");
    assert_eq!(
        scenario(&doctor).success().rows_of("pair")[0]["rails"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    job("", "").exits(1).says("behind NAT set btl.advertise");
}

#[test]
fn hosts_with_only_link_local_addresses_talk() {
    let link = r#"hosts a b; cable a idle a idler; cable b idle b idler; cable a eth0 b eth0
        address a eth0 fe80::1/64; ROOT='[fe80::1%eth0]:7000'
    "#;
    let job = r#"rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"; finish"#;
    carried(scenario(&[link, job].concat()));
    let service = r#"on a "$HARNESS" serve --listen "$ROOT" >&2 &
        on b "$HARNESS" "${pingpong[@]}" --connect "$ROOT" --json"#;
    carried(scenario(&[link, service].concat()));
}

/// A buffer that shrinks after the window has been offered makes the kernel drop what then comes.
#[test]
fn small_socket_buffers_lose_no_segment() {
    for counterpart in ["", "--connect 127.0.0.1:7000"] {
        let run = carried(scenario(&format!(
            r#"ip link set lo up; export BTL_TRANSPORTS=tcp BTL_TCP_RCVBUF=8k BTL_TCP_SNDBUF=64k
            "$HARNESS" serve --listen 127.0.0.1:7000 >/dev/null &
            "$HARNESS" "${{pingpong[@]}}" {counterpart} --json
            nstat -asz TcpExtTCPRcvQDrop | awk '/^Tcp/ {{ print "dropped", $2, "segments" }}' >&2"#
        )));
        run.says("dropped 0 segments");
    }
}

#[test]
fn a_socket_buffer_that_the_kernel_caps_is_named() {
    let script =
        r#"ip link set lo up; BTL_TCP_RCVBUF=1g "$HARNESS" "${pingpong[@]}" --btl tcp --json"#;
    let run = scenario(script);
    // Older kernels show the limit only in the first network namespace.
    let is_shown = scenario("cat /proc/sys/net/core/rmem_max").status.success();
    assert_eq!(carried(run).stderr.contains("net.core.rmem_max"), is_shown);
}
