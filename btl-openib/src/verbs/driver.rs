//! What no query tells about a device: how its driver sizes queues, and what it cannot do.
//!
//! Read in the providers of rdma-core 65 and in Linux 6.1 and 6.12; none of it was run. Where
//! versions differ, the figures are those of the one that pins more.

use super::QpCaps;

/// The driver of an RDMA device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Driver {
    /// NVIDIA ConnectX-4 and later.
    Mlx5,
    /// Intel E810.
    Irdma,
    /// Broadcom Thor.
    BnxtRe,
    /// Soft-RoCE, whose queues are not pinned, or a driver of which nothing is known.
    Other,
}

/// Bytes, rounded up to whole pages as the kernel counts them.
pub(crate) fn pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(rustix::param::page_size() as u64)
}

fn power_of_two(count: impl Into<u64>) -> u64 {
    count.into().next_power_of_two()
}

impl Driver {
    /// From the kernel driver of the device's parent, and its vendor. mlx4 has mlx5's vendor.
    pub(crate) fn identify(parent: &str, vendor: u32) -> Self {
        match vendor {
            // Soft-RoCE.
            0xff_ffff => Self::Other,
            _ if parent.starts_with("mlx5_core") => Self::Mlx5,
            0x8086 => Self::Irdma,
            0x14e4 => Self::BnxtRe,
            _ => Self::Other,
        }
    }

    /// bnxt_re unmaps a live completion queue when the kernel refuses to resize it.
    pub(crate) fn survives_refused_resize(self) -> bool {
        self != Self::BnxtRe
    }

    /// The completions that a queue holds, given the size asked and `cq->cqe`.
    ///
    /// bnxt_re returns slots to the device half a ring at a time, and makes up for that by doubling
    /// the ring.
    pub(crate) fn usable_entries(self, asked: u32, reported: u32) -> u32 {
        match self {
            Self::BnxtRe => asked.max(reported / 2),
            _ => reported,
        }
    }

    /// The most entries to ask for. bnxt_re leaves a larger ring undoubled.
    pub(crate) fn largest_cq(self, max_cqe: u32) -> u32 {
        match self {
            Self::BnxtRe => max_cqe.saturating_sub(1) / 2,
            _ => max_cqe,
        }
    }

    /// The receives to ask for in a queue pair that takes none. Not every driver accepts 0, and one
    /// costs mlx5 a page.
    pub(crate) fn fewest_receives(self) -> u32 {
        u32::from(self != Self::Mlx5)
    }

    /// Pinned for a completion queue that is asked to hold `entries`.
    pub(crate) fn cq_bytes(self, entries: u32) -> u64 {
        let entries = u64::from(entries);
        match self {
            Self::Mlx5 => pages(64 * power_of_two(entries + 1)),
            Self::Irdma => pages(64 * (entries + 1)) + pages(1),
            Self::BnxtRe => pages(32 * power_of_two(2 * entries + 1)),
            Self::Other => 0,
        }
    }

    /// What a completion entry adds to that, before rounding.
    pub(crate) fn cq_entry_bytes(self) -> u64 {
        if self == Self::Other { 0 } else { 64 }
    }

    /// Pinned for a shared receive queue.
    pub(crate) fn srq_bytes(self, depth: u32) -> u64 {
        match self {
            Self::Mlx5 => pages(32 * power_of_two(2 * depth + 1)),
            Self::Irdma => pages(32 * power_of_two(depth + 1)) + pages(1),
            Self::BnxtRe => pages(128 * power_of_two(depth + 1)),
            Self::Other => 0,
        }
    }

    /// The size of a queue pair's send ring.
    pub(crate) fn send_ring_bytes(self, depth: u32, inline: u32) -> u64 {
        let (depth, inline) = (u64::from(depth), u64::from(inline));
        match self {
            // Each entry has room for the longest request, which binds a memory window.
            Self::Mlx5 => power_of_two(depth * (192 + inline + 4).next_multiple_of(64)),
            Self::Irdma => 32 * power_of_two(depth * if inline < 40 { 2 } else { 4 } + 258),
            Self::BnxtRe => 144 * power_of_two(depth + 129),
            Self::Other => 0,
        }
    }

    /// Pinned for a queue pair. With a shared receive queue, its `recv_depth` is 0.
    pub(crate) fn qp_bytes(self, caps: QpCaps) -> u64 {
        let sends = self.send_ring_bytes(caps.send_depth, caps.inline);
        match (self, caps.recv_depth) {
            (Self::Mlx5 | Self::BnxtRe, 0) => pages(sends),
            (Self::Mlx5, depth) => pages(sends + 16 * power_of_two(depth)),
            (Self::Irdma, depth) => pages(sends) + pages(32 * power_of_two(depth + 1)) + pages(1),
            (Self::BnxtRe, depth) => pages(sends) + pages(128 * power_of_two(depth + 1)),
            (Self::Other, _) => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Driver::*;
    use super::*;

    /// The values were worked out from the providers' source, for pages of 4 KiB.
    #[test]
    fn rings_have_the_sizes_that_the_providers_give_them() {
        let kib = |bytes: [u64; 3]| bytes.map(|kib| pages(kib << 10));
        let each = |bytes: &dyn Fn(Driver) -> u64| [Mlx5, Irdma, BnxtRe].map(bytes);
        for (send_depth, recv_depth, inline, expected) in [
            (16, 136, 256, [12, 28, 68]),
            (16, 0, 56, [4, 24, 36]),
            (16, 1, 56, [8, 24, 40]),
            (128, 136, 256, [68, 44, 104]),
        ] {
            let caps = QpCaps {
                send_depth,
                recv_depth,
                inline,
            };
            assert_eq!(each(&|it| it.qp_bytes(caps)), kib(expected), "{caps:?}");
        }
        assert_eq!(each(&|it| it.cq_bytes(1000)), kib([64, 68, 64]));
        assert_eq!(each(&|it| it.cq_bytes(17152)), kib([2048, 1080, 2048]));
        assert_eq!(each(&|it| it.srq_bytes(512)), kib([64, 36, 128]));
    }

    #[test]
    fn drivers_are_told_apart() {
        for (parent, vendor, expected) in [
            ("mlx5_core", 0x02c9, Mlx5),
            ("mlx5_core.sf", 0x119f, Mlx5),
            ("mlx4_core", 0x02c9, Other),
            ("ice", 0x8086, Irdma),
            ("bnxt_en", 0x14e4, BnxtRe),
        ] {
            assert_eq!(Driver::identify(parent, vendor), expected);
        }
        // Soft-RoCE's parent may be an adapter of any make.
        assert_eq!(Driver::identify("mlx5_core", 0xff_ffff), Other);
    }
}
