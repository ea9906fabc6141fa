//! Validating a peer's rails, and going on without one that does not work.
//!
//! | The rail that fails | What happens |
//! |---|---|
//! | a spare, once this end is ready | its queue pair is destroyed, and the peer told |
//! | any other, before the connection is reported | both ends set up again without it |
//! | the first afterwards, or the last | the peer is lost |

use std::time::Instant;

use btl::Peer;
use btl::help::show;
use btl::transport::{Cause, Sink};

use super::OpenIbModule;
use crate::HELP;
use crate::connection::Connection;
use crate::error::{Failure, RailFailure};
use crate::protocol::RailSet;
use crate::setup::message::Message;
use crate::setup::{Event, State};
use crate::verbs::Verbs;

impl<V: Verbs> OpenIbModule<V> {
    /// Handles the completions of validations, and starts or fails those that are due.
    pub(super) fn serve_validations(&mut self, now: Instant, sink: &mut dyn Sink) {
        if self.validating.is_empty() {
            self.next_validation = None;
            return;
        }
        // The node calls `progress` only once a peer is connected, so poll here.
        self.arm_and_poll();
        self.process_backlog(sink);
        for peer in self.validating.clone() {
            let connection = self.endpoints.get_mut(peer).and_then(|it| it.activated());
            if let Some(Err(cause)) = connection.map(|it| it.validate(&mut self.host, now)) {
                self.abort(peer, cause, sink);
            }
        }
        self.arm_and_poll();
        self.process_backlog(sink);
        let mut deadlines = Vec::new();
        self.validating.retain(|&peer| {
            let connection = self.endpoints.get_mut(peer).and_then(|it| it.activated());
            let unvalidated = connection.filter(|it| !it.is_validated());
            deadlines.extend(
                unvalidated
                    .as_ref()
                    .and_then(|it| it.validation_deadline(now)),
            );
            unvalidated.is_some()
        });
        self.next_validation = deadlines.into_iter().min();
    }

    /// Returns the rail failure that the peer can outlive, or else the cause of its end.
    pub(super) fn survivable(&self, peer: Peer, cause: Cause) -> Result<RailFailure, Cause> {
        let (Some(failure), Some(endpoint)) = (
            cause.downcast_ref::<RailFailure>(),
            self.endpoints.get(peer),
        ) else {
            return Err(cause);
        };
        let RailFailure { position, cause } = failure.clone();
        let cause = endpoint.explain(&self.host, position, cause);
        let is_needed = match endpoint.state {
            State::Connected => endpoint.usable.first() == Some(position),
            _ => endpoint.usable.without(position).first().is_none(),
        };
        match is_needed {
            true => {
                let path = endpoint.describe(&self.host, position);
                Err(Failure::Path { path, cause }.into())
            }
            false => Ok(RailFailure { position, cause }),
        }
    }

    /// Goes on without a rail whose failure is [survivable](Self::survivable).
    pub(super) fn lose_rail(&mut self, peer: Peer, failure: RailFailure, sink: &mut dyn Sink) {
        let RailFailure { position, cause } = failure;
        self.poll_before_destroying();
        let endpoint = self.endpoints.get_mut(peer);
        let endpoint = endpoint.filter(|it| !matches!(it.state, State::Failed(_)));
        let Some(endpoint) = endpoint.filter(|it| it.usable.contains(position)) else {
            return;
        };
        let (kept, is_spare) = (
            endpoint.usable.without(position),
            endpoint.usable.first() != Some(position),
        );
        let Some(connection) = endpoint.activated().filter(|_| is_spare) else {
            return self.start_again(peer, kept, &cause, sink);
        };
        connection.lose_spare(&mut self.host, position);
        self.send_control(peer, &Message::RailLost(position as u8));
        self.keep_rails(peer, kept, &cause);
        // The queue pair's number is free again, and may still be on completions.
        self.poll_into_backlog();
        self.discard_late_completions();
        self.trim();
        self.with_connection(peer, Connection::flush);
    }

    pub(super) fn peer_lost_rail(&mut self, peer: Peer, position: usize, sink: &mut dyn Sink) {
        if (self.endpoints.get(peer)).is_some_and(|it| it.usable.contains(position)) {
            self.abort(peer, RailFailure::at(position, Failure::PeerLostRail), sink);
        }
        self.with_connection(peer, |connection, host| {
            connection.peer_lost_spare(position);
            connection.flush(host)
        });
    }

    /// Drops a connection that has not been reported, and offers one on fewer rails.
    pub(super) fn start_again(
        &mut self,
        peer: Peer,
        kept: RailSet,
        cause: &Cause,
        sink: &mut dyn Sink,
    ) {
        self.poll_before_destroying();
        let Some(endpoint) = self.endpoints.get_mut(peer) else {
            return;
        };
        let (_, rest) = endpoint.retire(&mut self.host);
        self.destroy(rest.into_iter().collect());
        self.validating.retain(|&other| other != peer);
        self.keep_rails(peer, kept, cause);
        self.finish_draining(self.host.clock.now());
        self.trim();
        self.advance(peer, Event::FewerRails, sink);
    }

    /// Drops the rails that are not in `kept`, with a warning for each. They must hold no share.
    fn keep_rails(&mut self, peer: Peer, kept: RailSet, cause: &Cause) {
        let (Some(endpoint), host) = (self.endpoints.get_mut(peer), &mut self.host) else {
            return;
        };
        for position in endpoint.usable.iter().filter(|&it| !kept.contains(it)) {
            let device = endpoint.device(host, position);
            host.devices[device].queues[endpoint.cq_pairs[position]].remove_peer(None);
            host.counters.lost_rails += 1;
            let path = endpoint.describe(host, position);
            show!(host.help, HELP, "rail lost", path, cause);
            endpoint.failed.push((position, cause.clone()));
        }
        let before = endpoint.first_device(host);
        endpoint.usable = kept;
        let after = endpoint.first_device(host);
        host.devices[before].buffer_users -= 1;
        host.devices[after].buffer_users += 1;
    }
}
