//! Moving what was accepted for a peer into its transport, in order.
//!
//! | Message | How it travels | It completes when |
//! |---|---|---|
//! | up to the eager limit | one frame | the transport has taken it |
//! | longer | announced, then streamed in frames with no wait | the receiver has it, or refused |
//! | from `fetch_from` on | offered, and fetched by the receiver's transport | likewise |

use std::collections::VecDeque;

use super::credit::{cost, cost_of};
use super::frame::{self, Envelope, Frame};
use super::frame_queue::{self, FrameQueue};
use super::inbound::MAX_OFFERS;
use super::op::{Detail, Source, Stage, Task};
use super::segments::Segments;
use super::unfinished::Unfinished;
use super::wire::{Step, Writer};
use super::{Flow, Shared, Violation, Wire};
use crate::clock::Tick;
use crate::snapshot::{Awaited, OperationKind};
use crate::transport::{Limits, Ticket};
use crate::{Buffer, OpId, Tag};

/// A borrowed message of this length waits for its receiver to name a buffer even if the transport
/// cannot fetch it. Sent at once, it could arrive early and have to be copied.
const ASK_FIRST_FROM: usize = 256 << 10;

/// What has been accepted and has not started.
///
/// All of it starts in the order of the calls, with one exception: while a message waits for the
/// receiver to make room, the work that needs no credit passes it.
#[derive(Default)]
pub(super) struct Queues {
    messages: VecDeque<Message>,
    /// The contents of the `Message::Short`s.
    short: FrameQueue,
    pub(super) segments: Segments,
    /// One-sided operations, each with the value of `enqueued` at its call.
    uncredited: VecDeque<(u64, OpId)>,
    /// How many messages have joined the queue, and how many have left it.
    enqueued: u64,
    dequeued: u64,
    /// How many operations wait in either queue.
    ops: usize,
}

#[derive(Clone, Copy)]
enum Message {
    /// A run of this many short messages, which were accepted in one tick.
    Short(usize, Tick),
    Op(OpId),
}

impl Queues {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.uncredited.is_empty() && self.segments.len() == 0
    }

    pub(super) fn has_messages(&self) -> bool {
        !self.messages.is_empty()
    }

    pub(super) fn short_bytes(&self) -> usize {
        self.short.size()
    }

    pub(super) fn short_messages(&self) -> usize {
        let runs = self.messages.iter().map(|message| match message {
            Message::Short(count, _) => *count,
            Message::Op(_) => 0,
        });
        runs.sum()
    }

    /// The bytes in the short messages themselves.
    pub(super) fn short_payload(&self) -> u64 {
        (self.short.size() - self.short_messages() * frame_queue::OVERHEAD) as u64
    }

    /// The first message, if it is a short one.
    pub(super) fn oldest_short(&self, waits_for: Awaited) -> Option<Unfinished> {
        let &Message::Short(_, since) = self.messages.front()? else {
            return None;
        };
        Some(Unfinished {
            kind: OperationKind::Send,
            bytes: self.short.first_len()?.into(),
            since,
            waits_for,
            number: self.dequeued,
            moved: 0,
        })
    }

    pub(super) fn push_short(&mut self, tag: Tag, data: &[u8], now: Tick) {
        self.short.push(frame::message(tag), data);
        self.enqueued += 1;
        match self.messages.back_mut() {
            Some(Message::Short(count, since)) if *since == now => *count += 1,
            _ => self.messages.push_back(Message::Short(1, now)),
        }
    }

    pub(super) fn push_op(&mut self, id: OpId, needs_credit: bool) {
        self.ops += 1;
        if needs_credit {
            self.enqueued += 1;
            self.messages.push_back(Message::Op(id));
        } else {
            self.uncredited.push_back((self.enqueued, id));
        }
    }

    /// Puts back a one-sided operation that had started, ahead of everything.
    pub(super) fn push_first(&mut self, id: OpId) {
        self.ops += 1;
        self.uncredited.push_front((0, id));
    }

    /// Takes out an operation that is at the head of either queue.
    pub(super) fn pop_op(&mut self, id: OpId) {
        self.ops -= 1;
        if self.uncredited.front().is_some_and(|head| head.1 == id) {
            self.uncredited.pop_front();
        } else {
            self.messages.pop_front();
            self.dequeued += 1;
        }
    }

    /// The first message, unless something that needs no credit was accepted before it.
    fn oldest_message(&self) -> Option<Message> {
        let is_older = |&(after, _): &(u64, OpId)| after > self.dequeued;
        let first = self.messages.front().copied();
        first.filter(|_| self.uncredited.front().is_none_or(is_older))
    }
}

