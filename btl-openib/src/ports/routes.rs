//! Which addresses packets from a RoCE GID can reach.
//!
//! The kernel looks a RoCE path up with the GID's interface as the output interface, so only that
//! interface's routes count. Rules are not evaluated: a route counts in whichever table it is.

use std::fmt;
use std::net::IpAddr;

use super::listing::brief;
use crate::verbs::{Gid, GidEntry, IpInterface, IpNet, IpRoute};

const IPV6_LINK_LOCAL_PREFIX: u8 = 64;

/// The destinations of one GID.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Routes {
    /// The length of the prefix of the GID's own subnet. Where that is unknown it is 0, which puts
    /// every address on the link.
    pub prefix_len: u8,
    /// The routes that lead out of that subnet.
    pub others: Vec<Route>,
}

/// Some addresses, and how they are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// The addresses.
    pub destination: IpNet,
    /// Whether no router lies between.
    pub on_link: bool,
}

impl Routes {
    pub(super) fn of(entry: &GidEntry, interfaces: &[IpInterface]) -> Self {
        let ip = entry.gid.ip();
        if ip.is_ipv6() && entry.gid.is_link_local() {
            let (prefix_len, others) = (IPV6_LINK_LOCAL_PREFIX, Vec::new());
            return Self { prefix_len, others };
        }
        let found = interfaces.iter().find_map(|interface| {
            let subnet = interface.addresses.iter().find(|it| it.addr() == ip)?;
            (interface.gid_indices.contains(&entry.index)).then_some((interface, subnet))
        });
        let Some((interface, subnet)) = found else {
            return Self::default();
        };
        let leads_out = |to: IpNet| {
            to.addr().is_ipv4() == ip.is_ipv4()
                && !subnet.contains(&to)
                && !Gid::from(to.addr()).is_link_local()
        };
        let routes = interface.routes.iter();
        let mut others: Vec<_> = routes
            .filter(|route| leads_out(route.destination) && serves(route, subnet, interface))
            .map(|route| Route {
                destination: route.destination.trunc(),
                on_link: route.gateway.is_none(),
            })
            .collect();
        others.sort_unstable();
        others.dedup();
        let prefix_len = subnet.prefix_len();
        Self { prefix_len, others }
    }

    /// The most specific way from `own`, the GID's address, to `target`.
    pub(super) fn lookup(&self, own: IpAddr, target: IpAddr) -> Option<Route> {
        let subnet = Route {
            destination: IpNet::new(own, self.prefix_len).ok()?,
            on_link: true,
        };
        let all = self.others.iter().copied().chain([subnet]);
        all.filter(|route| route.destination.contains(&target))
            .max_by_key(|route| route.destination.prefix_len())
    }

    /// Shortens the longest prefixes until at most `most` routes are left, or one if `most` is 0.
    /// Every address that had a route keeps one.
    pub(super) fn summarise(&mut self, most: usize) {
        while self.others.len() > most.max(1) {
            let lengths = self.others.iter().map(|it| it.destination.prefix_len());
            let longest = lengths.max().unwrap_or(0);
            for route in &mut self.others {
                if route.destination.prefix_len() == longest {
                    route.destination = route.destination.supernet().unwrap_or(route.destination);
                    route.on_link = false;
                }
            }
            self.others.sort_unstable();
            self.others.dedup();
        }
    }
}

/// Whether a route is meant for the address in `subnet`, rather than for another of the interface.
///
/// The first of the route's source, gateway and on-link destination that lies in one of the
/// interface's subnets decides. If none does, the route serves them all.
fn serves(route: &IpRoute, subnet: &IpNet, interface: &IpInterface) -> bool {
    let next_hop = route.gateway.map_or(route.destination, IpNet::from);
    let clues = route.source.map(IpNet::from).into_iter().chain([next_hop]);
    clues
        .filter(|clue| clue.addr().is_ipv4() == subnet.addr().is_ipv4())
        .filter(|clue| !Gid::from(clue.addr()).is_link_local())
        .find(|clue| interface.addresses.iter().any(|it| it.contains(clue)))
        .is_none_or(|clue| subnet.contains(&clue))
}

/// What follows the address.
impl fmt::Display for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix_len {
            0 => f.write_str(" (netmask unknown)")?,
            len => write!(f, "/{len}")?,
        }
        match brief(self.others.iter().map(|route| route.destination)) {
            list if list.is_empty() => Ok(()),
            list => write!(f, " (routes to {list})"),
        }
    }
}
