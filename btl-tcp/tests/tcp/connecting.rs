//! First contact between hosts.

use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use btl::Node;
use btl::transport::{Component, Context, Exclusivity, Module, OpenError};
use btl_tcp::Tcp;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::network::{Host, isolated};
use crate::rank::{MIB, Rank, deliver, exchange, turn, until};

const REFUSE: &str = "meta l4proto tcp reject with tcp reset";

#[test]
fn hosts_talk_over_ipv4_and_over_ipv6() {
    isolated(|| {
        for addresses in [["10.0.0.1/24", "10.0.0.2/24"], ["fd00::1/64", "fd00::2/64"]] {
            let (here, there) = (Host::new(), Host::new());
            here.wire(&there, "eth0", addresses);
            let (mut a, mut b) = (Rank::on(&here, &[]), Rank::on(&there, &[]));
            let peers = a.meet(&mut b);
            for len in [0, 8, 4096, 3 * MIB] {
                a.send_owned(peers.0, len);
                b.send_owned(peers.1, len);
            }
            deliver(&mut a, &mut b, peers);
            assert!(a.counter("bytes_sent.eth0") > 3 * MIB as u64);
        }
    });
}

#[test]
fn a_listener_that_appears_late_is_reached() {
    isolated(|| {
        let (here, there) = Host::pair();
        for rule in [REFUSE, "meta l4proto tcp drop"] {
            let params = [("btl.connect_attempt_timeout", "50ms")];
            let (mut a, mut b) = (Rank::on(&here, &params), Rank::on(&there, &params));
            let peers = a.meet(&mut b);
            there.filter(rule);
            assert!(a.send(peers.0, 8));
            until(|| {
                turn([&mut a, &mut b]);
                a.counter("retries") >= 6
            });
            assert_eq!(b.log(peers.1).received, 0);
            there.stop_filtering();
            deliver(&mut a, &mut b, peers);
        }
    });
}

#[test]
fn a_listener_that_never_appears_is_named_with_the_remedy() {
    isolated(|| {
        for (rule, why) in [(REFUSE, "refused"), ("meta l4proto tcp drop", "timed out")] {
            let (here, there) = Host::pair();
            let mut a = Rank::on(&here, &[("btl.connect_timeout", "1s")]);
            let mut b = Rank::on(&there, &[]);
            let (to_b, _) = a.meet(&mut b);
            there.filter(rule);
            a.send_owned(to_b, 8);
            let took = until(|| {
                turn([&mut a]);
                a.log(to_b).lost.is_some()
            });
            eprintln!("given up after {took:?}");
            assert!(took < Duration::from_secs(20), "the default applied");
            let address = format!("10.0.0.2:{}", b.port("tcp"));
            a.assert_lost(to_b, &[&address, why, "attempts", "btl.listen_backlog"]);
            assert_eq!(a.log(to_b).failed, 1);
        }
    });
}

#[test]
fn a_bridge_address_that_both_hosts_have_and_one_that_leads_elsewhere_are_passed_over() {
    isolated(|| {
        let (here, there) = Host::pair();
        let bridge = |name, address| {
            format!(
                "ip link add name {name} type bridge; ip address add {address} dev {name}; ip link set {name} up"
            )
        };
        here.run(&bridge("docker0", "172.17.0.1/16"));
        there.run(&bridge("docker0", "172.17.0.1/16"));
        // The peer's second bridge has an address that, seen from here, is a container's.
        there.run(&bridge("docker1", "172.18.0.2/16"));
        let container = Host::new();
        here.wire(&container, "docker1", ["172.18.0.1/16", "172.18.0.2/16"]);

        let mut a = Rank::on(&here, &[]);
        let mut b = Rank::on(&there, &[("tcp.if_include", "docker*,eth0")]);
        let [own, elsewhere] = [&here, &container].map(|host| {
            host.enter();
            let silent = TcpListener::bind((Ipv4Addr::UNSPECIFIED, b.port("tcp"))).ok()?;
            silent.set_nonblocking(true).ok().map(|()| silent)
        });
        let peers = a.meet(&mut b);
        assert!(a.send(peers.0, 8));
        deliver(&mut a, &mut b, peers);
        assert!(a.counter("bytes_sent.eth0") > 0);
        assert!(elsewhere.unwrap().accept().is_ok());
        // It is missing only if both nodes happen to have one port number.
        assert!(own.is_none_or(|own| own.accept().is_err()));
    });
}

