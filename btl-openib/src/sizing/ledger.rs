//! The account of who may fill the completion queues.
//!
//! A posted receive cannot be taken back, and a peer that holds credits may be busy for minutes.
//! So a window, once given, is never reduced. Instead, for each queue and at all times,
//!
//! ```text
//! shared classes + shares held + smallest share × peers without one ≤ granted
//! ```
//!
//! Peers are admitted only if that stays true, and a connection's share is chosen when it opens:
//! full if every peer's could be, otherwise an equal part of what there is. Peers that never
//! connect therefore cost almost nothing, and earlier connections are safe whatever is added later.

use super::layout::{Layout, Part, Scale};
use super::{PerQueue, Queue};

/// A connection's entries in both completion queues, to be given back when it ends.
#[derive(Debug)]
#[must_use = "a share that is dropped is lost to the other peers"]
pub(crate) struct Share {
    scales: PerQueue<Scale>,
    entries: PerQueue<u32>,
    sends: u32,
    /// Whether its peer is still counted in the ledger. It is false once that peer is removed.
    counted: bool,
}

impl Share {
    /// The send requests that the connection may have outstanding by its own right: the sum over
    /// its per-peer classes, which it may spend on any of its queue pairs.
    pub(crate) fn sends(&self) -> u32 {
        self.sends
    }

    /// Makes its windows no larger than `most`, whatever its entries would allow.
    pub(crate) fn limit_windows(&mut self, most: Scale) {
        self.scales = PerQueue::from_fn(|queue| self.scales[queue].min(most));
    }

    pub(super) fn scales(&self) -> PerQueue<Scale> {
        self.scales
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ledger {
    pub(super) granted: PerQueue<u32>,
    peers: u64,
    /// Peers that hold a share.
    connected: u64,
    /// Shares that are out, those of removed peers included.
    pub(super) shares: u64,
    shared: Option<PerQueue<Scale>>,
    held: PerQueue<u64>,
    late: PerQueue<Late>,
}

/// Entries given back whose completions may still be in the queue: not every driver removes those
/// of a destroyed queue pair.
#[derive(Clone, Copy, Debug, Default)]
struct Late {
    entries: u64,
    /// They have all been polled after this many more completions, even if the queue is never seen
    /// empty.
    within: usize,
}

impl Ledger {
    /// The ledger of a further pair. Any shared buffer can complete on any pair, so each counts
    /// them all.
    pub(super) fn beside(&self) -> Self {
        Self {
            shared: self.shared,
            ..Self::default()
        }
    }

    pub(super) fn peers(&self) -> u64 {
        self.peers
    }

    /// Peers that hold no share.
    pub(super) fn waiting(&self) -> u64 {
        self.peers.saturating_sub(self.connected)
    }

    pub(super) fn shared_scales(&self) -> PerQueue<Scale> {
        self.shared.unwrap_or_default()
    }

    pub(super) fn add_peers(&mut self, count: u64) {
        self.peers = self.peers.saturating_add(count);
    }

    /// The entries with which every peer that has no share could get a full one.
    pub(super) fn wanted(&self, layout: &Layout, queue: Queue) -> u64 {
        self.committed(layout, queue, Scale::FULL)
    }

    /// Checks the inequality for the peers just added, or says which queue needs how much.
    pub(super) fn admit(&mut self, layout: &Layout) -> Result<(), (Queue, u64)> {
        if self.shared.is_none() {
            self.shared = Some(PerQueue::from_fn(|queue| {
                self.first_shared_scale(layout, queue)
            }));
        }
        Queue::BOTH.into_iter().try_for_each(|queue| {
            let needed = self.committed(layout, queue, Scale::SMALLEST);
            if needed <= self.granted[queue].into() {
                Ok(())
            } else {
                Err((queue, needed))
            }
        })
    }

    /// Shared classes serve every peer, so they are cut only to leave the peers half the queue.
    fn first_shared_scale(&self, layout: &Layout, queue: Queue) -> Scale {
        let granted = u64::from(self.granted[queue]);
        let for_all = |scale| layout.share(queue, scale).saturating_mul(self.waiting());
        let for_peers = for_all(Scale::FULL)
            .min(granted / 2)
            .max(for_all(Scale::SMALLEST));
        layout.scale_to_fit(Part::Shared, queue, granted.saturating_sub(for_peers))
    }

    /// The left side of the inequality, with shares of `scale` for the peers that have none.
    fn committed(&self, layout: &Layout, queue: Queue, scale: Scale) -> u64 {
        let promised = layout.share(queue, scale).saturating_mul(self.waiting());
        promised.saturating_add(self.shared_entries(layout, queue) + self.held[queue])
    }

    fn shared_entries(&self, layout: &Layout, queue: Queue) -> u64 {
        layout.entries(Part::Shared, queue, self.shared_scales()[queue])
    }

    pub(super) fn take(&mut self, layout: &Layout) -> Option<Share> {
        self.shared?;
        // Beyond one share a peer, as when both ends connect at once, only spare room is used.
        let counted = self.waiting() > 0;
        let mut after = *self;
        after.connected += u64::from(counted);
        after.shares += 1;
        let (mut scales, mut entries) = (PerQueue::default(), PerQueue::default());
        for queue in Queue::BOTH {
            let granted = u64::from(self.granted[queue]);
            let free = granted.checked_sub(after.committed(layout, queue, Scale::SMALLEST))?;
            let scale = layout.scale_to_fit(Part::Peer, queue, self.fair(layout, queue).min(free));
            let taken = layout.share(queue, scale);
            after.held[queue] += taken;
            let in_use = self.shared_entries(layout, queue) + after.held[queue];
            if taken > free || in_use + self.late[queue].entries > granted {
                return None;
            }
            (scales[queue], entries[queue]) = (scale, taken as u32);
        }
        *self = after;
        let per_peer =
            (0..layout.classes().len()).filter(|&class| !layout.classes()[class].is_shared());
        let sends = per_peer
            .map(|class| layout.window(class, scales).sends)
            .sum();
        Some(Share {
            scales,
            entries,
            sends,
            counted,
        })
    }

    /// A peer's equal part. A queue that is too small keeps an eighth back for peers added later.
    fn fair(&self, layout: &Layout, queue: Queue) -> u64 {
        let room = u64::from(self.granted[queue]) - self.shared_entries(layout, queue);
        let equal = room / self.peers().max(1);
        let full = layout.share(queue, Scale::FULL);
        if equal >= full {
            full
        } else {
            equal - equal / 8
        }
    }

    pub(super) fn remove_peer(&mut self, share: Option<&mut Share>) {
        if share.is_some_and(|share| std::mem::take(&mut share.counted)) {
            self.connected -= 1;
        }
        self.peers = self.peers.saturating_sub(1);
    }

    pub(super) fn give_back(&mut self, share: Share) {
        self.connected -= u64::from(share.counted);
        self.shares -= 1;
        for queue in Queue::BOTH {
            let entries = u64::from(share.entries[queue]);
            self.held[queue] -= entries;
            self.late[queue].entries += entries;
            self.late[queue].within = self.granted[queue] as usize;
        }
    }

    #[inline]
    pub(super) fn polled(&mut self, queue: Queue, count: usize, emptied: bool) {
        let late = &mut self.late[queue];
        if late.entries > 0 {
            late.within = late.within.saturating_sub(count);
            if emptied || late.within == 0 {
                late.entries = 0;
            }
        }
    }
}
