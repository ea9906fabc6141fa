//! The node: the engine of the protocol joined to its transports.

mod batching;
mod builder;
mod completions;
mod deferred;
mod event;
mod inspect;
mod joining;
mod mode;
mod one_sided;
mod operations;
mod poller;
mod procs;
mod progress;
mod regions;
mod scope;
mod segments;
mod send;
mod services;
mod sink;
mod stalls;
mod teardown;
mod unanswered;
mod wait;
mod waker;
mod wire;

use std::collections::VecDeque;
use std::fmt;
use std::time::Instant;

pub use builder::Builder;
pub use event::{Event, Incoming, Message};
pub use operations::Operations;
pub use scope::{Received, Scope};
pub use waker::Waker;

use crate::clock::Tick;
use crate::help::Help;
use crate::params::Params;
use crate::protocol::{Batch, Engine};
use crate::transport::{Cause, Clock, Module, PeerMap};
use crate::{Address, Peer, Traffic};

/// One end of all of a process's transfers.
///
/// A node does its work only inside the calls made on it, and has no thread of its own. It can
/// move between threads, and a process can have several. A forked child's copy refuses every call
/// with [`Error::Forked`](crate::Error::Forked), and holds none of its connections.
///
/// | To | Call |
/// |---|---|
/// | start | [`builder`](Node::builder), [`address`](Node::address), [`add_procs`](Node::add_procs) |
/// | serve clients, or be one | [`listen`](Node::listen), [`connect_to`](Node::connect_to) |
/// | send | [`send`](Node::send), [`send_owned`](Node::send_owned), [`send_with_header`](Node::send_with_header), [`send_vectored`](Node::send_vectored), [`send_now`](Node::send_now), [`batch`](Node::batch), [`wait_sent`](Node::wait_sent) |
/// | receive, and see operations end | [`progress`](Node::progress), [`wait`](Node::wait), [`drive`](Node::drive), [`wait_for`](Node::wait_for), [`with_context`](Node::with_context) |
/// | use borrowed memory | [`scope`](Node::scope) |
/// | open memory to peers | [`allocate_region`](Node::allocate_region), [`register_region`](Node::register_region), [`wait_for_change`](Node::wait_for_change), [`revoke`](Node::revoke) |
/// | reach theirs | [`put`](Node::put), [`get`](Node::get), [`fetch_add`](Node::fetch_add), [`compare_swap`](Node::compare_swap), [`flush`](Node::flush) |
/// | ask why | [`snapshot`](Node::snapshot), [`route`](Node::route), [`traffic`](Node::traffic), [`transports`](Node::transports) |
/// | stop | [`del_procs`](Node::del_procs), [`close`](Node::close), [`abort`](Node::abort), [`abandon`](Node::abandon), [`waker`](Node::waker) |
pub struct Node {
    /// The open transports, best first. They are dropped before the engine, whose memory their
    /// devices may use.
    transports: Vec<Transport>,
    engine: Engine,
    mode: mode::Mode,
    batch: Batch,
    /// The events that came up during a blocking deletion or a scope.
    kept: VecDeque<event::Kept>,
    /// The messages that handlers have left for scopes, but for those that the engine still has.
    set_aside: VecDeque<event::Kept>,
    paths: PeerMap<procs::Path>,
    unanswered: unanswered::Unanswered,
    services: Option<Box<services::Services>>,
    closed: Vec<Closed>,
    poller: poller::Poller,
    pace: wait::Pace,
    clock: Clock,
    /// When the descriptors were last looked at.
    tick: Tick,
    /// Whether to look at them in the next `progress`, whatever the time.
    service_now: bool,
    /// When to look next for work that has stopped moving.
    stall_check: Option<Instant>,
    address: Address,
    params: Params,
    help: Help,
    /// Whether to drop it with no goodbye.
    is_abandoned: bool,
}

struct Transport {
    module: Box<dyn Module>,
    name: &'static str,
    /// Whether `service` is to be called at the next look.
    due: bool,
    /// The totals of the peers that it no longer holds.
    past_traffic: Traffic,
}

/// A transport that the node was given and did not open.
struct Closed {
    name: &'static str,
    cause: Cause,
    /// How many of the open transports are better.
    rank: usize,
}

impl Node {
    /// The most peers that a node holds at a time.
    pub const MAX_PEERS: usize = 1 << 20;

    /// The longest header of a message.
    pub const MAX_HEADER: usize = crate::protocol::MAX_HEADER;

    /// Starts describing a node.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// What other nodes pass to [`Node::add_procs`] in order to reach this one.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Every parameter, with its value and where that came from.
    pub fn params(&self) -> &Params {
        &self.params
    }

    pub(crate) fn help(&self) -> &Help {
        &self.help
    }

    /// Whether the last `progress` moved anything, even with no event.
    #[inline]
    pub(crate) fn has_moved(&self) -> bool {
        self.engine.has_moved()
    }

    /// Fails if the peer has ended, though its last events may be still to come. Otherwise it opens
    /// a connection, through which the peer's end will show, and answers whether there was none.
    pub(crate) fn watch(&mut self, peer: Peer) -> crate::Result<bool> {
        self.engine.check_not_ended(peer)?;
        let is_unused = matches!(self.engine.status(peer)?, crate::Status::Unused);
        Ok(is_unused && self.connect(peer).is_ok())
    }

    /// Fails in a forked child, and after a handler has panicked.
    pub(crate) fn check_usable(&self) -> crate::Result<()> {
        self.mode.check()
    }

    /// Has every transport serviced soon, since a caller that had to wait may now be admitted.
    fn reconsider_callers(&mut self) {
        self.transports
            .iter_mut()
            .for_each(|transport| transport.due = true);
        self.service_now = true;
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transports: Vec<_> = self.transports.iter().map(|t| t.name).collect();
        let peers = self.snapshot().peers;
        f.debug_struct("Node")
            .field("id", &self.address.identity().node())
            .field("transports", &transports)
            .field("peers", &self.engine.peer_count())
            .field(
                "operations",
                &peers.iter().map(|it| it.operations).sum::<usize>(),
            )
            .field(
                "queued_bytes",
                &peers.iter().map(|it| it.queued_bytes).sum::<u64>(),
            )
            .finish_non_exhaustive()
    }
}

fn random<const N: usize>() -> crate::Result<[u8; N]> {
    crate::process::random().map_err(|errno| crate::Error::system("get random bytes", errno))
}
