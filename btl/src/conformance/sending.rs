//! What has been sent arrives while its sender computes.

use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, pattern};

/// Two members of which the first calls nothing from here on, unless the check does.
fn with_a_busy_sender(factory: Factory<'_>, limit: &str) -> Cluster {
    let receiver = factory().param("btl.inbox_limit", limit);
    let mut cluster = Cluster::connected([factory(), receiver]);
    cluster[0].busy = true;
    cluster
}

pub fn short_messages_need_no_further_call(factory: Factory<'_>) {
    let mut cluster = with_a_busy_sender(factory, "1m");
    // A transport may give room back in steps, so only half of what it once had is certain.
    let (node, peer) = cluster.pair(0, 1);
    let mut sent = 0;
    while sent < 40
        && node
            .wait_sent(peer, Duration::ZERO, |_| {})
            .expect("wait_sent")
    {
        node.send(peer, TAG, b"probe").expect("send");
        sent += 1;
    }
    cluster[0].busy = false;
    (0..sent).for_each(|_| drop(cluster.expect(1, 0, b"probe")));
    cluster.ping(0, 1);
    cluster[0].busy = true;

    let last = usize::saturating_sub(sent / 2, 1);
    for _ in 0..10 {
        (0..last).for_each(|seed| cluster.send(0, 1, &pattern(seed, 8)));
        cluster.send_owned(0, 1, pattern(last, 8));
        (0..=last).for_each(|seed| drop(cluster.expect(1, 0, &pattern(seed, 8))));
    }
}

pub fn a_sender_that_never_polls_finds_its_credit(factory: Factory<'_>) {
    let mut cluster = with_a_busy_sender(factory, "8k");
    // Its look for credit comes across these, and must keep them for its handler.
    let unread = [5, 200, 20].map(|len| pattern(0, len));
    unread.iter().for_each(|data| cluster.send(1, 0, data));
    for seed in 0..200 {
        cluster.send(0, 1, &pattern(seed, 200));
        cluster.expect(1, 0, &pattern(seed, 200));
    }
    cluster[0].busy = false;
    unread
        .iter()
        .for_each(|data| drop(cluster.expect(0, 1, data)));
}

pub fn a_batching_scope_sends_everything_when_it_ends(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    (1..3).for_each(|rank| cluster.ping(0, rank));
    cluster[0].busy = true;
    let peers = cluster[0].peers.clone();
    for pass in 0..20 {
        cluster[0].node().batch(|node| {
            for (seed, to) in [1, 1, 2, 1, 2, 2].into_iter().enumerate() {
                let data = pattern(pass + seed, 8);
                node.batch(|node| node.send(peers[to], TAG, &data))
                    .expect("send");
            }
        });
        for (seed, at) in [1, 1, 2, 1, 2, 2].into_iter().enumerate() {
            cluster.expect(at, 0, &pattern(pass + seed, 8));
        }
    }
}

pub fn wait_sent_leaves_nothing_behind(factory: Factory<'_>) {
    // The first pass starts with no connection.
    let mut cluster = Cluster::new(factory, 2);
    let peer = cluster[0].peers[1];
    for len in [100, 3 << 20] {
        let node = cluster.in_thread(0, |mut node| {
            node.send(peer, TAG, &pattern(0, len)).expect("send");
            node.send_owned(peer, TAG, pattern(1, len)).expect("send");
            assert!(node.wait_sent(peer, PATIENCE, |_| {}).expect("wait_sent"));
            node
        });
        cluster[0].give_node(node);
        cluster[0].busy = true;
        (0..2).for_each(|seed| drop(cluster.expect(1, 0, &pattern(seed, len))));
    }

    cluster[1].busy = true;
    let node = cluster[0].node();
    node.send_owned(peer, TAG, vec![0; 32 << 20]).expect("send");
    let soon = Duration::from_millis(20);
    assert!(!node.wait_sent(peer, soon, |_| {}).expect("wait_sent"));
    cluster[1].kill();
    assert!(cluster[0].node().wait_sent(peer, PATIENCE, |_| {}).is_err());
}

pub fn a_message_in_two_parts_leaves_at_once_or_not_at_all(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    let (node, peer) = cluster.pair(0, 1);
    assert!(!node.send_now(peer, TAG, [b"not ", b"connected"]));
    node.send(peer, TAG, b"first").expect("send");
    assert!(!node.is_sent(peer).expect("is_sent"));
    cluster.expect(1, 0, b"first");

    let eager_limit = match cluster[0].node().route(peer).expect("route").status {
        crate::Status::Connected { eager_limit, .. } => eager_limit,
        status => panic!("{status:?}"),
    };
    let too_long = pattern(0, eager_limit);
    assert!(!cluster[0].node().send_now(peer, TAG, [b"!", &too_long]));
    for (first, len) in [
        (0, 0),
        (14, 14),
        (14, 22),
        (0, 25),
        (14, 200),
        (33, eager_limit),
    ] {
        cluster.ping(0, 1);
        cluster[0].busy = true;
        let whole = pattern(len, len);
        // Until there is no room, and what was accepted then needs nothing more of the sender.
        let send =
            |_: &usize| (cluster[0].node()).send_now(peer, TAG, whole.split_at(first).into());
        let sent = (0..300).take_while(send).count();
        (0..sent).for_each(|_| drop(cluster.expect(1, 0, &whole)));
        cluster[0].busy = false;
    }
    cluster.ping(0, 1);
}
