//! Scopes: transfers on borrowed memory, and every way in which a scope can end.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, contents, pattern};
use crate::{Access, Error, Event, Node, Peer, Received, Result, Tag};

const OTHER: Tag = Tag::new(8);

/// More than any transport takes while its peer calls nothing.
const LONG: usize = 8 << 20;

/// Runs `call` for member 0, with its handle for member 1, while the others are driven.
fn blocking<T: Send>(cluster: &mut Cluster, call: impl FnOnce(&mut Node, Peer) -> T + Send) -> T {
    let peer = cluster[0].peers[1];
    let (outcome, node) = cluster.in_thread(0, |mut node| (call(&mut node, peer), node));
    cluster[0].give_node(node);
    outcome
}

#[track_caller]
fn lengths_of(received: Result<Vec<Received>>) -> Vec<usize> {
    received.expect("scope").iter().map(|it| it.len).collect()
}

/// Each member sends both neighbours several messages at once, and may be a step ahead of them.
pub fn borrowed_memory_is_exchanged_in_both_directions(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    let [short, announced, fetched] = cluster.kinds();
    let steps = [
        [0, short],
        [fetched, short],
        [announced, 300_000],
        [short, announced],
    ];
    let exchange = |rank: usize, peers: Vec<Peer>, mut node: Node| {
        for (step, lens) in steps.into_iter().enumerate() {
            let neighbours = [(rank + 1) % 3, (rank + 2) % 3];
            let ours = lens.map(|len| pattern(rank + step, len));
            let mut theirs = neighbours.map(|_| lens.map(|len| vec![0; len + 1]));
            let received = node.scope(PATIENCE, |scope| {
                for (from, buffers) in neighbours.into_iter().zip(&mut theirs) {
                    ours.iter()
                        .try_for_each(|data| scope.send(peers[from], TAG, data))?;
                    buffers
                        .iter_mut()
                        .try_for_each(|it| scope.receive(peers[from], TAG, it))?;
                }
                Ok(())
            });
            assert_eq!(lengths_of(received), [lens, lens].concat());
            let expected = neighbours
                .map(|from| lens.map(|len| [pattern(from + step, len), vec![0]].concat()));
            assert!(theirs == expected, "step {step} has other bytes");
        }
        node
    };
    let members =
        [0, 1, 2].map(|rank| (rank, cluster[rank].peers.clone(), cluster[rank].take_node()));
    let nodes = std::thread::scope(|threads| {
        let threads =
            members.map(|(rank, peers, node)| threads.spawn(move || exchange(rank, peers, node)));
        threads.map(|thread| thread.join().expect("no panic"))
    });
    (0..)
        .zip(nodes)
        .for_each(|(rank, node)| cluster[rank].give_node(node));
}

pub fn borrowed_memory_is_put_from_and_got_into(factory: Factory<'_>) {
    const LEN: usize = 100_000;
    let mut cluster = Cluster::of([factory().param("btl.max_operations", 2), factory()]);
    for region in super::one_sided::all_kinds(cluster[1].node(), LEN, Access::ALL) {
        let (key, data, mut back) = (region.key(), pattern(1, LEN), vec![0; LEN]);
        let parts = [0..8, 8..4000, 4000..4000, 4000..LEN];
        let outcome = blocking(&mut cluster, |node, peer| {
            node.scope(PATIENCE, |scope| {
                for part in parts {
                    scope.put(peer, &key, part.start as u64, &data[part])?;
                }
                scope.wait(|_| {})?;
                scope.get(peer, &key, 0, &mut back)
            })
        });
        outcome.expect("scope");
        assert!(back == data && contents(&region) == data);
    }
}

