//! A node that checks what it receives. One thread drives all of a test's ranks in turn, so a rank
//! that is left out is as good as paused.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use btl::help::{Help, Message};
use btl::params::Settings;
use btl::{Builder, Error, Event, Node, Peer, Tag};
use btl_tcp::Tcp;

use crate::network::Host;

pub(crate) const MIB: usize = 1 << 20;

/// The bytes of a peer's `nth` message. No stretch of them is like another.
pub(crate) fn pattern(nth: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(nth as u64).fill(&mut bytes);
    bytes
}

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) sent: usize,
    pub(crate) received: usize,
    /// Owned sends that have not completed.
    pub(crate) in_flight: usize,
    pub(crate) failed: usize,
    pub(crate) lost: Option<Error>,
}

pub(crate) struct Rank {
    host: Option<Host>,
    pub(crate) node: Node,
    logs: HashMap<Peer, Log>,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Rank {
    pub(crate) fn on(host: &Host, params: &[(&str, &str)]) -> Self {
        Self::open(Some(host), Node::builder(), params)
    }

    pub(crate) fn on_loopback(params: &[(&str, &str)]) -> Self {
        Self::open(
            None,
            Node::builder(),
            &[&[("tcp.if_include", "lo")], params].concat(),
        )
    }

    pub(crate) fn open(host: Option<&Host>, builder: Builder, params: &[(&str, &str)]) -> Self {
        host.inspect(|host| host.enter());
        let warnings = Arc::<Mutex<Vec<_>>>::default();
        let sink = Arc::clone(&warnings);
        let help = move |it: &Message| sink.lock().unwrap().push(it.text().to_owned());
        // At the end of a test nobody drives the other ranks.
        let base = Settings::new()
            .without_environment()
            .set("btl.close_timeout", "0s");
        let settings = (params.iter()).fold(base, |all, &(name, value)| all.set(name, value));
        let builder = builder.with(Tcp).settings(settings);
        Self {
            host: host.cloned(),
            node: builder.help(Help::callback(help)).open().unwrap(),
            logs: HashMap::new(),
            warnings,
        }
    }

    /// Has the two add each other, and answers their handles for each other.
    pub(crate) fn meet(&mut self, other: &mut Self) -> (Peer, Peer) {
        let add = |one: &mut Self, other: &Self| {
            let peer = one.node.add_procs(&[other.node.address().clone()]).unwrap()[0];
            one.logs.insert(peer, Log::default());
            peer
        };
        (add(self, other), add(other, self))
    }

    pub(crate) fn add_itself(&mut self) -> Peer {
        let address = self.node.address().clone();
        let peer = self.node.add_procs(&[address]).unwrap()[0];
        self.logs.insert(peer, Log::default());
        peer
    }

    pub(crate) fn log(&self, peer: Peer) -> &Log {
        &self.logs[&peer]
    }

    /// Sends the next message by copy. Answers `false` on would-block.
    pub(crate) fn send(&mut self, peer: Peer, len: usize) -> bool {
        self.host.as_ref().inspect(|host| host.enter());
        let log = self.logs.get_mut(&peer).unwrap();
        match self
            .node
            .send(peer, Tag::new(log.sent as u16), &pattern(log.sent, len))
        {
            Ok(()) => log.sent += 1,
            Err(Error::WouldBlock { .. }) => return false,
            Err(error) => panic!("{error}"),
        }
        true
    }

    pub(crate) fn send_owned(&mut self, peer: Peer, len: usize) {
        self.send_bytes(peer, pattern(self.log(peer).sent, len).into());
    }

    pub(crate) fn send_bytes(&mut self, peer: Peer, data: btl::Bytes) {
        self.host.as_ref().inspect(|host| host.enter());
        let log = self.logs.get_mut(&peer).unwrap();
        let tag = Tag::new(log.sent as u16);
        self.node.send_owned(peer, tag, data).unwrap();
        log.sent += 1;
        log.in_flight += 1;
    }

    /// Answers whether anything happened.
    pub(crate) fn step(&mut self) -> bool {
        self.host.as_ref().inspect(|host| host.enter());
        let logs = &mut self.logs;
        let events = self.node.progress(|event| match event {
            Event::Message(message) => {
                let log = logs.get_mut(&message.peer()).unwrap();
                assert_eq!(message.tag(), Tag::new(log.received as u16));
                assert!(message.data() == pattern(log.received, message.data().len()));
                log.received += 1;
            }
            Event::Completed(done) => {
                let log = logs.get_mut(&done.peer.unwrap()).unwrap();
                log.in_flight -= 1;
                log.failed += usize::from(done.result.is_err());
            }
            Event::Lost { peer, error, .. } => logs.get_mut(&peer).unwrap().lost = Some(error),
            _ => {}
        });
        events.unwrap() > 0
    }

    /// Sends until nothing more has been taken for a while.
    pub(crate) fn fill(&mut self, peer: Peer) {
        let mut last = Instant::now();
        while last.elapsed() < Duration::from_millis(300) {
            if self.send(peer, 60_000) {
                last = Instant::now();
            }
            turn([self]);
        }
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        let report = self
            .node
            .transports()
            .into_iter()
            .find(|it| it.name == "tcp");
        let counter = report.unwrap().counters.into_iter().find(|it| it.0 == name);
        counter.map_or(0, |(_, count)| count)
    }

    pub(crate) fn port(&self, transport: &str) -> u16 {
        let report = self
            .node
            .transports()
            .into_iter()
            .find(|it| it.name == transport);
        let fact = report.unwrap().facts.into_iter().find(|it| it.0 == "port");
        fact.unwrap().1.parse().unwrap()
    }

    pub(crate) fn warnings(&self) -> String {
        self.warnings.lock().unwrap().join("\n")
    }

    #[track_caller]
    pub(crate) fn assert_lost(&self, peer: Peer, saying: &[&str]) {
        let error = self.log(peer).lost.as_ref().expect("not lost").to_string();
        eprintln!("{error}");
        assert!(saying.iter().all(|part| error.contains(part)), "{error}");
    }
}

/// Gives each rank a turn, and sleeps briefly if all could.
pub(crate) fn turn<const N: usize>(ranks: [&mut Rank; N]) {
    let idle = |rank: &mut Rank| !rank.step() && rank.node.arm();
    if ranks.map(idle) == [true; N] {
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// Repeats `step` until it answers true, and answers how long that took.
#[track_caller]
pub(crate) fn until(mut step: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < Duration::from_secs(90), "it hangs");
    }
    start.elapsed()
}

pub(crate) fn for_a_while(time: Duration, mut step: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < time {
        step();
    }
}

/// Runs both ranks until each has all that the other sent.
#[track_caller]
pub(crate) fn deliver(a: &mut Rank, b: &mut Rank, (to_b, to_a): (Peer, Peer)) {
    until(|| {
        turn([a, b]);
        let (a, b) = (a.log(to_b), b.log(to_a));
        for log in [a, b] {
            assert!(log.lost.is_none() && log.failed == 0, "{:?}", log.lost);
        }
        (a.sent, b.sent, a.in_flight + b.in_flight) == (b.received, a.received, 0)
    });
}

/// One short message each way.
#[track_caller]
pub(crate) fn exchange(a: &mut Rank, b: &mut Rank, peers: (Peer, Peer)) {
    assert!(a.send(peers.0, 100) && b.send(peers.1, 100));
    deliver(a, b, peers);
}

/// Two ranks on loopback that have exchanged messages.
pub(crate) fn connected(params: &[(&str, &str)]) -> (Rank, Rank, (Peer, Peer)) {
    let (mut a, mut b) = (Rank::on_loopback(params), Rank::on_loopback(params));
    let peers = a.meet(&mut b);
    exchange(&mut a, &mut b, peers);
    (a, b, peers)
}
