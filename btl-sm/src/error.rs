//! Why a peer is not reached, or no longer.

use std::io;

use btl::transport::Cause;
use btl::transport::connect::ConnectError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SmError {
    #[error("the peer's process has ended, or has dropped the connection")]
    Closed,
    #[error(
        "the peer speaks version {theirs} of shared memory and this node version {ours}; \
         run the same btl release on every node"
    )]
    Version { theirs: u8, ours: u8 },
    #[error("the client is another user's, and the server has not set sm.allow_other_users")]
    OtherUser,
    #[error("the peer sent a malformed note")]
    BadControlMessage,
    #[error("the peer has corrupted the shared memory")]
    Corrupt,
    #[error("cannot read the sender's memory: {0}")]
    Unreadable(io::Error),
}

/// A failed system call, with the name of the limit that it ran into, if any.
pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Cause {
    move |error| ConnectError::system(action, error.into()).into()
}
