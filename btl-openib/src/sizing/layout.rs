//! What the classes need of the completion queues, at full size and scaled down.

use super::{PerQueue, Queue};
use crate::receive_queues::{Class, Kind, ReceiveQueues};

/// The send entries that a connection has of its own even with no per-peer class: one for data, which
/// no stalled peer can take from it, and one for the probe.
pub(crate) const FEWEST_SENDS: u32 = 2;

/// The settings that decide the sizes of a device's completion queues.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    queues: ReceiveQueues,
    eager_limit: u64,
    cq_size: u32,
}

/// What may be posted in one class: by one connection, or in a shared class by the whole device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    /// Receives for data, which in a per-peer class are the sender's credits. At least 1.
    pub(crate) buffers: u32,
    /// Used receives are posted again once only this many remain. Below `buffers`.
    pub(crate) low: u32,
    /// Credits that gather before they are sent on their own: 1 to `buffers`, or 0 if shared.
    pub(crate) credit_batch: u32,
    /// Further receives, for messages that only return credits: at least 1, or 0 if shared.
    pub(crate) reserve: u32,
    /// Send requests outstanding, signalled or not: a flush completes every one. At least 1.
    pub(crate) sends: u32,
}

/// How much of its configured size a window gets, in 65536ths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scale(u32);

impl Scale {
    pub(crate) const SMALLEST: Self = Self(0);
    pub(crate) const FULL: Self = Self(1 << 16);

    /// At least 1.
    pub(crate) fn of(self, count: u32) -> u32 {
        ((u64::from(count) * u64::from(self.0)) >> 16).max(1) as u32
    }

    /// The largest scale that `fits`, or else the smallest.
    pub(crate) fn largest(fits: impl Fn(Self) -> bool) -> Self {
        if fits(Self::FULL) {
            return Self::FULL;
        }
        (0..16).rev().fold(Self::SMALLEST, |best, bit| {
            let larger = Self(best.0 | 1 << bit);
            if fits(larger) { larger } else { best }
        })
    }
}

/// Which classes a sum covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// The P classes, for one peer.
    Peer,
    /// The S classes, which count once.
    Shared,
}

impl Layout {
    /// From `openib.receive_queues`, `openib.eager_limit` and `openib.cq_size`.
    pub(crate) fn new(queues: ReceiveQueues, eager_limit: u64, cq_size: u32) -> Self {
        Self {
            queues,
            eager_limit,
            cq_size,
        }
    }

    /// The size asked of each queue for this many peers.
    pub(crate) fn asked(&self, peers: u64) -> PerQueue<u64> {
        PerQueue::from_fn(|queue| {
            self.total(queue, peers, Scale::FULL)
                .max(self.cq_size.into())
        })
    }

    /// The size below which each queue cannot hold this many peers even with the smallest windows.
    pub(crate) fn least(&self, peers: u64) -> PerQueue<u64> {
        PerQueue::from_fn(|queue| self.total(queue, peers, Scale::SMALLEST))
    }

    /// The entries that each peer adds to both queues together.
    pub(crate) fn entries_per_peer(&self) -> u64 {
        (Queue::BOTH
            .map(|queue| self.share(queue, Scale::FULL))
            .iter())
        .sum()
    }

    /// How many peers have full windows in queues of these sizes.
    pub(crate) fn peers_within(&self, sizes: PerQueue<u64>) -> u64 {
        let [hp, lp] = Queue::BOTH.map(|queue| {
            let once = self.entries(Part::Shared, queue, Scale::FULL);
            let each = self.share(queue, Scale::FULL);
            (sizes[queue].saturating_sub(once).checked_div(each)).unwrap_or(u64::MAX)
        });
        hp.min(lp)
    }

    fn total(&self, queue: Queue, peers: u64, scale: Scale) -> u64 {
        let per_peer = self.entries(Part::Peer, queue, scale);
        let once = self.entries(Part::Shared, queue, scale);
        per_peer.saturating_mul(peers).saturating_add(once)
    }

    /// The classes, smallest first.
    pub(crate) fn classes(&self) -> &[Class] {
        self.queues.classes()
    }

    /// The queue on which a class's receives complete. All sends complete on LP.
    pub(crate) fn receive_queue(&self, class: usize) -> Queue {
        let eager = class == 0 || u64::from(self.classes()[class].size) <= self.eager_limit;
        if eager { Queue::Hp } else { Queue::Lp }
    }

    /// The entries of `queue` that the windows of `part` can fill at `scale`.
    pub(super) fn entries(&self, part: Part, queue: Queue, scale: Scale) -> u64 {
        let mut total = 0;
        for (index, class) in self.classes().iter().enumerate() {
            if class.is_shared() != (part == Part::Shared) {
                continue;
            }
            let window = scaled(class, scale);
            if queue == self.receive_queue(index) {
                total += u64::from(window.buffers + window.reserve);
            }
            if queue == Queue::Lp {
                total += u64::from(window.sends);
            }
        }
        total
    }

    /// The entries of `queue` in one connection's share.
    pub(super) fn share(&self, queue: Queue, scale: Scale) -> u64 {
        let fewest = if queue == Queue::Lp { FEWEST_SENDS } else { 0 };
        self.entries(Part::Peer, queue, scale).max(fewest.into())
    }

    /// The largest scale at which `part` fills at most `room` entries, or else the smallest.
    pub(super) fn scale_to_fit(&self, part: Part, queue: Queue, room: u64) -> Scale {
        Scale::largest(|scale| self.entries(part, queue, scale) <= room)
    }

    /// A class's window at one scale.
    pub(crate) fn window_at(&self, index: usize, scale: Scale) -> Window {
        scaled(&self.classes()[index], scale)
    }

    /// A class's window, its receives and its sends each scaled for the queue they complete on.
    pub(super) fn window(&self, index: usize, scales: PerQueue<Scale>) -> Window {
        let class = &self.classes()[index];
        Window {
            sends: scaled(class, scales[Queue::Lp]).sends,
            ..scaled(class, scales[self.receive_queue(index)])
        }
    }
}

fn scaled(class: &Class, scale: Scale) -> Window {
    let buffers = scale.of(class.buffers);
    let in_proportion =
        |count: u32| (u64::from(count) * u64::from(buffers)).div_ceil(class.buffers.into()) as u32;
    let low = in_proportion(class.low).min(buffers - 1);
    match class.kind {
        Kind::Shared { max_sends } => Window {
            buffers,
            low,
            credit_batch: 0,
            reserve: 0,
            sends: scale.of(max_sends),
        },
        Kind::PerPeer { window, reserve } => {
            // A batch larger than the window would never gather.
            let credit_batch = in_proportion(window).min(buffers);
            let reserve = match scale {
                Scale::FULL => reserve,
                _ => reserve.min((2 * buffers).div_ceil(credit_batch)),
            };
            Window {
                buffers,
                low,
                credit_batch,
                reserve,
                sends: buffers + reserve,
            }
        }
    }
}
