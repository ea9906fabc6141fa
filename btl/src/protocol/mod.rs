//! The protocol between two nodes, written once for every transport.
//!
//! While a transport runs its `progress`, the node cannot call it. So what arrives only changes
//! state here and leaves notes: a peer in `listed`, a [`Chore`], an event in `ready`. The node
//! works those off as soon as the transport returns.

mod batch;
mod flow;
mod frame;
mod frame_queue;
mod inbound;
mod link;
mod op;
mod outbound;
mod receive;
mod regions;
mod serve;
mod submit;
mod window;

use std::collections::VecDeque;
use std::time::Instant;

pub(crate) use batch::Batch;
pub(crate) use frame::{Atomic, Frame, message as message_label};
pub(crate) use inbound::{Fetching, POOL_PATIENCE};
pub(crate) use link::{Leaving, Link, Links, State, TransportId};
pub(crate) use op::{Cursor, MAX_OPS, Source, Target, Task};
pub(crate) use outbound::{Step, Wire};
pub(crate) use receive::Receiver;

use crate::config::Config;
use crate::event::Pending;
use crate::transport::wire::Truncated;
use crate::transport::{Cause, Clock, Pool, RegionId};
use crate::{Event, Peer};

/// A node, less its transports.
pub(crate) struct Engine {
    pub(crate) links: Links,
    pub(crate) regions: regions::Regions,
    pub(crate) shared: Shared,
    /// For each transport, how many of its peers are connecting or connected.
    pub(crate) active: Vec<usize>,
}

/// What all of a node's peers have in common.
pub(crate) struct Shared {
    /// Peers with something to send, start or report.
    pub(crate) listed: VecDeque<Peer>,
    pub(crate) chores: VecDeque<Chore>,
    /// Events that the handler has yet to see.
    pub(crate) ready: VecDeque<Pending>,
    /// Whether anything has moved since the node last asked.
    pub(crate) moved: bool,
    pub(crate) config: Config,
    pub(crate) serial: op::Serial,
    pub(crate) clock: Clock,
    pub(crate) pool: Pool,
    /// When a fetch last got a block of the pool.
    pool_served: Instant,
    scratch: Vec<u8>,
}

/// Work that needs a transport.
pub(crate) enum Chore {
    /// Let go of a broken link, and try the next transport if nothing can have been lost.
    End(Peer, Ending),
    /// The peer calls on a worse transport than the one that holds it.
    Follow(Peer, TransportId),
    WarnOfFallback(Peer),
    Attach(Peer, RegionId, u64),
    /// No peer uses this revoked region any more.
    Release(RegionId),
}

pub(crate) enum Ending {
    Left,
    /// The peer dropped a connection that was nearly made.
    HungUp(Cause),
    Failed(Cause),
}

/// Something that no honest peer of this version sends. It costs the peer its connection.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error(
        "the peer speaks protocol version {theirs} and this node version {ours}; \
         run the same btl release on every node"
    )]
    Version { theirs: u8, ours: u8 },
    #[error("the peer sent a frame that cannot be read")]
    UnknownFrame,
    #[error("the peer sent a frame that is {0}")]
    Truncated(#[from] Truncated),
    #[error("the peer sent an unexpected {0}")]
    Unexpected(&'static str),
    #[error("the peer sent more bytes than it had announced")]
    Overrun,
    #[error("the peer has more requests in flight than the protocol allows")]
    Flood,
    #[error("the peer reached for memory that it was not granted")]
    Trespass,
    #[error("the peer sent a ticket that the transport cannot use")]
    Ticket,
}

impl Engine {
    pub(crate) fn new(
        config: Config,
        clock: Clock,
        pool: Pool,
        transports: usize,
        first_generation: u32,
    ) -> Self {
        Self {
            links: Links::new(first_generation),
            regions: regions::Regions::new(),
            active: vec![0; transports],
            shared: Shared {
                listed: VecDeque::new(),
                chores: VecDeque::new(),
                ready: VecDeque::new(),
                moved: false,
                config,
                serial: op::Serial::default(),
                pool_served: clock.now(),
                clock,
                pool,
                scratch: Vec::new(),
            },
        }
    }

    /// Moves an idle peer on to connecting, and answers whether it was idle.
    pub(crate) fn mark_connecting(&mut self, peer: Peer) -> bool {
        let link = self.links.get_mut(peer);
        let Some(link) = link.filter(|link| matches!(link.state, State::Idle)) else {
            return false;
        };
        link.state = State::Connecting;
        self.active[link.transport.0] += 1;
        true
    }
}

impl Shared {
    /// Queues an event for the handler.
    pub(crate) fn emit(&mut self, event: Event<'static>) {
        self.ready.push_back(Pending::Other(event));
    }

    #[inline]
    pub(crate) fn has_notes(&self) -> bool {
        !(self.listed.is_empty() && self.chores.is_empty() && self.ready.is_empty())
    }
}
