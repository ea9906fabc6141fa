//! Which ports, GIDs and partitions two hosts join.

use proptest::prelude::*;

use super::*;
use crate::ports::matching::match_ports;

/// The first host's ports, and its pairs with the second.
fn join(ours: Vec<PortProfile>, theirs: Vec<PortProfile>) -> (Vec<Port>, Vec<PortPair>) {
    let fabric = Fabric::new(1);
    let (ours, theirs) = (host(&fabric, ours), host(&fabric, theirs));
    let pairs = pair(&ours, &addresses(&theirs)).unwrap_or_default();
    (ours, pairs)
}

fn positions(ours: Vec<PortProfile>, theirs: Vec<PortProfile>) -> Vec<(usize, usize)> {
    let pairs = join(ours, theirs).1.into_iter();
    pairs.map(|it| (it.local(), it.remote())).collect()
}

/// Each rail as `LOCAL > REMOTE`.
fn rails(ours: &[&str], theirs: &[&str]) -> Vec<String> {
    let ports = |list: &[&str]| list.iter().map(|it| roce(it)).collect();
    let (ours, pairs) = join(ports(ours), ports(theirs));
    let describe = |pair: &PortPair| {
        let port = &ours[pair.local()];
        let remote = pair.path(port, 0, None).global.unwrap().gid;
        format!("{} > {}", pair.gid(port).gid.ip(), remote.ip())
    };
    pairs.iter().map(describe).collect()
}

#[test]
fn ports_pair_by_their_real_subnets() {
    let ours = ["10.1.0.1/24", "10.2.0.1/16", "10.3.0.1/24"];
    assert_eq!(
        rails(&ours, &["10.2.9.2/16", "10.1.0.2/24", "10.4.0.2/24"]),
        ["10.1.0.1 > 10.1.0.2", "10.2.0.1 > 10.2.9.2"]
    );
    // The peer has no way back.
    assert!(rails(&ours, &["10.2.9.2/24"]).is_empty());
}

#[test]
fn in_a_ring_only_neighbours_pair_and_only_on_their_cable() {
    let ours = ["10.77.0.5/30", "10.77.0.1/30"];
    let neighbour = ["10.77.0.2/30", "10.77.0.9/30"];
    assert_eq!(rails(&ours, &neighbour), ["10.77.0.1 > 10.77.0.2"]);
    assert!(rails(&ours, &["10.77.0.10/30", "10.77.0.13/30"]).is_empty());
}

#[test]
fn routed_rails_pair_as_their_routes_say() {
    let ours = [
        "10.1.0.1/31, 10.2.0.0/16 via 10.1.0.0",
        "10.2.0.1/31, 10.1.0.0/16 via 10.2.0.0",
    ];
    let theirs = [
        "10.1.7.1/31, 10.2.0.0/16 via 10.1.7.0",
        "10.2.7.1/31, 10.1.0.0/16 via 10.2.7.0",
    ];
    assert_eq!(
        rails(&ours, &theirs),
        ["10.1.0.1 > 10.2.7.1", "10.2.0.1 > 10.1.7.1"]
    );
}

#[test]
fn rails_with_default_routes_pair_by_their_numbering() {
    let ours = [
        "10.1.0.1/30, 0.0.0.0/0 via 10.1.0.2",
        "10.2.0.1/30, 0.0.0.0/0 via 10.2.0.2",
        "fd03::1/127, ::/0 via fe80::1",
    ];
    let theirs = [
        "fd03:0:0:7::1/127, ::/0 via fe80::1",
        "10.2.7.1/30, 0.0.0.0/0 via 10.2.7.2",
        "10.1.7.1/30, 0.0.0.0/0 via 10.1.7.2",
    ];
    let mut found = rails(&ours, &theirs);
    found.sort();
    let expected = [
        "10.1.0.1 > 10.1.7.1",
        "10.2.0.1 > 10.2.7.1",
        "fd03::1 > fd03:0:0:7::1",
    ];
    assert_eq!(found, expected);
}

#[test]
fn the_gid_is_the_one_that_reaches_the_peer() {
    let ours = ["192.168.50.1/24, fd00::1/64, 10.77.0.1/24, 10.0.0.0/8 via 10.77.0.254"];
    for (theirs, expected) in [
        ("10.77.0.2/24", "10.77.0.1 > 10.77.0.2"),
        ("fd00::2/64", "fd00::1 > fd00::2"),
        ("fd00::2/64, 10.77.0.2/24", "10.77.0.1 > 10.77.0.2"),
        ("192.168.50.1/24, 10.77.0.2/24", "10.77.0.1 > 10.77.0.2"),
        (
            "10.5.0.2/24, 0.0.0.0/0 via 10.5.0.1",
            "10.77.0.1 > 10.5.0.2",
        ),
        ("10.5.0.2/32, 10.77.0.0/24 on link", "10.77.0.1 > 10.5.0.2"),
    ] {
        assert_eq!(rails(&ours, &[theirs]), [expected]);
    }
}

