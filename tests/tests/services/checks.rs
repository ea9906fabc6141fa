//! What a service does on every transport.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use btl::help::Help;
use btl::service::{Client, Service, ServiceError};
use btl::shared::{Delivery, SharedNode};
use btl::{Access, Buffer, Builder, Error, Event, Node, Peer, Tag};
use btl_tests::eventually;

pub(crate) const KEY: &str = "the key of this test";
pub(crate) const TAG: Tag = Tag::new(1);

macro_rules! run_on {
    ($transport:ident) => {
        mod $transport {
            crate::checks::run_on!(
                $transport:
                every_kind_of_transfer_works_both_ways,
                a_client_that_leaves_or_dies_is_forgotten,
                each_call_is_a_peer_of_its_own,
                a_server_refuses_with_a_reason_and_caps_its_clients,
                a_client_that_stalls_half_way_is_dropped,
                a_client_that_dies_half_way_frees_its_place_at_once,
                a_server_that_restarts_gets_its_port_back,
                a_member_admits_callers_that_it_has_not_added
            );
        }
    };
    ($transport:ident: $($check:ident),*) => {$(
        #[test]
        fn $check() {
            let _watchdog = btl_tests::Watchdog::start();
            crate::checks::$check(stringify!($transport));
        }
    )*};
}
pub(crate) use run_on;

pub(crate) fn builder(transports: &str) -> Builder {
    let builder = Node::builder()
        .with(btl_loopback::Loopback)
        .with(btl_sm::Sm);
    (builder.with(btl_openib::OpenIb).with(btl_tcp::Tcp))
        .param("btl.transports", transports)
        .param("tcp.if_include", "lo")
        .param("openib.control_if_include", "lo")
        .param("btl.close_timeout", "120s")
}

pub(crate) fn shared(builder: Builder) -> SharedNode {
    SharedNode::new(builder.open().unwrap()).unwrap()
}

pub(crate) fn server(builder: Builder, service: Service) -> (SharedNode, SocketAddr) {
    let node = shared(builder);
    let address = node.listen("127.0.0.1:0", service).unwrap();
    (node, address)
}

pub(crate) fn client(builder: Builder, address: SocketAddr) -> (SharedNode, Peer) {
    let node = shared(builder);
    let peer = node.connect_to(address, Client::new(KEY)).unwrap();
    (node, peer)
}

#[track_caller]
pub(crate) fn data(delivery: btl::Result<Delivery>) -> Vec<u8> {
    match delivery.unwrap() {
        Delivery::Message { data, .. } => data,
        other => panic!("expected a message, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn refusal(outcome: btl::Result<impl std::fmt::Debug>) -> ServiceError {
    match outcome {
        Err(Error::Service(error)) => error,
        other => panic!("{other:?}"),
    }
}

fn peers(node: &SharedNode) -> usize {
    node.inspect(|node| node.peers().count()).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + at / 251) as u8).collect()
}

pub(crate) fn every_kind_of_transfer_works_both_ways(transport: &str) {
    let (server, address) = server(builder(transport), Service::new(KEY));
    let client = shared(builder(transport));
    let to_server = client
        .connect_to(address, Client::new(KEY).name("é\n"))
        .unwrap();
    let (to_client, newcomer) = server.accept_client().unwrap();
    assert!(newcomer.name == "é\n" && newcomer.address.ip().is_loopback());
    let sides = [(&server, to_client), (&client, to_server)];
    for [(near, to_far), (far, to_near)] in [sides, [sides[1], sides[0]]] {
        let route = near.inspect(|node| node.route(to_far)).unwrap().unwrap();
        assert_eq!(route.transport, Some(transport));
        for len in [0, 8, 5000, 40_000, 700_000] {
            near.send(to_far, TAG, &pattern(len)).unwrap();
            assert!(data(far.recv_from(to_near)) == pattern(len));
            let mut registered = Buffer::allocate(len + 1).unwrap();
            registered[1..].copy_from_slice(&pattern(len));
            near.send_owned(to_far, TAG, registered.split_off(1))
                .unwrap();
            assert!(data(far.recv_from(to_near)) == pattern(len));
        }
        let region = far.allocate_region(400_008, Access::ALL).unwrap();
        let key = region.key();
        for len in [1, 20_000, 400_000] {
            near.put(to_far, &key, 8, pattern(len)).unwrap();
            assert!(near.get(to_far, &key, 8, vec![0; len]).unwrap() == pattern(len));
        }
        assert_eq!(
            [3, 4].map(|it| near.fetch_add(to_far, &key, 0, it).unwrap()),
            [0, 3]
        );
        far.revoke(region).unwrap();
        let late = near.get(to_far, &key, 0, vec![0; 8]);
        assert!(matches!(late, Err(Error::RegionRevoked { .. })), "{late:?}");

        let memory = pattern(64).leak();
        // SAFETY: the memory is leaked, and nothing writes it.
        let foreign = unsafe { Buffer::from_raw_parts(memory.as_mut_ptr(), 64, Access::READ, ()) };
        let published = far.register_region(foreign, Access::READ).unwrap();
        assert_eq!(
            near.get(to_far, &published.key(), 0, vec![0; 64]).unwrap(),
            pattern(64)
        );
    }
    let counters = client
        .inspect(Node::transports)
        .unwrap()
        .into_iter()
        .flat_map(|it| it.counters);
    let mapped = counters.filter(|it| it.0 == "mapped_copies").map(|it| it.1);
    assert_eq!(
        mapped.sum::<u64>(),
        0,
        "the client has mapped a buffer of the server's"
    );
    client.close().unwrap();
}

