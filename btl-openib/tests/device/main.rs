//! Whole nodes on a real device.

mod address;
mod allocation;
mod isolation;
mod memory;
mod pair;
mod rdmacm;

use btl::{Builder, Node};
use btl_openib::OpenIb;

fn configured(builder: Builder, method: &str) -> Builder {
    let builder = builder.param("openib.control_if_include", "lo");
    builder.param("openib.cpc_include", method)
}

fn node(method: &str) -> Builder {
    configured(Node::builder().with(OpenIb), method)
}

mod conformance_socket {
    btl::conformance_suite!(|| crate::node("socket"));
}

mod conformance_rdmacm {
    btl::conformance_suite!(|| crate::node("rdmacm"));
}

/// Soft-RoCE promises no write order, but copies a packet front to back.
#[test]
fn small_messages_through_the_ring() {
    let node = || node("socket").param("openib.assume_write_order", true);
    let mut pair = pair::Pair::new(node(), node());
    (0..500).for_each(|trip| pair.ping(&pair::pattern(trip, trip % 200)));
    assert!(pair.counter(0, "ring_packets") > 400);
    drop(pair);
    btl::conformance::checks::sleepers_are_woken(&node);
}
