//! The connector: its peers, its sockets and what it yields.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use slab::Slab;

use self::incoming::{Acceptor, Caller};
use self::outgoing::Call;
use super::dial::RouteId;
use super::error::list;
use super::listing::{Listing, Locality, Plan, Target, UnixName};
use super::{ConnectError, Interfaces, Lane, RetryPolicy, SocketSizes, settings, socket};
use crate::help::Help;
use crate::process::keep_files_free;
use crate::proof::Nonce;
use crate::transport::connect::ConnectErrorKind;
use crate::transport::{
    Cause, Clock, Context, Epoll, EventFd, Identity, Interest, NodeId, PeerMap, Reach, ReadyList,
    Round, Sink,
};
use crate::{Address, Peer};

/// How connecting ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The peer is connected, whichever side called.
    #[non_exhaustive]
    Connected {
        /// The peer.
        peer: Peer,
        /// Non-blocking, and closed on `exec` and in a forked child; write to it with
        /// `MSG_NOSIGNAL`. One to this very node reads what it writes, unless there is an
        /// `other_end`.
        ///
        /// A TCP socket has `TCP_NODELAY`, and fails within `btl.peer_timeout` of losing the other
        /// host. That takes `TCP_USER_TIMEOUT`, which also ends a connection whose paused reader
        /// leaves the window shut. Whoever may fill the window must clear it, and watch
        /// unacknowledged data itself.
        socket: OwnedFd,
        /// The other end, if `socket` is a Unix socket and the peer is this very node.
        other_end: Option<OwnedFd>,
    },
    /// The peer will not be connected.
    Failed {
        /// The peer.
        peer: Peer,
        /// A [`Refusal`](crate::transport::Refusal) or a [`ConnectError`], for [`Sink::failed`].
        cause: Cause,
    },
    /// One side's [`Connector::connect_lane`] has made a further connection.
    Lane {
        /// The peer, which is connected.
        peer: Peer,
        /// The lane that the caller named.
        lane: Lane,
        /// Set up like the main one.
        socket: OwnedFd,
    },
    /// This side's [`Connector::connect_lane`] has given up.
    LaneFailed {
        /// The peer, which stays connected.
        peer: Peer,
        /// The lane that the caller named.
        lane: Lane,
        /// Why the call failed.
        cause: Cause,
    },
}

/// One connection to one peer.
type LaneId = (Peer, Lane);

/// A socket's place in [`Connector::sockets`], and its epoll token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SocketId(usize);

const LISTENER: u64 = u64::MAX;

#[derive(Debug)]
struct KnownPeer {
    identity: Identity,
    round: Round,
    /// The peer's listing, which is far shorter than the plan that follows from it.
    listing: Box<[u8]>,
    /// Only the lanes on which something has happened.
    lanes: Vec<LaneState>,
}

#[derive(Debug)]
struct LaneState {
    lane: Lane,
    call: Option<Box<Call>>,
    /// The peer's call, which has been welcomed and is yet to be confirmed.
    welcomed: Option<SocketId>,
    /// It has had its outcome.
    settled: bool,
}

#[derive(Debug)]
struct Socket {
    fd: OwnedFd,
    role: Role,
    /// The start of the message that is due.
    inbox: Vec<u8>,
    /// Whether the caller has greeted as a service's client.
    is_client: bool,
    /// Whether it has been asked for its address.
    was_asked: bool,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Connecting(LaneId, RouteId),
    /// The listener's challenge is due.
    Greeted(LaneId, RouteId, Nonce),
    /// The listener has proved the secret, and its verdict is due.
    Introduced(LaneId, RouteId),
    Incoming(Caller),
}

