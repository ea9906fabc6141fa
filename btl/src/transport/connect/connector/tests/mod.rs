mod calls;
mod secret;
mod strangers;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::help::Help;
use crate::params::Settings;
use crate::transport::connect::*;
use crate::transport::{
    Admission, Cause, Clock, Context, Done, Identity, Label, Limits, NodeId, Pool, Round, Sink,
};
use crate::{OpId, Peer};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Unix,
    Tcp,
}

const KINDS: [Kind; 2] = [Kind::Unix, Kind::Tcp];
const PEER: Peer = Peer::for_tests(0);

/// Stands in for the node; callers that it has no answer for are told to wait. It lists all
/// that it was asked about.
#[derive(Default)]
struct Gate(HashMap<NodeId, Admission>, Vec<NodeId>);

impl Sink for Gate {
    fn admit(&mut self, node: NodeId, _: Round) -> Admission {
        self.1.push(node);
        self.0.get(&node).copied().unwrap_or(Admission::Later)
    }

    fn frame(&mut self, _: Peer, _: Label, _: &[u8]) {
        unreachable!()
    }

    fn connected(&mut self, _: Peer, _: Limits) {
        unreachable!()
    }

    fn failed(&mut self, _: Peer, _: Cause) {
        unreachable!()
    }

    fn finished(&mut self, _: Peer, _: OpId, _: Done) {
        unreachable!()
    }
}

/// A connector on real sockets and a manual clock.
struct Side {
    connector: Connector,
    gate: Gate,
    outcomes: Vec<Outcome>,
}

impl Side {
    fn new(kind: Kind, seed: u64, settings: &[(&str, &str)]) -> Self {
        let base = Settings::new().without_environment();
        let settings = (settings.iter()).fold(base, |all, &(name, value)| all.set(name, value));
        let context = Context {
            identity: &Identity::for_tests(seed),
            params: &settings.resolve(PARAMS).unwrap(),
            help: &Help::callback(|_| {}),
            clock: &Clock::manual(),
            pool: &Pool::new(1).unwrap(),
        };
        let connector = match kind {
            Kind::Unix => Connector::unix(&context),
            Kind::Tcp => Connector::tcp(&context, Interfaces::select(&["lo".into()], &[]).unwrap()),
        };
        Self {
            connector: connector.unwrap(),
            gate: Gate::default(),
            outcomes: Vec::new(),
        }
    }

    fn pair(kind: Kind, settings: &[(&str, &str)]) -> (Self, Self) {
        let (mut a, mut b) = (Self::new(kind, 1, settings), Self::new(kind, 2, settings));
        a.add(PEER, &b);
        b.add(PEER, &a);
        (a, b)
    }

    fn node(&self) -> NodeId {
        self.connector.identity.node()
    }

    fn add(&mut self, peer: Peer, other: &Self) {
        let (identity, address) = (&other.connector.identity, other.connector.address());
        (self.connector.add(peer, identity, &address, Round(0))).unwrap();
        self.gate.0.insert(other.node(), Admission::Accept(peer));
    }

    fn address(&self) -> SocketAddr {
        let listing::Listing::Tcp { port, .. } = self.connector.listing else {
            panic!("not a TCP connector");
        };
        (Ipv4Addr::LOCALHOST, port).into()
    }

    /// Makes it look for its peer at these places on loopback.
    fn reroute(&mut self, routes: &[SocketAddr]) {
        let known = self.connector.peers.get_mut(PEER).unwrap();
        let [low, high] = routes[0].port().to_le_bytes();
        let mut listing = vec![known.listing[0], low, high, routes.len() as u8 - 1];
        for &address in &routes[1..] {
            let preference = offer::Preference::Advertised;
            offer::Offer {
                address,
                preference,
            }
            .write(&mut listing);
        }
        known.listing = listing.into();
    }

    fn step(&mut self, by: Duration) {
        self.connector.clock.advance(by);
        let now = self.connector.clock.now();
        (self.outcomes).extend(self.connector.service(now, &mut self.gate));
    }

    fn socket(&self) -> &OwnedFd {
        match &self.outcomes[..] {
            [Outcome::Connected { socket, .. }] => socket,
            other => panic!("not one connection: {other:?}"),
        }
    }

    fn cause(&self) -> &Cause {
        match &self.outcomes[..] {
            [Outcome::Failed { cause, .. }] => cause,
            other => panic!("not one failure: {other:?}"),
        }
    }
}

const MILLISECOND: Duration = Duration::from_millis(1);

/// Repeats `step` until it answers true.
#[track_caller]
fn until(mut step: impl FnMut() -> bool) {
    let watchdog = Instant::now() + Duration::from_secs(60);
    while !step() {
        assert!(Instant::now() < watchdog, "it hangs");
        std::thread::yield_now();
    }
}

/// Runs both sides until each has an outcome and no other socket.
#[track_caller]
fn settle(a: &mut Side, b: &mut Side) {
    until(|| {
        [&mut *a, &mut *b].into_iter().fold(true, |done, side| {
            side.step(MILLISECOND);
            done && !side.outcomes.is_empty() && side.connector.sockets.is_empty()
        })
    });
}

#[track_caller]
fn assert_joined(from: &OwnedFd, to: &OwnedFd) {
    until(|| socket::send(from, b"ping").is_ok());
    let mut got = Vec::new();
    until(|| {
        socket::receive(to, &mut got, 16).unwrap();
        got.len() >= 4
    });
    assert_eq!(got, b"ping");
}

#[track_caller]
fn assert_connect(a: &mut Side, b: &mut Side) {
    settle(a, b);
    assert_joined(a.socket(), b.socket());
    assert_joined(b.socket(), a.socket());
}
