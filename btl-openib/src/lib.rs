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
mod costs;
mod counters;
mod device;
mod diagnose;
mod error;
mod footprint;
mod host;
mod method;
mod module;
mod params;
mod plan;
mod protocol;
mod reads;
mod receive_queues;
mod setup;
mod sizing;

// The feature `sim` opens these to btl's own tests. They are no part of the stable interface.
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod fuzz;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod ports;
#[cfg(not(feature = "sim"))]
#[doc(hidden)]
#[allow(unreachable_pub, dead_code, reason = "the feature `sim` opens it")]
mod ports;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod verbs;
#[cfg(not(feature = "sim"))]
#[doc(hidden)]
#[allow(unreachable_pub, dead_code, reason = "the feature `sim` opens it")]
mod verbs;

use btl::help::Catalog;

pub use component::OpenIb;
pub use module::{OpenIbModule, PairSizes, QueueSize, QueueSizes};
pub use plan::{Plan, plan, plan_for};
pub use verbs::Driver;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub use {component::OpenIbOver, control::SimSockets};

/// The help topics about locked memory and device events.
static HELP: Catalog = Catalog::new("openib", include_str!("help.txt"));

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
