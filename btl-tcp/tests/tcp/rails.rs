//! Two hosts with two cables between them.

use btl::Peer;

use crate::network::{Host, isolated};
use crate::rank::{MIB, Rank, deliver, exchange, turn, until};

fn twice_wired() -> (Host, Host) {
    let (here, there) = Host::pair();
    here.wire(&there, "eth1", ["10.0.1.1/24", "10.0.1.2/24"]);
    (here, there)
}

/// Two ranks that have sent long messages over both cables.
fn striping(here: &Host, there: &Host, params: &[(&str, &str)]) -> (Rank, Rank, (Peer, Peer)) {
    let (mut a, mut b) = (Rank::on(here, params), Rank::on(there, params));
    let peers = a.meet(&mut b);
    until(|| {
        a.send_owned(peers.0, MIB);
        deliver(&mut a, &mut b, peers);
        sent(&a).iter().all(|&bytes| bytes > 0)
    });
    (a, b, peers)
}

fn sent(rank: &Rank) -> [u64; 2] {
    ["eth0", "eth1"].map(|name| rank.counter(&format!("bytes_sent.{name}")))
}

#[test]
fn long_messages_cross_both_in_both_directions_and_keep_their_order() {
    isolated(|| {
        let (here, there) = twice_wired();
        let (mut a, mut b, peers) = striping(&here, &there, &[]);
        for len in [8 * MIB + 1, 5, MIB, MIB, 0, 8 * MIB - 1] {
            a.send_owned(peers.0, len);
            b.send_owned(peers.1, len);
        }
        deliver(&mut a, &mut b, peers);
        eprintln!("sent on eth0 and eth1: {:?}, {:?}", sent(&a), sent(&b));
        assert!(
            [sent(&a), sent(&b)]
                .as_flattened()
                .iter()
                .all(|&bytes| bytes > 100_000)
        );
    });
}

#[test]
fn the_faster_cable_carries_more() {
    isolated(|| {
        let (here, there) = twice_wired();
        here.run("tc qdisc add dev eth0 root tbf rate 40mbit burst 32k latency 20ms");
        here.run("tc qdisc add dev eth1 root tbf rate 160mbit burst 32k latency 20ms");
        let (mut a, mut b, peers) = striping(&here, &there, &[]);
        let before = sent(&a);
        for _ in 0..6 {
            a.send_owned(peers.0, 8 * MIB);
        }
        deliver(&mut a, &mut b, peers);
        let [slow, fast] = [0, 1].map(|rail| sent(&a)[rail] - before[rail]);
        eprintln!("{slow} bytes at 40 Mbit/s, {fast} at 160");
        assert!(slow > MIB as u64 && fast > slow * 3 / 2);
    });
}

#[test]
fn one_rail_can_be_asked_for() {
    isolated(|| {
        let (here, there) = twice_wired();
        for params in [("tcp.max_rails", "1"), ("tcp.if_exclude", "10.0.1.0/24")] {
            let (mut a, mut b) = (Rank::on(&here, &[params]), Rank::on(&there, &[params]));
            let peers = a.meet(&mut b);
            for _ in 0..20 {
                a.send_owned(peers.0, MIB);
                deliver(&mut a, &mut b, peers);
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
            assert!(sent(&a).contains(&0));
        }
    });
}

#[test]
fn an_idle_rail_that_is_cut_costs_only_a_warning() {
    isolated(|| {
        let (here, there) = twice_wired();
        let params = [("btl.peer_timeout", "3s"), ("tcp.if_include", "eth0,eth1")];
        let (mut a, mut b, peers) = striping(&here, &there, &params);
        exchange(&mut a, &mut b, peers);
        there.run("ip link set eth1 down");
        until(|| {
            turn([&mut a, &mut b]);
            [&a, &b]
                .iter()
                .all(|rank| rank.warnings().contains("over eth1"))
        });
        a.send_owned(peers.0, 4 * MIB);
        deliver(&mut a, &mut b, peers);
    });
}
