//! Registered buffers that packets arrive in: a connection's own, and those of a shared queue.

use std::sync::atomic::{AtomicU64, Ordering};

use btl::transport::Cause;

use super::{Domain, Pages, Registered};
use crate::device::tag::{Posted, WorkTag};
use crate::protocol::credit::SharedCredits;
use crate::protocol::packet::{HEADER, Header, stride};
use crate::verbs::{Access, PostResult, RecvRequest, SrqTag, Verbs};

/// Equal buffers for one receive queue.
pub(crate) struct ReceiveBuffers<V: Verbs> {
    memory: Registered<V>,
    tag: WorkTag,
    stride: usize,
    count: u32,
    /// Those that are not posted.
    spent: Vec<RecvRequest>,
}

impl<V: Verbs> ReceiveBuffers<V> {
    pub(crate) fn new(
        domain: &Domain<V>,
        pages: &mut Pages,
        tag: WorkTag,
        size: u32,
        count: u32,
    ) -> Result<Self, Cause> {
        let stride = stride(size);
        let len = stride.saturating_mul(count as usize);
        let access = Access::LOCAL_WRITE | Access::RELAXED;
        let mut buffers = Self {
            memory: domain.register_next(pages, len, access, "receive buffers")?,
            tag,
            stride,
            count,
            spent: Vec::with_capacity(count as usize),
        };
        for index in 0..count {
            buffers.spend(index, 0);
        }
        Ok(buffers)
    }

    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    pub(crate) fn posted(&self) -> u32 {
        self.count.saturating_sub(self.unposted())
    }

    pub(crate) fn unposted(&self) -> u32 {
        self.spent.len() as u32
    }

    /// Records a buffer's completion. Its packet may be read until the next `repost`.
    #[inline]
    pub(crate) fn spend(&mut self, index: u32, len: u32) -> *const [u8] {
        let offset = index as usize * self.stride;
        self.spent.push(RecvRequest {
            id: self.tag.id(index),
            buffer: self.memory.piece(offset, self.stride),
        });
        let len = self.stride.min(len as usize);
        std::ptr::slice_from_raw_parts(self.memory.at(offset, len), len)
    }

    #[inline]
    pub(crate) fn repost(
        &mut self,
        post: impl FnOnce(&[RecvRequest]) -> PostResult,
    ) -> Result<(), Cause> {
        if self.spent.is_empty() {
            return Ok(());
        }
        let outcome = post(&self.spent);
        let posted = outcome.map_or_else(|error| error.posted, |()| self.spent.len());
        self.spent.drain(..posted);
        Ok(outcome?)
    }
}

/// A shared receive queue.
///
/// A buffer's header is zeroed before it is posted. Some drivers never complete the receive that a
/// destroyed queue pair had begun, and the header then shows whose packet the buffer holds.
pub(crate) struct SharedQueue<V: Verbs> {
    pub(crate) srq: V::Srq,
    pub(crate) buffers: ReceiveBuffers<V>,
    pub(crate) credits: SharedCredits,
    /// Buffers that were found again. A driver may have kept their slots in the queue.
    reclaimed: u32,
}

impl<V: Verbs> SharedQueue<V> {
    pub(super) fn new(
        domain: &Domain<V>,
        class: usize,
        size: u32,
        count: u32,
    ) -> Result<Self, Cause> {
        let (verbs, tag) = (&domain.verbs, WorkTag::new(Posted::SharedReceive, 0, class));
        let mut pages = Pages::map([stride(size) * count as usize], "receive buffers")?;
        let mut queue = Self {
            buffers: ReceiveBuffers::new(domain, &mut pages, tag, size, count)?,
            srq: verbs.create_srq(&domain.pd, count, SrqTag(class as u32))?,
            credits: SharedCredits::new(count),
            reclaimed: 0,
        };
        queue.post(verbs)?;
        // Not every driver can tell when the queue is empty, and only a hint is lost.
        if let Err(error) = verbs.arm_srq(&queue.srq, 1) {
            tracing::debug!(%error, "cannot watch a shared receive queue");
        }
        Ok(queue)
    }

    #[inline]
    fn header(&self, index: u32) -> &AtomicU64 {
        let start = (self.buffers.memory).at(index as usize * self.buffers.stride, HEADER);
        // SAFETY: `at` checks the range, a buffer starts on a cache line, and no packet is lent
        // while `self` is.
        unsafe { AtomicU64::from_ptr(start.cast()) }
    }

    #[inline]
    pub(super) fn repost(&mut self, verbs: &V) -> Result<(), Cause> {
        for request in &self.buffers.spent {
            (self.header(WorkTag::of(request.id).item)).store(0, Ordering::Relaxed);
        }
        self.post(verbs)
    }

    #[inline]
    fn post(&mut self, verbs: &V) -> Result<(), Cause> {
        // SAFETY: the queue is dropped before its buffers and after every connection, and a buffer
        // is not read once it is posted.
        let post = |requests: &_| unsafe { verbs.post_srq_recv(&self.srq, requests) };
        match self.buffers.repost(post) {
            // Reclaimed buffers may not fit in the queue. They are posted once a slot is free.
            Err(_) if self.buffers.unposted() <= self.reclaimed.min(self.buffers.posted()) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Takes back each buffer that holds the start of a packet that will never be completed, and says
    /// how many there were. A repost must come before and after.
    pub(super) fn reclaim(&mut self, is_abandoned: &impl Fn(u32) -> bool) -> u32 {
        let before = self.reclaimed;
        for index in 0..self.buffers.count {
            let header = self.header(index).load(Ordering::Relaxed).to_ne_bytes();
            let sequence = Header::read(&header).ok().and_then(|it| it.0.sequence);
            if sequence.is_some_and(is_abandoned) {
                self.buffers.spend(index, 0);
                self.reclaimed += 1;
            }
        }
        self.reclaimed - before
    }
}
