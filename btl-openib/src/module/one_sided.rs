//! Exporting memory to peers, and starting puts, gets and atomics on theirs.

use btl::transport::{Atomics, Export, Import, RegionId, Ticket, Volatile, Work};
use btl::{Access, Buffer, OpId, Peer};

use super::OpenIbModule;
use crate::connection::Connection;
use crate::connection::ticket::{self, Keys, Offer, Pins};
use crate::verbs::{self, ForkSafety, MemoryRegion, RemoteKey, Verbs};

impl<V: Verbs> OpenIbModule<V> {
    /// A peer's connection, unless one of the devices cannot read.
    fn one_sided(&self, peer: Peer) -> Option<&Connection<V>> {
        let connection = self.endpoints.get(peer)?.connection.as_deref();
        connection.filter(|connection| connection.one_sided)
    }

    pub(super) fn offer_bytes(
        &mut self,
        peer: Peer,
        id: OpId,
        mut source: Buffer,
    ) -> Option<Ticket> {
        let endpoint = self.endpoints.get_mut(peer)?;
        let connection = endpoint.connection.as_mut()?;
        let (host, rails) = (&mut self.host, connection.domains());
        let pins = match source.registered().filter(|_| !endpoint.node.is_client()) {
            Some(whole) => Pins::of_registered(host, rails, whole),
            None => Pins::of_bytes(host, rails, &mut source, true),
        }?;
        let ticket = Keys::new(source.as_ptr(), pins.remote_keys()).to_ticket();
        connection.offers.insert(
            id,
            Offer {
                _pins: pins,
                _source: source,
            },
        );
        ticket
    }

