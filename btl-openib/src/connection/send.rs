//! From frames to posted packets.

use btl::transport::{Cause, Label};

use super::{ClassQp, Connection};
use crate::device::SendBuffer;
use crate::host::Host;
use crate::protocol::packet::{self, FRAME_HEADER, HEADER, Header, Refund, Source};
use crate::protocol::ring::{ControlByte, SLOT};
use crate::sizing::CqPairId;
use crate::verbs::{LocalKey, Operation, Piece, SendRequest, Verbs};

/// A chain is posted when it is this long, or at once for a packet this large, so that the device
/// works while the rest of a burst is being copied.
const CHAIN_REQUESTS: usize = 8;
const CHAIN_BYTES: usize = 16 << 10;

/// What a request on a class's queue pair holds until it completes.
pub(super) enum Holds {
    Nothing,
    /// Inline data, which `ibv_post_send` has copied.
    Inlined,
    Buffer(SendBuffer),
    /// The read that closes the ring.
    RingRead,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Urgency {
    Now,
    /// It may wait for more requests to share its doorbell.
    Chained,
}

impl<V: Verbs> Connection<V> {
    /// Posts a frame, and all that was held back before it, if there is room.
    #[inline]
    pub(crate) fn send(
        &mut self,
        host: &mut Host<V>,
        label: Label,
        [first, second]: [&[u8]; 2],
    ) -> Result<bool, Cause> {
        let head = packet::frame_header(label, first.len() + second.len());
        if self.unflushed {
            self.flush(host)?;
        }
        if !(self.batch.is_empty() && self.emit(host, [&head, first, second], Urgency::Now)?) {
            return Ok(self.stall(host));
        }
        host.counters.frames += 1;
        Ok(true)
    }

    /// Takes a frame that may wait for others, to share their packet or their doorbell.
    #[inline(never)]
    pub(crate) fn send_more(
        &mut self,
        host: &mut Host<V>,
        label: Label,
        payload: &[u8],
    ) -> Result<bool, Cause> {
        let head = packet::frame_header(label, payload.len());
        let len = FRAME_HEADER + payload.len();
        let small = len <= self.batch_limit / 4;
        let fits = small && self.batch.len() + len <= self.batch_limit;
        if !fits && !self.batch.is_empty() && !self.send_batch(host, Urgency::Chained)? {
            return Ok(self.stall(host));
        }
        if small {
            self.join_batch(host, &head, payload);
        } else if self.emit(host, [&head, payload, &[]], Urgency::Chained)? {
            self.unflushed = true;
            host.counters.frames += 1;
        } else {
            return Ok(self.stall(host));
        }
        Ok(true)
    }

    #[inline]
    fn join_batch(&mut self, host: &mut Host<V>, head: &[u8; FRAME_HEADER], payload: &[u8]) {
        self.batch.extend_from_slice(head);
        self.batch.extend_from_slice(payload);
        self.unflushed = true;
        host.counters.frames += 1;
    }

    #[cold]
    fn stall(&mut self, host: &mut Host<V>) -> bool {
        host.counters.send_stalls += u64::from(!self.stalled);
        self.stalled = true;
        false
    }

    fn send_batch(&mut self, host: &mut Host<V>, urgency: Urgency) -> Result<bool, Cause> {
        let mut batch = std::mem::take(&mut self.batch);
        let sent = self.emit(host, [&[], &batch, &[]], urgency)?;
        if sent {
            batch.clear();
        }
        self.batch = batch;
        Ok(sent)
    }

    /// Posts all that was held back and can go, and returns whether anything did.
    pub(crate) fn flush(&mut self, host: &mut Host<V>) -> Result<bool, Cause> {
        let before = host.counters.work_requests;
        if !self.batch.is_empty() {
            self.send_batch(host, Urgency::Now)?;
        }
        self.refund_slots(host);
        let mut owes_credits = false;
        for class in 0..self.class_qps.len() {
            if self.class_qps[class].account.needs_credit_update() {
                owes_credits |= !self.send_credit_update(host, class)?;
            }
            self.doorbell(host, class)?;
        }
        self.issue_transfers(host)?;
        self.unflushed = owes_credits || !self.batch.is_empty() || self.transfers.any_waiting();
        Ok(host.counters.work_requests != before)
    }

