//! When to look again at parked rings whose writers had left out their fence.

use std::time::{Duration, Instant};

/// A store takes far less than this to reach another core, so the first look finds the frame.
const FIRST_DELAY: Duration = Duration::from_millis(1);
/// No processor promises that, so the looks go on. Each comes this many times later than the last.
const BACKOFF: u32 = 16;

#[derive(Default)]
pub(super) struct Recheck {
    /// A bit for each group of peers, as in the bell.
    groups: u64,
    at: Option<Instant>,
}

impl Recheck {
    /// Plans a look at a group with a ring that may have missed a frame at `since`.
    pub(super) fn plan(&mut self, group: usize, since: Instant, now: Instant) {
        let at = since + (now.duration_since(since) * BACKOFF).max(FIRST_DELAY);
        self.groups |= 1 << group;
        self.at = Some(self.at.map_or(at, |earlier| earlier.min(at)));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.at
    }

    /// The groups to look at now.
    pub(super) fn take_due(&mut self, now: Instant) -> u64 {
        match self.at.take_if(|at| *at <= now) {
            Some(_) => std::mem::take(&mut self.groups),
            None => 0,
        }
    }
}

#[test]
fn the_looks_go_on_and_grow_rare() {
    let (mut recheck, since) = (Recheck::default(), Instant::now());
    let mut now = since;
    let looks = [(); 5].map(|()| {
        recheck.plan(3, since, now);
        assert_eq!(recheck.take_due(now), 0);
        now = recheck.deadline().unwrap();
        assert_eq!((recheck.take_due(now), recheck.deadline()), (1 << 3, None));
        (now - since).as_millis()
    });
    assert_eq!(looks, [1, 16, 256, 4096, 65536]);
}
