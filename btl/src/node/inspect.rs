//! Asking a node about its peers and transports.

use std::any::Any;

use super::Node;
use crate::clock::Tick;
use crate::snapshot::PeerSnapshot;
use crate::transport::{Module, PoolUsage};
use crate::{Peer, Result, Route, Snapshot, Traffic, TransportReport};

impl Node {
    /// All peers that have been added and not deleted, in order of [`Peer::index`].
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.engine.peers()
    }

    /// The state of every peer, with what its oldest unfinished work waits for.
    ///
    /// It polls nothing, and also works after a handler has panicked.
    pub fn snapshot(&self) -> Snapshot {
        let now = Tick::now();
        let peers = self
            .peers()
            .filter_map(|peer| self.peer_snapshot(peer, now));
        let callers = self
            .unanswered
            .callers()
            .filter(|&node| self.engine.current(node).is_none());
        Snapshot {
            node: self.address.identity().to_string(),
            last_polled: now.since(self.tick),
            peers: peers.collect(),
            never_added: callers.map(|node| node.to_string()).collect(),
        }
    }

    pub(super) fn peer_snapshot(&self, peer: Peer, now: Tick) -> Option<PeerSnapshot> {
        let (mut snapshot, path) = (self.engine.snapshot(peer, now)?, self.paths.get(peer)?);
        let transport = self.transports.get(path.passed_over.len());
        snapshot.node = path.address.identity().to_string();
        snapshot.transport = transport.map(|transport| transport.name);
        snapshot.traffic += self.batch.traffic(peer);
        if self.engine.is_connecting(peer) {
            snapshot.detail = transport.and_then(|it| it.module.describe(peer));
        }
        Some(snapshot)
    }

    /// Which transport serves a peer, and why each better one does not.
    pub fn route(&self, peer: Peer) -> Result<Route> {
        let path = self.path(peer)?;
        let transport = self.transports.get(path.passed_over.len());
        Ok(Route {
            transport: transport.map(|it| it.name),
            rails: transport.map_or(Vec::new(), |it| it.module.rails(peer)),
            passed_over: path.reasons(&self.transports, &self.closed),
            host: path.address.identity().host().to_owned(),
            status: self.engine.status(peer)?,
        })
    }

    /// The running totals for a peer.
    pub fn traffic(&self, peer: Peer) -> Result<Traffic> {
        let mut traffic = self.engine.traffic(peer)?;
        traffic += self.batch.traffic(peer);
        Ok(traffic)
    }

    /// How full the staging pool is, and how often it has had no room.
    pub fn pool_usage(&self) -> PoolUsage {
        self.engine.pool_usage()
    }

    /// Every transport that the node was given, open or not, best first.
    pub fn transports(&self) -> Vec<TransportReport> {
        let blank = |name, closed| TransportReport {
            name,
            closed,
            peers: 0,
            traffic: Traffic::default(),
            facts: Vec::new(),
            counters: Vec::new(),
        };
        let open = self.transports.iter().map(|transport| TransportReport {
            traffic: transport.past_traffic,
            facts: transport.module.facts(),
            counters: transport.module.counters(),
            ..blank(transport.name, None)
        });
        let mut reports: Vec<TransportReport> = open.collect();
        for (peer, path) in self.paths.iter() {
            if let (Some(id), Ok(traffic)) = (self.engine.transport(peer), self.traffic(peer))
                // A poisoned node may have had to drop its transports.
                && let Some(report) = reports.get_mut(id.0)
            {
                report.peers += usize::from(path.held);
                report.traffic += traffic;
            }
        }
        for closed in self.closed.iter().rev() {
            reports.insert(closed.rank, blank(closed.name, Some(closed.cause.clone())));
        }
        reports
    }

    /// The open module of this type, through which a transport's crate can offer questions of
    /// its own.
    pub fn module<M: Module>(&self) -> Option<&M> {
        self.transports
            .iter()
            .find_map(|t| (&*t.module as &dyn Any).downcast_ref())
    }
}
