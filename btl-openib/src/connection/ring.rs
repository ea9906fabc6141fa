//! Eager RDMA: small packets are written into a ring that the receiver polls.
//!
//! The receiver decides. It opens its ring to a peer that has sent it many small packets, and polls
//! it from then on. A write raises no completion, so the ring must be closed before sleeping, and
//! without the sender's help, since that may be busy:
//!
//! | Sender, for each packet | Receiver, to close |
//! |---|---|
//! | counts it in `Written` | writes 0 to the sender's `PeerPolls` |
//! | then reads `PeerPolls` | then reads the sender's `Written` |
//!
//! So either the sender sees the ring closed and uses a send, or the receiver sees a packet that
//! it has not taken and keeps polling.

use std::sync::atomic::Ordering;

use btl::transport::{Cause, Sink};

use super::Connection;
use super::send::Holds;
use crate::host::Host;
use crate::protocol::credit::CreditAccount;
use crate::protocol::packet::Source;
use crate::protocol::ring::{ControlByte, SLOT};
use crate::verbs::{Operation, Piece, Remote, Verbs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// `packets` counts the small packets that have come by sends since the node last slept.
    Closed {
        packets: u32,
    },
    Open,
    /// The read of `Written` is under way.
    Closing,
    /// The sender has been told, but has written, or is about to write, a packet not yet taken.
    Draining,
}

/// This end's ring.
pub(super) struct RingReader {
    state: State,
    /// [`Host::sleeps`] when the last packet came.
    sleeps: u64,
    next: usize,
    taken: u8,
    taken_since_tick: bool,
    refunded: u8,
    pub(super) account: CreditAccount,
}

impl RingReader {
    pub(super) fn new(slots: u32) -> Self {
        Self {
            state: State::Closed { packets: 0 },
            sleeps: 0,
            next: 0,
            taken: 0,
            taken_since_tick: false,
            refunded: 0,
            account: CreditAccount::new(slots, 0, 2),
        }
    }

    #[inline]
    pub(super) fn count_packet(&mut self, sleeps: u64) {
        if let State::Closed { packets } = &mut self.state {
            // A ring must be closed before each sleep, so it does not pay for a node that sleeps
            // often.
            let slept = std::mem::replace(&mut self.sleeps, sleeps) != sleeps;
            *packets = if slept { 1 } else { packets.saturating_add(1) };
        }
    }

    pub(super) fn read_finished(&mut self) {
        self.state = State::Draining;
    }
}

/// This end's view of the peer's ring.
#[derive(Default)]
pub(super) struct RingWriter {
    slots: usize,
    next: usize,
    written: u8,
    refunded: u8,
    pub(super) credits: u32,
}

impl RingWriter {
    pub(super) fn new(slots: u32) -> Self {
        Self {
            slots: slots as usize,
            credits: slots,
            ..Self::default()
        }
    }
}

impl<V: Verbs> Connection<V> {
    /// Claims the next slot of the peer's ring for `len` bytes, if it is open and has room.
    #[inline]
    pub(super) fn claim_slot(&mut self, len: usize) -> Option<Remote> {
        let (writer, polls) = (
            &mut self.writer,
            self.ring_memory.control_byte(ControlByte::PeerPolls),
        );
        if polls.load(Ordering::Relaxed) == 0 || writer.slots == 0 {
            return None;
        }
        let refunded = self
            .ring_memory
            .control_byte(ControlByte::Refunded)
            .load(Ordering::Acquire);
        let news = refunded.wrapping_sub(std::mem::replace(&mut writer.refunded, refunded));
        writer.credits = writer.credits.saturating_add(news.into());
        if writer.credits == 0 {
            return None;
        }
        let written = self.ring_memory.control_byte(ControlByte::Written);
        written.store(writer.written.wrapping_add(1), Ordering::SeqCst);
        if polls.load(Ordering::SeqCst) == 0 {
            written.store(writer.written, Ordering::SeqCst);
            return None;
        }
        let slot = writer.next;
        writer.next = if slot + 1 == writer.slots {
            0
        } else {
            slot + 1
        };
        writer.written = writer.written.wrapping_add(1);
        writer.credits -= 1;
        Some(self.peer_ring.end_of_slot(slot, len))
    }

