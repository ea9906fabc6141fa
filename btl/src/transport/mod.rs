//! For authors of transports. Programs that only move bytes need nothing from here.
//!
//! A transport is a [`Component`] that opens into a [`Module`], which carries frames to peers and
//! reports to a [`Sink`]. The node builds messages of any size, one-sided operations, bounded
//! queues and clean shutdown on top, in the same way for all of them.
//!
//! [`Work`] and [`Admission`] will not gain variants, since a module could do nothing
//! sensible with one that it does not know. New abilities come as methods with defaults.

mod component;
pub mod connect;
mod epoll;
mod frame;
mod module;
mod sink;
mod socket_sizes;
mod work;

pub use crate::buffer::{Allocation, Pool, PoolUsage, Stable, Volatile};
pub use crate::clock::Clock;
pub use crate::copy::copy_incoming;
pub use crate::error::Cause;
pub use crate::identity::{Identity, NodeId, Secret};
pub use crate::peer_map::PeerMap;
pub use crate::process::EventFd;
pub use component::{Component, Context, Exclusivity, Finding, OpenError, Severity};
pub(crate) use epoll::timespec;
pub use epoll::{Epoll, Interest, Ready, ReadyList};
pub use frame::{Label, Limits};
pub use module::{Import, Module, Proc, Reach, ServiceRoute};
pub use sink::{Admission, HungUp, Refusal, Round, Sink};
pub use work::{Atomics, Done, Export, RegionId, Ticket, Work};
