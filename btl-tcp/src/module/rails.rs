//! Opening spare rails, and telling the user of those that fail.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use btl::Peer;
use btl::help::{Help, show};
use btl::transport::Cause;
use btl::transport::connect::Lane;

use super::TcpModule;
use crate::HELP;
use crate::endpoint::Loss;
use crate::selection::{self, Candidate};

impl TcpModule {
    /// Calls the peer over each further interface that shares a subnet with it. This waits for the
    /// first long message, since most peers of a large job never need the descriptors.
    pub(super) fn open_rails(&mut self, peer: Peer) {
        let held = self.peers.0.get_mut(peer);
        if held.is_some_and(|held| std::mem::take(&mut held.owes_rails)) {
            for (lane, _, route) in self.plan_rails(peer) {
                self.connector.connect_lane(peer, lane, route);
            }
        }
    }

    /// The lane, local interface and remote address of each spare rail to a connected peer.
    fn plan_rails(&mut self, peer: Peer) -> Vec<(Lane, String, SocketAddr)> {
        let Some(endpoint) = self.peers.connected(peer) else {
            return Vec::new();
        };
        let main = self.shared.traffic.interface(endpoint.main().rail);
        let candidate = |route: SocketAddr| {
            self.interfaces.facing(route.ip()).map(|near| Candidate {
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
        let link = self.link(peer, lane, socket);
        let Some(endpoint) = self.peers.connected(peer) else {
            return drop(link.close(&mut self.shared));
        };
        tracing::debug!(%peer, interface = self.shared.traffic.interface(link.rail), "rail added");
        endpoint.add_rail(link, &mut self.shared);
        endpoint.enlist(&mut self.listed);
    }

    pub(super) fn leave_out_rail(&mut self, peer: Peer, lane: Lane, cause: Cause) {
        let planned = self.plan_rails(peer).into_iter().find(|it| it.0 == lane);
        if let (Some((_, interface, _)), Some(endpoint)) = (planned, self.peers.connected(peer)) {
            endpoint.leave_out_rail(lane, interface, cause, &mut self.shared);
            endpoint.enlist(&mut self.listed);
        }
    }

    pub(super) fn report_rails(&mut self) {
        for (_, held) in self.peers.0.iter_mut() {
            if let Some(endpoint) = held.endpoint.as_mut().filter(|_| !held.lost) {
                endpoint.report_rails(&mut self.shared);
                endpoint.enlist(&mut self.listed);
            }
        }
    }
}

pub(super) fn warn(help: &Help, peer: Peer, loss: &Loss) {
    let (interface, cause) = (&loss.interface, &loss.fault);
    if loss.was_proved {
        show!(help, HELP, "rail lost", peer, interface, cause);
    } else {
        show!(help, HELP, "rail left out", peer, interface, cause);
    }
}
