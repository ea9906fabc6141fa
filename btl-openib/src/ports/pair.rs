//! A rail to one peer.

use std::net::IpAddr;

use super::address::PortAddress;
use super::listing::listing;
use super::matching::{Match, match_ports};
use super::port::Port;
use crate::verbs::{Gid, GidEntry, GidKind, GlobalRoute, Lid, Mtu, Path, Pkey};

/// What IP stacks use, and ample for InfiniBand.
const HOP_LIMIT: u8 = 64;

/// The remedy for an error that describes a [`PortPair`].
pub const PATH_SETTINGS: &str =
    "openib.if_include, openib.if_exclude, openib.gid_index and openib.pkey change the choice";

/// A local port and a peer's, with the GIDs and the partition that join them.
///
/// Methods that take a [`Port`] want the one at [`PortPair::local`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortPair {
    local: u8,
    remote: u8,
    /// A position in [`Port::gids`].
    gid: u16,
    /// A position in [`Port::partitions`].
    partition: u8,
    remote_gid: Gid,
    remote_lid: Lid,
    remote_pkey: Pkey,
    mtu: Mtu,
    needs_global_route: bool,
}

/// No port of this node can talk to any of a peer's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "no port here ({local}) can reach one of the peer's ({remote}); two ports need one protocol, \
     one subnet or with RoCE v2 a route each way, and a partition in which one is a full member; \
     {PATH_SETTINGS}"
)]
pub struct Mismatch {
    local: String,
    remote: String,
}

/// Joins this node's ports to a peer's, one to one and best first.
///
/// The peer gets the same pairs in the same order.
pub fn pair<'a>(
    local: impl IntoIterator<Item = &'a Port>,
    remote: &[PortAddress],
) -> Result<Vec<PortPair>, Mismatch> {
    let local: Vec<_> = local.into_iter().collect();
    let ours: Vec<_> = local.iter().map(|port| &port.address).collect();
    let matches = match_ports(&ours, &remote.iter().collect::<Vec<_>>());
    let pairs = (matches.iter()).filter_map(|it| PortPair::new(it, &local, remote));
    let pairs: Vec<_> = pairs.collect();
    if pairs.is_empty() {
        let named = |port: &&Port| format!("{}: {}", port.name, port.describe_address());
        return Err(Mismatch {
            local: listing(local.iter().map(named)),
            remote: listing(remote.iter().map(|port| port.describe(|_| String::new()))),
        });
    }
    Ok(pairs)
}

impl PortPair {
    fn new(found: &Match, local: &[&Port], remote: &[PortAddress]) -> Option<Self> {
        let [near, far] = found.ends;
        let (ours, theirs) = (local[near.port as usize], &remote[far.port as usize]);
        let gid = ours.address.gids[near.gid as usize].gid;
        let mut entries = ours.gids.iter();
        Some(Self {
            local: near.port,
            remote: far.port,
            gid: entries.position(|it| (it.gid, it.kind) == (gid, found.kind))? as u16,
            partition: near.pkey,
            remote_gid: theirs.gids[far.gid as usize].gid,
            remote_lid: theirs.lid,
            remote_pkey: theirs.pkeys[far.pkey as usize],
            mtu: ours.address.mtu.min(theirs.mtu),
            needs_global_route: ours.address.needs_global_route || theirs.needs_global_route,
        })
    }

    /// The position of the local port among this node's.
    pub fn local(&self) -> usize {
        self.local.into()
    }

    /// The position of the peer's port in its address.
    pub fn remote(&self) -> usize {
        self.remote.into()
    }

    /// The most payload in a packet, as both ports have it.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The local GID.
    pub fn gid(&self, port: &Port) -> GidEntry {
        port.gids[usize::from(self.gid)]
    }

    /// The partition, by its index in the local port's table.
    pub fn pkey_index(&self, port: &Port) -> u16 {
        port.partitions[usize::from(self.partition)].index
    }

    /// The local address for rdma_cm: that of the RoCE GID, or of the partition's IPoIB interface.
    pub fn ip(&self, port: &Port) -> Option<IpAddr> {
        port.ip_of(self.gid(port), port.partitions[usize::from(self.partition)])
    }

    /// The way to the peer. `traffic_class` is the user's, which wins over the port's.
    pub fn path(&self, port: &Port, service_level: u8, traffic_class: Option<u8>) -> Path {
        Path {
            port: port.number,
            lid: self.remote_lid,
            global: self.needs_global_route.then(|| GlobalRoute {
                gid: self.remote_gid,
                source_index: self.gid(port).index,
                hop_limit: HOP_LIMIT,
                traffic_class: traffic_class.or(port.traffic_class).unwrap_or(0),
                flow_label: 0,
            }),
            service_level,
            mtu: self.mtu,
        }
    }

    /// Both ends, starting with the local port's name. An error should add [`PATH_SETTINGS`].
    pub fn describe(&self, port: &Port) -> String {
        let GidEntry { index, gid, kind } = self.gid(port);
        let end = |gid: Gid, Lid(lid), pkey: Pkey| match kind {
            GidKind::InfiniBand => format!("{gid}, LID {lid}, pkey {pkey}"),
            _ => format!("{}, pkey {pkey}", gid.ip()),
        };
        let pkey = port.partitions[usize::from(self.partition)].key;
        format!(
            "{} (GID index {index}, {kind} {}) to the peer's port ({})",
            port.name,
            end(gid, port.info.lid, pkey),
            end(self.remote_gid, self.remote_lid, self.remote_pkey),
        )
    }
}
