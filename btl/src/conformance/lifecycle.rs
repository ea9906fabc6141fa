//! Peers come, go and die, and every operation ends once.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, pattern};
use crate::transport::Identity;
use crate::{Address, Error, Event, OpId, Status};

pub fn add_procs_can_be_repeated(factory: Factory<'_>) {
    let mut cluster = Cluster::of_strangers([factory(), factory(), factory()]);
    let [second, third] = [1, 2].map(|rank| cluster[rank].address.clone());
    let no_transports = Address::new(&Identity::for_tests(1), &[]).expect("an address");
    let node = cluster[0].node();
    let first = node
        .add_procs(&[second.clone(), no_transports, second.clone()])
        .expect("add_procs");
    assert_eq!(first[0], first[2]);
    assert_eq!(
        node.add_procs(&[third, second]).expect("add_procs")[1],
        first[0]
    );

    let reached = node.route(first[0]).expect("route");
    assert!(
        reached.transport.is_some() && matches!(reached.status, Status::Unused),
        "{reached:?}"
    );
    let unreached = node.route(first[1]).expect("route");
    assert!(
        unreached.transport.is_none() && !unreached.passed_over.is_empty(),
        "{unreached:?}"
    );
    assert!(matches!(
        node.send(first[1], TAG, b""),
        Err(Error::Unreachable { .. })
    ));

    (0..3).for_each(|rank| cluster.add_all(rank));
    assert_eq!(cluster[0].peers[1], first[0]);
    cluster.ping(0, 1);
    cluster.add_all(0);
    cluster.ping(0, 1);
    cluster.ping(0, 2);
}

pub fn a_peer_may_be_busy_before_its_first_connection(factory: Factory<'_>) {
    let impatient = || {
        factory()
            .param("btl.peer_timeout", "3s")
            .param("btl.connect_timeout", "1s")
    };
    let mut cluster = Cluster::of_strangers([impatient(), impatient(), impatient(), impatient()]);
    // Member 1 calls nothing, 2 runs without having added anyone, and 3 goes quiet once connected.
    for rank in [0, 1, 3] {
        cluster.add_all(rank);
    }
    cluster[1].busy = true;
    cluster.ping(0, 3);
    cluster[3].busy = true;
    (1..4).for_each(|to| cluster.send(0, to, b"patience"));
    cluster.linger(Duration::from_millis(4000));
    assert!(
        cluster[0].heard.lost.is_empty(),
        "{:?}",
        cluster[0].heard.lost
    );

    cluster.add_all(2);
    for at in 1..4 {
        cluster[at].busy = false;
        cluster.expect(at, 0, b"patience");
    }
}

pub fn crossing_first_messages_all_arrive(factory: Factory<'_>) {
    const SIZE: usize = 4;
    let mut cluster = Cluster::new(factory, SIZE);
    let pairs = || {
        (0..SIZE * SIZE)
            .map(|n| (n / SIZE, n % SIZE))
            .filter(|(a, b)| a != b)
    };
    for seed in 0..20 {
        pairs().for_each(|(from, to)| cluster.send(from, to, &pattern(seed + from, seed * 50)));
    }
    for seed in 0..20 {
        pairs().for_each(|(from, to)| {
            drop(cluster.expect(to, from, &pattern(seed + from, seed * 50)))
        });
    }
}

