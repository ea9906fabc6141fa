//! The byte stream from outbox to inbox, with no socket between them.

use std::convert::Infallible;

use btl::transport::Label;
use btl::transport::connect::Lane;
use btl::{OpId, Peer};
use bytes::Bytes;
use fastrand::Rng;

use crate::bulk::{Bulk, MAX_REQUESTS, Position};
use crate::inbox::{Buffers, Delivery, Inbox};
use crate::outbox::Outbox;
use crate::record::{
    self, CHUNK_RECORD, Chunk, FetchId, MAX_FRAME, Notice, OfferId, Request, frame_header,
};
use crate::test_sink::Received;
use crate::{TcpError, Violation};

const OP: OpId = OpId::for_tests(1);

/// A length below 2 to the power of `bits`, short ones being as likely as long ones.
fn any_len(random: &mut Rng, bits: u8) -> usize {
    random.usize(..1 << bits) >> random.u8(..bits)
}

fn any_bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// Feeds `wire` to an inbox in pieces of any length, and then abandons the connection.
fn receive(
    mut wire: &[u8],
    lane: Lane,
    bulk: &mut Bulk,
    random: &mut Rng,
) -> Result<Received, Violation> {
    let (mut inbox, mut buffers, mut received) =
        (Inbox::default(), Buffers::default(), Received::default());
    let mut to = Delivery {
        peer: Peer::for_tests(0),
        lane,
        bulk,
        notices: &mut Vec::new(),
        sink: &mut received,
    };
    while !wire.is_empty() {
        let read = inbox.receive(&mut buffers, &mut to, |first, second| {
            assert!((1..2 * MAX_FRAME).contains(&second.len()));
            let mut piece = &wire[..any_len(random, 18).min(wire.len())];
            let parts = &mut [first, second].map(std::io::IoSliceMut::new);
            Ok(std::io::Read::read_vectored(&mut piece, parts).unwrap())
        });
        match read {
            Ok(read) => wire = &wire[read.len..],
            Err(TcpError::Violation(violation)) => return Err(violation),
            Err(error) => panic!("{error}"),
        }
    }
    inbox.abandon(bulk);
    Ok(received)
}

/// Frames and chunks mixed, as a socket that takes any number of bytes would carry them. Also
/// answers the receiver's state, and what it should hear.
fn transmit(random: &mut Rng) -> (Vec<u8>, Bulk, Received) {
    let (mut sender, mut receiver, mut due) =
        (Bulk::default(), Bulk::default(), Received::default());
    let mut sources = Vec::new();
    for _ in 0..3 {
        let len = 1 + any_len(random, 18);
        let source = Bytes::from(any_bytes(random, len));
        let offset = random.usize(..len);
        let landing = vec![0; len - offset].into();
        receiver.fetch(
            OP,
            sender.offer(OP, source.clone().into()),
            offset as u64,
            landing,
        );
        sender.requested(receiver.next_request().unwrap()).unwrap();
        due.fetched.push(source[offset..].to_vec());
        sources.push(source);
    }
    let (mut outbox, mut wire) = (Outbox::default(), Vec::new());
    while sender.is_serving() || !outbox.is_empty() || due.frames.len() < 10 {
        if !outbox.has_chunk()
            && let Some((chunk, bytes)) = sender.next_chunk(1000 + any_len(random, 17), None)
        {
            let (header, fields) = chunk.encode();
            outbox.push(&[&header[..], &fields].concat());
            outbox.push_chunk(bytes);
        }
        let (label, len) = (Label(random.u32(..)), any_len(random, 17));
        let (header, payload) = (frame_header(label, len), any_bytes(random, len));
        let sends = due.frames.len() < 30 && random.bool();
        let extra: [&[u8]; 2] = if sends {
            [&header, &payload]
        } else {
            [&[], &[]]
        };
        let room = any_len(random, 18);
        let Ok(_) = outbox.write(extra, |parts| {
            let before = wire.len();
            wire.extend(parts.iter().flat_map(|part| part.iter()).take(room));
            Ok::<_, Infallible>(wire.len() - before)
        });
        due.frames.extend(sends.then_some((label, payload)));
    }
    sender.withdraw(OP);
    assert!(
        sources.iter().all(Bytes::is_unique),
        "a buffer is still held"
    );
    (wire, receiver, due)
}

#[test]
fn records_survive_any_split_into_writes_and_reads() {
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let (wire, mut bulk, due) = transmit(random);
        assert!(
            receive(&wire, Lane::MAIN, &mut bulk, random) == Ok(due),
            "seed {seed}"
        );
        assert_eq!(bulk.into_landings().count(), 0);
    }
}

