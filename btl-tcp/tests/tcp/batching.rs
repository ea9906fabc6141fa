//! What goes out when, and what it costs in system calls.

use std::time::{Duration, Instant};

use btl::{Node, Tag};

use crate::rank::{MIB, Rank, connected, deliver, for_a_while, turn, until};

#[test]
fn a_message_on_an_idle_connection_needs_no_further_call() {
    let (mut a, mut b, (to_b, to_a)) = connected(&[]);
    for len in [0, 8, 5000, 8] {
        std::thread::sleep(Duration::from_millis(1));
        assert!(a.send(to_b, len));
        until(|| {
            turn([&mut b]);
            b.log(to_a).received == a.log(to_b).sent
        });
    }
}

#[test]
fn a_scope_shares_writes_and_outside_one_each_message_has_its_own() {
    let (mut a, _b, (to_b, _)) = connected(&[]);
    let send_all =
        |node: &mut Node| (0..500).for_each(|_| node.send(to_b, Tag::new(9), &[0; 8]).unwrap());
    let before = a.counter("writes");
    a.node.batch(send_all);
    assert_eq!(a.counter("writes") - before, 1);
    send_all(&mut a.node);
    assert_eq!(a.counter("writes") - before, 501);
}

#[test]
fn idle_peers_are_not_read_and_seldom_polled() {
    let (mut a, _b, _) = connected(&[]);
    until(|| {
        let reads = a.counter("reads");
        a.step();
        a.counter("reads") == reads
    });
    let (reads, polls, start) = (a.counter("reads"), a.counter("polls"), Instant::now());
    for _ in 0..200_000 {
        a.step();
    }
    assert_eq!(a.counter("reads"), reads);
    assert!(a.counter("polls") - polls < 100 + start.elapsed().as_micros() as u64 / 10);
}

#[test]
fn sizes_round_every_threshold_arrive_in_order_both_ways_at_once() {
    let tiny = [
        ("tcp.eager_limit", "300"),
        ("tcp.fetch_from", "2000"),
        ("tcp.chunk_size", "3000"),
        ("tcp.batch_size", "1"),
        ("tcp.unsent_limit", "4k"),
        ("tcp.sndbuf", "4k"),
    ];
    let kib = [2, 8, 32, 64, 128, 192, 256, 512, 1024].map(|kib| kib << 10);
    let cases = [(&[][..], &kib[..]), (&tiny, &[300, 600, 2000, 3000, 6000])];
    for (params, thresholds) in cases {
        let (mut a, mut b, peers) = connected(params);
        // Some thresholds count the record's header of 8 bytes.
        let sizes = thresholds
            .iter()
            .flat_map(|&at| [at - 9, at - 8, at - 7, at - 1, at, at + 1]);
        for len in sizes {
            for (rank, peer) in [(&mut a, peers.0), (&mut b, peers.1)] {
                assert!(rank.send(peer, len));
                rank.send_owned(peer, len);
                rank.send_owned(peer, 1);
            }
            deliver(&mut a, &mut b, peers);
        }
    }
}

#[test]
fn a_long_message_does_not_hold_up_the_answers_to_the_other_direction() {
    let (mut a, mut b, peers) = connected(&[]);
    a.send_owned(peers.0, 128 * MIB);
    until(|| {
        turn([&mut a, &mut b]);
        b.counter("bytes_received.lo") > MIB as u64
    });
    // Its request and its acknowledgement both travel beside the long message.
    b.send_owned(peers.1, MIB);
    until(|| {
        turn([&mut a, &mut b]);
        b.log(peers.1).in_flight == 0
    });
    assert!(b.counter("bytes_received.lo") < 96 * MIB as u64);
    deliver(&mut a, &mut b, peers);
}

#[test]
fn many_peers_at_once_are_all_served() {
    let mut hub = Rank::on_loopback(&[]);
    let mut spokes: Vec<_> = (0..12).map(|_| Rank::on_loopback(&[])).collect();
    let peers: Vec<_> = spokes.iter_mut().map(|spoke| hub.meet(spoke)).collect();
    let mut random = fastrand::Rng::with_seed(7);
    for_a_while(Duration::from_millis(500), || {
        for (spoke, &(to_spoke, to_hub)) in spokes.iter_mut().zip(&peers) {
            let len = random.usize(..200_000) >> random.u8(..16);
            spoke.send(to_hub, len);
            hub.send(to_spoke, len);
            spoke.step();
        }
        hub.step();
    });
    for (spoke, &peers) in spokes.iter_mut().zip(&peers) {
        deliver(&mut hub, spoke, peers);
        assert!(hub.log(peers.0).received > 0);
    }
}
