//! Why a peer is out of reach, or lost.

use std::io;
use std::time::Duration;

use rustix::io::Errno;

/// The transport's own cause of a lost or unreachable peer.
///
/// Failures to connect are [`btl::transport::connect::ConnectError`]s instead.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TcpError {
    /// The peer's end of the connection was closed or reset.
    #[error("the peer closed the TCP connection; its process has probably ended")]
    Closed,
    /// Nothing at all came from the peer's host, whose kernel answers even for a paused process.
    #[error(
        "the peer's host has stopped answering: the link is cut or the host is down \
         (btl.peer_timeout is {timeout:?}); if only long messages end like this, check the MTU"
    )]
    Silent {
        /// The time within which that is reported.
        timeout: Duration,
    },
    /// The path drops long packets, and no router says so.
    #[error(
        "short messages pass and long ones do not: the peer's host answers, and long TCP segments \
         are never acknowledged. The likely cause is the MTU, which is {mtu} here ({interface}) and less at some \
         switch or tunnel on the way; `btl-harness doctor` finds the largest size that passes"
    )]
    LongPacketsLost {
        /// The longest packet that this host takes the path to carry.
        mtu: u32,
        /// The interface, or `routed` for a peer on no shared subnet.
        interface: String,
    },
    /// The socket reported another error.
    #[error("the TCP connection broke: {0}")]
    Broken(io::Error),
    /// The peer does not keep to the protocol.
    #[error("the peer sent {0}")]
    Violation(#[from] Violation),
    /// The peer's address is from another version of the transport.
    #[error("the peer speaks version {found} of the tcp transport, and this node {expected}")]
    Version { found: u8, expected: u8 },
}

impl TcpError {
    pub(crate) fn of(errno: Errno, timeout: Duration) -> Self {
        match errno {
            Errno::CONNRESET | Errno::PIPE => Self::Closed,
            // A connection that times out reports the last routing error, if there was one.
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => Self::Silent { timeout },
            errno => Self::Broken(errno.into()),
        }
    }
}

/// What a peer sent that no correct one would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    /// A record whose kind is unknown, or whose length does not suit its kind.
    #[error("a record of kind {kind} and length {len}")]
    Record { kind: u8, len: usize },
    /// Something other than fetched bytes on an extra rail.
    #[error("a frame, request or notice on a rail that carries only fetched bytes")]
    WrongRail,
    /// A request for bytes that are not on offer, or a second request for one offer.
    #[error("a request for bytes that are not on offer")]
    NotOffered,
    /// More requests at once than the protocol allows.
    #[error("too many requests at once")]
    TooManyRequests,
    /// Bytes that were not requested.
    #[error("bytes that were not requested")]
    NotRequested,
}
