//! The entries of an `if_include` or `if_exclude` list.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{ConnectError, ConnectErrorKind};

#[derive(Clone, Debug)]
pub(super) enum Pattern {
    Name(String),
    Prefix(String),
    Subnet(IpNet),
}

impl Pattern {
    pub(super) fn parse_include(entries: &[String]) -> Result<Vec<Self>, ConnectError> {
        match from_nccl(entries) {
            Some((list, equivalent)) => Err(ConnectError(ConnectErrorKind::NcclSyntax {
                given: entries.join(","),
                equivalent: format!("{list}={}", equivalent.join(",")),
            })),
            None => entries.iter().map(|entry| Self::parse(entry)).collect(),
        }
    }

    /// Accepts NCCL's notation too, since in an exclude list its `^` is unambiguous.
    pub(super) fn parse_exclude(entries: &[String]) -> Result<Vec<Self>, ConnectError> {
        let translated = from_nccl(entries).map(|(_, equivalent)| equivalent);
        let entries = translated.as_deref().unwrap_or(entries);
        entries.iter().map(|entry| Self::parse(entry)).collect()
    }

    fn parse(entry: &str) -> Result<Self, ConnectError> {
        if let Some(subnet) = subnet(entry) {
            return Ok(Self::Subnet(subnet));
        }
        let stem = entry.strip_suffix('*');
        if stem.unwrap_or(entry).contains(['/', '*', ' ']) {
            let entry = entry.to_owned();
            return Err(ConnectError(ConnectErrorKind::BadInterface { entry }));
        }
        Ok(stem.map_or_else(|| Self::Name(entry.into()), |it| Self::Prefix(it.into())))
    }

    pub(super) fn matches(&self, interface: &str, address: IpAddr) -> bool {
        match self {
            Self::Name(name) => interface == name,
            Self::Prefix(stem) => interface.starts_with(stem),
            Self::Subnet(subnet) => subnet.contains(&address),
        }
    }
}

fn subnet(entry: &str) -> Option<IpNet> {
    (entry.parse().or(entry.parse::<IpAddr>().map(IpNet::from))).ok()
}

/// The list and the entries that say what NCCL's notation does, if `entries` use it. There a
/// leading `^` excludes, and names are prefixes unless `=` follows.
fn from_nccl(entries: &[String]) -> Option<(&'static str, Vec<String>)> {
    let first = entries.first().filter(|it| it.starts_with(['^', '=']))?;
    let is_exact = first.trim_start_matches('^').starts_with('=');
    let translate = |entry: &String| match entry.trim_start_matches(['^', '=']) {
        name if is_exact || name.ends_with('*') || subnet(name).is_some() => name.to_owned(),
        name => format!("{name}*"),
    };
    let list = match first.starts_with('^') {
        true => "if_exclude",
        false => "if_include",
    };
    Some((list, entries.iter().map(translate).collect()))
}
