//! The background driver: it stands in while no caller drives the node, and closes it in the end.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::duty::DriverStep;
use super::node_state::Phase;
use super::signal::{Signal, new_interrupt};
use super::state::{Core, State};
use crate::process::spawn;
use crate::transport::EventFd;
use crate::{Error, Node, Result};

/// The driver thread takes over once no caller has polled for this long.
const NAP: Duration = Duration::from_millis(1);

/// Dropping it closes the node, however the thread or task that holds it ends.
pub(super) struct Driver {
    pub(super) core: Core,
}

pub(super) fn is_readable(descriptor: &impl AsFd) -> bool {
    let watched = &mut [PollFd::new(descriptor, PollFlags::IN)];
    rustix::event::poll(watched, Some(&Timespec::default())) != Ok(0)
}

impl Driver {
    /// Takes a turn, after the one that answered `last`. `None` if the driver is to stop.
    ///
    /// `spin` says until when it is to poll, if it is not to sleep afterwards.
    pub(super) fn turn(
        &self,
        waker: &Waker,
        last: DriverStep,
        spin: impl FnOnce(&mut State) -> Option<Instant>,
    ) -> Option<DriverStep> {
        self.core.checked().ok()?.with(|state| {
            if last == DriverStep::Watch {
                state.node_state.note_sleep();
            }
            let until = spin(state);
            let (duty, mut node) = state.for_driving(&self.core, until);
            let turn = duty.turn(waker, until.is_none(), &mut node);
            (!state.node_state.is_over()).then_some(turn)
        })
    }

    pub(super) fn spawn_thread(self) -> Result<JoinHandle<()>> {
        let interrupt = new_interrupt()?;
        spawn("btl-driver", move || self.run(&interrupt))
            .map_err(|error| Error::system("start the driver thread", error))
    }

    /// The thread never spins, since the application may be computing on its core.
    fn run(self, interrupt: &Arc<EventFd>) {
        let signal = Arc::<Signal>::default();
        let (waker, mut last) = (Arc::clone(&signal).into(), DriverStep::Again);
        while let Some(turn) = self.turn(&waker, last, |_| None) {
            match turn {
                DriverStep::Again => self.core.give_way(),
                DriverStep::Nap => signal.park(Some(Instant::now() + NAP)),
                DriverStep::Park => signal.park(None),
                DriverStep::Watch => signal.watch(self.core.descriptor(), interrupt, None),
            }
            signal.take();
            last = turn;
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.core.checked().is_err() {
            return;
        }
        let (failed, node, phase) = self.core.with(
            |State {
                 node_state,
                 dispatcher,
                 ..
             }| {
                node_state.stop(Phase::Dropped);
                dispatcher.waiters.wake_all();
                (
                    node_state.take_if_failed(),
                    node_state.node.take(),
                    node_state.phase.clone(),
                )
            },
        );
        failed.into_iter().for_each(Node::abandon);
        let result = match (node, phase) {
            // Peers are left only if the driver's runtime has shut down.
            (Some(node), Phase::Closing(outcomes)) => {
                let rest = node
                    .close_with(|event| self.core.with(|state| state.dispatcher.sort(event, None)));
                let outcomes = outcomes.iter().filter_map(|it| it.get().cloned());
                outcomes.chain([rest]).collect()
            }
            // Dropping the node also delivers what is queued. It warns of a failure, since no
            // caller is there to get the error.
            (node, _) => {
                drop(node);
                Err(Error::Closed)
            }
        };
        self.core.with(
            |State {
                 node_state,
                 dispatcher,
                 ..
             }| {
                node_state.phase = Phase::Closed(result);
                dispatcher.pipes.fail_all(&Error::Closed);
                dispatcher.waiters.wake_all();
            },
        );
    }
}
