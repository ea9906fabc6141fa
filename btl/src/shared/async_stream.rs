//! The byte stream for tasks.

use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::end::End;
use super::state::Wait;
use crate::{Peer, Result};

/// The async twin of [`Stream`](super::Stream), from [`AsyncNode::stream`](super::AsyncNode::stream).
///
/// `shutdown` ends the writing direction and dropping ends both. A read or write that is cancelled
/// has moved no bytes. The other end may be a `Stream`.
pub struct AsyncStream {
    readable: Wait,
    writable: Wait,
    end: End,
}

impl AsyncStream {
    pub(super) fn new(end: End) -> Result<Self> {
        Ok(Self {
            readable: end.readable()?,
            writable: end.writable()?,
            end,
        })
    }

    /// Ends the writing direction as a failure, unless it is shut down already. After what was
    /// written, the reader gets `ConnectionReset` in place of the end.
    pub fn reset(&self) {
        self.end.reset();
    }

    /// Who is at the other end.
    pub fn peer(&self) -> Peer {
        self.end.id.peer
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { readable, end, .. } = self.get_mut();
        end.core()?;
        readable
            .poll(cx, |state| {
                end.read(state, buffer.remaining(), |piece| buffer.put_slice(piece))
            })
            .map_ok(drop)
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { writable, end, .. } = self.get_mut();
        end.core()?;
        writable.poll(cx, |state| end.write(state, data))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.end.shut_down(Shutdown::Write))
    }
}

impl fmt::Debug for AsyncStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncStream").field(&self.end.id).finish()
    }
}
