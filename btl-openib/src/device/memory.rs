//! Registering memory. Every registration owns what it covers, or is outlived by its owner.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use btl::Buffer;
use btl::transport::{Allocation, Cause, Volatile};
use rustix::param::page_size;

use super::Device;
use crate::counters::Counters;
use crate::error::Failure;
use crate::verbs::{self, Access, Call, MemoryRegion, Piece, Remote, Verbs};

/// A protection domain, and the name of its device for errors.
pub(crate) struct Domain<V: Verbs> {
    pub(super) verbs: V,
    pub(super) pd: V::Pd,
    pub(crate) name: String,
    /// The locked memory that only the transport's own buffers may use up.
    pub(super) headroom: u64,
}

impl<V: Verbs> Domain<V> {
    /// Another domain of the same device.
    pub(crate) fn sibling(&self, context: &V::Context) -> Result<Self, Cause> {
        Ok(Self {
            verbs: self.verbs.clone(),
            pd: self.verbs.alloc_pd(context)?,
            name: self.name.clone(),
            headroom: self.headroom,
        })
    }

    /// The byte that peers read to flush their writes, and the one where this node's reads land.
    /// They are kept in `made`.
    pub(crate) fn flush_bytes(
        &self,
        made: &mut Option<Registered<V>>,
    ) -> Result<(Remote, Piece), Cause> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ;
        let bytes = match made {
            Some(bytes) => bytes,
            none => none.insert(self.allocate(2, access, "flushing writes")?),
        };
        Ok((bytes.remote(), bytes.piece(1, 1)))
    }

    /// Registers bytes for one operation.
    pub(crate) fn pin_bytes(
        &self,
        bytes: &mut Buffer,
        peers_read: bool,
        counters: &mut Counters,
    ) -> Result<Arc<Pinned<V>>, Cause> {
        let access = if peers_read {
            Access::RELAXED | Access::REMOTE_READ
        } else {
            Access::RELAXED
        };
        let start = bytes.as_ptr().cast_mut();
        // SAFETY: `Pinned` drops the registration before its share of the bytes, and the access
        // lets nobody write them.
        let region = unsafe { self.register_raw(start, bytes.len(), access, "a message")? };
        counters.registrations += 1;
        let _owner = Some(bytes.share());
        Ok(Arc::new(Pinned { region, _owner }))
    }

    /// # Safety
    ///
    /// The landing must stay allocated until the result is dropped.
    pub(crate) unsafe fn pin_landing(&self, landing: &mut [u8]) -> Result<Arc<Pinned<V>>, Cause> {
        let (start, len) = (landing.as_mut_ptr(), landing.len());
        let access = Access::RELAXED | Access::LOCAL_WRITE;
        // SAFETY: the caller keeps it allocated, and no peer may write it.
        let region = unsafe { self.register_raw(start, len, access, "a message")? };
        Ok(Arc::new(Pinned {
            region,
            _owner: None,
        }))
    }

    /// Registered memory on pages of its own.
    pub(crate) fn allocate(
        &self,
        len: usize,
        access: Access,
        purpose: &'static str,
    ) -> Result<Registered<V>, Cause> {
        self.register_next(&mut Pages::map([len], purpose)?, len, access, purpose)
    }

    /// Registers the next `len` bytes of `pages`, which must have them.
    pub(crate) fn register_next(
        &self,
        pages: &mut Pages,
        len: usize,
        access: Access,
        purpose: &'static str,
    ) -> Result<Registered<V>, Cause> {
        let (memory, offset) = (pages.memory.clone(), pages.used);
        pages.used += len.next_multiple_of(page_size());
        assert!(pages.used <= memory.len());
        let start = memory.as_ptr().wrapping_add(offset);
        // SAFETY: the range is inside the memory. `Registered` drops the registration before the
        // memory, which is never lent as a slice while a peer may write it.
        let region = unsafe { self.verbs.register(&self.pd, start, len, access) };
        Ok(Registered {
            region: region
                .map_err(|error| Failure::registration(&self.name, purpose, len, error))?,
            memory,
            range: offset..offset + len,
        })
    }

    /// The bytes that can still be pinned, if there is a limit.
    pub(super) fn lockable(&self) -> Option<u64> {
        self.verbs.lockable(&self.pd)
    }

    /// Whether the user has been told that the locked-memory limit is tight.
    pub(crate) fn is_fitted(&self) -> bool {
        self.headroom > 0
    }

    pub(crate) fn register(
        &self,
        memory: Buffer<Volatile>,
        access: Access,
        purpose: &'static str,
    ) -> Result<Registered<V>, Cause> {
        // SAFETY: `Registered` drops the registration before the memory, which is never lent as a
        // slice while a peer may write it.
        let region = unsafe { self.register_raw(memory.as_ptr(), memory.len(), access, purpose)? };
        let range = 0..memory.len();
        Ok(Registered {
            region,
            memory,
            range,
        })
    }

    /// Registers memory for which a copy is the fallback, and so leaves the headroom unused.
    ///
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
        let is_short = |lockable| lockable < len as u64 + self.headroom;
        let region = match self.is_fitted() && self.lockable().is_some_and(is_short) {
            true => Err(verbs::Error::new(Call::RegMr, libc::ENOMEM)),
            // SAFETY: passed on to the caller.
            false => unsafe { self.verbs.register(&self.pd, start, len, access) },
        };
        region.map_err(|error| Failure::registration(&self.name, purpose, len, error).into())
    }
}

