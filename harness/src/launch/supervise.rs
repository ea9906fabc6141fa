//! Waits for the ranks of a local job, and stops the rest when one fails.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use btl::bootstrap::LocalJob;
use rustix::process::{Pid, Signal, kill_process};

use crate::failure::Result;
use crate::text;

/// Between asking the ranks to end and killing them.
const TIME_TO_END: Duration = Duration::from_secs(2);

/// How a job that did not succeed ended.
#[derive(Debug, thiserror::Error)]
pub(crate) struct Casualties {
    /// Likeliest cause first.
    failed: Vec<(usize, ExitStatus)>,
    stopped: Vec<usize>,
}

/// After the first failure the others get `grace` to end by themselves and say what they saw.
pub(super) fn supervise(mut job: LocalJob, pids: &[Pid], grace: Duration) -> Result<()> {
    let mut failed = Vec::new();
    let mut deadline: Option<Instant> = None;
    let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
    while let Some((rank, status)) = job.next_exit(deadline.map_or(Duration::MAX, left))? {
        if !status.success() {
            failed.push((rank, status));
            deadline.get_or_insert_with(|| Instant::now() + grace);
        }
    }
    if failed.is_empty() {
        return Ok(());
    }
    let stopped: Vec<_> = job.running().collect();
    for &rank in &stopped {
        // The id is still the rank's, because it has not been waited for.
        let _ = kill_process(pids[rank], Signal::TERM);
    }
    let deadline = Instant::now() + TIME_TO_END;
    while job.next_exit(left(deadline))?.is_some() {}
    // A rank that notices a death can end before the dying one does.
    failed.sort_by_key(|(_, status)| status.signal().is_none());
    Err(Casualties { failed, stopped }.into())
}

impl fmt::Display for Casualties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |&(_, status): &(usize, ExitStatus)| match status.code() {
            Some(code) => format!("exited with status {code}"),
            None => format!(
                "was killed by {}",
                status.to_string().replace("signal:", "signal")
            ),
        };
        let Some((first, later)) = self.failed.split_first() else {
            return Ok(());
        };
        write!(f, "rank {} {}", first.0, describe(first))?;
        if !later.is_empty() {
            write!(
                f,
                "; {} failed too",
                text::ranks(later.iter().map(|(rank, _)| *rank))
            )?;
        }
        if !self.stopped.is_empty() {
            write!(f, "; stopped {}", text::ranks(self.stopped.iter().copied()))?;
        }
        Ok(())
    }
}
