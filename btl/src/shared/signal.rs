//! A thread's waker. It makes a system call only if the thread sleeps.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::transport::EventFd;
use crate::{Error, Result};

/// An eventfd that ends a thread's sleep on the node's descriptor.
pub(super) fn new_interrupt() -> Result<Arc<EventFd>> {
    let made = EventFd::new().map_err(|error| Error::system("make an eventfd", error))?;
    Ok(Arc::new(made))
}

#[derive(Default)]
pub(super) struct Signal {
    is_set: AtomicBool,
    /// `Some` while the thread sleeps on a descriptor.
    interrupt: Mutex<Option<Arc<EventFd>>>,
    parked: Condvar,
}

impl Signal {
    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    /// Whether it has been woken since the last call.
    #[inline]
    pub(super) fn take(&self) -> bool {
        self.is_set() && self.is_set.swap(false, Ordering::AcqRel)
    }

    /// Sleeps until it is set. It may return sooner.
    pub(super) fn park(&self, deadline: Option<Instant>) {
        let mut interrupt = self.interrupt.lock();
        match deadline {
            _ if self.is_set() => {}
            Some(deadline) => drop(self.parked.wait_until(&mut interrupt, deadline)),
            None => self.parked.wait(&mut interrupt),
        }
    }

    /// [`Signal::park`] that also ends when `descriptor` is readable. No other thread may be
    /// sleeping with this `interrupt`.
    pub(super) fn watch(
        &self,
        descriptor: &OwnedFd,
        interrupt: &Arc<EventFd>,
        deadline: Option<Instant>,
    ) {
        *self.interrupt.lock() = Some(Arc::clone(interrupt));
        if !self.is_set() {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched = [descriptor.as_fd(), interrupt.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            // An interruption only brings the next step forward.
            let _ = rustix::event::poll(&mut watched, left.as_ref());
        }
        if self.interrupt.lock().take().is_none() {
            interrupt.clear();
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::Release);
        // The write is under the lock, so that the sleeper's read comes after it.
        let mut interrupt = self.interrupt.lock();
        match interrupt.take() {
            Some(interrupt) => interrupt.set(),
            None => drop(self.parked.notify_one()),
        }
    }
}
