//! Whole jobs over TCP.

use std::process::Command;

use btl_tests::{Run, harness_path, in_private_network};

/// Runs its arguments as two ranks, each in a network namespace of its own, joined by a cable.
const TWO_HOSTS: &str = r#"
    export PATH="$PATH:/usr/sbin:/sbin" BTL_SIZE=2 BTL_ROOT=10.0.0.1:7000 BTL_KEY=two-hosts
    ip link add name eth0 type veth peer name eth1
    ip address add 10.0.0.1/24 dev eth0
    ip link set eth0 up
    BTL_RANK=1 unshare --net sh -ec '
        nsenter --net=/proc/$PPID/ns/net ip link set eth1 netns $$
        ip address add 10.0.0.2/24 dev eth1
        ip link set eth1 up
        exec timeout 120 "$@"' sh "$@" &
    BTL_RANK=0 timeout 120 "$@"
    wait $!
"#;

#[test]
fn ping_pong_between_two_network_namespaces() {
    let mut job = Command::new("sh");
    job.args(["-ec", TWO_HOSTS, "sh"]).arg(harness_path());
    // Without --btl, the choice of tcp over sm is part of the test.
    job.args("pingpong --sizes 0,8,4k,1m --seconds 0.05 --verify --json".split(' '));
    job.env("BTL_TCP_IF_INCLUDE", "");
    let rows = in_private_network(&job).run().success().rows_of("latency");
    assert_eq!(rows.len(), 4);
    assert!(rows.iter().all(|row| row["btl"] == "tcp"), "{rows:?}");
}

#[test]
fn sixty_four_ranks_connect_all_to_all_with_a_backlog_of_one() {
    let mut job = Command::new("sh");
    let script = r#"timeout 150 "$@"; nstat -asz TcpExtListenOverflows >&2"#;
    job.args(["-ec", script, "sh"]).arg(harness_path());
    // Before it ends, each rank swaps a tally with every other.
    job.args("stress --btl tcp -n 64 --seconds 1 --mix small --json".split(' '));
    job.args(["--param", "btl.listen_backlog=1"]);
    let job = in_private_network(&job).run().success();
    let row = &job.rows_of("stress")[0];
    assert!(row["messages"].as_u64().unwrap() >= 64 * 63, "{row}");
    for fault in ["lost", "corrupt", "reordered"] {
        assert_eq!(row[fault], 0, "{row}");
    }
    let (_, count) = job.stderr.split_once("TcpExtListenOverflows").unwrap();
    assert_ne!(
        count.split_whitespace().next(),
        Some("0"),
        "no call was dropped"
    );
}
