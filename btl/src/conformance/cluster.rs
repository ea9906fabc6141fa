//! A few nodes driven from one thread, with a record of all that each has heard.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Factory;
use crate::{
    Address, Buffer, Builder, Completion, Error, Event, Node, OpId, Peer, Region, Result, Status,
    Tag,
};

/// Only a hang takes this long, also under emulation on a loaded machine.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

pub(super) const TAG: Tag = Tag::new(7);

/// Bytes that differ with the seed, the length and the position.
pub(super) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed((seed as u64) << 32 ^ len as u64).fill(&mut bytes);
    bytes
}

pub(super) struct Cluster(Vec<Member>);

pub(super) struct Member {
    node: Option<Node>,
    pub(super) address: Address,
    /// Its handle for each member, itself included, once they are added.
    pub(super) peers: Vec<Peer>,
    /// A busy member calls nothing.
    pub(super) busy: bool,
    pub(super) heard: Heard,
}

#[derive(Default)]
pub(super) struct Heard {
    pub(super) messages: VecDeque<(Peer, Tag, Vec<u8>)>,
    pub(super) completions: BTreeMap<OpId, Completion>,
    pub(super) writable: Vec<Peer>,
    pub(super) dropped: Vec<(Error, Option<Vec<u8>>)>,
    pub(super) refused: Vec<Error>,
    pub(super) undelivered: Vec<(Peer, u64)>,
    pub(super) left: Vec<Peer>,
    pub(super) lost: Vec<(Peer, Error)>,
    pub(super) deleted: Vec<(Peer, Result<()>)>,
    /// What to do with the next long messages; after these, the layer finds the memory.
    pub(super) landings: VecDeque<Option<Vec<u8>>>,
    /// Buffers for the next long messages. Each moves to `landed` when its message is over.
    pub(super) buffers: Vec<Buffer>,
    pub(super) landed: Vec<Buffer>,
    is_landing: bool,
    /// Every header that a handler has seen.
    pub(super) headers: Vec<Vec<u8>>,
    /// Messages with this tag are sent back under [`TAG`], if there is room.
    pub(super) echo: Option<Tag>,
    pub(super) echoed: usize,
    pub(super) woken: usize,
    /// Whether messages keep their credit, as in an inbox that nobody reads.
    pub(super) holds: bool,
}

impl Heard {
    pub(super) fn record(&mut self, event: Event<'_>) {
        let header = match &event {
            Event::Message(message) => message.header(),
            Event::Incoming(incoming) => incoming.header(),
            _ => &[],
        };
        self.headers
            .extend((!header.is_empty()).then(|| header.to_vec()));
        match event {
            Event::Incoming(incoming) if !self.buffers.is_empty() => {
                self.is_landing = true;
                incoming.land_in(self.buffers.remove(0));
            }
            Event::Message(message) if std::mem::take(&mut self.is_landing) => {
                (self.messages).push_back((message.peer(), message.tag(), message.data().to_vec()));
                self.landed.push(message.into_buffer());
            }
            Event::Dropped { buffer, .. } if std::mem::take(&mut self.is_landing) => {
                self.landed.extend(buffer);
            }
            Event::Message(message) => {
                let peer = message.peer();
                assert!(
                    !self.left.contains(&peer),
                    "a message came after its sender had left"
                );
                let start = message.data().as_ptr().addr();
                assert!(start.is_multiple_of(8), "a payload is not aligned");
                if self.holds {
                    message.hold();
                }
                if self.echo == Some(message.tag()) {
                    match message.reply(TAG, message.data()) {
                        Ok(()) => self.echoed += 1,
                        Err(error) => assert!(error.is_would_block(), "{error}"),
                    }
                }
                self.messages
                    .push_back((peer, message.tag(), message.into_vec()));
            }
            Event::Incoming(incoming) => match self.landings.pop_front() {
                Some(Some(buffer)) => incoming.land_in(buffer),
                Some(None) => incoming.decline(),
                None => {}
            },
            Event::Completed(completion) => {
                let again = self.completions.insert(completion.id, completion);
                assert!(again.is_none(), "an operation completed twice: {again:?}");
            }
            Event::Writable(peer) => self.writable.push(peer),
            Event::Dropped { error, buffer, .. } => {
                self.dropped.push((error, buffer.map(Buffer::into_vec)))
            }
            Event::Refused { error, .. } => self.refused.push(error),
            Event::Undelivered { peer, messages } => self.undelivered.push((peer, messages)),
            Event::Left(peer) => self.left.push(peer),
            Event::Lost { peer, error } => self.lost.push((peer, error)),
            Event::Deleted { peer, result } => self.deleted.push((peer, result)),
            Event::Woken => self.woken += 1,
            event @ (Event::Joined { .. } | Event::Admitted(_)) => panic!("unasked for: {event:?}"),
        }
    }
}

impl Member {
    pub(super) fn node(&mut self) -> &mut Node {
        self.node.as_mut().expect("the member has its node")
    }

