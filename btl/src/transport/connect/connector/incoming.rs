//! The listener's side: accepts, drops strangers, and answers those who prove the secret.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::io::Errno;

use super::{Connector, LISTENER, LaneId, Role, SocketId};
use crate::Address;
use crate::help::show;
use crate::process::random;
use crate::proof::{Key, Nonce, Nonces, OPENING_LEN, TAG_LEN, Unproved, nonce_of};
use crate::transport::connect::handshake::{ADDRESS_WANTED, CONFIRMATION, Introduction, Verdict};
use crate::transport::connect::handshake::{connection_in, key_of, key_of_client, mask_of};
use crate::transport::connect::listing::Listing;
use crate::transport::connect::{
    ACCEPTS_PER_SERVICE, ConnectError, Exhausted, HELP, Lane, Strangers, socket,
};
use crate::transport::{Admission, Context, EventFd, Interest, NodeId, Round, Sink};

/// How far an accepted socket has come.
#[derive(Clone, Copy, Debug)]
pub(super) enum Caller {
    /// It has not greeted.
    Stranger,
    /// Its response is due. It has no deadline, since the caller may be busy.
    Challenged(Nonces),
    /// It waits for an answer.
    Parked(NodeId, Round, Lane),
    /// It has been asked for its address.
    Asked(NodeId, Round),
    /// It has been welcomed, and its confirmation is due.
    Welcomed(LaneId),
}

/// The listening socket, and the callers that have not finished their handshake.
#[derive(Debug)]
pub(super) struct Acceptor {
    listener: OwnedFd,
    key: Key,
    /// Given up when descriptors run out, so that a caller can be told so and need not hang.
    spare: Option<EventFd>,
    /// A service's client stays here until it has connected, so that it cannot hold sockets by
    /// stalling.
    strangers: Strangers<SocketId>,
    /// The nonces of the challenged callers. A second use of one is refused, so that a replayed
    /// greeting holds only one socket.
    challenged: HashSet<Nonce>,
    /// Oldest first, which is the caller's best address if it has tried several.
    parked: Vec<SocketId>,
    /// The addresses that callers have sent, for the node.
    introduced: Vec<Address>,
}

