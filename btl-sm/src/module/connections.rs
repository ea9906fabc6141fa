//! Making and ending connections, over their sockets.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use btl::params::Params;
use btl::transport::connect::{
    Backoff, ConnectError, Exhausted, Outcome, RetryPolicy, is_own_user,
};
use btl::transport::{Cause, Interest, ReadyList, Sink};
use btl::{Buffer, OpId, Peer};
use rustix::net::Shutdown;

use super::{SmModule, group};
use crate::channel::{Channel, Extent, Greeting};
use crate::control::ControlMessage;
use crate::error::{SmError, system};
use crate::process::Token;

/// The peers that are owed this node's hello, oldest first.
///
/// A hello carries descriptors, and the kernel limits those that a user has in flight. Nothing
/// signals that some have arrived, so the hellos are retried, all on one timer.
pub(super) struct UnsentHellos {
    peers: VecDeque<Peer>,
    policy: RetryPolicy,
    /// What is left of the budget since a hello last went out, and when the next attempt is due.
    retry: Option<(Backoff, Instant)>,
}

impl UnsentHellos {
    pub(super) fn new(params: &Params) -> Self {
        Self {
            peers: VecDeque::new(),
            policy: RetryPolicy::from_params(params),
            retry: None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry.as_ref().map(|&(_, due)| due)
    }

    /// Sets the timer, and answers `false` if the budget is spent.
    fn retry_later(&mut self, now: Instant) -> bool {
        let fresh = || (Backoff::new(self.policy, fastrand::u64(..)), now);
        let (backoff, due) = self.retry.get_or_insert_with(fresh);
        let pause = backoff.failed(Duration::ZERO);
        pause.map(|pause| *due = now + pause).is_some()
    }
}

fn is_too_many_in_flight(cause: &Cause) -> bool {
    matches!(
        cause.downcast_ref().and_then(ConnectError::exhausted),
        Some(Exhausted::FilesInFlight(_))
    )
}

impl SmModule {
    pub(super) fn serve_sockets(&mut self, now: Instant, sink: &mut dyn Sink) {
        // Handle closed sockets before new calls, so that a peer that reconnects finds its old
        // connection gone.
        for ready in self.epoll.poll(&mut ReadyList::<128>::default()) {
            if let Some(peer) = self.held.peer_at(ready.token as usize)
                && let Err(cause) = self.on_readable(peer, sink)
            {
                sink.failed(peer, cause);
            }
        }
        for outcome in self.connector.service(now, sink) {
            let (peer, result) = match outcome {
                Outcome::Connected { peer, socket, .. } => {
                    (peer, self.start_greeting(peer, socket))
                }
                Outcome::Failed { peer, cause } => (peer, Err(cause)),
                _ => continue,
            };
            if let Err(cause) = result {
                sink.failed(peer, cause);
            }
        }
        if self.unsent.deadline().is_none_or(|due| due <= now) {
            self.send_hellos(now, sink);
        }
        self.sweep_retained();
    }

    fn start_greeting(&mut self, peer: Peer, socket: OwnedFd) -> Result<(), Cause> {
        // A client can put any user id in its address, so ask the kernel.
        let is_client = self.held.get(peer).is_some_and(|it| it.node.is_client());
        if is_client && !self.config.allow_other_users && !is_own_user(&socket) {
            return Err(SmError::OtherUser.into());
        }
        self.epoll
            .add(&socket, peer.index() as u64, Interest::Read)
            .map_err(system("watch the peer's socket"))?;
        self.greetings.insert(peer, Greeting::new(socket));
        self.unsent.peers.push_back(peer);
        Ok(())
    }

    fn send_hellos(&mut self, now: Instant, sink: &mut dyn Sink) {
        let size = self.config.ring_size(self.held.len());
        let token = Token::of(&self.token);
        while let Some(peer) = self.unsent.peers.pop_front() {
            let Some(greeting) = self.greetings.get_mut(peer) else {
                continue;
            };
            match greeting.send(size, &self.bell_memory, group(peer) as u8, token) {
                Ok(()) => {
                    self.unsent.retry = None;
                    self.connect_if_greeted(peer, sink);
                }
                Err(cause) if is_too_many_in_flight(&cause) && self.unsent.retry_later(now) => {
                    return self.unsent.peers.push_front(peer);
                }
                Err(cause) => self.fail_greeting(peer, cause, sink),
            }
        }
        self.unsent.retry = None;
    }

    fn connect_if_greeted(&mut self, peer: Peer, sink: &mut dyn Sink) {
        if self.greetings.get(peer).is_some_and(Greeting::is_complete)
            && let Some((greeting, held)) = self.greetings.remove(peer).zip(self.held.get(peer))
            && let Some(channel) = greeting.finish(held.side, &self.help)
        {
            let limits = channel.limits(&self.config);
            self.channels.insert(peer, Box::new(channel));
            self.groups[group(peer)].push(peer);
            self.start_polling(1 << group(peer));
            sink.connected(peer, limits);
        }
    }

    fn fail_greeting(&mut self, peer: Peer, cause: Cause, sink: &mut dyn Sink) {
        if let Some(greeting) = self.greetings.remove(peer) {
            self.hang_up(&greeting.socket);
        }
        sink.failed(peer, cause);
    }

    fn on_readable(&mut self, peer: Peer, sink: &mut dyn Sink) -> Result<(), Cause> {
        if let Some(greeting) = self.greetings.get_mut(peer) {
            match greeting.receive(&self.config) {
                Ok(()) => self.connect_if_greeted(peer, sink),
                Err(cause) => self.fail_greeting(peer, cause, sink),
            }
        } else if let Some(channel) = self.channels.get_mut(peer)
            && let Err(cause) = channel.read_control_messages()
        {
            // Deliver what the peer wrote before it went. That is at most one ring's worth.
            channel.read_frames(peer, sink, Extent::All)?;
            return Err(cause);
        }
        Ok(())
    }

    pub(super) fn disconnect(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        let mut returned = Vec::new();
        for &peer in peers {
            self.held.remove(peer);
            self.connector.forget(peer);
            if let Some(greeting) = self.greetings.remove(peer) {
                self.hang_up(&greeting.socket);
            }
            if let Some(channel) = self.channels.remove(peer) {
                self.groups[group(peer)].retain(|&other| other != peer);
                channel.rings.reader.close();
                let Channel {
                    single_copy,
                    remote,
                    mappings,
                    ..
                } = *channel;
                let (landings, retained) = single_copy.close(&self.published);
                self.hang_up(&remote.socket);
                returned.extend(landings);
                mappings.close();
                self.retained
                    .extend(retained.zip(Arc::into_inner(remote.socket)));
            }
        }
        self.polled
            .retain(|&peer| self.channels.get(peer).is_some());
        (self.unsent.peers).retain(|&peer| self.greetings.get(peer).is_some());
        self.refused
            .retain(|&peer| self.channels.get(peer).is_some());
        self.sweep_retained();
        returned
    }

    /// Closes a peer's socket for the peer too, even if a forked child has a copy of it.
    fn hang_up(&self, socket: &OwnedFd) {
        self.epoll.remove(socket);
        let _ = rustix::net::shutdown(socket, Shutdown::Write);
    }

    fn sweep_retained(&mut self) {
        let is_open = |socket: &OwnedFd| loop {
            match ControlMessage::receive(socket) {
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(cause) => break !matches!(cause.downcast_ref(), Some(SmError::Closed)),
            }
        };
        self.retained
            .retain(|(retained, socket)| retained.is_in_use() && is_open(socket));
    }
}
