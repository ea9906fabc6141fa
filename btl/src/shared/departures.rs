//! The peers that have gone, and have left deliveries in the inbox.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::Peer;

/// For how many peers `Joined`, `Left` and the like are kept when nobody takes them.
const KEPT_DEPARTURES: usize = 1024;

pub(super) struct Departures {
    /// How long a departed client's messages are kept before a new client may displace them.
    pub(super) grace: Duration,
    /// The clients that have messages here: how many, and when their grace ends.
    clients: HashMap<Peer, (usize, Instant)>,
    by_age: BTreeSet<(Instant, Peer)>,
    /// The peers that may have left other deliveries, oldest first.
    departed_peers: VecDeque<Peer>,
}

impl Departures {
    pub(super) fn new(grace: Duration) -> Self {
        Self {
            grace,
            clients: HashMap::new(),
            by_age: BTreeSet::new(),
            departed_peers: VecDeque::new(),
        }
    }

    #[inline]
    pub(super) fn clients(&self) -> usize {
        self.clients.len()
    }

    /// The client whose grace ends first, and when.
    pub(super) fn oldest(&self) -> Option<(Instant, Peer)> {
        self.by_age.first().copied()
    }

    pub(super) fn add_client(&mut self, client: Peer, messages: usize) {
        self.remove_client(client);
        let until = Instant::now() + self.grace;
        self.clients.insert(client, (messages, until));
        self.by_age.insert((until, client));
    }

    /// Answers whether the client was listed.
    pub(super) fn remove_client(&mut self, client: Peer) -> bool {
        (self.clients.remove(&client)).is_some_and(|it| self.by_age.remove(&(it.1, client)))
    }

    /// Answers whether it was the last message of a listed client.
    pub(super) fn note_taken(&mut self, peer: Peer) -> bool {
        self.clients.get_mut(&peer).is_some_and(|(messages, _)| {
            *messages -= 1;
            *messages == 0
        }) && self.remove_client(peer)
    }

    /// Keeps this peer's `Left` and similar deliveries. Past the limit, it returns the oldest peer,
    /// whose deliveries must be dropped.
    pub(super) fn keep_departure(&mut self, peer: Peer) -> Option<Peer> {
        self.departed_peers.push_back(peer);
        (self.departed_peers.len() > KEPT_DEPARTURES).then(|| self.departed_peers.pop_front())?
    }
}
