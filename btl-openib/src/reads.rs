//! The limit on a node's RDMA reads and atomics in flight.

use std::collections::VecDeque;

use btl::Peer;

/// No peer has more than this fraction of the limit, or of what the other peers leave of it.
const SHARES: u32 = 4;

/// Peers that find the limit reached take turns, a read each, in the order they came.
#[derive(Debug)]
pub(crate) struct ReadLimit {
    limit: u32,
    in_flight: u32,
    /// Those of them on links that have fallen silent, which do not count.
    pub(crate) stalled: u32,
    waiters: VecDeque<Peer>,
    pub(crate) stalls: u64,
}

impl ReadLimit {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            limit,
            in_flight: 0,
            stalled: 0,
            waiters: VecDeque::new(),
            stalls: 0,
        }
    }

    /// Whether a peer with `own` reads in flight may start another. If not, it must ask again or
    /// call [`remove_waiter`](Self::remove_waiter).
    pub(crate) fn may_start(&mut self, peer: Peer, own: u32) -> bool {
        if own > 0 && SHARES * own >= self.limit.min(self.free() + own) {
            self.remove_waiter(peer);
            return false;
        }
        let first = self.waiters.front().is_none_or(|&first| first == peer);
        if first && self.free() > 0 {
            return true;
        }
        if !self.waiters.contains(&peer) {
            self.waiters.push_back(peer);
            self.stalls += 1;
        }
        false
    }

    pub(crate) fn start(&mut self, peer: Peer) {
        self.in_flight += 1;
        self.remove_waiter(peer);
    }

    pub(crate) fn finish(&mut self, count: u32) {
        self.in_flight -= count;
    }

    pub(crate) fn remove_waiter(&mut self, peer: Peer) {
        self.waiters.retain(|&waiter| waiter != peer);
    }

    /// Whether the first waiter could start a read now.
    pub(crate) fn has_turn(&self) -> bool {
        !self.waiters.is_empty() && self.free() > 0
    }

    fn free(&self) -> u32 {
        (self.limit).saturating_sub(self.in_flight.saturating_sub(self.stalled))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_who_waited_go_first_and_in_order() {
        let [a, b, c] = [0, 1, 2].map(Peer::for_tests);
        let mut reads = ReadLimit::new(1);
        assert!(reads.may_start(a, 0));
        reads.start(a);
        assert!(!reads.may_start(c, 0) && !reads.may_start(b, 0));
        for (next, others) in [(c, [a, b]), (b, [a, c]), (a, [b, c])] {
            reads.finish(1);
            assert!(others.iter().all(|&other| !reads.may_start(other, 0)));
            assert!(reads.may_start(next, 0));
            reads.start(next);
        }
    }

    #[test]
    fn one_peer_cannot_take_them_all() {
        let mut reads = ReadLimit::new(8);
        assert!(!reads.may_start(Peer::for_tests(0), 2));
        assert!(reads.may_start(Peer::for_tests(1), 0));
    }
}
