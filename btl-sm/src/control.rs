//! What two nodes say over their Unix socket: fixed-size messages, some with descriptors.
//!
//! ```text
//! version:u8 kind:u8 group:u8 0:u8 ring-size:u32 first:u64 second:u64
//! ```

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use btl::transport::Cause;
use btl::transport::connect::raise_file_limit;
use bytes::{Buf, BufMut, TryGetError};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::error::{SmError, system};
use crate::process::Token;
use crate::ring::RingSize;

const VERSION: u8 = 4;
const LEN: usize = 24;
const MAX_FILES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ControlMessage {
    /// The first message. It comes with the ring that the receiver is to write, and the sender's bell.
    Hello {
        ring_size: RingSize,
        group: u8,
        token: Token,
    },
    /// Makes the socket readable, and no more.
    Wake,
    /// Comes with the memory of the region that has this ticket.
    Region(u64),
    /// Comes with the file of a registered buffer, to map until it has been dropped.
    Buffer {
        id: u64,
        len: u64,
    },
    BufferDropped(u64),
}

impl ControlMessage {
    fn encode(self) -> [u8; LEN] {
        let (kind, group, ring_size, first, second) = match self {
            Self::Hello {
                ring_size,
                group,
                token,
            } => (0, group, ring_size.bytes(), token.address, token.value),
            Self::Wake => (1, 0, 0, 0, 0),
            Self::Region(ticket) => (2, 0, 0, ticket, 0),
            Self::Buffer { id, len } => (3, 0, 0, id, len),
            Self::BufferDropped(id) => (4, 0, 0, id, 0),
        };
        let mut bytes = [0; LEN];
        let mut out = &mut bytes[..];
        out.put_slice(&[VERSION, kind, group, 0]);
        out.put_u32_le(ring_size as u32);
        out.put_u64_le(first);
        out.put_u64_le(second);
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Self, SmError> {
        if let Some(&theirs) = bytes.first().filter(|&&version| version != VERSION) {
            return Err(SmError::Version {
                theirs,
                ours: VERSION,
            });
        }
        let fields = |mut from: &[u8]| {
            Ok((
                from.try_get_u32_le()?.to_le_bytes(),
                from.try_get_u32_le()? as usize,
                from.try_get_u64_le()?,
                from.try_get_u64_le()?,
            ))
        };
        match fields(bytes).map_err(|_: TryGetError| SmError::BadControlMessage)? {
            ([_, 0, group, _], size, address, value) if RingSize::at_most(size).bytes() == size => {
                Ok(Self::Hello {
                    ring_size: RingSize::at_most(size),
                    group,
                    token: Token { address, value },
                })
            }
            ([_, 1, ..], ..) => Ok(Self::Wake),
            ([_, 2, ..], _, ticket, _) => Ok(Self::Region(ticket)),
            ([_, 3, ..], _, id, len) => Ok(Self::Buffer { id, len }),
            ([_, 4, ..], _, id, _) => Ok(Self::BufferDropped(id)),
            _ => Err(SmError::BadControlMessage),
        }
    }

    /// Sends the message whole or not at all, as a Unix socket does with so few bytes.
    ///
    /// `ETOOMANYREFS` means that the user's descriptors in flight exceed even the hard limit.
    pub(crate) fn send(
        self,
        socket: impl AsFd,
        files: &[BorrowedFd<'_>],
    ) -> rustix::io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let bytes = self.encode();
        loop {
            match rustix::net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, flags) {
                Err(Errno::TOOMANYREFS) if raise_file_limit() => {}
                sent => return sent.map(drop),
            }
        }
    }

    /// The next message and its descriptors, if one has come.
    pub(crate) fn receive(socket: impl AsFd) -> Result<Option<(Self, Vec<OwnedFd>)>, Cause> {
        let mut bytes = [0; LEN];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let got = match rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            flags,
        ) {
            Ok(got) if got.bytes > 0 => got,
            Ok(_) | Err(Errno::CONNRESET) => return Err(SmError::Closed.into()),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(system("read from the peer's socket")(error)),
        };
        let message = Self::decode(&bytes[..got.bytes])?;
        // The kernel drops descriptors for which this process has no room. Without its memory a
        // region or buffer is reached in some slower way, but a hello is worthless.
        if got.flags.contains(ReturnFlags::CTRUNC) && matches!(message, Self::Hello { .. }) {
            return Err(system("receive the peer's shared memory")(Errno::MFILE));
        }
        let files = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => Some(files),
            _ => None,
        });
        Ok(Some((message, files.flatten().collect())))
    }
}

/// Reads `bytes` as a message. What is accepted must survive being written and read again.
#[cfg(fuzzing)]
pub fn fuzz_control_message(bytes: &[u8]) {
    if let Ok(message) = ControlMessage::decode(bytes) {
        assert_eq!(ControlMessage::decode(&message.encode()).unwrap(), message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_survive_and_damaged_ones_are_named() {
        let token = Token {
            address: 1 << 46,
            value: 3,
        };
        let hello = ControlMessage::Hello {
            ring_size: RingSize::at_most(1 << 16),
            group: 9,
            token,
        };
        for message in [
            hello,
            ControlMessage::Wake,
            ControlMessage::Region(7),
            ControlMessage::Buffer { id: 8, len: 9 },
            ControlMessage::BufferDropped(8),
        ] {
            assert_eq!(ControlMessage::decode(&message.encode()).unwrap(), message);
            assert!(matches!(
                ControlMessage::decode(&message.encode()[..LEN - 1]),
                Err(SmError::BadControlMessage)
            ));
        }
        let mut odd_ring = hello.encode();
        odd_ring[4] = 1;
        assert!(matches!(
            ControlMessage::decode(&odd_ring),
            Err(SmError::BadControlMessage)
        ));
        assert!(matches!(
            ControlMessage::decode(&[9]),
            Err(SmError::Version { theirs: 9, ours: 4 })
        ));
    }
}
