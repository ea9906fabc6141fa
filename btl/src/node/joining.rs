//! A server and a client that have added each other, until a transport has connected them.
//!
//! The service's socket stays open meanwhile. Its end tells each side at once that the other has
//! gone, and a transport may take it over. The application knows nothing of the peer yet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::sink::{NodeSink, Receiver};
use super::{Node, Transport};
use crate::protocol::TransportId;
use crate::service::{Message, Socket, Token};
use crate::transport::connect::RetryPolicy;
use crate::transport::{Admission, Round, ServiceRoute};
use crate::{Error, Peer, Status};

/// How long a client gives one transport, before it tries the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum NotConnected {
    #[error("it has not connected within {CONNECT_TIMEOUT:?}")]
    TooSlow,
    #[error("the server has closed the connection")]
    HungUp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The peer is a client.
    Admit,
    /// The peer is a server, and this node's call has the same token.
    Call,
}

#[derive(Default)]
pub(super) struct Joinings {
    table: BTreeMap<Token, Joining>,
    by_peer: HashMap<Peer, Token>,
    timers: BTreeSet<(Instant, Token)>,
    /// Those whose socket is due to go to a transport.
    adopting: Vec<(Token, TransportId, OwnedFd)>,
}

struct Joining {
    peer: Peer,
    purpose: Purpose,
    /// `None` once it is a transport's, or closed.
    socket: Option<Socket>,
    /// Whether the client has made its last connection: it has said so, or given up the socket.
    is_final: bool,
    /// Its entry in [`Joinings::timers`].
    timer: Option<Instant>,
}

impl Joinings {
    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn tokens(&self) -> Vec<Token> {
        self.table.keys().copied().collect()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|first| first.0)
    }

    /// Queues a socket for [`Module::adopt`](crate::transport::Module::adopt), and marks the
    /// transport due so that this happens in the next `service`.
    fn adopt(&mut self, token: Token, (id, transport): (TransportId, &mut Transport), to: Socket) {
        self.adopting.push((token, id, to.into_fd()));
        transport.due = true;
    }

    fn set_timer(&mut self, token: Token, due: Option<Instant>) {
        if let Some(joining) = self.table.get_mut(&token) {
            if let Some(old) = std::mem::replace(&mut joining.timer, due) {
                self.timers.remove(&(old, token));
            }
            self.timers.extend(due.map(|due| (due, token)));
        }
    }

    fn remove(&mut self, token: Token) -> Option<Joining> {
        self.set_timer(token, None);
        self.adopting.retain(|adoption| adoption.0 != token);
        let joining = self.table.remove(&token)?;
        self.by_peer.remove(&joining.peer);
        Some(joining)
    }
}

impl Node {
    fn joinings(&mut self) -> &mut Joinings {
        &mut self.open_services().joinings
    }

    fn joining_of(&self, peer: Peer) -> Option<Token> {
        self.services.as_ref()?.joinings.by_peer.get(&peer).copied()
    }

    pub(super) fn begin_joining(&mut self, peer: Peer, socket: Socket, why: Purpose, now: Instant) {
        let (token, timeout) = (
            socket.token(),
            RetryPolicy::from_params(&self.params).timeout,
        );
        let joining = Joining {
            peer,
            purpose: why,
            socket: Some(socket),
            is_final: false,
            timer: None,
        };
        let joinings = self.joinings();
        joinings.table.insert(token, joining);
        joinings.by_peer.insert(peer, token);
        joinings.set_timer(token, (why == Purpose::Admit).then_some(now + timeout));
    }

    /// Drops the peer, if there is one, with no event.
    pub(super) fn abandon_joining(&mut self, token: Token) {
        if let Some(joining) = self.joinings().remove(token) {
            self.engine.abort(joining.peer);
        }
    }

    /// The engine waits for a client to call, which one whose last connection has failed never will.
    pub(super) fn await_client(&mut self, peer: Peer) {
        if let Some(token) = self.joining_of(peer)
            && self.joinings().table[&token].is_final
        {
            self.abandon_joining(token);
        }
    }

    fn make_final(&mut self, token: Token) {
        let joining = self.joinings().table.get_mut(&token);
        joining.into_iter().for_each(|it| it.is_final = true);
    }

    /// Both sides have said hello.
    pub(super) fn finish_joining(&mut self, peer: Peer) {
        if let Some(token) = self.joining_of(peer) {
            self.open_services().take_call(token);
            if let Some(socket) = self.joinings().remove(token).and_then(|it| it.socket) {
                // If the other side has finished too, it has closed its end.
                let _ = socket.send(&Message::Done);
            }
        }
    }

    /// Ends the joining of a peer that has failed before it was connected.
    pub(super) fn fail_joining(&mut self, peer: Peer, error: Error) {
        if let Some(token) = self.joining_of(peer)
            && let Some(joining) = self.joinings().remove(token)
        {
            let has_hung_up = joining.socket.is_none() || matches!(error, Error::PeerLeft { .. });
            let reset = || io::Error::new(io::ErrorKind::ConnectionReset, error.clone());
            let trouble = has_hung_up.then(reset);
            self.fail_call(token, error, trouble);
        }
    }

