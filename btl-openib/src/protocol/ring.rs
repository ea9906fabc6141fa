//! The layout of the memory that holds a connection's eager RDMA ring.

pub(crate) const SLOT: usize = 256;

/// Fewer than 256, so that counts of slots can be kept in a byte.
pub(crate) const MAX_SLOTS: u32 = 128;

/// The offset of a table of all 256 byte values, from which control bytes are written to the peer.
pub(crate) const VALUES: usize = 256;

/// The offset of the first slot.
pub(crate) const SLOTS: usize = 512;

pub(crate) fn size(slots: u32) -> usize {
    SLOTS + slots as usize * SLOT
}

/// A control byte. The value is its offset in the ring memory.
#[derive(Clone, Copy)]
pub(crate) enum ControlByte {
    /// Written by the peer: 1 while it polls its ring.
    PeerPolls = 0,
    /// Written by the peer: how many slots it has refunded this way.
    Refunded = 1,
    /// Read by the peer: how many packets have been or are about to be written to its ring.
    Written = 64,
    /// Where the peer's `Written` lands when this end reads it.
    PeerWritten = 128,
}
