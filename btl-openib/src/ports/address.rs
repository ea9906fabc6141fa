//! What peers tell each other about their ports, and which ports they then join.

use std::cmp::Reverse;
use std::fmt;

use btl::transport::wire::{Reader, Truncated};

use super::choice::listing;
use crate::verbs::{Gid, GidKind, Lid, Mtu, Pkey};

/// All that a peer needs in order to reach a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAddress {
    /// The global address.
    pub gid: Gid,
    /// Its protocol, which implies the link layer.
    pub kind: GidKind,
    /// The address within an InfiniBand subnet.
    pub lid: Lid,
    /// The partition.
    pub pkey: Pkey,
    /// The packet size in use.
    pub mtu: Mtu,
    /// Whether packets to and from it need a global route header.
    pub needs_global_route: bool,
    /// Bytes in one work request.
    pub max_message: u32,
    /// The nominal rate in Mbit/s; 0 if unknown.
    pub megabits: u32,
}

/// A peer's port address could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAddress {
    /// It ends early.
    #[error("a port address is {0}")]
    Truncated(#[from] Truncated),
    /// A field has a value that no port has.
    #[error("a port address has an impossible {0}")]
    Impossible(&'static str),
}

const KINDS: [GidKind; 3] = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];

impl PortAddress {
    /// The length of the wire form.
    pub const LEN: usize = 31;

    /// Appends the wire form.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.gid.0);
        out.extend([
            self.kind as u8,
            self.mtu.code(),
            self.needs_global_route.into(),
        ]);
        out.extend(self.lid.0.to_le_bytes());
        out.extend(self.pkey.0.to_le_bytes());
        out.extend(self.max_message.to_le_bytes());
        out.extend(self.megabits.to_le_bytes());
    }

    /// Reads the wire form.
    pub fn read(reader: &mut Reader<'_>) -> Result<Self, BadAddress> {
        use BadAddress::Impossible;
        Ok(Self {
            gid: Gid(reader.array()?),
            kind: *KINDS
                .get(usize::from(reader.u8()?))
                .ok_or(Impossible("GID type"))?,
            mtu: Mtu::from_code(reader.u8()?).ok_or(Impossible("MTU"))?,
            needs_global_route: reader.u8()? != 0,
            lid: Lid(reader.u16()?),
            pkey: Pkey(reader.u16()?),
            max_message: Some(reader.u32()?)
                .filter(|&len| len > 0)
                .ok_or(Impossible("message limit"))?,
            megabits: reader.u32()?,
        })
    }

    /// How close two ports are, or `None` if they cannot talk.
    fn closeness(&self, other: &Self) -> Option<Closeness> {
        let same_network = match self.kind {
            GidKind::InfiniBand => self.gid.subnet_prefix() == other.gid.subnet_prefix(),
            _ => self.gid.ip().is_ipv4() == other.gid.ip().is_ipv4(),
        };
        let same_partition = self.pkey.partition() == other.pkey.partition()
            && (self.pkey.is_full_member() || other.pkey.is_full_member());
        if self.kind != other.kind || !same_network || !same_partition {
            return None;
        }
        // Netmasks are not known, so the usual ones stand in: /24 and /64.
        let subnet_bits = if self.gid.ip().is_ipv4() { 120 } else { 64 };
        Some(
            match (u128::from_be_bytes(self.gid.0) ^ u128::from_be_bytes(other.gid.0))
                .leading_zeros()
            {
                128 if self.lid == other.lid => Closeness::SamePort,
                common if common >= subnet_bits => Closeness::SameSubnet,
                common => Closeness::Routed {
                    common_bits: common,
                },
            },
        )
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.gid.ip())?;
        if self.kind == GidKind::InfiniBand {
            write!(f, ", LID {}", self.lid.0)?;
        }
        write!(f, ", pkey {}", self.pkey)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Closeness {
    Routed { common_bits: u32 },
    SameSubnet,
    SamePort,
}

/// No port of this node can talk to any of a peer's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "no port here ({local}) can reach one of the peer's ({remote}); both need the same protocol, \
     IP version or InfiniBand subnet, and partition, with one a full member: see \
     openib.if_include, openib.gid_index and openib.pkey"
)]
pub struct Mismatch {
    local: String,
    remote: String,
}

/// Joins ports one to one, as (local, remote) indices, best first.
///
/// The peer, calling this with the lists swapped, gets the same pairs in the same order.
pub fn pair(
    local: &[PortAddress],
    remote: &[PortAddress],
) -> Result<Vec<(usize, usize)>, Mismatch> {
    // Ties are broken by position, so both ends must put the same list first.
    let key = |port: &PortAddress| (port.gid, port.lid.0, port.kind as u8, port.pkey.0);
    let order = local.iter().map(key).cmp(remote.iter().map(key));
    let mut candidates = Vec::new();
    for (i, ours) in local.iter().enumerate() {
        for (j, theirs) in remote
            .iter()
            .enumerate()
            .filter(|&(j, _)| order.is_ne() || i == j)
        {
            let first = if order.is_gt() { j } else { i };
            candidates.extend(
                ours.closeness(theirs)
                    .map(|closeness| (Reverse(closeness), i + j, first, (i, j))),
            );
        }
    }
    candidates.sort_unstable();
    let Some(&(Reverse(best), ..)) = candidates.first() else {
        let list = |ports: &[PortAddress]| listing(ports.iter().map(PortAddress::to_string));
        return Err(Mismatch {
            local: list(local),
            remote: list(remote),
        });
    };
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (Reverse(closeness), _, _, (i, j)) in candidates {
        // Ports left over on different subnets are more often on separate fabrics than routed.
        let plausible = closeness >= best.min(Closeness::SameSubnet);
        if plausible && pairs.iter().all(|&(a, b)| a != i && b != j) {
            pairs.push((i, j));
        }
    }
    Ok(pairs)
}
