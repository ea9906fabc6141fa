//! The peer table: what a node knows of each peer, connected or not.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use slab::Slab;

use super::flow::Flow;
use crate::transport::{Cause, Limits, NodeId, Round};
use crate::{Address, Error, Peer, Result, Traffic};

/// A place in the node's list of open transports; a lower one is a better transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransportId(pub(crate) usize);

pub(crate) struct Link {
    pub(crate) peer: Peer,
    /// A message shorter than this may go straight to the transport. It is 0 unless the peer is
    /// connected and nothing has to go first, so that `send` has one thing to check.
    pub(crate) direct_below: usize,
    /// Whether a whole message from the peer is in order now.
    pub(crate) expects_message: bool,
    /// The transport that holds the peer, while `held`; else the last that did.
    pub(crate) transport: TransportId,
    pub(crate) traffic: Traffic,
    pub(crate) held: bool,
    pub(crate) state: State,
    /// Made on first use, so that a peer that is only known costs little.
    pub(crate) flow: Option<Box<Flow>>,
    pub(crate) leaving: Option<Leaving>,
    pub(crate) address: Address,
    /// Why each transport before `transport` does not serve the peer.
    pub(crate) passed_over: Vec<Cause>,
    /// The last transport that held the peer and could not connect.
    pub(crate) gave_up_on: Option<TransportId>,
    /// Whether a connection that the peer dropped half-made has been tried again.
    pub(crate) called_again: bool,
    pub(crate) round: Round,
    /// The peer's round, supposing that the two have added each other equally often.
    presumed_round: Round,
    /// The round that the peer's hello named.
    pub(crate) their_round: Option<Round>,
}

