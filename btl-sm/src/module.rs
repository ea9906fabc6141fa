//! The open transport, as the node sees it.

mod connections;
mod polling;
mod recheck;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use btl::help::{Help, show};
use btl::transport::connect::{ConnectError, Connector, drop_after_close};
use btl::transport::{
    Atomics, Cause, Context, Epoll, Export, Import, Interest, Label, Module, NodeId, PeerMap, Proc,
    Reach, RegionId, ServiceRoute, Sink, Ticket, Volatile, Work,
};
use btl::{Access, Buffer, OpId, Peer};
use rustix::process::PTracer;

use self::connections::UnsentHellos;
use self::recheck::Recheck;
use crate::HELP;
use crate::bell::Bell;
use crate::channel::{Channel, Extent, Greeting};
use crate::error::{SmError, system};
use crate::own::Own;
use crate::params::Config;
use crate::ring::{Side, order};
use crate::segment::Segment;
use crate::single_copy::{Published, RetainedMemory};
use crate::users::Users;

/// The epoll token of the connector; those of sockets are their peers' indices.
const CONNECTOR: u64 = u64::MAX;

pub(crate) struct SmModule {
    channels: PeerMap<Box<Channel>>,
    /// The node itself, if it has been added.
    own: Option<Own>,
    published: Published,
    /// The peers whose rings are polled.
    polled: Vec<Peer>,
    recheck: Recheck,
    /// The peers with a long message on its way in or out.
    copying: Vec<Peer>,
    bell: Bell,
    bell_memory: Buffer<Volatile>,
    /// The connected peers behind each bit of the bell.
    groups: [Vec<Peer>; Bell::GROUPS],
    /// Peers whose rings have refused a frame.
    refused: Vec<Peer>,
    held: PeerMap<Held>,
    greetings: PeerMap<Greeting>,
    unsent: UnsentHellos,
    /// Memory that a former peer may still touch, each with the socket whose close shows that it
    /// has stopped.
    retained: Vec<(RetainedMemory, OwnedFd)>,
    connector: Connector,
    epoll: Epoll,
    token: Box<u64>,
    node: NodeId,
    users: Users,
    config: Config,
    help: Help,
    single_copies: u64,
    mapped_copies: u64,
    /// The pieces of its offered messages and published regions that this node has written for peers.
    pieces_written: u64,
}

#[derive(Clone, Copy)]
struct Held {
    side: Side,
    node: NodeId,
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
        let epoll = Epoll::new().map_err(system("make an epoll set"))?;
        epoll
            .add(connector.descriptor(), CONNECTOR, Interest::Read)
            .map_err(system("watch the listener"))?;
        let bell_memory =
            Buffer::shareable("btl-sm-bell", Bell::LEN).map_err(system("make shared memory"))?;
        Ok(Self {
            channels: PeerMap::default(),
            own: None,
            published: Published::default(),
            polled: Vec::new(),
            recheck: Recheck::default(),
            copying: Vec::new(),
            bell: Bell::new(Segment::new(bell_memory.clone())),
            bell_memory,
            groups: std::array::from_fn(|_| Vec::new()),
            refused: Vec::new(),
            held: PeerMap::default(),
            greetings: PeerMap::default(),
            unsent: UnsentHellos::new(context.params),
            retained: Vec::new(),
            connector,
            epoll,
            token: Box::new(fastrand::u64(..)),
            node: context.identity.node(),
            users: Users::here(config.allow_other_users),
            config,
            help: context.help.clone(),
            single_copies: 0,
            mapped_copies: 0,
            pieces_written: 0,
        })
    }

    fn own(&mut self, peer: Peer) -> Option<&mut Own> {
        self.own.as_mut().filter(|own| own.peer == peer)
    }
}

