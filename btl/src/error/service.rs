//! Why a node cannot listen, or cannot connect to a service.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Cause;
use crate::help::printable;

/// Why a node cannot listen, or cannot connect to a service.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum ServiceError {
    /// The text is no `host:port`.
    #[error(
        "\"{}\" is not the HOST:PORT of a service; write it as cache1:7000, 10.0.0.1:7000, \
         [fd00::1]:7000 or [fe80::1%eth0]:7000",
        printable(text)
    )]
    #[non_exhaustive]
    NotHostAndPort { text: Arc<str> },

    /// The key is empty or too long.
    #[error("a service's key has 1 to 1024 bytes, and this one has {len}")]
    #[non_exhaustive]
    KeyLength { len: usize },

    /// The client's name is too long.
    #[error("a client's name has at most 1024 bytes, and this one has {len}")]
    #[non_exhaustive]
    NameLength { len: usize },

    /// The address is in use, is not this host's, or does not resolve.
    #[error("cannot listen at {}: {cause}", printable(address))]
    #[non_exhaustive]
    CannotListen {
        address: Arc<str>,
        cause: Arc<io::Error>,
    },

    /// No attempt has reached the service in time. `cause` is how the last one ended.
    #[error(
        "cannot connect to {} after {waited:.1?}: {cause}; check that the server runs and drives \
         its node, and that no firewall blocks the port",
        printable(server)
    )]
    #[non_exhaustive]
    NoAnswer {
        server: Arc<str>,
        waited: Duration,
        cause: Arc<io::Error>,
    },

    /// The two sides hold different keys.
    #[error(
        "wrong key: the service at {} has another one; give both sides the same key",
        printable(server)
    )]
    #[non_exhaustive]
    WrongKey { server: Arc<str> },

    /// What answers is another program, or another release of btl.
    #[error(
        "{} is not a btl service that this build can use: {cause}",
        printable(server)
    )]
    #[non_exhaustive]
    NotAService { server: Arc<str>, cause: Cause },

    /// The server has turned this client away.
    #[error(
        "the service at {} has refused: {}",
        printable(server),
        printable(reason)
    )]
    #[non_exhaustive]
    Refused { server: Arc<str>, reason: Arc<str> },

    /// The server has all the clients that it allows.
    #[error(
        "the service at {} has reached its limit of {limit} clients; try again later",
        printable(server)
    )]
    #[non_exhaustive]
    Full { server: Arc<str>, limit: u64 },
}

impl ServiceError {
    /// The kind that a socket would give.
    pub(crate) fn kind(&self) -> io::ErrorKind {
        match self {
            Self::CannotListen { cause, .. } | Self::NoAnswer { cause, .. } => cause.kind(),
            Self::WrongKey { .. } => io::ErrorKind::PermissionDenied,
            Self::NotAService { .. } => io::ErrorKind::InvalidData,
            Self::Refused { .. } | Self::Full { .. } => io::ErrorKind::ConnectionRefused,
            Self::NotHostAndPort { .. } | Self::KeyLength { .. } | Self::NameLength { .. } => {
                io::ErrorKind::InvalidInput
            }
        }
    }
}
