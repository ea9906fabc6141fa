//! How queues are made and connected.

use std::fmt;

use super::{Access, Gid, Lid, Mtu, PortNumber};

/// The caller's name for a completion queue, which asynchronous events repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqTag(pub u32);

/// The caller's name for a shared receive queue, which asynchronous events repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqTag(pub u32);

/// A queue pair's 24-bit number. A device reuses the numbers of destroyed ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpNumber(pub u32);

impl fmt::Display for QpNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A first packet sequence number, of which the low 24 bits count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(pub u32);

/// The capacities of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpCaps {
    /// Outstanding send requests.
    pub send_depth: u32,
    /// Outstanding receives; ignored with a shared receive queue.
    pub recv_depth: u32,
    /// Bytes that an inline request may carry.
    pub inline: u32,
}

/// What a queue pair is made from.
#[derive(Debug)]
pub struct QpSpec<'a, Cq, Srq> {
    /// Where sends complete.
    pub send_cq: &'a Cq,
    /// Where receives complete.
    pub recv_cq: &'a Cq,
    /// The queue it takes receives from, in place of its own.
    pub srq: Option<&'a Srq>,
    /// The least it must hold.
    pub caps: QpCaps,
}

/// The way to a peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The local port.
    pub port: PortNumber,
    /// The peer's LID; unused on Ethernet.
    pub lid: Lid,
    /// Required on Ethernet and between InfiniBand subnets.
    pub global: Option<GlobalRoute>,
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The packet size, which both ends must set alike.
    pub mtu: Mtu,
}

/// The part of a path that goes into the global route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The peer's GID.
    pub gid: Gid,
    /// The local GID, by its index.
    pub source_index: u8,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// The traffic class; on RoCE v2, the IP header's.
    pub traffic_class: u8,
    /// The flow label, or 0 to leave it to the device.
    pub flow_label: u32,
}

/// A change of a queue pair's state. The first three are made in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    /// RESET to INIT, after which receives may be posted.
    Init {
        /// The local port.
        port: PortNumber,
        /// The partition, by its index in the port's table.
        pkey_index: u16,
        /// What the peer may do through this queue pair.
        access: Access,
    },
    /// INIT to RTR, after which the peer may send.
    ReadyToReceive {
        /// The way to the peer.
        path: Path,
        /// The peer's queue pair.
        remote: QpNumber,
        /// The `psn` of the peer's `ReadyToSend`.
        psn: Psn,
        /// Reads and atomics served at once; at least the peer's `reads_out`.
        reads_in: u8,
        /// The code, 0 to 31, for how long the peer waits after finding no receive posted.
        min_rnr_timer: u8,
    },
    /// RTR to RTS, after which sends may be posted.
    ReadyToSend {
        /// The first sequence number sent.
        psn: Psn,
        /// An acknowledgement is awaited for 4.096 µs times 2 to this power; 0 is for ever.
        timeout: u8,
        /// Retries after a timeout, 0 to 7. Soft-RoCE takes 7 to mean without end.
        retry_count: u8,
        /// Retries after finding no receive posted, 0 to 7, where 7 is without end.
        rnr_retry: u8,
        /// Reads and atomics outstanding at once.
        reads_out: u8,
    },
    /// Any state to ERR. Every request still in its own queues, signalled or not, completes as
    /// flushed, and so does any posted later.
    Error,
}
