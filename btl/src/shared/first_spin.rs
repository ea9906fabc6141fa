//! Whether a waiter spins for a moment before it queues up. That keeps other tasks off its thread.

use super::waiters::WaitFor;

/// The most waits that go without spinning, before it is tried again.
const LONGEST_BACKOFF: u32 = 1024;

/// Backs off, for each kind of wait, while spinning does not end it.
#[derive(Default)]
pub(super) struct FirstSpin {
    /// The address in the waker of the caller that waited last.
    pub(super) last_caller: usize,
    by_kind: [Backoff; WaitFor::KINDS],
}

#[derive(Clone, Copy, Default)]
struct Backoff {
    left: u32,
    length: u32,
}

impl FirstSpin {
    pub(super) fn is_worth_trying(&mut self, interest: WaitFor) -> bool {
        let backoff = &mut self.by_kind[interest.kind()];
        backoff.left = backoff.left.saturating_sub(1);
        backoff.left == 0
    }

    pub(super) fn note(&mut self, interest: WaitFor, has_paid: bool) {
        let backoff = &mut self.by_kind[interest.kind()];
        backoff.length = match has_paid {
            true => backoff.length / 2,
            false => (2 * backoff.length + 1).min(LONGEST_BACKOFF),
        };
        backoff.left = if has_paid { 0 } else { backoff.length };
    }
}
