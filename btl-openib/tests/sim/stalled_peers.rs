//! Peers that are busy or cut off hold up nobody else.

use std::time::Duration;

use btl::Access;
use btl_openib::verbs::sim::{Fabric, Outage, Profile};

use crate::job::{Job, Params, STEP, pattern};

const SENDER: usize = 0;
const HEALTHY: usize = 1;

/// The sender is connected to a healthy rank and to `others` more.
fn star(others: usize, params: Params<'_>) -> Job {
    let job = Job::on(Fabric::new(1));
    let mut job = (0..others + 2).fold(job, |job, _| job.with(vec![Profile::mlx5()], params));
    (1..others + 2).for_each(|rank| job.join(SENDER, rank));
    job
}

fn fill(job: &mut Job, from: usize, to: usize, len: usize) {
    let message = pattern(to, len);
    for _ in 0..3 {
        while job.try_send(from, to, &message) {}
        job.step(STEP);
    }
}

#[test]
fn a_peer_that_is_added_later_gets_credits_for_buffers_that_exist() {
    for len in [3000, 12_000, 60_000] {
        let job = Job::on(Fabric::new(1));
        let mut job = (0..6).fold(job, |job, _| job.with(vec![Profile::mlx5()], &[]));
        for rank in 1..6 {
            job.join(SENDER, rank);
            // Its window has time to grow to what is due to it, and keeps that while it is quiet.
            (0..100).for_each(|_| job.send(rank, SENDER, &pattern(0, len)));
            (0..100).for_each(|_| job.expect(SENDER, rank, &pattern(0, len)));
        }
        job[SENDER].busy = true;
        (1..6).for_each(|rank| fill(&mut job, rank, SENDER, len));
        assert!((1..6).all(|rank| job[rank].host.counts().rnr_stalls == 0));
    }
}

#[test]
fn send_buffers_that_stalled_peers_hold_are_replaced_and_freed_afterwards() {
    const STALLED: std::ops::Range<usize> = 2..42;
    for len in [3000, 60_000] {
        let mut job = star(STALLED.len(), &[]);
        let before = job[SENDER].host.live().registered_bytes;
        for rank in STALLED {
            (job.fabric).cut(&job[SENDER].host, &job[rank].host, Outage::Silent);
            fill(&mut job, SENDER, rank, len);
        }
        job.send(SENDER, HEALTHY, &pattern(0, len));
        let took = job.until(|job| !job[HEALTHY].messages.is_empty());
        assert!(took < Duration::from_millis(100), "{took:?}");
        job.expect(HEALTHY, SENDER, &pattern(0, len));
        assert!(job[SENDER].host.live().registered_bytes > before);

        STALLED.for_each(|rank| job.fabric.mend(&job[SENDER].host, &job[rank].host));
        job.pass(Duration::from_secs(10));
        assert!(job[SENDER].lost.is_empty());
        assert_eq!(job[SENDER].host.live().registered_bytes, before);
    }
}

#[test]
fn with_only_shared_classes_stalled_peers_cannot_take_every_send_entry() {
    let mut job = star(40, &[("openib.receive_queues", "S,256,512:S,8192,512")]);
    for rank in 2..42 {
        (job.fabric).cut(&job[SENDER].host, &job[rank].host, Outage::Silent);
        fill(&mut job, SENDER, rank, 8);
    }
    job.send(SENDER, HEALTHY, b"through");
    assert!(job.until(|job| !job[HEALTHY].messages.is_empty()) < 10 * STEP);
}

#[test]
fn reads_on_cut_links_stop_counting_long_before_their_peers_are_lost() {
    // Four leave some of the limit, and twenty use it up until they are seen to be silent.
    for (stalled, within) in [(4, 10 * STEP), (20, Duration::from_secs(12))] {
        let mut job = star(stalled, &[]);
        let regions = (0..stalled + 2).map(|rank| job[rank].node.allocate_region(8, Access::READ));
        let regions: Vec<_> = regions.map(Result::unwrap).collect();
        let get = |job: &mut Job, rank: usize| {
            let (peer, key) = (job[SENDER].peers[rank], regions[rank].key());
            job[SENDER].node.get(peer, &key, 0, vec![0; 8]).unwrap()
        };
        for rank in 1..stalled + 2 {
            let attach = get(&mut job, rank);
            job.success(SENDER, attach);
        }
        for rank in 2..stalled + 2 {
            (job.fabric).cut(&job[SENDER].host, &job[rank].host, Outage::Silent);
            (0..20).for_each(|_| _ = get(&mut job, rank));
            job.step(STEP);
        }
        let id = get(&mut job, HEALTHY);
        let took = job.until(|job| job[SENDER].completions.iter().any(|it| it.id == id));
        assert!(took < within && job[SENDER].lost.is_empty(), "{took:?}");
        (2..stalled + 2).for_each(|rank| job.fabric.mend(&job[SENDER].host, &job[rank].host));
    }
}
