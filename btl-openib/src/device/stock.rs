//! Registered buffers for packets: those that a device's peers share, and sets of receives.

use btl::transport::Cause;

use super::{Domain, Registered};
use crate::connection::credit;
use crate::connection::packet::OVERHEAD;
use crate::connection::tag::{Posted, WorkTag};
use crate::error::Failure;
use crate::sizing::CompletionQueues;
use crate::verbs::{Access, Piece, PostResult, RecvRequest, SrqTag, Verbs};

/// The bytes from one buffer of a class to the next: a packet, the ring's length byte, and
/// padding to a cache line.
pub(crate) fn stride(class_size: u32) -> usize {
    (class_size as usize + OVERHEAD + 1).next_multiple_of(64)
}

/// How many send buffers a device has in a class.
pub(crate) fn send_buffer_count(class_size: u32) -> u32 {
    ((2 << 20) / stride(class_size)).clamp(8, 256) as u32
}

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
        tag: WorkTag,
        size: u32,
        count: u32,
    ) -> Result<Self, Cause> {
        let stride = stride(size);
        let len = stride.saturating_mul(count as usize);
        let mut buffers = Self {
            memory: domain.allocate(len, Access::LOCAL_WRITE, "receive buffers")?,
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

    pub(crate) fn posted(&self) -> u32 {
        self.count.saturating_sub(self.unposted())
    }

    pub(crate) fn unposted(&self) -> u32 {
        self.spent.len() as u32
    }

    /// Notes a buffer's completion. Its packet may be read until the next `repost`.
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

pub(crate) struct SharedQueue<V: Verbs> {
    pub(crate) srq: V::Srq,
    pub(crate) buffers: ReceiveBuffers<V>,
    /// The credits that each peer should have.
    pub(crate) window: u32,
}

impl<V: Verbs> SharedQueue<V> {
    #[inline]
    fn repost(&mut self, verbs: &V) -> Result<(), Cause> {
        // SAFETY: the queue is dropped before its buffers and after every connection, and a buffer
        // is not read once it is posted.
        let post = |requests: &_| unsafe { verbs.post_srq_recv(&self.srq, requests) };
        self.buffers.repost(post)
    }

    /// Asks to be told when the queue is empty. Not every driver can, and only a hint is lost.
    fn watch(&self, verbs: &V) {
        if let Err(error) = verbs.arm_srq(&self.srq, 1) {
            tracing::debug!(%error, "cannot watch a shared receive queue");
        }
    }
}

/// The sole right to one send buffer, until [`Stock::take_back`].
#[derive(Debug)]
pub(crate) struct SendBuffer {
    class: u8,
    index: u32,
}

/// A device's send buffers of one class.
pub(crate) struct SendBuffers<V: Verbs> {
    memory: Registered<V>,
    stride: usize,
    count: u32,
    free: Vec<u32>,
}

impl<V: Verbs> SendBuffers<V> {
    /// Whether a queue that holds this many may have another. A stalled one leaves most of them.
    #[inline]
    pub(crate) fn can_lend(&self, held: u32) -> bool {
        !self.free.is_empty() && held < self.count / 4
    }

    /// Whether a queue with this many unsignalled requests should ask for a completion.
    #[inline]
    pub(crate) fn wants_back(&self, unsignalled: u32) -> bool {
        unsignalled >= self.count / 8 || (self.free.len() as u32) < self.count / 2
    }
}

/// What the peers whose packets go through a device share, by class. Empty while there are none.
pub(crate) struct Stock<V: Verbs> {
    pub(crate) shared: Vec<Option<SharedQueue<V>>>,
    pub(crate) outgoing: Vec<SendBuffers<V>>,
}

impl<V: Verbs> Stock<V> {
    pub(super) fn empty() -> Self {
        Self {
            shared: Vec::new(),
            outgoing: Vec::new(),
        }
    }

    pub(super) fn new(domain: &Domain<V>, queues: &CompletionQueues<V>) -> Result<Self, Cause> {
        let mut stock = Self::empty();
        for (index, class) in queues.layout().classes().iter().enumerate() {
            let (stride, count) = (stride(class.size), send_buffer_count(class.size));
            let len = stride * count as usize;
            stock.outgoing.push(SendBuffers {
                memory: domain.allocate(len, Access::LOCAL_WRITE, "send buffers")?,
                stride,
                count,
                free: (0..count).rev().collect(),
            });
            if !class.is_shared() {
                stock.shared.push(None);
                continue;
            }
            let count = queues.shared_window(index).buffers;
            let tag = WorkTag::new(Posted::SharedReceive, 0, index);
            let mut queue = SharedQueue {
                buffers: ReceiveBuffers::new(domain, tag, class.size, count)?,
                srq: (domain.verbs).create_srq(&domain.pd, count, SrqTag(index as u32))?,
                window: 0,
            };
            queue.repost(&domain.verbs)?;
            queue.watch(&domain.verbs);
            stock.shared.push(Some(queue));
        }
        Ok(stock)
    }

    pub(super) fn divide_among(&mut self, peers: u32) {
        for queue in self.shared.iter_mut().flatten() {
            queue.window = credit::shared_window(queue.buffers.count, peers);
        }
    }

    #[inline]
    pub(crate) fn repost(&mut self, verbs: &V) -> Result<(), Cause> {
        (self.shared.iter_mut().flatten()).try_for_each(|queue| queue.repost(verbs))
    }

    /// The smallest class whose send buffers hold `len` bytes, or else the largest, and its room.
    pub(crate) fn class_for(&self, len: usize) -> (usize, usize) {
        let fitting = self.outgoing.iter().position(|class| len <= class.stride);
        let class = fitting.unwrap_or(self.outgoing.len() - 1);
        (class, self.outgoing[class].stride)
    }

    #[inline]
    pub(crate) fn lend(&mut self, class: usize) -> Result<SendBuffer, Failure> {
        let index = self.outgoing[class].free.pop();
        let class = class as u8;
        (index.map(|index| SendBuffer { class, index })).ok_or(Failure::NoSendBuffer)
    }

    #[inline]
    pub(crate) fn take_back(&mut self, buffer: SendBuffer) {
        let class = &mut self.outgoing[usize::from(buffer.class)];
        class.free.push(buffer.index);
    }

    /// Writes `parts` one after another into a buffer that is not posted.
    #[inline]
    pub(crate) fn fill(&self, buffer: &mut SendBuffer, parts: &[&[u8]]) -> Piece {
        let class = &self.outgoing[usize::from(buffer.class)];
        let offset = buffer.index as usize * class.stride;
        let start = class.memory.at(offset, class.stride);
        // SAFETY: the range is inside, and `buffer` is the only claim to it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, class.stride) };
        let mut len = 0;
        for part in parts {
            bytes[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        class.memory.piece(offset, len)
    }

    /// The first bytes of a buffer whose request has completed.
    pub(crate) fn read<'a>(&'a self, buffer: &'a SendBuffer, len: usize) -> &'a [u8] {
        let class = &self.outgoing[usize::from(buffer.class)];
        let start = (class.memory).at(buffer.index as usize * class.stride, class.stride);
        // SAFETY: the range is inside, and nothing can write it while `buffer` is borrowed.
        &(unsafe { std::slice::from_raw_parts(start, class.stride) })[..len]
    }
}
