//! Operations that have been accepted and have not completed.

use bytes::Bytes;
use slab::Slab;

use super::frame::{Atomic, Place};
use crate::region::Span;
use crate::{Access, Buffer, OpId, RegionKey, Tag};

/// An id holds its operation's place in the peer's table in this many low bits.
const SLOT_BITS: u32 = 12;

/// The most operations that can be in flight to one peer.
pub(crate) const MAX_OPS: usize = 1 << SLOT_BITS;

/// Issues a node's operation ids.
#[derive(Debug, Default)]
pub(crate) struct Serial(u64);

impl Serial {
    /// An id that is in no table.
    pub(crate) fn next(&mut self) -> OpId {
        self.0 += 1;
        OpId(self.0 << SLOT_BITS)
    }
}

#[derive(Debug)]
pub(crate) struct Op {
    pub(crate) id: OpId,
    pub(crate) stage: Stage,
    pub(crate) task: Task,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Queued,
    /// Its bytes are going out in frames; this many are gone.
    Streaming(usize),
    /// All its frames are out, and the peer's outcome is due.
    Sent,
    /// The peer is to fetch it.
    Offered,
    /// The transport is doing it.
    Started,
}

#[derive(Debug)]
pub(crate) enum Task {
    Send {
        tag: Tag,
        len: usize,
        source: Source,
    },
    Put {
        target: Target,
        data: Bytes,
    },
    /// The buffer is with the transport while the stage is `Started`.
    Get {
        target: Target,
        buffer: Vec<u8>,
        filled: usize,
    },
    Atomic {
        target: Target,
        atomic: Atomic,
    },
    Flush,
}

#[derive(Debug)]
pub(crate) enum Source {
    Owned(Bytes),
    Pieces {
        pieces: Vec<Bytes>,
        cursor: Cursor,
    },
    /// The end of a caller's slice, copied because it could not go out on the spot. Such a
    /// message has no completion.
    Copied(Vec<u8>),
}

/// The first piece that has not wholly gone out, and the bytes in those before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    piece: usize,
    before: usize,
}

/// Where a one-sided operation acts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) place: Place,
    pub(crate) secret: u64,
    pub(crate) len: u64,
}

impl Target {
    pub(crate) fn new(key: &RegionKey, span: Span) -> Self {
        Self {
            place: Place {
                region: key.region,
                offset: span.offset,
            },
            secret: key.secret,
            len: span.len,
        }
    }
}

impl Task {
    /// For a one-sided operation, where it acts and what it needs there.
    pub(crate) fn target(&self) -> Option<(Target, Span)> {
        let (target, needs) = match self {
            Self::Put { target, .. } => (*target, Access::WRITE),
            Self::Get { target, .. } => (*target, Access::READ),
            Self::Atomic { target, .. } => (*target, Access::ATOMIC),
            Self::Send { .. } | Self::Flush => return None,
        };
        let (offset, len) = (target.place.offset, target.len);
        Some((target, Span { offset, len, needs }))
    }

    pub(crate) fn is_copied_send(&self) -> bool {
        matches!(
            self,
            Self::Send {
                source: Source::Copied(_),
                ..
            }
        )
    }

    /// The bytes from `sent` on, at most `limit` of them. Short pieces are joined in `scratch`.
    pub(crate) fn next_bytes<'a>(
        &'a mut self,
        sent: usize,
        limit: usize,
        scratch: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        let rest: &[u8] = match self {
            Self::Put { data, .. }
            | Self::Send {
                source: Source::Owned(data),
                ..
            } => &data[sent..],
            Self::Send {
                len,
                source: Source::Copied(end),
                ..
            } => &end[end.len() - (*len - sent)..],
            Self::Send {
                source: Source::Pieces { pieces, cursor },
                ..
            } => cursor.gather(pieces, sent, limit, scratch),
            Self::Get { .. } | Self::Atomic { .. } | Self::Flush => &[],
        };
        &rest[..rest.len().min(limit)]
    }

    pub(crate) fn into_buffer(self) -> Buffer {
        match self {
            Self::Put { data, .. }
            | Self::Send {
                source: Source::Owned(data),
                ..
            } => Buffer::Bytes(data),
            Self::Send {
                source: Source::Pieces { pieces, .. },
                ..
            } => Buffer::Pieces(pieces),
            Self::Get { buffer, .. } => Buffer::Vec(buffer),
            Self::Send { .. } | Self::Atomic { .. } | Self::Flush => Buffer::None,
        }
    }
}

impl Cursor {
    fn gather<'a>(
        &mut self,
        pieces: &'a [Bytes],
        sent: usize,
        limit: usize,
        scratch: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        while let Some(piece) = pieces.get(self.piece)
            && self.before + piece.len() <= sent
        {
            self.before += piece.len();
            self.piece += 1;
        }
        let [first, later @ ..] = &pieces[self.piece..] else {
            return &[];
        };
        let first = &first[sent - self.before..];
        if first.len() >= limit || later.is_empty() {
            return first;
        }
        scratch.clear();
        for piece in std::iter::once(first).chain(later.iter().map(|piece| &piece[..])) {
            scratch.extend_from_slice(&piece[..piece.len().min(limit - scratch.len())]);
            if scratch.len() == limit {
                break;
            }
        }
        scratch
    }
}

/// The operations of one peer, found by id in one step.
#[derive(Debug, Default)]
pub(crate) struct Ops(Slab<Op>);

impl Ops {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The caller keeps the count below [`MAX_OPS`].
    pub(crate) fn insert(&mut self, serial: &mut Serial, task: Task) -> OpId {
        let slot = self.0.vacant_entry();
        let id = OpId(serial.next().0 | slot.key() as u64);
        let stage = Stage::Queued;
        slot.insert(Op { id, stage, task });
        id
    }

    pub(crate) fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.0
            .get_mut(id.0 as usize % MAX_OPS)
            .filter(|op| op.id == id)
    }

    pub(crate) fn remove(&mut self, id: OpId) -> Option<Op> {
        self.get_mut(id)?;
        self.0.try_remove(id.0 as usize % MAX_OPS)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Op> {
        self.0.iter().map(|(_, op)| op)
    }

    /// Takes all out, oldest first.
    pub(crate) fn drain(&mut self) -> Vec<Op> {
        let mut ops: Vec<Op> = self.0.drain().collect();
        ops.sort_by_key(|op| op.id);
        ops
    }
}
