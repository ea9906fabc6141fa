//! What a client and a server say on the service's socket once they have proved the key.
//!
//! ```text
//! length:u16 kind:u8 fields
//! ```

use bytes::{Buf, BufMut, TryGetError};

use crate::transport::NodeId;
use crate::{Address, AddressError};

/// The longest name or reason.
pub(super) const MAX_TEXT: usize = 1024;

const MAX_LEN: usize = 1 + 2 + MAX_TEXT + Address::MAX_LEN;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// From the client. Its address has no secret, since the server never calls it.
    Request {
        name: String,
        address: Address,
    },
    /// The server's address as this client is to know it, with the secret masked.
    Welcome(Address),
    Refused(String),
    Full(u64),
    /// From the client: the socket now belongs to the transport of this name.
    Adopt(String),
    /// The sender has connected on another transport, and closes the socket.
    Done,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("it sent a message that is truncated")]
    Truncated(#[from] TryGetError),
    #[error("it sent a message of {0} bytes")]
    TooLong(usize),
    #[error("it sent a message of an unknown kind, or out of turn")]
    Unexpected,
    #[error(transparent)]
    Address(#[from] AddressError),
}

impl Message {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![0; 2];
        match self {
            Self::Request { name, address } => {
                out.put_u8(0);
                put_text(&mut out, name);
                out.put_slice(address.as_bytes());
            }
            Self::Welcome(address) => {
                out.put_u8(1);
                out.put_slice(address.as_bytes());
            }
            Self::Refused(reason) => {
                out.put_u8(2);
                put_text(&mut out, reason);
            }
            Self::Full(limit) => {
                out.put_u8(3);
                out.put_u64_le(*limit);
            }
            Self::Adopt(transport) => {
                out.put_u8(4);
                put_text(&mut out, transport);
            }
            Self::Done => out.put_u8(5),
        }
        let len = out.len() as u16 - 2;
        out[..2].copy_from_slice(&len.to_le_bytes());
        out
    }

    /// How many bytes the message that starts with `start` is known to have.
    pub(super) fn len(mut start: &[u8]) -> Result<usize, Malformed> {
        match start.try_get_u16_le().map_or(0, usize::from) {
            len @ ..=MAX_LEN => Ok(2 + len),
            len => Err(Malformed::TooLong(len)),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut from = bytes;
        from.try_get_u16_le()?;
        Ok(match from.try_get_u8()? {
            0 => Self::Request {
                name: text(&mut from)?,
                address: address(from, NodeId::is_member)?,
            },
            1 => Self::Welcome(address(from, NodeId::is_server)?),
            2 => Self::Refused(text(&mut from)?),
            3 => Self::Full(from.try_get_u64_le()?),
            4 => Self::Adopt(text(&mut from)?),
            5 => Self::Done,
            _ => return Err(Malformed::Unexpected),
        })
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    let ends = (0..=text.len().min(MAX_TEXT)).rev();
    let len = { ends }
        .find(|&end| text.is_char_boundary(end))
        .unwrap_or(0);
    out.put_u16_le(len as u16);
    out.put_slice(&text.as_bytes()[..len]);
}

fn text(from: &mut &[u8]) -> Result<String, Malformed> {
    match usize::from(from.try_get_u16_le()?) {
        len @ ..=MAX_TEXT => {
            let mut text = vec![0; len];
            from.try_copy_to_slice(&mut text)?;
            String::from_utf8(text).map_err(|_| Malformed::Unexpected)
        }
        len => Err(Malformed::TooLong(len)),
    }
}

fn address(bytes: &[u8], has_role: fn(NodeId) -> bool) -> Result<Address, Malformed> {
    let address = Address::in_any_role(bytes)?;
    let has_role = has_role(address.identity().node());
    has_role.then_some(address).ok_or(Malformed::Unexpected)
}
