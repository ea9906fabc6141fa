//! The parameters that steer the choice of ports.

use std::fmt;

use btl::params::{Declaration, Param, Params, parse_size};
use btl_help_text::printable;

use super::wire::MAX_PORTS;
use crate::verbs::{Pkey, PortNumber};

static IF_INCLUDE: Param<Vec<PortPattern>> = Param::custom(
    "openib.if_include",
    "",
    &parse_patterns,
    "Use only these devices and ports, such as `mlx5_0,mlx5_1:2`. Empty means all.",
);
static IF_EXCLUDE: Param<Vec<PortPattern>> = Param::custom(
    "openib.if_exclude",
    "",
    &parse_excluded,
    "Never use these devices and ports, even if `openib.if_include` names them.",
);
static GID_INDEX: Param<Option<u8>> = Param::custom(
    "openib.gid_index",
    "auto",
    &parse_gid_index,
    "The entry of each port's GID table to use. `auto` chooses for each peer, by subnet and route.",
);
static PKEY: Param<Option<Pkey>> = Param::custom(
    "openib.pkey",
    "auto",
    &parse_pkey,
    "The partition key, such as `0x8001`. `auto` or 0 chooses one that each peer can talk in.",
);
static MAX_BTLS: Param<u32> = Param::count(
    "openib.max_btls",
    "4",
    1..=MAX_PORTS as u32,
    "The most ports to use. The fastest come first, then those nearest the process's cores.",
);

/// The declarations of this module.
pub static PARAMS: [&dyn Declaration; 5] = [&IF_INCLUDE, &IF_EXCLUDE, &GID_INDEX, &PKEY, &MAX_BTLS];

/// What the user asked for, and where the process runs.
#[derive(Clone, Debug)]
pub(super) struct PortFilter {
    pub(super) include: Vec<PortPattern>,
    pub(super) exclude: Vec<PortPattern>,
    pub(super) gid_index: Option<u8>,
    pub(super) pkey: Option<Pkey>,
    pub(super) max_ports: usize,
    pub(super) cores: Vec<usize>,
}

impl PortFilter {
    pub(super) fn new(params: &Params) -> Self {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        Self {
            include: params.get(&IF_INCLUDE),
            exclude: params.get(&IF_EXCLUDE),
            gid_index: params.get(&GID_INDEX),
            pkey: params.get(&PKEY),
            max_ports: params.get(&MAX_BTLS) as usize,
            cores: (0..rustix::thread::CpuSet::MAX_CPU)
                .filter(|&core| allowed.is_set(core))
                .collect(),
        }
    }

    /// Whether the lists leave this port, or with `None` some port of this device, in play.
    pub(super) fn allows(&self, device: &str, port: Option<PortNumber>) -> bool {
        let included = |entry: &PortPattern| {
            entry.device == device && entry.port.zip(port).is_none_or(|(a, b)| a == b)
        };
        let excluded = |entry: &PortPattern| {
            entry.device == device && (entry.port.is_none() || entry.port == port)
        };
        (self.include.is_empty() || self.include.iter().any(included))
            && !self.exclude.iter().any(excluded)
    }
}

/// A device, or one port of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPattern {
    pub(super) device: String,
    pub(super) port: Option<PortNumber>,
}

impl fmt::Display for PortPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", printable(&self.device))?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadValue {
    #[error("`{}` is not DEVICE or DEVICE:PORT, with ports counted from 1", printable(.0))]
    Pattern(String),
    #[error("expected `auto` or an index from 0 to 255")]
    GidIndex,
    #[error("expected `auto` or a 16-bit key such as 0x8001")]
    Pkey,
    #[error("expected `auto` or a class from 0 to 255")]
    TrafficClass,
}

fn parse_patterns(text: &str) -> Result<Vec<PortPattern>, BadValue> {
    let parse = |entry: &str| {
        let (device, port) = match entry.split_once(':') {
            Some((device, port)) => (
                device,
                Some(PortNumber(
                    port.trim().parse().ok().filter(|&port| port > 0)?,
                )),
            ),
            None => (entry, None),
        };
        (!device.is_empty()).then(|| PortPattern {
            device: device.trim().to_owned(),
            port,
        })
    };
    let entries = text
        .split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty());
    entries
        .map(|entry| parse(entry).ok_or_else(|| BadValue::Pattern(entry.to_owned())))
        .collect()
}

/// Here NCCL's `^` can mean only one thing.
fn parse_excluded(text: &str) -> Result<Vec<PortPattern>, BadValue> {
    parse_patterns(text.trim_start_matches(['^', '=']))
}

fn parse_gid_index(text: &str) -> Result<Option<u8>, BadValue> {
    if text.eq_ignore_ascii_case("auto") {
        Ok(None)
    } else {
        text.parse().map(Some).map_err(|_| BadValue::GidIndex)
    }
}

pub(crate) fn parse_traffic_class(text: &str) -> Result<Option<u8>, BadValue> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    // This reads every notation that other whole numbers may have, such as `0x6a`.
    let class = parse_size(text).ok().and_then(|it| u8::try_from(it).ok());
    class.map(Some).ok_or(BadValue::TrafficClass)
}

fn parse_pkey(text: &str) -> Result<Option<Pkey>, BadValue> {
    let text = text.to_ascii_lowercase();
    let key = match text.strip_prefix("0x") {
        _ if text == "auto" => Ok(0),
        Some(digits) => u16::from_str_radix(digits, 16),
        None => text.parse(),
    };
    Ok(Some(Pkey(key.map_err(|_| BadValue::Pkey)?)).filter(|key| key.0 != 0))
}
