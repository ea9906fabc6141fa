//! Transfers that compete for the staging pool.

use btl::{Access, Tag};
use btl_openib::verbs::sim::{Profile, Sim};

use crate::rollback::Cluster;
use crate::station::Station;

#[test]
fn a_staged_get_does_not_wait_for_pool_that_a_fetch_behind_it_holds() {
    let mut cluster = Cluster::new(Profile::infiniband());
    let mut open = || {
        let builder = cluster.host().1.param("openib.max_reads", 1);
        Station::<Sim>::open(builder).unwrap()
    };
    let (mut node, mut other) = (open(), open());
    let peers = node.meet(&mut other);
    node.converse(&mut other, peers);
    let region = other.node.allocate_region(10_000, Access::READ).unwrap();
    // The first use of a region takes a round trip, which the message would overtake.
    node.node
        .get(peers.0, &region.key(), 0, vec![0; 8])
        .unwrap();
    node.converse(&mut other, peers);
    node.converse(&mut other, peers);
    // The short ones need no pool and go one at a time, so the last is still queued when the
    // message is announced.
    for len in [8; 200].into_iter().chain([10_000]) {
        node.node
            .get(peers.0, &region.key(), 0, vec![0; len])
            .unwrap();
    }
    node.progress();
    // It needs nearly all that one peer may hold of the pool, which leaves too little for a get.
    let message = vec![7; node.node.pool_usage().capacity / 4 - 5000];
    other
        .node
        .send_owned(peers.1, Tag::new(1), message.clone())
        .unwrap();
    node.expect_from(&mut other, &[message]);
}
