//! A progress bar on standard error, if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::Report;

/// Has no thread of its own, so it draws only when told to: between timed batches.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    /// A bar for work that should take about `expected`. It is erased when dropped.
    pub(crate) fn new(report: Report, what: String, expected: Duration) -> Self {
        if report == Report::Silent {
            return Self(ProgressBar::hidden());
        }
        let style = ProgressStyle::with_template("{msg} [{bar:30}] {percent}%")
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        let bar = ProgressBar::new(expected.as_millis().max(1) as u64);
        Self(bar.with_style(style).with_message(what))
    }

    pub(crate) fn show(&self, elapsed: Duration) {
        self.0.set_position(elapsed.as_millis() as u64);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
