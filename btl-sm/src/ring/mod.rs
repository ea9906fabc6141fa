//! A ring of frames from one process to another.
//!
//! ```text
//! segment: released | parking, closed | wants room | single copy | mailbox | ring of `size` bytes | slack
//! record:  header:u64 = label:32 present:1 odd-mail:1 piece:1 length:29, then the payload
//! ```
//!
//! The reader polls the next record's header itself, so that a short message costs one cache
//! line's journey. Old bytes must not pass for a header, so the writer clears the place of the
//! next before it publishes a record. After short frames it clears some lines ahead, which takes
//! that work out of the next frame's way.
//!
//! A record is a frame for the node, or a [`Piece`] of an offered message for the transport itself.
//!
//! A record never wraps: the last of a lap may run on into the slack.

mod duplex;
mod mailbox;
mod parking;
mod payload;
mod piece;
mod stores;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use btl::transport::Label;
pub(crate) use duplex::Duplex;
pub(crate) use mailbox::Side;
pub(crate) use payload::Payload;
pub(crate) use piece::Piece;
use stores::{Chooser, Stores, WORTH_CHOOSING};

use crate::segment::{Segment, fence};

const LINE: usize = 64;
const HEADER: usize = 8;
const PRESENT: u64 = 1 << 31;
/// Set if an odd number of frames went by the mailbox before this one.
const ODD_MAIL: u64 = 1 << 30;
const PIECE: u64 = 1 << 29;
const LEN_MASK: u64 = PIECE - 1;

/// The longest payload that shares a cache line with its header.
pub(crate) const SHORT: usize = LINE - HEADER;

/// How far ahead the writer clears after short frames.
const CLEAR_AHEAD: usize = 8 * LINE;

/// How much of a long frame the reader prefetches. The processor follows the rest by itself.
const PREFETCHED: usize = 16 * LINE;

// The control words are two lines apart, because processors fetch lines in pairs.
/// How far the reader has come.
const RELEASED: usize = 0;
/// Whether the reader is polling this ring; see [`parking`].
const PARKING: usize = 2 * LINE;
/// Set once the reader has deleted the writer.
const CLOSED: usize = PARKING + 8;
/// Set while the writer sleeps for want of room.
const WANTS_ROOM: usize = 4 * LINE;
/// Where the words of [`crate::single_copy`] start.
pub(crate) const SINGLE_COPY: usize = 6 * LINE;
/// The line of the [`mailbox`], in one segment of the two.
const MAILBOX: usize = 8 * LINE;
const DATA: usize = 10 * LINE;

/// A power of two between [`RingSize::MIN`] and [`RingSize::MAX`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RingSize(usize);

impl RingSize {
    pub(crate) const MIN: usize = 16 << 10;
    pub(crate) const MAX: usize = 64 << 20;

    pub(crate) fn at_most(bytes: usize) -> Self {
        Self(1 << bytes.clamp(Self::MIN, Self::MAX).ilog2())
    }

    pub(crate) fn bytes(self) -> usize {
        self.0
    }

    /// Frames are kept short so that the reader copies one out while the writer copies the next in.
    pub(crate) fn max_frame(self) -> usize {
        (self.0 / 4).min(32 << 10)
    }

    /// The longest message that is lent to the receiver from the ring.
    pub(crate) fn eager_limit(self) -> usize {
        self.max_frame().min(16 << 10)
    }

    pub(crate) fn segment_len(self) -> usize {
        DATA + self.0 + self.max_frame() + Piece::PREFIX + LINE
    }
}

/// A place in the ring, as the bytes in all laps up to it. Both sides step through the same ones.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Position(u64);

impl Position {
    /// Where it is in the segment.
    #[inline]
    fn offset(self, size: RingSize) -> usize {
        DATA + (self.0 as usize & (size.0 - 1))
    }

    #[inline]
    fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    /// How far into a record of `len` bytes its payload starts, and the position after it.
    #[inline]
    fn record(self, len: usize, size: RingSize) -> (usize, Self) {
        let in_line = self.0 as usize % LINE;
        if len <= 8 {
            return (HEADER, self.plus(16));
        }
        let (payload, room);
        if len <= SHORT {
            // If another record like this one would straddle two lines, it starts on the next.
            let own = (HEADER + len + 15) & !15;
            let spare = (LINE - (in_line + own) % LINE) % LINE;
            (payload, room) = (HEADER, if spare < own { own + spare } else { own });
        } else {
            // A long payload stays off the line that the reader is polling.
            payload = if len >= 4 * LINE {
                LINE - in_line
            } else {
                HEADER
            };
            room = (in_line + payload + len).next_multiple_of(LINE) - in_line;
        }
        (
            payload,
            self.plus(room.min(DATA + size.0 - self.offset(size))),
        )
    }
}

