//! A scope's account of its transfers, and the matching of messages to its receives.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::unstarted::{Start, Unstarted};
use crate::copy::copy_incoming;
use crate::node::send::time_to_copy;
use crate::node::wait::Deadline;
use crate::node::{Event, Incoming, Message, Node};
use crate::protocol::{Choice, Engine};
use crate::{Buffer, Error, OpId, Peer, Result, Tag};

/// A message that a [`Scope`](super::Scope) has received.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// How much of the receive's buffer it has filled.
    pub len: usize,
    /// The header that it was sent with, or nothing.
    pub header: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Transfers {
    unstarted: Unstarted,
    started: BTreeMap<OpId, Peer>,
    /// The receives that have no message yet, oldest first. No queue is empty.
    posted: BTreeMap<(Peer, Tag), VecDeque<Receive>>,
    /// For each peer, the places in `received` of the receives whose messages are landing, in
    /// order. No queue is empty.
    landing: BTreeMap<Peer, VecDeque<usize>>,
    pub(super) received: Vec<Received>,
    /// The first failure.
    pub(super) error: Option<Error>,
    /// Why the scope waits no more.
    pub(super) interruption: Option<Error>,
    /// Whether to check that the message of each posted receive can still come.
    needs_review: bool,
    /// The peers whose next message has come too early, and is left with them for now.
    postponed: Vec<Peer>,
    /// Until when. After that, early messages land in the layer's memory.
    postponement: Option<Deadline>,
}

struct Receive {
    place: usize,
    buffer: Buffer,
}

