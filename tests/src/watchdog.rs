//! Turns a hang into a failure.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before it counts as hung: ample for an overloaded, emulated machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Aborts the process, naming the test, unless it is dropped within [`PATIENCE`].
#[derive(Debug)]
#[must_use = "dropping the watchdog calls it off"]
pub struct Watchdog {
    _alive: Sender<()>,
}

impl Watchdog {
    /// Starts the clock.
    pub fn start() -> Self {
        let (_alive, dropped) = mpsc::channel();
        let test = thread::current().name().unwrap_or("a test").to_owned();
        thread::spawn(move || {
            if dropped.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                // Not `eprintln!`, whose output the test runner would hold back.
                let _ = writeln!(
                    std::io::stderr(),
                    "{test} hangs: still running after {PATIENCE:?}"
                );
                std::process::abort();
            }
        });
        Self { _alive }
    }
}

/// Waits until `condition` holds, and panics with `what` if that takes more than [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
