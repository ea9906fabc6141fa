//! The account of every accepted message: it arrives, or one of the two sides is told.

use std::collections::{BTreeMap, VecDeque};

/// Names a [`Stream`], and is the tag of its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub u16);

/// The length and the pattern of a message.
pub type Contents = (usize, u8);

pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len)
        .map(|index| (index ^ index >> 8) as u8 ^ seed)
        .collect()
}

/// The messages that one member sends another through one handle.
struct Stream {
    from: usize,
    to: usize,
    /// Those that have not arrived.
    due: VecDeque<Contents>,
    /// How many of the last ones the sender was told are lost.
    reported: usize,
    /// Whether one side was told that any of them may be.
    is_broken: bool,
    /// Whether the sender was told that the receiver holds the others.
    is_vouched_for: bool,
}

#[derive(Default)]
pub struct Streams {
    all: Vec<Stream>,
    /// The stream of the last message from one member to another.
    latest: BTreeMap<(usize, usize), StreamId>,
}

impl Streams {
    pub fn open(&mut self, from: usize, to: usize) -> StreamId {
        self.all.push(Stream {
            from,
            to,
            due: VecDeque::new(),
            reported: 0,
            is_broken: false,
            is_vouched_for: false,
        });
        StreamId(u16::try_from(self.all.len() - 1).unwrap())
    }

    fn get(&mut self, id: StreamId) -> &mut Stream {
        &mut self.all[usize::from(id.0)]
    }

    pub fn count(&self, from: usize, to: usize) -> usize {
        let is_between = |stream: &&Stream| (stream.from, stream.to) == (from, to);
        self.all.iter().filter(is_between).count()
    }

    pub fn in_flight(&self, id: StreamId) -> usize {
        self.all[usize::from(id.0)].due.len()
    }

    pub fn sent(&mut self, id: StreamId, contents: Contents) {
        self.get(id).due.push_back(contents);
    }

    /// Checks the next message of a stream. `None` stands for one that was reported dropped.
    pub fn arrived(&mut self, from: usize, to: usize, id: StreamId, data: Option<&[u8]>) {
        let stream = self.get(id);
        assert_eq!(
            (stream.from, stream.to),
            (from, to),
            "a message went astray"
        );
        let (len, seed) = stream.due.pop_front().expect("a message arrived twice");
        assert!(
            data.is_none_or(|data| data == pattern(len, seed)),
            "{from} to {to}: other bytes than the {len} that were due"
        );
        assert!(
            self.latest.insert((from, to), id) <= Some(id),
            "{from} to {to}: a message of an earlier connection came late"
        );
    }

    /// The sender was told that it has lost at least this many messages.
    pub fn report(&mut self, id: StreamId, messages: usize) {
        let stream = self.get(id);
        stream.reported = stream.reported.max(messages);
    }

    /// The sender was told that the connection broke, or that it ran out of time.
    pub fn break_outbound(&mut self, id: StreamId) {
        self.get(id).is_broken = true;
    }

    /// The receiver was told so. A sender that is still there gets its own error, so this
    /// concerns only the messages that it was told had been delivered.
    pub fn break_inbound(&mut self, from: usize, to: usize) {
        for stream in &mut self.all {
            stream.is_broken |= stream.is_vouched_for && (stream.from, stream.to) == (from, to);
        }
    }

    pub fn vouch_for(&mut self, id: StreamId) {
        self.get(id).is_vouched_for = true;
    }

    /// A death loses what the member held: its unsent messages, and those vouched to be with it.
    /// The senders of other messages to it must still be told.
    pub fn bury(&mut self, member: usize) {
        for stream in &mut self.all {
            let holder = match stream.is_vouched_for {
                true => stream.to,
                false => stream.from,
            };
            stream.is_broken |= holder == member;
        }
    }

    /// Describes messages that have not arrived and of which nobody was told, among those from
    /// one member to another that are `expected` by now.
    pub fn owed(&self, expected: impl Fn(usize, usize) -> bool) -> Option<String> {
        let is_owed = |stream: &Stream| {
            stream.due.len() > stream.reported
                && !stream.is_broken
                && expected(stream.from, stream.to)
        };
        let (id, stream) = self.all.iter().enumerate().find(|(_, it)| is_owed(it))?;
        Some(format!(
            "{} messages from {} to {} on stream {id}, {} reported",
            stream.due.len(),
            stream.from,
            stream.to,
            stream.reported
        ))
    }
}
