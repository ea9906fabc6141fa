//! The stored sizes of the completion queues, as programs see them.

use super::OpenIbModule;
use crate::sizing::{CompletionQueues, Queue};
use crate::verbs::Verbs;

/// The stored sizes of one device's completion queues.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSizes {
    /// The device's name.
    pub device: String,
    /// The peers held on it, summed over its ports and its pairs of queues.
    pub peers: usize,
    /// Every pair of queues, of which there is at least one. Further ones hold the peers that found it full.
    pub pairs: Vec<PairSizes>,
}

/// The stored sizes of one pair of completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PairSizes {
    /// The peers held on it, summed over the device's ports.
    pub peers: usize,
    /// The high-priority queue.
    pub hp: QueueSize,
    /// The low-priority queue.
    pub lp: QueueSize,
}

/// The size of a completion queue in entries. Both figures are 0 until a peer has been added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSize {
    /// What the peers held need for full windows.
    pub asked: u32,
    /// What the device granted: more if it rounds up, less if the queue was resized lower.
    pub actual: u32,
}

impl PairSizes {
    fn of<V: Verbs>(queues: &CompletionQueues<V>) -> Self {
        let [hp, lp] = Queue::BOTH.map(|queue| {
            let size = queues.size(queue);
            QueueSize {
                asked: size.asked.try_into().unwrap_or(u32::MAX),
                actual: size.granted,
            }
        });
        let peers = queues.peers() as usize;
        Self { peers, hp, lp }
    }
}

impl<V: Verbs> OpenIbModule<V> {
    /// The sizes of the completion queues of each device in use.
    pub fn queue_sizes(&self) -> Vec<QueueSizes> {
        let devices = self.host.devices.iter();
        devices
            .map(|device| {
                let pairs: Vec<_> = device.queues.iter().map(PairSizes::of).collect();
                QueueSizes {
                    device: device.domain.name.clone(),
                    peers: pairs.iter().map(|pair| pair.peers).sum(),

                    pairs,
                }
            })
            .collect()
    }

    /// A line for each pair that holds peers.
    pub(super) fn queue_facts(&self) -> Vec<(String, String)> {
        let mut facts = Vec::new();
        for QueueSizes { device, pairs, .. } in self.queue_sizes() {
            for (number, PairSizes { peers, hp, lp }) in (1..).zip(pairs) {
                let text = format!("{peers} peers, HP {}, LP {}", hp.actual, lp.actual);
                facts.extend((peers > 0).then(|| (format!("{device} CQ pair {number}"), text)));
            }
        }
        facts
    }
}
