//! Published regions, which peers read and write with no word to their owner.
//!
//! A peer first names the region in the memory that the two share, and then reads the owner's record
//! of it. The owner revokes by wiping the record, and then looks whether a peer has named the region.
//! So either the peer stays away, or the owner keeps the memory for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use btl::transport::{Done, RegionId, Ticket, Volatile, Work};
use btl::{Access, Buffer, OpId, Peer};

use super::ticket::{Reference, Remote};
use super::{Process, SingleCopy};

/// How often to look whether a peer is done with a region that has been revoked.
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

/// The kernel copies less than 2 GiB in one call.
const MAX_CALL: usize = 1 << 30;

pub(crate) struct Region {
    /// The seal, the token, the address, and how many bytes may be read and may be written. A key is
    /// only bytes that anyone can edit, so peers go by this.
    record: [AtomicU64; 5],
    token: u64,
    _memory: Buffer<Volatile>,
}

/// A node's own published regions.
#[derive(Default)]
pub(crate) struct Published {
    live: HashMap<RegionId, Arc<Region>>,
    /// Revoked, while the peer was in the middle of a copy.
    touched: Vec<(Peer, Arc<Region>)>,
    next_sweep: Option<Instant>,
}

/// Tells a record at this address from other bytes that a made-up key may point to.
fn seal(secret: u64, record: u64) -> u64 {
    secret ^ record
}

impl Published {
    /// `secret` is what peers know as [`Process::secret`].
    pub(crate) fn publish(
        &mut self,
        id: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
        secret: u64,
    ) -> Option<Ticket> {
        let (token, address) = (
            fastrand::u64(1..),
            memory.as_ptr().expose_provenance() as u64,
        );
        let len = |right| {
            if access.contains(right) {
                memory.len() as u64
            } else {
                0
            }
        };
        let region = Arc::new(Region {
            record: [0, token, address, len(Access::READ), len(Access::WRITE)].map(AtomicU64::new),
            token,
            _memory: memory.clone(),
        });
        let record = region.record.as_ptr().expose_provenance() as u64;
        region.record[0].store(seal(secret, record), Ordering::SeqCst);
        self.live.insert(id, region);
        Remote::Region(Reference { record, token }).to_ticket()
    }

    pub(crate) fn revoke<'a>(
        &mut self,
        id: RegionId,
        peers: impl Iterator<Item = (Peer, &'a SingleCopy)>,
    ) {
        let Some(region) = self.live.remove(&id) else {
            return;
        };
        (region.record.iter()).for_each(|word| word.store(0, Ordering::SeqCst));
        for (peer, _) in peers.filter(|(_, copy)| copy.is_touching(&region)) {
            self.touched.push((peer, Arc::clone(&region)));
            self.next_sweep = Some(Instant::now() + SWEEP_INTERVAL);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next_sweep
    }

    /// Lets go of the revoked regions whose peers are done.
    pub(crate) fn sweep<'a>(&mut self, now: Instant, of: impl Fn(Peer) -> Option<&'a SingleCopy>) {
        (self.touched).retain(|(peer, region)| of(*peer).is_some_and(|it| it.is_touching(region)));
        self.next_sweep = (!self.touched.is_empty()).then(|| now + SWEEP_INTERVAL);
    }

    /// The region that the peer of a connection which has been closed may still be touching.
    pub(super) fn touched_by(&self, copy: &SingleCopy) -> Option<Arc<Region>> {
        let value = copy.incoming.touched()?;
        let mut all = self
            .live
            .values()
            .chain(self.touched.iter().map(|it| &it.1));
        all.find(|region| region.token == value).cloned()
    }
}

impl SingleCopy {
    pub(super) fn is_touching(&self, region: &Region) -> bool {
        self.incoming.touched() == Some(region.token)
    }

    /// Does a put or get in the peer's region, unless the peer `has_deleted` this node.
    pub(crate) fn transfer(
        &mut self,
        id: OpId,
        (region, offset): (Reference, u64),
        mut work: Work,
        has_deleted: impl FnOnce() -> bool,
    ) -> Result<(), Work> {
        let copied = self.outgoing.while_touching(region.token, || {
            copy(
                self.process.filter(|_| !has_deleted())?,
                region,
                offset,
                &mut work,
            )
        });
        let done = match (copied, work) {
            (Some(()), Work::Get(landing)) => Done::Get(landing),
            (Some(()), _) => Done::Put,
            (None, work) => return Err(work),
        };
        self.transferred.push((id, done));
        Ok(())
    }
}

/// `None` if the owner's record does not allow the work, or the kernel does not.
fn copy(owner: Process, region: Reference, offset: u64, work: &mut Work) -> Option<()> {
    let mut record = [[0; 8]; 5];
    owner.read(region.record, record.as_flattened_mut()).ok()?;
    let [found, token, address, readable, writable] = record.map(u64::from_ne_bytes);
    (found == seal(owner.secret(), region.record) && token == region.token).then_some(())?;
    let places = |len: usize, allowed: u64| {
        let end = offset
            .checked_add(len as u64)
            .filter(|&end| end <= allowed)?;
        Some((address.checked_add(offset)?..address.checked_add(end)?).step_by(MAX_CALL))
    };
    let copied = match work {
        Work::Get(landing) => (places(landing.len(), readable)?.zip(landing.chunks_mut(MAX_CALL)))
            .try_for_each(|(at, part)| owner.read(at, part)),
        Work::Put(data) => (places(data.len(), writable)?.zip(data.chunks(MAX_CALL)))
            .try_for_each(|(at, part)| owner.write(at, part)),
        Work::FetchAdd(_) | Work::CompareSwap { .. } => return None,
    };
    copied.ok()
}
