//! Narrowed keys, published regions, the owner's own calls, and regions in great numbers.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, contents, pattern};
use super::memory::Kinds;
use super::one_sided::{all_kinds, get, put};
use crate::region::Approach;
use crate::{Access, Buffer, Error, RegionKey};

pub fn a_narrowed_key_reaches_only_its_part(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    for mut region in all_kinds(cluster[1].node(), 64, Access::ALL) {
        region.write(0, &pattern(1, 64)).expect("write");
        let whole = region.key();
        let part = whole.narrow(8..40, Access::ALL).expect("narrow");
        let readable = part.narrow(3..9, Access::READ).expect("narrow");
        let readable = RegionKey::from_bytes(&readable.to_bytes()).expect("the key survives");
        assert!(matches!(
            readable.narrow(0..7, Access::READ),
            Err(Error::OutsideRegion { .. })
        ));
        assert!(matches!(
            readable.narrow(0..1, Access::WRITE),
            Err(Error::AccessDenied { .. })
        ));
        assert!(matches!(
            part.narrow(4..20, Access::ATOMIC),
            Err(Error::Misaligned { .. })
        ));

        // Keys that claim more than they were narrowed to.
        let stretched = RegionKey {
            len: 64,
            access: Access::ALL,
            ..readable
        };
        let attach = Approach::Attach(Default::default());
        let published = Approach::Published(crate::region::Tickets::NONE);
        for approach in [attach, part.approach, published] {
            let id = put(
                &mut cluster,
                &RegionKey {
                    approach,
                    ..stretched
                },
                0,
                vec![0],
            );
            let result = cluster.completion(0, id).result;
            assert!(
                matches!(result, Err(Error::NotRegistered { .. })),
                "{result:?}"
            );
        }
        let ids = [
            put(&mut cluster, &stretched, 0, vec![0]),
            get(&mut cluster, &stretched, 0, 7),
        ];
        let [written, read] = ids.map(|id| cluster.completion(0, id).result);
        assert!(
            matches!(written, Err(Error::AccessDenied { .. })),
            "{written:?}"
        );
        assert!(matches!(read, Err(Error::OutsideRegion { .. })), "{read:?}");

        let mut expected = pattern(1, 64);
        let id = get(&mut cluster, &readable, 1, 5);
        assert_eq!(*cluster.success(0, id).buffer, expected[12..17]);
        let id = put(&mut cluster, &part, 24, vec![0; 8]);
        cluster.success(0, id);
        let id = cluster.insist(0, 1, |node, peer| node.fetch_add(peer, &part, 24, 5));
        assert_eq!(cluster.success(0, id).previous, Some(0));
        expected[32..40].copy_from_slice(&5u64.to_ne_bytes());
        assert_eq!(contents(&region), expected);

        let id = cluster[1].node().revoke(region).expect("revoke");
        assert!(!cluster.success(1, id).withheld);
        let id = get(&mut cluster, &readable, 0, 1);
        assert!(matches!(
            cluster.completion(0, id).result,
            Err(Error::RegionRevoked { .. })
        ));
    }
    assert!(cluster[0].heard.lost.is_empty() && cluster[1].heard.lost.is_empty());
}

pub fn foreign_regions_overlap_and_are_revoked_with_no_help(factory: Factory<'_>) {
    const LEN: usize = 70_000;
    let (mut cluster, kinds) = (Cluster::connected([factory(), factory()]), Kinds::default());
    let mut arena = pattern(1, LEN);
    let (start, node) = (arena.as_mut_ptr(), cluster[1].node());
    let [whole, tail] = [(0, Access::WRITE), (8, Access::READ)].map(|(skipped, access)| {
        // SAFETY: `arena` is left alone until both regions have been revoked.
        let memory =
            unsafe { Buffer::from_raw_parts(start.add(skipped), LEN - skipped, access, ()) };
        node.register_region(memory, access)
            .expect("register_region")
    });
    let refused = node.register_region(kinds.foreign(vec![0; 8], Access::READ), Access::WRITE);
    assert!(matches!(
        refused.expect_err("it is read-only").error,
        Error::ReadOnly
    ));
    let keys = [&whole, &tail].map(|region| region.key().to_bytes());
    assert!(keys.iter().all(|key| key.len() <= 256));
    let [writable, readable] =
        keys.map(|key| RegionKey::from_bytes(&key).expect("the key survives"));

    let id = put(&mut cluster, &writable, 0, pattern(2, LEN));
    cluster.success(0, id);
    let id = get(&mut cluster, &readable, 0, LEN - 8);
    assert!(*cluster.success(0, id).buffer == pattern(2, LEN)[8..]);

    cluster[0].busy = true;
    for region in [whole, tail] {
        let id = cluster[1].node().revoke(region).expect("revoke");
        assert!(!cluster.success(1, id).withheld);
    }
    cluster[0].busy = false;
    let id = put(&mut cluster, &writable, 0, pattern(3, LEN));
    let late = cluster.completion(0, id).result;
    assert!(
        matches!(
            late,
            Err(Error::RegionRevoked { .. } | Error::PeerLost { .. })
        ),
        "{late:?}"
    );
    assert!(arena == pattern(2, LEN), "a late put has landed");
    kinds.assert_released();
}

