//! Some bytes of an offered message, as a record of the ring.
//!
//! ```text
//! position:u64 message-end:u64, padded to a cache line, then the bytes
//! ```

use bytes::{Buf, BufMut};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Piece<'a> {
    /// Where the bytes belong, counting through all the messages that the connection has offered.
    pub(crate) position: u64,
    /// The position after the last byte of their message.
    pub(crate) message_end: u64,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Piece<'a> {
    /// A whole line, since copies of whole lines are several times faster.
    pub(super) const PREFIX: usize = 64;

    pub(super) fn prefix(&self) -> [u8; Piece::PREFIX] {
        let mut prefix = [0; Self::PREFIX];
        let mut into = &mut prefix[..];
        into.put_u64_le(self.position);
        into.put_u64_le(self.message_end);
        prefix
    }

    /// The record must have at least `PREFIX` bytes.
    pub(super) fn from_record(record: &'a [u8]) -> Self {
        let (mut prefix, bytes) = record.split_at(Self::PREFIX);
        Self {
            position: prefix.get_u64_le(),
            message_end: prefix.get_u64_le(),
            bytes,
        }
    }
}
