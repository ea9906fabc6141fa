//! Running one of this module's futures on the calling thread.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    block_for(None, future).expect("there is no timeout")
}

/// Tries at least once. `None` if `timeout` passed first, which cancels the future.
pub(super) fn block_for<T>(
    timeout: Option<Duration>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    let mut parked = false;
    let outcome = loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            break Some(value);
        }
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => break None,
            Some(left) => thread::park_timeout(left),
            None => thread::park(),
        }
        parked = true;
    };
    if parked {
        // The token that ended a park may have been meant for the caller's own `park`.
        thread::current().unpark();
    }
    outcome
}
