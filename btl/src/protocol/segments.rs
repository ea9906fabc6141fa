//! The segments of byte streams. They are in order among themselves, and pass everything else.

use super::frame_queue::{self, FrameQueue};
use super::unfinished::Unfinished;
use super::wire::{Step, Writer};
use super::{Engine, Wire};
use super::{TransportId, frame};
use crate::clock::Tick;
use crate::snapshot::{Awaited, OperationKind};
use crate::{Peer, Result, Tag};

/// With its headers it fills two of the 64 KiB packets that TCP offloads. A full 128 KiB would take a
/// third, of a few bytes.
const MAX_SEGMENT: usize = 127 << 10;

/// Those that wait for room in the transport.
#[derive(Default)]
pub(super) struct Segments {
    frames: FrameQueue,
    count: usize,
    /// How many have left, and when the queue was last empty.
    sent: u64,
    since: Tick,
}

impl Segments {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn payload(&self) -> u64 {
        (self.frames.size() - self.count * frame_queue::OVERHEAD) as u64
    }

    pub(super) fn oldest(&self) -> Option<Unfinished> {
        Some(Unfinished {
            kind: OperationKind::Send,
            bytes: self.frames.first_len()?.into(),
            since: self.since,
            waits_for: Awaited::Room,
            number: self.sent,
            moved: 0,
        })
    }

    #[inline]
    pub(super) fn send_one(&mut self, writer: &mut Writer<'_, impl Wire>) -> Step {
        if self.count == 0 {
            Step::Idle
        } else if self.frames.pop_if(|label, data| writer.send(label, data)) {
            (self.count, self.sent) = (self.count - 1, self.sent + 1);
            Step::Moved
        } else {
            Step::Full
        }
    }
}

impl Engine {
    #[inline]
    pub(crate) fn segment_len(&mut self, peer: Peer) -> Result<usize> {
        Ok(self
            .links
            .open(peer)?
            .flow()
            .limits
            .eager_limit
            .min(MAX_SEGMENT))
    }

    #[inline]
    pub(crate) fn queued_segments(&mut self, peer: Peer) -> usize {
        (self.links.flow(peer)).map_or(0, |flow| flow.queues.segments.count)
    }

    /// Has a `Writable` notice follow once no segment is queued, which may be in the next turn.
    pub(crate) fn await_segment_room(&mut self, peer: Peer) {
        if let Some(flow) = self.links.flow(peer) {
            flow.blocked.segments = true;
            flow.list(&mut self.shared);
            self.shared.moved = true;
        }
    }

    /// Has `send` try the frame if none is queued before it, and otherwise queues a copy. It answers
    /// whether the frame has left.
    #[inline]
    pub(crate) fn send_segment(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: &[u8],
        now: impl FnOnce() -> Tick,
        send: impl FnOnce(TransportId) -> bool,
    ) -> Result<bool> {
        let (link, shared) = (self.links.open(peer)?, &mut self.shared);
        let (is_up, transport) = (link.lifecycle.is_up(), link.transport);
        let flow = link.flow();
        flow.count_accepted(tag, data.len());
        flow.mark_unflushed(shared);
        let segments = &mut flow.queues.segments;
        if is_up && segments.count == 0 && send(transport) {
            return Ok(true);
        }
        if segments.count == 0 {
            segments.since = now();
        }
        segments.frames.push(frame::message(tag), data);
        segments.count += 1;
        flow.direct_below = 0;
        flow.list(shared);
        Ok(false)
    }

    /// Hands `each` the segments that have come so far. Later ones go to the handler.
    pub(crate) fn claim_streams(&mut self, mut each: impl FnMut(Peer, Tag, &[u8])) {
        self.shared.has_streams = true;
        for peer in self.peers().collect::<Vec<_>>() {
            let kept = self.links.flow(peer).map(|flow| &mut flow.early_segments);
            let mut kept = kept.map(std::mem::take).unwrap_or_default();
            while kept.pop_if(|label, segment| {
                frame::message_tag(label).inspect(|&tag| each(peer, tag, segment));
                true
            }) {}
        }
    }
}
