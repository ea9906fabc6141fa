//! Telling a dead spare rail from a slow one, and from a busy peer.
//!
//! While bytes wait on a spare rail, their sender reports over the main connection how many it has
//! given that rail, and the receiver judges. A paused sender makes no reports, a paused receiver
//! reads none, and any one byte that arrives shows that the rail works. Time counts only as reports
//! come in, so an outage of the main connection too is not held against it.

use std::time::{Duration, Instant};

/// The time between two reports.
pub(crate) const REPORT_PERIOD: Duration = Duration::from_millis(250);
/// How long a rail may deliver nothing. On a local network TCP retransmits three times within it.
pub(crate) const LIMIT: Duration = Duration::from_secs(3);
/// The most that the time between two reports counts for.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// For how long a rail has owed bytes and delivered none.
#[derive(Debug, Default)]
pub(crate) struct Stall {
    arrived: u64,
    /// When the last report came, if bytes were missing then.
    reported: Option<Instant>,
    length: Duration,
}

impl Stall {
    /// Takes a report: how many bytes have `arrived`, and whether the rail `owes` more. Answers
    /// whether the rail is dead.
    pub(crate) fn is_fatal(&mut self, arrived: u64, owes: bool, now: Instant) -> bool {
        self.length = match self.reported {
            Some(last) if arrived == self.arrived => {
                self.length + now.duration_since(last).min(LONGEST_GAP)
            }
            _ => Duration::ZERO,
        };
        (self.arrived, self.reported) = (arrived, owes.then_some(now));
        self.length >= LIMIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The millisecond at which a rail is given up, if 1000 bytes are reported at each of `times`
    /// and `arrived(time)` are there.
    fn dead_at(mut times: impl Iterator<Item = u64>, arrived: impl Fn(u64) -> u64) -> Option<u64> {
        let (start, mut stall) = (Instant::now(), Stall::default());
        times.find(|&at| {
            let now = start + Duration::from_millis(at);
            stall.is_fatal(arrived(at), arrived(at) < 1000, now)
        })
    }

    fn steadily(from: u64) -> impl Iterator<Item = u64> {
        (from..600_000).step_by(250)
    }

    #[test]
    fn a_rail_is_dead_three_seconds_after_its_last_byte() {
        assert_eq!(dead_at(steadily(0), |at| at.min(500)), Some(3500));
    }

    #[test]
    fn a_byte_every_two_seconds_keeps_a_rail() {
        assert_eq!(dead_at(steadily(0), |at| at / 2000), None);
    }

    #[test]
    fn late_reports_of_bytes_that_have_arrived_count_for_nothing() {
        assert_eq!(dead_at(steadily(0), |_| 1000), None);
    }

    #[test]
    fn a_pause_or_an_outage_of_all_links_counts_for_one_second() {
        let backlog = std::iter::repeat_n(60_000, 240);
        let times = [0].into_iter().chain(backlog).chain(steadily(60_000));
        assert_eq!(dead_at(times, |_| 0), Some(62_000));
    }
}
