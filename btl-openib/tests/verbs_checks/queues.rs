use btl_openib::verbs::Operation::*;
use btl_openib::verbs::*;

use super::rig::*;

/// Sends `count` messages and waits until their receives have completed.
fn deliver<V: Verbs>(rig: &Rig<V>, (a, b): &(V::Qp, V::Qp), count: usize) {
    rig.receive(b, count, 8).unwrap();
    for _ in 0..count {
        assert_eq!(rig.run(a, Send, rig.piece(0, 8)), Status::Success);
    }
}

pub fn completion_queues_keep_to_the_device_limit<V: Verbs>(rig: Rig<V>) {
    let beyond = rig.device.limits.max_cqe + 1;
    let error = rig
        .verbs
        .create_cq(&rig.channel, beyond, CqTag(9))
        .err()
        .unwrap();
    assert_eq!(
        (error.call(), error.errno()),
        (Call::CreateCq, libc::EINVAL)
    );
    let mut cq = rig.verbs.create_cq(&rig.channel, 1000, CqTag(9)).unwrap();
    let granted = cq.reported_size();
    assert!((1000..2000).contains(&granted));
    let error = rig.verbs.resize_cq(&mut cq, beyond).unwrap_err();
    assert_eq!(
        (error.call(), error.errno(), cq.reported_size()),
        (Call::ResizeCq, libc::EINVAL, granted)
    );
}

pub fn resizing_keeps_completions<V: Verbs>(mut rig: Rig<V>) {
    let pair = rig.pair();
    deliver(&rig, &pair, 20);
    assert_eq!(
        rig.verbs
            .resize_cq(&mut rig.recv_cq, 3)
            .unwrap_err()
            .errno(),
        libc::EINVAL
    );
    rig.verbs.resize_cq(&mut rig.recv_cq, 1500).unwrap();
    assert!(rig.recv_cq.reported_size() >= 1500);
    deliver(&rig, &pair, 1);
    let ids: Vec<_> = rig
        .collect(&rig.recv_cq, 21)
        .iter()
        .map(|done| done.id.0)
        .collect();
    assert_eq!(ids, (0..20).chain([0]).collect::<Vec<_>>());
}

pub fn an_overrun_is_reported<V: Verbs>(rig: Rig<V>) {
    let small = rig.verbs.create_cq(&rig.channel, 7, CqTag(9)).unwrap();
    let pair = rig.pair_with(
        QpSpec {
            recv_cq: &small,
            ..rig.spec()
        },
        7,
    );
    deliver(&rig, &pair, small.reported_size() as usize);
    assert_eq!(
        rig.verbs.next_async_event(&rig.device.context),
        Ok(None),
        "every granted entry is usable"
    );
    rig.receive(&pair.1, 8, 8).unwrap();
    rig.send(&pair.0, &[request(0, Send, rig.piece(0, 8)); 8])
        .unwrap();
    eventually(|| {
        rig.poll(&rig.send_cq);
        readable(&rig.device.context).then_some(())
    });
    rig.await_event(AsyncEvent::CqError(CqTag(9)));
}

pub fn an_armed_queue_notifies_once<V: Verbs>(rig: Rig<V>) {
    let pair = rig.pair();
    deliver(&rig, &pair, 1);
    rig.collect(&rig.recv_cq, 1);
    rig.verbs.arm_cq(&rig.recv_cq).unwrap();
    assert!(!readable(&rig.channel));
    rig.receive(&pair.1, 1, 8).unwrap();
    rig.send(&pair.0, &[unsignalled(0, Send, rig.piece(0, 8))])
        .unwrap();
    eventually(|| readable(&rig.channel).then_some(()));
    assert_eq!(
        rig.verbs.next_notification(&rig.channel),
        Ok(Some(CqTag(1)))
    );
    deliver(&rig, &pair, 1);
    assert!(!readable(&rig.channel));
    assert_eq!(rig.verbs.next_notification(&rig.channel), Ok(None));
}