#[test]
fn rails_that_are_cut_at_any_byte_lose_and_double_nothing() {
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let (mut sender, mut receiver) = (Bulk::default(), Bulk::default());
        let mut sources = [300, 200, 1].map(|len| Bytes::from(any_bytes(random, len)));
        for source in &sources {
            let offer = sender.offer(OP, source.clone().into());
            receiver.fetch(OP, offer, 0, vec![0; source.len()].into());
            sender.requested(receiver.next_request().unwrap()).unwrap();
        }
        // What one rail leaves over may go to the next, which is cut in its turn.
        let mut wires = [(); 4].map(|()| Vec::new());
        let mut fetched = Vec::new();
        for last in (0..wires.len()).rev() {
            while sender.is_serving() {
                let index = random.usize(..=last);
                let start = (index > 0).then_some(Position {
                    lane: Lane(index as u8),
                    offset: (wires[index].len() + CHUNK_RECORD) as u64,
                });
                let (chunk, part) = sender.next_chunk(random.usize(1..50), start).unwrap();
                let (header, fields) = chunk.encode();
                wires[index].extend([&header[..], &fields, &part.bytes].concat());
            }
            let (lane, wire) = (Lane(last as u8), &wires[last]);
            let cut = match lane {
                Lane::MAIN => wire.len(),
                _ => random.usize(..=wire.len()),
            };
            fetched.extend(
                receive(&wire[..cut], lane, &mut receiver, random)
                    .unwrap()
                    .fetched,
            );
            let offset = cut as u64;
            sender.resend(Position { lane, offset });
        }
        fetched.sort();
        sources.sort();
        assert!(fetched == sources, "seed {seed}");
        sender.withdraw(OP);
        assert!(
            sources.iter().all(Bytes::is_unique),
            "a buffer is still held"
        );
    }
}

#[test]
fn a_damaged_stream_is_refused_without_a_panic() {
    let refused = (0..300).filter(|&seed| {
        let random = &mut Rng::with_seed(seed);
        let (mut wire, mut bulk, _) = transmit(random);
        wire[random.usize(..24)] ^= 1 << random.u8(..8);
        receive(&wire, Lane::MAIN, &mut bulk, random).is_err()
    });
    assert!(refused.count() > 200);
}

#[test]
fn each_kind_of_nonsense_is_named() {
    let request = |offer, offset, len| {
        let (fetch, offer) = (FetchId(9), OfferId(offer));
        let (header, fields) = Request {
            fetch,
            offer,
            offset,
            len,
        }
        .encode();
        [&header[..], &fields].concat()
    };
    let chunk = |fetch, offset, len| {
        let fetch = FetchId(fetch);
        let (header, fields) = Chunk { fetch, offset, len }.encode();
        [&header[..], &fields, &vec![0; len as usize]].concat()
    };
    let frame = |len| frame_header(Label(0), len).to_vec();
    let dropped = |lane| {
        let (header, fields) = Notice::Dropped(lane, 0).encode();
        [header, fields].concat()
    };
    let (probe, padding) = record::padding(record::PROBE_LEN);
    let len = MAX_FRAME + 1;
    let cases = [
        (frame(len), Lane::MAIN, Violation::Record { kind: 0, len }),
        (
            vec![1, 0x80, 0, 3, 0, 0, 0, 0],
            Lane::MAIN,
            Violation::Record {
                kind: 3,
                len: record::PROBE_LEN + 1,
            },
        ),
        (frame(0), Lane(1), Violation::WrongRail),
        (
            [&probe[..], padding, &dropped(Lane(1))].concat(),
            Lane(1),
            Violation::WrongRail,
        ),
        (
            dropped(Lane::MAIN),
            Lane::MAIN,
            Violation::Record { kind: 5, len: 8 },
        ),
        (
            request(1, 0, 1).repeat(2),
            Lane::MAIN,
            Violation::NotOffered,
        ),
        (request(99, 0, 1), Lane::MAIN, Violation::NotOffered),
        (request(1, 1, 100), Lane::MAIN, Violation::NotOffered),
        (request(1, u64::MAX, 2), Lane::MAIN, Violation::NotOffered),
        (request(1, 0, 0), Lane::MAIN, Violation::NotOffered),
        (
            (3..)
                .take(MAX_REQUESTS + 1)
                .flat_map(|offer| request(offer, 0, 1))
                .collect(),
            Lane::MAIN,
            Violation::TooManyRequests,
        ),
        (chunk(7, 0, 1), Lane::MAIN, Violation::NotRequested),
        (chunk(2, 1, 100), Lane::MAIN, Violation::NotRequested),
        (chunk(2, u64::MAX, 2), Lane::MAIN, Violation::NotRequested),
        (
            chunk(2, 0, 60).repeat(2),
            Lane::MAIN,
            Violation::NotRequested,
        ),
    ];
    for (wire, lane, violation) in cases {
        let mut bulk = Bulk::default();
        bulk.offer(OP, vec![0; 100].into());
        bulk.fetch(OP, OfferId(1), 0, vec![0; 100].into());
        assert_eq!(bulk.next_request().unwrap().fetch, FetchId(2));
        for _ in 0..=MAX_REQUESTS {
            bulk.offer(OP, vec![0].into());
        }
        let received = receive(&wire, lane, &mut bulk, &mut Rng::with_seed(0));
        assert_eq!(received, Err(violation));
        assert_eq!(bulk.into_landings().count(), 1);
    }
}

#[test]
fn requests_beyond_the_limit_wait_for_their_turn() {
    let mut bulk = Bulk::default();
    for _ in 0..=MAX_REQUESTS {
        bulk.fetch(OP, OfferId(1), 0, vec![0].into());
    }
    let asked: Vec<_> = std::iter::from_fn(|| bulk.next_request()).collect();
    assert_eq!(asked.len(), MAX_REQUESTS);
    let (fetch, offset, len) = (asked[5].fetch, 0, 1);
    let mut arrival = bulk.announced(Chunk { fetch, offset, len }).unwrap();
    assert!(bulk.landed(&mut arrival, 1).is_some() && bulk.next_request().is_some());
}
