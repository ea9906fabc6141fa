//! What has arrived and is yet to be received.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;

use super::Delivery;
use super::arrivals::{Arrivals, Serial};
use super::landings::Landings;
use super::waiters::{Interest, Waiters};
use crate::help::{Help, show};
use crate::{Error, HELP, Message, Node, Peer, Result, Tag};

/// For how many departed clients a node keeps `Joined`, `Left` and the like that nobody has taken,
/// unless the program receives everything.
const KEPT_DEPARTURES: usize = 1024;

/// Which deliveries a caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Filter {
    Any,
    Joined,
    Tag(Tag),
    /// All that is from or about the peer, but for its joining; or its messages with one tag.
    Peer(Peer, Option<Tag>),
}

impl Filter {
    /// All the filters that name the peer.
    pub(super) fn of_peer(peer: Peer) -> RangeInclusive<Self> {
        Self::Peer(peer, None)..=Self::Peer(peer, Some(Tag::new(u16::MAX)))
    }

    fn kind(self) -> u8 {
        match self {
            Self::Any => 1,
            Self::Joined => 2,
            Self::Tag(_) => 4,
            Self::Peer(_, None) => 8,
            Self::Peer(_, Some(_)) => 16,
        }
    }

    /// Those of the `kinds` that let the delivery pass, other than `Any`.
    #[inline]
    fn passing(delivery: &Delivery, kinds: u8) -> impl Iterator<Item = Self> + use<> {
        let (peer, tag) = (delivery.peer(), delivery.tag());
        let general = match delivery {
            Delivery::Joined { .. } => Self::Joined,
            _ => Self::Peer(peer, None),
        };
        let all = [
            Some(general),
            tag.map(Self::Tag),
            tag.map(|_| Self::Peer(peer, tag)),
        ];
        all.into_iter()
            .flatten()
            .filter(move |it| it.kind() & kinds != 0)
    }
}

pub(super) struct Inbox {
    queue: Arrivals<Delivery>,
    /// The kinds of filter that have been used. Only those are indexed.
    kinds: u8,
    index: BTreeSet<(Filter, Serial)>,
    /// The `Joined` deliveries that are in the queue.
    joined: HashMap<Peer, Serial>,
    pub(super) landings: Landings,
    /// The news that has yet to be counted against its peer's limit.
    uncounted: Vec<(Peer, usize)>,
    /// The peers that have ended since the last [`Inbox::follow_up`].
    ended: Vec<Peer>,
    /// The departed clients that have messages here, with the count of those.
    departed: HashMap<Peer, usize>,
    /// Those that may have left other deliveries, oldest first.
    departures: VecDeque<Peer>,
    help: Help,
}

impl Inbox {
    pub(super) fn new(help: Help) -> Self {
        Self {
            queue: Arrivals::new(),
            kinds: 0,
            index: BTreeSet::new(),
            joined: HashMap::new(),
            landings: Landings::default(),
            uncounted: Vec::new(),
            ended: Vec::new(),
            departed: HashMap::new(),
            departures: VecDeque::new(),
            help,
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
        waiters.wake_one(Interest::Inbox(Filter::Any));
    }

    fn add_to_index(&mut self, serial: Serial, waiters: &mut Waiters) {
        let passing = (self.queue.get(serial)).map(|it| Filter::passing(it, self.kinds));
        for filter in passing.into_iter().flatten() {
            self.index.insert((filter, serial));
            waiters.wake_one(Interest::Inbox(filter));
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
        if is_message && !self.departed.is_empty() {
            self.note_taken(peer);
        }
        *into = Ok(self.remove(serial)?);
        Some(())
    }

    /// How many departed clients have left messages that nobody has taken.
    pub(super) fn departed(&self) -> usize {
        self.departed.len()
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
        if !self.ended.is_empty() {
            for peer in std::mem::take(&mut self.ended) {
                if peer.is_client() {
                    self.note_departure(peer);
                }
            }
            node.set_departed_clients(self.departed());
        }
    }

    fn note_departure(&mut self, client: Peer) {
        let about = Filter::Peer(client, None);
        self.use_kind(about.kind());
        let messages = self
            .passing(about)
            .filter_map(|it| self.queue.get(it)?.tag());
        match messages.count() {
            0 => self.keep_departure(client),
            count => drop(self.departed.insert(client, count)),
        }
    }

    fn note_taken(&mut self, peer: Peer) {
        match self.departed.get_mut(&peer) {
            Some(1) => {
                self.departed.remove(&peer);
                self.keep_departure(peer);
            }
            Some(count) => *count -= 1,
            None => {}
        }
    }

    fn keep_departure(&mut self, client: Peer) {
        if self.kinds & Filter::Any.kind() == 0 {
            self.departures.push_back(client);
        }
        if self.departures.len() > KEPT_DEPARTURES
            && let Some(oldest) = self.departures.pop_front()
        {
            let news = self.passing(Filter::Peer(oldest, None));
            let news: Vec<_> = news.chain(self.joined.get(&oldest).copied()).collect();
            news.into_iter().for_each(|it| drop(self.remove(it)));
        }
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

/// The senders take these messages for delivered, so only this side can tell of their loss.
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