pub(crate) fn a_client_that_leaves_or_dies_is_forgotten(transport: &str) {
    let (server, address) = server(builder(transport), Service::new(KEY));
    for dies in [false, true] {
        let (client, to_server) = client(builder(transport), address);
        client.send(to_server, TAG, b"last words").unwrap();
        let Delivery::Joined { peer, .. } = server.recv().unwrap() else {
            panic!("something came before the client joined");
        };
        assert_eq!(data(server.recv()), b"last words");
        match dies {
            true => client.abandon(),
            false => client.close().unwrap(),
        }
        match server.recv().unwrap() {
            Delivery::Left(left) => assert!(left == peer && !dies),
            Delivery::Lost { peer: lost, .. } => assert!(lost == peer && dies),
            other => panic!("{other:?}"),
        }
        assert_eq!(peers(&server), 0);
        let late = server.send(peer, TAG, b"").unwrap_err().to_string();
        assert!(late.contains("was a client"), "{late}");
        assert!(server.recv_from(peer).is_err());
    }
}

/// Also when two nodes are each other's clients and members of a job, or a node calls itself.
pub(crate) fn each_call_is_a_peer_of_its_own(transport: &str) {
    let [(a, at_a), (b, at_b)] = [(); 2].map(|()| server(builder(transport), Service::new(KEY)));
    let mut pairs = vec![(
        (&a, a.add_procs(&[b.address().clone()]).unwrap()[0]),
        (&b, b.add_procs(&[a.address().clone()]).unwrap()[0]),
    )];
    for (client, server, address) in [
        (&a, &b, at_b),
        (&a, &b, at_b),
        (&b, &a, at_a),
        (&a, &a, at_a),
    ] {
        let to_server = client.connect_to(address, Client::new(KEY)).unwrap();
        pairs.push((
            (client, to_server),
            (server, server.accept_client().unwrap().0),
        ));
    }
    for (number, ((near, to_far), _)) in pairs.iter().enumerate() {
        near.send(*to_far, TAG, &[number as u8]).unwrap();
    }
    for (number, (_, (far, to_near))) in pairs.iter().enumerate().rev() {
        assert_eq!(data(far.recv_from(*to_near)), [number as u8]);
    }
    assert_eq!((peers(&a), peers(&b)), (6, 4));
}

pub(crate) fn a_server_refuses_with_a_reason_and_caps_its_clients(transport: &str) {
    let service = Service::new(KEY)
        .max_clients(1)
        .screen(|newcomer| match &*newcomer.name {
            "" => Ok(()),
            name => Err(format!("no {name}\u{1b}{}", "é".repeat(2000))),
        });
    let ((server, address), node) = (
        server(builder(transport), service),
        shared(builder(transport)),
    );
    let refused = refusal(node.connect_to(address, Client::new(KEY).name("dogs")));
    let text = refused.to_string();
    assert!(matches!(refused, ServiceError::Refused { .. }));
    assert!(text.contains("no dogs\\u{1b}éé"), "{text}");
    assert_eq!((peers(&server), peers(&node)), (0, 0));

    let first = node.connect_to(address, Client::new(KEY)).unwrap();
    let second = refusal(node.connect_to(address, Client::new(KEY)));
    assert!(matches!(second, ServiceError::Full { limit: 1, .. }));

    // A client that has gone keeps its place for as long as its messages are not taken.
    node.send(first, TAG, b"unread").unwrap();
    node.del_procs(&[first]).unwrap();
    eventually("the client is gone", || peers(&server) == 0);
    let third = refusal(node.connect_to(address, Client::new(KEY)));
    assert!(matches!(third, ServiceError::Full { .. }));
    assert_eq!(data(server.recv_tagged(TAG)), b"unread");
    node.connect_to(address, Client::new(KEY)).unwrap();
}

