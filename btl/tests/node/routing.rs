//! Which transport a peer gets, and what happens when that one fails.

use std::sync::atomic::Ordering::SeqCst;

use btl::{Error, Node};
use btl_loopback::Loopback;

use crate::TAG;
use crate::support::{Probe, drive, fast_and_slow};

#[test]
fn the_best_common_transport_serves_and_the_route_says_why() {
    let mut a = Probe::new(fast_and_slow().0);
    let both = Probe::new(fast_and_slow().0);
    let mut slow_only = Probe::new(fast_and_slow().0.param("btl.transports", "^fast"));
    let peers = [a.add(&both), a.add(&slow_only)];
    assert_eq!(
        peers.map(|peer| a.transport(peer)),
        [Some("fast"), Some("slow")]
    );
    let why = a.node.route(peers[1]).unwrap().passed_over.to_string();
    assert_eq!(why, "fast: the peer has not opened this transport");
    let peer = slow_only.add(&a);
    let why = slow_only.node.route(peer).unwrap().passed_over.to_string();
    assert_eq!(why, "fast: left out by btl.transports");
}

#[test]
fn an_absent_transport_is_silent_and_a_broken_one_warns() {
    for (absent, warnings) in [(true, 0), (false, 1)] {
        let (builder, fast, _) = fast_and_slow();
        if absent { &fast.absent } else { &fast.open }.store(true, SeqCst);
        let probe = Probe::new(builder);
        assert_eq!(probe.warnings("transport failed to open"), warnings);
        let reports = probe.node.transports();
        let open: Vec<_> = reports
            .iter()
            .map(|t| (t.name, t.closed.is_none()))
            .collect();
        assert_eq!(open, [("fast", false), ("slow", true)]);
    }
}

#[test]
fn bad_choices_of_transport_are_named() {
    let error = |list: &str| {
        let (builder, fast, _) = fast_and_slow();
        fast.absent.store(true, SeqCst);
        builder
            .with(Loopback)
            .param("btl.transports", list)
            .open()
            .unwrap_err()
            .to_string()
    };
    assert!(
        error("quick")
            .contains("no transport named \"quick\"; this program has: loopback, fast, slow")
    );
    assert!(error("fast,^slow").contains("at the very front"));
    assert_eq!(
        error("loopback,fast"),
        "no transport could be opened: fast: injected fault"
    );
    assert!(matches!(
        Node::builder().open(),
        Err(Error::NoTransport { .. })
    ));
    let twice = Node::builder().with(Loopback).with(Loopback).open();
    assert!(matches!(
        twice,
        Err(Error::TransportName {
            name: "loopback",
            ..
        })
    ));
}

#[test]
fn a_failed_add_procs_leaves_everything_as_it_was() {
    let (builder, fast, slow) = fast_and_slow();
    let mut a = Probe::new(builder);
    let mut earlier = Probe::new(fast_and_slow().0);
    let (peer, _) = (a.add(&earlier), earlier.add(&a));
    a.node.send(peer, TAG, b"unharmed").unwrap();

    // The first new peer is taken by `fast`, and must be given back when `slow` fails the second.
    let new = ["", "slow"].map(|list| Probe::new(fast_and_slow().0.param("btl.transports", list)));
    let addresses = new.each_ref().map(|probe| probe.node.address().clone());
    slow.add_procs.store(true, SeqCst);
    assert!(matches!(
        a.node.add_procs(&addresses),
        Err(Error::AddProcs {
            transport: "slow",
            ..
        })
    ));
    assert_eq!((fast.held.load(SeqCst), a.node.peers().count()), (1, 1));
    drive([&mut a, &mut earlier], |[_, earlier]| {
        earlier.messages == [b"unharmed"]
    });

    slow.add_procs.store(false, SeqCst);
    let peers = a.node.add_procs(&addresses).unwrap();
    assert_eq!([peers[0].index(), peers[1].index()], [1, 2]);
    assert_eq!((fast.held.load(SeqCst), slow.held.load(SeqCst)), (2, 1));
}

#[test]
fn both_ends_meet_on_the_next_transport_whichever_fails_and_whichever_calls() {
    for at_add_procs in [true, false] {
        for (a_sends, b_sends) in [(true, false), (false, true), (true, true)] {
            let (builder, fast, _) = fast_and_slow();
            if at_add_procs {
                &fast.add_procs
            } else {
                &fast.connect
            }
            .store(true, SeqCst);
            let (mut a, mut b) = (Probe::new(builder), Probe::new(fast_and_slow().0));
            let (to_b, to_a) = (a.add(&b), b.add(&a));
            let sent =
                |sends: bool| (0..if sends { 50 } else { 0 }).map(|n| vec![n; n as usize * 40]);
            sent(a_sends).for_each(|data| a.node.send(to_b, TAG, &data).unwrap());
            sent(b_sends).for_each(|data| b.node.send(to_a, TAG, &data).unwrap());
            drive([&mut a, &mut b], |[a, b]| {
                sent(a_sends).eq(b.messages.iter().cloned())
                    && sent(b_sends).eq(a.messages.iter().cloned())
            });

            // A node that cannot call can still be called.
            let expected = Some(if at_add_procs || a_sends {
                "slow"
            } else {
                "fast"
            });
            assert_eq!([a.transport(to_b), b.transport(to_a)], [expected; 2]);
            assert_eq!(
                a.warnings("transport could not add peers"),
                u64::from(at_add_procs)
            );
            assert_eq!(
                b.warnings("fell back to another transport"),
                u64::from(expected == Some("slow"))
            );
        }
    }
}

#[test]
fn when_no_transport_connects_each_says_why() {
    let (builder, fast, slow) = fast_and_slow();
    [fast, slow]
        .iter()
        .for_each(|faults| faults.connect.store(true, SeqCst));
    let (mut a, b) = (Probe::new(builder), Probe::new(fast_and_slow().0));
    let peer = a.add(&b);
    a.node.send(peer, TAG, b"").unwrap();
    drive([&mut a], |[a]| !a.lost.is_empty());
    let again = a.node.send(peer, TAG, b"").unwrap_err().to_string();
    assert!(
        again.ends_with("fast: injected fault; slow: injected fault"),
        "{again}"
    );
    assert_eq!(again, a.lost[0].to_string());
}

#[test]
fn a_handle_from_another_node_is_stale() {
    let [mut a, mut b] = [(); 2].map(|()| Probe::new(Node::builder().with(Loopback)));
    let (own, foreign) = (a.add(&b), b.add(&a));
    assert_eq!(own.index(), foreign.index());
    assert!(matches!(
        a.node.send(foreign, TAG, b""),
        Err(Error::StalePeer { .. })
    ));
    assert!(matches!(
        a.node.del_procs(&[own, foreign]),
        Err(Error::StalePeer { .. })
    ));
    assert_eq!(
        a.node.peers().count(),
        1,
        "a failed del_procs deleted something"
    );
}