impl Acceptor {
    pub(super) fn new(listener: OwnedFd, spare: EventFd, context: &Context<'_>) -> Self {
        Self {
            listener,
            key: key_of(context.identity),
            challenged: HashSet::new(),
            spare: Some(spare),
            strangers: Strangers::new(context.params),
            parked: Vec::new(),
            introduced: Vec::new(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.strangers.deadline()
    }

    /// Takes a socket off the list that its stage has put it on.
    pub(super) fn unlist(&mut self, id: SocketId, caller: Caller) {
        match caller {
            Caller::Challenged(nonces) => drop(self.challenged.remove(&nonces.caller)),
            Caller::Parked(..) => self.parked.retain(|&other| other != id),
            Caller::Stranger | Caller::Asked(..) | Caller::Welcomed(_) => {}
        }
    }

    pub(super) fn lift_deadline(&mut self, id: SocketId) {
        self.strangers.remove(id);
    }

    #[cfg(test)]
    pub(super) fn stop_listening(&self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }

    /// Whether the process has a descriptor beyond those in use.
    fn regain_spare(&mut self) -> bool {
        self.spare = self.spare.take().or_else(|| EventFd::new().ok());
        self.spare.is_some()
    }
}

impl Connector {
    pub(super) fn accept_callers(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_SERVICE {
            match socket::accept(&self.acceptor.listener) {
                Ok(fd) => self.take_in(fd, now),
                Err(Errno::AGAIN) => return,
                // That caller has gone, and the next may be there.
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                // Without a free descriptor `accept` fails even when nobody calls.
                Err(Errno::MFILE | Errno::NFILE) if !self.is_called() => return,
                Err(Errno::MFILE | Errno::NFILE) if self.free_a_descriptor(now) => {}
                Err(errno) => return self.pause_listener(errno, now),
            }
        }
    }

    fn is_called(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut listener = [PollFd::new(&self.acceptor.listener, PollFlags::IN)];
        poll(&mut listener, Some(&Timespec::default())) != Ok(0)
    }

    fn free_a_descriptor(&mut self, now: Instant) -> bool {
        match self.acceptor.strangers.dispensable(now) {
            Some(id) => self.evict(id).is_some(),
            None => self.acceptor.spare.take().is_some(),
        }
    }

    fn pause_listener(&mut self, errno: Errno, now: Instant) {
        self.acceptor.strangers.pause(errno, &self.help, now);
        self.watch_listener(Interest::None);
    }

    fn watch_listener(&self, interest: Interest) {
        // Changing an existing watch needs no resources.
        let _ = self
            .epoll
            .modify(&self.acceptor.listener, LISTENER, interest);
    }

    fn take_in(&mut self, fd: OwnedFd, now: Instant) {
        if let Listing::Tcp { interfaces, .. } = &self.listing {
            let served = socket::local_address(&fd).is_ok_and(|own| interfaces.serves(own.ip()));
            if !served || socket::tune(&fd, self.peer_timeout).is_err() {
                return;
            }
        }
        let id = match self.register(fd, Role::Incoming(Caller::Stranger), Interest::Read) {
            Ok(id) => id,
            Err(errno) => return self.pause_listener(errno, now),
        };
        self.acceptor.strangers.push(id, (), now);
        self.hear_caller(id);
        while let Some(oldest) = self.acceptor.strangers.surplus() {
            self.evict_unless_greeted(oldest);
        }
    }

    fn evict_unless_greeted(&mut self, oldest: SocketId) {
        self.hear_caller(oldest);
        if self.acceptor.strangers.oldest() == Some(oldest) {
            tracing::debug!("dropped a caller that did not greet");
            self.evict(oldest);
        }
    }

    fn evict(&mut self, id: SocketId) -> Option<OwnedFd> {
        if let Role::Incoming(Caller::Welcomed(lane_id)) = self.sockets[id.0].role {
            self.lane_state(lane_id)?.welcomed = None;
        }
        self.release(id)
    }

    pub(super) fn run_acceptor_timers(&mut self, now: Instant) {
        while let Some(oldest) = self.acceptor.strangers.expired(now) {
            self.evict_unless_greeted(oldest);
        }
        if self.acceptor.strangers.end_pause(now) {
            self.watch_listener(Interest::Read);
        }
    }

    /// Reads what an accepted socket has to say.
    pub(super) fn hear_caller(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.0];
        let Role::Incoming(caller) = socket.role else {
            return;
        };
        let due = match caller {
            Caller::Stranger => OPENING_LEN,
            Caller::Challenged(_) => TAG_LEN + Introduction::LEN,
            Caller::Asked(..) => match socket.inbox.first_chunk() {
                Some(len) => 2 + usize::from(u16::from_le_bytes(*len)).min(Address::MAX_LEN),
                None => 2,
            },
            Caller::Parked(..) | Caller::Welcomed(_) => 1,
        };
        let open = socket::receive(&socket.fd, &mut socket.inbox, due).is_ok();
        match (caller, open, &socket.inbox[..]) {
            (_, true, []) => {}
            (Caller::Stranger, true, _) => self.hear_greeting(id),
            (Caller::Challenged(nonces), true, _) => self.hear_response(id, nonces),
            (Caller::Asked(..), true, read) if due == 2 || read.len() < due => {}
            (Caller::Asked(node, round), true, _) => self.hear_address(id, node, round),
            (Caller::Welcomed(lane_id), true, [CONFIRMATION]) => self.confirmed(id, lane_id),
            (Caller::Welcomed(lane_id), ..) => self.welcome_lapsed(id, lane_id),
            _ => drop(self.release(id)),
        }
    }

    fn hear_greeting(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.0];
        let mut greeted = self.acceptor.key.read_greeting(&socket.inbox);
        if let (Err(Unproved::WrongKey), Some(nonce)) = (greeted, nonce_of(&socket.inbox)) {
            greeted = key_of_client(&self.identity, nonce).read_greeting(&socket.inbox);
            socket.is_client = true;
        }
        let caller = match greeted {
            Ok(None) => return,
            Ok(Some(nonce)) => nonce,
            Err(why) => {
                let _ = why.answer().map(|answer| socket::send(&socket.fd, &answer));
                return self.drop_unproved(id);
            }
        };
        let challenged = random().and_then(|listener| {
            let nonces = Nonces { caller, listener };
            let challenge = self.key_for(id, nonces).challenge(nonces);
            socket::send(&self.sockets[id.0].fd, &challenge).map(|()| nonces)
        });
        match challenged {
            Ok(nonces) if self.acceptor.challenged.insert(caller) => {
                if !self.sockets[id.0].is_client {
                    self.acceptor.lift_deadline(id);
                }
                self.advance(id, Caller::Challenged(nonces));
            }
            _ => drop(self.release(id)),
        }
    }

    fn key_for(&self, id: SocketId, nonces: Nonces) -> Key {
        match self.sockets[id.0].is_client {
            true => key_of_client(&self.identity, nonces.caller),
            false => self.acceptor.key.clone(),
        }
    }

    fn hear_response(&mut self, id: SocketId, nonces: Nonces) {
        let socket = &self.sockets[id.0];
        let Some((response, rest)) = socket.inbox.split_at_checked(TAG_LEN) else {
            return;
        };
        if self
            .key_for(id, nonces)
            .check_response(nonces, response)
            .is_err()
        {
            return self.drop_unproved(id);
        }
        let Ok(it) = Introduction::decode(rest) else {
            return;
        };
        let is_that_client = it.caller.is_client()
            && it.caller.connection() == connection_in(nonces.caller)
            && it.lane == Lane::MAIN;
        match socket.is_client && !is_that_client {
            true => self.drop_unproved(id),
            false => self.park(id, Caller::Parked(it.caller, it.round, it.lane)),
        }
    }

    fn park(&mut self, id: SocketId, stage: Caller) {
        self.advance(id, stage);
        self.acceptor.parked.push(id);
    }

