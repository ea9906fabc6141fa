//! What needs a hand on a connected socket.

use std::io::IoSlice;

use btl::params::Settings;
use btl::{Error, Event, Node, Tag};

use super::*;
use crate::socket::{self, Info};
use crate::{Tcp, Violation};

const RETRY_RATIO: Duration = Duration::from_secs(60);

/// Two nodes, the first of which has got one message through to the second.
fn connected() -> (Node, Node, Peer) {
    let [mut a, mut b] = [(); 2].map(|()| {
        let settings = Settings::new().without_environment();
        let builder = Node::builder().with(Tcp).settings(settings);
        builder.param("tcp.if_include", "lo").open().unwrap()
    });
    let to_b = a.add_procs(&[b.address().clone()]).unwrap()[0];
    b.add_procs(&[a.address().clone()]).unwrap();
    a.send(to_b, Tag::new(0), b"first").unwrap();
    let start = Instant::now();
    while b.progress(|_| {}).unwrap() == 0 {
        a.progress(|_| {}).unwrap();
        assert!(start.elapsed() < RETRY_RATIO);
    }
    (a, b, to_b)
}

fn socket_of(node: &Node, peer: Peer) -> &std::os::fd::OwnedFd {
    let entry = node.module::<TcpModule>().unwrap().peers.0.get(peer);
    &entry.unwrap().endpoint.as_ref().unwrap().connections[0].socket
}

#[test]
fn nonsense_costs_the_peer_its_connection_after_what_came_before() {
    let (mut a, mut b, to_b) = connected();
    a.send(to_b, Tag::new(0), b"last").unwrap();
    a.progress(|_| {}).unwrap();
    socket::write(socket_of(&a, to_b), &[IoSlice::new(&[0xff; 64])]).unwrap();

    let (mut messages, mut lost) = (Vec::new(), None);
    while lost.is_none() {
        let events = b.wait(RETRY_RATIO, |event| match event {
            Event::Message(message) => messages.push(message.into_vec()),
            Event::Lost { error, .. } => lost = Some(error),
            _ => {}
        });
        assert!(events.unwrap() > 0);
    }
    assert_eq!(messages, [b"last"]);
    let Some(Error::PeerLost { cause, .. }) = lost else {
        panic!("{lost:?}");
    };
    assert!(matches!(
        cause.downcast_ref(),
        Some(TcpError::Violation(Violation::Record { kind: 0xff, .. }))
    ));
    let told = |event: Event<'_>| assert!(matches!(event, Event::Lost { .. }));
    assert_eq!(a.wait(RETRY_RATIO, told).unwrap(), 1);
}

#[test]
fn the_kernels_counts_are_read_from_the_right_place() {
    let (a, _b, to_b) = connected();
    let info = Info::of(socket_of(&a, to_b));
    assert!((2..20).contains(&info.segments_in()));
    assert!((1..1 << 44).contains(&info.delivery_rate()));
}
