//! The protocol between two nodes, written once for every transport.
//!
//! The [`Engine`] takes the application's calls, what transports report, and the time. It writes
//! frames through a [`Wire`], and leaves [`Notice`]s for the application and [`Deferred`] work for
//! the node. Work is deferred because a transport cannot be called while it is reporting.

mod attachments;
mod backlog;
mod batch;
mod credit;
mod direction;
mod flow;
mod frame;
mod frame_queue;
mod inbound;
mod inspect;
mod leave;
mod lifecycle;
mod links;
mod notice;
mod op;
mod outbound;
mod peers;
mod receive;
mod regions;
mod remainder;
mod report;
mod segments;
mod serve;
mod submit;
mod turn;
mod unfinished;
mod window;
mod wire;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

pub(crate) use batch::{Batch, unpack};
pub(crate) use frame::{Atomic, BATCH, MAX_HEADER, message as message_label};
pub(crate) use inbound::LandingRequest;
pub(crate) use notice::{Choice, Landed, Notice, Returned};
pub(crate) use op::{Detail, Extras, Target, Task};
pub(crate) use receive::Arrived;
pub(crate) use regions::Revocation;
pub(crate) use wire::{TransportId, Wire};

use attachments::Windows;
use backlog::Backlog;
use bytes::TryGetError;
use credit::{Credit, Grants};
use direction::Direction;
use frame::Verdict;
use frame_queue::FrameQueue;
use inbound::Inbound;
use op::Ops;
use outbound::Queues;
use regions::Terms;
use serve::Serving;
use submit::Blocked;
use unfinished::{StallWatch, Unfinished};
use window::Mapped;

use crate::clock::Tick;
use crate::config::Config;
use crate::process::Process;
use crate::region::{Name, Narrowing};
use crate::transport::{Cause, Limits, Pool, PoolUsage, RegionId};
use crate::{Buffer, Error, OpId, Peer, Traffic};

/// The state of a node apart from its transports.
pub(crate) struct Engine {
    links: links::Links,
    regions: regions::Regions,
    shared: Shared,
    /// For each transport, how many of its peers are connecting or connected.
    active: Vec<usize>,
}

/// The traffic between a node and one peer. Each step of the protocol has a module of its methods.
struct Flow {
    /// A message shorter than this may go straight to the transport, if there is credit. It is 0
    /// unless the peer is up and nothing has to go first.
    direct_below: usize,
    credit: Credit,
    /// Whole messages go straight to the handler while their cost adds up to less than this. It is
    /// 0 unless one is in order now.
    direct_until: u64,
    grants: Grants,
    /// When a frame last came from the peer.
    heard: Tick,
    /// What has left and what has completed are not counted here, but in [`Flow::totals`].
    traffic: Traffic,

    peer: Peer,
    limits: Limits,
    direction: Direction,
    /// The transport's limits, which count from the peer's hello on.
    offered_limits: Limits,
    /// Why a connection ended before the peer's hello, so that this node called again.
    last_break: Option<Cause>,
    /// Whether the peer is in [`Shared::listed`].
    listed: bool,
    /// Whether it is in [`Shared::unflushed`].
    unflushed: bool,
    /// Whether a batch has joined the queue for want of room, and nobody has looked for any since.
    overflowed: bool,

