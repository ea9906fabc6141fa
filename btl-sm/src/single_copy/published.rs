//! Published regions, which peers read and write with no word to their owner.
//!
//! A peer first names the region in the memory that the two share, and then reads the owner's record
//! of it. The owner revokes by wiping the record's seal, and then looks whether a peer has named the
//! region. So either the peer stays away, or the owner keeps the memory for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use btl::transport::{RegionId, Ticket, Volatile};
use btl::{Access, Buffer, Peer};

use super::SingleCopy;
use super::ticket::{Reference, Remote};
use crate::process::Process;

/// How often to look whether a peer is done with a region that has been revoked.
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Region {
    record: Record,
    pub(super) token: u64,
    _memory: Buffer<Volatile>,
}

impl Region {
    fn new(memory: &Buffer<Volatile>, access: Access, secret: u64) -> Arc<Self> {
        let len = |right| {
            if access.contains(right) {
                memory.len() as u64
            } else {
                0
            }
        };
        let region = Arc::new(Self {
            record: Record {
                seal: AtomicU64::new(0),
                address: memory.as_ptr().expose_provenance() as u64,
                readable: len(Access::READ),
                writable: len(Access::WRITE),
            },
            token: fastrand::u64(1..),
            _memory: memory.clone(),
        });
        (region.record.seal).store(seal(secret, region.reference()), Ordering::SeqCst);
        region
    }

    fn reference(&self) -> Reference {
        Reference {
            record: (&raw const self.record).expose_provenance() as u64,
            token: self.token,
        }
    }

    fn revoke(&self) {
        self.record.seal.store(0, Ordering::SeqCst);
    }
}

/// The owner's record of what peers may do in a region. Peers obey this and not the key, which
/// anyone can edit.
///
/// A peer's read of it is not atomic, so only the seal ever changes.
#[repr(C)]
pub(super) struct Record {
    seal: AtomicU64,
    address: u64,
    /// How many bytes may be read.
    readable: u64,
    /// How many may be written.
    writable: u64,
}

impl Record {
    /// Reads it from the region's owner. `None` if it is revoked, or the kernel does not allow that.
    pub(super) fn read(owner: Process, region: Reference) -> Option<Self> {
        let mut words = [[0; 8]; 4];
        owner.read(region.record, words.as_flattened_mut()).ok()?;
        Self::from_words(words.map(u64::from_ne_bytes), region, owner.secret())
    }

    /// The address of `len` bytes from `offset`, if a peer may read them, or else write them.
    pub(super) fn locate(&self, offset: u64, len: u64, access: Access) -> Option<u64> {
        let allowed = match access {
            Access::READ => self.readable,
            _ => self.writable,
        };
        let end = offset.checked_add(len).filter(|&end| end <= allowed)?;
        Some(self.address.checked_add(end)? - len)
    }

    /// `None` unless the words are the record of this region, and it has not been revoked.
    fn from_words(words: [u64; 4], region: Reference, secret: u64) -> Option<Self> {
        let [found, address, readable, writable] = words;
        (found == seal(secret, region)).then(|| Self {
            seal: found.into(),
            address,
            readable,
            writable,
        })
    }
}

/// A node's own published regions.
#[derive(Default)]
pub(crate) struct Published {
    live: HashMap<RegionId, Arc<Region>>,
    /// Those that are long enough for the owner to help with a get, by token.
    long: HashMap<u64, Arc<Region>>,
    /// Revoked, while the peer was in the middle of a copy.
    touched: Vec<(Peer, Arc<Region>)>,
    next_sweep: Option<Instant>,
}

/// Tells a region's record from a later one at its address, and from other bytes that a made-up key
/// may point to.
fn seal(secret: u64, region: Reference) -> u64 {
    secret ^ region.record ^ region.token
}

impl Published {
    /// `secret` is what peers know as [`Process::secret`].
    pub(crate) fn publish(
        &mut self,
        id: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
        secret: u64,
        long_from: usize,
    ) -> Option<Ticket> {
        let region = Region::new(memory, access, secret);
        let reference = region.reference();
        if memory.len() >= long_from {
            self.long.insert(region.token, Arc::clone(&region));
        }
        self.live.insert(id, region);
        Remote::Region(reference).to_ticket()
    }

    /// Whether a peer may be making a get that this node could help with.
    #[inline]
    pub(crate) fn has_long(&self) -> bool {
        !self.long.is_empty()
    }

    /// These bytes of a long region, if peers may read them.
    pub(super) fn readable(&self, token: u64, offset: u64, len: u64) -> Option<*const [u8]> {
        let address = self
            .long
            .get(&token)?
            .record
            .locate(offset, len, Access::READ)?;
        let start = std::ptr::with_exposed_provenance(address as usize);
        Some(std::ptr::slice_from_raw_parts(start, len as usize))
    }

    pub(crate) fn revoke<'a>(
        &mut self,
        id: RegionId,
        peers: impl Iterator<Item = (Peer, &'a SingleCopy)>,
    ) {
        let Some(region) = self.live.remove(&id) else {
            return;
        };
        self.long.remove(&region.token);
        region.revoke();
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

#[cfg(all(test, not(btl_loom)))]
mod tests {
    use super::*;

    const SECRET: u64 = 0x5eed;

    fn words(record: &Record) -> [u64; 4] {
        let seal = record.seal.load(Ordering::SeqCst);
        [seal, record.address, record.readable, record.writable]
    }

    #[test]
    fn a_read_that_a_revocation_tears_gives_the_true_record_or_none() {
        let memory = Buffer::private(4096).unwrap();
        let region = Region::new(&memory, Access::READ, SECRET);
        let reference = region.reference();
        let before = words(&region.record);
        region.revoke();
        let after = words(&region.record);
        let grant = |words| {
            Record::from_words(words, reference, SECRET)
                .map(|it| (it.address, it.readable, it.writable))
        };

        let truth = Some((memory.as_ptr().addr() as u64, 4096, 0));
        assert_eq!((grant(before), grant(after)), (truth, None));
        for late in 0..16 {
            let torn = std::array::from_fn(|word| [before, after][late >> word & 1][word]);
            assert!([truth, None].contains(&grant(torn)), "{torn:x?}");
        }
    }

    #[test]
    fn a_record_serves_no_other_token_at_its_address() {
        let memory = Buffer::private(4096).unwrap();
        let region = Region::new(&memory, Access::READ, SECRET);
        let reference = region.reference();
        for token in [0, reference.token ^ 1] {
            let other = Reference { token, ..reference };
            assert!(Record::from_words(words(&region.record), other, SECRET).is_none());
        }
    }
}
