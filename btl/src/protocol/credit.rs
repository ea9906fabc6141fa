//! Flow control: the receiver grants credit in bytes, and a message starts only within it.
//!
//! Both sides add up the [`cost`] of the messages in the order they are sent. The receiver names
//! a limit on that sum. A message may start anywhere below the limit, however long it is, so the
//! receiver holds at most its window and one message, and no size is shut out.
//!
//! One-sided operations, stream segments and the node's own frames cost nothing.

use crate::Tag;

/// What a held message takes besides its bytes, so that empty ones are bounded too.
const OVERHEAD: u64 = 64;

/// Credit goes back once this fraction of the window is free.
const STEPS: u64 = 4;

/// The cost of `count` messages with `bytes` between them.
#[inline]
pub(super) const fn cost(count: u64, bytes: u64) -> u64 {
    bytes.saturating_add(count * OVERHEAD)
}

/// The cost of one message. Streams have windows of their own.
pub(super) fn cost_of(tag: Tag, len: u64) -> u64 {
    if tag.is_reserved() { 0 } else { cost(1, len) }
}

/// The sender's side.
#[derive(Debug, Default)]
pub(super) struct Credit {
    used: u64,
    limit: u64,
}

impl Credit {
    /// Whether a message may start.
    #[inline]
    pub(super) fn is_available(&self) -> bool {
        self.used < self.limit
    }

    #[inline]
    pub(super) fn left(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// Whether the receiver throttles this side, if it has said hello.
    pub(super) fn is_withdrawn(&self) -> bool {
        self.limit == 0
    }

    #[inline]
    pub(super) fn spend(&mut self, cost: u64) {
        self.used += cost;
    }

    pub(super) fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
    }
}

/// The receiver's side.
#[derive(Debug, Default)]
pub(super) struct Grants {
    /// The cost of all the messages that have started to arrive.
    arrived: u64,
    /// The part of that which still takes memory here.
    held: u64,
    /// The highest limit that the sender was ever given, which is the one enforced.
    granted: u64,
    /// The limit that it was given last. A throttle takes back what is unused, if the sender hears.
    told: u64,
    pub(super) throttled: bool,
}

impl Grants {
    /// Counts a message, unless that takes the sum to `mark` or beyond.
    #[inline]
    pub(super) fn arrive_below(&mut self, mark: u64, cost: u64) -> bool {
        let is_below = self.arrived + cost < mark;
        if is_below {
            self.arrived += cost;
        }
        is_below
    }

    /// Whether the sender has credit for another message.
    pub(super) fn is_open(&self) -> bool {
        self.arrived < self.granted
    }

    pub(super) fn arrive(&mut self, cost: u64) {
        self.arrived = self.arrived.saturating_add(cost).min(u64::MAX / 2);
    }

    /// Whether there is room for an offered message. Offers need no credit, since they take no
    /// memory until this side starts to fetch them.
    pub(super) fn has_room(&self, window: u64) -> bool {
        !self.throttled && self.held < window
    }

    pub(super) fn hold(&mut self, cost: u64) {
        self.held = self.held.saturating_add(cost);
    }

    pub(super) fn release(&mut self, cost: u64) {
        self.held = self.held.saturating_sub(cost);
    }

    pub(super) fn held(&self) -> u64 {
        self.held
    }

    pub(super) fn granted(&self) -> u64 {
        self.granted
    }

    /// The sum at which arrivals need another look: credit is due, or the sender has none left.
    pub(super) fn next_mark(&self, window: u64) -> u64 {
        let due = (self.granted + window.div_ceil(STEPS)).saturating_add(self.held);
        due.saturating_sub(window).min(self.granted)
    }

    fn limit(&self, window: u64) -> u64 {
        (self.arrived + window).saturating_sub(self.held)
    }

    /// Whether the sender should be told a new limit.
    pub(super) fn is_due(&self, window: u64) -> bool {
        match self.throttled {
            true => self.told != 0,
            false => {
                self.told != self.granted
                    || self.limit(window) >= self.granted + window.div_ceil(STEPS)
            }
        }
    }

    /// The limit to tell the sender now.
    pub(super) fn grant(&mut self, window: u64) -> u64 {
        self.told = match self.throttled {
            true => 0,
            false => self.granted.max(self.limit(window)),
        };
        self.granted = self.granted.max(self.told);
        self.told
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn the_receiver_holds_its_window_and_one_message_and_the_sender_never_starves() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let window = 1 + (rng.u64(..1 << 20) >> rng.u32(..20));
            let (mut credit, mut grants) = (Credit::default(), Grants::default());
            let (mut inbox, mut limits) = (VecDeque::new(), VecDeque::from([grants.grant(window)]));
            for _ in 0..2000 {
                match rng.u8(..10) {
                    0..5 if credit.is_available() => {
                        let cost = cost(1, rng.u64(..4 * window) >> rng.u32(..16));
                        assert!(grants.is_open() && grants.held < window, "seed {seed}");
                        credit.spend(cost);
                        grants.arrive(cost);
                        grants.hold(cost);
                        inbox.push_back(cost);
                    }
                    5..8 => grants.release(inbox.pop_front().unwrap_or(0)),
                    8 => limits.pop_front().map_or((), |it| credit.set_limit(it)),
                    9 => grants.throttled = rng.u8(..8) == 0,
                    _ => {}
                }
                if grants.is_due(window) {
                    limits.push_back(grants.grant(window));
                }
                if inbox.is_empty() && limits.is_empty() {
                    assert_eq!(credit.is_available(), !grants.throttled, "seed {seed}");
                }
            }
        }
    }
}
