//! One end of one byte stream: its credits, its state and its wire format.
//!
//! A control segment is one frame under an advisory tag, in little-endian order:
//!
//! ```text
//! channel:u16 serial:u32 credit:u32 flags:u8
//! ```
//!
//! A frame under [`DATA`] has nothing but bytes of the stream that the last control segment named,
//! so they go from the writer's slice into the transport. An end sends only as much as the other
//! has granted credit for. Opening grants the first window, so data never arrives for a stream that
//! nobody has opened.

use std::io;
use std::net::Shutdown;
use std::task::Poll;

use bytes::{Buf, BufMut, TryGetError};

use super::unread::{Spares, Unread};
use crate::{Error, Peer, Tag};

pub(super) const DATA: Tag = Tag::reserved(1);

const LONG_FRAME: usize = 4096;

const CONTROL_LEN: usize = 11;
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
    #[error("a stream's control segment is too short")]
    Truncated,
    #[error("a stream has more data than there was credit for, or data after its end")]
    Overrun,
    #[error("the peer has opened more than {0} streams that this node has not")]
    TooManyUnopened(usize),
}

impl From<TryGetError> for Violation {
    fn from(_: TryGetError) -> Self {
        Self::Truncated
    }
}

pub(super) struct Control {
    pub(super) id: PipeId,
    credit: u32,
    flags: u8,
}

impl Control {
    pub(super) fn decode(peer: Peer, bytes: &[u8]) -> Result<Self, Violation> {
        let mut from = bytes;
        let id = PipeId {
            peer,
            channel: from.try_get_u16_le()?,
            serial: from.try_get_u32_le()?,
        };
        let (credit, flags) = (from.try_get_u32_le()?, from.try_get_u8()?);
        Ok(Self { id, credit, flags })
    }

    /// Whether it may let a waiting writer go on, or fail.
    pub(super) fn concerns_writer(&self) -> bool {
        self.credit > 0 || self.flags & READS_NO_MORE != 0
    }

    /// Whether it ends a waiting reader's wait.
    pub(super) fn concerns_reader(&self) -> bool {
        self.flags & WRITES_NO_MORE != 0
    }
}

#[derive(Default)]
pub(super) struct Pipe {
    pub(super) unread: Unread,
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
    /// Whether the node has been told that a write waits for credit.
    pub(super) is_blocked: bool,
    /// Whether a write waits for the peer's queue.
    pub(super) is_stalled: bool,
    /// Whether long frames have been coming, so that a read is likely to find more in the transport.
    pub(super) is_flowing: bool,
    /// Whether it may write a frame even though the peer's queue is backed up.
    pub(super) has_turn: bool,
}

impl Pipe {
    pub(super) fn open(&mut self, window: usize) {
        (self.window, self.to_grant) = (window, window);
    }

    pub(super) fn is_open(&self) -> bool {
        self.window > 0
    }

    pub(super) fn on_control(&mut self, control: &Control) {
        if self.failure.is_none() {
            self.credit = self.credit.saturating_add(control.credit as usize);
            self.their_flags |= control.flags;
        }
    }

    /// Takes in data. `direct` may copy the start of it to a reader, and says how much that was.
    pub(super) fn on_data(
        &mut self,
        data: &[u8],
        spares: &mut Spares,
        direct: impl FnOnce(&[u8]) -> usize,
    ) -> Result<(), Violation> {
        if self.failure.is_some() {
            return Ok(());
        }
        let left = self.granted.checked_sub(data.len());
        let left = left.filter(|_| self.their_flags & WRITES_NO_MORE == 0);
        self.granted = left.ok_or(Violation::Overrun)?;
        if self.our_flags & READS_NO_MORE == 0 {
            let read = if self.unread.is_empty() {
                direct(data)
            } else {
                0
            };
            self.to_grant += read;
            self.unread.push(&data[read..], spares);
            self.is_flowing = data.len() >= LONG_FRAME;
        }
        Ok(())
    }

