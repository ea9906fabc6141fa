//! Two nodes driven from one thread.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use btl::{Builder, Completion, Event, Node, OpId, Peer, Tag};

pub(crate) const TAG: Tag = Tag::new(1);
/// Only a hang takes this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub(crate) struct Pair {
    pub(crate) nodes: [Node; 2],
    /// Each node's handle for the other.
    pub(crate) peers: [Peer; 2],
    messages: [VecDeque<Vec<u8>>; 2],
    completions: Vec<(usize, Completion)>,
    pub(crate) lost: Vec<String>,
}

impl Pair {
    pub(crate) fn new(a: Builder, b: Builder) -> Self {
        let mut nodes = [a.open().unwrap(), b.open().unwrap()];
        let peers = [0, 1].map(|side| {
            let other = nodes[1 - side].address().clone();
            nodes[side].add_procs(&[other]).unwrap()[0]
        });
        Self {
            nodes,
            peers,
            messages: Default::default(),
            completions: Vec::new(),
            lost: Vec::new(),
        }
    }

    pub(crate) fn progress(&mut self) {
        for (side, node) in self.nodes.iter_mut().enumerate() {
            let record = |event: Event<'_>| match event {
                Event::Message(message) => self.messages[side].push_back(message.into_vec()),
                Event::Completed(completion) => self.completions.push((side, completion)),
                Event::Lost { error, .. } => self.lost.push(error.to_string()),
                _ => {}
            };
            node.progress(record).unwrap();
        }
    }

    #[track_caller]
    pub(crate) fn until<T>(&mut self, mut done: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = done(self) {
                return value;
            }
            assert!(start.elapsed() < PATIENCE, "hung; lost: {:?}", self.lost);
            self.progress();
        }
    }

    #[track_caller]
    pub(crate) fn receive(&mut self, side: usize) -> Vec<u8> {
        self.until(|pair| pair.messages[side].pop_front())
    }

    #[track_caller]
    pub(crate) fn success(&mut self, side: usize, id: OpId) -> Completion {
        let completion = self.until(|pair| {
            let place = pair
                .completions
                .iter()
                .position(|(s, c)| (*s, c.id) == (side, id))?;
            Some(pair.completions.remove(place).1)
        });
        assert!(completion.result.is_ok(), "{completion:?}");
        completion
    }

    #[track_caller]
    pub(crate) fn ping(&mut self, data: &[u8]) {
        for side in [0, 1] {
            self.nodes[side].send(self.peers[side], TAG, data).unwrap();
            assert!(self.receive(1 - side) == data);
        }
    }

    /// Hands a message over from side 0, and checks that it arrives.
    #[track_caller]
    pub(crate) fn transfer(&mut self, data: impl Into<btl::Bytes>, expected: &[u8]) {
        let id = self.nodes[0].send_owned(self.peers[0], TAG, data).unwrap();
        assert!(self.receive(1) == expected);
        self.success(0, id);
    }

    pub(crate) fn counter(&self, side: usize, name: &str) -> u64 {
        let counters = self.nodes[side].transports().remove(0).counters;
        counters.iter().find(|(n, _)| n == name).expect(name).1
    }
}

/// Dropping a node waits for its peer, which this thread must drive meanwhile.
impl Drop for Pair {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            for (node, peer) in self.nodes.iter_mut().zip(self.peers) {
                node.begin_del_procs(&[peer]).unwrap();
            }
            self.until(|pair| {
                pair.nodes
                    .iter()
                    .all(|n| n.peers().count() == 0)
                    .then_some(())
            });
        }
    }
}
