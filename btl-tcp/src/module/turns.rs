//! One turn of moving bytes: what was held back, the hot sockets, and now and then the rest.

use std::mem::MaybeUninit;
use std::time::Instant;

use btl::Peer;
use btl::transport::Sink;
use btl::transport::connect::Lane;
use rustix::event::epoll::EventFlags;

use super::TcpModule;
use crate::link::{Link, Shared};
use crate::poller::Source;

/// The most sockets that one poll attends to. Epoll takes turns among those that are ready.
const EVENTS: usize = 64;

impl TcpModule {
    pub(super) fn take_turn(&mut self, poll: bool, sink: &mut dyn Sink) -> bool {
        let mut moved = self.pump();
        let mut place = 0;
        while let Some((peer, lane)) = self.shared.poller.hot(place) {
            moved |= self.attend(peer, lane, true, sink);
            place += 1;
        }
        if poll {
            moved |= self.poll(sink);
        }
        self.check(sink) | moved
    }

    /// Gives each listed peer a turn at writing.
    #[inline]
    pub(super) fn pump(&mut self) -> bool {
        let mut moved = false;
        let waiting = self.listed.len();
        for place in 0..waiting {
            if let Some(endpoint) = self.peers.connected(self.listed[place]) {
                moved |= endpoint.pump(&mut self.shared);
                endpoint.delist();
                endpoint.enlist(&mut self.listed);
            }
        }
        self.listed.drain(..waiting);
        moved
    }

    #[inline]
    fn attend(&mut self, peer: Peer, lane: Lane, writable: bool, sink: &mut dyn Sink) -> bool {
        let Some(endpoint) = self.peers.connected(peer) else {
            return false;
        };
        let moved = (endpoint.place(lane))
            .is_some_and(|place| endpoint.attend(place, writable, &mut self.shared, sink));
        endpoint.enlist(&mut self.listed);
        moved
    }

    /// Attends to the sockets that epoll finds ready, and lets quiet ones cool.
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let now = Instant::now();
        self.for_each_hot(|link, shared| {
            shared.poller.cool(&mut link.watch, now);
            link.rewatch(shared);
        });
        self.shared.traffic.polls += 1;
        let mut moved = false;
        let mut events = [MaybeUninit::uninit(); EVENTS];
        for event in self.shared.poller.poll(&mut events, now) {
            match Source::of(event) {
                // It stays ready until the node calls `service`.
                Source::Connector => {}
                Source::Link { peer_index, lane } => {
                    let writable = { event.flags }.contains(EventFlags::OUT);
                    if let Some(peer) = self.peers.0.peer_at(peer_index) {
                        moved |= self.attend(peer, lane, writable, sink);
                    }
                }
            }
        }
        moved
    }

    /// `visit` may take the link out of the hot set.
    pub(super) fn for_each_hot(&mut self, mut visit: impl FnMut(&mut Link, &mut Shared)) {
        for place in (0..self.shared.poller.hot_count()).rev() {
            if let Some((peer, lane)) = self.shared.poller.hot(place)
                && let Some(endpoint) = self.peers.connected(peer)
                && let Some(place) = endpoint.place(lane)
            {
                visit(&mut endpoint.links[place], &mut self.shared);
                endpoint.enlist(&mut self.listed);
            }
        }
    }
}
