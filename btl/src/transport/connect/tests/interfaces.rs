//! The choice of addresses, on a made-up host.

use std::net::IpAddr;

use super::*;

fn host(include: &str, exclude: &str) -> Result<Interfaces, ConnectError> {
    let all = [
        ("lo", "127.0.0.1/8", None),
        ("docker0", "172.17.0.1/16", Some(10_000)),
        ("eth0", "fd00::1/64", Some(1000)),
        ("eth0", "10.0.0.1/24", Some(1000)),
        ("ib0", "10.1.0.1/24", Some(100_000)),
    ];
    let all = all.map(|(name, subnet, megabits)| Interface {
        name: name.into(),
        subnet: subnet.parse().unwrap(),
        megabits,
        doubtful: name == "docker0",
    });
    let list = |text: &str| Vec::from_iter(text.split_terminator(',').map(String::from));
    Interfaces::among(all.into(), &list(include), &list(exclude))
}

fn offered(include: &str, exclude: &str) -> String {
    error::list(
        host(include, exclude)
            .unwrap()
            .offered()
            .iter()
            .map(Interface::address),
    )
}

fn called(host: Result<Interfaces, ConnectError>, listed: &str, same_network: bool) -> String {
    let listed: Vec<IpAddr> = listed.split(' ').map(|it| it.parse().unwrap()).collect();
    error::list(host.unwrap().candidates(&listed, same_network))
}

#[test]
fn the_fastest_interface_comes_first_and_a_bridge_last() {
    assert_eq!(offered("", ""), "10.1.0.1, 10.0.0.1, fd00::1, 172.17.0.1");
}

#[test]
fn lists_take_names_prefixes_and_subnets_in_the_users_order() {
    assert_eq!(offered("eth0,ib*", ""), "10.0.0.1, fd00::1, 10.1.0.1");
    assert_eq!(offered("fd00::/8,10.1.0.1", ""), "fd00::1, 10.1.0.1");
    assert_eq!(offered("", "docker*,10.0.0.0/8"), "fd00::1");
    assert_eq!(offered("eth0", "::/0"), "10.0.0.1");
}

#[test]
fn a_bad_list_names_the_entry_or_what_there_is() {
    for entry in ["10.0.0.0/33", "e*h0", "eth0 ib0"] {
        assert!(host("", entry).unwrap_err().to_string().contains(entry));
    }
    let error = host("eth1", "").unwrap_err().to_string();
    assert!(error.contains("eth0 10.0.0.1/24"), "{error}");
}

#[test]
fn addresses_that_lead_back_to_this_host_are_never_called() {
    let listed = "172.17.0.1 127.0.0.1 127.0.1.1 ::1 0.0.0.0 10.0.0.2";
    assert_eq!(called(host("", ""), listed, false), "10.0.0.2");
}

#[test]
fn shared_subnets_come_before_routed_addresses_and_bridges() {
    let listed = "172.17.0.2 192.168.9.9 10.1.0.2 10.0.0.2";
    let order = "10.1.0.2, 10.0.0.2, 192.168.9.9, 172.17.0.2";
    assert_eq!(called(host("", ""), listed, false), order);
    let order = "10.0.0.2, 192.168.9.9";
    assert_eq!(called(host("", "ib0,docker0"), listed, false), order);
}

#[test]
fn a_neighbour_in_this_namespace_is_called_on_loopback_unless_included_otherwise() {
    let listed = "10.1.0.1 10.0.0.1";
    assert_eq!(called(host("", ""), listed, true), "127.0.0.1");
    assert_eq!(called(host("", "lo"), listed, true), "127.0.0.1");
    assert_eq!(called(host("lo", ""), listed, true), "127.0.0.1");
    assert_eq!(called(host("eth0", ""), listed, true), "10.0.0.1");
}

#[test]
fn calls_to_an_excluded_address_are_not_served() {
    let host = host("", "ib0").unwrap();
    let serves = |address: &str| host.serves(address.parse().unwrap());
    assert!(serves("127.0.0.1") && serves("::ffff:10.0.0.1") && !serves("10.1.0.1"));
}
