//! A buffered stream socket whose calls never block, whatever mode it was inherited in.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

/// A write of up to this many bytes cannot close the TCP window of a reader that has kept up.
const FITS_ANY_WINDOW: usize = 16 * 1024;

pub(super) struct BufferedSocket {
    pub(super) socket: Arc<OwnedFd>,
    pub(super) input: BytesMut,
    output: VecDeque<Bytes>,
    is_discarding: bool,
    /// The socket's `TCP_USER_TIMEOUT`, which is cleared from a long message until its answer.
    /// Otherwise a paused reader's closed window would end the connection.
    lifted_timeout: Option<u32>,
}

impl BufferedSocket {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Self {
        Self::sharing(Arc::new(socket.into()))
    }

    pub(super) fn sharing(socket: Arc<OwnedFd>) -> Self {
        Self {
            socket,
            input: BytesMut::new(),
            output: VecDeque::new(),
            is_discarding: false,
            lifted_timeout: None,
        }
    }

    /// Sends what fits now and queues the rest.
    pub(super) fn send(&mut self, bytes: Bytes) {
        if bytes.len() > FITS_ANY_WINDOW && self.lifted_timeout.is_none() {
            // Both calls fail on a Unix socket, which has no such timeout.
            self.lifted_timeout = sockopt::tcp_user_timeout(&self.socket).ok();
            let _ = sockopt::set_tcp_user_timeout(&self.socket, 0);
        }
        self.output.push_back(bytes);
        self.flush();
    }

    /// A failed write only drops the output. The next read finds the same failure, after any error
    /// message that the other side has sent.
    pub(super) fn flush(&mut self) {
        while let Some(next) = self.output.front_mut() {
            match send(
                &self.socket,
                next,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(sent) if sent < next.len() => next.advance(sent),
                Ok(_) => drop(self.output.pop_front()),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return,
                Err(_) => self.output.clear(),
            }
        }
    }

    /// Frees the input, and reads from now on only to find the end of the stream.
    pub(super) fn discard_input(&mut self) {
        (self.input, self.is_discarding) = (BytesMut::new(), true);
    }

    fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    /// Writes and reads once. The end of the stream is an error.
    pub(super) fn pump(&mut self) -> io::Result<()> {
        self.flush();
        let mut piece = [0; 16 * 1024];
        match recv(&self.socket, &mut piece, RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(io::Error::new(
                io::ErrorKind::ConnectionReset,
                "the other side closed the connection",
            )),
            Ok(_) if self.is_discarding => Ok(()),
            Ok((length, _)) => {
                self.input.extend_from_slice(&piece[..length]);
                if let Some(timeout) = self.lifted_timeout.take() {
                    let _ = sockopt::set_tcp_user_timeout(&self.socket, timeout);
                }
                Ok(())
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Sleeps until there is something to do, at most for `timeout`, and does it.
    pub(super) fn pump_within(&mut self, timeout: Duration) -> io::Result<()> {
        if !timeout.is_zero() {
            sleep_on(&mut [self.interest()], timeout)?;
        }
        self.pump()
    }

    pub(super) fn interest(&self) -> PollFd<'_> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, !self.is_flushed());
        PollFd::new(&self.socket, flags)
    }
}

/// Flushes all the connections together, so that a slow reader does not delay the others.
pub(super) fn drain(mut connections: Vec<BufferedSocket>, deadline: Instant) {
    loop {
        connections.retain_mut(|connection| {
            connection.input.clear();
            !connection.is_flushed() && connection.pump().is_ok() && !connection.is_flushed()
        });
        let left = deadline.saturating_duration_since(Instant::now());
        let mut watched: Vec<_> = connections.iter().map(BufferedSocket::interest).collect();
        if connections.is_empty() || left.is_zero() || sleep_on(&mut watched, left).is_err() {
            return;
        }
    }
}

/// `poll`, for which a signal is just an early wake-up.
pub(super) fn sleep_on(descriptors: &mut [PollFd<'_>], timeout: Duration) -> io::Result<()> {
    let timeout = Timespec::try_from(timeout).ok();
    match poll(descriptors, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_reader_that_pauses_does_not_keep_the_next_from_its_bytes() {
        let owed = Bytes::from(vec![7; 4 << 20]);
        let [(first, paused), (second, mut reader)] = [(); 2].map(|()| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut connection = BufferedSocket::new(ours);
            connection.send(owed.clone());
            assert!(!connection.is_flushed());
            (connection, theirs)
        });
        let deadline = Instant::now() + Duration::from_secs(60);
        let draining = std::thread::spawn(move || drain(vec![first, second], deadline));
        let mut received = Vec::new();
        reader.read_to_end(&mut received).unwrap();
        assert!(received == owed);
        drop(paused);
        draining.join().unwrap();
    }
}
