//! A receiver that falls asleep on a sender that has stopped fencing still gets every message.

use std::time::Duration;

use btl::{Event, Node, Peer, Tag};
use btl_sm::Sm;

const TAG: Tag = Tag::new(0);
const PATIENCE: Duration = Duration::from_secs(60);
/// More messages in a row than a sender fences for.
const BURST: usize = 1100;

/// Two nodes that have each sent the other a message.
fn pair() -> [(Node, Peer); 2] {
    let nodes = [(); 2].map(|()| Node::builder().with(Sm).open().unwrap());
    let mut addresses = Vec::from_iter(nodes.iter().map(|node| node.address().clone()));
    let mut ends = nodes.map(|mut node| {
        let peer = node.add_procs(&[addresses.pop().unwrap()]).unwrap()[0];
        node.send(peer, TAG, &[]).unwrap();
        (node, peer)
    });
    let mut missing = 2;
    while missing > 0 {
        for (node, _) in &mut ends {
            missing -= receive(node, Duration::from_millis(1));
        }
    }
    ends
}

fn receive(node: &mut Node, timeout: Duration) -> usize {
    let mut messages = 0;
    let count = |event: Event<'_>| messages += usize::from(matches!(event, Event::Message(_)));
    node.wait(timeout, count).unwrap();
    messages
}

/// How many messages a receiver finds that parked after `burst` of them, when one more comes with
/// no bell.
fn found_without_a_bell(burst: usize, timeout: Duration) -> usize {
    let [(mut sender, receiver_peer), (mut receiver, sender_peer)] = pair();
    for _ in 0..burst {
        sender.send(receiver_peer, TAG, &[]).unwrap();
        assert_eq!(receive(&mut receiver, Duration::ZERO), 1);
    }
    // The answer frees the mailbox, in which a scope leaves a frame and rings only at its end.
    receiver.send(sender_peer, TAG, &[]).unwrap();
    assert_eq!(receive(&mut sender, Duration::ZERO), 1);
    while !receiver.arm() {
        receive(&mut receiver, Duration::ZERO);
    }
    let found = sender.batch(|sender| {
        sender.send_owned(receiver_peer, TAG, vec![1]).unwrap();
        receive(&mut receiver, timeout)
    });
    assert_eq!(found + receive(&mut receiver, Duration::ZERO), 1);
    found
}

#[test]
fn a_frame_for_which_no_bell_was_rung_is_found() {
    assert_eq!(found_without_a_bell(1, Duration::from_millis(20)), 0);
    assert_eq!(found_without_a_bell(BURST, PATIENCE), 1);
}
