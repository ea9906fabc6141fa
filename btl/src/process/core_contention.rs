//! Finding out whether other threads want the core that this one spins on.
//!
//! | A yield takes | The core is wanted by | So a waiter |
//! |---|---|---|
//! | no time | nobody | spins, and yields now and then |
//! | less than a time slice | others who soon wait too | yields after every poll |
//! | a time slice | a thread that computes | sleeps, since a thread that is woken gets the core at once |

use std::time::{Duration, Instant};

/// The least for which the scheduler lets a busy thread keep the core.
const TIME_SLICE: Duration = Duration::from_micros(700);

/// How many yields in a row must find nobody before the core counts as free. The scheduler ignores
/// some yields even when others are waiting.
const LONE_YIELDS: u32 = 32;

pub(crate) struct CoreContention {
    burst: Duration,
    /// What `sched_yield` costs when nobody takes the core.
    lone_yield: Duration,
    /// While this is above 0, others take turns on the core.
    lone_yields_left: u32,
    /// Until then, a thread that computes is taken to want the core.
    until: Option<Instant>,
}

impl Default for CoreContention {
    fn default() -> Self {
        let reading = (0..8).map(|_| Instant::now().elapsed()).min();
        Self {
            burst: Self::BURST.max(reading.unwrap_or_default() * 32),
            lone_yield: Duration::from_micros(50),
            lone_yields_left: 0,
            until: None,
        }
    }
}

impl CoreContention {
    const BURST: Duration = Duration::from_micros(2);

    /// How long to spin before offering a core that seems free.
    const SPIN_FIRST: Duration = Duration::from_micros(20);

    /// How long to poll between two readings of the clock. It is longer on a host where a reading
    /// takes a system call.
    pub(crate) fn burst(&self) -> Duration {
        self.burst
    }

    /// Whether to offer the core, after polling in vain for this long.
    pub(crate) fn should_yield(&self, idle: Duration) -> bool {
        self.takes_turns() || idle >= Self::SPIN_FIRST
    }

    /// Offers the core to others, and returns the time afterwards.
    pub(crate) fn offer_core(&mut self, before: Instant) -> Instant {
        std::thread::yield_now();
        let after = Instant::now();
        self.note_yield(after - before, after);
        after
    }

    /// Whether a thread that has found nothing for `idle` is to go on polling, or else to sleep.
    pub(crate) fn allows_spinning(
        &self,
        idle: Duration,
        spin_time: Duration,
        now: Instant,
    ) -> bool {
        idle < spin_time && (idle < self.burst || !self.is_contended(now))
    }

    fn note_yield(&mut self, took: Duration, now: Instant) {
        self.lone_yield = self.lone_yield.min(took);
        if took >= TIME_SLICE {
            // Sleeping for a multiple of that keeps the cost of finding out small.
            self.until = Some(now + (took * 8).min(Duration::from_millis(100)));
        } else if took > self.lone_yield * 2 + Duration::from_micros(1) {
            self.lone_yields_left = LONE_YIELDS;
        } else {
            self.lone_yields_left = self.lone_yields_left.saturating_sub(1);
        }
    }

    /// Whether others have lately taken the core and soon given it back.
    #[inline]
    pub(crate) fn takes_turns(&self) -> bool {
        self.lone_yields_left > 0
    }

    /// Whether to sleep rather than spin or yield.
    fn is_contended(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

#[test]
fn the_length_of_a_yield_decides_how_to_wait() {
    let (mut contention, now) = (CoreContention::default(), Instant::now());
    let mut after = |yields: u32, nanos: u64| {
        (0..yields).for_each(|_| contention.note_yield(Duration::from_nanos(nanos), now));
        (
            contention.should_yield(Duration::ZERO),
            contention.is_contended(now),
        )
    };
    assert_eq!(after(5, 300), (false, false));
    assert_eq!(after(1, 4000), (true, false));
    assert_eq!(after(LONE_YIELDS - 1, 300), (true, false));
    assert_eq!(after(1, 300), (false, false));
    assert_eq!(after(1, 3_000_000), (false, true));
    assert!(!contention.is_contended(now + Duration::from_millis(25)));
}
