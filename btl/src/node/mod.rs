//! The node: the engine of the protocol joined to its transports.

mod batching;
mod builder;
mod deferred;
mod event;
mod inspect;
mod one_sided;
mod poller;
mod procs;
mod progress;
mod send;
mod sink;
mod teardown;
mod unanswered;
mod wait;
mod wire;

use std::collections::VecDeque;
use std::fmt;

pub use builder::Builder;
pub use event::{Event, Incoming, Message};

use crate::clock::Tick;
use crate::help::Help;
use crate::params::Params;
use crate::protocol::{Batch, Engine};
use crate::transport::{Cause, Clock, Module, PeerMap};
use crate::{Address, Traffic};

/// One end of all of a process's transfers.
///
/// A node does its work only inside the calls made on it, and has no thread of its own. It can
/// move between threads, and a process can have several.
///
/// | To | Call |
/// |---|---|
/// | start | [`builder`](Node::builder), [`address`](Node::address), [`add_procs`](Node::add_procs) |
/// | send | [`send`](Node::send), [`send_owned`](Node::send_owned), [`send_vectored`](Node::send_vectored), [`batch`](Node::batch), [`wait_sent`](Node::wait_sent) |
/// | receive, and see operations end | [`progress`](Node::progress), [`wait`](Node::wait) |
/// | open memory to peers | [`allocate_region`](Node::allocate_region), [`register_region`](Node::register_region), [`revoke`](Node::revoke) |
/// | reach theirs | [`put`](Node::put), [`get`](Node::get), [`fetch_add`](Node::fetch_add), [`compare_swap`](Node::compare_swap), [`flush`](Node::flush) |
/// | ask why | [`route`](Node::route), [`traffic`](Node::traffic), [`transports`](Node::transports) |
/// | stop | [`del_procs`](Node::del_procs), [`close`](Node::close) |
pub struct Node {
    /// The open transports, best first. They are dropped before the engine, whose memory their
    /// devices may use.
    transports: Vec<Transport>,
    engine: Engine,
    /// Whether a batching scope is open.
    batching: bool,
    batch: Batch,
    /// The events that came up during a blocking deletion.
    kept: VecDeque<event::Kept>,
    paths: PeerMap<procs::Path>,
    unanswered: unanswered::Unanswered,
    closed: Vec<Closed>,
    poller: poller::Poller,
    pace: wait::Pace,
    clock: Clock,
    /// When the descriptors were last looked at.
    tick: Tick,
    /// Whether to look at them in the next `progress`, whatever the time.
    service_now: bool,
    /// Set while a handler may run, and so left set by one that panics.
    in_handler: bool,
    address: Address,
    params: Params,
    help: Help,
    /// A forked child must not speak for its parent's node.
    pid: u32,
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

    /// Has every transport serviced soon, since whom they may admit has changed.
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
        f.debug_struct("Node")
            .field("id", &self.address.identity().node())
            .field("transports", &transports)
            .field("peers", &self.engine.peer_count())
            .finish_non_exhaustive()
    }
}

fn random<const N: usize>() -> crate::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })
    .map_err(|error| crate::Error::system("get random bytes", error))?;
    Ok(bytes)
}
