//! Memory that peers reach by put, get and atomics.

mod access;
mod key;

use std::sync::atomic::Ordering;
use std::sync::mpsc::Sender;

pub use access::Access;
pub use key::{KeyError, RegionKey};

use crate::process::Process;
use crate::transport::{Memory, RegionId};
use crate::{Error, Result};

/// Memory of this node that peers may reach with its [`RegionKey`].
///
/// Peers may write it at any time, so it is never lent as a slice: copy in and out with
/// [`Region::write`] and [`Region::read`]. Dropping it revokes it.
#[derive(Debug)]
pub struct Region {
    pub(crate) key: RegionKey,
    pub(crate) memory: Memory,
    /// Tells the node that the region is no longer wanted.
    pub(crate) dropped: Sender<RegionId>,
    /// A forked child may not write: it shares the memory with its parent, or has a copy that no
    /// peer reaches.
    pub(crate) process: Process,
}

impl Region {
    /// The key to hand to peers.
    pub fn key(&self) -> RegionKey {
        self.key
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// Fills `into` from the region. Bytes that a peer is writing meanwhile may be old or new.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let len = into.len();
        self.memory
            .read(offset, into)
            .ok_or_else(|| self.outside(offset, len))
    }

    /// Copies `data` into the region.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.process.check()?;
        self.memory
            .write(offset, data)
            .ok_or_else(|| self.outside(offset, data.len()))
    }

    /// Reads, all at once, a word on which peers do atomics.
    pub fn load(&self, offset: usize) -> Result<u64> {
        match self.memory.word(offset) {
            Some(word) => Ok(word.load(Ordering::Acquire)),
            None if offset.saturating_add(8) > self.len() => Err(self.outside(offset, 8)),
            None => Err(Error::Misaligned {
                offset: offset as u64,
            }),
        }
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
        // The node may be gone already, and with it every way to the memory.
        let _ = self.dropped.send(self.key.region);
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
        } else if needs == Access::ATOMIC && !offset.is_multiple_of(8) {
            Err(Error::Misaligned { offset })
        } else {
            Ok(())
        }
    }
}
