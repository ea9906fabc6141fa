//! Ends that differ, and ends that are slow.

use std::time::Duration;

use btl_openib::verbs::sim::{Fabric, Profile};

use crate::job::{Job, Params, STEP, TAG, pattern};

fn pair(a: Params<'_>, b: Params<'_>) -> Job {
    let job = Job::on(Fabric::new(1)).with(vec![Profile::infiniband()], a);
    job.with(vec![Profile::infiniband()], b).introduced()
}

fn refusal(a: Params<'_>, b: Params<'_>) -> String {
    let mut job = pair(a, b);
    let peer = job[0].peers[1];
    job[0].node.send(peer, TAG, b"").unwrap_err().to_string()
}

#[test]
fn unlike_numbers_of_classes_are_refused_showing_both() {
    let name = "openib.receive_queues";
    let error = refusal(&[(name, "P,512,8")], &[(name, "P,128,8:S,999,16")]);
    assert!(
        error.contains("P,512,8") && error.contains("S,999,16"),
        "{error}"
    );
}

#[test]
fn unlike_methods_are_refused_showing_both() {
    let error = refusal(
        &[("openib.cpc_include", "socket")],
        &[("openib.cpc_exclude", "socket")],
    );
    assert!(
        error.contains("\"socket\" and the peer \"rdmacm\""),
        "{error}"
    );
}

#[test]
fn unlike_sizes_windows_and_methods_are_agreed() {
    let name = "openib.receive_queues";
    let mut job = pair(
        &[
            (name, "P,64,200,100,8,1:S,65536,8"),
            ("openib.ib_max_rdma_dst_ops", "1"),
        ],
        &[
            (name, "S,1024,16:P,2048,4"),
            ("openib.cpc_include", "rdmacm"),
        ],
    );
    for (from, to) in [(0, 1), (1, 0)] {
        let messages: Vec<_> = (0..300).map(|i| pattern(i, i * i % 5000)).collect();
        messages
            .iter()
            .for_each(|message| job.send(from, to, message));
        messages
            .iter()
            .for_each(|message| job.expect(to, from, message));
    }
}

#[test]
fn a_device_that_cannot_read_is_served_by_frames() {
    let mut job = pair(&[("openib.ib_max_rdma_dst_ops", "0")], &[]);
    for (from, to) in [(0, 1), (1, 0)] {
        let (peer, data) = (job[from].peers[to], pattern(0, 1 << 20));
        job[from].node.send_owned(peer, TAG, data.clone()).unwrap();
        job.expect(to, from, &data);
        assert_eq!(job[to].host.counts().reads, 0);
    }
}

#[test]
fn either_end_may_be_busy_for_minutes_at_any_step() {
    for method in ["socket", "rdmacm"] {
        let params = [
            ("openib.cpc_include", method),
            ("btl.connect_attempts", "1"),
        ];
        for (slow, steps) in (0..2).flat_map(|slow| (0..10).map(move |steps| (slow, steps))) {
            let mut job = pair(&params, &params);
            job.send(0, 1, b"first");
            (0..steps).for_each(|_| job.step(STEP));
            job[slow].busy = true;
            job.pass(Duration::from_secs(300));
            job[slow].busy = false;
            job.expect(1, 0, b"first");
            job.ping(0, 1);
        }
    }
}

#[test]
fn a_peer_that_deletes_and_adds_during_every_set_up_is_reached_in_the_end() {
    let mut job = pair(&[], &[]);
    job.send(0, 1, b"first");
    for _ in 0..4 {
        job.until(|job| job[1].host.live().qps > 0);
        let (peer, address) = (job[1].peers[0], job[0].node.address().clone());
        job[1].node.begin_del_procs(&[peer]).unwrap();
        job[1].progress();
        job[1].peers[0] = job[1].node.add_procs(&[address]).unwrap()[0];
    }
    job.expect(1, 0, b"first");
}

#[test]
fn a_half_connected_peer_can_be_deleted_at_any_step() {
    for method in ["socket", "rdmacm"] {
        for steps in 0..10 {
            let params = [("openib.cpc_include", method)];
            let mut job = pair(&params, &params);
            let (idle, peer) = (job[0].host.live(), job[0].peers[1]);
            job[0].node.connect(peer).unwrap();
            (0..steps).for_each(|_| job.step(STEP));
            job[0].node.begin_del_procs(&[peer]).unwrap();
            job.until(|job| job[0].node.route(peer).is_err());
            let address = job[1].node.address().clone();
            job[0].node.add_procs(&[address]).unwrap();
            assert_eq!(job[0].host.live(), idle, "{method}, step {steps}");
        }
    }
}
