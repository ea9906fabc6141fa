//! Rails that do not work, from the start or later.

use std::time::Duration;

use btl::Access;
use btl_openib::verbs::sim::{Fabric, Profile};
use btl_openib::verbs::{AsyncEvent, Call, PortNumber, PortState};

use crate::bulk::put_and_get;
use crate::job::{Job, Params, STEP, TAG, pattern};

/// Two ranks with three devices each. With `silent`, a dead rail reports nothing.
fn three_rails(fabric: Fabric, silent: bool, params: Params<'_>) -> Job {
    let device = |index| Profile {
        name: format!("sim{index}"),
        endless_retry: silent,
        ..Profile::mlx5()
    };
    let job = Job::on(fabric).with((0..3).map(device).collect(), params);
    job.with((0..3).map(device).collect(), params).introduced()
}

fn take_down(job: &Job, rank: usize, device: usize) {
    (job[rank].host).set_port_state(device, PortNumber(1), PortState::Down);
}

fn exchange(job: &mut Job) {
    put_and_get(job, 1 << 20);
    for (from, to) in [(0, 1), (1, 0)] {
        let (peer, data) = (job[from].peers[to], pattern(from, 1 << 20));
        job[from].node.send_owned(peer, TAG, data.clone()).unwrap();
        job.expect(to, from, &data);
    }
}

/// Which of rank 0's ports an exchange uses.
fn carrying(job: &mut Job) -> [bool; 3] {
    let bytes = |job: &Job| [0, 1, 2].map(|it| job[0].counter(&format!("bytes.sim{it}:1")));
    let before = bytes(job);
    exchange(job);
    let after = bytes(job);
    [0, 1, 2].map(|rail| after[rail] > before[rail] + 100_000)
}

fn assert_lost_rails(job: &mut Job, count: u64) {
    job.until(|job| (0..2).all(|rank| job[rank].counter("lost_rails") == count));
    for rank in 0..2 {
        assert_eq!(job[rank].shown("rail lost"), count);
        assert_eq!(job[rank].lost, []);
    }
}

#[test]
fn rails_that_are_dead_from_the_start_are_left_out() {
    for (method, silent) in [("socket", false), ("socket", true), ("rdmacm", false)] {
        for dead in [&[0][..], &[1], &[0, 1], &[0, 2], &[1, 2]] {
            for seed in 0..3 {
                let params = [
                    ("openib.cpc_include", method),
                    ("btl.connect_timeout", "2s"),
                ];
                let mut job = three_rails(Fabric::new(seed).with_reordering(), silent, &params);
                dead.iter().for_each(|&it| take_down(&job, 1, it));
                job.ping(0, 1);
                assert_lost_rails(&mut job, dead.len() as u64);
                assert_eq!(carrying(&mut job), [0, 1, 2].map(|it| !dead.contains(&it)));
            }
        }
    }
}

#[test]
fn nothing_waits_for_a_spare_rail_that_is_still_being_proved() {
    let mut job = three_rails(Fabric::new(1), true, &[]);
    take_down(&job, 1, 2);
    let start = job.clock.now();
    assert_eq!(carrying(&mut job), [true, true, false]);
    assert!(job.clock.now() - start < 100 * STEP);
}

#[test]
fn a_peer_with_no_working_rail_is_unreachable_within_seconds_and_the_error_names_the_path() {
    for silent in [false, true] {
        let mut job = three_rails(Fabric::new(1), silent, &[]);
        (0..3).for_each(|device| take_down(&job, 1, device));
        job.send(0, 1, b"first");
        let took = job.until(|job| !job[0].lost.is_empty());
        assert!(took < Duration::from_secs(5), "{took:?}");
        let error = job.loss(0);
        let named = ["through sim", "fe80::", "openib.gid_index"];
        assert!(named.iter().all(|it| error.contains(it)), "{error}");
    }
}

