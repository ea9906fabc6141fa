//! The IP configuration behind a RoCE port.

use std::net::IpAddr;

pub use ipnet::IpNet;

/// A network interface that gives a port some of its GIDs: its own, a VLAN or a bond.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IpInterface {
    /// Its entries in the port's GID table.
    pub gid_indices: Vec<u8>,
    /// Its addresses, each with the length of its subnet's prefix.
    pub addresses: Vec<IpNet>,
    /// The unicast routes that leave through it, from every routing table.
    pub routes: Vec<IpRoute>,
}

/// One next hop of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpRoute {
    /// The addresses that it leads to.
    pub destination: IpNet,
    /// The router, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// The source address that it prefers.
    pub source: Option<IpAddr>,
}