    /// Starts connecting to a server on `transport`. Answers whether the transport must call the
    /// server itself.
    pub(super) fn call_server(&mut self, peer: Peer, transport: TransportId) -> bool {
        let Some(token) = self.joining_of(peer) else {
            return false;
        };
        let (held_by, now) = (&mut self.transports[transport.0], self.clock.now());
        let Some(joinings) = self.services.as_mut().map(|it| &mut it.joinings) else {
            return false;
        };
        let calls = !matches!(held_by.module.service_route(), ServiceRoute::Socket(_));
        joinings.set_timer(token, calls.then_some(now + CONNECT_TIMEOUT));
        if calls {
            return true;
        }
        let socket = joinings
            .table
            .get_mut(&token)
            .and_then(|it| it.socket.take());
        match socket.filter(|it| it.send(&Message::Adopt(held_by.name.into())).is_ok()) {
            Some(socket) => joinings.adopt(token, (transport, held_by), socket),
            None => self.engine.failed(peer, NotConnected::HungUp.into()),
        }
        self.service_now = true;
        false
    }

    /// Reads a socket that is ready, and answers whether it is a joining peer's.
    pub(super) fn hear_joining(&mut self, token: Token) -> bool {
        let Some(joining) = self.joinings().table.get_mut(&token) else {
            return false;
        };
        let (peer, purpose) = (joining.peer, joining.purpose);
        let heard = joining.socket.as_mut().map(Socket::receive);
        let Some(heard) = heard.and_then(Result::transpose) else {
            return true;
        };
        let socket = joining.socket.take();
        let adopts = |it: &Transport| {
            matches!(&heard, Ok(Message::Adopt(name)) if name == it.name)
                && matches!(it.module.service_route(), ServiceRoute::Socket(_))
        };
        let adopter = self.transports.iter().position(adopts).map(TransportId);
        let has_called = !self.engine.is_connecting(peer)
            && !matches!(self.engine.status(peer), Ok(Status::Unused));
        match (heard, adopter.zip(socket), &mut self.services) {
            (Ok(Message::Done), ..) if purpose == Purpose::Call => {}
            (Ok(Message::Done), ..) if has_called => self.make_final(token),
            (_, Some((id, socket)), Some(services)) if purpose == Purpose::Admit => {
                (services.joinings).adopt(token, (id, &mut self.transports[id.0]), socket);
            }
            _ => {
                self.abandon_joining(token);
                let trouble = io::ErrorKind::ConnectionReset.into();
                self.fail_call(token, Error::PeerLeft { peer }, Some(trouble));
            }
        }
        true
    }

    /// Hands sockets to the transports that are ready for them, and runs the timers.
    pub(super) fn advance_joinings(&mut self, now: Instant, receiver: &mut impl Receiver) {
        // It may hand a server to the transport that takes over the socket.
        self.run_deferred();
        while let Some(&(due, token)) = self.joinings().timers.first()
            && due <= now
        {
            self.joinings().set_timer(token, None);
            match self
                .joinings()
                .table
                .get(&token)
                .map(|it| (it.purpose, it.peer))
            {
                Some((Purpose::Call, peer)) => {
                    self.engine.failed(peer, NotConnected::TooSlow.into());
                }
                _ => self.abandon_joining(token),
            }
        }
        for (token, transport, socket) in std::mem::take(&mut self.joinings().adopting) {
            let Some(peer) = self.joinings().table.get(&token).map(|it| it.peer) else {
                continue;
            };
            match self.admit_to(peer, transport) {
                Admission::Accept(_) => {
                    self.make_final(token);
                    let sink = &mut NodeSink {
                        engine: &mut self.engine,
                        unanswered: &mut self.unanswered,
                        transport,
                        receiver,
                    };
                    self.transports[transport.0]
                        .module
                        .adopt(peer, socket, sink);
                }
                Admission::Later => self.joinings().adopting.push((token, transport, socket)),
                Admission::Refuse(refusal) => {
                    tracing::debug!(%peer, %refusal, "the service's socket found no transport");
                    self.abandon_joining(token);
                }
            }
        }
    }

    /// The socket counts as the peer's call on `transport`, which may first move the peer there.
    fn admit_to(&mut self, peer: Peer, transport: TransportId) -> Admission {
        let Some(node) = self.paths.get(peer).map(|it| it.address.identity().node()) else {
            return Admission::Later;
        };
        let mut ask = || {
            let admission = self.engine.admit(transport, node, Round(0));
            self.run_deferred();
            admission.unwrap_or(Admission::Later)
        };
        match ask() {
            Admission::Later => ask(),
            admission => admission,
        }
    }
}
