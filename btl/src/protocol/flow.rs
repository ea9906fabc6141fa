//! How a [`Flow`] begins and ends, and how its operations complete.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::attachments::Windows;
use super::backlog::Backlog;
use super::credit::{Credit, Grants};
use super::direction::Direction;
use super::frame::{Denial, Frame, Verdict};
use super::frame_queue::FrameQueue;
use super::inbound::Inbound;
use super::lifecycle::{Lifecycle, Sending};
use super::op::{Detail, Op, Ops, Source, Stage, Task};
use super::outbound::Queues;
use super::report::Accepted;
use super::serve::Serving;
use super::submit::Blocked;
use super::unfinished::StallWatch;
use super::window::Mapped;
use super::{Flow, Notice, Shared, Violation, Wire};
use crate::clock::Tick;
use crate::config::Config;
use crate::region::{Approach, Tickets};
use crate::transport::{Done, Limits};
use crate::{Buffer, Completion, Error, OpId, Peer, Result, Tag, Traffic};

impl Flow {
    pub(super) fn new(peer: Peer) -> Self {
        Self {
            direct_below: 0,
            credit: Credit::default(),
            direct_until: 0,
            grants: Grants::default(),
            heard: Tick::default(),
            traffic: Traffic::default(),
            direction: Direction::default(),
            peer,
            limits: Limits::new(Limits::MIN_FRAME),
            offered_limits: Limits::new(Limits::MIN_FRAME),
            last_break: None,
            listed: false,
            unflushed: false,
            overflowed: false,
            control: FrameQueue::default(),
            queues: Queues::default(),
            copied: 0,
            ops: Ops::default(),
            streaming: None,
            offers: 0,
            answered_offers: Vec::new(),
            resends: VecDeque::new(),
            writes: 0,
            gets: VecDeque::new(),
            got: 0,
            windows: Windows::default(),
            attached: BTreeMap::new(),
            mapped: Mapped::default(),
            blocked: Blocked::default(),
            advisory_sent: 0,
            advisory_received: 0,
            discarded: 0,
            is_deleted: false,
            first_refusal: None,
            close_timeout: Duration::MAX,
            refused_unsent: (0, 0),
            revoking: BTreeMap::new(),
            blocked_writes: BTreeMap::new(),
            stall_watch: None,
            early_segments: FrameQueue::default(),
            inbound: Inbound::default(),
            serving: Serving::default(),
            backlog: Backlog::default(),
        }
    }

