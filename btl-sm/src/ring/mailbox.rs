//! One cache line that both ends write, with room for a tiny frame each way.
//!
//! Reading a request brings the line to the core that is about to answer in it. That takes about
//! a third off a round trip, against an answer in a line of the other ring.
//!
//! ```text
//! half: header:u64 = label:32 unused:22 sent:1 taken:1 length:8, then the payload
//! ```
//!
//! `sent` flips with each frame. `taken` repeats the other half's `sent` once that frame has been
//! read, which frees the other half. It is only written along with an answer, so traffic that goes
//! one way leaves the line alone.

use std::sync::atomic::Ordering::{Acquire, Release};

use btl::transport::Label;

use super::{Corrupt, HEADER, LINE, MAILBOX, Payload};
use crate::segment::Segment;

const HALF: usize = LINE / 2;
const LEN_MASK: u64 = 0xff;
const TAKEN: u64 = 1 << 8;
const SENT: u64 = 1 << 9;

/// Which end of a connection this is. The two ends must differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    First,
    Second,
}

pub(super) struct Mailbox {
    segment: Segment,
    /// Where the two halves are.
    own: usize,
    other: usize,
    /// What this end last wrote to its header.
    header: u64,
    /// The other half's `sent`, as of the last frame that was read.
    taken: u64,
}

/// A frame that waits in the other half.
pub(super) struct Mail(u64);

impl Mailbox {
    pub(super) const MAX_FRAME: usize = HALF - HEADER;

    pub(super) fn new(segment: Segment, side: Side) -> Self {
        let (own, other) = match side {
            Side::First => (MAILBOX, MAILBOX + HALF),
            Side::Second => (MAILBOX + HALF, MAILBOX),
        };
        Self {
            segment,
            own,
            other,
            header: 0,
            taken: 0,
        }
    }

    /// Publishes a frame of at most `MAX_FRAME` bytes, if the last is known to have been read.
    #[inline(always)]
    pub(super) fn post<'a>(&mut self, label: Label, payload: impl Payload<'a>) -> bool {
        let receipt = self.segment.word(self.other).load(Acquire) & TAKEN;
        let is_free = receipt << 1 == self.header & SENT;
        let header = if is_free {
            payload.for_each(self.own + HEADER, |at, it| self.segment.write(at, it));
            u64::from(label.0) << 32 | !self.header & SENT | payload.len() as u64
        } else {
            // After frames that crossed, each end would wait for the other's receipt for ever.
            self.header & !TAKEN
        } | self.taken >> 1;
        if header != self.header {
            self.header = header;
            self.segment.word(self.own).store(header, Release);
        }
        is_free
    }

    #[inline]
    pub(super) fn peek(&self) -> Option<Mail> {
        let header = self.segment.word(self.other).load(Acquire);
        (header & SENT != self.taken).then_some(Mail(header))
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        Mail(header): Mail,
        deliver: impl FnOnce(Label, &[u8]),
    ) -> Result<(), Corrupt> {
        let len = (header & LEN_MASK) as usize;
        if len > Self::MAX_FRAME {
            return Err(Corrupt);
        }
        self.taken = header & SENT;
        self.segment.lend(self.other + HEADER, len, |payload| {
            deliver(Label((header >> 32) as u32), payload);
        });
        Ok(())
    }
}
