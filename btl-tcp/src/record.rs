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

use btl::transport::Label;
use btl::transport::wire::{Reader, Truncated};
use bytes::BufMut;

use crate::Nonsense;

/// The longest payload of any frame, whatever the sender's parameters.
pub(crate) const MAX_FRAME: usize = 1 << 20;
pub(crate) const HEADER: usize = 8;

const FRAME: u8 = 0;
const REQUEST: u8 = 1;
const CHUNK: u8 = 2;
const REQUEST_FIELDS: usize = 32;
const CHUNK_FIELDS: usize = 16;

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

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    Frame(Label, &'a [u8]),
    Request(Request),
    Chunk(Chunk),
}

#[inline]
fn header(kind: u8, len: usize, word: u32) -> [u8; HEADER] {
    (u64::from(word) << 32 | u64::from(kind) << 24 | len as u64).to_le_bytes()
}

#[inline]
pub(crate) fn frame_header(label: Label, len: usize) -> [u8; HEADER] {
    header(FRAME, len, label.0)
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
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<(usize, Option<Self>), Nonsense> {
        let mut from = Reader::new(bytes);
        let Ok(head) = from.u64() else {
            return Ok((HEADER, None));
        };
        let (kind, len) = ((head >> 24) as u8, (head & 0xff_ffff) as usize);
        let word = (head >> 32) as u32;
        let record = match (kind, len) {
            (FRAME, ..=MAX_FRAME) => from.bytes(len).map(|data| Self::Frame(Label(word), data)),
            (REQUEST, REQUEST_FIELDS) => Self::request(from),
            (CHUNK, CHUNK_FIELDS) if word > 0 => Self::chunk(from, word),
            _ => return Err(Nonsense::Record { kind, len }),
        };
        Ok((HEADER + len, record.ok()))
    }

    fn request(mut from: Reader<'_>) -> Result<Self, Truncated> {
        Ok(Self::Request(Request {
            fetch: FetchId(from.u64()?),
            offer: OfferId(from.u64()?),
            offset: from.u64()?,
            len: from.u64()?,
        }))
    }

    fn chunk(mut from: Reader<'_>, len: u32) -> Result<Self, Truncated> {
        Ok(Self::Chunk(Chunk {
            fetch: FetchId(from.u64()?),
            offset: from.u64()?,
            len,
        }))
    }
}
