//! A buffered stream socket whose calls never block, whatever mode it was inherited in.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

pub(super) struct Link {
    socket: OwnedFd,
    pub(super) input: BytesMut,
    output: VecDeque<Bytes>,
}

impl Link {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: socket.into(),
            input: BytesMut::new(),
            output: VecDeque::new(),
        }
    }

    /// Sends what fits now and queues the rest.
    pub(super) fn send(&mut self, bytes: Bytes) {
        self.output.push_back(bytes);
        self.flush();
    }

    /// A failed write only drops the output: reading finds the same failure, after whatever the
    /// other side had to say about it.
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

    pub(super) fn is_flushed(&self) -> bool {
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
            Ok((length, _)) => {
                self.input.extend_from_slice(&piece[..length]);
                Ok(())
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Sleeps until there is something to do, at most for `patience`, and does it.
    pub(super) fn pump_within(&mut self, patience: Duration) -> io::Result<()> {
        if !patience.is_zero() {
            sleep_on(&mut [self.interest()], patience)?;
        }
        self.pump()
    }

    pub(super) fn interest(&self) -> PollFd<'_> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, !self.is_flushed());
        PollFd::new(&self.socket, flags)
    }
}

/// `poll`, for which a signal is just an early wake-up.
pub(super) fn sleep_on(descriptors: &mut [PollFd<'_>], patience: Duration) -> io::Result<()> {
    let patience = Timespec::try_from(patience).ok();
    match poll(descriptors, patience.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
