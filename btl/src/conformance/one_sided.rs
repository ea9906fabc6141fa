//! Put, get and atomics, on regions of each kind.

use std::time::{Duration, Instant};

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, contents, pattern};
use super::memory::Kinds;
use crate::{Access, Bytes, Error, Event, Node, OpId, Region, RegionKey};

/// A region that the layer allocated, and one of the caller's own memory.
fn both_kinds(node: &mut Node, len: usize, access: Access) -> [Region; 2] {
    let allocated = node.allocate_region(len, access).expect("allocate_region");
    [
        allocated,
        node.register_region(vec![0; len], access)
            .expect("register_region"),
    ]
}

/// Those, and one of foreign memory.
pub(super) fn all_kinds(node: &mut Node, len: usize, access: Access) -> [Region; 3] {
    let [allocated, own] = both_kinds(node, len, access);
    let foreign = Kinds::default().foreign(vec![0; len], Access::ALL);
    let foreign = node.register_region(foreign, access);
    [allocated, own, foreign.expect("register_region")]
}

pub(super) fn put(cluster: &mut Cluster, key: &RegionKey, offset: usize, data: Vec<u8>) -> OpId {
    let data = Bytes::from(data);
    cluster.insist(0, 1, |node, peer| {
        Ok(node.put(peer, key, offset as u64, data.clone())?)
    })
}

pub(super) fn get(cluster: &mut Cluster, key: &RegionKey, offset: usize, len: usize) -> OpId {
    cluster.insist(0, 1, |node, peer| {
        Ok(node.get(peer, key, offset as u64, vec![0; len])?)
    })
}

pub fn puts_and_gets_of_every_size(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    let mut lengths = cluster.lengths();
    lengths.retain(|&len| !(20..=130).contains(&len));
    let room = lengths[lengths.len() - 1] + 16;
    for region in all_kinds(cluster[1].node(), room, Access::ALL) {
        let key = RegionKey::from_bytes(&region.key().to_bytes()).expect("the key survives");
        let mut expected = vec![0; room];
        for (seed, &len) in lengths.iter().enumerate() {
            let offset = if seed % 2 == 0 { seed % 13 } else { room - len };
            let ids = [
                put(&mut cluster, &key, offset, pattern(seed, len)),
                cluster.insist(0, 1, |node, peer| node.flush(peer)),
                get(&mut cluster, &key, offset, len),
            ];
            let [.., fetched] = ids.map(|id| cluster.success(0, id).buffer);
            assert!(
                fetched.into_vec() == pattern(seed, len),
                "{len} bytes at {offset}"
            );
            expected[offset..][..len].copy_from_slice(&pattern(seed, len));
            if seed % 16 == 0 {
                assert!(contents(&region) == expected, "a put touched other bytes");
            }
        }
        assert!(contents(&region) == expected, "a put touched other bytes");
    }
}

pub fn a_put_is_visible_before_the_next_message(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    for len in cluster.kinds() {
        for region in all_kinds(cluster[1].node(), len, Access::WRITE) {
            for seed in 0..3 {
                put(&mut cluster, &region.key(), 0, pattern(seed, len));
                cluster.send(0, 1, b"it is there");
                // The region is read inside the handler, before anything else can run.
                let (mut seen, mut target) = (None, cluster[1].take_node());
                let deadline = Instant::now() + PATIENCE;
                while seen.is_none() {
                    cluster.linger(Duration::from_micros(100));
                    let look = |event: Event<'_>| {
                        if matches!(event, Event::Message(_)) {
                            seen = Some(contents(&region));
                        }
                    };
                    target.progress(look).expect("progress");
                    assert!(Instant::now() < deadline, "the message never came");
                }
                cluster[1].give_node(target);
                assert!(
                    seen == Some(pattern(seed, len)),
                    "the message overtook a put of {len} bytes"
                );
            }
        }
    }
}

pub fn bad_one_sided_operations_fail_alone(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 3);
    let foreign = cluster[2]
        .node()
        .allocate_region(64, Access::ALL)
        .expect("allocate_region");
    for region in both_kinds(cluster[1].node(), 64, Access::READ | Access::ATOMIC) {
        let key = region.key();
        let (node, peer) = cluster.pair(0, 1);
        let error = node
            .get(peer, &key, 60, vec![0; 5])
            .expect_err("outside")
            .error;
        assert!(matches!(
            error,
            Error::OutsideRegion {
                offset: 60,
                len: 5,
                region_len: 64
            }
        ));
        let error = node
            .get(peer, &key, u64::MAX, vec![0; 2])
            .expect_err("outside")
            .error;
        assert!(matches!(error, Error::OutsideRegion { .. }));
        let error = node
            .put(peer, &key, 0, vec![1])
            .expect_err("not granted")
            .error;
        assert!(matches!(
            error,
            Error::AccessDenied {
                needed: Access::WRITE,
                ..
            }
        ));
        assert!(matches!(
            node.fetch_add(peer, &key, 4, 1),
            Err(Error::Misaligned { offset: 4 })
        ));
        assert!(matches!(
            node.fetch_add(peer, &foreign.key(), 0, 1),
            Err(Error::NotRegistered { .. })
        ));

        // Keys that claim more than their owner granted, before and after the region's first use.
        let mut failure = |key: RegionKey, offset| {
            let id = put(&mut cluster, &key, offset, vec![1; 8]);
            cluster
                .completion(0, id)
                .result
                .expect_err("the key is forged")
        };
        let generous = RegionKey {
            access: Access::ALL,
            len: 1 << 20,
            ..key
        };
        let unknown = RegionKey {
            region: crate::transport::RegionId(1 << 40),
            ..generous
        };
        for _ in 0..2 {
            let guessed = RegionKey {
                secret: !key.secret,
                ..generous
            };
            assert!(matches!(failure(guessed, 0), Error::NotRegistered { .. }));
            assert!(matches!(failure(unknown, 0), Error::NotRegistered { .. }));
            assert!(matches!(failure(generous, 0), Error::AccessDenied { .. }));
        }
        let id = get(&mut cluster, &generous, 60, 8);
        assert!(matches!(
            cluster.completion(0, id).result,
            Err(Error::OutsideRegion { .. })
        ));

        let id = get(&mut cluster, &key, 0, 64);
        assert_eq!(cluster.success(0, id).buffer.into_vec(), [0; 64]);
        drop(region);
        cluster.linger(Duration::from_millis(20));
        cluster.ping(1, 0);
        let id = get(&mut cluster, &key, 0, 64);
        assert!(matches!(
            cluster.completion(0, id).result,
            Err(Error::RegionRevoked { .. })
        ));
    }
    assert!(cluster[0].heard.lost.is_empty() && cluster[1].heard.lost.is_empty());
}

