//! A node's shared-memory connections: which rings it polls, and when it rings and sleeps.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use btl::help::{Help, show};
use btl::transport::connect::{Connector, Outcome};
use btl::transport::{
    Atomics, Cause, Context, Export, Import, Label, Landing, Memory, Module, NodeId, PeerMap, Proc,
    Reach, RegionId, Sink, Ticket, Work,
};
use btl::{Access, Bytes, OpId, Peer};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::Shutdown;
use rustix::process::PTracer;

use crate::HELP;
use crate::bell::Bell;
use crate::channel::{Channel, Greeting};
use crate::error::{SmError, system};
use crate::notes::Note;
use crate::params::Config;
use crate::ring::{SHORT, Side, order};
use crate::segment::Segment;
use crate::single_copy::{Fetched, Remains, Token};

/// A ring that was empty for this many polls is parked, so that idle peers cost nothing.
const PARK_AFTER: u32 = 2048;

/// The epoll token of the connector; those of sockets are their peers' indices.
const CONNECTOR: u64 = u64::MAX;

pub(crate) struct SmModule {
    channels: PeerMap<Box<Channel>>,
    /// Counts the calls of `flush`, to tell the first frame of a burst from the rest.
    round: u64,
    /// The peers whose rings are polled.
    polled: Vec<Peer>,
    /// The peers with `Channel::unordered` set.
    unordered: Vec<Peer>,
    /// The peers with a long message on its way in or out.
    copying: Vec<Peer>,
    bell: Bell,
    bell_memory: Memory,
    /// The connected peers behind each bit of the bell.
    groups: [Vec<Peer>; Bell::GROUPS],
    /// Peers whose rings have refused a frame.
    refused: Vec<Peer>,
    held: PeerMap<Side>,
    greetings: PeerMap<Greeting>,
    /// Each with the socket whose end shows that the peer is done with it.
    remains: Vec<(Remains, OwnedFd)>,
    connector: Connector,
    epoll: OwnedFd,
    token: Box<u64>,
    node: NodeId,
    config: Config,
    help: Help,
    single_copies: u64,
}

fn group(peer: Peer) -> usize {
    peer.index() % Bell::GROUPS
}

fn enlist(list: &mut Vec<Peer>, peer: Peer) {
    if !list.contains(&peer) {
        list.push(peer);
    }
}

