//! Servers and clients as processes: the harness, the example and the churn.

use std::process::Command;

use btl_tests::{Run, Running, build_folder, harness, harness_path, in_private_network};
use rustix::process::Signal;

use crate::checks::KEY;

/// Starts a server, and gives the address that it prints.
fn start(mut server: Command) -> (Running, String) {
    let mut server = server.env("BTL_KEY", KEY).start();
    server.await_output("\n", 1);
    let address = server
        .stdout()
        .trim()
        .rsplit(' ')
        .next()
        .unwrap()
        .to_owned();
    (server, address)
}

fn measure(address: &str, arguments: &str) -> Command {
    let mut client = harness(&format!("{arguments} --connect {address} --json"));
    client.env("BTL_KEY", KEY);
    client
}

#[test]
fn the_harness_serves_every_handle_to_every_handle() {
    for serves in ["node", "shared", "async"] {
        let (mut server, address) = start(harness(&format!(
            "serve --listen 127.0.0.1:0 --api {serves}"
        )));
        // One that is stopped in mid-run holds up no other.
        let mut paused = measure(&address, "stream --sizes 1m --seconds 100").start();
        server.await_output("has joined", 1);
        paused.signal(Signal::STOP);
        let runs = [
            ("pingpong", "node", "sm"),
            ("pingpong", "shared", "tcp"),
            ("pingpong", "async", "sm"),
            ("stream", "node", "tcp"),
            ("stream", "shared", "sm"),
            ("stream", "async", "tcp"),
            ("stream --op put", "node", "sm"),
            ("stream --op get", "node", "tcp"),
        ];
        let clients = runs.map(|(command, api, transport)| {
            let rest = "--sizes 0,8,20k,300k --seconds 0.01 --verify";
            measure(
                &address,
                &format!("{command} --api {api} --btl {transport} {rest}"),
            )
            .start()
        });
        for (client, (_, api, transport)) in clients.into_iter().zip(runs) {
            let rows = client.finish().success().rows();
            let is_right = |row: &serde_json::Value| row["api"] == api && row["btl"] == transport;
            assert!(rows.len() >= 4 && rows.iter().all(is_right), "{rows:?}");
        }
        drop(paused);
        server.await_output("lost peer", 1);
        server.signal(Signal::TERM);
        server.finish().success();
    }
}

#[test]
fn the_harness_measures_the_handles_between_ranks() {
    for command in ["pingpong --api shared", "stream --api async"] {
        let run = harness(&format!(
            "{command} --sizes 8,300k --seconds 0.01 --verify --json"
        ))
        .run();
        assert!(command.ends_with(run.success().rows()[1]["api"].as_str().unwrap()));
    }
}

#[test]
fn the_harness_needs_the_right_key() {
    let (_server, address) = start(harness("serve --listen 127.0.0.1:0"));
    let run = measure(&address, "pingpong")
        .env("BTL_KEY", "another")
        .run();
    run.exits(1).says("wrong key").says("BTL_KEY");
    for mut command in [
        measure(&address, "stream"),
        harness("serve --listen 127.0.0.1:0"),
    ] {
        command
            .env_remove("BTL_KEY")
            .run()
            .exits(2)
            .says("set BTL_KEY");
        command
            .env("BTL_KEY", "")
            .run()
            .exits(2)
            .says("set BTL_KEY");
    }
    measure("nonsense", "pingpong")
        .run()
        .exits(2)
        .says("HOST:PORT");
}

/// The server's firewall lets in nothing but its port, and the client's nothing at all.
const TWO_HOSTS: &str = r#"
    export PATH="$PATH:/usr/sbin:/sbin"
    wall() {
        echo "table inet wall { chain input { type filter hook input priority 0; policy drop;
            ct state established accept; meta l4proto icmpv6 accept; $1 }; }"
    }
    ip link add name eth0 type veth peer name eth1
    ip address add 10.0.0.1/24 dev eth0
    ip address add fd00::1/64 dev eth0 nodad
    ip link set eth0 up
    wall 'tcp dport 7000 accept;' | nft -f -
    timeout 120 "$1" serve --listen '[::]:7000' >&2 &
    trap "kill $!" EXIT
    WALL=$(wall) unshare --net sh -ec '
        nsenter --net=/proc/$PPID/ns/net ip link set eth1 netns $$
        ip address add 10.0.0.2/24 dev eth1
        ip address add fd00::2/64 dev eth1 nodad
        ip link set eth1 up
        echo "$WALL" | nft -f -
        for host in 10.0.0.1 "[fd00::1]"; do timeout 120 "$@" --connect "$host:7000"; done' sh "$@"
