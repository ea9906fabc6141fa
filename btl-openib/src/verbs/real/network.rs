//! What the system has configured for a RoCE port: interfaces and traffic class.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::Path;

use if_addrs::IfAddr;

use super::routes;
use crate::verbs::{Gid, GidEntry, IpInterface, IpNet, PortNumber};

/// `device` is the device's folder in sysfs.
pub(super) fn interfaces(device: &Path, port: PortNumber, gids: &[GidEntry]) -> Vec<IpInterface> {
    let (Ok(addresses), Ok(routes)) = (if_addrs::get_if_addrs(), routes::dump()) else {
        return Vec::new();
    };
    let mut by_name = BTreeMap::<_, Vec<u8>>::new();
    for &GidEntry { index, .. } in gids {
        let file = device.join(format!("ports/{port}/gid_attrs/ndevs/{index}"));
        if let Ok(name) = read_to_string(file) {
            let name = name.trim().to_owned();
            by_name.entry(name).or_default().push(index);
        }
    }
    let describe = |(name, gid_indices): (String, _)| {
        // An IPv4 address may carry a label such as `eth0:1`.
        let own = (addresses.iter()).filter(|it| it.name.split(':').next() == Some(&name));
        let index = own.clone().find_map(|it| it.index)?;
        let leaving = routes.iter().filter(|(interface, _)| *interface == index);
        Some(IpInterface {
            gid_indices,
            addresses: own
                .filter(|it| !Gid::from(it.ip()).is_link_local())
                .filter_map(|it| subnet(&it.addr))
                .collect(),
            routes: leaving.map(|&(_, route)| route).collect(),
        })
    };
    by_name.into_iter().filter_map(describe).collect()
}

fn subnet(address: &IfAddr) -> Option<IpNet> {
    let prefix_len = match address {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    IpNet::new(address.ip(), prefix_len).ok()
}

/// The driver's class for the whole port, or else the one that rdma_cm gives its connections.
pub(super) fn traffic_class(device: &Path, port: PortNumber) -> Option<u8> {
    let driver = read_to_string(device.join(format!("tc/{port}/traffic_class")));
    global_class(&driver.unwrap_or_default()).or_else(|| {
        let folder = Path::new("/sys/kernel/config/rdma_cm").join(device.file_name()?);
        let tos = read_to_string(folder.join(format!("ports/{port}/default_roce_tos")));
        // It reads 0 until it is set.
        tos.ok()?.trim().parse().ok().filter(|&class| class != 0)
    })
}

fn global_class(text: &str) -> Option<u8> {
    let mut lines = text.lines();
    let value = lines.find_map(|line| line.strip_prefix("Global tclass="))?;
    value.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_global_class_counts() {
        assert_eq!(global_class("Global tclass=106\n"), Some(106));
        for unset in ["", "Global tclass=-1\n", "dst_ip=10.0.0.1,tclass=8\n"] {
            assert_eq!(global_class(unset), None);
        }
    }
}
