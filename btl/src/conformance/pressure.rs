//! Queues are bounded, nothing deadlocks, and no wake-up is lost.

use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, pattern};
use crate::{Access, Bytes, Event, Tag};

/// More than any transport's buffers and the node's queue hold together.
const UNBOUNDED: usize = 256 << 20;

/// Sends from member 0 to 1 until there has been no room for a while, and returns how many went.
fn fill(cluster: &mut Cluster, len: usize) -> usize {
    let mut sent = 0;
    loop {
        let (node, peer) = cluster.pair(0, 1);
        let before = sent;
        let error = loop {
            match node.send(peer, TAG, &pattern(sent, len)) {
                Ok(()) => sent += 1,
                Err(error) => break error,
            }
            assert!(sent * len < UNBOUNDED, "the sender is never held");
        };
        assert!(error.is_would_block(), "{error}");
        if sent == before {
            return sent;
        }
        cluster[0].heard.writable.clear();
        cluster.linger(Duration::from_millis(30));
    }
}

fn drain(cluster: &mut Cluster, sent: usize, len: usize) {
    (0..sent).for_each(|seed| drop(cluster.expect(1, 0, &pattern(seed, len))));
    cluster.until(|cluster| !cluster[0].heard.writable.is_empty());
    cluster.ping(0, 1);
}

pub fn a_busy_receiver_holds_the_sender(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    let [_, streamed, _] = cluster.kinds();
    for len in [250, streamed] {
        cluster[1].busy = true;
        let sent = fill(&mut cluster, len);
        cluster[1].busy = false;
        drain(&mut cluster, sent, len);
    }
    let (node, peer) = cluster.pair(0, 1);
    assert!(node.traffic(peer).is_ok_and(|traffic| traffic.stalls >= 2));
}

pub fn throttling_holds_the_sender(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    cluster.ping(0, 1);
    let (node, peer) = cluster.pair(1, 0);
    node.throttle(peer, true).expect("throttle");
    // The throttle is ahead of this message, which also shows that the other way is open.
    cluster.send(1, 0, b"still flows");
    cluster.expect(0, 1, b"still flows");

    let sent = fill(&mut cluster, 250);
    assert_eq!(cluster[1].heard.messages.len(), 0);
    cluster[1].node().throttle(peer, false).expect("throttle");
    drain(&mut cluster, sent, 250);
}

pub fn floods_with_replies_do_not_deadlock(factory: Factory<'_>) {
    const REQUEST: Tag = Tag::new(8);
    const COUNT: usize = 4000;
    let mut cluster = Cluster::new(factory, 2);
    for rank in 0..2 {
        cluster[rank].heard.echo = Some(REQUEST);
    }
    let request = |seed: usize| {
        pattern(
            seed,
            if seed.is_multiple_of(200) {
                100_000
            } else {
                seed % 900
            },
        )
    };
    for seed in 0..COUNT {
        for rank in 0..2 {
            cluster.insist(rank, 1 - rank, |node, peer| {
                node.send(peer, REQUEST, &request(seed))
            });
        }
    }
    cluster.until(|cluster| {
        (0..2).all(|rank| {
            cluster[rank].heard.messages.len() == COUNT + cluster[1 - rank].heard.echoed
        })
    });
    for rank in 0..2 {
        let heard = &cluster[rank].heard;
        assert!(heard.echoed > 0, "no reply was accepted");
        let requests = heard.messages.iter().filter(|(_, tag, _)| *tag == REQUEST);
        assert!(
            requests
                .map(|(.., data)| data.clone())
                .eq((0..COUNT).map(request))
        );
    }
}

pub fn many_senders_share_a_small_pool(factory: Factory<'_>) {
    const SENDERS: usize = 6;
    let len = Cluster::new(factory, 2).kinds()[2];
    // Four messages fill the pool, and each sender has more than that to send.
    let receiver = factory().param("btl.pool_size", 4 * len + 4096);
    let mut cluster = Cluster::of(
        [receiver]
            .into_iter()
            .chain((0..SENDERS).map(|_| factory())),
    );
    let mut sent = Vec::new();
    for seed in 0..SENDERS * 5 {
        let from = 1 + seed % SENDERS;
        sent.push((from, seed, cluster.send_owned(from, 0, pattern(seed, len))));
    }
    for (from, seed, id) in sent {
        cluster.expect(0, from, &pattern(seed, len));
        cluster.success(from, id);
    }
    let pool = cluster[0].node().pool_usage();
    assert_eq!(pool.free, pool.capacity, "an idle pool is not wholly free");
}

pub fn sleepers_are_woken(factory: Factory<'_>) {
    const TRIPS: usize = 400;
    let mut cluster = Cluster::of([(); 2].map(|()| factory().param("btl.spin_time", "0s")));
    let [short, streamed, fetched] = cluster.kinds();
    let length = move |trip: usize| match trip % 100 {
        98 => streamed,
        99 => fetched,
        _ => short,
    };
    let threads = [0, 1].map(|rank| {
        let (peer, mut node) = (cluster[rank].peers[1 - rank], cluster[rank].take_node());
        std::thread::spawn(move || {
            let mut received = 0;
            for trip in 0..TRIPS {
                if rank == 0 {
                    node.send_owned(peer, TAG, vec![1; length(trip)])
                        .expect("send");
                }
                while received == trip {
                    let started = std::time::Instant::now();
                    node.wait(PATIENCE, |event| {
                        received += usize::from(matches!(event, Event::Message(_)));
                    })
                    .expect("wait");
                    assert!(
                        started.elapsed() < PATIENCE,
                        "rank {rank} was not woken in trip {trip}"
                    );
                }
                if rank == 1 {
                    node.send_owned(peer, TAG, vec![2; length(trip)])
                        .expect("send");
                }
            }
            node.close().expect("close");
        })
    });
    for thread in threads {
        thread.join().expect("both sides finish");
    }
}