    pub(crate) fn polls_ring(&self) -> bool {
        !matches!(self.reader.state, State::Closed { .. })
    }

    /// Whether the ring is closed, and the peer has sent enough small packets to open it.
    #[inline]
    pub(crate) fn is_hot(&self, threshold: u32) -> bool {
        self.has_ring
            && matches!(self.reader.state, State::Closed { packets } if packets >= threshold)
    }

    /// Opens the ring if there is room to tell the peer, and returns whether there was.
    pub(crate) fn open_ring(&mut self, host: &mut Host<V>) -> Result<bool, Cause> {
        if !self.has_room(host, 0, 1) {
            return Ok(false);
        }
        self.write_control_byte(host, ControlByte::PeerPolls, 1);
        self.reader.state = State::Open;
        self.reader.taken_since_tick = true;
        self.doorbell(host, 0).map(|()| true)
    }

    /// Delivers what is in the ring, and returns whether there was anything.
    #[inline]
    pub(crate) fn poll_ring(
        &mut self,
        host: &mut Host<V>,
        sink: &mut dyn Sink,
    ) -> Result<bool, Cause> {
        let slots = self.ring_memory.slots();
        let mut count = 0;
        while count < slots && self.ring_memory.is_filled(self.reader.next) {
            let mut copy = [0; SLOT];
            let packet = self.ring_memory.take(self.reader.next, &mut copy);
            self.reader.next = (self.reader.next + 1) % slots;
            self.reader.taken = self.reader.taken.wrapping_add(1);
            self.reader.taken_since_tick = true;
            self.accept(host, Source::RING, packet, sink)?;
            count += 1;
        }
        self.finish_closing();
        Ok(count > 0)
    }

    #[inline]
    fn finish_closing(&mut self) {
        let written = self.ring_memory.control_byte(ControlByte::PeerWritten);
        if self.reader.state == State::Draining
            && written.load(Ordering::Acquire) == self.reader.taken
        {
            self.reader.state = State::Closed { packets: 0 };
        }
    }

    /// Starts to close the ring. Returns whether the node may sleep without missing a packet in it.
    pub(crate) fn close_ring(&mut self, host: &mut Host<V>) -> Result<bool, Cause> {
        self.finish_closing();
        if matches!(self.reader.state, State::Open | State::Draining) {
            if !self.has_room(host, 0, 2) {
                return Ok(false);
            }
            self.write_control_byte(host, ControlByte::PeerPolls, 0);
            let read = Operation::Read(self.peer_ring.control_byte(ControlByte::Written));
            let landing = self.ring_memory.landing(ControlByte::PeerWritten);
            // SAFETY: the ring memory outlives the queue pairs, and is only ever read as atomics.
            unsafe { self.push(host, 0, read, landing, Holds::RingRead) };
            self.class_qps[0].queue.signal_last();
            self.doorbell(host, 0)?;
            self.reader.state = State::Closing;
        }
        Ok(!self.polls_ring() || !self.ring_memory.is_filled(self.reader.next))
    }

    /// Closes a ring that has gone unused, so that another peer can have its place.
    pub(super) fn close_ring_if_idle(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        if !std::mem::take(&mut self.reader.taken_since_tick) {
            self.close_ring(host)?;
        }
        Ok(())
    }

    /// Returns slots by RDMA write if no packet has piggybacked them. It need not wake the sender,
    /// which uses sends while the ring is full.
    pub(super) fn refund_slots(&mut self, host: &mut Host<V>) {
        if self.has_ring && self.reader.account.needs_credit_update() && self.has_room(host, 0, 1) {
            let slots = self.reader.account.refund() as u8;
            self.reader.refunded = self.reader.refunded.wrapping_add(slots);
            self.write_control_byte(host, ControlByte::Refunded, self.reader.refunded);
        }
    }

    fn write_control_byte(&mut self, host: &mut Host<V>, control_byte: ControlByte, value: u8) {
        let write = Operation::Write(self.peer_ring.control_byte(control_byte));
        let source: Piece = self.ring_memory.source_of(value);
        // SAFETY: the ring memory outlives the queue pairs, and this process never changes that
        // byte.
        unsafe { self.push(host, 0, write, source, Holds::Nothing) };
    }
}
