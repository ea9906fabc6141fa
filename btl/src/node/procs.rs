//! Adding peers, and choosing the transport for each.

use std::collections::HashMap;
use std::time::Duration;

use super::sink::ToBacklog;
use super::{Closed, Node, Transport};
use crate::help::show;
use crate::protocol::TransportId;
use crate::transport::{Cause, Proc, ServiceRoute};
use crate::{Address, Error, HELP, Peer, Reasons, Result};

#[derive(Debug, thiserror::Error)]
enum NoReach {
    #[error("the peer has not opened this transport")]
    NotInAddress,
    #[error("the transport gave no answer about the peer")]
    NoAnswer,
    #[error("the transport does not connect services and their clients")]
    NoServices,
}

/// Which transport reaches a peer, and why the better ones do not.
pub(super) struct Path {
    pub(super) address: Address,
    /// A reason for each transport before the one that serves the peer.
    pub(super) passed_over: Vec<Cause>,
    /// Whether that transport holds the peer now.
    pub(super) held: bool,
    /// The last transport that held the peer and could not connect.
    pub(super) gave_up_on: Option<TransportId>,
}

impl Path {
    /// `passed_over` by name, with the transports that did not open in their places.
    pub(super) fn reasons(&self, transports: &[Transport], closed: &[Closed]) -> Reasons {
        let mut reasons = Vec::new();
        for rank in 0..=self.passed_over.len() {
            let closed = closed.iter().filter(|closed| closed.rank == rank);
            reasons.extend(closed.map(|closed| (closed.name, closed.cause.clone())));
            let open = transports.get(rank).zip(self.passed_over.get(rank));
            reasons.extend(open.map(|(transport, cause)| (transport.name, cause.clone())));
        }
        Reasons(reasons.into())
    }
}

/// A transport's `add_procs` that failed as a whole.
pub(super) struct Failure {
    transport: TransportId,
    peers: Vec<Peer>,
    cause: Cause,
}

impl Node {
    /// Makes peers of the nodes with these addresses, and returns a handle for each.
    ///
    /// Each gets the best transport that reaches it; the connection opens on first use, once both
    /// sides have added each other. This node's own address may be among them.
    ///
    /// It can be called at any time. A node that is already a peer keeps its handle. One that has
    /// left, is lost or is being deleted starts anew under a new handle, also if its goodbye has
    /// arrived and has not been polled; the old handle gets its last events and is then stale. A
    /// node that no transport reaches still gets a handle, and [`Node::route`] or the first send
    /// says why.
    ///
    /// # Errors
    ///
    /// [`Error::AddProcs`] if a transport fails and no other can serve its peers. After any error
    /// the node is exactly as it was, and the call can be made again.
    pub fn add_procs(&mut self, addresses: &[Address]) -> Result<Vec<Peer>> {
        self.begin_call()?;
        let latest = |address: &Address| self.engine.latest(address.identity().node());
        let mut known: Vec<Peer> = addresses.iter().filter_map(latest).collect();
        self.check_peer_count(addresses.len() - known.len(), addresses.len())?;
        self.look_for_departures(&known);
        known.retain(|&peer| !self.engine.is_departing(peer));
        let peers = self.add_addresses(addresses)?;
        known.iter().for_each(|&peer| self.engine.added_again(peer));
        self.finish_call();
        Ok(peers)
    }

    fn check_peer_count(&self, new: usize, named: usize) -> Result<()> {
        match self.engine.peer_count() + new > Self::MAX_PEERS {
            true => Err(Error::TooManyPeers {
                asked: self.engine.peer_count() + named,
                limit: Self::MAX_PEERS,
            }),
            false => Ok(()),
        }
    }

    /// The transaction of [`Node::add_procs`].
    pub(super) fn add_addresses(&mut self, addresses: &[Address]) -> Result<Vec<Peer>> {
        let (mut drafts, mut drafted) = (Vec::new(), HashMap::new());
        let mut handle = |address: &Address| {
            let node = address.identity().node();
            match self.engine.current(node) {
                Some(peer) => peer,
                None => *drafted
                    .entry(node)
                    .or_insert_with(|| self.draft(address, &mut drafts)),
            }
        };
        let peers: Vec<Peer> = addresses.iter().map(&mut handle).collect();

        let unoccupied = drafts.iter().filter(|draft| !draft.1);
        let routed: Vec<Peer> = unoccupied.map(|draft| draft.0).collect();
        if let Err(error) = self.assign_or_roll_back(&routed) {
            for &(draft, _) in drafts.iter().rev() {
                self.engine.discard(draft);
                self.paths.remove(draft);
            }
            return Err(error);
        }
        drafts.iter().for_each(|draft| self.engine.commit(draft.0));
        routed.iter().for_each(|&peer| self.report_route(peer));
        self.reconsider_callers();
        Ok(peers)
    }

    /// Adds a service's client, or a client's server. Nothing is added unless a transport takes it.
    pub(super) fn add_reachable(&mut self, address: &Address) -> Result<Peer> {
        self.check_peer_count(1, 1)?;
        if self.engine.latest(address.identity().node()).is_some() {
            return Err(Error::system("add a peer", rustix::io::Errno::EXIST));
        }
        let peer = self.draft(address, &mut Vec::new());
        let assigned = self.assign_or_roll_back(&[peer]).and_then(|()| {
            let path = self.path(peer)?;
            path.held.then_some(()).ok_or_else(|| Error::Unreachable {
                peer,
                node: address.identity().to_string().into(),
                reasons: path.reasons(&self.transports, &self.closed),
            })
        });
        if let Err(error) = assigned {
            self.engine.discard(peer);
            self.paths.remove(peer);
            return Err(error);
        }
        self.engine.commit(peer);
        self.report_route(peer);
        Ok(peer)
    }

