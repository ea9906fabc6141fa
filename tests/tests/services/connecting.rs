//! Names, ports, deadlines and errors, as a user of `TcpStream` would try them.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::time::Duration;

use btl::service::{Client, Service, ServiceError};
use btl::shared::Delivery;
use btl::{Error, Event};
use btl_tests::{HandJob, Watchdog, eventually};

use crate::checks::{self, KEY, TAG, builder, client, data, refusal, server, shared};

const BRIEF: Duration = Duration::from_millis(100);

fn kind(error: ServiceError) -> ErrorKind {
    io::Error::from(Error::from(error)).kind()
}

#[test]
fn a_client_gets_the_best_transport_that_both_have() {
    let _watchdog = Watchdog::start();
    let (_server, address) = server(builder("loopback,sm,tcp"), Service::new(KEY));
    for (has, gets) in [("loopback,sm,tcp", "sm"), ("tcp", "tcp")] {
        let (node, peer) = client(builder(has), address);
        let route = node.inspect(|node| node.route(peer)).unwrap().unwrap();
        assert_eq!(route.transport, Some(gets));
    }
    let (_server, address) = server(builder("sm"), Service::new(KEY));
    let text = refusal(shared(builder("tcp")).connect_to(address, Client::new(KEY))).to_string();
    assert!(
        text.contains("sm: the peer has not opened this transport"),
        "{text}"
    );
}

#[test]
fn loopback_admits_callers_too() {
    let _watchdog = Watchdog::start();
    checks::a_member_admits_callers_that_it_has_not_added("loopback");
}

#[test]
fn names_and_both_families_of_address_work() {
    let _watchdog = Watchdog::start();
    let (server, node) = (shared(builder("tcp")), shared(builder("tcp")));
    for (listens, calls) in [
        ("localhost:0", "localhost"),
        ("127.0.0.1:0", "localhost"),
        (" [::1]:0\n", " [::1]"),
    ] {
        let port = server.listen(listens, Service::new(KEY)).unwrap().port();
        node.connect_to(format!("{calls}:{port}\n"), Client::new(KEY))
            .unwrap();
        assert!(server.accept_client().unwrap().1.address.ip().is_loopback());
    }
}

#[test]
fn what_can_never_work_fails_at_once() {
    let _watchdog = Watchdog::start();
    let (server, address) = server(builder("tcp"), Service::new(KEY));
    let for_ever = |key: &[u8]| Client::new(key).timeout(Duration::MAX);
    for text in [
        "",
        "localhost",
        ":80",
        "localhost:0",
        "localhost:65536",
        "http://localhost:80",
    ] {
        let error = refusal(server.connect_to(text, for_ever(b"k")));
        assert!(
            matches!(error, ServiceError::NotHostAndPort { .. }),
            "{text}"
        );
    }
    for text in ["", "localhost", "localhost:http!"] {
        let error = refusal(server.listen(text, Service::new(KEY)));
        assert!(
            matches!(error, ServiceError::NotHostAndPort { .. }),
            "{text}"
        );
    }
    for key in [&[][..], &[0; 1025]] {
        assert_eq!(
            kind(refusal(server.connect_to(address, for_ever(key)))),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            kind(refusal(server.listen("127.0.0.1:0", Service::new(key)))),
            ErrorKind::InvalidInput
        );
    }
    let long = refusal(server.connect_to(address, for_ever(b"k").name("n".repeat(1025))));
    assert!(matches!(long, ServiceError::NameLength { len: 1025, .. }));
    assert_eq!(
        kind(refusal(server.listen(address, Service::new(KEY)))),
        ErrorKind::AddrInUse
    );

    let wrong = refusal(server.connect_to(address, for_ever(b"another key")));
    assert!(wrong.to_string().starts_with("wrong key"), "{wrong}");
    assert!(server.recv_timeout(Duration::ZERO).unwrap().is_none());

    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    std::thread::scope(|scope| {
        let greets = scope.spawn(|| {
            let (mut socket, _) = other.accept().unwrap();
            io::Write::write_all(&mut socket, b"220 ready\r\n").unwrap();
            socket
        });
        let error = refusal(server.connect_to(other.local_addr().unwrap(), for_ever(b"k")));
        assert!(matches!(error, ServiceError::NotAService { .. }), "{error}");
        drop(greets.join());
    });
}

