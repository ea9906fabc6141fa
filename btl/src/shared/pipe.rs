//! One end of one byte stream: its buffer, its credits and its wire format.
//!
//! A segment is one message under [`TAG`], or under an advisory tag if it has no data, in
//! little-endian order:
//!
//! ```text
//! channel:u16 serial:u32 credit:u32 flags:u8 data...
//! ```
//!
//! An end sends only as much data as the other has granted credit for. Opening grants the first
//! window, so data never arrives for a stream that nobody has opened.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::task::Poll;

use bytes::BufMut;

use crate::transport::wire::{Reader, Truncated};
use crate::{Error, Peer, Tag};

pub(super) const TAG: Tag = Tag::reserved(1);

/// Long enough for a transport's bulk path, short enough that reading overlaps writing.
const MAX_DATA: usize = 256 << 10;

pub(super) const MAX_SEGMENT: usize = HEADER_LEN + MAX_DATA;

const HEADER_LEN: usize = 11;
const WRITES_NO_MORE: u8 = 1;
const READS_NO_MORE: u8 = 2;
/// With `WRITES_NO_MORE`: the writer has failed, so what it wrote is not the whole.
const RESET: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct PipeId {
    pub(super) peer: Peer,
    pub(super) channel: u16,
    /// How many streams to the peer were opened on the channel before this one.
    pub(super) serial: u32,
}

impl PipeId {
    /// Tells it from the other streams to its peer.
    pub(super) fn number(self) -> u64 {
        u64::from(self.channel) << 32 | u64::from(self.serial)
    }
}

/// What only a faulty peer sends.
#[derive(Debug, thiserror::Error)]
pub(super) enum Violation {
    #[error("a stream segment is shorter than its header")]
    Truncated,
    #[error("a stream segment has more data than there was credit for, or follows the end")]
    Overrun,
    #[error("the peer has opened more than {0} streams that this node has not")]
    TooManyUnopened(usize),
}

impl From<Truncated> for Violation {
    fn from(_: Truncated) -> Self {
        Self::Truncated
    }
}

pub(super) struct Segment<'a> {
    pub(super) id: PipeId,
    credit: u32,
    flags: u8,
    data: &'a [u8],
}

impl<'a> Segment<'a> {
    pub(super) fn decode(peer: Peer, bytes: &'a [u8]) -> Result<Self, Violation> {
        let (header, data) = bytes
            .split_at_checked(HEADER_LEN)
            .ok_or(Violation::Truncated)?;
        let mut header = Reader::new(header);
        let id = PipeId {
            peer,
            channel: header.u16()?,
            serial: header.u32()?,
        };
        Ok(Self {
            id,
            credit: header.u32()?,
            flags: header.u8()?,
            data,
        })
    }

    /// Whether it may let a waiting writer go on, or fail.
    pub(super) fn concerns_writer(&self) -> bool {
        self.credit > 0 || self.flags & READS_NO_MORE != 0
    }
}

#[derive(Default)]
pub(super) struct Pipe {
    unread: VecDeque<u8>,
    /// The bytes that this end may still send.
    credit: usize,
    /// The bytes that the other end may still send.
    granted: usize,
    /// Credit that the other end has yet to be told of.
    to_grant: usize,
    /// Zero until this end is opened.
    window: usize,
    our_flags: u8,
    told_flags: u8,
    their_flags: u8,
    /// Why nothing more will be sent or arrive.
    failure: Option<Error>,
}

impl Pipe {
    pub(super) fn open(&mut self, window: usize) {
        (self.window, self.to_grant) = (window, window);
    }

    pub(super) fn is_open(&self) -> bool {
        self.window > 0
    }

    pub(super) fn accept(&mut self, segment: &Segment<'_>) -> Result<(), Violation> {
        if self.failure.is_some() {
            return Ok(());
        }
        let allowed = if self.their_flags & WRITES_NO_MORE == 0 {
            self.granted
        } else {
            0
        };
        self.granted = allowed
            .checked_sub(segment.data.len())
            .ok_or(Violation::Overrun)?;
        self.credit = self.credit.saturating_add(segment.credit as usize);
        self.their_flags |= segment.flags;
        if self.our_flags & READS_NO_MORE == 0 {
            self.unread.extend(segment.data);
        }
        Ok(())
    }

