//! Ending a node's wait from another thread or a signal handler.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Node;
use crate::transport::EventFd;
use crate::{Error, Result};

/// Gives a node an [`Event::Woken`](crate::Event::Woken). Clones wake the same node.
///
/// It may outlive the node, and then does nothing.
#[derive(Clone)]
pub struct Waker(Arc<Shared>);

struct Shared {
    is_due: AtomicBool,
    /// In the node's epoll set. A forked child shares it, but not the flag.
    descriptor: EventFd,
}

impl Waker {
    /// Ends the node's current wait, or else its next. Several calls may give one event.
    ///
    /// It is safe in a signal handler: it sets a flag and makes one `write`.
    pub fn wake(&self) {
        self.0.is_due.store(true, Ordering::Release);
        self.0.descriptor.set();
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.0.is_due.load(Ordering::Relaxed)
    }

    /// Makes the descriptor unreadable. [`Waker::take`] must follow.
    pub(super) fn clear_descriptor(&self) {
        self.0.descriptor.clear();
    }

    /// Whether `wake` has been called since the last time.
    pub(super) fn take(&self) -> bool {
        self.0.is_due.swap(false, Ordering::AcqRel)
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waker").finish_non_exhaustive()
    }
}

impl Node {
    /// A handle with which another thread, or a signal handler, ends a [`Node::wait`] or a
    /// [`Node::wait_sent`]. It also makes the node's descriptor readable.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the process has no descriptor left.
    pub fn waker(&mut self) -> Result<Waker> {
        self.mode.check()?;
        if let Some(waker) = &self.poller.waker {
            return Ok(waker.clone());
        }
        let descriptor = EventFd::new()
            .and_then(|descriptor| self.poller.watch_waker(&descriptor).map(|()| descriptor))
            .map_err(|error| Error::system("make a waker", error))?;
        let is_due = AtomicBool::new(false);
        let waker = Waker(Arc::new(Shared { is_due, descriptor }));
        Ok(self.poller.waker.insert(waker).clone())
    }
}
