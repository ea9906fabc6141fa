//! What shows that an address of this host can be reached from others.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

use parking_lot::Mutex;

/// A host that routes for the Internet has a million, with any default route near the front.
const MOST_ROUTES: usize = 10_000;

static PROVED: Mutex<Vec<IpAddr>> = Mutex::new(Vec::new());

/// Notes the local address of a connection to another rank, for the nodes that open later.
pub(crate) fn note_working_address(address: IpAddr) {
    let (mut proved, address) = (PROVED.lock(), address.to_canonical());
    if !proved.contains(&address) {
        proved.push(address);
    }
}

pub(super) fn working_addresses() -> Vec<IpAddr> {
    PROVED.lock().clone()
}

/// The interfaces that a default route leaves through.
pub(super) fn default_interfaces() -> Vec<String> {
    // Each table, with the columns of its interface and of its netmask or prefix length.
    let tables = [("route", 0, 7), ("ipv6_route", 9, 1)];
    let defaults = tables.into_iter().flat_map(|(table, interface, mask)| {
        let file = File::open(format!("/proc/thread-self/net/{table}")).into_iter();
        let lines = file.flat_map(|it| BufReader::new(it).lines().map_while(Result::ok));
        lines.take(MOST_ROUTES).filter_map(move |line| {
            let columns: Vec<_> = line.split_whitespace().collect();
            let is_default = columns.get(mask)?.bytes().all(|digit| digit == b'0');
            Some(columns.get(interface).filter(|_| is_default)?.to_string())
        })
    });
    defaults.collect()
}
