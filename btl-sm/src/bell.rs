//! A node's bell: one shared cache line that stands in for all the rings it is not polling.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::ring::order;
use crate::segment::Segment;

/// A bit for each group of peers, set by a peer that wants attention.
const RUNG: usize = 0;
/// Set while the node sleeps, so that ringing must be followed by a system call.
const ASLEEP: usize = 8;

/// The node's own side.
pub(crate) struct Bell {
    page: Segment,
    asleep: bool,
}

impl Bell {
    pub(crate) const LEN: usize = 16;
    pub(crate) const GROUPS: usize = 64;

    pub(crate) fn new(page: Segment) -> Self {
        Self {
            page,
            asleep: false,
        }
    }

    /// The groups that have rung since the last call. The node is awake from here on.
    #[inline]
    pub(crate) fn take(&mut self) -> u64 {
        if self.asleep {
            self.asleep = false;
            self.page.word(ASLEEP).store(0, Relaxed);
        }
        let rung = self.page.word(RUNG);
        if rung.load(Relaxed) == 0 {
            0
        } else {
            rung.swap(0, Acquire)
        }
    }

    /// Says that the node is about to sleep, and answers whether it may. It includes an [`order`].
    pub(crate) fn fall_asleep(&mut self) -> bool {
        self.asleep = true;
        self.page.word(ASLEEP).store(1, Relaxed);
        order();
        self.page.word(RUNG).load(Relaxed) == 0
    }
}

/// A peer's side.
pub(crate) struct PeerBell {
    page: Segment,
    bit: u64,
}

impl PeerBell {
    pub(crate) fn new(page: Segment, group: u8) -> Self {
        Self {
            page,
            bit: 1 << (usize::from(group) % Bell::GROUPS),
        }
    }

    /// Rings, and answers whether the node sleeps and must be woken.
    ///
    /// The flag is left for the node to clear. A peer that cleared it and then died or stalled
    /// before its system call would keep every other peer from waking the node.
    pub(crate) fn ring(&self) -> bool {
        self.page.word(RUNG).fetch_or(self.bit, Release);
        order();
        self.page.word(ASLEEP).load(Relaxed) != 0
    }
}