#[test]
fn any_failure_of_one_device_while_connecting_costs_only_its_rail() {
    for device in 0..3 {
        for steps in 0..8 {
            let mut job = three_rails(Fabric::new(1), false, &[]);
            let peer = job[0].peers[1];
            job[0].node.connect(peer).unwrap();
            (0..steps).for_each(|_| job.step(STEP));
            // Once either end has proved the first rail, the peer depends on it.
            if device == 0 && (0..2).any(|rank| job[rank].host.counts().writes > 0) {
                break;
            }
            job[1].host.inject_async(device, AsyncEvent::DeviceFatal);
            assert_lost_rails(&mut job, 1);
            assert_eq!(carrying(&mut job), [0, 1, 2].map(|it| it != device));
        }
    }
}

#[test]
fn a_path_that_the_kernel_refuses_costs_only_its_rail() {
    // Each of the seven queue pairs goes through three states.
    for skip in 0..21 {
        let mut job = three_rails(Fabric::new(1), false, &[]);
        (job[0].host.faults()).once(Call::ModifyQp, skip, libc::ENETUNREACH);
        exchange(&mut job);
        assert_lost_rails(&mut job, 1);
    }
}

#[test]
fn a_spare_rail_that_fails_while_idle_is_dropped() {
    for silent in [false, true] {
        let mut job = three_rails(Fabric::new(1), silent, &[]);
        assert_eq!(carrying(&mut job), [true; 3]);
        let before = job[0].host.live().qps;
        take_down(&job, 0, 1);
        job.pass(Duration::from_secs(20));
        assert_lost_rails(&mut job, 1);
        assert_eq!(job[0].host.live().qps, before - 1);
        assert_eq!(carrying(&mut job), [true, false, true]);
    }
}

#[test]
fn a_spare_rail_that_fails_in_mid_transfer_loses_no_byte() {
    const LEN: usize = 3 << 20;
    let data = [0, 1, 2].map(|seed| pattern(seed, LEN));
    let mut sent_again = 0;
    for seed in 0..24 {
        let mut job = three_rails(Fabric::new(seed).with_reordering(), seed % 2 == 0, &[]);
        let mut regions = [0, 1].map(|_| job[1].node.allocate_region(LEN, Access::ALL).unwrap());
        regions[1].write(0, &data[1]).unwrap();
        let (peer, keys) = (job[0].peers[1], [0, 1].map(|it| regions[it].key()));
        for key in &keys {
            let attach = job[0].node.get(peer, key, 0, vec![0; 8]).unwrap();
            job.success(0, attach);
        }
        let put = job[0].node.put(peer, &keys[0], 0, data[0].clone()).unwrap();
        let get = job[0].node.get(peer, &keys[1], 0, vec![0; LEN]).unwrap();
        job[0].node.send_owned(peer, TAG, data[2].clone()).unwrap();
        (0..seed % 3).for_each(|turn| job[1 - turn as usize].progress());
        let (rank, device) = (seed as usize / 2 % 2, 1 + seed as usize / 4 % 2);
        match seed < 16 {
            true => take_down(&job, rank, device),
            false => job[rank].host.inject_async(device, AsyncEvent::DeviceFatal),
        }
        job.success(0, put);
        let mut seen = vec![0; LEN];
        regions[0].read(0, &mut seen).unwrap();
        assert!(seen == data[0]);
        assert!(job.success(0, get).buffer.into_vec() == data[1]);
        job.expect(1, 0, &data[2]);
        assert_lost_rails(&mut job, 1);
        let posted = job[0].host.counts().bytes + job[1].host.counts().bytes;
        sent_again += u32::from(posted > 3 * LEN as u64 + 100_000);
    }
    assert!(sent_again >= 12, "{sent_again}");
}

