//! Jobs that outgrow a pair of completion queues.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};

use btl::{Peer, Tag};
use btl_openib::verbs::Call;
use btl_openib::verbs::sim::{Profile, Sim};

use crate::rollback::Cluster;
use crate::station::Station;

/// A peer of the hub, and the handles that the two have for each other.
type Guest = (Station<Sim>, (Peer, Peer));

fn limited(max_cqe: u32) -> Cluster {
    let mut profile = Profile::infiniband();
    profile.limits.max_cqe = max_cqe;
    Cluster::new(profile)
}

fn admit(hub: &mut Station<Sim>, mut guest: Station<Sim>) -> Guest {
    let peers = hub.meet(&mut guest);
    hub.converse(&mut guest, peers);
    (guest, peers)
}

fn dismiss(hub: &mut Station<Sim>, (mut guest, peers): Guest) {
    hub.node.begin_del_procs(&[peers.0]).unwrap();
    hub.run_with(&mut guest, |hub, _| hub.deleted.last() == Some(&peers.0));
}

fn peers_by_pair(hub: &Station<Sim>) -> Vec<usize> {
    hub.pairs().iter().map(|pair| pair.peers).collect()
}

#[test]
fn each_further_pair_is_larger_as_far_as_the_device_allows_and_goes_with_its_last_peer() {
    let mut cluster = limited(6000);
    let (sim, mut hub) = cluster.station();
    sim.faults().always(Call::ResizeCq, libc::ENOSYS);
    let mut guests = Vec::from_iter((0..50).map(|_| admit(&mut hub, cluster.station().1)));
    let sizes = Vec::from_iter(hub.pairs().iter().map(|pair| pair.hp.actual));
    assert_eq!(sizes, [1000, 2000, 4000, 6000, 6000]);
    (guests.iter_mut()).for_each(|(guest, peers)| hub.converse(guest, *peers));

    let held = peers_by_pair(&hub);
    let second = guests.drain(held[0]..held[0] + held[1]);
    for (left, guest) in (0..held[1]).rev().zip(second) {
        dismiss(&mut hub, guest);
        assert_eq!(sim.live().cqs, if left > 0 { 10 } else { 8 });
    }
    (guests.iter_mut()).for_each(|(guest, peers)| hub.converse(guest, *peers));
    guests.into_iter().for_each(|it| dismiss(&mut hub, it));
    assert_eq!((sim.live().cqs, peers_by_pair(&hub)), (2, vec![0]));
    assert_eq!(cluster.fabric.violations(), [""; 0]);
}

#[test]
fn a_call_too_large_for_any_pair_is_spread_and_a_failed_one_destroys_the_pairs_it_made() {
    let mut cluster = limited(1000);
    let (sim, mut hub) = cluster.station();
    let mut first = admit(&mut hub, cluster.station().1);
    let (late, before) = (cluster.absent(300), (sim.live(), hub.pairs()));
    let created = |sim: &Sim| sim.faults().count(Call::CreateCq);
    for skip in 0.. {
        let (at_start, in_flight) = (created(&sim), first.0.burst(first.1.1));
        sim.faults().once(Call::CreateCq, skip, libc::EIO);
        let outcome = hub.node.add_procs(&late);
        sim.faults().clear();
        hub.expect_from(&mut first.0, &in_flight);
        if outcome.is_ok() {
            assert_eq!(created(&sim) - at_start, skip);
            break;
        }
        assert_eq!((sim.live().cqs, hub.pairs()), (2, before.1.clone()));
    }
    assert_eq!(peers_by_pair(&hub), [1, 150, 150]);
    let (mut last, peers) = admit(&mut hub, cluster.station().1);
    hub.converse(&mut last, peers);
}

#[test]
fn idle_pairs_cost_no_polls_and_still_deliver_at_once() {
    let mut cluster = limited(1000);
    cluster.fabric = cluster.fabric.with_descriptors();
    let (sim, mut hub) = cluster.station();
    let mut guests = Vec::from_iter((0..24).map(|_| admit(&mut hub, cluster.station().1)));
    assert!(hub.pairs().len() >= 8);
    for (guest, peers) in guests.iter_mut().step_by(5) {
        (0..1100).for_each(|_| hub.progress());
        let before = sim.faults().count(Call::PollCq);
        (0..100).for_each(|_| hub.progress());
        assert_eq!(sim.faults().count(Call::PollCq) - before, 2 * 100);

        guest.node.send(peers.1, Tag::new(1), b"wake up").unwrap();
        hub.progress();
        assert_eq!(std::mem::take(&mut hub.inbox), [b"wake up"]);
    }
}

/// Each node has three descriptors, which is more in all than a process may open. So the peers
/// belong to threads that have descriptor tables of their own, and take turns.
#[test]
fn ten_thousand_peers_join_one_at_a_time_on_a_driver_that_cannot_resize() {
    const THREADS: usize = 40;
    const EACH: usize = 250;
    let mut cluster = Cluster::new(Profile::bnxt_re());
    let builder = cluster.host().1;
    let hub = Station::open(builder.param("openib.receive_queues", "P,1024,64"));
    let (shared, all_joined) = (Mutex::new((hub.unwrap(), cluster)), Barrier::new(THREADS));
    let ping = |hub: &mut Station<Sim>, (guest, peers): &mut Guest| {
        let messages = [vec![1; 8], vec![2; 1000]];
        for message in &messages {
            hub.node.send(peers.0, Tag::new(1), message).unwrap();
            guest.node.send(peers.1, Tag::new(1), message).unwrap();
        }
        guest.expect_from(hub, &messages);
        hub.expect_from(guest, &messages);
    };
    let join = |_| {
        let (hub, cluster) = &mut *shared.lock().unwrap();
        let builder = cluster.host().1;
        let guest = Station::open(builder.param("openib.receive_queues", "P,1024,4"));
        let mut guest = guest.unwrap();
        let peers = hub.meet(&mut guest);
        let mut guest = (guest, peers);
        ping(hub, &mut guest);
        guest
    };
    let in_turn = |work: &mut dyn FnMut(&mut Station<Sim>)| {
        // A failure poisons the lock, which fails the test once nobody waits any more.
        let _ = catch_unwind(AssertUnwindSafe(|| work(&mut shared.lock().unwrap().0)));
        all_joined.wait();
    };
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                // SAFETY: the hub's descriptors are in the copy, and a peer's are used only here.
                assert_eq!(unsafe { libc::unshare(libc::CLONE_FILES) }, 0);
                let guests = catch_unwind(AssertUnwindSafe(|| (0..EACH).map(join).collect()));
                all_joined.wait();
                let mut guests: Vec<_> = guests.unwrap_or_default();
                in_turn(&mut |hub| {
                    let pairs = peers_by_pair(hub);
                    assert!(pairs.iter().sum::<usize>() == THREADS * EACH && pairs.len() <= 12);
                    guests.iter_mut().for_each(|guest| ping(hub, guest));
                });
                in_turn(&mut |hub| guests.drain(..).for_each(|guest| dismiss(hub, guest)));
            });
        }
    });
    let (hub, cluster) = shared.into_inner().unwrap();
    assert!(hub.lost.is_empty() && peers_by_pair(&hub) == [0]);
    assert_eq!(cluster.fabric.violations(), [""; 0]);
}
