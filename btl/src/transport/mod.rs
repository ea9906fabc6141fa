//! For authors of transports. Programs that only move bytes need nothing from here.
//!
//! A transport is a [`Component`] that opens into a [`Module`], which carries frames to peers and
//! reports to a [`Sink`]. The node builds messages of any size, one-sided operations, bounded
//! queues and clean shutdown on top, in the same way for all of them.
//!
//! [`Work`] and [`Admission`] will not gain variants, since a module could do nothing
//! sensible with one that it does not know. New abilities come as methods with defaults.

mod cause;
mod component;
pub mod connect;
mod epoll;
mod identity;
mod module;
mod peer_map;
mod pool;
mod sink;
mod work;

pub use crate::buffer::{Allocation, Stable, Volatile};
pub use crate::clock::Clock;
pub use crate::process::EventFd;
pub use cause::Cause;
pub use component::{Component, Context, Exclusivity, Finding, OpenError, Severity};
pub(crate) use epoll::timespec;
pub use epoll::{Epoll, Interest, Ready, ReadyList};
pub use identity::{Identity, NodeId, Secret};
pub use module::{Import, Label, Limits, Module, Proc, Reach, ServiceRoute};
pub use peer_map::PeerMap;
pub(crate) use pool::Lease;
pub use pool::{Pool, PoolUsage};
pub use sink::{Admission, HungUp, Refusal, Round, Sink};
pub use work::{Atomics, Done, Export, RegionId, Ticket, Work};
