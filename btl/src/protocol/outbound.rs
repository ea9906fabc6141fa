//! Moving a peer's queue into its transport, in order.
//!
//! | Message | How it travels | It completes when |
//! |---|---|---|
//! | up to the eager limit | one frame | the transport has taken it |
//! | longer | announced, then streamed in frames with no wait | the receiver has it, or refused |
//! | from `fetch_from` on | offered, and fetched by the receiver's transport | likewise |

use super::flow::{Flow, Item};
use super::frame::{self, Frame, Header, MAX_FIELDS};
use super::inbound::MAX_OFFERS;
use super::op::{Source, Stage, Task};
use super::{Shared, Violation};
use crate::transport::{Label, Module};
use crate::{OpId, Peer};

/// One turn moves about this many bytes for a peer, so that other peers and the caller get theirs.
const TURN: usize = 1 << 20;

/// What a frame costs of a turn, besides its bytes.
const FRAME_COST: usize = 256;

/// One peer's connection, for one turn.
pub(crate) struct Wire<'a> {
    pub(crate) module: &'a mut dyn Module,
    peer: Peer,
    spent: usize,
}

impl<'a> Wire<'a> {
    pub(crate) fn new(module: &'a mut dyn Module, peer: Peer) -> Self {
        Self {
            module,
            peer,
            spent: 0,
        }
    }

    pub(crate) fn send(&mut self, label: Label, payload: &[u8]) -> bool {
        let taken = self.module.send(self.peer, label, payload);
        if taken {
            self.spend(payload.len());
        }
        taken
    }

    pub(crate) fn send_frame(&mut self, frame: Frame) -> bool {
        let buffer = &mut [0; MAX_FIELDS];
        let (label, fields) = frame.encode(buffer);
        self.send(label, fields)
    }

    /// Sends a frame that others follow at once.
    pub(crate) fn send_ahead(&mut self, frame: Frame) -> bool {
        self.module.more_follows(self.peer);
        self.send_frame(frame)
    }

    pub(crate) fn spend(&mut self, bytes: usize) {
        self.spent = self.spent.saturating_add(bytes + FRAME_COST);
    }

    pub(crate) fn has_moved(&self) -> bool {
        self.spent > 0
    }

    fn is_spent(&self) -> bool {
        self.spent >= TURN
    }
}

/// How one try at the head of a queue went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// It moved, and there may be more to do.
    Moved,
    /// The transport has no room.
    Full,
    /// There is nothing to do until the peer or the transport reports something.
    Idle,
}

impl Step {
    pub(crate) fn taken(taken: bool) -> Self {
        if taken { Self::Moved } else { Self::Full }
    }
}

impl Flow {
    /// Takes one turn for a connected peer. A `leaving` node ignores throttling, since its queue
    /// can no longer grow and the peer may be waiting for it in a deletion of its own.
    pub(crate) fn pump(
        &mut self,
        shared: &mut Shared,
        wire: &mut Wire<'_>,
        leaving: bool,
    ) -> Result<Step, Violation> {
        for at in 0..self.answered_offers.len() {
            let (id, verdict) = self.answered_offers[at];
            wire.module.withdraw(self.peer, id);
            self.conclude(shared, id, verdict);
        }
        self.answered_offers.clear();
        let unwanted = self.throttling.by_caller || self.throttling.by_deletion;
        if std::mem::replace(&mut self.throttling.told, unwanted) != unwanted {
            self.control.push_frame(Frame::Throttle(unwanted));
        }

        while !wire.is_spent() {
            if self.pump_control(wire) == Step::Full {
                return Ok(Step::Full);
            }
            let step = self.step(shared, wire, leaving)?;
            // Answers to gets take turns with the queue, so that neither starves the other.
            self.queue_answer();
            if step != Step::Moved && (step == Step::Full || self.control.is_empty()) {
                return Ok(step);
            }
        }
        Ok(Step::Moved)
    }

    pub(crate) fn pump_control(&mut self, wire: &mut Wire<'_>) -> Step {
        while !self.control.is_empty() {
            if self
                .control
                .pop_if(|label, fields| wire.send(label, fields))
                .is_none()
            {
                return Step::Full;
            }
        }
        Step::Idle
    }