    /// The node's own frames. They pass the application's, so that answers flow even while
    /// messages wait.
    control: FrameQueue,
    queues: Queues,
    /// The bytes in the copies of slices that have yet to leave.
    copied: usize,
    ops: Ops,
    /// The operation whose bytes are going out in frames, and how many have gone.
    streaming: Option<(OpId, usize)>,
    /// Messages that the peer has yet to fetch. Later messages wait for them, offers excepted.
    offers: usize,
    /// Offers that are answered, and not yet withdrawn from the transport.
    answered_offers: Vec<(OpId, Verdict)>,
    /// Offers that the peer could not fetch, and wants in frames.
    resends: VecDeque<OpId>,
    /// Puts and atomics that the transport is doing. Later messages wait for them.
    writes: usize,
    /// Gets that the peer is answering in frames, oldest first.
    gets: VecDeque<OpId>,
    /// How much of the first of them has come.
    got: usize,
    windows: Windows,
    /// The keys to this node's regions with which the peer is attached.
    attached: BTreeMap<Name, Terms>,
    mapped: Mapped,
    blocked: Blocked,
    /// How many of the messages in `traffic` are advisory, and so are missed by nobody.
    advisory_sent: u64,
    advisory_received: u64,
    /// How many of those it has received came during a `close` with no handler.
    discarded: u64,
    /// Whether the caller is deleting the peer, and so is owed `first_refusal`.
    is_deleted: bool,
    first_refusal: Option<Error>,
    /// The shortest time that a deletion was given.
    close_timeout: Duration,
    /// The messages that the peer refused before they had left, and the bytes that stayed behind.
    refused_unsent: (u64, u64),
    /// This node's regions that the peer has been asked to detach from, and when.
    revoking: BTreeMap<Name, Tick>,
    /// The writes to streams that wait for their windows, by stream.
    blocked_writes: BTreeMap<u64, Unfinished>,
    /// `Some` while the peer is in [`Shared::watched`].
    stall_watch: Option<StallWatch>,
    /// The openings of streams that came before this node had a handle to take them.
    early_segments: FrameQueue,

    inbound: Inbound,
    serving: Serving,
    backlog: Backlog,
}

/// What all of a node's peers have in common.
struct Shared {
    /// Peers that are due a turn.
    listed: VecDeque<Peer>,
    /// Peers for which the transport may be holding frames back.
    unflushed: Vec<Peer>,
    /// Peers with a backlog.
    backlogged: Vec<Peer>,
    /// Peers that may have unfinished work, and so may stall.
    watched: Vec<Peer>,
    /// The time, as the node last gave it. It dates work for snapshots, and decides nothing.
    now: Tick,
    process: Process,
    /// Whether a shared node takes the segments of streams. Until then they are kept.
    has_streams: bool,
    deferred: VecDeque<Deferred>,
    notices: VecDeque<Notice>,
    /// The peers that the application has yet to hear of, each with the notice that will tell it.
    unopened: HashMap<Peer, Notice>,
    /// The messages that handlers have left for scopes.
    set_aside: Vec<Notice>,
    /// How many completions scopes have kept for the next handler.
    kept_completions: usize,
    /// Whether anything has moved since the node last asked.
    moved: bool,
    /// Whether the handler of the last segment has asked for a pause.
    has_enough: bool,
    config: Config,
    serial: op::Serial,
    pool: Pool,
    /// The last heap landing that a handler left behind. Its pages are resident, so a message that
    /// finds the pool held by busy peers lands as fast as in the pool. It is freed
    /// when any peer ends.
    spare_landing: Vec<u8>,
    scratch: Vec<u8>,
}

