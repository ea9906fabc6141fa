//! What a node says of work that is stuck.

use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, pattern};
use crate::Access;
use crate::snapshot::{Awaited, OperationKind, PeerSnapshot, PeerState};

const LONG: u64 = 16 << 20;
/// Several ticks of the kernel's clock.
const PAUSE: Duration = Duration::from_millis(60);

fn snapshot(cluster: &mut Cluster, at: usize, of: usize) -> PeerSnapshot {
    let (node, peer) = cluster.pair(at, of);
    let mut peers = node.snapshot().peers.into_iter();
    peers.find(|it| it.peer == peer).expect("it is a peer")
}

fn oldest(snapshot: &PeerSnapshot) -> Option<(OperationKind, u64, Awaited)> {
    (snapshot.oldest).map(|it| (it.kind, it.bytes, it.waits_for))
}

pub fn a_snapshot_shows_a_paused_peer(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory(), factory()]);
    let region = cluster[1].node().register_region(vec![0; 64], Access::READ);
    let region = region.expect("register_region");
    cluster.linger(PAUSE);
    let idle = snapshot(&mut cluster, 0, 1);
    assert_eq!((idle.state, idle.operations), (PeerState::Connected, 0));
    assert!(idle.credit > 0 && idle.oldest.is_none(), "{idle}");

    cluster[1].busy = true;
    let (node, peer) = cluster.pair(0, 1);
    let get = node.get(peer, &region.key(), 0, vec![0; 64]).expect("get");
    cluster.linger(PAUSE);
    let stuck = snapshot(&mut cluster, 0, 1);
    assert_eq!(
        oldest(&stuck),
        Some((OperationKind::Get, 64, Awaited::Answer))
    );
    assert!(
        stuck.oldest.is_some_and(|it| it.age >= PAUSE / 2),
        "{stuck}"
    );
    assert!(stuck.last_heard > stuck.oldest.map(|it| it.age), "{stuck}");
    assert_eq!(
        (stuck.traffic.one_sided, stuck.traffic.one_sided_completed),
        (1, 0)
    );
    cluster[1].busy = false;
    cluster.success(0, get);

    cluster[1].busy = true;
    let send = cluster.send_owned(0, 1, vec![1; LONG as usize]);
    cluster.linger(PAUSE);
    let stuck = snapshot(&mut cluster, 0, 1);
    let (before, now) = (idle.traffic, stuck.traffic);
    assert!(
        matches!(
            oldest(&stuck),
            Some((OperationKind::Send, LONG, Awaited::Fetch | Awaited::Room))
        ),
        "{stuck}"
    );
    assert_eq!(now.bytes_accepted - before.bytes_accepted, LONG);
    assert_eq!(now.bytes_accepted - now.bytes_sent, stuck.queued_bytes);
    assert!(stuck.queued_bytes > LONG / 2, "{stuck}");
    assert_eq!(
        (now.messages_sent, stuck.operations),
        (before.messages_sent, 1)
    );

    cluster[1].busy = false;
    cluster.success(0, send);
    let done = snapshot(&mut cluster, 0, 1);
    assert_eq!(
        (done.queued_bytes, done.operations, done.oldest),
        (0, 0, None)
    );
    assert_eq!(done.traffic.bytes_sent, now.bytes_accepted);
    assert_eq!(done.traffic.messages_sent, now.messages_accepted);
    assert_eq!(done.traffic.one_sided_completed, 1);
}

