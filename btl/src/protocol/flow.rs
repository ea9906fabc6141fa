//! Everything in motion between a node and one peer.

use std::collections::{BTreeMap, VecDeque};

use super::frame::{Frame, Verdict};
use super::frame_queue::FrameQueue;
use super::inbound::Inbound;
use super::op::{Op, Ops, Source, Stage, Task};
use super::serve::Serving;
use super::window::Window;
use super::{Shared, Violation};
use crate::transport::{Done, Landing, Limits, RegionId};
use crate::{Completion, Error, Event, OpId, Peer, Result};

pub(crate) struct Flow {
    pub(crate) peer: Peer,
    pub(crate) limits: Limits,
    /// Whether the peer is in the engine's list of those with work.
    pub(crate) listed: bool,

    /// The node's own frames. They pass the application's, so that answers flow even while
    /// messages wait.
    pub(crate) control: FrameQueue,
    /// What the application has handed in, in order.
    pub(crate) queue: VecDeque<Item>,
    /// The contents of the queue's `Messages`.
    pub(crate) messages: FrameQueue,
    /// The bytes in the queue's `Source::Copied`s.
    pub(crate) copied: usize,
    pub(crate) ops: Ops,
    /// How many of `ops` are still in the queue.
    pub(crate) queued_ops: usize,
    /// Messages that the peer has yet to fetch. Later messages wait for them, offers excepted.
    pub(crate) offers: usize,
    /// Offers that are answered, and not yet withdrawn from the transport.
    pub(crate) answered_offers: Vec<(OpId, Verdict)>,
    /// Puts and atomics that the transport is doing. Later messages wait for them.
    pub(crate) writes: usize,
    /// Gets that the peer is answering in frames, oldest first.
    pub(crate) gets: VecDeque<OpId>,
    pub(crate) windows: BTreeMap<RegionId, Window>,
    /// Whether the peer wants no new messages for now.
    pub(crate) throttled: bool,
    /// The bytes that the last call to get would-block wanted to queue.
    pub(crate) blocked: Option<usize>,

    pub(crate) inbound: Inbound,
    pub(crate) serving: Serving,
    pub(crate) throttling: Throttling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Item {
    /// A run of this many short messages.
    Messages(usize),
    Op(OpId),
}

/// Why this node wants no new messages from a peer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Throttling {
    pub(crate) by_caller: bool,
    /// A blocking deletion of other peers has put enough aside.
    pub(crate) by_deletion: bool,
    /// What the peer was last told.
    pub(crate) told: bool,
}

/// A transport's fetch failed on the other side, where the cause is known.
#[derive(Debug, thiserror::Error)]
#[error("the receiver could not fetch the message; its Dropped event says why")]
struct FetchFailed;

impl Flow {
    pub(crate) fn new(peer: Peer) -> Self {
        Self {
            peer,
            limits: Limits::new(Limits::MIN_FRAME),
            listed: false,
            control: FrameQueue::default(),
            queue: VecDeque::new(),
            messages: FrameQueue::default(),
            copied: 0,
            ops: Ops::default(),
            queued_ops: 0,
            offers: 0,
            answered_offers: Vec::new(),
            writes: 0,
            gets: VecDeque::new(),
            windows: BTreeMap::new(),
            throttled: false,
            blocked: None,
            inbound: Inbound::default(),
            serving: Serving::default(),
            throttling: Throttling::default(),
        }
    }

    /// Whether a new message has nothing to wait for.
    #[inline]
    pub(crate) fn is_clear(&self) -> bool {
        self.queue.is_empty()
            && self.control.is_empty()
            && self.offers == 0
            && self.writes == 0
            && !self.throttled
    }

    /// Has the engine look at this peer before the current or next `progress` returns.
    #[inline]
    pub(crate) fn list(&mut self, shared: &mut Shared) {
        if !self.listed {
            self.listed = true;
            shared.listed.push_back(self.peer);
        }
    }

    /// The messages and operations that would be lost if the peer were dropped now.
    pub(crate) fn unsent(&self) -> usize {
        let messages = self.queue.iter().map(|item| match item {
            Item::Messages(count) => *count,
            Item::Op(_) => 0,
        });
        let unfinished = |op: &&Op| op.stage != Stage::Sent || !op.task.is_copied_send();
        let ops = self.ops.iter().filter(unfinished).count();
        // An answered offer has been delivered, though it completes only in the next turn.
        messages.sum::<usize>() + ops.saturating_sub(self.answered_offers.len())
    }

    /// Ends an operation that is no longer in the queue. `Ok` holds an atomic's previous value.
    pub(crate) fn complete(&mut self, shared: &mut Shared, id: OpId, result: Result<u64>) {
        let Some(op) = self.ops.remove(id) else {
            return;
        };
        match (op.stage, &op.task) {
            (Stage::Offered, _) => self.offers -= 1,
            (Stage::Started, Task::Put { .. } | Task::Atomic { .. }) => self.writes -= 1,
            (
                _,
                Task::Send {
                    source: Source::Copied(end),
                    ..
                },
            ) => self.copied -= end.len(),
            _ => {}
        }
        if let Some((target, _)) = op.task.target().filter(|_| op.stage != Stage::Queued) {
            self.leave_window(target.place.region);
        }
        op.report(self.peer, shared, result);
    }

