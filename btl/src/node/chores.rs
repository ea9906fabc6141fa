//! What follows from a transport's reports, once the transport can be called again.

use super::Node;
use crate::help::show;
use crate::protocol::{Chore, Ending, State, TransportId};
use crate::transport::{Cause, Landing};
use crate::{Error, Event, HELP, OpId, Peer};

#[derive(Debug, thiserror::Error)]
#[error("the peer could not use it, and called on another transport")]
struct PeerMovedOn;

impl Node {
    pub(super) fn do_chores(&mut self) {
        while let Some(chore) = self.engine.shared.chores.pop_front() {
            self.engine.shared.moved = true;
            match chore {
                Chore::End(peer, ending) => self.on_broken(peer, ending),
                Chore::Follow(peer, transport) => self.follow(peer, transport),
                Chore::WarnOfFallback(peer) => self.warn_of_fallback(peer),
                Chore::Attach(peer, region, secret) => {
                    let link = self.engine.links.get(peer);
                    if let Some(link) = link.filter(|link| matches!(link.state, State::Up)) {
                        let module = &mut *self.transports[link.transport.0].module;
                        self.engine.attach(peer, region, secret, module);
                    }
                }
                Chore::Release(region) => {
                    self.transports
                        .iter_mut()
                        .for_each(|t| t.module.unexport(region));
                    self.engine.release_region(region);
                }
            }
        }
    }

    /// Takes peers from the transports that hold them, and returns the landings those still had.
    pub(super) fn release(&mut self, peers: &[Peer]) -> Vec<(OpId, Landing)> {
        let mut held = vec![Vec::new(); self.transports.len()];
        for &peer in peers {
            if let Some(link) = self.engine.links.get_mut(peer).filter(|link| link.held) {
                held[link.transport.0].push(peer);
                // The transport would take these for being read still, and keep their memory.
                for &(id, _) in link.flow.iter().flat_map(|flow| &flow.answered_offers) {
                    self.transports[link.transport.0].module.withdraw(peer, id);
                }
                let state = std::mem::replace(&mut link.state, State::Idle);
                self.engine.active[link.transport.0] -= usize::from(!matches!(state, State::Idle));
                link.held = false;
                link.refresh();
                self.engine.shared.pool.leave_line(peer);
            }
        }
        self.reconsider_callers();
        let batches = self
            .transports
            .iter_mut()
            .zip(held)
            .filter(|(_, peers)| !peers.is_empty());
        batches
            .flat_map(|(transport, peers)| transport.module.del_procs(&peers))
            .collect()
    }

    fn on_broken(&mut self, peer: Peer, ending: Ending) {
        let Some(link) = self.engine.links.get(peer) else {
            return;
        };
        let error = match ending {
            Ending::Left => Error::PeerLeft { peer },
            // It may have deleted this node just then, and a second call finds that out.
            Ending::HungUp(_) if !link.called_again => {
                let transport = link.transport;
                self.link_mut(peer).called_again = true;
                return self.start_over(peer, transport);
            }
            Ending::Failed(cause) | Ending::HungUp(cause) if link.their_round.is_none() => {
                let next = TransportId(link.transport.0 + 1);
                return self.fall_back(peer, cause, next);
            }
            Ending::Failed(cause) | Ending::HungUp(cause) => Error::PeerLost {
                peer,
                node: link.address.identity().to_string().into(),
                transport: self.transports[link.transport.0].name,
                cause,
            },
        };
        self.end(peer, error);
    }

    fn follow(&mut self, peer: Peer, transport: TransportId) {
        if let Some(link) = self.engine.links.get(peer)
            && matches!(
                link.state,
                State::Idle | State::Connecting | State::Greeting(_)
            )
            && link.transport < transport
        {
            self.fall_back(peer, PeerMovedOn.into(), transport);
        }
    }

    /// Hands a peer, to which nothing of the application's has been sent, to a worse transport.
    fn fall_back(&mut self, peer: Peer, cause: Cause, next: TransportId) {
        tracing::debug!(%peer, %cause, "could not connect; trying the next transport");
        let link = self.link_mut(peer);
        link.gave_up_on = Some(link.transport);
        link.passed_over.resize(next.0, cause);
        self.start_over(peer, next);
    }

    /// Connects anew, on the first transport from `next` on that reaches the peer.
    fn start_over(&mut self, peer: Peer, next: TransportId) {
        self.release(&[peer]);
        let link = self.link_mut(peer);
        if link.leaving.is_some_and(|leaving| leaving.said_goodbye) {
            return self.end(peer, Error::PeerLeft { peer });
        }
        link.traffic.retries += 1;
        link.flow().control = Default::default();
        self.assign(vec![peer], next);
        match self.engine.links.get(peer) {
            Some(link) if !link.held => self.end(peer, self.unreachable(link)),
            _ => self.start_connecting(peer),
        }
    }

    fn warn_of_fallback(&self, peer: Peer) {
        if let Some(link) = self.engine.links.get(peer)
            && let Some(TransportId(failed)) = link.gave_up_on
        {
            show!(
                &self.help,
                HELP,
                "fell back to another transport",
                peer_host = link.address.identity().host(),
                transport = self.transports[failed].name,
                cause = link.passed_over[failed],
                fallback = self.transports[link.transport.0].name,
            );
        }
    }

    /// Ends a link that the application did not end, or not in time.
    fn end(&mut self, peer: Peer, error: Error) {
        tracing::debug!(%peer, %error, "the link has ended");
        let link = self.link_mut(peer);
        if link.leaving.is_some() {
            let unsent = link.flow.as_ref().map_or(0, |flow| flow.unsent());
            let result = if unsent == 0 {
                Ok(())
            } else {
                Err(error.clone())
            };
            self.shut(peer, &error);
            return self.forget(peer, result);
        }
        self.shut(peer, &error);
        self.link_mut(peer).state = State::Ended(Box::new(error.clone()));
        self.engine.shared.emit(match error {
            Error::PeerLeft { .. } => Event::Left(peer),
            error => Event::Lost { peer, error },
        });
    }

    /// Releases all that a peer uses, and ends its operations with `error`.
    pub(super) fn shut(&mut self, peer: Peer, error: &Error) {
        let returned = self.release(&[peer]);
        let link = self.link_mut(peer);
        if let Some(flow) = link.flow.take() {
            link.traffic.abandoned += flow.unsent() as u64;
            flow.fail(&mut self.engine.shared, returned, error);
            self.engine.detach_everywhere(peer);
        }
    }
}