    /// Reads what these peers have sent. A peer whose goodbye is among it gets a new handle.
    fn look_for_departures(&mut self, peers: &[Peer]) {
        // Finish pending connections first, since the peer may already have connected and said
        // goodbye.
        if peers.iter().any(|&peer| self.engine.is_connecting(peer)) {
            self.service(Some(Duration::ZERO), &mut ToBacklog);
        }
        for &peer in peers {
            if self.engine.is_connected(peer) && !self.engine.is_departing(peer) {
                self.poll_peer(peer, &mut ToBacklog);
            }
        }
    }

    /// Makes a handle, and lists it with whether it must wait for the end of an earlier one.
    fn draft(&mut self, address: &Address, drafts: &mut Vec<(Peer, bool)>) -> Peer {
        let node = address.identity().node();
        let waits = self.engine.is_occupied(node);
        // Until it is routed, the earlier handle's transport is the best guess.
        let earlier = self.engine.latest(node).filter(|_| waits);
        let earlier = earlier.and_then(|peer| self.paths.get(peer));
        let path = Path {
            address: address.clone(),
            passed_over: earlier.map_or(Vec::new(), |path| path.passed_over.clone()),
            held: false,
            gave_up_on: None,
        };
        let peer = self.engine.draft(node);
        self.paths.insert(peer, path);
        drafts.push((peer, waits));
        peer
    }

    /// Has transports take on new peers. If one fails and no other stands in, none holds any.
    fn assign_or_roll_back(&mut self, peers: &[Peer]) -> Result<()> {
        let failures = self.assign(peers.to_vec(), TransportId(0));
        let is_held = |peer: &Peer| self.paths.get(*peer).is_some_and(|path| path.held);
        if let Some(fatal) = failures.iter().find(|it| !it.peers.iter().all(is_held)) {
            let (transport, cause) = (self.transports[fatal.transport.0].name, fatal.cause.clone());
            tracing::debug!(transport, %cause, "add_procs failed and is rolled back");
            self.take_from_transports(peers);
            return Err(Error::AddProcs { transport, cause });
        }
        for failure in failures {
            show!(
                &self.help,
                HELP,
                "transport could not add peers",
                transport = self.transports[failure.transport.0].name,
                count = failure.peers.len(),
                cause = failure.cause,
            );
        }
        Ok(())
    }

    /// Opens the connection to a peer now, rather than on first use.
    ///
    /// A peer's death is noticed through its connection. Call this for a peer that you only mean
    /// to receive from, to hear of it even if it dies before its first message.
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.mode.check()?;
        self.engine.connect(peer)?;
        self.finish_call();
        Ok(())
    }

    /// Offers peers that no transport holds to each transport from `first` on, until one takes them.
    pub(super) fn assign(&mut self, mut unheld: Vec<Peer>, first: TransportId) -> Vec<Failure> {
        let (paths, mut failures) = (&mut self.paths, Vec::new());
        let not_in_address = Cause::from(NoReach::NotInAddress);
        for (id, transport) in self.transports.iter_mut().enumerate().skip(first.0) {
            let has_services = transport.module.service_route() != ServiceRoute::None;
            let may_take = |path: &Path| has_services || path.address.identity().node().is_member();
            let procs = unheld.iter().filter_map(|&peer| {
                let address = &paths.get(peer).filter(|path| may_take(path))?.address;
                Some(Proc {
                    peer,
                    identity: address.identity(),
                    address: address.entry(transport.name)?,
                    round: self.engine.round(peer)?,
                })
            });
            let procs: Vec<Proc<'_>> = procs.collect();
            let asked: Vec<Peer> = procs.iter().map(|proc| proc.peer).collect();
            let answer = if asked.is_empty() {
                Ok(Vec::new())
            } else {
                transport.module.add_procs(&procs)
            };
            let mut reaches = answer
                .unwrap_or_else(|cause| {
                    let reaches = vec![Err(cause.clone()); asked.len()];
                    failures.push(Failure {
                        transport: TransportId(id),
                        peers: asked.clone(),
                        cause,
                    });
                    reaches
                })
                .into_iter();

            let mut asked = asked.into_iter().peekable();
            unheld.retain(|&peer| {
                let path = paths.get_mut(peer).expect("every peer has a path");
                let reach = match asked.next_if_eq(&peer) {
                    Some(_) => reaches
                        .next()
                        .unwrap_or_else(|| Err(NoReach::NoAnswer.into())),
                    None if may_take(path) => Err(not_in_address.clone()),
                    None => Err(NoReach::NoServices.into()),
                };
                tracing::trace!(%peer, transport = transport.name, ?reach, "asked a transport to take a peer");
                path.held = reach.is_ok();
                path.passed_over.extend(reach.err());
                !path.held
            });
        }
        failures
    }

    /// Tells the engine what [`Node::assign`] came to.
    pub(super) fn report_route(&mut self, peer: Peer) {
        let path = self.path_mut(peer);
        let transport = path.held.then_some(TransportId(path.passed_over.len()));
        self.engine.routed(peer, transport);
    }

    /// The path of a handle that the application passed in.
    pub(super) fn path(&self, peer: Peer) -> Result<&Path> {
        self.engine.check(peer)?;
        self.paths.get(peer).ok_or(Error::StalePeer { peer })
    }

    pub(super) fn path_mut(&mut self, peer: Peer) -> &mut Path {
        self.paths.get_mut(peer).expect("every peer has a path")
    }
}
