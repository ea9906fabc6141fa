//! Rejections that the kernel really sends, because the listener drops the request.

use btl::Node;
use btl_openib::OpenIbOver;
use btl_openib::verbs::real::Real;
use btl_openib::verbs::{Call, Faulty};

use crate::pair::{Pair, TAG};

fn pair(verbs: &Faulty<Real>) -> Pair {
    let node = || {
        let builder = Node::builder().with(OpenIbOver {
            verbs: verbs.clone(),
            sim_sockets: None,
        });
        crate::configured(builder, "rdmacm").param("btl.connect_attempts", 3)
    };
    Pair::new(node(), node())
}

#[test]
fn a_rejected_request_is_made_again() {
    let verbs = Faulty::new(Real);
    verbs.faults().once(Call::CmAccept, 0, libc::ENOMEM);
    let mut pair = pair(&verbs);
    pair.ping(b"second time lucky");
    assert!(pair.counter(0, "retries") + pair.counter(1, "retries") > 0);
}

#[test]
fn rejections_use_up_the_budget_and_are_named() {
    let verbs = Faulty::new(Real);
    verbs.faults().always(Call::CmAccept, libc::ENOMEM);
    let mut pair = pair(&verbs);
    pair.nodes[0].send(pair.peers[0], TAG, b"never").unwrap();
    let error = pair.until(|pair| pair.lost.pop());
    assert!(
        error.contains("3 attempt(s)") && error.contains("rejected"),
        "{error}"
    );
}