    pub(super) fn export_region(
        &mut self,
        peer: Peer,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Export> {
        let connection = self.one_sided(peer)?;
        let atomics = match connection.peer_has_atomics {
            true => self.atomics(),
            false => Atomics::None,
        };
        let (positions, devices): (Vec<_>, _) = connection.devices().unzip();
        let keys = match self.endpoints.get(peer)?.node.is_client() {
            true => self.register_for_client(peer, region, memory, access)?,
            false => self.register_region(region, memory, access, devices)?,
        };
        let ticket = Keys::new(memory.as_ptr(), positions.into_iter().zip(keys)).to_ticket()?;
        Some(Export::new(ticket, atomics))
    }

    pub(super) fn publish_region(
        &mut self,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Ticket> {
        // Nothing is pinned for a job that has no peer on the fabric.
        self.endpoints.iter().find(|(_, it)| it.node.is_member())?;
        let devices = self
            .host
            .ports
            .iter()
            .map(|rail| rail.port.device)
            .collect();
        // The owner's processor does a published region's atomics.
        let access = [Access::READ, Access::WRITE]
            .into_iter()
            .filter(|&it| access.contains(it))
            .reduce(|a, b| a | b)?;
        let keys = self.register_region(region, memory, access, devices)?;
        ticket::published(memory.as_ptr(), &keys)
    }

    /// The region's key on each of `devices`, which registers it unless it has before.
    fn register_region(
        &mut self,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
        devices: Vec<usize>,
    ) -> Option<Vec<RemoteKey>> {
        let rights = self.rights_if_safe(memory, access)?;
        let registrations = self.regions.entry(region).or_default();
        registrations.resize_with(self.host.devices.len(), || None);
        let mut keys = Vec::new();
        for device in devices {
            if registrations[device].is_none() {
                let domain = &self.host.devices[device].domain;
                let registered = domain.register(memory.clone(), rights, "a region");
                registrations[device] = self.host.or_warn(registered);
                self.host.counters.registrations += 1;
            }
            keys.push(registrations[device].as_ref()?.region.remote_key());
        }
        Some(keys)
    }

    /// The region's key on each rail of a service's client, in that client's own domain.
    fn register_for_client(
        &mut self,
        peer: Peer,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Vec<RemoteKey>> {
        let rights = self.rights_if_safe(memory, access)?;
        let connection = self.endpoints.get_mut(peer)?.connection.as_mut()?;
        let mut keys = Vec::new();
        for isolation in connection.isolations() {
            if !isolation.regions.contains_key(&region) {
                let registered = isolation
                    .domain
                    .register(memory.clone(), rights, "a region");
                self.host.counters.registrations += 1;
                (isolation.regions).insert(region, self.host.or_warn(registered)?);
                self.client_regions.entry(region).or_default().insert(peer);
            }
            keys.push(isolation.regions[&region].region.remote_key());
        }
        Some(keys)
    }

    pub(super) fn unexport_region(&mut self, region: RegionId) {
        self.regions.remove(&region);
        for peer in self.client_regions.remove(&region).unwrap_or_default() {
            let endpoint = self.endpoints.get_mut(peer);
            let connections = endpoint.and_then(|it| it.connection.as_mut()).into_iter();
            for isolation in connections.flat_map(|it| it.isolations()) {
                isolation.regions.remove(&region);
            }
        }
    }

    /// `None` if a forked child would lose memory beside the region's.
    fn rights_if_safe(&self, memory: &Buffer<Volatile>, access: Access) -> Option<verbs::Access> {
        let survives_fork = memory.has_own_pages() || self.host.fork_safety == ForkSafety::Native;
        survives_fork.then(|| rights(memory, access, self.atomics() != Atomics::None))
    }

    /// Peers may come through different devices, whose atomics are not atomic with each other.
    fn atomics(&self) -> Atomics {
        let devices = &self.host.devices;
        match devices.iter().map(|device| device.limits.atomics).min() {
            Some(verbs::Atomics::Global) => Atomics::Processor,
            Some(verbs::Atomics::Device) if devices.len() == 1 => Atomics::Transport,
            _ => Atomics::None,
        }
    }

    /// The address and keys `offset` bytes into the memory that the peer's ticket describes.
    fn keys(&self, peer: Peer, ticket: &Ticket, offset: u64) -> Option<Keys> {
        self.one_sided(peer)?;
        let endpoint = self.endpoints.get(peer)?;
        // A published region is in the device's domain, which a client's requests do not reach.
        (endpoint.node.is_member() || !ticket::is_published(ticket)).then_some(())?;
        let ports = endpoint.rails.iter();
        Keys::from_ticket(ticket, offset, ports.map(|pair| pair.remote()))
    }

    pub(super) fn import_region(&self, peer: Peer, ticket: &Ticket) -> Import {
        match self.keys(peer, ticket, 0) {
            Some(_) => Import::Native,
            None => Import::Frames,
        }
    }

    pub(super) fn start_work(
        &mut self,
        peer: Peer,
        id: OpId,
        ticket: &Ticket,
        offset: u64,
        work: Work,
    ) -> Result<(), Work> {
        let keys = self.keys(peer, ticket, offset);
        let endpoint = self.endpoints.get_mut(peer);
        let connection = endpoint.and_then(|endpoint| endpoint.connection.as_mut());
        let (Some(connection), Some(keys)) = (connection, keys) else {
            return Err(work);
        };
        // On a connection that has just failed it stays queued, and ends in `del_procs`.
        connection.queue_transfer(id, keys, work);
        self.with_connection(peer, Connection::start_transfers);
        Ok(())
    }
}

fn rights(memory: &Buffer<Volatile>, access: Access, atomics: bool) -> verbs::Access {
    use verbs::Access as Right;
    // Even for reading: without it, a driver may pin a page that the next store replaces by a copy.
    let mut rights = match memory.has_writable_pages() {
        true => Right::LOCAL_WRITE,
        false => Right::NONE,
    };
    if access.contains(Access::READ) {
        rights = rights | Right::REMOTE_READ;
    }
    if access.contains(Access::WRITE) {
        rights = rights | Right::REMOTE_WRITE;
    }
    if access.contains(Access::ATOMIC) && atomics {
        rights = rights | Right::REMOTE_ATOMIC;
    }
    rights
}
