//! Why a device or port is not used, and what to do about it.

use btl::transport::Cause;

use crate::receive_queues::Unsupported;
use crate::verbs::{self, PortState};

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
    /// Its limits are below what `openib.receive_queues` needs.
    #[error("{0}")]
    TooSmall(String),
    /// The transport could not set it up for another reason.
    #[error("{0}")]
    Refused(String),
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
                "Correct openib.if_include; `ibv_devinfo` lists the devices and ports. For NCCL's \
                 ^ use openib.if_exclude, and for its prefixes name each device."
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
            Self::TooSmall(_) => {
                "Change openib.receive_queues. To leave the device unused, list it in openib.if_exclude."
            }
            Self::Refused(_) => "To leave the device unused, list it in openib.if_exclude.",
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

impl From<Cause> for Unusable {
    fn from(cause: Cause) -> Self {
        match cause.downcast_ref() {
            Some(&error) => Self::Failed(error),
            None if cause.is::<Unsupported>() => Self::TooSmall(cause.to_string()),
            None => Self::Refused(cause.to_string()),
        }
    }
}
