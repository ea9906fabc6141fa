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
//! Messages wait in an inbox until they are received. It holds at most `btl.inbox_limit` bytes and
//! one message from each peer; further ones wait on the peer's side, and its sends wait for room.
//! So, as with sockets, two nodes that only send will wait for each other. Receive on another
//! thread or task, or use [`SharedNode::send_with`]. A full inbox holds up nothing but messages.
//!
//! A stream holds at most `btl.stream_window` unread bytes. One that nobody reads holds up neither
//! messages nor other streams.
//!
//! # Panics
//!
//! A panic that drops a stream, or a clone of one, resets it: its reader gets an error in place of
//! the end. After a panic has dropped any handle or stream the node goes on working, but only
//! `close` says goodbye. If the node is merely dropped, its peers are told that it is lost.
//!
//! A panic in the `block_on` of an async node's runtime, as in `#[tokio::main]`, counts as one that
//! drops them all. The first `AsyncNode` adds a panic hook to see it, which calls the one before.

#[cfg(feature = "tokio")]
mod async_node;
#[cfg(feature = "tokio")]
mod async_stream;
mod block;
mod driver;
mod end;
mod handle;
mod inbox;
mod node;
mod panics;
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
