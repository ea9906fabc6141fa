//! Telling a lost host from a paused process.
//!
//! Keepalive covers a connection with nothing to send. With bytes waiting it is off, and the
//! kernel's own limit, `TCP_USER_TIMEOUT`, cannot tell a cut link from a reader that leaves its
//! window shut. But the kernel under a paused reader keeps sending keepalive probes of its own, and
//! a cut link lets nothing through. So the test is whether any segment at all comes in.

use std::time::{Duration, Instant};

/// The time between checks, given `btl.peer_timeout`. [`black_hole`](crate::black_hole) needs two
/// before the kernel gives up.
pub(crate) fn period(timeout: Duration) -> Duration {
    (timeout / 10).min(Duration::from_secs(3))
}

/// When a socket last showed that the other host is there.
#[derive(Debug)]
pub(crate) struct Liveness {
    segments: u32,
    last_segment_at: Instant,
}

impl Liveness {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            segments: 0,
            last_segment_at: now,
        }
    }

    /// Takes the socket's count of incoming segments, and returns whether the host is lost.
    pub(crate) fn is_lost(&mut self, segments: u32, timeout: Duration, now: Instant) -> bool {
        // A kernel that does not count reports 0, which proves nothing.
        if segments != self.segments || segments == 0 {
            (self.segments, self.last_segment_at) = (segments, now);
        }
        // One period may pass before the last segment is seen and one before the silence is.
        now.duration_since(self.last_segment_at) >= timeout - 3 * period(timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// The second at which a host is given up that has sent `segments(second)` by each.
    fn lost_at(segments: impl Fn(u64) -> u32) -> Option<u64> {
        let start = Instant::now();
        let mut liveness = Liveness::new(start);
        let mut looks = (0..3600).step_by(period(TIMEOUT).as_secs() as usize);
        looks.find(|&at| liveness.is_lost(segments(at), TIMEOUT, start + Duration::from_secs(at)))
    }

    #[test]
    fn silence_is_reported_within_the_timeout_whenever_it_starts() {
        for cut in 100..110 {
            let lost = lost_at(|at| 1 + at.min(cut) as u32).unwrap();
            assert!((cut + 20..cut + 30).contains(&lost), "{cut} {lost}");
        }
    }

    #[test]
    fn keepalive_probes_alone_keep_a_host() {
        assert_eq!(lost_at(|at| 1 + at as u32 / 8), None);
    }

    #[test]
    fn a_kernel_that_does_not_count_loses_nobody() {
        assert_eq!(lost_at(|_| 0), None);
    }

    #[test]
    fn a_node_that_was_busy_for_an_hour_blames_nobody_for_it() {
        let start = Instant::now();
        let mut liveness = Liveness::new(start);
        assert!(!liveness.is_lost(5, TIMEOUT, start));
        assert!(!liveness.is_lost(400, TIMEOUT, start + Duration::from_secs(3600)));
    }
}
