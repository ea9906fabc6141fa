//! The harness, and through it the transports that need no device, across processes.

mod bad_input;
mod benchmarks;
mod by_hand;
mod confined;
mod diagnosis;
mod forks;
mod launchers;
mod local_launcher;
#[path = "../scenarios/mod.rs"]
mod scenarios;
mod shared_memory;
mod transports;

use std::path::PathBuf;

/// A path for one test's file, with nothing there.
fn scratch(name: &str) -> PathBuf {
    let path = btl_tests::scratch_folder().join(name);
    let _ = std::fs::remove_file(&path);
    path
}
