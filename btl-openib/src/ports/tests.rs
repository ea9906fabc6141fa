use std::sync::Arc;

use btl::params::Settings;
use btl::transport::wire::Reader;
use parking_lot::Mutex;
use proptest::prelude::*;

use super::*;
use crate::verbs::sim::{Fabric, Live, Network, PortProfile, Profile, Sim};

fn params(values: &[(&str, &str)]) -> Params {
    let settings = values.iter().fold(
        Settings::new().without_environment(),
        |all, (name, value)| all.set(*name, *value),
    );
    settings.resolve(&PARAMS).unwrap()
}

/// The outcome, and the help messages shown on the way.
fn choose(
    devices: Vec<Profile>,
    values: &[(&str, &str)],
) -> (std::result::Result<Selection<Sim>, OpenError>, Vec<String>) {
    let shown = Arc::new(Mutex::new(Vec::new()));
    let sink = shown.clone();
    let help = Help::callback(move |message| sink.lock().push(message.text().to_owned()));
    let outcome = select(&Fabric::new(1).host_with(devices), &params(values), &help);
    (outcome, shown.lock().clone())
}

fn names(selection: &Selection<Sim>) -> Vec<String> {
    selection
        .ports
        .iter()
        .map(|port| selection.name(port).to_string())
        .collect()
}

fn adapter(name: &str, states: &[PortState]) -> Profile {
    let ports = states.iter().map(|&state| PortProfile {
        state,
        ..PortProfile::new(Network::InfiniBand)
    });
    Profile {
        name: name.to_owned(),
        ports: ports.collect(),
        ..Profile::infiniband()
    }
}

fn failure(devices: Vec<Profile>, values: &[(&str, &str)]) -> String {
    match choose(devices, values).0 {
        Err(OpenError::Failed(cause)) => cause.to_string(),
        _ => panic!("expected a failure"),
    }
}

#[test]
fn prefers_a_routable_roce_v2_gid_and_allows_an_override() {
    let device = || vec![Profile::new(Network::RoceV1AndV2)];
    let port = choose(device(), &[]).0.unwrap().ports.remove(0);
    assert_eq!((port.gid.index, port.gid.kind), (3, GidKind::RoceV2));
    assert_eq!(port.ip, Some(port.gid.gid.ip()));

    let port = choose(device(), &[("openib.gid_index", "0")])
        .0
        .unwrap()
        .ports
        .remove(0);
    assert_eq!(
        (port.gid.index, port.gid.kind, port.ip),
        (0, GidKind::RoceV1, None)
    );

    let error = failure(device(), &[("openib.gid_index", "9")]);
    assert!(
        error.contains("is 9") && error.contains("3 (127.128.0.0, RoCE v2)"),
        "{error}"
    );
}

#[test]
fn infiniband_paths_use_the_lid_and_ethernet_ones_the_gid() {
    for (network, global) in [(Network::InfiniBand, false), (Network::RoceV1, true)] {
        let port = choose(vec![Profile::new(network)], &[])
            .0
            .unwrap()
            .ports
            .remove(0);
        let remote = PortAddress {
            lid: Lid(9),
            mtu: Mtu::B1024,
            ..port.address
        };
        let path = port.path(&remote, 3, 0);
        assert_eq!(
            (path.lid, path.mtu, path.global.is_some()),
            (Lid(9), Mtu::B1024, global)
        );
        assert!(port.ip.is_some());
    }
}

#[test]
fn names_a_dead_first_port_but_not_an_uncabled_second() {
    let (outcome, shown) = choose(
        vec![adapter("a", &[PortState::Down, PortState::Active])],
        &[],
    );
    assert_eq!(names(&outcome.unwrap()), ["a:2"]);
    assert!(
        matches!(&shown[..], [text] if text.contains("a:1") && text.contains("DOWN")),
        "{shown:?}"
    );

    let (outcome, shown) = choose(
        vec![adapter("a", &[PortState::Active, PortState::Down])],
        &[],
    );
    assert!(
        outcome
            .unwrap()
            .facts()
            .contains(&("a:2".into(), "not used: the port is DOWN".into()))
    );
    assert!(shown.is_empty());
}

#[test]
fn only_a_device_that_ought_to_work_is_a_failure() {
    let (outcome, shown) = choose(vec![], &[]);
    assert!(matches!(outcome, Err(OpenError::Absent(_))) && shown.is_empty());
    let (outcome, _) = choose(
        vec![Profile::infiniband()],
        &[("openib.if_exclude", "sim0")],
    );
    assert!(matches!(outcome, Err(OpenError::Absent(_))));

    assert!(failure(vec![adapter("a", &[PortState::Init])], &[]).contains("subnet manager"));
    for entry in ["sim1", "sim0:2"] {
        let error = failure(vec![Profile::infiniband()], &[("openib.if_include", entry)]);
        assert!(
            error.contains(&format!("{entry}: named in openib.if_include")),
            "{error}"
        );
    }
}

