//! What peers tell each other about a port.

use std::fmt;

use super::listing::brief;
use super::routes::Routes;
use crate::verbs::{Gid, GidKind, Lid, Mtu, Pkey};

/// All that a peer needs in order to choose a path to a port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortAddress {
    /// The GIDs on offer, best first; at least one.
    pub gids: Vec<GidAddress>,
    /// The address within an InfiniBand subnet.
    pub lid: Lid,
    /// One key for each partition on offer, best first; at least one.
    pub pkeys: Vec<Pkey>,
    /// How many of `pkeys`, from the first, have an IP-over-InfiniBand address.
    pub ipoib_pkeys: u8,
    /// The packet size in use.
    pub mtu: Mtu,
    /// Whether packets to and from it need a global route header.
    pub needs_global_route: bool,
    /// The nominal rate in Mbit/s; 0 if unknown.
    pub megabits: u32,
}

/// One global address of a port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GidAddress {
    /// The address.
    pub gid: Gid,
    /// What is spoken there.
    pub protocols: Protocols,
    /// Where packets from it can go.
    pub routes: Routes,
}

/// A set of protocols. A GID table lists an address once for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Protocols(pub(super) u8);

impl Protocols {
    const BEST_FIRST: [GidKind; 3] = [GidKind::InfiniBand, GidKind::RoceV2, GidKind::RoceV1];

    pub(super) fn with(self, kind: GidKind) -> Self {
        Self(self.0 | 1 << kind as u8)
    }

    fn iter(self) -> impl Iterator<Item = GidKind> {
        let kinds = Self::BEST_FIRST.into_iter();
        kinds.filter(move |&kind| self.with(kind) == self)
    }

    pub(super) fn best_in_common(self, other: Self) -> Option<GidKind> {
        Self(self.0 & other.0).iter().next()
    }

    pub(super) fn is_infiniband(self) -> bool {
        self.with(GidKind::InfiniBand) == self
    }
}

impl PortAddress {
    /// For a person. `label` gives what stands before each GID.
    pub(super) fn describe(&self, label: impl Fn(Gid) -> String) -> String {
        let gids = brief(self.gids.iter().map(|it| format!("{}{it}", label(it.gid))));
        let pkeys = brief(self.pkeys.iter());
        match self.lid {
            Lid(0) => format!("{gids}, pkey {pkeys}"),
            Lid(lid) => format!("{gids}, LID {lid}, pkey {pkeys}"),
        }
    }
}

impl fmt::Display for GidAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds: Vec<_> = self.protocols.iter().map(|it| it.to_string()).collect();
        write!(f, "{} {}", kinds.join(" and "), self.gid.ip())?;
        match self.protocols.is_infiniband() {
            true => Ok(()),
            false => self.routes.fmt(f),
        }
    }
}
