//! Nodes on one fabric and one manual clock, stepped by the test.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use btl::help::Help;
use btl::transport::Clock;
use btl::{Completion, Event, Node, OpId, Peer, Tag};
use btl_openib::verbs::sim::{Fabric, Live, Profile, Sim};
use btl_openib::{CATALOGS, OpenIbOver, SimSockets};

pub(crate) const TAG: Tag = Tag::new(1);
/// The time that one step takes.
pub(crate) const STEP: Duration = Duration::from_millis(1);

pub(crate) type Params<'a> = &'a [(&'a str, &'a str)];

pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

pub(crate) struct Rank {
    pub(crate) node: Node,
    pub(crate) host: Sim,
    help: Help,
    pub(crate) peers: Vec<Peer>,
    /// A busy rank calls nothing.
    pub(crate) busy: bool,
    pub(crate) messages: VecDeque<(Peer, Vec<u8>)>,
    pub(crate) completions: Vec<Completion>,
    pub(crate) lost: Vec<(Peer, String)>,
}

impl Rank {
    pub(crate) fn progress(&mut self) {
        let record = |event: Event<'_>| match event {
            Event::Message(message) => self
                .messages
                .push_back((message.peer(), message.into_vec())),
            Event::Completed(completion) => self.completions.push(completion),
            Event::Lost { peer, error, .. } => self.lost.push((peer, error.to_string())),
            _ => {}
        };
        self.node.progress(record).unwrap();
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        let counters = self.node.transports().remove(0).counters;
        counters.iter().find(|(n, _)| n == name).expect(name).1
    }

    pub(crate) fn shown(&self, topic: &str) -> u64 {
        self.help.count(CATALOGS[0], topic)
    }
}

pub(crate) struct Job {
    pub(crate) fabric: Fabric,
    pub(crate) clock: Clock,
    sim_sockets: SimSockets,
    ranks: Vec<Rank>,
}

impl Job {
    pub(crate) fn on(fabric: Fabric) -> Self {
        Self {
            fabric,
            clock: Clock::manual(),
            sim_sockets: SimSockets::default(),
            ranks: Vec::new(),
        }
    }

    /// Ranks that are all alike, and have added each other.
    pub(crate) fn new(size: usize, device: Profile, params: Params<'_>) -> Self {
        let job = Self::on(Fabric::new(1));
        (0..size)
            .fold(job, |job, _| job.with(vec![device.clone()], params))
            .introduced()
    }

    pub(crate) fn with(mut self, devices: Vec<Profile>, params: Params<'_>) -> Self {
        let (host, help) = (self.fabric.host_with(devices), Help::callback(|_| {}));
        let component = OpenIbOver {
            verbs: host.clone(),
            sim_sockets: Some(self.sim_sockets.clone()),
        };
        let builder = Node::builder().with(component).help(help.clone());
        let builder = builder.simulated(self.clock.clone(), self.ranks.len() as u64);
        let builder = params
            .iter()
            .fold(builder, |b, (name, value)| b.param(*name, value));
        self.ranks.push(Rank {
            node: builder.open().unwrap(),
            host,
            help,
            peers: Vec::new(),
            busy: false,
            messages: VecDeque::new(),
            completions: Vec::new(),
            lost: Vec::new(),
        });
        self
    }

    pub(crate) fn introduced(mut self) -> Self {
        let addresses: Vec<_> = self
            .ranks
            .iter()
            .map(|r| r.node.address().clone())
            .collect();
        for rank in &mut self.ranks {
            rank.peers = rank.node.add_procs(&addresses).unwrap();
        }
        self
    }

    /// Has two ranks add each other, in a job whose ranks were not [introduced](Self::introduced).
    pub(crate) fn join(&mut self, a: usize, b: usize) {
        for (rank, other) in [(a, b), (b, a)] {
            let (address, size) = (self[other].node.address().clone(), self.ranks.len());
            let peer = self[rank].node.add_procs(&[address]).unwrap()[0];
            self[rank].peers.resize(size, peer);
            self[rank].peers[other] = peer;
        }
        self.ping(a, b);
    }