    /// Hands up to `room` bytes to `sink`, in at most two pieces, and returns how many.
    pub(super) fn read(
        &mut self,
        peer: Peer,
        room: usize,
        mut sink: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let len = room.min(self.unread.len());
        if len > 0 || room == 0 {
            let (front, back) = self.unread.as_slices();
            let from_front = len.min(front.len());
            sink(&front[..from_front]);
            sink(&back[..len - from_front]);
            self.unread.drain(..len);
            self.to_grant += len;
            return Poll::Ready(Ok(len));
        }
        if self.their_flags & RESET != 0 {
            return Poll::Ready(Err(Error::StreamReset { peer }.into()));
        } else if self.our_flags & READS_NO_MORE != 0 || self.their_flags & WRITES_NO_MORE != 0 {
            return Poll::Ready(Ok(0));
        }
        match &self.failure {
            // A peer that leaves has delivered all it wrote, as one that closes a socket has.
            Some(Error::PeerLeft { .. }) => Poll::Ready(Ok(0)),
            Some(error) => Poll::Ready(Err(error.clone().into())),
            None => Poll::Pending,
        }
    }

    /// How many bytes the next segment may carry.
    pub(super) fn room(&self, peer: Peer) -> io::Result<usize> {
        let broken = |why| Err(io::Error::new(io::ErrorKind::BrokenPipe, why));
        match &self.failure {
            _ if self.our_flags & WRITES_NO_MORE != 0 => {
                broken("the stream is shut down for writing")
            }
            _ if self.their_flags & (READS_NO_MORE | RESET) == READS_NO_MORE | RESET => {
                Err(Error::StreamReset { peer }.into())
            }
            _ if self.their_flags & READS_NO_MORE != 0 => {
                broken("the peer no longer reads the stream")
            }
            Some(error) => Err(error.clone().into()),
            None => Ok(self.credit.min(MAX_DATA)),
        }
    }

    pub(super) fn shut_down(&mut self, how: Shutdown) {
        if how != Shutdown::Read {
            self.our_flags |= WRITES_NO_MORE;
        }
        if how != Shutdown::Write {
            self.our_flags |= READS_NO_MORE;
            self.unread = VecDeque::new();
        }
    }

    /// Ends the writing direction as a failure, unless it has ended already.
    pub(super) fn reset(&mut self) {
        if self.our_flags & WRITES_NO_MORE == 0 {
            self.our_flags |= WRITES_NO_MORE | RESET;
        }
    }

    pub(super) fn has_untold_reset(&self) -> bool {
        self.failure.is_none() && (self.our_flags ^ self.told_flags) & RESET != 0
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    /// Whether a segment is due even with no data. Credit goes in batches; a writer that has run
    /// out is then waiting only for bytes that are still unread.
    pub(super) fn has_news(&self) -> bool {
        let credit_is_due = self.is_open() && self.to_grant >= self.window.div_ceil(4);
        self.failure.is_none() && (credit_is_due || self.our_flags != self.told_flags)
    }

    /// The next segment. Call [`Pipe::sent`] once the node has accepted it.
    pub(super) fn encode(&self, id: PipeId, data: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN + data.len());
        bytes.put_u16_le(id.channel);
        bytes.put_u32_le(id.serial);
        bytes.put_u32_le(self.to_grant as u32);
        bytes.put_u8(self.our_flags);
        bytes.put_slice(data);
        bytes
    }

    pub(super) fn sent(&mut self, data_len: usize) {
        self.credit -= data_len;
        self.granted += std::mem::take(&mut self.to_grant);
        self.told_flags = self.our_flags;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: PipeId = PipeId {
        peer: Peer::for_tests(0),
        channel: 0x0102,
        serial: 3,
    };

    fn opened(window: usize) -> Pipe {
        let mut pipe = Pipe::default();
        pipe.open(window);
        pipe
    }

    #[test]
    fn the_wire_format_is_fixed() {
        let mut pipe = opened(0x1000);
        pipe.shut_down(Shutdown::Write);
        let bytes = pipe.encode(ID, b"x");
        assert_eq!(bytes, [2, 1, 3, 0, 0, 0, 0, 0x10, 0, 0, 1, b'x']);
        for len in 0..HEADER_LEN {
            assert!(Segment::decode(ID.peer, &bytes[..len]).is_err());
        }
    }

    #[test]
    fn data_without_credit_or_after_the_end_is_refused() {
        let segment = |flags, data| Segment {
            id: ID,
            credit: 0,
            flags,
            data,
        };
        assert!(Pipe::default().accept(&segment(0, b"a")).is_err());

        let mut pipe = opened(4);
        pipe.sent(0);
        assert!(pipe.accept(&segment(0, b"abcde")).is_err());
        pipe.accept(&segment(WRITES_NO_MORE, b"abc")).unwrap();
        assert!(pipe.accept(&segment(0, b"d")).is_err());
        assert_eq!(pipe.unread, b"abc");
    }
}
