//! Put, get and atomics on the regions of peers.

use super::Node;
use crate::{Buffer, IntoBuffer, OpId, Peer, RegionKey, Rejected, Result};

impl Node {
    /// Writes `data` at `offset` in a peer's region.
    ///
    /// The bytes are in the region when the completion comes, and before any message that is sent
    /// to the peer afterwards is delivered. One-sided operations are not ordered among themselves
    /// unless a [`Node::flush`] is between them.
    ///
    /// The first operation on a region needs the owner to call `progress` or `wait`, unless its
    /// memory is foreign. Every one does if the transport cannot reach the memory by itself.
    ///
    /// # Errors
    ///
    /// [`Error::OutsideRegion`](crate::Error::OutsideRegion), [`Error::AccessDenied`](crate::Error::AccessDenied), [`Error::NotRegistered`](crate::Error::NotRegistered) for a key of
    /// another node, and those of [`Node::send`]. What only the owner knows, such as
    /// [`Error::RegionRevoked`](crate::Error::RegionRevoked), comes in the completion.
    /// None of them harms the connection; for foreign memory see [`Node::register_region`].
    pub fn put<B: IntoBuffer>(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: B,
    ) -> Result<OpId, Rejected<B::Rejected>> {
        self.with_context(0).put(peer, key, offset, data)
    }

    /// Fills all of a `Vec<u8>` or a [`Buffer`] from `offset` in a peer's region. The completion
    /// hands it back.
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
    /// As for [`Node::put`], and [`Error::ReadOnly`](crate::Error::ReadOnly).
    pub fn get<B: Into<Buffer> + From<Buffer>>(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: B,
    ) -> Result<OpId, Rejected<B>> {
        self.with_context(0).get(peer, key, offset, buffer)
    }

    /// Adds to the 64-bit word at `offset` in a peer's region, wrapping. The completion has the
    /// value from before.
    ///
    /// It is atomic with the atomics of all other peers, over whatever transports. Like a put, it
    /// is done before a later message is delivered.
    ///
    /// # Errors
    ///
    /// As for [`Node::put`], and [`Error::Misaligned`](crate::Error::Misaligned) and [`Error::MixedAtomics`](crate::Error::MixedAtomics).
    pub fn fetch_add(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        amount: u64,
    ) -> Result<OpId> {
        self.with_context(0).fetch_add(peer, key, offset, amount)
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
        self.with_context(0)
            .compare_swap(peer, key, offset, expected, new)
    }

    /// Completes after all earlier operations to the peer have; later ones start only then.
    pub fn flush(&mut self, peer: Peer) -> Result<OpId> {
        self.with_context(0).flush(peer)
    }
}
