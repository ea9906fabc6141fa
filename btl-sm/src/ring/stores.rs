//! Whether long frames are written through the cache or around it.
//!
//! Between cores that share a cache, ordinary stores are the faster by half. Between chiplets or
//! sockets each of them must first take its line from the reader, and streaming stores to memory
//! win. A scheduler or hypervisor can change which case holds at any time, so the writer times a
//! frame of each kind now and then.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stores {
    Cached,
    Streaming,
}

/// Shorter frames cannot be timed well, and gain little.
pub(super) const WORTH_CHOOSING: usize = 4 << 10;

/// One frame of each kind is timed in this many.
const PERIOD: u32 = 256;

#[derive(Default)]
pub(super) struct Chooser {
    frames: u32,
    /// The last three costs of each kind, in nanoseconds per KiB.
    costs: [[u32; 3]; 2],
    streams: bool,
}

impl Chooser {
    /// The stores for the next frame, and whether to [`record`](Self::record) their time.
    #[inline]
    pub(super) fn next(&mut self) -> (Stores, bool) {
        self.frames = self.frames.wrapping_add(1);
        match self.frames % PERIOD {
            0 => (Stores::Cached, true),
            half if half == PERIOD / 2 => (Stores::Streaming, true),
            _ if self.streams => (Stores::Streaming, false),
            _ => (Stores::Cached, false),
        }
    }

    pub(super) fn record(&mut self, stores: Stores, len: usize, took: Duration) {
        let costs = &mut self.costs[stores as usize];
        costs.rotate_left(1);
        costs[2] = (took.as_nanos() * 1024 / len as u128)
            .try_into()
            .unwrap_or(u32::MAX);
        // The least of three ignores page faults and interrupts. Streaming must win clearly,
        // because the reader then has to go to memory.
        let [cached, streaming] = self
            .costs
            .map(|costs| u64::from(costs.into_iter().min().unwrap_or(0)));
        self.streams = streaming > 0 && 2 * cached > 3 * streaming;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 25600 frames are streamed, when each kind costs this many microseconds.
    fn streamed(chooser: &mut Chooser, cached: u64, streaming: u64) -> usize {
        let is_streamed = |_: &u32| {
            let (stores, timed) = chooser.next();
            if timed {
                let took = Duration::from_micros([cached, streaming][stores as usize]);
                chooser.record(stores, 16 << 10, took);
            }
            stores == Stores::Streaming
        };
        (0..25600).filter(is_streamed).count()
    }

    #[test]
    fn follows_whichever_is_clearly_faster() {
        let mut chooser = Chooser::default();
        assert_eq!(streamed(&mut chooser, 10, 9), 100);
        assert!(streamed(&mut chooser, 40, 9) > 24000);
        assert!(streamed(&mut chooser, 5, 9) < 600);
    }
}
