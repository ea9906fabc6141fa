//! The byte stream for threads.

use std::io::IoSlice;
use std::net::Shutdown;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use std::{fmt, io};

use bytes::BufMut;
use parking_lot::Mutex;

use super::end::{End, Lent};
use super::state::State;
use super::waiters::WaitFor;
use crate::{Error, Peer};

/// A byte stream to a peer, from [`SharedNode::stream`](super::SharedNode::stream) or
/// [`SharedNode::accept_stream`](super::SharedNode::accept_stream), that stands in for a [`TcpStream`](std::net::TcpStream).
///
/// Clones are the same stream, so one thread can read while another writes; dropping the last
/// shuts it down. A write waits until the peer has opened its end and has room. Each write is sent
/// at once, so join many small ones with `write_vectored` or a [`BufWriter`](io::BufWriter); `flush`
/// has nothing to do. [`BufRead`](io::BufRead) lends the bytes where they have landed.
///
/// | When the peer | Reads give, after all that arrived | Writes give |
/// |---|---|---|
/// | shuts down writing | the end | |
/// | shuts down reading | | `BrokenPipe` |
/// | drops its end, deletes this node or closes | the end | `BrokenPipe` |
/// | resets its end | `ConnectionReset` | |
/// | is lost, or a panic drops its end | `ConnectionReset` | `ConnectionReset` |
///
/// ```no_run
/// # use std::io::{Read, Write};
/// # fn f(node: btl::shared::SharedNode, peer: btl::Peer) -> std::io::Result<()> {
/// let mut stream = node.stream(peer, 0)?;
/// stream.write_all(b"question")?;
/// stream.shutdown(std::net::Shutdown::Write)?;
/// let mut answer = Vec::new();
/// stream.read_to_end(&mut answer)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>, Lent);

struct Inner {
    end: End,
    timeouts: Mutex<Timeouts>,
}

#[derive(Clone, Copy, Default)]
struct Timeouts {
    nonblocking: bool,
    read: Option<Duration>,
    write: Option<Duration>,
}

impl Inner {
    fn wait<T>(
        &self,
        interest: WaitFor,
        attempt: impl FnMut(&mut State) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        let (core, timeouts) = (self.end.core()?, *self.timeouts.lock());
        let timeout = match interest {
            _ if timeouts.nonblocking => Some(Duration::ZERO),
            WaitFor::Readable(_) => timeouts.read,
            _ => timeouts.write,
        };
        let outcome = core.block_for(timeout, core.until(interest, attempt));
        outcome.unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()))
    }
}

impl Stream {
    pub(super) fn new(end: End) -> Self {
        let timeouts = Mutex::default();
        Self(Arc::new(Inner { end, timeouts }), Lent::default())
    }

    /// Ends the writing direction as a failure, unless it is shut down already. After what was
    /// written, the reader gets `ConnectionReset` in place of the end.
    pub fn reset(&self) {
        self.0.end.reset();
    }

    /// Who is at the other end.
    pub fn peer(&self) -> Peer {
        self.0.end.id.peer
    }

    /// Ends one direction or both, for all clones. What was written before is still delivered.
    ///
    /// It fails only in a forked child.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.end.shut_down(how)
    }

    /// Makes reads and writes of all clones answer `WouldBlock` rather than wait.
    pub fn set_nonblocking(&self, nonblocking: bool) {
        self.0.timeouts.lock().nonblocking = nonblocking;
    }

    /// Makes a read answer `WouldBlock` after this long, as a socket's does on Unix.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) {
        self.0.timeouts.lock().read = timeout;
    }

    /// Makes a write answer `WouldBlock` after this long, having written nothing.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) {
        self.0.timeouts.lock().write = timeout;
    }
}

impl io::Read for &Stream {
    fn read(&mut self, mut buffer: &mut [u8]) -> io::Result<usize> {
        let end = &self.0.end;
        self.0.wait(WaitFor::Readable(end.id), |state| {
            end.read(state, buffer.len(), |piece| buffer.put_slice(piece))
        })
    }
}

/// All clones share one position, so only one of them may read between `fill_buf` and `consume`.
impl io::BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let end = &self.0.end;
        self.1 = (self.0).wait(WaitFor::Readable(end.id), |state| end.lend(state))?;
        Ok(self.1.bytes())
    }

    fn consume(&mut self, len: usize) {
        self.0.end.consume(&mut self.1, len);
    }
}

impl io::Write for &Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        let end = &self.0.end;
        (self.0).wait(WaitFor::Writable(end.id), |state| end.write(state, data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl io::Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl io::Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        (&*self).write(data)
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.end.reset_if_panicking();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.0.end.id).finish()
    }
}

/// Gives the kind that a socket would. [`io::Error::downcast`] gives the error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Service(error) => error.kind(),
            Error::WouldBlock { .. } => io::ErrorKind::WouldBlock,
            Error::PeerLeft { .. } => io::ErrorKind::BrokenPipe,
            Error::PeerLost { .. } | Error::Transfer { .. } | Error::StreamReset { .. } => {
                io::ErrorKind::ConnectionReset
            }
            Error::Unreachable { .. } => io::ErrorKind::HostUnreachable,
            Error::Deleting { .. } | Error::Cancelled { .. } | Error::Aborted { .. } => {
                io::ErrorKind::ConnectionAborted
            }
            Error::StalePeer { .. } | Error::Closed => io::ErrorKind::NotConnected,
            Error::CloseTimeout { .. } | Error::TimedOut { .. } => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
