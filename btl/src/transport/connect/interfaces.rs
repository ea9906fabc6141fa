//! This host's IP interfaces, and which of a peer's addresses to call through them.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use ipnet::IpNet;

use super::ConnectError;
use super::error::list;

/// One IP address of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub(super) name: String,
    pub(super) subnet: IpNet,
    pub(super) megabits: Option<u32>,
    /// A bridge, or without carrier: seldom the way to another host.
    pub(super) doubtful: bool,
}

impl Interface {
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

    fn found(found: if_addrs::Interface) -> Option<Self> {
        let prefix = match &found.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            // A link-local address means nothing without the caller's own interface number.
            if_addrs::IfAddr::V6(address) if address.ip.is_unicast_link_local() => return None,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        let sysfs = Path::new("/sys/class/net").join(&found.name);
        let speed = std::fs::read_to_string(sysfs.join("speed")).unwrap_or_default();
        Some(Self {
            subnet: IpNet::new(found.ip(), prefix).ok()?,
            megabits: speed.trim().parse().ok(),
            doubtful: !found.is_oper_up() || sysfs.join("bridge").exists(),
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

/// An entry of an include or exclude list.
enum Pattern<'a> {
    Name(&'a str),
    Prefix(&'a str),
    Subnet(IpNet),
}

impl<'a> Pattern<'a> {
    fn parse(entry: &'a str) -> Result<Self, ConnectError> {
        if let Ok(subnet) = entry.parse().or(entry.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Subnet(subnet));
        }
        let stem = entry.strip_suffix('*');
        if stem.unwrap_or(entry).contains(['/', '*', ' ']) {
            let entry = entry.to_owned();
            return Err(ConnectError::BadInterface { entry });
        }
        Ok(stem.map_or(Self::Name(entry), Self::Prefix))
    }

    fn matches(&self, interface: &Interface) -> bool {
        match self {
            Self::Name(name) => interface.name == *name,
            Self::Prefix(stem) => interface.name.starts_with(stem),
            Self::Subnet(subnet) => subnet.contains(&interface.address()),
        }
    }
}

/// This host's IP addresses, split into those that a transport may use and the rest.
#[derive(Clone, Debug)]
pub struct Interfaces {
    /// Best first.
    chosen: Vec<Interface>,
    passed_over: Vec<Interface>,
    /// Whether the user named the chosen ones.
    included: bool,
}

impl Interfaces {
    /// A node offers and calls at most this many addresses.
    pub(super) const MAX: usize = 16;

    /// The addresses that match `include`, if that is not empty, and do not match `exclude`.
    ///
    /// An entry is a name (`eth0`), the start of one (`ib*`), an address or a subnet
    /// (`10.1.0.0/16`). Peers in the same network namespace are called over loopback unless
    /// `include` names something else, whatever `exclude` says.
    pub fn select(include: &[String], exclude: &[String]) -> Result<Self, ConnectError> {
        let found = if_addrs::get_if_addrs()
            .map_err(|error| ConnectError::system("list the network interfaces", error))?;
        let all = found.into_iter().filter_map(Interface::found).collect();
        Self::among(all, include, exclude)
    }

    pub(super) fn among(
        mut all: Vec<Interface>,
        include: &[String],
        exclude: &[String],
    ) -> Result<Self, ConnectError> {
        fn parse(entries: &[String]) -> Result<Vec<Pattern<'_>>, ConnectError> {
            entries.iter().map(|entry| Pattern::parse(entry)).collect()
        }
        let (include, exclude) = (parse(include)?, parse(exclude)?);
        let place = |it: &Interface| include.iter().position(|pattern| pattern.matches(it));
        all.sort_by_key(|it| {
            let v6 = it.address().is_ipv6();
            (place(it), it.doubtful, Reverse(it.megabits), v6)
        });
        let included = !include.is_empty();
        let (chosen, passed_over): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| {
            let wanted = if included {
                place(it).is_some()
            } else {
                !it.address().is_loopback()
            };
            wanted && !exclude.iter().any(|pattern| pattern.matches(it))
        });
        if included && chosen.is_empty() {
            let present = list(&passed_over);
            return Err(ConnectError::NoInterface { present });
        }
        Ok(Self {
            chosen,
            passed_over,
            included,
        })
    }

    /// The addresses that are offered to peers, best first.
    pub fn offered(&self) -> &[Interface] {
        &self.chosen[..self.chosen.len().min(Self::MAX)]
    }

    /// The usable interface on whose subnet `address` lies.
    pub fn facing(&self, address: IpAddr) -> Option<&Interface> {
        let address = address.to_canonical();
        let near = self.chosen.iter().filter(|it| it.subnet.contains(&address));
        // The kernel routes by the longest prefix too.
        near.min_by_key(|it| Reverse(it.subnet.prefix_len()))
    }

    /// Whether a connection that came in for the local `address` may be accepted.
    pub(super) fn serves(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        address.is_loopback() || self.chosen.iter().any(|it| it.address() == address)
    }

    /// Those of a peer's addresses that may lead to it, in the order to try them.
    pub(super) fn candidates(&self, listed: &[IpAddr], same_network: bool) -> Vec<IpAddr> {
        let among = |side: &[Interface], address| side.iter().any(|it| it.address() == address);
        let mut candidates = listed.to_vec();
        if same_network {
            candidates.retain(|&address| self.included && among(&self.chosen, address));
            if candidates.is_empty() {
                candidates.push(Ipv4Addr::LOCALHOST.into());
            }
            return candidates;
        }
        candidates.retain(|&address| {
            // An address that this host has too, such as a container bridge's, leads back here.
            let own = among(&self.chosen, address) || among(&self.passed_over, address);
            let barred = self.facing(address).is_none()
                && (self.passed_over.iter()).any(|it| it.subnet.contains(&address));
            !(own || barred || address.is_loopback() || address.is_unspecified())
        });
        candidates.sort_by_key(|&address| match self.facing(address) {
            Some(near) if !near.doubtful => 0,
            None => 1,
            Some(_) => 2,
        });
        candidates
    }
}
