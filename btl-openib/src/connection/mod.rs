//! One peer's queue pairs, and the data path through them.
//!
//! The first rail has a [`ClassQp`] for each class of `receive_queues`, which carries packets.
//! Every rail has a [`RailQp`], which carries RDMA reads, writes and atomics. The rails after the
//! first are *spare*: the connection survives their failure.

mod build;
mod chunk;
mod failover;
mod isolation;
mod keepalive;
mod rail_qp;
mod receive;
mod retire;
mod ring;
mod ring_memory;
mod send;
mod send_queue;
pub(crate) mod ticket;
mod transfer;

use std::collections::{HashMap, VecDeque};

use btl::transport::{Limits, NodeId};
use btl::{OpId, Peer};

pub(crate) use self::build::RailPlan;
pub(crate) use self::isolation::Isolation;
use self::rail_qp::RailQp;
use self::receive::Early;
pub(crate) use self::retire::Draining;
use self::ring::{RingReader, RingWriter};
use self::ring_memory::{RemoteRing, RingMemory};
use self::send::Holds;
use self::send_queue::SendQueue;
use self::ticket::{Offer, RailDomain};
use self::transfer::Transfers;
use crate::device::ReceiveBuffers;
use crate::device::tag::{Posted, WorkTag};
use crate::host::Host;
use crate::protocol::credit::CreditAccount;
use crate::protocol::packet;
use crate::verbs::{Operation, Psn, QpNumber, QueuePair, Verbs};

pub(crate) struct Connection<V: Verbs> {
    // The queue pairs come first, so that they are destroyed before any memory they may touch.
    class_qps: Vec<ClassQp<V>>,
    rail_qps: Vec<RailQp<V>>,
    ring_memory: RingMemory<V>,
    transfers: Transfers<V>,
    pub(crate) offers: HashMap<OpId, Offer<V>>,

    peer: Peer,
    node: NodeId,
    psn: Psn,
    peer_ring: RemoteRing,
    /// Whether the queue pairs are in RTS, so that the peer may have been told to send.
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
    stall_detector: keepalive::StallDetector,
    writer: RingWriter,

    /// It starts at random, so that the header in a lost shared buffer identifies its connection.
    expected_sequence: u32,
    /// Packets that arrived out of order: a queue for each class, and then one for the ring.
    early: Vec<VecDeque<Early>>,
    early_count: usize,
    has_ring: bool,
    reader: RingReader,
}

/// The queue pair that carries the packets of one class, and its credits in both directions.
struct ClassQp<V: Verbs> {
    queue: SendQueue<V, Holds>,
    /// `None` in a shared class.
    own: Option<OwnReceives<V>>,
    /// A send with immediate data if the peer receives on an SRQ, where that names the sender.
    send: Operation,
    /// The longest packet that both ends have buffers for.
    max_packet: usize,
    inline: usize,
    credits: u32,
    /// Send buffers in flight.
    buffers: u32,
    account: CreditAccount,
}

struct OwnReceives<V: Verbs> {
    buffers: ReceiveBuffers<V>,
    low: u32,
}

impl<V: Verbs> Connection<V> {
    /// The device of the first rail.
    #[inline]
    pub(crate) fn device(&self) -> usize {
        self.rail_qps[0].device
    }

    /// The position and the device of each rail.
    pub(crate) fn devices(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        self.rail_qps
            .iter()
            .map(|rail_qp| (rail_qp.position, rail_qp.device))
    }

    /// The protection domain of each rail, if the peer is a service's client.
    pub(crate) fn isolations(&mut self) -> impl Iterator<Item = &mut Isolation<V>> {
        (self.rail_qps.iter_mut()).filter_map(|rail_qp| rail_qp.isolation.as_deref_mut())
    }

    /// Where memory is to be registered for each rail.
    pub(crate) fn domains(&self) -> impl Iterator<Item = RailDomain<'_, V>> + Clone {
        self.rail_qps.iter().map(RailQp::domain)
    }

    /// The position of the rail on which a request was posted.
    pub(crate) fn position_of(&self, tag: WorkTag) -> usize {
        match tag.posted {
            Posted::Bulk => tag.queue,
            _ => self.rail_qps[0].position,
        }
    }

    /// Where in `rail_qps` a rail is.
    #[inline]
    fn index_of_rail(&self, position: usize) -> Option<usize> {
        self.rail_qps
            .iter()
            .position(|rail_qp| rail_qp.position == position)
    }

    /// Whether a completion is this connection's, and not a late one of an earlier connection.
    #[inline]
    pub(crate) fn posted(&self, device: usize, tag: WorkTag, qp: QpNumber) -> bool {
        if tag.posted == Posted::Bulk {
            let rail_qp = self
                .index_of_rail(tag.queue)
                .map(|index| &self.rail_qps[index]);
            return rail_qp.is_some_and(|rail_qp| {
                rail_qp.device == device && rail_qp.queue.qp.number() == qp
            });
        }
        let class_qp = self.class_qps.get(tag.queue);
        self.device() == device && class_qp.is_some_and(|class_qp| class_qp.queue.qp.number() == qp)
    }

    /// Every queue pair, with the index of its rail in `rail_qps`.
    fn queue_pairs(&self) -> impl Iterator<Item = (usize, &V::Qp)> {
        let rail_qps = self
            .rail_qps
            .iter()
            .map(|rail_qp| &rail_qp.queue.qp)
            .enumerate();
        let class_qps = self
            .class_qps
            .iter()
            .map(|class_qp| (0, &class_qp.queue.qp));
        class_qps.chain(rail_qps)
    }

    /// The position of the rail that has this queue pair.
    pub(crate) fn rail_with(&self, device: usize, number: QpNumber) -> Option<usize> {
        let mut rail_qps = self.queue_pairs().map(|(at, qp)| (&self.rail_qps[at], qp));
        let (rail_qp, _) =
            rail_qps.find(|(rail_qp, qp)| rail_qp.device == device && qp.number() == number)?;
        Some(rail_qp.position)
    }

    pub(crate) fn limits(&self, host: &Host<V>) -> Limits {
        let largest = self
            .class_qps
            .last()
            .map_or(0, |class_qp| class_qp.max_packet);
        let mut limits = Limits::new(largest.saturating_sub(packet::OVERHEAD));
        limits.eager_limit = host.config.eager_limit.min(limits.max_frame);
        if self.one_sided {
            limits.fetch_from = host.config.min_rdma_size.max(limits.eager_limit + 1);
            limits.fetches = 4;
        }
        limits
    }
}
