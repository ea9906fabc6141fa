//! One peer's queue pairs, and the data path through them.
//!
//! The first rail has a *lane* for each class of `receive_queues`, which carries packets. Every
//! rail has a *link*, which carries reads, writes and atomics. The other rails are *spare*: the
//! connection outlives them.

mod build;
pub(crate) mod credit;
mod failover;
mod isolation;
mod link;
pub(crate) mod mailbox;
pub(crate) mod packet;
mod rail_set;
mod receive;
mod retire;
mod ring;
mod send;
mod send_queue;
pub(crate) mod tag;
pub(crate) mod ticket;
mod transfer;
pub(crate) mod watch;

use std::collections::{HashMap, VecDeque};

use btl::transport::{Limits, NodeId};
use btl::{OpId, Peer};

pub(crate) use self::build::RailPlan;
use self::credit::Account;
pub(crate) use self::isolation::Isolation;
use self::link::Link;
use self::mailbox::{Mailbox, RemoteMailbox};
pub(crate) use self::rail_set::{MAX_RAILS, RailSet};
use self::receive::Early;
pub(crate) use self::retire::Draining;
use self::ring::{RingReader, RingWriter};
use self::send::Holds;
use self::send_queue::SendQueue;
use self::tag::{Posted, WorkTag};
use self::ticket::{Offer, RailDomain};
use self::transfer::Transfers;
use crate::device::ReceiveBuffers;
use crate::host::Host;
use crate::verbs::{Operation, Psn, QpNumber, QueuePair, Verbs};

pub(crate) struct Connection<V: Verbs> {
    // The queue pairs come first, so that they are destroyed before any memory they may touch.
    lanes: Vec<Lane<V>>,
    links: Vec<Link<V>>,
    mailbox: Mailbox<V>,
    transfers: Transfers<V>,
    pub(crate) offers: HashMap<OpId, Offer<V>>,

    peer: Peer,
    node: NodeId,
    psn: Psn,
    peer_mailbox: RemoteMailbox,
    /// Whether the peer may have been told to send.
    pub(crate) activated: bool,
    /// Whether both devices can read on every rail.
    pub(crate) one_sided: bool,
    pub(crate) peer_has_atomics: bool,

    next_sequence: u32,
    /// Frames that wait to leave as one packet.
    batch: Vec<u8>,
    batch_limit: usize,
    /// Whether [`Connection::flush`] has work.
    pub(crate) unflushed: bool,
    stalled: bool,
    lane_watch: watch::LaneWatch,
    writer: RingWriter,

    /// It starts at random, so that a packet's header tells its connection.
    expected_sequence: u32,
    /// For each class, and then the ring.
    early: Vec<VecDeque<Early>>,
    early_count: usize,
    has_ring: bool,
    reader: RingReader,
}

struct Lane<V: Verbs> {
    queue: SendQueue<V, Holds>,
    /// `None` in a shared class.
    own: Option<OwnReceives<V>>,
    /// A shared queue at the other end needs to be told whom a packet is from.
    send: Operation,
    /// The longest packet that both ends have buffers for.
    max_packet: usize,
    inline: usize,
    credits: u32,
    /// Send buffers in flight.
    buffers: u32,
    account: Account,
}

struct OwnReceives<V: Verbs> {
    buffers: ReceiveBuffers<V>,
    low: u32,
}

impl<V: Verbs> Connection<V> {
    /// The device of the first rail.
    #[inline]
    pub(crate) fn device(&self) -> usize {
        self.links[0].device
    }

    /// The position and the device of each rail.
    pub(crate) fn devices(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        self.links.iter().map(|link| (link.position, link.device))
    }

    /// One for each rail, if the peer is a service's client.
    pub(crate) fn isolations(&mut self) -> impl Iterator<Item = &mut Isolation<V>> {
        (self.links.iter_mut()).filter_map(|link| link.isolation.as_deref_mut())
    }

    /// Where memory is to be registered for each rail.
    pub(crate) fn domains(&self) -> impl Iterator<Item = RailDomain<'_, V>> + Clone {
        self.links.iter().map(Link::domain)
    }

    /// The position of the rail on which a request was posted.
    pub(crate) fn position_of(&self, tag: WorkTag) -> usize {
        match tag.posted {
            Posted::Bulk => tag.queue,
            _ => self.links[0].position,
        }
    }

    /// Where in `links` a rail is.
    #[inline]
    fn link_at(&self, position: usize) -> Option<usize> {
        self.links.iter().position(|link| link.position == position)
    }

    /// Whether a completion is this connection's, and not a late one of an earlier connection.
    #[inline]
    pub(crate) fn posted(&self, device: usize, tag: WorkTag, qp: QpNumber) -> bool {
        if tag.posted == Posted::Bulk {
            let link = self.link_at(tag.queue).map(|index| &self.links[index]);
            return link.is_some_and(|link| link.device == device && link.queue.qp.number() == qp);
        }
        let lane = self.lanes.get(tag.queue);
        self.device() == device && lane.is_some_and(|lane| lane.queue.qp.number() == qp)
    }

    /// Every queue pair, with the index of its link.
    fn queue_pairs(&self) -> impl Iterator<Item = (usize, &V::Qp)> {
        let links = self.links.iter().map(|link| &link.queue.qp).enumerate();
        let lanes = self.lanes.iter().map(|lane| (0, &lane.queue.qp));
        lanes.chain(links)
    }

    /// The position of the rail that has this queue pair.
    pub(crate) fn rail_with(&self, device: usize, number: QpNumber) -> Option<usize> {
        let mut links = self.queue_pairs().map(|(at, qp)| (&self.links[at], qp));
        let (link, _) = links.find(|(link, qp)| link.device == device && qp.number() == number)?;
        Some(link.position)
    }

    pub(crate) fn limits(&self, host: &Host<V>) -> Limits {
        let largest = self.lanes.last().map_or(0, |lane| lane.max_packet);
        let mut limits = Limits::new(largest.saturating_sub(packet::OVERHEAD));
        limits.eager_limit = host.config.eager_limit.min(limits.max_frame);
        if self.one_sided {
            limits.fetch_from = host.config.min_rdma_size.max(limits.eager_limit + 1);
            limits.fetches = 4;
        }
        limits
    }
}