#[test]
fn lists_pick_devices_and_ports() {
    let devices = || {
        ["b", "a"]
            .map(|name| adapter(name, &[PortState::Active; 2]))
            .to_vec()
    };
    for (values, expected) in [
        (&[][..], &["a:1", "a:2", "b:1", "b:2"][..]),
        (&[("openib.if_include", "b, a:2")], &["a:2", "b:1", "b:2"]),
        (&[("openib.if_exclude", "a,b:1")], &["b:2"]),
        (
            &[("openib.if_include", "a"), ("openib.if_exclude", "a:1")],
            &["a:2"],
        ),
        (&[("openib.max_btls", "1")], &["a:1"]),
    ] {
        let (outcome, shown) = choose(devices(), values);
        assert_eq!(names(&outcome.unwrap()), expected);
        assert!(shown.is_empty());
    }
    for (name, value) in [
        ("if_include", "a:0"),
        ("if_exclude", ":1"),
        ("gid_index", "256"),
        ("pkey", "0x10000"),
    ] {
        let settings = Settings::new()
            .without_environment()
            .set(format!("openib.{name}"), value);
        assert!(settings.resolve(&PARAMS).is_err(), "{name}={value}");
    }
}

#[test]
fn the_nearest_device_comes_first_and_unused_ones_are_closed() {
    let near = |name, cores: &[usize]| Profile {
        near_cores: cores.to_vec(),
        ..adapter(name, &[PortState::Active])
    };
    let sim = Fabric::new(1).host_with(vec![near("a", &[0, 1]), near("b", &[2, 3])]);
    let mut wishes = Wishes {
        cores: vec![3],
        ..Wishes::new(&params(&[]))
    };
    assert_eq!(
        names(&Selection::new(&sim, &wishes).unwrap()),
        ["b:1", "a:1"]
    );
    wishes.max_ports = 1;
    let selection = Selection::new(&sim, &wishes).unwrap();
    assert_eq!(names(&selection), ["b:1"]);
    assert_eq!(
        sim.live(),
        Live {
            contexts: 1,
            ..Live::default()
        }
    );
}

#[test]
fn finds_the_partition_and_prefers_full_membership() {
    let mut device = Profile::infiniband();
    device.ports[0].pkeys = [0, 0x7fff, 0x0001, 0x8001].map(Pkey).to_vec();
    let index = |values| choose(vec![device.clone()], values).0.unwrap().ports[0].pkey_index;
    assert_eq!(index(&[]), 1);
    assert_eq!(index(&[("openib.pkey", "1")]), 3);
    let error = failure(vec![device.clone()], &[("openib.pkey", "0x8002")]);
    assert!(
        error.contains("0x8002") && error.contains("0x7fff; 0x0001; 0x8001"),
        "{error}"
    );
}

fn roce(ip: &str) -> PortAddress {
    PortAddress {
        gid: ip.parse::<IpAddr>().unwrap().into(),
        kind: GidKind::RoceV2,
        lid: Lid(0),
        pkey: Pkey(0xffff),
        mtu: Mtu::B1024,
        needs_global_route: true,
        max_message: 1 << 23,
        megabits: 25_000,
    }
}

#[test]
fn pairs_ports_by_subnet() {
    let ours = ["10.1.0.1", "10.2.0.1", "10.3.0.1"].map(roce);
    assert_eq!(
        pair(&ours, &["10.2.0.2", "10.1.0.2", "10.4.0.2"].map(roce)),
        Ok(vec![(0, 1), (1, 0)])
    );
    assert_eq!(pair(&ours, &["10.2.9.2"].map(roce)), Ok(vec![(1, 0)]));
    assert_eq!(pair(&ours, &ours), Ok(vec![(0, 0), (1, 1), (2, 2)]));
}

#[test]
fn a_mismatch_shows_both_sides() {
    let ours = PortAddress {
        pkey: Pkey(0x7fff),
        ..roce("10.1.0.1")
    };
    let theirs = roce("10.1.0.2");
    for theirs in [
        PortAddress {
            kind: GidKind::RoceV1,
            ..theirs
        },
        PortAddress {
            pkey: Pkey(0x8001),
            ..theirs
        },
        PortAddress {
            pkey: Pkey(0x7fff),
            ..theirs
        },
        roce("fd00::2"),
    ] {
        let error = pair(&[ours], &[theirs]).unwrap_err().to_string();
        assert!(
            error.contains(&ours.to_string()) && error.contains(&theirs.to_string()),
            "{error}"
        );
    }
}

fn any_port() -> impl Strategy<Value = PortAddress> {
    (0..3, 0..3, any::<bool>(), any::<bool>()).prop_map(|(subnet, host, v1, full)| PortAddress {
        kind: if v1 { GidKind::RoceV1 } else { GidKind::RoceV2 },
        pkey: Pkey(if full { 0xffff } else { 0x7fff }),
        ..roce(&format!("10.{subnet}.0.{host}"))
    })
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn both_ends_get_the_same_pairs(
        a in prop::collection::vec(any_port(), 1..5),
        b in prop::collection::vec(any_port(), 1..5),
    ) {
        for b in [&b, &a] {
            let swapped = pair(b, &a).ok().map(|pairs| pairs.iter().map(|&(j, i)| (i, j)).collect());
            prop_assert_eq!(pair(&a, b).ok(), swapped);
        }
    }

    #[test]
    fn addresses_survive_the_wire_and_short_ones_are_refused(port in any_port(), cut in 0..PortAddress::LEN) {
        let mut bytes = Vec::new();
        port.write(&mut bytes);
        prop_assert_eq!(bytes.len(), PortAddress::LEN);
        prop_assert_eq!(PortAddress::read(&mut Reader::new(&bytes)), Ok(port));
        prop_assert!(PortAddress::read(&mut Reader::new(&bytes[..cut])).is_err());
    }
}
