//! A usable port, and the GIDs and partitions that it offers to peers.

use std::net::IpAddr;

use super::address::{GidAddress, PortAddress, Protocols};
use super::filter::{PortFilter, PortPattern};
use super::listing::listing;
use super::routes::Routes;
use super::{Device, Unusable};
use crate::verbs::{
    Gid, GidEntry, GidKind, IpInterface, LinkLayer, Pkey, PortInfo, PortNumber, PortState, Verbs,
};

/// A chosen port.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its device, as an index into [`Chosen::devices`](super::Chosen::devices).
    pub device: usize,
    /// Its number on that device.
    pub number: PortNumber,
    /// Such as `mlx5_0:1`.
    pub name: PortPattern,
    /// Its state when it was chosen.
    pub info: PortInfo,
    /// The entries of its GID table that may be used, best first; at least one.
    pub gids: Vec<GidEntry>,
    /// The partitions that may be used, best first; at least one.
    pub partitions: Vec<Partition>,
    /// The RoCE traffic class that the system has configured for it.
    pub traffic_class: Option<u8>,
    /// What peers are told: all of `gids` and `partitions`, or as many as fit.
    pub address: PortAddress,
}

/// An entry of a port's partition table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Its position in the table.
    pub index: u16,
    /// The key.
    pub key: Pkey,
    /// The address of its IP-over-InfiniBand interface.
    pub ipoib: Option<IpAddr>,
}

impl Port {
    pub(super) fn examine<V: Verbs>(
        verbs: &V,
        filter: &PortFilter,
        device: &Device<V>,
        index: usize,
        number: PortNumber,
    ) -> Result<Self, Unusable> {
        if !filter.allows(&device.info.name, Some(number)) {
            return Err(Unusable::Excluded);
        }
        let context = &device.context;
        let info = verbs.query_port(context, number)?;
        if info.state != PortState::Active {
            return Err(Unusable::Inactive(info.state));
        }
        let gids = usable_gids(&info, verbs.query_gids(context, number)?, filter.gid_index)?;
        let mut partitions = usable_partitions(&verbs.query_pkeys(context, number)?, filter.pkey)?;
        let (interfaces, traffic_class) = match info.link_layer {
            LinkLayer::Ethernet => (
                verbs.ip_interfaces(context, number, &gids),
                verbs.traffic_class(context, number),
            ),
            LinkLayer::InfiniBand => {
                for partition in &mut partitions {
                    partition.ipoib = verbs.ipoib_address(gids[0].gid, partition.key);
                }
                partitions.sort_by_key(|partition| partition.ipoib.is_none());
                (Vec::new(), None)
            }
        };
        let with_ipoib = partitions.iter().filter(|it| it.ipoib.is_some()).count();
        let address = PortAddress {
            gids: gid_addresses(&gids, &interfaces),
            lid: info.lid,
            pkeys: partitions.iter().map(|it| it.key).collect(),
            ipoib_pkeys: with_ipoib.try_into().unwrap_or(u8::MAX),
            mtu: info.active_mtu,
            needs_global_route: info.needs_global_route,
            megabits: info.megabits,
        };
        Ok(Self {
            device: index,
            number,
            name: PortPattern {
                device: device.info.name.clone(),
                port: Some(number),
            },
            info,
            gids,
            partitions,
            traffic_class,
            address,
        })
    }

    /// An address at which rdma_cm reaches it, if it has any.
    pub fn ip(&self) -> Option<IpAddr> {
        (self.gids.iter()).find_map(|&gid| self.ip_of(gid, self.partitions[0]))
    }

    pub(super) fn ip_of(&self, entry: GidEntry, partition: Partition) -> Option<IpAddr> {
        match self.info.link_layer {
            LinkLayer::InfiniBand => partition.ipoib,
            // A link-local IPv6 address means nothing to a peer without an interface to go with it.
            LinkLayer::Ethernet => {
                Some(entry.gid.ip()).filter(|ip| ip.is_ipv4() || !entry.gid.is_link_local())
            }
        }
    }

