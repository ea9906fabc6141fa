//! The shared words through which the two sides of a copy keep out of each other's way.
//!
//! They divide a long get. The receiver claims pieces from the front and reads them. The sender, if
//! it is polling, claims pieces from the back and writes them. Neither waits for the other to turn up.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::ring::{SINGLE_COPY, order};
use crate::segment::Segment;

const STATE: usize = SINGLE_COPY;
/// The token of the sender's published region that is being copied.
const REGION: usize = SINGLE_COPY + 8;
/// Where it lands in the receiver's memory.
const DESTINATION: usize = SINGLE_COPY + 16;
/// Set by the receiver if it can read the sender's memory.
const READABLE: usize = SINGLE_COPY + 24;
/// Set by the receiver while it does.
const READING: usize = SINGLE_COPY + 32;
/// Set by the sender when it takes all its offers back.
const WITHDRAWN: usize = SINGLE_COPY + 40;
/// Set by the ring's writer to the token of the reader's published region that it is copying.
const TOUCHED: usize = SINGLE_COPY + 48;
/// Where the copy starts in that region.
const OFFSET: usize = SINGLE_COPY + 56;
/// How many bytes of the region are copied.
const LENGTH: usize = SINGLE_COPY + 64;
/// Set by the receiver to the position before which it wants no piece of an offered message.
const UNWANTED_BEFORE: usize = SINGLE_COPY + 72;

/// Bounds the time for which one `progress` copies.
pub(super) const MAX_PIECE: usize = 2 << 20;

/// Pieces from `front` up to `back` are unclaimed. The epoch keeps a claim meant for one copy
/// from succeeding on the next.
#[derive(Clone, Copy, PartialEq)]
struct State {
    epoch: u64,
    front: usize,
    back: usize,
    /// The sender is writing the piece at `back`.
    writing: bool,
}

impl State {
    const INDEX_BITS: u32 = 20;
    const INDEX_MASK: u64 = (1 << Self::INDEX_BITS) - 1;

    fn unpack(word: u64) -> Self {
        Self {
            writing: word & 1 != 0,
            front: (word >> 1 & Self::INDEX_MASK) as usize,
            back: (word >> (1 + Self::INDEX_BITS) & Self::INDEX_MASK) as usize,
            epoch: word >> (1 + 2 * Self::INDEX_BITS),
        }
    }

    fn pack(self) -> u64 {
        let indices = (self.epoch << Self::INDEX_BITS | self.back as u64) << Self::INDEX_BITS;
        (indices | self.front as u64) << 1 | u64::from(self.writing)
    }
}

/// How a message of this length is cut: in halves, unless that makes the pieces too long.
#[derive(Clone, Copy)]
pub(crate) struct Pieces(pub(crate) usize);

impl Pieces {
    fn size(self) -> usize {
        let fewest_bytes = self.0.div_ceil(State::INDEX_MASK as usize);
        self.0
            .div_ceil(2)
            .clamp(1, MAX_PIECE)
            .max(fewest_bytes)
            .next_multiple_of(4096)
    }

    fn count(self) -> usize {
        self.0.div_ceil(self.size())
    }

    fn get(self, index: usize) -> Option<Range<usize>> {
        let start = index * self.size();
        (start < self.0).then(|| start..self.0.min(start + self.size()))
    }
}

/// The bytes of a published region that are copied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Wanted {
    pub(crate) token: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// What the receiver is to do next.
pub(crate) enum ReceiverStep {
    Read(Range<usize>),
    /// The sender is writing the last piece.
    Wait,
    Done,
    Corrupt,
}

/// The words in one ring's segment; they serve the messages that flow the way the ring does.
pub(crate) struct Job(pub(crate) Segment);

impl Job {
    fn state(&self) -> State {
        State::unpack(self.0.word(STATE).load(SeqCst))
    }

    fn change(&self, from: State, to: State) -> bool {
        self.0
            .word(STATE)
            .compare_exchange(from.pack(), to.pack(), SeqCst, SeqCst)
            .is_ok()
    }