pub fn the_receiver_enforces_its_limit_in_bytes(factory: Factory<'_>) {
    const LIMIT: usize = 64 << 10;
    let sender = factory().param("btl.queue_limit", "16k");
    let mut cluster = Cluster::of([sender, factory().param("btl.inbox_limit", LIMIT)]);
    for len in cluster.kinds() {
        // The sender polls only when it has to wait, and hands over several long messages at once.
        (cluster[0].busy, cluster[1].heard.holds) = (true, true);
        let (data, mut sent) = (Bytes::from(pattern(0, len)), 0);
        while sent * len < 4 * LIMIT.max(len) {
            let (node, peer) = cluster.pair(0, 1);
            match len > LIMIT {
                true => drop(node.send_owned(peer, TAG, data.clone()).expect("send")),
                false if node.send(peer, TAG, &data).is_ok() => {}
                false => {
                    cluster[0].busy = false;
                    cluster.linger(Duration::from_millis(20));
                    cluster[0].busy = true;
                    if cluster[0].node().send(peer, TAG, &data).is_err() {
                        break;
                    }
                }
            }
            sent += 1;
            cluster.progress();
        }
        cluster[0].busy = false;
        cluster.until(|cluster| !cluster[1].heard.messages.is_empty());
        cluster.linger(Duration::from_millis(50));
        let held = cluster[1].heard.messages.len();
        assert!((held - 1) * len < LIMIT, "{held} messages of {len} bytes");
        assert!(held < sent, "the sender was never held");

        cluster[1].heard.holds = false;
        let (node, peer) = cluster.pair(1, 0);
        (0..held).for_each(|_| _ = node.release(peer, len));
        (0..sent).for_each(|_| drop(cluster.expect(1, 0, &data)));
    }
}

pub fn a_full_inbox_stops_only_messages(factory: Factory<'_>) {
    let sender = factory().param("btl.max_operations", 4);
    let mut cluster = Cluster::of([sender, factory().param("btl.inbox_limit", 1)]);
    let [short, _, fetched] = cluster.kinds();
    cluster[1].heard.holds = true;
    cluster.send(0, 1, b"fills it");
    cluster.expect(1, 0, b"fills it");
    let region = cluster[1].node().register_region(vec![0; 16], Access::ALL);
    let region = region.expect("register_region");
    let key = region.key();
    let operate = |cluster: &mut Cluster| {
        let (node, peer) = cluster.pair(0, 1);
        let ids = [
            node.put(peer, &key, 8, vec![1; 8]).expect("put"),
            node.fetch_add(peer, &key, 0, 1).expect("fetch_add"),
            node.get(peer, &key, 0, vec![0; 8]).expect("get"),
        ];
        ids.into_iter().for_each(|id| drop(cluster.success(0, id)));
    };

    cluster.send(0, 1, b"waits");
    operate(&mut cluster);
    let flush = cluster.insist(0, 1, |node, peer| node.flush(peer));
    cluster.success(0, flush);
    // As many messages as may be in flight leave room for other operations all the same.
    let waiting =
        [fetched, short, fetched, short].map(|len| cluster.send_owned(0, 1, vec![0; len]));
    operate(&mut cluster);
    let other_way = cluster.send_owned(1, 0, pattern(0, fetched));
    cluster.expect(0, 1, &pattern(0, fetched));
    cluster.success(1, other_way);
    assert!(cluster[1].heard.messages.is_empty());

    cluster
        .delete(1, 0)
        .expect("its own messages were delivered");
    cluster.until(|cluster| !cluster[0].heard.left.is_empty());
    assert_eq!(cluster[0].heard.undelivered, [(cluster[0].peers[1], 1)]);
    assert!(
        waiting
            .iter()
            .all(|&id| cluster.completion(0, id).result.is_err())
    );
}

pub fn busy_senders_hold_up_no_other(factory: Factory<'_>) {
    const BUSY: usize = 4;
    let len = Cluster::new(factory, 2).kinds()[2];
    // The messages that the busy members have begun fill the pool.
    let receiver = factory().param("btl.pool_size", BUSY * len + 4096);
    let mut cluster = Cluster::of([receiver].into_iter().chain((0..=BUSY).map(|_| factory())));
    (1..=BUSY + 1).for_each(|rank| cluster.ping(0, rank));
    for rank in 1..=BUSY {
        cluster[rank].busy = true;
        cluster.send_owned(rank, 0, pattern(rank, len));
    }
    for seed in 0..3 {
        let id = cluster.send_owned(BUSY + 1, 0, pattern(seed, len));
        cluster.expect(0, BUSY + 1, &pattern(seed, len));
        cluster.success(BUSY + 1, id);
    }
    for rank in 1..=BUSY {
        cluster[rank].busy = false;
        cluster.expect(0, rank, &pattern(rank, len));
    }
}
