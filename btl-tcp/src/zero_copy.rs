//! Long messages that go into a socket by reference to their pages, with no copy on this side.
//!
//! The kernel reads those pages when it sends them or, within one host, when the peer receives
//! them. They must not change before then. An offer keeps them until the peer has fetched
//! it. If the connection is given up first, [`SplicedMessages`] keeps them.

use std::io::IoSlice;
use std::os::fd::OwnedFd;

use btl::transport::Identity;
use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

use crate::socket;

/// Less than this is quicker to copy.
pub(crate) const MIN_SPLICE: usize = 32 << 10;
/// A larger one is hardly faster. By default a user's pipes may add up to 256 of these.
const PIPE_SIZE: usize = 256 << 10;

/// Whether the end of a socket between the two shows that its pages are no longer in use.
///
/// Between network namespaces of one kernel it does not: the link can be cut, and the socket time
/// out, while the pages still wait in the queue of a paused peer.
pub(crate) fn is_safe_between(one: &Identity, other: &Identity) -> bool {
    one.same_network(other) || !one.same_host(other)
}

/// The pipe that pages pass through. It is empty between calls, and so serves all sockets.
#[derive(Debug, Default)]
pub(crate) struct Splicer {
    pipe: Option<Pipe>,
    pub(crate) bytes: u64,
}

#[derive(Debug)]
struct Pipe {
    from: OwnedFd,
    into: OwnedFd,
}

impl Pipe {
    fn new() -> Result<Self> {
        let (from, into) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&into, PIPE_SIZE)?;
        Ok(Self { from, into })
    }

    fn fill(&self, bytes: &[u8]) -> Result<usize> {
        let pages = [IoSliceRaw::from_slice(bytes)];
        // SAFETY: on the writing end of a pipe the call only ever reads the memory.
        unsafe { pipe::vmsplice(&self.into, &pages, SpliceFlags::NONBLOCK) }
    }
}

impl Splicer {
    /// Like [`socket::write`], with the part at `lent` going by reference where that can be done.
    pub(crate) fn write(
        &mut self,
        socket: &OwnedFd,
        parts: &[IoSlice<'_>],
        lent: usize,
    ) -> Result<usize> {
        let (before, chunk, after) = (&parts[..lent], &parts[lent], &parts[lent + 1..]);
        if !has_room(socket) {
            return Ok(0);
        }
        let mut written = socket::write_ahead(socket, before)?;
        if written < before.iter().map(|part| part.len()).sum() {
            return Ok(written);
        }
        let mut rest = &chunk[..];
        while !rest.is_empty() {
            let (offered, taken) = match self.lend(socket, rest) {
                Some((offered, taken)) => (offered, taken?),
                None => (rest.len(), socket::write(socket, &[IoSlice::new(rest)])?),
            };
            (written, rest) = (written + taken, &rest[taken..]);
            if taken < offered {
                return Ok(written);
            }
        }
        Ok(written + socket::write(socket, after)?)
    }

    /// Offers the socket a pipeful of `bytes`, and returns how much that was and how much it took.
    /// `None` if a sandbox, a limit or the kind of memory forbids it.
    fn lend(&mut self, socket: &OwnedFd, bytes: &[u8]) -> Option<(usize, Result<usize>)> {
        let pipe = self.pipe.take().or_else(|| Pipe::new().ok())?;
        let offered = pipe.fill(bytes).ok().filter(|&len| len > 0)?;
        let taken = match splice_quietly(&pipe.from, socket, offered) {
            Ok(taken) => taken,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(Errno::INVAL | Errno::NOSYS | Errno::PERM) => return None,
            Err(errno) => return Some((offered, Err(errno))),
        };
        self.bytes += taken as u64;
        // Closing the pipe is the simplest way to be rid of what the socket left in it.
        self.pipe = (taken == offered).then_some(pipe);
        Some((offered, Ok(taken)))
    }

    /// Closes the pipe, whose size counts against a limit for all of the user's processes.
    pub(crate) fn close_pipe(&mut self) {
        self.pipe = None;
    }
}

/// A socket that has failed has room too, so that the write reports why.
fn has_room(socket: &OwnedFd) -> bool {
    let asked = &mut [PollFd::new(socket, PollFlags::OUT)];
    rustix::event::poll(asked, Some(&Timespec::default())) != Ok(0)
}

/// `splice` has no flag against `SIGPIPE`, which ends a program that is not Rust's.
fn splice_quietly(pipe: &OwnedFd, socket: &OwnedFd, len: usize) -> Result<usize> {
    btl::transport::connect::without_sigpipe(len, || {
        pipe::splice(pipe, None, socket, None, len, SpliceFlags::NONBLOCK)
    })
}

/// Messages that a peer may still receive although its connection has been given up.
#[derive(Debug)]
pub(crate) struct SplicedMessages {
    pub(crate) sources: Vec<Bytes>,
    /// Shut for writing. Each is kept until the peer has closed it too, or it has failed.
    pub(crate) sockets: Vec<OwnedFd>,
}

impl SplicedMessages {
    pub(crate) fn is_in_use(&mut self) -> bool {
        self.sockets
            .retain(|socket| socket::discard(socket).is_ok());
        !self.sockets.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_program_that_does_not_ignore_sigpipe_lends_pages_and_survives_a_broken_socket() {
        let alone = btl::bootstrap::test_ranks(1, Duration::from_secs(60), |_| {
            // SAFETY: it is the disposition that a C program starts with.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (socket, mut splicer) = (stream.try_clone().unwrap().into(), Splicer::default());
            assert_eq!(splicer.lend(&socket, &[1; 100]), Some((100, Ok(100))));
            stream.shutdown(Shutdown::Write).unwrap();
            assert_eq!(
                splicer.lend(&socket, &[1; 100]),
                Some((100, Err(Errno::PIPE)))
            );
        });
        alone.unwrap();
    }
}
