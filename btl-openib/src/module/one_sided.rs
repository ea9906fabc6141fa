//! Opening memory to peers, and starting work on theirs.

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
        let connection = self.endpoints.get_mut(peer)?.connection.as_mut()?;
        let (host, devices) = (&mut self.host, connection.devices());
        let pins = match source.registered() {
            Some(whole) => Pins::of_registered(host, devices, whole),
            None => Pins::of_bytes(host, devices, &mut source, true),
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
        let keys = self.register_region(region, memory, access, devices)?;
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
        (!self.endpoints.is_empty()).then_some(())?;
        let devices = self
            .host
            .rails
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
        let survives_fork = memory.has_own_pages() || self.host.fork_safety == ForkSafety::Native;
        survives_fork.then_some(())?;
        let rights = rights(memory, access, self.atomics() != Atomics::None);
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

    /// Peers may come through different devices, whose atomics know nothing of each other.
    fn atomics(&self) -> Atomics {
        let devices = &self.host.devices;
        match devices.iter().map(|device| device.limits.atomics).min() {
            Some(verbs::Atomics::Global) => Atomics::Processor,
            Some(verbs::Atomics::Device) if devices.len() == 1 => Atomics::Transport,
            _ => Atomics::None,
        }
    }

    /// The place `offset` bytes into what the peer's ticket stands for.
    fn keys(&self, peer: Peer, ticket: &Ticket, offset: u64) -> Option<Keys> {
        self.one_sided(peer)?;
        let ports = self.endpoints.get(peer)?.rails.iter();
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
