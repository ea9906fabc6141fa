//! btl as the BTL component `rs` of Open MPI 4.1 and 5.0.
//!
//! `scripts/ompi-component` links this library with the two files in `c/`, and `docs/open-mpi.md`
//! is the manual. It has no Rust interface: Open MPI calls the `rs_*` functions.
//!
//! The process has one node, behind one lock. Open MPI's callbacks send, register memory, add peers
//! and poll, and take locks of their own, so none of them runs under that lock. A poll collects
//! messages and completions, and hands them over once it has let go.
//!
//! A panic cannot unwind out of an `extern "C"` function. It prints its message and aborts the
//! process, and the launcher then ends the job.

mod alloc;
mod component;
mod fragment;
mod host;
mod inbox;
mod lock;
mod memory;
mod operation;
mod output;
mod params;
mod procs;
mod progress;
mod rdma;
mod send;
mod state;
mod transfer;

static HELP: btl::help::Catalog = btl::help::Catalog::new("ompi", include_str!("help.txt"));
