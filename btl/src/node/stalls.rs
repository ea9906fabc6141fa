//! The tracing event for work that has stopped moving.

use std::time::Instant;

use super::Node;
use crate::clock::Tick;

/// How many checks make up `btl.stall_warning`. Counting checks and not time keeps a node that was
/// itself busy from blaming its peers.
const CHECKS: u32 = 4;

impl Node {
    /// When the next check is due, if any peer has work that could stall.
    pub(super) fn next_stall_check(&mut self, now: Instant) -> Option<Instant> {
        let period = self.engine.config().stall_warning / CHECKS;
        self.stall_check =
            (self.engine.has_unfinished_work()).then(|| self.stall_check.unwrap_or(now + period));
        self.stall_check
    }

    pub(super) fn check_stalls(&mut self, now: Instant) {
        if self.stall_check.take_if(|due| *due <= now).is_some() {
            for peer in self.engine.count_stalls(CHECKS) {
                let Some(snapshot) = self.peer_snapshot(peer, Tick::now()) else {
                    continue;
                };
                let Some(oldest) = snapshot.oldest else {
                    continue;
                };
                tracing::warn!(
                    peer = peer.index(),
                    node = snapshot.node,
                    transport = snapshot.transport,
                    operation = %oldest.kind,
                    bytes = oldest.bytes,
                    age = ?oldest.age,
                    waits_for = %oldest.waits_for,
                    last_heard = ?snapshot.last_heard,
                    "work for a peer makes no progress"
                );
            }
        }
        self.next_stall_check(now);
    }
}