impl SmModule {
    pub(crate) fn open(context: &Context<'_>) -> Result<Self, Cause> {
        let config = Config::new(context.params);
        if config.allow_ptrace {
            // It fails only on a kernel without Yama, which has nothing to lift.
            let _ = rustix::process::set_ptracer(PTracer::Any);
        }
        let connector = Connector::unix(context)?;
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(system("make an epoll set"))?;
        epoll::add(
            &epoll,
            connector.descriptor(),
            EventData::new_u64(CONNECTOR),
            EventFlags::IN,
        )
        .map_err(system("watch the listener"))?;
        let bell_memory =
            Memory::shareable("btl-sm-bell", Bell::LEN).map_err(system("make shared memory"))?;
        Ok(Self {
            channels: PeerMap::default(),
            round: 1,
            polled: Vec::new(),
            unordered: Vec::new(),
            copying: Vec::new(),
            bell: Bell::new(Segment::new(bell_memory.clone())),
            bell_memory,
            groups: std::array::from_fn(|_| Vec::new()),
            refused: Vec::new(),
            held: PeerMap::default(),
            greetings: PeerMap::default(),
            remains: Vec::new(),
            connector,
            epoll,
            token: Box::new(fastrand::u64(..)),
            node: context.identity.node(),
            config,
            help: context.help.clone(),
            single_copies: 0,
        })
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

    #[cold]
    fn start_polling(&mut self, mut groups: u64) {
        while groups != 0 {
            for &peer in &self.groups[groups.trailing_zeros() as usize] {
                if let Some(channel) = self.channels.get_mut(peer)
                    && channel.idle_polls.replace(0).is_none()
                {
                    self.polled.push(peer);
                }
            }
            groups &= groups - 1;
        }
    }

    /// Stops polling the rings that have been empty for `idle` polls, and still are.
    #[cold]
    fn park(&mut self, idle: u32) {
        self.polled.retain(|&peer| {
            let Some(channel) = self.channels.get_mut(peer) else {
                return false;
            };
            if channel.idle_polls >= Some(idle) {
                channel.rings.reader.park();
                order();
                channel.idle_polls = channel.rings.has_frame().then_some(0);
            }
            channel.idle_polls.is_some()
        });
    }

    #[inline(never)]
    fn send_in_ring(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        let Some(channel) = self.channels.get_mut(peer) else {
            return false;
        };
        if !channel.rings.write(label, payload) {
            enlist(&mut self.refused, peer);
            return false;
        }
        // Making sure that a parking reader sees a frame means waiting for the write to reach it.
        // The first frame of a burst does so, and the others share one wait in `flush`.
        if channel.written_in != self.round {
            channel.written_in = self.round;
            order();
        } else if !channel.unordered {
            channel.unordered = true;
            self.unordered.push(peer);
        }
        channel.notify();
        if payload.len() <= SHORT {
            channel.rings.writer.clear_ahead();
        }
        true
    }

    #[cold]
    fn order_bursts(&mut self) {
        order();
        for peer in self.unordered.drain(..) {
            if let Some(channel) = self.channels.get_mut(peer) {
                channel.unordered = false;
                channel.notify();
            }
        }
    }

    #[inline(never)]
    fn copy(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.copying.retain(|&peer| {
            let Some(channel) = self.channels.get_mut(peer) else {
                return false;
            };
            match channel.single_copy.fetch() {
                Ok(Fetched::Nothing) => {}
                Ok(Fetched::Piece) => moved = true,
                Ok(Fetched::Over(id, done)) => {
                    self.single_copies += 1;
                    moved = true;
                    sink.finished(peer, id, done);
                }
                Err(error) => sink.failed(peer, error.into()),
            }
            // With a message coming in as well, each side reads its own and both cores are busy.
            if !channel.single_copy.has_work() && channel.single_copy.help() {
                moved = true;
                order();
                channel.notify();
            }
            channel.single_copy.is_busy()
        });
        moved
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

impl Module for SmModule {
    fn address(&self) -> Vec<u8> {
        self.connector.address()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        let reach = |proc: &Proc<'_>| {
            if proc.identity.node() == self.node {
                return Err(SmError::ThisNode.into());
            }
            self.connector
                .add(proc.peer, proc.identity, proc.address, proc.round)?;
            let side = match self.node < proc.identity.node() {
                true => Side::First,
                false => Side::Second,
            };
            self.held.insert(proc.peer, side);
            Ok(())
        };
        Ok(procs.iter().map(reach).collect())
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Landing)> {
        self.flush();
        let mut returned = Vec::new();
        for &peer in peers {
            self.held.remove(peer);
            self.connector.forget(peer);
            if let Some(greeting) = self.greetings.remove(peer) {
                self.hang_up(&greeting.socket);
            }
            if let Some(channel) = self.channels.remove(peer) {
                self.groups[group(peer)].retain(|&other| other != peer);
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

    fn connect(&mut self, peer: Peer) {
        self.connector.connect(peer);
    }

    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        if let Some(channel) = self.channels.get_mut(peer)
            && channel.written_in != self.round
            && channel.rings.post(label, payload)
        {
            channel.written_in = self.round;
            order();
            channel.notify();
            return true;
        }
        self.send_in_ring(peer, label, payload)
    }

    #[inline]
    fn flush(&mut self) {
        self.round += 1;
        if !self.unordered.is_empty() {
            self.order_bursts();
        }
    }

    fn is_drained(&mut self, _peer: Peer) -> bool {
        // The ring is the peer's memory, and outlives this side's mapping of it.
        true
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        self.flush();
        let rung = self.bell.take();
        if rung != 0 {
            self.start_polling(rung);
        }
        let (mut moved, mut stale) = (false, false);
        for &peer in &self.polled {
            let Some(channel) = self.channels.get_mut(peer) else {
                continue;
            };
            if channel.rings.has_frame() {
                (moved, channel.idle_polls) = (true, Some(0));
                if let Err(error) =
                    channel.read_frames(|label, payload| sink.frame(peer, label, payload))
                {
                    sink.failed(peer, error.into());
                }
            } else if self.polled.len() > 1
                && let Some(idle) = &mut channel.idle_polls
            {
                *idle += 1;
                stale |= *idle >= PARK_AFTER;
            }
        }
        if stale {
            self.park(PARK_AFTER);
        }
        if !self.copying.is_empty() {
            moved |= self.copy(sink);
        }
        moved
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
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

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn deadline(&self) -> Option<Instant> {
        self.connector.deadline()
    }

    fn arm(&mut self) -> bool {
        if self.channels.is_empty() {
            return true;
        }
        self.flush();
        self.park(0);
        let mut quiet = self.bell.fall_asleep() && self.polled.is_empty();
        self.refused.retain(|&peer| {
            let writer = self
                .channels
                .get_mut(peer)
                .map(|channel| &mut channel.rings.writer);
            writer.is_some_and(|writer| {
                quiet &= writer.await_room();
                writer.was_refused()
            })
        });
        let copies = |&peer: &Peer| {
            self.channels
                .get(peer)
                .is_some_and(|c| c.single_copy.has_work())
        };
        quiet && !self.copying.iter().any(copies)
    }

    fn offer(&mut self, peer: Peer, id: OpId, source: &Bytes) -> Option<Ticket> {
        let ticket = self.channels.get_mut(peer)?.single_copy.offer(id, source);
        match ticket {
            Some(_) => enlist(&mut self.copying, peer),
            None => show!(&self.help, HELP, "single copy unavailable"),
        }
        ticket
    }

    fn withdraw(&mut self, peer: Peer, id: OpId) {
        if let Some(channel) = self.channels.get_mut(peer) {
            channel.single_copy.withdraw(id);
        }
    }

    fn export(&mut self, peer: Peer, _: RegionId, memory: &Memory, _: Access) -> Option<Export> {
        let ticket = self.channels.get_mut(peer)?.export(memory)?;
        Some(Export::new(ticket, Atomics::Processor))
    }

    fn import(&mut self, peer: Peer, ticket: &Ticket, len: usize, access: Access) -> Import {
        let memory = self
            .channels
            .get_mut(peer)
            .and_then(|channel| channel.import(ticket, len, access));
        memory.map_or(Import::Frames, Import::Mapped)
    }

    fn start(
        &mut self,
        peer: Peer,
        id: OpId,
        ticket: &Ticket,
        _: u64,
        work: Work,
    ) -> Result<(), Work> {
        match (self.channels.get_mut(peer), work) {
            (Some(channel), Work::Get(landing)) => {
                channel
                    .single_copy
                    .start(id, ticket, landing)
                    .map_err(Work::Get)?;
                channel.notify();
                enlist(&mut self.copying, peer);
                Ok(())
            }
            (_, work) => Err(work),
        }
    }

    fn facts(&self) -> Vec<(String, String)> {
        let ring = self.config.ring_size(self.held.len()).bytes() >> 10;
        let single_copy = match self.config.single_copy_from {
            Some(len) => format!("from {len} bytes, where the kernel allows it"),
            None => "off".to_owned(),
        };
        vec![
            ("ring".into(), format!("{ring} KiB from each peer")),
            ("single copy".into(), single_copy),
        ]
    }

    fn counters(&self) -> Vec<(String, u64)> {
        vec![
            ("retries".into(), self.connector.retries()),
            ("single_copies".into(), self.single_copies),
        ]
    }
}

impl Drop for SmModule {
    fn drop(&mut self) {
        let peers: Vec<Peer> = self.held.iter().map(|(peer, _)| peer).collect();
        self.del_procs(&peers);
        // Nothing will be left to see the paused peers finish, so their memory is never freed.
        self.remains
            .drain(..)
            .for_each(|(remains, _)| std::mem::forget(remains));
    }
}
