//! `Stream`.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::thread::{self, scope};
use std::time::Duration;

use btl::shared::Stream;
use btl_tests::eventually;

use crate::{TAG, builder, data, pair, pattern, plain_pair, share};

crate::on_each_transport!(
    an_echo_survives_half_close,
    an_unread_stream_holds_one_window_and_hinders_nothing,
    a_full_inbox_holds_up_no_stream,
    streams_pair_up_by_channel_and_order,
    the_end_of_a_stream_reaches_both_directions,
    a_lost_peer_is_not_an_orderly_end,
    a_window_of_one_byte_works,
    the_limit_on_allocating_messages_does_not_concern_streams,
);

fn read_all(mut stream: &Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

fn an_echo_survives_half_close(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let (near, far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    let sent = pattern(3, 5_000_001);
    scope(|scope| {
        scope.spawn(move || std::io::copy(&mut &far, &mut &far).unwrap());
        scope.spawn(|| {
            let mut rest = &sent[..];
            for len in [1, 7, 4096, 70_000, 1 << 20].into_iter().cycle() {
                let (piece, later) = rest.split_at(len.min(rest.len()));
                (&near).write_all(piece).unwrap();
                rest = later;
                if rest.is_empty() {
                    break;
                }
            }
            near.shutdown(Shutdown::Write).unwrap();
            assert_eq!(
                (&near).write(b"x").unwrap_err().kind(),
                ErrorKind::BrokenPipe
            );
        });
        assert!(read_all(&near) == sent);
    });
}

fn an_unread_stream_holds_one_window_and_hinders_nothing(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    let (mut near, far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    near.write_all(&pattern(0, 300 << 10)).unwrap();
    near.set_write_timeout(Some(Duration::from_millis(20)));
    assert_eq!(near.write(b"x").unwrap_err().kind(), ErrorKind::WouldBlock);
    near.set_nonblocking(true);
    assert_eq!(
        near.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );

    a.send(to_b, TAG, b"message").unwrap();
    assert_eq!(data(b.recv().unwrap()), b"message");
    let other = b.stream(to_a, 1).unwrap();
    a.stream(to_b, 1).unwrap().write_all(b"stream").unwrap();
    assert_eq!(read_all(&other), b"stream");

    drop(near);
    assert!(read_all(&far) == pattern(0, 300 << 10));
}

fn a_full_inbox_holds_up_no_stream(transport: &str) {
    let full = builder(transport).param("btl.inbox_limit", 1);
    let [(a, to_b), (b, to_a)] = plain_pair(builder(transport), full).map(share);
    // The first fills the inbox, and the second waits for credit.
    for message in [b"one", b"two"] {
        a.send(to_b, TAG, message).unwrap();
    }
    let (mut near, far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    scope(|scope| {
        scope.spawn(move || near.write_all(&pattern(0, 3 << 20)).unwrap());
        assert!(read_all(&far) == pattern(0, 3 << 20));
    });
    assert_eq!([(); 2].map(|()| data(b.recv().unwrap())), [b"one", b"two"]);
}

fn streams_pair_up_by_channel_and_order(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    // More than may be in flight, so that some announcements have to wait for room.
    let near: Vec<_> = (0..40).map(|n| a.stream(to_b, n % 2).unwrap()).collect();
    let odd: Vec<_> = (0..20).map(|_| b.stream(to_a, 1).unwrap()).collect();
    let even: Vec<_> = (0..20).map(|_| b.stream(to_a, 0).unwrap()).collect();
    for (n, mut stream) in near.into_iter().enumerate() {
        stream.write_all(&[n as u8]).unwrap();
    }
    for n in 0..40 {
        assert_eq!(read_all(&[&even, &odd][n % 2][n / 2]), [n as u8]);
    }
}

fn the_end_of_a_stream_reaches_both_directions(transport: &str) {
    let [(a, to_b), (b, to_a)] = pair(transport);
    // Dropped before the other end is even opened.
    drop(a.stream(to_b, 0).unwrap());
    let mut far = b.stream(to_a, 0).unwrap();
    assert_eq!(read_all(&far), b"");
    assert_eq!(far.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);

    let (mut near, mut far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    scope(|scope| {
        scope.spawn(|| assert_eq!(read_all(&near), b""));
        near.shutdown(Shutdown::Read).unwrap();
    });
    eventually("the writer hears", || far.write(b"x").is_err());

    near.write_all(b"last words").unwrap();
    a.close().unwrap();
    assert_eq!(read_all(&far), b"last words");
    assert_eq!(
        near.write(b"x").unwrap_err().kind(),
        ErrorKind::NotConnected
    );
}

fn a_lost_peer_is_not_an_orderly_end(transport: &str) {
    let [(mut a, to_b), b] = plain_pair(builder(transport), builder(transport));
    let (b, to_a) = share(b);
    let mut far = b.stream(to_a, 0).unwrap();
    a.send(to_b, TAG, b"connected").unwrap();
    while b.recv_timeout(Duration::ZERO).unwrap().is_none() {
        a.wait(Duration::from_millis(1), |_| {}).unwrap();
    }
    // A node that is dropped by a panic says no goodbye.
    let crash = thread::spawn(move || {
        let _node = a;
        std::panic::resume_unwind(Box::new(()))
    });
    assert_eq!(
        far.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(
        far.write(b"x").unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert!(crash.join().is_err());
}

fn a_window_of_one_byte_works(transport: &str) {
    let narrow = builder(transport).param("btl.stream_window", 1);
    let [(a, to_b), (b, to_a)] = plain_pair(builder(transport), narrow).map(share);
    let (mut near, far) = (a.stream(to_b, 9).unwrap(), b.stream(to_a, 9).unwrap());
    scope(|scope| {
        scope.spawn(move || near.write_all(&pattern(0, 300)).unwrap());
        assert_eq!(read_all(&far), pattern(0, 300));
    });
}

fn the_limit_on_allocating_messages_does_not_concern_streams(transport: &str) {
    let frugal = builder(transport).param("btl.allocation_limit", 0);
    let [(a, to_b), (b, to_a)] = plain_pair(builder(transport), frugal).map(share);
    let (mut near, far) = (a.stream(to_b, 0).unwrap(), b.stream(to_a, 0).unwrap());
    near.write_all(&pattern(0, 300_000)).unwrap();
    drop(near);
    assert!(read_all(&far) == pattern(0, 300_000));
}

#[test]
fn a_stream_to_oneself_reads_what_it_writes() {
    let _watchdog = btl_tests::Watchdog::start();
    let [(a, _), _] = pair("loopback");
    let mut stream = a
        .stream(a.add_procs(&[a.address().clone()]).unwrap()[0], 0)
        .unwrap();
    stream.write_all(b"me").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&stream), b"me");
}
