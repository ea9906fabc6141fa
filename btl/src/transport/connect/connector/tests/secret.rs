//! What an eavesdropper or a wrong listener gets from a handshake.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::strangers::call;
use super::*;
use crate::proof::OPENING_LEN;
use crate::transport::connect::strangers::GREETING_TIMEOUT;

/// Has `a` call a listener of the test's, and returns that listener's end.
fn intercept(a: &mut Side) -> TcpStream {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    a.reroute(&[listener.local_addr().unwrap()]);
    a.connector.connect(PEER);
    a.step(MILLISECOND);
    let (stream, _) = listener.accept().unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// Connects the two through a relay that passes one byte at a time, and returns what each said.
fn record(a: &mut Side, b: &mut Side) -> [Vec<u8>; 2] {
    let (ends, mut said) = ([intercept(a), call(b, b"")], [Vec::new(), Vec::new()]);
    ends.iter().for_each(|end| end.set_nodelay(true).unwrap());
    until(|| {
        for from in 0..2 {
            let mut byte = [0];
            if (&ends[from]).read(&mut byte).is_ok_and(|len| len == 1) {
                (&ends[1 - from]).write_all(&byte).unwrap();
                said[from].extend(byte);
            }
        }
        a.step(Duration::ZERO);
        b.step(Duration::ZERO);
        !b.outcomes.is_empty()
    });
    let _connected = [a.socket(), b.socket()];
    said
}

/// What the listener says before it hangs up.
fn read_to_end(side: &mut Side, mut stream: &TcpStream) -> Vec<u8> {
    let mut heard = Vec::new();
    until(|| {
        side.step(Duration::ZERO);
        let read = stream.read_to_end(&mut heard);
        !read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    });
    heard
}

#[test]
fn a_recorded_handshake_holds_no_secret_and_its_replay_is_refused() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    let [caller, listener] = record(&mut a, &mut b);
    for side in [&a, &b] {
        let secret = side.connector.identity.secret().to_bytes();
        for said in [&caller, &listener] {
            assert!(
                !said
                    .windows(6)
                    .any(|it| secret.windows(6).any(|part| part == it))
            );
        }
    }

    // These have the same identities, and have not connected.
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    let replay = call(&b, &caller);
    assert_eq!(read_to_end(&mut b, &replay).len(), OPENING_LEN);
    assert!(b.gate.1.is_empty() && b.outcomes.is_empty() && b.connector.sockets.is_empty());

    let mut impostor = intercept(&mut a);
    impostor.write_all(&listener).unwrap();
    assert_eq!(
        read_to_end(&mut a, &impostor).len(),
        OPENING_LEN,
        "only a greeting"
    );
    assert!(a.cause().to_string().contains("something else answered"));
}

#[test]
fn a_replayed_greeting_holds_one_socket_and_keeps_nobody_out() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    let [caller, _] = record(&mut a, &mut b);
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    let replays: Vec<_> = (0..20).map(|_| call(&b, &caller[..OPENING_LEN])).collect();
    read_to_end(&mut b, &replays[19]);
    assert_eq!(b.connector.sockets.len(), 1);
    a.connector.connect(PEER);
    until(|| {
        a.step(MILLISECOND);
        b.step(MILLISECOND);
        !b.outcomes.is_empty()
    });
    assert_joined(a.socket(), b.socket());
}

#[test]
fn a_wrong_secret_gets_nothing_that_the_key_has_made() {
    let mut b = Side::new(Kind::Tcp, 2, &[]);
    let greeting = handshake::key_of(&Identity::for_tests(3)).greet([7; 16]);
    let stranger = call(&b, &greeting);
    let answer = read_to_end(&mut b, &stranger);
    assert!(answer.len() == OPENING_LEN && answer[5..].iter().all(|&byte| byte == 0));
    assert!(b.gate.1.is_empty());
}

#[test]
fn a_caller_may_be_busy_between_its_greeting_and_its_response() {
    let (mut a, mut b) = Side::pair(Kind::Unix, &[("btl.max_pending_handshakes", "1")]);
    a.connector.connect(PEER);
    a.step(MILLISECOND);
    let stage = |side: &Side| side.connector.describe(PEER).unwrap();
    assert!(stage(&a).contains("no program has answered"));
    (0..3).for_each(|_| b.step(100 * GREETING_TIMEOUT));
    a.step(300 * GREETING_TIMEOUT);
    assert!(stage(&a).contains("has yet to add this node"));
    assert_connect(&mut a, &mut b);
    assert_eq!(a.connector.retries(), 0);
}

/// Has `a` call `b` with the secret of one client, and claim the id of `claimed`. It gives the ids
/// that `b`'s node is asked about.
fn call_as_client(holds: NodeId, claimed: NodeId) -> Vec<NodeId> {
    let mut b = Side::new(Kind::Tcp, 2, &[]);
    let server = b.node().as_known_to(holds);
    let nonce = handshake::nonce_for(server, [9; 16]);
    let key = handshake::key_of_client(&b.connector.identity, nonce);
    let (mut caller, mut challenge) = (call(&b, &key.greet(nonce)), [0; OPENING_LEN]);
    until(|| {
        b.step(Duration::ZERO);
        caller.read_exact(&mut challenge).is_ok()
    });
    let introduction = handshake::Introduction {
        caller: claimed,
        round: Round(0),
        lane: Lane::MAIN,
    };
    let response = key.respond(nonce, &challenge).unwrap().unwrap();
    caller
        .write_all(&[&response[..], &introduction.encode()].concat())
        .unwrap();
    until(|| {
        b.step(Duration::ZERO);
        !b.gate.1.is_empty() || b.connector.sockets.is_empty()
    });
    // A client that is left waiting holds its socket only so long.
    b.step(GREETING_TIMEOUT);
    assert!(b.connector.sockets.is_empty());
    b.gate.1
}

#[test]
fn a_clients_secret_is_good_for_its_own_id_alone() {
    let member = Identity::for_tests(1).node();
    let [own, other] = [[1; 8], [2; 8]].map(|random| member.as_new_client(random));
    assert_eq!(call_as_client(own, own)[0], own);
    for claimed in [other, member, member.as_known_to(own)] {
        assert_eq!(call_as_client(own, claimed), []);
    }
}
