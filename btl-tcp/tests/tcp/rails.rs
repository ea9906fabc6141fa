//! Two hosts with two cables between them.

use std::time::{Duration, Instant};

use btl::{Buffer, Bytes, Peer, Tag};

use crate::network::{Host, isolated, pretend_separate_kernels};
use crate::rank::{MIB, Rank, deliver, exchange, for_a_while, pattern, turn, until};

/// Makes `eth0` the first connection, and `eth1` the spare rail.
const IN_ORDER: (&str, &str) = ("tcp.if_include", "eth0,eth1");
/// Longer than a rail may deliver nothing.
const PAST_THE_LIMIT: Duration = Duration::from_secs(4);
/// Well below the 21 s of silence that lose a connection under the default `btl.peer_timeout`.
const SOON: Duration = Duration::from_secs(15);
/// More than a probe and the handshake.
const SOME_CHUNKS: u64 = 100_000;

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
        sent(&a).iter().all(|&bytes| bytes > SOME_CHUNKS)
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
                std::thread::sleep(Duration::from_millis(2));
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

type Case = Box<dyn FnOnce(&Host, &Host) + Send>;

/// Runs the cases at once, each between hosts of its own, since they spend their time waiting.
fn side_by_side(cases: Vec<(String, Case)>) {
    std::thread::scope(|threads| {
        for (name, case) in cases {
            let run = || {
                let (here, there) = twice_wired();
                case(&here, &there);
            };
            let thread = std::thread::Builder::new().name(name);
            thread.spawn_scoped(threads, run).unwrap();
        }
    });
}

fn case(name: &str, body: impl FnOnce(&Host, &Host) + Send + 'static) -> (String, Case) {
    (name.to_owned(), Box::new(body))
}

fn shape(host: &Host, interface: &str, rate: &str) {
    host.run(&format!(
        "tc qdisc replace dev {interface} root tbf rate {rate} burst 4k limit 500k"
    ));
}

/// Two striping ranks whose spare rail is the faster, so that every long message uses it.
fn relying_on_the_spare(here: &Host, there: &Host) -> (Rank, Rank, (Peer, Peer)) {
    for host in [here, there] {
        shape(host, "eth0", "40mbit");
        shape(host, "eth1", "80mbit");
    }
    striping(here, there, &[IN_ORDER])
}

#[derive(Clone, Copy, Debug)]
enum Cut {
    LinkDown,
    /// In one direction only.
    PacketsDropped,
    /// As on a path with too small an MTU. Acknowledgements and keepalive probes still pass.
    LongPacketsDropped,
    Reset,
}

impl Cut {
    fn apply(self, host: &Host) {
        match self {
            Self::LinkDown => host.run("ip link set eth1 down"),
            Self::PacketsDropped => host.filter("iifname eth1 drop"),
            Self::LongPacketsDropped => host.filter("iifname eth1 meta length gt 1000 drop"),
            Self::Reset => host.filter("iifname eth1 meta l4proto tcp reject with tcp reset"),
        }
    }
}

#[track_caller]
fn await_warnings(a: &mut Rank, b: &mut Rank, saying: &str) {
    until(|| {
        turn([a, b]);
        a.warnings().contains(saying) && b.warnings().contains(saying)
    });
}

fn cut_in_mid_transfer(here: &Host, there: &Host, both_ways: bool, cut: impl FnOnce()) {
    let (mut a, mut b, peers) = relying_on_the_spare(here, there);
    let before = b.counter("bytes_received.eth1");
    for len in [2 * MIB + 1, 5, MIB] {
        a.send_owned(peers.0, len);
        if both_ways {
            b.send_owned(peers.1, len);
        }
    }
    until(|| {
        turn([&mut a, &mut b]);
        b.counter("bytes_received.eth1") > before + SOME_CHUNKS
    });
    cut();
    let start = Instant::now();
    deliver(&mut a, &mut b, peers);
    // A rail that loses only acknowledgements may have delivered all that it took so far.
    until(|| {
        a.send_owned(peers.0, MIB);
        deliver(&mut a, &mut b, peers);
        !a.warnings().is_empty()
    });
    await_warnings(&mut a, &mut b, "over eth1 has failed");
    assert!(start.elapsed() < SOON);
    b.send_owned(peers.1, MIB / 4);
    deliver(&mut a, &mut b, peers);
}

