//! Memory registered for each rail of a connection, and how a peer is told of it.

use std::sync::Arc;

use btl::Buffer;
use btl::transport::wire::Reader;
use btl::transport::{Allocation, Ticket};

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
    pub(crate) fn new(start: *const u8, by_rail: impl Iterator<Item = (usize, RemoteKey)>) -> Self {
        let mut keys = [RemoteKey::default(); MAX_RAILS];
        by_rail.for_each(|(position, key)| keys[position] = key);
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
    /// `ports` are the peer's numbers for the far end of each rail.
    pub(crate) fn from_ticket(
        ticket: &Ticket,
        offset: u64,
        ports: impl Iterator<Item = usize>,
    ) -> Option<Self> {
        let mut from = Reader::new(ticket);
        let address = from.u64().ok()?.checked_add(offset)?;
        let mut keys = [RemoteKey::default(); MAX_RAILS];
        let is_published = ticket.len() % 2 == 1;
        for ((rail, key), port) in keys.iter_mut().enumerate().zip(ports) {
            let place = if is_published { port } else { rail };
            *key = RemoteKey(Reader::new(from.rest().get(4 * place..)?).u32().ok()?);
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

/// The ticket of a published region. Its owner cannot know which rails a peer has to it, so there is
/// a key for each of the owner's ports.
pub(crate) fn published(start: *const u8, by_port: &[RemoteKey]) -> Option<Ticket> {
    let mut bytes = (start.expose_provenance() as u64).to_le_bytes().to_vec();
    bytes.extend(by_port.iter().flat_map(|key| key.0.to_le_bytes()));
    // No other ticket has an odd length.
    bytes.push(0);
    Ticket::new(&bytes)
}

/// An offered message. Its registration goes before its memory.
pub(crate) struct Offer<V: Verbs> {
    pub(crate) _pins: Pins<V>,
    pub(crate) _source: Buffer,
}

/// The application's memory, registered with the device of each rail.
pub(crate) struct Pins<V: Verbs>([Option<Arc<Pinned<V>>>; MAX_RAILS]);

impl<V: Verbs> Pins<V> {
    /// Like [`Pins::of_bytes`] for a piece of a registered buffer.
    pub(crate) fn of_registered(
        host: &mut Host<V>,
        devices: impl Iterator<Item = (usize, usize)>,
        whole: &Allocation,
    ) -> Option<Self> {
        Self::collect(host, devices, whole.has_own_pages(), |host, device| {
            // SAFETY: an offer and a transfer each drop their pins before their piece.
            let pinned = unsafe { host.devices[device].pin_registered(whole, &mut host.counters) };
            host.or_warn(pinned)?
        })
    }

    /// `None` if the bytes cannot be registered and must be copied.
    pub(crate) fn of_bytes(
        host: &mut Host<V>,
        devices: impl Iterator<Item = (usize, usize)>,
        bytes: &mut Buffer,
        peers_read: bool,
    ) -> Option<Self> {
        Self::collect(host, devices, false, |host, device| {
            let pinned = host.devices[device].pin_bytes(bytes, peers_read, &mut host.counters);
            host.or_warn(pinned)
        })
    }

    /// # Safety
    ///
    /// The landing must stay allocated until the result is dropped.
    pub(super) unsafe fn of_landing(
        host: &mut Host<V>,
        devices: impl Iterator<Item = (usize, usize)>,
        landing: &mut [u8],
    ) -> Option<Self> {
        Self::collect(host, devices, false, |host, device| {
            host.counters.registrations += 1;
            // SAFETY: passed on to the caller.
            let pinned = unsafe { host.devices[device].pin_landing(landing) };
            host.or_warn(pinned)
        })
    }

    fn collect(
        host: &mut Host<V>,
        devices: impl Iterator<Item = (usize, usize)>,
        has_own_pages: bool,
        mut pin: impl FnMut(&mut Host<V>, usize) -> Option<Arc<Pinned<V>>>,
    ) -> Option<Self> {
        // On older kernels a child would lose whatever else is on these pages.
        if host.fork_safety != ForkSafety::Native && !has_own_pages {
            return None;
        }
        let mut pins = [const { None }; MAX_RAILS];
        for (position, device) in devices {
            pins[position] = Some(pin(host, device)?);
        }
        Some(Self(pins))
    }

    pub(super) fn local_key(&self, rail: usize) -> LocalKey {
        let pinned = self.0[rail].as_ref();
        pinned.map_or_else(LocalKey::default, |pinned| pinned.region.local_key())
    }

    pub(crate) fn remote_keys(&self) -> impl Iterator<Item = (usize, RemoteKey)> {
        let pins = self.0.iter().enumerate();
        pins.filter_map(|(position, pin)| Some((position, pin.as_ref()?.region.remote_key())))
    }
}