#[test]
fn hosts_that_share_no_network_say_so_at_once() {
    isolated(|| {
        let (here, there) = Host::pair();
        let mut a = Rank::on(&here, &[]);
        let mut b = Rank::on(&there, &[("tcp.if_include", "lo")]);
        let (to_b, _) = a.meet(&mut b);
        let error = a.node.connect(to_b).unwrap_err().to_string();
        assert!(
            error.contains("127.0.0.1") && error.contains("if_include"),
            "{error}"
        );
    });
}

/// Runs `step` while the process can open no descriptor, and answers the limit that it was under.
fn out_of_descriptors(step: impl FnOnce()) -> String {
    let usual = getrlimit(Resource::Nofile);
    let current = Some(64);
    setrlimit(Resource::Nofile, Rlimit { current, ..usual }).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    step();
    drop(hoard);
    setrlimit(Resource::Nofile, usual).unwrap();
    "limit of 64 open files".into()
}

#[test]
fn running_out_of_descriptors_names_the_limit_on_both_sides_and_spares_the_connected() {
    isolated(|| {
        let host = Host::new();
        let [mut full, mut old, mut callee, mut caller] = [(); 4].map(|()| Rank::on(&host, &[]));
        let with_old = full.meet(&mut old);
        // One way only: the spare socket of crossing calls would free a descriptor later.
        assert!(full.send(with_old.0, 8));
        deliver(&mut full, &mut old, with_old);
        let (to_callee, _) = full.meet(&mut callee);
        let (to_caller, to_full) = full.meet(&mut caller);

        assert!(caller.send(to_full, 8));
        caller.step();
        let limit = out_of_descriptors(|| {
            assert!(full.send(to_callee, 8));
            until(|| {
                turn([&mut full, &mut caller]);
                let logs = [
                    full.log(to_callee),
                    full.log(to_caller),
                    caller.log(to_full),
                ];
                logs.iter().all(|log| log.lost.is_some())
            });
            exchange(&mut full, &mut old, with_old);
            until(|| !full.step() && full.node.arm());
        });
        full.assert_lost(to_callee, &[&limit, "ulimit -n"]);
        full.assert_lost(to_caller, &[&limit, "ulimit -n"]);
        caller.assert_lost(to_full, &["limit on open files", "ulimit -n"]);
        assert!(full.warnings().contains(&limit));
    });
}

/// A second transport that nodes prefer, on a port of its own.
struct Preferred;

impl Component for Preferred {
    fn name(&self) -> &'static str {
        "preferred"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::FABRIC
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        Tcp.open(context)
    }
}

#[test]
fn tcp_takes_over_from_a_transport_that_cannot_connect() {
    isolated(|| {
        let (here, there) = Host::pair();
        let [mut a, mut b] = [&here, &there].map(|host| {
            let builder = Node::builder().with(Preferred);
            Rank::open(Some(host), builder, &[("btl.connect_attempts", "3")])
        });
        there.filter(&format!("tcp dport {} {REFUSE}", b.port("preferred")));
        let peers = a.meet(&mut b);
        assert_eq!(a.node.route(peers.0).unwrap().transport, Some("preferred"));
        for len in [8, MIB, 0, 70_000] {
            a.send_owned(peers.0, len);
        }
        deliver(&mut a, &mut b, peers);
        assert_eq!(a.node.route(peers.0).unwrap().transport, Some("tcp"));
        assert_eq!(b.node.route(peers.1).unwrap().transport, Some("tcp"));
        assert!(a.warnings().contains("It uses tcp"), "{}", a.warnings());
    });
}
