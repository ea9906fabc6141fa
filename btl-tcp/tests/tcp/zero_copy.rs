//! Long messages whose pages the socket holds.

use btl::{Bytes, Event};

use crate::network::{Host, isolated};
use crate::rank::{MIB, Rank, connected, deliver, turn, until};

fn by_reference(mut a: Rank, mut b: Rank) -> u64 {
    let peers = a.meet(&mut b);
    a.send_owned(peers.0, 8 * MIB + 1);
    deliver(&mut a, &mut b, peers);
    a.counter("zero_copy_bytes")
}

/// Drives this rank alone until it has had such an event.
fn drive_until(rank: &mut Rank, is_awaited: impl Fn(Event<'_>) -> bool) {
    let mut seen = false;
    until(|| {
        rank.node
            .progress(|event| seen |= is_awaited(event))
            .unwrap();
        seen
    });
}

#[test]
fn pages_are_lent_unless_that_is_turned_off() {
    let pair = |params| by_reference(Rank::on_loopback(params), Rank::on_loopback(params));
    assert!(pair(&[]) > 4 * MIB as u64);
    assert_eq!(pair(&[("tcp.zero_copy", "false")]), 0);
}

#[test]
fn a_message_of_one_mib_is_lent_by_default() {
    let (mut a, mut b, peers) = connected(&[]);
    a.send_owned(peers.0, MIB);
    deliver(&mut a, &mut b, peers);
    assert!(a.counter("zero_copy_bytes") > 0);
}

#[test]
fn pages_are_not_lent_where_their_return_could_go_unseen() {
    isolated(|| {
        let (here, there) = Host::pair();
        assert_eq!(by_reference(Rank::on(&here, &[]), Rank::on(&there, &[])), 0);
    });
}

#[test]
fn a_message_that_is_given_up_stays_unchanged_until_the_paused_peer_is_done_with_it() {
    let params = &[
        ("tcp.fetch_from", "1"),
        ("tcp.eager_limit", "1k"),
        ("btl.peer_timeout", "3s"),
    ];
    let (mut a, mut b, peers) = connected(params);

    // It is short enough to fit in the receiver's socket.
    let data = Bytes::from(vec![1; 40_000]);
    a.send_bytes(peers.0, data.clone());
    a.node.progress(|_| {}).unwrap();
    drive_until(&mut b, |event| matches!(event, Event::Incoming(_)));
    until(|| {
        turn([&mut a]);
        a.counter("zero_copy_bytes") == 40_000
    });
    assert!(a.node.del_procs(&[peers.0]).is_err());
    until(|| {
        turn([&mut a]);
        a.log(peers.0).failed == 1
    });
    assert!(!data.is_unique(), "the caller could change it");

    drop(b);
    until(|| {
        turn([&mut a]);
        data.is_unique()
    });
}

#[test]
fn a_message_is_let_go_when_its_answer_comes_along_with_a_goodbye() {
    let params = &[
        ("tcp.fetch_from", "1"),
        ("tcp.eager_limit", "1k"),
        ("btl.close_timeout", "2s"),
    ];
    let (mut a, mut b, peers) = connected(params);

    let data = Bytes::from(vec![1; 40_000]);
    a.send_bytes(peers.0, data.clone());
    until(|| {
        b.node.progress(|_| {}).unwrap();
        turn([&mut a]);
        a.counter("zero_copy_bytes") == 40_000
    });
    drive_until(&mut b, |event| matches!(event, Event::Message(_)));
    b.node.begin_del_procs(&[peers.1]).unwrap();
    // One call queues the goodbye, and the next writes it.
    for _ in 0..2 {
        b.node.progress(|_| {}).unwrap();
    }

    drive_until(&mut a, |event| matches!(event, Event::Left(_)));
    assert!(data.is_unique());
}
