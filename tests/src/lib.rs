//! Support for tests that span processes: the harness binary, children that cannot outlive their
//! test, ranks started by hand, private networks and a watchdog.
//!
//! ```no_run
//! use btl_tests::{Run, harness};
//!
//! let rows = harness("pingpong --btl sm --sizes 8 --json").run().success().rows();
//! assert_eq!(rows[0]["btl"], "sm");
//! ```
//!
//! To run a test's own code as several ranks, use `btl::bootstrap::test_ranks`.

mod binary;
mod job;
mod process;
mod usage;
mod watchdog;

pub use binary::{build_folder, harness, harness_path, scratch_folder};
pub use job::{HandJob, in_private_network};
pub use process::{Finished, Run, Running, children_of, is_alive};
pub use usage::Usage;
pub use watchdog::{PATIENCE, Watchdog, eventually};

#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../../docs/embedding.md")]
mod embedding_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/memory.md")]
mod memory_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/stuck.md")]
mod stuck_page {}

#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../../docs/services.md")]
mod services_page {}

#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../../README.md")]
mod readme {}
