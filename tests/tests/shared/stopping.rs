//! Panics, timeouts, aborts and the waker, on the handles for threads.

use std::io::{ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use btl::shared::{Delivery, SharedNode};
use btl::snapshot::{Awaited, PeerState};
use btl::{Access, Error, Node, Peer};
use btl_tests::eventually;

use crate::{TAG, builder, data, pair, plain_pair, share};

crate::on_each_transport!(
    a_panic_resets_its_stream_and_spares_the_others,
    a_node_that_has_seen_a_panic_says_goodbye_only_when_closed,
    a_reset_that_finds_no_room_is_not_covered_by_a_goodbye,
    every_call_that_waits_takes_a_timeout,
    aborting_and_abandoning_end_the_calls_that_wait,
    a_waker_ends_the_calls_that_wait_or_else_the_next,
    a_stream_that_was_opened_before_the_handle_was_made_works,
    a_waker_stops_a_receiver_that_never_has_to_wait,
    a_close_that_is_stuck_can_be_seen_and_cut_short,
    a_snapshot_shows_a_writer_that_waits,
);

const BRIEF: Duration = Duration::from_millis(20);

/// Drops `value` in a panic.
fn crash(value: impl Send + 'static) {
    let crashed = thread::spawn(move || {
        let _value = value;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(crashed.join().is_err());
}

/// A shared node, and a plain one that is connected to it and is then left alone.
pub(crate) fn with_hung_peer<T>(transport: &str, wrap: impl FnOnce(Node) -> T) -> (T, Peer, Node) {
    let [(mut node, peer), (mut hung, _)] = plain_pair(builder(transport), builder(transport));
    node.send(peer, TAG, b"").unwrap();
    while hung.progress(|_| {}).unwrap() == 0 {
        node.progress(|_| {}).unwrap();
    }
    hung.set_close_timeout(Duration::ZERO);
    (wrap(node), peer, hung)
}

fn a_panic_resets_its_stream_and_spares_the_others(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let ends = |channel| {
        (
            a.stream(to_b, channel).unwrap(),
            b.stream(to_a, channel).unwrap(),
        )
    };
    let (mut writer, mut reader) = ends(0);
    writer.write_all(b"half").unwrap();
    crash(writer.clone());
    let mut read = Vec::new();
    let error = reader.read_to_end(&mut read).unwrap_err();
    assert_eq!(
        (error.kind(), &read[..]),
        (ErrorKind::ConnectionReset, &b"half"[..])
    );
    assert!(writer.write(b"more").is_err());

    let (mut writer, reader) = ends(1);
    writer.write_all(b"whole").unwrap();
    writer.shutdown(std::net::Shutdown::Write).unwrap();
    crash(writer);
    assert_eq!(std::io::read_to_string(reader).unwrap(), "whole");

    let (writer, mut reader) = ends(2);
    writer.reset();
    assert_eq!(
        reader.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

fn a_node_that_has_seen_a_panic_says_goodbye_only_when_closed(transport: &str) {
    for closes in [false, true] {
        let [(a, to_b), (b, _)] = pair(transport);
        crash(a.clone());
        a.send(to_b, TAG, b"alive").unwrap();
        assert_eq!(data(b.recv().unwrap()), b"alive");
        if closes {
            a.close().unwrap();
        }
        drop(a);
        match b.recv().unwrap() {
            Delivery::Left(_) => assert!(closes),
            Delivery::Lost { .. } => assert!(!closes),
            other => panic!("{other:?}"),
        }
    }
}

fn a_reset_that_finds_no_room_is_not_covered_by_a_goodbye(transport: &str) {
    // The window is more than any transport holds.
    let wide = builder(transport).param("btl.stream_window", "256m");
    let [(a, to_b), (b, to_a)] = plain_pair(builder(transport), wide).map(share);
    let (mut near, mut far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    near.write_all(b"x").unwrap();
    near.set_write_timeout(Some(BRIEF));
    // Nothing drives the reader's node while this looks at it.
    let fill = |_: &Node| {
        let written = std::iter::from_fn(|| near.write(&[0; 65536]).ok()).sum::<usize>();
        crash(near);
        written
    };
    let written = b.inspect(fill).unwrap();
    assert!(written < 200 << 20);
    a.close().unwrap();
    let mut got = Vec::new();
    let error = far.read_to_end(&mut got).unwrap_err();
    assert_eq!(
        (error.kind(), got.len()),
        (ErrorKind::ConnectionReset, 1 + written)
    );
}

fn every_call_that_waits_takes_a_timeout(transport: &str) {
    for closes in [false, true] {
        let (node, peer, mut hung) = with_hung_peer(transport, |it| SharedNode::new(it).unwrap());
        let region = hung.register_region(vec![0; 8], Access::ALL).unwrap();
        let (node, key, long) = (node.with_timeout(BRIEF), region.key(), vec![0; 64 << 20]);
        let calls = [
            node.recv().map(drop),
            node.get(peer, &key, 0, vec![0; 8]).map(drop),
            node.put(peer, &key, 0, vec![0; 8]),
            node.fetch_add(peer, &key, 0, 1).map(drop),
            node.compare_swap(peer, &key, 0, 0, 1).map(drop),
            node.send_owned(peer, TAG, long.clone()),
            (0..).try_for_each(|_| node.send(peer, TAG, &long[..1000])),
            node.send_with(peer, TAG, &long[..1000], |_| {}),
        ];
        for call in calls {
            assert!(
                matches!(call, Err(Error::TimedOut { timeout: BRIEF, .. })),
                "{call:?}"
            );
        }
        let ended = if closes {
            node.close()
        } else {
            node.del_procs(&[peer])
        };
        assert!(
            matches!(ended, Err(Error::CloseTimeout { timeout: BRIEF, .. })),
            "{ended:?}"
        );
    }
}

fn aborting_and_abandoning_end_the_calls_that_wait(transport: &str) {
    for abandons in [false, true] {
        let (node, peer, hung) = with_hung_peer(transport, |it| SharedNode::new(it).unwrap());
        let mut stream = node.stream(peer, 0).unwrap();
        thread::scope(|scope| {
            let sending = scope.spawn(|| node.send_owned(peer, TAG, vec![0; 64 << 20]));
            let reading = scope.spawn(|| stream.read(&mut [0]));
            let is_waiting = || node.snapshot().unwrap().peers[0].queued_bytes > 1 << 20;
            eventually("the send waits", is_waiting);
            match abandons {
                true => node.abandon(),
                false => node.abort(peer).unwrap(),
            }
            let sent = sending.join().unwrap();
            assert!(
                matches!(sent, Err(Error::Aborted { .. } | Error::Closed)),
                "{sent:?}"
            );
            assert!(reading.join().unwrap().is_err());
        });
        let hung = SharedNode::new(hung).unwrap();
        let last = std::iter::repeat_with(|| hung.recv().unwrap());
        let mut ends = last.filter(|it| !matches!(it, Delivery::Dropped { .. }));
        assert!(matches!(ends.next(), Some(Delivery::Lost { .. })));
    }
}

fn a_waker_ends_the_calls_that_wait_or_else_the_next(transport: &str) {
    let [(a, _), (b, to_a)] = pair(transport);
    let waker = a.waker().unwrap();
    waker.wake();
    assert!(matches!(a.recv(), Err(Error::Woken)));
    thread::scope(|scope| {
        let waiting = [(); 2].map(|()| scope.spawn(|| a.recv()));
        while !waiting.iter().all(|thread| thread.is_finished()) {
            thread::sleep(BRIEF);
            waker.wake();
        }
        assert!(
            waiting
                .into_iter()
                .all(|it| matches!(it.join(), Ok(Err(Error::Woken))))
        );
    });
    b.send(to_a, TAG, b"afterwards").unwrap();
    assert_eq!(data(a.recv().or_else(|_| a.recv()).unwrap()), b"afterwards");
}

fn a_waker_stops_a_receiver_that_never_has_to_wait(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    (0..400).for_each(|_| b.send(to_a, TAG, b"").unwrap());
    let has_all = || {
        a.snapshot().unwrap().peers[to_b.index()]
            .traffic
            .messages_received
            == 400
    };
    eventually("the inbox is full", has_all);
    a.waker().unwrap().wake();
    let mut received = 0;
    while a.recv().is_ok() {
        received += 1;
        thread::sleep(BRIEF);
    }
    assert!(received < 400);
    (received..400).for_each(|_| drop(data(a.recv().unwrap())));
}

fn a_close_that_is_stuck_can_be_seen_and_cut_short(transport: &str) {
    for how in ["timeout", "abort", "abandon"] {
        let (node, peer, _hung) = with_hung_peer(transport, |it| SharedNode::new(it).unwrap());
        let sent = node
            .with_timeout(BRIEF)
            .send_owned(peer, TAG, vec![0; 64 << 20]);
        assert!(sent.is_err());
        thread::scope(|scope| {
            let closing = scope.spawn(|| node.close());
            let is_closing = || node.snapshot().unwrap().peers[0].state == PeerState::Deleting;
            eventually("the node closes", is_closing);
            match how {
                "timeout" => assert!(node.with_timeout(BRIEF).close().is_err()),
                "abort" => node.abort(peer).unwrap(),
                _ => node.abandon(),
            }
            match (how, closing.join().unwrap().unwrap_err()) {
                ("timeout", Error::CloseTimeout { timeout: BRIEF, .. })
                | ("abort", Error::Aborted { .. })
                | ("abandon", Error::Closed) => {}
                other => panic!("{other:?}"),
            }
        });
    }
}

fn a_snapshot_shows_a_writer_that_waits(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let shows = |awaited| {
        let oldest = || a.snapshot().unwrap().peers[0].oldest.map(|it| it.waits_for);
        eventually("the snapshot shows it", || oldest() == awaited);
    };
    let mut writer = a.stream(to_b, 0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&[0; 1 << 20]).unwrap());
        shows(Some(Awaited::StreamEnd));
        let mut reader = b.stream(to_a, 0).unwrap();
        shows(Some(Awaited::StreamReader));
        reader.read_exact(&mut vec![0; 1 << 20]).unwrap();
        shows(None);
    });
    let is_up_to_date = || a.snapshot().unwrap().last_polled == Some(Duration::ZERO);
    thread::sleep(BRIEF);
    eventually("an idle driver counts as polling", is_up_to_date);
}

fn a_stream_that_was_opened_before_the_handle_was_made_works(transport: &str) {
    let [early, (mut late, to_early)] = plain_pair(builder(transport), builder(transport));
    let (early, to_late) = share(early);
    let mut theirs = early.stream(to_late, 0).unwrap();
    while late.traffic(to_early).unwrap().messages_received == 0 {
        late.wait(BRIEF, |event| panic!("{event:?}")).unwrap();
    }
    let late = SharedNode::new(late).unwrap();
    late.stream(to_early, 0)
        .unwrap()
        .write_all(b"late")
        .unwrap();
    assert_eq!(std::io::read_to_string(&mut theirs).unwrap(), "late");
}

#[test]
fn a_stream_past_the_limit_is_refused_until_the_peer_catches_up() {
    let _watchdog = btl_tests::Watchdog::start();
    let roomy = || builder("loopback").param("btl.max_operations", 4096);
    let [(a, to_b), (b, to_a)] = plain_pair(roomy(), roomy()).map(share);
    let mut first = a.stream(to_b, 0).unwrap();
    let _rest: Vec<_> = (1..1 << 16).map(|_| a.stream(to_b, 1).unwrap()).collect();
    let refused = a.stream(to_b, 2);
    assert!(matches!(
        refused,
        Err(Error::TooManyStreams { limit: 65536, .. })
    ));

    let mut theirs = b.stream(to_a, 0).unwrap();
    first.write_all(b"x").unwrap();
    theirs.read_exact(&mut [0]).unwrap();
    a.stream(to_b, 2).unwrap();
    a.abandon();
}

#[test]
fn a_snapshot_is_printable_and_serialisable() {
    let (node, peer, hung) = with_hung_peer("tcp", |it| SharedNode::new(it).unwrap());
    let sent = node
        .with_timeout(BRIEF)
        .send_owned(peer, TAG, vec![0; 8 << 20]);
    assert!(sent.is_err());
    let snapshot = node.snapshot().unwrap();
    let (text, json) = (
        snapshot.to_string(),
        serde_json::to_value(&snapshot).unwrap(),
    );
    let whom = hung.snapshot().node;
    for part in [
        &whom,
        "connected on tcp",
        "8388608 B queued",
        "the peer to fetch it",
    ] {
        assert!(text.contains(part), "{text}");
    }
    let peer_row = &json["peers"][0];
    assert_eq!(
        (&peer_row["peer"], &peer_row["state"]),
        (&0.into(), &"connected".into())
    );
    assert_eq!(peer_row["oldest"]["waits_for"], "fetch");
    assert!(peer_row["oldest"]["age"].is_f64() && peer_row["last_heard"].is_f64());
    assert_eq!(peer_row["traffic"]["bytes_sent"], 0);
    node.abandon();
}
