//! A node over any provider of verbs, driven from the test's own thread.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use btl::help::Help;
use btl::params::Settings;
use btl::transport::Clock;
use btl::{Builder, Error, Event, Node, Peer, Tag};
use btl_openib::verbs::Verbs;
use btl_openib::{OpenIbModule, OpenIbOver, PairSizes, SimSockets};

pub const EXAMPLE: &str =
    "P,128,256,192,128:S,2048,256,128,32:S,12288,256,128,32:S,65536,256,128,32";

/// A node on `verbs` with the example's classes.
pub fn builder<V: Verbs>(verbs: &V, sim_sockets: &SimSockets) -> Builder {
    builder_with(verbs, Some(sim_sockets.clone()))
}

/// Without simulated sockets, the node has real control sockets on the loopback interface.
pub fn builder_with<V: Verbs>(verbs: &V, sim_sockets: Option<SimSockets>) -> Builder {
    Node::builder()
        .settings(Settings::new().without_environment())
        .with(OpenIbOver {
            verbs: verbs.clone(),
            sim_sockets,
        })
        .param("openib.receive_queues", EXAMPLE)
        .param("btl.pool_size", "1m")
        .param("openib.control_if_include", "lo")
}

/// The stored state of a device's queues: peers, then asked and actual for HP and for LP.
pub type Sizes = (usize, [(u32, u32); 2]);

pub struct Station<V> {
    pub node: Node,
    pub help: Help,
    pub inbox: Vec<Vec<u8>>,
    /// Peers that were lost, and why.
    pub lost: Vec<(Peer, Error)>,
    pub deleted: Vec<Peer>,
    /// A manual clock that the node goes by, which `run_with` moves on.
    pub clock: Option<Clock>,
    verbs: PhantomData<V>,
}

impl<V: Verbs> Station<V> {
    pub fn open(builder: Builder) -> btl::Result<Self> {
        let help = Help::callback(|_| {});
        let node = builder.help(help.clone()).open()?;
        Ok(Self {
            node,
            help,
            inbox: Vec::new(),
            lost: Vec::new(),
            deleted: Vec::new(),
            clock: None,
            verbs: PhantomData,
        })
    }

    pub fn sizes(&self) -> Sizes {
        let sizes = self
            .node
            .module::<OpenIbModule<V>>()
            .unwrap()
            .queue_sizes()
            .remove(0);
        (
            sizes.peers,
            [sizes.pairs[0].hp, sizes.pairs[0].lp].map(|size| (size.asked, size.actual)),
        )
    }

    pub fn pairs(&self) -> Vec<PairSizes> {
        let module = self.node.module::<OpenIbModule<V>>().unwrap();
        module.queue_sizes().remove(0).pairs
    }

    pub fn resized_lower(&self) -> u64 {
        self.help.count(btl_openib::CATALOGS[2], "CQ resized lower")
    }

    /// Adds each to the other, and gives this one's handle first.
    pub fn meet(&mut self, other: &mut Self) -> (Peer, Peer) {
        let theirs = self
            .node
            .add_procs(std::slice::from_ref(other.node.address()))
            .unwrap()[0];
        (
            theirs,
            other
                .node
                .add_procs(std::slice::from_ref(self.node.address()))
                .unwrap()[0],
        )
    }

    pub fn progress(&mut self) {
        let handler = |event: Event<'_>| match event {
            Event::Message(message) => self.inbox.push(message.into_vec()),
            Event::Lost { peer, error, .. } => self.lost.push((peer, error)),
            Event::Deleted { peer, .. } => self.deleted.push(peer),
            _ => {}
        };
        self.node.progress(handler).unwrap();
    }

    /// Drives both until `done`. The limit is a watchdog.
    #[track_caller]
    pub fn run_with(&mut self, other: &mut Self, done: impl Fn(&Self, &Self) -> bool) {
        let start = Instant::now();
        while !done(self, other) {
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "stuck; lost: {:?} {:?}",
                self.lost,
                other.lost
            );
            self.progress();
            other.progress();
            if let Some(clock) = &self.clock {
                clock.advance(Duration::from_micros(100));
            }
        }
    }

    /// Starts messages of every class, and one that is fetched. Returns what must arrive.
    pub fn burst(&mut self, peer: Peer) -> Vec<Vec<u8>> {
        let lengths = [8, 1000, 10_000, 30_000, 100_000, 0];
        let messages = lengths.map(|len| {
            (0..len)
                .map(|index| (index % 251) as u8)
                .collect::<Vec<_>>()
        });
        for message in &messages {
            self.node
                .send_owned(peer, Tag::new(1), message.clone())
                .unwrap();
        }
        messages.to_vec()
    }

    #[track_caller]
    pub fn expect_from(&mut self, sender: &mut Self, messages: &[Vec<u8>]) {
        self.run_with(sender, |receiver, _| receiver.inbox.len() >= messages.len());
        assert!(
            std::mem::take(&mut self.inbox) == messages,
            "the messages differ"
        );
    }

    /// Checks that messages pass both ways.
    #[track_caller]
    pub fn converse(&mut self, other: &mut Self, (theirs, ours): (Peer, Peer)) {
        let (there, back) = (self.burst(theirs), other.burst(ours));
        other.expect_from(self, &there);
        self.expect_from(other, &back);
    }
}
