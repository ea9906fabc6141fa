//! What travels on a connection.
//!
//! A record starts with two little-endian 32-bit words. The first holds its kind (top 8 bits) and
//! the length of what follows.
//!
//! | Kind | Second word | Then |
//! |---|---|---|
//! | 0, frame | the label | the payload |
//! | 1, request | 0 | fetch, offer, offset and length, 64 bits each |
//! | 2, chunk | the length of its bytes | fetch and offset; the bytes follow the record |
//! | 3, padding | 0 | up to 32 KiB that mean nothing |
//! | 4, sent | a spare rail's lane | how many bytes the sender has given that rail |
//! | 5, dropped | a spare rail's lane | how many bytes the sender had read from that rail |
//!
//! Spare rails carry only padding and chunks. The counts have 64 bits and include headers.

use btl::transport::Label;
use btl::transport::connect::Lane;
use bytes::{Buf, BufMut, TryGetError};

use crate::Violation;

/// The longest payload of any frame, whatever the sender's parameters.
pub(crate) const MAX_FRAME: usize = 1 << 20;
pub(crate) const HEADER: usize = 8;
/// The padding that probes a rail. It fills several jumbo frames, and fits in a new socket's window.
pub(crate) const PROBE_LEN: usize = 32 << 10;

/// What comes before the bytes of a chunk.
pub(crate) const CHUNK_RECORD: usize = HEADER + CHUNK_FIELDS;

const FRAME: u8 = 0;
const REQUEST: u8 = 1;
const CHUNK: u8 = 2;
const PADDING: u8 = 3;
const SENT: u8 = 4;
const DROPPED: u8 = 5;
const REQUEST_FIELDS: usize = 32;
const CHUNK_FIELDS: usize = 16;
const NOTICE_FIELDS: usize = 8;

/// Names an offer among those made to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OfferId(pub(crate) u64);

/// Names a fetch among those from one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FetchId(pub(crate) u64);

/// Asks for part of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) fetch: FetchId,
    pub(crate) offer: OfferId,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// Announces `len` bytes that belong at `offset` in a fetch's landing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub(crate) fetch: FetchId,
    pub(crate) offset: u64,
    pub(crate) len: u32,
}

/// What one end says about a spare rail, over the main connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// It has given the rail this many bytes, written or waiting, and not all are acknowledged.
    Sent(Lane, u64),
    /// It has read this many bytes from the rail, and neither reads nor writes it any more.
    Dropped(Lane, u64),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    Frame(Label, &'a [u8]),
    Request(Request),
    Chunk(Chunk),
    Padding,
    Notice(Notice),
}

#[inline]
fn header(kind: u8, len: usize, word: u32) -> [u8; HEADER] {
    (u64::from(word) << 32 | u64::from(kind) << 24 | len as u64).to_le_bytes()
}

#[inline]
pub(crate) fn frame_header(label: Label, len: usize) -> [u8; HEADER] {
    header(FRAME, len, label.0)
}

/// `len` is at most [`PROBE_LEN`].
pub(crate) fn padding(len: usize) -> ([u8; HEADER], &'static [u8]) {
    static ZEROS: [u8; PROBE_LEN] = [0; PROBE_LEN];
    (header(PADDING, len, 0), &ZEROS[..len])
}

impl Notice {
    pub(crate) fn encode(&self) -> ([u8; HEADER], [u8; NOTICE_FIELDS]) {
        let (kind, lane, count) = match *self {
            Self::Sent(lane, count) => (SENT, lane, count),
            Self::Dropped(lane, count) => (DROPPED, lane, count),
        };
        (
            header(kind, NOTICE_FIELDS, lane.0.into()),
            count.to_le_bytes(),
        )
    }
}

impl Request {
    pub(crate) fn encode(&self) -> ([u8; HEADER], [u8; REQUEST_FIELDS]) {
        let mut fields = [0; REQUEST_FIELDS];
        let mut out = &mut fields[..];
        for field in [self.fetch.0, self.offer.0, self.offset, self.len] {
            out.put_u64_le(field);
        }
        (header(REQUEST, REQUEST_FIELDS, 0), fields)
    }
}

impl Chunk {
    pub(crate) fn encode(&self) -> ([u8; HEADER], [u8; CHUNK_FIELDS]) {
        let fields = u128::from(self.offset) << 64 | u128::from(self.fetch.0);
        (header(CHUNK, CHUNK_FIELDS, self.len), fields.to_le_bytes())
    }
}

impl<'a> Record<'a> {
    /// The size of the record that `bytes` start with, as far as is known, and the record if it is
    /// all there.
    #[inline]
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<(usize, Option<Self>), Violation> {
        let mut from = bytes;
        let Ok(head) = from.try_get_u64_le() else {
            return Ok((HEADER, None));
        };
        let (kind, len) = ((head >> 24) as u8, (head & 0xff_ffff) as usize);
        let word = (head >> 32) as u32;
        let record = match (kind, len) {
            (FRAME, ..=MAX_FRAME) => from.get(..len).map(|data| Self::Frame(Label(word), data)),
            (REQUEST, REQUEST_FIELDS) => Self::request(from).ok(),
            (CHUNK, CHUNK_FIELDS) if word > 0 => Self::chunk(from, word).ok(),
            (PADDING, ..=PROBE_LEN) => from.get(..len).map(|_| Self::Padding),
            (SENT | DROPPED, NOTICE_FIELDS) if (1..=u8::MAX.into()).contains(&word) => {
                Self::notice(from, kind, Lane(word as u8)).ok()
            }
            _ => return Err(Violation::Record { kind, len }),
        };
        Ok((HEADER + len, record))
    }

    fn request(mut from: &[u8]) -> Result<Self, TryGetError> {
        Ok(Self::Request(Request {
            fetch: FetchId(from.try_get_u64_le()?),
            offer: OfferId(from.try_get_u64_le()?),
            offset: from.try_get_u64_le()?,
            len: from.try_get_u64_le()?,
        }))
    }

    fn notice(mut from: &[u8], kind: u8, lane: Lane) -> Result<Self, TryGetError> {
        Ok(Self::Notice(match kind {
            SENT => Notice::Sent(lane, from.try_get_u64_le()?),
            _ => Notice::Dropped(lane, from.try_get_u64_le()?),
        }))
    }

    fn chunk(mut from: &[u8], len: u32) -> Result<Self, TryGetError> {
        Ok(Self::Chunk(Chunk {
            fetch: FetchId(from.try_get_u64_le()?),
            offset: from.try_get_u64_le()?,
            len,
        }))
    }
}
