//! Opening memory to peers, and starting work on theirs.

use btl::transport::{Atomics, Export, Import, Memory, RegionId, Ticket, Work};
use btl::{Access, Bytes, OpId, Peer};

use super::OpenIbModule;
use crate::connection::Connection;
use crate::connection::ticket::{Keys, Pins};
use crate::verbs::{self, ForkSafety, MemoryRegion, Verbs};

impl<V: Verbs> OpenIbModule<V> {
    /// A peer's connection, unless one of the devices cannot read.
    fn one_sided(&self, peer: Peer) -> Option<&Connection<V>> {
        let connection = self.endpoints.get(peer)?.connection.as_deref();
        connection.filter(|connection| connection.one_sided)
    }

    pub(super) fn offer_bytes(&mut self, peer: Peer, id: OpId, source: &Bytes) -> Option<Ticket> {
        let connection = self.endpoints.get_mut(peer)?.connection.as_mut()?;
        let pins = Pins::of_bytes(&mut self.host, connection.devices(), source, true)?;
        let ticket = Keys::new(source.as_ptr(), pins.remote_keys()).to_ticket();
        connection.offers.insert(id, pins);
        ticket
    }

    pub(super) fn export_region(
        &mut self,
        peer: Peer,
        region: RegionId,
        memory: &Memory,
        access: Access,
    ) -> Option<Export> {
        let connection = self.one_sided(peer)?;
        let survives_fork = memory.has_own_pages() || self.host.fork_safety == ForkSafety::Native;
        if memory.is_empty() || !survives_fork {
            return None;
        }
        let atomics = match connection.peer_has_atomics {
            true => self.atomics(),
            false => Atomics::None,
        };
        let devices: Vec<_> = connection.devices().collect();
        let rights = rights(access, self.atomics() != Atomics::None);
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
        let ticket = Keys::new(memory.as_ptr(), keys.into_iter()).to_ticket()?;
        Some(Export::new(ticket, atomics))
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

    pub(super) fn import_region(&self, peer: Peer, ticket: &Ticket) -> Import {
        match self.one_sided(peer).and(Keys::from_ticket(ticket, 0)) {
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
        let endpoint = self.endpoints.get_mut(peer);
        let connection = endpoint.and_then(|endpoint| endpoint.connection.as_mut());
        let connection = connection.filter(|connection| connection.one_sided);
        let (Some(connection), Some(keys)) = (connection, Keys::from_ticket(ticket, offset)) else {
            return Err(work);
        };
        // On a connection that has just failed it stays queued, and ends in `del_procs`.
        connection.queue_transfer(id, keys, work);
        self.with_connection(peer, Connection::start_transfers);
        Ok(())
    }
}

fn rights(access: Access, atomics: bool) -> verbs::Access {
    use verbs::Access as Right;
    // Even for reading: without it, a driver may pin a page that the next store replaces by a copy.
    let mut rights = Right::LOCAL_WRITE;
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
