//! Whoever leaves, and whenever, each message is delivered or one of the two sides is told.

use std::sync::Barrier;
use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, Heard, PATIENCE, TAG, pattern};
use crate::help::Help;
use crate::{Builder, Error, HELP, Node, Peer};

/// A node whose deletions wait for as long as the other side takes.
fn patient(builder: Builder) -> Builder {
    let patience = format!("{}s", PATIENCE.as_secs());
    let builder = builder.param("btl.close_timeout", &patience);
    builder.param("btl.linger", patience)
}

/// Runs `call` on members 0 and 1 at once, each with its handle on the other.
fn on_both<T: Send>(cluster: &mut Cluster, call: impl Fn(Node, Peer) -> T + Sync) -> [T; 2] {
    let (barrier, call) = (&Barrier::new(2), &call);
    let sides = [0, 1].map(|rank| (cluster[rank].take_node(), cluster[rank].peers[1 - rank]));
    std::thread::scope(|scope| {
        let threads = sides.map(|(node, peer)| {
            scope.spawn(move || {
                barrier.wait();
                call(node, peer)
            })
        });
        threads.map(|thread| thread.join().expect("no panic"))
    })
}

pub fn closing_after_a_peers_death_fails(factory: Factory<'_>) {
    for sent_before in [false, true] {
        let closer = factory().param("btl.linger", "0s");
        let mut cluster = Cluster::connected([closer, factory()]);
        if sent_before {
            cluster.send(0, 1, b"never read");
        }
        cluster[1].kill();
        let (peer, mut node) = (cluster[0].peers[1], cluster[0].take_node());
        if !sent_before {
            node.send(peer, TAG, b"too late")
                .expect("it has not polled");
        }
        let closed = node.close_with(|_| {});
        assert!(matches!(closed, Err(Error::PeerLost { .. })), "{closed:?}");
    }
}

pub fn closing_reports_a_refusal(factory: Factory<'_>) {
    let [_, streamed, fetched] = Cluster::new(factory, 2).kinds();
    for (len, owned) in [(streamed, false), (fetched, false), (fetched, true)] {
        let receiver = factory().param("btl.allocation_limit", 0);
        let mut cluster = Cluster::connected([patient(factory()), receiver]);
        let peer = cluster[0].peers[1];
        let closed = cluster.in_thread(0, |mut node| {
            match owned {
                true => drop(node.send_owned(peer, TAG, vec![0; len])?),
                false => node.send(peer, TAG, &vec![0; len])?,
            }
            node.close()
        });
        assert!(matches!(closed, Err(Error::NoBuffer { .. })), "{closed:?}");
    }
}

pub fn closing_needs_nothing_of_a_busy_receiver(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory(), factory()]);
    cluster.send(0, 1, b"last");
    cluster[0]
        .take_node()
        .close()
        .expect("the receiver holds it");

    // The receiver closes too, without having polled.
    let mut heard = Heard::default();
    let closed = cluster[1]
        .take_node()
        .close_with(|event| heard.record(event));
    closed.expect("the sender has left in good order");
    assert!(
        heard
            .messages
            .iter()
            .map(|message| &message.2)
            .eq([b"last"])
    );
}

pub fn crossing_closes_deliver_everything(factory: Factory<'_>) {
    let kinds = Cluster::new(factory, 2).kinds();
    for (pass, len) in [kinds, kinds].concat().into_iter().enumerate() {
        let mut cluster = Cluster::of([(); 2].map(|()| patient(factory())));
        if pass < kinds.len() {
            cluster.ping(0, 1);
        }
        let heard = on_both(&mut cluster, |mut node, peer| {
            node.send(peer, TAG, &pattern(0, len)).expect("send");
            node.send_owned(peer, TAG, pattern(1, len)).expect("send");
            let mut heard = Heard::default();
            node.close_with(|event| heard.record(event)).expect("close");
            heard
        });
        for heard in heard {
            let messages = heard.messages.into_iter().map(|message| message.2);
            assert!(
                messages.eq([0, 1].map(|seed| pattern(seed, len))),
                "{len} bytes"
            );
        }
    }
}

pub fn crossing_deletions_deliver_more_than_the_limit(factory: Factory<'_>) {
    const COUNT: usize = 40;
    let small = || patient(factory()).param("btl.inbox_limit", "1k");
    let received = on_both(
        &mut Cluster::connected([small(), small()]),
        |mut node, peer| {
            (0..COUNT).for_each(|seed| node.send(peer, TAG, &pattern(seed, 200)).expect("send"));
            node.del_procs(&[peer]).expect("del_procs");
            let mut heard = Heard::default();
            node.progress(|event| heard.record(event))
                .expect("progress");
            heard.messages.len()
        },
    );
    assert_eq!(received, [COUNT; 2]);
}

