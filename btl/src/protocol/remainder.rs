//! What is left of a peer's put or get that this node serves in frames.

use crate::transport::{RegionId, Volatile};
use crate::{Buffer, OpId};

/// The part of a put or get that has yet to cross.
pub(super) struct Remainder {
    pub(super) id: OpId,
    /// The region, if the peer is not attached and so is not asked before a revocation.
    pub(super) published: Option<RegionId>,
    pub(super) memory: Buffer<Volatile>,
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl Remainder {
    pub(super) fn advance(&mut self, by: usize) {
        self.offset += by;
        self.len -= by;
    }
}
