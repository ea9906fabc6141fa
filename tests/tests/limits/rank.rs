//! One rank's node, and what it has been told.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use btl::bootstrap::Job;
use btl::help::Help;
use btl::{Builder, Event, Node, Peer, Tag};

pub(crate) fn sm_and_tcp() -> Builder {
    let builder = Node::builder().with(btl_sm::Sm).with(btl_tcp::Tcp);
    builder.param("tcp.if_include", "lo")
}

pub(crate) struct Rank {
    pub(crate) node: Node,
    pub(crate) peers: Vec<Peer>,
    rank: usize,
    warnings: Arc<Mutex<String>>,
    received: Vec<(Peer, Vec<u8>)>,
    completed: usize,
}

impl Rank {
    pub(crate) fn join(job: &mut Job, builder: Builder) -> Self {
        let warnings = Arc::new(Mutex::new(String::new()));
        let log = Arc::clone(&warnings);
        let help = Help::callback(move |shown| *log.lock().unwrap() += &shown.to_string());
        let mut node = builder.help(help).open().unwrap();
        let addresses = job.exchange(node.address()).unwrap();
        Self {
            peers: node.add_procs(&addresses).unwrap(),
            node,
            rank: job.rank(),
            warnings,
            received: Vec::new(),
            completed: 0,
        }
    }

    /// All warnings so far, as one line.
    pub(crate) fn warnings(&self) -> String {
        Vec::from_iter(self.warnings.lock().unwrap().split_whitespace()).join(" ")
    }

    pub(crate) fn wait(&mut self, timeout: Duration) {
        let handler = |event: Event<'_>| match event {
            Event::Message(message) => self.received.push((message.peer(), message.into_vec())),
            Event::Completed(completion) => {
                completion.result.unwrap();
                self.completed += 1;
            }
            Event::Lost { error, .. } => panic!("{error}"),
            _ => {}
        };
        self.node.wait(Some(timeout), handler).unwrap();
    }

    /// Waits until this many more operations have completed.
    pub(crate) fn complete(&mut self, operations: usize) {
        while self.completed < operations {
            self.wait(btl_tests::PATIENCE);
        }
        self.completed -= operations;
    }

    /// Swaps a message with each other rank of `ranks`, and checks that `transport` carried it.
    pub(crate) fn swap(&mut self, ranks: Range<usize>, len: usize, transport: &str) {
        let others = Vec::from_iter(ranks.filter(|&rank| rank != self.rank));
        for &rank in &others {
            let message = vec![self.rank as u8; len];
            let peer = self.peers[rank];
            self.node.send_owned(peer, Tag::new(0), message).unwrap();
        }
        self.complete(others.len());
        for rank in others {
            let peer = self.peers[rank];
            let at = loop {
                match self.received.iter().position(|(from, _)| *from == peer) {
                    Some(at) => break at,
                    None => self.wait(btl_tests::PATIENCE),
                }
            };
            assert!(self.received.remove(at).1 == vec![rank as u8; len]);
            let used = self.node.route(peer).unwrap().transport;
            assert_eq!(used, Some(transport), "{}", self.warnings());
        }
    }

    pub(crate) fn close(self) {
        assert!(self.received.is_empty());
        self.node.close().unwrap();
    }
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "expected {part:?} in {text:?}");
}
