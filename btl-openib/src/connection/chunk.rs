//! The pieces into which a transfer is cut.

use btl::Buffer;

use super::isolation::OwnStage;
use crate::device::SendBuffer;

/// A range of a transfer's bytes.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) transfer: usize,
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// One work request of a transfer.
pub(super) struct Chunk {
    pub(super) span: Span,
    pub(super) stage: Option<Stage>,
}

/// The bounce buffer through which a chunk is copied.
pub(super) enum Stage {
    Buffer(SendBuffer),
    Block(Buffer),
    Own(OwnStage),
}