pub fn a_scope_keeps_the_messages_that_are_not_its_own(factory: Factory<'_>) {
    let mut cluster = Cluster::of([factory().param("btl.inbox_limit", "4m"), factory()]);
    let long = cluster.kinds()[2].min(1 << 20);
    let messages = [
        (OTHER, 5),
        (OTHER, long),
        (TAG, 9),
        (OTHER, 6),
        (TAG, 300),
        (TAG, 7),
    ];
    for (tag, len) in messages {
        cluster.insist(1, 0, |node, peer| {
            Ok(node.send_owned(peer, tag, pattern(1, len))?)
        });
    }
    blocking(&mut cluster, |node, peer| {
        let mut receive = |tag, room| {
            let mut buffer = vec![0; room];
            let received = node.scope(PATIENCE, |scope| scope.receive(peer, tag, &mut buffer))?;
            assert!(buffer[..received[0].len] == pattern(1, received[0].len));
            Ok(received[0].len)
        };
        let lengths =
            [(TAG, 9), (OTHER, long), (OTHER, long)].map(|(tag, room)| receive(tag, room).ok());
        assert_eq!(lengths, [9, 5, long].map(Some));
        let refused = receive(TAG, 299);
        assert!(
            matches!(refused, Err(Error::BufferTooSmall { len: 300, .. })),
            "{refused:?}"
        );
    });
    for len in [6, 300, 7] {
        cluster.expect(0, 1, &pattern(1, len));
    }
}

pub fn a_scope_does_not_wait_for_a_message_that_cannot_come(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory().param("btl.inbox_limit", "1k"), factory()]);
    let receive = |node: &mut Node, peer| {
        let buffer = &mut [0; 8];
        node.scope(PATIENCE, |scope| scope.receive(peer, OTHER, buffer))
    };
    // The first leaves the credit out of step with the limit.
    cluster.ping(0, 1);
    (0..20).for_each(|_| cluster.send(1, 0, &[0; 100]));
    let full = blocking(&mut cluster, receive);
    assert!(matches!(full, Err(Error::InboxFull { .. })), "{full:?}");
    (0..20).for_each(|_| drop(cluster.expect(0, 1, &[0; 100])));

    cluster[1].kill();
    for _before_and_after_the_loss_is_known in 0..2 {
        let lost = blocking(&mut cluster, receive);
        assert!(matches!(lost, Err(Error::PeerLost { .. })), "{lost:?}");
    }
    cluster.until(|cluster| cluster[0].heard.lost.len() == 1);
}

pub fn a_scope_sends_more_than_there_is_room_for_before_it_receives(factory: Factory<'_>) {
    let tight = || {
        factory()
            .param("btl.inbox_limit", "1k")
            .param("btl.max_operations", 2)
    };
    let mut cluster = Cluster::connected([tight(), tight()]);
    let exchange = |mut node: Node, peer| {
        let (ours, mut theirs) = (pattern(1, 4000), vec![0; 4000]);
        let received = node.scope(PATIENCE, |scope| {
            ours.chunks(100)
                .try_for_each(|row| scope.send_with_header(peer, TAG, &row[..3], row))?;
            theirs
                .chunks_mut(100)
                .try_for_each(|row| scope.receive(peer, TAG, row))
        });
        let headers = received.expect("scope").into_iter().map(|it| it.header);
        assert!(ours == theirs && headers.eq(ours.chunks(100).map(|row| &row[..3])));
        node
    };
    let [first, second] =
        [0, 1].map(|rank| (cluster[rank].take_node(), cluster[rank].peers[1 - rank]));
    std::thread::scope(|threads| {
        let second = threads.spawn(|| exchange(second.0, second.1));
        cluster[0].give_node(exchange(first.0, first.1));
        while !second.is_finished() {
            cluster.linger(Duration::from_millis(2));
        }
        cluster[1].give_node(second.join().expect("no panic"));
    });
}

pub fn a_handler_sets_a_message_aside_for_a_scope(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory(), factory()]);
    cluster[0].busy = true;
    (1..=3).for_each(|len| cluster.send(1, 0, &pattern(1, len)));
    let closed = cluster.in_thread(0, |mut node| {
        let (mut seen, mut sender) = (0, None);
        while seen < 3 {
            let handler = |event: Event<'_>| {
                if let Event::Message(message) = event {
                    (seen, sender) = (seen + 1, Some(message.peer()));
                    message.set_aside();
                }
            };
            node.wait(PATIENCE, handler).expect("wait");
        }
        node.progress(|event| panic!("{event:?}"))
            .expect("progress");
        let (peer, mut buffers) = (sender.expect("it has sent"), [[0; 3]; 2]);
        let receive = node.scope(PATIENCE, |scope| {
            buffers
                .iter_mut()
                .try_for_each(|it| scope.receive(peer, TAG, it))
        });
        assert!(lengths_of(receive) == [1, 2] && buffers[1][..2] == pattern(1, 2));
        node.close()
    });
    assert!(
        matches!(closed, Err(Error::Unreceived { messages: 1, .. })),
        "{closed:?}"
    );
}

