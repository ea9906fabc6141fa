//! What differs between real drivers.

use btl::Access;
use btl_openib::OpenIbModule;
use btl_openib::verbs::sim::{Fabric, Profile, Sim};
use btl_openib::verbs::{self, Call};

use crate::bulk::put_and_get;
use crate::job::{Job, STEP, pattern};

#[test]
fn a_device_without_shared_queues_talks_to_one_that_has_them() {
    let job = Job::on(Fabric::new(1)).with(vec![Profile::irdma()], &[]);
    let mut job = job.with(vec![Profile::bnxt_re()], &[]).introduced();
    for (from, to) in [(0, 1), (1, 0)] {
        let messages: Vec<_> = (0..250).map(|i| pattern(i, i * i)).collect();
        messages.iter().for_each(|it| job.send(from, to, it));
        messages.iter().for_each(|it| job.expect(to, from, it));
    }
    assert_eq!([0, 1].map(|rank| job[rank].host.live().srqs), [0, 3]);
}

#[test]
fn inline_data_is_the_most_that_the_device_allows() {
    let odd = Profile {
        max_inline: 37,
        ..Profile::infiniband()
    };
    for device in [Profile::irdma(), Profile::bnxt_re(), odd] {
        // A packet has 16 bytes of headers, and one is kept for the ring's length byte.
        let longest = device.max_inline as usize - 16;
        let mut job = Job::new(3, device, &[]);
        job.ping(0, 1);
        let created = job[0].host.faults().count(Call::CreateQp);
        job.ping(0, 2);
        assert_eq!(job[0].host.faults().count(Call::CreateQp), created + 5);
        for (len, inlined) in [(longest, 1), (longest + 1, 0)] {
            let before = job[0].host.counts().inline;
            job.step(STEP);
            job.send(0, 2, &pattern(0, len));
            job.expect(2, 0, &pattern(0, len));
            assert_eq!(job[0].host.counts().inline - before, inlined);
        }
    }
}

/// The simulator records a resize as a violation, which the end of the job checks.
#[test]
fn bnxt_re_is_never_resized_and_its_queues_count_for_half() {
    let job = Job::on(Fabric::new(1));
    let mut job = (0..9).fold(job, |job, _| job.with(vec![Profile::bnxt_re()], &[]));
    (1..9).for_each(|rank| job.join(0, rank));
    let module = job[0].node.module::<OpenIbModule<Sim>>().unwrap();
    let pairs = module.queue_sizes().remove(0).pairs;
    assert_eq!(
        Vec::from_iter(pairs.iter().map(|it| it.hp.actual)),
        [1023, 2047]
    );
    assert_eq!(job[0].host.faults().count(Call::ResizeCq), 0);
}

#[test]
fn ordering_is_relaxed_for_all_but_what_is_polled() {
    let mut job = Job::new(2, Profile::mlx5(), &[]);
    put_and_get(&mut job, 20_000);
    let region = job[1].node.allocate_region(1 << 20, Access::ALL).unwrap();
    let (peer, key) = (job[0].peers[1], region.key());
    let attach = job[0].node.get(peer, &key, 0, vec![0; 8]).unwrap();
    job.success(0, attach);
    job[0].node.put(peer, &key, 0, vec![0; 100_000]).unwrap();
    job[0].node.get(peer, &key, 0, vec![0; 200_000]).unwrap();
    let all = [0, 1].map(|rank| job[rank].host.registrations()).concat();
    for len in [100_000, 200_000, 1 << 20, 16 << 20] {
        assert!(all.iter().any(|it| it.0 == len), "{len} in {all:?}");
    }
    for (len, access) in all {
        let is_polled = access.contains(verbs::Access::REMOTE_WRITE);
        assert_ne!(access.contains(verbs::Access::RELAXED), is_polled, "{len}");
    }
}
