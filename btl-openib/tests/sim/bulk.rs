//! Large messages and one-sided operations.

use btl::{Access, Bytes};
use btl_openib::verbs::sim::{Fabric, PortProfile, Profile};

use crate::job::{Job, TAG, pattern};

/// Puts `len` bytes, checks them in the region, and gets them back.
pub(crate) fn put_and_get(job: &mut Job, len: usize) {
    let region = job[1].node.allocate_region(len, Access::ALL).unwrap();
    let (peer, data) = (job[0].peers[1], pattern(len, len));
    let put = job[0]
        .node
        .put(peer, &region.key(), 0, data.clone())
        .unwrap();
    job.success(0, put);
    let mut seen = vec![0; len];
    region.read(0, &mut seen).unwrap();
    assert!(seen == data);
    let get = job[0]
        .node
        .get(peer, &region.key(), 0, vec![0; len])
        .unwrap();
    assert!(job.success(0, get).buffer.into_vec() == data);
    let revoked = job[1].node.revoke(region).unwrap();
    job.success(1, revoked);
}

#[test]
fn transfers_are_split_by_the_smaller_of_the_ports_limits() {
    let mut short = Profile::infiniband();
    short.ports[0].max_message = 100_000;
    let job = Job::on(Fabric::new(1)).with(vec![Profile::infiniband()], &[]);
    let mut job = job.with(vec![short], &[]).introduced();
    put_and_get(&mut job, 1_000_001);
    assert_eq!(job[0].host.counts().reads, 11);
    assert_eq!(job[0].counter("staged_bytes"), 0);
}

#[test]
fn every_length_around_a_change_of_method_arrives() {
    let mut job = Job::new(2, Profile::soft_roce(), &[]);
    for edge in [256, 4 << 10, 32 << 10, 64 << 10, 256 << 10, 4 << 20] {
        (edge - 1..=edge + 1).for_each(|len| put_and_get(&mut job, len));
    }
}

#[test]
fn rails_share_a_transfer_by_bandwidth() {
    let mut device = Profile::infiniband();
    device.ports.push(PortProfile {
        megabits: device.ports[0].megabits / 4,
        ..device.ports[0].clone()
    });
    let mut job = Job::new(2, device, &[]);
    (0..4).for_each(|_| put_and_get(&mut job, 5 << 20));
    let ratio = job[0].counter("bytes.sim0:1") as f64 / job[0].counter("bytes.sim0:2") as f64;
    assert!((3.5..4.5).contains(&ratio), "{ratio}");
}

#[test]
fn memory_that_cannot_be_registered_is_copied() {
    // With room for the pool, and without.
    for spare in [2 << 20, 0] {
        let classes = ("openib.receive_queues", "P,256,128:S,4096,64:S,65536,64");
        let params = [("btl.pool_size", "1m"), classes];
        let mut roomy = Job::new(2, Profile::infiniband(), &params);
        roomy.ping(0, 1);
        let mut tight = Profile::infiniband();
        tight.locked_memory = roomy[0].host.live().registered_bytes + spare;
        let job = Job::on(Fabric::new(1).with_reordering()).with(vec![tight], &params);
        let mut job = job.with(vec![Profile::infiniband()], &params).introduced();
        put_and_get(&mut job, 3 << 20);
        assert_eq!(job[0].counter("staged_bytes"), 6 << 20);
        for (from, to) in [(0, 1), (1, 0)] {
            let (peer, data) = (job[from].peers[to], pattern(from, 3 << 20));
            job[from].node.send_owned(peer, TAG, data.clone()).unwrap();
            job.expect(to, from, &data);
        }
        assert_eq!(job[0].shown("cannot register memory"), 1);
    }
}

#[test]
fn operations_in_flight_share_a_registration_that_ends_with_them() {
    let mut job = Job::new(2, Profile::infiniband(), &[]);
    let region = job[1].node.allocate_region(1 << 20, Access::ALL).unwrap();
    let (peer, data) = (job[0].peers[1], Bytes::from(pattern(0, 1 << 20)));
    let attach = job[0].node.put(peer, &region.key(), 0, vec![0]).unwrap();
    job.success(0, attach);
    let before = job[0].host.live().mrs;
    let puts = [(); 8].map(|()| {
        job[0]
            .node
            .put(peer, &region.key(), 0, data.clone())
            .unwrap()
    });
    for put in puts {
        job.success(0, put);
    }
    assert_eq!(job[0].counter("registrations"), 1);
    assert_eq!(job[0].host.live().mrs, before);
    assert!(data.is_unique());
}

#[test]
fn sixteen_ranks_gather_through_a_small_pool_and_few_reads() {
    let params = [("btl.pool_size", "512k"), ("openib.max_reads", "2")];
    for seed in 0..3 {
        let job = Job::on(Fabric::new(seed).with_reordering());
        let job = (0..16).fold(job, |job, _| job.with(vec![Profile::infiniband()], &params));
        let mut job = job.introduced();
        let messages =
            (0..8).flat_map(|iteration| (1..16).map(move |rank| (rank, 16 * iteration + rank)));
        for (rank, number) in messages.clone() {
            let (peer, data) = (job[rank].peers[0], pattern(number, 100_000 + number));
            job[rank].node.send_owned(peer, TAG, data).unwrap();
        }
        for (rank, number) in messages {
            job.expect(0, rank, &pattern(number, 100_000 + number));
        }
        let pool = job[0].node.pool_usage();
        assert!(pool.stalls > 0 && pool.free == pool.capacity);
        assert!(job[0].counter("read_stalls") > 0);
    }
}
