//! The ports, GIDs, partitions and traffic classes that whole nodes end up using.

use std::net::IpAddr;
use std::sync::Arc;

use btl::Node;
use btl::help::Help;
use btl_openib::verbs::sim::{Fabric, Network, PortProfile, Profile};
use btl_openib::verbs::{Call, GlobalRoute, Pkey};
use btl_openib::{OpenIbOver, SimSockets};
use parking_lot::Mutex;

use crate::job::{Job, Params, TAG, pattern};

const METHODS: [&str; 2] = ["socket", "rdmacm"];

fn roce(addresses: &[&str]) -> PortProfile {
    PortProfile {
        addresses: addresses.iter().map(|it| it.parse().unwrap()).collect(),
        ..PortProfile::new(Network::RoceV2)
    }
}

fn device(ports: &[PortProfile]) -> Vec<Profile> {
    let ports = ports.to_vec();
    vec![Profile {
        ports,
        ..Profile::infiniband()
    }]
}

/// Ranks with one port each, of which the first has added, and has talked to, all the others.
fn star(ports: &[PortProfile], params: Params<'_>) -> Job {
    let mut job = Job::on(Fabric::new(1));
    for port in ports {
        job = job.with(device(std::slice::from_ref(port)), params);
    }
    let all: Vec<_> = (0..ports.len())
        .map(|rank| job[rank].node.address().clone())
        .collect();
    job[0].peers = job[0].node.add_procs(&all).unwrap();
    for rank in 1..ports.len() {
        job[rank].peers = job[rank].node.add_procs(&all[..1]).unwrap();
        job.ping(0, rank);
    }
    job
}

fn routes(job: &Job, rank: usize) -> Vec<GlobalRoute> {
    let paths = job[rank].host.paths().into_iter();
    paths.map(|(path, _)| path.global.unwrap()).collect()
}

#[test]
fn each_peer_gets_the_gid_on_its_subnet() {
    let ports = [
        roce(&["127.1.0.1/24", "127.2.0.1/24", "127.3.0.1/24"]),
        roce(&["127.2.0.2/24"]),
        roce(&["127.9.0.3/24", "127.1.0.3/24"]),
    ];
    for method in METHODS {
        let job = star(&ports, &[("openib.cpc_include", method)]);
        let ends = |rank| {
            let routes = routes(&job, rank).into_iter();
            Vec::from_iter(routes.map(|it| format!("{} > {}", it.source_index, it.gid.ip())))
        };
        assert_eq!(ends(0), ["2 > 127.2.0.2", "1 > 127.1.0.3"], "{method}");
        assert_eq!(ends(1), ["1 > 127.2.0.1"], "{method}");
        assert_eq!(ends(2), ["2 > 127.1.0.1"], "{method}");
    }
}

#[test]
fn gid_index_forces_a_gid() {
    let ports = [
        roce(&["127.1.0.1/24", "127.2.0.1/24"]),
        roce(&["127.1.0.2/24", "127.2.0.2/24"]),
    ];
    for method in METHODS {
        let params = [("openib.cpc_include", method), ("openib.gid_index", "2")];
        assert_eq!(routes(&star(&ports, &params), 0)[0].source_index, 2);
    }
}

/// Every partition has an IPoIB interface.
fn member(host: u8, pkeys: &[u16]) -> PortProfile {
    let pkeys: Vec<_> = pkeys.iter().copied().map(Pkey).collect();
    let child = |&key: &Pkey| (key, IpAddr::from([127, 1, key.0 as u8, host]));
    PortProfile {
        ipoib_children: pkeys[1..].iter().map(child).collect(),
        pkeys,
        ..PortProfile::new(Network::InfiniBand)
    }
}

fn pkeys(job: &Job) -> Vec<u16> {
    job[0].host.paths().iter().map(|(_, key)| key.0).collect()
}

#[test]
fn each_peer_gets_a_partition_in_which_the_two_can_talk() {
    let ports = [
        member(1, &[0x7fff, 0x8001, 0x0002]),
        member(2, &[0x7fff, 0x8001]),
        member(3, &[0x8002, 0x7fff]),
        member(4, &[0xffff]),
    ];
    for method in METHODS {
        let job = star(&ports, &[("openib.cpc_include", method)]);
        assert_eq!(pkeys(&job), [0x8001, 0x0002, 0x7fff], "{method}");
    }
}

