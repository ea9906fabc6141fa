//! The buffers that a device's peers share, by class.

use btl::transport::Cause;

use super::Domain;
use super::receives::SharedQueue;
use super::sends::{SendBuffer, SendBuffers};
use crate::error::Failure;
use crate::footprint::SharedCounts;
use crate::protocol::packet::stride;
use crate::sizing::{CompletionQueues, Scale};
use crate::verbs::{Piece, Verbs};

/// Empty while no peer's packets go through the device.
pub(crate) struct SharedBuffers<V: Verbs> {
    /// `None` in a per-peer class.
    pub(crate) receives: Vec<Option<SharedQueue<V>>>,
    pub(crate) sends: Vec<SendBuffers<V>>,
}

impl<V: Verbs> SharedBuffers<V> {
    pub(super) fn empty() -> Self {
        Self {
            receives: Vec::new(),
            sends: Vec::new(),
        }
    }

    pub(super) fn new(
        domain: &Domain<V>,
        queues: &CompletionQueues<V>,
        scale: Scale,
    ) -> Result<Self, Cause> {
        let mut shared = Self::empty();
        for (index, class) in queues.layout().classes().iter().enumerate() {
            let counts = SharedCounts::new(class, scale);
            let sends = SendBuffers::new(domain, index, stride(class.size), counts.sends)?;
            shared.sends.push(sends);
            let receives = counts.receives.map(|count| {
                let count = count.min(queues.shared_window(index).buffers);
                SharedQueue::new(domain, index, class.size, count)
            });
            shared.receives.push(receives.transpose()?);
        }
        Ok(shared)
    }

    pub(super) fn divide_among(&mut self, peers: u32) {
        (self.receives.iter_mut().flatten()).for_each(|queue| queue.credits.divide_among(peers));
    }

    #[inline]
    pub(crate) fn repost(&mut self, verbs: &V) -> Result<(), Cause> {
        (self.receives.iter_mut().flatten()).try_for_each(|queue| queue.repost(verbs))
    }

    /// [`SharedQueue::reclaim`] in every class.
    pub(crate) fn reclaim(&mut self, is_abandoned: impl Fn(u32) -> bool) -> u32 {
        let queues = self.receives.iter_mut().flatten();
        queues.map(|it| it.reclaim(&is_abandoned)).sum()
    }

    /// Whether a class has hardly any send buffers left.
    pub(crate) fn is_low(&self) -> bool {
        self.sends.iter().any(SendBuffers::is_low)
    }

    /// Replaces the send buffers that stalled peers hold, given their number in each class.
    pub(crate) fn replace_stalled(
        &mut self,
        domain: &Domain<V>,
        stalled: &[u32],
    ) -> Result<(), Cause> {
        let mut classes = self.sends.iter_mut().zip(stalled);
        classes.try_for_each(|(class, &stalled)| class.replace_stalled(domain, stalled))
    }

    pub(crate) fn shrink(&mut self) {
        self.sends.iter_mut().for_each(SendBuffers::shrink);
    }

    /// The smallest class whose send buffers hold `len` bytes, or else the largest, and its room.
    pub(crate) fn class_for(&self, len: usize) -> (usize, usize) {
        let fitting = self.sends.iter().position(|class| len <= class.stride);
        let class = fitting.unwrap_or(self.sends.len() - 1);
        (class, self.sends[class].stride)
    }

    #[inline]
    pub(crate) fn lend(&mut self, class: usize) -> Result<SendBuffer, Failure> {
        self.sends[class].lend().ok_or(Failure::NoSendBuffer)
    }

    #[inline]
    pub(crate) fn take_back(&mut self, buffer: SendBuffer) {
        self.sends[usize::from(buffer.class)].take_back(buffer);
    }

    /// Writes `parts` one after another into a buffer that is not posted.
    #[inline]
    pub(crate) fn fill(&self, buffer: &mut SendBuffer, parts: &[&[u8]]) -> Piece {
        self.sends[usize::from(buffer.class)].fill(buffer, parts)
    }

    /// The first bytes of a buffer whose request has completed.
    pub(crate) fn read<'a>(&'a self, buffer: &'a SendBuffer, len: usize) -> &'a [u8] {
        &self.sends[usize::from(buffer.class)].read(buffer)[..len]
    }
}
