//! Nothing grows without end, and the path of a short message allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use btl::{Access, Builder, Error, Event, Node};
use btl_loopback::Loopback;
use btl_sm::Sm;

use crate::TAG;
use crate::support::{Probe, drive};

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub(crate) fn connected(builder: impl Fn() -> Builder) -> ([Probe; 2], [btl::Peer; 2]) {
    let [mut a, mut b] = [(); 2].map(|()| Probe::new(builder()));
    let peers = [a.add(&b), b.add(&a)];
    a.node.send(peers[0], TAG, b"").unwrap();
    drive([&mut a, &mut b], |[_, b]| !b.messages.is_empty());
    b.messages.clear();
    ([a, b], peers)
}

#[test]
fn short_messages_and_replies_allocate_nothing() {
    for builder in [
        || Node::builder().with(Loopback),
        || Node::builder().with(Sm),
    ] {
        let ([mut a, mut b], [peer, _]) = connected(builder);
        let mut windows = |count: usize| {
            let before = ALLOCATIONS.get();
            for _ in 0..count {
                (0..64).for_each(|_| a.node.send(peer, TAG, &[7; 24]).unwrap());
                let mut replies = 0;
                while replies < 64 {
                    let echo = |event: Event<'_>| {
                        if let Event::Message(message) = event {
                            message.reply(TAG, message.data()).unwrap();
                        }
                    };
                    b.node.progress(echo).unwrap();
                    replies += a.node.progress(|_| {}).unwrap();
                }
            }
            ALLOCATIONS.get() - before
        };
        assert!(windows(500) > 0, "the counter counts nothing");
        assert_eq!(windows(2000), 0);
    }
}

#[test]
fn completions_that_nobody_collects_hold_the_caller() {
    let ([mut a, mut b], [peer, _]) = connected(|| Node::builder().with(Sm));
    let region = b.node.allocate_region(8, Access::ATOMIC).unwrap();
    a.node.fetch_add(peer, &region.key(), 0, 1).unwrap();
    drive([&mut a, &mut b], |_| region.load(0).unwrap() == 1);

    let accepted = (0..1 << 20)
        .take_while(|_| a.node.fetch_add(peer, &region.key(), 0, 1).is_ok())
        .count();
    assert_eq!(accepted, 16_384);
    assert_eq!(region.load(0).unwrap(), 1 + 16_384, "the owner was needed");
    // The same holds for a peer that has no connection yet.
    let unused = Probe::new(Node::builder().with(Sm));
    let unused = a.add(&unused);
    assert!(
        a.node
            .send(unused, TAG, b"")
            .is_err_and(|error| error.is_would_block())
    );
    let mut writable = 0;
    let events = a
        .node
        .progress(|event| writable += u32::from(matches!(event, Event::Writable(_))))
        .unwrap();
    assert_eq!((events, writable), (accepted + 2, 2));
}

#[test]
fn a_blocking_deletion_keeps_other_peers_messages_and_holds_their_flood() {
    let builder = || {
        Node::builder()
            .with(Loopback)
            .param("btl.close_timeout", "1s")
    };
    let ([mut a, mut flooder], [_, to_a]) = connected(builder);
    let stalled = Probe::new(builder());
    let peer = a.add(&stalled);
    a.node.send(peer, TAG, b"never taken").unwrap();

    let deleting = std::thread::spawn(move || {
        assert!(matches!(
            a.node.del_procs(&[peer]),
            Err(Error::CloseTimeout { unsent: 1, .. })
        ));
        a
    });
    let message = |number: usize| [number.to_le_bytes(); 512].concat();
    let mut sent = 0;
    while !deleting.is_finished() {
        match flooder.node.send(to_a, TAG, &message(sent)) {
            Ok(()) => sent += 1,
            Err(_) => drop(flooder.node.wait(Duration::from_millis(5), |_| {})),
        }
    }
    assert!(sent * 4096 < 64 << 20, "{sent} messages were put aside");
    let mut a = deleting.join().unwrap();
    drive([&mut a, &mut flooder], |[a, _]| a.messages.len() == sent);
    assert!(a.messages.into_iter().eq((0..sent).map(message)));
}

#[test]
fn a_node_delivers_to_itself_before_it_closes() {
    let mut node = Node::builder().with(Loopback).open().unwrap();
    let me = node.add_procs(&[node.address().clone()]).unwrap()[0];
    node.send(me, TAG, b"short").unwrap();
    node.send_owned(me, TAG, vec![0; 1 << 20]).unwrap();
    let (mut lengths, mut completions) = (Vec::new(), 0);
    let record = |event: Event<'_>| match event {
        Event::Message(message) => lengths.push(message.data().len()),
        Event::Completed(completion) => completions += usize::from(completion.result.is_ok()),
        _ => {}
    };
    node.close_with(record).unwrap();
    assert_eq!((lengths, completions), (vec![5, 1 << 20], 1));
}

#[test]
fn a_blocking_deletion_loses_no_long_message_of_another_peer() {
    let builder = || {
        let builder = Node::builder()
            .with(Loopback)
            .param("btl.allocation_limit", 0);
        builder.param("btl.close_timeout", "50ms")
    };
    let ([mut a, mut sender], [_, to_a]) = connected(builder);
    let stalled = Probe::new(builder());
    let peer = a.add(&stalled);
    a.node.send(peer, TAG, b"never taken").unwrap();
    sender.node.send(to_a, TAG, &[3; 50_000]).unwrap();
    assert!(a.node.del_procs(&[peer]).is_err());
    drive([&mut a, &mut sender], |[a, _]| a.messages == [[3; 50_000]]);
    assert_eq!(a.node.transports()[0].traffic.abandoned, 1);
}

#[test]
fn a_peer_that_was_deleted_long_ago_can_be_added_again() {
    let builder = || Node::builder().with(Loopback).param("btl.pool_size", "64k");
    let ([mut a, mut b], [to_b, _]) = connected(builder);
    a.node.del_procs(&[to_b]).unwrap();
    for _ in 0..1100 {
        let passing = a.add(&Probe::new(builder()));
        a.node.del_procs(&[passing]).unwrap();
    }
    let to_b = a.add(&b);
    a.node.send(to_b, TAG, b"again").unwrap();
    let rounds = Cell::new(0);
    drive([&mut a, &mut b], |_| {
        rounds.replace(rounds.get() + 1) == 100
    });
    b.add(&a);
    drive([&mut a, &mut b], |[_, b]| b.messages == [b"again"]);
    assert_eq!(b.node.transports()[0].traffic.messages_received, 2);
}
