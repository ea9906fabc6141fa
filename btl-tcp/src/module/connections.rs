//! Links coming and going.

use std::os::fd::OwnedFd;
use std::time::Instant;

use btl::Peer;
use btl::transport::Sink;
use btl::transport::connect::{Lane, Outcome};

use super::{TcpModule, rails};
use crate::endpoint::{Endpoint, Loss};
use crate::link::Link;
use crate::poller::Watch;
use crate::zero_copy::Remains;
use crate::{TcpError, black_hole, liveness, socket};

impl TcpModule {
    pub(super) fn service_connector(&mut self, now: Instant, sink: &mut dyn Sink) {
        for outcome in self.connector.service(now, sink) {
            match outcome {
                Outcome::Connected { peer, socket, .. } => self.establish(peer, socket, now, sink),
                Outcome::Failed { peer, cause } => sink.failed(peer, cause),
                Outcome::Lane { peer, lane, .. } if black_hole::is_test(lane) => {
                    self.path_tested(peer, lane)
                }
                Outcome::Lane { peer, lane, socket } => self.add_rail(peer, lane, socket),
                Outcome::LaneFailed { peer, lane, cause } => self.leave_out_rail(peer, lane, cause),
                _ => {}
            }
        }
    }

    pub(super) fn establish(
        &mut self,
        peer: Peer,
        socket: OwnedFd,
        now: Instant,
        sink: &mut dyn Sink,
    ) {
        let main = self.link(peer, Lane::MAIN, socket);
        let Some(held) = self.peers.0.get_mut(peer) else {
            return drop(main.close(&mut self.shared));
        };
        let endpoint = held.endpoint.insert(Box::new(Endpoint::new(peer, main)));
        endpoint.enlist(&mut self.listed);
        let period = liveness::period(self.shared.peer_timeout);
        self.next_pulse.get_or_insert(now + period);
        sink.connected(peer, self.shared.settings.limits);
    }

    pub(super) fn link(&mut self, peer: Peer, lane: Lane, socket: OwnedFd) -> Link {
        let remote = socket::remote_address(&socket);
        let interface = match remote.and_then(|remote| self.interfaces.facing(remote)) {
            Some(interface) => interface.name(),
            None if remote.is_some_and(|remote| remote.ip().is_loopback()) => "lo",
            None => "routed",
        };
        let rail = self.shared.traffic.rail(interface);
        let watch = Watch::new(peer, lane, Instant::now());
        let mut link = Link::new(socket, rail, watch, &mut self.shared);
        link.lends = self.peers.0.get(peer).is_some_and(|held| held.zero_copy);
        link
    }

    pub(super) fn take_pulses(&mut self, now: Instant) {
        let next = now + liveness::period(self.shared.peer_timeout);
        self.shared.splicer.rest();
        self.shared.remains.retain_mut(Remains::is_in_use);
        self.next_pulse = (!self.shared.remains.is_empty()).then_some(next);
        // The kernel's probes go by real time, even if the node's clock is a manual one.
        let now = Instant::now();
        for (peer, held) in self.peers.0.iter_mut() {
            if let Some(endpoint) = held.endpoint.as_mut().filter(|_| !held.lost) {
                if endpoint.take_pulse(held.timeout, now) {
                    // Behind NAT, the main link's remote address is none of the routes.
                    let remote = socket::remote_address(&endpoint.main().socket).map(|it| it.ip());
                    let route =
                        (self.connector.routes(peer)).min_by_key(|it| Some(it.ip()) != remote);
                    if let Some((lane, route)) =
                        endpoint.black_hole.next_lane(held.is_lower).zip(route)
                    {
                        self.connector.connect_lane(peer, lane, route);
                    }
                }
                endpoint.enlist(&mut self.listed);
                self.next_pulse = Some(next);
            }
        }
    }

    fn path_tested(&mut self, peer: Peer, lane: Lane) {
        let is_lower = self.peers.0.get(peer).is_some_and(|held| held.is_lower);
        if let Some(endpoint) = self.peers.connected(peer) {
            endpoint.path_tested(!black_hole::is_own_test(lane, is_lower));
        }
    }

    /// Reports the listed peers that are lost. Answers whether there were any.
    #[inline]
    pub(super) fn check(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for place in 0..self.listed.len() {
            any |= self.check_peer(self.listed[place], sink);
        }
        any
    }

    /// Reports the peer if it is lost, and answers whether it is.
    #[inline]
    pub(super) fn check_peer(&mut self, peer: Peer, sink: &mut dyn Sink) -> bool {
        let Some(endpoint) = self.peers.connected(peer) else {
            return false;
        };
        let warn = |loss: &Loss| rails::warn(&self.help, peer, loss);
        let checked = endpoint.check(&mut self.shared, sink, warn);
        checked
            .map_err(|error| self.lose(peer, error, sink))
            .is_err()
    }

    fn lose(&mut self, peer: Peer, error: TcpError, sink: &mut dyn Sink) {
        tracing::debug!(%peer, %error, "connection lost");
        self.connector.forget(peer);
        if let Some(held) = self.peers.0.get_mut(peer) {
            held.lost = true;
            if let Some(endpoint) = &mut held.endpoint {
                endpoint.hang_up(&mut self.shared);
            }
        }
        sink.failed(peer, error.into());
    }
}