    /// Sends frames as one packet, in the smallest class that holds them or through the ring.
    #[inline(always)]
    fn emit(
        &mut self,
        host: &mut Host<V>,
        frames: [&[u8]; 3],
        urgency: Urgency,
    ) -> Result<bool, Cause> {
        let len = HEADER + frames[0].len() + frames[1].len() + frames[2].len();
        let Some(class) = self
            .class_qps
            .iter()
            .position(|class_qp| len <= class_qp.max_packet)
        else {
            return Ok(false);
        };
        // One byte more, which the ring needs for the length.
        if !self.can_post(host, class, len + 1, urgency) {
            return Ok(false);
        }
        let slot = (class == 0 && len < SLOT && urgency == Urgency::Now)
            .then(|| self.claim_slot(len + 1))
            .flatten();
        let length_byte = [len as u8];
        let (operation, trailer) = match slot {
            Some(slot) => {
                host.counters.ring_packets += 1;
                (Operation::Write(slot), &length_byte[..])
            }
            None if self.class_qps[class].credits > 0 => {
                self.class_qps[class].credits -= 1;
                (self.class_qps[class].send, &[][..])
            }
            None => return Ok(false),
        };
        let header = Header {
            sequence: Some(self.next_sequence),
            refund: self.piggyback_credits(),
        };
        self.next_sequence = self.next_sequence.wrapping_add(1);
        self.stalled = false;
        host.counters.packets += 1;
        let parts = [&header.to_bytes(), frames[0], frames[1], frames[2], trailer];
        self.post(host, class, operation, parts, urgency)?;
        // Buffers are reposted after the send, so as not to delay it. The next packet returns their
        // credits.
        for class in 0..self.class_qps.len() {
            if self.class_qps[class].account.is_worth_piggybacking(0) {
                self.repost(host, class)?;
            }
        }
        Ok(true)
    }

    /// The credits to return in the next packet. Only those whose buffers have been reposted
    /// qualify.
    #[inline]
    fn piggyback_credits(&mut self) -> Refund {
        for (class, class_qp) in self.class_qps.iter_mut().enumerate() {
            let unposted = class_qp
                .own
                .as_ref()
                .map_or(0, |own| own.buffers.unposted());
            if class_qp.account.is_worth_piggybacking(unposted) {
                return Refund {
                    source: Source::class(class),
                    credits: class_qp.account.refund_all_but(unposted),
                };
            }
        }
        Refund {
            source: Source::RING,
            credits: self.reader.account.refund(),
        }
    }

    fn send_credit_update(&mut self, host: &mut Host<V>, class: usize) -> Result<bool, Cause> {
        if !self.can_post(host, class, HEADER, Urgency::Now) {
            return Ok(false);
        }
        self.repost(host, class)?;
        let header = Header {
            sequence: None,
            refund: Refund {
                source: Source::class(class),
                credits: self.class_qps[class].account.refund(),
            },
        };
        host.counters.notes += 1;
        let parts = [&header.to_bytes()[..], &[], &[], &[], &[]];
        self.post(host, class, self.class_qps[class].send, parts, Urgency::Now)?;
        Ok(true)
    }

    #[inline(always)]
    fn can_post(&self, host: &Host<V>, class: usize, len: usize, urgency: Urgency) -> bool {
        let class_qp = &self.class_qps[class];
        let buffers = &host.devices[self.device()].shared.sends[class];
        self.has_room(host, class, 1)
            && (class_qp.inlines(len, urgency)
                || buffers.can_lend(class_qp.buffers, class_qp.queue.unsignalled()))
    }

    /// Whether a class's queue pair can take `count` more requests. One entry is left for the
    /// probe that tells a busy peer from a cut link.
    #[inline]
    pub(super) fn has_room(&self, host: &Host<V>, class: usize, count: u32) -> bool {
        let rail_qp = &self.rail_qps[0];
        self.class_qps[class].queue.room() >= count && rail_qp.entries_for_data(host) > count
    }

    /// Posts a packet, which [`can_post`](Self::can_post) has allowed. Its last part is the ring's
    /// length byte, or empty.
    #[inline(always)]
    fn post(
        &mut self,
        host: &mut Host<V>,
        class: usize,
        operation: Operation,
        parts: [&[u8]; 5],
        urgency: Urgency,
    ) -> Result<(), Cause> {
        let len = parts.iter().map(|part| part.len()).sum();
        host.ports[self.rail_qps[0].local_port].bytes += len as u64;
        let (piece, holds) = if self.class_qps[class].inlines(len, urgency) {
            host.scratch.clear();
            // Part by part, so that those of a known length are copied without a call.
            let [header, head, payload, rest, trailer] = parts;
            host.scratch.extend_from_slice(header);
            host.scratch.extend_from_slice(head);
            host.scratch.extend_from_slice(payload);
            if !rest.is_empty() {
                host.scratch.extend_from_slice(rest);
            }
            host.scratch.extend(trailer.first());
            let piece = Piece::new(host.scratch.as_ptr(), len as u32, LocalKey::default());
            (piece, Holds::Inlined)
        } else {
            let shared = &mut host.devices[self.device()].shared;
            let mut buffer = shared.lend(class)?;
            let piece = shared.fill(&mut buffer, &parts);
            self.class_qps[class].buffers += 1;
            (piece, Holds::Buffer(buffer))
        };
        // SAFETY: a send buffer is the request's own until it is retired. Inline data is posted
        // by the doorbell just below, before anything else can touch the scratch space.
        unsafe { self.push(host, class, operation, piece, holds) };
        if len >= CHAIN_BYTES {
            // Earlier packets of smaller classes go first, or this one would overtake them and be
            // copied aside.
            (0..class).try_for_each(|smaller| self.doorbell(host, smaller))?;
        }
        let chained = self.class_qps[class].queue.chained();
        if urgency == Urgency::Now || chained >= CHAIN_REQUESTS || len >= CHAIN_BYTES {
            self.doorbell(host, class)?;
        }
        Ok(())
    }

