//! `SharedNode`.

use std::thread::{self, scope};
use std::time::Duration;

use btl::bootstrap::test_ranks;
use btl::shared::{Delivery, SharedNode};
use btl::{Access, Error, Tag};
use btl_tests::{PATIENCE, eventually};

use crate::{TAG, await_sleep, builder, data, mixed, pair, pattern, plain_pair, share};

crate::on_each_transport!(
    each_threads_messages_stay_in_order,
    no_wake_up_is_lost,
    single_threads_flood_each_other,
    an_unread_inbox_holds_the_sender_back,
    one_sided_operations_need_no_call_from_the_owner,
    dropping_the_last_handle_delivers,
    a_panic_that_drops_the_last_handle_is_no_goodbye,
    closing_ends_the_calls_that_wait,
    a_deleted_peer_can_be_added_again,
    a_message_too_long_to_allocate_is_reported_on_both_sides,
);

fn each_threads_messages_stay_in_order(transport: &str) {
    let [(a, to_b), (b, _)] = &pair(transport);
    scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for index in 0..60 {
                    match thread % 2 {
                        0 => a.send(*to_b, Tag::new(thread), &mixed(index)).unwrap(),
                        _ => a.send_owned(*to_b, Tag::new(thread), mixed(index)).unwrap(),
                    }
                }
            });
        }
        let mut next = [0; 4];
        while next != [60; 4] {
            let Delivery::Message { tag, data, .. } = b.recv().unwrap() else {
                panic!("not a message");
            };
            let index = &mut next[usize::from(tag.get())];
            assert!(data == mixed(*index), "message {index} of {tag}");
            *index += 1;
        }
    });
}

/// Nothing but the one message in flight can wake either side.
fn no_wake_up_is_lost(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    scope(|scope| {
        scope
            .spawn(|| (0..2000).for_each(|_| b.send(to_a, TAG, &data(b.recv().unwrap())).unwrap()));
        for round in 0..2000u32 {
            a.send(to_b, TAG, &round.to_le_bytes()).unwrap();
            assert_eq!(data(a.recv().unwrap()), round.to_le_bytes());
        }
    });
}

fn single_threads_flood_each_other(transport: &str) {
    let nodes = pair(transport);
    scope(|scope| {
        for (node, peer) in &nodes {
            scope.spawn(|| {
                let mut received = Vec::new();
                for index in 0..300 {
                    node.send_with(*peer, TAG, &mixed(index), |got| received.push(data(got)))
                        .unwrap();
                }
                while received.len() < 300 {
                    received.push(data(node.recv().unwrap()));
                }
                assert!(received.into_iter().eq((0..300).map(mixed)));
            });
        }
    });
}

fn an_unread_inbox_holds_the_sender_back(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let region = b.allocate_region(8, Access::READ).unwrap();
    // The answer to a get comes after whatever the receiver has said about throttling.
    let round_trip = || a.get(to_b, &region.key(), 0, vec![0; 8]).unwrap();
    round_trip();

    let mut sent = 0;
    let arrived = || {
        b.inspect(|node| node.traffic(to_a).unwrap().messages_received)
            .unwrap() as usize
    };
    let mut refusals = 0;
    while refusals < 20 {
        match a.try_send(to_b, TAG, &pattern(sent, 1000)) {
            Ok(()) => (sent, refusals) = (sent + 1, 0),
            Err(error) => {
                assert!(error.is_would_block(), "{error}");
                refusals += 1;
                thread::sleep(Duration::from_millis(5));
            }
        }
        // Far more than the inbox, the queue and any transport's buffers hold.
        assert!(sent < 64_000, "nothing holds the sender back");
    }
    eventually("the inbox is full", || arrived() >= 30);
    for index in 0..sent {
        assert_eq!(data(b.recv().unwrap()), pattern(index, 1000));
    }
    assert!(b.recv_timeout(Duration::ZERO).unwrap().is_none());
    round_trip();
}

fn one_sided_operations_need_no_call_from_the_owner(transport: &str) {
    let [(a, to_b), (b, _)] = pair(transport);
    let access = Access::READ | Access::WRITE | Access::ATOMIC;
    let region = b.register_region(vec![0; 200_008], access).unwrap();
    let key = region.key();
    a.put(to_b, &key, 8, pattern(1, 200_000)).unwrap();
    assert!(a.get(to_b, &key, 8, vec![0; 200_000]).unwrap() == pattern(1, 200_000));
    // More threads than operations may be in flight.
    scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                (0..25).for_each(|_| assert!(a.fetch_add(to_b, &key, 0, 1).unwrap() < 300))
            });
        }
    });
    assert_eq!(a.compare_swap(to_b, &key, 0, 300, 5).unwrap(), 300);
    assert!(matches!(
        a.put(to_b, &key, 200_008, vec![1]),
        Err(Error::OutsideRegion { .. })
    ));
    assert_eq!(b.revoke(region).unwrap()[..8], 5u64.to_ne_bytes());
    assert!(matches!(
        a.fetch_add(to_b, &key, 0, 1),
        Err(Error::RegionRevoked { .. })
    ));
}

