//! Memory that peers reach by put, get and atomics.

mod dropped;
mod key;
mod narrowing;
mod tickets;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

pub(crate) use dropped::Dropped;
pub use key::RegionKey;
pub(crate) use key::{Approach, Name};
pub(crate) use narrowing::Narrowing;
pub(crate) use tickets::Tickets;

use crate::process::Process;
use crate::transport::{RegionId, Volatile};
use crate::{Access, Buffer, Error, Result};

/// Memory of this node that peers may reach with its [`RegionKey`].
///
/// Peers may write it at any time, so it is never lent as a slice: copy in and out with
/// [`Region::write`] and [`Region::read`]. Dropping it revokes it.
#[derive(Debug)]
pub struct Region {
    /// Boxed, so that a region is cheap to move and to hand back with an error.
    pub(crate) key: Box<RegionKey>,
    pub(crate) exposure: Arc<Exposure>,
    /// Tells the node, if that is still there, that the region is no longer wanted.
    pub(crate) dropped: Weak<Dropped>,
    /// A forked child may not write: it shares the memory with its parent, or has a copy that no
    /// peer reaches.
    pub(crate) process: Process,
}

/// What a region and its node both hold.
#[derive(Debug)]
pub(crate) struct Exposure {
    pub(crate) memory: Buffer<Volatile>,
    pub(crate) access: Access,
    /// Whether the memory goes back to the caller when the region is revoked.
    pub(crate) is_callers: bool,
    /// Who does the atomics. The first attachment or [`Region::word`] decides, since a device's
    /// atomics and the processor's are not atomic with each other.
    pub(crate) atomics_by: OnceLock<AtomicsBy>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AtomicsBy {
    Processor,
    /// The device of the transport at this place in the node's list.
    Transport(usize),
}

impl Region {
    /// How often a wait looks at a word that peers may write without telling the node.
    pub(crate) const LOOK_INTERVAL: Duration = Duration::from_millis(1);

    /// Drops it without telling its node, which is revoking it already.
    pub(crate) fn forget(mut self) -> RegionId {
        self.dropped = Weak::new();
        self.key.region
    }

    /// The key to hand to peers.
    pub fn key(&self) -> RegionKey {
        *self.key
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.exposure.memory.len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.exposure.memory.is_empty()
    }

    /// Fills `into` from the region. Bytes that a peer is writing meanwhile may be old or new.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let len = into.len();
        self.exposure
            .memory
            .read(offset, into)
            .ok_or_else(|| self.outside(offset, len))
    }

    /// Copies `data` into the region.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.check_writable()?;
        self.exposure
            .memory
            .write(offset, data)
            .ok_or_else(|| self.outside(offset, data.len()))
    }

    /// Reads, all at once, a word on which peers do atomics.
    pub fn load(&self, offset: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        match self.exposure.memory.word(offset) {
            Some(word) => Ok(word.load(Ordering::Acquire)),
            None => {
                // Read-only memory has no atomic words.
                self.read(offset, &mut bytes)?;
                self.check_aligned(offset)?;
                Ok(u64::from_ne_bytes(bytes))
            }
        }
    }

    /// The word at `offset`, for the owner's own atomics. They are atomic with those of all peers.
    ///
    /// Call it once before you hand out the key. That keeps the region's atomics on this host's
    /// processor, where a device might otherwise do them.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceAtomics`] if it is too late for that, [`Error::OutsideRegion`],
    /// [`Error::Misaligned`] and [`Error::ReadOnly`].
    pub fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.check_writable()?;
        self.check_aligned(offset)?;
        let exposure = &self.exposure;
        let by = *exposure.atomics_by.get_or_init(|| AtomicsBy::Processor);
        if by != AtomicsBy::Processor && exposure.access.contains(Access::ATOMIC) {
            return Err(Error::DeviceAtomics);
        }
        (exposure.memory.word(offset)).ok_or_else(|| self.outside(offset, 8))
    }

    fn check_writable(&self) -> Result<()> {
        self.process.check()?;
        let is_writable = self.exposure.memory.has_writable_pages();
        is_writable.then_some(()).ok_or(Error::ReadOnly)
    }

    fn check_aligned(&self, offset: usize) -> Result<()> {
        let address = self.exposure.memory.as_ptr().addr().wrapping_add(offset);
        let offset = offset as u64;
        (address.is_multiple_of(8).then_some(())).ok_or(Error::Misaligned { offset })
    }

    fn outside(&self, offset: usize, len: usize) -> Error {
        Error::OutsideRegion {
            offset: offset as u64,
            len: len as u64,
            region_len: self.key.len,
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(dropped) = self.dropped.upgrade().filter(|_| self.process.is_current()) {
            dropped.push(self.key.region);
        }
    }
}

/// The part of a region that an operation touches, and the right it needs there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) needs: Access,
}

impl Span {
    pub(crate) fn new(offset: u64, len: usize, needs: Access) -> Self {
        let len = len as u64;
        Self { offset, len, needs }
    }

    /// The one check of every one-sided operation, on both sides and over every transport.
    pub(crate) fn check(self, region_len: u64, granted: Access) -> Result<()> {
        let Self { offset, len, needs } = self;
        if !granted.contains(needs) {
            Err(Error::AccessDenied {
                needed: needs,
                granted,
            })
        } else if offset.checked_add(len).is_none_or(|end| end > region_len) {
            Err(Error::OutsideRegion {
                offset,
                len,
                region_len,
            })
        } else if needs.contains(Access::ATOMIC) && !offset.is_multiple_of(8) {
            Err(Error::Misaligned { offset })
        } else {
            Ok(())
        }
    }
}
