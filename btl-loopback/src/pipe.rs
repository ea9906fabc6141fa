//! One end of a connection: a lock-free ring each way.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use btl::transport::Label;
use rtrb::{Consumer, Producer, RingBuffer};

use crate::doorbell::Doorbell;

pub(crate) const MAX_FRAME: usize = 16 << 10;
const RING_SIZE: usize = 128 << 10;

/// A frame's label and length.
const HEADER: usize = 8;

pub(crate) struct Pipe {
    outgoing: Producer<u8>,
    incoming: Consumer<u8>,
    /// The node at the other end.
    other: Arc<Doorbell>,
    closed: Arc<AtomicBool>,
    /// The room that the last frame needed, if it found none.
    wanted: Option<usize>,
}

impl Pipe {
    /// The ends for nodes `a` and `b`.
    pub(crate) fn pair(a: &Arc<Doorbell>, b: &Arc<Doorbell>) -> (Self, Self) {
        let ((to_b, from_a), (to_a, from_b)) =
            (RingBuffer::new(RING_SIZE), RingBuffer::new(RING_SIZE));
        let closed = Arc::default();
        (
            Self::new((to_b, from_b), b, &closed),
            Self::new((to_a, from_a), a, &closed),
        )
    }

    /// An end that receives what it sends.
    pub(crate) fn to_self(own: &Arc<Doorbell>) -> Self {
        Self::new(RingBuffer::new(RING_SIZE), own, &Arc::default())
    }

    fn new(
        rings: (Producer<u8>, Consumer<u8>),
        other: &Arc<Doorbell>,
        closed: &Arc<AtomicBool>,
    ) -> Self {
        let (outgoing, incoming) = rings;
        Self {
            outgoing,
            incoming,
            other: Arc::clone(other),
            closed: Arc::clone(closed),
            wanted: None,
        }
    }

    pub(crate) fn other(&self) -> &Doorbell {
        &self.other
    }

    /// Whether the other end is gone. All that it sent is then in the ring.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.incoming.is_empty()
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.is_empty()
            || self
                .wanted
                .is_some_and(|room| self.outgoing.slots() >= room)
    }

    pub(crate) fn send(&mut self, label: Label, payload: &[u8]) -> bool {
        // The padding keeps the next payload aligned.
        let padding = &[0; HEADER][..payload.len().wrapping_neg() % HEADER];
        let len = HEADER + payload.len() + padding.len();
        self.wanted = Some(len).filter(|&room| self.outgoing.slots() < room);
        let header = u64::from(label.0) << 32 | payload.len() as u64;
        let sent = self.wanted.is_none()
            && self.outgoing.write_all(&header.to_ne_bytes()).is_ok()
            && self.outgoing.write_all(payload).is_ok()
            && self.outgoing.write_all(padding).is_ok();
        self.other.wake();
        sent
    }

    /// Passes on the frames that are wholly in the ring, and answers whether there were any.
    pub(crate) fn receive(
        &mut self,
        scratch: &mut Vec<u8>,
        mut deliver: impl FnMut(Label, &[u8]),
    ) -> bool {
        self.wanted = None;
        let Ok(chunk) = self.incoming.read_chunk(self.incoming.slots()) else {
            return false;
        };
        let mut used = 0;
        while let Some(header) = contiguous(chunk.as_slices(), used, HEADER, scratch) {
            let header = u64::from_ne_bytes(std::array::from_fn(|at| header[at]));
            let (label, len) = (Label((header >> 32) as u32), header as u32 as usize);
            let padded = len.next_multiple_of(HEADER);
            let Some(payload) = contiguous(chunk.as_slices(), used + HEADER, padded, scratch)
            else {
                break;
            };
            deliver(label, &payload[..len]);
            used += HEADER + padded;
        }
        if used > 0 {
            chunk.commit(used);
            self.other.wake();
        }
        used > 0
    }
}

/// `len` bytes from `at` in a ring's two halves, joined in `scratch` if they span both.
fn contiguous<'a>(
    (first, second): (&'a [u8], &'a [u8]),
    at: usize,
    len: usize,
    scratch: &'a mut Vec<u8>,
) -> Option<&'a [u8]> {
    match first.get(at..) {
        Some(start) if start.len() >= len => Some(&start[..len]),
        Some(start) => {
            scratch.clear();
            scratch.extend_from_slice(start);
            scratch.extend_from_slice(second.get(..len - start.len())?);
            Some(scratch)
        }
        None => second.get(at - first.len()..)?.get(..len),
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Release);
        self.other.ring();
    }
}
