//! The conformance suite on shared memory.

use btl::Node;
use btl_sm::Sm;

mod by_default {
    use super::*;

    btl::conformance_suite!(|| Node::builder().with(Sm));
}

mod through_the_smallest_ring {
    use super::*;

    btl::conformance_suite!(|| {
        let builder = Node::builder().with(Sm).param("sm.single_copy", false);
        builder.param("sm.ring_size", "16k")
    });
}