pub fn closing_without_a_handler_tells_one_side(factory: Factory<'_>) {
    // The sender stays, and hears of it.
    let mut cluster = Cluster::connected([factory(), patient(factory())]);
    cluster.send(0, 1, b"unread");
    cluster
        .in_thread(1, Node::close)
        .expect("the sender is told");
    cluster.until(|cluster| !cluster[0].heard.left.is_empty());
    assert_eq!(cluster[0].heard.undelivered, [(cluster[0].peers[1], 1)]);

    // The sender has left, believing it delivered.
    let mut cluster = Cluster::connected([factory(), factory()]);
    cluster.send(0, 1, b"unread");
    cluster[0]
        .take_node()
        .close()
        .expect("the receiver holds it");
    let closed = cluster[1].take_node().close();
    assert!(
        matches!(closed, Err(Error::Unreceived { messages: 1, .. })),
        "{closed:?}"
    );

    // Neither reads, and neither waits for the other to.
    let mut cluster = Cluster::connected([(); 2].map(|()| patient(factory())));
    for closed in on_both(&mut cluster, |mut node, peer| {
        node.send(peer, TAG, b"unread").and_then(|()| node.close())
    }) {
        assert!(
            matches!(closed, Err(Error::Undelivered { messages: 1, .. })),
            "{closed:?}"
        );
    }
}

pub fn messages_that_a_leaver_missed_are_reported(factory: Factory<'_>) {
    for polls_first in [true, false] {
        let mut cluster = Cluster::connected([factory(), factory()]);
        cluster.send(0, 1, b"in time");
        let mut heard = Heard::default();
        let closed = cluster[1]
            .take_node()
            .close_with(|event| heard.record(event));
        closed.expect("it has nothing to deliver");
        assert_eq!(heard.messages.len(), 1);

        (0..2).for_each(|_| cluster.send(0, 1, b"too late"));
        if polls_first {
            cluster.until(|cluster| !cluster[0].heard.left.is_empty());
            assert_eq!(cluster[0].heard.undelivered, [(cluster[0].peers[1], 2)]);
        }
        let deleted = cluster.delete(0, 1);
        assert!(
            matches!(deleted, Err(Error::Undelivered { messages: 2, .. })),
            "{deleted:?}"
        );
    }
}

pub fn a_peer_can_be_added_again_in_any_order(factory: Factory<'_>) {
    let hasty = || factory().param("btl.linger", "0s");
    let mut cluster = Cluster::connected([hasty(), hasty()]);
    let add = |cluster: &mut Cluster, rank: usize| {
        let address = [cluster[1 - rank].address.clone()];
        cluster[rank].peers[1 - rank] = cluster[rank].node().add_procs(&address).expect("add")[0];
    };
    for order in 0..16 {
        let [waits, first, speaker, both_delete] = [0, 1, 2, 3].map(|bit| order >> bit & 1);
        // Member 1 does not poll until both have added the other again.
        cluster[1].busy = true;
        let (node, peer) = cluster.pair(0, 1);
        node.send(peer, TAG, b"old").expect("send");
        node.begin_del_procs(&[peer]).expect("the handle is good");
        let (node, old) = cluster.pair(1, 0);
        if both_delete == 1 {
            node.begin_del_procs(&[old]).expect("the handle is good");
        }
        if waits == 1 || both_delete == 0 {
            cluster.until(|cluster| cluster[0].heard.deleted.iter().any(|it| it.0 == peer));
        }
        add(&mut cluster, first);
        add(&mut cluster, 1 - first);
        assert_ne!(cluster[1].peers[0], old);

        cluster[1].busy = false;
        cluster.ping(speaker, 1 - speaker);
        let last_words = cluster[1].heard.messages.pop_front();
        assert_eq!(last_words, Some((old, TAG, b"old".to_vec())));
    }
    for rank in 0..2 {
        let heard = &cluster[rank].heard;
        assert!(heard.lost.is_empty(), "{:?}", heard.lost);
        assert!(
            heard.deleted.iter().all(|it| it.1.is_ok()),
            "{:?}",
            heard.deleted
        );
    }
}

pub fn both_sides_warn_of_a_missing_add_procs(factory: Factory<'_>) {
    let helps = [(); 2].map(|()| Help::callback(|_| {}));
    let builder = |help: &Help| {
        factory()
            .help(help.clone())
            .param("btl.connect_warning", "40ms")
    };
    let mut cluster = Cluster::of_strangers(helps.iter().map(builder));
    cluster.add_all(0);
    cluster.send(0, 1, b"patience");
    let topics = ["peer does not answer", "caller was never added"];
    let warnings = || [0, 1].map(|rank| helps[rank].count(&HELP, topics[rank]));
    cluster.until(|_| !warnings().contains(&0));
    cluster.linger(Duration::from_millis(100));
    assert_eq!(warnings(), [1, 1]);
    cluster.add_all(1);
    cluster.expect(1, 0, b"patience");
}
