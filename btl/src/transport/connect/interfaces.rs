//! This host's IP interfaces, and which of them a transport uses and offers.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use ipnet::IpNet;

use super::error::list;
use super::offer::{Offer, Preference, is_link_local};
use super::pattern::Pattern;
use super::{ConnectError, ConnectErrorKind, evidence};

/// One IP address of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub(super) name: String,
    /// The scope of a link-local address that is called through it.
    pub(super) index: u32,
    pub(super) subnet: IpNet,
    pub(super) megabits: Option<u32>,
    /// A bridge, a port of one, or without carrier: seldom the way to another host.
    pub(super) doubtful: bool,
    pub(super) preference: Preference,
}

impl Interface {
    fn matches(&self, pattern: &Pattern) -> bool {
        pattern.matches(&self.name, self.address())
    }

    /// The kernel's name for the interface, such as `eth0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address.
    pub fn address(&self) -> IpAddr {
        self.subnet.addr()
    }

    /// The link's speed in Mbit/s, if its driver reports one.
    pub fn megabits(&self) -> Option<u32> {
        self.megabits
    }

    /// Whether it is a link-local address that is used only for a peer that has nothing better.
    pub fn is_spare(&self) -> bool {
        self.preference == Preference::Spare
    }

    pub(super) fn is_link_local(&self) -> bool {
        is_link_local(self.address())
    }

    fn found(found: if_addrs::Interface) -> Option<Self> {
        let prefix = match &found.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        let sysfs = Path::new("/sys/class/net").join(&found.name);
        let speed = std::fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
        let is_bridged = ["bridge", "brport"]
            .iter()
            .any(|it| sysfs.join(it).exists());
        Some(Self {
            index: found.index.unwrap_or(0),
            subnet: IpNet::new(found.ip(), prefix).ok()?,
            megabits: speed.trim().parse().ok(),
            doubtful: !found.is_oper_up() || is_bridged,
            preference: Preference::Plain,
            name: found.name,
        })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name.escape_debug(), self.subnet)?;
        self.megabits
            .map_or(Ok(()), |speed| write!(f, " ({speed} Mbit/s)"))
    }
}

/// This host's IP addresses, split into those that a transport may use and the rest.
#[derive(Clone, Debug)]
pub struct Interfaces {
    /// Best first.
    pub(super) chosen: Vec<Interface>,
    /// Those of them that fit in a listing.
    offered: Vec<Interface>,
    pub(super) passed_over: Vec<Interface>,
    /// Whether the user named the chosen ones.
    pub(super) included: bool,
    /// Whether the user gave either list.
    is_restricted: bool,
}

impl Interfaces {
    /// The bytes of a listing that its interfaces may take.
    pub(super) const ROOM: usize = 700;

    /// The addresses that match `include`, if that is not empty, and do not match `exclude`.
    ///
    /// An entry is a name (`eth0`), the start of one (`ib*`), an address or a subnet
    /// (`10.1.0.0/16`). Peers in the same network namespace are called over loopback unless
    /// `include` names something else, whatever `exclude` says.
    pub fn select(include: &[String], exclude: &[String]) -> Result<Self, ConnectError> {
        let found = if_addrs::get_if_addrs()
            .map_err(|error| ConnectError::system("list the network interfaces", error))?;
        let mut all: Vec<_> = found.into_iter().filter_map(Interface::found).collect();
        let (proved, defaults) = (
            evidence::working_addresses(),
            evidence::default_interfaces(),
        );
        assign_preferences(&mut all, &proved, &defaults);
        Self::among(all, include, exclude)
    }

