//! What the handles and the driver share, and the one lock around it.
//!
//! No wake-up is lost because of two rules. A waiter looks and takes its seat under one hold of
//! the lock. And the driver sleeps only after arming the node, so whoever touches the node while
//! it sleeps, which undoes the arming, wakes it.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::inbox::{Delivery, Inbox};
use super::panics::PanicWatch;
use super::pipe::MAX_SEGMENT;
use super::pipes::Pipes;
use super::waiters::{Interest, Seat, Waiters};
use crate::config::{ALLOCATION_LIMIT, STREAM_WINDOW};
use crate::process::Process;
use crate::{Completion, Error, Event, Node, OpId, Peer, Result};

#[derive(Clone)]
pub(super) struct Core(Arc<Mutex<State>>, Process);

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) mail: Mail,
}

/// The node, and the driver's hold on it.
pub(super) struct Engine {
    /// Taken by the driver when it stops.
    pub(super) node: Option<Node>,
    pub(super) phase: Phase,
    /// Set while the driver sleeps.
    pub(super) driver: Option<Waker>,
    disturbed: bool,
    /// Whether a panic has dropped a handle or a stream.
    pub(super) has_seen_panic: bool,
    /// `Some` in an async node.
    pub(super) panic_watch: Option<PanicWatch>,
}

/// How the deletion of a peer has ended, once it has.
pub(super) type Outcome = Arc<OnceLock<Result<()>>>;

#[derive(Clone, Debug)]
pub(super) enum Phase {
    Running,
    /// A handle called `close`, and wants to know how the deletion of each peer goes.
    Closing(Vec<Outcome>),
    /// The handles, or the driver's runtime, are gone.
    Dropped,
    Closed(Result<()>),
}

/// Where the node's events go.
pub(super) struct Mail {
    pub(super) inbox: Inbox,
    pub(super) pipes: Pipes,
    pub(super) waiters: Waiters,
    /// The caller holds the other reference, so one that is cancelled leaves nothing behind.
    pub(super) operations: HashMap<OpId, Arc<Mutex<Option<Completion>>>>,
    pub(super) deletions: HashMap<Peer, Outcome>,
    /// How often the node was woken, and how many of those times have ended a call.
    pub(super) wakes: u64,
    pub(super) wakes_taken: u64,
    allocation_limit: usize,
}

impl Core {
    pub(super) fn new(mut node: Node, panic_watch: Option<PanicWatch>) -> Self {
        let mut mail = Mail {
            inbox: Inbox::new(node.help().clone()),
            pipes: Pipes::new(node.params().get(&STREAM_WINDOW)),
            waiters: Waiters::default(),
            operations: HashMap::new(),
            deletions: HashMap::new(),
            wakes: 0,
            wakes_taken: 0,
            allocation_limit: node.params().get(&ALLOCATION_LIMIT),
        };
        node.claim_streams(|peer, segment| mail.pipes.on_segment(peer, segment, &mut mail.waiters));
        let engine = Engine {
            node: Some(node),
            phase: Phase::Running,
            driver: None,
            disturbed: false,
            has_seen_panic: false,
            panic_watch,
        };
        Self(
            Arc::new(Mutex::new(State { engine, mail })),
            Process::current(),
        )
    }

    /// It fails in a forked child, which has no driver and may have inherited the lock while the
    /// driver held it.
    pub(super) fn checked(&self) -> Result<&Self> {
        self.1.check().map(|()| self)
    }

    /// Runs `action` under the lock, then wakes those whom it concerns.
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        self.run(action, |guard| drop(guard))
    }

    /// [`Core::with`] for the driver, which would otherwise retake the lock before anyone else can.
    pub(super) fn with_fairness<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        self.run(action, |guard| MutexGuard::unlock_fair(guard))
    }

    fn run<R>(&self, action: impl FnOnce(&mut State) -> R, unlock: fn(MutexGuard<'_, State>)) -> R {
        let mut state = self.0.lock();
        let result = action(&mut state);
        let disturbed = std::mem::take(&mut state.engine.disturbed);
        let driver = state.engine.driver.take_if(|_| disturbed);
        let due = std::mem::take(&mut state.mail.waiters.due);
        unlock(state);
        driver.into_iter().chain(due).for_each(Waker::wake);
        result
    }
}

