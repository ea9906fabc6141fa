//! Which rails take the next chunks of a long message.
//!
//! A rail takes a chunk whenever its socket has room, which shares a long stream by bandwidth. That
//! alone would leave the end of each message waiting in the slowest rail's queue, so a rail is
//! skipped if the others would finish everything before it had delivered that one chunk.

/// What is known of a rail.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    /// The bytes that it has taken and not delivered.
    pub(crate) queued: usize,
    /// Bytes a second; 0 if unknown.
    pub(crate) rate: u64,
}

/// How far a rail's measured rate can be trusted.
///
/// The kernel measures only what is sent, so a rail that is skipped because it once looked slow
/// would look slow for ever.
#[derive(Debug, Default)]
pub(crate) struct RateEstimate {
    taken: u64,
    /// How many chunks other rails have taken since this one last did.
    passed: u64,
}

impl RateEstimate {
    /// The chunks that it takes to get past the handshake's rate and slow start.
    const TRIAL: u64 = 8;
    /// A rail that really is slow costs about one part in this many by being tried again.
    const RETRY_RATIO: u64 = 32;

    /// The rate to go by, given this rail's and the best among all; 0 if it is to be tried.
    pub(crate) fn rate(&self, measured: u64, fastest: u64) -> u64 {
        let wait = (fastest / measured.max(1)).min(256) * Self::RETRY_RATIO;
        let trusted = self.taken >= Self::TRIAL && self.passed < wait;
        if trusted { measured } else { 0 }
    }

    /// Records that this rail or another has taken a chunk.
    pub(crate) fn note(&mut self, by_this_rail: bool) {
        self.taken += u64::from(by_this_rail);
        self.passed = if by_this_rail { 0 } else { self.passed + 1 };
    }
}

/// For each rail, whether it should take one of the chunks that `backlog` is cut into. At least
/// one should.
pub(crate) fn choose_rails(rails: &[Load], chunk: usize, backlog: usize) -> Vec<bool> {
    // A rail of unknown speed is tried as if it were the fastest.
    let fastest = rails.iter().map(|rail| rail.rate).max().unwrap_or(0).max(1);
    let rate = |rail: &Load| if rail.rate == 0 { fastest } else { rail.rate } as f64;
    let with_chunk = |rail: &Load| (rail.queued + chunk.min(backlog)) as f64 / rate(rail);
    let soonest = rails.iter().map(with_chunk).fold(f64::INFINITY, f64::min);
    let all_bytes = backlog + rails.iter().map(|rail| rail.queued).sum::<usize>();
    let all_rates: f64 = rails.iter().map(rate).sum();
    let helps = |rail: &Load| {
        let without_it = (all_bytes - rail.queued) as f64 / (all_rates - rate(rail));
        with_chunk(rail) <= without_it.max(soonest)
    };
    rails.iter().map(helps).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: usize = 100_000;

    fn load(queued: usize, rate: u64) -> Load {
        Load { queued, rate }
    }

    #[test]
    fn a_slow_rail_helps_with_a_long_backlog_and_not_with_its_end() {
        let rails = [load(0, 10_000_000), load(0, 1_000_000)];
        assert_eq!(choose_rails(&rails, CHUNK, 20 * CHUNK), [true, true]);
        assert_eq!(choose_rails(&rails, CHUNK, 5 * CHUNK), [true, false]);
    }

    #[test]
    fn a_jammed_rail_leaves_the_rest_to_a_slower_one() {
        let rails = [load(100 * CHUNK, 10_000_000), load(0, 1_000_000)];
        assert_eq!(choose_rails(&rails, CHUNK, CHUNK), [false, true]);
    }

    #[test]
    fn a_rail_of_unknown_speed_is_tried() {
        let rails = [load(0, 10_000_000), load(0, 0)];
        assert_eq!(choose_rails(&rails, CHUNK, 2 * CHUNK), [true, true]);
    }

    #[test]
    fn a_rail_that_looks_slow_gets_a_trial_and_now_and_then_another() {
        let mut rate_estimate = RateEstimate::default();
        let progress: Vec<bool> = std::iter::repeat_with(|| {
            let tried = rate_estimate.rate(1000, 10_000) == 0;
            rate_estimate.note(tried);
            tried
        })
        .take(1000)
        .collect();
        assert!(!progress[..8].contains(&false));
        assert_eq!(progress[8..].iter().filter(|&&tried| tried).count(), 3);
    }

    #[test]
    fn some_rail_always_takes_a_chunk() {
        let loads = || {
            let rates = [0, 1, 1_000_000, u64::MAX];
            (rates.into_iter()).flat_map(|rate| [0, 1, 1 << 40].map(|queued| load(queued, rate)))
        };
        for (one, other) in loads().flat_map(|one| loads().map(move |other| (one, other))) {
            assert!(choose_rails(&[one, other], CHUNK, 1).contains(&true));
        }
    }
}
