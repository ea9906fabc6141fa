//! The choice of devices, ports, GIDs and partitions.

mod address;
mod choice;
#[cfg(test)]
mod tests;
mod wishes;

use std::cmp::Reverse;
use std::net::IpAddr;

use btl::params::Params;
use btl::transport::OpenError;
use btl_help_text::{Catalog, Help, show};

pub use address::{PortAddress, pair};
pub use choice::Unusable;
use choice::{choose_gid, choose_pkey, listing};
use wishes::Wishes;
pub use wishes::{PARAMS, PortPattern};

use crate::verbs::*;

/// The help topics about ports.
pub static HELP: Catalog = Catalog::new("openib ports", include_str!("help.txt"));

/// What IP stacks use, and ample for InfiniBand.
const HOP_LIMIT: u8 = 64;

/// An open device with at least one chosen port.
pub struct Device<V: Verbs> {
    /// Its name and place.
    pub info: DeviceInfo,
    /// The open device.
    pub context: V::Context,
    /// What it can do.
    pub limits: DeviceLimits,
}

/// A chosen port.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its device, as an index into [`Selection::devices`].
    pub device: usize,
    /// Its number on that device.
    pub number: PortNumber,
    /// Its state when it was chosen.
    pub info: PortInfo,
    /// The chosen GID.
    pub gid: GidEntry,
    /// The chosen partition, by its index in the port's table.
    pub pkey_index: u16,
    /// Where rdma_cm reaches it: the address in its RoCE GID, or of its IPoIB interface.
    pub ip: Option<IpAddr>,
    /// What peers are told.
    pub address: PortAddress,
}

impl Port {
    /// The way from this port to one that [`pair`] joined it with.
    pub fn path(&self, remote: &PortAddress, service_level: u8, traffic_class: u8) -> Path {
        let global = self.info.needs_global_route || remote.needs_global_route;
        Path {
            port: self.number,
            lid: remote.lid,
            global: global.then_some(GlobalRoute {
                gid: remote.gid,
                source_index: self.gid.index,
                hop_limit: HOP_LIMIT,
                traffic_class,
                flow_label: 0,
            }),
            service_level,
            mtu: self.address.mtu.min(remote.mtu),
        }
    }
}

/// A device or port that is not used.
#[derive(Clone, Debug)]
pub struct Skipped {
    /// Which.
    pub what: PortPattern,
    /// Why.
    pub reason: Unusable,
    /// Whether the user would expect it in use: it was named, or comes before every usable port.
    expected: bool,
}

/// The devices and ports of this host, sorted into used and not.
pub struct Selection<V: Verbs> {
    /// The devices of `ports`, in the order of their best ports.
    pub devices: Vec<Device<V>>,
    /// The ports to use, best first.
    pub ports: Vec<Port>,
    /// The rest.
    pub skipped: Vec<Skipped>,
}

/// Why there is no port to use.
#[derive(Clone, Debug, thiserror::Error)]
enum NoPort {
    #[error("this host has no RDMA device")]
    NoDevice,
    #[error("no RDMA port is usable: {0}")]
    NoneUsable(String),
}

/// Opens the devices that have usable ports, and says which expected ports were skipped.
pub fn select<V: Verbs>(
    verbs: &V,
    params: &Params,
    help: &Help,
) -> std::result::Result<Selection<V>, OpenError> {
    let selection = survey(verbs, params).map_err(|error| OpenError::Failed(error.into()))?;
    if selection.ports.is_empty() {
        let skipped = &selection.skipped;
        let describe = |Skipped { what, reason, .. }: &Skipped| format!("{what}: {reason}");
        let reasons = listing(skipped.iter().map(describe));
        return Err(
            match skipped.iter().find_map(|skipped| skipped.reason.remedy()) {
                Some(remedy) => {
                    OpenError::Failed(NoPort::NoneUsable(format!("{reasons}. {remedy}")).into())
                }
                None if skipped.is_empty() => OpenError::Absent(NoPort::NoDevice.into()),
                None => OpenError::Absent(NoPort::NoneUsable(reasons).into()),
            },
        );
    }
    for (subject, text) in selection.facts() {
        tracing::info!(%subject, %text, "openib looked at its ports");
    }
    let used = listing(
        selection
            .ports
            .iter()
            .map(|port| selection.name(port).to_string()),
    );
    for Skipped {
        what,
        reason,
        expected,
    } in &selection.skipped
    {
        if let Some(remedy) = reason.remedy().filter(|_| *expected) {
            show!(
                help,
                HELP,
                "port skipped",
                port = what,
                reason,
                used,
                remedy
            );
        }
    }
    Ok(selection)
}

/// As [`select`], but silent, and content with no port at all.
pub fn survey<V: Verbs>(verbs: &V, params: &Params) -> Result<Selection<V>> {
    Selection::new(verbs, &Wishes::new(params))
}

impl<V: Verbs> Selection<V> {
    fn new(verbs: &V, wishes: &Wishes) -> Result<Self> {
        let mut listed = verbs.devices()?;
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        let mut selection = Self {
            devices: Vec::new(),
            ports: Vec::new(),
            skipped: Vec::new(),
        };
        for info in listed {
            let device = info.name.clone();
            if let Err(reason) = selection.examine(verbs, wishes, info) {
                selection.skip(wishes, PortPattern { device, port: None }, reason);
            }
        }
        for entry in &wishes.include {
            let names = selection.ports.iter().map(|port| selection.name(port));
            let mut seen =
                names.chain(selection.skipped.iter().map(|skipped| skipped.what.clone()));
            if !seen.any(|what| {
                what.device == entry.device && what.port.zip(entry.port).is_none_or(|(a, b)| a == b)
            }) {
                selection.skip(wishes, entry.clone(), Unusable::Missing);
            }
        }
        selection.keep_best(wishes);
        Ok(selection)
    }