#[test]
fn a_put_is_sent_again_only_when_no_late_write_can_follow_it() {
    for owner_is_busy in [false, true] {
        let mut job = three_rails(Fabric::new(1), false, &[]);
        let region = job[1].node.allocate_region(1 << 20, Access::ALL).unwrap();
        let (peer, key) = (job[0].peers[1], region.key());
        let attach = job[0].node.get(peer, &key, 0, vec![0; 8]).unwrap();
        job.success(0, attach);
        job[1].busy = owner_is_busy;
        take_down(&job, 1, 1);
        let start = job.clock.now();
        let put = job[0].node.put(peer, &key, 0, vec![1; 1 << 20]).unwrap();
        job.success(0, put);
        let took = job.clock.now() - start;
        assert_eq!(took > Duration::from_secs(3), owner_is_busy, "{took:?}");
    }
}

#[test]
fn a_request_that_a_spare_rail_refuses_is_not_covered_by_a_later_completion() {
    // The first put rings each of the three rails' doorbells once.
    for skip in 1..3 {
        let mut job = three_rails(Fabric::new(1), false, &[]);
        let region = job[1].node.allocate_region(2 << 20, Access::ALL).unwrap();
        let (peer, key, data) = (job[0].peers[1], region.key(), pattern(0, 2 << 20));
        let attach = job[0].node.get(peer, &key, 0, vec![0; 8]).unwrap();
        job.success(0, attach);
        (job[0].host.faults()).once(Call::PostSend, skip, libc::ENOMEM);
        let puts = [0, 1 << 20].map(|start| {
            let half = data[start..][..1 << 20].to_vec();
            job[0].node.put(peer, &key, start as u64, half).unwrap()
        });
        // With a tick due, completions are taken in before the rail is dropped.
        job.step(Duration::from_secs(4));
        puts.into_iter().for_each(|put| _ = job.success(0, put));
        let mut seen = vec![0; data.len()];
        region.read(0, &mut seen).unwrap();
        assert!(seen == data);
        assert_lost_rails(&mut job, 1);
    }
}

#[test]
fn a_node_that_seldom_polls_keeps_the_rails_of_many_peers() {
    let mut device = Profile::infiniband();
    device.ports.push(device.ports[0].clone());
    let params = [("openib.receive_queues", "P,1024,8")];
    let job = Job::on(Fabric::new(1));
    let mut job = (0..121).fold(job, |job, _| job.with(vec![device.clone()], &params));
    (1..121).for_each(|rank| job.join(0, rank));
    (0..20).for_each(|_| job.step(Duration::from_secs(4)));
    assert_lost_rails(&mut job, 0);
}

#[test]
fn losing_the_first_rail_loses_the_peer() {
    let mut job = three_rails(Fabric::new(1), false, &[]);
    job.ping(0, 1);
    take_down(&job, 1, 0);
    job.send(0, 1, b"lost");
    assert!(job.loss(0).contains("through sim0:1"));
}

#[test]
fn a_striped_put_is_in_memory_when_it_completes() {
    let device = |index| Profile {
        name: format!("sim{index}"),
        lands_writes_late: index > 0,
        ..Profile::mlx5()
    };
    let job = Job::on(Fabric::new(1)).with(vec![device(0), device(1)], &[]);
    let mut job = job.with(vec![device(0), device(1)], &[]).introduced();
    let region = job[1].node.allocate_region(1 << 20, Access::WRITE).unwrap();
    let (peer, key) = (job[0].peers[1], region.key());
    let registered = btl::Buffer::allocate(1 << 20).unwrap();
    let lengths = [8, 1000, 40_000, 40_000, 1 << 20, 1 << 20];
    let mut sources: Vec<btl::Buffer> = lengths.map(|len| vec![0; len].into()).into();
    sources.push(registered);
    for (iteration, mut source) in sources.into_iter().enumerate() {
        let (data, mut seen) = (pattern(iteration, source.len()), vec![0; source.len()]);
        source.copy_from_slice(&data);
        let put = job[0].node.put(peer, &key, 0, source).unwrap();
        job.success(0, put);
        job.ping(0, 1);
        region.read(0, &mut seen).unwrap();
        assert!(seen == data, "iteration {iteration}");
    }
    assert!(job[0].counter("bytes.sim1:1") > 1 << 20);
}
