//! `add_procs` as a transaction.

use btl::Peer;
use btl::transport::{Cause, Proc, Reach};

use super::{Endpoint, OpenIbModule};
use crate::address::Address;
use crate::error::Failure;
use crate::ports;
use crate::protocol::{MAX_RAILS, RailSet};
use crate::setup::State;
use crate::sizing::CqPairId;
use crate::verbs::Verbs;

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn add_peers(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        let devices = self.host.devices.iter();
        let checkpoints: Vec<_> = devices.map(|device| device.queues.checkpoint()).collect();
        let reach: Vec<_> = procs.iter().map(|proc| self.add_endpoint(proc)).collect();
        let taken = procs.iter().zip(&reach).filter(|(_, reach)| reach.is_ok());
        let taken: Vec<_> = taken.map(|(proc, _)| proc.peer).collect();
        let mut devices = 0..checkpoints.len();
        let Err(cause) = devices.try_for_each(|device| self.make_room(device, &taken)) else {
            return Ok(reach);
        };
        self.host.explain(&cause, self.endpoints.len());
        taken.into_iter().for_each(|peer| drop(self.release(peer)));
        for (device, checkpoint) in self.host.devices.iter_mut().zip(checkpoints) {
            device.queues.roll_back(&checkpoint);
        }
        self.trim();
        Err(cause)
    }

    /// Makes an endpoint for a peer that can be reached.
    fn add_endpoint(&mut self, proc: &Proc<'_>) -> Reach {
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
        let local = self.host.ports.iter().map(|rail| &rail.port);
        let pairs = ports::pair(local, &theirs.ports)?.into_iter();
        let rails: Box<[_]> = pairs.take(MAX_RAILS).collect();
        let device = |position: usize| self.host.ports[rails[position].local()].port.device;
        let fault = |position| &self.host.devices[device(position)].fault;
        let usable = RailSet::of((0..rails.len()).filter(|&position| fault(position).is_none()));
        if let (None, Some(fault)) = (usable.first(), fault(0)) {
            return Err(fault.clone());
        }
        self.control.add(proc, &theirs.control)?;
        let endpoint = Endpoint {
            state: State::Idle,
            method,
            node: proc.identity.node(),
            rails,
            failed: Vec::new(),
            usable,
            cq_pairs: [CqPairId::FIRST; MAX_RAILS],
            connection: None,
            handshake: None,
            delivering: false,
            listed: false,
        };
        let first = endpoint.first_device(&self.host);
        self.host.devices[first].buffer_users += 1;
        self.endpoints.insert(proc.peer, endpoint);
        Ok(())
    }

    /// Gives each rail that the new peers have on a device its place in a pair of completion queues.
    fn make_room(&mut self, index: usize, peers: &[Peer]) -> Result<(), Cause> {
        let mut rails = Vec::new();
        for (&peer, endpoint) in peers
            .iter()
            .filter_map(|p| Some((p, self.endpoints.get(*p)?)))
        {
            let here = |&position: &usize| endpoint.device(&self.host, position) == index;
            rails.extend(endpoint.usable.iter().filter(here).map(|at| (peer, at)));
        }
        let (device, help) = (&mut self.host.devices[index], &self.host.help);
        let placed = device.queues.add_peers(rails.len(), help)?.into_iter();
        let pairs = placed.flat_map(|(pair, count)| std::iter::repeat_n(pair, count));
        for ((peer, position), pair) in rails.into_iter().zip(pairs) {
            if let Some(endpoint) = self.endpoints.get_mut(peer) {
                endpoint.cq_pairs[position] = pair;
            }
        }
        device.ensure_buffers(help)
    }
}
