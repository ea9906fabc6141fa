//! What a node tells its handler.

use std::cell::RefCell;
use std::fmt;

use super::operations::{LendEngine, Operations};
use crate::protocol::{Choice, Engine, Landed, LandingRequest, Notice, Returned};
use crate::service::Newcomer;
use crate::{Buffer, Completion, Error, Peer, Result, Tag};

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
        buffer: Option<Buffer>,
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
    /// A client has connected to a [service](crate::Node::listen) of this node. It comes before
    /// any other event about the peer.
    #[non_exhaustive]
    Joined {
        /// The client.
        peer: Peer,
        /// Who it is.
        newcomer: Newcomer,
    },
    /// The node has added a caller, since it [admits them](crate::Builder::admit_callers).
    /// `add_procs` of the caller's address gives the same handle.
    Admitted(Peer),
    /// The node's [`Waker`](crate::Waker) was called.
    Woken,
}

/// A message that has arrived. Its bytes are lent for as long as the handler runs.
pub struct Message<'a> {
    peer: Peer,
    tag: Tag,
    header: &'a [u8],
    body: Body<'a>,
    engine: &'a dyn LendEngine,
}

/// It owns nothing, so that a message has no destructor and can stay in registers.
pub(super) enum Body<'a> {
    Lent(&'a [u8]),
    Landed(&'a mut Buffer),
}

impl<'a> Message<'a> {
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

    /// The header that it was sent with. It is empty if there was none.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.header
    }

    /// Its bytes, without the header. They are aligned to 8, unless you named a buffer that is not.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match &self.body {
            Body::Lent(data) => data,
            Body::Landed(landing) => landing,
        }
    }

    /// Its bytes, to keep. After [`Incoming::land_in`] with a vector this is that very vector.
    #[inline]
    pub fn into_vec(self) -> Vec<u8> {
        self.into_buffer().into_vec()
    }

    /// Its bytes, to keep. After [`Incoming::land_in`] this is that very buffer, with no copy.
    #[inline]
    pub fn into_buffer(self) -> Buffer {
        match self.body {
            Body::Landed(buffer) if !buffer.is_pooled() => std::mem::take(buffer),
            _ => self.data().to_vec().into(),
        }
    }

    /// Leaves the message for a [receive](crate::Scope::receive) of a later scope. No handler sees
    /// it again. Until then it counts against its sender's `btl.inbox_limit`, and closing the node
    /// fails with [`Error::Unreceived`].
    pub fn set_aside(self) {
        let engine = self.engine;
        let notice = self.into_notice();
        engine.engine().set_aside(notice);
    }

    /// It keeps its credit until the notice is delivered.
    fn into_notice(self) -> Notice {
        self.hold_with(self.header.len());
        let data = match self.body {
            Body::Landed(buffer) => std::mem::take(buffer),
            Body::Lent(data) => data.to_vec().into(),
        };
        Notice::Message(Landed::held(
            self.peer,
            self.tag,
            self.header.to_vec(),
            data,
        ))
    }

    /// Lets the handler send, put and get, with any peer and any kind of buffer.
    pub fn operations(&self) -> Operations<'a> {
        Operations::in_handler(self.engine)
    }

    /// Whether its bytes are the transport's, and not in a buffer.
    #[inline]
    pub(crate) fn is_lent(&self) -> bool {
        matches!(self.body, Body::Lent(_))
    }

    pub(super) fn is_borrowed(&self) -> bool {
        matches!(&self.body, Body::Landed(buffer) if buffer.is_borrowed())
    }

    /// Sends a message back to the sender, as [`Message::send`] does.
    pub fn reply(&self, tag: Tag, data: &[u8]) -> Result<()> {
        self.send(self.peer, tag, data)
    }

    /// [`Node::send`](crate::Node::send) from inside the handler. The message starts on its way
    /// before the call that runs the handler returns.
    pub fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.engine.engine().send_later(peer, tag, data)
    }

    /// Asks the transport to leave the sender's further frames for the next `progress`.
    pub(crate) fn set_has_enough(&self, has_enough: bool) {
        self.engine.engine().set_has_enough(has_enough);
    }

    /// Leaves the message out of the receipt that its sender gets. `false` if it is too late for
    /// that, because the message was counted before this handler ran.
    pub(super) fn discard(&self) -> bool {
        let is_new = self.is_lent();
        if is_new {
            self.engine.engine().discard_message(self.peer);
        }
        is_new
    }

    /// Keeps the message counted against its sender's `btl.inbox_limit` after the handler returns,
    /// until [`Node::release`](crate::Node::release). That bounds a queue of received messages.
    ///
    /// A buffer named in [`Incoming::land_in`] is the caller's memory, so a message that lands in
    /// one counts only from this call on.
    #[inline(always)]
    pub fn hold(&self) {
        self.hold_with(0);
    }

    /// [`Message::hold`] for one who keeps `more` bytes besides the data.
    #[inline(always)]
    pub(crate) fn hold_with(&self, more: usize) {
        if !self.tag.is_reserved() {
            self.engine
                .engine()
                .hold(self.peer, self.data().len() + more);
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
pub struct Incoming<'a> {
    question: &'a LandingRequest,
    pub(super) choice: &'a mut Choice,
}

#[allow(clippy::len_without_is_empty, reason = "it is never empty")]
impl Incoming<'_> {
    /// Who is sending it.
    pub fn peer(&self) -> Peer {
        self.question.peer
    }

    /// The tag it is sent with.
    pub fn tag(&self) -> Tag {
        self.question.tag
    }

    /// The header that it is sent with. It is empty if there is none.
    pub fn header(&self) -> &[u8] {
        &self.question.header
    }

    /// Its length in bytes, without the header.
    pub fn len(&self) -> usize {
        self.question.len
    }

    pub(super) fn unclaimed(&self) -> usize {
        self.question.unclaimed
    }

    /// Has the message land in a `Vec<u8>` or a [`Buffer`], whose capacity must be at least
    /// [`Incoming::len`].
    ///
    /// The buffer comes back from [`Message::into_buffer`], with the message's length, or in
    /// [`Event::Dropped`]. A vector that is shorter than the message is first extended with zeros, so
    /// recycle buffers as they come rather than clearing them.
    pub fn land_in(self, buffer: impl Into<Buffer>) {
        *self.choice = Choice::Buffer(buffer.into());
    }

    /// Has the layer find the memory, and in a vector that [`Message::into_vec`] need not copy.
    pub(crate) fn land_on_heap(self) {
        *self.choice = Choice::Heap;
    }

    /// Turns the message down. Both sides get [`Error::NoBuffer`].
    pub fn decline(self) {
        *self.choice = Choice::Declined;
    }
}

