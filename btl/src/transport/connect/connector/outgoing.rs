//! The caller's side: carries out what a [`Dial`] decides.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{Connector, LaneId, Outcome, Role, SocketId};
use crate::Peer;
use crate::help::show;
use crate::process::random;
use crate::proof::{Nonce, OPENING_LEN};
use crate::transport::Cause;
use crate::transport::Interest;
use crate::transport::connect::dial::{Action, Dial, Event, Failure, RouteId, State};
use crate::transport::connect::handshake::{ADDRESS_WANTED, CONFIRMATION, Introduction, Verdict};
use crate::transport::connect::handshake::{key_of, mask_of, nonce_for};
use crate::transport::connect::listing::{Listing, Locality, Target};
use crate::transport::connect::{
    ConnectError, ConnectErrorKind, HELP, Lane, RouteFailure, Trouble, error, socket,
};
use crate::transport::connect::{LOOPBACK, lacks_loopback};

/// On one host an attempt succeeds at once or was dropped, and a death must be noticed soon.
const LOCAL_ATTEMPT_TIMEOUT: Duration = Duration::from_millis(250);
const LOCAL_BACKOFF_MAX: Duration = Duration::from_millis(700);
/// A server that has just answered at its service's port is up. If this port does not answer too,
/// a firewall is in the way.
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// A peer that is connected on one lane is up too. This is time for TCP to send a SYN three times.
const LANE_TIMEOUT: Duration = Duration::from_secs(4);

/// What one step on a socket came to. `None` if it has to wait.
type Stepped = rustix::io::Result<Option<Event>>;

#[derive(Debug)]
pub(super) struct Call {
    dial: Dial,
    targets: Box<[Target]>,
    locality: Locality,
    /// One for each target.
    sockets: Vec<Option<SocketId>>,
    /// Its entry in [`Connector::timers`].
    timer: Option<Instant>,
}

impl Connector {
    pub(super) fn start_call(&mut self, id: LaneId, targets: Box<[Target]>, locality: Locality) {
        let Some(known) = self.peers.get(id.0) else {
            return;
        };
        let mut policy = self.policy;
        if locality != Locality::Elsewhere {
            policy.attempt_timeout = policy.attempt_timeout.min(LOCAL_ATTEMPT_TIMEOUT);
            policy.backoff_max = policy.backoff_max.min(LOCAL_BACKOFF_MAX);
        }
        if known.identity.node().is_server() {
            policy.timeout = policy.timeout.min(SERVER_TIMEOUT);
        }
        if id.1 != Lane::MAIN {
            policy.timeout = policy.timeout.min(LANE_TIMEOUT);
        }
        let same_network = locality == Locality::Network;
        let now = self.clock.now();
        let dial = Dial::new(targets.len(), policy, same_network, &mut self.seeds, now);
        if let Some(state) = self.lane_state(id)
            && !state.settled
            && state.call.is_none()
            && state.welcomed.is_none()
        {
            state.call = Some(Box::new(Call {
                dial,
                sockets: vec![None; targets.len()],
                targets,
                locality,
                timer: None,
            }));
            self.reschedule(id);
        }
    }

    /// Ends this side's call, if there is one.
    pub(super) fn hang_up(&mut self, id: LaneId) {
        let Some(call) = self.lane_state(id).and_then(|state| state.call.take()) else {
            return;
        };
        if let Some(due) = call.timer {
            self.timers.remove(&(due, id));
        }
        for socket in call.sockets.into_iter().flatten() {
            self.release(socket);
        }
    }

    pub(super) fn run_timers(&mut self, now: Instant) {
        while let Some(&(due, id)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            if self.by_node.get(&self.identity.node()) == Some(&id.0) {
                self.connect_to_self(id.0);
            } else if let Some(call) = self.call(id) {
                call.dial.tick(now);
                self.run_call(id, now);
            }
        }
    }

    fn connect_to_self(&mut self, peer: Peer) {
        let ends = match self.listing {
            Listing::Unix(_) => socket::unix_pair().map(|(one, other)| (one, Some(other))),
            Listing::Tcp { .. } => {
                socket::tcp_mirror(self.peer_timeout, self.sizes).map(|both| (both, None))
            }
        };
        self.settle((peer, Lane::MAIN));
        self.outcomes.push(match ends {
            Ok((socket, other_end)) => Outcome::Connected {
                peer,
                socket,
                other_end,
            },
            Err(_) if matches!(self.listing, Listing::Tcp { .. }) && lacks_loopback(LOOPBACK) => {
                let cause = ConnectError(ConnectErrorKind::NoLoopback).into();
                Outcome::Failed { peer, cause }
            }
            Err(errno) => Outcome::Failed {
                peer,
                cause: ConnectError::system("connect a node to itself", errno).into(),
            },
        });
    }