    /// What peers are told, with the index of each GID, and what did not fit.
    pub(super) fn describe_address(&self) -> String {
        let label = |gid: Gid| {
            let entries = self.gids.iter().filter(|entry| entry.gid == gid);
            let indices: Vec<_> = entries.map(|entry| entry.index.to_string()).collect();
            format!("GID index {}, ", indices.join(" and "))
        };
        let text = self.address.describe(label);
        let offered = |entry: &&GidEntry| self.address.gids.iter().any(|it| it.gid == entry.gid);
        let gids = self.gids.len() - self.gids.iter().filter(offered).count();
        match (gids, self.partitions.len() - self.address.pkeys.len()) {
            (0, 0) => text,
            (gids, pkeys) => format!("{text}, no room to offer {gids} GID(s) and {pkeys} pkey(s)"),
        }
    }
}

fn usable_gids(
    port: &PortInfo,
    mut table: Vec<GidEntry>,
    wanted: Option<u8>,
) -> Result<Vec<GidEntry>, Unusable> {
    if let Some(wanted) = wanted {
        let describe =
            |entry: &GidEntry| format!("{} ({}, {})", entry.index, entry.gid.ip(), entry.kind);
        let found = table.iter().find(|entry| entry.index == wanted);
        return found
            .map(|&it| vec![it])
            .ok_or_else(|| Unusable::NoSuchGid {
                wanted,
                table: listing(table.iter().map(describe)),
            });
    }
    match port.link_layer {
        LinkLayer::InfiniBand => table.truncate(1),
        LinkLayer::Ethernet => {
            // Every port has a link-local GID, which would pair it with any other.
            if table.iter().any(|entry| !entry.gid.is_link_local()) {
                table.retain(|entry| !entry.gid.is_link_local());
            }
            table.sort_by_key(|entry| (entry.kind != GidKind::RoceV2, entry.gid.ip().is_ipv6()));
        }
    }
    match table.is_empty() {
        true => Err(Unusable::NoGid),
        false => Ok(table),
    }
}

fn gid_addresses(entries: &[GidEntry], interfaces: &[IpInterface]) -> Vec<GidAddress> {
    let mut addresses: Vec<GidAddress> = Vec::new();
    for entry in entries {
        match addresses.iter_mut().find(|it| it.gid == entry.gid) {
            Some(known) => known.protocols = known.protocols.with(entry.kind),
            None => addresses.push(GidAddress {
                gid: entry.gid,
                protocols: Protocols::default().with(entry.kind),
                routes: match entry.kind {
                    GidKind::InfiniBand => Routes::default(),
                    _ => Routes::of(entry, interfaces),
                },
            }),
        }
    }
    addresses
}

/// Of two keys for one partition, full membership reaches more peers.
fn usable_partitions(table: &[Pkey], wanted: Option<Pkey>) -> Result<Vec<Partition>, Unusable> {
    let filled = || {
        (0..=u16::MAX)
            .zip(table.iter().copied())
            .filter(|(_, key)| key.partition() != 0)
    };
    let mut partitions: Vec<Partition> = Vec::new();
    for (index, key) in filled() {
        let (ipoib, same) = (None, |other: Pkey| other.partition() == key.partition());
        match partitions.iter_mut().find(|it| same(it.key)) {
            None if wanted.is_none_or(same) => partitions.push(Partition { index, key, ipoib }),
            Some(known) if key.is_full_member() && !known.key.is_full_member() => {
                (known.index, known.key) = (index, key);
            }
            _ => {}
        }
    }
    if partitions.is_empty() {
        return Err(Unusable::NoSuchPartition {
            wanted: wanted.map_or("any partition".to_owned(), |key| format!("partition {key}")),
            table: listing(filled().map(|(_, key)| key.to_string())),
        });
    }
    Ok(partitions)
}
