//! The memory that a peer writes without a completion: a ring of packets, and its control bytes.
//!
//! A packet ends at the end of its slot, and the slot's last byte is its length. That byte lands
//! last, on the devices that the ring is used with. Each control value is one byte, so it cannot
//! tear.

use std::sync::atomic::{AtomicU8, Ordering};

use btl::transport::Cause;

use crate::device::{Domain, Pages, Registered};
use crate::protocol::ring::{ControlByte, SLOT, SLOTS, VALUES, size};
use crate::verbs::{Access, Piece, Remote, Verbs};

pub(super) struct RingMemory<V: Verbs> {
    memory: Registered<V>,
    slots: usize,
}

impl<V: Verbs> RingMemory<V> {
    pub(super) fn new(domain: &Domain<V>, pages: &mut Pages, slots: u32) -> Result<Self, Cause> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let memory = domain.register_next(pages, size(slots), access, "a connection's ring")?;
        let slots = slots as usize;
        let ring_memory = Self { memory, slots };
        for value in 0..=u8::MAX {
            let byte = ring_memory.byte(VALUES + usize::from(value));
            byte.store(value, Ordering::Relaxed);
        }
        Ok(ring_memory)
    }

    #[inline]
    fn byte(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: `at` checks the offset, the memory lives as long as `self`, and nothing refers
        // to it but as atomics.
        unsafe { AtomicU8::from_ptr(self.memory.at(offset, 1)) }
    }

    #[inline]
    pub(super) fn control_byte(&self, control_byte: ControlByte) -> &AtomicU8 {
        self.byte(control_byte as usize)
    }

    pub(super) fn landing(&self, control_byte: ControlByte) -> Piece {
        self.memory.piece(control_byte as usize, 1)
    }

    pub(super) fn source_of(&self, value: u8) -> Piece {
        self.memory.piece(VALUES + usize::from(value), 1)
    }

    pub(super) fn remote(&self) -> Remote {
        self.memory.remote()
    }

    pub(super) fn slots(&self) -> usize {
        self.slots
    }

    #[inline]
    fn length_byte(&self, slot: usize) -> &AtomicU8 {
        self.byte(SLOTS + (slot + 1) * SLOT - 1)
    }

    #[inline]
    pub(super) fn is_filled(&self, slot: usize) -> bool {
        self.length_byte(slot).load(Ordering::Acquire) != 0
    }

    /// Empties a slot. The packet is copied, since the peer could change it at any time.
    #[inline]
    pub(super) fn take<'a>(&self, slot: usize, into: &'a mut [u8; SLOT]) -> &'a [u8] {
        let len = usize::from(self.length_byte(slot).load(Ordering::Acquire));
        let packet = self.memory.at(SLOTS + (slot + 1) * SLOT - 1 - len, len);
        // SAFETY: `at` checked the source, a length of one byte fits `into`, and any bytes that a
        // peer writes meanwhile are valid.
        unsafe { std::ptr::copy_nonoverlapping(packet, into.as_mut_ptr(), len) };
        self.length_byte(slot).store(0, Ordering::Release);
        &into[..len]
    }
}

/// The address and key of a peer's [`RingMemory`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RemoteRing(pub(super) Remote);

impl RemoteRing {
    fn at(self, offset: usize) -> Remote {
        Remote {
            address: self.0.address.wrapping_add(offset as u64),
            key: self.0.key,
        }
    }

    pub(super) fn control_byte(self, control_byte: ControlByte) -> Remote {
        self.at(control_byte as usize)
    }

    /// Where `len` bytes start that end with the slot.
    #[inline]
    pub(super) fn end_of_slot(self, slot: usize, len: usize) -> Remote {
        self.at(SLOTS + (slot + 1) * SLOT - len)
    }
}