    fn step(
        &mut self,
        shared: &mut Shared,
        wire: &mut Wire<'_>,
        leaving: bool,
    ) -> Result<Step, Violation> {
        let may_start_message = self.writes == 0 && (leaving || !self.throttled);
        let id = match self.queue.front_mut() {
            Some(Item::Op(id)) => *id,
            Some(Item::Messages(count)) if may_start_message && self.offers == 0 => {
                let taken = self.messages.pop_if(|label, data| wire.send(label, data));
                *count -= usize::from(taken.is_some());
                if *count == 0 {
                    self.queue.pop_front();
                }
                return Ok(Step::taken(taken.is_some()));
            }
            _ => return Ok(Step::Idle),
        };
        let in_flight = self.ops.len() - self.queued_ops;
        let op = self
            .ops
            .get_mut(id)
            .expect("a queued operation is in the table");
        Ok(match (op.stage, &op.task) {
            (Stage::Streaming(sent), _) => self.stream(shared, wire, id, sent),
            (_, Task::Send { .. }) if may_start_message => self.start_message(shared, wire, id),
            (_, Task::Flush) if in_flight == 0 => self.finish_head(shared, id, Ok(0)),
            (_, Task::Send { .. } | Task::Flush) => Step::Idle,
            _ => return self.start_one_sided(shared, wire, id),
        })
    }

    /// Completes the operation at the head of the queue.
    pub(crate) fn finish_head(
        &mut self,
        shared: &mut Shared,
        id: OpId,
        result: crate::Result<u64>,
    ) -> Step {
        self.dequeue_op();
        self.complete(shared, id, result);
        Step::Moved
    }

    fn start_message(&mut self, shared: &mut Shared, wire: &mut Wire<'_>, id: OpId) -> Step {
        let op = self
            .ops
            .get_mut(id)
            .expect("a queued operation is in the table");
        let Task::Send {
            tag,
            len,
            ref source,
        } = op.task
        else {
            return Step::Idle;
        };
        let header = Header {
            id,
            tag,
            len: len as u64,
        };
        if let Source::Owned(data) = source
            && len >= self.limits.fetch_from
            && self.offers < MAX_OFFERS
            && let Some(ticket) = wire.module.offer(self.peer, id, data)
        {
            op.stage = Stage::Offered;
            self.offers += 1;
            self.dequeue_op();
            self.control.push_frame(Frame::Offer(header, ticket));
            return Step::Moved;
        }
        if self.offers > 0 {
            return Step::Idle;
        }
        if len <= self.limits.eager_limit {
            let data = op.task.next_bytes(0, len, &mut shared.scratch);
            return match wire.send(frame::message(tag), data) {
                true => self.finish_head(shared, id, Ok(0)),
                false => Step::Full,
            };
        }
        if !wire.send_ahead(Frame::Announce(header)) {
            return Step::Full;
        }
        self.stream(shared, wire, id, 0)
    }

    /// Sends the next frame of the message or put at the head of the queue.
    pub(crate) fn stream(
        &mut self,
        shared: &mut Shared,
        wire: &mut Wire<'_>,
        id: OpId,
        mut sent: usize,
    ) -> Step {
        let op = self
            .ops
            .get_mut(id)
            .expect("a queued operation is in the table");
        let len = match &op.task {
            Task::Send { len, .. } => *len,
            task => task.target().map_or(0, |(target, _)| target.len as usize),
        };
        let chunk = op
            .task
            .next_bytes(sent, self.limits.max_frame, &mut shared.scratch);
        let taken = wire.send(frame::BODY, chunk);
        sent += if taken { chunk.len() } else { 0 };
        op.stage = Stage::Streaming(sent);
        if sent == len {
            op.stage = Stage::Sent;
            if let Task::Send {
                source: Source::Copied(end),
                ..
            } = &mut op.task
            {
                self.copied -= std::mem::take(end).len();
            }
            self.dequeue_op();
            if len > self.limits.eager_limit {
                wire.module.flush();
            }
        }
        Step::taken(taken)
    }
}