    pub(crate) fn step(&mut self, time: Duration) {
        self.clock.advance(time);
        self.ranks
            .iter_mut()
            .filter(|rank| !rank.busy)
            .for_each(Rank::progress);
    }

    /// Lets `time` pass, in steps of a tenth of a second.
    pub(crate) fn pass(&mut self, time: Duration) {
        (0..time.as_millis() / 100).for_each(|_| self.step(100 * STEP));
    }

    /// Steps until `done`, and says how long that took.
    #[track_caller]
    pub(crate) fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) -> Duration {
        for steps in 0..60_000 {
            if done(self) {
                return steps * STEP;
            }
            self.step(STEP);
        }
        let lost: Vec<_> = self.ranks.iter().map(|rank| &rank.lost).collect();
        panic!("hung; lost: {lost:?}");
    }

    pub(crate) fn try_send(&mut self, from: usize, to: usize, data: &[u8]) -> bool {
        let peer = self[from].peers[to];
        match self[from].node.send(peer, TAG, data) {
            Err(error) if error.is_would_block() => false,
            other => other.map(|()| true).unwrap(),
        }
    }

    #[track_caller]
    pub(crate) fn send(&mut self, from: usize, to: usize, data: &[u8]) {
        self.until(|job| job.try_send(from, to, data));
    }

    /// Sends in batching scopes, as many in each as there is room for.
    #[track_caller]
    pub(crate) fn send_in_scope(&mut self, from: usize, to: usize, messages: &[Vec<u8>]) {
        let (peer, mut rest) = (self[from].peers[to], messages.iter().peekable());
        self.until(|job| {
            job[from].node.batch(|node| {
                while rest
                    .next_if(|it| node.send(peer, TAG, it).is_ok())
                    .is_some()
                {}
            });
            rest.peek().is_none()
        });
    }

    /// Checks the next message that `at` has from `from`.
    #[track_caller]
    pub(crate) fn expect(&mut self, at: usize, from: usize, expected: &[u8]) {
        let sender = self[at].peers[from];
        let next = |job: &Self| job[at].messages.iter().position(|m| m.0 == sender);
        self.until(|job| next(job).is_some());
        let place = next(self).unwrap();
        assert!(self[at].messages.remove(place).unwrap().1 == expected);
    }

    #[track_caller]
    pub(crate) fn ping(&mut self, a: usize, b: usize) {
        for (from, to) in [(a, b), (b, a)] {
            self.send(from, to, b"ping");
            self.expect(to, from, b"ping");
        }
    }

    #[track_caller]
    pub(crate) fn success(&mut self, at: usize, id: OpId) -> Completion {
        let place = |job: &Self| job[at].completions.iter().position(|c| c.id == id);
        self.until(|job| place(job).is_some());
        let place = place(self).unwrap();
        let completion = self[at].completions.remove(place);
        assert!(completion.result.is_ok(), "{completion:?}");
        completion
    }

    /// Waits for `at` to lose a peer, and gives the error.
    #[track_caller]
    pub(crate) fn loss(&mut self, at: usize) -> String {
        self.until(|job| !job[at].lost.is_empty());
        self[at].lost.remove(0).1
    }
}

impl Index<usize> for Job {
    type Output = Rank;

    fn index(&self, rank: usize) -> &Rank {
        &self.ranks[rank]
    }
}

impl IndexMut<usize> for Job {
    fn index_mut(&mut self, rank: usize) -> &mut Rank {
        &mut self.ranks[rank]
    }
}

/// Every test ends by checking that deleting and closing leave nothing behind.
impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        for rank in &mut self.ranks {
            rank.busy = false;
            let peers: Vec<_> = rank.node.peers().collect();
            rank.node.begin_del_procs(&peers).unwrap();
        }
        self.until(|job| job.ranks.iter().all(|rank| rank.node.peers().count() == 0));
        for Rank { node, host, .. } in self.ranks.drain(..) {
            let live = host.live();
            assert_eq!((live.qps, live.srqs, live.cm_ids), (0, 0, 0));
            drop(node);
            assert_eq!(host.live(), Live::default());
        }
        assert_eq!(self.fabric.violations(), [""; 0]);
    }
}
