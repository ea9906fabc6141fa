//! A complete transport, over Unix stream sockets, that uses only btl's public API.
//!
//! `cargo test -p btl-tests --example unix_transport` runs the conformance suite on it.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use btl::transport::connect::{Connector, Outcome};
use btl::transport::{
    Cause, Component, Context, Epoll, Exclusivity, Interest, Label, Limits, Module, NodeId,
    OpenError, PeerMap, Proc, Reach, Sink,
};
use btl::{Buffer, OpId, Peer};
use bytes::Buf;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

const MAX_FRAME: usize = 32 << 10;
/// Epoll only wakes the node here, so its events need no token.
const NO_TOKEN: u64 = 0;

/// The transport, for `Node::builder().with(Unix)`.
pub struct Unix;

impl Component for Unix {
    fn name(&self) -> &'static str {
        "unix"
    }

    fn exclusivity(&self) -> Exclusivity {
        // Better than TCP, and worse than all else.
        Exclusivity(Exclusivity::NETWORK.0 + 1)
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        Ok(Box::new(Sockets::open(context).map_err(OpenError::Failed)?))
    }
}

struct Sockets {
    node: NodeId,
    connector: Connector,
    epoll: Epoll,
    streams: PeerMap<Stream>,
}

impl Sockets {
    fn open(context: &Context<'_>) -> Result<Self, Cause> {
        let connector = Connector::unix(context)?;
        let epoll = Epoll::new()?;
        epoll.add(connector.descriptor(), NO_TOKEN, Interest::Read)?;
        Ok(Self {
            node: context.identity.node(),
            connector,
            epoll,
            streams: PeerMap::default(),
        })
    }

    /// Reads once, and answers whether bytes came.
    fn receive(&mut self, peer: Peer, sink: &mut dyn Sink) -> bool {
        let stream = self.streams.get_mut(peer);
        let read = stream.map_or(Ok(false), |stream| stream.receive(peer, sink));
        read.unwrap_or_else(|error| {
            self.close(peer);
            sink.failed(peer, error.into());
            false
        })
    }

    fn close(&mut self, peer: Peer) {
        if let Some(stream) = self.streams.remove(peer) {
            self.epoll.remove(&stream.socket);
        }
    }
}

impl Module for Sockets {
    fn address(&self) -> Vec<u8> {
        self.connector.address()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        let add = |proc: &Proc<'_>| {
            if proc.identity.node() == self.node {
                return Err(io::Error::other("it is this node, which loopback serves").into());
            }
            (self.connector).add(proc.peer, proc.identity, proc.address, proc.round)
        };
        Ok(procs.iter().map(add).collect())
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        for &peer in peers {
            self.connector.forget(peer);
            self.close(peer);
        }
        Vec::new()
    }

    fn connect(&mut self, peer: Peer) {
        self.connector.connect(peer);
    }

    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        let stream = self.streams.get_mut(peer);
        stream.is_some_and(|stream| stream.send(label, payload))
    }

    fn flush(&mut self, peer: Peer) -> bool {
        self.streams.get_mut(peer).is_some_and(|stream| {
            stream.flush();
            stream.unsent.is_empty()
        })
    }

    fn is_drained(&mut self, _: Peer) -> bool {
        // What a Unix socket has taken is in the reader's queue, and outlives the writer.
        true
    }

    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink) {
        while self.receive(peer, sink) {}
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        for peer in Vec::from_iter(self.streams.iter().map(|(peer, _)| peer)) {
            moved |= self.streams.get_mut(peer).is_some_and(Stream::flush);
            moved |= self.receive(peer, sink);
        }
        moved
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        for outcome in self.connector.service(now, sink) {
            match outcome {
                Outcome::Connected { peer, socket, .. } => {
                    if let Err(error) = self.epoll.add(&socket, NO_TOKEN, Interest::Read) {
                        sink.failed(peer, error.into());
                        continue;
                    }
                    self.streams.insert(peer, Stream::new(socket));
                    sink.connected(peer, Limits::new(MAX_FRAME));
                }
                Outcome::Failed { peer, cause } => sink.failed(peer, cause),
                _ => {}
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn deadline(&self) -> Option<Instant> {
        self.connector.deadline()
    }

    fn arm(&mut self) -> bool {
        // Epoll is level-triggered, so nothing that came before this call can be missed.
        self.streams.iter().all(|(_, stream)| {
            let interest = match stream.unsent.is_empty() {
                true => Interest::Read,
                false => Interest::ReadWrite,
            };
            self.epoll
                .modify(&stream.socket, NO_TOKEN, interest)
                .is_ok()
        })
    }
}

/// Carries each frame as its length, its label and its payload.
struct Stream {
    socket: UnixStream,
    /// The rest of one frame. While there is any, `send` refuses the next.
    unsent: Vec<u8>,
    /// The start of one frame.
    received: Vec<u8>,
}

impl Stream {
    fn new(socket: OwnedFd) -> Self {
        let (socket, unsent, received) = (socket.into(), Vec::new(), Vec::new());
        Self {
            socket,
            unsent,
            received,
        }
    }

    fn send(&mut self, label: Label, payload: &[u8]) -> bool {
        self.flush();
        if !self.unsent.is_empty() {
            return false;
        }
        self.unsent.extend((payload.len() as u32).to_le_bytes());
        self.unsent.extend(label.0.to_le_bytes());
        self.unsent.extend(payload);
        self.flush();
        true
    }

    /// It leaves errors to `receive`, which first delivers what has arrived.
    fn flush(&mut self) -> bool {
        if self.unsent.is_empty() {
            return false;
        }
        let sent = send(&self.socket, &self.unsent, SendFlags::NOSIGNAL).unwrap_or(0);
        self.unsent.drain(..sent);
        sent > 0
    }

    fn receive(&mut self, peer: Peer, sink: &mut dyn Sink) -> io::Result<bool> {
        let mut buffer = [0; MAX_FRAME];
        match self.socket.read(&mut buffer) {
            Ok(0) => return Err(Errno::CONNRESET.into()),
            Ok(len) => self.received.extend(&buffer[..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        let (mut from, mut used) = (&self.received[..], 0);
        while let (Ok(len), Ok(label)) = (from.try_get_u32_le(), from.try_get_u32_le()) {
            if len as usize > MAX_FRAME {
                return Err(io::Error::other("the peer sent an overlong frame"));
            }
            let Some(payload) = from.split_off(..len as usize) else {
                break;
            };
            sink.frame(peer, Label(label), payload);
            used += 8 + payload.len();
        }
        self.received.drain(..used);
        Ok(true)
    }
}

#[cfg(test)]
mod conformance {
    btl::conformance_suite!(|| btl::Node::builder().with(super::Unix));
}
