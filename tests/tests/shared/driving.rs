//! Who drives a shared node, whom its events wake, and taking deliveries by peer and by tag.

use std::io::{BufRead, IoSlice, Read, Write};
use std::thread::scope;
use std::time::Duration;

use btl::shared::Delivery;
use btl::{Access, Error, Tag};
use btl_tests::eventually;

use crate::{TAG, await_sleep, builder, data, mixed, pair, pattern, plain_pair, share};

crate::on_each_transport!(
    many_threads_each_hold_a_conversation,
    a_thread_that_waits_for_ever_hinders_no_other,
    the_driver_takes_over_when_the_last_waiter_goes_to_compute,
    deliveries_are_taken_by_peer_and_by_tag,
    messages_that_nobody_takes_stop_only_their_sender,
    streams_are_accepted_from_any_peer_in_order,
    a_stream_opened_before_the_handle_was_made_is_accepted,
    vectored_writes_and_borrowed_reads_keep_every_byte,
    many_streams_share_a_full_transport,
);

const BRIEF: Duration = Duration::from_millis(30);

fn many_threads_each_hold_a_conversation(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    scope(|scope| {
        for tag in (0..12).map(Tag::new) {
            let (a, b) = (&a, &b);
            scope.spawn(move || {
                for index in 0..200 {
                    a.send(to_b, tag, &pattern(index, index)).unwrap();
                    assert_eq!(data(a.recv_tagged(tag).unwrap()), pattern(index, index));
                }
            });
            scope.spawn(move || {
                for _ in 0..200 {
                    b.send(to_a, tag, &data(b.recv_tagged_from(to_a, tag).unwrap()))
                        .unwrap();
                }
            });
        }
    });
}

fn a_thread_that_waits_for_ever_hinders_no_other(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let name = format!("idler-{transport}");
    scope(|scope| {
        let idler = std::thread::Builder::new().name(name.clone());
        let idler = idler
            .spawn_scoped(scope, || b.recv_tagged(Tag::new(99)))
            .unwrap();
        for index in 0..300 {
            a.send(to_b, TAG, &mixed(index)).unwrap();
            assert!(data(b.recv_tagged(TAG).unwrap()) == mixed(index));
        }
        await_sleep(&name);
        b.send(to_a, TAG, b"while it sleeps").unwrap();
        assert_eq!(data(a.recv().unwrap()), b"while it sleeps");
        a.send(to_b, Tag::new(99), b"at last").unwrap();
        assert_eq!(data(idler.join().unwrap().unwrap()), b"at last");
    });
}

fn the_driver_takes_over_when_the_last_waiter_goes_to_compute(transport: &str) {
    let [(a, to_b), (b, _)] = pair(transport);
    let region = b.register_region(pattern(1, 8), Access::READ).unwrap();
    // The wait ends at once, after a spin, and after a sleep.
    for timeout in [Duration::ZERO, Duration::from_micros(50), BRIEF].repeat(5) {
        assert!(b.recv_timeout(timeout).unwrap().is_none());
        assert_eq!(
            a.get(to_b, &region.key(), 0, vec![0; 8]).unwrap(),
            pattern(1, 8)
        );
    }
}

fn deliveries_are_taken_by_peer_and_by_tag(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let [(c, _), _] = pair(transport);
    let (c_to_b, to_c) = (
        c.add_procs(&[b.address().clone()]),
        b.add_procs(&[c.address().clone()]),
    );
    let (c_to_b, to_c) = (c_to_b.unwrap()[0], to_c.unwrap()[0]);
    for number in 0..6 {
        a.send(to_b, Tag::new(number % 2), &[number as u8]).unwrap();
    }
    a.close().unwrap();
    c.send(c_to_b, Tag::new(1), b"from c").unwrap();
    assert_eq!(data(b.recv_from(to_c).unwrap()), b"from c");
    assert_eq!(data(b.recv_tagged(Tag::new(1)).unwrap()), [1]);
    assert_eq!(data(b.recv_tagged_from(to_a, Tag::new(1)).unwrap()), [3]);
    assert_eq!(data(b.recv().unwrap()), [0]);
    assert_eq!(
        [(); 3].map(|()| data(b.recv_from(to_a).unwrap())),
        [[2], [4], [5]]
    );
    let none_left = b.recv_tagged_from(to_a, Tag::new(1));
    assert!(
        matches!(none_left, Err(Error::PeerLeft { .. })),
        "{none_left:?}"
    );
    assert!(matches!(b.recv_from(to_a), Ok(Delivery::Left(_))));
    assert!(matches!(b.recv_from(to_a), Err(Error::PeerLeft { .. })));
    scope(|scope| {
        let waiting = scope.spawn(|| b.recv_tagged_from(to_c, TAG));
        c.abandon();
        assert!(matches!(
            waiting.join().unwrap(),
            Err(Error::PeerLost { .. })
        ));
    });
}