/// Listens and dials for one transport, and yields one [`Outcome`] for each peer that either side
/// wants to connect. A peer costs no descriptor until then.
///
/// Watch [`descriptor`](Self::descriptor) and [`deadline`](Self::deadline), and call
/// [`service`](Self::service) from the module's own.
#[derive(Debug)]
pub struct Connector {
    identity: Identity,
    /// For a listener that asks. The node has it only once its transports are open.
    own_address: Option<Address>,
    listing: Listing,
    policy: RetryPolicy,
    peer_timeout: Duration,
    sizes: SocketSizes,
    help: Help,
    clock: Clock,
    seeds: fastrand::Rng,
    epoll: Epoll,
    acceptor: Acceptor,
    peers: PeerMap<KnownPeer>,
    by_node: HashMap<NodeId, Peer>,
    sockets: Slab<Socket>,
    timers: BTreeSet<(Instant, LaneId)>,
    outcomes: Vec<Outcome>,
    retries: u64,
}

impl Connector {
    /// Listens on an abstract Unix socket, which reaches the peers in this network namespace.
    pub fn unix(context: &Context<'_>) -> Result<Self, ConnectError> {
        let node = u128::from_le_bytes(context.identity.node().to_bytes());
        // One node may have several connectors.
        let name = UnixName((node ^ u128::from(fastrand::u64(..))).to_le_bytes());
        let listener = socket::listen_unix(name, backlog(context))
            .map_err(|errno| ConnectError::system("listen on a Unix socket", errno))?;
        Self::new(
            context,
            listener,
            Listing::Unix(name),
            SocketSizes::default(),
        )
    }

    /// Listens on a TCP port, for calls to `interfaces` and to loopback.
    pub fn tcp(context: &Context<'_>, interfaces: Interfaces) -> Result<Self, ConnectError> {
        Self::tcp_with(context, interfaces, SocketSizes::default())
    }

    /// [`Connector::tcp`], whose sockets all have these sizes.
    pub fn tcp_with(
        context: &Context<'_>,
        interfaces: Interfaces,
        sizes: SocketSizes,
    ) -> Result<Self, ConnectError> {
        let first = context.params.get(&settings::PORT_MIN) as u16;
        let more = context.params.get(&settings::PORT_RANGE) as u16 - 1;
        let ports = first..=first.saturating_add(if first == 0 { 0 } else { more });
        let ipv6 = interfaces.offered().iter().any(|it| it.address().is_ipv6());
        let (listener, port) = socket::listen_tcp(ipv6, ports, backlog(context), sizes)?;
        let advertised = context.params.get(&settings::ADVERTISE).into_iter();
        let advertised = advertised.map(|it| it.offer(port, first));
        let listing = Listing::Tcp {
            port,
            interfaces,
            advertised: advertised.collect::<Result<_, _>>()?,
        };
        Self::new(context, listener, listing, sizes)
    }

    fn new(
        context: &Context<'_>,
        listener: OwnedFd,
        listing: Listing,
        sizes: SocketSizes,
    ) -> Result<Self, ConnectError> {
        let failed = |error| ConnectError::system("watch a listener", error);
        let epoll = Epoll::new().map_err(failed)?;
        epoll
            .add(&listener, LISTENER, Interest::Read)
            .map_err(failed)?;
        let spare = EventFd::new().map_err(failed)?;
        let node = u128::from_le_bytes(context.identity.node().to_bytes());
        Ok(Self {
            identity: context.identity.clone(),
            own_address: None,
            listing,
            policy: RetryPolicy::from_params(context.params),
            peer_timeout: context.params.get(&settings::PEER_TIMEOUT),
            sizes,
            help: context.help.clone(),
            clock: context.clock.clone(),
            seeds: fastrand::Rng::with_seed(node as u64),
            epoll,
            acceptor: Acceptor::new(listener, spare, context),
            peers: PeerMap::default(),
            by_node: HashMap::new(),
            sockets: Slab::new(),
            timers: BTreeSet::new(),
            outcomes: Vec::new(),
            retries: 0,
        })
    }

    /// What a peer's connector needs in order to call this one. It carries its own version.
    pub fn address(&self) -> Vec<u8> {
        self.listing.encode()
    }

