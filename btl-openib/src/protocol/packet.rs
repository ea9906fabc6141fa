//! What one send request carries: a header, then any number of frames.
//!
//! ```text
//! header  sequence u32 | credits u16 | their source u8 | kind u8
//! frame   label u32 | length u32 | payload
//! ```

use btl::transport::Label;
use bytes::Buf;

use crate::protocol::Violation;

pub(crate) const HEADER: usize = 8;
pub(crate) const FRAME_HEADER: usize = 8;
/// What a packet of one frame has beyond its payload.
pub(crate) const OVERHEAD: usize = HEADER + FRAME_HEADER;

/// The bytes from one buffer of a class to the next: a packet, the ring's length byte, and
/// padding to a cache line.
pub(crate) fn stride(class_size: u32) -> usize {
    (class_size as usize + OVERHEAD + 1).next_multiple_of(64)
}

/// A way by which packets arrive, each with credits of its own: a class, or the ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Source(u8);

impl Source {
    pub(crate) const RING: Self = Self(u8::MAX);

    pub(crate) fn class(index: usize) -> Self {
        Self(index as u8)
    }

    pub(crate) fn as_class(self) -> Option<usize> {
        (self != Self::RING).then_some(self.0.into())
    }
}

/// Credits on their way back to the sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Refund {
    pub(crate) source: Source,
    pub(crate) credits: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The packet's number among those that hold frames. `None` in a credit update.
    pub(crate) sequence: Option<u32>,
    pub(crate) refund: Refund,
}

impl Header {
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; HEADER] {
        let word = u64::from(self.sequence.unwrap_or(0))
            | u64::from(self.refund.credits) << 32
            | u64::from(self.refund.source.0) << 48
            | u64::from(self.sequence.is_some()) << 56;
        word.to_le_bytes()
    }

    /// Splits a packet into its header and its frames.
    #[inline]
    pub(crate) fn read(packet: &[u8]) -> Result<(Self, &[u8]), Violation> {
        let mut from = packet;
        let (sequence, credits, source) = (
            from.try_get_u32_le()?,
            from.try_get_u16_le()?,
            Source(from.try_get_u8()?),
        );
        let sequence = match from.try_get_u8()? {
            0 => None,
            1 => Some(sequence),
            _ => return Err(Violation::Field("packet kind")),
        };
        let refund = Refund { source, credits };
        Ok((Self { sequence, refund }, from))
    }
}

#[inline]
pub(crate) fn frame_header(label: Label, len: usize) -> [u8; FRAME_HEADER] {
    (u64::from(label.0) | (len as u64) << 32).to_le_bytes()
}

#[inline]
pub(crate) fn for_each_frame(
    frames: &[u8],
    mut each: impl FnMut(Label, &[u8]),
) -> Result<(), Violation> {
    let mut from = frames;
    while !from.is_empty() {
        let (label, len) = (from.try_get_u32_le()?, from.try_get_u32_le()?);
        let payload = from.split_off(..len as usize);
        each(
            Label(label),
            payload.ok_or(Violation::Field("frame length"))?,
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_comes_back_as_written() {
        for sequence in [None, Some(0), Some(u32::MAX)] {
            let refund = Refund {
                source: Source::RING,
                credits: 513,
            };
            let header = Header { sequence, refund };
            assert_eq!(Header::read(&header.to_bytes()), Ok((header, &[][..])));
        }
    }

    #[test]
    fn a_frame_that_is_cut_short_is_refused() {
        let frame = [&frame_header(Label(7), 3)[..], b"abc"].concat();
        for len in 1..frame.len() {
            assert!(for_each_frame(&frame[..len], |_, _| panic!("delivered")).is_err());
        }
    }
}