/// All that the socket holds arrives, and the rest of the chunk waits in the sender's process.
fn acknowledgements_lost_with_a_full_socket(here: &Host, there: &Host) {
    shape(here, "eth0", "40mbit");
    here.run("ip route replace 10.0.1.0/24 dev eth1 initcwnd 100 congctl reno");
    let (mut a, mut b, peers) = striping(here, there, &[IN_ORDER, ("tcp.sndbuf", "8k")]);
    Cut::PacketsDropped.apply(here);
    a.send_owned(peers.0, 2 * MIB);
    let start = Instant::now();
    deliver(&mut a, &mut b, peers);
    await_warnings(&mut a, &mut b, "over eth1 has failed");
    assert!(start.elapsed() < SOON);
}

#[test]
fn a_rail_that_is_cut_in_mid_transfer_loses_no_byte() {
    isolated(|| {
        let mut cases = Vec::new();
        let mut add = |cut: Cut, at_sender, both_ways| {
            let name = format!("{cut:?}, at the sender: {at_sender}, both ways: {both_ways}");
            cases.push(case(&name, move |here, there| {
                let host = if at_sender { here } else { there };
                cut_in_mid_transfer(here, there, both_ways, || cut.apply(host));
            }));
        };
        for cut in [Cut::LinkDown, Cut::PacketsDropped, Cut::Reset] {
            add(cut, true, false);
            add(cut, false, false);
            add(cut, false, true);
        }
        add(Cut::LongPacketsDropped, false, false);
        cases.push(case(
            "full socket",
            acknowledgements_lost_with_a_full_socket,
        ));
        side_by_side(cases);
    });
}

fn zero_copy_after_an_idle_failure(here: &Host, there: &Host) {
    pretend_separate_kernels();
    let (mut a, mut b, peers) = relying_on_the_spare(here, there);
    Cut::LinkDown.apply(here);
    let nth = a.log(peers.0).sent;
    let data = Bytes::from(pattern(nth, MIB));
    a.send_bytes(peers.0, data.clone());
    a.send_bytes(
        peers.0,
        Buffer::register(pattern(nth + 1, MIB)).into_bytes(),
    );
    let start = Instant::now();
    deliver(&mut a, &mut b, peers);
    await_warnings(&mut a, &mut b, "over eth1 has failed");
    assert!(start.elapsed() < SOON);
    assert!(data.is_unique());
    assert!(a.counter("zero_copy_bytes") > MIB as u64);
}

fn borrowed_memory_after_an_idle_failure(here: &Host, there: &Host) {
    pretend_separate_kernels();
    let (mut a, mut b, peers) = relying_on_the_spare(here, there);
    let spliced = a.counter("zero_copy_bytes");
    Cut::PacketsDropped.apply(there);
    let (data, mut landing) = (pattern(0, 2 * MIB), vec![0; 2 * MIB]);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let sent = a
                .node
                .scope(SOON, |it| it.send(peers.0, Tag::new(0), &data));
            sent.unwrap();
        });
        let received = b
            .node
            .scope(SOON, |it| it.receive(peers.1, Tag::new(0), &mut landing));
        received.unwrap();
    });
    assert!(landing == data && a.counter("zero_copy_bytes") == spliced);
    await_warnings(&mut a, &mut b, "over eth1 has failed");

    landing.fill(0);
    there.stop_filtering();
    exchange(&mut a, &mut b, peers);
    assert!(landing.iter().all(|&byte| byte == 0));
}

