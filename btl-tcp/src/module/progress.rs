//! One `progress`: pending writes, then the hot sockets, and periodically epoll for the rest.

use std::time::Instant;

use btl::Peer;
use btl::transport::connect::Lane;
use btl::transport::{ReadyList, Sink};

use super::TcpModule;
use crate::connection::{Connection, Shared};
use crate::poller::Source;

/// The most sockets that one poll handles. Epoll takes turns among those that are ready.
const EVENTS: usize = 64;

impl TcpModule {
    pub(super) fn poll_once(&mut self, poll: bool, sink: &mut dyn Sink) -> bool {
        let mut moved = self.write_pending();
        let mut index = 0;
        while let Some((peer, lane)) = self.shared.poller.hot(index) {
            moved |= self.handle_io(peer, lane, true, sink);
            index += 1;
        }
        if poll {
            moved |= self.poll(sink);
        }
        self.check(sink) | moved
    }

    /// Writes once for each pending peer.
    #[inline]
    pub(super) fn write_pending(&mut self) -> bool {
        let mut moved = false;
        let waiting = self.pending.len();
        for index in 0..waiting {
            if let Some(endpoint) = self.peers.connected(self.pending[index]) {
                moved |= endpoint.write_pending(&mut self.shared);
                endpoint.clear_pending();
                endpoint.mark_pending(&mut self.pending);
            }
        }
        self.pending.drain(..waiting);
        moved
    }

    #[inline]
    fn handle_io(&mut self, peer: Peer, lane: Lane, writable: bool, sink: &mut dyn Sink) -> bool {
        let Some(endpoint) = self.peers.connected(peer) else {
            return false;
        };
        let moved = (endpoint.index_of(lane))
            .is_some_and(|index| endpoint.handle_io(index, writable, &mut self.shared, sink));
        endpoint.mark_pending(&mut self.pending);
        moved
    }

    /// Handles the sockets that epoll finds ready, and takes idle ones out of the hot set.
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let now = Instant::now();
        self.for_each_hot(|connection, shared| {
            shared
                .poller
                .expire_if_idle(&mut connection.poll_state, now);
            connection.update_interest(shared);
        });
        self.shared.traffic.polls += 1;
        let mut moved = false;
        let mut list = ReadyList::<EVENTS>::default();
        for ready in self.shared.poller.poll(&mut list, now) {
            match Source::of(ready) {
                // It stays ready until the node calls `service`.
                Source::Connector => {}
                Source::Connection { peer_index, lane } => {
                    if let Some(peer) = self.peers.0.peer_at(peer_index) {
                        moved |= self.handle_io(peer, lane, ready.is_writable, sink);
                    }
                }
            }
        }
        moved
    }

    /// `visit` may take the connection out of the hot set.
    pub(super) fn for_each_hot(&mut self, mut visit: impl FnMut(&mut Connection, &mut Shared)) {
        for index in (0..self.shared.poller.hot_count()).rev() {
            if let Some((peer, lane)) = self.shared.poller.hot(index)
                && let Some(endpoint) = self.peers.connected(peer)
                && let Some(index) = endpoint.index_of(lane)
            {
                visit(&mut endpoint.connections[index], &mut self.shared);
                endpoint.mark_pending(&mut self.pending);
            }
        }
    }
}
