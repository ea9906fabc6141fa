//! Queue sizing on the device itself.

use std::process::Command;

use btl::{Address, Error};
use btl_openib::SimSockets;
use btl_openib::verbs::real::Real;
use btl_openib::verbs::{Call, Faulty, Verbs};

use crate::station::{Station, builder};

type Host = Station<Faulty<Real>>;

/// The kernel's count of every kind of RDMA object.
fn resources() -> String {
    let output = Command::new("rdma")
        .arg("resource")
        .output()
        .expect("iproute2's rdma tool");
    assert!(output.status.success() && !output.stdout.is_empty());
    String::from_utf8(output.stdout).unwrap()
}

/// Addresses of nodes that are never called.
fn absent(count: usize) -> Vec<Address> {
    let address = |_| {
        builder(&Real, &SimSockets::default())
            .open()
            .unwrap()
            .address()
            .clone()
    };
    (0..count).map(address).collect()
}

#[test]
fn a_failed_resize_rolls_back_and_leaves_nothing_in_the_kernel() {
    let at_start = resources();
    let (verbs, sim_sockets) = (Faulty::new(Real), SimSockets::default());
    let mut node = Host::open(builder(&verbs, &sim_sockets)).unwrap();
    let mut first = Host::open(builder(&Faulty::new(Real), &sim_sockets)).unwrap();
    let peers = node.meet(&mut first);
    node.converse(&mut first, peers);
    let (late, sizes) = (absent(62), node.sizes());

    // First HP fails; then HP grows and LP fails; then no size at all is accepted.
    for (skip, code) in [
        (Some(0), libc::EIO),
        (Some(1), -libc::EIO),
        (None, libc::EINVAL),
    ] {
        match skip {
            Some(skip) => verbs.faults().once(Call::ResizeCq, skip, code),
            None => verbs.faults().always(Call::ResizeCq, code),
        }
        let in_flight = first.burst(peers.1);
        let error = node.node.add_procs(&late).unwrap_err();
        assert!(
            matches!(error, Error::AddProcs { .. }) && error.to_string().contains("ibv_resize_cq"),
            "{error}"
        );
        assert_eq!(verbs.faults().clear(), Some(Call::ResizeCq));
        assert_eq!((node.sizes(), node.node.peers().count()), (sizes, 1));
        node.expect_from(&mut first, &in_flight);
    }

    node.node.add_procs(&late).unwrap();
    let (held, [hp, lp]) = node.sizes();
    assert_eq!((held, hp.0, lp.0), (63, 260 * 63 + 512, 260 * 63 + 352));
    assert!(hp.1 >= hp.0 && lp.1 >= lp.0);
    node.converse(&mut first, peers);
    assert_ne!(resources(), at_start);

    node.node.begin_del_procs(&[peers.0]).unwrap();
    node.run_with(&mut first, |node, _| !node.deleted.is_empty());
    node.node.close().unwrap();
    drop(first);
    assert_eq!(resources(), at_start);
}

#[test]
fn a_queue_above_the_device_limit_is_resized_lower_and_works() {
    let name = Real.devices().unwrap().remove(0).name;
    let max_cqe = Real
        .query_device(&Real.open(&name).unwrap())
        .unwrap()
        .max_cqe;
    let sim_sockets = SimSockets::default();
    let open = || {
        let builder =
            builder(&Faulty::new(Real), &sim_sockets).param("openib.cq_size", max_cqe + 1);
        Host::open(builder.param("btl.close_timeout", "1s")).unwrap()
    };
    let (mut a, mut b) = (open(), open());
    let peers = a.meet(&mut b);
    assert_eq!(
        (a.sizes(), a.resized_lower()),
        ((1, [(max_cqe + 1, max_cqe); 2]), 2)
    );
    a.converse(&mut b, peers);
}
