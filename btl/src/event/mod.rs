//! What a node tells its handler.

mod pending;

use std::cell::RefCell;
use std::fmt;

use bytes::Bytes;

pub(crate) use self::pending::Pending;
use crate::protocol::Engine;
use crate::transport::Landing;
use crate::{Error, OpId, Peer, Result, Tag};

/// Something that [`Node::progress`](crate::Node::progress) or [`Node::wait`](crate::Node::wait)
/// hands to its handler.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A whole message, of any size.
    Message(Message<'a>),
    /// A message above the eager limit is on its way, and the handler may say where it lands.
    /// Ignore this and the layer finds the memory. Either `Message` or `Dropped` follows.
    Incoming(Incoming<'a>),
    /// An operation has ended, and its buffer is the caller's again.
    Completed(Completion),
    /// A peer that answered [`Error::WouldBlock`] has room again.
    Writable(Peer),
    /// An announced message from this peer will not arrive.
    #[non_exhaustive]
    Dropped {
        /// Who sent it.
        peer: Peer,
        /// The tag it had.
        tag: Tag,
        /// Why it will not arrive.
        error: Error,
        /// The buffer that the handler named for it.
        buffer: Option<Vec<u8>>,
    },
    /// The peer did not take a long message from [`Node::send`](crate::Node::send), which has no
    /// completion to say so.
    #[non_exhaustive]
    Refused {
        /// Who it was for.
        peer: Peer,
        /// The tag it had.
        tag: Tag,
        /// Why the peer did not take it.
        error: Error,
    },
    /// The peer has deleted this node or closed. All its messages came before this, and all
    /// operations on it have completed. [`Traffic::abandoned`](crate::Traffic::abandoned) counts
    /// what was still queued for it.
    Left(Peer),
    /// The peer died, was cut off or could not be connected to. All operations on it have
    /// completed. Delete it, or add its address again.
    #[non_exhaustive]
    Lost {
        /// Who is gone.
        peer: Peer,
        /// What happened. Later calls on the peer return the same.
        error: Error,
    },
    /// A deletion begun by [`Node::begin_del_procs`](crate::Node::begin_del_procs) is over.
    #[non_exhaustive]
    Deleted {
        /// The handle, now stale.
        peer: Peer,
        /// Whether all that had been accepted for the peer was delivered.
        result: Result<()>,
    },
}

/// A message that has arrived. Its bytes are lent for as long as the handler runs.
pub struct Message<'a> {
    peer: Peer,
    tag: Tag,
    body: Body<'a>,
    engine: RefCell<&'a mut Engine>,
}

/// It owns nothing, so that a message has no destructor and can stay in registers.
pub(crate) enum Body<'a> {
    Lent(&'a [u8]),
    Landed(&'a mut Landing),
}

impl<'a> Message<'a> {
    #[inline]
    pub(crate) fn new(peer: Peer, tag: Tag, body: Body<'a>, engine: &'a mut Engine) -> Self {
        let engine = RefCell::new(engine);
        Self {
            peer,
            tag,
            body,
            engine,
        }
    }

    /// Who sent it.
    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The tag it was sent with.
    #[inline]
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// Its bytes.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match &self.body {
            Body::Lent(data) => data,
            Body::Landed(landing) => landing,
        }
    }

    /// Its bytes, to keep. After [`Incoming::land_in`] this is that very buffer, with no copy.
    #[inline]
    pub fn into_vec(self) -> Vec<u8> {
        match self.body {
            Body::Landed(Landing::Heap(buffer)) => std::mem::take(buffer),
            _ => self.data().to_vec(),
        }
    }

    /// Sends a message back to the sender, as [`Message::send`] does.
    pub fn reply(&self, tag: Tag, data: &[u8]) -> Result<()> {
        self.send(self.peer, tag, data)
    }

    /// [`Node::send`](crate::Node::send) from inside the handler. The message starts on its way
    /// before the call that runs the handler returns.
    pub fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.engine.borrow_mut().send(peer, tag, data, None)
    }

    /// [`Node::throttle`](crate::Node::throttle) for the sender, from inside the handler.
    pub fn throttle_sender(&self) {
        self.engine
            .borrow_mut()
            .throttle(self.peer, |why| why.by_caller = true);
    }

    pub(crate) fn throttle_sender_while_deleting(&self) {
        self.engine
            .borrow_mut()
            .throttle(self.peer, |why| why.by_deletion = true);
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.data().len();
        write!(f, "Message({len} bytes from {}, {})", self.peer, self.tag)
    }
}

/// A long message that has been announced and has yet to land.
#[derive(Debug)]
pub struct Incoming<'a> {
    pub(crate) peer: Peer,
    pub(crate) tag: Tag,
    pub(crate) len: usize,
    pub(crate) choice: &'a mut Choice,
}

#[derive(Debug)]
pub(crate) enum Choice {
    LeftToLayer,
    Buffer(Vec<u8>),
    Declined,
}

#[allow(clippy::len_without_is_empty, reason = "it is never empty")]
impl Incoming<'_> {
    /// Who is sending it.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The tag it is sent with.
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Has the message land in `buffer`, whose capacity must be at least [`Incoming::len`].
    ///
    /// The buffer comes back from [`Message::into_vec`], with the message's length, or in
    /// [`Event::Dropped`]. If it is shorter than the message it is first extended with zeros, so
    /// recycle buffers as they come rather than clearing them.
    pub fn land_in(self, buffer: Vec<u8>) {
        *self.choice = Choice::Buffer(buffer);
    }

    /// Turns the message down. Both sides get [`Error::NoBuffer`].
    pub fn decline(self) {
        *self.choice = Choice::Declined;
    }
}

/// The end of an operation. Every accepted operation has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the call that started it returned.
    pub id: OpId,
    /// The peer it went to; `None` for [`Node::revoke`](crate::Node::revoke).
    pub peer: Option<Peer>,
    /// Whether it succeeded.
    pub result: Result<()>,
    /// For an atomic that succeeded, the value that the word had before.
    pub previous: Option<u64>,
    /// The memory that was handed over for it, whether it succeeded or not.
    pub buffer: Buffer,
}

/// The memory that a [`Completion`] hands back.
#[derive(Default)]
#[non_exhaustive]
pub enum Buffer {
    /// The operation had none.
    #[default]
    None,
    /// From `send_owned` or `put`.
    Bytes(Bytes),
    /// From `send_vectored`.
    Pieces(Vec<Bytes>),
    /// From `get`, or the memory of a revoked region that `register_region` was given.
    Vec(Vec<u8>),
}

impl Buffer {
    /// The bytes as one vector. A buffer that began as one, and has no clones, is not copied.
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::None => Vec::new(),
            Self::Bytes(bytes) => bytes.into(),
            Self::Pieces(pieces) => pieces.concat(),
            Self::Vec(vec) => vec,
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bytes(bytes) => write!(f, "Bytes({} bytes)", bytes.len()),
            Self::Pieces(pieces) => write!(f, "Pieces({} pieces)", pieces.len()),
            Self::Vec(vec) => write!(f, "Vec({} bytes)", vec.len()),
        }
    }
}
