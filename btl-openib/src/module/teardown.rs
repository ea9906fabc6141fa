//! `del_procs`: taking connections down so that the device is left with nothing of theirs.
//!
//! In the error state a queue pair completes the shared receive that it had begun a moment later,
//! and then raises `IBV_EVENT_QP_LAST_WQE_REACHED`. Destroyed sooner, it takes the buffer with it.
//! So such queue pairs outlive their peer until that event, and no call waits for it.

use std::time::{Duration, Instant};

use btl::{Buffer, OpId, Peer};

use super::OpenIbModule;
use crate::connection::Draining;
use crate::verbs::Verbs;

/// A device that has never raised the event is waited for only once.
const LAST_WQE_TIMEOUT: Duration = Duration::from_millis(100);

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn delete_peers(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        let mut endpoints = peers.iter().filter_map(|&peer| self.endpoints.get(peer));
        let had_queue_pairs = endpoints.any(|endpoint| endpoint.connection.is_some());
        if had_queue_pairs {
            self.poll_before_destroying();
        }
        let landings = peers.iter().flat_map(|&peer| self.release(peer)).collect();
        if had_queue_pairs {
            // Some devices have raised the events by now.
            (0..self.host.devices.len()).for_each(|device| self.read_async_events(device));
            // The queue pairs that are gone may have left completions, and their numbers are free.
            self.poll_into_backlog();
            self.discard_late_completions();
        }
        self.finish_draining(self.host.clock.now());
        self.trim();
        for list in [
            &mut self.hot,
            &mut self.resolving,
            &mut self.validating,
            &mut self.failures,
        ] {
            list.retain(|&peer| self.endpoints.get(peer).is_some());
        }
        // They grew to suit the deleted peers' traffic, and may hold megabytes.
        self.host.spare_copies.clear();
        landings
    }

    /// Some drivers discard a destroyed queue pair's completions, with the shared buffers in them.
    /// irdma misses those from before a resize, and polling them later reads freed memory.
    pub(super) fn poll_before_destroying(&mut self) {
        self.poll_into_backlog();
    }

    /// Forgets a peer, and returns the landings of its unfinished gets.
    pub(super) fn release(&mut self, peer: Peer) -> Vec<(OpId, Buffer)> {
        let Some(mut endpoint) = self.endpoints.remove(peer) else {
            return Vec::new();
        };
        self.control.forget(peer);
        let isolations = endpoint
            .connection
            .iter_mut()
            .flat_map(|it| it.isolations());
        for region in isolations.flat_map(|isolation| isolation.regions.keys()) {
            (self.client_regions.get_mut(region)).map(|clients| clients.remove(&peer));
        }
        let (landings, mut rest) = endpoint.retire(&mut self.host);
        let mut share = rest.as_mut().map(|rest| &mut rest.entries.share);
        for position in endpoint.usable.iter() {
            let device = endpoint.device(&self.host, position);
            let pair = &mut self.host.devices[device].queues[endpoint.cq_pairs[position]];
            pair.remove_peer(share.take());
        }
        let first = endpoint.first_device(&self.host);
        self.host.devices[first].buffer_users -= 1;
        let until = self.host.clock.now() + LAST_WQE_TIMEOUT;
        self.draining.extend(rest.map(|rest| (rest, until)));
        landings
    }

    /// Destroys the queue pairs that need not be waited for any longer.
    pub(super) fn finish_draining(&mut self, now: Instant) {
        let is_over = |(rest, until): &mut (Draining<V>, Instant)| {
            let device = &mut self.host.devices[rest.device];
            if rest.is_flushed(device) || device.buffer_users == 0 || device.fault.is_some() {
                return true;
            }
            if *until <= now {
                tracing::debug!(device = device.domain.name, "no last-WQE event came");
                device.raises_last_wqe.get_or_insert(false);
            }
            *until <= now || device.raises_last_wqe == Some(false)
        };
        let over = self.draining.extract_if(.., is_over);
        let over: Vec<_> = over.map(|(rest, _)| rest).collect();
        if !over.is_empty() {
            self.destroy(over);
            self.trim();
        }
    }

    /// Destroys what is left of connections, and gets back the shared buffers that they held.
    pub(super) fn destroy(&mut self, remains: Vec<Draining<V>>) {
        let undelivered = remains.iter().map(|it| Some((it.device, it.undelivered?)));
        let undelivered: Vec<_> = undelivered.flatten().collect();
        self.poll_before_destroying();
        (remains.into_iter()).for_each(|rest| rest.destroy(&mut self.host));
        self.poll_into_backlog();
        self.discard_late_completions();
        for (index, device) in self.host.devices.iter_mut().enumerate() {
            let ended = undelivered.iter().filter(|&&(on, _)| on == index);
            let is_abandoned = |sequence| {
                let mut live = self.endpoints.iter().flat_map(|(_, it)| &it.connection);
                ended.clone().any(|(_, range)| range.contains(sequence))
                    && !live.any(|connection| connection.undelivered().contains(sequence))
            };
            if device.buffer_users > 0 && device.fault.is_none() && ended.clone().next().is_some() {
                let reclaimed = device.shared.reclaim(is_abandoned);
                self.host.counters.reclaimed_buffers += u64::from(reclaimed);
            }
        }
        (0..self.host.devices.len()).for_each(|device| self.repost_shared(device));
    }

    /// Releases what the remaining peers do not need. It follows
    /// [`finish_draining`](Self::finish_draining), which leaves nothing on a device without peers.
    pub(super) fn trim(&mut self) {
        self.host.devices.iter_mut().for_each(|it| it.trim());
    }
}
