//! Faulty networks, as `doctor` and a running job report them.

use serde_json::Value;

use crate::scenario;

/// Three hosts at MTU 9000. The switch's port to `b` carries only 1500.
const NARROW_PORT: &str = "hosts a b c; switch s 9000 a b c; ip -n s link set to-b mtu 1500
    for host in a b c; do ip -n $host link set eth0 gso_max_segs 1; done
";
const SYMPTOM: &str = "short messages pass and long ones do not";

fn error(row: &Value) -> &str {
    row["error"].as_str().unwrap_or_default()
}

#[test]
fn doctor_finds_the_mtu_and_goes_on_to_the_other_pairs() {
    let job = "SIZE=3; doctor=(doctor --timeout 3)
        rank a 0 ${doctor[@]}; rank b 1 ${doctor[@]}; rank c 2 ${doctor[@]}; finish";
    let run = scenario(&[NARROW_PORT, job].concat()).exits(1);
    let [a_b, a_c, b_c] = &run.rows_of("pair")[..] else {
        panic!("{run}");
    };
    assert!(a_c["btl"] == "tcp" && a_c["error"].is_null(), "{run}");
    for pair in [a_b, b_c] {
        assert!(
            error(pair).contains(SYMPTOM) && error(pair).contains("MTU"),
            "{run}"
        );
        // IP, TCP and the frame take about 60 of the 1500 bytes.
        assert!(
            (1400..1460).contains(&pair["largest"].as_u64().unwrap()),
            "{run}"
        );
    }
}

#[test]
fn both_ranks_of_a_running_job_point_at_the_mtu() {
    // In the second, each host's own device refuses long packets.
    let narrow_ports = format!("{NARROW_PORT} ip -n s link set to-a mtu 1500\n");
    let networks = [NARROW_PORT, &narrow_ports];
    // In the first only one rank has a long message on its way, and in the second both have.
    let commands = [
        "pingpong --sizes 8,64k --seconds 0.02",
        "stress --mix large --seconds 60",
    ];
    for (network, command) in networks
        .into_iter()
        .flat_map(|it| commands.map(|run| (it, run)))
    {
        let job = format!(
            "export BTL_PEER_TIMEOUT=6s BTL_CLOSE_TIMEOUT=1s; rank a 0 {command}; rank b 1 {command}; finish"
        );
        let run = scenario(&[network, &job].concat()).exits(1);
        for peer in ["peer 0", "peer 1"] {
            let blames = |line: &str| line.contains(peer) && line.contains(SYMPTOM);
            assert!(run.stderr.lines().any(blames), "{run}");
        }
    }
}

#[test]
fn doctor_names_each_dead_rail() {
    let run = scenario(
        "two_hosts
        for n in 1 2 3; do cable a eth$n b eth$n 9000; address a eth$n 10.$n.0.1/24; address b eth$n 10.$n.0.2/24; done
        on b nft 'table inet test { chain in { type filter hook input priority 0;
          iif eth2 drop; iif eth3 meta length > 1500 drop; }; }'
        rank a 0 doctor; rank b 1 doctor; finish",
    );
    let run = run.exits(1);
    let pair = &run.rows_of("pair")[0];
    let rails = pair["rails"].as_array().unwrap().iter();
    let mut rails =
        Vec::from_iter(rails.map(|it| (it["name"].as_str().unwrap(), error(it).is_empty())));
    rails.sort_unstable();
    let expected = [
        ("eth0", true),
        ("eth1", true),
        ("eth2", false),
        ("eth3", false),
    ];
    assert!(rails == expected && pair["error"].is_null(), "{run}");
}

#[test]
fn doctor_reports_a_pair_that_cannot_connect_among_those_that_can() {
    let run = scenario(
        "hosts a b c; switch s 1500 a b c; SIZE=3; export BTL_CONNECT_TIMEOUT=1s
        ip -n b route add unreachable 10.0.0.3; ip -n c route add unreachable 10.0.0.2
        rank a 0 doctor; rank b 1 doctor; rank c 2 doctor; finish",
    );
    let run = run.exits(1);
    let pairs = run.rows_of("pair");
    assert!(
        pairs
            .iter()
            .map(|it| it["btl"] == "tcp")
            .eq([true, true, false]),
        "{run}"
    );
    assert!(error(&pairs[2]).contains("no route to host"), "{run}");
}

#[test]
fn doctor_says_which_rank_of_a_pair_cannot_call() {
    for (walled, said) in [
        ("a", "rank 1 cannot call rank 0"),
        ("b", "rank 0 cannot call rank 1"),
    ] {
        let run = scenario(&format!(
            "two_hosts; export BTL_CONNECT_TIMEOUT=1s
            on {walled} nft 'table inet test {{ chain in {{ type filter hook input priority 0;
              tcp dport != 7000 tcp flags == syn drop; }}; }}'
            rank a 0 doctor; rank b 1 doctor; finish"
        ));
        let run = run.exits(1);
        assert!(error(&run.rows_of("pair")[0]).starts_with(said), "{run}");
    }
}