pub fn a_snapshot_shows_a_peer_that_throttles_or_is_full(factory: Factory<'_>) {
    let builder = || factory().param("btl.inbox_limit", 1000);
    let mut cluster = Cluster::connected([builder(), builder()]);
    let (node, peer) = cluster.pair(1, 0);
    node.throttle(peer, true).expect("throttle");
    cluster.until(|cluster| snapshot(cluster, 0, 1).credit == 0);
    cluster.send(0, 1, &[1; 100]);
    cluster.send(0, 1, &[2; 50]);
    let held_up = snapshot(&mut cluster, 0, 1);
    assert_eq!(
        oldest(&held_up),
        Some((OperationKind::Send, 100, Awaited::Throttle))
    );
    assert_eq!((held_up.queued_bytes, held_up.operations), (150, 2));
    assert!(snapshot(&mut cluster, 1, 0).throttled);

    cluster[1].heard.holds = true;
    cluster[1].node().throttle(peer, false).expect("throttle");
    (0..10).for_each(|_| cluster.send(0, 1, &[3; 200]));
    cluster.until(|cluster| snapshot(cluster, 1, 0).held_bytes >= 700);
    cluster.linger(PAUSE);
    let held_up = snapshot(&mut cluster, 0, 1);
    assert_eq!(
        oldest(&held_up),
        Some((OperationKind::Send, 200, Awaited::Credit))
    );
    let received = snapshot(&mut cluster, 1, 0).traffic.bytes_received;
    assert_eq!((held_up.credit, held_up.traffic.bytes_sent), (0, received));
}

pub fn a_snapshot_shows_who_is_not_connected_or_was_never_added(factory: Factory<'_>) {
    let mut cluster = Cluster::of_strangers([factory(), factory()]);
    cluster.add_all(0);
    let unused = snapshot(&mut cluster, 0, 1);
    assert_eq!((unused.state, unused.last_heard), (PeerState::Unused, None));

    cluster.send(0, 1, b"early");
    let caller = cluster[0].address.identity().node().to_string();
    cluster.until(|cluster| cluster[1].node().snapshot().never_added == [&*caller]);
    let report = cluster[1].node().snapshot().to_string();
    assert!(report.contains(&format!("{caller} is calling")), "{report}");
    let calling = snapshot(&mut cluster, 0, 1);
    assert_eq!(
        (calling.state, calling.last_heard),
        (PeerState::Connecting, None)
    );
    assert_eq!(
        oldest(&calling),
        Some((OperationKind::Send, 5, Awaited::Connection))
    );
    assert_eq!((calling.queued_bytes, calling.traffic.bytes_sent), (5, 0));

    cluster.add_all(1);
    assert!(cluster[1].node().snapshot().never_added.is_empty());
    cluster.expect(1, 0, b"early");
    cluster[1].kill();
    cluster.until(|cluster| !cluster[0].heard.lost.is_empty());
    let lost = snapshot(&mut cluster, 0, 1);
    assert_eq!((lost.state, lost.traffic.bytes_sent), (PeerState::Lost, 5));
    assert!(lost.last_heard.is_some() && lost.detail.is_some(), "{lost}");
}

pub fn a_snapshot_shows_a_revocation_and_a_refused_message_is_not_sent(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory(), factory()]);
    cluster[1].heard.landings.push_back(None);
    let send = cluster.send_owned(0, 1, vec![1; LONG as usize]);
    assert!(cluster.completion(0, send).result.is_err());
    let traffic = snapshot(&mut cluster, 0, 1).traffic;
    assert_eq!((traffic.messages_accepted, traffic.messages_sent), (2, 1));
    assert!(traffic.bytes_sent < LONG, "{traffic:?}");

    let region = cluster[0].node().allocate_region(8, Access::WRITE);
    let region = region.expect("allocate_region");
    let (node, peer) = cluster.pair(1, 0);
    let put = node
        .put(peer, &region.key(), 0, pattern(0, 8))
        .expect("put");
    cluster.success(1, put);
    cluster[1].busy = true;
    let revoke = cluster[0].node().revoke(region).expect("revoke");
    let stuck = snapshot(&mut cluster, 0, 1);
    assert_eq!(
        oldest(&stuck),
        Some((OperationKind::Revoke, 0, Awaited::Answer))
    );
    cluster[1].busy = false;
    cluster.success(0, revoke);
    assert_eq!(snapshot(&mut cluster, 0, 1).oldest, None);
}
