//! What the protocol has to tell or ask the application.

use super::credit::cost_of;
use crate::service::Newcomer;
use crate::{Buffer, Completion, Error, Peer, Result, Tag};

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
    Joined(Peer, Box<Newcomer>),
    Admitted(Peer),
    Woken,
}

/// What becomes of the buffer that the handler named for a message which is dropped.
pub(crate) enum Returned {
    NoneNamed,
    Buffer(Buffer),
    /// The transport keeps it, because the peer may still write to it.
    Withheld,
}

/// A message that has arrived in a buffer.
pub(crate) struct Landed {
    pub(crate) peer: Peer,
    pub(crate) tag: Tag,
    pub(crate) header: Vec<u8>,
    pub(crate) landing: Buffer,
    /// The credit that it holds until it is delivered.
    pub(super) held: u64,
}

impl Landed {
    /// A message whose credit the application has held.
    pub(crate) fn held(peer: Peer, tag: Tag, header: Vec<u8>, data: Buffer) -> Self {
        Self {
            peer,
            tag,
            held: cost_of(tag, (header.len() + data.len()) as u64),
            header,
            landing: data,
        }
    }
}

/// Where the application would have a long message land.
#[derive(Debug)]
pub(crate) enum Choice {
    LeftToLayer,
    /// The same, whatever `btl.allocation_limit` says.
    AnySize,
    /// `LeftToLayer`, in a vector that the application can keep.
    Heap,
    Buffer(Buffer),
    Declined,
    /// Ask again after `Engine::ask_again`. For a message that is already coming, `AnySize`.
    Later,
    /// The node is closing, and has no handler.
    Closing,
}
