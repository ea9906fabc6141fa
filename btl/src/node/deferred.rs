//! Carrying out on the transports what the engine has decided.

use super::Node;
use super::wire::PeerWire;
use crate::help::show;
use crate::protocol::{Deferred, TransportId};
use crate::transport::Cause;
use crate::transport::connect::{ConnectError, ConnectErrorKind};
use crate::{Buffer, Error, HELP, OpId, Peer};

impl Node {
    pub(super) fn run_deferred(&mut self) {
        // Peers that were never used have no buffers to return, so one `del_procs` releases them
        // all.
        let mut unused = Vec::new();
        loop {
            match self.engine.next_deferred() {
                Some(Deferred::Release(peer, None)) if self.engine.was_never_used(peer) => {
                    unused.push(peer);
                }
                Some(deferred) => self.carry_out(deferred),
                None if unused.is_empty() => return,
                None => {
                    self.take_from_transports(&unused);
                    for peer in unused.drain(..) {
                        self.report_released(peer, Vec::new(), None);
                    }
                }
            }
        }
    }

    fn carry_out(&mut self, deferred: Deferred) {
        self.engine.set_moved(true);
        match deferred {
            Deferred::Connect(peer) => self.start_connecting(peer),
            Deferred::Opened(peer) => {
                self.unanswered.note_end(peer);
                self.warn_of_fallback(peer);
                self.finish_joining(peer);
            }
            Deferred::NotOpened(peer, error) => self.fail_joining(peer, *error),
            Deferred::Route { peer, first, cause } => self.reroute(peer, first, cause),
            Deferred::Release(peer, cause) => {
                if let Some(mut wire) = PeerWire::new(&self.engine, &mut self.transports, peer) {
                    self.engine.prepare_release(peer, &mut wire);
                }
                let returned = self.take_from_transports(&[peer]);
                self.report_released(peer, returned, cause);
            }
            Deferred::Forget(peer, transport, traffic) => {
                self.transports[transport.0].past_traffic += traffic;
                self.paths.remove(peer);
                self.services.iter_mut().for_each(|it| it.forget(peer));
                self.unanswered.note_end(peer);
            }
            Deferred::Attach(peer, name, narrowing) => {
                self.revoke_dropped();
                if let Some(mut wire) = PeerWire::new(&self.engine, &mut self.transports, peer) {
                    self.engine.attach(peer, name, &narrowing, &mut wire);
                }
            }
            Deferred::Unexport(region) => {
                for transport in &mut self.transports {
                    transport.module.unexport(region);
                }
                self.engine.release_region(region);
            }
        }
    }

    fn start_connecting(&mut self, peer: Peer) {
        let id = self.engine.transport(peer);
        if let Some(id) = id.filter(|_| self.engine.is_connecting(peer)) {
            let node = self.path_mut(peer).address.identity().node();
            if node.is_client() {
                return self.await_client(peer);
            } else if node.is_server() && !self.call_server(peer, id) {
                return;
            }
            let transport = &mut self.transports[id.0];
            tracing::debug!(%peer, transport = transport.name, "connecting");
            transport.module.connect(peer);
            transport.due = true;
            self.service_now = true;
            if node.is_member() {
                self.unanswered.note_call(peer);
            }
        }
    }

    /// Takes peers from the transports that hold them, and returns the landings those still had.
    pub(super) fn take_from_transports(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        let mut held = vec![Vec::new(); self.transports.len()];
        for &peer in peers {
            if let Some(path) = self.paths.get_mut(peer)
                && std::mem::take(&mut path.held)
            {
                held[path.passed_over.len()].push(peer);
            }
        }
        self.reconsider_callers();
        let batches = self.transports.iter_mut().zip(held);
        batches
            .filter(|(_, peers)| !peers.is_empty())
            .flat_map(|(transport, peers)| transport.module.del_procs(&peers))
            .collect()
    }

    /// Hands a peer, to which no message has been sent, to the first transport from `first` on
    /// that reaches it.
    fn reroute(&mut self, peer: Peer, first: TransportId, cause: Option<Cause>) {
        if !self.engine.is_unrouted(peer) {
            return;
        }
        self.take_from_transports(&[peer]);
        let path = self.path_mut(peer);
        match cause {
            Some(cause) => {
                tracing::debug!(%peer, %cause, "could not connect; trying the next transport");
                path.gave_up_on = Some(TransportId(path.passed_over.len()));
                path.passed_over.resize(first.0, cause);
            }
            None => path.passed_over.truncate(first.0),
        }
        self.assign(vec![peer], first);
        self.report_route(peer);
    }

    fn warn_of_fallback(&mut self, peer: Peer) {
        if let Some(path) = self.paths.get_mut(peer)
            && let Some(TransportId(failed)) = path.gave_up_on
        {
            for cause in &mut path.passed_over {
                // The peer is connected now, so its process had not ended: it is on another host.
                if let Some(ConnectError(ConnectErrorKind::Gone { peer })) = cause.downcast_ref() {
                    *cause = ConnectError(ConnectErrorKind::NotHere { peer: peer.clone() }).into();
                }
            }
            show!(
                &self.help,
                HELP,
                "fell back to another transport",
                peer_host = path.address.identity().host(),
                transport = self.transports[failed].name,
                cause = path.passed_over[failed],
                fallback = self.transports[path.passed_over.len()].name,
            );
        }
    }

    /// `cause` is why the connection broke, if it did.
    fn report_released(&mut self, peer: Peer, returned: Vec<(OpId, Buffer)>, cause: Option<Cause>) {
        let Some(path) = self.paths.get(peer) else {
            return;
        };
        let (transports, closed) = (&self.transports, &self.closed);
        self.engine.released(peer, returned, || {
            let node = path.address.identity().to_string().into();
            let error = match cause.zip(transports.get(path.passed_over.len())) {
                Some((cause, transport)) => Error::PeerLost {
                    peer,
                    node,
                    transport: transport.name,
                    cause,
                },
                None => Error::Unreachable {
                    peer,
                    node,
                    reasons: path.reasons(transports, closed),
                },
            };
            tracing::debug!(%peer, %error, "the peer has ended");
            error
        });
    }
}
