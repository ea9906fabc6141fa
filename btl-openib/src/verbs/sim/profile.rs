//! What a simulated device poses as.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::verbs::*;

/// A simulated device. Start from a constructor and change what the test is about.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Its name, unique on its host.
    pub name: String,
    /// What it reports and enforces. The port count is taken from `ports`.
    pub limits: DeviceLimits,
    /// Its ports.
    pub ports: Vec<PortProfile>,
    /// Whether completion queue sizes are rounded up to one less than a power of two.
    pub rounds_cq_sizes: bool,
    /// Whether a completion queue reports twice what it holds.
    pub doubles_cq_sizes: bool,
    /// Whether a resize is refused, and leaves the queue broken.
    pub resize_breaks_cq: bool,
    /// Whether destroying a queue pair removes its completions.
    pub discards_completions: bool,
    /// Whether a write, though acknowledged, reaches memory only before the device's next read,
    /// atomic or receive.
    pub lands_writes_late: bool,
    /// A size below `max_cqe` above which completion queues are refused, and with which code.
    pub cq_ceiling: Option<(u32, i32)>,
    /// The most inline data it accepts.
    pub max_inline: u32,
    /// Bytes that can be pinned at once, in registrations and the driver's rings.
    pub locked_memory: u64,
    /// What [`Verbs::writes_in_order`] answers of a queue pair that is ready to send.
    pub writes_in_order: bool,
    /// Whether a retry count of 7 means without end, as on soft-RoCE.
    pub endless_retry: bool,
    /// How a queue pair lets go of its shared receive queue.
    pub shared_flush: SharedFlush,
    /// The cores nearest to it.
    pub near_cores: Vec<usize>,
}

/// What follows when a queue pair with a shared receive queue enters the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedFlush {
    /// [`AsyncEvent::LastReceiveReached`].
    AtOnce,
    /// It turns out to have begun a receive. That is flushed, and the event raised, only after a
    /// look for events has found none. Destroying the queue pair before then loses the buffer.
    Late,
    /// No event, and a receive that it had begun is never completed.
    Unreported,
}

/// A port of a simulated device.
#[derive(Clone, Debug)]
pub struct PortProfile {
    /// The network it is on.
    pub network: Network,
    /// Its state at the start.
    pub state: PortState,
    /// Its partition table.
    pub pkeys: Vec<Pkey>,
    /// Its packet size.
    pub mtu: Mtu,
    /// Bytes in one work request.
    pub max_message: u32,
    /// Its nominal rate.
    pub megabits: u32,
    /// Its IP addresses. With none, it gets one in a subnet that all such ports share.
    pub addresses: Vec<IpNet>,
    /// The routes that it reports. The fabric delivers packets whatever they say.
    pub routes: Vec<IpRoute>,
    /// The IPoIB addresses of partitions other than the first.
    pub ipoib_children: Vec<(Pkey, IpAddr)>,
    /// The traffic class that is configured for it.
    pub traffic_class: Option<u8>,
}

/// The network of a simulated port. On Ethernet, link-local GIDs and RoCE v1 come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// InfiniBand, all in one subnet.
    InfiniBand,
    /// RoCE v1 only.
    RoceV1,
    /// RoCE v2 only.
    RoceV2,
    /// Each address with both versions.
    RoceV1AndV2,
}

impl Profile {
    /// An adapter with one active port and roomy limits.
    pub fn new(network: Network) -> Self {
        Self {
            name: "sim0".to_owned(),
            limits: DeviceLimits::usual(Driver::Other),
            ports: vec![PortProfile::new(network)],
            rounds_cq_sizes: false,
            doubles_cq_sizes: false,
            resize_breaks_cq: false,
            discards_completions: false,
            lands_writes_late: false,
            cq_ceiling: None,
            max_inline: 220,
            locked_memory: u64::MAX,
            writes_in_order: true,
            endless_retry: false,
            shared_flush: SharedFlush::AtOnce,
            near_cores: Vec::new(),
        }
    }

    /// An InfiniBand adapter.
    pub fn infiniband() -> Self {
        Self::new(Network::InfiniBand)
    }

    /// A device with the limits and habits of soft-RoCE.
    pub fn soft_roce() -> Self {
        let mut profile = Self::new(Network::RoceV2);
        profile.limits.max_cqe = 32767;
        profile.limits.max_qp_wr = 1 << 14;
        profile.limits.max_srq_wr = 1 << 14;
        profile.ports[0].max_message = 8 << 20;
        Self {
            rounds_cq_sizes: true,
            max_inline: 512,
            writes_in_order: false,
            endless_retry: true,
            ..profile
        }
    }

    pub(super) fn grant_cq(&self, entries: u32) -> std::result::Result<u32, i32> {
        match self.cq_ceiling {
            _ if entries == 0 || entries > self.limits.max_cqe => Err(libc::EINVAL),
            Some((ceiling, code)) if entries > ceiling => Err(code),
            _ if self.rounds_cq_sizes => Ok((entries + 1).next_power_of_two() - 1),
            _ => Ok(entries),
        }
    }
}

impl PortProfile {
    /// An active port in the default partition.
    pub fn new(network: Network) -> Self {
        Self {
            network,
            state: PortState::Active,
            pkeys: vec![Pkey(0xffff)],
            mtu: Mtu::B4096,
            max_message: 1 << 30,
            megabits: 100_000,
            addresses: Vec::new(),
            routes: Vec::new(),
            ipoib_children: Vec::new(),
            traffic_class: None,
        }
    }

    pub(super) fn link_layer(&self) -> LinkLayer {
        match self.network {
            Network::InfiniBand => LinkLayer::InfiniBand,
            _ => LinkLayer::Ethernet,
        }
    }

    /// The IP addresses of the fabric's port number `serial`.
    pub(super) fn subnets(&self, serial: u32) -> Vec<IpNet> {
        match self.addresses.is_empty() {
            true => vec![IpNet::new_assert(ip(serial), 9)],
            false => self.addresses.clone(),
        }
    }

    /// The GID table of the fabric's port number `serial`.
    pub(super) fn gids(&self, serial: u32) -> Vec<GidEntry> {
        let link_local = Gid(Ipv6Addr::from(0xfe80 << 112 | 2 << 56 | u128::from(serial)).octets());
        let ips = self.subnets(serial).into_iter().map(|it| it.addr().into());
        let ethernet: Vec<Gid> = [link_local].into_iter().chain(ips).collect();
        let (addresses, kinds): (&[Gid], &[GidKind]) = match self.network {
            Network::InfiniBand => (&[link_local], &[GidKind::InfiniBand]),
            Network::RoceV1 => (&ethernet, &[GidKind::RoceV1]),
            Network::RoceV2 => (&ethernet, &[GidKind::RoceV2]),
            Network::RoceV1AndV2 => (&ethernet, &[GidKind::RoceV1, GidKind::RoceV2]),
        };
        let pairs = addresses
            .iter()
            .flat_map(|&gid| kinds.iter().map(move |&kind| (gid, kind)));
        pairs
            .zip(0..=u8::MAX)
            .map(|((gid, kind), index)| GidEntry { index, gid, kind })
            .collect()
    }
}

/// Loopback addresses, so that one handed to a real socket by mistake stays on this machine.
fn ip(serial: u32) -> IpAddr {
    Ipv4Addr::from(0x7f80_0000 + serial).into()
}