impl Engine {
    pub(super) fn node(&mut self) -> Result<&mut Node> {
        match self.phase {
            Phase::Running => self.node_while_closing(),
            _ => Err(Error::Closed),
        }
    }

    /// The node, also if `close` is under way.
    pub(super) fn node_while_closing(&mut self) -> Result<&mut Node> {
        self.disturb();
        self.node.as_mut().ok_or(Error::Closed)
    }

    /// Gives back a delivery's credit. Most such calls leave the driver asleep.
    pub(super) fn release(&mut self, peer: Peer, len: usize) {
        self.disturbed |= self.node.as_mut().is_some_and(|it| it.release(peer, len));
    }

    /// The node, if it is to end with no goodbye.
    pub(super) fn take_if_failed(&mut self) -> Option<Node> {
        let has_fired = self.panic_watch.as_ref().is_some_and(PanicWatch::has_fired);
        let has_failed = (self.has_seen_panic || has_fired) && matches!(self.phase, Phase::Dropped);
        self.node.take_if(|_| has_failed)
    }

    /// Has the driver take a turn.
    pub(super) fn disturb(&mut self) {
        self.disturbed = true;
    }

    /// Has the driver stop, unless it is stopping already.
    pub(super) fn stop(&mut self, phase: Phase) {
        if matches!(self.phase, Phase::Running) {
            self.phase = phase;
            self.disturb();
        }
    }
}

impl State {
    /// Starts closing. If that is under way, `timeout` may bring its end forward.
    pub(super) fn begin_close(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let Ok(node) = self.engine.node_while_closing() {
            let peers: Vec<_> = node.peers().collect();
            let outcomes = self.mail.begin_del_procs(node, &peers, timeout)?;
            self.engine.stop(Phase::Closing(outcomes));
        }
        Ok(())
    }

    /// `found`, or an error if it never will be.
    pub(super) fn unless_closed<T>(&self, found: Option<T>) -> Poll<Result<T>> {
        match (found, &self.engine.phase) {
            (Some(found), _) => Poll::Ready(Ok(found)),
            (None, Phase::Closed(_)) => Poll::Ready(Err(Error::Closed)),
            (None, _) => Poll::Pending,
        }
    }
}

impl Mail {
    /// [`Node::begin_del_procs`], with a place for each peer's outcome.
    ///
    /// A goodbye would end a stream whose reset has found no room as if all were well, so such a
    /// peer is aborted.
    pub(super) fn begin_del_procs(
        &mut self,
        node: &mut Node,
        peers: &[Peer],
        timeout: Option<Duration>,
    ) -> Result<Vec<Outcome>> {
        self.pipes.announce(node);
        node.begin_del_procs_within(peers, timeout)?;
        for peer in self
            .pipes
            .with_untold_resets()
            .filter(|it| peers.contains(it))
        {
            // It is stale if it had several.
            let _ = node.abort(peer);
        }
        let outcomes = peers.iter().map(|&peer| {
            self.waiters.wake(Interest::Room(peer));
            Arc::clone(self.deletions.entry(peer).or_default())
        });
        Ok(outcomes.collect())
    }

