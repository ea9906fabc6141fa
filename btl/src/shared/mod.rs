//! A node for many threads or tasks, and byte streams over it.
//!
//! | For | Handle | Stream | What drives the node |
//! |---|---|---|---|
//! | threads | [`SharedNode`] | [`Stream`] | a thread of its own |
//! | tokio, with the feature `tokio` | `AsyncNode` | `AsyncStream` | a task |
//!
//! The driver sleeps on the node's descriptor, so queued messages leave and peers' one-sided
//! operations are served while the application does something else. In return each arrival costs
//! a lock, a copy and a wake-up, none of which a plain [`Node`](crate::Node) pays.
//!
//! # Bounds
//!
//! Messages wait in an inbox until they are received. Once a peer has `btl.inbox_limit` bytes
//! there it is throttled: after those on their way, its messages and stream data wait on its
//! side, and its sends wait for room. So, as with sockets, two nodes that only send will wait for
//! each other. Receive on another thread or task, or use [`SharedNode::send_with`].
//!
//! A stream holds at most `btl.stream_window` unread bytes. One that nobody reads holds up neither
//! messages nor other streams.

#[cfg(feature = "tokio")]
mod async_node;
#[cfg(feature = "tokio")]
mod async_stream;
mod block;
mod driver;
mod handle;
mod inbox;
mod node;
mod pipe;
mod pipes;
mod state;
mod stream;
mod waiters;

#[cfg(feature = "tokio")]
pub use {async_node::AsyncNode, async_stream::AsyncStream};

pub use inbox::Delivery;
pub use node::SharedNode;
pub use stream::Stream;

use crate::params::{Declaration, Param};

static INBOX_LIMIT: Param<usize> = Param::size(
    "btl.inbox_limit",
    "1m",
    1..=1 << 40,
    "The bytes of one peer's messages that a shared or async node holds before it throttles the peer.",
);

static STREAM_WINDOW: Param<usize> = Param::size(
    "btl.stream_window",
    "1m",
    1..=1 << 30,
    "The unread bytes that a stream holds before its writer waits.",
);

pub(crate) static PARAMS: &[&dyn Declaration] = &[&INBOX_LIMIT, &STREAM_WINDOW];
