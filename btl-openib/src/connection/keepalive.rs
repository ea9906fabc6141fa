//! Noticing a cut link, even if the control socket takes another network.
//!
//! A quiet connection gets an empty RDMA write, which the peer's device acknowledges whatever its
//! program is doing. Silence is counted in ticks that this node saw, not in time, so a node that
//! was itself paused does not blame its peers.

use crate::params::TICKS_PER_TIMEOUT;
use crate::receive_queues::MAX_CLASSES;

/// The ticks for which a probe may go unacknowledged. Three more make up `btl.peer_timeout`: one to
/// notice silence, one to probe, and one spare.
pub(super) const MISSED_TICKS: u32 = TICKS_PER_TIMEOUT - 3;
/// Giving up a spare rail costs only bandwidth, and a transfer may be waiting for it.
pub(super) const SPARE_MISSED_TICKS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Alive,
    Probe,
    Lost,
}

#[derive(Debug, Default)]
pub(super) struct Keepalive {
    heard: bool,
    missed_ticks: u32,
}

impl Keepalive {
    #[inline]
    pub(super) fn heard(&mut self) {
        self.heard = true;
    }

    /// Whether a request has gone unanswered for a whole tick.
    pub(super) fn is_silent(&self) -> bool {
        self.missed_ticks > 0
    }

    /// `awaiting` is whether a request is outstanding that needs only the peer's device.
    pub(super) fn tick(&mut self, awaiting: bool, missed_ticks: u32) -> Verdict {
        let heard = std::mem::take(&mut self.heard);
        if heard || !awaiting {
            self.missed_ticks = 0;
            return if heard {
                Verdict::Alive
            } else {
                Verdict::Probe
            };
        }
        self.missed_ticks += 1;
        match self.missed_ticks < missed_ticks {
            true => Verdict::Alive,
            false => Verdict::Lost,
        }
    }
}

/// Notices a class whose packets do not arrive although probes do. Soft-RoCE retries those for ever.
///
/// A busy peer may leave a packet waiting for a buffer, so a tick counts only if the peer's program
/// has answered on the control socket during it.
#[derive(Debug, Default)]
pub(super) struct StallDetector {
    /// The request that each class waited for at the last tick.
    awaited: [Option<u32>; MAX_CLASSES],
    missed_ticks: u32,
    asked: bool,
    answered: bool,
}

impl StallDetector {
    pub(super) fn answered(&mut self) {
        self.answered = std::mem::take(&mut self.asked);
    }

    /// [`Verdict::Probe`] asks for a `Probe` message on the control socket.
    pub(super) fn tick(&mut self, awaited: impl Iterator<Item = Option<u32>>) -> Verdict {
        let (mut is_stalled, answered) = (false, std::mem::take(&mut self.answered));
        for (last, now) in self.awaited.iter_mut().zip(awaited) {
            is_stalled |= std::mem::replace(last, now) == now && now.is_some();
        }
        self.missed_ticks = if is_stalled {
            self.missed_ticks + u32::from(answered)
        } else {
            0
        };
        match self.missed_ticks {
            missed_ticks if missed_ticks >= MISSED_TICKS - 1 => Verdict::Lost,
            _ if is_stalled && !std::mem::replace(&mut self.asked, true) => Verdict::Probe,
            _ => Verdict::Alive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_link_is_lost_within_the_timeout() {
        let mut watch = Keepalive::default();
        watch.heard();
        assert_eq!(watch.tick(false, MISSED_TICKS), Verdict::Alive);
        assert_eq!(watch.tick(false, MISSED_TICKS), Verdict::Probe);
        assert!((3..TICKS_PER_TIMEOUT).any(|_| watch.tick(true, MISSED_TICKS) == Verdict::Lost));
    }

    #[test]
    fn a_stalled_class_ends_only_a_peer_that_is_polling() {
        let lost_at = |polls: bool| {
            let mut watch = StallDetector::default();
            (1..100).find(|_| {
                let verdict = watch.tick([None, Some(7)].into_iter());
                if polls && verdict == Verdict::Probe {
                    watch.answered();
                }
                verdict == Verdict::Lost
            })
        };
        assert!(lost_at(true).is_some_and(|tick| tick < TICKS_PER_TIMEOUT));
        assert_eq!(lost_at(false), None);
    }

    #[test]
    fn a_slow_answer_clears_the_strikes() {
        let mut watch = Keepalive::default();
        for _ in 0..10 {
            assert!((1..MISSED_TICKS).all(|_| watch.tick(true, MISSED_TICKS) == Verdict::Alive));
            watch.heard();
            assert_eq!(watch.tick(true, MISSED_TICKS), Verdict::Alive);
        }
    }
}