pub fn views_of_foreign_memory_overlap_in_flight(factory: Factory<'_>) {
    const LEN: usize = 700_000;
    let (mut cluster, kinds) = (Cluster::connected([factory(), factory()]), Kinds::default());
    let (source, landing) = (pattern(1, LEN), kinds.foreign(vec![0; LEN], Access::ALL));
    let whole = kinds.foreign(source.clone(), Access::READ);
    // SAFETY: nothing writes the source, and the two views of the landing are apart.
    let view = |of: &Buffer, range| unsafe { of.view(range) }.expect("a view");
    let region = cluster[1]
        .node()
        .register_region(view(&whole, 8..LEN), Access::READ);
    let region = region.expect("register_region");

    let (node, peer) = cluster.pair(1, 0);
    let sent = node.send_owned(peer, TAG, view(&whole, 5..LEN - 5));
    let (node, peer) = cluster.pair(0, 1);
    let gets = [0..300_000, 300_000..LEN - 8].map(|range| {
        let started = node.get(
            peer,
            &region.key(),
            range.start as u64,
            view(&landing, range),
        );
        started.expect("get")
    });
    cluster.expect(0, 1, &source[5..LEN - 5]);
    cluster.success(1, sent.expect("send_owned"));
    gets.into_iter().for_each(|id| drop(cluster.success(0, id)));
    assert!(landing[..LEN - 8] == source[8..]);
}

pub fn an_edited_key_to_a_foreign_region_gives_no_more(factory: Factory<'_>) {
    for is_put in [false, true] {
        let mut cluster = Cluster::connected([factory(), factory()]);
        let mut memory = Kinds::default().foreign(vec![1; 16], Access::ALL);
        let _beyond = memory.split_off(8);
        let region = cluster[1].node().register_region(memory, Access::READ);
        let region = region.expect("register_region");
        let edited = RegionKey {
            len: 16,
            access: Access::ALL,
            ..region.key()
        };
        let id = match is_put {
            true => put(&mut cluster, &edited, 0, vec![0]),
            false => get(&mut cluster, &edited, 8, 1),
        };
        let result = cluster.completion(0, id).result;
        assert!(
            matches!(
                result,
                Err(Error::NotRegistered { .. } | Error::PeerLost { .. })
            ),
            "{result:?}"
        );
        assert_eq!(contents(&region), [1; 8]);
    }
}

pub fn revoking_a_foreign_region_ends_what_is_in_flight(factory: Factory<'_>) {
    const LEN: usize = 3 << 20;
    for is_put in [false, true] {
        let (mut cluster, kinds) = (Cluster::connected([factory(), factory()]), Kinds::default());
        let region = cluster[1]
            .node()
            .register_region(kinds.foreign(vec![1; LEN], Access::ALL), Access::ALL);
        let region = region.expect("register_region");
        let id = match is_put {
            true => put(&mut cluster, &region.key(), 0, vec![2; LEN]),
            false => get(&mut cluster, &region.key(), 0, LEN),
        };
        cluster[0].busy = true;
        cluster.progress();
        let revocation = cluster[1].node().revoke(region).expect("revoke");
        let memory = cluster.success(1, revocation).buffer;
        let before = memory.to_vec();
        cluster[0].busy = false;
        let completion = cluster.completion(0, id);
        assert!(
            before.len() == LEN && *memory == before,
            "it was written afterwards"
        );
        match completion.result {
            Ok(()) => assert!(*completion.buffer == before),
            Err(Error::PeerLost { .. }) => {}
            Err(Error::RegionRevoked { .. }) => cluster.ping(0, 1),
            Err(error) => panic!("{error}"),
        }
    }
}

