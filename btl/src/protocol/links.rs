//! The peer table: what a node knows of each peer, connected or not, and of those it has deleted.

use std::collections::{HashMap, VecDeque};

use slab::Slab;

use super::lifecycle::{Lifecycle, Standing};
use super::report::Report;
use super::{Flow, TransportId};
use crate::clock::Tick;
use crate::transport::{NodeId, Refusal, Round};
use crate::{Error, Peer, Result, Traffic};

/// One handle on one peer.
pub(super) struct Link {
    pub(super) peer: Peer,
    /// The transport that holds the peer, or else the last that did.
    pub(super) transport: TransportId,
    /// Made on first use, so that a peer that is only known costs little.
    pub(super) flow: Option<Box<Flow>>,
    pub(super) lifecycle: Lifecycle,
    pub(super) ended: Option<Box<Ended>>,
    pub(super) rounds: Rounds,
    pub(super) node: NodeId,
    /// A later handle on the same node, which starts when this one has ended.
    successor: Option<Peer>,
    /// Whether `add_procs` has given a later handle, even one that has been deleted since.
    is_replaced: bool,
}

/// What is kept of a peer between its end and its deletion.
pub(super) struct Ended {
    /// What every call on the peer now returns.
    pub(super) error: Error,
    pub(super) report: Report,
    pub(super) traffic: Traffic,
    pub(super) heard: Tick,
}

/// What is kept of a deleted peer, to answer its late calls with.
#[derive(Clone, Copy)]
pub(super) struct Tombstone {
    pub(super) rounds: Rounds,
    pub(super) refusal: Refusal,
}

/// How often two nodes have added each other before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Rounds {
    pub(super) ours: Round,
    /// What the peer's hello named. Until then, the two are taken to have kept in step.
    pub(super) theirs: Round,
}

impl Rounds {
    pub(super) fn next(self) -> Self {
        let after = |round: Round| Round(round.0.saturating_add(1));
        Self {
            ours: after(self.ours),
            theirs: after(self.theirs),
        }
    }

    /// Whether a call belongs to a handle that the peer had while these rounds were in force.
    pub(super) fn covers(self, call: Round) -> bool {
        call <= self.theirs
    }
}

impl Link {
    /// Whether the peer takes new operations.
    pub(super) fn check_open(&self) -> Result<()> {
        let peer = self.peer;
        match (self.lifecycle.standing(), &self.ended) {
            (Standing::Open, _) => Ok(()),
            (Standing::Deleting, _) => Err(Error::Deleting { peer }),
            (Standing::Ended, Some(ended)) => Err(ended.error.clone()),
            (Standing::PeerLeft | Standing::Ended, _) => Err(Error::PeerLeft { peer }),
        }
    }

    pub(super) fn flow(&mut self) -> &mut Flow {
        self.flow
            .get_or_insert_with(|| Box::new(Flow::new(self.peer)))
    }

    /// The flow of a peer with which hellos have been exchanged.
    pub(super) fn open_flow(&mut self) -> Option<&mut Flow> {
        self.flow
            .as_deref_mut()
            .filter(|_| self.lifecycle.is_open())
    }

    pub(super) fn traffic(&self) -> Traffic {
        let current = self.flow.as_ref().map(|flow| flow.totals());
        (current.or(self.ended.as_ref().map(|ended| ended.traffic))).unwrap_or_default()
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced
    }
}

pub(super) struct Links {
    table: Slab<Link>,
    /// The oldest handle on each node. Only it can have a transport.
    by_node: HashMap<NodeId, Peer>,
    generation: u32,
    tombstones: HashMap<NodeId, Tombstone>,
    /// The nodes that have a tombstone, oldest first.
    tombstone_order: VecDeque<NodeId>,
    /// Later than the round of any expired tombstone, whose node may yet be added again.
    unused_round: Round,
}

impl Links {
    /// An expired tombstone costs little: a late call from its node waits instead of failing.
    const MAX_TOMBSTONES: usize = 1024;