#[derive(Debug)]
pub(crate) enum State {
    /// Held by a transport, and not yet used.
    Idle,
    Connecting,
    /// The transport has connected, and the peer's hello is due. Only then do its limits count,
    /// since what is queued meanwhile must suit any transport that takes over.
    Greeting(Limits),
    Up,
    /// The connection is over or has failed; a chore will decide what follows.
    Broken,
    /// For good, with what every call on the peer now returns.
    Ended(Box<Error>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Leaving {
    pub(crate) deadline: Instant,
    pub(crate) said_goodbye: bool,
}

impl Link {
    /// Whether the peer takes new operations.
    pub(crate) fn check_open(&self) -> Result<()> {
        match &self.state {
            _ if self.leaving.is_some() => Err(Error::Deleting { peer: self.peer }),
            State::Ended(error) => Err(Error::clone(error)),
            _ => Ok(()),
        }
    }

    pub(crate) fn flow(&mut self) -> &mut Flow {
        self.flow
            .get_or_insert_with(|| Box::new(Flow::new(self.peer)))
    }

    /// Brings the two fast-path fields up to date.
    #[inline]
    pub(crate) fn refresh(&mut self) {
        let flow = self
            .flow
            .as_deref()
            .filter(|_| matches!(self.state, State::Up));
        self.expects_message =
            flow.is_some_and(|flow| flow.inbound.is_idle() && !flow.inbound.deaf);
        self.direct_below = match flow {
            Some(flow) if self.leaving.is_none() && flow.is_clear() => flow.limits.eager_limit + 1,
            _ => 0,
        };
    }

    /// What is remembered of the peer once this link is over.
    pub(crate) fn epitaph(&self) -> Epitaph {
        Epitaph {
            next_round: after(self.round),
            their_last_round: self.their_round.unwrap_or(self.presumed_round),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Epitaph {
    pub(crate) next_round: Round,
    pub(crate) their_last_round: Round,
}

fn after(round: Round) -> Round {
    Round(round.0.saturating_add(1))
}

pub(crate) struct Links {
    table: Slab<Link>,
    by_node: HashMap<NodeId, Peer>,
    generation: u32,
    deleted: HashMap<NodeId, Epitaph>,
    deleted_order: VecDeque<NodeId>,
    /// Later than the round of any peer that has been forgotten, which may yet be added again.
    unused_round: Round,
}

impl Links {
    /// Forgetting a deleted peer costs little: a late call from it waits instead of failing.
    const REMEMBERED: usize = 1024;

    /// Starting generations at random makes another node's handles stale here.
    pub(crate) fn new(first_generation: u32) -> Self {
        Self {
            table: Slab::new(),
            by_node: HashMap::new(),
            generation: first_generation,
            deleted: HashMap::new(),
            deleted_order: VecDeque::new(),
            unused_round: Round(0),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub(crate) fn get(&self, peer: Peer) -> Option<&Link> {
        self.table
            .get(peer.index())
            .filter(|link| link.peer == peer)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, peer: Peer) -> Option<&mut Link> {
        self.table
            .get_mut(peer.index())
            .filter(|link| link.peer == peer)
    }

    /// The link of a handle that the application passed in.
    pub(crate) fn checked(&self, peer: Peer) -> Result<&Link> {
        self.get(peer).ok_or(Error::StalePeer { peer })
    }

    /// The link of a peer that takes new operations.
    pub(crate) fn open(&mut self, peer: Peer) -> Result<&mut Link> {
        match self.get_mut(peer) {
            Some(link) => link.check_open().map(|()| link),
            None => Err(Error::StalePeer { peer }),
        }
    }

    pub(crate) fn of_node(&self, node: NodeId) -> Option<&Link> {
        self.get(*self.by_node.get(&node)?)
    }

    pub(crate) fn epitaph(&self, node: NodeId) -> Option<Epitaph> {
        self.deleted.get(&node).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.table.iter().map(|(_, link)| link)
    }

    /// Makes a link that [`Links::of_node`] does not find until it is committed.
    pub(crate) fn draft(&mut self, address: &Address) -> Peer {
        let node = address.identity().node();
        let before = self.of_node(node).map(Link::epitaph).or(self.epitaph(node));
        self.generation = self.generation.wrapping_add(1);
        if self.table.len() == self.table.capacity() {
            // Doubling would leave as much unused as the peers themselves take.
            self.table.reserve_exact(self.table.len() / 8 + 4);
        }
        let slot = self.table.vacant_entry();
        let peer = Peer::new(slot.key() as u32, self.generation);
        slot.insert(Link {
            peer,
            direct_below: 0,
            expects_message: false,
            transport: TransportId(0),
            traffic: Traffic::default(),
            held: false,
            state: State::Idle,
            flow: None,
            leaving: None,
            address: address.clone(),
            passed_over: Vec::new(),
            gave_up_on: None,
            called_again: false,
            round: before.map_or(self.unused_round, |before| before.next_round),
            presumed_round: before.map_or(Round(0), |before| after(before.their_last_round)),
            their_round: None,
        });
        peer
    }

    pub(crate) fn discard(&mut self, draft: Peer) {
        self.table.remove(draft.index());
    }

    /// Puts a draft in force, in place of the ended link to the same node if there is one,
    /// which it returns.
    pub(crate) fn commit(&mut self, draft: Peer) -> Option<Link> {
        let node = self.table[draft.index()].address.identity().node();
        let ended = self.by_node.insert(node, draft)?;
        Some(self.table.remove(ended.index()))
    }

    pub(crate) fn remove(&mut self, peer: Peer) {
        let link = self.table.remove(peer.index());
        let node = link.address.identity().node();
        self.by_node.remove(&node);
        if self.deleted.insert(node, link.epitaph()).is_none() {
            self.deleted_order.push_back(node);
        }
        if self.deleted_order.len() > Self::REMEMBERED
            && let Some(oldest) = self.deleted_order.pop_front()
            && let Some(forgotten) = self.deleted.remove(&oldest)
        {
            self.unused_round = self.unused_round.max(forgotten.next_round);
        }
    }
}
