//! Regions, and put, get and atomics on those of peers.

use bytes::Bytes;

use super::{Node, random};
use crate::clock::Tick;
use crate::protocol::{Atomic, Target, Task};
use crate::region::Span;
use crate::transport::Memory;
use crate::{Access, Error, OpId, Peer, Region, RegionKey, Rejected, Result};

impl Node {
    /// Makes a region of `len` zeroed bytes. On one host, peers reach it by loads and stores.
    pub fn allocate_region(&mut self, len: usize, access: Access) -> Result<Region> {
        self.mode.check()?;
        let secret = u64::from_le_bytes(random()?);
        let allocate = match access {
            Access::READ => Memory::shareable_read_only,
            _ => Memory::shareable,
        };
        let memory = allocate("btl-region", len)
            .map_err(|error| Error::system("allocate a region", error))?;
        Ok(self.add_region(secret, memory, access))
    }

    /// Makes a region of the caller's own memory, which [`Node::revoke`] hands back.
    ///
    /// Other processes cannot map it, so on one host this node serves their operations during
    /// its `progress`. Meanwhile the memory is the layer's:
    ///
    /// ```compile_fail,E0382
    /// # fn f(node: &mut btl::Node) -> btl::Result<()> {
    /// let table = vec![0; 4096];
    /// let region = node.register_region(table, btl::Access::WRITE)?;
    /// drop(table);
    /// # Ok(()) }
    /// ```
    pub fn register_region(
        &mut self,
        memory: Vec<u8>,
        access: Access,
    ) -> Result<Region, Rejected<Vec<u8>>> {
        let aligned = memory.len() < 8 || memory.as_ptr().addr().is_multiple_of(8);
        let secret = match aligned || !access.contains(Access::ATOMIC) {
            true => random().map(u64::from_le_bytes),
            false => Err(Error::Misaligned { offset: 0 }),
        };
        match self.mode.check().and(secret) {
            Ok(secret) => Ok(self.add_region(secret, Memory::from_vec(memory), access)),
            Err(error) => Err(Rejected {
                error,
                buffer: memory,
            }),
        }
    }

    fn add_region(&mut self, secret: u64, memory: Memory, access: Access) -> Region {
        let owner = self.address.identity().node();
        self.engine.add_region(owner, secret, memory, access)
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
    #[allow(
        clippy::result_large_err,
        reason = "revoking is rare, and a box would be in the API"
    )]
    pub fn revoke(&mut self, region: Region) -> Result<OpId, Rejected<Region>> {
        let is_own = region.key.owner == self.address.identity().node();
        let owned = is_own.then_some(()).ok_or(Error::ForeignRegion);
        if let Err(error) = self.begin_call().and(owned) {
            let buffer = region;
            return Err(Rejected { error, buffer });
        }
        self.engine.set_time(Tick::now());
        let id = self.engine.revoke_region(region.key.region);
        drop(region);
        self.pump_listed();
        self.finish_call();
        Ok(id)
    }

    /// Writes `data` at `offset` in a peer's region.
    ///
    /// The bytes are in the region when the completion comes, and before any message that is sent
    /// to the peer afterwards is delivered. One-sided operations are not ordered among themselves
    /// unless a [`Node::flush`] is between them.
    ///
    /// The first operation on a region needs the owner to call `progress` or `wait`. Later ones
    /// do too, unless the transport reaches the memory by itself.
    ///
    /// # Errors
    ///
    /// [`Error::OutsideRegion`], [`Error::AccessDenied`], [`Error::NotRegistered`] for a key of
    /// another node, and those of [`Node::send`]. What only the owner knows, such as
    /// [`Error::RegionRevoked`], comes in the completion. None of them harms the connection.
    pub fn put(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: impl Into<Bytes>,
    ) -> Result<OpId, Rejected<Bytes>> {
        let data = data.into();
        let span = Span {
            offset,
            len: data.len() as u64,
            needs: Access::WRITE,
        };
        self.submit_at(peer, key, span, data, |target, data| Task::Put {
            target,
            data,
        })
    }

    /// Fills all of `buffer` from `offset` in a peer's region. The completion hands it back.
    ///
    /// Until then it cannot be read:
    ///
    /// ```compile_fail,E0382
    /// # fn f(node: &mut btl::Node, peer: btl::Peer, key: &btl::RegionKey) -> btl::Result<u8> {
    /// let buffer = vec![0; 4096];
    /// node.get(peer, key, 0, buffer)?;
    /// Ok(buffer[0])
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Node::put`].
    pub fn get(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: Vec<u8>,
    ) -> Result<OpId, Rejected<Vec<u8>>> {
        let span = Span {
            offset,
            len: buffer.len() as u64,
            needs: Access::READ,
        };
        self.submit_at(peer, key, span, buffer, |target, buffer| Task::Get {
            target,
            buffer,
            filled: 0,
        })
    }

    /// Adds to the 64-bit word at `offset` in a peer's region, wrapping. The completion has the
    /// value from before.
    ///
    /// It is atomic with the atomics of all other peers, over whatever transports. Like a put, it
    /// is done before a later message is delivered.
    ///
    /// # Errors
    ///
    /// As for [`Node::put`], and [`Error::Misaligned`] and [`Error::MixedAtomics`].
    pub fn fetch_add(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        amount: u64,
    ) -> Result<OpId> {
        self.atomic(peer, key, offset, Atomic::FetchAdd(amount))
    }

    /// Sets the word at `offset` to `new` if it is `expected`; otherwise like [`Node::fetch_add`].
    pub fn compare_swap(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Result<OpId> {
        self.atomic(peer, key, offset, Atomic::CompareSwap { expected, new })
    }

    /// Completes after all earlier operations to the peer have; later ones start only then.
    pub fn flush(&mut self, peer: Peer) -> Result<OpId> {
        Ok(self.submit(peer, Ok(()), (), |()| Task::Flush)?)
    }

    fn atomic(&mut self, peer: Peer, key: &RegionKey, offset: u64, atomic: Atomic) -> Result<OpId> {
        let span = Span {
            offset,
            len: 8,
            needs: Access::ATOMIC,
        };
        Ok(
            self.submit_at(peer, key, span, (), |target, ()| Task::Atomic {
                target,
                atomic,
            })?,
        )
    }

    fn submit_at<B>(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        span: Span,
        buffer: B,
        task: impl FnOnce(Target, B) -> Task,
    ) -> Result<OpId, Rejected<B>> {
        let allowed =
            self.path(peer)
                .and_then(|path| match path.address.identity().node() == key.owner {
                    true => span.check(key.len, key.access),
                    false => Err(Error::NotRegistered { peer }),
                });
        self.submit(peer, allowed, buffer, |buffer| {
            task(Target::new(key, span), buffer)
        })
    }

    /// Accepts an operation on `buffer` and starts it, or hands the buffer back.
    fn submit<B>(
        &mut self,
        peer: Peer,
        allowed: Result<()>,
        buffer: B,
        task: impl FnOnce(B) -> Task,
    ) -> Result<OpId, Rejected<B>> {
        let allowed = self.begin_call().and(allowed);
        if let Err(error) = allowed.and_then(|()| self.engine.claim_room(peer, None)) {
            return Err(Rejected { error, buffer });
        }
        let id = self.start(peer, task(buffer));
        self.finish_call();
        Ok(id)
    }
}
