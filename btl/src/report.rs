//! What a node can say about its peers and transports.

use std::ops::AddAssign;

use crate::error::Cause;
use crate::{Error, Reasons};

/// Running totals for one peer or one transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Traffic {
    /// Messages accepted for sending.
    pub messages_accepted: u64,
    /// The bytes in them.
    pub bytes_accepted: u64,
    /// Those messages that have wholly left: the transport has taken them, or the peer has fetched
    /// them.
    pub messages_sent: u64,
    /// The bytes of messages that have left.
    pub bytes_sent: u64,
    /// Messages delivered.
    pub messages_received: u64,
    /// The bytes in them.
    pub bytes_received: u64,
    /// Puts, gets and atomics accepted.
    pub one_sided: u64,
    /// The bytes that they name.
    pub one_sided_bytes: u64,
    /// Those that have completed, with success or not.
    pub one_sided_completed: u64,
    /// The peer's puts, gets and atomics that this node has served. Those that reach its memory
    /// through a mapping or a device pass it by, and are counted only by the peer.
    pub one_sided_served: u64,
    /// The bytes that they name.
    pub one_sided_bytes_served: u64,
    /// Accepted messages and operations that were unsent when the connection ended, or that a peer
    /// which left did not confirm.
    pub abandoned: u64,
    /// Calls that were answered would-block.
    pub stalls: u64,
    /// Times that connecting was begun anew, on the same transport or the next. A transport
    /// counts its own attempts in [`TransportReport::counters`].
    pub retries: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn count_accepted(&mut self, bytes: usize) {
        self.messages_accepted += 1;
        self.bytes_accepted += bytes as u64;
    }

    #[inline]
    pub(crate) fn count_received(&mut self, bytes: usize) {
        self.messages_received += 1;
        self.bytes_received += bytes as u64;
    }

    pub(crate) fn count_served(&mut self, bytes: u64) {
        self.one_sided_served += 1;
        self.one_sided_bytes_served += bytes;
    }

    pub(crate) fn count_one_sided(&mut self, bytes: Option<u64>) {
        self.one_sided += u64::from(bytes.is_some());
        self.one_sided_bytes += bytes.unwrap_or(0);
    }
}

impl AddAssign for Traffic {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.messages_accepted += other.messages_accepted;
        self.bytes_accepted += other.bytes_accepted;
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.one_sided += other.one_sided;
        self.one_sided_bytes += other.one_sided_bytes;
        self.one_sided_completed += other.one_sided_completed;
        self.one_sided_served += other.one_sided_served;
        self.one_sided_bytes_served += other.one_sided_bytes_served;
        self.abandoned += other.abandoned;
        self.stalls += other.stalls;
        self.retries += other.retries;
    }
}

/// How a node reaches a peer, from [`Node::route`](crate::Node::route).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The transport that serves the peer, or served it last. `None` if none reaches it.
    pub transport: Option<&'static str>,
    /// Why each better transport does not.
    pub passed_over: Reasons,
    /// How far the connection has come.
    pub status: Status,
    /// The name of the peer's host.
    pub host: String,
    /// The links of that transport to a connected peer. tcp opens further ones with the first
    /// fetched message, and only the end that calls them knows of one that never connects.
    pub rails: Vec<Rail>,
}

/// One link to a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rail {
    /// The interface, or the ports at both ends.
    pub name: String,
    /// Whether it works.
    pub state: RailState,
}

impl Rail {
    /// For [`Module::rails`](crate::transport::Module::rails).
    pub fn new(name: impl Into<String>, state: RailState) -> Self {
        let name = name.into();
        Self { name, state }
    }
}

/// Whether a [`Rail`] works.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RailState {
    /// It is yet to pass or fail its test, and carries no data.
    Testing,
    /// It has passed.
    Working,
    /// It is no longer used for this peer.
    Failed(Cause),
}

/// The state of the connection to a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Status {
    /// Nothing has been sent either way yet.
    Unused,
    /// A connection is being made. It is finished when the peer has added this node and calls
    /// `progress` or `wait`, however long that takes.
    Connecting,
    /// Messages flow.
    #[non_exhaustive]
    Connected {
        /// Messages up to this length go in one piece, and longer ones are announced.
        eager_limit: usize,
        /// Handed-over messages of this length or more are fetched by the receiver.
        fetch_from: Option<usize>,
        /// The length of the pieces in which the messages between the two are streamed.
        frame_size: usize,
    },
    /// The peer is unreachable, has left or is lost.
    Ended(Error),
}

/// One of the transports that a node was given, from [`Node::transports`](crate::Node::transports).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportReport {
    /// Its name.
    pub name: &'static str,
    /// Why it is not open, if it is not.
    pub closed: Option<Cause>,
    /// How many peers it holds.
    pub peers: usize,
    /// The totals of all the peers it has served.
    pub traffic: Traffic,
    /// What it found and chose, as pairs of subject and text.
    pub facts: Vec<(String, String)>,
    /// Its own running totals, by name.
    pub counters: Vec<(String, u64)>,
}