#[test]
fn without_netmasks_ports_pair_by_their_numbering() {
    let fabric = Fabric::new(1);
    let [ours, theirs] = [
        ["10.1.0.1/32", "10.2.0.1/32"],
        ["10.2.0.2/32", "10.1.0.2/32"],
    ]
    .map(|list| {
        let mut ports = host(&fabric, list.map(roce).to_vec());
        for port in &mut ports {
            port.address.gids[0].routes = routes::Routes::of(&port.gids[0], &[]);
        }
        ports
    });
    let pairs = pair(&ours, &addresses(&theirs)).unwrap();
    let found = pairs.iter().map(|it| (it.local(), it.remote()));
    assert_eq!(Vec::from_iter(found), [(0, 1), (1, 0)]);
    assert!(ours[0].describe_address().contains("netmask unknown"));
}

#[test]
fn roce_v1_crosses_no_router() {
    let port = |network, configuration| {
        vec![PortProfile {
            network,
            ..roce(configuration)
        }]
    };
    let ours = || port(Network::RoceV1AndV2, "10.1.0.1/24, 0.0.0.0/0 via 10.1.0.9");
    let kind = |theirs| {
        let (ours, pairs) = join(ours(), theirs);
        pairs.first().map(|pair| pair.gid(&ours[0]).kind)
    };
    let (near, far) = ("10.1.0.2/24", "10.2.0.2/24, 0.0.0.0/0 via 10.2.0.9");
    assert_eq!(kind(port(Network::RoceV1, near)), Some(GidKind::RoceV1));
    assert_eq!(kind(port(Network::RoceV1, far)), None);
    for theirs in [near, far] {
        assert_eq!(
            kind(port(Network::RoceV1AndV2, theirs)),
            Some(GidKind::RoceV2)
        );
    }
}

#[test]
fn ports_with_nothing_else_pair_by_link_local_gids() {
    assert_eq!(rails(&["fe80::a/64"], &["fe80::b/64"]).len(), 1);
    assert!(rails(&["fe80::a/64"], &["fd00::2/64, ::/0 via fe80::1"]).is_empty());
}

#[test]
fn processes_on_one_host_pair_each_port_with_itself() {
    let ports = ["10.1.0.1/32", "10.1.0.2/24", "10.1.0.3/24"].map(roce);
    let ours = host(&Fabric::new(1), ports.to_vec());
    let mut theirs = addresses(&ours);
    for expected in [[0, 1, 2], [2, 1, 0]] {
        let mut pairs = pair(&ours, &theirs).unwrap();
        pairs.sort_by_key(PortPair::local);
        assert_eq!(
            pairs.iter().map(PortPair::remote).collect::<Vec<_>>(),
            expected
        );
        theirs.reverse();
    }
}

#[test]
fn the_partition_is_one_in_which_both_can_talk() {
    for (ours, theirs, expected) in [
        (&[0x7fff, 0x8001][..], &[0x7fff, 0x8001][..], Some(1)),
        (&[0xffff, 0x8001], &[0xffff, 0x8001], Some(0)),
        (&[0x7fff, 0x8001], &[0xffff], Some(0)),
        (&[0x8002, 0, 0x0001], &[0x8001, 0x8003], Some(2)),
        (&[0x7fff, 0x8001], &[0x7fff, 0x8002], None),
    ] {
        let (ports, pairs) = join(vec![infiniband(ours)], vec![infiniband(theirs)]);
        let index = pairs.first().map(|pair| pair.pkey_index(&ports[0]));
        assert_eq!(index, expected, "{ours:x?} with {theirs:x?}");
    }
}

#[test]
fn rails_far_slower_than_the_best_to_that_peer_are_left_out() {
    let ports = |host: u8, rates: &[u32]| {
        let port = |(rail, &megabits)| PortProfile {
            megabits,
            ..roce(&format!("10.{rail}.0.{host}/24"))
        };
        rates.iter().enumerate().map(port).collect::<Vec<_>>()
    };
    let count = |ours, theirs| positions(ports(1, ours), ports(2, theirs)).len();
    assert_eq!(count(&[100_000, 25_000], &[100_000, 25_000]), 2);
    assert_eq!(count(&[200_000, 25_000], &[200_000, 25_000]), 1);
    assert_eq!(count(&[200_000, 25_000], &[50_000, 25_000]), 2);
    assert_eq!(count(&[200_000, 0], &[200_000, 25_000]), 2);
}

#[test]
fn a_fast_routed_rail_leads_a_slower_one_on_the_link() {
    let ports = |host: u8| {
        let fast = roce(&format!("10.1.{host}.1/31, 10.1.0.0/16 via 10.1.{host}.0"));
        let slow = roce(&format!("10.9.0.{host}/24, 0.0.0.0/0 via 10.9.0.254"));
        vec![
            fast,
            PortProfile {
                megabits: 25_000,
                ..slow
            },
        ]
    };
    assert_eq!(positions(ports(1), ports(2)), [(0, 0), (1, 1)]);
}

