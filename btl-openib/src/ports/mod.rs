//! The choice of devices, ports, GIDs and partitions.

mod address;
mod filter;
mod listing;
mod matching;
mod pair;
mod port;
mod routes;
#[cfg(test)]
mod tests;
mod unusable;
mod wire;

use std::cmp::Reverse;

use btl::params::Params;
use btl::transport::{Cause, OpenError};
use btl_help_text::{Catalog, Help, show};

pub use address::PortAddress;
use filter::PortFilter;
pub(crate) use filter::parse_traffic_class;
pub use filter::{PARAMS, PortPattern};
use listing::listing;
pub use pair::{PATH_SETTINGS, PortPair, pair};
pub use port::Port;
pub use unusable::Unusable;
pub use wire::{read_ports, write_ports};

use crate::verbs::*;

/// The help topics about ports.
pub static HELP: Catalog = Catalog::new("openib ports", include_str!("help.txt"));

/// An open device with at least one chosen port.
pub struct Device<V: Verbs> {
    /// Its name and place.
    pub info: DeviceInfo,
    /// The open device.
    pub context: V::Context,
    /// What it can do.
    pub limits: DeviceLimits,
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
pub struct Chosen<D> {
    /// The devices of `ports`, in the order of their best ports.
    pub devices: Vec<D>,
    /// The ports to use, best first.
    pub ports: Vec<Port>,
    /// The rest.
    pub skipped: Vec<Skipped>,
    /// The name and limits of each of `devices`.
    limits: Vec<(String, DeviceLimits)>,
}

/// A choice whose devices are open but not set up.
pub type Selection<V> = Chosen<Device<V>>;

/// Why there is no port to use.
#[derive(Clone, Debug, thiserror::Error)]
enum NoPort {
    #[error("this host has no RDMA device")]
    NoDevice,
    #[error("no RDMA port is usable: {0}")]
    NoneUsable(String),
}

/// Sets up the devices that have the best ports, and says which expected ports were skipped.
///
/// A device that `set_up` refuses leaves its place to the next.
pub fn select<V: Verbs, D>(
    verbs: &V,
    params: &Params,
    help: &Help,
    set_up: impl FnMut(Device<V>) -> std::result::Result<D, Cause>,
) -> std::result::Result<Chosen<D>, OpenError> {
    let selection =
        survey_with(verbs, params, set_up).map_err(|error| OpenError::Failed(error.into()))?;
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

/// As [`survey_with`], refusing the devices that are too small for `openib.receive_queues`.
pub fn survey<V: Verbs>(verbs: &V, params: &Params) -> Result<Selection<V>> {
    let classes = params.get(&crate::receive_queues::RECEIVE_QUEUES);
    survey_with(verbs, params, |device| {
        classes.check(&device.limits)?;
        Ok(device)
    })
}

/// As [`select`], but silent, and content with no port at all.
pub fn survey_with<V: Verbs, D>(
    verbs: &V,
    params: &Params,
    set_up: impl FnMut(Device<V>) -> std::result::Result<D, Cause>,
) -> Result<Chosen<D>> {
    let filter = PortFilter::new(params);
    Ok(Selection::of_all(verbs, &filter)?.keep_best(&filter, set_up))
}

impl<V: Verbs> Selection<V> {
    /// Every usable port, in the order of the devices' names.
    fn of_all(verbs: &V, filter: &PortFilter) -> Result<Self> {
        let mut listed = verbs.devices()?;
        listed.sort_by(|a, b| a.name.cmp(&b.name));
        let mut selection = Self::empty();
        for info in listed {
            let device = info.name.clone();
            if let Err(reason) = selection.examine(verbs, filter, info) {
                selection.skip(filter, PortPattern { device, port: None }, reason);
            }
        }
        for entry in &filter.include {
            let names = selection.ports.iter().map(|port| selection.name(port));
            let mut seen =
                names.chain(selection.skipped.iter().map(|skipped| skipped.what.clone()));
            if !seen.any(|what| {
                what.device == entry.device && what.port.zip(entry.port).is_none_or(|(a, b)| a == b)
            }) {
                selection.skip(filter, entry.clone(), Unusable::Missing);
            }
        }
        Ok(selection)
    }

    fn examine(
        &mut self,
        verbs: &V,
        filter: &PortFilter,
        info: DeviceInfo,
    ) -> std::result::Result<(), Unusable> {
        if !filter.allows(&info.name, None) {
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
            match Port::examine(verbs, filter, &device, self.devices.len(), number) {
                Ok(port) => self.ports.push(port),
                Err(reason) => self.skip(
                    filter,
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

    /// Sets up the devices of the best ports, and closes the others.
    fn keep_best<D>(
        mut self,
        filter: &PortFilter,
        mut set_up: impl FnMut(Device<V>) -> std::result::Result<D, Cause>,
    ) -> Chosen<D> {
        self.ports.sort_by_cached_key(|port| {
            let near = &self.devices[port.device].info.near_cores;
            let far = filter.cores.iter().filter(|core| !near.contains(core));
            let far = if near.is_empty() { 0 } else { far.count() };
            (Reverse(port.info.megabits), far)
        });
        let mut best = Chosen {
            skipped: self.skipped,
            ..Chosen::empty()
        };
        let mut untried: Vec<_> = self.devices.into_iter().map(Some).collect();
        let mut new_index = vec![None; untried.len()];
        for port in self.ports {
            if best.ports.len() == filter.max_ports {
                let refused = untried[port.device].is_none() && new_index[port.device].is_none();
                if !refused {
                    best.skip(filter, port.name, Unusable::Surplus);
                }
                continue;
            }
            if let Some(opened) = untried[port.device].take() {
                let (device, limits) = (opened.info.name.clone(), opened.limits);
                match set_up(opened) {
                    Ok(ready) => {
                        new_index[port.device] = Some(best.devices.len());
                        best.devices.push(ready);
                        best.limits.push((device, limits));
                    }
                    Err(why) => best.skip(filter, PortPattern { device, port: None }, why.into()),
                }
            }
            (best.ports).extend(new_index[port.device].map(|device| Port { device, ..port }));
        }
        let mut addresses: Vec<_> = best.ports.iter().map(|it| it.address.clone()).collect();
        wire::fit(&mut addresses);
        (best.ports.iter_mut().zip(addresses)).for_each(|(port, fitted)| port.address = fitted);
        best
    }
}

impl<D> Chosen<D> {
    fn empty() -> Self {
        Self {
            devices: Vec::new(),
            ports: Vec::new(),
            skipped: Vec::new(),
            limits: Vec::new(),
        }
    }

    fn skip(&mut self, filter: &PortFilter, what: PortPattern, reason: Unusable) {
        // Many adapters have a second port with no cable, which deserves no warning.
        let idle = matches!(reason, Unusable::Inactive(_)) && !self.ports.is_empty();
        let expected = !idle || filter.include.contains(&what);
        self.skipped.push(Skipped {
            what,
            reason,
            expected,
        });
    }

    /// A port's name, such as `mlx5_0:1`.
    pub fn name(&self, port: &Port) -> PortPattern {
        port.name.clone()
    }

    /// One line on what was chosen for a port.
    pub fn describe(&self, port: &Port) -> String {
        let (mtu, rate) = (
            port.info.active_mtu.bytes(),
            f64::from(port.info.megabits) / 1000.0,
        );
        let class =
            (port.traffic_class).map_or(String::new(), |it| format!(", traffic class {it}"));
        let address = port.describe_address();
        format!("{address}, MTU {mtu}, {rate} Gbit/s{class}")
    }

    /// What was found and chosen, as pairs of subject and text.
    pub fn facts(&self) -> Vec<(String, String)> {
        let devices = self.limits.iter().map(|(name, limits)| {
            let DeviceLimits {
                max_cqe,
                max_qp,
                max_qp_wr,
                ..
            } = limits;
            (
                name.clone(),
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
