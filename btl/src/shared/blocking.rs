//! Running one of this module's futures on the calling thread, which drives the node meanwhile.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use super::duty::{Step, Ticket};
use super::signal::Signal;
use super::state::Core;
use super::wait::fill;
use crate::process::CoreContention;

/// What a thread keeps from one wait to the next.
struct Thread {
    signal: Arc<Signal>,
    waker: Waker,
    contention: RefCell<CoreContention>,
}

impl Thread {
    fn new() -> Rc<Self> {
        let signal = Arc::<Signal>::default();
        Rc::new(Self {
            waker: Arc::clone(&signal).into(),
            signal,
            contention: RefCell::default(),
        })
    }
}

thread_local! {
    static THREAD: Rc<Thread> = Thread::new();
}

impl Core {
    pub(super) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.block_for(None, future).expect("there is no timeout")
    }

    /// Tries at least once. `None` if `timeout` passed first, which cancels the future.
    pub(super) fn block_for<T>(
        &self,
        timeout: Option<Duration>,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut future, mut slot) = (pin!(future), None);
        self.block(timeout, |cx| fill(&mut slot, future.as_mut().poll(cx)));
        slot
    }

    /// Calls `poll` until it answers `true`, and answers `false` if `timeout` passed first.
    #[inline(always)]
    pub(super) fn block(
        &self,
        timeout: Option<Duration>,
        mut poll: impl FnMut(&mut Context<'_>) -> bool,
    ) -> bool {
        // A destructor of another thread-local may run after this one's.
        let thread = THREAD.try_with(Rc::clone).unwrap_or_else(|_| Thread::new());
        thread.signal.take();
        poll(&mut Context::from_waker(&thread.waker))
            || Waiting::new(self, &thread, timeout).run(&mut poll)
    }
}

/// One thread's wait. Dropping it gives up its role.
struct Waiting<'a> {
    core: &'a Core,
    thread: &'a Thread,
    ticket: Ticket,
    now: Instant,
    deadline: Option<Instant>,
    /// When the node last did something that may have been for this wait.
    idle_since: Instant,
    spin_time: Duration,
    has_watched: bool,
    /// As of the last step.
    wants_sleep: bool,
}

impl<'a> Waiting<'a> {
    fn new(core: &'a Core, thread: &'a Thread, timeout: Option<Duration>) -> Self {
        let now = Instant::now();
        core.with(|state| Self {
            core,
            thread,
            ticket: state.duty.new_ticket(),
            now,
            deadline: timeout.and_then(|timeout| now.checked_add(timeout)),
            idle_since: state.node_state.active_at(now),
            spin_time: state.node_state.spin_time,
            has_watched: false,
            wants_sleep: false,
        })
    }

    fn run(mut self, poll: &mut dyn FnMut(&mut Context<'_>) -> bool) -> bool {
        let Thread { signal, waker, .. } = self.thread;
        loop {
            let step = self.step();
            if !signal.is_set() {
                self.now = Instant::now();
                if self.is_late() {
                    return false;
                }
                self.pause(step);
            }
            if signal.take() {
                if poll(&mut Context::from_waker(waker)) {
                    return true;
                } else if self.is_late() {
                    return false;
                }
                self.now = Instant::now();
            }
        }
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| self.now >= deadline)
    }

    fn has_spun_enough(&self) -> bool {
        let idle = self.now - self.idle_since;
        let contention = self.thread.contention.borrow();
        !contention.allows_spinning(idle, self.spin_time, self.now)
    }

    fn step(&mut self) -> Step {
        self.wants_sleep = self.has_spun_enough();
        let burst = self.thread.contention.borrow().burst();
        let until = (!self.wants_sleep && !self.is_late()).then(|| self.now + burst);
        self.core.with(|state| {
            if std::mem::take(&mut self.has_watched) {
                state.node_state.note_sleep();
            }
            let (duty, mut node) = state.for_driving(self.core, until);
            let step = duty.step(
                (self.ticket, &self.thread.waker),
                self.wants_sleep,
                &mut node,
            );
            // Other callers' traffic is no reason for this one to go on spinning.
            if node.has_moved && !state.dispatcher.waiters.has_due() {
                self.idle_since = self.now;
            }
            step
        })
    }

    fn pause(&mut self, step: Step) {
        let signal = &self.thread.signal;
        match step {
            Step::Poll => return self.spin(),
            Step::Follow if self.wants_sleep => signal.park(self.deadline),
            Step::Follow => {
                while !(signal.is_set() || self.has_spun_enough() || self.is_late()) {
                    std::hint::spin_loop();
                    self.spin();
                    self.now = Instant::now();
                }
                return;
            }
            Step::Watch => {
                signal.watch(self.core.descriptor(), self.core.interrupt(), self.deadline);
                self.has_watched = true;
            }
        }
        self.now = Instant::now();
    }

    /// Lets other threads have the lock and, after a while, the core.
    fn spin(&mut self) {
        self.core.give_way();
        let contention = &mut self.thread.contention.borrow_mut();
        if contention.should_yield(self.now - self.idle_since) {
            self.now = contention.offer_core(self.now);
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.core.with(|state| {
            if self.has_watched {
                state.node_state.note_sleep();
            }
            let (duty, mut node) = state.for_driving(self.core, None);
            duty.leave(self.ticket, &mut node);
        });
    }
}
