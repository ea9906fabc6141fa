//! The btl transport over InfiniBand and RoCE verbs.
//!
//! ```no_run
//! let node = btl::Node::builder().with(btl_openib::OpenIb).open()?;
//! # Ok::<(), btl::Error>(())
//! ```

mod address;
mod component;
mod connection;
mod control;
mod counters;
mod device;
mod diagnose;
mod error;
mod footprint;
#[cfg(fuzzing)]
pub mod fuzz;
mod host;
mod module;
mod params;
mod plan;
mod poller;
mod reads;
mod setup;

// Open to this crate's own device tests; not part of the stable interface.
#[doc(hidden)]
pub mod ports;
#[doc(hidden)]
pub mod receive_queues;
#[doc(hidden)]
pub mod sizing;
#[doc(hidden)]
pub mod verbs;

use btl::help::Catalog;

pub use component::OpenIb;
pub use module::{OpenIbModule, QueueSize, QueueSizes};
pub use plan::{Plan, plan};
#[cfg(feature = "sim")]
#[doc(hidden)]
pub use {component::OpenIbOver, control::Switchboard};

/// The help topics about locked memory and device events.
pub static HELP: Catalog = Catalog::new("openib", include_str!("help.txt"));

/// Every catalog of help topics in this crate.
pub static CATALOGS: &[&Catalog] = &[&HELP, &ports::HELP, &sizing::HELP];

/// Settings under which a property test tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
