//! Services: a node listens at a `host:port`, and clients that hold its key come and go.
//!
//! ```no_run
//! use btl::service::{Client, Service};
//! # fn f(mut server: btl::Node, mut client: btl::Node, key: &str) -> btl::Result<()> {
//! server.listen("0.0.0.0:7000", Service::new(key).max_clients(100))?;
//!
//! // In another process:
//! let peer = client.connect_to("cache.example:7000", Client::new(key), |_| {})?;
//! # Ok(()) }
//! ```
//!
//! # How a client joins
//!
//! 1. It calls the service's port, and both ends prove the key.
//! 2. It sends its address. The server adds it under an id that is new for each connection, and
//!    answers with its own address and a secret that is good for that id alone.
//! 3. The client adds the server, and connects on the best transport. tcp takes over the socket of
//!    step 1. The server never calls a client.

mod call;
#[cfg(fuzzing)]
pub mod fuzz;
mod listener;
mod options;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

pub use crate::error::ServiceError;
pub(crate) use call::{Call, Progress};
pub(crate) use listener::{Listener, Request};
pub use options::{Client, Newcomer, Service};
pub(crate) use socket::{Socket, Token, Watcher};
pub(crate) use wire::Message;
