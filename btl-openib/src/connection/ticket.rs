//! Memory registered for each rail of a connection, and how a peer is told of it.

use std::sync::Arc;

use btl::Bytes;
use btl::transport::Ticket;
use btl::transport::wire::Reader;

use super::MAX_RAILS;
use crate::device::Pinned;
use crate::host::Host;
use crate::verbs::{ForkSafety, LocalKey, MemoryRegion, Remote, RemoteKey, Verbs};

/// An address in the peer, and its key on each rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Keys {
    address: u64,
    keys: [RemoteKey; MAX_RAILS],
}

impl Keys {
    pub(crate) fn new(start: *const u8, by_rail: impl Iterator<Item = RemoteKey>) -> Self {
        let mut keys = [RemoteKey::default(); MAX_RAILS];
        keys.iter_mut().zip(by_rail).for_each(|(k, key)| *k = key);
        let address = start.expose_provenance() as u64;
        Self { address, keys }
    }

    pub(crate) fn to_ticket(self) -> Option<Ticket> {
        let mut bytes = [0; 8 + 4 * MAX_RAILS];
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        for (field, key) in bytes[8..].chunks_mut(4).zip(self.keys) {
            field.copy_from_slice(&key.0.to_le_bytes());
        }
        Ticket::new(&bytes)
    }

    /// The place `offset` bytes into what the ticket stands for.
    pub(crate) fn from_ticket(ticket: &Ticket, offset: u64) -> Option<Self> {
        let mut from = Reader::new(ticket);
        let address = from.u64().ok()?.checked_add(offset)?;
        let mut keys = [RemoteKey::default(); MAX_RAILS];
        for key in &mut keys {
            *key = RemoteKey(from.u32().ok()?);
        }
        Some(Self { address, keys })
    }

    pub(super) fn at(&self, rail: usize, offset: usize) -> Remote {
        Remote {
            address: self.address.wrapping_add(offset as u64),
            key: self.keys[rail],
        }
    }
}

/// The application's memory, registered with the device of each rail.
pub(crate) struct Pins<V: Verbs>([Option<Arc<Pinned<V>>>; MAX_RAILS]);

impl<V: Verbs> Pins<V> {
    /// `None` if the bytes cannot be registered and must be copied.
    pub(crate) fn of_bytes(
        host: &mut Host<V>,
        devices: impl Iterator<Item = usize>,
        bytes: &Bytes,
        peers_read: bool,
    ) -> Option<Self> {
        Self::collect(host, devices, |host, device| {
            let pinned = host.devices[device].pin_bytes(bytes, peers_read, &mut host.counters);
            host.or_warn(pinned)
        })
    }

    /// # Safety
    ///
    /// The landing must stay allocated until the result is dropped.
    pub(super) unsafe fn of_landing(
        host: &mut Host<V>,
        devices: impl Iterator<Item = usize>,
        landing: &mut [u8],
    ) -> Option<Self> {
        Self::collect(host, devices, |host, device| {
            host.counters.registrations += 1;
            // SAFETY: passed on to the caller.
            let pinned = unsafe { host.devices[device].pin_landing(landing) };
            host.or_warn(pinned)
        })
    }

    fn collect(
        host: &mut Host<V>,
        devices: impl Iterator<Item = usize>,
        mut pin: impl FnMut(&mut Host<V>, usize) -> Option<Arc<Pinned<V>>>,
    ) -> Option<Self> {
        // On older kernels a child would lose whatever else is on these pages.
        if host.fork_safety != ForkSafety::Native {
            return None;
        }
        let mut pins = [const { None }; MAX_RAILS];
        for (slot, device) in pins.iter_mut().zip(devices) {
            *slot = Some(pin(host, device)?);
        }
        Some(Self(pins))
    }

    pub(super) fn local_key(&self, rail: usize) -> LocalKey {
        let pinned = self.0[rail].as_ref();
        pinned.map_or_else(LocalKey::default, |pinned| pinned.region.local_key())
    }

    pub(crate) fn remote_keys(&self) -> impl Iterator<Item = RemoteKey> {
        self.0.iter().flatten().map(|pin| pin.region.remote_key())
    }
}
