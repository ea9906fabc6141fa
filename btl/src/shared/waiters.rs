//! Who is waiting for what.

use std::collections::BTreeMap;
use std::task::Waker;

use super::pipe::PipeId;
use crate::{OpId, Peer};

/// A change that somebody can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Interest {
    Inbox,
    /// Room in the peer's queue, or credit on one of its streams.
    Room(Peer),
    Readable(PipeId),
    Completed(OpId),
    Deleted(Peer),
    Closed,
    Woken,
}

/// Tells apart those who wait for the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat(u64);

#[derive(Default)]
pub(super) struct Waiters {
    waiting: BTreeMap<(Interest, Seat), Waker>,
    seats_taken: u64,
    /// To be woken once the lock is released, because a waker may run any code.
    pub(super) due: Vec<Waker>,
}

impl Waiters {
    pub(super) fn new_seat(&mut self) -> Seat {
        self.seats_taken += 1;
        Seat(self.seats_taken)
    }

    /// Returns the waker that had the seat, for the caller to drop outside the lock.
    pub(super) fn seat(&mut self, interest: Interest, seat: Seat, waker: &Waker) -> Option<Waker> {
        self.waiting.insert((interest, seat), waker.clone())
    }

    pub(super) fn unseat(&mut self, interest: Interest, seat: Seat) -> Option<Waker> {
        self.waiting.remove(&(interest, seat))
    }

    /// Wakes all who wait for it: waking just one would lose the wake-up if that one were cancelled.
    pub(super) fn wake(&mut self, interest: Interest) {
        let seats = (interest, Seat(0))..=(interest, Seat(u64::MAX));
        while let Some((&key, _)) = self.waiting.range(seats.clone()).next() {
            self.due.extend(self.waiting.remove(&key));
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.due
            .extend(std::mem::take(&mut self.waiting).into_values());
    }
}
