//! The small-message path allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

use btl::Event;

use crate::pair::{PATIENCE, Pair, TAG};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's terms are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms are the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Sends bursts back and forth, and says how many allocations that took.
fn exchange(pair: &mut Pair, burst: usize, message: &[u8]) -> u64 {
    let (before, start) = (ALLOCATIONS.get(), Instant::now());
    for side in (0..2).cycle().take(100) {
        for _ in 0..burst {
            pair.nodes[side]
                .send(pair.peers[side], TAG, message)
                .unwrap();
        }
        let mut arrived = 0;
        while arrived < burst {
            assert!(start.elapsed() < PATIENCE, "hung");
            for node in &mut pair.nodes {
                let count =
                    |event: Event<'_>| arrived += usize::from(matches!(event, Event::Message(_)));
                node.progress(count).unwrap();
            }
        }
    }
    ALLOCATIONS.get() - before
}

#[test]
fn messages_allocate_nothing() {
    // The periodic look at connections allocates, so it is put off.
    let node = || crate::node("socket").param("btl.peer_timeout", "1h");
    let mut pair = Pair::new(node(), node());
    pair.ping(b"");
    for (burst, len) in [(1, 8), (64, 8), (1, 4000), (4, 4000)] {
        let message = vec![1; len];
        exchange(&mut pair, burst, &message);
        // A packet that overtakes another is copied aside, and the first few copies need memory.
        let fewest = (0..5)
            .map(|_| exchange(&mut pair, burst, &message))
            .find(|&n| n == 0);
        assert_eq!(fewest, Some(0), "in bursts of {burst} × {len} bytes");
    }
}
