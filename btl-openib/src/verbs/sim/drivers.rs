//! Devices that pose as real ones, with the limits and habits that their drivers' source shows.

use super::{Network, Profile, SharedFlush};
use crate::verbs::{DeviceLimits, Driver};

impl Profile {
    fn of(driver: Driver, network: Network) -> Self {
        Self {
            limits: DeviceLimits::usual(driver),
            discards_completions: true,
            writes_in_order: false,
            ..Self::new(network)
        }
    }

    /// A ConnectX adapter on InfiniBand.
    pub fn mlx5() -> Self {
        Self {
            rounds_cq_sizes: true,
            max_inline: 828,
            writes_in_order: true,
            ..Self::of(Driver::Mlx5, Network::InfiniBand)
        }
    }

    /// An Intel E810. Its kernel driver checks twice the size of a completion queue.
    pub fn irdma() -> Self {
        Self {
            cq_ceiling: Some(((1 << 19) - 2, libc::EINVAL)),
            max_inline: 101,
            ..Self::of(Driver::Irdma, Network::RoceV2)
        }
    }

    /// A Broadcom Thor under Linux 6.1, which refuses every resize.
    pub fn bnxt_re() -> Self {
        Self {
            rounds_cq_sizes: true,
            doubles_cq_sizes: true,
            resize_breaks_cq: true,
            max_inline: 96,
            shared_flush: SharedFlush::Unreported,
            ..Self::of(Driver::BnxtRe, Network::RoceV1AndV2)
        }
    }
}
