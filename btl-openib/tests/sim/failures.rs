//! Cut links, and what devices report.

use std::time::Duration;

use btl_openib::verbs::sim::{Outage, Profile, SharedFlush};
use btl_openib::verbs::{AsyncEvent, Call, CqTag, PortNumber, PortState, SrqTag};

use crate::job::{Job, STEP, pattern};

fn triangle() -> Job {
    let mut job = Job::new(3, Profile::soft_roce(), &[("btl.peer_timeout", "4s")]);
    for (a, b) in [(0, 1), (0, 2), (1, 2)] {
        job.ping(a, b);
    }
    job
}

/// The control channel stays up, as it does when it takes another network.
#[test]
fn a_cut_link_is_reported_in_time_to_nodes_that_only_wait() {
    for outage in [Outage::Silent, Outage::Reported] {
        for quiet in [0, 300, 700, 10_000] {
            let mut job = triangle();
            job.pass(Duration::from_millis(quiet));
            job.fabric.cut(&job[0].host, &job[1].host, outage);
            let took = job.until(|job| !job[0].lost.is_empty() && !job[1].lost.is_empty());
            assert!(took <= Duration::from_secs(4), "{took:?}");
            assert_eq!(job[0].lost[0].0, job[0].peers[1]);
            job.ping(0, 2);
            job.ping(1, 2);
        }
    }
}

#[test]
fn a_short_outage_loses_nothing() {
    let mut job = triangle();
    job.fabric.cut(&job[0].host, &job[1].host, Outage::Silent);
    job.send(0, 1, b"held up");
    job.pass(Duration::from_secs(2));
    job.fabric.mend(&job[0].host, &job[1].host);
    job.expect(1, 0, b"held up");
    job.pass(Duration::from_secs(20));
    job.ping(0, 1);
}

#[test]
fn a_node_that_was_paused_does_not_blame_its_peers() {
    let mut job = triangle();
    (0..20).for_each(|_| job.step(Duration::from_secs(600)));
    job.ping(0, 1);
}

#[test]
fn a_fatal_device_event_is_explained_and_ends_the_peers_of_that_device() {
    for (event, topic) in [
        (AsyncEvent::CqError(CqTag(0)), "CQ error"),
        (AsyncEvent::SrqError(SrqTag(1)), "SRQ error"),
        (AsyncEvent::DeviceFatal, "device fatal"),
    ] {
        let mut job = triangle();
        job[0].host.inject_async(0, event);
        job.until(|job| job[0].lost.len() == 2 && job[1].lost.len() == 1);
        assert!(job.loss(0).contains("sim0"));
        assert_eq!(job[0].shown(topic), 1);
        job.ping(1, 2);
    }
}

#[test]
fn a_broken_queue_pair_is_explained_and_ends_only_its_peer() {
    use AsyncEvent::{QpAccessError, QpFatal, QpRequestError};
    for event in [QpFatal, QpRequestError, QpAccessError] {
        for index in 0..5 {
            let mut job = triangle();
            let qp = job[0].host.queue_pairs(0)[index];
            job[0].host.inject_async(0, event(qp));
            job.until(|job| !job[1].lost.is_empty());
            assert_eq!((job[0].lost.len(), job[0].shown("QP fatal")), (1, 1));
            job.ping(0, 2);
        }
    }
}

#[test]
fn a_port_that_flaps_is_reported_and_survived() {
    let mut job = triangle();
    for state in [PortState::Down, PortState::Active] {
        job[0].host.set_port_state(0, PortNumber(1), state);
        job.step(STEP);
    }
    job[0]
        .host
        .inject_async(0, AsyncEvent::PortChanged(PortNumber(1)));
    job.ping(0, 1);
    assert_eq!(
        (job[0].shown("port down"), job[0].shown("port changed")),
        (1, 0)
    );
}

/// Rank 0 keeps rank 1, and connects to and deletes all others in turn. Gives the number of times
/// that it looked for events during the last deletion.
fn come_and_go(shared_flush: SharedFlush) -> u64 {
    let device = Profile {
        shared_flush,
        ..Profile::infiniband()
    };
    let params = [("openib.receive_queues", "P,128,32:S,4096,4")];
    let mut job = Job::new(7, device, &params);
    job.ping(0, 1);
    let looks = |job: &Job| job[0].host.faults().count(Call::GetAsyncEvent);
    let mut before = 0;
    for guest in 2..7 {
        job.ping(0, guest);
        let (peer, held) = (job[0].peers[guest], job[0].node.peers().count());
        before = looks(&job);
        job[0].node.begin_del_procs(&[peer]).unwrap();
        job.until(|job| job[0].node.peers().count() < held);
    }
    let last = looks(&job) - before;
    job.send(1, 0, &pattern(0, 4000));
    job.expect(0, 1, &pattern(0, 4000));
    last
}

#[test]
fn peers_that_leave_take_no_shared_buffer_with_them() {
    come_and_go(SharedFlush::Late);
}

#[test]
fn a_device_that_reports_no_flush_is_waited_for_only_once() {
    let looks = come_and_go(SharedFlush::Unreported);
    assert!(looks < 20, "{looks}");
}
