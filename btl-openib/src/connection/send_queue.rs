//! A queue pair's send side: chaining, selective signalling, and what each request holds.

use std::collections::VecDeque;

use btl::transport::Cause;

use crate::counters::Counters;
use crate::device::tag::{ITEM_MASK, WorkTag};
use crate::verbs::{POST_BATCH, QueuePair, SendRequest, Verbs};

/// At least one request in this many is signalled, so that the others' slots come back.
const SIGNAL_EVERY: u32 = 32;

/// A request of up to this length fits in any Ethernet frame, with the headers of RoCE and a tunnel.
const SHORT: u32 = 1280;

/// What has become of requests that need more than a short packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LongRequests {
    Untried,
    /// The first has this running number, and is not known to have arrived.
    Posted(u32),
    Passed,
}

pub(super) struct SendQueue<V: Verbs, T> {
    /// First, so that it is destroyed before what its requests hold.
    pub(super) qp: V::Qp,
    tag: WorkTag,
    depth: u32,
    /// What each request holds until it completes, oldest first.
    held: VecDeque<T>,
    /// The running number of the oldest.
    oldest: u32,
    /// The requests since the last signalled one. They will not complete by themselves.
    unsignalled: u32,
    /// Requests that wait for the next doorbell.
    chain: Vec<SendRequest>,
    /// The oldest request when [`SendQueue::stalled`] was last called, if there was one.
    oldest_seen: Option<u32>,
    /// The same for [`SendQueue::is_newly_full`].
    oldest_when_full: Option<u32>,
    pub(super) long: LongRequests,
}

impl<V: Verbs, T> SendQueue<V, T> {
    pub(super) fn new(qp: V::Qp, tag: WorkTag, depth: u32) -> Self {
        Self {
            depth: depth.min(qp.caps().send_depth),
            qp,
            tag,
            held: VecDeque::with_capacity(depth as usize),
            oldest: 0,
            unsignalled: 0,
            chain: Vec::with_capacity(POST_BATCH.min(depth as usize)),
            oldest_seen: None,
            oldest_when_full: None,
            long: LongRequests::Untried,
        }
    }

    #[inline]
    pub(super) fn outstanding(&self) -> u32 {
        self.held.len() as u32
    }

    pub(super) fn depth(&self) -> u32 {
        self.depth
    }

    /// Whether it is full, and a request has completed since this last answered so.
    pub(super) fn is_newly_full(&mut self) -> bool {
        self.room() == 0 && self.oldest_when_full.replace(self.oldest) != Some(self.oldest)
    }

    /// The number of the oldest request, if a completion is due that will cover it.
    pub(super) fn awaited(&self) -> Option<u32> {
        (self.outstanding() > self.unsignalled).then_some(self.oldest)
    }

    /// What the requests hold, if none has completed since the last call.
    pub(super) fn stalled(&mut self) -> impl Iterator<Item = &T> {
        let oldest = (!self.held.is_empty()).then_some(self.oldest);
        let is_stalled = std::mem::replace(&mut self.oldest_seen, oldest) == oldest;
        self.held.iter().filter(move |_| is_stalled)
    }

    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.depth - self.outstanding()
    }

    #[inline]
    pub(super) fn unsignalled(&self) -> u32 {
        self.unsignalled
    }

    #[inline]
    pub(super) fn chained(&self) -> usize {
        self.chain.len()
    }

    #[inline]
    pub(super) fn is_due_a_signal(&self) -> bool {
        self.unsignalled + 1 >= SIGNAL_EVERY.min(self.depth / 2)
    }

    /// Adds a request to the chain. There must be [room](Self::room).
    ///
    /// # Safety
    ///
    /// Its local memory must meet the terms of [`Verbs::post_send`] until `holds` comes back from
    /// [`retire`](Self::retire) or the queue is dropped; inline data, until the next doorbell.
    #[inline]
    pub(super) unsafe fn push(&mut self, mut request: SendRequest, holds: T) {
        let number = self.oldest.wrapping_add(self.outstanding());
        request.id = self.tag.id(number);
        if request.local.len > SHORT && self.long == LongRequests::Untried {
            self.long = LongRequests::Posted(number);
        }
        self.unsignalled = if request.signalled {
            0
        } else {
            self.unsignalled + 1
        };
        self.held.push_back(holds);
        self.chain.push(request);
    }

    /// Makes the chain end in a completion.
    pub(super) fn signal_last(&mut self) {
        if let Some(last) = self.chain.last_mut() {
            last.signalled = true;
            self.unsignalled = 0;
        }
    }

    /// Posts the chain.
    #[inline(always)]
    pub(super) fn doorbell(&mut self, verbs: &V, counters: &mut Counters) -> Result<(), Cause> {
        if self.chain.is_empty() {
            return Ok(());
        }
        // SAFETY: the callers of `push` vouched for the memory of each request.
        let posted = unsafe { verbs.post_send(&self.qp, &self.chain) };
        counters.doorbells += self.chain.len().div_ceil(POST_BATCH) as u64;
        counters.work_requests += self.chain.len() as u64;
        self.chain.clear();
        Ok(posted?)
    }

    /// Takes the oldest request, if the completion of the one numbered `completed` covers it.
    #[inline]
    pub(super) fn retire(&mut self, completed: u32) -> Option<T> {
        if completed.wrapping_sub(self.oldest) & ITEM_MASK >= self.outstanding() {
            return None;
        }
        if self.long == LongRequests::Posted(self.oldest) {
            self.long = LongRequests::Passed;
        }
        self.oldest = self.oldest.wrapping_add(1);
        self.held.pop_front()
    }

    /// Destroys the queue pair, after which the device uses nothing that was held.
    pub(super) fn destroy(self) -> VecDeque<T> {
        drop(self.qp);
        self.held
    }
}
