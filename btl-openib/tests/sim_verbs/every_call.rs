//! Fails each verbs call of open, `add_procs`, connecting and `del_procs` in turn.

use std::collections::BTreeSet;

use btl::Tag;
use btl_openib::verbs::Call::{self, *};
use btl_openib::verbs::sim::{Live, Profile, Sim};

use crate::rollback::Cluster;
use crate::station::Station;

/// Runs `attempt` with call number 0, 1, 2... set to fail, until it makes no more calls than that.
///
/// `attempt` returns the call that failed. All of `expected` must have had their turn.
fn each_call(
    expected: &[Call],
    mut attempt: impl FnMut(&mut Cluster, &dyn Fn(&Sim)) -> (Sim, Option<Call>),
) -> BTreeSet<Call> {
    let mut failed = BTreeSet::new();
    for code in [libc::EIO, libc::ENOMEM, -libc::EINVAL] {
        for skip in 0.. {
            let mut cluster = Cluster::new(Profile::infiniband());
            let (sim, call) = attempt(&mut cluster, &|sim| {
                println!("failing call {skip} with {code}");
                sim.faults().once_any(skip, code);
            });
            assert_eq!(sim.live(), Live::default(), "after {call:?}");
            assert_eq!(cluster.fabric.violations(), [""; 0], "after {call:?}");
            let Some(call) = call else { break };
            failed.insert(call);
        }
    }
    let missed: Vec<_> = expected
        .iter()
        .filter(|call| !failed.contains(call))
        .collect();
    assert!(missed.is_empty(), "never made: {missed:?}");
    failed
}

/// A failed poll or event read ends the device, and with it every connection.
fn ends_the_device(call: Option<Call>) -> bool {
    matches!(
        call,
        Some(PollCq | GetCqEvent | GetAsyncEvent | ArmCq | PostSrqRecv)
    )
}

#[test]
fn of_open() {
    let calls = [
        GetDeviceList,
        OpenDevice,
        QueryDevice,
        QueryPort,
        QueryGid,
        QueryPkey,
        AllocPd,
        CreateChannel,
        CmCreateChannel,
    ];
    each_call(&calls, |cluster, arm| {
        let (sim, builder) = cluster.host();
        arm(&sim);
        let opened = Station::<Sim>::open(builder.param("openib.cpc_include", "rdmacm"));
        let call = sim.faults().clear();
        match (opened, call) {
            (Err(error), Some(call)) => assert!(error.to_string().contains(call.name()), "{error}"),
            (opened, call) => assert!(opened.is_ok() && call.is_none(), "{call:?} went unnoticed"),
        }
        (sim, call)
    });
}

#[test]
fn of_the_first_add_procs() {
    each_call(
        &[CreateCq, RegMr, CreateSrq, PostSrqRecv],
        |cluster, arm| {
            let ((sim, mut node), (_, mut other)) = (cluster.station(), cluster.station());
            let before = (sim.live(), node.sizes());
            arm(&sim);
            let outcome = node
                .node
                .add_procs(std::slice::from_ref(other.node.address()));
            let call = sim.faults().clear();
            if let Err(error) = outcome {
                assert!(error.to_string().contains(call.unwrap().name()), "{error}");
                assert_eq!(
                    ((sim.live(), node.sizes()), node.node.peers().count()),
                    (before, 0),
                    "after {call:?}"
                );
            }
            let peers = node.meet(&mut other);
            node.converse(&mut other, peers);
            (sim, call)
        },
    );
}

#[test]
fn of_a_later_add_procs() {
    each_call(&[ResizeCq], |cluster, arm| {
        let ((sim, mut node), (_, mut first)) = (cluster.station(), cluster.station());
        let (peers, late) = (node.meet(&mut first), cluster.absent(9));
        node.converse(&mut first, peers);
        let in_flight = first.burst(peers.1);
        let before = (sim.live(), node.sizes());
        arm(&sim);
        let outcome = node.node.add_procs(&late);
        let call = sim.faults().clear();
        if outcome.is_err() {
            assert_eq!(
                ((sim.live(), node.sizes()), node.node.peers().count()),
                (before, 1),
                "after {call:?}"
            );
        }
        node.expect_from(&mut first, &in_flight);
        node.node.add_procs(&late).unwrap();
        assert_eq!(node.sizes().0, 10);
        node.converse(&mut first, peers);
        (sim, call)
    });
}