"#;

#[test]
fn a_client_in_another_network_namespace_needs_only_the_servers_port() {
    let mut hosts = Command::new("sh");
    hosts.args(["-ec", TWO_HOSTS, "sh"]).arg(harness_path());
    hosts.args("pingpong --sizes 8,1m --seconds 0.05 --verify --json".split(' '));
    hosts.env("BTL_TCP_IF_INCLUDE", "").env("BTL_KEY", KEY);
    let run = in_private_network(&hosts).run().success();
    let rows = run.says("10.0.0.2:").says("[fd00::2]:").rows();
    assert!(
        rows.len() == 4 && rows.iter().all(|row| row["btl"] == "tcp"),
        "{rows:?}"
    );
}

/// In a user namespace a client has another id for the same user, and can claim any.
#[test]
fn a_client_of_another_user_gets_shared_memory_only_if_the_server_allows_it() {
    let own = rustix::process::geteuid().as_raw();
    let other = |command: Command, claims: u32| {
        let mut outer = Command::new("setpriv");
        if own == 0 {
            let options = "--reuid=60598 --regid=60598 --clear-groups --inh-caps=+dac_read_search \
                           --ambient-caps=+dac_read_search";
            outer.args(options.split_whitespace());
        }
        // The capability does not reach into the namespace, so the program is passed open.
        outer
            .args(["sh", "-c", r#"exec 3<"$0"; exec unshare "$@""#])
            .arg(command.get_program());
        outer
            .arg(format!("--map-user={claims}"))
            .arg("/proc/self/fd/3");
        outer
            .args(command.get_args())
            .env("BTL_KEY", KEY)
            .run()
            .success()
            .rows()[0]["btl"]
            .clone()
    };
    for (allows, gets) in [(false, "tcp"), (true, "sm")] {
        let serve = format!("serve --listen 127.0.0.1:0 --param sm.allow_other_users={allows}");
        let (_server, address) = start(harness(&serve));
        let client = || measure(&address, "pingpong --sizes 8 --seconds 0.01 --verify");
        assert_eq!(other(client(), own + 1), gets);
        // Only root can start one that really is another user's, and claims to be the server's.
        assert_eq!(other(client(), own), if own == 0 { gets } else { "sm" });
    }
}

#[test]
fn ten_thousand_clients_leave_nothing_behind() {
    let run = Command::new(build_folder().join("btl-churn"))
        .args(["sm,tcp", "10000"])
        .run();
    let run = run.success();
    assert!(run.stdout.contains("after 10000 clients"), "{run}");
}

#[cfg(feature = "tokio")]
#[test]
fn the_blob_cache_keeps_its_budget_when_clients_cancel_and_die() {
    let folder = std::env::temp_dir().join(format!("btl-blobs-{}", std::process::id()));
    std::fs::create_dir(&folder).unwrap();
    let value: Vec<u8> = (0..24u32 << 20).map(|at| (at % 251) as u8).collect();
    std::fs::write(folder.join("in"), &value).unwrap();
    for transport in ["sm", "tcp"] {
        let cache = |arguments: String| {
            let mut command = Command::new(build_folder().join("examples/blob_cache"));
            command.args(arguments.split(' ')).current_dir(&folder);
            command.env("BTL_KEY", KEY).env("BTL_TRANSPORTS", transport);
            command
        };
        // It has room for one value, so a reservation that was never given back would hang the next.
        let (_server, address) = start(cache("127.0.0.1:0 serve 32m".into()));
        let ask = |request: &str| cache(format!("{address} {request}"));
        for (request, pause) in ["put a in", "get a out"].repeat(6).into_iter().zip(0..) {
            let mut victim = ask(request).start();
            victim.await_output("connected", 1);
            std::thread::sleep(std::time::Duration::from_millis(pause));
        }
        for request in ["put a in 1", "put b in", "get b out 1"] {
            ask(request).run().success();
        }
        assert!(std::fs::read(folder.join("out")).unwrap() == value);
        ask("get a out").run().exits(1).says("no such value");
    }
    std::fs::remove_dir_all(folder).unwrap();
}
