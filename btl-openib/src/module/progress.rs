//! Polling: from completions to the connections they belong to.

use btl::Peer;
use btl::transport::{Cause, Sink};

use super::OpenIbModule;
use crate::connection::Connection;
use crate::device::tag::{Posted, WorkTag};
use crate::error::{Failure, RailFailure};
use crate::host::Host;
use crate::protocol::Violation;
use crate::protocol::packet::Source;
use crate::setup::{Event, State};
use crate::sizing::{CqPairId, Queue};
use crate::verbs::{Completion, POLL_BATCH, Status, Verbs};

impl<V: Verbs> OpenIbModule<V> {
    #[inline]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut worked = self.flush_all();
        if !self.backlog.is_empty() {
            self.process_backlog(sink);
            worked = true;
        }
        worked |= !self.hot.is_empty() && self.poll_rings(sink);
        for device in 0..self.host.devices.len() {
            worked |= match self.host.devices[device].queues.len() {
                1 => self.poll_pair(device, CqPairId::FIRST, sink),
                _ => self.poll_pairs(device, sink),
            };
        }
        if worked {
            self.flush_all();
        }
        if self.has_failures() {
            self.report_failures(sink);
            worked = true;
        }
        worked
    }

    /// Flushes every connection that holds something back, and returns whether anything left.
    #[inline(always)]
    pub(super) fn flush_all(&mut self) -> bool {
        !self.unflushed.is_empty() && self.flush_listed()
    }

    #[inline(never)]
    fn flush_listed(&mut self) -> bool {
        let (mut worked, count) = (false, self.unflushed.len());
        for index in 0..count {
            let peer = self.unflushed[index];
            if let Some(endpoint) = self.endpoints.get_mut(peer) {
                endpoint.listed = false;
            }
            worked |= self.with_connection(peer, Connection::flush) == Some(true);
        }
        self.unflushed.drain(..count);
        // The first peer in the list gets the shared buffers and entries, so rotate it for fairness.
        if worked && self.unflushed.len() > 1 {
            self.unflushed.rotate_left(1);
        }
        worked
    }

    #[inline]
    fn poll_rings(&mut self, sink: &mut dyn Sink) -> bool {
        let mut worked = false;
        for index in (0..self.hot.len()).rev() {
            let polled = self.deliver(self.hot[index], |connection, host| {
                Ok((connection.poll_ring(host, sink)?, connection.polls_ring()))
            });
            let (arrived, still_open) = polled.unwrap_or_default();
            worked |= arrived;
            if !still_open {
                self.hot.swap_remove(index);
            }
        }
        worked
    }

    /// Like `with_connection`, but also between a failure and its report. An error ends delivery.
    #[inline]
    fn deliver<T>(
        &mut self,
        peer: Peer,
        work: impl FnOnce(&mut Connection<V>, &mut Host<V>) -> Result<T, Cause>,
    ) -> Option<T> {
        let endpoint = self.endpoints.get_mut(peer).filter(|e| e.delivering)?;
        let connection = endpoint.connection.as_mut()?;
        let outcome = work(connection, &mut self.host);
        if connection.unflushed && !endpoint.listed {
            endpoint.listed = true;
            self.unflushed.push(peer);
        }
        endpoint.delivering = outcome.is_ok();
        outcome.map_err(|cause| self.fail(peer, cause)).ok()
    }

    /// Polls a device's active pairs, and one of the idle ones.
    #[inline(never)]
    fn poll_pairs(&mut self, device: usize, sink: &mut dyn Sink) -> bool {
        let mut worked = false;
        // Backward, since a pair that falls idle leaves the list.
        for index in (0..self.host.devices[device].queues.active().len()).rev() {
            let pair = self.host.devices[device].queues.active()[index];
            worked |= self.poll_and_note(device, pair, sink);
        }
        let idle = self.host.devices[device].queues.next_idle();
        idle.is_some_and(|pair| self.poll_and_note(device, pair, sink)) || worked
    }

    fn poll_and_note(&mut self, device: usize, pair: CqPairId, sink: &mut dyn Sink) -> bool {
        let found = self.poll_pair(device, pair, sink);
        if let Err(error) = self.host.devices[device].queues.polled(pair, found) {
            self.fail_device(device, error.into());
        }
        found
    }

    #[inline(always)]
    fn poll_pair(&mut self, device: usize, pair: CqPairId, sink: &mut dyn Sink) -> bool {
        let urgent = self.poll_queue(device, pair, Queue::Hp, sink);
        let (queues, ratio) = (
            &mut self.host.devices[device].queues,
            self.host.config.poll_ratio,
        );
        let other =
            queues.is_lp_due(pair, urgent, ratio) && self.poll_queue(device, pair, Queue::Lp, sink);
        urgent || other
    }

    #[inline(always)]
    fn poll_queue(
        &mut self,
        device: usize,
        pair: CqPairId,
        queue: Queue,
        sink: &mut dyn Sink,
    ) -> bool {
        let count = self.fetch(device, pair, queue);
        if count == 0 {
            return false;
        }
        let mut shared = false;
        for index in 0..count {
            shared |= WorkTag::of(self.polled[index].id).posted == Posted::SharedReceive;
            self.complete(device, self.polled[index], sink);
        }
        if shared {
            self.repost_shared(device);
        }
        true
    }

    /// Polls one batch into `self.polled`.
    #[inline(always)]
    fn fetch(&mut self, index: usize, pair: CqPairId, queue: Queue) -> usize {
        let device = &mut self.host.devices[index];
        if device.fault.is_some() {
            return 0;
        }
        let polled = device.queues[pair].poll(queue, &mut self.polled[..]);
        polled.unwrap_or_else(|error| {
            self.fail_device(index, error.into());
            0
        })
    }

    #[inline]
    pub(super) fn repost_shared(&mut self, device: usize) {
        if let Err(cause) = self.host.devices[device].shared.repost(&self.host.verbs) {
            self.fail_device(device, cause);
        }
    }

    pub(super) fn poll_into_backlog(&mut self) {
        for device in 0..self.host.devices.len() {
            let mut next = Some(CqPairId::FIRST);
            while let Some(pair) = next {
                self.empty_pair(device, pair);
                next = self.host.devices[device].queues.after(pair);
            }
        }
    }

    /// Moves a pair's completions to the backlog. That ends, since nothing is posted meanwhile.
    pub(super) fn empty_pair(&mut self, device: usize, pair: CqPairId) {
        for queue in Queue::BOTH {
            let mut count = POLL_BATCH;
            while count == POLL_BATCH {
                count = self.fetch(device, pair, queue);
                (self.backlog).extend(self.polled[..count].iter().map(|&c| (device, c)));
            }
        }
    }

    /// Delivers all that has arrived from one peer. The other peers' completions stay in the backlog.
    pub(super) fn poll_one(&mut self, peer: Peer, sink: &mut dyn Sink) {
        self.poll_into_backlog();
        for (device, completion) in std::mem::take(&mut self.backlog) {
            match self.owner(device, WorkTag::of(completion.id), &completion) == Some(peer) {
                true => self.complete(device, completion, sink),
                false => self.backlog.push((device, completion)),
            }
        }
        (0..self.host.devices.len()).for_each(|device| self.repost_shared(device));
        if self.hot.contains(&peer) {
            self.deliver(peer, |connection, host| connection.poll_ring(host, sink));
        }
    }

    pub(super) fn process_backlog(&mut self, sink: &mut dyn Sink) {
        let mut index = 0;
        while let Some(&(device, completion)) = self.backlog.get(index) {
            self.complete(device, completion, sink);
            index += 1;
        }
        self.backlog.clear();
        (0..self.host.devices.len()).for_each(|device| self.repost_shared(device));
    }

    /// Drops the completions of deleted peers, before their slots and numbers are used again.
    pub(super) fn discard_late_completions(&mut self) {
        for (device, completion) in std::mem::take(&mut self.backlog) {
            let tag = WorkTag::of(completion.id);
            if self.owner(device, tag, &completion).is_some() {
                self.backlog.push((device, completion));
            } else {
                self.spend_shared(device, tag, 0);
            }
        }
        (0..self.host.devices.len()).for_each(|device| self.repost_shared(device));
    }

    /// The peer whose present connection a completion belongs to.
    #[inline]
    pub(super) fn owner(
        &self,
        device: usize,
        tag: WorkTag,
        completion: &Completion,
    ) -> Option<Peer> {
        let slot = match tag.posted {
            Posted::SharedReceive if completion.status != Status::Success => return None,
            Posted::SharedReceive => completion.immediate?,
            _ => tag.slot,
        };
        let peer = self.endpoints.peer_at(slot as usize)?;
        let connection = self.endpoints.get(peer)?.connection.as_ref()?;
        connection
            .posted(device, tag, completion.qp)
            .then_some(peer)
    }

    /// Records that a shared buffer is used, if `tag` names one, and returns its packet.
    #[inline]
    fn spend_shared(&mut self, device: usize, tag: WorkTag, len: u32) -> Option<*const [u8]> {
        if tag.posted != Posted::SharedReceive {
            return None;
        }
        let queue = self.host.devices[device]
            .shared
            .receives
            .get_mut(tag.queue)?;
        Some(queue.as_mut()?.buffers.spend(tag.item, len))
    }

    #[inline]
    fn complete(&mut self, device: usize, completion: Completion, sink: &mut dyn Sink) {
        let tag = WorkTag::of(completion.id);
        let shared = self.spend_shared(device, tag, completion.len);
        let Some(peer) = self.owner(device, tag, &completion) else {
            return self.complete_unclaimed(device, tag, completion);
        };
        if completion.status != Status::Success {
            return self.fail_request(peer, tag, completion.status);
        }
        if (self.endpoints.get(peer)).is_some_and(|endpoint| !endpoint.delivering) {
            self.complete_unreported(peer, tag, sink);
        }
        let hot = self.deliver(peer, |connection, host| {
            match (tag.posted, shared) {
                (Posted::Packet, _) => connection.packets_sent(host, tag.queue, tag.item),
                (Posted::Bulk, _) => connection.chunks_done(host, tag.queue, tag.item, sink),
                (Posted::Receive, _) => {
                    connection.received(host, tag.queue, tag.item, completion.len, sink)?;
                }
                (Posted::SharedReceive, Some(packet)) => {
                    // SAFETY: the device is done with the buffer, and `accept` neither reposts
                    // nor frees shared buffers.
                    connection.accept(host, Source::class(tag.queue), unsafe { &*packet }, sink)?;
                }
                (Posted::SharedReceive, None) => {}
            }
            Ok(connection.is_hot(host.config.ring_threshold))
        });
        if matches!(tag.posted, Posted::Packet | Posted::Bulk) {
            self.host.counters.signalled_completions += 1;
        } else if hot == Some(true)
            && self.hot.len() < self.host.config.max_rings
            && self.with_connection(peer, Connection::open_ring) == Some(true)
            && !self.hot.contains(&peer)
        {
            self.hot.push(peer);
        }
    }

    /// Handles a successful completion on a connection that is not yet reported as connected.
    #[cold]
    fn complete_unreported(&mut self, peer: Peer, tag: WorkTag, sink: &mut dyn Sink) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else {
            return;
        };
        let first = endpoint.usable.first();
        let is_setting_up = matches!(endpoint.state, State::Confirming | State::Validating);
        match endpoint.activated().filter(|_| is_setting_up) {
            Some(connection) if Some(connection.position_of(tag)) != first => {
                connection.chunks_done(&mut self.host, tag.queue, tag.item, sink);
            }
            // A packet shows that the peer is ready, even if its message is still on the way.
            Some(_) => {
                self.advance(peer, Event::PeerReady, sink);
                self.advance(peer, Event::Validated, sink);
            }
            None => {}
        }
    }

    /// A shared receive that failed, or that names no sender, is a lost packet. The peer to fail is
    /// found by the queue pair's number.
    #[cold]
    fn complete_unclaimed(&mut self, device: usize, tag: WorkTag, completion: Completion) {
        if tag.posted == Posted::SharedReceive
            && let Some((peer, _)) = self.peer_with(device, completion.qp)
        {
            match completion.status {
                Status::Success => self.fail(peer, Violation::Field("sender").into()),
                status => self.fail_request(peer, tag, status),
            }
        }
    }

    #[cold]
    fn fail_request(&mut self, peer: Peer, tag: WorkTag, status: Status) {
        let endpoint = self.endpoints.get(peer);
        let endpoint = endpoint.filter(|endpoint| !matches!(endpoint.state, State::Failed(_)));
        if let Some(connection) = endpoint.and_then(|endpoint| endpoint.connection.as_ref()) {
            let cause = Failure::Completion(status);
            // A request that the peer refused would be refused on every rail.
            let cause = match status {
                Status::RemoteAccess | Status::RemoteInvalidRequest => cause.into(),
                _ => RailFailure::at(connection.position_of(tag), cause),
            };
            self.fail(peer, cause);
        }
    }

    #[inline]
    pub(super) fn has_failures(&self) -> bool {
        !self.failures.is_empty() || !self.rail_failures.is_empty()
    }

    /// Goes on without failed rails. Delivers what arrived before the failures of peers, and then
    /// reports those.
    pub(super) fn report_failures(&mut self, sink: &mut dyn Sink) {
        for (peer, failure) in std::mem::take(&mut self.rail_failures) {
            self.abort(peer, failure.into(), sink);
        }
        let count = self.failures.len();
        if count == 0 {
            return;
        }
        self.poll_into_backlog();
        self.process_backlog(sink);
        self.poll_rings(sink);
        for peer in self.failures.drain(..count) {
            if let Some(endpoint) = self.endpoints.get_mut(peer)
                && let State::Failed(cause) = &endpoint.state
            {
                tracing::debug!(%peer, %cause, "openib lost a peer");
                endpoint.delivering = false;
                endpoint.handshake = None;
                sink.failed(peer, cause.clone());
            }
        }
    }
}
