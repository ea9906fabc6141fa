//! A peer that sends nonsense, or scribbles on shared memory, loses its connection and no more.

mod play;
mod scribble;
mod wire;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use btl_tests::Watchdog;

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: it came from `System`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// How many of `runs` seeded plays end in a loss.
fn losses(runs: u64, play: fn(&[u8]) -> Vec<String>) -> usize {
    let _watchdog = Watchdog::start();
    let lost = (0..runs).filter(|&seed| {
        let mut input = vec![0; 40 + seed as usize % 300];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        println!("seed {seed}");
        !play(&input).is_empty()
    });
    let lost = lost.count();
    let largest = LARGEST.load(Relaxed);
    assert!(largest <= 2 << 20, "{largest} bytes were allocated at once");
    lost
}

#[test]
fn a_peer_that_sends_nonsense_is_dropped() {
    let lost = losses(3000, wire::tamper_with_frames);
    assert!(lost > 1500, "only {lost} were");
}

#[test]
fn a_peer_that_scribbles_on_the_ring_is_dropped() {
    let lost = losses(400, scribble::scribble_on_rings);
    assert!(lost > 10, "only {lost} were");
}
