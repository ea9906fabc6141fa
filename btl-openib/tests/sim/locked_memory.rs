//! What is pinned, what `plan` says of it, and life under a limit.

use btl::params::Settings;
use btl_openib::verbs::sim::{Fabric, Profile};
use btl_openib::{OpenIb, plan_for};

use crate::job::{Job, Params, TAG, pattern};

/// Rank 0 has `device`, and is connected to `peers` others.
fn hub(device: Profile, peers: usize, at_once: bool, params: Params<'_>) -> Job {
    let roomy = Profile {
        locked_memory: u64::MAX,
        ..device.clone()
    };
    let job = Job::on(Fabric::new(1)).with(vec![device], params);
    let mut job = (0..peers).fold(job, |job, _| job.with(vec![roomy.clone()], params));
    if at_once {
        let addresses = Vec::from_iter((1..=peers).map(|it| job[it].node.address().clone()));
        job[0].node.add_procs(&addresses).unwrap();
    }
    (1..=peers).for_each(|rank| job.join(0, rank));
    job
}

fn pinned(job: &Job) -> u64 {
    let page = rustix::param::page_size() as u64;
    let registered = job[0].host.registrations().into_iter();
    let registered: u64 = registered.map(|(len, _)| len.next_multiple_of(page)).sum();
    registered + job[0].host.live().ring_bytes
}

fn limited(locked_memory: u64) -> Profile {
    Profile {
        locked_memory,
        ..Profile::mlx5()
    }
}

#[test]
fn plan_counts_all_that_is_pinned() {
    let builder = btl::Node::builder().settings(Settings::new().without_environment());
    let params = builder.with(OpenIb).params().unwrap();
    for device in [Profile::mlx5(), Profile::irdma(), Profile::bnxt_re()] {
        let plan = plan_for(&params, 40, device.limits.driver);
        let actual = pinned(&hub(device, 40, false, &[]));
        let ratio = (plan.pinned_bytes - plan.pool_bytes) as f64 / actual as f64;
        assert!((0.98..1.02).contains(&ratio), "{plan:?} for {actual}");
    }
}

/// From 24 to 54 peers the completion queues double, so what they round up is spread fairly.
#[test]
fn a_peer_pins_at_most_100_kib_on_mlx5() {
    let [few, many] = [24, 54].map(|peers| pinned(&hub(Profile::mlx5(), peers, false, &[])));
    let each = (many - few) / 30;
    assert!((90 << 10..=100 << 10).contains(&each), "{each}");
}

#[test]
fn eight_mebibytes_are_enough_and_one_warning_says_so() {
    for (peers, at_once) in [(1, true), (30, false), (60, true)] {
        let mut job = hub(limited(8 << 20), peers, at_once, &[]);
        for len in [8, 60_000, 1 << 20, 16 << 20] {
            for (from, to) in [(0, peers), (peers, 0)] {
                let (peer, data) = (job[from].peers[to], pattern(len, len));
                job[from].node.send_owned(peer, TAG, data.clone()).unwrap();
                job.expect(to, from, &data);
            }
        }
        let topics = [
            "buffers fitted",
            "cannot register memory",
            "locked memory too low",
        ];
        assert_eq!(topics.map(|topic| job[0].shown(topic)), [1, 0, 0]);
    }
}

#[test]
fn messages_in_flight_leave_room_for_a_new_connection() {
    let mut job = hub(limited(8 << 20), 1, true, &[]).with(vec![Profile::mlx5()], &[]);
    let peer = job[0].peers[1];
    let mut buffers = Vec::new();
    // Each stays registered for as long as it lives.
    for _ in 0..100 {
        let buffer = btl::Buffer::allocate(64 << 10).unwrap();
        let id = job[0].node.send_owned(peer, TAG, buffer).unwrap();
        buffers.push(job.success(0, id).buffer);
    }
    assert!(pinned(&job) > 7 << 20);
    job.join(0, 2);
}

#[test]
fn classes_that_the_user_has_set_are_not_cut_down() {
    let params = [("openib.receive_queues", "P,256,128:S,65536,256")];
    let job = Job::on(Fabric::new(1)).with(vec![limited(8 << 20)], &params);
    let mut job = job.with(vec![Profile::mlx5()], &params);
    let address = job[1].node.address().clone();
    assert!(job[0].node.add_procs(&[address]).is_err());
    assert_eq!(job[0].shown("buffers fitted"), 0);
}