    fn flag(&self, at: usize) -> bool {
        self.0.word(at).load(SeqCst) != 0
    }

    fn set_flag(&self, at: usize, on: bool) {
        self.0.word(at).store(on.into(), SeqCst);
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.flag(READABLE)
    }

    pub(crate) fn set_readable(&self, readable: bool) {
        self.set_flag(READABLE, readable);
    }

    pub(crate) fn unwanted_before(&self) -> u64 {
        self.0.word(UNWANTED_BEFORE).load(Relaxed)
    }

    pub(crate) fn set_unwanted_before(&self, position: u64) {
        self.0.word(UNWANTED_BEFORE).store(position, Relaxed);
    }

    /// Receiver: opens a copy to the sender's help.
    pub(crate) fn publish(&self, wanted: Wanted, destination: u64, pieces: Pieces) {
        self.0.word(REGION).store(wanted.token, Relaxed);
        self.0.word(OFFSET).store(wanted.offset, Relaxed);
        self.0.word(LENGTH).store(wanted.len, Relaxed);
        self.0.word(DESTINATION).store(destination, Relaxed);
        let epoch = self.state().epoch + 1;
        let state = State {
            epoch,
            front: 0,
            back: pieces.count(),
            writing: false,
        };
        self.0.word(STATE).store(state.pack(), SeqCst);
    }

    /// Receiver: claims the next piece, if there is one.
    pub(crate) fn next_turn(&self, pieces: Pieces) -> ReceiverStep {
        let state = self.state();
        match pieces.get(state.front) {
            _ if state.front >= state.back && state.writing => ReceiverStep::Wait,
            _ if state.front >= state.back => ReceiverStep::Done,
            Some(piece)
                if self.change(
                    state,
                    State {
                        front: state.front + 1,
                        ..state
                    },
                ) =>
            {
                ReceiverStep::Read(piece)
            }
            Some(_) => ReceiverStep::Wait,
            None => ReceiverStep::Corrupt,
        }
    }

    /// Receiver: whether there is nothing to do but wait for the sender.
    pub(crate) fn is_with_sender(&self) -> bool {
        let state = self.state();
        state.front >= state.back && state.writing
    }

    /// Receiver: runs `read` unless the sender has taken its offers back, and keeps it from
    /// letting their memory go meanwhile. Borrowed memory goes all the same, so the read counts only
    /// if the offers still stand afterwards.
    pub(crate) fn while_offered<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        self.set_flag(READING, true);
        let result = (!self.flag(WITHDRAWN)).then(read);
        order();
        let result = result.filter(|_| !self.flag(WITHDRAWN));
        self.set_flag(READING, false);
        result
    }

    /// Runs `copy` on the other side's published region with this token.
    pub(crate) fn while_touching<T>(&self, token: u64, copy: impl FnOnce() -> T) -> T {
        self.0.word(TOUCHED).store(token, SeqCst);
        order();
        let result = copy();
        self.0.word(TOUCHED).store(0, SeqCst);
        result
    }

    pub(crate) fn touched(&self) -> Option<u64> {
        Some(self.0.word(TOUCHED).load(SeqCst)).filter(|&token| token != 0)
    }

    /// Receiver: leaves no piece to claim, not even one that the sender hands back.
    pub(crate) fn stop(&self) {
        self.0.word(STATE).fetch_or(State::INDEX_MASK << 1, SeqCst);
    }

    /// Receiver: ends a copy that it will read no more of, and answers whether every piece was
    /// copied. `None` while the sender is writing.
    pub(crate) fn end(&self) -> Option<bool> {
        let before = self.state();
        if before.writing {
            return None;
        } else if before.front == before.back {
            return Some(true);
        }
        self.stop();
        (!self.is_writing()).then_some(false)
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.state().writing
    }

    /// Sender: claims the last piece of the copy, and gives its source, bytes and destination.
    pub(crate) fn claim<T>(
        &self,
        find: impl FnOnce(Wanted) -> Option<(T, Pieces)>,
    ) -> Option<(T, Range<usize>, u64)> {
        let state = self.state();
        if state.front >= state.back || state.writing {
            return None;
        }
        let [token, offset, len] = [REGION, OFFSET, LENGTH].map(|at| self.0.word(at).load(Relaxed));
        let (source, pieces) = find(Wanted { token, offset, len })?;
        let piece = pieces.get(state.back - 1)?;
        let destination = self
            .0
            .word(DESTINATION)
            .load(Relaxed)
            .wrapping_add(piece.start as u64);
        let claimed = State {
            back: state.back - 1,
            writing: true,
            ..state
        };
        self.change(state, claimed)
            .then_some((source, piece, destination))
    }

    /// Sender: ends the claim. A piece that was not written is the receiver's to read.
    pub(crate) fn unclaim(&self, written: bool) {
        let hand_back = u64::from(!written) << (1 + State::INDEX_BITS);
        self.0
            .word(STATE)
            .fetch_add(hand_back.wrapping_sub(1), SeqCst);
    }

    /// Sender: takes all offers back. Their memory may go once `is_reading` is false.
    pub(crate) fn withdraw_all(&self) {
        self.set_flag(WITHDRAWN, true);
    }

    pub(crate) fn is_reading(&self) -> bool {
        self.flag(READING)
    }
}

