//! Every interleaving of the hand-over, on [`Duty`]'s own code. A lost wake-up is a deadlock.

use std::task::{Wake, Waker};

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

/// A node whose descriptor becomes readable only if it is armed when something arrives.
#[derive(Default)]
struct Node {
    /// Each for the thread with that number.
    arrived: Vec<usize>,
    delivered: [bool; THREADS],
    is_armed: bool,
    is_readable: bool,
    /// Whom the last poll has news for.
    due: Vec<usize>,
}

/// The waiting threads, and last the background driver.
const THREADS: usize = 3;
const BACKGROUND: usize = THREADS - 1;

impl Driven for Node {
    fn poll(&mut self) -> bool {
        (self.is_armed, self.is_readable) = (false, false);
        let has_moved = !self.arrived.is_empty();
        for thread in self.arrived.drain(..) {
            self.delivered[thread] = true;
            self.due.push(thread);
        }
        has_moved
    }

    fn arm(&mut self) -> bool {
        self.is_armed = self.arrived.is_empty();
        self.is_armed
    }
}

/// It stands for a thread's signal. loom sees it only under the lock.
#[derive(Default)]
struct Flag(std::sync::atomic::AtomicBool);

impl Wake for Flag {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.store(true, std::sync::atomic::Ordering::Relaxed);
    }
}

#[derive(Default)]
struct State {
    duty: Duty,
    node: Node,
    is_over: bool,
}

#[derive(Default)]
struct World {
    state: Mutex<State>,
    changed: Condvar,
    flags: [std::sync::Arc<Flag>; THREADS],
}

impl World {
    fn waker(&self, thread: usize) -> Waker {
        self.flags[thread].clone().into()
    }

    fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock().unwrap();
        let result = action(&mut state);
        let concerned = std::mem::take(&mut state.node.due).into_iter();
        let concerned = concerned
            .filter(|&it| it != BACKGROUND)
            .map(|it| self.waker(it));
        concerned
            .chain(state.duty.due.drain(..))
            .for_each(Waker::wake);
        self.changed.notify_all();
        result
    }

    /// Until the thread is woken or, if it `watches`, the descriptor is readable.
    fn sleep(&self, thread: usize, watches: bool) {
        let mut state = self.state.lock().unwrap();
        let is_woken = || {
            self.flags[thread]
                .0
                .swap(false, std::sync::atomic::Ordering::Relaxed)
        };
        while !(is_woken() || watches && state.node.is_readable) {
            state = self.changed.wait(state).unwrap();
        }
    }

    fn arrive(&self, thread: usize) {
        self.with(|State { node, .. }| {
            node.arrived.push(thread);
            node.is_readable |= node.is_armed;
        });
    }

    /// Waits for its message, with `spins` steps before it wants to sleep.
    fn wait(&self, me: usize, spins: usize) {
        let (ticket, waker) = (self.with(|it| it.duty.new_ticket()), self.waker(me));
        for steps in 0.. {
            let wants_sleep = steps >= spins;
            let step = self.with(|State { duty, node, .. }| {
                (!node.delivered[me]).then(|| duty.step((ticket, &waker), wants_sleep, node))
            });
            match step {
                None => break,
                Some(Step::Watch) => self.sleep(me, true),
                Some(Step::Follow) if wants_sleep => self.sleep(me, false),
                Some(Step::Poll | Step::Follow) => {}
            }
        }
        self.with(|State { duty, node, .. }| duty.leave(ticket, node));
    }

    /// One step, as in a wait with no timeout left.
    fn try_once(&self, me: usize) {
        let ticket = self.with(|State { duty, node, .. }| {
            let ticket = duty.new_ticket();
            duty.step((ticket, &self.waker(me)), false, node);
            ticket
        });
        self.with(|State { duty, node, .. }| duty.leave(ticket, node));
    }

    fn poll_in_passing(&self) {
        self.with(|State { duty, node, .. }| {
            duty.note_poll();
            node.poll();
            duty.rearm(node);
        });
    }

    fn run_background(&self) {
        let waker = self.waker(BACKGROUND);
        while let Some(turn) =
            self.with(|it| (!it.is_over).then(|| it.duty.turn(&waker, true, &mut it.node)))
        {
            match turn {
                DriverStep::Again => {}
                // A nap ends by itself, and is worth ending only once the poller has gone.
                DriverStep::Nap => self.await_state(|it| it.duty.poller.is_none()),
                DriverStep::Park => self.sleep(BACKGROUND, false),
                DriverStep::Watch => self.sleep(BACKGROUND, true),
            }
        }
    }

    fn await_state(&self, holds: impl Fn(&State) -> bool) {
        let mut state = self.state.lock().unwrap();
        while !holds(&state) {
            state = self.changed.wait(state).unwrap();
        }
    }
}

/// Runs `caller` beside a waiting thread and the background driver. Then something arrives that
/// only the driver is left to take.
fn model(spins: usize, caller: fn(&World)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let world = Arc::new(World::default());
        let start = |body: fn(&World, usize)| {
            let world = Arc::clone(&world);
            thread::spawn(move || body(&world, spins))
        };
        let background = start(|world, _| world.run_background());
        let waiter = start(|world, spins| world.wait(0, spins));
        caller(&world);
        world.arrive(0);
        waiter.join().unwrap();
        world.arrive(BACKGROUND);
        world.await_state(|it| it.node.delivered[BACKGROUND]);
        world.with(|it| {
            it.is_over = true;
            it.duty.wake_background();
        });
        background.join().unwrap();
    });
}

#[test]
fn a_thread_that_has_its_message_hands_over() {
    for spins in 0..2 {
        model(spins, |world| {
            world.arrive(1);
            world.wait(1, 1);
        });
    }
}

#[test]
fn a_thread_that_gives_up_hands_over() {
    (0..3).for_each(|spins| model(spins, |world| world.try_once(1)));
}

#[test]
fn a_poll_in_passing_leaves_the_sleeper_armed() {
    (0..2).for_each(|spins| model(spins, World::poll_in_passing));
}

#[test]
fn a_follower_takes_over_from_the_watcher() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(|| {
        let world = Arc::new(World::default());
        let waiters = [0, 1].map(|me| {
            let world = Arc::clone(&world);
            thread::spawn(move || world.wait(me, 0))
        });
        for (me, waiter) in waiters.into_iter().enumerate() {
            world.arrive(me);
            waiter.join().unwrap();
        }
    });
}
