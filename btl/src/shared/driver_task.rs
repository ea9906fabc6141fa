//! The background driver as a tokio task.
//!
//! While the node is active it spins between the runtime's other tasks: it polls for a moment and
//! yields, and tokio runs it again once it has no other work, or after its event interval.

use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::driver::{Driver, is_readable};
use super::duty::DriverStep;
use super::state::State;
use crate::process::CoreContention;
use crate::{Error, Result};

impl Driver {
    pub(super) fn spawn_task(self, runtime: &tokio::runtime::Handle) -> Result<()> {
        let failed = |error| Error::system("watch the node's descriptor", error);
        let descriptor = self.core.descriptor().try_clone().map_err(failed)?;
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
            .map_err(|error| failed(error.into()))?;
        runtime.spawn(async move {
            self.run_task(&descriptor).await;
            // Closing blocks until the peers have taken what was accepted for them.
            tokio::task::spawn_blocking(move || drop(self));
        });
        Ok(())
    }

    async fn run_task(&self, descriptor: &AsyncFd<OwnedFd>) {
        let (mut contention, mut last) = (CoreContention::default(), DriverStep::Again);
        loop {
            let (now, mut offers_core) = (Instant::now(), false);
            let mut spin = |State { node_state, .. }: &mut State| {
                let idle = now - node_state.active_at(now);
                let spins = contention.allows_spinning(idle, node_state.spin_time, now);
                offers_core = spins && contention.should_yield(idle);
                spins.then(|| now + contention.burst())
            };
            let turn =
                std::future::poll_fn(|cx| Poll::Ready(self.turn(cx.waker(), last, &mut spin)));
            match turn.await {
                None => return,
                Some(turn) => last = turn,
            }
            if last == DriverStep::Watch {
                let mut has_slept = false;
                let woken = |cx: &mut Context<'_>| match std::mem::replace(&mut has_slept, true) {
                    true => Poll::Ready(Ok(())),
                    false => poll_readable(descriptor, cx),
                };
                // It fails if the runtime is shutting down.
                if std::future::poll_fn(woken).await.is_err() {
                    return;
                }
            } else {
                self.core.give_way();
                tokio::task::yield_now().await;
                if offers_core
                    && self
                        .core
                        .with(|state| state.node_state.active_at(now) < now)
                {
                    contention.offer_core(Instant::now());
                }
            }
        }
    }
}

/// Has the task woken when the descriptor is readable. It is ready only with an error.
fn poll_readable(descriptor: &AsyncFd<OwnedFd>, cx: &mut Context<'_>) -> Poll<std::io::Result<()>> {
    loop {
        let mut readiness = std::task::ready!(descriptor.poll_read_ready(cx))?;
        // tokio reports edges, so it may forget only a descriptor that is not readable now.
        if is_readable(descriptor.get_ref()) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        readiness.clear_ready();
    }
}