/// One mapping for several registrations, each on pages of its own. A process may have only so many
/// mappings, and so a connection takes just one.
pub(crate) struct Pages {
    memory: Buffer<Volatile>,
    used: usize,
}

impl Pages {
    /// Room for registrations of at most these lengths. Pages that none covers cost nothing.
    pub(crate) fn map(
        lengths: impl IntoIterator<Item = usize>,
        purpose: &'static str,
    ) -> Result<Self, Failure> {
        let lengths = lengths.into_iter();
        let len = lengths.map(|it| it.next_multiple_of(page_size())).sum();
        let memory = Buffer::private(len).map_err(|source| Failure::Allocation {
            len,
            purpose,
            source,
        })?;
        Ok(Self { memory, used: 0 })
    }
}

pub(crate) struct Registered<V: Verbs> {
    pub(crate) region: V::Mr,
    memory: Buffer<Volatile>,
    range: Range<usize>,
}

impl<V: Verbs> Registered<V> {
    /// The start of a range that must be inside.
    #[inline]
    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        let offset = self.range.start + offset;
        assert!(offset + len <= self.range.end);
        self.memory.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(crate) fn piece(&self, offset: usize, len: usize) -> Piece {
        Piece::new(self.at(offset, len), len as u32, self.region.local_key())
    }

    pub(crate) fn remote(&self) -> Remote {
        Remote {
            address: self.at(0, 0).expose_provenance() as u64,
            key: self.region.remote_key(),
        }
    }
}

/// The application's memory, registered for the operations in flight on it or for as long as it
/// lives.
pub(crate) struct Pinned<V: Verbs> {
    pub(crate) region: V::Mr,
    _owner: Option<Buffer>,
}

/// A device's registrations of registered buffers, by their ids. `None` if it has refused one.
///
/// A buffer takes its own out before it is freed, on whichever thread that happens.
pub(crate) type PinnedBuffers<V> = Arc<Mutex<HashMap<u64, Option<Arc<Pinned<V>>>>>>;

impl<V: Verbs> Device<V> {
    /// The registration of a whole registered buffer, which is made on first use. Only the first
    /// attempt gives an error.
    ///
    /// # Safety
    ///
    /// The result must be dropped before the last piece of the buffer is.
    pub(crate) unsafe fn pin_registered(
        &mut self,
        whole: &Allocation,
        counters: &mut Counters,
    ) -> Result<Option<Arc<Pinned<V>>>, Cause> {
        let mut table = self.buffers.lock().unwrap_or_else(PoisonError::into_inner);
        let (id, bytes) = (whole.id(), whole.bytes());
        if let Some(pinned) = table.get(&id) {
            return Ok(pinned.clone());
        }
        let access = match whole.is_writable() {
            true => Access::RELAXED | Access::REMOTE_READ | Access::LOCAL_WRITE,
            false => Access::RELAXED | Access::REMOTE_READ,
        };
        let (start, purpose) = (bytes.cast().as_ptr(), "a registered buffer");
        // SAFETY: the table's reference goes before the memory does, as arranged below, and the
        // caller's as promised. No peer may write.
        let region = unsafe { (self.domain).register_raw(start, bytes.len(), access, purpose) };
        counters.registrations += 1;
        let pinned = region.map(|region| {
            Arc::new(Pinned {
                region,
                _owner: None,
            })
        });
        table.insert(id, pinned.as_ref().ok().cloned());
        whole.on_release(&self.buffers, move |table| {
            table
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .remove(&id);
        });
        pinned.map(Some)
    }

    /// Registers bytes, or shares the registration of an operation in flight on the same ones.
    ///
    /// The address is a sound key because a live entry holds the memory: it cannot have been freed
    /// and mapped again.
    pub(crate) fn pin_bytes(
        &mut self,
        bytes: &mut Buffer,
        peers_read: bool,
        counters: &mut Counters,
    ) -> Result<Arc<Pinned<V>>, Cause> {
        let key = (bytes.as_ptr().addr(), bytes.len(), peers_read);
        if let Some(pinned) = self.pinned.get(&key).and_then(|entry| entry.upgrade()) {
            return Ok(pinned);
        }
        let pinned = self.domain.pin_bytes(bytes, peers_read, counters)?;
        // Another operation that shared it could outlast the borrow.
        if bytes.is_borrowed() {
            return Ok(pinned);
        }
        if self.pinned.len() == self.pinned.capacity() {
            self.pinned.retain(|_, entry| entry.strong_count() > 0);
        }
        self.pinned.insert(key, Arc::downgrade(&pinned));
        Ok(pinned)
    }
}

/// Ends every registration now, even if another thread is dropping a buffer and so holds the table.
/// That thread must not free its memory while this one is still deregistering it.
impl<V: Verbs> Drop for Device<V> {
    fn drop(&mut self) {
        self.buffers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clear();
    }
}
