//! The word by which a ring's reader says that it has stopped polling, and wants its bell rung.
//!
//! A writer publishes a frame and then reads the word; a reader sets the word and then looks for a
//! frame. With a fence on each side, one of them sees the other's store. But the fence is most of
//! what a short frame costs in a *run*: frames that follow each other with nothing read between.
//! So a writer whose reader has kept polling says in the word that it leaves the fence out of runs.
//! A reader that parks then learns that a frame may be on its way with no bell, and looks again by
//! a timer until the writer has seen the word.
//!
//! ```text
//!              the reader parks                the reader parks
//!   POLLED ───────────────────────► PARKED ◄─────────────────────── UNFENCED
//!    │  ▲                              │                               ▲
//!    │  └──────────────────────────────┘                               │
//!    │       the writer rings the bell                                 │
//!    └─────────────────────────────────────────────────────────────────┘
//!                     the writer has fenced many times in runs
//! ```

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::{PARKING, order};
use crate::segment::Segment;

const POLLED: u64 = 0;
const PARKED: u64 = 1;
const UNFENCED: u64 = 2;

/// A reader that parks more often than once in this many frames never needs its timer.
pub(super) const FENCES_BEFORE_UNFENCED: u32 = if cfg!(all(test, btl_loom)) { 2 } else { 1024 };

/// The writer's side.
pub(crate) struct Unparker {
    segment: Segment,
    /// How many fences its runs have had since the reader last parked.
    fences: u32,
    /// Whether it has published since it last read.
    is_in_run: bool,
}

impl Unparker {
    pub(super) fn new(segment: Segment) -> Self {
        Self {
            segment,
            fences: 0,
            is_in_run: false,
        }
    }

    /// Follows the last of some frames, and answers whether the reader's bell is to be rung. If not,
    /// the reader will find them by itself.
    #[inline(always)]
    pub(crate) fn after_frames(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_in_run, true) {
            // A request or a reply arrives sooner with the fence than without.
            order();
            return self.unpark();
        }
        self.segment.word(PARKING).load(Relaxed) != UNFENCED && self.fence_in_run()
    }

    /// This end has read a frame, so its next is not part of a run.
    #[inline]
    pub(super) fn end_run(&mut self) {
        self.is_in_run = false;
    }

    #[inline(never)]
    fn fence_in_run(&mut self) -> bool {
        order();
        self.fences += 1;
        if self.fences == FENCES_BEFORE_UNFENCED {
            self.fences = 0;
            // It fails if the reader has parked.
            let word = self.segment.word(PARKING);
            let _ = word.compare_exchange(POLLED, UNFENCED, Relaxed, Relaxed);
        }
        self.unpark()
    }

    /// Whether the reader's bell is to be rung; `true` once for each time that it parked. Unlike
    /// [`Self::after_frames`], it may miss a reader that is parking now.
    #[inline]
    pub(crate) fn unpark(&mut self) -> bool {
        let word = self.segment.word(PARKING);
        let is_parked = word.load(Relaxed) == PARKED;
        if is_parked {
            word.swap(POLLED, Release);
            self.fences = 0;
        }
        is_parked
    }
}

/// The reader's side.
pub(crate) struct Parker {
    segment: Segment,
    unfenced_at: Option<Instant>,
}

impl Parker {
    pub(super) fn new(segment: Segment) -> Self {
        Self {
            segment,
            unfenced_at: None,
        }
    }

    /// Asks the writer to ring the bell for its next frame. The reader must then look once more.
    pub(super) fn park(&mut self) {
        match self.segment.word(PARKING).swap(PARKED, Acquire) {
            PARKED => {}
            before => self.unfenced_at = (before == UNFENCED).then(Instant::now),
        }
        order();
    }

    /// When the reader parked on a writer that ran no fence, unless that writer is known to have
    /// seen it. A frame from about then may arrive with no bell.
    pub(crate) fn unfenced_at(&self) -> Option<Instant> {
        self.unfenced_at
    }
}
