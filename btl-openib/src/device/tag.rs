//! What a work request's id says about it.

use crate::verbs::WorkId;

const ITEM_BITS: u32 = 28;
pub(crate) const ITEM_MASK: u32 = (1 << ITEM_BITS) - 1;

/// The kind of queue that a request was posted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Posted {
    /// The send queue of a class.
    Packet,
    /// The send queue of a rail.
    Bulk,
    /// A connection's own receive queue.
    Receive,
    /// A device's shared receive queue.
    SharedReceive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkTag {
    pub(crate) posted: Posted,
    /// The [`Peer::index`](btl::Peer::index), unless the queue is shared.
    pub(crate) slot: u32,
    /// The class, or for bulk work the connection's rail.
    pub(crate) queue: usize,
    /// The buffer of a receive, or the running number of a send.
    pub(crate) item: u32,
}

impl WorkTag {
    pub(crate) fn new(posted: Posted, slot: u32, queue: usize) -> Self {
        Self {
            posted,
            slot,
            queue,
            item: 0,
        }
    }

    #[inline]
    pub(crate) fn id(self, item: u32) -> WorkId {
        let queue = (self.slot as u64) << 6 | (self.queue as u64) << 2 | self.posted as u64;
        WorkId(queue << ITEM_BITS | u64::from(item & ITEM_MASK))
    }

    #[inline]
    pub(crate) fn of(id: WorkId) -> Self {
        let queue = id.0 >> ITEM_BITS;
        Self {
            posted: match queue & 3 {
                0 => Posted::Packet,
                1 => Posted::Bulk,
                2 => Posted::Receive,
                _ => Posted::SharedReceive,
            },
            slot: (queue >> 6) as u32,
            queue: (queue >> 2 & 15) as usize,
            item: id.0 as u32 & ITEM_MASK,
        }
    }
}
