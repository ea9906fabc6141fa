//! What has arrived and is yet to be received.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::Delivery;
use super::arrivals::{Arrivals, Serial};
use super::departures::Departures;
use super::filter::Filter;
use super::landings::Landings;
use super::waiters::{WaitFor, Waiters};
use crate::config::CLOSE_TIMEOUT;
use crate::help::{Help, show};
use crate::{Error, HELP, Message, Node, Peer, Result};

pub(super) struct Inbox {
    queue: Arrivals<Delivery>,
    /// The kinds of filter that have been used. Only those are indexed.
    kinds: u8,
    index: BTreeSet<(Filter, Serial)>,
    /// The `Joined` deliveries that are in the queue.
    joined: HashMap<Peer, Serial>,
    pub(super) landings: Landings,
    /// The `Dropped` and `Refused` deliveries that have yet to be counted against their peers'
    /// limits.
    uncounted: Vec<(Peer, usize)>,
    /// The peers that have ended since the last [`Inbox::follow_up`].
    ended: Vec<Peer>,
    departures: Departures,
    help: Help,
}

impl Inbox {
    pub(super) fn new(node: &Node) -> Self {
        Self {
            queue: Arrivals::new(),
            kinds: 0,
            index: BTreeSet::new(),
            joined: HashMap::new(),
            landings: Landings::default(),
            uncounted: Vec::new(),
            ended: Vec::new(),
            departures: Departures::new(node.params().get(&CLOSE_TIMEOUT)),
            help: node.help().clone(),
        }
    }

    #[inline(always)]
    pub(super) fn push_message(&mut self, message: Message<'_>, waiters: &mut Waiters) {
        if !message.header().is_empty() || !message.is_lent() {
            return self.push_landed(message, waiters);
        }
        message.hold();
        let delivery = Delivery::Message {
            peer: message.peer(),
            tag: message.tag(),
            header: Vec::new(),
            data: message.data().to_vec(),
        };
        self.push(delivery, waiters);
    }

    fn push_landed(&mut self, message: Message<'_>, waiters: &mut Waiters) {
        let (peer, tag, header) = (message.peer(), message.tag(), message.header().to_vec());
        message.hold_with(header.len());
        let buffer = message.into_buffer();
        let delivery = match self.landings.finish(&buffer) {
            true => Delivery::Landed {
                peer,
                tag,
                header,
                buffer,
            },
            false => Delivery::Message {
                peer,
                tag,
                header,
                data: buffer.into_vec(),
            },
        };
        self.push(delivery, waiters);
    }

    pub(super) fn push_news(&mut self, delivery: Delivery, waiters: &mut Waiters) {
        let held = delivery.held_len().map(|len| (delivery.peer(), len));
        self.uncounted.extend(held);
        if let Delivery::Joined { peer, .. } = delivery {
            self.joined.insert(peer, self.queue.next_serial());
        }
        self.push(delivery, waiters);
    }

    /// The delivery is looked at only where it has come to rest, since moving it costs more than
    /// all else that a short message does.
    #[inline(always)]
    fn push(&mut self, delivery: Delivery, waiters: &mut Waiters) {
        let serial = self.queue.next_serial();
        self.queue.push(delivery);
        if self.is_indexed() {
            self.add_to_index(serial, waiters);
        }
        waiters.wake_one(WaitFor::Inbox(Filter::Any));
    }

    fn add_to_index(&mut self, serial: Serial, waiters: &mut Waiters) {
        let passing = (self.queue.get(serial)).map(|it| Filter::passing(it, self.kinds));
        for filter in passing.into_iter().flatten() {
            self.index.insert((filter, serial));
            waiters.wake_one(WaitFor::Inbox(filter));
        }
    }

    /// Takes the oldest delivery that passes, after `release` has given back its credit.
    #[inline(always)]
    pub(super) fn pop(
        &mut self,
        filter: Filter,
        release: impl FnOnce(Peer, usize),
        into: &mut Result<Delivery>,
    ) -> Option<()> {
        self.use_kind(filter.kind());
        let serial = match filter {
            Filter::Any => self.queue.first()?,
            _ => self.passing(filter).next()?,
        };
        let delivery = self.queue.get(serial)?;
        let (peer, is_message) = (delivery.peer(), delivery.tag().is_some());
        delivery.held_len().inspect(|&len| release(peer, len));
        if is_message && self.has_departed() && self.departures.note_taken(peer) {
            self.keep_departure(peer);
        }
        *into = Ok(self.remove(serial)?);
        Some(())
    }

    /// Whether departed clients have left messages that nobody has taken.
    #[inline]
    pub(super) fn has_departed(&self) -> bool {
        self.departures.clients() > 0
    }

