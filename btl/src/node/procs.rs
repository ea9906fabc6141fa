//! Adding peers, and choosing the transport for each.

use std::collections::HashMap;

use super::Node;
use crate::help::show;
use crate::protocol::{Link, State, TransportId};
use crate::transport::{Cause, Proc};
use crate::{Address, Error, HELP, Peer, Reasons, Result};

#[derive(Debug, thiserror::Error)]
enum NoReach {
    #[error("the peer has not opened this transport")]
    NotInAddress,
    #[error("the transport gave no answer about the peer")]
    NoAnswer,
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
    /// It can be called at any time. A node that is already a peer keeps its handle; one that has
    /// left or is lost starts anew under a new handle. A node that no transport reaches still gets
    /// a handle, and [`Node::route`] or the first send says why.
    ///
    /// # Errors
    ///
    /// [`Error::AddProcs`] if a transport fails and no other can serve its peers. After any error
    /// the node is exactly as it was, and the call can be made again.
    pub fn add_procs(&mut self, addresses: &[Address]) -> Result<Vec<Peer>> {
        let links = &mut self.engine.links;
        let known = |address: &Address| links.of_node(address.identity().node());
        let mut asked = links.len();
        for link in addresses.iter().map(known) {
            match link {
                Some(link) if link.leaving.is_some() => {
                    return Err(Error::Deleting { peer: link.peer });
                }
                Some(_) => {}
                None if asked < Self::MAX_PEERS => asked += 1,
                None => {
                    let asked = links.len() + addresses.len();
                    return Err(Error::TooManyPeers {
                        asked,
                        limit: Self::MAX_PEERS,
                    });
                }
            }
        }

        let (mut drafts, mut drafted) = (Vec::new(), HashMap::new());
        let peers = addresses.iter().map(|address| {
            let node = address.identity().node();
            match links.of_node(node) {
                Some(link) if !matches!(link.state, State::Ended(_)) => link.peer,
                _ => *drafted.entry(node).or_insert_with(|| {
                    drafts.push(links.draft(address));
                    drafts[drafts.len() - 1]
                }),
            }
        });
        let peers: Vec<Peer> = peers.collect();

        let failures = self.assign(drafts.clone(), TransportId(0));
        let is_held = |peer: &Peer| self.engine.links.get(*peer).is_some_and(|link| link.held);
        if let Some(fatal) = failures
            .iter()
            .find(|failure| !failure.peers.iter().all(is_held))
        {
            let (transport, cause) = (self.transports[fatal.transport.0].name, fatal.cause.clone());
            tracing::debug!(transport, %cause, "add_procs failed and is rolled back");
            self.release(&drafts);
            drafts
                .iter()
                .rev()
                .for_each(|&draft| self.engine.links.discard(draft));
            return Err(Error::AddProcs { transport, cause });
        }
        for Failure {
            transport,
            peers,
            cause,
        } in failures
        {
            let (transport, count) = (self.transports[transport.0].name, peers.len());
            show!(
                &self.help,
                HELP,
                "transport could not add peers",
                transport,
                count,
                cause
            );
        }
        for peer in drafts {
            if let Some(ended) = self.engine.links.commit(peer) {
                self.transports[ended.transport.0].past_traffic += ended.traffic;
            }
            if let Some(link) = self.engine.links.get(peer).filter(|link| !link.held) {
                let ended = State::Ended(Box::new(self.unreachable(link)));
                self.link_mut(peer).state = ended;
            }
        }
        self.reconsider_callers();
        Ok(peers)
    }

    /// Opens the connection to a peer now, rather than on first use.
    ///
    /// A peer's death is noticed through its connection. Call this for a peer that you only mean
    /// to receive from, to hear of it even if it dies before its first message.
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.engine.links.open(peer)?;
        self.start_connecting(peer);
        Ok(())
    }

    pub(super) fn start_connecting(&mut self, peer: Peer) {
        if self.engine.mark_connecting(peer) {
            let id = self.link_mut(peer).transport;
            let transport = &mut self.transports[id.0];
            tracing::debug!(%peer, transport = transport.name, "connecting");
            transport.module.connect(peer);
            transport.due = true;
            self.look_now = true;
        }
    }

    /// Offers peers that no transport holds to each transport from `first` on, until one takes them.
    pub(super) fn assign(&mut self, mut homeless: Vec<Peer>, first: TransportId) -> Vec<Failure> {
        let (links, mut failures) = (&mut self.engine.links, Vec::new());
        let not_in_address = Cause::from(NoReach::NotInAddress);
        for (id, transport) in self.transports.iter_mut().enumerate().skip(first.0) {
            let procs = homeless.iter().filter_map(|&peer| {
                let Link { address, round, .. } = links.get(peer)?;
                let (identity, address) = (address.identity(), address.entry(transport.name)?);
                Some(Proc {
                    peer,
                    identity,
                    address,
                    round: *round,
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
            homeless.retain(|&peer| {
                let reach = match asked.next_if_eq(&peer) {
                    Some(_) => reaches
                        .next()
                        .unwrap_or_else(|| Err(NoReach::NoAnswer.into())),
                    None => Err(not_in_address.clone()),
                };
                let link = links.get_mut(peer).expect("the peers are in the table");
                tracing::trace!(%peer, transport = transport.name, ?reach);
                link.transport = TransportId(id);
                link.held = reach.is_ok();
                link.passed_over.extend(reach.err());
                !link.held
            });
        }
        failures
    }

    pub(super) fn link_mut(&mut self, peer: Peer) -> &mut Link {
        self.engine
            .links
            .get_mut(peer)
            .expect("the peer is in the table")
    }

    /// Why each transport that is better than the link's does not serve it.
    pub(super) fn passed_over(&self, link: &Link) -> Reasons {
        let mut reasons = Vec::new();
        for rank in 0..=link.passed_over.len() {
            let closed = self.closed.iter().filter(|closed| closed.rank == rank);
            reasons.extend(closed.map(|closed| (closed.name, closed.cause.clone())));
            let open = self.transports.get(rank).zip(link.passed_over.get(rank));
            reasons.extend(open.map(|(transport, cause)| (transport.name, cause.clone())));
        }
        Reasons(reasons.into())
    }

    pub(super) fn unreachable(&self, link: &Link) -> Error {
        Error::Unreachable {
            peer: link.peer,
            node: link.address.identity().to_string().into(),
            reasons: self.passed_over(link),
        }
    }
}
