//! The byte stream for tasks.

use std::io::IoSlice;
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::end::{End, Lent};
use super::state::State;
use super::wait::{PendingWait, fill};
use super::waiters::WaitFor;
use crate::Peer;

/// The async twin of [`Stream`](super::Stream), from [`AsyncNode::stream`](super::AsyncNode::stream)
/// or [`AsyncNode::accept_stream`](super::AsyncNode::accept_stream).
///
/// `shutdown` ends the writing direction and dropping ends both. A read or write that is cancelled
/// has moved no bytes. The other end may be a `Stream`.
pub struct AsyncStream {
    readable: PendingWait,
    writable: PendingWait,
    lent: Lent,
    end: End,
}

impl AsyncStream {
    pub(super) fn new(end: End) -> Self {
        Self {
            readable: PendingWait::new(WaitFor::Readable(end.id)),
            writable: PendingWait::new(WaitFor::Writable(end.id)),
            lent: Lent::default(),
            end,
        }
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

/// Polls within tokio's cooperative budget, as a socket does.
#[inline]
fn poll<T>(
    (place, end): (&mut PendingWait, &End),
    cx: &mut Context<'_>,
    mut attempt: impl FnMut(&mut State) -> Poll<io::Result<T>>,
) -> Poll<io::Result<T>> {
    let budget = ready!(tokio::task::coop::poll_proceed(cx));
    let mut slot = None;
    if place.poll(end.core()?, cx, &mut |state| {
        fill(&mut slot, attempt(state))
    }) {
        budget.made_progress();
    }
    slot.map_or(Poll::Pending, Poll::Ready)
}

impl AsyncRead for AsyncStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { readable, end, .. } = self.get_mut();
        poll((readable, end), cx, |state| {
            let read = end.read(state, buffer.remaining(), |piece| buffer.put_slice(piece));
            read.map_ok(drop)
        })
    }
}

impl AsyncBufRead for AsyncStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self {
            readable,
            lent,
            end,
            ..
        } = self.get_mut();
        *lent = ready!(poll((readable, end), cx, |state| end.lend(state)))?;
        Poll::Ready(Ok(lent.bytes()))
    }

    fn consume(self: Pin<&mut Self>, len: usize) {
        let Self { lent, end, .. } = self.get_mut();
        end.consume(lent, len);
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { writable, end, .. } = self.get_mut();
        poll((writable, end), cx, |state| end.write(state, data))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.end.shut_down(Shutdown::Write))
    }
}

impl Drop for AsyncStream {
    fn drop(&mut self) {
        if let Ok(core) = self.end.core() {
            self.readable.give_up(core);
            self.writable.give_up(core);
        }
    }
}

impl fmt::Debug for AsyncStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncStream").field(&self.end.id).finish()
    }
}
