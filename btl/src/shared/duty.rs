//! Who drives a shared node. It is all decided under the node's lock.
//!
//! | Role | Held by | Does |
//! |---|---|---|
//! | poller | one waiting thread | polls the node in a loop |
//! | watcher | one waiting thread that has spun for long enough | sleeps on the node's descriptor |
//! | follower | every other waiting thread | waits for its event, or for one of those roles |
//! | background | the driver thread or task | polls or watches while nobody else does |
//!
//! No wake-up is lost because of two rules. Unless there is a poller, the node is armed whenever
//! the lock is released and somebody sleeps on its descriptor. And whoever gives up the last role
//! wakes a follower, or the background driver unless that is due to wake anyway.

#[cfg(all(test, btl_loom))]
mod loom_tests;

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

/// The node, as those who drive it see it.
pub(super) trait Driven {
    /// Does some work, and answers whether there was any. It undoes [`Driven::arm`].
    fn poll(&mut self) -> bool;

    /// Answers `true` if the descriptor will become readable when there is work.
    fn arm(&mut self) -> bool;
}

/// Names one thread's wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// What a waiting thread does until its next step. Its waker ends any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Nothing: it is the poller.
    Poll,
    /// Sleep on the descriptor.
    Watch,
    /// Wait for its waker.
    Follow,
}

/// What the background driver does until its next turn. Its waker ends any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DriverStep {
    Again,
    /// Sleep for a short time. Callers come and go meanwhile, and none has to wake it.
    Nap,
    /// Wait for its waker.
    Park,
    /// Sleep on the descriptor.
    Watch,
}

#[derive(Default)]
pub(super) struct Duty {
    poller: Option<Ticket>,
    watcher: Option<(Ticket, Waker)>,
    followers: BTreeMap<Ticket, Waker>,
    /// The followers that are still spinning, and so can take over with no system call.
    spinning: BTreeSet<Ticket>,
    /// The background driver, unless it is running or has been woken.
    background: Option<(DriverStep, Waker)>,
    /// Whether a thread has polled since the background driver's last turn.
    was_polled: bool,
    tickets: u64,
    /// To be woken once the lock is released.
    pub(super) due: Vec<Waker>,
}

impl Duty {
    pub(super) fn new_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// One step of a waiting thread. [`Duty::leave`] must follow the last.
    pub(super) fn step(
        &mut self,
        (me, waker): (Ticket, &Waker),
        wants_sleep: bool,
        node: &mut impl Driven,
    ) -> Step {
        self.resign(me);
        if self.poller.is_some() && (!wants_sleep || self.watcher.is_some()) {
            return self.follow(me, waker, wants_sleep);
        }
        self.note_poll();
        let has_moved = node.poll();
        // A poller arms the node when it leaves.
        if self.poller.is_none() && (!wants_sleep || has_moved || !node.arm()) {
            self.poller = Some(me);
            return Step::Poll;
        } else if self.watcher.is_some() {
            return self.follow(me, waker, wants_sleep);
        }
        self.watcher = Some((me, waker.clone()));
        Step::Watch
    }

    /// A thread is about to poll. Unless it holds a role, [`Duty::rearm`] must follow.
    #[inline]
    pub(super) fn note_poll(&mut self) {
        self.was_polled = true;
        self.wake_background_if(DriverStep::Watch);
    }

    /// The thread waits no longer.
    pub(super) fn leave(&mut self, me: Ticket, node: &mut impl Driven) {
        self.resign(me);
        if self.poller.is_some() {
            return;
        }
        let sleeping = || {
            self.followers
                .keys()
                .next_back()
                .filter(|_| self.watcher.is_none())
        };
        match self.spinning.last().or_else(sleeping).copied() {
            // The successor will call `step` or `leave`, and either one drives or arms the node.
            Some(successor) => {
                self.spinning.remove(&successor);
                self.due.extend(self.followers.remove(&successor));
            }
            None if self.watcher.is_some() => self.rearm(node),
            None => self.wake_background_if(DriverStep::Park),
        }
    }

    /// Arms the node again. A thread that holds no role calls it after any use of the node.
    #[inline]
    pub(super) fn rearm(&mut self, node: &mut impl Driven) {
        if self.poller.is_some() || !self.is_watched() || node.arm() {
            return;
        }
        node.poll();
        if !node.arm() {
            self.wake_background_if(DriverStep::Watch);
            self.due
                .extend(self.watcher.as_ref().map(|it| it.1.clone()));
        }
    }

    /// One turn of the background driver.
    pub(super) fn turn(
        &mut self,
        waker: &Waker,
        wants_sleep: bool,
        node: &mut impl Driven,
    ) -> DriverStep {
        let was_polled = std::mem::take(&mut self.was_polled);
        let turn = match (self.poller, &self.watcher) {
            (None, Some(_)) => DriverStep::Park,
            (Some(_), _) => DriverStep::Nap,
            _ if was_polled => DriverStep::Nap,
            _ if node.poll() || !wants_sleep || !node.arm() => DriverStep::Again,
            _ => DriverStep::Watch,
        };
        self.background = (turn != DriverStep::Again).then(|| (turn, waker.clone()));
        turn
    }

    /// Has the background driver take a turn now.
    pub(super) fn wake_background(&mut self) {
        self.due.extend(self.background.take().map(|it| it.1));
    }

    /// Whether somebody sleeps on the descriptor.
    pub(super) fn is_watched(&self) -> bool {
        self.watcher.is_some() || matches!(self.background, Some((DriverStep::Watch, _)))
    }

    fn wake_background_if(&mut self, doing: DriverStep) {
        if self.background.as_ref().is_some_and(|it| it.0 == doing) {
            self.wake_background();
        }
    }

    fn follow(&mut self, me: Ticket, waker: &Waker, wants_sleep: bool) -> Step {
        self.followers.insert(me, waker.clone());
        self.spinning.extend((!wants_sleep).then_some(me));
        Step::Follow
    }

    fn resign(&mut self, me: Ticket) {
        if self.poller.take_if(|it| *it == me).is_none() {
            self.watcher.take_if(|it| it.0 == me);
            self.followers.remove(&me);
            self.spinning.remove(&me);
        }
    }
}
