//! Adding peers takes work and memory in proportion to their number.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

use btl::Address;
use btl_openib::verbs::Call;
use btl_openib::verbs::sim::Profile;

use crate::rollback::Cluster;

/// Counts by thread, so that other tests do not disturb it.
struct Counting;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every request goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// As they would come from a launcher, sharing no memory with the originals.
fn add(node: &mut btl::Node, addresses: &[Address], per_call: usize) {
    for chunk in addresses.chunks(per_call) {
        let received = chunk
            .iter()
            .map(|address| Address::from_bytes(address.as_bytes()).unwrap());
        node.add_procs(&received.collect::<Vec<_>>()).unwrap();
    }
}

#[test]
fn ten_thousand_peers_cost_under_a_kibibyte_each() {
    let mut cluster = Cluster::new(Profile::infiniband());
    // What is kept for a peer includes the address of its control socket.
    cluster.sim_sockets = None;
    let addresses = cluster.absent(10_001);
    for per_call in [1, 10_000] {
        let (sim, mut station) = cluster.station();
        add(&mut station.node, &addresses[..1], 1);
        let (objects, allocated, freed) = (sim.live(), ALLOCATED.get(), FREED.get());
        add(&mut station.node, &addresses[1..], per_call);
        let allocated = ALLOCATED.get() - allocated;
        let kept = allocated - (FREED.get() - freed);
        println!(
            "{per_call} a call: {} bytes kept and {} allocated for each peer",
            kept / 10_000,
            allocated / 10_000
        );
        assert!(kept < 10_000 * 1024);
        // Anything that copied a table in each call would be far above this.
        assert!(allocated < 10_000 * 8192);
        assert!(sim.faults().count(Call::ResizeCq) <= 2 * 10_000 / per_call as u64);
        assert_eq!(
            sim.live(),
            objects,
            "no device object is made for an unconnected peer"
        );
        assert_eq!(
            station.sizes(),
            (10_001, [(2_600_772, 2_600_772), (2_600_612, 2_600_612)])
        );
    }
}

#[test]
#[ignore = "a benchmark: run it with --ignored --nocapture"]
fn time_to_add_and_delete() {
    let mut cluster = Cluster::new(Profile::infiniband());
    let addresses = cluster.absent(40_001);
    for peers in [2_500, 10_000, 40_000] {
        for per_call in [1, peers] {
            let (_, mut station) = cluster.station();
            add(&mut station.node, &addresses[..1], 1);
            let start = Instant::now();
            add(&mut station.node, &addresses[1..=peers], per_call);
            let added = start.elapsed();
            for chunk in station.node.peers().collect::<Vec<_>>()[1..].chunks(per_call) {
                station.node.del_procs(chunk).unwrap();
            }
            let (added, deleted) = (
                added / peers as u32,
                (start.elapsed() - added) / peers as u32,
            );
            println!(
                "{peers} peers, {per_call} a call: {added:?} to add and {deleted:?} to delete each"
            );
        }
    }
}
