//! What a node tells its handler.

use std::cell::RefCell;
use std::fmt;

use crate::protocol::{Ask, Choice, Engine, Landed, Notice, Returned};
use crate::transport::Landing;
use crate::{Completion, Error, Peer, Result, Tag};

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
        /// The buffer that the handler named for it, unless that is withheld.
        buffer: Option<Vec<u8>>,
        /// Whether a paused peer may still write to that buffer. The layer then frees it later.
        withheld: bool,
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
    /// The peer has left without the last messages that were accepted for it. `Left` follows.
    #[non_exhaustive]
    Undelivered {
        /// Who they were for.
        peer: Peer,
        /// How many they are, besides those whose completions have failed.
        messages: u64,
    },
    /// The peer has deleted this node or closed. All its messages came before this, and all
    /// operations on it have completed.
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
    /// A deletion by [`Node::begin_del_procs`](crate::Node::begin_del_procs) or
    /// [`Node::abort`](crate::Node::abort) is over.
    #[non_exhaustive]
    Deleted {
        /// The handle, now stale.
        peer: Peer,
        /// Whether all that had been accepted for the peer was delivered, as
        /// [`Node::del_procs`](crate::Node::del_procs) would say.
        result: Result<()>,
    },
    /// The node's [`Waker`](crate::Waker) was called.
    Woken,
}

/// A message that has arrived. Its bytes are lent for as long as the handler runs.
pub struct Message<'a> {
    peer: Peer,
    tag: Tag,
    body: Body<'a>,
    engine: RefCell<&'a mut Engine>,
}

/// It owns nothing, so that a message has no destructor and can stay in registers.
pub(super) enum Body<'a> {
    Lent(&'a [u8]),
    Landed(&'a mut Landing),
}

impl<'a> Message<'a> {
    #[inline]
    pub(super) fn new(peer: Peer, tag: Tag, body: Body<'a>, engine: &'a mut Engine) -> Self {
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

    /// Its bytes, aligned to 8.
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
        self.engine.borrow_mut().send_later(peer, tag, data)
    }

    /// [`Node::throttle`](crate::Node::throttle) for the sender, from inside the handler.
    pub fn throttle_sender(&self) {
        self.engine.borrow_mut().throttle(self.peer, true);
    }

    /// Leaves the message out of the receipt that its sender gets. `false` if it is too late for
    /// that, because the message was counted before this handler ran.
    pub(super) fn discard(&self) -> bool {
        let is_new = matches!(self.body, Body::Lent(_));
        if is_new {
            self.engine.borrow_mut().discard_message(self.peer);
        }
        is_new
    }

    /// Keeps the message counted against its sender's `btl.inbox_limit` after the handler returns,
    /// until [`Node::release`](crate::Node::release). That bounds a queue of received messages.
    ///
    /// A buffer named in [`Incoming::land_in`] is the caller's memory, so a message that lands in
    /// one counts only from this call on.
    pub fn hold(&self) {
        if !self.tag.is_reserved() {
            self.engine.borrow_mut().hold(self.peer, self.data().len());
        }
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
    peer: Peer,
    tag: Tag,
    len: usize,
    pub(super) choice: &'a mut Choice,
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

/// Asks `handler` where a long message should land.
pub(super) fn ask(handler: &mut impl FnMut(Event<'_>)) -> impl Ask {
    |peer, tag, len| {
        let mut choice = Choice::LeftToLayer;
        handler(Event::Incoming(Incoming {
            peer,
            tag,
            len,
            choice: &mut choice,
        }));
        choice
    }
}

/// Runs `handler` on the engine's notices.
#[inline]
pub(super) fn deliver(engine: &mut Engine, handler: &mut impl FnMut(Event<'_>)) {
    while let Some(notice) = engine.next_notice() {
        deliver_one(engine, notice, handler);
    }
}

#[inline]
fn deliver_one(engine: &mut Engine, notice: Notice, handler: &mut impl FnMut(Event<'_>)) {
    handler(match notice {
        Notice::Message(Landed {
            peer,
            tag,
            mut landing,
            ..
        }) => {
            let message = Message::new(peer, tag, Body::Landed(&mut landing), engine);
            handler(Event::Message(message));
            return engine.recycle(landing);
        }
        Notice::Completed(completion) => Event::Completed(completion),
        Notice::Writable(peer) => Event::Writable(peer),
        Notice::Dropped(peer, tag, error, returned) => Event::Dropped {
            peer,
            tag,
            error,
            withheld: matches!(returned, Returned::Withheld),
            buffer: match returned {
                Returned::Buffer(buffer) => Some(buffer),
                Returned::NoneNamed | Returned::Withheld => None,
            },
        },
        Notice::Refused(peer, tag, error) => Event::Refused { peer, tag, error },
        Notice::Undelivered(peer, messages) => Event::Undelivered { peer, messages },
        Notice::Left(peer) => Event::Left(peer),
        Notice::Lost(peer, error) => Event::Lost { peer, error },
        Notice::Deleted(peer, result) => Event::Deleted { peer, result },
        Notice::Woken => Event::Woken,
    });
}

/// An event that came up during a blocking deletion, and waits for the next handler.
pub(super) struct Kept(Notice);

impl Kept {
    pub(super) fn deliver(self, engine: &mut Engine, handler: &mut impl FnMut(Event<'_>)) {
        engine.release_notice(&self.0);
        deliver_one(engine, self.0, handler);
    }
}

impl Event<'_> {
    /// Frees the event from the handler's call. A message keeps its credit meanwhile.
    pub(super) fn keep(self) -> Option<Kept> {
        Some(Kept(match self {
            // The caller has no chance to name buffers, and must not lose messages for that.
            Self::Incoming(incoming) => {
                *incoming.choice = Choice::AnySize;
                return None;
            }
            Self::Message(message) => {
                message.hold();
                Notice::Message(Landed::held(message.peer, message.tag, message.into_vec()))
            }
            Self::Completed(completion) => Notice::Completed(completion),
            Self::Writable(peer) => Notice::Writable(peer),
            Self::Dropped {
                peer,
                tag,
                error,
                buffer,
                withheld,
            } => {
                let none = if withheld {
                    Returned::Withheld
                } else {
                    Returned::NoneNamed
                };
                Notice::Dropped(peer, tag, error, buffer.map_or(none, Returned::Buffer))
            }
            Self::Refused { peer, tag, error } => Notice::Refused(peer, tag, error),
            Self::Undelivered { peer, messages } => Notice::Undelivered(peer, messages),
            Self::Left(peer) => Notice::Left(peer),
            Self::Lost { peer, error } => Notice::Lost(peer, error),
            Self::Deleted { peer, result } => Notice::Deleted(peer, result),
            Self::Woken => Notice::Woken,
        }))
    }
}