fn of_connecting(method: &str, node_is_older: bool) -> BTreeSet<Call> {
    each_call(&[CreateQp], |cluster, arm| {
        let mut open = || {
            let (sim, builder) = cluster.host();
            (
                sim,
                Station::<Sim>::open(builder.param("openib.cpc_include", method)).unwrap(),
            )
        };
        // With rdma_cm, the order of their identities decides which end listens.
        let (older, younger, (_, mut bystander)) = (open(), open(), open());
        let ((sim, mut node), (_, mut other)) = if node_is_older {
            (older, younger)
        } else {
            (younger, older)
        };
        // Some failures are retried after a pause.
        node.clock = Some(cluster.clock.clone());
        let early = node.meet(&mut bystander);
        node.node.send(early.0, Tag::new(1), b"").unwrap();
        bystander.expect_from(&mut node, &[Vec::new()]);
        (0..10).for_each(|_| node.progress());
        let (before, peers) = (sim.live(), node.meet(&mut other));

        arm(&sim);
        node.node.send(peers.0, Tag::new(1), b"hello").unwrap();
        node.run_with(&mut other, |node, other| {
            !other.inbox.is_empty() || !node.lost.is_empty()
        });
        let call = sim.faults().clear();
        if ends_the_device(call) {
            return (sim, call);
        }
        if let Some((_, error)) = node.lost.iter().find(|(peer, _)| *peer == peers.0) {
            assert!(error.to_string().contains(call.unwrap().name()), "{error}");
            assert_eq!((sim.live(), node.sizes().0), (before, 1), "after {call:?}");
            node.run_with(&mut other, |_, other| {
                other
                    .node
                    .route(peers.1)
                    .is_ok_and(|route| matches!(route.status, btl::Status::Ended(_)))
            });
        }
        other.inbox.clear();
        let peers = node.meet(&mut other);
        node.converse(&mut other, peers);
        node.converse(&mut bystander, early);
        (sim, call)
    })
}

#[test]
fn of_connecting_by_socket() {
    let failed = of_connecting("socket", true);
    assert!(
        failed.is_superset(&[RegMr, ModifyQp, PostRecv, PostSend, PollCq].into()),
        "only {failed:?}"
    );
}

#[test]
fn of_connecting_by_rdma_cm() {
    let failed = &of_connecting("rdmacm", true) | &of_connecting("rdmacm", false);
    let calls = [
        CmCreateId,
        CmGetEvent,
        CmInitQpAttr,
        CmListen,
        CmAccept,
        CmResolveAddress,
        CmResolveRoute,
        CmConnect,
        CmEstablish,
    ];
    assert!(failed.is_superset(&calls.into()), "only {failed:?}");
}

#[test]
fn of_del_procs() {
    each_call(&[PostSend, PollCq, ModifyQp], |cluster, arm| {
        let ((sim, mut node), (_, mut other), (_, mut bystander)) =
            (cluster.station(), cluster.station(), cluster.station());
        let early = node.meet(&mut bystander);
        node.converse(&mut bystander, early);
        (0..10).for_each(|_| {
            [&mut node, &mut bystander]
                .into_iter()
                .for_each(Station::progress)
        });
        let (before, peers) = (sim.live(), node.meet(&mut other));
        node.converse(&mut other, peers);
        node.burst(peers.0);
        other.burst(peers.1);

        arm(&sim);
        node.node.begin_del_procs(&[peers.0]).unwrap();
        node.run_with(&mut other, |node, _| !node.deleted.is_empty());
        let call = sim.faults().clear();
        if !ends_the_device(call) {
            assert_eq!((sim.live(), node.sizes().0), (before, 1), "after {call:?}");
            node.inbox.clear();
            node.converse(&mut bystander, early);
        }
        (sim, call)
    });
}
