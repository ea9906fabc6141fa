//! Where a shared node's events go, and whom they wake.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::Delivery;
use super::inbox::Inbox;
use super::node_state::Outcome;
use super::pipe::Reader;
use super::pipes::Pipes;
use super::waiters::{Queue, WaitFor, Waiters};
use crate::config::STREAM_WINDOW;
use crate::{Completion, Error, Event, Node, OpId, Peer, Result};

pub(super) struct Dispatcher {
    pub(super) inbox: Inbox,
    pub(super) pipes: Pipes,
    pub(super) waiters: Waiters,
    /// The operations that a caller waits for, each with its completion once that has come.
    pub(super) operations: HashMap<OpId, Option<Completion>>,
    /// The completions that nobody waits for any more. Their memory's owner may run any code when
    /// it is dropped, so that is done outside the lock.
    pub(super) unclaimed: Vec<Completion>,
    deletions: HashMap<Peer, Outcome>,
    pub(super) wakes: Arc<Wakes>,
}

/// How often the node's waker was called, and how many of those times have ended a call.
#[derive(Default)]
pub(super) struct Wakes {
    count: AtomicU64,
    taken: AtomicU64,
}

impl Wakes {
    /// What to pass to [`Wakes::take_since`] for a call that starts now.
    #[inline]
    pub(super) fn taken(&self) -> u64 {
        self.taken.load(Ordering::Relaxed)
    }

    /// Whether there has been a wake-up that no call had taken at the start of this one.
    #[inline]
    pub(super) fn take_since(&self, taken: u64) -> bool {
        let count = self.count.load(Ordering::Relaxed);
        if count > taken {
            self.taken.fetch_max(count, Ordering::Relaxed);
        }
        count > taken
    }
}

impl Dispatcher {
    pub(super) fn new(node: &mut Node) -> Self {
        let mut dispatcher = Self {
            inbox: Inbox::new(node),
            pipes: Pipes::new(node.params().get(&STREAM_WINDOW)),
            waiters: Waiters::default(),
            operations: HashMap::new(),
            unclaimed: Vec::new(),
            deletions: HashMap::new(),
            wakes: Arc::default(),
        };
        node.claim_streams(|peer, tag, segment| {
            dispatcher
                .pipes
                .on_segment((peer, tag, segment), None, &mut dispatcher.waiters);
        });
        dispatcher
    }

    /// [`Node::begin_del_procs`], with a place for each peer's outcome.
    pub(super) fn begin_del_procs(
        &mut self,
        node: &mut Node,
        peers: &[Peer],
        timeout: Option<Duration>,
    ) -> Result<Vec<Outcome>> {
        node.begin_del_procs_within(peers, timeout)?;
        let outcomes = peers.iter().map(|&peer| {
            self.waiters.wake_for_end(peer);
            self.pipes.wake_writers(peer, &mut self.waiters);
            Arc::clone(self.deletions.entry(peer).or_default())
        });
        Ok(outcomes.collect())
    }

    /// Does what [`Dispatcher::sort`] could not without the node.
    #[inline]
    pub(super) fn follow_up(&mut self, node: &mut Node) {
        self.inbox.follow_up(node);
        self.pipes.follow_up(node);
    }

    #[inline(always)]
    pub(super) fn sort(&mut self, event: Event<'_>, mut reader: Option<&mut Reader<'_>>) {
        match event {
            Event::Message(message) if message.tag().is_reserved() => {
                let (data, room) = (message.data(), reader.as_ref().map_or(0, |it| it.room()));
                let segment = (message.peer(), message.tag(), data);
                (self.pipes).on_segment(segment, reader.as_deref_mut(), &mut self.waiters);
                // Stop polling unless this reader has room for another such frame, so that a later
                // read can copy the next one straight from the transport.
                let left = reader.map_or(0, |it| it.room());
                message.set_has_enough(left == room || left < data.len());
            }
            Event::Message(message) => self.inbox.push_message(message, &mut self.waiters),
            event => {
                if let Some(delivery) = self.sort_other(event) {
                    self.inbox.push_news(delivery, &mut self.waiters);
                }
            }
        }
    }

    /// Gives what goes to the inbox.
    fn sort_other(&mut self, event: Event<'_>) -> Option<Delivery> {
        let waiters = &mut self.waiters;
        match event {
            Event::Message(_) => unreachable!("`sort` takes those"),
            Event::Incoming(incoming) => self.inbox.landings.find_room(incoming),
            Event::Woken => {
                self.wakes.count.fetch_add(1, Ordering::Relaxed);
                waiters.wake_all();
            }
            Event::Writable(peer) => {
                waiters.wake_one(WaitFor::Room(peer, Queue::Messages));
                waiters.wake_one(WaitFor::Room(peer, Queue::OneSided));
                self.pipes.on_room(peer, waiters);
            }
            Event::Completed(completion) => {
                if let Some(slot) = self.operations.get_mut(&completion.id) {
                    waiters.wake(WaitFor::Completed(completion.id));
                    *slot = Some(completion);
                } else {
                    self.unclaimed.push(completion);
                }
            }
            Event::Deleted { peer, result } => {
                let aborted = result
                    .clone()
                    .err()
                    .filter(|it| matches!(it, Error::Aborted { .. }));
                self.end(peer, &aborted.unwrap_or(Error::Cancelled { peer }));
                if let Some(slot) = self.deletions.remove(&peer) {
                    self.waiters.wake(WaitFor::Deleted(peer));
                    slot.get_or_init(|| result);
                }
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
                    .for_each(|it| self.inbox.landings.take_back(it));
                return Some(Delivery::Dropped { peer, tag, error });
            }
            Event::Refused { peer, tag, error } => {
                return Some(Delivery::Refused { peer, tag, error });
            }
            Event::Undelivered { peer, messages } => {
                return Some(Delivery::Undelivered { peer, messages });
            }
            Event::Left(peer) => {
                self.end(peer, &Error::PeerLeft { peer });
                return Some(Delivery::Left(peer));
            }
            Event::Lost { peer, error } => {
                self.end(peer, &error);
                return Some(Delivery::Lost { peer, error });
            }
            Event::Joined { peer, newcomer } => return Some(Delivery::Joined { peer, newcomer }),
            Event::Admitted(peer) => return Some(Delivery::Admitted(peer)),
        }
        None
    }

    /// Ends everything that waits on a peer which has gone.
    fn end(&mut self, peer: Peer, error: &Error) {
        self.inbox.note_end(peer);
        self.pipes.forget(peer, error, &mut self.waiters);
        self.waiters.wake_for_end(peer);
    }
}
