//! Whole nodes on a real device.

use btl::{Builder, Node};
use btl_openib::OpenIb;

fn node(method: &str) -> Builder {
    let builder = Node::builder().with(OpenIb);
    let builder = builder.param("openib.control_if_include", "lo");
    builder.param("openib.cpc_include", method)
}

mod conformance_socket {
    btl::conformance_suite!(|| crate::node("socket"));
}

mod conformance_rdmacm {
    btl::conformance_suite!(|| crate::node("rdmacm"));
}
