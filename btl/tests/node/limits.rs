//! A call beyond a limit is refused, and the node goes on.

use btl::{Access, Error, Node};
use btl_loopback::Loopback;

use crate::TAG;
use crate::bounds::connected;
use crate::support::{Probe, drive};

fn loopback() -> btl::Builder {
    Node::builder().with(Loopback)
}

#[test]
fn too_many_addresses_add_nobody() {
    let [mut a, b] = [(); 2].map(|()| Probe::new(loopback()));
    let addresses = vec![b.node.address().clone(); Node::MAX_PEERS + 1];
    let error = a.node.add_procs(&addresses).unwrap_err();
    assert!(
        matches!(
            error,
            Error::TooManyPeers {
                limit: Node::MAX_PEERS,
                ..
            }
        ),
        "{error}"
    );
    assert_eq!(a.node.peers().count(), 0);
    a.add(&b);
}

#[test]
fn operations_in_flight_stop_at_their_limit() {
    let ([mut a, mut b], [peer, _]) = connected(|| loopback().param("btl.max_operations", 3));
    let mut send = || a.node.send_owned(peer, TAG, vec![5; 100_000]);
    for _ in 0..3 {
        send().unwrap();
    }
    let rejected = send().unwrap_err();
    assert!(rejected.error.is_would_block(), "{rejected}");
    assert_eq!(rejected.buffer.len(), 100_000);
    drive([&mut a, &mut b], |[_, b]| b.messages.len() == 3);
}

#[test]
fn queued_bytes_stop_at_their_limit_but_an_empty_queue_takes_any_message() {
    let builder = || loopback().param("btl.queue_limit", "1k");
    for (len, fitting) in [(500, 2), (100_000, 1)] {
        let [mut a, mut b] = [(); 2].map(|()| Probe::new(builder()));
        // Nothing can leave before the other side has added this one.
        let peer = a.add(&b);
        for _ in 0..fitting {
            a.node.send(peer, TAG, &vec![1; len]).unwrap();
        }
        let error = a.node.send(peer, TAG, &vec![1; len]).unwrap_err();
        assert!(error.is_would_block(), "{error}");
        b.add(&a);
        drive([&mut a, &mut b], |[_, b]| b.messages.len() == fitting);
    }
}

#[test]
fn a_region_that_cannot_be_mapped_is_an_error() {
    let mut node = loopback().open().unwrap();
    let mut refusal = |len| {
        node.allocate_region(len, Access::ALL)
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(usize::MAX).starts_with("cannot allocate a region"));
    let beyond_the_address_space = refusal(1 << 62);
    assert!(beyond_the_address_space.contains("the size asked for"));
    node.allocate_region(8, Access::ALL).unwrap();
}
