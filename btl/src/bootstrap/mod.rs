//! Finds the other processes of a job and exchanges addresses with them.
//!
//! [`from_env`] recognises how this process was started:
//!
//! | Environment | Started by | Protocol |
//! |---|---|---|
//! | `BTL_RANK`, `BTL_SIZE`, `BTL_ROOT`, `BTL_KEY` | hand, a script, [`LocalJob`] | a rendezvous at rank 0 |
//! | `PMI_FD`, `PMI_RANK`, `PMI_SIZE` | MPICH's Hydra, `srun --mpi=pmi2` | PMI-1 |
//! | `PMIX_RANK`, `PMIX_NAMESPACE` | Open MPI's `mpirun`, `srun --mpi=pmix` | PMIx, loading libpmix |
//! | none of these, or only `BTL_SIZE=1` | hand | a job of one |
//!
//! Signs of any other launcher are an error, so that its processes do not each run alone.
//!
//! ```
//! let mut job = btl::bootstrap::from_env()?;
//! let greetings = job.all_gather(format!("hello from {}", job.rank()).as_bytes())?;
//! assert_eq!(greetings.len(), job.size());
//! job.barrier()?;
//! # Ok::<(), btl::bootstrap::BootstrapError>(())
//! ```
//!
//! A runtime that has a channel of its own between its processes needs none of this: an
//! [`Address`](crate::Address) is plain bytes.

mod buffered_socket;
mod environment;
mod exit;
mod foreign;
#[cfg(fuzzing)]
pub mod fuzz;
mod in_process;
mod job;
mod join;
mod local;
mod pmi;
mod pmi_socket;
mod pmix;
#[cfg_attr(not(feature = "testing"), allow(unreachable_pub))]
mod rendezvous;
mod startup_timer;
mod test_ranks;

pub use crate::error::BootstrapError;
pub use environment::Launcher;
pub use job::Job;
pub use join::{from_env, from_params};
pub use local::LocalJob;
#[cfg(feature = "testing")]
pub use rendezvous::Rendezvous;
pub use test_ranks::test_ranks;

/// The help topics of start-up.
pub static HELP: crate::help::Catalog =
    crate::help::Catalog::new("bootstrap", include_str!("help.txt"));

type Result<T, E = BootstrapError> = std::result::Result<T, E>;
