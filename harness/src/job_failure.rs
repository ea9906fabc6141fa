//! How the ranks of a local job ended, if it did not succeed.

use std::fmt;
use std::process::ExitStatus;

use crate::text;

#[derive(Debug, thiserror::Error)]
pub(crate) struct JobFailure {
    /// Likeliest cause first.
    pub(crate) failed: Vec<(usize, ExitStatus)>,
    pub(crate) stopped: Vec<usize>,
    /// The signal that was passed on.
    pub(crate) signal: Option<i32>,
}

impl fmt::Display for JobFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        if let Some((&(rank, status), later)) = self.failed.split_first() {
            parts.push(format!("rank {rank} {}", describe(status)));
            if !later.is_empty() {
                let ranks = text::ranks(later.iter().map(|(rank, _)| *rank));
                parts.push(format!("{ranks} failed too"));
            }
        }
        if !self.stopped.is_empty() {
            parts.push(format!(
                "stopped {}",
                text::ranks(self.stopped.iter().copied())
            ));
        }
        f.write_str(&parts.join("; "))
    }
}

pub(crate) fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!(
            "was killed by {}",
            status.to_string().replace("signal:", "signal")
        ),
    }
}
