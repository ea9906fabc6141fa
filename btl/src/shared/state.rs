//! What the handles and the driver share, and the one lock around it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::dispatcher::{Dispatcher, Wakes};
use super::duty::{Driven, Duty};
use super::first_spin::FirstSpin;
use super::node_state::{NodeState, Phase};
use super::panics::PanicWatch;
use super::pipe::Reader;
use super::signal::new_interrupt;
use crate::config::SPIN_TIME;
use crate::process::Process;
use crate::transport::EventFd;
use crate::{Error, Node, Result};

/// The polls between two readings of the clock.
const POLLS: usize = 8;

#[derive(Clone)]
pub(super) struct Core(Arc<Inner>);

struct Inner {
    state: Mutex<State>,
    /// How many threads are waiting for the lock.
    contenders: AtomicUsize,
    /// A copy of the node's descriptor, which can be slept on without the lock.
    descriptor: OwnedFd,
    /// For the thread that sleeps on it. `None` in an async node.
    interrupt: Option<Arc<EventFd>>,
    wakes: Arc<Wakes>,
    process: Process,
}

pub(super) struct State {
    pub(super) node_state: NodeState,
    pub(super) dispatcher: Dispatcher,
    pub(super) duty: Duty,
    pub(super) first_spin: FirstSpin,
}

impl Core {
    /// Only an async node has a `panic_watch`.
    pub(super) fn new(mut node: Node, panic_watch: Option<PanicWatch>) -> Result<Self> {
        let descriptor = (node.as_fd().try_clone_to_owned())
            .map_err(|error| Error::system("copy the node's descriptor", error))?;
        let (is_async, dispatcher) = (panic_watch.is_some(), Dispatcher::new(&mut node));
        Ok(Self(Arc::new(Inner {
            contenders: AtomicUsize::new(0),
            descriptor,
            interrupt: (!is_async).then(new_interrupt).transpose()?,
            wakes: Arc::clone(&dispatcher.wakes),
            process: Process::current(),
            state: Mutex::new(State {
                node_state: NodeState {
                    spin_time: node.params().get(&SPIN_TIME),
                    node: Some(node),
                    phase: Phase::Running,
                    is_disturbed: false,
                    is_active: false,
                    active_at: Instant::now(),
                    has_seen_panic: false,
                    panic_watch,
                },
                dispatcher,
                duty: Duty::default(),
                first_spin: FirstSpin::default(),
            }),
        })))
    }

    /// It fails in a forked child, which has no driver and may have inherited the lock while the
    /// driver held it.
    #[inline]
    pub(super) fn checked(&self) -> Result<&Self> {
        self.0.process.check()?;
        Ok(self)
    }

    pub(super) fn descriptor(&self) -> &OwnedFd {
        &self.0.descriptor
    }

    pub(super) fn interrupt(&self) -> &Arc<EventFd> {
        self.0
            .interrupt
            .as_ref()
            .expect("threads wait on a shared node")
    }

    pub(super) fn is_async(&self) -> bool {
        self.0.interrupt.is_none()
    }

    pub(super) fn wakes(&self) -> &Wakes {
        &self.0.wakes
    }

    /// Runs `action` under the lock, then wakes those whom it concerns.
    #[inline(always)]
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.0.state.try_lock().unwrap_or_else(|| self.contend());
        let result = action(&mut state);
        self.unlock(state);
        result
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, State> {
        self.0.contenders.fetch_add(1, Ordering::Relaxed);
        let state = self.0.state.lock();
        self.0.contenders.fetch_sub(1, Ordering::Relaxed);
        state
    }

    fn unlock(&self, mut state: MutexGuard<'_, State>) {
        if std::mem::take(&mut state.node_state.is_disturbed) {
            let (duty, mut node) = state.for_driving(self, None);
            duty.rearm(&mut node);
        }
        if state.node_state.is_over() {
            state.duty.wake_background();
        }
        let State {
            dispatcher, duty, ..
        } = &mut *state;
        if duty.due.is_empty() && !dispatcher.waiters.has_due() && dispatcher.unclaimed.is_empty() {
            return;
        }
        let _unclaimed = std::mem::take(&mut dispatcher.unclaimed);
        // Most often there is one, and the lists keep their memory.
        let mut due = dispatcher.waiters.due.drain(..).chain(duty.due.drain(..));
        let (first, rest) = (due.next(), Vec::from_iter(due));
        drop(state);
        first
            .into_iter()
            .chain(rest)
            .for_each(std::task::Waker::wake);
    }

