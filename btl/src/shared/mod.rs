//! A node for many threads or tasks, and byte streams over it.
//!
//! | For | Handle | Stream | Background driver |
//! |---|---|---|---|
//! | threads | [`SharedNode`] | [`Stream`] | a thread of its own |
//! | tokio, with the feature `tokio` | `AsyncNode` | `AsyncStream` | a task |
//!
//! The thread or task that waits drives the node itself, and spins for up to `btl.spin_time` before
//! it sleeps. While none does, the background driver sends what is queued and serves peers'
//! one-sided operations. A driver thread takes over within 2 ms of the last wait.
//!
//! # Bounds
//!
//! Messages wait in an inbox until they are received. It holds at most `btl.inbox_limit` bytes and
//! one message from each peer; further ones wait on the peer's side, and its sends wait for room.
//! So, as with sockets, two nodes that only send will wait for each other. Receive on another
//! thread or task, or use [`SharedNode::send_with`]. A full inbox holds up nothing but that peer's
//! messages, whatever their tags: one that a caller waits for by tag comes only once others are taken.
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

mod arrivals;
#[cfg(feature = "tokio")]
mod async_node;
#[cfg(feature = "tokio")]
mod async_stream;
mod blocking;
mod delivery;
mod departures;
mod dispatcher;
mod driver;
#[cfg(feature = "tokio")]
mod driver_task;
mod duty;
mod end;
mod filter;
mod first_spin;
mod handle;
mod inbox;
mod landings;
mod node;
mod node_state;
mod pairing;
mod panics;
mod pipe;
mod pipes;
mod signal;
mod state;
mod stream;
mod unread;
mod wait;
mod waiters;

#[cfg(feature = "tokio")]
pub use {async_node::AsyncNode, async_stream::AsyncStream};

pub use delivery::Delivery;
pub use node::SharedNode;
pub use stream::Stream;
