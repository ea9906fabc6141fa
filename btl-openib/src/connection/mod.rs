//! One peer's queue pairs, and the data path through them.
//!
//! The first rail has a *lane* for each class of `receive_queues`, which carries packets. Every
//! rail has a *link*, which carries reads, writes and atomics.

mod build;
pub(crate) mod credit;
mod link;
pub(crate) mod mailbox;
pub(crate) mod packet;
mod receive;
mod ring;
mod send;
mod send_queue;
pub(crate) mod tag;
pub(crate) mod ticket;
mod transfer;
pub(crate) mod watch;

use std::collections::{HashMap, VecDeque};

use btl::transport::Limits;
use btl::{Buffer, OpId, Peer};

use self::credit::Account;
use self::link::Link;
use self::mailbox::{Mailbox, RemoteMailbox};
use self::receive::Early;
use self::ring::{RingReader, RingWriter};
use self::send::Holds;
use self::send_queue::SendQueue;
use self::tag::{Posted, WorkTag};
use self::ticket::Offer;
use self::transfer::{Stage, Transfers};
use crate::device::ReceiveBuffers;
use crate::host::Host;
use crate::sizing::Share;
use crate::verbs::{Operation, Psn, QpNumber, QueuePair, Transition, Verbs};

/// The most rails that one connection uses.
pub(crate) const MAX_RAILS: usize = 4;

pub(crate) struct Connection<V: Verbs> {
    // The queue pairs come first, so that they are destroyed before any memory they may touch.
    lanes: Vec<Lane<V>>,
    links: Vec<Link<V>>,
    mailbox: Mailbox<V>,
    transfers: Transfers<V>,
    pub(crate) offers: HashMap<OpId, Offer<V>>,
    /// By device.
    shares: Vec<(usize, Share)>,

    peer: Peer,
    psn: Psn,
    peer_mailbox: RemoteMailbox,
    /// Whether the peer may have been told to send.
    activated: bool,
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
    writer: RingWriter,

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

    /// The device of each rail.
    pub(crate) fn devices(&self) -> impl Iterator<Item = usize> + Clone {
        self.links.iter().map(|link| link.device)
    }

    /// The module's number for the rail on which a request was posted.
    pub(crate) fn rail_of(&self, tag: WorkTag) -> usize {
        let link = if tag.posted == Posted::Bulk {
            tag.queue
        } else {
            0
        };
        self.links[link].rail
    }

    /// Whether a completion is this connection's, and not a late one of an earlier connection.
    #[inline]
    pub(crate) fn posted(&self, device: usize, tag: WorkTag, qp: QpNumber) -> bool {
        if tag.posted == Posted::Bulk {
            let link = self.links.get(tag.queue);
            return link.is_some_and(|link| link.device == device && link.queue.qp.number() == qp);
        }
        let lane = self.lanes.get(tag.queue);
        self.device() == device && lane.is_some_and(|lane| lane.queue.qp.number() == qp)
    }

    /// Every queue pair, with the position of its rail among the connection's.
    fn queue_pairs(&self) -> impl Iterator<Item = (usize, &V::Qp)> {
        let links = self.links.iter().map(|link| &link.queue.qp).enumerate();
        let lanes = self.lanes.iter().map(|lane| (0, &lane.queue.qp));
        lanes.chain(links)
    }

    /// The queue pairs that may have taken buffers from the device's shared receive queues.
    pub(crate) fn shared_receivers(&self) -> impl Iterator<Item = QpNumber> {
        let shared = self
            .lanes
            .iter()
            .filter(|lane| self.activated && lane.own.is_none());
        shared.map(|lane| lane.queue.qp.number())
    }

    pub(crate) fn has_queue_pair(&self, device: usize, number: QpNumber) -> bool {
        self.queue_pairs()
            .any(|(rail, qp)| self.links[rail].device == device && qp.number() == number)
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

    /// The share that stands for the peer on each device.
    pub(crate) fn share_mut(&mut self, rail: usize) -> Option<&mut Share> {
        self.shares.get_mut(rail).map(|(_, share)| share)
    }

    /// Stops all work. What was posted completes as flushed.
    pub(crate) fn halt(&self, verbs: &V) {
        for (_, qp) in self.queue_pairs() {
            // Destroying a queue pair stops it too; this only lets shared buffers come back.
            if let Err(error) = verbs.modify_qp(qp, &Transition::Error) {
                tracing::debug!(peer = %self.peer, %error, "could not flush a queue pair");
            }
        }
    }

    /// Destroys the queue pairs, then gives back all that they held.
    pub(crate) fn destroy(
        self,
        host: &mut Host<V>,
    ) -> impl Iterator<Item = (OpId, Buffer)> + use<V> {
        let mut buffers = Vec::new();
        let first = self.links.first().map(|link| link.device);
        for lane in self.lanes {
            if let Some(device) = first {
                host.devices[device].flushed.remove(&lane.queue.qp.number());
            }
            buffers.extend(lane.queue.destroy().into_iter().filter_map(|h| match h {
                Holds::Buffer(buffer) => Some(buffer),
                _ => None,
            }));
        }
        for mut link in self.links {
            link.return_entries(host, link.used);
            let chunks = link.queue.destroy().into_iter().flatten();
            buffers.extend(chunks.filter_map(|chunk| match chunk.stage {
                Some(Stage::Buffer(buffer)) => Some(buffer),
                _ => None,
            }));
        }
        if let Some(device) = first {
            let stock = &mut host.devices[device].stock;
            buffers.into_iter().for_each(|b| stock.take_back(b));
        }
        host.reads.finish(self.transfers.reads);
        host.reads.leave_line(self.peer);
        for (device, share) in self.shares {
            host.devices[device].queues.give_back(share);
        }
        self.transfers.into_landings()
    }
}
