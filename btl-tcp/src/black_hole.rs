//! Detects an MTU black hole: a path that drops long packets, with no ICMP message to say so.
//!
//! The sender retransmits a long segment in vain, while the other host can still be heard. If
//! nothing is heard, as when both ends are stuck, a further connection shows whether short packets
//! pass. That connection also tells the peer, which would otherwise see only a reset.
//!
//! The local device may refuse the segment instead, as a veth does whose other end has a smaller
//! MTU. The kernel then never counts it as sent, and gives the connection up after about 8 s.

use std::time::{Duration, Instant};

use btl::transport::connect::Lane;

use crate::liveness;

/// A segment of up to this length passes any path that IPv6 works on.
const SHORT: usize = 1200;
/// The lanes from this one on only test the path. The node with the lower id takes the even ones.
const FIRST_TEST_LANE: u8 = 128;

/// What the kernel says of a socket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) unacknowledged: usize,
    pub(crate) acknowledged: u64,
    /// How often in a row the oldest segment has been sent again.
    pub(crate) retransmits: u8,
    /// Whether nothing is in flight, and the kernel keeps trying to send.
    pub(crate) is_refused_locally: bool,
    pub(crate) window_is_shut: bool,
    pub(crate) segments_in: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Wait,
    /// Call the peer on the lane from [`BlackHole::next_lane`].
    Test,
    Lost,
}

#[derive(Debug, Default)]
pub(crate) struct BlackHole {
    stuck: Option<Stuck>,
    tests: u8,
    /// How many bytes had arrived when the peer's test did.
    pub(crate) reported_at: Option<u64>,
}

#[derive(Debug)]
struct Stuck {
    since: Instant,
    last: Sample,
    /// Rises with each attempt to send the oldest segment.
    failures: u8,
    /// Its value when short packets were first seen to pass.
    heard_at: Option<u8>,
}

pub(crate) fn is_test(lane: Lane) -> bool {
    lane.0 >= FIRST_TEST_LANE
}

pub(crate) fn is_own_test(lane: Lane, is_lower: bool) -> bool {
    lane.0.is_multiple_of(2) == is_lower
}

impl BlackHole {
    /// Takes a sample, one in each [period](liveness::period).
    pub(crate) fn judge(&mut self, sample: Sample, timeout: Duration, now: Instant) -> Verdict {
        if sample.unacknowledged <= SHORT || sample.window_is_shut {
            self.stuck = None;
            return Verdict::Wait;
        }
        self.stuck
            .take_if(|it| it.last.acknowledged != sample.acknowledged);
        let Some(stuck) = &mut self.stuck else {
            self.stuck = (sample.retransmits >= 2 || sample.is_refused_locally).then_some(Stuck {
                since: now,
                last: sample,
                failures: sample.retransmits,
                heard_at: None,
            });
            return self.stuck.as_ref().map_or(Verdict::Wait, |_| Verdict::Test);
        };
        let refusals = stuck
            .failures
            .saturating_add(sample.is_refused_locally.into());
        stuck.failures = refusals.max(sample.retransmits);
        if std::mem::replace(&mut stuck.last, sample).segments_in != sample.segments_in {
            stuck.heard_at.get_or_insert(stuck.failures);
        }
        let is_late = now.duration_since(stuck.since) >= timeout - 4 * liveness::period(timeout);
        match is_late && self.is_likely() {
            true => Verdict::Lost,
            false => Verdict::Wait,
        }
    }

    /// The lane for the next test. `None` once they are used up, since a lane connects only once.
    pub(crate) fn next_lane(&mut self, is_lower: bool) -> Option<Lane> {
        let lane = FIRST_TEST_LANE.checked_add(2 * self.tests + u8::from(!is_lower))?;
        self.tests += 1;
        Some(Lane(lane))
    }

    /// Records that either side's test has connected, after `retransmits` of the oldest segment.
    pub(crate) fn short_packets_pass(&mut self, retransmits: u8) {
        if let Some(stuck) = &mut self.stuck {
            stuck
                .heard_at
                .get_or_insert(stuck.failures.max(retransmits));
        }
    }

    /// Whether a retransmission has failed since short packets were seen to pass. After a mere
    /// outage it would have got through.
    pub(crate) fn is_likely(&self) -> bool {
        let failed_since = |it: &Stuck| it.heard_at.is_some_and(|at| it.failures > at);
        self.stuck.as_ref().is_some_and(failed_since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// The second at which the peer is given up, if a long segment is first sent at 0.
    fn lost_at(change: impl Fn(u64, &mut Sample)) -> Option<u64> {
        let (start, mut hole) = (Instant::now(), BlackHole::default());
        (3..600).step_by(3).find(|&at| {
            let mut sample = Sample {
                unacknowledged: 9000,
                acknowledged: 100,
                retransmits: (5 * at + 1_u64).ilog2() as u8,
                is_refused_locally: false,
                window_is_shut: false,
                segments_in: at as u32 / 8,
            };
            change(at, &mut sample);
            hole.judge(sample, TIMEOUT, start + Duration::from_secs(at)) == Verdict::Lost
        })
    }

    #[test]
    fn keepalive_probes_that_pass_while_data_does_not_end_the_peer_in_time() {
        assert!(lost_at(|_, _| {}).is_some_and(|at| at < 30));
    }

    #[test]
    fn a_paused_reader_a_cut_link_and_a_slow_one_are_not_black_holes() {
        assert_eq!(lost_at(|_, it| it.window_is_shut = true), None);
        assert_eq!(lost_at(|_, it| it.segments_in = 7), None);
        assert_eq!(lost_at(|at, it| it.acknowledged = at), None);
    }

    #[test]
    fn an_outage_that_ends_between_two_retransmissions_is_not_one() {
        let outage = |at: u64, it: &mut Sample| {
            it.segments_in = at.saturating_sub(14) as u32;
            it.acknowledged += 9000 * at.saturating_sub(25);
        };
        assert_eq!(lost_at(outage), None);
    }
}
