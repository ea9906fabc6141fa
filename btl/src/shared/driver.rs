//! Driving a shared node: taking turns, sleeping between them, and closing it in the end.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use super::state::{Core, Phase, State};
use crate::process::spawn;
use crate::{Error, Node, Result};

/// Dropping it closes the node, however the thread or task that holds it ends.
pub(super) struct Driver {
    pub(super) core: Core,
}

pub(super) enum Next {
    Again,
    /// Until the node's descriptor is readable or the waker is woken.
    Sleep,
    Stop,
}

/// A copy of the node's descriptor, which can be slept on without the lock.
pub(super) fn descriptor(node: &Node) -> Result<OwnedFd> {
    node.as_fd()
        .try_clone_to_owned()
        .map_err(|error| Error::system("copy the node's descriptor", error))
}

pub(super) fn is_readable(descriptor: &impl AsFd) -> bool {
    let watched = &mut [PollFd::new(descriptor, PollFlags::IN)];
    rustix::event::poll(watched, Some(&Timespec::default())) != Ok(0)
}

impl Driver {
    pub(super) fn turn(&self, waker: &Waker) -> Next {
        if self.core.checked().is_err() {
            return Next::Stop;
        }
        self.core.with_fairness(|State { engine, mail }| {
            engine.driver = None;
            let (Phase::Running | Phase::Closing(_), Some(node)) =
                (&engine.phase, &mut engine.node)
            else {
                return Next::Stop;
            };
            if node.progress(|event| mail.sort(event)).is_err() {
                return Next::Stop;
            }
            mail.inbox.count_news(node);
            mail.pipes.announce(node);
            if matches!(engine.phase, Phase::Closing(_)) && node.peers().next().is_none() {
                return Next::Stop;
            }
            if !node.arm() {
                return Next::Again;
            }
            engine.driver = Some(waker.clone());
            Next::Sleep
        })
    }

    pub(super) fn spawn_thread(self, descriptor: OwnedFd) -> Result<JoinHandle<()>> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::system("make an eventfd", error))?;
        spawn("btl-driver", move || {
            self.run(&descriptor, &Arc::new(Bell(bell)))
        })
        .map_err(|error| Error::system("start the driver thread", error))
    }

    fn run(self, descriptor: &OwnedFd, bell: &Arc<Bell>) {
        let waker = Waker::from(Arc::clone(bell));
        loop {
            match self.turn(&waker) {
                Next::Again => {}
                Next::Stop => return,
                Next::Sleep => {
                    let mut watched =
                        [descriptor, &bell.0].map(|fd| PollFd::new(fd, PollFlags::IN));
                    // An interruption only brings the next turn forward.
                    let _ = rustix::event::poll(&mut watched, None);
                    if !watched[1].revents().is_empty() {
                        let _ = rustix::io::read(&bell.0, &mut [0; 8]);
                    }
                }
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.core.checked().is_err() {
            return;
        }
        let (failed, node, phase) = self.core.with(|State { engine, mail }| {
            engine.stop(Phase::Dropped);
            mail.waiters.wake_all();
            (
                engine.take_if_failed(),
                engine.node.take(),
                engine.phase.clone(),
            )
        });
        failed.into_iter().for_each(Node::abandon);
        let result = match (node, phase) {
            // Peers are left only if the driver's runtime has shut down.
            (Some(node), Phase::Closing(outcomes)) => {
                let rest = node.close_with(|event| self.core.with(|state| state.mail.sort(event)));
                let outcomes = outcomes.iter().filter_map(|it| it.get().cloned());
                outcomes.chain([rest]).collect()
            }
            // Dropping the node delivers too, and warns if it cannot, since no caller would hear.
            (node, _) => {
                drop(node);
                Err(Error::Closed)
            }
        };
        self.core.with(|State { engine, mail }| {
            engine.phase = Phase::Closed(result);
            mail.pipes.fail_all(&Error::Closed);
            mail.waiters.wake_all();
        });
    }
}

/// Wakes the driver thread through an eventfd.
struct Bell(OwnedFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // It fails only if the counter is full, and then it is readable anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}