#[test]
fn a_pair_names_both_ends() {
    let (ports, pairs) = join(
        vec![roce("10.9.0.1/24, 10.1.0.1/24")],
        vec![roce("10.1.0.2/24")],
    );
    assert_eq!(
        pairs[0].describe(&ports[0]),
        "sim0:1 (GID index 2, RoCE v2 10.1.0.1, pkey 0xffff) to the peer's port (10.1.0.2, pkey 0xffff)"
    );
    let (ports, pairs) = join(vec![infiniband(&[0x8001])], vec![infiniband(&[1])]);
    assert_eq!(
        pairs[0].describe(&ports[0]),
        "sim0:1 (GID index 0, InfiniBand fe80::200:0:0:0, LID 1, pkey 0x8001) to the peer's port \
         (fe80::200:0:0:1, LID 2, pkey 0x0001)"
    );
}

#[test]
fn a_mismatch_shows_both_sides_and_the_settings() {
    let with = |pkey, configuration| PortProfile {
        pkeys: vec![Pkey(pkey)],
        ..roce(configuration)
    };
    let v1 = PortProfile {
        network: Network::RoceV1,
        ..roce("10.1.0.2/24")
    };
    for (theirs, shown) in [
        (v1, "RoCE v1 10.1.0.2/24, pkey 0xffff"),
        (with(0x8001, "10.1.0.2/24"), "10.1.0.2/24, pkey 0x8001"),
        (with(0x7fff, "10.1.0.2/24"), "10.1.0.2/24, pkey 0x7fff"),
        (roce("fd00::2/64"), "fd00::2/64"),
        (
            roce("10.2.0.2/24, 10.0.0.0/8 via 10.2.0.1"),
            "10.2.0.2/24 (routes to 10.0.0.0/8)",
        ),
        (infiniband(&[0xffff]), "InfiniBand fe80::200:0:0:1, LID 2"),
    ] {
        let fabric = Fabric::new(1);
        let ours = host(&fabric, vec![with(0x7fff, "10.1.0.1/24")]);
        let theirs = addresses(&host(&fabric, vec![theirs]));
        let error = pair(&ours, &theirs).unwrap_err().to_string();
        let here = "sim0:1: GID index 1, RoCE v2 10.1.0.1/24, pkey 0x7fff";
        for part in [here, shown, PATH_SETTINGS] {
            assert!(error.contains(part), "{part} in {error}");
        }
    }
}

/// From few values, so that ties are common.
pub(super) fn any_host() -> impl Strategy<Value = Vec<PortProfile>> {
    use prop::collection::vec;
    use prop::sample::select;
    let item = (0..3, 0..3, 0..6).prop_map(|(subnet, host, form)| match form {
        0 => format!("10.{subnet}.0.0/16 via 10.{host}.0.9"),
        1 => format!("0.0.0.0/0 via 10.{subnet}.0.9"),
        2 => format!("fd0{subnet}::{host}/64, fd00::/{} on link", 14 + host),
        3 => format!("10.{subnet}.0.{host}/31"),
        _ => format!("10.{subnet}.0.{host}/24"),
    });
    let networks = [
        Network::InfiniBand,
        Network::RoceV1,
        Network::RoceV2,
        Network::RoceV1AndV2,
    ];
    let port = (
        vec(item, 1..4),
        select(networks.to_vec()),
        vec(select(vec![0xffff, 0x7fff, 0x8001, 0x0001]), 1..4),
        select(vec![0, 10_000, 25_000, 100_000]),
    );
    let port = port.prop_map(|(items, network, pkeys, megabits)| PortProfile {
        network,
        pkeys: pkeys.into_iter().map(Pkey).collect(),
        megabits,
        ..roce(&items.join(", "))
    });
    vec(port, 1..5)
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn both_ends_get_the_same_pairs(a in any_host(), b in any_host()) {
        let fabric = Fabric::new(1);
        let (a, b) = (host(&fabric, a), host(&fabric, b));
        let reversed: Vec<_> = a.iter().rev().cloned().collect();
        for b in [&b, &a, &reversed] {
            let (ours, theirs) = (addresses(&a), addresses(b));
            let here = pair(&a, &theirs).unwrap_or_default();
            let there = pair(b, &ours).unwrap_or_default();
            let found = match_ports(&Vec::from_iter(&ours), &Vec::from_iter(&theirs)).len();
            prop_assert_eq!((here.len(), there.len()), (found, found));
            for (x, y) in here.iter().zip(&there) {
                prop_assert_eq!((x.local(), x.remote()), (y.remote(), y.local()));
                let (p, q) = (&a[x.local()], &b[y.local()]);
                prop_assert_eq!(x.gid(p).kind, y.gid(q).kind);
                for (from, to) in [(x.path(p, 0, None), y.gid(q)), (y.path(q, 0, None), x.gid(p))] {
                    prop_assert!(from.global.is_none_or(|route| route.gid == to.gid));
                }
                let key = |pair: &PortPair, port: &Port| {
                    let mut partitions = port.partitions.iter();
                    partitions.find(|it| it.index == pair.pkey_index(port)).unwrap().key
                };
                let (k, l) = (key(x, p), key(y, q));
                prop_assert_eq!(k.partition(), l.partition());
                prop_assert!(k.is_full_member() || l.is_full_member());
            }
        }
    }
}
