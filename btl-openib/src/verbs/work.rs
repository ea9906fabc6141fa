//! Work requests and their completions.

use std::fmt;

use super::{LocalKey, QpNumber, RemoteKey};

/// The most requests that one doorbell posts.
pub const POST_BATCH: usize = 32;

/// The most completions that one poll returns.
pub const POLL_BATCH: usize = 32;

/// A piece of local memory, laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Piece {
    /// Its virtual address.
    pub address: u64,
    /// Its length. Empty pieces are left out, since some devices read 0 as 2 GiB.
    pub len: u32,
    /// Its registration; ignored for inline data.
    pub key: LocalKey,
}

impl Piece {
    /// No memory.
    pub const EMPTY: Self = Self {
        address: 0,
        len: 0,
        key: LocalKey(0),
    };

    /// The `len` bytes at `start`.
    #[inline]
    pub fn new(start: *const u8, len: u32, key: LocalKey) -> Self {
        Self {
            address: start.expose_provenance() as u64,
            len,
            key,
        }
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its virtual address in the peer.
    pub address: u64,
    /// Its registration.
    pub key: RemoteKey,
}

/// The caller's name for a work request, which its completion repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WorkId(pub u64);

/// What a send request does. Immediate values are in host byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    /// Fills the peer's next receive.
    #[default]
    Send,
    /// As `Send`, and puts a value in the peer's completion.
    SendWithImmediate(u32),
    /// Writes to the peer's memory; the peer sees no completion.
    Write(Remote),
    /// Reads the peer's memory into the local piece.
    Read(Remote),
    /// Adds to an aligned 64-bit word, and stores the old value in one local 8-byte piece.
    FetchAdd {
        /// The word.
        remote: Remote,
        /// The amount, wrapping.
        add: u64,
    },
    /// Replaces an aligned 64-bit word if it is as expected, and stores the old value likewise.
    CompareSwap {
        /// The word.
        remote: Remote,
        /// The value it must have.
        expected: u64,
        /// The value it then gets.
        new: u64,
    },
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendRequest {
    /// Repeated in the completion.
    pub id: WorkId,
    /// What to do.
    pub operation: Operation,
    /// The local memory, which may be [`Piece::EMPTY`].
    pub local: Piece,
    /// Whether success produces a completion.
    pub signalled: bool,
    /// Whether the data is copied while posting. For sends and writes only.
    pub inline: bool,
}

/// A buffer for a receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecvRequest {
    /// Repeated in the completion.
    pub id: WorkId,
    /// Where the message lands.
    pub buffer: Piece,
}

/// The end of a work request.
///
/// Only `id`, `status` and `qp` mean anything after a failure, so `id` must tell sends from receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// The request's name.
    pub id: WorkId,
    /// How it ended.
    pub status: Status,
    /// The local queue pair.
    pub qp: QpNumber,
    /// For a receive, the bytes that arrived.
    pub len: u32,
    /// For a receive, the sender's immediate value.
    pub immediate: Option<u32>,
}

/// How a work request ended. Anything but success leaves its queue pair in the error state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    /// It was carried out.
    #[default]
    Success,
    /// The queue pair was in the error state.
    Flushed,
    /// The message was too long for the receive buffer or the port.
    LocalLength,
    /// A local piece was outside its registration, or lacked the access needed.
    LocalProtection,
    /// The peer could not accept the request, for instance into too short a buffer.
    RemoteInvalidRequest,
    /// The remote key, range or access was wrong.
    RemoteAccess,
    /// The peer failed while carrying it out.
    RemoteOperation,
    /// The peer did not answer.
    RetryExceeded,
    /// The peer had no receive posted.
    RnrRetryExceeded,
    /// Another `ibv_wc_status`.
    Other(u8),
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::Flushed => "flushed from a queue pair in the error state",
            Self::LocalLength => "local length error",
            Self::LocalProtection => "local protection error",
            Self::RemoteInvalidRequest => "the peer found the request invalid",
            Self::RemoteAccess => "the peer refused access to its memory",
            Self::RemoteOperation => "the operation failed at the peer",
            Self::RetryExceeded => "the peer did not answer within the retry count",
            Self::RnrRetryExceeded => "the peer posted no receive within the retry count",
            Self::Other(code) => return write!(f, "work completion status {code}"),
        })
    }
}
