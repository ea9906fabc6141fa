//! Opening spare rails, and telling the user of those that fail.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use btl::Peer;
use btl::help::{Help, show};
use btl::transport::Cause;
use btl::transport::connect::Lane;

use super::TcpModule;
use crate::endpoint::Loss;
use crate::selection::{self, Candidate};
use crate::{HELP, socket};

impl TcpModule {
    /// Calls the peer over each further interface that shares a subnet with it. This waits for the
    /// first long message, since most peers of a large job never need the descriptors.
    pub(super) fn open_rails(&mut self, peer: Peer) {
        let entry = self.peers.0.get_mut(peer);
        if entry.is_some_and(|entry| std::mem::take(&mut entry.must_open_rails)) {
            for (lane, interface, route) in self.plan_rails(peer) {
                self.connector.connect_lane(peer, lane, route);
                if let Some(endpoint) = self.peers.connected(peer) {
                    endpoint.await_rail(lane, interface);
                }
            }
        }
    }

    /// The lane, local interface and remote address of each spare rail to a connected peer.
    fn plan_rails(&mut self, peer: Peer) -> Vec<(Lane, String, SocketAddr)> {
        let endpoint = self.peers.connected(peer);
        let Some(endpoint) = endpoint.filter(|_| self.connector.has_own_links(peer)) else {
            return Vec::new();
        };
        // Even a routed main connection uses an interface, which must not become a spare rail too.
        let source = socket::local_address(&endpoint.main().socket);
        let main = source.and_then(|source| self.interfaces.facing(source));
        let main = main.map_or("", |interface| interface.name());
        let candidate = |route: SocketAddr| {
            // The link of a link-local route is only a guess.
            let is_guess = matches!(route, SocketAddr::V6(it) if it.scope_id() != 0);
            self.interfaces
                .facing(route)
                .filter(|_| !is_guess)
                .map(|near| Candidate {
                    interface: near.name(),
                    megabits: near.megabits(),
                    route,
                })
        };
        let candidates: Vec<_> = self.connector.routes(peer).filter_map(candidate).collect();
        let spares = selection::spares(&candidates, main, self.shared.settings.max_rails);
        (spares.into_iter().zip(1..))
            .map(|(spare, lane)| (Lane(lane), spare.interface.to_owned(), spare.route))
            .collect()
    }

    pub(super) fn add_rail(&mut self, peer: Peer, lane: Lane, socket: OwnedFd) {
        let connection = self.new_connection(peer, lane, socket);
        let Some(endpoint) = self.peers.connected(peer) else {
            return drop(connection.close(&mut self.shared));
        };
        tracing::debug!(%peer, interface = self.shared.traffic.interface(connection.interface), "rail added");
        endpoint.add_rail(connection, &mut self.shared);
        endpoint.mark_pending(&mut self.pending);
    }

    pub(super) fn leave_out_rail(&mut self, peer: Peer, lane: Lane, cause: Cause) {
        if let Some(endpoint) = self.peers.connected(peer) {
            endpoint.leave_out_rail(lane, cause, &mut self.shared);
            endpoint.mark_pending(&mut self.pending);
        }
    }

    pub(super) fn report_rails(&mut self) {
        for (_, entry) in self.peers.0.iter_mut() {
            if let Some(endpoint) = entry.endpoint.as_mut().filter(|_| !entry.lost) {
                endpoint.report_rails(&mut self.shared);
                endpoint.mark_pending(&mut self.pending);
            }
        }
    }
}

pub(super) fn warn(help: &Help, peer: Peer, loss: &Loss) {
    let (interface, cause) = (&loss.interface, &loss.fault);
    if loss.was_validated {
        show!(help, HELP, "rail lost", peer, interface, cause);
    } else {
        show!(help, HELP, "rail left out", peer, interface, cause);
    }
}
