//! What receiving on a handle gives.

use crate::service::Newcomer;
use crate::{Buffer, Error, Peer, Tag};

/// What receiving on a shared or async node gives: a message, or a report about a peer or a message.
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
    /// A client has connected to a service of this node.
    #[non_exhaustive]
    Joined {
        /// The client.
        peer: Peer,
        /// Who it is.
        newcomer: Newcomer,
    },
    /// The node has added a caller, since it [admits them](crate::Builder::admit_callers).
    Admitted(Peer),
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
            | Self::Joined { peer, .. }
            | Self::Admitted(peer)
            | Self::Left(peer)
            | Self::Lost { peer, .. } => peer,
        }
    }

    /// The tag of a message, also of one that was dropped.
    pub(super) fn tag(&self) -> Option<Tag> {
        match *self {
            Self::Message { tag, .. } | Self::Landed { tag, .. } | Self::Dropped { tag, .. } => {
                Some(tag)
            }
            _ => None,
        }
    }

    /// The length under which it counts against its peer's limit, if it does.
    pub(super) fn held_len(&self) -> Option<usize> {
        match self {
            Self::Message { header, data, .. } => Some(header.len() + data.len()),
            Self::Landed { header, buffer, .. } => Some(header.len() + buffer.len()),
            // These take memory too, and a peer can cause any number of them.
            Self::Dropped { .. } | Self::Refused { .. } => Some(size_of::<Self>()),
            _ => None,
        }
    }
}
