//! Short messages that follow hard on one another, gathered into one frame.
//!
//! On a transport as quick as shared memory, the calls into it and back cost more than moving the
//! bytes. A batch pays for them once. In the frame, each message follows a little-endian 32-bit
//! word with its length in the top byte and its tag below.

use std::time::{Duration, Instant};

use super::Violation;
use crate::{Peer, Tag, Traffic};

const HEADER: usize = 4;

/// Messages are gathered only while they come at least this often, on average.
const GAP: Duration = Duration::from_nanos(200);

/// The most messages that the average is taken over. Past that many gaps, a connection is idle.
const MEMORY: u32 = 128;

/// The fewest messages between two looks at the clock.
const STRIDE: u32 = 8;

/// The same while a burst is being gathered. A look costs as much as ten messages.
const STRIDE_IN_BURST: u32 = 64;

pub(crate) struct Batch {
    /// Whom the last message went to, unless the node has made progress since.
    last: Option<Peer>,
    /// How many of `bytes` may be used; 0 while nothing is being gathered.
    room: usize,
    len: usize,
    held: u32,
    bytes: [u8; Self::MAX_FRAME],
    /// When the pace was last judged, and how many messages have gone since.
    judged: Option<Instant>,
    since: u32,
}

impl Default for Batch {
    fn default() -> Self {
        Self {
            last: None,
            room: 0,
            len: 0,
            held: 0,
            bytes: [0; Self::MAX_FRAME],
            judged: None,
            since: 0,
        }
    }
}

impl Batch {
    pub(crate) const MAX_FRAME: usize = 1024;
    /// Longer messages gain less than the second copy costs.
    pub(crate) const MAX_MESSAGE: usize = 96;

    /// Whether a message to `peer` follows another with no progress between.
    #[inline]
    pub(crate) fn follows(&self, peer: Peer) -> bool {
        self.last == Some(peer)
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.room > 0
    }

    /// Notes a message that went to the transport on its own. The batch is not open.
    #[inline]
    pub(crate) fn note_sent(&mut self, peer: Peer) {
        self.last = Some(peer);
        self.since = self.since.saturating_add(1);
    }

    #[inline]
    pub(crate) fn note_progress(&mut self) {
        self.last = None;
    }

    /// Starts gathering up to `room` bytes for the last peer, if messages have been coming fast.
    #[inline]
    pub(crate) fn open(&mut self, room: usize, was_open: bool, now: impl FnOnce() -> Instant) {
        let stride = if was_open { STRIDE_IN_BURST } else { STRIDE };
        let is_fast = if room > 0 && self.since >= stride {
            let (now, allowed) = (now(), GAP * std::mem::take(&mut self.since).min(MEMORY));
            self.judged
                .replace(now)
                .is_some_and(|before| now <= before + allowed)
        } else {
            was_open
        };
        if is_fast {
            self.room = room.min(Self::MAX_FRAME);
        }
    }

    /// Adds a message for the last peer, if the batch is open and has room.
    #[inline(always)]
    pub(crate) fn push(&mut self, tag: Tag, data: &[u8]) -> bool {
        let (start, len) = (self.len, data.len());
        let end = start + HEADER + len;
        if len > Self::MAX_MESSAGE || end > self.room {
            return false;
        }
        let (header, body) = self.bytes[start..end].split_at_mut(HEADER);
        header.copy_from_slice(&((len as u32) << 24 | tag.to_bits()).to_le_bytes());
        if (8..=16).contains(&len) {
            // Two overlapping words cost less than the call to memcpy.
            body[..8].copy_from_slice(&data[..8]);
            body[len - 8..].copy_from_slice(&data[len - 8..]);
        } else {
            body.copy_from_slice(data);
        }
        self.len = end;
        self.held += 1;
        true
    }

    /// What the messages that wait here add to `peer`'s totals.
    #[inline]
    pub(crate) fn traffic(&self, peer: Peer) -> Traffic {
        let mut traffic = Traffic::default();
        if self.follows(peer) {
            traffic.messages_sent = self.held.into();
            traffic.bytes_sent = (self.len - self.held as usize * HEADER) as u64;
        }
        traffic
    }

    /// Stops gathering, and gives up the frame with its peer and totals if there is one.
    #[inline]
    pub(crate) fn close(&mut self) -> Option<(Peer, Traffic, &[u8])> {
        self.room = 0;
        let peer = self.last.filter(|_| self.held > 0)?;
        let traffic = self.traffic(peer);
        self.since = self.since.saturating_add(std::mem::take(&mut self.held));
        Some((peer, traffic, &self.bytes[..std::mem::take(&mut self.len)]))
    }
}

/// Hands `each` the messages in a batch's frame.
#[inline(always)]
pub(crate) fn unpack(mut frame: &[u8], mut each: impl FnMut(Tag, &[u8])) -> Result<(), Violation> {
    while let Some((header, rest)) = frame.split_first_chunk::<HEADER>() {
        let header = u32::from_le_bytes(*header);
        let data;
        (data, frame) =
            (rest.split_at_checked((header >> 24) as usize)).ok_or(Violation::UnknownFrame)?;
        each(Tag::from_bits(header), data);
    }
    frame
        .is_empty()
        .then_some(())
        .ok_or(Violation::UnknownFrame)
}
