//! Addresses, routes and names that come after the processes have started.

use crate::{carried, scenario};

#[test]
fn ranks_wait_for_their_addresses_and_say_so() {
    let run = scenario(
        r#"hosts a b; cable a eth0 b eth0
        rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"
        said 'Rank 0 .* to become an address'; said 'Rank 1 .*Network is unreachable'
        address b eth0 10.0.0.2/24; sleep 4
        address a eth0 10.0.0.1/24; finish"#,
    );
    carried(run).says("is waiting for rank 0 at 10.0.0.1:7000");
}

#[test]
fn rank_0_says_which_ranks_it_waits_for() {
    let run = scenario(
        r#"two_hosts; SIZE=3; stress=(stress --seconds 0.05 --mix small)
        rank a 0 "${stress[@]}"; rank b 1 "${stress[@]}"
        said 'waiting for rank 2'; said 'Rank 1 .* yet to reach rank 0'
        rank b 2 "${stress[@]}"; finish"#,
    );
    run.success();
}

/// As the pods of a headless service do in Kubernetes. The name first leads nowhere, then to a host
/// that is gone, and then to another program.
#[test]
fn a_name_resolves_late_and_moves() {
    carried(scenario(
        r#"hosts a b c; switch s 1500 a b c; ROOT=job-0.job:7000
        export BTL_CONNECT_ATTEMPT_TIMEOUT=300ms
        on c perl -MIO::Socket::INET -e '$port = IO::Socket::INET->new(Listen => 9, LocalPort => 7000);
            while ($caller = $port->accept) { print $caller "HTTP/1.1 400 Bad Request\r\n" x 9; warn "called\n"; sleep 1 }' &
        rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"
        sleep 0.5; echo '10.0.0.9 job-0.job' >/run/hosts
        sleep 1; echo '10.0.0.3 job-0.job' >/run/hosts
        said called; echo '10.0.0.1 job-0.job' >/run/hosts; finish"#,
    ));
}

/// Rank 0's host knows its name by another address than rank 1 does.
#[test]
fn a_name_of_rank_0s_host_stands_for_all_its_addresses() {
    for own in ["127.0.1.1", "fd00::1"] {
        carried(scenario(&format!(
            r#"two_hosts; address a eth0 fd00::1/64; echo '{own} node0' >>/run/hosts
            ROOT=node0:7000 rank a 0 "${{pingpong[@]}}"; rank b 1 "${{pingpong[@]}}"; finish"#
        )));
    }
    let local = "two_hosts; export BTL_BOOTSTRAP_TIMEOUT=1s
        ROOT=localhost:7000 rank a 0 pingpong; rank b 1 pingpong; finish";
    scenario(local).exits(1).says("Connection refused");
}

#[test]
fn nodes_wait_for_a_route_between_them() {
    carried(scenario(
        r#"two_hosts; cable a eth1 b eth1; address a eth1 10.1.0.1/24; address b eth1 10.2.0.1/24
        export BTL_TCP_IF_INCLUDE=eth1 BTL_CONNECT_WARNING=1s
        ip -n b route add blackhole 10.1.0.0/24
        rank a 0 "${pingpong[@]}"; rank b 1 "${pingpong[@]}"; sleep 2
        ip -n a route add 10.2.0.0/24 dev eth1; ip -n b route replace 10.1.0.0/24 dev eth1; finish"#,
    ))
    .says("not connected yet (network is unreachable)");
}

#[test]
fn a_client_waits_for_its_address_and_for_the_servers_name() {
    carried(scenario(
        r#"hosts a b; cable a eth0 b eth0; address a eth0 10.0.0.1/24
        on a "$HARNESS" serve --listen 0.0.0.0:7000 >&2 &
        on b "$HARNESS" "${pingpong[@]}" --connect cache:7000 --json & ranks=($!)
        sleep 0.5; echo '10.0.0.1 cache' >>/run/hosts
        said 'waiting for the service at cache:7000'; address b eth0 10.0.0.2/24; finish"#,
    ));
}

/// The budgets are longer than the test waits.
#[test]
fn what_can_never_pass_fails_at_once() {
    let run = |script: &str| {
        let budgets = "export BTL_BOOTSTRAP_TIMEOUT=1000s BTL_CONNECT_TIMEOUT=1000s; two_hosts";
        scenario(&format!("{budgets}\n{script}"))
    };
    run(r#"ROOT='[fe80::1]:7000'; rank b 1 pingpong; finish"#)
        .exits(2)
        .says("needs its interface");
    let no_loopback = "ip -n a address flush dev lo; ip -n a route add default via 10.0.0.2";
    let message = "loopback interface is down or has no address";
    for script in [
        r#"on a "$HARNESS" pingpong"#,
        r#"on a "$HARNESS" pingpong --connect 127.0.0.1:7000"#,
        "ROOT=127.0.0.1:7000; rank a 0 pingpong; finish",
        "ROOT=127.0.0.1:7000; rank a 1 pingpong; finish",
        "rank a 0 pingpong --btl tcp; rank a 1 pingpong --btl tcp; finish",
    ] {
        run(&format!("{no_loopback}; {script}"))
            .exits(1)
            .says(message);
    }
    run(r#""$HARNESS" pingpong"#).exits(1).says(message);
}
