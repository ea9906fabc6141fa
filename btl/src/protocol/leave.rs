//! Ending a peer: the turns of its goodbye, and the events that report its end.

use std::time::{Duration, Instant};

use super::lifecycle::{Action, End, Input, Sending, Turn};
use super::links::Ended;
use super::report::{Report, Shortfall};
use super::{Deferred, Engine, Notice, TransportId, Wire};
use crate::config::LONGEST_CLOSE_TIMEOUT;
use crate::{Buffer, Error, OpId, Peer};

impl Engine {
    /// Starts deleting a peer. A [`Notice::Deleted`] follows.
    pub(crate) fn delete(&mut self, peer: Peer, now: Instant, timeout: Duration) {
        let timeout = timeout.min(LONGEST_CLOSE_TIMEOUT);
        let deadline = now + timeout;
        self.step(peer, Input::Delete { deadline }, None);
        if let Some(link) = self.links.get_mut(peer)
            && link.lifecycle.is_leaving()
        {
            let flow = link.flow();
            flow.close_timeout = flow.close_timeout.min(timeout);
            flow.list(&mut self.shared);
        }
        self.shared.moved = true;
    }

    /// Deletes a peer at once, with no goodbye. A [`Notice::Deleted`] follows.
    pub(crate) fn abort(&mut self, peer: Peer) {
        self.step(peer, Input::Abort, None);
    }

    /// Takes the goodbye of a leaving peer as far as it can go now. Answers `true` if the node is
    /// to read all that has arrived, and, if the peer is alive, to call again `after_last_read`.
    pub(crate) fn advance_goodbye(
        &mut self,
        peer: Peer,
        wire: &mut impl Wire,
        now: Instant,
        after_last_read: bool,
    ) -> bool {
        while let Some(link) = self.links.get_mut(peer)
            && link.lifecycle.is_leaving()
        {
            let (lifecycle, config) = (link.lifecycle, &self.shared.config);
            let flow = link.flow();
            let turn = Turn {
                now,
                linger: config.linger,
                sending: flow.sending(),
                receiving: flow.inbound.is_busy() || !flow.serving.is_empty(),
                accepted: flow.accepted(),
                received: flow.received(),
                has_discarded: flow.discarded > 0,
                drained: lifecycle.has_said_goodbye()
                    && flow.control.is_empty()
                    && wire.is_drained(),
                after_last_read,
            };
            match self.transition(peer, Input::Turn(turn)) {
                Some(Action::LastRead) => return true,
                Some(action) => self.carry_out(peer, action, None),
                None => break,
            }
            self.pump(peer, wire);
        }
        false
    }

    /// Whether the transport can have no memory of the peer's operations to hand back.
    pub(crate) fn was_never_used(&self, peer: Peer) -> bool {
        self.links.get(peer).is_none_or(|link| link.flow.is_none())
    }

    /// Withdraws the offers that the peer has answered, or the transport would keep their memory.
    pub(crate) fn prepare_release(&mut self, peer: Peer, wire: &mut impl Wire) {
        if let Some(flow) = self.links.flow(peer) {
            flow.conclude_offers(&mut self.shared, wire);
        }
    }

    /// The transport has released the peer and returned these landings. Ends every operation, and
    /// tells the caller. `failure` gives the error for a peer that is lost or unreachable.
    pub(crate) fn released(
        &mut self,
        peer: Peer,
        returned: Vec<(OpId, Buffer)>,
        failure: impl FnOnce() -> Error,
    ) {
        let Some(Action::Report { end, deleted }) = self.transition(peer, Input::Released) else {
            return;
        };
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        let shared = &mut self.shared;
        shared.spare_landing = Vec::new();
        let error = match end {
            End::Goodbye(_) | End::Refused => Error::PeerLeft { peer },
            End::Broken | End::Unreachable { .. } => failure(),
            End::Aborted => Error::Aborted { peer },
            End::Unused | End::Held | End::TimedOut | End::Reported => Error::Cancelled { peer },
        };
        let (mut traffic, flow) = (link.traffic(), link.flow.take());
        let ledger = flow.as_ref().map(|flow| flow.ledger()).unwrap_or_default();
        let unsent = flow.as_ref().map_or(0, |flow| flow.unsent());
        let refusal = flow.as_ref().and_then(|flow| flow.first_refusal.clone());
        let timeout = flow.as_ref().map_or(Duration::ZERO, |it| it.close_timeout);
        let heard = flow.as_ref().map(|flow| flow.heard).unwrap_or_default();
        traffic.one_sided_completed = traffic.one_sided;
        traffic.abandoned += match end {
            End::Goodbye(_) => ledger.unconfirmed(end) + ledger.failed_operations,
            _ => unsent as u64,
        };
        let mut attached = Default::default();
        if let Some(mut flow) = flow {
            attached = std::mem::take(&mut flow.attached);
            flow.fail(shared, returned, &error);
        }

        let earlier = link.ended.as_ref().map_or(Report::Nothing, |it| it.report);
        let is_unopened = shared.unopened.remove(&peer).is_some();
        let report = match is_unopened {
            true => {
                let error = Box::new(error.clone());
                shared.deferred.push_back(Deferred::NotOpened(peer, error));
                Report::Nothing
            }
            false => ledger.report(end, deleted, earlier),
        };
        match report {
            Report::Nothing => {}
            Report::Left { undelivered } => {
                let notice = (undelivered > 0).then_some(Notice::Undelivered(peer, undelivered));
                shared.notices.extend(notice);
                shared.notices.push_back(Notice::Left(peer));
            }
            Report::Lost => shared.notices.push_back(Notice::Lost(peer, error.clone())),
            Report::Deleted(result) => {
                let result = result.map_err(|shortfall| match shortfall {
                    Shortfall::Undelivered(messages) => Error::Undelivered { peer, messages },
                    Shortfall::Unreceived(messages) => Error::Unreceived { peer, messages },
                    Shortfall::Ended => error.clone(),
                    Shortfall::TimedOut => Error::CloseTimeout {
                        peer,
                        timeout,
                        unsent,
                    },
                });
                let result = refusal.map_or(result, Err);
                shared.notices.push_back(Notice::Deleted(peer, result));
            }
        }
        let is_stale = deleted || is_unopened || link.is_replaced() || link.node.is_client();
        link.ended = Some(Box::new(Ended {
            error,
            report,
            traffic,
            heard,
        }));
        self.detach_everywhere(peer, attached);
        if is_stale && let Some(peer) = self.forget(peer) {
            let (first, cause) = (TransportId(0), None);
            let route = Deferred::Route { peer, first, cause };
            self.shared.deferred.push_back(route);
        }
    }

    /// Drops everything in flight, with no completions. It is for a node whose transports are gone.
    pub(crate) fn drop_work(&mut self) {
        for peer in self.peers().collect::<Vec<_>>() {
            self.links.get_mut(peer).map(|link| link.flow.take());
        }
        self.shared.notices.clear();
    }

    /// Whether all that was accepted for the peer has been handed to the transport and needs
    /// nothing more of this node. It fails if the peer has ended.
    pub(crate) fn is_sent(&self, peer: Peer) -> crate::Result<bool> {
        let link = self.links.checked(peer)?;
        match (&link.ended, &link.flow) {
            (Some(ended), _) => Err(ended.error.clone()),
            (None, Some(flow)) => Ok(flow.is_clear() || flow.sending() == Sending::Done),
            (None, None) => Ok(true),
        }
    }
}
