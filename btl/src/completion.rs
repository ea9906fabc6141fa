//! How an operation ends.

use std::fmt;

use bytes::Bytes;

use crate::{OpId, Peer, Result};

/// The end of an operation. Every accepted operation has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the call that started it returned.
    pub id: OpId,
    /// The peer it went to; `None` for [`Node::revoke`](crate::Node::revoke).
    pub peer: Option<Peer>,
    /// Whether it succeeded.
    pub result: Result<()>,
    /// For an atomic that succeeded, the value that the word had before.
    pub previous: Option<u64>,
    /// The memory that was handed over for it, whether it succeeded or not.
    pub buffer: Buffer,
}

/// The memory that a [`Completion`] hands back.
#[derive(Default)]
#[non_exhaustive]
pub enum Buffer {
    /// The operation had none.
    #[default]
    None,
    /// From `send_owned` or `put`.
    Bytes(Bytes),
    /// From `send_vectored`.
    Pieces(Vec<Bytes>),
    /// From `get`, or the memory of a revoked region that `register_region` was given.
    Vec(Vec<u8>),
    /// A paused peer or a device may still touch the buffer, so the layer frees it once they
    /// cannot. Only a `get` that has failed or a `revoke` ends like this.
    Withheld,
}

impl Buffer {
    /// The bytes as one vector. A buffer that began as one, and has no clones, is not copied.
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::None | Self::Withheld => Vec::new(),
            Self::Bytes(bytes) => bytes.into(),
            Self::Pieces(pieces) => pieces.concat(),
            Self::Vec(vec) => vec,
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Withheld => f.write_str("Withheld"),
            Self::Bytes(bytes) => write!(f, "Bytes({} bytes)", bytes.len()),
            Self::Pieces(pieces) => write!(f, "Pieces({} pieces)", pieces.len()),
            Self::Vec(vec) => write!(f, "Vec({} bytes)", vec.len()),
        }
    }
}