    pub(super) fn take_node(&mut self) -> Node {
        self.node.take().expect("the member has its node")
    }

    pub(super) fn give_node(&mut self, node: Node) {
        self.node = Some(node);
    }

    /// Drops the node with no goodbye, as the death of its process would.
    pub(super) fn kill(&mut self) {
        let node = self.take_node();
        let _ = catch_unwind(AssertUnwindSafe(move || {
            let _dropped_while_unwinding = node;
            resume_unwind(Box::new(()))
        }));
    }
}

impl Cluster {
    /// Nodes that have not added each other.
    pub(super) fn of_strangers(builders: impl IntoIterator<Item = Builder>) -> Self {
        let member = |builder: Builder| {
            let node = builder.open().unwrap_or_else(|error| panic!("{error}"));
            let address = node.address().clone();
            Member {
                node: Some(node),
                address,
                peers: Vec::new(),
                busy: false,
                heard: Heard::default(),
            }
        };
        Self(builders.into_iter().map(member).collect())
    }

    /// Nodes that have all added each other, and have sent nothing.
    pub(super) fn of(builders: impl IntoIterator<Item = Builder>) -> Self {
        let mut cluster = Self::of_strangers(builders);
        (0..cluster.0.len()).for_each(|rank| cluster.add_all(rank));
        cluster
    }

    /// Two members that have exchanged messages.
    pub(super) fn connected(builders: [Builder; 2]) -> Self {
        let mut cluster = Self::of(builders);
        cluster.ping(0, 1);
        cluster
    }

    pub(super) fn new(factory: Factory<'_>, size: usize) -> Self {
        Self::of((0..size).map(|_| factory()))
    }

    pub(super) fn add_all(&mut self, rank: usize) {
        let addresses: Vec<_> = self.0.iter().map(|member| member.address.clone()).collect();
        self[rank].peers = self[rank].node().add_procs(&addresses).expect("add_procs");
    }

    /// A member's node, and its handle for another.
    pub(super) fn pair(&mut self, from: usize, to: usize) -> (&mut Node, Peer) {
        let peer = self[from].peers[to];
        (self[from].node(), peer)
    }

