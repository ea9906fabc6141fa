use btl_openib::verbs::Operation::*;
use btl_openib::verbs::*;

use super::rig::*;

pub fn sends_arrive_whole_and_in_order<V: Verbs>(rig: Rig<V>) {
    let (a, b) = rig.pair();
    let count = POST_BATCH + 8;
    rig.receive(&b, count, 16).unwrap();
    let (head, tail) = (rig.write(0, b"head"), rig.write(100, b"-tail"));
    let shapes = [
        (head, &b"head"[..]),
        (tail, b"-tail"),
        (head, b"head"),
        (Piece::EMPTY, b""),
    ];
    let immediate = |index: usize| (index % 3 == 1).then_some(0x0102_0300 + index as u32);
    let requests: Vec<_> = (0..count)
        .map(|index| SendRequest {
            id: WorkId(index as u64),
            operation: immediate(index).map_or(Send, SendWithImmediate),
            local: shapes[index % 4].0,
            signalled: index + 1 == count,
            ..SendRequest::default()
        })
        .collect();
    rig.send(&a, &requests).unwrap();
    for (index, completion) in rig.collect(&rig.recv_cq, count).into_iter().enumerate() {
        let (id, bytes) = (WorkId(index as u64), shapes[index % 4].1);
        let len = bytes.len() as u32;
        assert_eq!(
            completion,
            Completion {
                id,
                status: Status::Success,
                qp: b.number(),
                len,
                immediate: immediate(index)
            }
        );
        assert_eq!(rig.read(MEMORY / 2 + 16 * index, bytes.len()), bytes);
    }
    let sent = rig.collect(&rig.send_cq, 1)[0];
    assert_eq!(
        (sent.id, sent.status, sent.qp),
        (requests[count - 1].id, Status::Success, a.number())
    );
}

pub fn inline_data_is_copied_while_posting<V: Verbs>(rig: Rig<V>) {
    let (a, b) = rig.pair();
    let mut data = vec![7; a.caps().inline as usize + 1];
    let inline = |data: &[u8]| SendRequest {
        inline: true,
        ..request(
            0,
            Send,
            Piece::new(data.as_ptr(), data.len() as u32, LocalKey(0)),
        )
    };
    assert_eq!(rig.send(&a, &[inline(&data)]).unwrap_err().posted, 0);
    rig.send(&a, &[inline(&data[..64])]).unwrap();
    data.fill(0);
    rig.receive(&b, 1, 64).unwrap();
    rig.collect(&rig.recv_cq, 1);
    assert_eq!(rig.read(MEMORY / 2, 64), [7; 64]);

    let too_much = QpSpec {
        caps: QpCaps {
            inline: 1 << 16,
            ..CAPS
        },
        ..rig.spec()
    };
    assert_eq!(
        rig.verbs.create_qp(&rig.pd, too_much).err().unwrap().call(),
        Call::CreateQp
    );
}

pub fn writes_reads_and_atomics_reach_remote_memory<V: Verbs>(rig: Rig<V>) {
    let (a, _b) = rig.pair();
    let pattern: Vec<u8> = (0..9000u32).map(|index| (index % 251) as u8).collect();
    assert_eq!(
        rig.run(&a, Write(rig.remote(10_000)), rig.write(0, &pattern)),
        Status::Success
    );
    assert_eq!(
        rig.run(&a, Read(rig.remote(10_000)), rig.piece(20_000, 9000)),
        Status::Success
    );
    assert_eq!(rig.read(20_000, 9000), pattern);
    assert!(rig.poll(&rig.recv_cq).is_empty());

    rig.write(64, &5u64.to_ne_bytes());
    let remote = rig.remote(64);
    for (operation, old, new) in [
        (
            FetchAdd {
                remote,
                add: u64::MAX,
            },
            5u64,
            4u64,
        ),
        (
            CompareSwap {
                remote,
                expected: 3,
                new: 1,
            },
            4,
            4,
        ),
        (
            CompareSwap {
                remote,
                expected: 4,
                new: 1 << 40,
            },
            4,
            1 << 40,
        ),
    ] {
        assert_eq!(rig.run(&a, operation, rig.piece(0, 8)), Status::Success);
        assert_eq!(
            [rig.read(0, 8), rig.read(64, 8)],
            [old.to_ne_bytes(), new.to_ne_bytes()]
        );
    }
}

pub fn keys_bounds_and_rights_are_enforced<V: Verbs>(rig: Rig<V>) {
    // SAFETY: the rig's memory is never freed.
    let register = |access| unsafe { rig.verbs.register(&rig.pd, rig.memory, 4096, access) };
    assert_eq!(
        register(Access::REMOTE_WRITE).err().unwrap().errno(),
        libc::EINVAL
    );
    let read_only = register(Access::REMOTE_READ).unwrap();
    let revoked = register(all_access()).unwrap().remote_key();
    let with_key = |key| Remote {
        key,
        ..rig.remote(0)
    };
    let data = rig.write(8192, b"intruder");
    for (operation, local, expected) in [
        (
            Write(with_key(read_only.remote_key())),
            data,
            Status::RemoteAccess,
        ),
        (Write(with_key(revoked)), data, Status::RemoteAccess),
        (Write(rig.remote(MEMORY - 7)), data, Status::RemoteAccess),
        (
            Write(rig.remote(0)),
            Piece {
                key: read_only.local_key(),
                ..data
            },
            Status::LocalProtection,
        ),
    ] {
        let (a, _b) = rig.pair();
        assert_eq!(rig.run(&a, operation, local), expected, "{operation:?}");
        assert_eq!(rig.run(&a, Write(rig.remote(0)), data), Status::Flushed);
        assert_eq!([rig.read(0, 8), rig.read(MEMORY - 8, 8)], [[0; 8]; 2]);
    }
}

pub fn a_send_needs_a_long_enough_receive<V: Verbs>(rig: Rig<V>) {
    let (a, b) = rig.pair();
    rig.receive(&b, 1, 4).unwrap();
    // Devices differ in the statuses they give.
    assert_ne!(
        rig.run(&a, Send, rig.write(0, b"too long")),
        Status::Success
    );
    assert_ne!(rig.collect(&rig.recv_cq, 1)[0].status, Status::Success);
    assert_eq!(rig.read(MEMORY / 2 + 4, 4), [0; 4]);
}

pub fn a_send_waits_for_a_receive_or_gives_up<V: Verbs>(rig: Rig<V>) {
    let (patient, receiver) = rig.pair();
    rig.send(&patient, &[request(1, Send, rig.piece(0, 8))])
        .unwrap();
    let (hasty, _its_receiver) = rig.pair_with(rig.spec(), 1);
    assert_eq!(
        rig.run(&hasty, Send, rig.piece(0, 8)),
        Status::RnrRetryExceeded
    );
    rig.receive(&receiver, 1, 8).unwrap();
    let done = rig.collect(&rig.send_cq, 1)[0];
    assert_eq!((done.id, done.status), (WorkId(1), Status::Success));
}

pub fn a_send_to_a_destroyed_queue_pair_fails<V: Verbs>(rig: Rig<V>) {
    let (a, _) = rig.pair();
    rig.send(&a, &[0, 1].map(|id| unsignalled(id, Send, rig.piece(0, 8))))
        .unwrap();
    let statuses: Vec<_> = rig
        .collect(&rig.send_cq, 2)
        .iter()
        .map(|done| done.status)
        .collect();
    assert_eq!(statuses, [Status::RetryExceeded, Status::Flushed]);
}
