//! Times a step without reading the clock inside a batch.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::failure::Result;
use crate::report::Progress;

/// Long enough to hide the clock, short enough to keep a progress bar moving.
const LONGEST_BATCH: Duration = Duration::from_millis(50);

/// The mean seconds that `step` takes, over `wanted` or one step, whichever is longer.
///
/// The batch doubles until it is long enough; those runs are the warm-up.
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
    let mut batch = 1;
    while time(batch)? < (wanted / 32).min(LONGEST_BATCH) {
        batch *= 2;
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

/// The seconds within which these fractions of the steps end. Each includes a reading of the clock.
pub(super) fn quantiles<const N: usize>(
    wanted: Duration,
    fractions: [f64; N],
    mut step: impl FnMut() -> Result<()>,
) -> Result<[f64; N]> {
    quantiles_of(wanted, fractions, || time(1, &mut step))
}

/// [`quantiles`] for a caller that times each step itself.
pub(super) fn quantiles_of<const N: usize>(
    wanted: Duration,
    fractions: [f64; N],
    mut time: impl FnMut() -> Result<Duration>,
) -> Result<[f64; N]> {
    const HOUR: u64 = 3_600_000_000_000;
    let mut nanoseconds = Histogram::<u64>::new_with_max(HOUR, 3).expect("the bounds are valid");
    let mut spent = Duration::ZERO;
    while spent < wanted || nanoseconds.is_empty() {
        let took = time()?;
        nanoseconds.saturating_record(took.as_nanos() as u64);
        spent += took;
    }
    Ok(fractions.map(|fraction| nanoseconds.value_at_quantile(fraction) as f64 / 1e9))
}
