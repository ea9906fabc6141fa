//! What has arrived and is yet to be received.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::help::{Help, show};
use crate::{Buffer, Error, HELP, Incoming, Message, Node, Peer, Tag};

/// What receiving on a shared or async node gives: a message, or news that stands in its place.
///
/// Those about one peer come in the order they happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Delivery {
    /// A whole message, of up to `btl.allocation_limit` bytes.
    #[non_exhaustive]
    Message {
        /// Who sent it.
        peer: Peer,
        /// The tag it was sent with.
        tag: Tag,
        /// The header that it was sent with, or nothing.
        header: Vec<u8>,
        /// Its bytes.
        data: Vec<u8>,
    },
    /// A long message, in a buffer that was given to `provide`.
    #[non_exhaustive]
    Landed {
        /// Who sent it.
        peer: Peer,
        /// The tag it was sent with.
        tag: Tag,
        /// The header that it was sent with, or nothing.
        header: Vec<u8>,
        /// The buffer, with the message's length.
        buffer: Buffer,
    },
    /// A message from the peer will not arrive.
    #[non_exhaustive]
    Dropped {
        /// Who sent it.
        peer: Peer,
        /// The tag it had.
        tag: Tag,
        /// Why it will not arrive.
        error: Error,
    },
    /// The peer did not take a long message that `send` had accepted.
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
        /// How many they are.
        messages: u64,
    },
    /// The peer has deleted this node or closed. All its messages came before this.
    Left(Peer),
    /// The peer died, was cut off or could not be connected to.
    #[non_exhaustive]
    Lost {
        /// Who is gone.
        peer: Peer,
        /// What happened.
        error: Error,
    },
}

impl Delivery {
    /// The peer that it is from or about.
    pub fn peer(&self) -> Peer {
        match *self {
            Self::Message { peer, .. }
            | Self::Landed { peer, .. }
            | Self::Dropped { peer, .. }
            | Self::Refused { peer, .. }
            | Self::Undelivered { peer, .. }
            | Self::Left(peer)
            | Self::Lost { peer, .. } => peer,
        }
    }

    /// The length under which it counts against its peer's limit, if it does.
    fn held_len(&self) -> Option<usize> {
        match self {
            Self::Message { header, data, .. } => Some(header.len() + data.len()),
            Self::Landed { header, buffer, .. } => Some(header.len() + buffer.len()),
            // The news takes memory too, and a peer can cause any amount of it.
            Self::Dropped { .. } => Some(size_of::<Self>()),
            _ => None,
        }
    }
}

pub(super) struct Inbox {
    queue: VecDeque<Delivery>,
    /// The news that has yet to be counted against its peer's limit.
    uncounted: Vec<(Peer, usize)>,
    /// The buffers for long messages, by capacity. No list is empty.
    provided: BTreeMap<usize, Vec<Buffer>>,
    /// Those that messages are landing in, by address, each with its sender.
    landing: HashMap<usize, Peer>,
    help: Help,
}

impl Inbox {
    pub(super) fn new(help: Help) -> Self {
        Self {
            queue: VecDeque::new(),
            uncounted: Vec::new(),
            provided: BTreeMap::new(),
            landing: HashMap::new(),
            help,
        }
    }

    pub(super) fn provide(&mut self, mut buffer: Buffer) {
        buffer.settle();
        self.provided
            .entry(buffer.capacity())
            .or_default()
            .push(buffer);
    }

    /// Lands a message in the smallest provided buffer that fits, if there is one.
    pub(super) fn find_room(&mut self, incoming: Incoming<'_>) {
        if let Some((&capacity, buffers)) = self.provided.range_mut(incoming.len()..).next()
            && let Some(buffer) = buffers.pop()
        {
            if buffers.is_empty() {
                self.provided.remove(&capacity);
            }
            self.landing.insert(buffer.as_ptr().addr(), incoming.peer());
            incoming.land_in(buffer);
        }
    }

    /// Takes back the provided buffer of a message that was dropped.
    pub(super) fn take_back(&mut self, buffer: Buffer) {
        if self.landing.remove(&buffer.as_ptr().addr()).is_some() {
            self.provide(buffer);
        }
    }

    /// Forgets the buffers that a peer's end has withheld.
    pub(super) fn forget(&mut self, peer: Peer) {
        self.landing.retain(|_, sender| *sender != peer);
    }

    pub(super) fn push_message(&mut self, message: Message<'_>) {
        let (peer, tag, header) = (message.peer(), message.tag(), message.header().to_vec());
        message.hold_with(header.len());
        let buffer = message.into_buffer();
        self.queue
            .push_back(match self.landing.remove(&buffer.as_ptr().addr()) {
                Some(_) => Delivery::Landed {
                    peer,
                    tag,
                    header,
                    buffer,
                },
                None => Delivery::Message {
                    peer,
                    tag,
                    header,
                    data: buffer.into_vec(),
                },
            });
    }

    pub(super) fn push_news(&mut self, delivery: Delivery) {
        let held = delivery.held_len().map(|len| (delivery.peer(), len));
        self.uncounted.extend(held);
        self.queue.push_back(delivery);
    }

    /// Call it between a `progress` and the next [`Inbox::pop`].
    pub(super) fn count_news(&mut self, node: &mut Node) {
        for (peer, len) in self.uncounted.drain(..) {
            node.hold(peer, len);
        }
    }

    /// Takes the oldest delivery, and calls `release` for the credit that it held.
    pub(super) fn pop(&mut self, release: impl FnOnce(Peer, usize)) -> Option<Delivery> {
        let delivery = self.queue.pop_front()?;
        if let Some(len) = delivery.held_len() {
            release(delivery.peer(), len);
        }
        Some(delivery)
    }
}

/// The senders take these messages for delivered, so only this side can tell of their loss.
impl Drop for Inbox {
    fn drop(&mut self) {
        let is_message = |delivery: &&Delivery| {
            matches!(delivery, Delivery::Message { .. } | Delivery::Landed { .. })
        };
        let mut unreceived = self.queue.iter().filter(is_message).map(Delivery::peer);
        if let Some(peer) = unreceived.next() {
            let messages = 1 + unreceived.count() as u64;
            let error = Error::Unreceived { peer, messages };
            show!(
                &self.help,
                HELP,
                "node dropped with undelivered messages",
                error
            );
        }
    }
}
