//! A pluggable, MPI-style byte-transfer layer.
#![allow(dead_code)]

mod address;
pub mod bootstrap;
mod clock;
pub mod params;
mod peer;
mod region;
pub mod transport;

pub use address::{Address, AddressError};
pub use btl_help_text as help;
pub use bytes::Bytes;
pub use peer::{OpId, Peer, Tag};
pub use region::Access;