#[cfg(all(test, not(btl_loom)))]
mod tests {
    use super::*;

    const WANTED: Wanted = Wanted {
        token: 7,
        offset: 8,
        len: 9,
    };

    fn job(len: usize) -> (Job, Pieces) {
        let job = Job(Segment::for_tests(4096));
        job.publish(WANTED, 1000, Pieces(len));
        (job, Pieces(len))
    }

    #[test]
    fn every_byte_is_copied_once_whoever_turns_up() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (job, pieces) = job(rng.usize(1..1 << 30) >> rng.u32(..20) | 1);
            let (mut copied, mut claimed) = (Vec::new(), None);
            loop {
                if rng.bool() {
                    match job.next_turn(pieces) {
                        ReceiverStep::Read(piece) => copied.push(piece),
                        ReceiverStep::Wait => assert!(claimed.is_some()),
                        ReceiverStep::Done => break,
                        ReceiverStep::Corrupt => panic!("seed {seed}"),
                    }
                } else if let Some(piece) = claimed.take() {
                    let written = rng.bool();
                    copied.extend(written.then_some(piece));
                    job.unclaim(written);
                } else if let Some(((), piece, at)) =
                    job.claim(|wanted| (wanted == WANTED).then_some(((), pieces)))
                {
                    assert_eq!(at, 1000 + piece.start as u64);
                    claimed = Some(piece);
                }
            }
            copied.sort_by_key(|piece| piece.start);
            let end = copied
                .iter()
                .try_fold(0, |end, piece| (piece.start == end).then_some(piece.end));
            assert_eq!((end, claimed), (Some(pieces.0), None), "seed {seed}");
        }
    }

    #[test]
    fn a_stopped_copy_gives_out_no_piece_but_shows_the_one_in_hand() {
        let (job, pieces) = job(64 << 20);
        assert!(job.claim(|_| Some(((), pieces))).is_some());
        job.stop();
        assert!(job.is_writing());
        job.unclaim(false);
        assert!(!job.is_writing());
        assert!(job.claim(|_| Some(((), pieces))).is_none());
    }

    #[test]
    fn a_read_that_a_withdrawal_overtakes_does_not_count() {
        let (job, _) = job(1);
        assert_eq!(job.while_offered(|| job.withdraw_all()), None);
    }

    #[test]
    fn nothing_is_read_after_a_withdrawal() {
        let (job, _) = job(1);
        assert_eq!(job.while_offered(|| job.is_reading()), Some(true));
        job.withdraw_all();
        assert_eq!((job.while_offered(|| ()), job.is_reading()), (None, false));
    }
}