pub(crate) struct Writer {
    segment: Segment,
    size: RingSize,
    next: Position,
    /// Every place for a header from `next` up to here is clear.
    clear: Position,
    /// Records must end before this position, going by the last look at the reader.
    limit: Position,
    /// Where the last frame would have ended, if it found no room.
    refused: Option<Position>,
    /// The bits that the next header has besides label and length.
    flags: u64,
    chooser: Chooser,
}

impl Writer {
    pub(crate) fn new(segment: Segment, size: RingSize) -> Self {
        let (next, limit) = (Position(0), Position(size.0 as u64));
        Self {
            segment,
            size,
            next,
            clear: limit,
            limit,
            refused: None,
            flags: PRESENT,
            chooser: Chooser::default(),
        }
    }

    pub(crate) fn size(&self) -> RingSize {
        self.size
    }

    /// Publishes a frame of at most `max_frame` bytes, if there is room.
    #[inline(always)]
    fn write<'a>(&mut self, label: Label, payload: impl Payload<'a>) -> bool {
        let (start, end) = self.next.record(payload.len(), self.size);
        if end >= self.clear && !self.clear_at(end) {
            return false;
        }
        let at = self.next.offset(self.size);
        match payload.len() {
            ..WORTH_CHOOSING => payload.for_each(at + start, |at, it| self.segment.write(at, it)),
            _ => self.write_long(at + start, payload),
        }

        self.segment.word(at).store(
            u64::from(label.0) << 32 | self.flags | payload.len() as u64,
            Release,
        );
        self.next = end;
        true
    }

    /// Publishes a piece of at most `max_frame` bytes, if that leaves room for any frame.
    pub(crate) fn write_piece(&mut self, piece: Piece<'_>) -> bool {
        let end = (self.next).plus(piece.bytes.len() + self.size.max_frame() + 8 * LINE);
        if end >= self.limit {
            self.read_limit();
        }
        self.flags |= PIECE;
        let is_written = end < self.limit && self.write(Label(0), [&piece.prefix(), piece.bytes]);
        self.flags &= !PIECE;
        is_written
    }

    #[inline(never)]
    fn write_long<'a>(&mut self, offset: usize, payload: impl Payload<'a>) {
        let (stores, timed) = self.chooser.next();
        let started = timed.then(Instant::now);
        payload.for_each(offset, |offset, bytes| match stores {
            Stores::Cached => self.segment.write(offset, bytes),
            Stores::Streaming => self.segment.write_streaming(offset, bytes),
        });
        if let Some(started) = started {
            // Stores that are still on their way belong to the cost.
            order();
            self.chooser
                .record(stores, payload.len(), started.elapsed());
        }
    }

    /// A frame has gone by the mailbox.
    #[inline]
    fn note_mail(&mut self) {
        self.flags ^= ODD_MAIL;
    }

    #[inline(never)]
    fn clear_at(&mut self, end: Position) -> bool {
        if end >= self.limit && !self.look_for_room(end) {
            return false;
        }
        self.segment.word(end.offset(self.size)).store(0, Relaxed);
        self.clear = end.plus(16);
        true
    }

    /// Clears the way for more short frames, once half of what was cleared is used.
    pub(crate) fn clear_ahead(&mut self) {
        if self.next.plus(CLEAR_AHEAD / 2) < self.clear {
            return;
        }
        while self.clear < self.next.plus(CLEAR_AHEAD) && self.clear < self.limit {
            self.segment
                .word(self.clear.offset(self.size))
                .store(0, Relaxed);
            self.clear = self.clear.plus(16);
        }
    }

    /// Starts taking the line of the next frame from the reader, which is polling it.
    #[inline]
    fn expect_frame(&self) {
        self.segment.prefetch_for_write(self.next.offset(self.size));
    }

    fn read_limit(&mut self) {
        // The reader cannot be ahead of the writer, whatever it claims.
        let released = self.segment.word(RELEASED).load(Acquire).min(self.next.0);
        self.limit = Position(released).plus(self.size.0);
    }

    #[cold]
    fn look_for_room(&mut self, end: Position) -> bool {
        self.read_limit();
        self.refused = (end >= self.limit).then_some(end);
        self.refused.is_none()
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.refused.is_some()
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.segment.word(CLOSED).load(SeqCst) != 0
    }

    /// Asks to be woken when the frame that was refused fits. `false` if it already does.
    pub(crate) fn await_room(&mut self) -> bool {
        let Some(end) = self.refused else {
            return true;
        };
        self.segment.word(WANTS_ROOM).store(1, Relaxed);
        order();
        !self.look_for_room(end)
    }
}

