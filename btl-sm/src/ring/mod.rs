//! A ring of frames from one process to another.
//!
//! ```text
//! segment: released | parked | wants room | single copy | ring of `size` bytes | slack
//! record:  header:u64 = label:32 lap:12 length:20, then the payload
//! ```
//!
//! The reader polls the next record's header itself, so that a short message costs one cache
//! line's journey. A header counts if it names the current lap. Old payload could look like one,
//! so before it publishes a record the writer checks the word where the next will start, and
//! clears it if need be. That is a read of a line that both sides hold, where clearing every time
//! would take the line from the reader.
//!
//! A record never wraps: the last of a lap may run on into the slack.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use btl::transport::Label;

use crate::segment::{Segment, fence};

const LINE: usize = 64;
const HEADER: usize = 8;
const LEN_BITS: u32 = 20;
const LEN_MASK: u64 = (1 << LEN_BITS) - 1;
const LAP_MASK: u64 = 0xfff << LEN_BITS;

// The control words are two lines apart, because processors fetch lines in pairs.
/// How far the reader has come.
const RELEASED: usize = 0;
/// Set while the reader is not polling this ring, and wants its bell rung.
const PARKED: usize = 2 * LINE;
/// Set while the writer sleeps for want of room.
const WANTS_ROOM: usize = 4 * LINE;
/// Where the words of [`crate::single_copy`] start.
pub(crate) const SINGLE_COPY: usize = 6 * LINE;
const DATA: usize = 8 * LINE;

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
        (self.0 / 4).min(16 << 10)
    }

    pub(crate) fn segment_len(self) -> usize {
        DATA + self.0 + self.max_frame() + LINE
    }
}

/// A place in the ring. Both sides step through the same ones.
#[derive(Clone, Copy)]
struct Cursor {
    /// The bytes in all earlier laps.
    lap_start: u64,
    offset: usize,
    /// The lap as headers name it; never 0.
    lap: u64,
}

impl Cursor {
    const START: Self = Self {
        lap_start: 0,
        offset: 0,
        lap: 1 << LEN_BITS,
    };

    #[inline]
    fn position(self) -> u64 {
        self.lap_start + self.offset as u64
    }

    #[inline]
    fn is_header(self, word: u64) -> bool {
        word & LAP_MASK == self.lap
    }

    /// Where the payload of a record of `len` bytes starts, and the cursor after that record.
    #[inline]
    fn record(self, len: usize, size: RingSize) -> (usize, Self) {
        let (payload, end);
        if len <= LINE - HEADER {
            // If another record like this one would straddle two lines, it starts on the next.
            let room = (HEADER + len + 15) & !15;
            let after = self.offset + room;
            payload = self.offset + HEADER;
            end = if after % LINE + room > LINE {
                after.next_multiple_of(LINE)
            } else {
                after
            };
        } else {
            // A long payload stays off the line that the reader is polling.
            payload = if len >= 4 * LINE {
                (self.offset | (LINE - 1)) + 1
            } else {
                self.offset + HEADER
            };
            end = (payload + len + LINE - 1) & !(LINE - 1);
        }
        (
            payload,
            if end < size.0 {
                Self {
                    offset: end,
                    ..self
                }
            } else {
                self.next_lap(size)
            },
        )
    }

    #[cold]
    fn next_lap(self, size: RingSize) -> Self {
        let lap = if self.lap == LAP_MASK {
            Self::START.lap
        } else {
            self.lap + (1 << LEN_BITS)
        };
        Self {
            lap_start: self.lap_start + size.0 as u64,
            offset: 0,
            lap,
        }
    }
}

pub(crate) struct Writer {
    segment: Segment,
    size: RingSize,
    cursor: Cursor,
    /// Records must end before this position, going by the last look at the reader.
    limit: u64,
    /// Where the last frame would have ended, if it found no room.
    refused: Option<u64>,
}

impl Writer {
    pub(crate) fn new(segment: Segment, size: RingSize) -> Self {
        Self {
            segment,
            size,
            cursor: Cursor::START,
            limit: size.0 as u64,
            refused: None,
        }
    }

    pub(crate) fn size(&self) -> RingSize {
        self.size
    }

