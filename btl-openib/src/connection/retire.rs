//! Taking a connection down.

use btl::{Buffer, OpId};

use super::Connection;
use super::chunk::Stage;
use super::rail_qp::SendEntries;
use super::send::Holds;
use super::send_queue::SendQueue;
use crate::device::Device;
use crate::host::Host;
use crate::verbs::{QueuePair, Transition, Verbs};

/// The numbers of the packets that a peer may have sent and that were not delivered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sequences {
    first: u32,
    count: u32,
}

impl Sequences {
    pub(crate) fn contains(self, sequence: u32) -> bool {
        sequence.wrapping_sub(self.first) < self.count
    }
}

/// What is left of a connection: queue pairs in the error state that may still hold shared receive
/// buffers.
///
/// They refer to no memory but the device's own.
pub(crate) struct Draining<V: Verbs> {
    queues: Vec<SendQueue<V, Holds>>,
    pub(crate) device: usize,
    pub(crate) entries: SendEntries,
    /// `None` if the peer cannot have sent anything.
    pub(crate) undelivered: Option<Sequences>,
}

impl<V: Verbs> Connection<V> {
    pub(crate) fn undelivered(&self) -> Sequences {
        let windows = self
            .class_qps
            .iter()
            .map(|class_qp| class_qp.account.window());
        Sequences {
            first: self.expected_sequence,
            count: windows.sum::<u32>() + self.reader.account.window(),
        }
    }

    /// Stops all work, and destroys every queue pair that could touch the peer's or the
    /// application's memory. Returns the buffers of unfinished gets, and the queue pairs that
    /// remain.
    pub(crate) fn retire(
        mut self,
        host: &mut Host<V>,
    ) -> (Vec<(OpId, Buffer)>, Option<Draining<V>>) {
        if self.rail_qps.is_empty() {
            return (Vec::new(), None);
        }
        let undelivered = self.undelivered();
        while self.rail_qps.len() > 1 {
            self.remove_spare(host, 1);
        }
        let rail_qp = self.rail_qps.remove(0);
        let device = &mut host.devices[rail_qp.device];
        for chunk in rail_qp.queue.destroy().into_iter().flatten() {
            if let Some(Stage::Buffer(buffer)) = chunk.stage {
                device.shared.take_back(buffer);
            }
        }
        let mut queues = Vec::new();
        for (class, class_qp) in self.class_qps.into_iter().enumerate() {
            if let Some(shared) = &mut device.shared.receives[class] {
                shared.credits.release(class_qp.account.window());
            }
            let flush = || host.verbs.modify_qp(&class_qp.queue.qp, &Transition::Error);
            match class_qp.own.is_none() && self.activated && flush().is_ok() {
                true => queues.push(class_qp.queue),
                false => destroy_class_qp(class_qp.queue, device),
            }
        }
        host.reads.finish(self.transfers.reads);
        host.reads.remove_waiter(self.peer);
        let draining = Draining {
            undelivered: self.activated.then_some(undelivered),
            queues,
            device: rail_qp.device,
            entries: rail_qp.entries,
        };
        (self.transfers.into_landings().collect(), Some(draining))
    }
}

impl<V: Verbs> Draining<V> {
    /// Whether the device has raised `IBV_EVENT_QP_LAST_WQE_REACHED` for each queue pair.
    pub(crate) fn is_flushed(&self, device: &Device<V>) -> bool {
        (self.queues.iter()).all(|queue| device.flushed.contains(&queue.qp.number()))
    }

    /// Destroys the queue pairs, then gives back all that they held.
    pub(crate) fn destroy(self, host: &mut Host<V>) {
        let device = &mut host.devices[self.device];
        for queue in self.queues {
            destroy_class_qp(queue, device);
        }
        self.entries.give_back(device);
    }
}

fn destroy_class_qp<V: Verbs>(queue: SendQueue<V, Holds>, device: &mut Device<V>) {
    device.flushed.remove(&queue.qp.number());
    for holds in queue.destroy() {
        if let Holds::Buffer(buffer) = holds {
            device.shared.take_back(buffer);
        }
    }
}