    /// Carries out the call's actions, and then its end if it has come to one.
    pub(super) fn run_call(&mut self, id: LaneId, now: Instant) {
        while let Some(call) = self.call(id)
            && let Some(action) = call.dial.next_action()
        {
            match action {
                Action::Open(route) => self.open(id, route, now),
                Action::CheckDelivery(route) => self.check_delivery(id, route, now),
                Action::Close(route) => {
                    if let Some(socket) = call.sockets[route.0].take() {
                        self.release(socket);
                    }
                }
            }
        }
        match self.call(id).map(|call| call.dial.state().clone()) {
            Some(State::Calling) => self.reschedule(id),
            Some(State::Welcomed(route)) => self.confirm(id, route),
            Some(State::Failed(failure)) => self.give_up(id, failure),
            None => {}
        }
    }

    fn open(&mut self, id: LaneId, route: RouteId, now: Instant) {
        let Some(call) = self.call(id) else { return };
        let (target, failures) = (call.targets[route.0], call.dial.failures(route));
        // Without loopback the call would follow a default route, and only time out.
        if failures == 1 && matches!(target, Target::Tcp(address) if lacks_loopback(address.ip())) {
            return self.tell(id, route, Event::Broke(Trouble::NoLoopback), now);
        }
        self.retries += u64::from(failures > 0);
        let opened = socket::dial(target, self.peer_timeout, self.sizes)
            .and_then(|fd| self.register(fd, Role::Connecting(id, route), Interest::Write));
        match (opened, self.call(id)) {
            (Ok(socket), Some(call)) => {
                call.sockets[route.0] = Some(socket);
                // On one host it has connected already.
                self.step_call(socket, now);
            }
            (Err(errno), _) => self.tell(id, route, Event::Broke(Trouble::of(errno)), now),
            (Ok(socket), None) => drop(self.release(socket)),
        }
    }

    fn check_delivery(&mut self, id: LaneId, route: RouteId, now: Instant) {
        let socket = self.call(id).and_then(|call| call.sockets[route.0]);
        let delivered = matches!(self.listing, Listing::Unix(_))
            || socket.is_some_and(|socket| socket::is_acknowledged(&self.sockets[socket.0].fd));
        let event = match delivered {
            true => Event::Delivered,
            false => Event::Broke(Trouble::of(Errno::TIMEDOUT)),
        };
        self.tell(id, route, event, now);
    }

    /// Takes the next step of the handshake, as far as the socket allows.
    pub(super) fn step_call(&mut self, socket: SocketId, now: Instant) {
        let (id, route, stepped) = match self.sockets[socket.0].role {
            Role::Connecting(id, route) => (id, route, self.greet(socket, id, route)),
            Role::Greeted(id, route, nonce) => (id, route, self.respond(socket, id, route, nonce)),
            Role::Introduced(id, route) => (id, route, self.read_verdict(socket, id)),
            Role::Incoming(_) => return,
        };
        if let Some(event) = stepped.unwrap_or_else(|errno| Some(Event::Broke(Trouble::of(errno))))
        {
            self.tell(id, route, event, now);
        }
    }

