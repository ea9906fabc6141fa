//! Setting up connections, checking them, and reporting lost peers.

use std::os::fd::OwnedFd;
use std::time::Instant;

use btl::Peer;
use btl::transport::Sink;
use btl::transport::connect::{Lane, Outcome};

use super::{TcpModule, rails};
use crate::connection::Connection;
use crate::endpoint::{Endpoint, Loss};
use crate::poller::PollState;
use crate::zero_copy::SplicedMessages;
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
        let main = self.new_connection(peer, Lane::MAIN, socket);
        let Some(entry) = self.peers.0.get_mut(peer) else {
            return drop(main.close(&mut self.shared));
        };
        let endpoint = entry.endpoint.insert(Box::new(Endpoint::new(peer, main)));
        endpoint.mark_pending(&mut self.pending);
        let period = liveness::period(self.shared.peer_timeout);
        self.next_liveness_check.get_or_insert(now + period);
        sink.connected(peer, self.shared.settings.limits);
    }

    pub(super) fn new_connection(&mut self, peer: Peer, lane: Lane, socket: OwnedFd) -> Connection {
        let remote = socket::remote_address(&socket);
        let interface = match remote.and_then(|remote| self.interfaces.facing(remote)) {
            Some(interface) => interface.name(),
            None if remote.is_some_and(|remote| remote.ip().is_loopback()) => "lo",
            None => "routed",
        };
        let interface = self.shared.traffic.id_of(interface);
        let poll_state = PollState::new(peer, lane, Instant::now());
        let mut connection = Connection::new(socket, interface, poll_state, &mut self.shared);
        connection.splices = self.peers.0.get(peer).is_some_and(|entry| entry.zero_copy);
        connection
    }

    pub(super) fn check_liveness(&mut self, now: Instant) {
        let next = now + liveness::period(self.shared.peer_timeout);
        self.shared.splicer.close_pipe();
        self.shared.spliced.retain_mut(SplicedMessages::is_in_use);
        self.next_liveness_check = (!self.shared.spliced.is_empty()).then_some(next);
        // The kernel's probes go by real time, even if the node's clock is a manual one.
        let now = Instant::now();
        for (peer, entry) in self.peers.0.iter_mut() {
            if let Some(endpoint) = entry.endpoint.as_mut().filter(|_| !entry.lost) {
                if endpoint.check_liveness(entry.timeout, now) {
                    // Behind NAT, the main connection's remote address is none of the routes.
                    let remote = socket::remote_address(&endpoint.main().socket).map(|it| it.ip());
                    let route =
                        (self.connector.routes(peer)).min_by_key(|it| Some(it.ip()) != remote);
                    if let Some((lane, route)) =
                        endpoint.black_hole.next_lane(entry.is_lower).zip(route)
                    {
                        self.connector.connect_lane(peer, lane, route);
                    }
                }
                endpoint.mark_pending(&mut self.pending);
                self.next_liveness_check = Some(next);
            }
        }
    }

    fn path_tested(&mut self, peer: Peer, lane: Lane) {
        let is_lower = self.peers.0.get(peer).is_some_and(|entry| entry.is_lower);
        if let Some(endpoint) = self.peers.connected(peer) {
            endpoint.path_tested(!black_hole::is_own_test(lane, is_lower));
        }
    }

    /// Reports the pending peers that are lost. Returns whether there were any.
    #[inline]
    pub(super) fn check(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        for index in 0..self.pending.len() {
            any |= self.check_peer(self.pending[index], sink);
        }
        any
    }

    /// Reports the peer if it is lost, and returns whether it is.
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
        if let Some(entry) = self.peers.0.get_mut(peer) {
            entry.lost = true;
            if let Some(endpoint) = &mut entry.endpoint {
                endpoint.hang_up(&mut self.shared);
            }
        }
        sink.failed(peer, error.into());
    }
}