impl Module for SmModule {
    fn address(&self) -> Vec<u8> {
        [&self.users.to_bytes()[..], &self.connector.address()].concat()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        let reach = |proc: &Proc<'_>| {
            if proc.identity.node() == self.node {
                self.own = Some(Own::new(proc.peer));
                return Ok(());
            }
            let (node, mut address) = (proc.identity.node(), proc.address);
            let theirs = Users::read(&mut address).map_err(ConnectError::from)?;
            (self.connector).add(proc.peer, proc.identity, address, proc.round)?;
            if !self.users.may_connect(node, theirs) {
                self.connector.forget(proc.peer);
                return Err(SmError::OtherUser.into());
            }
            let side = match self.node.as_known_to(node) < node {
                true => Side::First,
                false => Side::Second,
            };
            self.held.insert(proc.peer, Held { side, node });
            Ok(())
        };
        Ok(procs.iter().map(reach).collect())
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        self.own.take_if(|own| peers.contains(&own.peer));
        self.disconnect(peers)
    }

    fn connect(&mut self, peer: Peer) {
        match self.own(peer) {
            Some(own) => own.connect(),
            None => self.connector.connect(peer),
        }
    }

    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.publish_frame(peer, label, payload)
    }

    fn send_now(&mut self, peer: Peer, label: Label, payload: [&[u8]; 2]) -> bool {
        self.publish_frame(peer, label, payload)
    }

    fn send_more(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        if let Some(channel) = self.channels.get_mut(peer)
            && !channel.unpublished
            && channel.rings.post(label, payload)
        {
            channel.unpublished = true;
            return true;
        }
        self.send_in_ring(peer, label, payload, false)
    }

    fn flush(&mut self, peer: Peer) -> bool {
        if let Some(channel) = self.channels.get_mut(peer) {
            if channel.unpublished {
                channel.publish();
            }
            self.pieces_written += channel.push();
        }
        true
    }

    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink) {
        if let Some(channel) = self.channels.get_mut(peer) {
            // The fence makes sure that either the peer sees this node's goodbye, or this read sees
            // the peer's.
            order();
            if let Err(error) = channel.read_frames(peer, sink, Extent::All) {
                sink.failed(peer, error.into());
            }
            self.single_copies += channel.report_transfers(peer, sink);
        } else if let Some(own) = self.own(peer) {
            own.deliver(sink);
        }
    }

    fn is_alive(&mut self, peer: Peer) -> bool {
        // The error can be ignored, since `service` will find the closed socket too.
        let channel = self.channels.get_mut(peer);
        channel.is_some_and(|it| !it.rings.writer.is_closed() && it.read_control_messages().is_ok())
            || self.own(peer).is_some()
    }

    fn has_deleted(&self, peer: Peer) -> bool {
        let channel = self.channels.get(peer);
        channel.is_none_or(|channel| channel.rings.writer.is_closed())
    }

    fn is_drained(&mut self, peer: Peer) -> bool {
        // Any other peer's ring is its own memory, and outlives this side's mapping of it.
        self.own(peer).is_none_or(|own| own.is_empty())
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll_rings(sink)
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.own.iter_mut().for_each(|own| own.service(sink));
        self.serve_sockets(now, sink);
        let due = self.recheck.take_due(now);
        self.start_polling(due);
        (self.published).sweep(now, |peer| Some(&self.channels.get(peer)?.single_copy));
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn deadline(&self) -> Option<Instant> {
        let timers = [
            self.unsent.deadline(),
            self.recheck.deadline(),
            self.published.deadline(),
            self.connector.deadline(),
        ];
        timers.into_iter().flatten().min()
    }

    fn arm(&mut self) -> bool {
        self.own.as_ref().is_none_or(Own::is_empty) && self.fall_asleep()
    }

    fn offer(&mut self, peer: Peer, id: OpId, source: Buffer) -> Option<Ticket> {
        let channel = self.channels.get_mut(peer)?;
        // A client could go on reading a mapped buffer after it is reused for other clients.
        let may_map = !self.held.get(peer)?.node.is_client();
        let place = may_map.then(|| channel.mappings.show(&source)).flatten();
        let is_long = (self.config.single_copy_from).is_some_and(|len| source.len() >= len);
        (place.is_some() || is_long).then_some(())?;
        let ticket = channel.single_copy.offer(id, source, place);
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

    fn export(
        &mut self,
        peer: Peer,
        _: RegionId,
        memory: &Buffer<Volatile>,
        _: Access,
    ) -> Option<Export> {
        let ticket = self.channels.get_mut(peer)?.export(memory)?;
        Some(Export::new(ticket, Atomics::Processor))
    }

    fn publish(
        &mut self,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Ticket> {
        let long_from = self.config.single_copy_from?;
        (self.published).publish(region, memory, access, *self.token, long_from)
    }

    fn unexport(&mut self, region: RegionId) {
        let channels = self.channels.iter();
        (self.published).revoke(region, channels.map(|(peer, it)| (peer, &it.single_copy)));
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
        offset: u64,
        work: Work,
    ) -> Result<(), Work> {
        let Some(channel) = self.channels.get_mut(peer) else {
            return Err(work);
        };
        channel.start(id, ticket, offset, work, &self.config)?;
        enlist(&mut self.copying, peer);
        Ok(())
    }

    fn service_route(&self) -> ServiceRoute {
        ServiceRoute::Call
    }

    fn describe(&self, peer: Peer) -> Option<String> {
        self.connector.describe(peer)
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
            ("mapped_copies".into(), self.mapped_copies),
            ("pieces_written".into(), self.pieces_written),
        ]
    }
}

impl Drop for SmModule {
    fn drop(&mut self) {
        let peers: Vec<Peer> = self.held.iter().map(|(peer, _)| peer).collect();
        self.del_procs(&peers);
        for (retained, socket) in self.retained.drain(..) {
            drop_after_close(vec![socket], retained);
        }
    }
}
