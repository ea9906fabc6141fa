//! Damaged handshakes and packets cost their own connection at most.

use btl_openib::fuzz::{DUE, Damage};
use btl_openib::verbs::sim::{Fabric, Profile};

use crate::job::{Job, STEP, TAG, pattern};

/// Has ranks 0 and 1 exchange messages of every class under `seed`'s damage, and says whether
/// either lost the other. Dropping the job checks that nothing hangs or is left behind.
fn ends_in_a_loss(seed: u64) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let (device, method) = match random.bool() {
        true => (Profile::infiniband(), "socket"),
        false => (Profile::soft_roce(), "rdmacm"),
    };
    let params = [
        ("openib.cpc_include", method),
        ("openib.receive_queues", "P,256,16:S,4096,16:S,16384,8"),
        ("openib.eager_rdma_threshold", "2"),
        ("btl.allocation_limit", "1m"),
        ("btl.pool_size", "256k"),
        ("btl.close_timeout", "50ms"),
    ];
    let job = Job::on(Fabric::new(seed).with_reordering());
    let mut job = (0..3)
        .fold(job, |job, _| job.with(vec![device.clone()], &params))
        .introduced();

    // The first two things carried are the hellos. Packets have their headers in front.
    let (after, offset) = match random.bool() {
        true => (random.usize(..2), random.usize(..256)),
        false => (random.usize(2..40), random.usize(..24)),
    };
    let byte = [0, 1, 255, random.u8(..)][random.usize(..4)];
    let bytes = vec![byte; 1 << random.u8(..3)];
    DUE.set(vec![Damage {
        after,
        offset,
        bytes,
    }]);
    for iteration in 0..40 {
        let (from, len) = (
            iteration % 2,
            [8, 8, 200, 3000, 20_000, 70_000][random.usize(..6)],
        );
        let peer = job[from].peers[1 - from];
        // It is refused once the peer is lost.
        let _ = job[from].node.send_owned(peer, TAG, vec![7; len]);
        job.step(STEP);
    }
    DUE.take();
    let lost = !(job[0].lost.is_empty() && job[1].lost.is_empty());
    for rank in 0..2 {
        job.send(2, rank, &pattern(rank, 3000));
        job.expect(rank, 2, &pattern(rank, 3000));
    }
    lost
}

#[test]
fn damage_is_survived_and_spares_other_peers() {
    let seeds = (0..300).inspect(|seed| println!("seed {seed}"));
    let losses = seeds.filter(|&seed| ends_in_a_loss(seed)).count();
    assert!(losses > 60, "only {losses} ended in a loss");
}

#[test]
fn a_packet_that_names_the_wrong_sender_ends_its_connection() {
    let mut job = Job::new(2, Profile::infiniband(), &[]);
    // Each hello says, after its kind, what packets for a shared queue must carry.
    let wrong_name = |after| Damage {
        after,
        offset: 1,
        bytes: vec![9],
    };
    DUE.set(vec![wrong_name(0), wrong_name(1)]);
    job.ping(0, 1);
    job.send(0, 1, &pattern(0, 3000));
    assert!(job.loss(1).contains("impossible sender"));
}
