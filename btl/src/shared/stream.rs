//! The byte stream for threads.

use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::BufMut;
use parking_lot::Mutex;

use super::block::block_for;
use super::end::End;
use crate::{Error, Peer};

/// A byte stream to a peer, from [`SharedNode::stream`](super::SharedNode::stream), that stands
/// in for a [`TcpStream`](std::net::TcpStream).
///
/// Clones are the same stream, so one thread can read while another writes; dropping the last
/// shuts it down. A write waits until the peer has opened its end and has room. Each write is one
/// message, so put a [`BufWriter`](io::BufWriter) before many small ones; `flush` has nothing to do.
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
pub struct Stream(Arc<Inner>);

struct Inner {
    end: End,
    patience: Mutex<Patience>,
}

#[derive(Clone, Copy, Default)]
struct Patience {
    nonblocking: bool,
    read: Option<Duration>,
    write: Option<Duration>,
}

impl Patience {
    fn run(
        self,
        timeout: Option<Duration>,
        call: impl Future<Output = io::Result<usize>>,
    ) -> io::Result<usize> {
        let timeout = if self.nonblocking {
            Some(Duration::ZERO)
        } else {
            timeout
        };
        block_for(timeout, call).unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()))
    }
}

impl Stream {
    pub(super) fn new(end: End) -> Self {
        Self(Arc::new(Inner {
            end,
            patience: Mutex::default(),
        }))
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
        self.0.patience.lock().nonblocking = nonblocking;
    }

    /// Makes a read answer `WouldBlock` after this long, as a socket's does on Unix.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) {
        self.0.patience.lock().read = timeout;
    }

    /// Makes a write answer `WouldBlock` after this long, having written nothing.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) {
        self.0.patience.lock().write = timeout;
    }
}

impl io::Read for &Stream {
    fn read(&mut self, mut buffer: &mut [u8]) -> io::Result<usize> {
        let (end, patience) = (&self.0.end, *self.0.patience.lock());
        let reading = end
            .readable()?
            .until(|state| end.read(state, buffer.len(), |piece| buffer.put_slice(piece)));
        patience.run(patience.read, reading)
    }
}

impl io::Write for &Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let (end, patience) = (&self.0.end, *self.0.patience.lock());
        patience.run(
            patience.write,
            end.writable()?.until(|state| end.write(state, data)),
        )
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
        let kind = match error {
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
