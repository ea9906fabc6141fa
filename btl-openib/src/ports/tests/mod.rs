mod pairing;
mod wire;

use std::sync::Arc;

use btl::params::Settings;
use parking_lot::Mutex;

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
    let outcome = select(
        &Fabric::new(1).host_with(devices),
        &params(values),
        &help,
        Ok,
    );
    (outcome, shown.lock().clone())
}

fn filtered(sim: &Sim, filter: &PortFilter) -> Selection<Sim> {
    Selection::of_all(sim, filter)
        .unwrap()
        .keep_best(filter, Ok)
}

/// The chosen ports of a new host whose one device has these.
fn host(fabric: &Fabric, ports: Vec<PortProfile>) -> Vec<Port> {
    let sim = fabric.host(Profile {
        ports,
        ..Profile::infiniband()
    });
    survey(&sim, &params(&[("openib.max_btls", "16")]))
        .unwrap()
        .ports
}

fn addresses(ports: &[Port]) -> Vec<PortAddress> {
    ports.iter().map(|port| port.address.clone()).collect()
}

/// A RoCE v2 port from a list such as `10.1.0.1/31, 10.0.0.0/8 via 10.1.0.0, 10.9.0.0/16 on link`.
fn roce(configuration: &str) -> PortProfile {
    let mut port = PortProfile::new(Network::RoceV2);
    for item in configuration.split(", ") {
        let words: Vec<_> = item.split(' ').collect();
        let net = words[0].parse().unwrap();
        match words.get(2) {
            None => port.addresses.push(net),
            Some(next_hop) => port.routes.push(IpRoute {
                destination: net,
                gateway: next_hop.parse().ok(),
                source: None,
            }),
        }
    }
    port
}

fn infiniband(pkeys: &[u16]) -> PortProfile {
    PortProfile {
        pkeys: pkeys.iter().copied().map(Pkey).collect(),
        ..PortProfile::new(Network::InfiniBand)
    }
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
    assert_eq!(
        (port.gids[0].index, port.gids[0].kind),
        (3, GidKind::RoceV2)
    );
    assert_eq!(port.ip(), Some(port.gids[0].gid.ip()));

    let port = choose(device(), &[("openib.gid_index", "0")])
        .0
        .unwrap()
        .ports
        .remove(0);
    assert_eq!(
        (port.gids[0].index, port.gids[0].kind, port.ip()),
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
        let mut remote = port.address.clone();
        (remote.lid, remote.mtu) = (Lid(9), Mtu::B1024);
        remote.gids[0].gid.0[15] += 1;
        let path = pair([&port], &[remote]).unwrap()[0].path(&port, 3, None);
        assert_eq!(
            (path.lid, path.mtu, path.global.is_some()),
            (Lid(9), Mtu::B1024, global)
        );
        assert!(port.ip().is_some());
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
    let mut filter = PortFilter {
        cores: vec![3],
        ..PortFilter::new(&params(&[]))
    };
    assert_eq!(names(&filtered(&sim, &filter)), ["b:1", "a:1"]);
    filter.max_ports = 1;
    let selection = filtered(&sim, &filter);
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
    let port = |values| {
        choose(vec![device.clone()], values)
            .0
            .unwrap()
            .ports
            .remove(0)
    };
    let index = |values| port(values).partitions[0].index;
    assert_eq!(index(&[]), 1);
    assert_eq!(index(&[("openib.pkey", "1")]), 3);
    let error = failure(vec![device.clone()], &[("openib.pkey", "0x8002")]);
    assert!(
        error.contains("0x8002") && error.contains("0x7fff; 0x0001; 0x8001"),
        "{error}"
    );
}

#[test]
fn a_slow_port_near_the_cores_does_not_push_out_a_fast_one() {
    let device = |name, core, megabits| {
        let mut device = adapter(name, &[PortState::Active]);
        (device.near_cores, device.ports[0].megabits) = (vec![core], megabits);
        device
    };
    let sim = Fabric::new(1).host_with(vec![device("a", 0, 25_000), device("b", 1, 200_000)]);
    let filter = PortFilter {
        cores: vec![0],
        max_ports: 1,
        ..PortFilter::new(&params(&[]))
    };
    assert_eq!(names(&filtered(&sim, &filter)), ["b:1"]);
}

#[test]
fn a_traffic_class_is_auto_or_any_byte() {
    for class in 0..=u8::MAX {
        for text in [format!("{class}"), format!("{class:#x}")] {
            assert_eq!(parse_traffic_class(&text).unwrap(), Some(class));
        }
    }
    assert_eq!(parse_traffic_class("auto").unwrap(), None);
    for text in ["256", "-1", "high"] {
        assert!(parse_traffic_class(text).is_err(), "{text}");
    }
}