#[test]
fn pkey_forces_a_partition() {
    let ports = [1, 2].map(|host| member(host, &[0xffff, 0x8001]));
    for method in METHODS {
        let params = [("openib.cpc_include", method), ("openib.pkey", "0x8001")];
        assert_eq!(pkeys(&star(&ports, &params)), [0x8001]);
    }
}

#[test]
fn rdma_cm_gets_a_partition_that_has_ip_addresses() {
    let mut ports = [1, 2].map(|host| member(host, &[0x7fff, 0x8001, 0x8002]));
    ports[1].ipoib_children.remove(0);
    let job = star(&ports, &[("openib.cpc_include", "rdmacm")]);
    assert_eq!(pkeys(&job), [0x8002]);
}

#[test]
fn the_traffic_class_is_the_users_or_else_the_ports() {
    for (configured, set, expected) in [
        (None, "auto", 0),
        (Some(106), "auto", 106),
        (Some(106), "0", 0),
        (Some(106), "255", 255),
    ] {
        let port = PortProfile {
            traffic_class: configured,
            ..roce(&[])
        };
        for method in METHODS {
            let params = [
                ("openib.cpc_include", method),
                ("openib.ib_traffic_class", set),
            ];
            let job = star(&[port.clone(), port.clone()], &params);
            for rank in 0..2 {
                let classes = routes(&job, rank).into_iter().map(|it| it.traffic_class);
                assert_eq!(Vec::from_iter(classes), [expected], "{method}, {set}");
            }
        }
    }
}

#[test]
fn a_port_that_leads_elsewhere_or_is_far_slower_carries_nothing() {
    let ports = |cable: &str, elsewhere: &str, management: &str| {
        let slow = PortProfile {
            megabits: 10_000,
            ..roce(&[management])
        };
        device(&[slow, roce(&[elsewhere]), roce(&[cable])])
    };
    let mut job = Job::on(Fabric::new(1))
        .with(ports("127.1.0.1/30", "127.1.0.5/30", "127.2.0.1/24"), &[])
        .with(ports("127.1.0.2/30", "127.1.0.9/30", "127.2.0.2/24"), &[])
        .introduced();
    let (peer, data) = (job[0].peers[1], pattern(0, 4 << 20));
    job[0].node.send_owned(peer, TAG, data.clone()).unwrap();
    job.expect(1, 0, &data);
    for rank in 0..2 {
        let used = job[rank].host.paths().into_iter().map(|it| it.0.port.0);
        assert_eq!(Vec::from_iter(used), [3]);
    }
}

#[test]
fn a_device_that_cannot_be_used_leaves_its_place_to_the_next() {
    for reason in ["max_qp_wr", "ibv_alloc_pd"] {
        let mut devices = ["a", "b", "c"].map(|name| Profile {
            name: name.to_owned(),
            ..Profile::infiniband()
        });
        devices[0].ports.push(PortProfile::new(Network::InfiniBand));
        if reason == "max_qp_wr" {
            devices[0].limits.max_qp_wr = 4;
        }
        let verbs = Fabric::new(1).host_with(devices.to_vec());
        if reason == "ibv_alloc_pd" {
            verbs.faults().once(Call::AllocPd, 0, libc::EIO);
        }
        let shown = Arc::new(Mutex::new(Vec::new()));
        let sink = shown.clone();
        let component = OpenIbOver {
            verbs: verbs.clone(),
            sim_sockets: Some(SimSockets::default()),
        };
        let help = Help::callback(move |message| sink.lock().push(message.text().to_owned()));
        let builder = Node::builder().with(component).help(help);
        let _node = builder.param("openib.max_btls", "1").open().unwrap();
        assert_eq!((verbs.live().contexts, verbs.live().channels), (1, 1));
        let shown = shown.lock();
        assert_eq!(shown.len(), 1, "{shown:?}");
        for part in ["Skipped:  a\n", reason, "Using:    b:1\n"] {
            assert!(shown[0].contains(part), "{part} in {shown:?}");
        }
    }
}