/// Long messages arrive, though only the probe ever goes onto the spare rail.
fn left_out(here: &Host, there: &Host, cut: Cut, is_done: fn([bool; 2]) -> bool) {
    cut.apply(there);
    let params = [IN_ORDER, ("btl.connect_timeout", "1s")];
    let (mut a, mut b) = (Rank::on(here, &params), Rank::on(there, &params));
    let peers = a.meet(&mut b);
    let took = until(|| {
        a.send_owned(peers.0, MIB / 2);
        b.send_owned(peers.1, MIB / 2);
        deliver(&mut a, &mut b, peers);
        std::thread::sleep(Duration::from_millis(50));
        is_done([&a, &b].map(|rank| rank.warnings().contains("on eth1, but a test")))
    });
    assert!(took < SOON);
    assert!(sent(&a)[1] + sent(&b)[1] < SOME_CHUNKS);
}

#[test]
fn a_rail_that_fails_before_a_transfer_costs_only_a_warning() {
    isolated(|| {
        side_by_side(vec![
            case("zero copy", zero_copy_after_an_idle_failure),
            case("borrowed", borrowed_memory_after_an_idle_failure),
            case("small MTU", |here, there| {
                left_out(here, there, Cut::LongPacketsDropped, |warned| {
                    warned == [true; 2]
                });
            }),
            case("firewall", |here, there| {
                left_out(here, there, Cut::PacketsDropped, |warned| {
                    warned.contains(&true)
                });
            }),
        ]);
    });
}

/// Starts a long message, lets `meanwhile` drive the ranks, and checks that both rails are kept.
fn keeps_its_rails(
    here: &Host,
    there: &Host,
    meanwhile: impl FnOnce(&mut Rank, &mut Rank, (Peer, Peer)),
) {
    shape(here, "eth0", "40mbit");
    shape(here, "eth1", "80mbit");
    // The window shuts soon.
    let (mut a, mut b, peers) = striping(here, there, &[IN_ORDER, ("tcp.rcvbuf", "64k")]);
    let before = sent(&a)[1];
    a.send_owned(peers.0, 3 * MIB);
    until(|| {
        turn([&mut a, &mut b]);
        sent(&a)[1] > before
    });
    meanwhile(&mut a, &mut b, peers);
    assert_eq!(a.log(peers.0).in_flight, 1, "nothing was held up");
    deliver(&mut a, &mut b, peers);
    exchange(&mut a, &mut b, peers);
    assert_eq!(a.warnings() + &b.warnings(), "");
}

#[test]
fn a_paused_peer_and_a_slow_rail_are_not_failures() {
    isolated(|| {
        side_by_side(vec![
            case("paused receiver", |here, there| {
                keeps_its_rails(here, there, |a, _, _| {
                    for_a_while(PAST_THE_LIMIT, || turn([a]))
                });
            }),
            case("paused sender", |here, there| {
                keeps_its_rails(here, there, |_, b, _| {
                    for_a_while(PAST_THE_LIMIT, || turn([b]))
                });
            }),
            // A send that finds no room reads the first connection, and no other.
            case("receiver that only sends", |here, there| {
                keeps_its_rails(here, there, |a, b, (to_b, to_a)| {
                    a.node.throttle(to_b, true).unwrap();
                    for_a_while(PAST_THE_LIMIT, || {
                        b.send(to_a, 30_000);
                        turn([a]);
                    });
                    a.node.throttle(to_b, false).unwrap();
                });
            }),
            case("slow rail", |here, there| {
                // BBR would keep to the low rate long after it is lifted.
                here.run("ip route replace 10.0.1.0/24 dev eth1 congctl reno");
                keeps_its_rails(here, there, |a, b, _| {
                    shape(here, "eth1", "100kbit");
                    for_a_while(PAST_THE_LIMIT, || turn([a, b]));
                    shape(here, "eth1", "80mbit");
                });
            }),
        ]);
    });
}
