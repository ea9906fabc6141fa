//! Making and ending connections, over their sockets.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Instant;

use btl::transport::connect::Outcome;
use btl::transport::{Cause, Landing, Sink};
use btl::{OpId, Peer};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::Shutdown;

use super::{SmModule, group};
use crate::channel::{Channel, Greeting};
use crate::error::{SmError, system};
use crate::notes::Note;
use crate::single_copy::Token;

impl SmModule {
    pub(super) fn serve_sockets(&mut self, now: Instant, sink: &mut dyn Sink) {
        // Ends of old connections come first, so that a peer's new call finds the old one over.
        let mut events = [MaybeUninit::uninit(); 128];
        let ready = epoll::wait(&self.epoll, &mut events, Some(&Default::default()));
        for event in ready.into_iter().flat_map(|(events, _)| events) {
            if let Some(peer) = self.held.peer_at(event.data.u64() as usize)
                && let Err(cause) = self.on_readable(peer, sink)
            {
                sink.failed(peer, cause);
            }
        }
        for outcome in self.connector.service(now, sink) {
            let (peer, result) = match outcome {
                Outcome::Connected { peer, socket, .. } => (peer, self.greet(peer, socket)),
                Outcome::Failed { peer, cause } => (peer, Err(cause)),
                _ => continue,
            };
            if let Err(cause) = result {
                sink.failed(peer, cause);
            }
        }
        self.sweep_remains();
    }

    fn greet(&mut self, peer: Peer, socket: OwnedFd) -> Result<(), Cause> {
        let (size, token) = (
            self.config.ring_size(self.held.len()),
            Token::of(&self.token),
        );
        let greeting = Greeting::send(socket, size, &self.bell_memory, group(peer) as u8, token)?;
        epoll::add(
            &self.epoll,
            &greeting.socket,
            EventData::new_u64(peer.index() as u64),
            EventFlags::IN,
        )
        .map_err(system("watch the peer's socket"))?;
        self.greetings.insert(peer, greeting);
        Ok(())
    }

    fn on_readable(&mut self, peer: Peer, sink: &mut dyn Sink) -> Result<(), Cause> {
        if let Some((greeting, &side)) = self.greetings.remove(peer).zip(self.held.get(peer)) {
            match greeting.finish(side, &self.config)? {
                Err(greeting) => self.greetings.insert(peer, greeting),
                Ok(channel) => {
                    let limits = channel.limits(&self.config);
                    self.channels.insert(peer, Box::new(channel));
                    self.groups[group(peer)].push(peer);
                    self.start_polling(1 << group(peer));
                    sink.connected(peer, limits);
                }
            }
        } else if let Some(channel) = self.channels.get_mut(peer)
            && let Err(cause) = channel.read_notes()
        {
            // What the peer wrote before it went is still in the ring, and no more than a ringful.
            channel.read_frames(|label, payload| sink.frame(peer, label, payload))?;
            return Err(cause);
        }
        Ok(())
    }

    pub(super) fn disconnect(&mut self, peers: &[Peer]) -> Vec<(OpId, Landing)> {
        let mut returned = Vec::new();
        for &peer in peers {
            self.held.remove(peer);
            self.connector.forget(peer);
            if let Some(greeting) = self.greetings.remove(peer) {
                self.hang_up(&greeting.socket);
            }
            if let Some(channel) = self.channels.remove(peer) {
                self.groups[group(peer)].retain(|&other| other != peer);
                channel.rings.reader.close();
                let Channel {
                    single_copy,
                    remote,
                    ..
                } = *channel;
                let (landing, remains) = single_copy.close();
                self.hang_up(&remote.socket);
                returned.extend(landing);
                self.remains
                    .extend(remains.map(|remains| (remains, remote.socket)));
            }
        }
        self.polled
            .retain(|&peer| self.channels.get(peer).is_some());
        self.refused
            .retain(|&peer| self.channels.get(peer).is_some());
        self.sweep_remains();
        returned
    }

    /// Closes a peer's socket for the peer too, even if a forked child has a copy of it.
    fn hang_up(&self, socket: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, socket);
        let _ = rustix::net::shutdown(socket, Shutdown::Write);
    }

    fn sweep_remains(&mut self) {
        let is_open = |socket: &OwnedFd| loop {
            match Note::receive(socket) {
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(cause) => break !matches!(cause.downcast_ref(), Some(SmError::Closed)),
            }
        };
        self.remains
            .retain(|(remains, socket)| remains.is_in_use() && is_open(socket));
    }
}
