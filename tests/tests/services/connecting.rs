//! Names, ports, deadlines and errors, as a user of `TcpStream` would try them.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::time::Duration;

use btl::help::Help;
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

#[test]
fn messages_that_nobody_takes_do_not_lock_clients_out_for_good() {
    let _watchdog = Watchdog::start();
    let (warn, warnings) = std::sync::mpsc::channel();
    let help = Help::callback(move |message| drop(warn.send(message.to_string())));
    let careless = builder("tcp").param("btl.close_timeout", "1s").help(help);
    let (server, address) = server(careless, Service::new(KEY).max_clients(2));
    let node = shared(builder("tcp"));
    for number in 0..3 {
        let mut peer = None;
        eventually("there is a place", || {
            peer = node.connect_to(address, Client::new(KEY)).ok();
            peer.is_some()
        });
        node.send(peer.unwrap(), TAG, &[number]).unwrap();
        node.del_procs(&[peer.unwrap()]).unwrap();
    }
    assert!(warnings.recv().unwrap().contains("has dropped 1 messages"));
    assert_eq!([(); 2].map(|()| data(server.recv_tagged(TAG))), [[1], [2]]);
}

#[test]
fn a_server_that_receives_everything_loses_nothing_however_slow_it_is() {
    let _watchdog = Watchdog::start();
    let slow = builder("tcp").param("btl.close_timeout", "100ms");
    let (server, address) = server(slow, Service::new(KEY).max_clients(1));
    let (node, peer) = client(builder("tcp"), address);
    assert!(matches!(server.recv(), Ok(Delivery::Joined { .. })));
    node.send(peer, TAG, b"kept").unwrap();
    node.del_procs(&[peer]).unwrap();
    std::thread::sleep(4 * BRIEF);
    let late = refusal(node.connect_to(address, Client::new(KEY)));
    assert!(matches!(late, ServiceError::Full { .. }));
    assert_eq!(data(server.recv()), b"kept");
}

#[test]
fn a_clients_further_streams_wait_until_others_end() {
    let _watchdog = Watchdog::start();
    let (server, address) = server(builder("sm"), Service::new(KEY));
    let (node, peer) = client(builder("sm"), address);
    let opened = [(); 1030].map(|()| node.stream(peer, 0).unwrap());
    let mut accepted = Vec::from([(); 1024].map(|()| server.accept_stream(0).unwrap()));
    for mut next in &opened[1024..] {
        let early = server.with_timeout(BRIEF / 10).accept_stream(0);
        assert!(matches!(early, Err(Error::TimedOut { .. })));
        accepted.swap_remove(0);
        let mut stream = server.accept_stream(0).unwrap();
        io::Write::write_all(&mut stream, b"x").unwrap();
        io::Read::read_exact(&mut next, &mut [0]).unwrap();
        accepted.push(stream);
    }
}

#[test]
fn a_node_that_is_closing_admits_no_caller() {
    let _watchdog = Watchdog::start();
    let open = shared(
        builder("tcp")
            .admit_callers()
            .param("btl.close_timeout", "1s"),
    );
    // It never answers, and so draws the closing out.
    let busy = builder("tcp").open().unwrap();
    let to_busy = open.add_procs(&[busy.address().clone()]).unwrap()[0];
    open.send(to_busy, TAG, b"").unwrap();
    let caller = shared(builder("tcp"));
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| open.close());
        eventually("it is closing", || open.connect(to_busy).is_err());
        let to_open = caller.add_procs(&[open.address().clone()]).unwrap()[0];
        caller.connect(to_open).unwrap();
        assert!(matches!(
            closing.join().unwrap(),
            Err(Error::CloseTimeout { .. })
        ));
    });
    caller.abandon();
}

#[test]
fn the_memory_of_an_abandoned_send_may_use_the_node_when_it_is_dropped() {
    struct Memory(btl::shared::SharedNode, std::sync::mpsc::Sender<bool>);
    impl AsRef<[u8]> for Memory {
        fn as_ref(&self) -> &[u8] {
            static BYTES: [u8; 200_000] = [0; 200_000];
            &BYTES
        }
    }
    impl Drop for Memory {
        fn drop(&mut self) {
            self.1.send(self.0.snapshot().is_ok()).unwrap();
        }
    }
    let _watchdog = Watchdog::start();
    let (node, mut late) = (shared(builder("sm")), builder("sm").open().unwrap());
    let peer = node.add_procs(&[late.address().clone()]).unwrap()[0];
    late.add_procs(&[node.address().clone()]).unwrap();
    let (tell, dropped) = std::sync::mpsc::channel();
    let memory = btl::Bytes::from_owner(Memory(node.clone(), tell));
    let sent = node
        .with_timeout(Duration::ZERO)
        .send_owned(peer, TAG, memory);
    assert!(matches!(sent, Err(Error::TimedOut { .. })));
    let late = btl::shared::SharedNode::new(late).unwrap();
    assert_eq!(data(late.recv()).len(), 200_000);
    assert!(dropped.recv().unwrap());
}