/// Work for the node, which needs a transport.
pub(crate) enum Deferred {
    Connect(Peer),
    /// Both sides have said hello.
    Opened(Peer),
    /// A peer that the application has not heard of has ended, and is forgotten.
    NotOpened(Peer, Box<crate::Error>),
    /// Take the peer from its transport, if it has one, and offer it to those from `first` on.
    /// `cause` is why the ones in between are passed over.
    Route {
        peer: Peer,
        first: TransportId,
        cause: Option<Cause>,
    },
    /// Take the peer from its transport, and call [`Engine::released`].
    Release(Peer, Option<Cause>),
    /// The handle is stale, and this was its share of its transport's totals.
    Forget(Peer, TransportId, crate::Traffic),
    /// Call [`Engine::attach`].
    Attach(Peer, Name, Box<Narrowing>),
    /// No peer uses this revoked region, or this part of a region, any more.
    Unexport(RegionId),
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
    #[error("the peer sent a frame that is truncated")]
    Truncated(#[from] TryGetError),
    #[error("the peer sent an unexpected {0}")]
    Unexpected(&'static str),
    #[error("the peer sent more bytes than it had announced")]
    Overrun,
    #[error("the peer sent a message for which it had no credit")]
    NoCredit,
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
        pool: Pool,
        transports: usize,
        first_generation: u32,
        process: Process,
    ) -> Self {
        Self {
            links: links::Links::new(first_generation),
            regions: regions::Regions::default(),
            active: vec![0; transports],
            shared: Shared {
                listed: VecDeque::new(),
                unflushed: Vec::new(),
                backlogged: Vec::new(),
                watched: Vec::new(),
                now: Tick::default(),
                process,
                has_streams: false,
                deferred: VecDeque::new(),
                notices: VecDeque::new(),
                unopened: HashMap::new(),
                set_aside: Vec::new(),
                kept_completions: 0,
                moved: false,
                has_enough: false,
                config,
                serial: op::Serial::default(),
                pool,
                spare_landing: Vec::new(),
                scratch: Vec::new(),
            },
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.shared.config
    }

    pub(crate) fn set_close_timeout(&mut self, timeout: Duration) {
        self.shared.config.close_timeout = timeout;
    }

    #[inline]
    pub(crate) fn set_time(&mut self, now: Tick) {
        self.shared.now = now;
    }

    /// The process that opened the node.
    #[inline]
    pub(crate) fn process(&self) -> Process {
        self.shared.process
    }

    pub(crate) fn pool_usage(&self) -> PoolUsage {
        self.shared.pool.usage()
    }

    /// Whether some peer of the transport is connecting or connected.
    #[inline]
    pub(crate) fn is_active(&self, transport: TransportId) -> bool {
        self.active[transport.0] > 0
    }

    /// Whether there are turns to take, frames to flush, deferred work or notices.
    #[inline]
    pub(crate) fn has_pending_work(&self) -> bool {
        !(self.shared.listed.is_empty() && self.shared.unflushed.is_empty()) || self.has_output()
    }

    /// Whether there is deferred work, or a notice.
    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        !(self.shared.deferred.is_empty() && self.shared.notices.is_empty())
    }

    pub(crate) fn next_deferred(&mut self) -> Option<Deferred> {
        self.shared.deferred.pop_front()
    }

    pub(crate) fn notify(&mut self, notice: Notice) {
        self.shared.notices.push_back(notice);
    }

    pub(crate) fn set_aside(&mut self, message: Notice) {
        self.shared.set_aside.push(message);
    }

    pub(crate) fn take_set_aside(&mut self) -> impl Iterator<Item = Notice> {
        self.shared.set_aside.drain(..)
    }

    /// Returns the value from before.
    #[inline]
    pub(crate) fn set_has_enough(&mut self, has_enough: bool) -> bool {
        std::mem::replace(&mut self.shared.has_enough, has_enough)
    }

    /// Returns the count from before.
    pub(crate) fn set_kept_completions(&mut self, count: usize) -> usize {
        std::mem::replace(&mut self.shared.kept_completions, count)
    }

    /// The next notice. A message in it no longer holds credit.
    #[inline]
    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.shared.notices.pop_front()?;
        self.release_notice(&notice);
        Some(notice)
    }

    /// Takes back the landing of a message that has been delivered.
    #[inline]
    pub(crate) fn recycle(&mut self, landing: Buffer) {
        if landing.is_vec() && (1..=self.shared.pool.share()).contains(&landing.capacity()) {
            self.shared.spare_landing = landing.into_vec();
        }
    }

    /// Gives back the credit of a notice that is about to be delivered.
    #[inline]
    pub(crate) fn release_notice(&mut self, notice: &Notice) {
        if let Notice::Message(landed) = notice {
            self.release_credit(landed.peer, landed.held);
        }
    }

    /// Whether anything has moved since [`Engine::set_moved`] last cleared the mark.
    #[inline]
    pub(crate) fn has_moved(&self) -> bool {
        self.shared.moved
    }

    #[inline]
    pub(crate) fn set_moved(&mut self, moved: bool) {
        self.shared.moved = moved;
    }
}