    pub(super) fn sort(&mut self, event: Event<'_>) {
        let Self {
            inbox,
            pipes,
            waiters,
            ..
        } = self;
        let delivery = match event {
            Event::Message(message) if message.tag().is_reserved() => {
                return pipes.on_segment(message.peer(), message.data(), waiters);
            }
            Event::Message(message) => {
                inbox.push_message(message);
                return waiters.wake(Interest::Inbox);
            }
            // The window bounds a stream's memory, so the limit on messages must not break it.
            Event::Incoming(segment)
                if segment.tag().is_reserved()
                    && (self.allocation_limit + 1..=MAX_SEGMENT).contains(&segment.len()) =>
            {
                let buffer = Vec::with_capacity(segment.len());
                return segment.land_in(buffer);
            }
            Event::Incoming(segment) if segment.tag().is_reserved() => return,
            Event::Incoming(incoming) => return inbox.find_room(incoming),
            Event::Woken => {
                self.wakes += 1;
                return waiters.wake(Interest::Woken);
            }
            Event::Writable(peer) => return waiters.wake(Interest::Room(peer)),
            Event::Completed(completion) => {
                pipes.on_completion(&completion, waiters);
                if let Some(slot) = self.operations.remove(&completion.id) {
                    waiters.wake(Interest::Completed(completion.id));
                    *slot.lock() = Some(completion);
                }
                return;
            }
            Event::Deleted { peer, result } => {
                let error = result
                    .clone()
                    .err()
                    .filter(|it| matches!(it, Error::Aborted { .. }));
                inbox.forget(peer);
                pipes.forget(peer, &error.unwrap_or(Error::Cancelled { peer }), waiters);
                if let Some(slot) = self.deletions.remove(&peer) {
                    waiters.wake(Interest::Deleted(peer));
                    slot.get_or_init(|| result);
                }
                return;
            }
            Event::Dropped {
                peer, tag, error, ..
            } if tag.is_reserved() => {
                // Wrapped, so that a reader cannot take it for an orderly end.
                return pipes.fail(
                    peer,
                    &Error::Transfer {
                        peer,
                        cause: error.into(),
                    },
                    waiters,
                );
            }
            Event::Dropped {
                peer,
                tag,
                error,
                buffer,
                ..
            } => {
                buffer
                    .into_iter()
                    .for_each(|buffer| inbox.take_back(buffer));
                Delivery::Dropped { peer, tag, error }
            }
            Event::Refused { peer, tag, error } => Delivery::Refused { peer, tag, error },
            Event::Undelivered { peer, messages } => Delivery::Undelivered { peer, messages },
            Event::Left(peer) => {
                inbox.forget(peer);
                pipes.forget(peer, &Error::PeerLeft { peer }, waiters);
                Delivery::Left(peer)
            }
            Event::Lost { peer, error } => {
                inbox.forget(peer);
                pipes.forget(peer, &error, waiters);
                Delivery::Lost { peer, error }
            }
        };
        inbox.push_news(delivery);
        waiters.wake(Interest::Inbox);
    }
}

/// One caller's wait for one thing. Dropping it gives up its seat.
pub(super) struct Wait {
    core: Core,
    interest: Interest,
    seat: Option<Seat>,
}

impl Wait {
    pub(super) fn new(core: &Core, interest: Interest) -> Self {
        Self {
            core: core.clone(),
            interest,
            seat: None,
        }
    }

    /// Tries `attempt`, and if that is pending has the task woken when it is worth another try.
    pub(super) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        attempt: impl FnOnce(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        let (outcome, _old_waker) = self.core.with(|state| {
            let outcome = attempt(state);
            let waiters = &mut state.mail.waiters;
            let old_waker = if outcome.is_pending() {
                let seat = *self.seat.get_or_insert_with(|| waiters.new_seat());
                waiters.seat(self.interest, seat, cx.waker())
            } else {
                self.seat
                    .take()
                    .and_then(|seat| waiters.unseat(self.interest, seat))
            };
            (outcome, old_waker)
        });
        outcome
    }

    pub(super) async fn until<T>(mut self, mut attempt: impl FnMut(&mut State) -> Poll<T>) -> T {
        std::future::poll_fn(|cx| self.poll(cx, &mut attempt)).await
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let (Some(seat), Ok(core)) = (self.seat, self.core.checked()) {
            let _waker = core.with(|state| state.mail.waiters.unseat(self.interest, seat));
        }
    }
}
