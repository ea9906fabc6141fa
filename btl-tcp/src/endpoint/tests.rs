//! An endpoint whose socket the test drains by hand.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use btl::{Node, OpId};

use super::*;
use crate::Tcp;
use crate::poller::{PollState, Poller};
use crate::record::{FetchId, Notice, Request};
use crate::settings::Settings;

#[test]
fn serving_goes_on_after_a_record_has_unblocked_the_main_link() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let (mut other_end, _) = listener.accept().unwrap();
    let builder = Node::builder().with(Tcp).param("tcp.chunk_size", "16k");
    let settings = Settings::new(&builder.params().unwrap());
    let (peer, now) = (Peer::for_tests(0), Instant::now());
    let poller = Poller::new(listener.as_fd(), now).unwrap();
    let shared = &mut Shared::new(
        settings,
        Duration::from_secs(30),
        poller,
        Default::default(),
    );
    let (rail, poll_state) = (
        shared.traffic.id_of("lo"),
        PollState::new(peer, Lane::MAIN, now),
    );
    let mut endpoint = Endpoint::new(
        peer,
        Connection::new(socket.into(), rail, poll_state, shared),
    );

    let len = 64 << 20;
    let request = Request {
        fetch: FetchId(1),
        offer: endpoint.bulk.offer(OpId::for_tests(1), vec![0; len].into()),
        offset: 0,
        len: len as u64,
    };
    endpoint.bulk.requested(request).unwrap();
    endpoint.can_serve = true;
    while endpoint.can_serve {
        endpoint.write_pending(shared);
    }
    assert!(endpoint.main().blocked);

    let mut written = vec![0; endpoint.main().bytes_written as usize];
    other_end.read_exact(&mut written).unwrap();
    let (header, fields) = Notice::Sent(Lane(1), 0).encode();
    endpoint.send(header, &fields, false, shared);
    assert!(!endpoint.main().blocked && endpoint.can_serve);
}