    /// Whether a new message has nothing to wait for but credit.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.queues.is_empty()
            && self.control.is_empty()
            && self.streaming.is_none()
            && self.offers == 0
            && self.writes == 0
    }

    /// How much of the peer's messages this node holds before the peer must wait.
    ///
    /// Two nodes that are deleting each other may both be blocked in calls that make no room. So
    /// that neither waits for the other, each then takes as much more as one message may need.
    pub(super) fn window(lifecycle: Lifecycle, config: &Config) -> u64 {
        match lifecycle.are_both_deleting() {
            true => (config.inbox_limit + config.allocation_limit) as u64,
            false => config.inbox_limit as u64,
        }
    }

    /// The [window](Self::window) for a turn. It ends a throttle if both nodes are deleting.
    pub(super) fn open_window(&mut self, lifecycle: Lifecycle, config: &Config) -> u64 {
        self.grants.throttled &= !lifecycle.are_both_deleting();
        Self::window(lifecycle, config)
    }

    /// Brings the fields that follow from others up to date.
    #[inline]
    pub(super) fn refresh(&mut self, lifecycle: Lifecycle, config: &Config) {
        self.direct_below = match lifecycle.is_up() && self.is_clear() {
            true => self.limits.eager_limit + 1,
            false => 0,
        };
        self.direct_until = match lifecycle.is_open() && self.inbound.is_clear() {
            // The peer is already due a turn, which will grant the credit.
            true if self.listed => self.grants.granted(),
            true => self.grants.next_mark(Self::window(lifecycle, config)),
            false => 0,
        };
        self.is_deleted = lifecycle.is_deleted();
    }

    /// Has the peer take a turn before the current or next `progress` returns.
    #[inline]
    pub(super) fn list(&mut self, shared: &mut Shared) {
        if !self.listed {
            self.listed = true;
            shared.listed.push_back(self.peer);
        }
        if self.stall_watch.is_none() {
            self.stall_watch = Some(StallWatch::default());
            shared.watched.push(self.peer);
        }
    }

    /// Notes that the transport may be holding something back.
    #[inline]
    pub(super) fn mark_unflushed(&mut self, shared: &mut Shared) {
        if !self.unflushed {
            self.unflushed = true;
            shared.unflushed.push(self.peer);
        }
    }

    /// Queues one of the node's own frames.
    pub(super) fn tell(&mut self, shared: &mut Shared, frame: Frame) {
        self.control.push_frame(frame);
        self.direct_below = 0;
        self.list(shared);
    }

    pub(super) fn count_accepted(&mut self, tag: Tag, len: usize) {
        self.traffic.count_accepted(len);
        self.advisory_sent += u64::from(tag.is_advisory());
    }

    pub(super) fn count_received(&mut self, tag: Tag, len: usize) {
        self.traffic.count_received(len);
        self.advisory_received += u64::from(tag.is_advisory());
    }

    /// The messages that were accepted for the peer.
    pub(super) fn accepted(&self) -> u64 {
        self.traffic.messages_accepted - self.advisory_sent
    }

    /// The peer's messages that were delivered or reported dropped.
    pub(super) fn received(&self) -> u64 {
        self.traffic.messages_received + self.inbound.refused
            - self.advisory_received
            - self.discarded
    }

    /// A message from `send` has no completion, so it is done with once it has all left.
    pub(super) fn is_unfinished(&self, op: &Op) -> bool {
        let has_left = op.stage == Stage::Sent && self.streaming.is_none_or(|(id, _)| id != op.id);
        !(has_left && op.task.is_copied_send())
    }

    /// The messages and operations that would be lost if the peer were dropped now.
    pub(super) fn unsent(&self) -> usize {
        let ops = self.ops.iter().filter(|op| self.is_unfinished(op));
        self.queues.short_messages() + self.queues.segments.len() + ops.count()
    }

    pub(super) fn sending(&self) -> Sending {
        if !self.queues.is_empty() || self.ops.iter().any(|op| self.is_unfinished(op)) {
            Sending::Busy
        } else if self.ops.len() > 0 {
            Sending::AwaitsOutcome
        } else {
            Sending::Done
        }
    }

    /// The account as it stands if every operation in flight now fails.
    pub(super) fn ledger(&self) -> Accepted {
        let mut ledger = Accepted {
            accepted: self.accepted(),
            discarded: self.discarded,
            ..Accepted::default()
        };
        for op in self.ops.iter().filter(|op| !op.task.is_copied_send()) {
            match op.task {
                Task::Send { .. } => ledger.failed_messages += 1,
                _ => ledger.failed_operations += 1,
            }
        }
        ledger
    }

    /// Ends an operation that is no longer queued. `Ok` holds an atomic's previous value.
    pub(super) fn complete(&mut self, shared: &mut Shared, id: OpId, result: Result<u64>) {
        let Some(mut op) = self.ops.remove(id) else {
            return;
        };
        match (op.stage, &mut op.task) {
            (Stage::Offered, _) => self.offers -= 1,
            (Stage::Started, Task::Put { .. } | Task::Atomic { .. }) => self.writes -= 1,
            (_, task) => self.copied -= task.free_copy(),
        }
        match op.task.target() {
            Some((target, _)) if op.stage != Stage::Queued && !op.is_unattached() => {
                self.windows.leave(target.place.name, &mut self.control);
            }
            None if self.is_deleted && self.first_refusal.is_none() => {
                self.first_refusal = result.as_ref().err().cloned();
            }
            _ => {}
        }
        op.report(self.peer, shared, result);
    }

    pub(super) fn on_outcome(
        &mut self,
        shared: &mut Shared,
        id: OpId,
        verdict: Verdict,
    ) -> Result<(), Violation> {
        let unexpected = Violation::Unexpected("outcome");
        let Some(op) = self.ops.get_mut(id) else {
            return Err(unexpected);
        };
        let done = matches!(verdict, Verdict::Done(_));
        let denied = matches!(verdict, Verdict::Denied(_));
        let is_streaming = self.streaming.is_some_and(|(streamed, _)| streamed == id);
        let is_answered = self.answered_offers.iter().any(|answer| answer.0 == id);
        match (op.stage, &op.task, is_streaming) {
            // The buffer goes back only once the transport has let go of it.
            (Stage::Offered, _, false) if !is_answered && !self.resends.contains(&id) => {
                self.answered_offers.push((id, verdict));
                return Ok(());
            }
            (Stage::Sent, Task::Send { .. }, true) if !done => {
                let sent = self.streaming.take().map_or(0, |(_, sent)| sent);
                let left = op.task.len() - sent;
                self.note_refused(left);
                self.control.push_frame(Frame::Abort);
            }
            (Stage::Sent, Task::Send { .. }, false) => {}
            (Stage::Sent, Task::Put { .. } | Task::Atomic { .. }, false) if done || denied => {}
            (Stage::Sent, Task::Put { .. }, true) if denied => {
                self.streaming = None;
                self.control.push_frame(Frame::Abort);
            }
            (Stage::Sent, Task::Get { .. }, _) if denied => {
                if self.gets.front() == Some(&id) {
                    self.got = 0;
                }
                self.gets.retain(|&get| get != id);
            }
            _ => return Err(unexpected),
        }
        self.conclude(shared, id, verdict);
        Ok(())
    }

    /// The peer's transport could not fetch an offered message.
    pub(super) fn on_resend(&mut self, id: OpId) -> Result<(), Violation> {
        let is_offered = self.ops.get_mut(id).map(|op| op.stage) == Some(Stage::Offered);
        let is_asked = self.resends.contains(&id)
            || self.streaming.is_some_and(|(streamed, _)| streamed == id)
            || self.answered_offers.iter().any(|answer| answer.0 == id);
        if !is_offered || is_asked {
            return Err(Violation::Unexpected("request to resend"));
        }
        self.resends.push_back(id);
        Ok(())
    }

    /// Withdraws and completes the offers that the peer has answered.
    pub(super) fn conclude_offers(&mut self, shared: &mut Shared, wire: &mut impl Wire) {
        for at in 0..self.answered_offers.len() {
            let (id, verdict) = self.answered_offers[at];
            wire.withdraw(id);
            self.conclude(shared, id, verdict);
        }
        self.answered_offers.clear();
    }

    /// Completes an operation as the peer's verdict says.
    fn conclude(&mut self, shared: &mut Shared, id: OpId, verdict: Verdict) {
        let op = self.ops.get_mut(id);
        let (len, stage) = op.map_or((0, Stage::Sent), |op| (op.task.len(), op.stage));
        let result = verdict.into_result(self.peer, len as u64);
        if stage == Stage::Offered && result.is_err() {
            self.note_refused(len);
        }
        self.complete(shared, id, result);
    }

    fn note_refused(&mut self, unsent_bytes: usize) {
        self.refused_unsent.0 += 1;
        self.refused_unsent.1 += unsent_bytes as u64;
    }

    /// The transport has finished a one-sided operation or a fetch.
    pub(super) fn on_finished(&mut self, shared: &mut Shared, id: OpId, done: Done) {
        let peer = self.peer;
        let (result, landing) = match done {
            Done::Get(landing) => (Ok(0), Some(landing)),
            Done::Put => (Ok(0), None),
            Done::Atomic(previous) => (Ok(previous), None),
            Done::Failed(cause, landing) => (Err(Error::Transfer { peer, cause }), landing),
        };
        if self.ops.get_mut(id).map(|op| op.stage) == Some(Stage::Started) {
            self.restore(id, landing);
            let op = self.ops.queued(id);
            if result.is_ok() || !op.is_unattached() {
                return self.complete(shared, id, result);
            }
            // In frames it either works, or the owner says why it cannot.
            op.extras.detail = Some(Detail::Approach(Approach::Published(Tickets::NONE)).into());
            op.stage = Stage::Queued;
            self.writes -= usize::from(matches!(op.task, Task::Put { .. }));
            self.queues.push_first(id);
        } else if let Some(landing) = landing {
            self.on_fetched(id, landing, result.is_ok());
        }
    }

    /// Gives a get back the buffer that the transport had. Returns a landing that is no get's.
    fn restore(&mut self, id: OpId, landing: Option<Buffer>) -> Option<Buffer> {
        match (self.ops.get_mut(id).map(|op| &mut op.task), landing) {
            (Some(Task::Get { buffer, .. }), Some(landed)) => {
                *buffer = landed;
                None
            }
            (_, landing) => landing,
        }
    }

    /// Ends everything with `error`, after the transport has let go of the peer.
    pub(super) fn fail(
        mut self,
        shared: &mut Shared,
        returned: Vec<(OpId, Buffer)>,
        error: &Error,
    ) {
        for (id, landing) in returned {
            if let Some(landing) = self.restore(id, Some(landing)) {
                self.on_fetched(id, landing, false);
            }
        }
        for op in self.ops.drain() {
            // A copied `send` has no completion. Like a short message, it is covered by the peer's
            // last event.
            if !op.task.is_copied_send() {
                op.report(self.peer, shared, Err(error.clone()));
            }
        }
        self.inbound.fail(self.peer, shared, error);
    }
}

