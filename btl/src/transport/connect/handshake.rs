//! What two nodes say after they have [proved](crate::proof) the secret, as it travels.

use bytes::{Buf, BufMut, TryGetError};

use super::Lane;
use crate::proof::{Key, Mask, Nonce, Purpose};
use crate::transport::{Identity, NodeId, Refusal, Round};

/// The whole of the last message.
pub(super) const CONFIRMATION: u8 = b'.';

/// From a listener that admits any caller, ahead of its verdict. The caller answers with the length
/// of its address, in two bytes, and the address.
pub(super) const ADDRESS_WANTED: u8 = b'?';

/// The key for calls to `listener`.
pub(super) fn key_of(listener: &Identity) -> Key {
    Key::new(Purpose::Node, &listener.secret().to_bytes())
}

/// The nonce of a client starts with its [connection](NodeId::connection), from which the listener
/// derives the secret that it has given to that client.
pub(super) fn nonce_for(listener: NodeId, mut random: Nonce) -> Nonce {
    if listener.is_server() {
        random[..8].copy_from_slice(&listener.connection());
    }
    random
}

/// The connection that a client's nonce names.
pub(super) fn connection_in(nonce: Nonce) -> [u8; 8] {
    std::array::from_fn(|at| nonce[at])
}

/// The key of the client that greets `own` with this nonce.
pub(super) fn key_of_client(own: &Identity, nonce: Nonce) -> Key {
    let secret = own.secret_for(connection_in(nonce));
    Key::new(Purpose::Node, &secret.to_bytes())
}

/// Hides the secret in the address that `caller` sends to `listener`.
pub(super) fn mask_of(listener: &Identity, caller: NodeId) -> Mask {
    key_of(listener).derive(&caller.to_bytes())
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

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, TryGetError> {
        let mut from = bytes;
        Ok(Self {
            caller: NodeId::from_bytes(from.try_get_u128_le()?.to_le_bytes()),
            round: Round(from.try_get_u32_le()?),
            lane: Lane(from.try_get_u8()?),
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
