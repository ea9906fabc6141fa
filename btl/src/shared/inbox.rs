//! What has arrived and is yet to be received.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use crate::{Error, Message, Peer, Tag};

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
        /// Its bytes.
        data: Vec<u8>,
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
            | Self::Dropped { peer, .. }
            | Self::Refused { peer, .. }
            | Self::Left(peer)
            | Self::Lost { peer, .. } => peer,
        }
    }

    /// The memory it holds, which is not zero for an empty message.
    fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Message { data, .. } => data.len(),
                _ => 0,
            }
    }
}

pub(super) struct Inbox {
    queue: VecDeque<Delivery>,
    loads: HashMap<Peer, Load>,
    limit: usize,
    newly_full: Vec<Peer>,
}

#[derive(Default)]
struct Load {
    bytes: usize,
    throttled: bool,
}

impl Inbox {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            queue: VecDeque::new(),
            loads: HashMap::new(),
            limit,
            newly_full: Vec::new(),
        }
    }

    /// Throttles on the spot, so that the peer hears of it before it hears that the message came.
    pub(super) fn push_message(&mut self, message: Message<'_>) {
        let (peer, tag) = (message.peer(), message.tag());
        let load = self.loads.entry(peer).or_default();
        if !load.throttled && load.bytes + message.data().len() >= self.limit {
            load.throttled = true;
            message.throttle_sender();
        }
        self.push(Delivery::Message {
            peer,
            tag,
            data: message.into_vec(),
        });
    }

    /// News of messages that were dropped takes memory too, and counts like them.
    pub(super) fn push(&mut self, delivery: Delivery) {
        let load = self.loads.entry(delivery.peer()).or_default();
        load.bytes += delivery.weight();
        if load.bytes >= self.limit && !std::mem::replace(&mut load.throttled, true) {
            self.newly_full.push(delivery.peer());
        }
        self.queue.push_back(delivery);
    }

    /// The peers that are to be throttled. Call it before the next [`Inbox::pop`].
    pub(super) fn take_newly_full(&mut self) -> Vec<Peer> {
        std::mem::take(&mut self.newly_full)
    }

    /// Takes the oldest delivery. Calls `release` if its peer is to be throttled no longer.
    pub(super) fn pop(&mut self, release: impl FnOnce(Peer)) -> Option<Delivery> {
        let delivery = self.queue.pop_front()?;
        if let Entry::Occupied(mut entry) = self.loads.entry(delivery.peer()) {
            let load = entry.get_mut();
            load.bytes -= delivery.weight();
            if load.bytes <= self.limit / 2 && std::mem::take(&mut load.throttled) {
                release(delivery.peer());
            }
            if load.bytes == 0 {
                entry.remove();
            }
        }
        Some(delivery)
    }
}