impl Op {
    fn report(self, peer: Peer, shared: &mut Shared, result: Result<u64>) {
        (self.task).report((self.id, peer, self.extras.context), shared, result);
    }
}

impl Task {
    #[inline(always)]
    pub(super) fn report(
        self,
        (id, peer, context): (OpId, Peer, u64),
        shared: &mut Shared,
        result: Result<u64>,
    ) {
        if let Self::Send {
            tag,
            source: Source::Slice { .. },
            ..
        } = self
        {
            let refusal = result.err().map(|error| Notice::Refused(peer, tag, error));
            return shared.notices.extend(refusal);
        }
        let is_atomic = matches!(self, Self::Atomic { .. });
        let buffer = self.into_buffer();
        shared.notices.push_back(Notice::Completed(Completion {
            id,
            peer: Some(peer),
            previous: result.as_ref().ok().copied().filter(|_| is_atomic),
            result: result.map(drop),
            context,
            withheld: buffer.is_none(),
            buffer: buffer.unwrap_or_default(),
        }));
    }
}

impl Verdict {
    /// What the verdict on a message of `len` bytes means, to its sender and its receiver alike.
    pub(super) fn into_result(self, peer: Peer, len: u64) -> Result<u64> {
        Err(match self {
            Self::Done(value) => return Ok(value),
            Self::NoBuffer => Error::NoBuffer { peer, len },
            Self::TooSmall { capacity } => Error::BufferTooSmall {
                peer,
                len,
                capacity,
            },
            Self::TooLarge { limit } => Error::MessageTooLarge { peer, len, limit },
            Self::Closing => Error::PeerLeft { peer },
            Self::Denied(denial) => denial.into_error(peer),
        })
    }
}

impl Denial {
    pub(super) fn into_error(self, peer: Peer) -> Error {
        match self {
            Self::NotRegistered => Error::NotRegistered { peer },
            Self::Revoked => Error::RegionRevoked { peer },
        }
    }
}