    /// Chains a request for which there [is room](Self::has_room).
    ///
    /// Unsignalled requests keep their queue slots, completion entries and send buffers until a
    /// later one completes. So it is signalled once they hold a large part of any of those.
    ///
    /// # Safety
    ///
    /// As for [`SendQueue::push`](super::send_queue::SendQueue::push).
    #[inline(always)]
    pub(super) unsafe fn push(
        &mut self,
        host: &mut Host<V>,
        class: usize,
        operation: Operation,
        local: Piece,
        holds: Holds,
    ) {
        let unsignalled: u32 = self.class_qps.iter().map(|l| l.queue.unsignalled()).sum();
        let (rail_qp, queue) = (&mut self.rail_qps[0], &mut self.class_qps[class].queue);
        let buffers = &host.devices[rail_qp.device].shared.sends[class];
        // A server's class queue pairs accept no writes, so `force_completions` cannot be used
        // there.
        let signalled = self.node.is_server()
            || queue.is_due_a_signal()
            || rail_qp.entries.may_borrow()
            || 2 * (unsignalled + 2) > rail_qp.entries.most()
            || matches!(holds, Holds::Buffer(_)) && buffers.wants_back(queue.unsignalled() + 1);
        let request = SendRequest {
            operation,
            local,
            signalled,
            inline: matches!(holds, Holds::Inlined),
            ..SendRequest::default()
        };
        rail_qp.take_entry(host);
        // SAFETY: passed on to the caller.
        unsafe { queue.push(request, holds) };
    }

    #[inline(always)]
    pub(super) fn doorbell(&mut self, host: &mut Host<V>, class: usize) -> Result<(), Cause> {
        let queue = &mut self.class_qps[class].queue;
        queue.doorbell(&host.verbs, &mut host.counters)
    }

    /// Handles the completion of a class's request, and with it those before.
    pub(crate) fn packets_sent(&mut self, host: &mut Host<V>, class: usize, completed: u32) {
        self.rail_qps[0].keepalive.heard();
        let class_qp = &mut self.class_qps[class];
        while let Some(holds) = class_qp.queue.retire(completed) {
            self.rail_qps[0].return_entry(host);
            match holds {
                Holds::Nothing | Holds::Inlined => {}
                Holds::RingRead => self.reader.read_finished(),
                Holds::Buffer(buffer) => {
                    class_qp.buffers -= 1;
                    host.devices[self.rail_qps[0].device]
                        .shared
                        .take_back(buffer);
                }
            }
        }
    }

    /// The device and completion queues to poll, if a class has credits but a full send queue. It
    /// returns them only once for each request, so that a cut link is not waited for again.
    pub(crate) fn awaits_slots(&mut self) -> Option<(usize, CqPairId)> {
        let mut class_qps = self.class_qps.iter_mut();
        let rail_qp = &self.rail_qps[0];
        (class_qps.any(|class_qp| class_qp.credits > 0 && class_qp.queue.is_newly_full()))
            .then_some((rail_qp.device, rail_qp.entries.pair))
    }

    /// Follows unsignalled requests with an empty write, so that they complete.
    pub(crate) fn force_completions(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        for class in 0..self.class_qps.len() {
            if self.class_qps[class].queue.unsignalled() > 0 && self.has_room(host, class, 1) {
                let write = Operation::Write(self.peer_ring.control_byte(ControlByte::PeerPolls));
                // SAFETY: it names no local memory.
                unsafe { self.push(host, class, write, Piece::EMPTY, Holds::Nothing) };
                self.class_qps[class].queue.signal_last();
                self.doorbell(host, class)?;
            }
        }
        Ok(())
    }

    /// Whether every frame taken has been posted. It follows a [`flush`](Self::flush).
    pub(crate) fn is_flushed(&self) -> bool {
        self.batch.is_empty()
    }

    /// Whether the peer's device has acknowledged every frame taken.
    pub(crate) fn is_drained(&self) -> bool {
        self.batch.is_empty() && self.class_qps.iter().all(|l| l.queue.outstanding() == 0)
    }
}

impl<V: Verbs> ClassQp<V> {
    #[inline]
    fn inlines(&self, len: usize, urgency: Urgency) -> bool {
        urgency == Urgency::Now && len <= self.inline
    }
}
