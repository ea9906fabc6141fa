//! One-sided operations that a peer asks for in frames, at the node that owns the region.

use std::collections::VecDeque;

use super::Violation;
use super::flow::Flow;
use super::frame::{self, Atomic, Frame, Place, Verdict};
use super::inbound::Stream;
use super::regions::Regions;
use crate::config::MAX_OPERATIONS;
use crate::transport::Memory;
use crate::{Access, OpId};

/// Keeps the copy of an answer that waits for room small.
const MAX_DATA_FRAME: usize = 64 << 10;

/// The peer's gets that are not wholly answered, oldest first.
pub(super) type Serving = VecDeque<Remainder>;

/// The part of a put or get that has yet to cross.
pub(super) struct Remainder {
    pub(super) memory: Memory,
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl Remainder {
    pub(super) fn advance(&mut self, by: usize) {
        self.offset += by;
        self.len -= by;
    }
}

impl Flow {
    fn remainder(
        &self,
        regions: &Regions,
        place: Place,
        len: u64,
        needs: Access,
    ) -> Result<Remainder, Violation> {
        Ok(Remainder {
            memory: regions.reach(self.peer, place, len, needs)?.clone(),
            offset: place.offset as usize,
            len: len as usize,
        })
    }

    pub(super) fn on_put(
        &mut self,
        regions: &Regions,
        id: OpId,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        let rest = self.remainder(regions, place, len, Access::WRITE)?;
        self.traffic.count_served(len);
        self.inbound.open(Stream::Put { id, rest })
    }

    pub(super) fn on_get(
        &mut self,
        regions: &Regions,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        if self.serving.len() >= MAX_OPERATIONS {
            return Err(Violation::Flood);
        }
        let rest = self.remainder(regions, place, len, Access::READ)?;
        self.traffic.count_served(len);
        self.serving.push_back(rest);
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        regions: &Regions,
        id: OpId,
        place: Place,
        atomic: Atomic,
    ) -> Result<(), Violation> {
        let memory = regions.reach(self.peer, place, 8, Access::ATOMIC)?;
        let previous = atomic
            .apply(memory, place.offset as usize)
            .ok_or(Violation::Trespass)?;
        self.traffic.count_served(8);
        self.control
            .push_frame(Frame::Outcome(id, Verdict::Done(previous)));
        Ok(())
    }

    /// Queues the next frame of the oldest get's answer, once the one before has gone.
    pub(super) fn queue_answer(&mut self) {
        let Some(rest) = self.serving.front_mut().filter(|_| self.control.is_empty()) else {
            return;
        };
        let len = rest.len.min(self.limits.max_frame).min(MAX_DATA_FRAME);
        rest.memory
            .read(rest.offset, self.control.push_blank(frame::DATA, len));
        rest.advance(len);
        if rest.len == 0 {
            self.serving.pop_front();
        }
    }
}
