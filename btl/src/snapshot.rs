//! What a node is waiting for, at one moment.

use std::fmt;
use std::time::Duration;

use crate::{Peer, Traffic};

/// The state of a node and all its peers, from [`Node::snapshot`](crate::Node::snapshot).
///
/// `Display` gives a report for people. With the feature `serde` it is `Serialize`, with times in
/// seconds. It holds no secret and none of the data. Times are as fine as the kernel's tick.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The node's id, process and host.
    pub node: String,
    /// How long ago the program last called `progress` or `wait`. All else is as of then.
    #[cfg_attr(feature = "serde", serde(serialize_with = "fields::optional_seconds"))]
    pub last_polled: Option<Duration>,
    /// In order of [`Peer::index`].
    pub peers: Vec<PeerSnapshot>,
    /// The ids of the nodes that are calling this one, and that it has not added.
    pub never_added: Vec<String>,
}

/// One peer in a [`Snapshot`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PeerSnapshot {
    /// Its handle, which is serialised as its index.
    #[cfg_attr(feature = "serde", serde(serialize_with = "fields::index"))]
    pub peer: Peer,
    /// Its id, process and host.
    pub node: String,
    /// The transport that serves it, or served it last.
    pub transport: Option<&'static str>,
    /// How far its life has come.
    pub state: PeerState,
    /// How far connecting has come, or why the peer has ended.
    pub detail: Option<String>,
    /// The bytes of accepted messages and puts that have not left.
    pub queued_bytes: u64,
    /// The bytes of messages that may still start on their way to the peer.
    pub credit: u64,
    /// The bytes of the peer's messages that count against its `btl.inbox_limit` here.
    pub held_bytes: u64,
    /// Whether this node throttles the peer.
    pub throttled: bool,
    /// The messages, operations and revocations that are unfinished, in either direction.
    pub operations: usize,
    /// The oldest of them.
    pub oldest: Option<Operation>,
    /// How long ago this node last read anything from the peer.
    #[cfg_attr(feature = "serde", serde(serialize_with = "fields::optional_seconds"))]
    pub last_heard: Option<Duration>,
    /// The running totals.
    pub traffic: Traffic,
}

/// How far a peer's life has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum PeerState {
    /// Neither side has asked for a connection.
    Unused,
    /// A connection is being made.
    Connecting,
    /// Messages flow.
    Connected,
    /// This node is deleting the peer.
    Deleting,
    /// The peer has deleted this node or closed.
    Left,
    /// The peer has died or was cut off.
    Lost,
    /// No transport reaches the peer.
    Unreachable,
}

/// Something unfinished between a node and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Operation {
    /// What it is.
    pub kind: OperationKind,
    /// The bytes that it moves in all.
    pub bytes: u64,
    /// How long ago it was accepted or announced.
    #[cfg_attr(feature = "serde", serde(serialize_with = "fields::seconds"))]
    pub age: Duration,
    /// What has to happen next.
    pub waits_for: Awaited,
}

/// What an [`Operation`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its call")]
pub enum OperationKind {
    Send,
    /// A long message from the peer.
    Receive,
    Put,
    Get,
    Atomic,
    Flush,
    Revoke,
    /// A write to a stream, from when it finds no room until there is some.
    Write,
}

/// What an [`Operation`] waits for. `Display` says it in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Awaited {
    /// The peer must add this node, and drive its own.
    Connection,
    /// The peer must receive or release earlier messages.
    Credit,
    /// The peer must stop throttling this node.
    Throttle,
    /// The peer must read what the transport holds for it.
    Room,
    /// The peer must fetch a long message.
    Fetch,
    /// The peer must answer.
    Answer,
    /// The peer must send the rest of a message.
    Data,
    /// The transport must finish a transfer.
    Transport,
    /// This node must receive or release earlier messages, or stop throttling the peer.
    OwnInbox,
    /// The peer must open its end of a stream.
    StreamEnd,
    /// The peer must read a stream.
    StreamReader,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connection => "a connection: the peer must add this node, and poll",
            Self::Credit => "credit: the peer must receive or release earlier messages",
            Self::Throttle => "the peer to stop throttling this node",
            Self::Room => "room in the transport: the peer must poll",
            Self::Fetch => "the peer to fetch it, which takes polling and room in its inbox",
            Self::Answer => "an answer: the peer must poll",
            Self::Data => "the rest of it: the peer must poll",
            Self::Transport => "the transport to finish the transfer",
            Self::OwnInbox => "this node to receive or release messages, or to stop throttling",
            Self::StreamEnd => "the peer to open its end of the stream",
            Self::StreamReader => "the peer to read the stream",
        })
    }
}

impl fmt::Display for OperationKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for PeerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

fn ago(time: Option<Duration>) -> String {
    time.map_or("never".into(), |it| {
        format!("{:.2} s ago", it.as_secs_f64())
    })
}

/// Peers that were never used, reachable or not, are only counted.
impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_used = |peer: &&PeerSnapshot| match peer.state {
            PeerState::Unused => false,
            PeerState::Unreachable => peer.traffic != Traffic::default(),
            _ => true,
        };
        let (all, used) = (self.peers.len(), self.peers.iter().filter(is_used));
        write!(f, "{}, last polled {}", self.node, ago(self.last_polled))?;
        write!(
            f,
            "; peers: {all}, of which unused: {}",
            all - used.clone().count()
        )?;
        used.into_iter()
            .try_for_each(|peer| write!(f, "\n{peer}"))?;
        for node in &self.never_added {
            write!(
                f,
                "\nnode {node} is calling, and was never passed to add_procs"
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for PeerSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (peer, node, state, heard) = (self.peer, &self.node, self.state, ago(self.last_heard));
        let transport = self.transport.unwrap_or("no transport");
        write!(
            f,
            "{peer}, {node}: {state} on {transport}, last heard {heard}"
        )?;
        if let Some(detail) = &self.detail {
            write!(f, "\n  {detail}")?;
        }
        let (accepted, sent) = (self.traffic.bytes_accepted, self.traffic.bytes_sent);
        let (queued, credit) = (self.queued_bytes, self.credit);
        write!(
            f,
            "\n  out: {accepted} B accepted, {sent} B sent, {queued} B queued, {credit} B of credit"
        )?;
        let (received, held) = (self.traffic.bytes_received, self.held_bytes);
        let throttled = if self.throttled { ", throttled" } else { "" };
        write!(f, "\n  in: {received} B received, {held} B held{throttled}")?;
        if let Some(oldest) = self.oldest {
            let (count, age) = (self.operations, oldest.age.as_secs_f64());
            write!(
                f,
                "\n  in flight: {count}; the oldest is a {} B {}",
                oldest.bytes, oldest.kind
            )?;
            write!(f, ", {age:.2} s old\n  it waits for {}", oldest.waits_for)?;
        }
        Ok(())
    }
}

#[cfg(feature = "serde")]
mod fields {
    use std::time::Duration;

    use serde::{Serialize, Serializer};

    pub(super) fn index<S: Serializer>(peer: &crate::Peer, to: S) -> Result<S::Ok, S::Error> {
        peer.index().serialize(to)
    }

    pub(super) fn seconds<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
        time.as_secs_f64().serialize(to)
    }

    pub(super) fn optional_seconds<S: Serializer>(
        time: &Option<Duration>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        time.as_ref().map(Duration::as_secs_f64).serialize(to)
    }
}
