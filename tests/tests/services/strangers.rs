//! Callers at a service's port that are no clients, and clients of another user.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use btl::service::{Client, Service};
use btl_tests::Watchdog;

use crate::checks::{KEY, TAG, builder, client, data, server, shared};

fn call(address: SocketAddr, saying: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(saying).unwrap();
    socket
}

/// What the server says before it hangs up.
fn answer(mut socket: &TcpStream) -> Vec<u8> {
    let mut heard = Vec::new();
    // Unread junk turns the end into a reset.
    let _ = socket.read_to_end(&mut heard);
    heard
}

#[test]
fn junk_gets_no_answer_and_silent_callers_make_way() {
    let _watchdog = Watchdog::start();
    let capped = builder("tcp").param("btl.max_pending_handshakes", 4);
    let (server, address) = server(capped, Service::new(KEY));
    for junk in [&b"GET / HTTP/1.1\r\n"[..], &[0xff; 999]] {
        assert_eq!(answer(&call(address, junk)), b"");
    }
    let silent: Vec<_> = (0..40).map(|n| call(address, &b"btl"[..n % 4])).collect();
    silent[..36]
        .iter()
        .for_each(|socket| assert_eq!(answer(socket), b""));
    let (node, peer) = client(builder("tcp"), address);
    node.send(peer, TAG, b"through").unwrap();
    assert_eq!(data(server.recv_tagged(TAG)), b"through");
}

/// The relay is also a port mapping: the client knows only its port.
#[test]
fn a_recorded_call_holds_no_secret_and_its_replay_is_refused() {
    let _watchdog = Watchdog::start();
    let (server, address) = server(builder("tcp"), Service::new(KEY));
    let (node, relay) = (
        shared(builder("tcp")),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let pass_on = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut said, mut byte) = (Vec::new(), [0]);
        to.set_nodelay(true).unwrap();
        while from
            .read_exact(&mut byte)
            .and_then(|()| to.write_all(&byte))
            .is_ok()
        {
            said.extend(byte);
        }
        let _ = to.shutdown(std::net::Shutdown::Write);
        said
    };
    let said = thread::scope(|scope| {
        let relaying = scope.spawn(|| {
            let (near, far) = (
                relay.accept().unwrap().0,
                TcpStream::connect(address).unwrap(),
            );
            thread::scope(|scope| {
                let back = scope.spawn(|| pass_on(&far, &near));
                [pass_on(&near, &far), back.join().unwrap()]
            })
        });
        let peer = node
            .connect_to(relay.local_addr().unwrap(), Client::new(KEY))
            .unwrap();
        node.send(peer, TAG, b"by the one port").unwrap();
        assert_eq!(data(server.recv_tagged(TAG)), b"by the one port");
        node.del_procs(&[peer]).unwrap();
        relaying.join().unwrap()
    });
    let holds = |part: &[u8]| {
        said.iter()
            .any(|it| it.windows(part.len()).any(|it| it == part))
    };
    assert!(holds(b"by the one port"));
    // An address has its secret behind a header and the node's id.
    let secrets = [&server, &node].map(|it| it.address().as_bytes()[22..38].to_vec());
    assert!(!holds(KEY.as_bytes()) && !secrets.iter().any(|secret| holds(secret)));

    let challenge = answer(&call(address, &said[0]));
    assert!(
        challenge.len() <= 53,
        "more than a challenge: {challenge:?}"
    );
}

/// The relay replaces the client's offer of the socket to tcp with the word that it has connected.
#[test]
fn a_caller_that_only_claims_to_have_connected_keeps_no_place() {
    const ADOPT: &[u8] = b"\x06\0\x04\x03\0tcp";
    const DONE: &[u8] = b"\x01\0\x05";
    let _watchdog = Watchdog::start();
    let patient = builder("tcp").param("btl.connect_timeout", "1000s");
    let (server, address) = server(patient, Service::new(KEY).max_clients(1));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let once = Client::new(KEY).retry(false);
            (shared(builder("tcp")).connect_to(relay.local_addr().unwrap(), once)).unwrap_err();
        });
        let (mut near, mut far) = (relay.accept().unwrap().0, call(address, b""));
        let mut back = (far.try_clone().unwrap(), near.try_clone().unwrap());
        scope.spawn(move || std::io::copy(&mut back.0, &mut back.1));
        let mut said = [0; 8192];
        loop {
            let len = near.read(&mut said).unwrap();
            assert!(len > 0, "the client has left without an offer");
            if said[..len].starts_with(ADOPT) {
                break far.write_all(DONE).unwrap();
            }
            far.write_all(&said[..len]).unwrap();
        }
    });
    let (node, peer) = client(builder("tcp"), address);
    node.send(peer, TAG, b"through").unwrap();
    assert_eq!(data(server.recv_tagged(TAG)), b"through");
}