    /// Publishes a frame of at most `max_frame` bytes, if there is room.
    #[inline]
    pub(crate) fn write(&mut self, label: Label, payload: &[u8]) -> bool {
        let (start, next) = self.cursor.record(payload.len(), self.size);
        if next.position() >= self.limit && !self.look_for_room(next.position()) {
            return false;
        }
        let following = self.segment.word(DATA + next.offset);
        if next.is_header(following.load(Relaxed)) {
            following.store(0, Relaxed);
        }
        self.segment.write(DATA + start, payload);
        let header = u64::from(label.0) << 32 | self.cursor.lap | payload.len() as u64;
        self.segment
            .word(DATA + self.cursor.offset)
            .store(header, Release);
        self.cursor = next;
        true
    }

    /// In a run of short frames, claims a line ahead so that its journey overlaps with the others'.
    #[inline]
    pub(crate) fn prepare_for_more(&self) {
        self.segment
            .prefetch_for_write(DATA + self.cursor.offset + 4 * LINE);
    }

    #[cold]
    fn look_for_room(&mut self, end: u64) -> bool {
        // The reader cannot be ahead of the writer, whatever it claims.
        let released = self
            .segment
            .word(RELEASED)
            .load(Acquire)
            .min(self.cursor.position());
        self.limit = released + self.size.0 as u64;
        self.refused = (end >= self.limit).then_some(end);
        self.refused.is_none()
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.refused.is_some()
    }

    /// Whether the reader's bell is to be rung; `true` once for each time that it parked.
    ///
    /// Only after [`order`] is the answer sure to hold for the frames written before.
    #[inline]
    pub(crate) fn unpark_reader(&self) -> bool {
        let parked = self.segment.word(PARKED);
        parked.load(Relaxed) != 0 && parked.swap(0, Relaxed) != 0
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
    cursor: Cursor,
    released: u64,
}

/// A header that the writer cannot have written.
#[derive(Debug)]
pub(crate) struct Corrupt;

impl Reader {
    pub(crate) fn new(segment: Segment, size: RingSize) -> Self {
        Self {
            segment,
            size,
            cursor: Cursor::START,
            released: 0,
        }
    }

    #[inline]
    pub(crate) fn has_frame(&self) -> bool {
        self.cursor
            .is_header(self.segment.word(DATA + self.cursor.offset).load(Relaxed))
    }

    /// Lends frames to `deliver` until there is none or a ringful has been read. Calls `wake_writer`
    /// if it sleeps and there is now more room.
    #[inline]
    pub(crate) fn read(
        &mut self,
        mut deliver: impl FnMut(Label, &[u8]),
        mut wake_writer: impl FnMut(),
    ) -> Result<(), Corrupt> {
        let stop = self.released + self.size.0 as u64;
        loop {
            let header = self.segment.word(DATA + self.cursor.offset).load(Acquire);
            if !self.cursor.is_header(header) {
                return Ok(());
            }
            let len = (header & LEN_MASK) as usize;
            if len > self.size.max_frame() {
                return Err(Corrupt);
            }
            let start;
            (start, self.cursor) = self.cursor.record(len, self.size);
            self.segment.lend(DATA + start, len, |payload| {
                deliver(Label((header >> 32) as u32), payload)
            });

            // Room goes back in batches. A writer that finds none has over half the ring
            // outstanding, so it never waits for less than a batch.
            if self.cursor.position() - self.released >= self.size.0 as u64 / 8 {
                if self.release() {
                    wake_writer();
                }
                if self.released >= stop {
                    return Ok(());
                }
            }
        }
    }

    #[cold]
    fn release(&mut self) -> bool {
        self.released = self.cursor.position();
        self.segment.word(RELEASED).store(self.released, Release);
        order();
        let wants_room = self.segment.word(WANTS_ROOM);
        wants_room.load(Relaxed) != 0 && wants_room.swap(0, Relaxed) != 0
    }

    /// Asks the writer to ring the bell for its next frame. Call [`order`] and then
    /// [`Reader::has_frame`] before relying on that.
    pub(crate) fn park(&self) {
        self.segment.word(PARKED).store(1, Relaxed);
    }
}

/// Stands between "publish mine" and "look at yours". With one on each side, at least one of the
/// two sees what the other published, and so no wake-up is lost.
#[inline]
pub(crate) fn order() {
    fence(SeqCst);
}

#[cfg(all(test, btl_loom))]
mod loom_tests;
#[cfg(all(test, not(btl_loom)))]
mod tests;