pub(crate) struct Reader {
    segment: Segment,
    size: RingSize,
    next: Position,
    released: Position,
    /// The bits that the next header has besides label and length, unless mail comes first.
    flags: u64,
}

/// Why [`Reader::read`] went no further.
#[derive(Debug, PartialEq)]
enum Stop {
    Empty,
    Enough,
    /// The next frame is in the mailbox.
    Mail,
}

/// Where frames go.
pub(crate) trait Recipient {
    fn frame(&mut self, label: Label, payload: &[u8]);

    /// `false` leaves the piece, and all behind it, for a later read.
    fn piece(&mut self, _piece: Piece<'_>) -> bool {
        true
    }

    /// Whether to leave the other frames for a later read.
    fn has_enough(&mut self) -> bool {
        false
    }
}

impl<F: FnMut(Label, &[u8])> Recipient for F {
    #[inline(always)]
    fn frame(&mut self, label: Label, payload: &[u8]) {
        self(label, payload);
    }
}

/// After a shorter frame, asking the recipient would cost more than it could save.
const ASK_FROM: usize = 1024;

/// A header that the writer cannot have written.
#[derive(Debug)]
pub(crate) struct Corrupt;

impl Reader {
    pub(crate) fn new(segment: Segment, size: RingSize) -> Self {
        Self {
            segment,
            size,
            next: Position(0),
            released: Position(0),
            flags: PRESENT,
        }
    }

    #[inline]
    fn has_frame(&self) -> bool {
        self.segment.word(self.next.offset(self.size)).load(Relaxed) != 0
    }

    /// A frame has been read from the mailbox.
    #[inline]
    fn note_mail(&mut self) {
        self.flags ^= ODD_MAIL;
    }

    /// Lends frames to `to` until there is none, a ringful has been read or it has had enough. Calls
    /// `wake_writer` if it sleeps and there is now more room.
    #[inline]
    fn read(
        &mut self,
        to: &mut impl Recipient,
        mut wake_writer: impl FnMut(),
    ) -> Result<Stop, Corrupt> {
        let (size, stop) = (self.size, self.released.plus(self.size.0));
        loop {
            let at = self.next.offset(size);
            let header = self.segment.word(at).load(Acquire);
            let len = (header & LEN_MASK) as usize;
            let prefix = if header & PIECE == 0 {
                0
            } else {
                Piece::PREFIX
            };
            if header == 0 {
                return Ok(Stop::Empty);
            } else if header & PRESENT == 0 || len.wrapping_sub(prefix) > size.max_frame() {
                return Err(Corrupt);
            } else if (header ^ self.flags) & ODD_MAIL != 0 {
                return Ok(Stop::Mail);
            }
            let (start, next) = self.next.record(len, size);
            if prefix > 0 {
                let take = |record: &[u8]| to.piece(Piece::from_record(record));
                if !self.segment.lend(at + start, len, take) {
                    return Ok(Stop::Enough);
                }
                self.next = next;
            } else {
                // Lines come from the writer far faster when they are asked for all at once. After
                // a short frame, the one to fetch was cleared a while ago and will soon be polled.
                match len {
                    ..=SHORT => self.segment.prefetch(at + 2 * LINE),
                    _ => (LINE..len.min(PREFETCHED) + LINE)
                        .step_by(LINE)
                        .for_each(|line| self.segment.prefetch(at + line)),
                }
                self.next = next;
                self.segment.lend(at + start, len, |payload| {
                    to.frame(Label((header >> 32) as u32), payload)
                });
            }

            // Room goes back in batches. A writer that finds none has over a third of the ring
            // outstanding, so it never waits for less than a batch.
            if self.next >= self.released.plus(size.0 / 8) {
                if self.release() {
                    wake_writer();
                }
                if self.released >= stop {
                    return Ok(Stop::Enough);
                }
            }
            if len >= ASK_FROM && to.has_enough() {
                return Ok(Stop::Enough);
            }
        }
    }

    #[cold]
    fn release(&mut self) -> bool {
        self.released = self.next;
        self.segment.word(RELEASED).store(self.released.0, Release);
        order();
        let wants_room = self.segment.word(WANTS_ROOM);
        wants_room.load(Relaxed) != 0 && wants_room.swap(0, Relaxed) != 0
    }

    /// Tells the writer, before this returns, that it has been deleted.
    pub(crate) fn close(&self) {
        self.segment.word(CLOSED).store(1, SeqCst);
    }
}

/// A full fence between a store to one's own word and a load of the other side's. With one on each
/// side, at least one of the two sees the other's store, so no wake-up is lost.
#[inline]
pub(crate) fn order() {
    fence(SeqCst);
}

#[cfg(all(test, btl_loom))]
mod loom_tests;
#[cfg(all(test, not(btl_loom)))]
mod tests;
