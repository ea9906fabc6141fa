//! Making and revoking this node's regions.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::{Node, random};
use crate::clock::Tick;
use crate::protocol::Revocation;
use crate::region::{Approach, AtomicsBy, Dropped, Exposure, Narrowing, Tickets};
use crate::transport::{RegionId, Volatile};
use crate::{Access, Buffer, Error, OpId, Region, RegionKey, Rejected, Result};

/// The resources for a new region, which are acquired first because that can fail.
struct Prepared {
    secret: u128,
    dropped: Weak<Dropped>,
}

impl Node {
    /// Makes a region of `len` zeroed bytes. On one host, peers reach it by loads and stores.
    pub fn allocate_region(&mut self, len: usize, access: Access) -> Result<Region> {
        let prepared = self.prepare_region()?;
        let allocate = match access {
            Access::READ => Buffer::shareable_read_only,
            _ => Buffer::shareable,
        };
        let memory = allocate("btl-region", len)
            .map_err(|error| Error::system("allocate a region", error))?;
        Ok(self.add_region(prepared, memory, access, false))
    }

    /// Makes a region of a `Vec<u8>` or a [`Buffer`], which [`Node::revoke`] hands back.
    ///
    /// Other processes do not map it, so on one host this node serves their operations during
    /// its `progress`. Meanwhile the memory is the layer's:
    ///
    /// ```compile_fail,E0382
    /// # fn f(node: &mut btl::Node) -> btl::Result<()> {
    /// let table = vec![0; 4096];
    /// let region = node.register_region(table, btl::Access::WRITE)?;
    /// drop(table);
    /// # Ok(()) }
    /// ```
    ///
    /// A region of [foreign memory](Buffer::from_raw_parts) is *published*. Its key works at once,
    /// with no help from this node on sm and openib, and revoking it waits only for the users of
    /// narrowed keys. In return the other peers must have finished by then. A late operation never touches the memory, but a
    /// device refuses it by breaking that peer's connection.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnly`] if `access` lets peers write memory that is not writable, and
    /// [`Error::Misaligned`] if it allows atomics and the memory is not aligned to 8 bytes.
    pub fn register_region<B: Into<Buffer> + From<Buffer>>(
        &mut self,
        memory: B,
        access: Access,
    ) -> Result<Region, Rejected<B>> {
        let mut memory: Buffer = memory.into();
        memory.settle();
        let is_aligned = memory.len() < 8 || memory.is_word_aligned();
        let prepared = if access.contains(Access::ATOMIC) && !is_aligned {
            Err(Error::Misaligned { offset: 0 })
        } else if !Access::READ.contains(access) && !memory.is_writable() {
            Err(Error::ReadOnly)
        } else {
            self.prepare_region()
        };
        match prepared {
            Ok(prepared) => Ok(self.add_region(prepared, memory.into_volatile(), access, true)),
            Err(error) => Err(Rejected {
                error,
                buffer: memory.into(),
            }),
        }
    }

    /// It first releases the dropped regions, or a caller that never polls would run out of files.
    fn prepare_region(&mut self) -> Result<Prepared> {
        self.begin_call()?;
        if self.revoke_dropped() {
            self.pump_listed();
            self.finish_call();
        }
        let dropped = self.poller.watch_regions();
        Ok(Prepared {
            dropped: dropped.map_err(|errno| Error::system("make a region", errno))?,
            secret: u128::from_le_bytes(random()?),
        })
    }

    fn add_region(
        &mut self,
        Prepared { secret, dropped }: Prepared,
        memory: Buffer<Volatile>,
        access: Access,
        is_callers: bool,
    ) -> Region {
        let exposure = Arc::new(Exposure {
            memory,
            access,
            is_callers,
            atomics_by: OnceLock::new(),
        });
        let region = self.engine.add_region(secret, Arc::clone(&exposure));
        let key = Box::new(RegionKey {
            owner: self.address.identity().node(),
            region,
            secret,
            len: exposure.memory.len() as u64,
            access,
            approach: match exposure.memory.is_foreign() {
                true => Approach::Published(self.publish(region, &exposure)),
                false => Approach::Attach(Narrowing::default()),
            },
        });
        Region {
            key,
            exposure,
            dropped,
            process: self.engine.process(),
        }
    }

    fn publish(&mut self, region: RegionId, exposure: &Exposure) -> Tickets {
        // Peers of a published region do not attach, so they could not learn that a device does its
        // atomics.
        exposure.atomics_by.get_or_init(|| AtomicsBy::Processor);
        let (mut tickets, Exposure { memory, access, .. }) = (Tickets::NONE, exposure);
        for transport in self.transports.iter_mut().filter(|_| !memory.is_empty()) {
            if let Some(ticket) = transport.module.publish(region, memory, *access) {
                tickets.push(transport.name, &ticket);
            }
        }
        tickets
    }

    /// Starts revoking the regions that have been dropped, and answers whether there were any.
    pub(super) fn revoke_dropped(&mut self) -> bool {
        let dropped = self.poller.dropped_regions();
        for &region in &dropped {
            self.engine.revoke(region, Revocation::default());
        }
        !dropped.is_empty()
    }

    /// Closes a region to peers. Their later operations on it fail with [`Error::RegionRevoked`].
    ///
    /// The completion comes once each peer that has used the region has finished what it had in
    /// flight, which it says during its `progress`, or is gone. Nothing touches the memory after
    /// that, and the memory of [`Node::register_region`] is in the completion.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignRegion`] if another node made the region.
    pub fn revoke(&mut self, region: Region) -> Result<OpId, Rejected<Region>> {
        self.revoke_within(region, None)
    }

    /// [`Node::revoke`] with a deadline. A peer that has not let go of the region after `timeout`
    /// is cut off, and is [`Event::Lost`](crate::Event::Lost).
    pub fn revoke_within(
        &mut self,
        region: Region,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<OpId, Rejected<Region>> {
        let is_own = region.key.owner == self.address.identity().node();
        let owned = is_own.then_some(()).ok_or(Error::ForeignRegion);
        if let Err(error) = self.begin_call().and(owned) {
            let buffer = region;
            return Err(Rejected { error, buffer });
        }
        self.engine.set_time(Tick::now());
        let (id, timeout) = (self.engine.next_op_id(), timeout.into());
        let revocation = Revocation {
            report: Some(id),
            deadline: timeout.and_then(|it| Some((self.clock.now().checked_add(it)?, it))),
        };
        self.engine.revoke(region.forget(), revocation);
        self.pump_listed();
        self.finish_call();
        Ok(id)
    }
}
