//! One caller's wait for one thing. A task drives the node inside it.
//!
//! A waiter looks and takes its seat under one hold of the lock, so it misses no change.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::duty::Driven;
use super::state::{Core, State};
use super::waiters::{Interest, Seat};

/// The longest that a task spins inside one poll. After that the driver task does, between the
/// runtime's other tasks.
const TASK_SPIN: Duration = Duration::from_micros(4);

/// The most waits that go without spinning, before it is tried again.
const LONGEST_BACKOFF: u32 = 1024;

/// Whether it pays for a task to spin, which keeps other tasks off its thread.
#[derive(Default)]
pub(super) struct TaskSpin {
    /// The address in the waker of the task that waited last.
    last_task: usize,
    by_kind: [Backoff; Interest::KINDS],
}

#[derive(Clone, Copy, Default)]
struct Backoff {
    left: u32,
    length: u32,
}

impl TaskSpin {
    /// Several tasks that wait in turn gain more from overlapping their waits.
    fn is_worth_trying(&mut self, task: usize, interest: Interest) -> bool {
        let backoff = &mut self.by_kind[interest.kind()];
        backoff.left = backoff.left.saturating_sub(1);
        std::mem::replace(&mut self.last_task, task) == task && backoff.left == 0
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
            if outcome.is_pending() && state.task_spin.is_some() {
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

    /// Polls the node for a task, once or for a moment.
    fn drive<T>(
        &self,
        core: &Core,
        state: &mut State,
        cx: &Context<'_>,
        attempt: &mut impl FnMut(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        state.duty.wake_background();
        let task = cx.waker().data().addr();
        let spin = state.task_spin.as_mut();
        let spins = spin.is_some_and(|it| it.is_worth_trying(task, self.interest));
        let until = spins.then(|| Instant::now() + TASK_SPIN.min(state.engine.spin_time));
        let mut outcome = Poll::Pending;
        while state.for_driving(core, until).1.poll() {
            outcome = attempt(state);
            let is_over = || until.is_none_or(|until| Instant::now() >= until);
            if outcome.is_ready() || state.mail.waiters.has_due() || is_over() {
                break;
            }
        }
        if let Some(spin) = state.task_spin.as_mut().filter(|_| spins) {
            spin.note(self.interest, outcome.is_ready());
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
