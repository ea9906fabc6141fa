//! Finds the IP address by which rdma_cm reaches an InfiniBand port.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::ptr;

use crate::verbs::{Gid, Pkey};

/// The port's first IPv4 address, or else its first routable IPv6 one.
pub(super) fn address(gid: Gid, pkey: Pkey) -> Option<IpAddr> {
    let on_port = |name: &str| {
        let read =
            |file| std::fs::read_to_string(Path::new("/sys/class/net").join(name).join(file));
        matches!((read("address"), read("pkey")), (Ok(link), Ok(key)) if belongs(&link, &key, gid, pkey))
    };
    let usable = interface_addresses()
        .into_iter()
        .filter(|(name, ip)| !Gid::from(*ip).is_link_local() && on_port(name));
    usable.map(|(_, ip)| ip).min_by_key(IpAddr::is_ipv6)
}

/// An IPoIB link address is 20 bytes, of which the last 8 are the port's GUID.
fn belongs(link_address: &str, key: &str, gid: Gid, pkey: Pkey) -> bool {
    let bytes = hex::decode(link_address.trim().replace(':', "")).unwrap_or_default();
    let key = u16::from_str_radix(key.trim().trim_start_matches("0x"), 16).map(Pkey);
    bytes.len() == 20
        && bytes[12..] == gid.0[8..]
        && key.is_ok_and(|key| key.partition() == pkey.partition())
}

/// Every address of an interface that is up, with the interface's name.
fn interface_addresses() -> Vec<(String, IpAddr)> {
    let (mut list, mut found) = (ptr::null_mut(), Vec::new());
    // SAFETY: the list is walked only if the call succeeded, each address is read as the type that
    // its family names, and nothing borrowed from the list outlives it.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return found;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address = entry.ifa_addr;
            let ip = match address.as_ref().map(|address| address.sa_family.into()) {
                _ if entry.ifa_flags & libc::IFF_UP as u32 == 0 => continue,
                Some(libc::AF_INET) => Ipv4Addr::from(u32::from_be(
                    (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr,
                ))
                .into(),
                Some(libc::AF_INET6) => (*address.cast::<libc::sockaddr_in6>())
                    .sin6_addr
                    .s6_addr
                    .into(),
                _ => continue,
            };
            // An IPv4 address may carry a label such as `ib0:1`.
            let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            found.push((label.split(':').next().unwrap_or_default().to_owned(), ip));
        }
        libc::freeifaddrs(list);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_belongs_to_the_port_and_partition_it_names() {
        let gid = Gid::from("fe80::2:c903:f:8a31".parse::<IpAddr>().unwrap());
        let link = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0f:8a:31\n";
        assert!(belongs(link, "0xffff\n", gid, Pkey(0x7fff)));
        assert!(!belongs(link, "0x8001\n", gid, Pkey(0xffff)));
        assert!(!belongs(
            &link.replace(":31", ":32"),
            "0xffff\n",
            gid,
            Pkey(0xffff)
        ));
        assert!(!belongs(
            "00:02:c9:0f:8a:31\n",
            "0xffff\n",
            gid,
            Pkey(0xffff)
        ));
    }

    #[test]
    fn lists_the_loopback_address() {
        assert!(interface_addresses().contains(&("lo".to_owned(), Ipv4Addr::LOCALHOST.into())));
    }
}
