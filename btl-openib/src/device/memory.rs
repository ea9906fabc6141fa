//! Registering memory. Every registration owns what it covers, or is outlived by its owner.

use std::sync::Arc;

use btl::Bytes;
use btl::transport::{Cause, Memory};

use super::Device;
use crate::counters::Counters;
use crate::error::Failure;
use crate::verbs::{Access, MemoryRegion, Piece, Remote, Verbs};

/// A protection domain, and the name of its device for errors.
pub(crate) struct Domain<V: Verbs> {
    pub(super) verbs: V,
    pub(super) pd: V::Pd,
    pub(crate) name: String,
}

impl<V: Verbs> Domain<V> {
    /// Registered memory on pages of its own.
    pub(crate) fn allocate(
        &self,
        len: usize,
        access: Access,
        purpose: &'static str,
    ) -> Result<Registered<V>, Cause> {
        let memory = Memory::private(len).map_err(|source| Failure::Allocation {
            len,
            purpose,
            source,
        })?;
        self.register(memory, access, purpose)
    }

    pub(crate) fn register(
        &self,
        memory: Memory,
        access: Access,
        purpose: &'static str,
    ) -> Result<Registered<V>, Cause> {
        // SAFETY: `Registered` drops the registration before the memory, which is never lent as a
        // slice while a peer may write it.
        let region = unsafe { self.register_raw(memory.as_ptr(), memory.len(), access, purpose)? };
        Ok(Registered { region, memory })
    }

    /// # Safety
    ///
    /// As for [`Verbs::register`].
    unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        purpose: &'static str,
    ) -> Result<V::Mr, Cause> {
        // SAFETY: passed on to the caller.
        let region = unsafe { self.verbs.register(&self.pd, start, len, access) };
        region.map_err(|error| Failure::registration(&self.name, purpose, len, error).into())
    }
}

pub(crate) struct Registered<V: Verbs> {
    pub(crate) region: V::Mr,
    memory: Memory,
}

impl<V: Verbs> Registered<V> {
    /// The start of a range that must be inside.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.memory.len());
        self.memory.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(crate) fn piece(&self, offset: usize, len: usize) -> Piece {
        Piece::new(self.at(offset, len), len as u32, self.region.local_key())
    }

    pub(crate) fn remote(&self) -> Remote {
        Remote {
            address: self.memory.as_ptr().expose_provenance() as u64,
            key: self.region.remote_key(),
        }
    }
}

/// The application's memory, registered while operations on it are in flight.
pub(crate) struct Pinned<V: Verbs> {
    pub(crate) region: V::Mr,
    _owner: Option<Bytes>,
}

impl<V: Verbs> Device<V> {
    /// Registers bytes, or shares the registration of an operation in flight on the same ones.
    ///
    /// The address is a sound key because a live entry holds the memory: it cannot have been freed
    /// and mapped again.
    pub(crate) fn pin_bytes(
        &mut self,
        bytes: &Bytes,
        peers_read: bool,
        counters: &mut Counters,
    ) -> Result<Arc<Pinned<V>>, Cause> {
        let key = (bytes.as_ptr().addr(), bytes.len(), peers_read);
        if let Some(pinned) = self.pinned.get(&key).and_then(|entry| entry.upgrade()) {
            return Ok(pinned);
        }
        let access = if peers_read {
            Access::REMOTE_READ
        } else {
            Access::NONE
        };
        let start = bytes.as_ptr().cast_mut();
        // SAFETY: `Pinned` drops the registration before its clone of the bytes, and the access
        // lets nobody write them.
        let region =
            unsafe { (self.domain).register_raw(start, bytes.len(), access, "a message")? };
        counters.registrations += 1;
        let _owner = Some(bytes.clone());
        let pinned = Arc::new(Pinned { region, _owner });
        if self.pinned.len() == self.pinned.capacity() {
            self.pinned.retain(|_, entry| entry.strong_count() > 0);
        }
        self.pinned.insert(key, Arc::downgrade(&pinned));
        Ok(pinned)
    }

    /// # Safety
    ///
    /// The landing must stay allocated until the result is dropped.
    pub(crate) unsafe fn pin_landing(&self, landing: &mut [u8]) -> Result<Arc<Pinned<V>>, Cause> {
        let (start, len) = (landing.as_mut_ptr(), landing.len());
        // SAFETY: the caller keeps it allocated, and no peer may write it.
        let region =
            unsafe { (self.domain).register_raw(start, len, Access::LOCAL_WRITE, "a message")? };
        Ok(Arc::new(Pinned {
            region,
            _owner: None,
        }))
    }
}
