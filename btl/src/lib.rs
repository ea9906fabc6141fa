//! A pluggable, MPI-style byte-transfer layer.
//!
//! A [`Node`] moves tagged messages to its peers and reads and writes their memory, over the best
//! transport that reaches each: loopback, shared memory, InfiniBand or RoCE, or TCP. Each transport
//! is a crate of its own, and [`transport`] says how to write another.
//!
//! ```
//! use btl::{Event, Node, Tag};
//! use btl_loopback::Loopback;
//!
//! const GREETING: Tag = Tag::new(1);
//!
//! let mut node = Node::builder().with(Loopback).open()?;
//! // In a job, `bootstrap::from_env()?.exchange(node.address())?` gives every rank's address.
//! let peers = node.add_procs(&[node.address().clone()])?;
//! node.send(peers[0], GREETING, b"hello")?;
//!
//! let mut heard = Vec::new();
//! node.wait(None, |event| {
//!     if let Event::Message(message) = event {
//!         heard = message.into_vec();
//!     }
//! })?;
//! assert_eq!(heard, b"hello");
//! node.close()?;
//! # Ok::<(), btl::Error>(())
//! ```

mod access;
mod address;
pub mod bootstrap;
mod buffer;
mod clock;
mod completion;
mod config;
#[cfg(feature = "conformance")]
pub mod conformance;
mod copy;
mod error;
mod identity;
mod node;
pub mod params;
mod peer;
mod peer_map;
mod process;
mod proof;
mod protocol;
mod region;
mod report;
#[cfg(feature = "serde")]
mod serde_impls;
pub mod service;
pub mod shared;
pub mod snapshot;
pub mod transport;

pub use access::Access;
pub use address::{Address, AddressError};
pub use btl_help_text as help;
pub use buffer::{Buffer, IntoBuffer};
pub use bytes::Bytes;
pub use completion::Completion;
pub use error::{Error, KeyError, Reasons, Rejected, Result};
pub use node::{Builder, Event, Incoming, Message, Node, Operations, Received, Scope, Waker};
pub use peer::{OpId, Peer, Tag};
pub use region::{Region, RegionKey};
pub use report::{Rail, RailState, Route, Status, Traffic, TransportReport};
pub use snapshot::Snapshot;

/// The node's own help topics.
pub static HELP: help::Catalog = help::Catalog::new("btl", include_str!("help.txt"));
