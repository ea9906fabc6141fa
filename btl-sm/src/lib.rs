//! The btl transport between the processes of one host, over shared memory.
//!
//! Each direction of a pair has a lock-free ring in anonymous shared memory, made on first use.
//! A Unix socket between the two carries the memory's descriptors and the wake-ups, and its end
//! tells of the peer's. Long messages go through the ring while their sender is calling, and where
//! the kernel allows it the receiver reads the rest from the sender's memory. Those in registered
//! buffers are read from a mapping.

mod bell;
mod channel;
mod control;
mod diagnose;
mod error;
mod module;
mod own;
mod params;
mod process;
mod ring;
mod segment;
mod single_copy;
mod users;

use btl::help::Catalog;
use btl::params::{Declaration, Params};
use btl::transport::{Component, Context, Exclusivity, Finding, Module, OpenError};

#[cfg(fuzzing)]
pub use control::fuzz_control_message;

/// The help topics of this transport.
pub static HELP: Catalog = Catalog::new("sm", include_str!("help.txt"));

/// The shared-memory transport, for `Node::builder().with(Sm)`.
///
/// It reaches the node itself, and others on the same host and in the same network namespace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sm;

impl Component for Sm {
    fn name(&self) -> &'static str {
        "sm"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::HOST
    }

    fn params(&self) -> &'static [&'static dyn Declaration] {
        params::PARAMS
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        Ok(Box::new(
            module::SmModule::open(context).map_err(OpenError::Failed)?,
        ))
    }

    fn diagnose(&self, params: &Params) -> Vec<Finding> {
        diagnose::findings(&params::Config::new(params))
    }
}