    fn is_contended(&self) -> bool {
        self.0.contenders.load(Ordering::Relaxed) > 0
    }

    /// Lets a waiting thread have the lock. A thread that polls in a loop would otherwise retake it
    /// first.
    pub(super) fn give_way(&self) {
        let mut spins = 0..256;
        while self.is_contended() {
            match spins.next() {
                Some(_) => std::hint::spin_loop(),
                None => return std::thread::yield_now(),
            }
        }
    }
}

impl State {
    /// The node for [`Duty`]. With `until`, a poll goes on till then unless it finds work.
    #[inline]
    pub(super) fn for_driving<'a>(
        &'a mut self,
        core: &'a Core,
        until: Option<Instant>,
    ) -> (&'a mut Duty, Driving<'a>) {
        let driving = Driving {
            core,
            node_state: &mut self.node_state,
            dispatcher: &mut self.dispatcher,
            until,
            has_moved: false,
        };
        (&mut self.duty, driving)
    }

    /// [`State::for_driving`] for a caller that holds no role.
    #[inline]
    pub(super) fn in_passing<'a>(
        &'a mut self,
        core: &'a Core,
        until: Option<Instant>,
    ) -> Driving<'a> {
        if core.is_async() {
            self.duty.wake_background();
        } else {
            self.duty.note_poll();
            self.node_state.disturb();
        }
        self.for_driving(core, until).1
    }

    /// Starts closing. If that is under way, `timeout` may bring its end forward.
    pub(super) fn begin_close(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let Ok(node) = self.node_state.node_while_closing() {
            node.end_services();
            let peers: Vec<_> = node.peers().collect();
            let outcomes = self.dispatcher.begin_del_procs(node, &peers, timeout)?;
            self.node_state.stop(Phase::Closing(outcomes));
        }
        Ok(())
    }

    /// `found`, or an error if it never will be.
    #[inline]
    pub(super) fn unless_closed<T>(&self, found: Option<T>) -> Poll<Result<T>> {
        match (found, &self.node_state.phase) {
            (Some(found), _) => Poll::Ready(Ok(found)),
            (None, Phase::Closed(_)) => Poll::Ready(Err(Error::Closed)),
            (None, _) => Poll::Pending,
        }
    }
}

/// The node and where its events go, for one hold of the lock.
pub(super) struct Driving<'a> {
    core: &'a Core,
    node_state: &'a mut NodeState,
    dispatcher: &'a mut Dispatcher,
    until: Option<Instant>,
    pub(super) has_moved: bool,
}

impl Driving<'_> {
    #[inline]
    pub(super) fn poll_once(&mut self, mut reader: Option<&mut Reader<'_>>) -> bool {
        let Some(node) = self.node_state.node_to_drive() else {
            return false;
        };
        match node.progress(|event| self.dispatcher.sort(event, reader.as_deref_mut())) {
            Ok(0) if !node.has_moved() => false,
            Ok(_) => {
                self.dispatcher.follow_up(node);
                (self.node_state.is_active, self.has_moved) = (true, true);
                true
            }
            Err(_) => {
                self.node_state.stop(Phase::Dropped);
                false
            }
        }
    }
}

impl Driven for Driving<'_> {
    fn poll(&mut self) -> bool {
        self.dispatcher.waiters.replace_stale();
        let mut has_moved = self.poll_once(None);
        while let Some(until) = self
            .until
            .filter(|_| !has_moved && !self.core.is_contended())
        {
            has_moved = (0..POLLS).any(|_| self.poll_once(None));
            self.until
                .take_if(|_| !has_moved && Instant::now() >= until);
        }
        has_moved
    }

    fn arm(&mut self) -> bool {
        let deadline = self.dispatcher.waiters.deadline();
        (self.node_state.node_to_drive()).is_none_or(|node| node.arm_for_another(deadline))
    }
}
