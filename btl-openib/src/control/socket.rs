//! The control channel over TCP. Each message has its length in front, in two bytes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use btl::Peer;
use btl::transport::connect::{Connector, Interfaces, Outcome, SocketSizes};
use btl::transport::{Cause, Context, Epoll, Interest, PeerMap, Proc, Reach, ReadyList, Sink};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use super::{Control, ControlEvent, MAX_MESSAGE};
use crate::error::{Failure, cannot_create_epoll, cannot_watch};
use crate::params::{CONTROL_IF_EXCLUDE, CONTROL_IF_INCLUDE};
use crate::protocol::Violation;

pub(crate) struct Sockets {
    connector: Connector,
    streams: PeerMap<Stream>,
    epoll: Epoll,
}

struct Stream {
    socket: OwnedFd,
    unread: Vec<u8>,
}

impl Sockets {
    pub(crate) fn open(context: &Context<'_>) -> Result<Self, Cause> {
        let include = context.params.get(&CONTROL_IF_INCLUDE);
        let interfaces = Interfaces::select(&include, &context.params.get(&CONTROL_IF_EXCLUDE))?;
        Ok(Self {
            connector: Connector::tcp_with(context, interfaces, SocketSizes::CONTROL)?,
            streams: PeerMap::default(),
            epoll: Epoll::new().map_err(cannot_create_epoll)?,
        })
    }

    fn keep(&mut self, peer: Peer, socket: OwnedFd) -> ControlEvent {
        if let Err(error) = self.epoll.add(&socket, peer.index() as u64, Interest::Read) {
            return ControlEvent::Closed(cannot_watch(error).into());
        }
        let unread = Vec::new();
        self.streams.insert(peer, Stream { socket, unread });
        ControlEvent::Opened
    }

    fn close(&mut self, peer: Peer) {
        if let Some(stream) = self.streams.remove(peer) {
            self.epoll.remove(&stream.socket);
            stream.hang_up();
        }
    }
}

impl Stream {
    /// Unlike closing, this reaches the peer even while a forked child has the descriptor.
    fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }

    fn read(&mut self, mut each: impl FnMut(Vec<u8>)) -> Result<(), Cause> {
        let mut buffer = [0; MAX_MESSAGE];
        match rustix::net::recv(&self.socket, &mut buffer[..], RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Failure::HungUp.into()),
            Ok((len, _)) => self.unread.extend_from_slice(&buffer[..len]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(Failure::ControlSocket(error.into()).into()),
        }
        while let Some((len, rest)) = self.unread.split_first_chunk() {
            let len = usize::from(u16::from_le_bytes(*len));
            if len > MAX_MESSAGE {
                return Err(Violation::Field("message length").into());
            }
            let Some(message) = rest.get(..len) else {
                break;
            };
            each(message.to_vec());
            self.unread.drain(..2 + len);
        }
        Ok(())
    }
}

impl Control for Sockets {
    fn address(&self) -> Vec<u8> {
        self.connector.address()
    }

    fn add(&mut self, proc: &Proc<'_>, address: &[u8]) -> Reach {
        (self.connector).add(proc.peer, proc.identity, address, proc.round)
    }

    fn forget(&mut self, peer: Peer) {
        self.connector.forget(peer);
        self.close(peer);
    }

    fn connect(&mut self, peer: Peer) {
        self.connector.connect(peer);
    }

    fn send(&mut self, peer: Peer, message: &[u8]) {
        let Some(stream) = self.streams.get(peer) else {
            return;
        };
        let bytes = [&(message.len() as u16).to_le_bytes(), message].concat();
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        // A whole set-up is far less than a socket's buffer, so a short write is a failure too.
        if rustix::net::send(&stream.socket, &bytes, flags) != Ok(bytes.len()) {
            stream.hang_up();
        }
    }

    fn is_open(&self, peer: Peer) -> bool {
        self.streams.get(peer).is_some_and(|stream| {
            let mut ended = [PollFd::new(&stream.socket, PollFlags::RDHUP)];
            rustix::event::poll(&mut ended, Some(&Timespec::default())) == Ok(0)
        })
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) -> Vec<(Peer, ControlEvent)> {
        let mut events = Vec::new();
        for outcome in self.connector.service(now, sink) {
            match outcome {
                Outcome::Connected { peer, socket, .. } => {
                    events.push((peer, self.keep(peer, socket)));
                }
                Outcome::Failed { peer, cause } => events.push((peer, ControlEvent::Closed(cause))),
                _ => {}
            }
        }
        if self.streams.is_empty() {
            return events;
        }
        for ready in self.epoll.poll(&mut ReadyList::<64>::default()) {
            let Some(peer) = self.streams.peer_at(ready.token as usize) else {
                continue;
            };
            let each = |message| events.push((peer, ControlEvent::Message(message)));
            if let Some(Err(cause)) = self.streams.get_mut(peer).map(|stream| stream.read(each)) {
                self.close(peer);
                events.push((peer, ControlEvent::Closed(cause)));
            }
        }
        events
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.connector.descriptor(), self.epoll.as_fd()]
    }

    fn deadline(&self) -> Option<Instant> {
        self.connector.deadline()
    }

    fn retries(&self) -> u64 {
        self.connector.retries()
    }

    fn describe(&self, peer: Peer) -> Option<String> {
        self.connector.describe(peer)
    }

    fn facts(&self) -> Vec<(String, String)> {
        self.connector.facts()
    }
}
