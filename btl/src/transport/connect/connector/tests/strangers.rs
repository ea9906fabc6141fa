//! Others at the listener, and others at the address that is called.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::*;
use crate::transport::connect::strangers::GREETING_TIMEOUT;

pub(super) fn call(side: &Side, saying: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(side.address()).unwrap();
    stream.write_all(saying).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

#[track_caller]
fn assert_dropped_unanswered(side: &mut Side, mut stream: &TcpStream) {
    until(|| {
        side.step(Duration::ZERO);
        match stream.read(&mut [0]) {
            Ok(len) => len == 0 || panic!("it was answered"),
            Err(error) => error.kind() != std::io::ErrorKind::WouldBlock,
        }
    });
}

#[test]
fn junk_is_dropped() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    drop(call(&b, b""));
    for saying in [&b"GET / HTTP/1.1\r\n"[..], &[0xff; 999]] {
        let stranger = call(&b, saying);
        assert_dropped_unanswered(&mut b, &stranger);
    }
    assert!(b.outcomes.is_empty());
    a.connector.connect(PEER);
    assert_connect(&mut a, &mut b);
}

#[test]
fn silent_callers_are_capped_and_timed_out_and_hold_nobody_up() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[("btl.max_pending_handshakes", "4")]);
    let silent: Vec<_> = (0..40).map(|n| call(&b, &b"btl"[..n % 4])).collect();
    assert_dropped_unanswered(&mut b, &silent[35]);
    assert_eq!(b.connector.sockets.len(), 4);

    a.connector.connect(PEER);
    until(|| {
        a.step(MILLISECOND);
        b.step(Duration::ZERO);
        !b.outcomes.is_empty()
    });
    assert_joined(a.socket(), b.socket());
    b.step(GREETING_TIMEOUT);
    assert!(b.connector.sockets.is_empty());
}

#[test]
fn a_caller_that_was_dropped_calls_again() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    let impatient = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    a.reroute(&[impatient.local_addr().unwrap()]);
    a.connector.connect(PEER);
    a.step(MILLISECOND);
    drop(impatient.accept().unwrap());
    impatient.set_nonblocking(true).unwrap();
    // Far past its deadline, but it was busy.
    a.step(Duration::from_secs(3600));
    until(|| {
        a.step(MILLISECOND);
        impatient.accept().is_ok()
    });
    assert!(a.outcomes.is_empty() && a.connector.retries() > 0);
    b.connector.connect(PEER);
    assert_connect(&mut a, &mut b);
}

#[test]
fn a_silent_host_and_another_node_do_not_keep_a_caller_from_the_right_address() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut other = Side::new(Kind::Tcp, 3, &[]);
    other.add(PEER, &a);
    a.reroute(&[silent.local_addr().unwrap(), other.address(), b.address()]);
    a.connector.connect(PEER);
    until(|| {
        for side in [&mut a, &mut b, &mut other] {
            side.step(MILLISECOND);
        }
        !b.outcomes.is_empty()
    });
    assert_joined(a.socket(), b.socket());
    assert!(other.outcomes.is_empty() && a.connector.sockets.is_empty());
}

#[test]
fn another_program_at_the_address_is_not_called_again() {
    let (mut a, _b) = Side::pair(Kind::Tcp, &[]);
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    a.reroute(&[server.local_addr().unwrap()]);
    a.connector.connect(PEER);
    a.step(MILLISECOND);
    let (mut stream, _) = server.accept().unwrap();
    stream.write_all(b"220 ready\r\n").unwrap();
    until(|| {
        a.step(Duration::ZERO);
        !a.outcomes.is_empty()
    });
    let text = a.cause().to_string();
    assert!(
        text.contains("something else answered; 1 attempt"),
        "{text}"
    );
}
