//! The messages of a stress run.

use btl::Tag;

use crate::pattern::Pattern;

/// Two words, its number and its length, then a pattern.
pub(super) const DATA: Tag = Tag::new(0);
/// Two words, of which the first says how many messages have arrived.
pub(super) const ACK: Tag = Tag::new(1);
/// The sender wants to delete the receiver, which is to stop sending.
pub(super) const PAUSE: Tag = Tag::new(2);
pub(super) const PAUSED: Tag = Tag::new(3);
/// An [`End`].
pub(super) const END: Tag = Tag::new(4);
/// The sender's tally, as JSON.
pub(super) const TALLY: Tag = Tag::new(5);

pub(super) const HEADER: usize = 16;

/// The totals that a rank sends to another once it has stopped sending.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) messages: u64,
    /// The atomic additions to the other's counter.
    pub(super) additions: u64,
}

/// One direction between two ranks, so that a message that strays into another is corrupt.
#[derive(Clone, Copy)]
pub(super) struct Direction(usize);

impl Direction {
    pub(super) fn new(from: usize, to: usize) -> Self {
        Self(from.rotate_left(usize::BITS / 2) ^ to ^ (from << 3))
    }

    #[inline]
    pub(super) fn pattern(self, number: u64) -> Pattern {
        Pattern::new(self.0, number)
    }

    #[inline]
    pub(super) fn write(self, number: u64, message: &mut [u8]) {
        let header = pack([number, message.len() as u64]);
        message[..HEADER].copy_from_slice(&header);
        self.pattern(number).fill(&mut message[HEADER..]);
    }

    /// The number of a message that is intact.
    #[inline]
    pub(super) fn read(self, message: &[u8]) -> Option<u64> {
        let [number, length] = unpack(message)?;
        let intact = length == message.len() as u64
            && self.pattern(number).check(&message[HEADER..]).is_ok();
        intact.then_some(number)
    }
}

#[inline]
pub(super) fn pack([first, second]: [u64; 2]) -> [u8; HEADER] {
    (u128::from(first) | u128::from(second) << 64).to_le_bytes()
}

#[inline]
pub(super) fn unpack(message: &[u8]) -> Option<[u64; 2]> {
    let both = u128::from_le_bytes(*message.first_chunk()?);
    Some([both as u64, (both >> 64) as u64])
}
