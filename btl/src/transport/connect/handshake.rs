//! What two nodes say after they have [proved](super::proof) the secret, as it travels.

use bytes::BufMut;

use super::Lane;
use super::proof::{Key, Purpose};
use crate::transport::wire::{Reader, Truncated};
use crate::transport::{Identity, NodeId, Refusal, Round};

/// The whole of the last message.
pub(super) const CONFIRMATION: u8 = b'.';

/// The key for calls to `listener`.
pub(super) fn key_of(listener: &Identity) -> Key {
    Key::new(Purpose::Node, &listener.secret().to_bytes())
}

/// Who calls. It follows the caller's response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Introduction {
    pub(super) caller: NodeId,
    pub(super) round: Round,
    pub(super) lane: Lane,
}

impl Introduction {
    pub(super) const LEN: usize = 16 + 4 + 1;

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = self.caller.to_bytes().to_vec();
        out.put_u32_le(self.round.0);
        out.put_u8(self.lane.0);
        out
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Truncated> {
        let mut from = Reader::new(bytes);
        Ok(Self {
            caller: NodeId::from_bytes(from.array()?),
            round: Round(from.u32()?),
            lane: Lane(from.u8()?),
        })
    }
}

/// The listener's answer to an introduction, in one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Welcome,
    Refused(Refusal),
    /// The listener has no descriptor to keep the connection with.
    Exhausted,
}

impl Verdict {
    pub(super) fn encode(self) -> u8 {
        match self {
            Self::Welcome => 0,
            Self::Refused(Refusal::Deleted) => 1,
            Self::Refused(Refusal::OtherTransport) => 2,
            Self::Refused(Refusal::Lost) => 3,
            Self::Exhausted => 4,
        }
    }

    pub(super) fn decode(byte: u8) -> Option<Self> {
        Some(match byte {
            0 => Self::Welcome,
            1 => Self::Refused(Refusal::Deleted),
            2 => Self::Refused(Refusal::OtherTransport),
            3 => Self::Refused(Refusal::Lost),
            4 => Self::Exhausted,
            _ => return None,
        })
    }
}
