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
    // They go one at a time, so some are still queued when the message is announced.
    for _ in 0..200 {
        node.node
            .get(peers.0, &region.key(), 0, vec![0; 10_000])
            .unwrap();
    }
    // It needs nearly all that one peer may hold of the pool, which leaves too little for a get.
    let message = vec![7; node.node.pool_usage().capacity / 4 - 5000];
    other
        .node
        .send_owned(peers.1, Tag::new(1), message.clone())
        .unwrap();
    node.expect_from(&mut other, &[message]);
}