impl Transfers {
    /// After a failure it starts nothing more.
    pub(super) fn start(
        &mut self,
        node: &mut Node,
        peer: Peer,
        buffer: Buffer,
        start: impl Start,
    ) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)?;
        let started = self.unstarted.offer(node, peer, buffer, start)?;
        self.started.extend(started.map(|id| (id, peer)));
        Ok(())
    }

    pub(super) fn start_waiting(&mut self, node: &mut Node) {
        let retried = self
            .unstarted
            .retry(node, |id, peer| self.started.extend([(id, peer)]));
        retried.unwrap_or_else(|error| self.fail(error));
    }

    pub(super) fn post(&mut self, peer: Peer, tag: Tag, buffer: Buffer) {
        let place = self.received.len();
        self.received.push(Received::default());
        if self.error.is_none() {
            let receives = self.posted.entry((peer, tag)).or_default();
            receives.push_back(Receive { place, buffer });
            self.needs_review = true;
        }
    }

    pub(super) fn are_over(&self) -> bool {
        self.started.is_empty()
            && self.unstarted.is_empty()
            && self.posted.is_empty()
            && self.landing.is_empty()
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.posted.clear();
        self.unstarted.clear();
    }

    pub(super) fn interrupt(&mut self, error: Error) {
        self.interruption.get_or_insert(error.clone());
        self.fail(error);
    }

    /// Drops the transfers that have not begun, and gives the peers of the others.
    pub(super) fn give_up(&mut self) -> Vec<Peer> {
        self.posted.clear();
        self.unstarted.clear();
        let peers = self.started.values().chain(self.landing.keys());
        peers.copied().collect()
    }

    /// Takes in an event, and returns it unless it was the scope's. No borrowed buffer gets past.
    pub(super) fn claim<'a>(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        let unclaimed = self.sort(event);
        self.needs_review |= unclaimed.is_some();
        unclaimed
    }

    fn sort<'a>(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        match event {
            Event::Message(message) => return self.claim_message(message).map(Event::Message),
            Event::Incoming(incoming) => return self.claim_incoming(incoming).map(Event::Incoming),
            Event::Completed(completion) if self.started.remove(&completion.id).is_some() => {
                completion.result.unwrap_or_else(|error| self.fail(error));
            }
            Event::Dropped {
                peer,
                error,
                buffer: Some(buffer),
                ..
            } if buffer.is_borrowed() => {
                pop(&mut self.landing, peer, 0);
                self.fail(error);
            }
            // The transport has dropped the landing, where it might have handed it back.
            Event::Dropped {
                peer,
                ref error,
                withheld: true,
                ..
            } if self.landing.remove(&peer).is_some() => self.fail(error.clone()),
            Event::Dropped {
                peer,
                tag,
                error,
                buffer: None,
                ..
            } if self.posted.contains_key(&(peer, tag)) => self.fail(error),
            event => return Some(event),
        }
        None
    }

    fn claim_message<'a>(&mut self, message: Message<'a>) -> Option<Message<'a>> {
        let (peer, data) = (message.peer(), message.data());
        let place = if message.is_borrowed() {
            pop(&mut self.landing, peer, 0)?
        } else if let Some(mut receive) = self.take_receive((peer, message.tag()), 0, data.len()) {
            copy_incoming(&mut receive.buffer[..data.len()], data);
            receive.place
        } else {
            return Some(message);
        };
        let (len, header) = (data.len(), message.header().to_vec());
        self.received[place] = Received { len, header };
        None
    }

    fn claim_incoming<'a>(&mut self, incoming: Incoming<'a>) -> Option<Incoming<'a>> {
        let (peer, tag, earlier) = (incoming.peer(), incoming.tag(), incoming.unclaimed());
        let Some(receive) = self.take_receive((peer, tag), earlier, incoming.len()) else {
            return Some(incoming);
        };
        self.landing
            .entry(peer)
            .or_default()
            .push_back(receive.place);
        incoming.land_in(receive.buffer);
        None
    }

    /// The receive for a message of `len` bytes, leaving `earlier` for the messages before it.
    fn take_receive(
        &mut self,
        (peer, tag): (Peer, Tag),
        earlier: usize,
        len: usize,
    ) -> Option<Receive> {
        let receive = pop(&mut self.posted, (peer, tag), earlier)?;
        if receive.buffer.len() < len {
            self.fail(Error::BufferTooSmall {
                peer,
                len: len as u64,
                capacity: receive.buffer.len() as u64,
            });
            return None;
        }
        Some(receive)
    }

    /// Returns an event that is to be kept.
    ///
    /// A long message that nobody receives yet stays with its sender for about as long as keeping
    /// a copy would take. It may not stay for ever, since this scope may be waiting for that sender.
    pub(super) fn postpone<'a>(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        match event {
            Event::Incoming(incoming) if !self.awaits(incoming.peer()) => {
                let new_deadline = || Deadline::after(Some(time_to_copy(incoming.len())));
                if self
                    .postponement
                    .get_or_insert_with(new_deadline)
                    .check()
                    .is_err()
                {
                    return Some(Event::Incoming(incoming));
                }
                self.postponed.push(incoming.peer());
                *incoming.choice = Choice::Later;
            }
            event => return Some(event),
        }
        None
    }

    fn awaits(&self, peer: Peer) -> bool {
        let mut later = self.posted.range((peer, Tag::new(0))..);
        later.next().is_some_and(|((sender, _), _)| *sender == peer)
    }

    pub(super) fn postponement_left(&self) -> Option<Duration> {
        self.postponement
            .as_ref()
            .filter(|_| !self.postponed.is_empty())?
            .left()
    }

    pub(super) fn end_postponement(&mut self, engine: &mut Engine) {
        self.postponed
            .drain(..)
            .for_each(|peer| engine.ask_again(peer));
    }

    /// After a pass of the node: fails if a message that is waited for can no longer come.
    pub(super) fn review(&mut self, engine: &mut Engine) {
        if self.postponement_left() == Some(Duration::ZERO) {
            self.end_postponement(engine);
        }
        if std::mem::take(&mut self.needs_review) {
            let checked = self.posted.keys().try_for_each(|&(peer, _)| {
                engine.check_not_ended(peer)?;
                engine
                    .make_room(peer)
                    .then_some(())
                    .ok_or(Error::InboxFull { peer })
            });
            checked.unwrap_or_else(|error| self.fail(error));
        }
    }
}

/// Takes the item at `at` from a queue, and the queue from the map if that empties it.
fn pop<K: Ord, T>(queues: &mut BTreeMap<K, VecDeque<T>>, key: K, at: usize) -> Option<T> {
    let queue = queues.get_mut(&key)?;
    let item = queue.remove(at);
    if queue.is_empty() {
        queues.remove(&key);
    }
    item
}
