//! Getting ready to sleep: arm, then look once more.

use super::OpenIbModule;
use crate::connection::Connection;
use crate::sizing::Queue;
use crate::verbs::Verbs;

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.host.sleeps += 1;
        // What left may have made room for a frame that was refused.
        let mut quiet = !self.flush_all() && !self.host.reads.has_turn();
        for index in 0..self.hot.len() {
            quiet &= self.with_connection(self.hot[index], Connection::close_ring) == Some(true);
        }
        (0..self.host.devices.len()).for_each(|device| self.arm_device(device));
        self.poll_into_backlog();
        quiet && self.backlog.is_empty() && self.failures.is_empty()
    }

    fn arm_device(&mut self, index: usize) {
        let device = &mut self.host.devices[index];
        if device.fault.is_some() || std::mem::replace(&mut device.armed, true) {
            return;
        }
        let mut queues = Queue::BOTH.into_iter().filter_map(|q| device.queues.cq(q));
        if let Err(error) = queues.try_for_each(|cq| self.host.verbs.arm_cq(cq)) {
            self.fail_device(index, error.into());
        }
    }
}