pub fn a_dropped_message_fails_one_receive(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory().param("btl.message_limit", "1m"), factory()]);
    cluster[0].busy = true;
    cluster.send_owned(1, 0, vec![0; (1 << 20) + 1]);
    for tag in [TAG, OTHER] {
        cluster.insist(1, 0, |node, peer| node.send(peer, tag, b"next"));
    }
    let [other, dropped, next] = blocking(&mut cluster, |node, peer| {
        [OTHER, TAG, TAG].map(|tag| {
            let buffer = &mut [0; 4];
            node.scope(PATIENCE, |scope| scope.receive(peer, tag, buffer))
        })
    });
    assert!(
        matches!(dropped, Err(Error::MessageTooLarge { .. })),
        "{dropped:?}"
    );
    assert_eq!([other, next].map(lengths_of), [[4]; 2]);
}

pub fn a_waker_ends_a_scope_that_waits_for_room(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory().param("btl.max_operations", 1), factory()]);
    cluster.send_owned(0, 1, vec![0; 1 << 20]);
    let (node, peer) = cluster.pair(0, 1);
    node.waker().expect("waker").wake();
    let outcome = node.scope(PATIENCE, |scope| scope.send(peer, TAG, b"no room"));
    assert!(matches!(outcome, Err(Error::Woken)), "{outcome:?}");
    cluster.expect(1, 0, &vec![0; 1 << 20]);
}

/// A timeout, the waker, a panic in the closure, one in a handler, and the peer's death each end a
/// scope whose peer calls nothing. The memory is then changed and freed, and nobody may notice.
pub fn a_paused_peer_neither_prolongs_a_borrow_nor_outlives_it(factory: Factory<'_>) {
    for ending in 0..5 {
        let mut cluster = Cluster::connected([factory(), factory()]);
        let region = cluster[1]
            .node()
            .register_region(vec![1; LONG], Access::ALL);
        let (region, peer) = (region.expect("register_region"), cluster[0].peers[1]);
        let key = region.key();
        let attach = cluster[0].node().get(peer, &key, 0, vec![0]).expect("get");
        cluster.success(0, attach);
        cluster[0].busy = true;
        cluster.send_owned(1, 0, vec![1; LONG]);
        let other = cluster[0].node().send_owned(peer, TAG, vec![1]);
        other.expect("send_owned");
        cluster.progress();

        let (sent, mut got, mut landing) = (vec![1; LONG], vec![0; LONG], vec![0; LONG]);
        let mut node = cluster[0].take_node();
        let waker = node.waker().expect("waker");
        let timeout = if ending == 0 {
            Duration::from_millis(20)
        } else {
            PATIENCE
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            node.scope(timeout, |scope| {
                scope.receive(peer, TAG, &mut landing)?;
                scope.get(peer, &key, 0, &mut got)?;
                scope.send(peer, TAG, &sent)?;
                scope.progress()?;
                match ending {
                    1 => waker.wake(),
                    2 => resume_unwind(Box::new(())),
                    // The completion of the earlier send is not the scope's, and reaches the handler.
                    3 => return scope.wait(|_| resume_unwind(Box::new(()))),
                    4 => cluster[1].kill(),
                    _ => {}
                }
                Ok(())
            })
        }));
        match (ending, outcome) {
            (0, Ok(Err(Error::TimedOut { .. }))) | (1, Ok(Err(Error::Woken))) | (2 | 3, Err(_)) => {
            }
            (4, Ok(Err(Error::PeerLost { .. }))) => {}
            (_, outcome) => panic!("ending {ending} gave {outcome:?}"),
        }
        let mut memory = [sent, got, landing];
        memory.iter_mut().for_each(|it| it.fill(2));
        cluster.until(|cluster| ending == 4 || !cluster[1].heard.lost.is_empty());
        let has_changed = |bytes: &[u8]| bytes.contains(&2);
        assert!(
            !cluster[1]
                .heard
                .messages
                .iter()
                .any(|it| has_changed(&it.2))
        );
        assert!(
            memory.iter().all(|it| *it == vec![2; LONG]),
            "it was written afterwards"
        );
        node.abandon();
    }
}
