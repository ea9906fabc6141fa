//! Buffers from and to vectors and `Bytes`, with no copy where the memory allows.

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::{Buffer, Owner, Pieces};

/// What can be sent or put from: a [`Buffer`], or whatever converts to [`Bytes`].
pub trait IntoBuffer {
    /// What it comes back as if the operation is [`Rejected`](crate::Rejected).
    type Rejected;
    /// What a shared or async node's call gives once the operation is done.
    type Done;

    #[doc(hidden)]
    fn into_buffer(self) -> Buffer;
    #[doc(hidden)]
    fn rejected(buffer: Buffer) -> Self::Rejected;
    #[doc(hidden)]
    fn done(buffer: Buffer) -> Self::Done;
}

impl IntoBuffer for Buffer {
    type Rejected = Self;
    type Done = Self;

    #[inline]
    fn into_buffer(self) -> Buffer {
        self
    }

    fn rejected(buffer: Buffer) -> Self {
        buffer
    }

    fn done(buffer: Buffer) -> Self {
        buffer
    }
}

impl<T: Into<Bytes>> IntoBuffer for T {
    type Rejected = Bytes;
    type Done = ();

    #[inline]
    fn into_buffer(self) -> Buffer {
        self.into().into()
    }

    fn rejected(buffer: Buffer) -> Bytes {
        buffer.into_bytes()
    }

    fn done(_: Buffer) {}
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Self::new(start, bytes.len(), Owner::Vec(bytes))
    }
}

impl From<Bytes> for Buffer {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        let start = NonNull::from(&bytes[..]).cast();
        Self::new(start, bytes.len(), Owner::Bytes(bytes))
    }
}

impl From<Buffer> for Vec<u8> {
    fn from(buffer: Buffer) -> Self {
        buffer.into_vec()
    }
}

impl Buffer {
    pub(crate) fn of_pieces(pieces: Vec<Bytes>) -> Self {
        let len = pieces.iter().map(Bytes::len).fold(0, usize::saturating_add);
        let joined = OnceLock::new();
        let owner = Owner::Pieces(Box::new(Pieces { pieces, joined }));
        Self::new(NonNull::dangling(), len, owner)
    }

    /// The bytes as a vector. A buffer that began as one is not copied, unless it is still split
    /// or shared.
    pub fn into_vec(self) -> Vec<u8> {
        self.try_into_vec().unwrap_or_else(|buffer| buffer.to_vec())
    }

    /// The vector that it began as, or else the buffer again.
    fn try_into_vec(mut self) -> Result<Vec<u8>, Self> {
        self.reclaim();
        if let Owner::Part { allocation, .. } = &mut self.owner
            && let Some(mut bytes) = Arc::get_mut(allocation).and_then(|it| it.take_vec(self.start))
        {
            bytes.truncate(self.len);
            return Ok(bytes);
        }
        match self.owner {
            Owner::Vec(bytes) => Ok(bytes),
            Owner::Bytes(bytes) => Ok(bytes.into()),
            Owner::Pieces(it) => Ok(it.joined.into_inner().unwrap_or_else(|| it.pieces.concat())),
            _ => Err(self),
        }
    }

    /// The bytes as [`Bytes`], with no copy. Those are sent as ordinary memory; to send a
    /// registered buffer more than once at a time, [`share`](Buffer::share) it.
    pub fn into_bytes(mut self) -> Bytes {
        self.reclaim();
        match self.owner {
            Owner::Vec(bytes) => bytes.into(),
            Owner::Bytes(bytes) => bytes,
            _ => Bytes::from_owner(self),
        }
    }

    /// The pieces that `send_vectored` was given. Any other buffer is one piece.
    pub fn into_pieces(self) -> Vec<Bytes> {
        match self.owner {
            Owner::Pieces(it) => it.pieces,
            _ => vec![self.into_bytes()],
        }
    }
}