impl fmt::Debug for Incoming<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Incoming({} bytes from {}, {})",
            self.len(),
            self.peer(),
            self.tag()
        )
    }
}

/// The caller's handler, as the node calls it.
pub(super) trait Handler: FnMut(&mut Operations<'_>, Event<'_>) {}

impl<H: FnMut(&mut Operations<'_>, Event<'_>)> Handler for H {}

#[inline]
fn tell(engine: &mut Engine, handler: &mut impl Handler, event: Event<'_>) {
    handler(&mut Operations::in_handler(&RefCell::new(engine)), event);
}

#[inline(always)]
pub(super) fn tell_message(
    engine: &mut Engine,
    handler: &mut impl Handler,
    (peer, tag, header): (Peer, Tag, &[u8]),
    body: Body<'_>,
) {
    let engine = &RefCell::new(engine);
    let message = Message {
        peer,
        tag,
        header,
        body,
        engine,
    };
    handler(&mut Operations::in_handler(engine), Event::Message(message));
}

/// Asks `handler` where a long message should land.
pub(super) fn ask(
    engine: &mut Engine,
    handler: &mut impl Handler,
    question: &LandingRequest,
) -> Choice {
    let mut choice = Choice::LeftToLayer;
    let incoming = Incoming {
        question,
        choice: &mut choice,
    };
    tell(engine, handler, Event::Incoming(incoming));
    choice
}

/// Runs `handler` on the engine's notices.
#[inline]
pub(super) fn deliver(engine: &mut Engine, handler: &mut impl Handler) {
    while let Some(notice) = engine.next_notice() {
        deliver_one(engine, notice, handler);
    }
}

#[inline(always)]
fn deliver_one(engine: &mut Engine, notice: Notice, handler: &mut impl Handler) {
    let event = match notice {
        Notice::Message(Landed {
            peer,
            tag,
            header,
            mut landing,
            ..
        }) => {
            tell_message(
                engine,
                handler,
                (peer, tag, &header),
                Body::Landed(&mut landing),
            );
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
        Notice::Joined(peer, newcomer) => Event::Joined {
            peer,
            newcomer: *newcomer,
        },
        Notice::Admitted(peer) => Event::Admitted(peer),
        Notice::Woken => Event::Woken,
    };
    tell(engine, handler, event);
}

/// An event that came up during a blocking deletion or a scope, and waits for the next handler.
pub(super) struct Kept(pub(super) Notice);

impl Kept {
    /// Whether it is such a message, or the `Dropped` event of one.
    pub(super) fn is_message(&self, from: Peer, wanted: Tag) -> bool {
        match self.0 {
            Notice::Message(Landed { peer, tag, .. }) => (peer, tag) == (from, wanted),
            Notice::Dropped(peer, tag, _, Returned::NoneNamed) => (peer, tag) == (from, wanted),
            _ => false,
        }
    }

    pub(super) fn is_writable(&self, peer: Peer) -> bool {
        matches!(self.0, Notice::Writable(it) if it == peer)
    }

    pub(super) fn deliver(self, engine: &mut Engine, handler: &mut impl Handler) {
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
            Self::Message(message) => message.into_notice(),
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
            Self::Joined { peer, newcomer } => Notice::Joined(peer, Box::new(newcomer)),
            Self::Admitted(peer) => Notice::Admitted(peer),
            Self::Woken => Notice::Woken,
        }))
    }
}
