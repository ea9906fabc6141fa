//! Peers that are gone, and peers that only seem to be.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use crate::network::{Host, isolated};
use crate::rank::{MIB, Rank, deliver, exchange, for_a_while, turn, until};

const TIMEOUT: Duration = Duration::from_secs(3);
const IMPATIENT: &[(&str, &str)] = &[("btl.peer_timeout", "3s")];

#[test]
fn a_cut_link_is_reported_whatever_is_in_flight_while_other_peers_go_on() {
    isolated(|| {
        let (here, there) = Host::pair();
        let elsewhere = Host::new();
        here.wire(&elsewhere, "eth1", ["10.0.1.1/24", "10.0.1.2/24"]);
        let mut a = Rank::on(&here, IMPATIENT);
        let mut survivor = Rank::on(&elsewhere, IMPATIENT);
        let with_survivor = a.meet(&mut survivor);
        let mut cut_off = [(); 4].map(|()| Rank::on(&there, IMPATIENT));
        let [idle, unacknowledged, window_shut, mid_fetch] = cut_off.each_mut().map(|rank| {
            let peers = a.meet(rank);
            exchange(&mut a, rank, peers);
            peers.0
        });
        a.fill(window_shut);
        a.send_owned(window_shut, MIB);
        a.send_owned(mid_fetch, 64 * MIB);
        until(|| {
            turn([&mut a, &mut cut_off[3]]);
            cut_off[3].counter("bytes_received.eth0") > MIB as u64
        });

        there.run("ip link set eth0 down");
        let cut = Instant::now();
        a.send_owned(unacknowledged, MIB);
        let mut waiting = vec![idle, unacknowledged, window_shut, mid_fetch];
        until(|| {
            exchange(&mut a, &mut survivor, with_survivor);
            std::thread::sleep(Duration::from_millis(5));
            for peer in waiting.extract_if(.., |peer| a.log(*peer).lost.is_some()) {
                eprintln!("{peer} lost after {:?}", cut.elapsed());
            }
            waiting.is_empty()
        });
        assert!(cut.elapsed() < 5 * TIMEOUT, "the default applied");
        for peer in [idle, unacknowledged, window_shut, mid_fetch] {
            a.assert_lost(peer, &["stopped answering", "btl.peer_timeout"]);
            let log = a.log(peer);
            assert_eq!((log.in_flight, log.failed), (0, usize::from(peer != idle)));
        }
        exchange(&mut a, &mut survivor, with_survivor);

        // A node that only sleeps in `wait` learns of it too, and a restarted peer is welcome.
        let mut lost = false;
        let heard = |event: btl::Event<'_>| lost |= matches!(event, btl::Event::Lost { .. });
        cut_off[0].node.wait(None, heard).unwrap();
        assert!(lost);
        there.run("ip link set eth0 up");
        here.run("ip neighbour flush dev eth0");
        let mut restarted = Rank::on(&there, IMPATIENT);
        let peers = a.meet(&mut restarted);
        exchange(&mut a, &mut restarted, peers);
    });
}

#[test]
fn a_paused_peer_is_not_lost_even_with_its_window_shut_or_before_its_first_connection() {
    isolated(|| {
        let (here, there) = Host::pair();
        let params = [IMPATIENT, &[("btl.connect_timeout", "1s")]].concat();
        let mut a = Rank::on(&here, &params);
        let [mut idle, mut full, mut both_full, mut new] =
            [(); 4].map(|()| Rank::on(&there, &params));
        // This one probes far more seldom than the other would like.
        let mut patient = Rank::on(&there, &[]);
        let mut paused = [&mut idle, &mut full, &mut both_full, &mut patient, &mut new];
        let peers = paused.each_mut().map(|rank| a.meet(rank));
        for (rank, &peers) in paused.iter_mut().zip(&peers).take(4) {
            exchange(&mut a, rank, peers);
        }
        let itself = a.add_itself();
        a.send_owned(itself, MIB);
        paused[2].fill(peers[2].1);
        for (peer, _) in &peers[1..] {
            a.fill(*peer);
        }
        // The kernel's probes of a shut window are 3.2 s apart by then, and then 6.4 s.
        for_a_while(4 * TIMEOUT, || {
            a.step();
            std::thread::sleep(Duration::from_millis(10));
        });
        assert!(a.log(itself).received == 1 && a.log(itself).lost.is_none());
        for (rank, peers) in paused.into_iter().zip(peers) {
            deliver(&mut a, rank, peers);
            exchange(&mut a, rank, peers);
        }
    });
}

#[test]
fn what_was_sent_just_before_closing_arrives_though_input_was_left_unread() {
    let mut a = Rank::on_loopback(&[("btl.close_timeout", "60s")]);
    let mut b = Rank::on_loopback(&[]);
    let (to_b, to_a) = a.meet(&mut b);
    exchange(&mut a, &mut b, (to_b, to_a));
    a.fill(to_b);
    let sent = a.log(to_b).sent;
    let closing = std::thread::spawn(move || a.node.close());
    until(|| {
        // Each of these may make the closed end answer with a reset.
        let _ = b.node.send(to_a, btl::Tag::new(0), b"unread");
        turn([&mut b]);
        matches!(b.node.route(to_a).unwrap().status, btl::Status::Ended(_))
    });
    closing.join().unwrap().unwrap();
    assert_eq!(b.log(to_a).received, sent);
    assert!(b.log(to_a).lost.is_none());
}

#[test]
fn strangers_go_unnoticed() {
    let params = [("btl.max_pending_handshakes", "8")];
    let (mut a, mut b) = (Rank::on_loopback(&params), Rank::on_loopback(&params));
    let peers = a.meet(&mut b);
    let mut lingering = Vec::new();
    for iteration in 0..60 {
        let mut stranger = TcpStream::connect((Ipv4Addr::LOCALHOST, b.port("tcp"))).unwrap();
        match iteration % 3 {
            0 => drop(stranger),
            1 => lingering.push(stranger),
            _ => stranger.write_all(&[iteration; 500]).unwrap(),
        }
        if iteration >= 40 {
            exchange(&mut a, &mut b, peers);
        }
    }
    assert_eq!(a.warnings() + &b.warnings(), "");
}
