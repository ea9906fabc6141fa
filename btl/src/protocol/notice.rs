//! What the protocol has to tell or ask the application.

use super::credit::cost_of;
use crate::transport::Landing;
use crate::{Completion, Error, Peer, Result, Tag};

/// An event that waits for the next handler. The node's `Event` says what each means.
pub(crate) enum Notice {
    Message(Landed),
    Completed(Completion),
    Writable(Peer),
    Dropped(Peer, Tag, Error, Returned),
    Refused(Peer, Tag, Error),
    Undelivered(Peer, u64),
    Left(Peer),
    Lost(Peer, Error),
    Deleted(Peer, Result<()>),
    Woken,
}

/// What becomes of the buffer that the handler named for a message which is dropped.
pub(crate) enum Returned {
    NoneNamed,
    Buffer(Vec<u8>),
    /// The transport keeps it, because the peer may still write to it.
    Withheld,
}

/// A long message that has arrived.
pub(crate) struct Landed {
    pub(crate) peer: Peer,
    pub(crate) tag: Tag,
    pub(crate) landing: Landing,
    /// The credit that it holds until it is delivered.
    pub(super) held: u64,
}

impl Landed {
    /// A message whose credit the application has held.
    pub(crate) fn held(peer: Peer, tag: Tag, data: Vec<u8>) -> Self {
        Self {
            peer,
            tag,
            held: cost_of(tag, data.len() as u64),
            landing: Landing::Heap(data),
        }
    }
}

/// Where the application would have a long message land.
#[derive(Debug)]
pub(crate) enum Choice {
    LeftToLayer,
    /// The same, whatever `btl.allocation_limit` says.
    AnySize,
    Buffer(Vec<u8>),
    Declined,
    /// The node is closing, and has no handler.
    Closing,
}

/// Asks the application about the long message of this peer, tag and length.
pub(crate) trait Ask: FnMut(Peer, Tag, usize) -> Choice {}

impl<F: FnMut(Peer, Tag, usize) -> Choice> Ask for F {}
