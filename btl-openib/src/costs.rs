//! The completion queues and the locked memory that a number of connected peers lead to.

use btl::params::{Params, parse_size};

use crate::footprint::Footprint;
use crate::params::Config;
use crate::sizing::{Layout, PerQueue, Queue, Scale};
use crate::verbs::DeviceLimits;

/// What is pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pinned {
    pub(crate) total: u64,
    /// The part that is the node's pool.
    pub(crate) pool: u64,
}

/// How peers fare under a locked-memory limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    Full,
    /// With fewer buffers or without the pool.
    Reduced,
    Impossible,
}

pub(crate) struct Costs {
    pub(crate) layout: Layout,
    pub(crate) limits: DeviceLimits,
    footprint: Footprint,
    fits_to_limit: bool,
    pool: u64,
}

impl Costs {
    pub(crate) fn new(params: &Params, limits: DeviceLimits) -> Self {
        let config = Config::new(params);
        let layout = config.layout_on(&limits);
        let pool = params.iter().find(|entry| entry.name() == "btl.pool_size");
        let pool = pool.and_then(|entry| parse_size(entry.value()).ok());
        Self {
            footprint: Footprint::new(&config, layout.clone(), limits.driver),
            layout,
            limits,
            fits_to_limit: config.fits_to_limit,
            pool: pool.map_or(0, |size| size as u64),
        }
    }

    pub(crate) fn largest_cq(&self) -> u64 {
        self.limits.driver.largest_cq(self.limits.max_cqe).into()
    }

    /// The pairs of completion queues if the peers join and connect one at a time, and what they pin.
    pub(crate) fn cq_pairs(&self, peers: u64) -> (u64, u64) {
        let (driver, largest) = (self.limits.driver, self.largest_cq());
        let first = self.layout.asked(match driver.survives_refused_resize() {
            true => peers,
            false => 1,
        });
        let mut sizes = PerQueue::from_fn(|queue| first[queue].min(largest));
        let (mut left, mut pairs, mut bytes) = (peers, 0, 0u64);
        while left > 0 {
            let next = PerQueue::from_fn(|queue| (2 * sizes[queue]).min(largest));
            let holds = self.layout.peers_within(sizes).max(1);
            let alike = if next == sizes {
                left.div_ceil(holds)
            } else {
                1
            };
            let [hp, lp] = Queue::BOTH.map(|queue| driver.cq_bytes(sizes[queue] as u32));
            pairs += alike;
            bytes = bytes.saturating_add((hp + lp).saturating_mul(alike));
            left = left.saturating_sub(holds.saturating_mul(alike));
            sizes = next;
        }
        (pairs, bytes)
    }

    /// What one more connected peer pins, with its completion entries before the driver rounds them.
    pub(crate) fn per_peer(&self) -> u64 {
        let entries = self.layout.entries_per_peer() * self.limits.driver.cq_entry_bytes();
        self.footprint.connection(Scale::FULL) + entries
    }

    pub(crate) fn pinned(&self, peers: u64, limit: Option<u64>) -> (Pinned, Fit) {
        if peers == 0 {
            return (Pinned::default(), Fit::Full);
        }
        let (limit, queues) = (limit.unwrap_or(u64::MAX), self.cq_pairs(peers).1);
        let (mut shared, mut own) = (Scale::FULL, Scale::FULL);
        if self.fits_to_limit && limit < u64::MAX {
            let lockable = limit.saturating_sub(queues);
            shared = self.footprint.fit_shared(lockable);
            let lockable = lockable.saturating_sub(self.footprint.shared(shared));
            own = self.footprint.fit_connection(lockable, peers);
        }
        let buffers = (self.footprint.connection(own).saturating_mul(peers))
            .saturating_add(self.footprint.shared(shared))
            .saturating_add(queues);
        let has_pool = buffers.saturating_add(self.pool) <= limit;
        let pool = if has_pool { self.pool } else { 0 };
        let fit = match has_pool && shared.min(own) == Scale::FULL {
            true => Fit::Full,
            false if buffers <= limit => Fit::Reduced,
            false => Fit::Impossible,
        };
        let total = buffers.saturating_add(pool);
        (Pinned { total, pool }, fit)
    }

    /// How many peers can be connected under a limit, with fewer buffers if need be.
    pub(crate) fn peers_within(&self, limit: u64) -> u64 {
        let fits = |peers| self.pinned(peers, Some(limit)).1 != Fit::Impossible;
        let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
        bits.fold(
            0,
            |best, bit| if fits(best | bit) { best | bit } else { best },
        )
    }
}
