//! Operations that have been accepted and have not completed.

use bytes::Bytes;
use slab::Slab;

use super::frame::{Atomic, Place};
use crate::clock::Tick;
use crate::config::MAX_OPERATIONS;
use crate::region::{Approach, Span};
use crate::{Access, Buffer, OpId, RegionKey, Tag};

/// An id holds its operation's place in the peer's table in this many low bits.
const SLOT_BITS: u32 = SLOTS.ilog2();

/// Messages and the operations that need no credit are limited apart.
const SLOTS: usize = 2 * MAX_OPERATIONS;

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
    /// When it was accepted.
    pub(super) since: Tick,
    pub(super) extras: Extras,
}

/// What an operation carries besides its task.
#[derive(Debug, Default)]
pub(crate) struct Extras {
    pub(crate) context: u64,
    /// Boxed, since few have one and operations are moved about.
    pub(crate) detail: Option<Box<Detail>>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "it is always boxed")]
pub(crate) enum Detail {
    /// A message's header, until that has gone out.
    Header(Vec<u8>),
    /// That of a key, unless it is a region's own key to attach with.
    Approach(Approach),
}

impl Op {
    #[inline]
    pub(super) fn approach(&self) -> Option<&Approach> {
        match self.extras.detail.as_deref()? {
            Detail::Approach(approach) => Some(approach),
            Detail::Header(_) => None,
        }
    }

    /// Whether it is on a published region, and so has no window.
    pub(super) fn is_unattached(&self) -> bool {
        matches!(self.approach(), Some(Approach::Published(_)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Queued,
    /// Its frames are out or going out, and the peer's outcome is due.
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
        data: Buffer,
    },
    /// The buffer is with the transport while the stage is `Started`.
    Get {
        target: Target,
        buffer: Buffer,
    },
    Atomic {
        target: Target,
        atomic: Atomic,
    },
    Flush,
}

#[derive(Debug)]
pub(crate) enum Source {
    Owned(Buffer, Cursor),
    /// The slice of a `send`, which has no completion. While the call lasts it goes out from there.
    /// What is left then is copied to `rest`.
    Slice {
        rest: Vec<u8>,
        is_copied: bool,
    },
}

impl From<Buffer> for Source {
    fn from(buffer: Buffer) -> Self {
        Self::Owned(buffer, Cursor::default())
    }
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
    pub(crate) len: u64,
}

impl Target {
    pub(crate) fn new(key: &RegionKey, span: Span) -> Self {
        Self {
            place: Place {
                name: key.name(),
                offset: span.offset,
            },
            len: span.len,
        }
    }
}

impl Task {
    /// For a one-sided operation, where it acts and what it needs there.
    #[inline]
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

    /// The bytes that it moves.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Send { len, .. } => *len,
            task => task.target().map_or(0, |(target, _)| target.len as usize),
        }
    }

    /// Whether it is one of the application's messages.
    pub(super) fn needs_credit(&self) -> bool {
        matches!(self, Self::Send { .. })
    }

    /// Frees the copy of a message from `send`, and returns how long that was.
    pub(super) fn free_copy(&mut self) -> usize {
        match self {
            Self::Send {
                source: Source::Slice { rest, .. },
                ..
            } => std::mem::take(rest).len(),
            _ => 0,
        }
    }

    pub(crate) fn is_copied_send(&self) -> bool {
        matches!(
            self,
            Self::Send {
                source: Source::Slice { .. },
                ..
            }
        )
    }

    /// The bytes from `sent` on, at most `limit` of them. Short pieces are joined in `scratch`.
    /// `None` if they are still in the slice of a `send`, and `slice` is not that.
    pub(crate) fn next_bytes<'a>(
        &'a mut self,
        sent: usize,
        limit: usize,
        slice: Option<&'a [u8]>,
        scratch: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let rest: &[u8] = match self {
            Self::Put { data, .. } => &(*data).as_ref()[sent..],
            Self::Send { len, source, .. } => match source {
                Source::Owned(data, cursor) => match data.pieces() {
                    Some(pieces) => cursor.gather(pieces, sent, limit, scratch),
                    None => &(*data).as_ref()[sent..],
                },
                Source::Slice {
                    rest,
                    is_copied: true,
                } => &rest[rest.len() - (*len - sent)..],
                Source::Slice { .. } => &slice?[sent..],
            },
            Self::Get { .. } | Self::Atomic { .. } | Self::Flush => &[],
        };
        Some(&rest[..rest.len().min(limit)])
    }

    /// What its completion hands back. `None` if the transport has kept that.
    #[inline]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        let mut buffer = match self {
            Self::Get { buffer, target, .. } if buffer.len() as u64 != target.len => return None,
            Self::Get { buffer, .. }
            | Self::Put { data: buffer, .. }
            | Self::Send {
                source: Source::Owned(buffer, _),
                ..
            } if !buffer.is_borrowed() => buffer,
            _ => Buffer::default(),
        };
        buffer.reclaim();
        Some(buffer)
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
pub(super) struct Ops {
    table: Slab<Op>,
    /// How many of them need credit.
    messages: usize,
}

impl Ops {
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn messages(&self) -> usize {
        self.messages
    }

    /// The caller keeps the count below [`SLOTS`].
    #[inline]
    pub(super) fn insert(
        &mut self,
        serial: &mut Serial,
        task: Task,
        extras: Extras,
        since: Tick,
    ) -> OpId {
        self.messages += usize::from(task.needs_credit());
        let slot = self.table.vacant_entry();
        let id = OpId(serial.next().0 | slot.key() as u64);
        let stage = Stage::Queued;
        slot.insert(Op {
            id,
            stage,
            task,
            since,
            extras,
        });
        id
    }

    pub(super) fn contains(&self, id: OpId) -> bool {
        (self.table.get(id.0 as usize % SLOTS)).is_some_and(|op| op.id == id)
    }

    pub(super) fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.table
            .get_mut(id.0 as usize % SLOTS)
            .filter(|op| op.id == id)
    }

    /// An operation that is queued or going out, which nothing that the peer sends can end.
    pub(super) fn queued(&mut self, id: OpId) -> &mut Op {
        self.get_mut(id)
            .expect("a queued operation is in the table")
    }

    #[inline]
    pub(super) fn remove(&mut self, id: OpId) -> Option<Op> {
        self.messages -= usize::from(self.get_mut(id)?.task.needs_credit());
        self.table.try_remove(id.0 as usize % SLOTS)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Op> {
        self.table.iter().map(|(_, op)| op)
    }

    /// Takes all out, oldest first.
    pub(super) fn drain(&mut self) -> Vec<Op> {
        let mut ops: Vec<Op> = std::mem::take(self).table.drain().collect();
        ops.sort_by_key(|op| op.id);
        ops
    }
}
