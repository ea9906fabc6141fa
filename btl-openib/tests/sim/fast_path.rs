//! What a message costs, by count, and flow control.

use btl_openib::verbs::sim::{Fabric, Profile};

use crate::job::{Job, STEP, pattern};

fn connected(device: Profile, params: crate::job::Params<'_>) -> Job {
    let mut job = Job::new(2, device, params);
    job.ping(0, 1);
    job
}

/// Sends `bursts` of 64 messages, each in a scope, and gives the device's counts of doorbells and signals.
fn stream(job: &mut Job, len: usize, bursts: usize) -> (u64, u64) {
    let before = job[0].host.counts();
    for burst in 0..bursts {
        let messages: Vec<_> = (0..64).map(|i| pattern(64 * burst + i, len)).collect();
        job.send_in_scope(0, 1, &messages);
        messages
            .iter()
            .for_each(|message| job.expect(1, 0, message));
    }
    let after = job[0].host.counts();
    assert_eq!(job[0].counter("doorbells"), after.send_doorbells);
    (
        after.send_doorbells - before.send_doorbells,
        after.signalled - before.signalled,
    )
}

#[test]
fn a_burst_of_small_messages_shares_packets() {
    let (doorbells, signalled) = stream(&mut connected(Profile::infiniband(), &[]), 8, 100);
    assert!(doorbells <= 2 * 100, "{doorbells}");
    assert!(signalled <= 2 * 100 / 16, "{signalled}");
}

#[test]
fn without_coalescing_a_burst_shares_doorbells_and_signals() {
    let params = [("openib.use_message_coalescing", "false")];
    for len in [8, 4000] {
        let (doorbells, signalled) =
            stream(&mut connected(Profile::infiniband(), &params), len, 50);
        assert!(
            doorbells <= 64 * 50 / 4,
            "{doorbells} doorbells at {len} bytes"
        );
        assert!(
            signalled <= 64 * 50 / 16,
            "{signalled} signals at {len} bytes"
        );
    }
}

#[test]
fn a_message_on_an_idle_connection_leaves_at_once() {
    let mut job = connected(Profile::infiniband(), &[]);
    job[0].busy = true;
    for iteration in 0..5 {
        job.step(STEP);
        job.send(0, 1, &[iteration]);
        job.expect(1, 0, &[iteration]);
    }
}

#[test]
fn a_large_packet_takes_its_announcement_along() {
    let mut job = connected(Profile::infiniband(), &[]);
    job[0].busy = true;
    let messages = [0, 1, 2].map(|number| pattern(number, 32 << 10));
    messages.iter().for_each(|message| job.send(0, 1, message));
    messages
        .iter()
        .for_each(|message| job.expect(1, 0, message));
}

#[test]
fn in_ping_pong_credits_ride_on_data() {
    for device in [Profile::infiniband(), Profile::soft_roce()] {
        let ordered = device.writes_in_order;
        let mut job = connected(device, &[]);
        let before = job[0].host.counts();
        (0..1000).for_each(|_| job.ping(0, 1));
        let after = job[0].host.counts();
        // One more opens the ring.
        assert_eq!(after.requests - before.requests, 1000 + u64::from(ordered));
        assert_eq!(after.inline - before.inline, 1000);
        assert!(after.signalled - before.signalled <= 1000 / 16);
        assert!(after.recv_doorbells - before.recv_doorbells <= 1000 / 16);
        let by_ring = job[0].counter("ring_packets");
        assert!(
            if ordered { by_ring > 950 } else { by_ring == 0 },
            "{by_ring}"
        );
    }
}

#[test]
fn a_ring_is_closed_for_sleep_without_the_senders_help() {
    let job = Job::on(Fabric::new(1).with_descriptors());
    let job = (0..2).fold(job, |job, _| job.with(vec![Profile::infiniband()], &[]));
    let mut job = job.introduced();
    (0..50).for_each(|_| job.ping(0, 1));
    let by_ring = job[0].counter("ring_packets");
    assert!(by_ring > 0);

    job[0].busy = true;
    let is_readable = |job: &Job| {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut fds = [PollFd::new(&job[1].node, PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    };
    // As an event loop would, with one `progress` for each `arm`.
    job.until(|job| job[1].node.arm() && !is_readable(job));
    job.clock.advance(STEP);
    job.send(0, 1, b"wake up");
    assert!(is_readable(&job));
    assert_eq!(job[0].counter("ring_packets"), by_ring);
    job.expect(1, 0, b"wake up");
}

/// Every other rank sends all it may to rank 0, which is busy, and then sees it all arrive.
fn burst_at_a_busy_receiver(job: &mut Job, size: usize) -> u64 {
    let length = |number: usize| [8, 200, 3000, 12_000][number / 50 % 4];
    (1..size).for_each(|rank| job.ping(0, rank));
    job[0].busy = true;
    let mut sent = vec![0; size];
    for _ in 0..500 {
        for (rank, sent) in sent.iter_mut().enumerate().skip(1) {
            *sent += usize::from(job.try_send(rank, 0, &pattern(*sent, length(*sent))));
        }
        job.step(STEP);
    }
    job.pass(std::time::Duration::from_secs(120));
    job[0].busy = false;
    for (rank, &sent) in sent.iter().enumerate().skip(1) {
        assert!(sent < 500 && job[rank].counter("send_stalls") > 0);
        (0..sent).for_each(|number| job.expect(0, rank, &pattern(number, length(number))));
    }
    (1..size)
        .map(|rank| job[rank].host.counts().rnr_stalls)
        .sum()
}

#[test]
fn credits_keep_a_burst_from_emptying_any_receive_queue() {
    let mut job = Job::new(9, Profile::infiniband(), &[]);
    assert_eq!(burst_at_a_busy_receiver(&mut job, 9), 0);
}

#[test]
fn more_senders_than_shared_buffers_only_pause() {
    let params = [("openib.receive_queues", "P,128,32:S,4096,4:S,12288,4")];
    let mut job = Job::new(9, Profile::infiniband(), &params);
    assert!(burst_at_a_busy_receiver(&mut job, 9) > 0);
    assert!(job[0].shown("SRQ limit") > 0);
}

#[test]
fn inline_data_is_probed_downward() {
    let mut device = Profile::soft_roce();
    device.max_inline = 70;
    let mut job = connected(device, &[]);
    for (len, inlined) in [(48, 1), (60, 0)] {
        let before = job[0].host.counts().inline;
        job.step(STEP);
        job.send(0, 1, &pattern(0, len));
        job.expect(1, 0, &pattern(0, len));
        assert_eq!(job[0].host.counts().inline - before, inlined);
    }
}
