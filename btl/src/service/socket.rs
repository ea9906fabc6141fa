//! The sockets of services, and the epoll set that watches them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;

use super::wire::{Malformed, Message};
use crate::process::keep_files_free;
use crate::transport::connect::{errno_of, receive, send};
use crate::transport::{Epoll, Interest, ReadyList};

type Result<T, E = Errno> = std::result::Result<T, E>;

/// Names what a socket belongs to. Later ones are higher, and none is issued twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Token(u64);

pub(crate) struct Watcher {
    epoll: Arc<Epoll>,
    issued: u64,
}

impl Watcher {
    pub(crate) fn new() -> std::io::Result<Self> {
        let epoll = Arc::new(Epoll::new()?);
        Ok(Self { epoll, issued: 0 })
    }

    pub(crate) fn issue(&mut self) -> Token {
        self.issued += 1;
        Token(self.issued)
    }

    pub(super) fn watch(&self, fd: OwnedFd, token: Token, interest: Interest) -> Result<Socket> {
        keep_files_free(&fd);
        self.epoll.add(&fd, token.0, interest).map_err(errno_of)?;
        Ok(Socket {
            fd: Some(fd),
            token,
            epoll: Arc::clone(&self.epoll),
            inbox: Vec::new(),
        })
    }

    /// Some of the sockets that are ready. Epoll takes turns among them.
    pub(crate) fn ready(&self) -> Vec<Token> {
        let mut list = ReadyList::<256>::default();
        self.epoll
            .poll(&mut list)
            .map(|it| Token(it.token))
            .collect()
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A watched socket, and the start of the message that is due on it.
pub(crate) struct Socket {
    /// `None` only once it has been handed on.
    fd: Option<OwnedFd>,
    token: Token,
    epoll: Arc<Epoll>,
    inbox: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Broken {
    #[error(transparent)]
    Socket(#[from] Errno),
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

impl Socket {
    pub(crate) fn token(&self) -> Token {
        self.token
    }

    pub(super) fn fd(&self) -> &OwnedFd {
        self.fd.as_ref().expect("only `into_fd` takes it")
    }

    pub(super) fn set_interest(&self, interest: Interest) {
        // Changing an existing watch needs no resources.
        let _ = self.epoll.modify(self.fd(), self.token.0, interest);
    }

    /// What has come of a field of `len` bytes.
    pub(super) fn read_up_to(&mut self, len: usize) -> Result<&[u8]> {
        if let Some(fd) = self.fd.as_ref().filter(|_| self.inbox.len() < len) {
            receive(fd, &mut self.inbox, len)?;
        }
        Ok(&self.inbox)
    }

    /// Goes on to the next field.
    pub(super) fn consume(&mut self) {
        self.inbox = Vec::new();
    }

    /// The next message, if it is whole. It reads nothing beyond, which may be a transport's.
    pub(crate) fn receive(&mut self) -> Result<Option<Message>, Broken> {
        let len = Message::len(self.read_up_to(2)?)?;
        let bytes = self.read_up_to(len)?;
        if bytes.len() < Message::len(bytes)? {
            return Ok(None);
        }
        let message = Message::decode(bytes)?;
        self.consume();
        Ok(Some(message))
    }

    /// All that either side says fits in a new socket's buffer.
    pub(crate) fn send(&self, message: &Message) -> Result<()> {
        send(self.fd(), &message.encode())
    }

    pub(crate) fn into_fd(mut self) -> OwnedFd {
        self.unwatch().expect("only this call takes it")
    }

    fn unwatch(&mut self) -> Option<OwnedFd> {
        let fd = self.fd.take()?;
        self.epoll.remove(&fd);
        Some(fd)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.unwatch();
    }
}
