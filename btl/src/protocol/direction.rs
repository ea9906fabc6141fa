//! Which way a connection's streamed messages have lately gone.

/// How many bytes it takes to forget.
const MEMORY: i64 = 16 << 20;
/// A received byte counts as much as this many sent ones.
const RECEIVED_WEIGHT: i64 = 4;

#[derive(Default)]
pub(super) struct Direction {
    /// The bytes sent, less the weighted bytes received.
    balance: i64,
}

impl Direction {
    pub(super) fn note_sent(&mut self, len: u64) {
        self.add(1, len);
    }

    pub(super) fn note_received(&mut self, len: u64) {
        self.add(-RECEIVED_WEIGHT, len);
    }

    fn add(&mut self, weight: i64, len: u64) {
        let len = len.min(2 * MEMORY as u64) as i64;
        self.balance = (self.balance + weight * len).clamp(-MEMORY, MEMORY);
    }

    /// Whether the peer streams little, beside what it is sent.
    pub(super) fn is_outward(&self) -> bool {
        self.balance >= 0
    }
}

#[test]
fn old_traffic_is_forgotten() {
    let mut direction = Direction::default();
    direction.note_received(u64::MAX);
    direction.note_sent(15 << 20);
    assert!(!direction.is_outward());
    direction.note_sent(1 << 20);
    assert!(direction.is_outward());
    direction.note_sent(u64::MAX);
    direction.note_received(5 << 20);
    assert!(!direction.is_outward());
}