    fn greet(&mut self, id: SocketId, lane_id: LaneId, route: RouteId) -> Stepped {
        let Some(known) = self.peers.get(lane_id.0) else {
            return Ok(None);
        };
        let nonce = nonce_for(known.identity.node(), random()?);
        let socket = &mut self.sockets[id.0];
        match socket::send(&socket.fd, &key_of(&known.identity).greet(nonce)) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            sent => sent?,
        }
        self.epoll
            .modify(&socket.fd, id.0 as u64, Interest::Read)
            .map_err(socket::errno_of)?;
        socket.role = Role::Greeted(lane_id, route, nonce);
        Ok(Some(Event::Greeted))
    }

    fn respond(&mut self, id: SocketId, lane_id: LaneId, route: RouteId, nonce: Nonce) -> Stepped {
        let Some(known) = self.peers.get(lane_id.0) else {
            return Ok(None);
        };
        let socket = &mut self.sockets[id.0];
        socket::receive(&socket.fd, &mut socket.inbox, OPENING_LEN)?;
        let response = match key_of(&known.identity).respond(nonce, &socket.inbox) {
            Ok(Some(response)) => response,
            Ok(None) => return Ok(None),
            Err(_) => return Ok(Some(Event::Broke(Trouble::Stranger))),
        };
        let introduction = Introduction {
            caller: self.identity.node().as_known_to(known.identity.node()),
            round: known.round,
            lane: lane_id.1,
        };
        socket::send(
            &socket.fd,
            &[&response[..], &introduction.encode()].concat(),
        )?;
        (socket.role, socket.inbox) = (Role::Introduced(lane_id, route), Vec::new());
        Ok(Some(Event::Delivered))
    }

    fn read_verdict(&mut self, id: SocketId, lane_id: LaneId) -> Stepped {
        let socket = &mut self.sockets[id.0];
        socket::receive(&socket.fd, &mut socket.inbox, 1)?;
        if let ([ADDRESS_WANTED], Some(own), Some(known)) = (
            &socket.inbox[..],
            &self.own_address,
            self.peers.get(lane_id.0),
        ) && known.identity.node().is_member()
        {
            socket.inbox.clear();
            let own = own.masked(mask_of(&known.identity, self.identity.node()));
            let len = (own.as_bytes().len() as u16).to_le_bytes();
            return socket::send(&socket.fd, &[&len, own.as_bytes()].concat()).map(|()| None);
        }
        let verdict = socket.inbox.first().map(|&byte| Verdict::decode(byte));
        Ok(verdict.map(|it| it.map_or(Event::Broke(Trouble::Stranger), Event::Answered)))
    }

    /// How far this node's call to a peer has come, for
    /// [`Module::describe`](crate::transport::Module::describe).
    pub fn describe(&self, peer: Peer) -> Option<String> {
        let mut lanes = self.peers.get(peer)?.lanes.iter();
        let call = lanes
            .find(|state| state.lane == Lane::MAIN)?
            .call
            .as_ref()?;
        let stages = (call.targets.iter().zip(&call.sockets).enumerate()).map(
            |(route, (target, socket))| {
                let role = socket.map(|socket| self.sockets[socket.0].role);
                match (role, call.dial.last_setback(RouteId(route))) {
                    (Some(Role::Introduced(..)), _) => {
                        format!("{target}: the peer answers, and has yet to add this node")
                    }
                    (Some(Role::Greeted(..)), _) => {
                        format!("{target}: the host took the call, and no program has answered")
                    }
                    (_, Some(setback)) => format!("{target}: not connected yet ({setback})"),
                    (_, None) => format!("{target}: not connected yet"),
                }
            },
        );
        Some(error::list(stages))
    }

    fn tell(&mut self, id: LaneId, route: RouteId, mut event: Event, now: Instant) {
        if let Event::Broke(trouble) = &event {
            tracing::trace!(peer = %id.0, route = route.0, %trouble, "attempt failed");
            // The process id may be another host's, so every address gets its chance.
            let is_last = |it: &mut Call| {
                it.locality != Locality::Elsewhere && it.dial.others_have_failed(route)
            };
            if self.call(id).is_some_and(is_last) && self.has_ended(id.0) {
                event = Event::PeerGone;
            }
        }
        if let Some(call) = self.call(id) {
            call.dial.handle(route, event, now);
        }
    }

    fn has_ended(&self, peer: Peer) -> bool {
        let known = self.peers.get(peer);
        known
            .and_then(|known| known.identity.pid_seen_from(&self.identity))
            .is_some_and(crate::process::has_ended)
    }

    fn confirm(&mut self, id: LaneId, route: RouteId) {
        let socket = self.call(id).and_then(|call| call.sockets[route.0].take());
        if let Some(socket) = socket.and_then(|socket| self.release(socket)) {
            // If this fails the peer has just left, which the socket's user will find out.
            let _ = socket::send(&socket, &[CONFIRMATION]);
            self.succeed(id, socket);
        }
    }

    fn give_up(&mut self, id: LaneId, failure: Failure) {
        let welcomed = self
            .lane_state(id)
            .is_some_and(|state| state.welcomed.is_some());
        if welcomed && !matches!(failure, Failure::Refused(_)) {
            // The peer's own call has got through, and may be confirmed any moment.
            return self.hang_up(id);
        }
        if let Some(cause) = self.explain(id, failure) {
            self.fail(id, cause);
        }
    }

    fn explain(&mut self, id: LaneId, failure: Failure) -> Option<Cause> {
        let identity = &self.peers.get(id.0)?.identity;
        let (peer, is_namesake) = (
            identity.to_string(),
            identity.host() == self.identity.host(),
        );
        let ends = match failure {
            Failure::Refused(refusal) => return Some(refusal.into()),
            Failure::PeerExhausted => {
                return Some(ConnectError(ConnectErrorKind::PeerExhausted { peer }).into());
            }
            Failure::Gone if is_namesake => {
                return Some(ConnectError(ConnectErrorKind::Gone { peer }).into());
            }
            Failure::Gone => return Some(ConnectError(ConnectErrorKind::NotHere { peer }).into()),
            Failure::Unreachable(ends) => ends,
        };
        match &ends[..] {
            [(_, Trouble::Exhausted(limit)), ..] => return Some(ConnectError::from(*limit).into()),
            [(_, Trouble::NoLoopback)] => {
                return Some(ConnectError(ConnectErrorKind::NoLoopback).into());
            }
            _ => {}
        }
        let routes: Vec<_> = (self.call(id)?.targets.iter().zip(ends))
            .map(|(target, (backoff, last))| RouteFailure {
                address: target.to_string(),
                attempts: backoff.attempts(),
                spent: backoff.spent(),
                last,
            })
            .collect();
        if id.1 == Lane::MAIN && routes.iter().any(RouteFailure::suggests_backlog) {
            let routes = error::list(&routes);
            show!(self.help, HELP, "cannot connect", peer, routes);
        }
        Some(ConnectError(ConnectErrorKind::Unreachable { peer, routes }).into())
    }

    fn call(&mut self, id: LaneId) -> Option<&mut Call> {
        self.lane_state(id)?.call.as_deref_mut()
    }

    fn reschedule(&mut self, id: LaneId) {
        let Some(call) = self.call(id) else { return };
        let next = call.dial.deadline();
        if let Some(due) = std::mem::replace(&mut call.timer, next) {
            self.timers.remove(&(due, id));
        }
        self.timers.extend(next.map(|due| (due, id)));
    }
}
