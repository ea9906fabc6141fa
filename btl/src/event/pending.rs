//! Events that wait for the next handler.

use super::Event;
use crate::transport::Landing;
use crate::{Peer, Tag};

pub(crate) enum Pending {
    Message(Peer, Tag, Landing),
    /// Any event that borrows nothing.
    Other(Event<'static>),
}

impl Event<'_> {
    /// Frees the event from the handler's call. `None` for `Incoming`, which cannot wait.
    pub(crate) fn into_pending(self) -> Option<Pending> {
        Some(Pending::Other(match self {
            Self::Incoming(_) => return None,
            Self::Message(message) => {
                let (peer, tag) = (message.peer, message.tag);
                return Some(Pending::Message(
                    peer,
                    tag,
                    Landing::Heap(message.into_vec()),
                ));
            }
            Self::Completed(completion) => Event::Completed(completion),
            Self::Writable(peer) => Event::Writable(peer),
            Self::Dropped {
                peer,
                tag,
                error,
                buffer,
            } => Event::Dropped {
                peer,
                tag,
                error,
                buffer,
            },
            Self::Refused { peer, tag, error } => Event::Refused { peer, tag, error },
            Self::Left(peer) => Event::Left(peer),
            Self::Lost { peer, error } => Event::Lost { peer, error },
            Self::Deleted { peer, result } => Event::Deleted { peer, result },
        }))
    }
}
