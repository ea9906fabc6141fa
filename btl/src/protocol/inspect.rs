//! What is unfinished between a node and a peer, what it waits for, and whether it moves.
//!
//! All of it is worked out when asked, from state that the protocol keeps anyway.

use super::attachments::Window;
use super::lifecycle::Standing;
use super::links::Link;
use super::op::{Op, Stage, Task};
use super::unfinished::{StallWatch, Unfinished};
use super::{Engine, Flow};
use crate::clock::Tick;
use crate::snapshot::{Awaited, Operation, OperationKind, PeerSnapshot, PeerState};
use crate::{Error, Peer, Traffic};

impl Flow {
    /// How many bytes of an operation have gone out in frames, if it is going out now.
    fn streamed(&self, op: &Op) -> Option<usize> {
        let (id, sent) = self.streaming?;
        (id == op.id).then_some(sent)
    }

    /// The bytes that a message or put has yet to send. `None` once all of it has left.
    fn left_to_send(&self, op: &Op) -> Option<u64> {
        let sent = match (&op.task, op.stage, self.streamed(op)) {
            (Task::Get { .. } | Task::Atomic { .. } | Task::Flush, ..) => return None,
            (_, _, Some(sent)) => sent,
            (_, Stage::Queued | Stage::Offered, None) => 0,
            (_, Stage::Sent | Stage::Started, None) => return None,
        };
        Some((op.task.len() - sent) as u64)
    }

    /// The totals, with those filled in that the fast path does not count.
    pub(super) fn totals(&self) -> Traffic {
        let mut traffic = self.traffic;
        let (mut messages, mut bytes) = self.refused_unsent;
        messages += self.queues.segments.len() as u64;
        bytes += self.queues.segments.payload();
        let mut one_sided = 0;
        for op in self.ops.iter() {
            if let (Task::Send { .. }, Some(left)) = (&op.task, self.left_to_send(op)) {
                (messages, bytes) = (messages + 1, bytes + left);
            }
            one_sided += u64::from(op.task.target().is_some());
        }
        traffic.messages_sent =
            traffic.messages_accepted - messages - self.queues.short_messages() as u64;
        traffic.bytes_sent = traffic.bytes_accepted - bytes - self.queues.short_payload();
        traffic.one_sided_completed = traffic.one_sided - one_sided;
        traffic
    }

    /// What the message at the head of the queue waits for.
    fn message_awaits(&self) -> Awaited {
        match self.credit.left() {
            0 if self.credit.is_withdrawn() => Awaited::Throttle,
            0 => Awaited::Credit,
            _ => Awaited::Room,
        }
    }

    fn describe(&self, op: &Op) -> Unfinished {
        let name = op.task.target().map(|(target, _)| target.place.name);
        let window = name.and_then(|name| self.windows.get(name));
        let waits_for = match op.stage {
            _ if self.streamed(op).is_some() => Awaited::Room,
            Stage::Queued if op.task.needs_credit() => self.message_awaits(),
            Stage::Queued if matches!(window, Some(Window::Attaching)) => Awaited::Answer,
            Stage::Queued if matches!(op.task, Task::Flush) => Awaited::Answer,
            Stage::Queued => Awaited::Room,
            Stage::Sent => Awaited::Answer,
            Stage::Offered => Awaited::Fetch,
            Stage::Started => Awaited::Transport,
        };
        let (kind, filled) = match op.task {
            Task::Send { .. } => (OperationKind::Send, 0),
            Task::Put { .. } => (OperationKind::Put, 0),
            Task::Get { .. } if self.gets.front() == Some(&op.id) => (OperationKind::Get, self.got),
            Task::Get { .. } => (OperationKind::Get, 0),
            Task::Atomic { .. } => (OperationKind::Atomic, 0),
            Task::Flush => (OperationKind::Flush, 0),
        };
        Unfinished {
            kind,
            bytes: op.task.len() as u64,
            since: op.since,
            waits_for,
            number: op.id.0,
            moved: self.streamed(op).unwrap_or(filled),
        }
    }

    fn oldest(&self) -> Option<Unfinished> {
        let ops = self.ops.iter().filter(|op| self.is_unfinished(op));
        let op = ops.min_by_key(|op| op.id);
        let short = self.queues.oldest_short(self.message_awaits());
        // Within one tick, what has started is older than what is still in the queue.
        let (started, queued) = match op.map(|op| (op.stage, self.describe(op))) {
            Some((Stage::Queued, op)) => (None, Some(op)),
            op => (op.map(|op| op.1), None),
        };
        let revocation = self
            .revoking
            .first_key_value()
            .map(|(name, &since)| Unfinished {
                kind: OperationKind::Revoke,
                bytes: 0,
                since,
                waits_for: Awaited::Answer,
                number: name.region.0,
                moved: 0,
            });
        let all = [started, short, queued, self.inbound.oldest(), revocation];
        let writes = self.blocked_writes.values().copied();
        all.into_iter()
            .flatten()
            .chain(writes)
            .chain((self.queues.segments.oldest()).filter(|_| self.blocked_writes.is_empty()))
            .min_by_key(|it| it.since)
    }

