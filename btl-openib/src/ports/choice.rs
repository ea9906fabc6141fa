//! Whether a port is usable, and with which GID and partition.

use crate::verbs::{self, GidEntry, GidKind, LinkLayer, Pkey, PortInfo, PortState};

/// Why a device or port is not used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    /// The user ruled it out.
    #[error("left out by openib.if_include or openib.if_exclude")]
    Excluded,
    /// Enough better ports were found.
    #[error("beyond openib.max_btls")]
    Surplus,
    /// The user named it, and the host does not have it.
    #[error("named in openib.if_include, but this host has no such device or port")]
    Missing,
    /// It speaks another transport.
    #[error("not an InfiniBand or RoCE device")]
    OtherTransport,
    /// A call failed.
    #[error("{0}")]
    Failed(#[from] verbs::Error),
    /// The port carries no traffic.
    #[error("the port is {0}")]
    Inactive(PortState),
    /// The GID table is empty.
    #[error("the port has no GID")]
    NoGid,
    /// The user's GID is not in the table.
    #[error("openib.gid_index is {wanted}, but the port's GIDs are: {table}")]
    NoSuchGid {
        /// The index asked for.
        wanted: u8,
        /// The entries there are.
        table: String,
    },
    /// The port is not in the partition.
    #[error("the port is not in {wanted}; its keys are: {table}")]
    NoSuchPartition {
        /// The partition asked for.
        wanted: String,
        /// The keys there are.
        table: String,
    },
}

impl Unusable {
    /// What to do about it, unless the user meant it or nothing can be done.
    pub fn remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::Excluded | Self::Surplus | Self::OtherTransport => return None,
            Self::Missing => {
                "Correct openib.if_include; `ibv_devinfo` lists the devices and ports."
            }
            Self::Failed(error) => match error.errno() {
                libc::EMFILE | libc::ENFILE => "Raise the limit on open files with `ulimit -n`.",
                libc::EACCES | libc::EPERM | libc::ENOENT => {
                    "Give this user access to /dev/infiniband; in a container, pass `--device /dev/infiniband`."
                }
                libc::ENOMEM => "Raise the locked-memory limit with `ulimit -l unlimited`.",
                _ => {
                    "See `dmesg` for the driver's reason, and check the device with `ibv_devinfo`."
                }
            },
            Self::Inactive(PortState::Down) => {
                "Check the cable; on Ethernet, `rdma link` names the interface to bring up with `ip link set NAME up`. To leave the port unused, list it in openib.if_exclude."
            }
            Self::Inactive(_) => {
                "Start a subnet manager on the fabric, for instance with `systemctl start opensm`."
            }
            Self::NoGid => {
                "Give the port's interface an address: `ip address add ADDRESS/PREFIX dev NAME`."
            }
            Self::NoSuchGid { .. } => "Set openib.gid_index to one of those, or to `auto`.",
            Self::NoSuchPartition { .. } => {
                "Set openib.pkey to one of those, or have the subnet manager add the port."
            }
        })
    }
}

pub(super) fn choose_gid(
    port: &PortInfo,
    table: &[GidEntry],
    wanted: Option<u8>,
) -> Result<GidEntry, Unusable> {
    if let Some(wanted) = wanted {
        let describe =
            |entry: &GidEntry| format!("{} ({}, {})", entry.index, entry.gid.ip(), entry.kind);
        let found = table.iter().find(|entry| entry.index == wanted).copied();
        return found.ok_or_else(|| Unusable::NoSuchGid {
            wanted,
            table: listing(table.iter().map(describe)),
        });
    }
    // Routable before link-local, then v2 before v1, then IPv4, which every RoCE fabric carries.
    let rank = |entry: &&GidEntry| match port.link_layer {
        LinkLayer::InfiniBand => (false, false, false),
        LinkLayer::Ethernet => (
            entry.gid.is_link_local(),
            entry.kind != GidKind::RoceV2,
            entry.gid.ip().is_ipv6(),
        ),
    };
    table
        .iter()
        .min_by_key(rank)
        .copied()
        .ok_or(Unusable::NoGid)
}

/// The key and its index. Of two keys for one partition, full membership reaches more peers.
pub(super) fn choose_pkey(table: &[Pkey], wanted: Option<Pkey>) -> Result<(u16, Pkey), Unusable> {
    let filled = || {
        (0..=u16::MAX)
            .zip(table.iter().copied())
            .filter(|(_, key)| key.partition() != 0)
    };
    let partition = wanted
        .or(filled().next().map(|(_, key)| key))
        .map(Pkey::partition);
    let members = filled().filter(|(_, key)| Some(key.partition()) == partition);
    members
        .min_by_key(|(_, key)| !key.is_full_member())
        .ok_or_else(|| Unusable::NoSuchPartition {
            wanted: wanted.map_or("any partition".to_owned(), |key| format!("partition {key}")),
            table: listing(filled().map(|(_, key)| key.to_string())),
        })
}

pub(super) fn listing(items: impl Iterator<Item = String>) -> String {
    items
        .reduce(|list, item| format!("{list}; {item}"))
        .unwrap_or_else(|| "none".to_owned())
}