pub fn states_come_in_order<V: Verbs>(rig: Rig<V>) {
    let qp = rig.qp(rig.spec());
    let to_send = Transition::ReadyToSend {
        psn: Psn(0),
        timeout: 14,
        retry_count: 6,
        rnr_retry: 7,
        reads_out: 1,
    };
    assert_eq!(
        rig.verbs.modify_qp(&qp, &to_send).unwrap_err().errno(),
        libc::EINVAL
    );
    let path = Path {
        global: None,
        ..rig.path()
    };
    let to_receive = Transition::ReadyToReceive {
        path,
        remote: qp.number(),
        psn: Psn(0),
        reads_in: 1,
        min_rnr_timer: 1,
    };
    assert_eq!(
        rig.verbs.modify_qp(&qp, &to_receive).is_err(),
        rig.port.info.needs_global_route
    );
}

pub fn depths_are_enforced<V: Verbs>(rig: Rig<V>) {
    let (a, b) = rig.pair();
    // No receive is posted, so no send leaves the queue.
    let depth = a.caps().send_depth as usize;
    let error = rig
        .send(&a, &vec![unsignalled(0, Send, rig.piece(0, 8)); 4 * depth])
        .unwrap_err();
    assert!((depth..2 * depth).contains(&error.posted), "{error}");
    drop(b);
    let depth = a.caps().recv_depth as usize;
    let error = rig.receive(&a, 4 * depth, 8).unwrap_err();
    assert!((depth..2 * depth).contains(&error.posted), "{error}");
}

pub fn the_error_state_flushes_everything<V: Verbs>(rig: Rig<V>) {
    let (a, _b) = rig.pair();
    rig.receive(&a, 5, 8).unwrap();
    rig.send(
        &a,
        &[0, 1, 2].map(|id| unsignalled(id, Send, rig.piece(0, 8))),
    )
    .unwrap();
    rig.verbs.modify_qp(&a, &Transition::Error).unwrap();
    for (cq, count) in [(&rig.recv_cq, 5), (&rig.send_cq, 3)] {
        for (done, id) in rig.collect(cq, count).iter().zip(0..) {
            assert_eq!(
                (done.id, done.status, done.qp),
                (WorkId(id), Status::Flushed, a.number())
            );
        }
    }
}

pub fn a_shared_queue_serves_all_and_reports_its_limit<V: Verbs>(rig: Rig<V>) {
    let srq = rig.verbs.create_srq(&rig.pd, 8, SrqTag(5)).unwrap();
    // SAFETY: the buffers are in the rig's leaked memory.
    unsafe { rig.verbs.post_srq_recv(&srq, &rig.receives(4, 8)) }.unwrap();
    rig.verbs.arm_srq(&srq, 3).unwrap();
    let pairs = [(); 2].map(|()| {
        rig.pair_with(
            QpSpec {
                srq: Some(&srq),
                ..rig.spec()
            },
            7,
        )
    });
    for ((a, b), id) in pairs.iter().zip(0..) {
        assert_eq!(rig.verbs.next_async_event(&rig.device.context), Ok(None));
        assert_eq!(rig.run(a, Send, rig.piece(0, 8)), Status::Success);
        let done = rig.collect(&rig.recv_cq, 1)[0];
        assert_eq!((done.id, done.qp), (WorkId(id), b.number()));
    }
    rig.await_event(AsyncEvent::SrqLimit(SrqTag(5)));

    rig.verbs
        .modify_qp(&pairs[0].1, &Transition::Error)
        .unwrap();
    assert_eq!(rig.run(&pairs[1].0, Send, rig.piece(0, 8)), Status::Success);
    assert_eq!(
        rig.collect(&rig.recv_cq, 1)[0].status,
        Status::Success,
        "shared receives are not flushed"
    );
}

pub fn children_keep_their_parents<V: Verbs>(rig: Rig<V>) {
    let (a, b) = rig.pair();
    rig.receive(&b, 1, 0).unwrap();
    let Rig {
        verbs,
        recv_cq,
        device,
        pd,
        channel,
        send_cq,
        mr,
        ..
    } = rig;
    drop((device, pd, channel, send_cq, mr));
    // SAFETY: the request names no memory.
    unsafe { verbs.post_send(&a, &[request(0, SendWithImmediate(3), Piece::EMPTY)]) }.unwrap();
    let mut out = [Completion::default()];
    eventually(|| (verbs.poll_cq(&recv_cq, &mut out) == Ok(1)).then_some(()));
    assert_eq!(out[0].immediate, Some(3));
}
