//! Finding out whether other threads want the core that this one spins on.

use std::time::{Duration, Instant};

pub(crate) struct CoreContention {
    /// What `sched_yield` costs when nobody takes the core.
    lone_yield: Duration,
    /// Until then, others are taken to want the core.
    until: Option<Instant>,
}

impl Default for CoreContention {
    fn default() -> Self {
        Self {
            lone_yield: Duration::from_micros(50),
            until: None,
        }
    }
}

impl CoreContention {
    /// How long to poll between two readings of the clock.
    pub(crate) const BURST: Duration = Duration::from_micros(2);

    /// How long to spin before offering the core.
    pub(crate) const YIELD_AFTER: Duration = Duration::from_micros(20);

    /// Offers the core to others, and returns the time afterwards.
    pub(crate) fn offer_core(&mut self, before: Instant) -> Instant {
        std::thread::yield_now();
        let after = Instant::now();
        let took = after - before;
        self.lone_yield = self.lone_yield.min(took);
        if took > self.lone_yield * 4 + Duration::from_micros(3) {
            // A yield can cost a whole time slice, where a sleeper gets the core back when woken.
            // Sleeping instead for a multiple of that keeps the cost of finding out small.
            self.until = Some(after + (took * 8).min(Duration::from_millis(100)));
        }
        after
    }

    /// Whether a thread that has found nothing for `idle` is to go on polling, or else to sleep.
    pub(crate) fn allows_spinning(
        &self,
        idle: Duration,
        spin_time: Duration,
        now: Instant,
    ) -> bool {
        idle < spin_time && (idle < Self::BURST || !self.is_contended(now))
    }

    pub(crate) fn is_contended(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}
