//! The choice of addresses, on a made-up host.

use std::net::SocketAddr;

use super::assign_preferences;
use super::*;
use crate::transport::connect::offer::{Offer, Preference};

fn interface(name: &str, subnet: &str, megabits: Option<u32>) -> Interface {
    Interface {
        name: name.into(),
        index: name.len() as u32,
        subnet: subnet.parse().unwrap(),
        megabits,
        doubtful: name == "docker0",
        preference: Preference::Plain,
    }
}

fn host(include: &str, exclude: &str) -> Result<Interfaces, ConnectError> {
    let all = [
        ("lo", "127.0.0.1/8", None),
        ("docker0", "172.17.0.1/16", Some(10_000)),
        ("eth0", "fd00::1/64", Some(1000)),
        ("eth0", "10.0.0.1/24", Some(1000)),
        ("ib0", "10.1.0.1/24", Some(100_000)),
    ];
    let all = all.map(|(name, subnet, megabits)| interface(name, subnet, megabits));
    let list = |text: &str| Vec::from_iter(text.split_terminator(',').map(String::from));
    Interfaces::among(all.into(), &list(include), &list(exclude))
}

fn offered(include: &str, exclude: &str) -> String {
    list(
        host(include, exclude)
            .unwrap()
            .offered()
            .iter()
            .map(Interface::address),
    )
}

fn offers(listed: &str, preference: Preference) -> Vec<Offer> {
    let address = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 7);
    let offer = |address| Offer {
        address,
        preference,
    };
    listed.split(' ').map(address).map(offer).collect()
}

fn called(host: Result<Interfaces, ConnectError>, listed: &str, same_network: bool) -> String {
    let (host, offers) = (host.unwrap(), offers(listed, Preference::Plain));
    let candidates = match same_network {
        true => host.local_candidates(&offers, 7),
        false => host.remote_candidates(&offers),
    };
    list(candidates.iter().map(SocketAddr::ip))
}

#[test]
fn nccls_notation_is_translated() {
    for (include, equivalent) in [
        ("^lo,docker", "if_exclude=lo*,docker*"),
        ("^=eth1", "if_exclude=eth1"),
        ("=eth0,ib0", "if_include=eth0,ib0"),
    ] {
        let error = host(include, "").unwrap_err().to_string();
        assert!(error.contains(equivalent), "{error}");
    }
    assert_eq!(offered("", "^docker,eth"), "10.1.0.1");
}

#[test]
fn among_hundreds_of_addresses_those_known_to_work_are_offered() {
    let many = |name: fn(u32) -> String| {
        (1..300).map(move |n| interface(&name(n), &format!("fd01::{n}/128"), Some(10_000)))
    };
    let real = [
        ("proved", "fd02::1/64"),
        ("default", "fd03::1/64"),
        ("only", "fd04::1/64"),
    ];
    let real = real.map(|(name, subnet)| interface(name, subnet, None));
    for (useless, kept) in [(many(|_| "ipvs".into()), 3), (many(|n| format!("v{n}")), 2)] {
        let mut all: Vec<_> = useless.chain(real.clone()).collect();
        assign_preferences(&mut all, &[real[0].address()], &["default".into()]);
        let host = Interfaces::among(all, &[], &[]).unwrap();
        let is_offered = |it: &Interface| host.offered().iter().any(|o| o.name == it.name);
        assert!(real[..kept].iter().all(is_offered) && host.offered().len() < 50);
    }
}

#[test]
fn a_link_local_address_is_called_on_each_link_unless_both_ends_have_better() {
    let mut all = vec![
        interface("eth0", "10.0.0.1/24", None),
        interface("eth0", "fe80::1/64", None),
        interface("cable", "fe80::2/64", None),
    ];
    assign_preferences(&mut all, &[], &[]);
    let called = |exclude: &[String], preference| {
        let host = Interfaces::among(all.clone(), &[], exclude).unwrap();
        list(host.remote_candidates(&offers("fe80::9", preference)))
    };
    assert_eq!(
        called(&[], Preference::Plain),
        "[fe80::9%5]:7, [fe80::9%4]:7"
    );
    assert_eq!(called(&[], Preference::Spare), "[fe80::9%5]:7");
    assert_eq!(
        called(&["10.0.0.0/8".into()], Preference::Plain),
        "[fe80::9%5]:7"
    );
}

#[test]
fn an_advertised_address_comes_first_even_if_it_is_this_hosts() {
    let listed = [
        offers("10.1.0.2", Preference::Plain),
        offers("10.0.0.1", Preference::Advertised),
    ];
    let called = host("", "").unwrap().remote_candidates(&listed.concat());
    assert_eq!(list(called), "10.0.0.1:7, 10.1.0.2:7");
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