    fn ask_for_address(&mut self, id: SocketId, node: NodeId, round: Round) {
        self.advance(id, Caller::Asked(node, round));
        let socket = &mut self.sockets[id.0];
        socket.was_asked = true;
        if socket::send(&socket.fd, &[ADDRESS_WANTED]).is_err() {
            self.release(id);
        }
    }

    fn hear_address(&mut self, id: SocketId, node: NodeId, round: Round) {
        match Address::from_bytes(&self.sockets[id.0].inbox[2..]) {
            Ok(address) if address.identity().node() == node => {
                let address = address.masked(mask_of(&self.identity, node));
                self.acceptor.introduced.push(address);
                self.park(id, Caller::Parked(node, round, Lane::MAIN));
            }
            _ => drop(self.release(id)),
        }
    }

    fn drop_unproved(&mut self, id: SocketId) {
        tracing::debug!("dropped a caller that did not prove the secret");
        self.release(id);
    }

    fn advance(&mut self, id: SocketId, stage: Caller) {
        let socket = &mut self.sockets[id.0];
        socket.inbox = Vec::new();
        if let Role::Incoming(was) = std::mem::replace(&mut socket.role, Role::Incoming(stage)) {
            self.acceptor.unlist(id, was);
        }
    }

    pub(super) fn admit_callers(&mut self, sink: &mut dyn Sink) {
        (self.acceptor.introduced.drain(..)).for_each(|address| sink.introduce(address));
        // Turn away the newest first, since that one took the spare descriptor.
        while !self.acceptor.regain_spare()
            && let Some(&id) = self.acceptor.parked.last()
        {
            self.turn_away_exhausted(id, sink);
        }
        for id in self.acceptor.parked.clone() {
            let Role::Incoming(Caller::Parked(node, round, lane)) = self.sockets[id.0].role else {
                continue;
            };
            match self.admission(node, round, lane, sink) {
                Admission::Accept(peer) => self.welcome(id, (peer, lane), node),
                Admission::Refuse(refusal) => self.dismiss(id, Verdict::Refused(refusal)),
                Admission::Later if self.sockets[id.0].was_asked || lane != Lane::MAIN => {}
                Admission::Later if sink.wants_address(node) => {
                    self.ask_for_address(id, node, round);
                }
                Admission::Later => {}
            }
        }
    }

    fn admission(
        &mut self,
        node: NodeId,
        round: Round,
        lane: Lane,
        sink: &mut dyn Sink,
    ) -> Admission {
        if lane == Lane::MAIN {
            return sink.admit(node, round);
        }
        let peer = self.by_node.get(&node).copied();
        peer.filter(|&peer| {
            self.lane_state((peer, Lane::MAIN))
                .is_some_and(|it| it.settled)
        })
        .map_or(Admission::Later, Admission::Accept)
    }

    fn turn_away_exhausted(&mut self, id: SocketId, sink: &mut dyn Sink) {
        let limit = Exhausted::process_files();
        show!(self.help, HELP, "cannot accept", limit);
        let role = self.sockets[id.0].role;
        self.dismiss(id, Verdict::Exhausted);
        if let Role::Incoming(Caller::Parked(node, round, Lane::MAIN)) = role
            && let Admission::Accept(peer) = sink.admit(node, round)
            && self
                .lane_state((peer, Lane::MAIN))
                .is_some_and(|it| !it.settled)
        {
            self.fail((peer, Lane::MAIN), ConnectError::from(limit).into());
        }
    }

    fn dismiss(&mut self, id: SocketId, verdict: Verdict) {
        if let Some(socket) = self.release(id) {
            let _ = socket::send(&socket, &[verdict.encode()]);
        }
    }

    fn welcome(&mut self, id: SocketId, lane_id: LaneId, caller: NodeId) {
        let own = self.identity.node().as_known_to(caller);
        let Some(state) = self.lane_state(lane_id) else {
            return;
        };
        if state.settled || state.welcomed.is_some() {
            // A second address of the same call. It stays parked until the caller closes it.
            return;
        }
        state.welcomed = Some(id);
        self.advance(id, Caller::Welcomed(lane_id));
        if own < caller {
            // If both sides went on, each could confirm its own call.
            self.hang_up(lane_id);
        }
        if socket::send(&self.sockets[id.0].fd, &[Verdict::Welcome.encode()]).is_err() {
            self.welcome_lapsed(id, lane_id);
        }
    }

    fn confirmed(&mut self, id: SocketId, lane_id: LaneId) {
        if let Some(state) = self.lane_state(lane_id) {
            state.welcomed = None;
        }
        if let Some(socket) = self.release(id) {
            self.succeed(lane_id, socket);
        }
    }

    fn welcome_lapsed(&mut self, id: SocketId, lane_id: LaneId) {
        self.release(id);
        if let Some(state) = self.lane_state(lane_id) {
            state.welcomed = None;
        }
        // The node expects an outcome now, and calling back is the way to learn which.
        if lane_id.1 == Lane::MAIN {
            self.connect(lane_id.0);
        }
    }
}
