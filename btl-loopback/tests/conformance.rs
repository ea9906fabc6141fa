//! The conformance suite on loopback.

btl::conformance_suite!(|| btl::Node::builder().with(btl_loopback::Loopback));
