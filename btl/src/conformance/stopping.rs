//! Getting out: aborting a peer, leaving as a failure, deadlines and the waker.

use std::time::Duration;

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG};
use crate::{Access, Error, Event};

/// Longer than any check, so that only the call under test can end a wait.
const FOR_EVER: &str = "1h";

fn patient_pair(factory: Factory<'_>) -> Cluster {
    Cluster::connected([(); 2].map(|()| factory().param("btl.close_timeout", FOR_EVER)))
}

pub fn aborting_hands_back_the_callers_own_buffers_at_once(factory: Factory<'_>) {
    for is_being_deleted in [false, true] {
        let mut cluster = patient_pair(factory);
        let region = cluster[1]
            .node()
            .register_region(vec![0; 4096], Access::READ);
        let region = region.expect("register_region");
        cluster[1].busy = true;
        let (data, page) = (vec![1; 16 << 20], vec![7; 4096]);
        let addresses = [data.as_ptr(), page.as_ptr()];
        let (node, peer) = cluster.pair(0, 1);
        let send = node.send_owned(peer, TAG, data).expect("send_owned");
        let get = node.get(peer, &region.key(), 0, page).expect("get");
        if is_being_deleted {
            node.begin_del_procs(&[peer]).expect("begin_del_procs");
            cluster.progress();
        }

        cluster[0].node().abort(peer).expect("abort");
        cluster.progress();
        let heard = &mut cluster[0].heard;
        let returned = [send, get].map(|id| {
            let completion = heard.completions.remove(&id).expect("it has completed");
            assert!(matches!(completion.result, Err(Error::Aborted { .. })));
            completion.buffer.as_ptr()
        });
        assert_eq!(returned, addresses);
        assert!(matches!(
            heard.deleted[..],
            [(_, Err(Error::Aborted { .. }))]
        ));
        assert!(matches!(
            cluster[0].node().abort(peer),
            Err(Error::StalePeer { .. })
        ));

        cluster[1].busy = false;
        cluster.until(|cluster| !cluster[1].heard.lost.is_empty());
        assert_eq!(cluster[1].heard.left, []);
        (0..2).for_each(|rank| cluster.add_all(rank));
        cluster[1].heard.messages.clear();
        cluster.ping(0, 1);
    }
}

pub fn a_peer_that_is_aborted_before_it_connects_hears_of_a_loss(factory: Factory<'_>) {
    let mut cluster = Cluster::new(factory, 2);
    let (node, peer) = cluster.pair(0, 1);
    node.abort(peer).expect("abort");
    cluster.send(1, 0, b"too late");
    cluster.until(|cluster| !cluster[1].heard.lost.is_empty());
    assert_eq!(cluster[1].heard.left, []);
}

pub fn abandoning_the_node_is_a_loss_and_no_goodbye(factory: Factory<'_>) {
    let mut cluster = patient_pair(factory);
    cluster[1].busy = true;
    cluster.send_owned(0, 1, vec![0; 16 << 20]);
    cluster[0].take_node().abandon();
    cluster[1].busy = false;
    cluster.until(|cluster| !cluster[1].heard.lost.is_empty());
    assert_eq!(cluster[1].heard.left, []);
}

pub fn a_deletion_can_be_given_an_earlier_deadline(factory: Factory<'_>) {
    let mut cluster = patient_pair(factory);
    cluster[1].busy = true;
    cluster.send_owned(0, 1, vec![0; 16 << 20]);
    let (node, peer) = cluster.pair(0, 1);
    node.begin_del_procs(&[peer]).expect("begin_del_procs");
    let soon = Duration::from_millis(20);
    node.set_close_timeout(soon);
    let result = cluster.delete(0, 1);
    assert!(
        matches!(result, Err(Error::CloseTimeout { timeout, .. }) if timeout == soon),
        "{result:?}"
    );
}

pub fn a_waker_ends_every_kind_of_wait(factory: Factory<'_>) {
    let mut cluster = patient_pair(factory);
    cluster[1].busy = true;
    let waker = cluster[0].node().waker().expect("waker");
    let wake_soon = || {
        let waker = waker.clone();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            waker.wake();
        })
    };
    let _thread = wake_soon();
    cluster.until(|cluster| cluster[0].heard.woken == 1);

    cluster.send_owned(0, 1, vec![0; 16 << 20]);
    let (node, peer) = cluster.pair(0, 1);
    let mut woken = 0;
    let mut count = |event: Event<'_>| woken += usize::from(matches!(event, Event::Woken));
    waker.wake();
    waker.wake();
    assert_eq!(node.wait(PATIENCE, &mut count).ok(), Some(1));
    let _thread = wake_soon();
    assert_eq!(node.wait(PATIENCE, &mut count).ok(), Some(1));
    let _thread = wake_soon();
    assert_eq!(node.wait_sent(peer, PATIENCE, &mut count).ok(), Some(false));
    assert_eq!(woken, 3);
    node.abort(peer).expect("abort");
}