    /// Takes the operation at the head of the queue out of it.
    pub(crate) fn dequeue_op(&mut self) {
        self.queue.pop_front();
        self.queued_ops -= 1;
    }

    pub(crate) fn on_outcome(
        &mut self,
        shared: &mut Shared,
        id: OpId,
        verdict: Verdict,
    ) -> Result<(), Violation> {
        let op = self
            .ops
            .get_mut(id)
            .ok_or(Violation::Unexpected("outcome"))?;
        let done = matches!(verdict, Verdict::Done(_));
        match (op.stage, &op.task) {
            // The buffer goes back only once the transport has let go of it.
            (Stage::Offered, _) if self.answered_offers.len() < self.offers => {
                self.answered_offers.push((id, verdict));
                return Ok(());
            }
            (Stage::Streaming(_), Task::Send { .. }) if !done => {
                self.dequeue_op();
                self.control.push_frame(Frame::Abort);
            }
            (Stage::Sent, Task::Send { .. }) => {}
            (Stage::Sent, Task::Put { .. } | Task::Atomic { .. }) if done => {}
            _ => return Err(Violation::Unexpected("outcome")),
        }
        self.conclude(shared, id, verdict);
        Ok(())
    }

    /// Completes an operation as the peer's verdict says.
    pub(crate) fn conclude(&mut self, shared: &mut Shared, id: OpId, verdict: Verdict) {
        let len = match self.ops.get_mut(id) {
            Some(Op {
                task: Task::Send { len, .. },
                ..
            }) => *len as u64,
            _ => 0,
        };
        self.complete(shared, id, verdict.into_result(self.peer, len));
    }

    /// The transport has finished a one-sided operation or a fetch.
    pub(crate) fn on_finished(&mut self, shared: &mut Shared, id: OpId, done: Done) {
        let peer = self.peer;
        let (result, landing) = match done {
            Done::Get(landing) => (Ok(0), Some(landing)),
            Done::Put => (Ok(0), None),
            Done::Atomic(previous) => (Ok(previous), None),
            Done::Failed(cause, landing) => (Err(Error::Transfer { peer, cause }), landing),
        };
        if self
            .ops
            .get_mut(id)
            .is_some_and(|op| op.stage == Stage::Started)
        {
            self.restore(id, landing);
            self.complete(shared, id, result);
        } else {
            self.inbound.fetched(id, landing, result.err());
        }
    }

    /// Gives a get back the buffer that the transport had. Returns a landing that is no get's.
    fn restore(&mut self, id: OpId, landing: Option<Landing>) -> Option<Landing> {
        match (self.ops.get_mut(id), landing) {
            (
                Some(Op {
                    task: Task::Get { buffer, .. },
                    ..
                }),
                Some(Landing::Heap(landed)),
            ) => {
                *buffer = landed;
                None
            }
            (_, landing) => landing,
        }
    }

    /// Ends everything with `error`, after the transport has let go of the peer.
    pub(crate) fn fail(
        mut self,
        shared: &mut Shared,
        returned: Vec<(OpId, Landing)>,
        error: &Error,
    ) {
        for (id, landing) in returned {
            let landing = self.restore(id, Some(landing));
            self.inbound.fetched(id, landing, Some(error.clone()));
        }
        for (id, verdict) in std::mem::take(&mut self.answered_offers) {
            self.conclude(shared, id, verdict);
        }
        for op in self.ops.drain() {
            // As for a short message, it is the peer's last event that speaks for a copied one.
            if !op.task.is_copied_send() {
                op.report(self.peer, shared, Err(error.clone()));
            }
        }
        self.inbound.fail(self.peer, shared, error);
    }
}

impl Op {
    fn report(self, peer: Peer, shared: &mut Shared, result: Result<u64>) {
        if let Task::Send {
            tag,
            source: Source::Copied(_),
            ..
        } = self.task
        {
            if let Err(error) = result {
                shared.emit(Event::Refused { peer, tag, error });
            }
            return;
        }
        let is_atomic = matches!(self.task, Task::Atomic { .. });
        shared.emit(Event::Completed(Completion {
            id: self.id,
            peer: Some(peer),
            previous: result.as_ref().ok().copied().filter(|_| is_atomic),
            result: result.map(drop),
            buffer: self.task.into_buffer(),
        }));
    }
}

impl Verdict {
    /// What the verdict on a message of `len` bytes means, to its sender and its receiver alike.
    pub(crate) fn into_result(self, peer: Peer, len: u64) -> Result<u64> {
        Err(match self {
            Self::Done(value) => return Ok(value),
            Self::NoBuffer => Error::NoBuffer { peer, len },
            Self::TooSmall { capacity } => Error::BufferTooSmall {
                peer,
                len,
                capacity,
            },
            Self::TooLarge { limit } => Error::MessageTooLarge { peer, len, limit },
            Self::Leaving => Error::PeerLeft { peer },
            Self::FetchFailed => Error::Transfer {
                peer,
                cause: FetchFailed.into(),
            },
        })
    }
}
