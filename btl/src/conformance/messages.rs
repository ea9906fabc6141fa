//! Messages arrive once, whole and in order, at every size.

use super::Factory;
use super::cluster::{Cluster, TAG, pattern};
use crate::{Bytes, Error, Tag};

pub fn every_size_arrives_whole_and_in_order(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    for len in cluster.lengths() {
        // The short message after each must not overtake it.
        cluster.send(0, 1, &pattern(1, len));
        let id = cluster.send_owned(0, 1, pattern(2, len));
        cluster.send(0, 1, b"after");
        cluster.expect(1, 0, &pattern(1, len));
        cluster.expect(1, 0, &pattern(2, len));
        cluster.expect(1, 0, b"after");
        assert!(cluster.success(0, id).buffer.into_vec() == pattern(2, len));
    }
    for tag in [0, 1, 256, u16::MAX].map(Tag::new) {
        for len in cluster.kinds() {
            let data = Bytes::from(vec![0; len]);
            cluster.insist(0, 1, |node, peer| {
                Ok(node.send_owned(peer, tag, data.clone())?)
            });
            cluster.until(|cluster| !cluster[1].heard.messages.is_empty());
            assert_eq!(
                cluster[1].heard.messages.pop_front().map(|m| m.1),
                Some(tag)
            );
        }
    }
}

pub fn mixed_traffic_keeps_its_order(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    let [_, streamed, fetched] = cluster.kinds();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut sent = Vec::new();
    for seed in 0..1500 {
        let from = rng.usize(..3);
        let to = (from + rng.usize(1..3)) % 3;
        let len = match rng.u8(..100) {
            0 => fetched - rng.usize(..2),
            1..6 => rng.usize(streamed..2 * streamed),
            6..30 => rng.usize(..streamed.min(20_000)),
            _ => rng.usize(..200),
        };
        let id = if rng.bool() {
            Some(cluster.send_owned(from, to, pattern(seed, len)))
        } else {
            cluster.send(from, to, &pattern(seed, len));
            None
        };
        sent.push((from, to, seed, len, id));
    }
    for (from, to, seed, len, id) in sent {
        cluster.expect(to, from, &pattern(seed, len));
        if let Some(id) = id {
            cluster.success(from, id);
        }
    }
}

pub fn pieces_arrive_as_one_message(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    let mut rng = fastrand::Rng::with_seed(2);
    for (count, longest) in [
        (0, 1),
        (1, 50),
        (3, 1),
        (5, 20),
        (12_000, 2),
        (12_000, 200),
        (9, 300_000),
    ] {
        let piece = |seed| Bytes::from(pattern(seed, rng.usize(..longest)));
        let pieces: Vec<Bytes> = (0..count).map(piece).collect();
        let id = cluster.insist(0, 1, |node, peer| {
            Ok(node.send_vectored(peer, TAG, pieces.clone())?)
        });
        cluster.expect(1, 0, &pieces.concat());
        assert!(cluster.success(0, id).buffer.into_pieces() == pieces);
    }
}

pub fn long_messages_land_in_the_named_buffer(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    let [_, streamed, fetched] = cluster.kinds();
    let mut buffer = Vec::with_capacity(fetched);
    let place = buffer.as_ptr();
    for (seed, len) in [streamed, fetched, streamed, fetched]
        .into_iter()
        .enumerate()
    {
        cluster[1].heard.landings.push_back(Some(buffer));
        let id = cluster.send_owned(0, 1, pattern(seed, len));
        buffer = cluster.expect(1, 0, &pattern(seed, len));
        assert_eq!(buffer.as_ptr(), place, "the message is in another buffer");
        cluster.success(0, id);
    }
}

pub fn a_refused_message_fails_alone(factory: Factory<'_>) {
    const LIMIT: usize = 6 << 20;
    let receiver = factory()
        .param("btl.message_limit", LIMIT)
        .param("btl.allocation_limit", 0);
    let mut cluster = Cluster::of([factory(), receiver]);
    let [_, streamed, fetched] = cluster.kinds();

    // Both sides hear the same error, the buffers come back, and the next message arrives.
    let refusal = |cluster: &mut Cluster, len, landing: Option<Option<Vec<u8>>>| {
        let had_buffer = matches!(landing, Some(Some(_)));
        cluster[1].heard.landings.extend(landing);
        let id = cluster.send_owned(0, 1, vec![9; len]);
        cluster.ping(0, 1);
        let completion = cluster.completion(0, id);
        assert_eq!(completion.buffer.into_vec().len(), len);
        let (error, buffer) = cluster[1]
            .heard
            .dropped
            .pop()
            .expect("the receiver hears too");
        assert_eq!(buffer.is_some(), had_buffer);
        [
            completion.result.expect_err("the message was refused"),
            error,
        ]
    };
    for len in [streamed, fetched] {
        let expected = len as u64;
        for error in refusal(&mut cluster, len, Some(Some(vec![0; 10]))) {
            assert!(
                matches!(error, Error::BufferTooSmall { len, capacity: 10, .. } if len == expected)
            );
        }
        for declined in [Some(None), None] {
            for error in refusal(&mut cluster, len, declined) {
                assert!(
                    matches!(error, Error::NoBuffer { len, .. } if len == expected),
                    "{error}"
                );
            }
        }
        cluster.send(0, 1, &vec![9; len]);
        cluster.until(|cluster| !cluster[0].heard.refused.is_empty());
        assert!(matches!(
            cluster[0].heard.refused.remove(0),
            Error::NoBuffer { .. }
        ));
        assert!(matches!(
            cluster[1].heard.dropped.remove(0),
            (Error::NoBuffer { .. }, None)
        ));
    }
    for error in refusal(&mut cluster, LIMIT + 1, None) {
        assert!(matches!(error, Error::MessageTooLarge { limit, .. } if limit == LIMIT as u64));
    }

    let (node, peer) = cluster.pair(1, 0);
    let rejected = node
        .send_owned(peer, TAG, vec![0; LIMIT + 1])
        .expect_err("it is too long");
    assert!(matches!(rejected.error, Error::MessageTooLarge { .. }));
    assert_eq!(rejected.buffer.len(), LIMIT + 1);
    cluster.ping(0, 1);
}

/// The handler of every check looks at the alignment. This one makes it hard to keep.
pub fn payloads_are_aligned_whatever_came_before(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory(), factory()]);
    let lengths = || [3, 8, 21, 64, 5, 250, 1, 9].repeat(4);
    for batched in [false, true] {
        let (node, peer) = cluster.pair(0, 1);
        let send_all = |node: &mut crate::Node| {
            for len in lengths() {
                node.send(peer, TAG, &pattern(0, len)).expect("send");
            }
        };
        match batched {
            true => node.batch(send_all),
            false => send_all(node),
        }
        for len in lengths() {
            cluster.expect(1, 0, &pattern(0, len));
        }
    }
}