/// The length from which the transport would have such memory fetched.
fn fetch_from(data: &Buffer, limits: &Limits) -> usize {
    match data.registered().and_then(|whole| whole.file()) {
        Some(_) => limits.fetch_from.min(limits.fetch_mapped_from),
        None => limits.fetch_from,
    }
}

/// The length of the frames of a message that is alone on its connection. Its receiver has nothing
/// to copy until the first has come, so it is cut into equal frames within the eager limit. Once
/// there are four, they grow instead.
fn lone_frame_len(message_len: usize, limits: &Limits) -> usize {
    let count = message_len.div_ceil(limits.eager_limit).clamp(1, 4);
    let equal = message_len.div_ceil(count).next_multiple_of(64);
    equal.min(limits.max_frame)
}

fn asks_first(data: &Buffer) -> bool {
    data.is_borrowed() && data.len() >= ASK_FIRST_FROM
}

fn is_offered(data: &Buffer, limits: &Limits) -> bool {
    data.len() > limits.eager_limit
        && data.pieces().is_none()
        && (data.len() >= fetch_from(data, limits) || asks_first(data))
}

impl Flow {
    /// Sends what can go, for the length of one turn.
    pub(super) fn pump(
        &mut self,
        shared: &mut Shared,
        writer: &mut Writer<'_, impl Wire>,
    ) -> Result<Step, Violation> {
        self.conclude_offers(shared, writer.wire);
        while !writer.is_spent() {
            if self.pump_control(writer) == Step::Full {
                return Ok(Step::Full);
            }
            // Streams take turns with the queue, and pass a message that waits for credit.
            let step = match self.queues.segments.send_one(writer) {
                Step::Full => Step::Full,
                Step::Idle => self.step(shared, writer)?,
                Step::Moved => self.step(shared, writer).map(|_| Step::Moved)?,
            };
            // Answers to gets take turns with the queue, so that neither starves the other.
            self.queue_answer();
            if step != Step::Moved && (step == Step::Full || self.control.is_empty()) {
                return Ok(step);
            }
        }
        Ok(Step::Moved)
    }

    pub(super) fn pump_control(&mut self, writer: &mut Writer<'_, impl Wire>) -> Step {
        while !self.control.is_empty() {
            if !(self.control).pop_if(|label, fields| writer.send(label, fields)) {
                return Step::Full;
            }
        }
        Step::Idle
    }

    fn step(
        &mut self,
        shared: &mut Shared,
        writer: &mut Writer<'_, impl Wire>,
    ) -> Result<Step, Violation> {
        if self.streaming.is_some() {
            return Ok(self.stream(shared, writer));
        }
        if let Some(id) = self.resends.pop_front() {
            writer.wire.withdraw(id);
            self.control.push_frame(Frame::Resume(id));
            self.streaming = Some((id, 0));
            return Ok(Step::Moved);
        }
        let step = match self.queues.oldest_message() {
            Some(Message::Short(..)) => self.send_short(writer),
            Some(Message::Op(id)) => self.start_message(shared, writer, id),
            None => None,
        };
        let (None, Some(&(_, id))) = (step, self.queues.uncredited.front()) else {
            return Ok(step.unwrap_or(Step::Idle));
        };
        Ok(match self.ops.queued(id).task {
            Task::Flush => match self.is_first(id) && self.mapped.confirm(writer.wire) {
                true => self.finish_head(shared, id, Ok(0)),
                false => Step::Idle,
            },
            _ => self.start_one_sided(shared, writer, id)?,
        })
    }

    /// Whether every operation that was accepted before this queued one has completed.
    fn is_first(&mut self, id: OpId) -> bool {
        let mut waiting = self.queues.messages.iter();
        let earlier = waiting.any(|message| {
            matches!(*message, Message::Op(other)
                if other < id && !self.ops.queued(other).task.is_copied_send())
        });
        self.ops.len() == self.queues.ops && !earlier
    }

    /// Completes the operation at the head of a queue.
    pub(super) fn finish_head(
        &mut self,
        shared: &mut Shared,
        id: OpId,
        result: crate::Result<u64>,
    ) -> Step {
        self.queues.pop_op(id);
        self.complete(shared, id, result);
        Step::Moved
    }

