//! The wire form of port addresses, and its bounds.

use proptest::prelude::*;

use super::pairing::any_host;
use super::*;
use crate::ports::wire::{BadAddress, MAX_LEN};

fn to_bytes(ports: &[PortAddress]) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_ports(ports, &mut bytes);
    bytes
}

fn read(bytes: &[u8]) -> std::result::Result<Vec<PortAddress>, BadAddress> {
    read_ports(&mut &*bytes)
}

#[test]
fn a_plain_port_is_short_and_a_shared_partition_table_goes_once() {
    let len = |ports| to_bytes(&addresses(&host(&Fabric::new(1), ports))).len();
    assert_eq!(len(vec![roce("10.1.0.1/24")]), 21);
    assert_eq!(len(vec![infiniband(&[0xffff])]), 33);
    let full = infiniband(&Vec::from_iter(0x8001..=0x8080));
    assert_eq!(len(vec![full; 4]), 1 + 4 * 30 + 2 * 128);
}

#[test]
fn the_most_crowded_host_fits_and_says_what_it_left_out() {
    let port = |rail: u16| {
        let own = (1..100).map(|n| format!("fd{rail:02x}:{n}::1/64"));
        let routes = (1..40).map(|n| format!("fc00::{n}/128 via fe80::1"));
        PortProfile {
            pkeys: (1..300).map(|n| Pkey(0x8000 + rail + n)).collect(),
            ..roce(&own.chain(routes).collect::<Vec<_>>().join(", "))
        }
    };
    for count in [1, 4, 16] {
        let ports = host(&Fabric::new(1), (0..count).map(port).collect());
        let bytes = to_bytes(&addresses(&ports));
        assert!(bytes.len() <= MAX_LEN);
        assert_eq!(read(&bytes), Ok(addresses(&ports)));
        assert!(ports[0].describe_address().contains("no room to offer"));
    }
}

#[test]
fn dozens_of_addresses_and_hundreds_of_routes_all_stay_usable() {
    let port = |rail| {
        let own = (0..48).map(|n| format!("172.{rail}.{n}.1/24"));
        let routes = (0..250).map(|n| format!("10.{rail}.{n}.0/31 via 172.{rail}.47.9"));
        roce(&own.chain(routes).collect::<Vec<_>>().join(", "))
    };
    let fabric = Fabric::new(1);
    let ours = host(&fabric, (0..4).map(port).collect());
    for theirs in ["172.3.46.2/24", "10.3.249.1/31, 0.0.0.0/0 via 10.3.249.0"] {
        let pairs = pair(&ours, &addresses(&host(&fabric, vec![roce(theirs)])));
        assert_eq!(pairs.unwrap()[0].local(), 3);
    }
}

#[test]
fn counts_beyond_the_bounds_are_refused() {
    let ports = addresses(&host(&Fabric::new(1), vec![roce("10.1.0.1/24")]));
    for (offset, value, what) in [
        (0, 0, "number of ports"),
        (0, 17, "number of ports"),
        (1, 6, "MTU"),
        (10, 0, "number of partitions"),
        (10, 129, "number of partitions"),
        (13, 0, "number of GIDs"),
        (13, 65, "number of GIDs"),
        (14, 0x87, "GID type"),
        (19, 33, "prefix length"),
        (20, 17, "number of routes"),
    ] {
        let mut bytes = to_bytes(&ports);
        bytes[offset] = value;
        assert_eq!(read(&bytes), Err(BadAddress::Impossible(what)));
    }
    let mut long = ports[0].clone();
    long.gids = vec![long.gids[0].clone(); 64];
    let too_long = to_bytes(&vec![long; 5]);
    assert_eq!(read(&too_long), Err(BadAddress::Impossible("length")));
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn addresses_survive_the_wire_and_short_or_damaged_ones_do_no_harm(
        profiles in any_host(),
        place in any::<prop::sample::Index>(),
        value in any::<u8>(),
    ) {
        let ports = host(&Fabric::new(1), profiles);
        let mut bytes = to_bytes(&addresses(&ports));
        prop_assert_eq!(read(&bytes), Ok(addresses(&ports)));
        let place = place.index(bytes.len());
        prop_assert!(read(&bytes[..place]).is_err());
        bytes[place] = value;
        if let Ok(damaged) = read(&bytes) {
            for pair in pair(&ports, &damaged).unwrap_or_default() {
                pair.describe(&ports[pair.local()]);
            }
        }
    }
}
