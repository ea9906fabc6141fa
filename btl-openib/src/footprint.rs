//! What the transport pins, and how it is cut down to a locked-memory limit.

use crate::params::Config;
use crate::protocol::packet::stride;
use crate::protocol::ring;
use crate::receive_queues::Class;
use crate::sizing::{FEWEST_SENDS, Layout, Scale};
use crate::verbs::{Driver, QpCaps, pages};

const CLASS_DEPTH: u32 = 128;
const BULK_DEPTH: u32 = 64;
/// Inline data for all but the first class. It fits the smallest send entry of most drivers.
const SHORT_INLINE: u32 = 56;
/// A limit leaves a class this many shared buffers of each kind.
const FEWEST_BUFFERS: u32 = 4;

/// The buffers that a device's peers share in one class.
pub(crate) struct SharedCounts {
    pub(crate) sends: u32,
    /// `None` in a per-peer class.
    pub(crate) receives: Option<u32>,
}

impl SharedCounts {
    pub(crate) fn new(class: &Class, scale: Scale) -> Self {
        let scaled = |count: u32| scale.of(count).max(count.min(FEWEST_BUFFERS));
        Self {
            sends: scaled(((2 << 20) / stride(class.size)).clamp(8, 256) as u32),
            receives: class.is_shared().then(|| scaled(class.buffers)),
        }
    }
}

/// The sizes that follow from the settings and a device's driver.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    layout: Layout,
    driver: Driver,
    ring_slots: u32,
    send_ring_size: u64,
    /// The most inline data that the device has not refused.
    pub(crate) inline: u32,
}

impl Footprint {
    pub(crate) fn new(config: &Config, layout: Layout, driver: Driver) -> Self {
        Self {
            layout,
            driver,
            ring_slots: config.ring_slots,
            send_ring_size: config.send_ring_size,
            inline: config.max_inline,
        }
    }

    /// The queue pair of a class, for a connection with `entries` send entries.
    pub(crate) fn class_qp(&self, class: usize, entries: u32, receives: u32) -> QpCaps {
        let (inline, ring) = match class {
            0 => (self.inline, self.send_ring_size.saturating_mul(2)),
            _ => (self.inline.min(SHORT_INLINE), self.send_ring_size),
        };
        self.caps(entries.min(CLASS_DEPTH), receives, inline, ring)
    }

    /// The queue pair of a rail.
    pub(crate) fn bulk(&self, entries: u32) -> QpCaps {
        let (depth, receives) = (
            (entries / 2).clamp(1, BULK_DEPTH),
            self.driver.fewest_receives(),
        );
        self.caps(
            depth,
            receives,
            self.inline.min(SHORT_INLINE),
            self.send_ring_size,
        )
    }

    /// The deepest send queue, up to `most` requests, that fits in `ring` bytes or in the driver's
    /// smallest allocation.
    fn caps(&self, most: u32, recv_depth: u32, inline: u32, ring: u64) -> QpCaps {
        let bytes = |depth| self.driver.send_ring_bytes(depth, inline);
        let ring = ring.max(bytes(4));
        QpCaps {
            send_depth: (1..=most).rfind(|&it| bytes(it) <= ring).unwrap_or(1),
            recv_depth,
            inline,
        }
    }

    /// Pinned from the first peer on, without the completion queues and the node's pool.
    pub(crate) fn shared(&self, scale: Scale) -> u64 {
        let class = |class: &Class| {
            let counts = SharedCounts::new(class, scale);
            let receives = |count| buffers(class, count) + self.driver.srq_bytes(count);
            buffers(class, counts.sends) + counts.receives.map_or(0, receives)
        };
        self.layout.classes().iter().map(class).sum()
    }

    /// Pinned for a connection on one rail, without its completion entries.
    pub(crate) fn connection(&self, scale: Scale) -> u64 {
        let classes = self.layout.classes().iter().enumerate();
        let windows = classes.map(|(at, class)| (at, class, self.layout.window_at(at, scale)));
        let sends = |shared| -> u32 {
            let alike = windows.clone().filter(|it| it.1.is_shared() == shared);
            alike.map(|(_, _, window)| window.sends).sum()
        };
        let entries = Some(sends(false)).filter(|&own| own > 0);
        let entries = entries.unwrap_or_else(|| FEWEST_SENDS + sends(true));
        let mut bytes = pages(ring::size(self.ring_slots) as u64);
        for (index, class, window) in windows.clone() {
            let receives = (window.buffers + window.reserve) * u32::from(!class.is_shared());
            bytes += buffers(class, receives);
            bytes += self
                .driver
                .qp_bytes(self.class_qp(index, entries, receives));
        }
        bytes + self.driver.qp_bytes(self.bulk(entries))
    }

    /// The shared buffers take at most half of what can still be pinned.
    pub(crate) fn fit_shared(&self, lockable: u64) -> Scale {
        Scale::largest(|scale| self.shared(scale) <= lockable / 2)
    }

    /// The peers that have yet to connect take equal parts of three quarters of it.
    pub(crate) fn fit_connection(&self, lockable: u64, unconnected: u64) -> Scale {
        Scale::largest(|scale| self.connection(scale) <= lockable / 4 * 3 / unconnected.max(1))
    }
}

fn buffers(class: &Class, count: u32) -> u64 {
    pages(stride(class.size) as u64 * u64::from(count))
}
