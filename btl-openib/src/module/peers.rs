//! `add_procs` as a transaction.

use btl::transport::{Cause, Proc, Reach};

use super::{Endpoint, OpenIbModule};
use crate::address::Address;
use crate::connection::MAX_RAILS;
use crate::error::Failure;
use crate::ports;
use crate::setup::State;
use crate::verbs::Verbs;

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn add_peers(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        let devices = self.host.devices.iter();
        let checkpoints: Vec<_> = devices.map(|device| device.queues.checkpoint()).collect();
        let mut links = vec![0; checkpoints.len()];
        let reach: Vec<_> = procs.iter().map(|p| self.take_on(p, &mut links)).collect();
        let Err(cause) = self.grow_queues(&links) else {
            return Ok(reach);
        };
        self.host.explain(&cause, self.endpoints.len());
        let taken = procs.iter().zip(&reach).filter(|(_, reach)| reach.is_ok());
        self.tear_down(&taken.map(|(proc, _)| proc.peer).collect::<Vec<_>>());
        for (device, checkpoint) in self.host.devices.iter_mut().zip(checkpoints) {
            device.queues.roll_back(checkpoint);
            device.trim();
        }
        Err(cause)
    }

    /// Makes an endpoint for a peer that can be reached, and counts its links on each device.
    fn take_on(&mut self, proc: &Proc<'_>, links: &mut [usize]) -> Reach {
        if proc.identity.node() == self.node {
            return Err(Failure::OwnNode.into());
        }
        let (ours, theirs) = (&self.address, Address::read(proc.address)?);
        if theirs.classes() != ours.classes() {
            let (ours, theirs) = (ours.queues.clone(), theirs.queues);
            return Err(Failure::UnlikeQueues { ours, theirs }.into());
        }
        let method = ours.methods.iter().find(|&m| theirs.methods.contains(m));
        let method = method.ok_or(Failure::NoCommonMethod {
            ours: ours.methods,
            theirs: theirs.methods,
        })?;
        let local = self.host.rails.iter().map(|rail| &rail.port);
        let pairs = ports::pair(local, &theirs.ports)?.into_iter();
        let rails: Box<[_]> = pairs.take(MAX_RAILS).collect();
        let devices = rails
            .iter()
            .map(|pair| self.host.rails[pair.local()].port.device);
        if let Some(fault) = devices
            .clone()
            .find_map(|d| self.host.devices[d].fault.clone())
        {
            return Err(fault);
        }
        self.control.add(proc, &theirs.control)?;
        for (position, device) in devices.enumerate() {
            links[device] += 1;
            if position == 0 {
                self.host.devices[device].add_stock_user();
            }
        }
        let endpoint = Endpoint {
            state: State::Idle,
            method,
            node: proc.identity.node(),
            rails,
            connection: None,
            handshake: None,
            delivering: false,
            listed: false,
        };
        self.endpoints.insert(proc.peer, endpoint);
        Ok(())
    }

    fn grow_queues(&mut self, links: &[usize]) -> Result<(), Cause> {
        for (device, &links) in self.host.devices.iter_mut().zip(links) {
            device.make_room(links, &self.host.help)?;
            device.stock_up()?;
        }
        Ok(())
    }
}