#[test]
fn a_server_that_is_absent_or_silent_runs_into_the_deadline() {
    let _watchdog = Watchdog::start();
    let (node, nobody) = (shared(builder("tcp")), HandJob::new(1));
    let once = Client::new(KEY).timeout(Duration::MAX).retry(false);
    for client in [once, Client::new(KEY).timeout(BRIEF)] {
        assert_eq!(
            kind(refusal(node.connect_to(nobody.root(), client))),
            ErrorKind::ConnectionRefused
        );
    }
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let error = refusal(node.connect_to(
        silent.local_addr().unwrap(),
        Client::new(KEY).timeout(BRIEF),
    ));
    assert!(
        error.to_string().contains("no program has answered"),
        "{error}"
    );
    assert_eq!(kind(error), ErrorKind::TimedOut);
}

#[test]
fn other_peers_are_served_while_a_call_waits_and_closing_completes_it() {
    let _watchdog = Watchdog::start();
    let (server, address) = server(builder("sm"), Service::new(KEY));
    let (mut node, silent) = (
        builder("sm").open().unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (waker, silent_address) = (node.waker().unwrap(), silent.local_addr().unwrap());
    node.connect_to(address, Client::new(KEY), |_| {}).unwrap();
    server
        .send(server.accept_client().unwrap().0, TAG, b"meanwhile")
        .unwrap();
    let for_ever = Client::new(KEY).timeout(Duration::MAX);
    let outcome = node.connect_to(silent_address, for_ever.clone(), |event| {
        assert!(matches!(event, Event::Message(it) if it.data() == b"meanwhile"));
        waker.wake();
    });
    assert!(matches!(outcome, Err(Error::Woken)));

    let (id, mut ended) = (
        node.begin_connect_to(silent_address, for_ever).unwrap(),
        Vec::new(),
    );
    let note = |event: Event<'_>| {
        if let Event::Completed(call) = event {
            ended.push((call.id, call.result.is_ok()));
        }
    };
    node.close_with(note).unwrap();
    assert_eq!(ended, [(id, false)]);
}

#[test]
fn a_server_that_stops_listening_keeps_its_clients() {
    let _watchdog = Watchdog::start();
    let (server, address) = server(builder("tcp"), Service::new(KEY));
    let (node, peer) = client(builder("tcp"), address);
    server.stop_listening().unwrap();
    let late = refusal(node.connect_to(address, Client::new(KEY).retry(false)));
    assert_eq!(kind(late), ErrorKind::ConnectionRefused);
    node.send(peer, TAG, b"still here").unwrap();
    assert_eq!(data(server.recv_tagged(TAG)), b"still here");
}

/// As a server that only accepts streams does.
#[test]
fn a_server_that_never_receives_keeps_the_news_of_only_so_many_clients() {
    let _watchdog = Watchdog::start();
    let ((server, address), node) = (
        server(builder("tcp"), Service::new(KEY)),
        shared(builder("tcp")),
    );
    for _ in 0..1100 {
        node.del_procs(&[node.connect_to(address, Client::new(KEY)).unwrap()])
            .unwrap();
    }
    eventually("all are gone", || {
        server.inspect(|it| it.peers().count()).unwrap() == 0
    });
    let kept: Vec<_> =
        std::iter::from_fn(|| server.recv_timeout(Duration::ZERO).unwrap()).collect();
    let joined = kept
        .iter()
        .filter(|it| matches!(it, Delivery::Joined { .. }));
    assert_eq!((joined.count(), kept.len()), (1024, 2048));
}
