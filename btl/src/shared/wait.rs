//! One caller's wait for one thing.
//!
//! A waiter looks and takes its seat under one hold of the lock, so it misses no change. Before it
//! takes one, it may drive the node for a moment.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::duty::Driven;
use super::state::{Core, State};
use super::waiters::{Interest, Seat};

/// The longest that a caller spins before it takes a seat. After that a thread spins in a
/// [role](super::duty), and for a task the driver does, between the runtime's other tasks.
const FIRST_SPIN: Duration = Duration::from_micros(4);

/// The most waits that go without spinning, before it is tried again.
const LONGEST_BACKOFF: u32 = 1024;

/// Whether that pays. It keeps other tasks off a task's thread.
#[derive(Default)]
pub(super) struct FirstSpin {
    /// The address in the waker of the caller that waited last.
    last_caller: usize,
    by_kind: [Backoff; Interest::KINDS],
}

#[derive(Clone, Copy, Default)]
struct Backoff {
    left: u32,
    length: u32,
}

impl FirstSpin {
    fn is_worth_trying(&mut self, interest: Interest) -> bool {
        let backoff = &mut self.by_kind[interest.kind()];
        backoff.left = backoff.left.saturating_sub(1);
        backoff.left == 0
    }

    fn note(&mut self, interest: Interest, has_paid: bool) {
        let backoff = &mut self.by_kind[interest.kind()];
        backoff.length = match has_paid {
            true => backoff.length / 2,
            false => (2 * backoff.length + 1).min(LONGEST_BACKOFF),
        };
        backoff.left = if has_paid { 0 } else { backoff.length };
    }
}

/// A wait that may last for several polls. [`Place::give_up`] must end one that is pending.
pub(super) struct Place {
    interest: Interest,
    seat: Option<Seat>,
}

impl Place {
    pub(super) fn new(interest: Interest) -> Self {
        let seat = None;
        Self { interest, seat }
    }

    /// Tries `attempt`, and if that is pending has the caller woken when it is worth another try.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        core: &Core,
        cx: &Context<'_>,
        mut attempt: impl FnMut(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        let (outcome, _old_waker) = core.with(|state| {
            let mut outcome = attempt(state);
            if outcome.is_pending() {
                outcome = self.drive(core, state, cx, &mut attempt);
            }
            let waiters = &mut state.mail.waiters;
            let old_waker = if outcome.is_pending() {
                let seat = *self.seat.get_or_insert_with(|| waiters.new_seat());
                waiters.seat(self.interest, seat, cx.waker())
            } else {
                (self.seat.take()).and_then(|seat| waiters.finish(self.interest, seat))
            };
            (outcome, old_waker)
        });
        outcome
    }

    /// Polls the node, once or for a moment, unless that is better left to others.
    fn drive<T>(
        &self,
        core: &Core,
        state: &mut State,
        cx: &Context<'_>,
        attempt: &mut impl FnMut(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        let is_task = core.is_async();
        if is_task {
            state.duty.wake_background();
        }
        // Callers that wait in turn gain more from overlapping their waits.
        let caller = cx.waker().data().addr();
        if std::mem::replace(&mut state.first_spin.last_caller, caller) != caller {
            return Poll::Pending;
        }
        let spins = state.first_spin.is_worth_trying(self.interest);
        if !(spins || is_task) {
            return Poll::Pending;
        }
        let until = spins.then(|| Instant::now() + FIRST_SPIN.min(state.engine.spin_time));
        let mut outcome = Poll::Pending;
        while state.in_passing(core, until).poll() {
            outcome = attempt(state);
            let is_over = || until.is_none_or(|until| Instant::now() >= until);
            if outcome.is_ready() || state.mail.waiters.has_due() || is_over() {
                break;
            }
        }
        if spins {
            state.first_spin.note(self.interest, outcome.is_ready());
        }
        outcome
    }

    #[inline]
    pub(super) fn give_up(&mut self, core: &Core) {
        if let (Some(seat), Ok(core)) = (self.seat.take(), core.checked()) {
            let _waker = core.with(|state| {
                // The waiter that takes its turn may be stale, which takes a timer to find out.
                state.engine.disturb();
                state.mail.waiters.cancel(self.interest, seat)
            });
        }
    }
}

impl Core {
    /// Is ready when `attempt` is. That is tried again after each change in `interest`.
    pub(super) async fn until<T>(
        &self,
        interest: Interest,
        mut attempt: impl FnMut(&mut State) -> Poll<T>,
    ) -> T {
        struct Cancellable<'a>(&'a Core, Place);
        impl Drop for Cancellable<'_> {
            #[inline]
            fn drop(&mut self) {
                self.1.give_up(self.0);
            }
        }
        let mut wait = Cancellable(self, Place::new(interest));
        std::future::poll_fn(|cx| wait.1.poll(self, cx, &mut attempt)).await
    }
}
