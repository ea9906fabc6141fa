//! The IP addresses of simulated ports, and the paths that queue pairs were given.

use std::net::IpAddr;

use super::Sim;
use super::state::Port;
use crate::verbs::{IpInterface, Path, Pkey};

impl Port {
    pub(super) fn interface(&self) -> IpInterface {
        IpInterface {
            gid_indices: self.gids.iter().map(|entry| entry.index).collect(),
            addresses: self.profile.subnets(self.id.0 as u32),
            routes: self.profile.routes.clone(),
        }
    }

    pub(super) fn ipoib_address(&self, pkey: Pkey) -> Option<IpAddr> {
        let first = self.profile.pkeys.first().map(|&key| (key, self.ip()));
        let mut interfaces = self.profile.ipoib_children.iter().copied().chain(first);
        interfaces.find_map(|(key, ip)| (key.partition() == pkey.partition()).then_some(ip))
    }

    /// The partition of the interface that has this address.
    pub(super) fn pkey_index_of(&self, ip: IpAddr) -> u16 {
        let mut keys = self.profile.pkeys.iter();
        let index = keys.position(|&key| self.ipoib_address(key) == Some(ip));
        index.unwrap_or(0) as u16
    }
}

impl Sim {
    /// The different paths of the host's queue pairs, each with its partition key, oldest first.
    pub fn paths(&self) -> Vec<(Path, Pkey)> {
        let (state, mut paths) = (self.fabric.lock(), Vec::new());
        for qp in state.qps.values().filter(|qp| qp.home.host == self.host) {
            let path = qp.attributes.path.zip(qp.attributes.pkey);
            paths.extend(path.filter(|path| !paths.contains(path)));
        }
        paths
    }
}
