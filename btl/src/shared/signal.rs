//! A thread's waker. It makes a system call only if the thread sleeps.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use crate::{Error, Result};

/// An eventfd, which ends a sleep on the node's descriptor.
pub(super) struct Bell(OwnedFd);

impl Bell {
    pub(super) fn new() -> Result<Arc<Self>> {
        let made = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let made = made.map_err(|error| Error::system("make an eventfd", error))?;
        Ok(Arc::new(Self(made)))
    }
}

#[derive(Default)]
pub(super) struct Signal {
    is_set: AtomicBool,
    /// `Some` while the thread sleeps on a descriptor.
    bell: Mutex<Option<Arc<Bell>>>,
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
        let mut bell = self.bell.lock();
        match deadline {
            _ if self.is_set() => {}
            Some(deadline) => drop(self.parked.wait_until(&mut bell, deadline)),
            None => self.parked.wait(&mut bell),
        }
    }

    /// [`Signal::park`] that also ends when `descriptor` is readable. No other thread may be
    /// sleeping with this `bell`.
    pub(super) fn watch(&self, descriptor: &OwnedFd, bell: &Arc<Bell>, deadline: Option<Instant>) {
        *self.bell.lock() = Some(Arc::clone(bell));
        if !self.is_set() {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched = [descriptor, &bell.0].map(|fd| PollFd::new(fd, PollFlags::IN));
            // An interruption only brings the next step forward.
            let _ = rustix::event::poll(&mut watched, left.as_ref());
        }
        if self.bell.lock().take().is_none() {
            let _ = rustix::io::read(&bell.0, &mut [0; 8]);
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::Release);
        // The write is under the lock, so that the sleeper's read comes after it.
        let mut bell = self.bell.lock();
        match bell.take() {
            // It fails only if the counter is full, and then it is readable anyway.
            Some(bell) => drop(rustix::io::write(&bell.0, &1u64.to_ne_bytes())),
            None => drop(self.parked.notify_one()),
        }
    }
}
