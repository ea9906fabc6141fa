//! Whatever rdma_cm does or fails to do.

use std::time::Duration;

use btl::Status;
use btl_openib::verbs::sim::{CmState, Outage, Profile};
use btl_openib::verbs::{CmEventKind, Rejection};

use crate::job::{Job, STEP};

fn pair() -> Job {
    let params = [
        ("openib.cpc_include", "rdmacm"),
        ("btl.connect_timeout", "10s"),
    ];
    Job::new(2, Profile::soft_roce(), &params)
}

fn every_event() -> Vec<CmEventKind<()>> {
    use CmEventKind::*;
    let failures = [libc::ETIMEDOUT, libc::ENODEV]
        .into_iter()
        .flat_map(|errno| {
            [
                AddressError { errno },
                RouteError { errno },
                ConnectError { errno },
                Unreachable { errno },
            ]
        });
    let reasons = [
        Rejection::NoListener,
        Rejection::ByPeer,
        Rejection::Other(10),
    ];
    let data = vec![0; 56];
    let rejections = reasons.map(|reason| Rejected {
        reason,
        data: data.clone(),
    });
    let others = [
        AddressResolved,
        RouteResolved,
        ConnectRequest {
            id: (),
            data: data.clone(),
        },
        ConnectResponse { data },
        Established,
        Disconnected,
        DeviceRemoval,
        AddressChange,
        TimewaitExit,
        Other(99),
    ];
    failures.chain(rejections).chain(others).collect()
}

#[test]
fn every_event_in_every_state_ends_connected_or_reported() {
    let mut states = Vec::new();
    let (mut connected, mut lost) = (0, 0);
    for event in every_event() {
        for (target, turns) in (0..2).flat_map(|target| (0..16).map(move |turns| (target, turns))) {
            let mut job = pair();
            job.send(0, 1, b"first");
            (0..turns).for_each(|turn| job[turn % 2].progress());
            let ids = job[target].host.cm_ids();
            let Some(&(token, _)) = ids.first() else {
                continue;
            };
            states.extend(ids.iter().map(|&(_, state)| state));
            job[target].host.inject_cm(token, event.clone());
            job.until(|job| !job[1].messages.is_empty() || !job[0].lost.is_empty());
            if job[0].lost.is_empty() {
                job.expect(1, 0, b"first");
                job.ping(0, 1);
                connected += 1;
            } else {
                assert!(job[0].lost[0].1.contains("rdma_cm"), "{:?}", job[0].lost);
                lost += 1;
            }
            job.step(STEP);
            assert_eq!(job[0].host.live().cm_ids + job[1].host.live().cm_ids, 0);
        }
    }
    use CmState::*;
    for state in [Listening, AddressResolved, Connecting, Responded, Accepted] {
        assert!(states.contains(&state), "never tried in {state:?}");
    }
    assert!(
        connected > lost && lost > 0,
        "{connected} connected, {lost} lost"
    );
}

#[test]
fn a_fabric_that_never_answers_gives_the_error_within_the_deadline() {
    for (outage, last) in [
        (Outage::Silent, "no answer"),
        (Outage::Reported, "address error"),
    ] {
        let mut job = pair();
        job.fabric.cut(&job[0].host, &job[1].host, outage);
        job.send(0, 1, b"first");
        let took = job.until(|job| !job[0].lost.is_empty());
        assert!(took < Duration::from_millis(10_200), "{took:?}");
        let error = job.loss(0);
        assert!(
            error.contains("attempt(s)") && error.contains(last),
            "{error}"
        );
    }
}

#[test]
fn a_fabric_that_answers_late_is_reached() {
    for outage in [Outage::Silent, Outage::Reported] {
        let mut job = pair();
        job.fabric.cut(&job[0].host, &job[1].host, outage);
        job.send(0, 1, b"first");
        job.pass(Duration::from_secs(5));
        let peer = job[0].peers[1];
        assert!(matches!(
            job[0].node.route(peer).unwrap().status,
            Status::Connecting
        ));
        job.fabric.mend(&job[0].host, &job[1].host);
        job.expect(1, 0, b"first");
        assert!(job[0].counter("retries") + job[1].counter("retries") > 0);
    }
}