    /// Whether the receiver has room for a message in frames, and has fetched the earlier ones.
    fn may_send_message(&self) -> bool {
        self.credit.is_available() && self.offers == 0
    }

    /// `None` if the message waits for the receiver.
    fn send_short(&mut self, writer: &mut Writer<'_, impl Wire>) -> Option<Step> {
        self.may_send_message().then_some(())?;
        if self.writes > 0 {
            return Some(Step::Idle);
        }
        let (queues, credit) = (&mut self.queues, &mut self.credit);
        let taken = queues.short.pop_if(|label, data| {
            let taken = writer.send(label, data);
            credit.spend(if taken { cost(1, data.len() as u64) } else { 0 });
            taken
        });
        if taken && let Some(Message::Short(count, _)) = queues.messages.front_mut() {
            *count -= 1;
            queues.dequeued += 1;
            if *count == 0 {
                queues.messages.pop_front();
            }
        }
        Some(Step::taken(taken))
    }

    /// `None` if the message waits for the receiver.
    fn start_message(
        &mut self,
        shared: &mut Shared,
        writer: &mut Writer<'_, impl Wire>,
        id: OpId,
    ) -> Option<Step> {
        let may_send = self.may_send_message();
        let op = self.ops.queued(id);
        let Task::Send {
            tag,
            len,
            ref mut source,
        } = op.task
        else {
            return None;
        };
        let envelope = Envelope {
            id,
            tag,
            len: len as u64,
        };
        let may_offer = self.offers < MAX_OFFERS;
        let offerable = match source {
            Source::Owned(data, _) if may_offer && is_offered(data, &self.limits) => Some(data),
            _ => None,
        };
        (may_send || offerable.is_some()).then_some(())?;
        if self.writes > 0 {
            return Some(Step::Idle);
        }
        if let Some(Detail::Header(header)) = op.extras.detail.take().as_deref() {
            for part in header.chunks(self.limits.max_frame) {
                self.control.push(frame::HEADER, part);
            }
            self.credit.spend(header.len() as u64);
            return Some(Step::Moved);
        }

        let ticket = offerable.and_then(|data| {
            let is_fetchable = len >= fetch_from(data, &self.limits);
            let ticket = is_fetchable.then(|| writer.wire.offer(id, data.share()));
            ticket
                .flatten()
                .or(Ticket::new(&[]).filter(|_| asks_first(data)))
        });
        if let Some(ticket) = ticket {
            op.stage = Stage::Offered;
            self.offers += 1;
            self.control.push_frame(Frame::Offer(envelope, ticket));
        } else if !may_send {
            return None;
        } else if len <= self.limits.eager_limit {
            let slice = writer.slice_of(id);
            let Some(data) = op.task.next_bytes(0, len, slice, &mut shared.scratch) else {
                return Some(Step::Idle);
            };
            if !writer.send(frame::message(tag), data) {
                return Some(Step::Full);
            }
            self.complete(shared, id, Ok(0));
        } else if writer.send_frame(Frame::Announce(envelope)) {
            op.stage = Stage::Sent;
            self.streaming = Some((id, 0));
            self.direction.note_sent(envelope.len);
        } else {
            return Some(Step::Full);
        }
        self.credit.spend(cost_of(tag, envelope.len));
        self.queues.pop_op(id);
        Some(Step::Moved)
    }

    /// Sends the next frame of the message or put that is going out.
    fn stream(&mut self, shared: &mut Shared, writer: &mut Writer<'_, impl Wire>) -> Step {
        let Some((id, sent)) = &mut self.streaming else {
            return Step::Idle;
        };
        let (is_alone, slice) = (self.ops.len() == 1, writer.slice_of(*id));
        let task = &mut self.ops.queued(*id).task;
        let limit = match is_alone {
            true => lone_frame_len(task.len(), &self.limits),
            false => self.limits.max_frame,
        };
        let Some(chunk) = task.next_bytes(*sent, limit, slice, &mut shared.scratch) else {
            return Step::Idle;
        };
        if !writer.send(frame::BODY, chunk) {
            return Step::Full;
        }
        *sent += chunk.len();
        if *sent == task.len() {
            self.copied -= task.free_copy();
            self.streaming = None;
        }
        Step::Moved
    }
}
