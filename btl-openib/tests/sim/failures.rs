//! Cut links, and what devices report.

use std::time::Duration;

use btl_openib::verbs::sim::{Outage, Profile, SharedFlush};
use btl_openib::verbs::{AsyncEvent, CqTag, PortNumber, PortState, SrqTag};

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

/// Rank 0 has four shared buffers. It keeps rank 1, and ranks 2 to 6 come and go.
fn host_of_guests(shared_flush: SharedFlush) -> Job {
    let device = Profile {
        shared_flush,
        ..Profile::infiniband()
    };
    let mut job = Job::new(7, device, &[("openib.receive_queues", "P,128,32:S,4096,4")]);
    job.ping(0, 1);
    job
}

/// Gives the queue pairs that rank 0 has at the moment when the guest is gone.
fn come_and_go(job: &mut Job, guest: usize) -> usize {
    job.ping(0, guest);
    let (peer, held) = (job[0].peers[guest], job[0].node.peers().count());
    job[0].node.begin_del_procs(&[peer]).unwrap();
    job.until(|job| job[0].node.peers().count() < held);
    job[0].host.live().qps
}

/// With rank 0 busy, rank 1's two credits need two buffers, and an empty queue shows as a stall.
fn assert_buffers_are_there(job: &mut Job) {
    job.pass(Duration::from_millis(200));
    let stalls = job[1].host.counts().rnr_stalls;
    job[0].busy = true;
    (0..2).for_each(|number| job.send(1, 0, &pattern(number, 4000)));
    job[0].busy = false;
    (0..2).for_each(|number| job.expect(0, 1, &pattern(number, 4000)));
    assert_eq!(job[1].host.counts().rnr_stalls, stalls);
}

#[test]
fn peers_that_leave_take_no_shared_buffer_with_them() {
    let mut job = host_of_guests(SharedFlush::Late);
    (2..7).for_each(|guest| _ = come_and_go(&mut job, guest));
    assert_buffers_are_there(&mut job);
    assert_eq!(job[0].host.live().qps, 3);
}

/// The clock stands still within a call, so a call that waited for the event would never return.
#[test]
fn a_device_that_reports_no_flush_is_waited_for_only_once_and_in_no_call() {
    let mut job = host_of_guests(SharedFlush::Unreported);
    assert_eq!(come_and_go(&mut job, 2), 4);
    job.ping(0, 1);
    job.pass(Duration::from_millis(200));
    assert_eq!(job[0].host.live().qps, 3);
    assert_eq!(come_and_go(&mut job, 3), 3);
    assert_buffers_are_there(&mut job);
}

#[test]
fn a_peer_that_dies_in_the_middle_of_a_packet_takes_no_shared_buffer_with_it() {
    use SharedFlush::{AtOnce, Late, Unreported};
    for (flush, reclaimed) in [(AtOnce, 0), (Late, 0), (Unreported, 5)] {
        let mut job = host_of_guests(flush);
        for guest in 2..7 {
            job.ping(0, guest);
            job[guest].host.kill_in_next_send();
            job.send(guest, 0, &pattern(guest, 4000));
            // A live peer's packet is in a buffer too, and must be left alone.
            job.send(1, 0, &pattern(guest, 3000));
            job.loss(0);
            job.expect(0, 1, &pattern(guest, 3000));
        }
        assert_buffers_are_there(&mut job);
        assert_eq!(job[0].counter("reclaimed_buffers"), reclaimed, "{flush:?}");
        assert!(job[0].messages.is_empty());
    }
}
