//! Opening the transport. It pins nothing and makes no queue until there are peers.

use std::collections::HashMap;

use btl::transport::{Cause, Context, Epoll, Interest, OpenError, PeerMap};

use super::OpenIbModule;
use super::events::Source;
use crate::address::Address;
use crate::control::Control;
use crate::device::Device;
use crate::error::{Failure, cannot_create_epoll, cannot_watch};
use crate::host::{Host, LocalPort};
use crate::method::{Method, Methods};
use crate::params::Config;
use crate::ports::{self, Chosen};
use crate::reads::ReadLimit;
use crate::verbs::{ForkSafety, Pollable, Verbs};

impl<V: Verbs> OpenIbModule<V> {
    pub(crate) fn open(
        verbs: &V,
        context: &Context<'_>,
        control: impl FnOnce() -> Result<Box<dyn Control>, Cause>,
    ) -> Result<Self, OpenError> {
        // Opening a device may already pin memory, after which it is too late.
        let fork_safety = verbs.prepare_for_fork();
        let config = Config::new(context.params);
        let selection = ports::select(verbs, context.params, context.help, |device| {
            config.receive_queues.check(&device.limits)?;
            let name = device.info.name;
            Device::new(verbs, name, device.context, device.limits, &config)
        })?;
        let facts = selection.facts();
        let host = Self::open_host(verbs, context, config, selection, fork_safety);
        control()
            .and_then(|control| Self::assemble(host, context, control, facts))
            .map_err(OpenError::Failed)
    }

    fn open_host(
        verbs: &V,
        context: &Context<'_>,
        config: Config,
        chosen: Chosen<Device<V>>,
        fork_safety: ForkSafety,
    ) -> Host<V> {
        let devices = chosen.devices;
        let ports = chosen.ports.into_iter().map(|port| LocalPort {
            name: format!("{}:{}", devices[port.device].domain.name, port.number),
            port,
            bytes: 0,
        });
        let seed = u128::from_le_bytes(context.identity.node().to_bytes()) as u64;
        Host {
            verbs: verbs.clone(),
            ports: ports.collect(),
            devices,
            fork_safety,
            clock: context.clock.clone(),
            pool: context.pool.clone(),
            help: context.help.clone(),
            random: fastrand::Rng::with_seed(seed),
            reads: ReadLimit::new(config.max_reads),
            counters: Default::default(),
            sleeps: 0,
            scratch: Vec::with_capacity(2 * config.max_inline as usize),
            spare_copies: Vec::new(),
            warned_of_registration: false,
            config,
        }
    }

    /// The methods that work here, and the rdma_cm channel if that is among them.
    fn open_methods(host: &Host<V>) -> Result<(Methods, Option<V::CmChannel>), Failure> {
        let wanted = host.config.methods;
        let without_cm = wanted.filter(|method| method != Method::RdmaCm);
        let problem = if !wanted.contains(Method::RdmaCm) {
            Failure::NoMethod
        } else if let Some(rail) = host.ports.iter().find(|rail| rail.port.ip().is_none()) {
            let rail = rail.name.clone();
            Failure::NoIpAddress { rail }
        } else {
            match host.verbs.cm_channel() {
                Ok(channel) => return Ok((wanted, Some(channel))),
                Err(error) => Failure::NoRdmaCm(error),
            }
        };
        match without_cm.contains(Method::Socket) {
            true => Ok((without_cm, None)),
            false => Err(problem),
        }
    }

    fn assemble(
        host: Host<V>,
        context: &Context<'_>,
        control: Box<dyn Control>,
        mut facts: Vec<(String, String)>,
    ) -> Result<Self, Cause> {
        let (methods, cm) = Self::open_methods(&host)?;
        facts.push(("connection methods".to_owned(), methods.to_string()));
        let epoll = Epoll::new().map_err(cannot_create_epoll)?;
        let watch = |fd: Option<_>, source: Source| {
            fd.map_or(Ok(()), |fd| {
                epoll
                    .add(fd, source.key(), Interest::Read)
                    .map_err(cannot_watch)
            })
        };
        for fd in control.descriptors() {
            watch(Some(fd), Source::Control)?;
        }
        watch(cm.as_ref().and_then(Pollable::fd), Source::RdmaCm)?;
        for (index, device) in host.devices.iter().enumerate() {
            watch(device.context.fd(), Source::Device(index))?;
            watch(
                device.queues.first().channel().fd(),
                Source::Completions(index),
            )?;
        }
        Ok(Self {
            endpoints: PeerMap::default(),
            draining: Vec::new(),
            regions: HashMap::new(),
            client_regions: HashMap::new(),
            address: Address {
                methods,
                queues: host.config.receive_queues.to_string(),
                ports: host.ports.iter().map(|r| r.port.address.clone()).collect(),
                control: control.address(),
            },
            host,
            cm,
            control,
            epoll,
            node: context.identity.node(),
            facts,
            unflushed: Vec::new(),
            hot: Vec::new(),
            resolving: Vec::new(),
            validating: Vec::new(),
            rail_failures: Vec::new(),
            failures: Vec::new(),
            backlog: Vec::new(),
            polled: Box::default(),
            next_tick: None,
            next_validation: None,
            next_stall_check: context.clock.now(),
            cm_retries: 0,
        })
    }
}
