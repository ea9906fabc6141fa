//! The time that start-up may take, and saying what it is spent on.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::HELP;
use crate::config::QUIET;
use crate::help::{Help, show};

pub(super) struct StartupTimer {
    rank: usize,
    help: Help,
    start: Instant,
    pub(super) timeout: Duration,
    /// When to say what is awaited; `None` once that has been said.
    notice: Option<Instant>,
}

impl StartupTimer {
    pub(super) fn new(rank: usize, timeout: Duration, help: Help) -> Self {
        let start = Instant::now();
        Self {
            rank,
            help,
            start,
            timeout,
            notice: Some(start + QUIET),
        }
    }

    pub(super) fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    pub(super) fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.waited())
    }

    /// How long the caller may sleep before [`StartupTimer::warn_if_long`] has something to do.
    pub(super) fn until_warning(&self) -> Duration {
        let until = |due: Instant| due.saturating_duration_since(Instant::now());
        self.notice.map_or(Duration::MAX, until)
    }

    /// Says what the rank is waiting for, once, when it has waited for a few seconds.
    pub(super) fn warn_if_long<T: Display>(&mut self, what: impl FnOnce() -> T) {
        if self.notice.take_if(|due| *due <= Instant::now()).is_some() {
            let (rank, what, timeout) = (self.rank, what(), format!("{:?}", self.timeout));
            show!(&self.help, HELP, "still waiting", rank, what, timeout);
        }
    }
}
