//! What has happened in the job, kept apart from any node, and which errors that accounts for.

use std::collections::{BTreeMap, BTreeSet};

use btl::transport::Clock;
use btl::{Address, Error, RegionKey};

use super::streams::{Contents, Streams};

/// What a member publishes.
pub struct Card {
    pub address: Address,
    pub key: RegionKey,
}

/// What a run did. `trace` digests the order of all its events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub seeds: u64,
    pub events: u64,
    pub messages: u64,
    pub operations: u64,
    pub mishaps: u64,
    pub peers_lost: u64,
    pub adds_refused: u64,
    pub early_closes: u64,
    pub full_inboxes: u64,
    pub unpolled_sends: u64,
    pub resized_lower: u64,
    pub trace: u64,
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        Self {
            seeds: self.seeds + other.seeds,
            events: self.events + other.events,
            messages: self.messages + other.messages,
            operations: self.operations + other.operations,
            mishaps: self.mishaps + other.mishaps,
            peers_lost: self.peers_lost + other.peers_lost,
            adds_refused: self.adds_refused + other.adds_refused,
            early_closes: self.early_closes + other.early_closes,
            full_inboxes: self.full_inboxes + other.full_inboxes,
            unpolled_sends: self.unpolled_sends + other.unpolled_sends,
            resized_lower: self.resized_lower + other.resized_lower,
            trace: self.trace ^ other.trace,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Fate {
    Running,
    Closed,
    Dead,
}

/// A member, and another.
type Pairs = BTreeSet<(usize, usize)>;

pub struct Model {
    pub clock: Clock,
    pub cards: Vec<Card>,
    pub fates: Vec<Fate>,
    pub streams: Streams,
    pub totals: Totals,
    /// Whether only some devices have atomics, so that a mix of the two kinds may be refused.
    mixed_atomics: bool,
    /// For each member's counter: additions that completed, and those that were started.
    pub additions: Vec<(u64, u64)>,
    /// The last put from one member to another, if it has succeeded.
    pub writes: BTreeMap<(usize, usize), Contents>,
    /// Members, each with another that it could not add in the end.
    ignored: Pairs,
    /// Members, each with another that it has deleted.
    deletions: Pairs,
    /// Pairs, lower rank first, that a mishap may have touched.
    afflicted: Pairs,
    /// Pairs, lower rank first, of which one has given up waiting for the other.
    timed_out: Pairs,
    /// The member and previous value of every addition that completed.
    previous_values: BTreeSet<(usize, u64)>,
}

fn pair(a: usize, b: usize) -> (usize, usize) {
    (a.min(b), a.max(b))
}

impl Model {
    pub fn new(clock: Clock, cards: Vec<Card>, mixed_atomics: bool) -> Self {
        Self {
            additions: vec![(0, 0); cards.len()],
            fates: vec![Fate::Running; cards.len()],
            clock,
            cards,
            mixed_atomics,
            streams: Streams::default(),
            totals: Totals::default(),
            previous_values: BTreeSet::new(),
            writes: BTreeMap::new(),
            ignored: Pairs::new(),
            deletions: Pairs::new(),
            afflicted: Pairs::new(),
            timed_out: Pairs::new(),
        }
    }

    pub fn note(&mut self, rank: usize, detail: usize) {
        self.totals.events += 1;
        self.totals.trace =
            (self.totals.trace ^ (detail * 8 + rank) as u64).wrapping_mul(0x100_0000_01b3);
    }

    pub fn afflict(&mut self, rank: usize) {
        (0..self.cards.len()).for_each(|other| self.afflict_pair(rank, other));
    }

    pub fn afflict_pair(&mut self, a: usize, b: usize) {
        self.afflicted.insert(pair(a, b));
    }

    pub fn is_afflicted(&self, a: usize, b: usize) -> bool {
        self.afflicted.contains(&pair(a, b))
    }

    pub fn ignore(&mut self, member: usize, other: usize) {
        self.ignored.insert((member, other));
    }

    pub fn will_never_add(&self, member: usize, other: usize) -> bool {
        self.ignored.contains(&(member, other))
    }

    /// Whether a member has opened so many handles across a mishap that it should stop. Over a
    /// cut link, two that add each other again on every loss would go on for ever.
    pub fn has_tried_enough(&self, member: usize, other: usize) -> bool {
        self.is_afflicted(member, other) && self.streams.count(member, other) > 200
    }

    pub fn note_deletion(&mut self, member: usize, other: usize) {
        self.deletions.insert((member, other));
    }

    pub fn has_deleted(&self, member: usize, other: usize) -> bool {
        self.deletions.contains(&(member, other))
    }

    pub fn note_timeout(&mut self, a: usize, b: usize) {
        self.timed_out.insert(pair(a, b));
    }

    /// Checks that something has happened that causes this very error of `member` about `other`.
    #[track_caller]
    pub fn account_for(&mut self, member: usize, other: usize, error: &Error) {
        let is_afflicted = self.is_afflicted(member, other);
        let has_timed_out = self.timed_out.contains(&pair(member, other));
        let expected = match error {
            Error::MixedAtomics { .. } => self.mixed_atomics,
            Error::PeerLeft { .. } | Error::Undelivered { .. } => self.has_deleted(other, member),
            Error::Cancelled { .. } | Error::CloseTimeout { .. } => self.has_deleted(member, other),
            Error::PeerLost { .. } => is_afflicted || has_timed_out,
            Error::Unreachable { .. } => {
                is_afflicted || has_timed_out || self.fates[other] == Fate::Closed
            }
            _ => is_afflicted,
        };
        assert!(expected, "{member} about {other}: {error}");
    }

    pub fn added_to(&mut self, owner: usize, previous: u64) {
        assert!(
            self.previous_values.insert((owner, previous)),
            "two additions saw {previous}"
        );
        self.additions[owner].0 += 1;
    }
}