    /// Takes on a peer whose connector gave `address`, or says why it cannot be reached.
    pub fn add(&mut self, peer: Peer, identity: &Identity, address: &[u8], round: Round) -> Reach {
        match self.listing.plan(address, &self.identity, identity) {
            // A client is never called, so it may well be behind NAT.
            Err(ConnectError(ConnectErrorKind::NoRoute { .. })) if identity.node().is_client() => {}
            plan => drop(plan?),
        }
        let known = KnownPeer {
            listing: address.into(),
            identity: identity.clone(),
            round,
            lanes: Vec::new(),
        };
        self.forget(peer);
        self.by_node.insert(identity.node(), peer);
        self.peers.insert(peer, known);
        Ok(())
    }

    /// Drops a peer in whatever state it is. Nothing more is yielded about it.
    pub fn forget(&mut self, peer: Peer) {
        let Some(known) = self.peers.get(peer) else {
            return;
        };
        let node = known.identity.node();
        for lane in known.lanes.iter().map(|it| it.lane).collect::<Vec<_>>() {
            self.settle((peer, lane));
        }
        self.peers.remove(peer);
        if self.by_node.get(&node) == Some(&peer) {
            self.by_node.remove(&node);
        }
    }

    /// Starts calling a peer, unless its outcome is past or on its way.
    pub fn connect(&mut self, peer: Peer) {
        if let Some(plan) = self.plan(peer) {
            self.start_call((peer, Lane::MAIN), plan.targets, plan.locality);
        }
    }

    /// `None` for a peer that is never called.
    fn plan(&self, peer: Peer) -> Option<Plan> {
        let known = (self.peers.get(peer)).filter(|it| !it.identity.node().is_client())?;
        let plan = (self.listing).plan(&known.listing, &self.identity, &known.identity);
        plan.ok()
    }

    /// The TCP addresses that may lead to a peer, best first.
    pub fn routes(&self, peer: Peer) -> impl Iterator<Item = SocketAddr> {
        let targets = self.plan(peer).map(|plan| plan.targets);
        (targets.into_iter().flatten()).filter_map(|target| match target {
            Target::Tcp(address) => Some(address),
            Target::Unix(_) => None,
        })
    }

    /// Whether the peer is on another host or in another namespace, and not behind NAT. Only then
    /// are its routes separate ways to it.
    pub fn has_own_links(&self, peer: Peer) -> bool {
        (self.plan(peer)).is_some_and(|it| it.locality != Locality::Network && !it.is_mapped)
    }

    /// Calls a connected peer once more, at one of its [`routes`](Self::routes).
    ///
    /// Both sides get an [`Outcome::Lane`] if that works. If not, this side gets an
    /// [`Outcome::LaneFailed`], within a few seconds unless the peer is busy.
    pub fn connect_lane(&mut self, peer: Peer, lane: Lane, route: SocketAddr) {
        self.start_call(
            (peer, lane),
            [Target::Tcp(route)].into(),
            Locality::Elsewhere,
        );
    }

    /// Does what is due, and yields what has ended. It asks `sink` about callers, and
    /// reports nothing to it.
    pub fn service(&mut self, now: Instant, sink: &mut dyn Sink) -> Vec<Outcome> {
        self.own_address = self.own_address.take().or_else(|| sink.own_address());
        // Sockets come before timers, or a node that was busy would time out what has succeeded.
        self.poll_sockets(now);
        self.run_acceptor_timers(now);
        self.admit_callers(sink);
        self.run_timers(now);
        std::mem::take(&mut self.outcomes)
    }

