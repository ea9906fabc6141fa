//! One-sided operations that a peer asks for in frames, at the node that owns the region.

use std::collections::VecDeque;

use super::frame::{self, Atomic, AtomicRoute, Denial, Frame, Place, Verdict};
use super::inbound::Stream;
use super::regions::Regions;
use super::remainder::Remainder;
use super::{Flow, Shared, Violation};
use crate::config::MAX_OPERATIONS;
use crate::region::Span;
use crate::transport::{RegionId, Volatile};
use crate::{Access, Buffer, OpId};

/// Keeps the copy of an answer that waits for room small.
const MAX_DATA_FRAME: usize = 64 << 10;

/// The peer's gets that are not wholly answered, oldest first.
pub(super) type Serving = VecDeque<Remainder>;

impl Flow {
    /// Checks an operation. `None` if it has been denied, and the peer is being told so.
    fn admit_operation(
        &mut self,
        regions: &mut Regions,
        id: OpId,
        Place { name, offset }: Place,
        (len, needs): (u64, Access),
    ) -> Result<Option<Remainder>, Violation> {
        let span = Span { offset, len, needs };
        let covers =
            |memory: &Buffer<Volatile>, access| span.check(memory.len() as u64, access).is_ok();
        let (memory, published) = match self.attached.get(&name) {
            _ if len == 0 => return Err(Violation::Trespass),
            Some(terms) => {
                let mixed = needs == Access::ATOMIC
                    && matches!(
                        terms.atomics,
                        AtomicRoute::TicketOnly | AtomicRoute::Refused
                    );
                // An honest peer has made the same checks.
                if mixed || !covers(&terms.memory, terms.access) {
                    return Err(Violation::Trespass);
                }
                (terms.memory.clone(), None)
            }
            None => match regions.open_published(self.peer, name) {
                Ok((memory, access)) if covers(&memory, access) => (memory, Some(name.region)),
                denied => {
                    self.deny(id, denied.err().unwrap_or(Denial::NotRegistered));
                    return Ok(None);
                }
            },
        };
        self.traffic.count_served(len);
        Ok(Some(Remainder {
            id,
            published,
            memory,
            offset: offset as usize,
            len: len as usize,
        }))
    }

    fn deny(&mut self, id: OpId, denial: Denial) {
        (self.control).push_frame(Frame::Outcome(id, Verdict::Denied(denial)));
    }

    pub(super) fn on_put(
        &mut self,
        regions: &mut Regions,
        id: OpId,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        let rest = self.admit_operation(regions, id, place, (len, Access::WRITE))?;
        self.inbound
            .open(rest.map_or(Stream::Discard(len), Stream::Put))
    }

    pub(super) fn on_get(
        &mut self,
        regions: &mut Regions,
        id: OpId,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        if self.serving.len() >= MAX_OPERATIONS {
            return Err(Violation::Flood);
        }
        let rest = self.admit_operation(regions, id, place, (len, Access::READ))?;
        self.serving.extend(rest);
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        regions: &mut Regions,
        id: OpId,
        place: Place,
        atomic: Atomic,
    ) -> Result<(), Violation> {
        if let Some(word) = self.admit_operation(regions, id, place, (8, Access::ATOMIC))? {
            let previous = atomic.apply(&word.memory, word.offset);
            let verdict = Verdict::Done(previous.ok_or(Violation::Trespass)?);
            self.control.push_frame(Frame::Outcome(id, verdict));
        }
        Ok(())
    }

    /// Fails the operations that are under way on a published region, which has been revoked.
    pub(super) fn stop_serving(&mut self, shared: &mut Shared, region: RegionId) {
        let mut stopped = Vec::from_iter(self.inbound.discard_put(region));
        self.serving.retain(|rest| {
            let is_stopped = rest.published == Some(region);
            stopped.extend(is_stopped.then_some(rest.id));
            !is_stopped
        });
        for id in stopped {
            self.tell(shared, Frame::Outcome(id, Verdict::Denied(Denial::Revoked)));
        }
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
