//! `del_procs`: taking connections down so that the device is left with nothing of theirs.

use std::time::Duration;

use btl::{Buffer, OpId, Peer};

use super::{Endpoint, OpenIbModule};
use crate::verbs::Verbs;

/// How often, and how far apart, to look for the device's word that a queue pair is flushed.
const FLUSH_LOOKS: u32 = 100;
const FLUSH_PAUSE: Duration = Duration::from_micros(100);

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn delete_peers(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        let landings = self.tear_down(peers);
        self.host
            .devices
            .iter_mut()
            .for_each(|device| device.trim());
        // They grew to suit the deleted peers' traffic, and may hold megabytes.
        self.host.spare_copies.clear();
        landings
    }

    /// Stops the queue pairs, lets their flushed work out, destroys them, and frees their memory.
    pub(super) fn tear_down(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        let remove = |&peer| Some((peer, self.endpoints.remove(peer)?));
        let leaving: Vec<_> = peers.iter().filter_map(remove).collect();
        let mut had_queue_pairs = false;
        for connection in leaving.iter().filter_map(|(_, e)| e.connection.as_ref()) {
            connection.halt(&self.host.verbs);
            had_queue_pairs = true;
        }
        // Some drivers discard a destroyed queue pair's completions, and shared buffers with them.
        if had_queue_pairs {
            (0..self.host.devices.len()).for_each(|device| self.await_flushes(device, &leaving));
            self.poll_into_backlog();
        }
        let mut landings = Vec::new();
        for (peer, endpoint) in leaving {
            self.control.forget(peer);
            landings.extend(self.release(endpoint));
        }
        if had_queue_pairs {
            self.poll_into_backlog();
        }
        self.discard_late_completions();
        for list in [&mut self.hot, &mut self.dialling, &mut self.failures] {
            list.retain(|&peer| self.endpoints.get(peer).is_some());
        }
        landings
    }

    /// Waits until the stopped queue pairs have completed the shared receives that they had begun.
    ///
    /// An adapter does that a moment after it is told to stop them. A queue pair destroyed sooner
    /// takes its buffer with it, and in the end the peers that stay would find none.
    fn await_flushes(&mut self, index: usize, leaving: &[(Peer, Endpoint<V>)]) {
        let connections = leaving.iter().filter_map(|(_, e)| e.connection.as_ref());
        let here = connections.filter(|connection| connection.device() == index);
        let shared_queues_stay =
            self.host.devices[index].stock_users as usize > here.clone().count();
        let mut awaited: Vec<_> = here.flat_map(|c| c.shared_receivers()).collect();
        if !shared_queues_stay || awaited.is_empty() {
            return;
        }
        for _ in 0..FLUSH_LOOKS {
            if self.host.devices[index].fault.is_some() {
                return;
            }
            if let Err(cause) = self.read_async_events(index) {
                return self.fail_device(index, cause);
            }
            let device = &self.host.devices[index];
            awaited.retain(|qp| !device.flushed.contains(qp));
            if awaited.is_empty() || device.reports_flushes == Some(false) {
                return;
            }
            std::thread::sleep(FLUSH_PAUSE);
        }
        let device = &mut self.host.devices[index];
        tracing::debug!(
            device = device.domain.name,
            ?awaited,
            "no last-WQE event came"
        );
        device.reports_flushes.get_or_insert(false);
    }

    fn release(&mut self, mut endpoint: Endpoint<V>) -> Vec<(OpId, Buffer)> {
        endpoint.handshake = None;
        for (position, rail) in endpoint.rails.iter().map(|pair| pair.local()).enumerate() {
            let device = &mut self.host.devices[self.host.rails[rail].port.device];
            let connection = endpoint.connection.as_mut();
            (device.queues).remove_peer(connection.and_then(|c| c.share_mut(position)));
            if position == 0 {
                device.remove_stock_user();
            }
        }
        let connection = endpoint.connection.into_iter();
        connection.flat_map(|c| c.destroy(&mut self.host)).collect()
    }
}
