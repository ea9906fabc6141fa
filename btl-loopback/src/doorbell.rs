//! How one node wakes another.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};

use btl::transport::EventFd;

pub(crate) struct Doorbell {
    event: EventFd,
    asleep: AtomicBool,
}

impl Doorbell {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self {
            event: EventFd::new()?,
            asleep: AtomicBool::new(false),
        })
    }

    pub(crate) fn clear(&self) {
        self.event.clear();
    }

    /// Makes the node's descriptor readable, so that it calls `service` whether or not it sleeps.
    pub(crate) fn ring(&self) {
        self.event.set();
    }

    /// Wakes the node, if it sleeps, after a change to a pipe. This fence pairs with the one in
    /// `fall_asleep`: either the sleeper sees the change, or this call sees that it sleeps.
    pub(crate) fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            self.ring();
        }
    }

    pub(crate) fn fall_asleep(&self) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
