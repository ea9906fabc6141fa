//! Which ports of two nodes become rails, and with which GIDs and partition.
//!
//! It depends on the two addresses alone, so both ends get the same answer without a message.

use std::cmp::Reverse;

use super::address::{GidAddress, PortAddress};
use crate::verbs::{Gid, GidKind};

/// A rail is left out if the fastest is more than this many times as fast.
const MAX_SLOWDOWN: u64 = 4;

/// Two ports that can talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Match {
    /// In the order of the arguments of [`match_ports`].
    pub(super) ends: [End; 2],
    pub(super) kind: GidKind,
    closeness: Closeness,
    /// The lower of the two rates; 0 if either is unknown.
    megabits: u32,
}

/// Positions in one node's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct End {
    pub(super) port: u8,
    pub(super) gid: u8,
    pub(super) pkey: u8,
}

/// How strongly two GIDs suggest a path. The fields are in order of weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Closeness {
    way: Way,
    roce_v2: bool,
    /// Every RoCE fabric carries IPv4.
    ipv4: bool,
    /// The prefix lengths of the routes there and back, added.
    specificity: u16,
    /// Where routes do not tell rails apart, the numbering of their networks often does.
    common_bits: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    /// Nothing shows whether the two are on one link.
    LinkLocal,
    Routed,
    SameSubnet,
    SamePort,
}

/// Joins ports one to one, fastest first.
pub(super) fn match_ports(ours: &[&PortAddress], theirs: &[&PortAddress]) -> Vec<Match> {
    // Ties are broken by position, so both ends must put the same list first.
    if ours > theirs {
        let mut matches = match_ports(theirs, ours);
        matches.iter_mut().for_each(|it| it.ends.reverse());
        return matches;
    }
    let (identical, mut candidates) = (ours == theirs, Vec::new());
    for (i, a) in (0..).zip(ours) {
        let others = (0..).zip(theirs).filter(|&(j, _)| !identical || i == j);
        candidates.extend(others.filter_map(|(j, b)| Match::between([i, j], a, b)));
    }
    let fastest = candidates.iter().map(|it| it.megabits).max().unwrap_or(0);
    candidates
        .retain(|it| it.megabits == 0 || u64::from(it.megabits) * MAX_SLOWDOWN >= fastest.into());
    candidates.sort_unstable_by_key(|it| (Reverse((it.closeness, it.megabits)), it.position()));
    let mut matches: Vec<Match> = Vec::new();
    for candidate in candidates {
        let shares_a_port = |it: &Match| (0..2).any(|n| it.ends[n].port == candidate.ends[n].port);
        if !matches.iter().any(shares_a_port) {
            matches.push(candidate);
        }
    }
    matches.sort_unstable_by_key(|it| (Reverse((it.megabits, it.closeness.way)), it.position()));
    matches
}

impl Match {
    fn between(ports: [u8; 2], a: &PortAddress, b: &PortAddress) -> Option<Self> {
        let (closeness, kind, gids) = closest_gids(a, b)?;
        let pkeys = common_partition(a, b)?;
        Some(Self {
            ends: [0, 1].map(|end| End {
                port: ports[end],
                gid: gids[end],
                pkey: pkeys[end],
            }),
            kind,
            closeness,
            megabits: a.megabits.min(b.megabits),
        })
    }

    /// Each node lists its ports best first.
    fn position(&self) -> (u8, u8) {
        (self.ends[0].port + self.ends[1].port, self.ends[0].port)
    }
}

fn closest_gids(a: &PortAddress, b: &PortAddress) -> Option<(Closeness, GidKind, [u8; 2])> {
    // Two processes on one host may see more or fewer of a port's GIDs. Two hosts may have one
    // address in common, such as a bridge's, but each has another of its own.
    let within = |a: &PortAddress, b: &PortAddress| {
        (a.gids.iter()).all(|ours| b.gids.iter().any(|theirs| ours.gid == theirs.gid))
    };
    let same_port = a.lid == b.lid && (within(a, b) || within(b, a));
    let candidates = (0..).zip(&a.gids).flat_map(|(i, ours)| {
        (0..).zip(&b.gids).filter_map(move |(j, theirs)| {
            let kind = ours.protocols.best_in_common(theirs.protocols)?;
            Some((closeness(ours, theirs, kind, same_port)?, kind, [i, j]))
        })
    });
    candidates.min_by_key(|&(closeness, _, [i, j])| (Reverse(closeness), i + j, i))
}

fn closeness(a: &GidAddress, b: &GidAddress, kind: GidKind, same_port: bool) -> Option<Closeness> {
    let (way, specificity) = match kind {
        _ if same_port && a.gid == b.gid => (Way::SamePort, 0),
        GidKind::InfiniBand if a.gid.subnet_prefix() == b.gid.subnet_prefix() => {
            (Way::SameSubnet, 0)
        }
        GidKind::InfiniBand => return None,
        // Packets to an address that this host has too never leave it.
        _ if a.gid == b.gid => return None,
        _ => {
            let there = a.routes.lookup(a.gid.ip(), b.gid.ip())?;
            let back = b.routes.lookup(b.gid.ip(), a.gid.ip())?;
            let on_link = there.on_link && back.on_link;
            let way = match (a.gid.is_link_local(), b.gid.is_link_local()) {
                (true, true) => Way::LinkLocal,
                (false, false) if on_link => Way::SameSubnet,
                (false, false) if kind == GidKind::RoceV2 => Way::Routed,
                _ => return None,
            };
            let lengths = [there, back].map(|route| u16::from(route.destination.prefix_len()));
            (way, lengths.iter().sum())
        }
    };
    Some(Closeness {
        way,
        roce_v2: kind == GidKind::RoceV2,
        ipv4: a.gid.ip().is_ipv4(),
        specificity,
        common_bits: common_network_bits(a.gid, b.gid),
    })
}

/// The bits that usually number hosts are left out, so that they do not reorder equal ports.
fn common_network_bits(a: Gid, b: Gid) -> u8 {
    let common = (u128::from_be_bytes(a.0) ^ u128::from_be_bytes(b.0)).leading_zeros() as u8;
    common.min(if a.ip().is_ipv4() { 120 } else { 64 })
}

/// The earliest partition in which the two can talk. rdma_cm needs an IP address at both ends, so
/// those that have them come first.
fn common_partition(a: &PortAddress, b: &PortAddress) -> Option<[u8; 2]> {
    let candidates = (0..=u8::MAX).zip(&a.pkeys).filter_map(|(i, ours)| {
        let mut keys = (0..=u8::MAX).zip(&b.pkeys);
        let (j, theirs) = keys.find(|(_, theirs)| theirs.partition() == ours.partition())?;
        (ours.is_full_member() || theirs.is_full_member()).then_some([i, j])
    });
    candidates.min_by_key(|&[i, j]| (i >= a.ipoib_pkeys || j >= b.ipoib_pkeys, i + j, i))
}
