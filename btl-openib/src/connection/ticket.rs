//! Memory registered for each rail of a connection, and how a peer is told of it.

use std::sync::Arc;

use btl::Buffer;
use btl::transport::{Allocation, Ticket};
use bytes::Buf;

use crate::device::{Domain, Pinned};
use crate::host::Host;
use crate::protocol::MAX_RAILS;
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

    /// The address and keys `offset` bytes into the memory that the ticket describes.
    /// `ports` are the peer's numbers for the far end of each rail.
    pub(crate) fn from_ticket(
        ticket: &Ticket,
        offset: u64,
        ports: impl Iterator<Item = usize>,
    ) -> Option<Self> {
        let mut from = &ticket[..];
        let address = from.try_get_u64_le().ok()?.checked_add(offset)?;
        let mut keys = [RemoteKey::default(); MAX_RAILS];
        let is_published = is_published(ticket);
        for ((rail, key), port) in keys.iter_mut().enumerate().zip(ports) {
            let place = if is_published { port } else { rail };
            *key = RemoteKey(from.get(4 * place..)?.try_get_u32_le().ok()?);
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
    // An odd length marks the ticket as that of a published region.
    bytes.push(0);
    Ticket::new(&bytes)
}

pub(crate) fn is_published(ticket: &Ticket) -> bool {
    ticket.len() % 2 == 1
}

/// An offered message. Its registration goes before its memory.
pub(crate) struct Offer<V: Verbs> {
    pub(crate) _pins: Pins<V>,
    pub(crate) _source: Buffer,
}

/// The application's memory, registered with the device of each rail.
pub(crate) struct Pins<V: Verbs>([Option<Arc<Pinned<V>>>; MAX_RAILS]);

/// Where memory is registered for one rail.
pub(crate) struct RailDomain<'a, V: Verbs> {
    pub(super) position: usize,
    pub(super) device: usize,
    /// `None` for the device's, which all but a service's clients share.
    pub(super) own: Option<&'a Domain<V>>,
}

impl<V: Verbs> Pins<V> {
    /// Like [`Pins::of_bytes`] for a piece of a registered buffer. Its key outlasts the operation
    /// and covers the other pieces, so it is not for a service's client.
    pub(crate) fn of_registered<'a>(
        host: &mut Host<V>,
        rails: impl Iterator<Item = RailDomain<'a, V>>,
        whole: &Allocation,
    ) -> Option<Self> {
        Self::collect(host, rails, whole.has_own_pages(), |host, rail| {
            let device = &mut host.devices[rail.device];
            // SAFETY: an offer and a transfer each drop their pins before their piece.
            let pinned = unsafe { device.pin_registered(whole, &mut host.counters) };
            host.or_warn(pinned)?
        })
    }

    /// `None` if the bytes cannot be registered and must be copied.
    pub(crate) fn of_bytes<'a>(
        host: &mut Host<V>,
        rails: impl Iterator<Item = RailDomain<'a, V>>,
        bytes: &mut Buffer,
        peers_read: bool,
    ) -> Option<Self> {
        let has_own_pages = bytes.registered().is_some_and(Allocation::has_own_pages);
        Self::collect(host, rails, has_own_pages, |host, rail| {
            let pinned = match rail.own {
                Some(own) => own.pin_bytes(bytes, peers_read, &mut host.counters),
                None => host.devices[rail.device].pin_bytes(bytes, peers_read, &mut host.counters),
            };
            host.or_warn(pinned)
        })
    }

    /// # Safety
    ///
    /// The landing must stay allocated until the result is dropped.
    pub(super) unsafe fn of_landing<'a>(
        host: &mut Host<V>,
        rails: impl Iterator<Item = RailDomain<'a, V>>,
        landing: &mut [u8],
    ) -> Option<Self> {
        Self::collect(host, rails, false, |host, rail| {
            host.counters.registrations += 1;
            let domain = rail.own.unwrap_or(&host.devices[rail.device].domain);
            // SAFETY: passed on to the caller.
            let pinned = unsafe { domain.pin_landing(landing) };
            host.or_warn(pinned)
        })
    }

    fn collect<'a>(
        host: &mut Host<V>,
        rails: impl Iterator<Item = RailDomain<'a, V>>,
        has_own_pages: bool,
        mut pin: impl FnMut(&mut Host<V>, &RailDomain<'a, V>) -> Option<Arc<Pinned<V>>>,
    ) -> Option<Self> {
        // On older kernels a child would lose whatever else is on these pages.
        if host.fork_safety != ForkSafety::Native && !has_own_pages {
            return None;
        }
        let mut pins = [const { None }; MAX_RAILS];
        for rail in rails {
            pins[rail.position] = Some(pin(host, &rail)?);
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