    pub(super) fn among(
        mut all: Vec<Interface>,
        include: &[String],
        exclude: &[String],
    ) -> Result<Self, ConnectError> {
        let (include, exclude) = (
            Pattern::parse_include(include)?,
            Pattern::parse_exclude(exclude)?,
        );
        let place = |it: &Interface| include.iter().position(|pattern| it.matches(pattern));
        all.sort_by_cached_key(|it| {
            let (last, v6) = (it.is_link_local(), it.address().is_ipv6());
            (place(it), last, it.doubtful, Reverse(it.megabits), v6)
        });
        let included = !include.is_empty();
        let is_excluded = |it: &Interface| exclude.iter().any(|pattern| it.matches(pattern));
        // A network that is left out by its subnet must not come back by its link-local address.
        let shunned = all.iter().filter(|it| is_excluded(it));
        let shunned: HashSet<_> = shunned.map(|it| it.name.clone()).collect();
        let (chosen, passed_over): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| {
            let wanted = match included {
                true => place(it).is_some(),
                false => !it.address().is_loopback(),
            };
            wanted && !is_excluded(it) && !(it.is_link_local() && shunned.contains(&it.name))
        });
        if included && chosen.is_empty() {
            let present = list(passed_over.iter().filter(|it| !it.is_spare()));
            return Err(ConnectError(ConnectErrorKind::NoInterface { present }));
        }
        Ok(Self {
            offered: those_that_fit(&chosen),
            chosen,
            passed_over,
            included,
            is_restricted: included || !exclude.is_empty(),
        })
    }

    /// The addresses that are offered to peers, best first.
    pub fn offered(&self) -> &[Interface] {
        &self.offered
    }

    /// The usable interface on whose subnet `address` lies.
    pub fn facing(&self, address: SocketAddr) -> Option<&Interface> {
        let ip = address.ip().to_canonical();
        let in_scope = |it: &&Interface| match address {
            SocketAddr::V6(address) if is_link_local(ip) => it.index == address.scope_id(),
            _ => true,
        };
        let near = self.chosen.iter().filter(|it| it.subnet.contains(&ip));
        // The kernel routes by the longest prefix too.
        (near.filter(in_scope)).min_by_key(|it| Reverse(it.subnet.prefix_len()))
    }

    pub(super) fn is_own(&self, address: IpAddr) -> bool {
        (self.chosen.iter().chain(&self.passed_over)).any(|it| it.address() == address)
    }

    /// Whether a connection that came in for the local `address` may be accepted. The host may have
    /// got that address after the node opened.
    pub(super) fn serves(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        !self.is_restricted
            || address.is_loopback()
            || self.chosen.iter().any(|it| it.address() == address)
    }
}

/// Gives each address its preference, from the addresses that have been used and the default routes.
pub(super) fn assign_preferences(all: &mut [Interface], proved: &[IpAddr], defaults: &[String]) {
    let routable = all.iter().filter(|it| !it.is_link_local());
    let routable: HashSet<_> = routable.map(|it| it.name.clone()).collect();
    let mut seen = HashSet::new();
    for it in all {
        // An interface's first address in a family is the source of what leaves through it.
        let is_first = seen.insert((it.name.clone(), it.address().is_ipv6()));
        it.preference = match it.is_link_local() {
            _ if proved.contains(&it.address()) => Preference::Likely,
            true if it.doubtful || routable.contains(&it.name) => Preference::Spare,
            false if is_first && defaults.contains(&it.name) => Preference::Likely,
            _ => Preference::Plain,
        };
    }
}

/// Keeps the order of `chosen`. Each interface gets one address in before any gets a second.
fn those_that_fit(chosen: &[Interface]) -> Vec<Interface> {
    let (mut places, mut counts) = (Vec::from_iter(0..chosen.len()), HashMap::new());
    places.sort_by_cached_key(|&place| {
        let it = &chosen[place];
        let count = counts.entry(&it.name).or_insert(0);
        *count += 1;
        (it.preference, it.is_link_local(), *count, it.doubtful)
    });
    let mut used = 0;
    places.retain(|&place| {
        used += Offer::encoded_len(chosen[place].address());
        used <= Interfaces::ROOM
    });
    places.sort_unstable();
    places.iter().map(|&it| chosen[it].clone()).collect()
}

/// Whether this network namespace is known to be unable to reach `address`, a loopback one.
pub(crate) fn lacks_loopback(address: IpAddr) -> bool {
    let works = |it: &if_addrs::Interface| {
        it.is_loopback() && it.is_oper_up() && it.ip().is_ipv4() == address.is_ipv4()
    };
    address.is_loopback() && if_addrs::get_if_addrs().is_ok_and(|all| !all.iter().any(works))
}

/// The address at which nodes in one network namespace call each other.
pub(crate) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[cfg(test)]
mod tests;
