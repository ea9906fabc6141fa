//! Accepting messages and operations for a peer, within its bounds.

use super::credit::cost;
use super::frame::{self, MAX_HEADER};
use super::op::{Extras, Source, Stage, Task};
use super::{Batch, Engine, Flow, Shared, TransportId, Wire, batch};
use crate::clock::Tick;
use crate::region::Span;
use crate::transport::Limits;
use crate::{Error, OpId, Peer, RegionKey, Result, Tag};

/// Operations that finish on the spot would pile up completions without end for a caller that
/// never collects them.
const MAX_UNCOLLECTED: usize = 16_384;

/// What a call needs of a peer's bounds.
#[derive(Clone, Copy)]
enum Need {
    /// A place among the messages, and this many bytes to copy.
    Message(usize),
    /// A place among the work that needs no credit. It is counted apart, so that messages which
    /// wait for the receiver cannot crowd it out.
    Uncredited,
}

/// What the calls that were answered would-block wanted.
#[derive(Default)]
pub(super) struct Blocked {
    message: Option<usize>,
    uncredited: bool,
    pub(super) segments: bool,
}

impl Blocked {
    pub(super) fn any(&self) -> bool {
        self.message.is_some() || self.uncredited || self.segments
    }
}

impl Flow {
    fn queued_bytes(&self) -> usize {
        self.queues.short_bytes() + self.copied
    }

    fn has_room(&self, shared: &Shared, need: Need) -> bool {
        let (config, queued) = (&shared.config, self.queued_bytes());
        let fits = match need {
            Need::Message(bytes) => {
                (bytes == 0 || queued == 0 || queued + bytes <= config.queue_limit)
                    && self.ops.messages() < config.max_operations
            }
            Need::Uncredited => self.ops.len() - self.ops.messages() < config.max_operations,
        };
        fits && shared.notices.len() + shared.kept_completions < MAX_UNCOLLECTED
    }

    /// Whether a caller that got would-block should now hear that it may retry. Waiting until the
    /// queue is half empty lets each retry send a run of messages rather than one.
    pub(super) fn take_writable(&mut self, shared: &Shared) -> bool {
        let is_half_empty = self.queued_bytes() <= shared.config.queue_limit / 2;
        let message = self.blocked.message.is_some_and(|bytes| {
            self.has_room(shared, Need::Message(bytes)) && (bytes == 0 || is_half_empty)
        });
        let uncredited = self.blocked.uncredited && self.has_room(shared, Need::Uncredited);
        self.blocked.message.take_if(|_| message);
        self.blocked.uncredited &= !uncredited;
        let segments = self.blocked.segments && self.queues.segments.len() == 0;
        self.blocked.segments &= !segments;
        message || uncredited || segments
    }

    /// Answers would-block unless there is room.
    fn claim_room(&mut self, shared: &mut Shared, need: Need) -> Result<()> {
        self.list(shared);
        if self.has_room(shared, need) {
            return Ok(());
        }
        match need {
            Need::Message(bytes) => self.blocked.message = self.blocked.message.max(Some(bytes)),
            Need::Uncredited => self.blocked.uncredited = true,
        }
        self.traffic.stalls += 1;
        Err(Error::WouldBlock { peer: self.peer })
    }

    #[inline(always)]
    fn enqueue(&mut self, shared: &mut Shared, task: Task, extras: Extras) -> OpId {
        let needs_credit = task.needs_credit();
        let id = self
            .ops
            .insert(&mut shared.serial, task, extras, shared.now);
        self.queues.push_op(id, needs_credit);
        id
    }

    fn enqueue_long(&mut self, shared: &mut Shared, tag: Tag, len: usize) -> Result<OpId> {
        // Reserve room for the whole copy now, since the send cannot fail once a part has left.
        // Pages that stay unused cost nothing.
        let (mut rest, is_copied) = (Vec::new(), false);
        rest.try_reserve_exact(len)
            .map_err(|_| Error::system("copy a message", rustix::io::Errno::NOMEM))?;
        let source = Source::Slice { rest, is_copied };
        Ok(self.enqueue(shared, Task::Send { tag, len, source }, Extras::default()))
    }

    fn sent_of(&mut self, id: OpId) -> Option<usize> {
        match (self.ops.get_mut(id)?.stage, self.streaming) {
            (Stage::Queued, _) => Some(0),
            (_, streaming) => streaming.filter(|it| it.0 == id).map(|it| it.1),
        }
    }

    #[inline]
    fn may_send_directly(&self, len: usize) -> bool {
        len < self.direct_below && self.credit.is_available()
    }

