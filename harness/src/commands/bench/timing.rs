//! Times steps: in batches for a mean, or one by one for a distribution.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::failure::Result;
use crate::report::Progress;

/// Long enough to hide the clock, short enough to keep a progress bar moving.
const LONGEST_BATCH: Duration = Duration::from_millis(50);

/// How long to run before measuring, so that the first use of each page is not in the figure.
fn warm_up(wanted: Duration) -> Duration {
    wanted.min(Duration::from_millis(50))
}

/// The mean seconds that `step` takes, over `wanted` or one step, whichever is longer.
///
/// During the warm-up the batch doubles until it is long enough.
pub(super) fn mean(
    wanted: Duration,
    progress: &Progress,
    mut step: impl FnMut() -> Result<()>,
) -> Result<f64> {
    mean_of(wanted, progress, |batch| time(batch, &mut step))
}

/// [`mean`] for a caller that times each batch itself.
pub(super) fn mean_of(
    wanted: Duration,
    progress: &Progress,
    mut time: impl FnMut(u64) -> Result<Duration>,
) -> Result<f64> {
    let (mut batch, mut warm_up_left) = (1, warm_up(wanted));
    loop {
        let took = time(batch)?;
        warm_up_left = warm_up_left.saturating_sub(took);
        if took < (wanted / 32).min(LONGEST_BATCH) {
            batch *= 2;
        } else if warm_up_left.is_zero() {
            break;
        }
    }
    let (mut steps, mut spent) = (0, Duration::ZERO);
    while spent < wanted {
        spent += time(batch)?;
        steps += batch;
        progress.show(spent);
    }
    Ok(spent.as_secs_f64() / steps as f64)
}

/// Not inlined, so that the warm-up runs the very code that is timed.
#[inline(never)]
fn time(batch: u64, step: &mut impl FnMut() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    for _ in 0..batch {
        step()?;
    }
    Ok(start.elapsed())
}

/// The times of a round trip in seconds, all from the same round trips.
pub(super) struct Latency {
    pub(super) mean: f64,
    pub(super) p50: f64,
    pub(super) p99: f64,
}

/// Times each round trip from its send to the next one's. The clock is thus read while the message
/// is on its way, and adds nothing to the time.
pub(super) struct RoundTrips<'a> {
    wanted: Duration,
    progress: &'a Progress,
    last_send: Option<Instant>,
    is_warm: bool,
    /// The time of the warm-up so far, and after it that of the round trips in the histogram.
    spent: Duration,
    next_progress: Duration,
    nanoseconds: Histogram<u64>,
}

impl<'a> RoundTrips<'a> {
    pub(super) fn new(wanted: Duration, progress: &'a Progress) -> Self {
        const HOUR: u64 = 3_600_000_000_000;
        Self {
            wanted,
            progress,
            last_send: None,
            is_warm: false,
            spent: Duration::ZERO,
            next_progress: LONGEST_BATCH,
            nanoseconds: Histogram::new_with_max(HOUR, 3).expect("the bounds are valid"),
        }
    }

    #[inline]
    pub(super) fn note_send(&mut self) {
        self.note_send_at(Instant::now());
    }

    #[inline]
    fn note_send_at(&mut self, now: Instant) {
        let Some(before) = self.last_send.replace(now) else {
            return;
        };
        let took = now - before;
        self.spent += took;
        if self.is_warm {
            self.nanoseconds.saturating_record(took.as_nanos() as u64);
        } else if self.spent >= warm_up(self.wanted) {
            (self.is_warm, self.spent) = (true, Duration::ZERO);
        }
        if self.is_warm && self.spent >= self.next_progress {
            self.next_progress = self.spent + LONGEST_BATCH;
            self.progress.show(self.spent);
        }
    }

    /// The result, once the wanted time has been measured.
    #[inline]
    pub(super) fn result(&self) -> Option<Latency> {
        let quantile = |fraction| self.nanoseconds.value_at_quantile(fraction) as f64 / 1e9;
        (self.spent >= self.wanted && !self.nanoseconds.is_empty()).then(|| Latency {
            mean: self.spent.as_secs_f64() / self.nanoseconds.len() as f64,
            p50: quantile(0.5),
            p99: quantile(0.99),
        })
    }
}

#[test]
fn the_mean_and_the_quantiles_are_of_the_same_round_trips() {
    let progress = Progress::new(crate::report::Report::Silent, String::new(), Duration::ZERO);
    let mut trips = RoundTrips::new(Duration::from_micros(2960), &progress);
    let mut now = Instant::now();
    // The first send starts the clock, and the next ends the warm-up.
    for micros in [0, 3000].into_iter().chain([10; 96]).chain([500; 4]) {
        assert!(trips.result().is_none());
        now += Duration::from_micros(micros);
        trips.note_send_at(now);
    }
    let Latency { mean, p50, p99 } = trips.result().unwrap();
    assert_eq!(
        [mean, p50, p99].map(|it| (it * 1e6).round()),
        [30.0, 10.0, 500.0]
    );
}