fn dropping_the_last_handle_delivers(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    a.send(to_b, TAG, &pattern(0, 3 << 20)).unwrap();
    drop(a);
    assert!(data(b.recv().unwrap()) == pattern(0, 3 << 20));
    assert!(matches!(b.recv().unwrap(), Delivery::Left(peer) if peer == to_a));
}

fn a_panic_that_drops_the_last_handle_is_no_goodbye(transport: &str) {
    let [(a, to_b), (b, _)] = pair(transport);
    a.send(to_b, TAG, b"part").unwrap();
    assert_eq!(data(b.recv().unwrap()), b"part");
    let crash = thread::spawn(move || {
        let _node = a;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(matches!(b.recv().unwrap(), Delivery::Lost { .. }));
    assert!(crash.join().is_err());
}

fn closing_ends_the_calls_that_wait(transport: &str) {
    let impatient = builder(transport).param("btl.close_timeout", "50ms");
    // The other node is never driven.
    let [a, _b] = plain_pair(impatient, builder(transport));
    let (a, to_b) = share(a);
    a.send(to_b, TAG, &[0; 100_000]).unwrap();
    scope(|scope| {
        scope.spawn(|| assert!(matches!(a.recv(), Err(Error::Closed))));
        scope.spawn(|| {
            assert!(matches!(
                a.send(to_b, TAG, &[0; 100_000]),
                Err(Error::Closed)
            ))
        });
        scope.spawn(|| assert!(a.send_owned(to_b, TAG, vec![0; 100_000]).is_err()));
        eventually("a send waits", || {
            a.inspect(|node| node.traffic(to_b).unwrap().stalls > 0)
                .unwrap()
        });
        assert!(matches!(a.close(), Err(Error::CloseTimeout { .. })));
    });
    assert!(matches!(a.add_procs(&[]), Err(Error::Closed)));
}

fn a_deleted_peer_can_be_added_again(transport: &str) {
    let [(a, to_b), (b, _)] = pair(transport);
    a.send(to_b, TAG, b"last").unwrap();
    a.del_procs(&[to_b, to_b]).unwrap();
    assert!(matches!(
        a.send(to_b, TAG, b""),
        Err(Error::StalePeer { .. })
    ));
    assert_eq!(data(b.recv().unwrap()), b"last");
    assert!(matches!(b.recv().unwrap(), Delivery::Left(_)));

    let to_b = a.add_procs(&[b.address().clone()]).unwrap()[0];
    b.add_procs(&[a.address().clone()]).unwrap();
    a.send(to_b, TAG, b"again").unwrap();
    assert_eq!(data(b.recv().unwrap()), b"again");
}

fn a_message_too_long_to_allocate_is_reported_on_both_sides(transport: &str) {
    let frugal = builder(transport).param("btl.allocation_limit", "1m");
    let [(a, to_b), (b, _)] = plain_pair(builder(transport), frugal).map(share);
    a.send(to_b, TAG, &vec![0; 2 << 20]).unwrap();
    assert!(matches!(
        b.recv().unwrap(),
        Delivery::Dropped {
            error: Error::NoBuffer { .. },
            ..
        }
    ));
    assert!(matches!(
        a.recv().unwrap(),
        Delivery::Refused {
            error: Error::NoBuffer { .. },
            ..
        }
    ));
}

#[test]
fn unread_news_of_dropped_messages_holds_the_sender_back_too() {
    let _watchdog = btl_tests::Watchdog::start();
    let frugal = builder("loopback").param("btl.allocation_limit", 0);
    let [(mut a, to_b), b] = plain_pair(builder("loopback"), frugal);
    let (b, _) = share(b);
    let long = btl::Bytes::from(vec![0; 20_000]);
    let mut sent = 0;
    loop {
        a.send_owned(to_b, TAG, long.clone()).unwrap();
        sent += 1;
        assert!(sent < 2000, "nothing holds the sender back");
        if a.wait(Duration::from_millis(200), |_| {}).unwrap() == 0 {
            break;
        }
    }
    a.send(to_b, TAG, b"last").unwrap();
    let (_a, _) = share((a, to_b));
    for _ in 0..sent {
        assert!(matches!(b.recv().unwrap(), Delivery::Dropped { .. }));
    }
    assert_eq!(data(b.recv().unwrap()), b"last");
}

/// In processes of its own, so that no other test's driver is counted.
#[test]
fn an_idle_driver_sleeps() {
    test_ranks(2, PATIENCE, |job| {
        let node = SharedNode::new(builder("sm").open().unwrap()).unwrap();
        let peer = node
            .add_procs(&job.exchange(node.address()).unwrap())
            .unwrap()[1 - job.rank()];
        node.send(peer, TAG, b"hello").unwrap();
        assert_eq!(data(node.recv().unwrap()), b"hello");
        await_sleep("btl-driver");
        job.barrier().unwrap();
    })
    .unwrap_or_else(|error| panic!("{error}"));
}