    #[inline]
    fn note_sent(&mut self, messages: u64, bytes: u64) {
        self.credit.spend(cost(messages, bytes));
        self.traffic.messages_accepted += messages;
        self.traffic.bytes_accepted += bytes;
    }
}

impl Engine {
    pub(crate) fn check_length(&self, peer: Peer, len: usize) -> Result<()> {
        let limit = self.shared.config.message_limit;
        if len <= limit {
            return Ok(());
        }
        Err(Error::MessageTooLarge {
            peer,
            len: len as u64,
            limit: limit as u64,
        })
    }

    pub(crate) fn check_header(&self, len: usize) -> Result<()> {
        let limit = MAX_HEADER;
        (len <= limit)
            .then_some(())
            .ok_or(Error::HeaderTooLarge { len, limit })
    }

    /// Whether the key is the peer's, and allows an operation on `span`.
    pub(crate) fn check_key(&self, peer: Peer, key: &RegionKey, span: Span) -> Result<()> {
        match self.links.checked(peer)?.node.stands_for(key.owner) {
            true => span.check(key.len, key.access),
            false => Err(Error::NotRegistered { peer }),
        }
    }

    /// The fast path. If a message of `len` bytes may go now in one frame, it has `send` try that.
    #[inline(always)]
    pub(crate) fn send_directly(
        &mut self,
        peer: Peer,
        len: usize,
        send: impl FnOnce(TransportId) -> bool,
    ) -> bool {
        if let Some(link) = self.links.get_mut(peer)
            && let Some(flow) = &mut link.flow
            && flow.may_send_directly(len)
            && send(link.transport)
        {
            flow.note_sent(1, len as u64);
            return true;
        }
        false
    }

    /// Notes that the transport may be holding a frame back.
    #[inline]
    pub(crate) fn mark_unflushed(&mut self, peer: Peer) {
        if let Some(flow) = self.links.flow(peer) {
            flow.mark_unflushed(&mut self.shared);
        }
    }

    /// Whether a message of `len` bytes is a long one that may start now.
    pub(crate) fn may_stream(&mut self, peer: Peer, len: usize) -> bool {
        let flow = self.links.flow(peer);
        flow.is_some_and(|flow| flow.may_send_directly(0) && len > flow.limits.eager_limit)
    }

    /// Whether a send of `len` bytes should read ahead, for an answer that lets queued messages go.
    pub(crate) fn should_read_ahead(&mut self, peer: Peer, len: usize) -> bool {
        self.links.flow(peer).is_some_and(|flow| {
            let is_streamed = len > flow.limits.eager_limit && flow.offers == 0;
            // Reading ahead copies what the peer streams, which costs more than the wait.
            flow.queues.has_messages() && (!is_streamed || flow.direction.is_outward())
        })
    }

    /// Whether the peer has messages to fetch.
    pub(crate) fn has_offers(&mut self, peer: Peer) -> bool {
        self.links.flow(peer).is_some_and(|flow| flow.offers > 0)
    }

    /// Accepts a message from a handler, during which no transport can be called.
    pub(crate) fn send_later(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.shared.process.check()?;
        if let Some(id) = self.send(peer, tag, data, None)? {
            self.copy_rest(peer, id, data);
        }
        Ok(())
    }