pub fn revoking_waits_for_what_is_in_flight(factory: Factory<'_>) {
    const LEN: usize = 1 << 20;
    let mut cluster = Cluster::new(factory, 2);
    for (kind, region) in both_kinds(cluster[1].node(), LEN, Access::ALL)
        .into_iter()
        .enumerate()
    {
        let key = region.key();
        let first = put(&mut cluster, &key, 0, vec![1; 8]);
        cluster.success(0, first);

        let in_flight = put(&mut cluster, &key, 0, pattern(0, LEN));
        let revocation = cluster[1].node().revoke(region).expect("revoke");
        cluster.insist(1, 0, |node, peer| node.send(peer, TAG, b"revoked"));
        cluster.expect(0, 1, b"revoked");
        let late = put(&mut cluster, &key, 0, vec![2; 8]);

        cluster.success(0, in_flight);
        assert!(matches!(
            cluster.completion(0, late).result,
            Err(Error::RegionRevoked { .. })
        ));
        let memory = cluster.success(1, revocation).buffer.into_vec();
        assert!(memory == pattern(0, kind * LEN), "other memory came back");
        cluster.ping(0, 1);
    }
}

pub fn a_shared_counter_ends_exact(factory: Factory<'_>) {
    const WORKERS: usize = 4;
    const EACH: usize = 200;
    let mut cluster = Cluster::new(factory, 1 + WORKERS);
    for region in all_kinds(cluster[0].node(), 24, Access::ATOMIC) {
        let key = region.key();
        let mut previous =
            |ranks: usize, call: &dyn Fn(&mut Node, crate::Peer, usize) -> crate::Result<OpId>| {
                let start = |n| {
                    (
                        1 + n % WORKERS,
                        cluster.insist(1 + n % WORKERS, 0, |node, peer| call(node, peer, n)),
                    )
                };
                let started: Vec<_> = (0..ranks).map(start).collect();
                let finish = |(rank, id)| {
                    cluster
                        .success(rank, id)
                        .previous
                        .expect("an atomic has a value")
                };
                started.into_iter().map(finish).collect::<Vec<u64>>()
            };
        let mut seen = previous(WORKERS * EACH, &|node, peer, _| {
            node.fetch_add(peer, &key, 8, 3)
        });
        seen.sort_unstable();
        assert!(
            seen.into_iter()
                .eq((0..(WORKERS * EACH) as u64).map(|n| 3 * n))
        );

        let seen = previous(WORKERS, &|node, peer, n| {
            node.compare_swap(peer, &key, 16, 0, 1 + n as u64)
        });
        let winner = region.load(16).expect("load");
        let expected = (1..=WORKERS as u64).map(|claim| if claim == winner { 0 } else { winner });
        assert_eq!(seen, expected.collect::<Vec<_>>());
        assert_eq!(
            [0, 8].map(|at| region.load(at).expect("load")),
            [0, (3 * WORKERS * EACH) as u64]
        );
    }
}

/// Member 0 has used a region of each kind of member 1's, and calls nothing for now.
fn attached(factory: Factory<'_>) -> (Cluster, [Region; 3]) {
    let mut cluster = Cluster::new(factory, 2);
    let regions = all_kinds(cluster[1].node(), 8, Access::ALL);
    for region in &regions {
        let id = put(&mut cluster, &region.key(), 0, vec![1; 8]);
        cluster.success(0, id);
    }
    cluster[0].busy = true;
    (cluster, regions)
}

/// Starts each kind of operation from member 0, and checks that all fail.
fn all_operations_fail(cluster: &mut Cluster, regions: &[Region]) {
    let (node, peer) = cluster.pair(0, 1);
    let mut started = Vec::new();
    for key in regions.iter().map(Region::key) {
        started.extend(node.put(peer, &key, 0, vec![2; 8]));
        started.extend(node.fetch_add(peer, &key, 0, 1));
        started.extend(node.get(peer, &key, 0, vec![0; 8]));
    }
    started.extend(node.flush(peer));
    cluster[0].busy = false;
    for id in started {
        let completion = cluster.completion(0, id);
        assert!(completion.result.is_err(), "{completion:?}");
    }
}

pub fn a_deleted_peer_can_start_nothing(factory: Factory<'_>) {
    let (mut cluster, regions) = attached(factory);
    cluster.delete(1, 0).expect("there is nothing to deliver");
    all_operations_fail(&mut cluster, &regions);
    assert!(regions.iter().all(|region| contents(region) == [1; 8]));
}

pub fn operations_on_a_dead_owner_fail(factory: Factory<'_>) {
    let (mut cluster, regions) = attached(factory);
    cluster[1].kill();
    all_operations_fail(&mut cluster, &regions);
}
