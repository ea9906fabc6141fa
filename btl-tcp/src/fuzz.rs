//! The entry point for fuzz targets. No other build has it.

use std::io::{IoSliceMut, Read};

use btl::transport::connect::Lane;
use btl::{OpId, Peer};

use crate::bulk::Bulk;
use crate::inbox::{Buffers, Delivery, Inbox};
use crate::record::{MAX_FRAME, OfferId};
use crate::test_sink::Received;

const FETCHES: [usize; 3] = [1, 100, 3000];

/// Receives a byte stream while offers and fetches are open. How it is cut into reads must not
/// change what is heard.
pub fn records(input: &[u8]) {
    if let [lane, piece, wire @ ..] = input {
        let lane = Lane(lane & 1);
        assert_eq!(
            receive(wire, lane, 1 + usize::from(*piece)),
            receive(wire, lane, usize::MAX)
        );
    }
}

fn receive(mut wire: &[u8], lane: Lane, piece: usize) -> Received {
    let (mut bulk, mut received) = (Bulk::default(), Received::default());
    for len in FETCHES {
        let id = OpId::for_tests(len as u64);
        bulk.offer(id, vec![0; len].into());
        bulk.fetch(id, OfferId(1), 0, vec![0; len].into());
        bulk.next_request();
    }
    let (mut inbox, mut buffers) = (Inbox::default(), Buffers::default());
    let mut to = Delivery {
        peer: Peer::for_tests(0),
        lane,
        bulk: &mut bulk,
        notices: &mut Vec::new(),
        sink: &mut received,
    };
    while !wire.is_empty() {
        let read = inbox.receive(&mut buffers, &mut to, |first, second| {
            assert!((1..2 * MAX_FRAME).contains(&second.len()));
            let parts = &mut [first, second].map(IoSliceMut::new);
            Ok((&wire[..piece.min(wire.len())])
                .read_vectored(parts)
                .unwrap())
        });
        let Ok(read) = read else { break };
        wire = &wire[read.len..];
    }
    while bulk.next_chunk(1000, None).is_some() {}
    assert_eq!(
        received.fetched.len() + bulk.into_landings().count(),
        FETCHES.len()
    );
    received
}