    /// Accepts a message from a slice. A long one gives an operation, which
    /// [`Engine::pump_with`] may send from the slice, and which [`Engine::copy_rest`] must end.
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: &[u8],
        wire: Option<&mut dyn Wire>,
    ) -> Result<Option<OpId>> {
        self.check_length(peer, data.len())?;
        let (link, shared) = (self.links.open(peer)?, &mut self.shared);
        let is_unused = link.lifecycle.is_unused();
        let flow = link.flow();
        let wire = wire.filter(|_| flow.may_send_directly(0));
        // Before the connection is up the eager limit is unknown, and may well be higher.
        let short = data.len() <= flow.limits.eager_limit;
        if short && wire.is_some_and(|it| it.send(frame::message(tag), data)) {
            flow.note_sent(1, data.len() as u64);
            flow.mark_unflushed(shared);
            return Ok(None);
        }
        flow.claim_room(shared, Need::Message(data.len().max(1)))?;
        let id = (!short)
            .then(|| flow.enqueue_long(shared, tag, data.len()))
            .transpose()?;
        if short {
            flow.queues.push_short(tag, data, shared.now);
        }
        flow.count_accepted(tag, data.len());
        if !flow.is_clear() {
            flow.direct_below = 0;
        }
        if is_unused {
            self.connect(peer)?;
        }
        Ok(id)
    }

    /// How many bytes of a long `send` have left. `None` once they all have, or never will.
    pub(crate) fn sent_of(&mut self, peer: Peer, id: OpId) -> Option<usize> {
        self.links.flow(peer)?.sent_of(id)
    }

    /// Copies what has not left of the slice of a long `send`.
    pub(crate) fn copy_rest(&mut self, peer: Peer, id: OpId, data: &[u8]) {
        if let Some(flow) = self.links.flow(peer)
            && let Some(sent) = flow.sent_of(id)
            && let Task::Send { source, .. } = &mut flow.ops.queued(id).task
            && let Source::Slice { rest, is_copied } = source
        {
            rest.extend_from_slice(&data[sent..]);
            rest.shrink_to_fit();
            *is_copied = true;
            flow.copied += rest.len();
            flow.list(&mut self.shared);
        }
    }

    /// Whether an operation has been accepted and has not completed. It looks at every peer.
    pub(crate) fn is_in_flight(&self, id: OpId) -> bool {
        let mut flows = self.links.iter().filter_map(|link| link.flow.as_ref());
        flows.any(|flow| flow.ops.contains(id)) || self.is_revoking(id)
    }

    /// The limits for a [`Batch`], if one may be gathered for the peer now.
    #[inline]
    pub(crate) fn batch_limits(&mut self, peer: Peer) -> Option<&Limits> {
        let flow = self.links.flow(peer)?;
        let room = flow.limits.batch_size;
        let may_send = flow.direct_below > 0 && flow.credit.left() >= Batch::max_cost(room);
        (may_send && room > 0).then_some(&flow.limits)
    }

    /// Closes the batch and has `send` try its frame. Its messages have been accepted, so they
    /// join the queue if the transport has no room, whatever the queue's limit.
    #[inline]
    pub(crate) fn send_batch(
        &mut self,
        batch: &mut Batch,
        now: impl FnOnce() -> Tick,
        send: impl FnOnce(TransportId, Peer, &[u8]) -> bool,
    ) {
        let Some((peer, messages, bytes, frame)) = batch.close() else {
            return;
        };
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        let (transport, shared) = (link.transport, &mut self.shared);
        let flow = link.flow();
        flow.mark_unflushed(shared);
        if flow.direct_below > 0 && send(transport, peer, frame) {
            return flow.note_sent(messages, bytes);
        }
        shared.now = now();
        let enqueue = |tag, data: &[u8]| {
            flow.queues.push_short(tag, data, shared.now);
            flow.count_accepted(tag, data.len());
        };
        batch::unpack(frame, enqueue).expect("this node packed the batch");
        (flow.direct_below, flow.overflowed) = (0, true);
        flow.list(shared);
    }

    /// Whether a batch has joined the peer's queue since the last call.
    #[inline]
    pub(crate) fn take_overflow(&mut self, peer: Peer) -> bool {
        let flow = self.links.flow(peer);
        flow.is_some_and(|flow| std::mem::take(&mut flow.overflowed))
    }

    /// Whether [`Engine::submit`] may be called, for a message with this tag or for a one-sided
    /// operation. It is apart so that a caller who is turned away keeps the buffer.
    pub(crate) fn claim_room(&mut self, peer: Peer, tag: Option<Tag>) -> Result<()> {
        let need = tag.map_or(Need::Uncredited, |_| Need::Message(0));
        let flow = self.links.open(peer)?.flow();
        flow.claim_room(&mut self.shared, need)
    }

    #[inline]
    pub(crate) fn submit(&mut self, peer: Peer, task: Task, extras: Extras) -> OpId {
        self.connect(peer).expect("claim_room found the peer open");
        let flow = self.links.flow(peer).expect("claim_room made the flow");
        match &task {
            Task::Send { tag, len, .. } => flow.count_accepted(*tag, *len),
            task => (flow.traffic).count_one_sided(task.target().map(|(target, _)| target.len)),
        }
        flow.direct_below = 0;
        flow.enqueue(&mut self.shared, task, extras)
    }

    /// Dates an operation that is still in flight. One that has ended costs no reading of a clock.
    #[inline]
    pub(crate) fn date(&mut self, peer: Peer, id: OpId, now: impl FnOnce() -> Tick) {
        if let Some(op) = self.links.flow(peer).and_then(|flow| flow.ops.get_mut(id)) {
            op.since = now();
        }
    }
}
