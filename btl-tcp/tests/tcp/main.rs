//! Nodes on TCP, over loopback and between made-up hosts.

mod batching;
mod connecting;
mod failure;
mod network;
mod rails;
mod rank;
mod zero_copy;

fn on_loopback() -> btl::Builder {
    let builder = btl::Node::builder().with(btl_tcp::Tcp);
    builder.param("tcp.if_include", "lo")
}

mod conformance {
    btl::conformance_suite!(super::on_loopback);
}

/// Nearly every write is partial, and nearly every message is fetched.
mod cramped_conformance {
    btl::conformance_suite!(|| super::on_loopback()
        .param("tcp.eager_limit", "1k")
        .param("tcp.fetch_from", "4k")
        .param("tcp.chunk_size", "5000")
        .param("tcp.batch_size", "3000")
        .param("tcp.unsent_limit", "4k"));
}