    /// Readable when [`service`](Self::service) has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// When [`service`](Self::service) is due even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let call = self.timers.first().map(|&(due, _)| due);
        call.into_iter().chain(self.acceptor.deadline()).min()
    }

    /// How many attempts to connect were not the first at their address.
    pub fn retries(&self) -> u64 {
        self.retries
    }

    /// Where it listens, for [`Module::facts`](crate::transport::Module::facts).
    pub fn facts(&self) -> Vec<(String, String)> {
        match &self.listing {
            Listing::Unix(name) => vec![("socket".into(), Target::Unix(*name).to_string())],
            Listing::Tcp {
                port,
                interfaces,
                advertised,
            } => {
                let offered = interfaces.offered().iter();
                let mut facts = vec![
                    ("port".into(), port.to_string()),
                    (
                        "interfaces".into(),
                        list(offered.filter(|it| !it.is_spare())),
                    ),
                ];
                if !advertised.is_empty() {
                    let addresses = advertised.iter().map(|it| it.address);
                    facts.push(("advertised".into(), list(addresses)));
                }
                facts
            }
        }
    }

    fn poll_sockets(&mut self, now: Instant) {
        const BATCH: usize = 256;
        let mut list = ReadyList::<BATCH>::default();
        // Epoll takes turns among the ready sockets, so these batches cover them all.
        for _ in 0..=self.sockets.len() / BATCH {
            let ready = self.epoll.poll(&mut list);
            let is_last = ready.len() < BATCH;
            for token in ready.map(|it| it.token) {
                let id = SocketId(token as usize);
                // An earlier event may have given the id to another socket, which is harmless:
                // every step just tries its system call.
                match self.sockets.get(id.0).map(|socket| socket.role) {
                    Some(
                        Role::Connecting(lane_id, _)
                        | Role::Greeted(lane_id, ..)
                        | Role::Introduced(lane_id, _),
                    ) => {
                        self.step_call(id, now);
                        self.run_call(lane_id, now);
                    }
                    Some(Role::Incoming(_)) => self.hear_caller(id),
                    None if token == LISTENER => self.accept_callers(now),
                    None => {}
                }
            }
            if is_last {
                return;
            }
        }
    }

    fn lane_state(&mut self, (peer, lane): LaneId) -> Option<&mut LaneState> {
        let lanes = &mut self.peers.get_mut(peer)?.lanes;
        if !lanes.iter().any(|state| state.lane == lane) {
            lanes.reserve_exact(1);
            lanes.push(LaneState {
                lane,
                call: None,
                welcomed: None,
                settled: false,
            });
        }
        lanes.iter_mut().find(|state| state.lane == lane)
    }

    /// Closes whatever a lane still has open, for good.
    fn settle(&mut self, id: LaneId) {
        self.hang_up(id);
        let Some(state) = self.lane_state(id) else {
            return;
        };
        state.settled = true;
        if let Some(socket) = state.welcomed.take() {
            self.release(socket);
        }
    }

    fn succeed(&mut self, (peer, lane): LaneId, socket: OwnedFd) {
        self.settle((peer, lane));
        tracing::debug!(%peer, lane = lane.0, "connected");
        self.outcomes.push(match lane {
            Lane::MAIN => Outcome::Connected {
                peer,
                socket,
                other_end: None,
            },
            lane => Outcome::Lane { peer, lane, socket },
        });
    }

    fn fail(&mut self, (peer, lane): LaneId, cause: Cause) {
        self.settle((peer, lane));
        tracing::debug!(%peer, lane = lane.0, %cause, "not connected");
        self.outcomes.push(match lane {
            Lane::MAIN => Outcome::Failed { peer, cause },
            lane => Outcome::LaneFailed { peer, lane, cause },
        });
    }

    fn register(
        &mut self,
        fd: OwnedFd,
        role: Role,
        interest: Interest,
    ) -> rustix::io::Result<SocketId> {
        keep_files_free(&fd);
        let token = self.sockets.vacant_key() as u64;
        self.epoll
            .add(&fd, token, interest)
            .map_err(socket::errno_of)?;
        Ok(SocketId(self.sockets.insert(Socket {
            fd,
            role,
            inbox: Vec::new(),
            is_client: false,
            was_asked: false,
        })))
    }

    /// Stops watching a socket. Dropping the result closes it.
    fn release(&mut self, id: SocketId) -> Option<OwnedFd> {
        let socket = self.sockets.try_remove(id.0)?;
        if let Role::Incoming(caller) = socket.role {
            self.acceptor.unlist(id, caller);
            self.acceptor.lift_deadline(id);
        }
        self.epoll.remove(&socket.fd);
        Some(socket.fd)
    }
}

fn backlog(context: &Context<'_>) -> i32 {
    context.params.get(&settings::BACKLOG) as i32
}
