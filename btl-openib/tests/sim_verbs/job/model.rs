//! What the job's messages and operations must come to, kept apart from any node.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use btl::{Address, Error, RegionKey};

/// What a member publishes.
pub struct Card {
    pub address: Address,
    pub key: RegionKey,
}

/// What a run did. `trace` digests the order of all its events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub events: u64,
    pub messages: u64,
    pub operations: u64,
    pub mishaps: u64,
    pub peers_lost: u64,
    pub adds_refused: u64,
    pub resized_lower: u64,
    pub trace: u64,
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        Self {
            events: self.events + other.events,
            messages: self.messages + other.messages,
            operations: self.operations + other.operations,
            mishaps: self.mishaps + other.mishaps,
            peers_lost: self.peers_lost + other.peers_lost,
            adds_refused: self.adds_refused + other.adds_refused,
            resized_lower: self.resized_lower + other.resized_lower,
            trace: self.trace ^ other.trace,
        }
    }
}

/// The messages that one member sends another through one handle. Its number is their tag.
struct Stream {
    from: usize,
    to: usize,
    /// The length and pattern of each that has not arrived.
    due: VecDeque<(usize, u8)>,
    /// Whether the rest may never arrive.
    excused: bool,
}

pub struct Model {
    pub cards: Vec<Card>,
    pub totals: Totals,
    /// Whether only some devices have atomics, so that a mix of the two kinds may be refused.
    mixed_atomics: bool,
    /// For each member's counter: additions that completed, and those that were started.
    pub additions: Vec<(u64, u64)>,
    /// The length and pattern of the last put from one member to another.
    pub writes: BTreeMap<(usize, usize), (usize, u8)>,
    /// Writers and owners between which a put has failed.
    pub torn: BTreeSet<(usize, usize)>,
    /// Members, each with another that it could not add in the end.
    ignored: BTreeSet<(usize, usize)>,
    /// The member and previous value of every addition that completed.
    previous_values: BTreeSet<(usize, u64)>,
    streams: Vec<Stream>,
    latest: BTreeMap<(usize, usize), u16>,
    /// Pairs, lower rank first, that a mishap may have touched.
    afflicted: BTreeSet<(usize, usize)>,
    /// Pairs of which one has deleted the other, or could not add it.
    parted: BTreeSet<(usize, usize)>,
}

fn pair(a: usize, b: usize) -> (usize, usize) {
    (a.min(b), a.max(b))
}

pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len)
        .map(|index| (index ^ index >> 8) as u8 ^ seed)
        .collect()
}

impl Model {
    pub fn new(cards: Vec<Card>, mixed_atomics: bool) -> Self {
        Self {
            additions: vec![(0, 0); cards.len()],
            cards,
            mixed_atomics,
            totals: Totals::default(),
            previous_values: BTreeSet::new(),
            writes: BTreeMap::new(),
            torn: BTreeSet::new(),
            ignored: BTreeSet::new(),
            streams: Vec::new(),
            latest: BTreeMap::new(),
            afflicted: BTreeSet::new(),
            parted: BTreeSet::new(),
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
        self.afflict_pair(member, other);
    }

    /// Whether a member has opened so many handles across a mishap that it should stop. Over a
    /// cut link, two that add each other again on every loss would go on for ever.
    pub fn has_tried_enough(&self, member: usize, other: usize) -> bool {
        let opened = |stream: &&Stream| (stream.from, stream.to) == (member, other);
        self.is_afflicted(member, other) && self.streams.iter().filter(opened).count() > 200
    }

    pub fn will_never_add(&self, member: usize, other: usize) -> bool {
        self.ignored.contains(&(member, other))
    }

    pub fn was_whole(&self, writer: usize, owner: usize) -> bool {
        !self.torn.contains(&(writer, owner)) && !self.is_afflicted(writer, owner)
    }

    pub fn part(&mut self, a: usize, b: usize) {
        self.parted.insert(pair(a, b));
    }

    /// Whether nothing has happened that lets an operation between the two fail.
    pub fn is_undisturbed(&self, a: usize, b: usize) -> bool {
        !self.is_afflicted(a, b) && !self.parted.contains(&pair(a, b))
    }

    /// Checks that something has happened that accounts for an operation's failure.
    #[track_caller]
    pub fn account_for(&self, a: usize, b: usize, error: &Error) {
        let expected = match error {
            Error::MixedAtomics { .. } if self.mixed_atomics => true,
            Error::PeerLeft { .. } | Error::Cancelled { .. } | Error::Deleting { .. } => {
                !self.is_undisturbed(a, b)
            }
            Error::PeerLost { .. } | Error::Unreachable { .. } | Error::CloseTimeout { .. } => {
                !self.is_undisturbed(a, b)
            }
            _ => self.is_afflicted(a, b),
        };
        assert!(expected, "between {a} and {b}: {error}");
    }

    pub fn open_stream(&mut self, from: usize, to: usize) -> u16 {
        self.streams.push(Stream {
            from,
            to,
            due: VecDeque::new(),
            excused: false,
        });
        self.streams.len() as u16 - 1
    }

    /// The sender has been told that the peer is gone, or that not everything was delivered.
    pub fn excuse(&mut self, stream: u16) {
        self.streams[usize::from(stream)].excused = true;
    }

    /// The receiver has deleted the sender, and takes nothing more that was sent so far.
    pub fn stop_listening(&mut self, to: usize, from: usize) {
        let between = self
            .streams
            .iter_mut()
            .filter(|stream| (stream.from, stream.to) == (from, to));
        between.for_each(|stream| stream.excused = true);
    }

    pub fn sent(&mut self, stream: u16, len: usize, seed: u8) {
        self.streams[usize::from(stream)].due.push_back((len, seed));
    }

    /// Checks the next message of a stream. `None` stands for one that was reported dropped.
    pub fn arrived(&mut self, from: usize, to: usize, number: u16, data: Option<&[u8]>) {
        let stream = &mut self.streams[usize::from(number)];
        assert_eq!(
            (stream.from, stream.to),
            (from, to),
            "a message went astray"
        );
        let (len, seed) = stream.due.pop_front().expect("a message arrived twice");
        match data {
            Some(data) => assert!(
                data == pattern(len, seed),
                "{from} to {to}: {} bytes in place of {len}, or other ones",
                data.len()
            ),
            None => assert!(
                !self.is_undisturbed(from, to),
                "{from} to {to}: a message was dropped"
            ),
        }
        let latest = self.latest.insert((from, to), number);
        assert!(
            latest <= Some(number),
            "{from} to {to}: a message of an earlier connection came late"
        );
        self.totals.messages += u64::from(data.is_some());
    }

    pub fn added_to(&mut self, owner: usize, previous: u64) {
        assert!(
            self.previous_values.insert((owner, previous)),
            "two additions saw {previous}"
        );
        self.additions[owner].0 += 1;
    }

    pub fn undelivered(&self) -> Option<String> {
        let owed = |stream: &&Stream| {
            !stream.due.is_empty() && !stream.excused && !self.is_afflicted(stream.from, stream.to)
        };
        let stream = self.streams.iter().find(owed)?;
        Some(format!(
            "{} messages from {} to {}",
            stream.due.len(),
            stream.from,
            stream.to
        ))
    }
}