pub fn a_revocation_cuts_off_a_peer_at_its_deadline(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    let [first, second] = [(); 2].map(|()| {
        let region = cluster[1].node().register_region(vec![7; 8], Access::READ);
        let region = region.expect("register_region");
        let id = get(&mut cluster, &region.key(), 0, 8);
        cluster.success(0, id);
        region
    });
    let id = cluster[1]
        .node()
        .revoke_within(first, PATIENCE)
        .expect("revoke");
    cluster.success(1, id);
    assert!(cluster[1].heard.lost.is_empty());

    cluster[0].busy = true;
    let id = cluster[1]
        .node()
        .revoke_within(second, Duration::from_millis(20));
    assert_eq!(*cluster.success(1, id.expect("revoke")).buffer, [7; 8]);
    let [(lost, error)] = &cluster[1].heard.lost[..] else {
        panic!("not one peer was lost");
    };
    assert!(
        *lost == cluster[1].peers[0] && error.to_string().contains("20ms"),
        "{error}"
    );
    cluster.ping(1, 2);
}

pub fn the_owner_has_atomics_and_waits_for_a_change(factory: Factory<'_>) {
    const EACH: u64 = 50;
    let mut cluster = Cluster::new(factory, 2);
    for region in all_kinds(cluster[1].node(), 16, Access::ALL) {
        let (counter, key) = (region.word(0).expect("word"), region.key());
        let soon = Duration::from_millis(2);
        let unchanged = cluster[1]
            .node()
            .wait_for_change(&region, 8, 0, soon, |_| {});
        assert!(
            matches!(unchanged, Err(Error::TimedOut { .. })),
            "{unchanged:?}"
        );
        let (node, peer) = cluster.pair(0, 1);
        for _ in 0..EACH {
            node.fetch_add(peer, &key, 0, 1).expect("fetch_add");
        }
        node.flush(peer).expect("flush");
        node.compare_swap(peer, &key, 8, 0, 9)
            .expect("compare_swap");
        let (node, flag) = cluster.in_thread(1, |mut node| {
            for _ in 0..EACH {
                counter.fetch_add(1, Ordering::SeqCst);
                node.progress(|_| {}).expect("progress");
            }
            let flag = node.wait_for_change(&region, 8, 0, PATIENCE, |_| {});
            (node, flag.expect("wait_for_change"))
        });
        cluster[1].give_node(node);
        assert_eq!((flag, counter.load(Ordering::SeqCst)), (9, 2 * EACH));
    }
}

pub fn a_reader_stays_attached_to_a_bounded_number_of_regions(factory: Factory<'_>) {
    const LIMIT: usize = 4;
    let mut cluster = Cluster::of([factory().param("btl.max_attachments", LIMIT), factory()]);
    let regions = Vec::from_iter((0..20).map(|number| {
        let region = cluster[1]
            .node()
            .register_region(vec![number; 8], Access::READ);
        region.expect("register_region")
    }));
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let number = rng.usize(..regions.len());
        let id = get(&mut cluster, &regions[number].key(), 0, 8);
        assert_eq!(*cluster.success(0, id).buffer, [number as u8; 8]);
    }
    // The reader detaches from one more while the revocation of that is on its way.
    let last = cluster[1].node().register_region(vec![0; 8], Access::READ);
    let (last, node) = (last.expect("register_region"), cluster[1].node());
    let revocations = Vec::from_iter(
        regions
            .into_iter()
            .map(|it| node.revoke(it).expect("revoke")),
    );
    assert_eq!(node.snapshot().peers[0].operations, LIMIT);
    let id = get(&mut cluster, &last.key(), 0, 8);
    cluster.success(0, id);
    revocations
        .into_iter()
        .for_each(|id| drop(cluster.success(1, id)));
    cluster.ping(0, 1);
}
