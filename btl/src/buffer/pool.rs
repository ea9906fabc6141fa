//! The staging pool: one bounded stretch of memory that serves all of a node's peers.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Buffer, Volatile};
use crate::Peer;
use crate::peer_map::PeerMap;

/// Blocks start on cache lines, so that transfers into neighbours do not slow each other.
const GRAIN: usize = 64;

/// No peer holds more than this fraction of the pool, so a stalled one leaves the rest usable.
const SHARES: usize = 4;

/// A node's staging memory. Clones share it.
///
/// Blocks come back in any order, and their space is merged and reused at once. Nobody waits for the
/// pool, since the peers that hold it may be stalled: whoever finds no room uses other memory.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    memory: Buffer<Volatile>,
    free_list: Mutex<FreeList>,
}

#[derive(Debug, Default)]
struct FreeList {
    /// Start and length of each free stretch. No two touch.
    free: BTreeMap<usize, usize>,
    /// The bytes that each peer with a block holds.
    held: PeerMap<usize>,
    stalls: u64,
}

/// A snapshot of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// The size of the pool in bytes.
    pub capacity: usize,
    /// The bytes in no block.
    pub free: usize,
    /// How often a peer that was within its share has found no room.
    pub stalls: u64,
}

impl Pool {
    /// A pool of about `capacity` bytes. Pages cost memory only once they are used.
    pub(crate) fn new(capacity: usize) -> std::io::Result<Self> {
        let capacity = capacity.max(1).next_multiple_of(GRAIN * SHARES);
        let free_list = FreeList {
            free: BTreeMap::from([(0, capacity)]),
            ..FreeList::default()
        };
        Ok(Self(Arc::new(Shared {
            memory: Buffer::for_lending(capacity)?,
            free_list: Mutex::new(free_list),
        })))
    }

    /// The whole pool, for registering with a device. Touch it only inside your own blocks.
    pub fn memory(&self) -> &Buffer<Volatile> {
        &self.0.memory
    }

    /// The most that one peer can hold, and so the largest block.
    pub fn share(&self) -> usize {
        self.0.memory.len() / SHARES
    }

    /// A block of `len` bytes for a transfer with `peer`, if the pool and the peer's share of it
    /// have room. It starts with whatever its last user left, and is free again when dropped.
    pub fn take(&self, peer: Peer, len: usize) -> Option<Buffer> {
        let mut free_list = self.0.free_list.lock();
        let held = free_list.held.get(peer).copied().unwrap_or(0);
        (len.max(1) <= self.share() - held).then_some(())?;
        let start = free_list.allocate(peer, block_size(len));
        free_list.stalls += u64::from(start.is_none());
        let lease = Lease {
            pool: Arc::clone(&self.0),
            peer,
            start: start?,
            len,
        };
        // SAFETY: the free list gave this range of the pool to the lease alone, the lease keeps the
        // pool mapped, and mapped pages are initialised and never at address 0.
        Some(unsafe {
            let start = NonNull::new_unchecked(self.0.memory.as_ptr().add(lease.start));
            Buffer::of_block(start, len, lease)
        })
    }

    /// How full the pool is, and how often it was too full.
    pub(crate) fn usage(&self) -> PoolUsage {
        let free_list = self.0.free_list.lock();
        PoolUsage {
            capacity: self.0.memory.len(),
            free: free_list.free.values().sum(),
            stalls: free_list.stalls,
        }
    }
}

fn block_size(len: usize) -> usize {
    len.max(1).next_multiple_of(GRAIN)
}

impl FreeList {
    /// First fit, which keeps reusing the same few pages while the pool is nearly idle.
    fn allocate(&mut self, peer: Peer, size: usize) -> Option<usize> {
        let (&start, &room) = self.free.iter().find(|&(_, &room)| room >= size)?;
        self.free.remove(&start);
        if room > size {
            self.free.insert(start + size, room - size);
        }
        let held = self.held.get(peer).copied().unwrap_or(0);
        self.held.insert(peer, held + size);
        Some(start)
    }

    fn release(&mut self, peer: Peer, start: usize, size: usize) {
        let merged = size + self.free.remove(&(start + size)).unwrap_or(0);
        match self.free.range_mut(..start).next_back() {
            Some((&before, room)) if before + *room == start => *room += merged,
            _ => drop(self.free.insert(start, merged)),
        }
        if let Some(held) = self.held.get_mut(peer) {
            *held = held.saturating_sub(size);
        }
    }
}

/// A block's hold on its range of the pool.
pub(super) struct Lease {
    pool: Arc<Shared>,
    peer: Peer,
    start: usize,
    len: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut free_list = self.pool.free_list.lock();
        free_list.release(self.peer, self.start, block_size(self.len));
    }
}

#[cfg(test)]
mod tests;