    /// Drives every member that is not busy until `done`, sleeping whenever all say they may.
    #[track_caller]
    pub(super) fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            self.progress();
            if done(self) {
                return;
            }
            let lost: Vec<_> = self
                .0
                .iter()
                .flat_map(|member| &member.heard.lost)
                .collect();
            assert!(
                Instant::now() < deadline,
                "hung, or a wake-up was lost; peers lost: {lost:?}"
            );
            let slept_out = self.sleep(deadline);
            assert!(!slept_out, "nothing woke the nodes");
        }
    }

    /// Drives the members for a while, to see that something does not happen.
    pub(super) fn linger(&mut self, time: Duration) {
        let deadline = Instant::now() + time;
        while Instant::now() < deadline {
            self.progress();
            self.sleep(deadline);
        }
    }

    pub(super) fn progress(&mut self) {
        for Member {
            node, heard, busy, ..
        } in &mut self.0
        {
            if let Some(node) = node.as_mut().filter(|_| !*busy) {
                node.progress(|event| heard.record(event))
                    .expect("progress");
            }
        }
    }

    /// Answers whether it slept right up to the deadline.
    fn sleep(&mut self, deadline: Instant) -> bool {
        let driven = self.0.iter_mut().filter(|member| !member.busy);
        let mut nodes: Vec<&mut Node> = driven.filter_map(|member| member.node.as_mut()).collect();
        if !nodes.iter_mut().all(|node| node.arm()) {
            return false;
        }
        let mut fds: Vec<_> = nodes
            .iter()
            .map(|node| PollFd::new(&**node, PollFlags::IN))
            .collect();
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        poll(&mut fds, left.ok().as_ref()) == Ok(0)
    }

    /// Makes a call, and again after each `Writable` for as long as it answers would-block.
    #[track_caller]
    pub(super) fn insist<T>(
        &mut self,
        from: usize,
        to: usize,
        mut call: impl FnMut(&mut Node, Peer) -> Result<T>,
    ) -> T {
        loop {
            self[from].heard.writable.clear();
            let (node, peer) = self.pair(from, to);
            match call(node, peer) {
                Ok(value) => return value,
                Err(error) if error.is_would_block() => {
                    self.until(|cluster| cluster[from].heard.writable.contains(&peer));
                }
                Err(error) => panic!("{error}"),
            }
        }
    }

    #[track_caller]
    pub(super) fn send(&mut self, from: usize, to: usize, data: &[u8]) {
        self.insist(from, to, |node, peer| node.send(peer, TAG, data));
    }

    #[track_caller]
    pub(super) fn send_owned(&mut self, from: usize, to: usize, data: Vec<u8>) -> OpId {
        let data = crate::Bytes::from(data);
        self.insist(from, to, |node, peer| {
            Ok(node.send_owned(peer, TAG, data.clone())?)
        })
    }

    /// Checks that the next message that `at` gets from `from` is `expected`.
    #[track_caller]
    pub(super) fn expect(&mut self, at: usize, from: usize, expected: &[u8]) -> Vec<u8> {
        let sender = self[at].peers[from];
        let next = |cluster: &Self| {
            cluster[at]
                .heard
                .messages
                .iter()
                .position(|m| m.0 == sender)
        };
        self.until(|cluster| next(cluster).is_some());
        let place = next(self).expect("it has just come");
        let (_, _, data) = self[at]
            .heard
            .messages
            .remove(place)
            .expect("it has just come");
        assert_eq!(
            data.len(),
            expected.len(),
            "the next message has another length"
        );
        assert!(
            data == expected,
            "a message of {} bytes has other bytes",
            data.len()
        );
        data
    }

    /// Checks that messages flow both ways.
    #[track_caller]
    pub(super) fn ping(&mut self, a: usize, b: usize) {
        for (from, to) in [(a, b), (b, a)] {
            self.send(from, to, b"ping");
            self.expect(to, from, b"ping");
        }
    }

    #[track_caller]
    pub(super) fn completion(&mut self, at: usize, id: OpId) -> Completion {
        self.until(|cluster| cluster[at].heard.completions.contains_key(&id));
        self[at]
            .heard
            .completions
            .remove(&id)
            .expect("it has just come")
    }

    #[track_caller]
    pub(super) fn success(&mut self, at: usize, id: OpId) -> Completion {
        let completion = self.completion(at, id);
        assert!(completion.result.is_ok(), "{completion:?}");
        completion
    }

    /// Runs `call` on a member's node in a thread of its own, and drives the others until it ends.
    pub(super) fn in_thread<T: Send>(
        &mut self,
        rank: usize,
        call: impl FnOnce(Node) -> T + Send,
    ) -> T {
        let node = self[rank].take_node();
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| call(node));
            while !thread.is_finished() {
                self.linger(Duration::from_millis(2));
            }
            thread.join().expect("no panic")
        })
    }

    /// Deletes a peer and returns how that went.
    pub(super) fn delete(&mut self, at: usize, whom: usize) -> Result<()> {
        let (node, peer) = self.pair(at, whom);
        node.begin_del_procs(&[peer]).expect("the handle is good");
        self.until(|cluster| !cluster[at].heard.deleted.is_empty());
        let (deleted, result) = self[at].heard.deleted.remove(0);
        assert_eq!(deleted, peer);
        result
    }

    /// Lengths just below, at and just above every place where the way of sending may change,
    /// between members 0 and 1.
    pub(super) fn lengths(&mut self) -> Vec<usize> {
        self.ping(0, 1);
        let (node, peer) = self.pair(0, 1);
        let Ok(Status::Connected {
            eager_limit,
            fetch_from,
            frame_size,
        }) = node.route(peer).map(|r| r.status)
        else {
            panic!("a peer that has answered is not connected");
        };
        let mut edges = vec![eager_limit, frame_size, 2 * frame_size, 12 << 10, 1 << 20];
        edges.extend(fetch_from.filter(|&len| len <= 4 << 20));
        edges.extend((3..=17).map(|bits| 1 << bits));
        let mut lengths: Vec<_> = edges.iter().flat_map(|&edge| edge - 1..=edge + 1).collect();
        lengths.extend(0..=130);
        lengths.sort_unstable();
        lengths.dedup();
        lengths
    }

    /// A length for each way of sending: in one frame, streamed, and fetched if anything is.
    pub(super) fn kinds(&mut self) -> [usize; 3] {
        let longest = self.lengths().pop().unwrap_or_default();
        let (node, peer) = self.pair(0, 1);
        match node.route(peer).map(|route| route.status) {
            Ok(Status::Connected { eager_limit, .. }) => [100, eager_limit + 1, longest],
            other => panic!("{other:?}"),
        }
    }
}

impl Index<usize> for Cluster {
    type Output = Member;

    fn index(&self, rank: usize) -> &Member {
        &self.0[rank]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, rank: usize) -> &mut Member {
        &mut self.0[rank]
    }
}

/// Every check ends by deleting all peers at once, which must finish and leave the pools free.
impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        for member in self.0.iter_mut().filter(|member| member.node.is_some()) {
            member.busy = false;
            let peers: Vec<_> = member.node().peers().collect();
            member
                .node()
                .begin_del_procs(&peers)
                .expect("the handles are good");
        }
        self.until(|cluster| {
            cluster
                .0
                .iter()
                .flat_map(|m| &m.node)
                .all(|node| node.peers().count() == 0)
        });
        for pool in self
            .0
            .iter()
            .flat_map(|member| &member.node)
            .map(Node::pool_usage)
        {
            assert_eq!(
                pool.free, pool.capacity,
                "a node with no peers holds staging memory"
            );
        }
    }
}

pub(super) fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).expect("read");
    bytes
}
