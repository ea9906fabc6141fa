//! What rdma_cm exchanges and reports.

use super::{Path, Psn, QpNumber};

/// Bytes of private data in a connection request.
pub const CM_REQUEST_DATA: usize = 56;
/// Bytes of private data in an acceptance.
pub const CM_ACCEPT_DATA: usize = 196;
/// Bytes of private data in a rejection.
pub const CM_REJECT_DATA: usize = 148;

/// The caller's name for an rdma_cm identifier, which its events repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CmToken(pub usize);

/// One side's half of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CmOffer<'a> {
    /// A live local queue pair that no other connection names.
    pub qp: QpNumber,
    /// Data for the other side, which receives it padded with zeros.
    pub data: &'a [u8],
}

/// What rdma_cm worked out for a connection: enough to ready any number of queue pairs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmRoute {
    /// The local device's name.
    pub device: String,
    /// The way to the peer.
    pub path: Path,
    /// The partition, by its index in the local port's table.
    pub pkey_index: u16,
    /// The queue pair in the peer's offer.
    pub remote: QpNumber,
    /// For `ReadyToReceive`; the peer's `send_psn`.
    pub recv_psn: Psn,
    /// For `ReadyToSend`.
    pub send_psn: Psn,
}

/// Why a connection request was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// Nothing listens on that port.
    NoListener,
    /// The program at the other end refused it or dropped it. A full backlog is silent.
    ByPeer,
    /// Another reason, by its code in the InfiniBand connection protocol.
    Other(i32),
}

/// An event on an rdma_cm channel.
#[derive(Debug)]
pub struct CmEvent<Id> {
    /// The identifier it concerns; for `ConnectRequest`, the listener.
    pub token: CmToken,
    /// What happened.
    pub kind: CmEventKind<Id>,
}

/// What happened to an rdma_cm identifier. An `errno` is positive, or 0 if none was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CmEventKind<Id> {
    /// The destination has a device and a GID.
    AddressResolved,
    /// The destination could not be resolved.
    AddressError {
        /// The cause.
        errno: i32,
    },
    /// There is a path to the destination.
    RouteResolved,
    /// No path was found.
    RouteError {
        /// The cause.
        errno: i32,
    },
    /// A peer wants to connect. Dropping `id` rejects it. If the peer gives up, no event need
    /// say so.
    ConnectRequest {
        /// This end of the new connection.
        id: Id,
        /// The peer's private data.
        data: Vec<u8>,
    },
    /// The peer accepted: ready the queue pairs, then establish.
    ConnectResponse {
        /// The peer's private data.
        data: Vec<u8>,
    },
    /// The exchange broke down.
    ConnectError {
        /// The cause.
        errno: i32,
    },
    /// The peer did not answer.
    Unreachable {
        /// The cause.
        errno: i32,
    },
    /// The peer or its kernel refused.
    Rejected {
        /// Why.
        reason: Rejection,
        /// The peer's private data.
        data: Vec<u8>,
    },
    /// The connecting side is ready.
    Established,
    /// The connection ended.
    Disconnected,
    /// The device is going away, and waits for the identifier to be dropped.
    DeviceRemoval,
    /// The network interface behind the identifier changed its hardware address.
    AddressChange,
    /// The queue pair of an ended connection may be reused.
    TimewaitExit,
    /// Another `rdma_cm_event_type`.
    Other(u32),
}
