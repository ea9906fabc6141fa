//! Short messages to one peer, gathered into one frame inside a batching scope.
//!
//! On a transport as quick as shared memory, the calls into it and back cost more than moving the
//! bytes, and a long copy moves cache lines faster than many short ones. A batch is one call and
//! one copy. In the frame, each message follows two little-endian 32-bit words, its tag and its
//! length, and is padded to a multiple of 8 bytes.

use super::{Violation, credit};
use crate::transport::Limits;
use crate::{Peer, Tag, Traffic};

const HEADER: usize = 8;

#[derive(Default)]
pub(crate) struct Batch {
    /// Whom messages are being gathered for.
    peer: Option<Peer>,
    /// How many of `bytes` may be used.
    room: usize,
    /// The longest message that may join.
    longest: usize,
    len: usize,
    messages: u32,
    payload_bytes: u32,
    /// Allocated for the first batch, since many nodes gather none.
    bytes: Option<Box<Aligned>>,
}

#[repr(align(64))]
struct Aligned([u8; Batch::MAX_FRAME]);

impl Batch {
    const MAX_FRAME: usize = 16 << 10;
    /// With more, the receiver would idle while the sender gathers.
    const MAX_MESSAGES: u32 = 16;
    /// Longer messages gain less than the second copy costs.
    pub(crate) const MAX_MESSAGE: usize = 2 << 10;

    /// The most credit that a batch with `room` bytes can need.
    pub(super) fn max_cost(room: usize) -> u64 {
        credit::cost(Self::MAX_MESSAGES.into(), room as u64)
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.peer.is_some()
    }

    /// Starts gathering within a connection's limits.
    #[inline]
    pub(crate) fn open(&mut self, peer: Peer, limits: &Limits) {
        self.peer = Some(peer);
        (self.bytes).get_or_insert_with(|| Box::new(Aligned([0; Self::MAX_FRAME])));
        self.room = limits.batch_size.min(Self::MAX_FRAME);
        self.longest = limits.eager_limit.min(Self::MAX_MESSAGE);
    }

    /// Adds a message, if the batch is open for its peer and has room.
    #[inline(always)]
    pub(crate) fn push(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> bool {
        let (start, len) = (self.len, data.len());
        let is_welcome = self.peer == Some(peer) && len <= self.longest;
        let Some(bytes) = self.bytes.as_mut().filter(|_| is_welcome) else {
            return false;
        };
        let end = start + HEADER + len.next_multiple_of(8);
        if end > self.room || self.messages == Self::MAX_MESSAGES {
            return false;
        }
        let (header, body) = bytes.0[start..end].split_at_mut(HEADER);
        header.copy_from_slice(&((len as u64) << 32 | u64::from(tag.to_bits())).to_le_bytes());
        if (8..=16).contains(&len) {
            // Two overlapping words cost less than the call to memcpy.
            body[..8].copy_from_slice(&data[..8]);
            body[len - 8..len].copy_from_slice(&data[len - 8..]);
        } else {
            body[..len].copy_from_slice(data);
        }
        self.len = end;
        self.messages += 1;
        self.payload_bytes += len as u32;
        true
    }

    /// What the messages that wait here add to `peer`'s totals.
    #[inline]
    pub(crate) fn traffic(&self, peer: Peer) -> Traffic {
        let mut traffic = Traffic::default();
        if self.peer == Some(peer) {
            traffic.messages_accepted = self.messages.into();
            traffic.bytes_accepted = self.payload_bytes.into();
        }
        traffic
    }

    /// Stops gathering. If there are messages, gives their peer, number, bytes and frame.
    #[inline]
    pub(super) fn close(&mut self) -> Option<(Peer, u64, u64, &[u8])> {
        let peer = self.peer.take().filter(|_| self.messages > 0)?;
        let messages = std::mem::take(&mut self.messages).into();
        let bytes = std::mem::take(&mut self.payload_bytes).into();
        let frame = &self.bytes.as_ref()?.0[..std::mem::take(&mut self.len)];
        Some((peer, messages, bytes, frame))
    }
}

/// Hands `each` the messages in a batch's frame. They are aligned as the frame is, to 8 bytes.
#[inline(always)]
pub(crate) fn unpack(mut frame: &[u8], mut each: impl FnMut(Tag, &[u8])) -> Result<(), Violation> {
    while let Some((header, rest)) = frame.split_first_chunk::<HEADER>() {
        let header = u64::from_le_bytes(*header);
        let len = usize::from((header >> 32) as u16);
        let padded;
        (padded, frame) =
            (rest.split_at_checked(len.next_multiple_of(8))).ok_or(Violation::UnknownFrame)?;
        each(Tag::new(header as u16), &padded[..len]);
    }
    frame
        .is_empty()
        .then_some(())
        .ok_or(Violation::UnknownFrame)
}
