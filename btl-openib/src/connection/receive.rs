//! From arrived packets to frames, in the order they were sent.
//!
//! Each source keeps its own order, but a packet may overtake one of another class. It is then
//! copied aside, so that it pins no shared buffer, and keeps its credit until it is delivered.

use btl::transport::{Cause, Sink};

use super::Connection;
use crate::host::Host;
use crate::protocol::Violation;
use crate::protocol::credit::CreditAccount;
use crate::protocol::packet::{self, Header, Refund, Source};
use crate::verbs::Verbs;

/// How many emptied copies the module keeps for reuse.
const SPARE_COPIES: usize = 256;

/// A packet that came before its turn.
pub(super) struct Early {
    sequence: u32,
    frames: Vec<u8>,
}

impl<V: Verbs> Connection<V> {
    /// Handles a completion of one of the connection's own receive buffers.
    #[inline]
    pub(crate) fn received(
        &mut self,
        host: &mut Host<V>,
        class: usize,
        buffer: u32,
        len: u32,
        sink: &mut dyn Sink,
    ) -> Result<(), Cause> {
        let Some(own) = &mut self.class_qps[class].own else {
            return Ok(());
        };
        let packet = own.buffers.spend(buffer, len);
        let low = own.buffers.posted() <= own.low;
        // SAFETY: the device is done with the buffer, and `accept` neither reposts nor frees it.
        let was_credit_update =
            self.accept(host, Source::class(class), unsafe { &*packet }, sink)?;
        // The credits that a credit update brings let the peer send the next one.
        if was_credit_update || low {
            self.repost(host, class)?;
        }
        Ok(())
    }

    /// Posts a class's used buffers again. It must come before their credits leave.
    pub(super) fn repost(&mut self, host: &Host<V>, class: usize) -> Result<(), Cause> {
        let class_qp = &mut self.class_qps[class];
        let Some(own) = &mut class_qp.own else {
            return Ok(());
        };
        // SAFETY: a `ClassQp` destroys its queue pair before its buffers, and lends none once
        // posted.
        let post = |requests: &_| unsafe { host.verbs.post_recv(&class_qp.queue.qp, requests) };
        own.buffers.repost(post)
    }

    /// Handles a packet, and returns whether it was only a credit update.
    #[inline(always)]
    pub(crate) fn accept(
        &mut self,
        host: &mut Host<V>,
        source: Source,
        packet: &[u8],
        sink: &mut dyn Sink,
    ) -> Result<bool, Cause> {
        self.rail_qps[0].keepalive.heard();
        let (header, frames) = Header::read(packet)?;
        self.credit(header.refund)?;
        let Some(sequence) = header.sequence else {
            return Ok(true);
        };
        if sequence != self.expected_sequence {
            self.hold_early(host, source, sequence, frames)?;
            return Ok(false);
        }
        self.deliver(host, source, frames, sink)?;
        if self.early_count > 0 {
            self.deliver_early(host, sink)?;
        }
        Ok(false)
    }

    #[inline]
    fn credit(&mut self, refund: Refund) -> Result<(), Violation> {
        let credits = match refund.source.as_class() {
            None => &mut self.writer.credits,
            Some(class) => {
                let class_qp = self.class_qps.get_mut(class);
                &mut class_qp.ok_or(Violation::Field("class"))?.credits
            }
        };
        *credits = credits.saturating_add(refund.credits.into());
        Ok(())
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        host: &mut Host<V>,
        source: Source,
        frames: &[u8],
        sink: &mut dyn Sink,
    ) -> Result<(), Violation> {
        let queues = &mut host.devices[self.device()].shared.receives;
        let account = self.account(source);
        match source.as_class().and_then(|class| queues[class].as_mut()) {
            Some(shared) => shared.credits.delivered(account),
            None => account.delivered(account.window()),
        }
        self.unflushed |= account.needs_credit_update();
        if source == Source::class(0) {
            self.reader.count_packet(host.sleeps);
        }
        self.expected_sequence = self.expected_sequence.wrapping_add(1);
        packet::for_each_frame(frames, |label, payload| {
            sink.frame(self.peer, label, payload);
        })
    }

    #[inline]
    fn account(&mut self, source: Source) -> &mut CreditAccount {
        match source.as_class() {
            Some(class) => &mut self.class_qps[class].account,
            None => &mut self.reader.account,
        }
    }

    #[inline(never)]
    fn hold_early(
        &mut self,
        host: &mut Host<V>,
        source: Source,
        sequence: u32,
        frames: &[u8],
    ) -> Result<(), Violation> {
        let window = self.account(source).window() as usize;
        let early = &mut self.early[source.as_class().unwrap_or(self.class_qps.len())];
        if early.len() >= window {
            return Err(Violation::NoCredit);
        }
        let mut copy = host.spare_copies.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(frames);
        early.push_back(Early {
            sequence,
            frames: copy,
        });
        self.early_count += 1;
        host.counters.early_packets += 1;
        Ok(())
    }

    #[inline(never)]
    fn deliver_early(&mut self, host: &mut Host<V>, sink: &mut dyn Sink) -> Result<(), Violation> {
        while let Some((source, packet)) = self.take_due() {
            self.deliver(host, source, &packet.frames, sink)?;
            if host.spare_copies.len() < SPARE_COPIES {
                host.spare_copies.push(packet.frames);
            }
        }
        Ok(())
    }

    fn take_due(&mut self) -> Option<(Source, Early)> {
        let is_due = |early: &Early| early.sequence == self.expected_sequence;
        let mut queues = self.early.iter();
        let index = queues.position(|queue| queue.front().is_some_and(is_due))?;
        self.early_count -= 1;
        let source = match index < self.class_qps.len() {
            true => Source::class(index),
            false => Source::RING,
        };
        Some((source, self.early[index].pop_front()?))
    }
}