    /// Is ready when there are unread bytes, or none will come.
    pub(super) fn readable(&self, peer: Peer) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            return Poll::Ready(Ok(()));
        } else if self.their_flags & RESET != 0 {
            return Poll::Ready(Err(Error::StreamReset { peer }.into()));
        } else if self.our_flags & READS_NO_MORE != 0 || self.their_flags & WRITES_NO_MORE != 0 {
            return Poll::Ready(Ok(()));
        }
        match &self.failure {
            // A peer that leaves has delivered all it wrote, as one that closes a socket has.
            Some(Error::PeerLeft { .. }) => Poll::Ready(Ok(())),
            Some(error) => Poll::Ready(Err(error.clone().into())),
            None => Poll::Pending,
        }
    }

    /// Hands up to `room` bytes to `sink`, and returns how many.
    pub(super) fn take(&mut self, room: usize, to: &mut Spares, sink: impl FnMut(&[u8])) -> usize {
        let len = self.unread.take(room, to, sink);
        self.to_grant += len;
        len
    }

    /// How many bytes may be written.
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
            None => Ok(self.credit),
        }
    }

    pub(super) fn spend(&mut self, len: usize) {
        self.credit -= len;
    }

    pub(super) fn shut_down(&mut self, how: Shutdown) {
        if how != Shutdown::Read {
            self.our_flags |= WRITES_NO_MORE;
        }
        if how != Shutdown::Write {
            self.our_flags |= READS_NO_MORE;
            self.unread = Unread::default();
        }
    }

    /// Ends the writing direction as a failure, unless it has ended already.
    pub(super) fn reset(&mut self) {
        if self.our_flags & WRITES_NO_MORE == 0 {
            self.our_flags |= WRITES_NO_MORE | RESET;
        }
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    /// Whether a control segment is due. Credit goes in batches; a writer that has run out is then
    /// waiting only for bytes that are still unread.
    pub(super) fn has_control_due(&self) -> bool {
        let credit_is_due = self.is_open() && self.to_grant >= self.window.div_ceil(4);
        self.failure.is_none() && (credit_is_due || self.our_flags != self.told_flags)
    }

    /// The next control segment, which counts as sent.
    pub(super) fn tell(&mut self, id: PipeId) -> [u8; CONTROL_LEN] {
        let mut bytes = [0; CONTROL_LEN];
        let mut fields = &mut bytes[..];
        fields.put_u16_le(id.channel);
        fields.put_u32_le(id.serial);
        fields.put_u32_le(self.to_grant as u32);
        fields.put_u8(self.our_flags);
        self.granted += std::mem::take(&mut self.to_grant);
        self.told_flags = self.our_flags;
        bytes
    }
}

/// A read that is under way.
pub(super) struct Reader<'a> {
    pub(super) id: PipeId,
    pub(super) wanted: usize,
    /// How much `sink` has had.
    pub(super) len: usize,
    pub(super) sink: &'a mut dyn FnMut(&[u8]),
}

impl Reader<'_> {
    pub(super) fn room(&self) -> usize {
        self.wanted - self.len
    }

    /// Takes as much of `data` as fits, and returns how much that is.
    pub(super) fn take(&mut self, data: &[u8]) -> usize {
        let len = data.len().min(self.room());
        (self.sink)(&data[..len]);
        self.len += len;
        len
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
        let bytes = pipe.tell(ID);
        assert_eq!(bytes, [2, 1, 3, 0, 0, 0, 0, 0x10, 0, 0, 1]);
        for len in 0..CONTROL_LEN {
            assert!(Control::decode(ID.peer, &bytes[..len]).is_err());
        }
    }

    #[test]
    fn data_without_credit_or_after_the_end_is_refused() {
        let spares = &mut Spares::default();
        assert!(Pipe::default().on_data(b"a", spares, |_| 0).is_err());

        let mut pipe = opened(4);
        pipe.tell(ID);
        assert!(pipe.on_data(b"abcde", spares, |_| 0).is_err());
        pipe.on_data(b"abc", spares, |_| 0).unwrap();
        pipe.on_control(&Control {
            id: ID,
            credit: 0,
            flags: WRITES_NO_MORE,
        });
        assert!(pipe.on_data(b"d", spares, |_| 0).is_err());
        let mut read = Vec::new();
        pipe.take(9, spares, |piece| read.extend_from_slice(piece));
        assert_eq!(read, b"abc");
    }
}