    /// Starting generations at random makes another node's handles stale here.
    pub(super) fn new(first_generation: u32) -> Self {
        Self {
            table: Slab::new(),
            by_node: HashMap::new(),
            generation: first_generation,
            tombstones: HashMap::new(),
            tombstone_order: VecDeque::new(),
            unused_round: Round(0),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub(super) fn get(&self, peer: Peer) -> Option<&Link> {
        self.table
            .get(peer.index())
            .filter(|link| link.peer == peer)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, peer: Peer) -> Option<&mut Link> {
        self.table
            .get_mut(peer.index())
            .filter(|link| link.peer == peer)
    }

    #[inline]
    pub(super) fn flow(&mut self, peer: Peer) -> Option<&mut Flow> {
        self.get_mut(peer)?.flow.as_deref_mut()
    }

    /// The link of a handle that the application passed in.
    pub(super) fn checked(&self, peer: Peer) -> Result<&Link> {
        self.get(peer).ok_or(Error::StalePeer { peer })
    }

    /// The link of a peer that takes new operations.
    pub(super) fn open(&mut self, peer: Peer) -> Result<&mut Link> {
        match self.get_mut(peer) {
            Some(link) => link.check_open().map(|()| link),
            None => Err(Error::StalePeer { peer }),
        }
    }

    /// The handles on a node, oldest first.
    pub(super) fn of_node(&self, node: NodeId) -> impl Iterator<Item = &Link> {
        let first = self.by_node.get(&node).and_then(|&peer| self.get(peer));
        std::iter::successors(first, |link| self.get(link.successor?))
    }

    pub(super) fn tombstone(&self, node: NodeId) -> Option<Tombstone> {
        self.tombstones.get(&node).copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.table.iter().map(|(_, link)| link)
    }

    /// Makes a link that [`Links::of_node`] does not find until it is committed.
    pub(super) fn draft(&mut self, node: NodeId) -> Peer {
        let latest = self.of_node(node).last().map(|link| link.rounds);
        let first = Rounds {
            ours: self.unused_round,
            theirs: Round(0),
        };
        let rounds = latest
            .or(self.tombstone(node).map(|it| it.rounds))
            .map_or(first, Rounds::next);
        self.generation = self.generation.wrapping_add(1);
        if self.table.len() == self.table.capacity() {
            // Doubling would leave as much unused as the peers themselves take.
            self.table.reserve_exact(self.table.len() / 8 + 4);
        }
        let slot = self.table.vacant_entry();
        let role = if node.is_client() { Peer::CLIENT } else { 0 };
        let peer = Peer::new(slot.key() as u32, self.generation & !Peer::CLIENT | role);
        slot.insert(Link {
            peer,
            transport: TransportId(0),
            flow: None,
            lifecycle: Lifecycle::NEW,
            ended: None,
            rounds,
            node,
            successor: None,
            is_replaced: false,
        });
        peer
    }

    pub(super) fn discard(&mut self, draft: Peer) {
        self.table.remove(draft.index());
    }

    /// Puts a draft in force, and returns the handle on the same node that it follows.
    pub(super) fn commit(&mut self, draft: Peer) -> Option<Peer> {
        let node = self.table[draft.index()].node;
        let predecessor = self.of_node(node).last().map(|link| link.peer);
        match predecessor {
            Some(peer) => {
                let link = &mut self.table[peer.index()];
                (link.successor, link.is_replaced) = (Some(draft), true);
            }
            None => drop(self.by_node.insert(node, draft)),
        }
        predecessor
    }

    /// Takes a link out. Also returns its successor, if that has thereby become the oldest.
    pub(super) fn remove(&mut self, peer: Peer) -> (Link, Option<Peer>) {
        let node = self.table[peer.index()].node;
        let before = self.of_node(node).find(|it| it.successor == Some(peer));
        let before = before.map(|link| link.peer);
        let link = self.table.remove(peer.index());
        match (before, link.successor) {
            (Some(before), successor) => self.table[before.index()].successor = successor,
            (None, Some(successor)) => {
                self.by_node.insert(node, successor);
                self.table[successor.index()].rounds = link.rounds.next();
                return (link, Some(successor));
            }
            (None, None) => {
                self.by_node.remove(&node);
                let refusal = match link.ended.as_ref().map(|ended| &ended.error) {
                    Some(Error::Aborted { .. }) => Refusal::Lost,
                    _ => Refusal::Deleted,
                };
                let rounds = link.rounds;
                // The ids of a service's connections are never used again.
                if node.is_member() {
                    self.add_tombstone(node, Tombstone { rounds, refusal });
                }
            }
        }
        (link, None)
    }

    fn add_tombstone(&mut self, node: NodeId, tombstone: Tombstone) {
        if self.tombstones.insert(node, tombstone).is_none() {
            self.tombstone_order.push_back(node);
        }
        if self.tombstone_order.len() > Self::MAX_TOMBSTONES
            && let Some(oldest) = self.tombstone_order.pop_front()
            && let Some(expired) = self.tombstones.remove(&oldest)
        {
            self.unused_round = self.unused_round.max(expired.rounds.next().ours);
        }
    }
}
