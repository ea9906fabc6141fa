//! What can go wrong.

mod bootstrap;
mod cause;
mod key;
mod service;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::bootstrap::BootstrapError;
pub(crate) use self::bootstrap::name_ranks;
pub use self::cause::Cause;
pub use self::key::KeyError;
pub(crate) use self::key::{KEY_VERSION, MAX_NARROWINGS};
pub use self::service::ServiceError;
use crate::params::ParamError;
use crate::process::{Exhausted, Forked};
use crate::{Access, AddressError, Peer};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. Each message gives the values involved and a remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    /// Nothing was accepted. Try again after [`Event::Writable`](crate::Event::Writable).
    #[error("the queue to {peer} is full; try again after its Writable event")]
    #[non_exhaustive]
    WouldBlock { peer: Peer },

    /// The handle is of a deleted peer or of a client that has gone, or is from another node.
    #[error("{}", stale(*peer))]
    #[non_exhaustive]
    StalePeer { peer: Peer },

    /// The peer is being deleted.
    #[error("{peer} is being deleted; add it or connect to it again to start anew")]
    #[non_exhaustive]
    Deleting { peer: Peer },

    /// No transport reaches the peer, or none could connect to it.
    #[error("no transport reaches {peer}, {node}: {reasons}")]
    #[non_exhaustive]
    Unreachable {
        peer: Peer,
        node: Arc<str>,
        reasons: Reasons,
    },

    /// The peer deleted this node, or closed.
    #[error("{peer} has deleted this node or closed; a new connection can start anew")]
    #[non_exhaustive]
    PeerLeft { peer: Peer },

    /// The peer died, was cut off, or broke the protocol.
    #[error("lost {peer}, {node}, on {transport}: {cause}")]
    #[non_exhaustive]
    PeerLost {
        peer: Peer,
        node: Arc<str>,
        transport: &'static str,
        cause: Cause,
    },

    /// The peer was deleted before the operation could finish.
    #[error("{peer} was deleted before the transfer could finish")]
    #[non_exhaustive]
    Cancelled { peer: Peer },

    /// This node has aborted the peer.
    #[error("{peer} was aborted, and what was in flight to or from it may be lost")]
    #[non_exhaustive]
    Aborted { peer: Peer },

    /// A peer that was being deleted did not take all that had been accepted for it.
    #[error(
        "{peer} did not take everything within {timeout:?}: {unsent} messages and operations had \
         not left, and those that had may be lost too; the peer must keep receiving, or raise \
         btl.close_timeout"
    )]
    #[non_exhaustive]
    CloseTimeout {
        peer: Peer,
        timeout: Duration,
        unsent: usize,
    },

    /// The peer left without messages that had been accepted for it.
    #[error(
        "{peer} left without the last {messages} messages that were accepted for it; it must not \
         close before it has received them"
    )]
    #[non_exhaustive]
    Undelivered { peer: Peer, messages: u64 },

    /// Messages had arrived that `close` had no handler for.
    #[error(
        "the node closed with {messages} messages unreceived, the first from {peer}; receive them \
         before closing, or give `close_with` a handler"
    )]
    #[non_exhaustive]
    Unreceived { peer: Peer, messages: u64 },

    /// The message is above the sender's or the receiver's limit.
    #[error(
        "a message of {len} bytes to or from {peer} is above the limit of {limit}; \
         split it, or raise btl.message_limit on both sides"
    )]
    #[non_exhaustive]
    MessageTooLarge { peer: Peer, len: u64, limit: u64 },

    /// The receiver declined the message, or named no buffer for one too long to allocate.
    #[error(
        "no buffer was given for a message of {len} bytes to or from {peer}; the receiver must \
         name one on the Incoming event, or leave it to the layer within btl.allocation_limit"
    )]
    #[non_exhaustive]
    NoBuffer { peer: Peer, len: u64 },

    /// The buffer that the receiver named cannot hold the message.
    #[error(
        "a message of {len} bytes to or from {peer} does not fit the buffer of {capacity} bytes \
         that the receiver named; size it by Incoming::len"
    )]
    #[non_exhaustive]
    BufferTooSmall { peer: Peer, len: u64, capacity: u64 },

    /// A message's header is above [`Node::MAX_HEADER`](crate::Node::MAX_HEADER).
    #[error("a header of {len} bytes is above the limit of {limit}; move the rest to the payload")]
    #[non_exhaustive]
    HeaderTooLarge { len: usize, limit: usize },

    /// Memory that is not [writable](crate::Buffer::is_writable) was to be written.
    #[error(
        "the memory is read-only or shared, and this call would have it written; drop its other \
         shares, or use it only for reading"
    )]
    ReadOnly,

    /// A scope waits for a message behind others that nobody has received.
    #[error(
        "the message that the scope waits for cannot come, because unreceived ones from {peer} \
         fill btl.inbox_limit, or it is throttled; receive them first, or in the same scope"
    )]
    #[non_exhaustive]
    InboxFull { peer: Peer },

    /// A wait was for an operation that is not in flight.
    #[error(
        "the operation is not in flight on this node; its completion has gone to a handler or to \
         an earlier wait"
    )]
    NotInFlight,

    /// The key names no memory that the peer has ever registered.
    #[error("the key names no memory that {peer} has registered; use it with the region's owner")]
    #[non_exhaustive]
    NotRegistered { peer: Peer },

    /// The bytes named are not all inside the region.
    #[error("{len} bytes at offset {offset} reach outside the region of {region_len} bytes")]
    #[non_exhaustive]
    OutsideRegion {
        offset: u64,
        len: u64,
        region_len: u64,
    },

    /// The region's owner did not allow this kind of operation.
    #[error("the operation needs {needed} access, and the region's owner granted {granted} access")]
    #[non_exhaustive]
    AccessDenied { needed: Access, granted: Access },

    /// The region's owner has revoked it.
    #[error("{peer} has revoked the region; ask it for a new key")]
    #[non_exhaustive]
    RegionRevoked { peer: Peer },

    /// A region was handed to a node other than the one that made it.
    #[error("the region belongs to another node; revoke it there")]
    ForeignRegion,

    /// An atomic word does not start at a multiple of 8 bytes.
    #[error("the word at offset {offset} is not aligned; use a multiple of 8")]
    #[non_exhaustive]
    Misaligned { offset: u64 },

    /// Other peers' atomics on the region go through a device, and this node's would not.
    #[error(
        "a device does the atomics on this region of {peer}, and they would not be atomic with \
         this node's; the owner should add all its peers before it hands out the key"
    )]
    #[non_exhaustive]
    MixedAtomics { peer: Peer },

    /// A device does peers' atomics on the region, and its owner's would not be atomic with them.
    #[error(
        "a device does peers' atomics on this region, and they would not be atomic with its \
         owner's; call Region::word once before you hand out the key"
    )]
    DeviceAtomics,

    /// One transfer failed in the transport; the connection goes on.
    #[error("a transfer to or from {peer} failed: {cause}")]
    #[non_exhaustive]
    Transfer { peer: Peer, cause: Cause },

    /// A transport failed to take on peers, and no other could stand in.
    #[error("{transport} could not add the peers: {cause}")]
    #[non_exhaustive]
    AddProcs {
        transport: &'static str,
        cause: Cause,
    },

    /// The call would take the node past its limit on peers.
    #[error("a node holds at most {limit} peers, and this call asks for {asked}")]
    #[non_exhaustive]
    TooManyPeers { asked: usize, limit: usize },

    /// None of the transports that were asked for could be opened.
    #[error("no transport could be opened: {reasons}")]
    #[non_exhaustive]
    NoTransport { reasons: Reasons },

    /// A component has a malformed name, or the same as another.
    #[error(
        "a transport is named {name:?}; each needs a name of its own, of 1 to 32 lower-case \
         letters, digits and underscores"
    )]
    #[non_exhaustive]
    TransportName { name: &'static str },

    /// A handler panicked earlier. All that is left to do with the node is to drop it.
    #[error("an event handler has panicked in this node; drop the node")]
    Poisoned,

    /// The node belongs to the process from which this one was forked.
    #[error("this process is a forked child, and the node is its parent's; open one after forking")]
    Forked,

    /// A call has reached its timeout. An operation that had started goes on, unless it was a
    /// [`Scope`](crate::Scope)'s; on a shared or async node its result is discarded.
    #[error(
        "the call did not finish within {timeout:?}; the node's snapshot says what it waits for, \
         and aborting the peer ends that"
    )]
    #[non_exhaustive]
    TimedOut { timeout: Duration },

    /// A [`Waker`](crate::Waker) has ended a call, as a timeout would.
    #[error("the call was ended by the node's waker")]
    Woken,

    /// This node has opened as many streams ahead of the peer as the peer keeps track of.
    #[error("{peer} has yet to open its end of {limit} streams; open more once it has")]
    #[non_exhaustive]
    TooManyStreams { peer: Peer, limit: usize },

    /// The other end of a stream was reset, or dropped by a panic.
    #[error("{peer} has reset the stream, or a panic there has dropped it; the data is not whole")]
    #[non_exhaustive]
    StreamReset { peer: Peer },

    /// The node has been closed, or its runtime has shut down.
    #[error("the node is closed; open another")]
    Closed,

    /// A system call of the node's own failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System { action: &'static str, cause: Cause },

    /// A parameter is unknown or has a bad value.
    #[error(transparent)]
    Param(Arc<ParamError>),

    /// The job could not be joined, or one of its collective calls failed.
    #[error(transparent)]
    Bootstrap(Arc<BootstrapError>),

    /// The node cannot listen, or cannot connect to a service.
    #[error(transparent)]
    Service(#[from] ServiceError),

    /// An address is malformed.
    #[error(transparent)]
    Address(#[from] AddressError),

    /// A region key is malformed.
    #[error(transparent)]
    Key(#[from] KeyError),
}

fn stale(peer: Peer) -> String {
    match peer.is_client() {
        true => format!("{peer} was a client, and has gone or was deleted; it must connect again"),
        false => format!(
            "the handle of {peer} is stale or from another node; use the one add_procs gave last"
        ),
    }
}

impl Error {
    /// Whether this is [`Error::WouldBlock`].
    #[inline]
    pub fn is_would_block(&self) -> bool {
        matches!(self, Self::WouldBlock { .. })
    }

    pub(crate) fn system(action: &'static str, error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        let cause = Exhausted::of(&error).map_or_else(|| error.into(), Cause::from);
        Self::System { action, cause }
    }
}

impl From<BootstrapError> for Error {
    fn from(error: BootstrapError) -> Self {
        Self::Bootstrap(Arc::new(error))
    }
}

impl From<Forked> for Error {
    fn from(_: Forked) -> Self {
        Self::Forked
    }
}

impl From<ParamError> for Error {
    fn from(error: ParamError) -> Self {
        Self::Param(Arc::new(error))
    }
}

/// Why each of some transports is not used, best transport first.
#[derive(Clone, Debug, Default)]
pub struct Reasons(pub(crate) Box<[(&'static str, Cause)]>);

impl Reasons {
    /// Each transport's name with its reason.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Cause)> {
        self.0.iter().map(|(transport, cause)| (*transport, cause))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Reasons {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("the node was given no transport");
        }
        for (index, (transport, cause)) in self.iter().enumerate() {
            let separator = if index == 0 { "" } else { "; " };
            write!(f, "{separator}{transport}: {cause}")?;
        }
        Ok(())
    }
}

/// An operation that was not accepted or has failed, with the buffer that was handed over for it.
///
/// `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Rejected<B> {
    /// Why it was not accepted, or failed.
    pub error: Error,
    /// The buffer. It is untouched if the operation was not accepted.
    pub buffer: B,
}

impl<B> Rejected<B> {
    pub(crate) fn map<T>(self, convert: impl FnOnce(B) -> T) -> Rejected<T> {
        Rejected {
            error: self.error,
            buffer: convert(self.buffer),
        }
    }
}

impl<B> From<Rejected<B>> for Error {
    fn from(rejected: Rejected<B>) -> Self {
        rejected.error
    }
}

impl<B> fmt::Display for Rejected<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

/// Leaves out the buffer, which may be gigabytes long.
impl<B> fmt::Debug for Rejected<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rejected").field(&self.error).finish()
    }
}

impl<B> std::error::Error for Rejected<B> {}