    /// Tells the node how many departed clients still count against its services' limits.
    pub(super) fn report_departed(&self, node: &mut Node) {
        let oldest = self.departures.oldest().filter(|_| !self.takes_all());
        node.set_departed_clients(self.departures.clients(), oldest.map(|it| it.0));
    }

    /// Whether the program receives without a filter, and so gets to every delivery in the end.
    fn takes_all(&self) -> bool {
        self.kinds & Filter::Any.kind() != 0
    }

    pub(super) fn note_end(&mut self, peer: Peer) {
        self.landings.forget(peer);
        self.ended.push(peer);
    }

    /// Call it between a `progress` and the next [`Inbox::pop`].
    #[inline]
    pub(super) fn follow_up(&mut self, node: &mut Node) {
        for (peer, len) in self.uncounted.drain(..) {
            node.hold(peer, len);
        }
        let is_displaced = self.has_departed() && node.take_displacement();
        if is_displaced {
            self.discard_oldest_client();
        }
        if is_displaced || !self.ended.is_empty() {
            for peer in std::mem::take(&mut self.ended) {
                self.note_departure(peer);
            }
            self.report_departed(node);
        }
    }

    fn note_departure(&mut self, peer: Peer) {
        match peer.is_client().then(|| self.count_messages(peer)) {
            None | Some(0) => self.keep_departure(peer),
            Some(count) => self.departures.add_client(peer, count),
        }
    }

    fn count_messages(&mut self, peer: Peer) -> usize {
        let about = self.about(peer);
        (about.iter().filter_map(|&it| self.queue.get(it)?.tag())).count()
    }

    fn keep_departure(&mut self, peer: Peer) {
        if !self.takes_all()
            && let Some(oldest) = self.departures.keep_departure(peer)
        {
            for serial in self.about(oldest) {
                if self.queue.get(serial).is_some_and(|it| it.tag().is_none()) {
                    self.remove(serial);
                }
            }
        }
    }

    /// Drops the deliveries of the oldest departed client, if its grace has ended. It may not have:
    /// the client that was displaced may have been received meanwhile.
    fn discard_oldest_client(&mut self) {
        let Some((_, peer)) = self.departures.oldest().filter(|it| it.0 <= Instant::now()) else {
            return;
        };
        let dropped = self
            .about(peer)
            .into_iter()
            .filter_map(|it| self.remove(it));
        let messages = dropped.filter(|it| it.tag().is_some()).count();
        self.departures.remove_client(peer);
        let waited = format!("{:?}", self.departures.grace);
        show!(
            &self.help,
            HELP,
            "a departed client's messages were never taken",
            peer,
            messages,
            waited
        );
    }

    fn about(&mut self, peer: Peer) -> Vec<Serial> {
        let filter = Filter::Peer(peer, None);
        self.use_kind(filter.kind());
        (self.passing(filter).chain(self.joined.get(&peer).copied())).collect()
    }

    fn passing(&self, filter: Filter) -> impl Iterator<Item = Serial> {
        let entries = self.index.range((filter, 0)..=(filter, Serial::MAX));
        entries.map(|entry| entry.1)
    }

    #[inline(always)]
    fn remove(&mut self, serial: Serial) -> Option<Delivery> {
        let delivery = self.queue.get(serial)?;
        if self.is_indexed() {
            for filter in Filter::passing(delivery, self.kinds) {
                self.index.remove(&(filter, serial));
            }
        }
        if let Delivery::Joined { peer, .. } = delivery {
            self.joined.remove(peer);
        }
        self.queue.remove(serial)
    }

    #[inline]
    fn is_indexed(&self) -> bool {
        self.kinds > Filter::Any.kind()
    }

    #[inline]
    fn use_kind(&mut self, kind: u8) {
        if self.kinds & kind == 0 {
            self.kinds |= kind;
            for (serial, delivery) in self.queue.iter() {
                (self.index).extend(Filter::passing(delivery, kind).map(|it| (it, serial)));
            }
        }
    }
}

/// Warns of unreceived messages. Their senders count them as delivered, so only this side can
/// report the loss.
impl Drop for Inbox {
    fn drop(&mut self) {
        let is_message = |delivery: &&Delivery| {
            matches!(delivery, Delivery::Message { .. } | Delivery::Landed { .. })
        };
        let mut unreceived = self
            .queue
            .iter()
            .map(|it| it.1)
            .filter(is_message)
            .map(Delivery::peer);
        if let Some(peer) = unreceived.next() {
            let messages = 1 + unreceived.count() as u64;
            let error = Error::Unreceived { peer, messages };
            show!(
                &self.help,
                HELP,
                "node dropped with undelivered messages",
                error
            );
        }
    }
}
