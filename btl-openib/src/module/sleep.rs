//! Getting ready to sleep: arm, then look once more.

use super::OpenIbModule;
use crate::connection::Connection;
use crate::verbs::Verbs;

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.host.sleeps += 1;
        // A flush that sent something may have made room for a refused frame, so the node must
        // retry.
        let mut quiet = !self.flush_all() && !self.host.reads.has_turn();
        for index in 0..self.hot.len() {
            quiet &= self.with_connection(self.hot[index], Connection::close_ring) == Some(true);
        }
        self.arm_and_poll();
        quiet && self.backlog.is_empty() && !self.has_failures()
    }

    /// Leaves every completion either in the backlog or to come with a notification.
    pub(super) fn arm_and_poll(&mut self) {
        for device in 0..self.host.devices.len() {
            if self.host.devices[device].fault.is_none()
                && let Err(error) = self.host.devices[device].queues.arm()
            {
                self.fail_device(device, error.into());
            }
            for index in 0..self.host.devices[device].queues.active().len() {
                self.empty_pair(device, self.host.devices[device].queues.active()[index]);
            }
        }
    }
}
