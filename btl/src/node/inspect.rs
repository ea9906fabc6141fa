//! Asking a node about its peers and transports.

use std::any::Any;

use super::Node;
use crate::protocol::State;
use crate::transport::{Module, PoolUsage};
use crate::{Peer, Result, Route, Status, Traffic, TransportReport};

impl Node {
    /// All peers that have been added and not deleted, in order of [`Peer::index`].
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.engine.links.iter().map(|link| link.peer)
    }

    /// Which transport serves a peer, and why each better one does not.
    pub fn route(&self, peer: Peer) -> Result<Route> {
        let link = self.engine.links.checked(peer)?;
        Ok(Route {
            transport: self.transports.get(link.passed_over.len()).map(|t| t.name),
            passed_over: self.passed_over(link),
            host: link.address.identity().host().to_owned(),
            status: match (&link.state, &link.flow) {
                (State::Idle, _) => Status::Unused,
                (State::Ended(error), _) => Status::Ended(*error.clone()),
                (State::Up, Some(flow)) => Status::Connected {
                    eager_limit: flow.limits.eager_limit,
                    fetch_from: Some(flow.limits.fetch_from).filter(|&len| len < usize::MAX),
                    frame_size: flow.limits.max_frame,
                },
                _ => Status::Connecting,
            },
        })
    }

    /// The running totals for a peer.
    pub fn traffic(&self, peer: Peer) -> Result<Traffic> {
        let mut traffic = self.engine.links.checked(peer)?.traffic;
        traffic += self.batch.traffic(peer);
        Ok(traffic)
    }

    /// How full the staging pool is, and how often transfers have had to wait for it.
    pub fn pool_usage(&self) -> PoolUsage {
        self.engine.shared.pool.usage()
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
        for link in self.engine.links.iter() {
            reports[link.transport.0].peers += usize::from(link.held);
            reports[link.transport.0].traffic += link.traffic;
            reports[link.transport.0].traffic += self.batch.traffic(link.peer);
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