pub fn deleting_delivers_first_and_allows_a_new_start(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    let kinds = cluster.kinds();
    for pass in 0..4 {
        let (leaver, stayer) = (pass / 2, 1 - pass / 2);
        let ids = kinds.map(|len| cluster.send_owned(leaver, stayer, pattern(pass, len)));
        cluster.send(leaver, stayer, b"last");
        cluster
            .delete(leaver, stayer)
            .expect("everything is delivered");
        for (len, id) in kinds.into_iter().zip(ids) {
            cluster.expect(stayer, leaver, &pattern(pass, len));
            cluster.success(leaver, id);
        }
        cluster.expect(stayer, leaver, b"last");

        let (_, gone) = cluster.pair(stayer, leaver);
        cluster.until(|cluster| cluster[stayer].heard.left.contains(&gone));
        assert!(matches!(
            cluster[stayer].node().send(gone, TAG, b""),
            Err(Error::PeerLeft { .. })
        ));
        let (node, stale) = cluster.pair(leaver, stayer);
        assert!(matches!(
            node.del_procs(&[stale]),
            Err(Error::StalePeer { .. })
        ));

        // The leaver calls before the other side is ready for a new start.
        cluster.add_all(leaver);
        assert!(matches!(
            cluster[leaver].node().send(stale, TAG, b""),
            Err(Error::StalePeer { .. })
        ));
        cluster.send(leaver, stayer, b"anew");
        cluster.ping(leaver, 2);
        if pass % 2 == 0 {
            cluster
                .delete(stayer, leaver)
                .expect("there is nothing to deliver");
        }
        cluster.add_all(stayer);
        cluster.expect(stayer, leaver, b"anew");
    }
    assert!((0..3).all(|rank| cluster[rank].heard.lost.is_empty()));
}

pub fn an_unused_peer_hears_that_it_was_deleted(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    cluster.delete(0, 1).expect("there is nothing to deliver");
    let id = cluster.send_owned(1, 0, vec![1; 10]);
    assert!(matches!(
        cluster.completion(1, id).result,
        Err(Error::PeerLeft { .. })
    ));
    assert_eq!(cluster[1].heard.left, [cluster[1].peers[0]]);
    (0..2).for_each(|rank| cluster.add_all(rank));
    cluster.ping(1, 0);
}

pub fn a_deletion_at_any_step_of_connecting_is_heard_as_one(factory: Factory<'_>) {
    for (steps, leaver) in (0..8).flat_map(|steps| [(steps, 0), (steps, 1)]) {
        let mut cluster = Cluster::new(factory, 2);
        let (node, peer) = cluster.pair(0, 1);
        node.connect(peer).expect("connect");
        for _ in 0..steps {
            cluster.progress();
            // Long enough for the next `progress` to look at its descriptors.
            std::thread::sleep(Duration::from_millis(5));
        }
        cluster
            .delete(leaver, 1 - leaver)
            .expect("there is nothing to deliver");
        let (node, peer) = cluster.pair(1 - leaver, leaver);
        let _ = node.connect(peer);
        let heard = |cluster: &Cluster| {
            (
                cluster[1 - leaver].heard.left.len(),
                cluster[1 - leaver].heard.lost.len(),
            )
        };
        cluster.until(|cluster| heard(cluster) != (0, 0));
        assert_eq!(
            heard(&cluster),
            (1, 0),
            "after {steps} steps: {:?}",
            cluster[1 - leaver].heard.lost
        );
    }
}

pub fn closing_delivers_the_last_message(factory: Factory<'_>) {
    let patient = format!("{}s", PATIENCE.as_secs());
    for len in [5, 3 << 20] {
        let mut cluster = Cluster::of([factory().param("btl.close_timeout", &patient), factory()]);
        let (peer, mut node) = (cluster[0].peers[1], cluster[0].take_node());
        let sender = std::thread::spawn(move || {
            node.send(peer, TAG, &pattern(0, len))?;
            node.close()
        });
        cluster.expect(1, 0, &pattern(0, len));
        cluster.until(|cluster| !cluster[1].heard.left.is_empty());
        sender
            .join()
            .expect("no panic")
            .expect("everything is delivered");
    }
}

/// Starts messages from member 0 to 1 that cannot finish unless 1 takes part.
fn start_long_messages(cluster: &mut Cluster) -> Vec<(OpId, usize)> {
    let [_, streamed, fetched] = cluster.kinds();
    cluster[1].busy = true;
    let start = |len| (cluster.send_owned(0, 1, pattern(0, len)), len);
    let started = [fetched, streamed, fetched].map(start).to_vec();
    cluster.linger(Duration::from_millis(20));
    started
}