pub(crate) fn a_client_that_stalls_half_way_is_dropped(transport: &str) {
    let help = Help::callback(|message| panic!("{message}"));
    let impatient = builder(transport)
        .param("btl.connect_timeout", "3s")
        .help(help);
    let is_screened = Arc::new(Mutex::new(false));
    let flag = is_screened.clone();
    let service = Service::new(KEY).max_clients(1).screen(move |_| {
        *flag.lock().unwrap() = true;
        Ok(())
    });
    let (server, address) = server(impatient, service);
    let held = || {
        let transports = server.inspect(Node::transports).unwrap();
        transports.iter().map(|it| it.peers).sum::<usize>()
    };
    let mut stalled = builder(transport).open().unwrap();
    stalled.begin_connect_to(address, Client::new(KEY)).unwrap();
    // It stops before it has read the welcome, which the server cannot send during a poll.
    eventually("the server has added it", || {
        let is_screened = is_screened.lock().unwrap();
        if !*is_screened {
            stalled.progress(|event| panic!("{event:?}")).unwrap();
        }
        *is_screened
    });
    assert_eq!(held(), 1);
    assert_eq!(peers(&server), 0, "the application knows nothing of it");
    eventually("the server lets go", || held() == 0);
    assert!(server.recv_timeout(Duration::ZERO).unwrap().is_none());

    // When it goes on, it finds the connection closed and calls again.
    let mut connected = None;
    while connected.is_none() {
        let note = |event: Event<'_>| match event {
            Event::Completed(call) => connected = Some(call.result),
            event => panic!("{event:?}"),
        };
        stalled.wait(None, note).unwrap();
    }
    connected.unwrap().unwrap();
    server.accept_client().unwrap();
}

pub(crate) fn a_client_that_dies_half_way_frees_its_place_at_once(transport: &str) {
    // The deadline is beyond the watchdog's.
    let patient = builder(transport).param("btl.connect_timeout", "1h");
    let mut server = patient.open().unwrap();
    let address = server.listen("127.0.0.1:0", Service::new(KEY)).unwrap();
    let (mut steps, mut is_connected) = (0, false);
    while !is_connected {
        steps += 1;
        let mut client = builder(transport).open().unwrap();
        client.begin_connect_to(address, Client::new(KEY)).unwrap();
        for node in (0..steps).map(|step| step % 2) {
            // The pause has each poll look at the descriptors.
            std::thread::sleep(Duration::from_millis(5));
            let note = |event: Event<'_>| is_connected |= matches!(event, Event::Joined { .. });
            [&mut client, &mut server][node].progress(note).unwrap();
        }
        client.abandon();
        eventually("the server lets go", || {
            server
                .wait(Some(Duration::from_millis(10)), |_| {})
                .unwrap();
            server.transports().iter().all(|it| it.peers == 0)
        });
    }
}

pub(crate) fn a_server_that_restarts_gets_its_port_back(transport: &str) {
    let (first, address) = server(builder(transport), Service::new(KEY));
    let (client, old) = client(builder(transport), address);
    first.abandon();
    assert!(matches!(client.recv_from(old), Ok(Delivery::Lost { .. })));
    client.del_procs(&[old]).unwrap();
    std::thread::scope(|scope| {
        let calling = scope.spawn(|| client.connect_to(address, Client::new(KEY)).unwrap());
        // Long enough for calls to be refused.
        std::thread::sleep(Duration::from_millis(50));
        let second = shared(builder(transport));
        second.listen(address, Service::new(KEY)).unwrap();
        client.send(calling.join().unwrap(), TAG, b"again").unwrap();
        assert_eq!(data(second.recv_tagged(TAG)), b"again");
    });
}

pub(crate) fn a_member_admits_callers_that_it_has_not_added(transport: &str) {
    let (open, caller) = (
        shared(builder(transport).admit_callers()),
        shared(builder(transport)),
    );
    for round in 0..3 {
        let to_open = caller.add_procs(&[open.address().clone()]).unwrap()[0];
        caller.send(to_open, TAG, &[round]).unwrap();
        let Delivery::Admitted(peer) = open.recv().unwrap() else {
            panic!("something came before the admission");
        };
        assert_eq!(data(open.recv()), [round]);
        assert_eq!(open.add_procs(&[caller.address().clone()]).unwrap(), [peer]);
        open.send(peer, TAG, b"back").unwrap();
        assert_eq!(data(caller.recv()), b"back");
        caller.del_procs(&[to_open]).unwrap();
        assert!(matches!(open.recv(), Ok(Delivery::Left(left)) if left == peer));
    }
}
