//! Who is waiting for what.
//!
//! What only one caller can have, such as a message, wakes one. If that one is cancelled, or is a
//! future that nobody polls, the next is woken in its place.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::filter::Filter;
use super::pipe::PipeId;
use crate::{OpId, Peer};

/// A woken waiter that has not come back after one or two of these is taken to be stale.
const STALE_AFTER: Duration = Duration::from_millis(1);

/// A change that somebody can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WaitFor {
    Inbox(Filter),
    /// A stream on this channel that a peer has opened.
    Stream(u16),
    Room(Peer, Queue),
    Readable(PipeId),
    Writable(PipeId),
    Completed(OpId),
    Deleted(Peer),
    Closed,
}

/// The two bounds on what is accepted for a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Queue {
    Messages,
    OneSided,
}

impl WaitFor {
    pub(super) const KINDS: usize = 4;

    /// Waits of one kind tend to last alike.
    pub(super) fn kind(self) -> usize {
        match self {
            Self::Inbox(_) => 0,
            Self::Readable(_) => 1,
            Self::Completed(_) => 2,
            _ => 3,
        }
    }

    /// Whether its waiters are woken one at a time.
    fn is_queue(self) -> bool {
        matches!(self, Self::Inbox(_) | Self::Stream(_) | Self::Room(..))
    }
}

/// Tells apart those who wait for the same thing. The lowest has waited longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WaiterId(u64);

type Key = (WaitFor, WaiterId);

#[derive(Default)]
pub(super) struct Waiters {
    waiting: BTreeMap<Key, Waker>,
    seats_taken: u64,
    /// Those that were woken ahead of others and have not come back: before the last check for
    /// stale ones, and since.
    woken: [BTreeSet<Key>; 2],
    next_check: Option<Instant>,
    /// To be woken once the lock is released, because a waker may run any code.
    pub(super) due: Vec<Waker>,
}

fn keys_in(interests: RangeInclusive<WaitFor>) -> RangeInclusive<Key> {
    (*interests.start(), WaiterId(0))..=(*interests.end(), WaiterId(u64::MAX))
}

impl Waiters {
    #[inline]
    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn new_waiter_id(&mut self) -> WaiterId {
        self.seats_taken += 1;
        WaiterId(self.seats_taken)
    }

    /// Registers a waiter. Returns its earlier waker, for the caller to drop outside the lock.
    pub(super) fn insert(
        &mut self,
        interest: WaitFor,
        waiter_id: WaiterId,
        waker: &Waker,
    ) -> Option<Waker> {
        self.note_return((interest, waiter_id));
        self.waiting.insert((interest, waiter_id), waker.clone())
    }

    /// Removes a waiter that has succeeded. One that waited for room wakes the next, since more may
    /// be left.
    pub(super) fn finish(&mut self, interest: WaitFor, waiter_id: WaiterId) -> Option<Waker> {
        self.remove((interest, waiter_id), matches!(interest, WaitFor::Room(..)))
    }

    pub(super) fn cancel(&mut self, interest: WaitFor, waiter_id: WaiterId) -> Option<Waker> {
        self.remove((interest, waiter_id), interest.is_queue())
    }

    fn remove(&mut self, key: Key, passes_on: bool) -> Option<Waker> {
        self.note_return(key);
        let waker = self.waiting.remove(&key);
        if passes_on && waker.is_none() {
            self.wake_one(key.0);
        }
        waker
    }

    fn note_return(&mut self, key: Key) {
        if self.next_check.is_some() {
            for set in &mut self.woken {
                set.remove(&key);
            }
        }
    }

    /// Wakes the one that has waited longest.
    #[inline]
    pub(super) fn wake_one(&mut self, interest: WaitFor) {
        if self.waiting.is_empty() {
            return;
        }
        let mut queue = self.waiting.range(keys_in(interest..=interest));
        if let Some((&key, _)) = queue.next() {
            if queue.next().is_some() {
                self.woken[1].insert(key);
                (self.next_check).get_or_insert_with(|| Instant::now() + STALE_AFTER);
            }
            self.due.extend(self.waiting.remove(&key));
        }
    }

    /// Wakes all who wait for it.
    pub(super) fn wake(&mut self, interest: WaitFor) {
        self.wake_range(interest..=interest);
    }

    /// Wakes all who wait for something that a peer's end puts out of reach.
    pub(super) fn wake_for_end(&mut self, peer: Peer) {
        let (first, last) = Filter::of_peer(peer).into_inner();
        self.wake_range(WaitFor::Inbox(first)..=WaitFor::Inbox(last));
        self.wake_range(
            WaitFor::Room(peer, Queue::Messages)..=WaitFor::Room(peer, Queue::OneSided),
        );
    }

    fn wake_range(&mut self, interests: RangeInclusive<WaitFor>) {
        while let Some((&key, _)) = self.waiting.range(keys_in(interests.clone())).next() {
            self.due.extend(self.waiting.remove(&key));
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.due
            .extend(std::mem::take(&mut self.waiting).into_values());
    }

    /// When [`Waiters::replace_stale`] has work.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_check
    }

    #[inline]
    pub(super) fn replace_stale(&mut self) {
        if self
            .next_check
            .take_if(|due| *due <= Instant::now())
            .is_some()
        {
            let recent = std::mem::take(&mut self.woken[1]);
            self.next_check = (!recent.is_empty()).then(|| Instant::now() + STALE_AFTER);
            for (interest, _) in std::mem::replace(&mut self.woken[0], recent) {
                self.wake_one(interest);
            }
        }
    }
}