pub fn deleting_a_stalled_peer_ends_each_operation_once(factory: Factory<'_>) {
    let mut cluster = Cluster::of([factory().param("btl.close_timeout", "200ms"), factory()]);
    let started = start_long_messages(&mut cluster);
    let (node, peer) = cluster.pair(0, 1);
    assert!(matches!(
        node.del_procs(&[peer]),
        Err(Error::CloseTimeout { unsent: 3, .. })
    ));
    for &(id, len) in &started {
        let completion = cluster.completion(0, id);
        assert!(
            matches!(completion.result, Err(Error::Cancelled { .. })),
            "{completion:?}"
        );
        // The memory is the caller's again, and the stalled peer must never see this.
        let mut buffer = completion.buffer.into_vec();
        assert_eq!(buffer.len(), len);
        buffer.fill(0xee);
        std::hint::black_box(buffer);
    }
    cluster[1].busy = false;
    cluster.until(|cluster| !cluster[1].heard.lost.is_empty());
    for ((.., data), (_, len)) in cluster[1].heard.messages.iter().zip(started) {
        assert!(
            *data == pattern(0, len),
            "a cancelled message arrived damaged"
        );
    }
}

pub fn a_dead_peer_fails_only_its_own_operations(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    cluster.ping(2, 1);
    let started = start_long_messages(&mut cluster);
    let unharmed = cluster.send_owned(0, 2, pattern(1, 1 << 20));
    cluster[1].kill();

    for (id, len) in started {
        let completion = cluster.completion(0, id);
        assert!(
            matches!(completion.result, Err(Error::PeerLost { .. })),
            "{completion:?}"
        );
        assert_eq!(completion.buffer.into_vec().len(), len);
    }
    // Member 2 had nothing in flight and was only listening.
    cluster.until(|cluster| {
        [0, 2]
            .iter()
            .all(|&rank| cluster[rank].heard.lost.len() == 1)
    });
    let (node, dead) = cluster.pair(0, 1);
    assert!(matches!(
        node.send(dead, TAG, b""),
        Err(Error::PeerLost { .. })
    ));
    cluster.expect(2, 0, &pattern(1, 1 << 20));
    cluster.success(0, unharmed);

    let mut restarted = Cluster::of_strangers([factory()]);
    std::mem::swap(&mut cluster[1], &mut restarted[0]);
    (0..3).for_each(|rank| cluster.add_all(rank));
    cluster.ping(0, 1);
}

pub fn a_panic_in_a_handler_leaves_the_node_safe_to_drop(factory: Factory<'_>) {
    for kind in 0..3 {
        let mut cluster = Cluster::new(factory, 2);
        let len = cluster.kinds()[kind];
        cluster.send_owned(0, 1, pattern(0, len));
        let (mut node, peer) = (cluster[1].take_node(), cluster[1].peers[0]);
        let receiver = std::thread::spawn(move || {
            let handler = |event: Event<'_>| {
                if let Event::Message(_) = event {
                    resume_unwind(Box::new(()));
                }
            };
            let receive = || while node.wait(PATIENCE, handler).is_ok_and(|events| events > 0) {};
            assert!(catch_unwind(AssertUnwindSafe(receive)).is_err());
            let calls = [
                node.progress(|_| {}).map(drop),
                node.send(peer, TAG, b"short"),
                node.batch(|node| node.send(peer, TAG, b"short")),
                (node.send_owned(peer, TAG, vec![0]).map(drop)).map_err(Error::from),
                node.flush(peer).map(drop),
                node.begin_del_procs(&[peer]),
            ];
            assert!(
                calls
                    .iter()
                    .all(|call| matches!(call, Err(Error::Poisoned)))
            );
        });
        cluster.until(|cluster| !cluster[0].heard.lost.is_empty());
        receiver
            .join()
            .expect("the node is dropped without a second panic");
    }
}