    fn may_stall(&self) -> bool {
        let is_idle = self.queues.is_empty() && self.ops.len() == 0 && self.inbound.is_idle();
        !(is_idle && self.revoking.is_empty() && self.blocked_writes.is_empty())
    }
}

impl Link {
    fn state(&self) -> PeerState {
        match (
            self.lifecycle.standing(),
            self.ended.as_ref().map(|it| &it.error),
        ) {
            (Standing::Deleting, _) => PeerState::Deleting,
            (Standing::PeerLeft, _) | (_, Some(Error::PeerLeft { .. })) => PeerState::Left,
            (_, Some(Error::Unreachable { .. })) => PeerState::Unreachable,
            (Standing::Ended, _) => PeerState::Lost,
            _ if self.lifecycle.is_open() => PeerState::Connected,
            _ if self.lifecycle.is_unused() => PeerState::Unused,
            _ => PeerState::Connecting,
        }
    }
}

impl Engine {
    /// What the protocol knows of a peer. The node adds who it is, and on which transport.
    pub(crate) fn snapshot(&self, peer: Peer, now: Tick) -> Option<PeerSnapshot> {
        let link = self.links.get(peer)?;
        let ended = link.ended.as_ref();
        let mut snapshot = PeerSnapshot {
            peer,
            node: String::new(),
            transport: None,
            state: link.state(),
            detail: ended.map(|ended| ended.error.to_string()),
            queued_bytes: 0,
            credit: 0,
            held_bytes: 0,
            throttled: false,
            operations: 0,
            oldest: None,
            last_heard: ended.and_then(|ended| now.since(ended.heard)),
            traffic: link.traffic(),
        };
        let Some(flow) = &link.flow else {
            return Some(snapshot);
        };
        let queued = flow.ops.iter().filter_map(|op| flow.left_to_send(op));
        snapshot.queued_bytes =
            queued.sum::<u64>() + flow.queues.short_payload() + flow.queues.segments.payload();
        snapshot.credit = flow.credit.left();
        (snapshot.held_bytes, snapshot.throttled) = (flow.grants.held(), flow.grants.throttled);
        snapshot.operations = flow.unsent()
            + flow.inbound.arrivals()
            + flow.revoking.len()
            + flow.blocked_writes.len();
        snapshot.last_heard = now.since(flow.heard);
        snapshot.oldest = flow.oldest().map(|oldest| Operation {
            kind: oldest.kind,
            bytes: oldest.bytes,
            age: now.since(oldest.since).unwrap_or_default(),
            waits_for: match link.lifecycle.is_open() {
                true => oldest.waits_for,
                false => Awaited::Connection,
            },
        });
        Some(snapshot)
    }

    pub(crate) fn note_blocked_write(
        &mut self,
        peer: Peer,
        stream: u64,
        write: Option<(usize, Awaited)>,
    ) {
        let Some((len, waits_for)) = write else {
            if let Some(flow) = self.links.flow(peer) {
                flow.blocked_writes.remove(&stream);
            }
            return;
        };
        // A write may be the first use of the peer, which makes its flow.
        let Ok(flow) = self.links.open(peer).map(Link::flow) else {
            return;
        };
        flow.blocked_writes.entry(stream).or_insert(Unfinished {
            kind: OperationKind::Write,
            bytes: len as u64,
            since: self.shared.now,
            waits_for,
            number: stream,
            moved: 0,
        });
        flow.list(&mut self.shared);
    }

    /// Whether any peer has work that could stall. It stops watching those found to have none.
    pub(crate) fn has_unfinished_work(&mut self) -> bool {
        while let Some(&peer) = self.shared.watched.last() {
            match self.links.flow(peer) {
                Some(flow) if flow.may_stall() => return true,
                Some(flow) => flow.stall_watch = None,
                None => {}
            }
            self.shared.watched.pop();
        }
        false
    }

    /// Makes one check, and gives the peers whose oldest work has now stood still for `limit`.
    pub(crate) fn count_stalls(&mut self, limit: u32) -> Vec<Peer> {
        let mut stalled = Vec::new();
        self.shared.watched.retain(|&peer| {
            let Some(flow) = self.links.flow(peer) else {
                return false;
            };
            let seen =
                (flow.oldest()).map(|it| (it.kind, it.waits_for, it.since, it.number, it.moved));
            let checks = match &flow.stall_watch {
                Some(watch) if seen.is_some() && watch.seen == seen => {
                    watch.checks.saturating_add(1)
                }
                _ => 0,
            };
            stalled.extend((checks == limit).then_some(peer));
            flow.stall_watch = flow.may_stall().then_some(StallWatch { seen, checks });
            flow.stall_watch.is_some()
        });
        stalled
    }
}
