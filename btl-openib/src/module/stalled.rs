//! Keeping stalled peers from holding up the others through the send buffers that all share.
//!
//! A request waits if its link is cut, or if its receiver is busy and out of shared buffers.

use std::time::{Duration, Instant};

use super::OpenIbModule;
use crate::receive_queues::MAX_CLASSES;
use crate::verbs::Verbs;

/// While send buffers are low, a queue that completes nothing for this long counts as stalled.
const INTERVAL: Duration = Duration::from_millis(20);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn stall_check_deadline(&self) -> Option<Instant> {
        let mut working = self.host.devices.iter().filter(|it| it.fault.is_none());
        (working.any(|device| device.shared.is_low())).then_some(self.next_stall_check)
    }

    /// Replaces the send buffers that stalled queues hold. Completions must have been handled.
    pub(super) fn replace_stalled_buffers(&mut self, now: Instant) {
        let mut stalled = vec![[0; MAX_CLASSES]; self.host.devices.len()];
        for (_, endpoint) in self.endpoints.iter_mut() {
            if let Some(connection) = &mut endpoint.connection {
                let by_class = &mut stalled[connection.device()];
                connection.count_stalled_buffers(by_class);
            }
        }
        self.next_stall_check = now + INTERVAL;
        for (device, stalled) in self.host.devices.iter_mut().zip(stalled) {
            if let Err(cause) = device.shared.replace_stalled(&device.domain, &stalled) {
                tracing::debug!(%cause, "could not replace stalled send buffers");
                self.next_stall_check = now + PAUSE_AFTER_REFUSAL;
            }
        }
    }
}