fn messages_that_nobody_takes_stop_only_their_sender(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let (wanted, mut unwanted) = (Tag::new(1), 0);
    // Twice the limit of the inbox, and within that of the queue behind it.
    while unwanted < 50 {
        a.send(to_b, TAG, &[0; 1000]).unwrap();
        unwanted += 1;
    }
    a.send(to_b, wanted, b"behind them").unwrap();
    assert!(matches!(
        b.with_timeout(BRIEF).recv_tagged(wanted),
        Err(Error::TimedOut { .. })
    ));

    let own = b.add_procs(&[b.address().clone()]).unwrap()[0];
    b.send(own, wanted, b"from another peer").unwrap();
    assert_eq!(data(b.recv_tagged(wanted).unwrap()), b"from another peer");
    (0..unwanted).for_each(|_| drop(b.recv_tagged_from(to_a, TAG).unwrap()));
    assert_eq!(data(b.recv_tagged(wanted).unwrap()), b"behind them");
}

fn streams_are_accepted_from_any_peer_in_order(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let near: Vec<_> = [5, 6, 5]
        .map(|channel| a.stream(to_b, channel).unwrap())
        .into();
    let far = [5, 6, 5].map(|channel| b.accept_stream(channel).unwrap());
    for (number, (mut near, far)) in near.into_iter().zip(far).enumerate() {
        near.write_all(&[number as u8]).unwrap();
        drop(near);
        assert_eq!(far.peer(), to_a);
        assert_eq!(
            std::io::read_to_string(far).unwrap().as_bytes(),
            [number as u8]
        );
    }
    assert!(matches!(
        b.with_timeout(BRIEF).accept_stream(5),
        Err(Error::TimedOut { .. })
    ));
    scope(|scope| {
        let waiting = scope.spawn(|| b.accept_stream(5));
        b.close().unwrap();
        assert!(matches!(waiting.join().unwrap(), Err(Error::Closed)));
    });
}

fn a_stream_opened_before_the_handle_was_made_is_accepted(transport: &str) {
    let [a, (mut b, to_a)] = plain_pair(builder(transport), builder(transport));
    let (a, to_b) = share(a);
    let mut near = a.stream(to_b, 0).unwrap();
    eventually("the opening comes", || {
        b.wait(BRIEF, |event| panic!("{event:?}")).unwrap();
        b.traffic(to_a).unwrap().messages_received > 0
    });
    let (b, mut word) = (share((b, to_a)).0, [0; 5]);
    let mut far = b.accept_stream(0).unwrap();
    near.write_all(b"early").unwrap();
    far.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"early");
}

fn vectored_writes_and_borrowed_reads_keep_every_byte(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let (mut near, far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    let sent = &pattern(0, 6_000_000)[..];
    let length = |random: &mut fastrand::Rng| random.usize(..1 << 18) >> random.u32(..18);
    scope(|scope| {
        scope.spawn(move || {
            let (mut random, mut rest) = (fastrand::Rng::with_seed(1), sent);
            while !rest.is_empty() {
                let mut unsliced = rest;
                let slices = [(); 9].map(|()| {
                    let len = length(&mut random).min(unsliced.len());
                    IoSlice::new(unsliced.split_off(..len).unwrap())
                });
                rest = &rest[near.write_vectored(&slices).unwrap()..];
            }
        });
        // What one clone has borrowed and not consumed is the other's to read.
        let (mut random, mut clones, mut got) =
            (fastrand::Rng::with_seed(2), [far.clone(), far], Vec::new());
        loop {
            let (wanted, stream) = (length(&mut random), &mut clones[random.usize(..2)]);
            let lent = stream.fill_buf().unwrap();
            if lent.is_empty() {
                break assert!(got == sent);
            } else if random.bool() {
                let used = &lent[..wanted.min(lent.len())];
                got.extend(used);
                let len = used.len();
                stream.consume(len);
            } else {
                stream.take(wanted as u64).read_to_end(&mut got).unwrap();
            }
        }
    });
}

fn many_streams_share_a_full_transport(transport: &str) {
    let small = || {
        builder(transport)
            .param("sm.ring_size", "16k")
            .param("tcp.sndbuf", "32k")
    };
    let [(a, to_b), (b, to_a)] = plain_pair(small(), small()).map(share);
    scope(|scope| {
        for number in 0..10 {
            let (mut near, mut far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
            scope.spawn(move || near.write_all(&pattern(number, 1_000_000)).unwrap());
            scope.spawn(move || {
                let mut got = Vec::new();
                far.read_to_end(&mut got).unwrap();
                assert!(got == pattern(number, 1_000_000));
            });
        }
    });
}
