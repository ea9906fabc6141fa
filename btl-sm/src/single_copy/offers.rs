//! The sender's side of long messages: what it has offered, and the pieces that it pushes.
//!
//! The offered messages of a connection form one stream of bytes, in which each has a position.

use std::collections::VecDeque;

use btl::{Buffer, OpId};

use super::job::Job;
use crate::ring::{Piece, Writer};

#[derive(Default)]
pub(super) struct Offers {
    open: VecDeque<Offer>,
    /// The position of the next message.
    end: u64,
    /// No byte before this position is still to be pushed.
    pushed: u64,
}

struct Offer {
    id: OpId,
    start: u64,
    source: Buffer,
    /// A message that the receiver has mapped is not pushed.
    is_mapped: bool,
}

impl Offer {
    fn end(&self) -> u64 {
        self.start + self.source.len() as u64
    }
}

impl Offers {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Returns the message's position.
    pub(super) fn add(&mut self, id: OpId, source: Buffer, is_mapped: bool) -> u64 {
        let start = self.end;
        self.end += source.len() as u64;
        self.open.push_back(Offer {
            id,
            start,
            source,
            is_mapped,
        });
        start
    }

    pub(super) fn withdraw(&mut self, id: OpId) {
        self.open.retain(|offer| offer.id != id);
    }

    pub(super) fn withdraw_borrowed(&mut self) {
        self.open.retain(|offer| !offer.source.is_borrowed());
    }

    #[inline]
    pub(super) fn has_unpushed(&self) -> bool {
        self.pushed < self.end
    }

    /// Writes the pieces that the ring has room for, up to a ringful, and counts them.
    pub(super) fn push(&mut self, ring: &mut Writer, job: &Job) -> u64 {
        let size = ring.size();
        let most = (size.bytes() / size.max_frame()) as u64;
        for count in 0..most {
            self.pushed = self.pushed.max(job.unwanted_before());
            let is_due = |it: &&Offer| !it.is_mapped && it.end() > self.pushed;
            let Some(offer) = self.open.iter().find(is_due) else {
                self.pushed = self.end;
                return count;
            };
            let position = self.pushed.max(offer.start);
            let rest = &offer.source[(position - offer.start) as usize..];
            let piece = Piece {
                position,
                message_end: offer.end(),
                bytes: &rest[..rest.len().min(size.max_frame())],
            };
            if !ring.write_piece(piece) {
                return count;
            }
            self.pushed = position + piece.bytes.len() as u64;
        }
        most
    }
}
