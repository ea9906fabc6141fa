//! One caller's wait for one thing.
//!
//! A waiter looks and registers itself under one hold of the lock, so it misses no change. Before it
//! does, it may drive the node for a moment.
//!
//! A wait has no output. Its attempt writes the result where the caller wants it, since moving
//! results from layer to layer would cost more than all else that a short message does.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::duty::Driven;
use super::state::{Core, State};
use super::waiters::{WaitFor, WaiterId};

/// The longest that a caller spins before it registers as a waiter. After that a thread spins in a
/// [role](super::duty), and for a task the driver does, between the runtime's other tasks.
const FIRST_SPIN: Duration = Duration::from_micros(4);

/// A wait that may last for several polls. [`PendingWait::give_up`] must end one that is pending.
pub(super) struct PendingWait {
    interest: WaitFor,
    waiter_id: Option<WaiterId>,
}

impl PendingWait {
    pub(super) fn new(interest: WaitFor) -> Self {
        let waiter_id = None;
        Self {
            interest,
            waiter_id,
        }
    }

    /// Tries `attempt`, and if that answers `false` has the caller woken when it is worth another try.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        core: &Core,
        cx: &Context<'_>,
        attempt: &mut impl FnMut(&mut State) -> bool,
    ) -> bool {
        let mut old_waker = None;
        core.with(|state| {
            let is_over = attempt(state) || self.drive(core, state, cx, attempt);
            let waiters = &mut state.dispatcher.waiters;
            if !is_over {
                let waiter_id = *self
                    .waiter_id
                    .get_or_insert_with(|| waiters.new_waiter_id());
                old_waker = waiters.insert(self.interest, waiter_id, cx.waker());
            } else if let Some(waiter_id) = self.waiter_id.take() {
                old_waker = waiters.finish(self.interest, waiter_id);
            }
            is_over
        })
    }

    /// Polls the node, once or for a moment, unless that is better left to others.
    fn drive(
        &self,
        core: &Core,
        state: &mut State,
        cx: &Context<'_>,
        attempt: &mut impl FnMut(&mut State) -> bool,
    ) -> bool {
        let is_task = core.is_async();
        if is_task {
            state.duty.wake_background();
        }
        // Do not spin when callers alternate, since they gain more from overlapping their waits.
        let caller = cx.waker().data().addr();
        if std::mem::replace(&mut state.first_spin.last_caller, caller) != caller {
            return false;
        }
        let spins = state.first_spin.is_worth_trying(self.interest);
        if !(spins || is_task) {
            return false;
        }
        let until = spins.then(|| Instant::now() + FIRST_SPIN.min(state.node_state.spin_time));
        let mut is_over = false;
        while state.in_passing(core, until).poll() {
            is_over = attempt(state);
            let is_late = || until.is_none_or(|until| Instant::now() >= until);
            if is_over || state.dispatcher.waiters.has_due() || is_late() {
                break;
            }
        }
        if spins {
            state.first_spin.note(self.interest, is_over);
        }
        is_over
    }

    #[inline(always)]
    pub(super) fn give_up(&mut self, core: &Core) {
        if self.waiter_id.is_some() {
            self.cancel(core);
        }
    }

    fn cancel(&mut self, core: &Core) {
        if let (Some(waiter_id), Ok(core)) = (self.waiter_id.take(), core.checked()) {
            let _waker = core.with(|state| {
                // The waiter that is woken in its place may never be polled. Rearming sets the
                // timer that detects this.
                state.node_state.disturb();
                state.dispatcher.waiters.cancel(self.interest, waiter_id)
            });
        }
    }
}

/// Is ready when its attempt answers `true`.
pub(super) struct Wait<'a, A> {
    core: &'a Core,
    place: PendingWait,
    attempt: A,
}

impl<A: FnMut(&mut State) -> bool + Unpin> Future for Wait<'_, A> {
    type Output = ();

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let wait = self.get_mut();
        match wait.place.poll(wait.core, cx, &mut wait.attempt) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }
}

impl<A> Drop for Wait<'_, A> {
    #[inline(always)]
    fn drop(&mut self) {
        self.place.give_up(self.core);
    }
}

/// Puts what is ready in `slot`, and answers whether it was.
#[inline(always)]
pub(super) fn fill<T>(slot: &mut Option<T>, outcome: Poll<T>) -> bool {
    if let Poll::Ready(value) = outcome {
        *slot = Some(value);
    }
    slot.is_some()
}

impl Core {
    /// `attempt` is tried again after each change in `interest`.
    #[inline(always)]
    pub(super) fn wait<A: FnMut(&mut State) -> bool>(
        &self,
        interest: WaitFor,
        attempt: A,
    ) -> Wait<'_, A> {
        Wait {
            core: self,
            place: PendingWait::new(interest),
            attempt,
        }
    }

    /// [`Core::wait`] for an attempt that has a result.
    pub(super) async fn until<T>(
        &self,
        interest: WaitFor,
        mut attempt: impl FnMut(&mut State) -> Poll<T>,
    ) -> T {
        let mut slot = None;
        self.wait(interest, |state| fill(&mut slot, attempt(state)))
            .await;
        slot.expect("the wait is over")
    }
}