    fn examine(
        &mut self,
        verbs: &V,
        wishes: &Wishes,
        info: DeviceInfo,
    ) -> std::result::Result<(), Unusable> {
        if !wishes.allows(&info.name, None) {
            return Err(Unusable::Excluded);
        }
        if !info.infiniband_transport {
            return Err(Unusable::OtherTransport);
        }
        let context = verbs.open(&info.name)?;
        let device = Device {
            limits: verbs.query_device(&context)?,
            context,
            info,
        };
        for number in (1..=device.limits.ports).map(PortNumber) {
            match examine_port(verbs, wishes, &device, self.devices.len(), number) {
                Ok(port) => self.ports.push(port),
                Err(reason) => self.skip(
                    wishes,
                    PortPattern {
                        device: device.info.name.clone(),
                        port: Some(number),
                    },
                    reason,
                ),
            }
        }
        self.devices.push(device);
        Ok(())
    }

    fn skip(&mut self, wishes: &Wishes, what: PortPattern, reason: Unusable) {
        // Many adapters have a second port with no cable, which is no news.
        let idle = matches!(reason, Unusable::Inactive(_)) && !self.ports.is_empty();
        let expected = !idle || wishes.include.contains(&what);
        self.skipped.push(Skipped {
            what,
            reason,
            expected,
        });
    }

    /// Orders the ports, drops the surplus, and closes the devices that are left with none.
    fn keep_best(&mut self, wishes: &Wishes) {
        self.ports.sort_by_cached_key(|port| {
            let near = &self.devices[port.device].info.near_cores;
            let far = wishes
                .cores
                .iter()
                .filter(|core| !near.contains(core))
                .count();
            (
                if near.is_empty() { 0 } else { far },
                Reverse(port.info.megabits),
            )
        });
        for port in self.ports.split_off(wishes.max_ports.min(self.ports.len())) {
            self.skip(wishes, self.name(&port), Unusable::Surplus);
        }
        let mut opened: Vec<_> = self.devices.drain(..).map(Some).collect();
        let mut new_index = vec![0; opened.len()];
        for port in &mut self.ports {
            if let Some(device) = opened[port.device].take() {
                new_index[port.device] = self.devices.len();
                self.devices.push(device);
            }
            port.device = new_index[port.device];
        }
    }

    /// A port's name, such as `mlx5_0:1`.
    pub fn name(&self, port: &Port) -> PortPattern {
        PortPattern {
            device: self.devices[port.device].info.name.clone(),
            port: Some(port.number),
        }
    }

    /// One line on what was chosen for a port.
    pub fn describe(&self, port: &Port) -> String {
        let (mtu, rate) = (
            port.info.active_mtu.bytes(),
            f64::from(port.info.megabits) / 1000.0,
        );
        format!(
            "{}, GID index {}, MTU {mtu}, {rate} Gbit/s",
            port.address, port.gid.index
        )
    }

    /// What was found and chosen, as pairs of subject and text.
    pub fn facts(&self) -> Vec<(String, String)> {
        let devices = self.devices.iter().map(|Device { info, limits, .. }| {
            let DeviceLimits {
                max_cqe,
                max_qp,
                max_qp_wr,
                ..
            } = limits;
            (
                info.name.clone(),
                format!("max_cqe {max_cqe}, max_qp {max_qp}, max_qp_wr {max_qp_wr}"),
            )
        });
        let ports = self
            .ports
            .iter()
            .map(|port| (self.name(port).to_string(), self.describe(port)));
        let skipped = self.skipped.iter().map(|skipped| {
            (
                skipped.what.to_string(),
                format!("not used: {}", skipped.reason),
            )
        });
        devices.chain(ports).chain(skipped).collect()
    }
}

fn examine_port<V: Verbs>(
    verbs: &V,
    wishes: &Wishes,
    device: &Device<V>,
    index: usize,
    number: PortNumber,
) -> std::result::Result<Port, Unusable> {
    if !wishes.allows(&device.info.name, Some(number)) {
        return Err(Unusable::Excluded);
    }
    let info = verbs.query_port(&device.context, number)?;
    if info.state != PortState::Active {
        return Err(Unusable::Inactive(info.state));
    }
    let gid = choose_gid(
        &info,
        &verbs.query_gids(&device.context, number)?,
        wishes.gid_index,
    )?;
    let (pkey_index, pkey) =
        choose_pkey(&verbs.query_pkeys(&device.context, number)?, wishes.pkey)?;
    let ip = match info.link_layer {
        LinkLayer::InfiniBand => verbs.ipoib_address(gid.gid, pkey),
        // A link-local IPv6 address means nothing to a peer without an interface to go with it.
        LinkLayer::Ethernet => {
            Some(gid.gid.ip()).filter(|ip| ip.is_ipv4() || !gid.gid.is_link_local())
        }
    };
    let address = PortAddress {
        gid: gid.gid,
        kind: gid.kind,
        lid: info.lid,
        pkey,
        mtu: info.active_mtu,
        needs_global_route: info.needs_global_route,
        max_message: info.max_message,
        megabits: info.megabits,
    };
    Ok(Port {
        device: index,
        number,
        info,
        gid,
        pkey_index,
        ip,
        address,
    })
}
