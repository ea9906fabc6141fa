//! The messages that a poll has collected, until Open MPI has seen them.
//!
//! ```text
//! record: header:u64 = length:32 endpoint:24 tag:8, then the payload, padded to whole words, and one more
//! ```
//!
//! The spare word is for ob1 of 5.0, which writes just past the end of an answer about a communicator.

use std::mem::MaybeUninit;

use btl::Peer;

use crate::host::{self, EndpointId};

type Words = Vec<MaybeUninit<u64>>;

/// The room that is kept after a burst, in words.
const KEPT: usize = 1 << 18;

#[inline(always)]
fn record_words(len: usize) -> usize {
    (len + 23) / 8
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// One is being handed over from `next` on, and the other takes what comes meanwhile.
    batches: [Words; 2],
    /// Which of them is being handed over.
    current: bool,
    next: usize,
    /// Earlier batches, which a callback that has polled is still reading.
    retired: Vec<Words>,
    /// How many callbacks are running, one inside the other.
    depth: usize,
    /// The thread that they run on. Messages from two would reach ob1 out of order.
    thread: libc::pthread_t,
}

/// A message that stays where it is until [`Inbox::give_back`].
pub(crate) struct Lent {
    header: u64,
    data: *mut u8,
}

impl Inbox {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.batches[0].len() + self.batches[1].len() == self.next
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, from: Peer, tag: u8, data: &[u8]) {
        let len = u32::try_from(data.len()).expect("no fragment has 4 GiB");
        let header = u64::from(len) << 32 | (from.index() as u64) << 8 | u64::from(tag);
        let words = record_words(data.len());
        let later = &mut self.batches[usize::from(!self.current)];
        later.reserve(words);
        // SAFETY: the room has just been reserved, and its elements need no initial value.
        unsafe {
            let end = later.as_mut_ptr().add(later.len());
            end.write(MaybeUninit::new(header));
            let (into, from) = (end.add(1).cast::<u8>(), data.as_ptr());
            if let Some(tail @ ..=16) = data.len().checked_sub(16) {
                // Two overlapping moves cost less than the call to memcpy.
                into.copy_from_nonoverlapping(from, 16);
                into.add(tail).copy_from_nonoverlapping(from.add(tail), 16);
            } else {
                into.copy_from_nonoverlapping(from, data.len());
            }
            later.set_len(later.len() + words);
        }
    }

    /// Starts handing messages over, unless another thread is at it. Those that come meanwhile wait
    /// for the next call, so that each call ends.
    #[inline(always)]
    pub(crate) fn begin(&mut self) -> bool {
        if !self.is_callers() {
            return false;
        }
        let current = &mut self.batches[usize::from(self.current)];
        if self.next == current.len() {
            if self.depth > 0 {
                self.retired.push(std::mem::take(current));
            }
            current.clear();
            current.shrink_to(KEPT);
            (self.current, self.next) = (!self.current, 0);
        }
        true
    }

    #[inline(always)]
    fn is_callers(&mut self) -> bool {
        !host::uses_threads() || {
            // SAFETY: it has no precondition.
            let thread = unsafe { libc::pthread_self() };
            if self.depth == 0 {
                self.thread = thread;
            }
            self.thread == thread
        }
    }

    /// The next message. It follows a [`Inbox::begin`] or a [`Inbox::give_back`] under one lock.
    #[inline(always)]
    pub(crate) fn lend(&mut self) -> Option<Lent> {
        let current = &mut self.batches[usize::from(self.current)];
        (self.next < current.len()).then(|| {
            // SAFETY: `next` is at a record's header, which `push` has written.
            let (header, data) = unsafe {
                let record = current.as_mut_ptr().add(self.next);
                (record.read().assume_init(), record.add(1).cast())
            };
            self.next += record_words((header >> 32) as usize);
            self.depth += 1;
            Lent { header, data }
        })
    }

    #[inline(always)]
    pub(crate) fn give_back(&mut self) {
        self.depth -= 1;
        if self.depth == 0 && !self.retired.is_empty() {
            self.retired.clear();
        }
    }
}

impl Lent {
    /// Runs the tag's callback. The lock must not be held, since the callback may send.
    #[inline(always)]
    pub(crate) fn deliver(self) {
        let from = EndpointId::at((self.header as u32 >> 8) as usize);
        let (tag, len) = (self.header as u8, (self.header >> 32) as usize);
        // SAFETY: the inbox keeps the bytes, and lends them to nobody else.
        unsafe { host::rs_host_deliver(from, tag, self.data, len) }
    }
}
