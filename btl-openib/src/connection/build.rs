//! Making a connection's queue pairs, and joining them to the peer's.

use std::collections::{HashMap, VecDeque};

use btl::Peer;
use btl::transport::{Cause, Limits};

use super::credit::{Account, MAX_WINDOW, SHARED_RESERVE};
use super::mailbox::{Mailbox, RemoteMailbox};
use super::packet::{HEADER, OVERHEAD};
use super::ring::{RingReader, RingWriter};
use super::send_queue::SendQueue;
use super::tag::{Posted, WorkTag};
use super::transfer::Transfers;
use super::{Connection, Lane, Link, OwnReceives};
use crate::device::ReceiveBuffers;
use crate::error::{Failure, Violation};
use crate::host::Host;
use crate::setup::message::{Hello, LaneOffer, RailOffer};
use crate::sizing::Queue;
use crate::verbs::{Access, Atomics, Operation, Path, Psn, QueuePair, Transition, Verbs};

const LANE_DEPTH: u32 = 128;
const BULK_DEPTH: u32 = 64;
/// Frames are coalesced into packets of the largest class up to this size.
const BATCH_SIZE: usize = 4096;
/// With fewer send entries than this, the ring's signals would crowd out packets.
const RING_ENTRIES: u32 = 16;

impl<V: Verbs> Connection<V> {
    /// Creates the queue pairs on these rails. A failure leaves nothing behind.
    pub(crate) fn new(host: &mut Host<V>, peer: Peer, rails: &[usize]) -> Result<Self, Cause> {
        let domain = &host.devices[host.rails[rails[0]].port.device].domain;
        let slots = host.config.ring_slots;
        let mut connection = Self {
            lanes: Vec::new(),
            links: Vec::new(),
            mailbox: Mailbox::new(domain, slots)?,
            transfers: Transfers::new(),
            offers: HashMap::new(),
            shares: Vec::new(),
            peer,
            psn: Psn(host.random.u32(..1 << 24)),
            peer_mailbox: RemoteMailbox::default(),
            activated: false,
            one_sided: false,
            peer_has_atomics: false,
            next_sequence: 0,
            batch: Vec::new(),
            batch_limit: 0,
            unflushed: false,
            stalled: false,
            writer: RingWriter::default(),
            expected_sequence: 0,
            early: Vec::new(),
            early_count: 0,
            has_ring: false,
            reader: RingReader::new(slots),
        };
        match connection.create_queues(host, rails) {
            Ok(()) => Ok(connection),
            Err(cause) => {
                drop(connection.destroy(host));
                Err(cause)
            }
        }
    }

    fn create_queues(&mut self, host: &mut Host<V>, rails: &[usize]) -> Result<(), Cause> {
        rails.iter().try_for_each(|&r| self.add_link(host, r))?;
        let classes = host.config.layout.classes().len();
        (0..classes).try_for_each(|class| self.add_lane(host, class))?;
        self.early.resize_with(classes + 1, VecDeque::new);
        self.has_ring = host.config.ring_slots > 0
            && self.lanes[0].own.is_some()
            && self.links[0].entries >= RING_ENTRIES;
        Ok(())
    }

    fn slot(&self) -> u32 {
        self.peer.index() as u32
    }

    fn add_link(&mut self, host: &mut Host<V>, rail: usize) -> Result<(), Cause> {
        let (index, info) = (host.rails[rail].port.device, host.rails[rail].port.info);
        let device = &mut host.devices[index];
        let share = device.take_share()?;
        let borrows = share.sends() == 0;
        let entries = match borrows {
            true => device.shared_entries(),
            false => share.sends(),
        };
        self.shares.push((index, share));
        let depth = (entries / 2).clamp(1, BULK_DEPTH);
        let (qp, inline) = device.create_qp(depth, 1, Queue::Lp, None)?;
        let tag = WorkTag::new(Posted::Bulk, self.slot(), self.links.len());
        self.links.push(Link {
            queue: SendQueue::new(qp, tag, depth),
            rail,
            device: index,
            entries,
            borrows,
            used: 0,
            inline,
            max_message: info.max_message as usize,
            megabits: 1,
            load: 0,
            watch: Default::default(),
        });
        Ok(())
    }

    fn add_lane(&mut self, host: &mut Host<V>, class: usize) -> Result<(), Cause> {
        let device = &mut host.devices[self.device()];
        let size = host.config.layout.classes()[class].size;
        let window = device.queues.window(&self.shares[0].1, class);
        let shared = device.stock.shared[class].as_ref().map(|srq| srq.window);
        let credits = shared.unwrap_or(window.buffers.min(MAX_WINDOW));
        let receives = credits + window.reserve;
        let own = match shared {
            Some(_) => None,
            None => {
                let tag = WorkTag::new(Posted::Receive, self.slot(), class);
                Some(OwnReceives {
                    buffers: ReceiveBuffers::new(&device.domain, tag, size, receives)?,
                    low: window.low + window.reserve,
                })
            }
        };
        let depth = self.links[0].entries.min(LANE_DEPTH);
        let queue = host.config.layout.receive_queue(class);
        let (qp, inline) = device.create_qp(depth, receives, queue, shared.map(|_| class))?;
        let tag = WorkTag::new(Posted::Packet, self.slot(), class);
        self.lanes.push(Lane {
            queue: SendQueue::new(qp, tag, depth),
            own,
            send: Operation::Send,
            max_packet: size as usize + OVERHEAD,
            inline,
            credits: 0,
            buffers: 0,
            account: Account::new(credits, 0, 1),
        });
        Ok(())
    }

    /// What the peer needs in order to join its queue pairs to these.
    pub(crate) fn hello(&self, host: &Host<V>) -> Hello {
        let device = &host.devices[self.device()];
        let lanes = self
            .lanes
            .iter()
            .enumerate()
            .map(|(class, lane)| LaneOffer {
                qp: lane.queue.qp.number(),
                max_packet: lane.max_packet as u32,
                shared: lane.own.is_none(),
                credits: lane.account.window(),
                reserve: match lane.own {
                    Some(_) => device.queues.window(&self.shares[0].1, class).reserve,
                    None => SHARED_RESERVE,
                },
            });
        let rails = self.links.iter().map(|link| RailOffer {
            qp: link.queue.qp.number(),
            max_message: link.max_message as u32,
            megabits: host.rails[link.rail].port.info.megabits,
            reads_in: host.reads_in(link.device),
            listener: None,
        });
        let has_atomics = |d: usize| host.devices[d].limits.atomics != Atomics::None;
        Hello {
            slot: self.slot(),
            psn: self.psn,
            nonce: 0,
            mailbox: self.mailbox.remote(),
            ring_slots: host.config.ring_slots * u32::from(self.has_ring),
            atomics: self.devices().all(has_atomics),
            lanes: lanes.collect(),
            rails: rails.collect(),
        }
    }

    /// Settles on what both ends can do.
    pub(crate) fn agree(&mut self, host: &Host<V>, hello: &Hello) -> Result<(), Cause> {
        if hello.lanes.len() != self.lanes.len() || hello.rails.len() != self.links.len() {
            return Err(Violation::Field("number of queue pairs").into());
        }
        for (link, theirs) in self.links.iter_mut().zip(&hello.rails) {
            let megabits = host.rails[link.rail].port.info.megabits;
            link.megabits = megabits.min(theirs.megabits).max(1).into();
            link.max_message = link.max_message.min(theirs.max_message as usize);
        }
        let device = &host.devices[self.device()];
        for (class, (lane, theirs)) in self.lanes.iter_mut().zip(&hello.lanes).enumerate() {
            let batch = device.queues.window(&self.shares[0].1, class).credit_batch;
            lane.account = Account::new(lane.account.window(), batch, theirs.reserve);
            lane.credits = theirs.credits;
            lane.max_packet = (lane.max_packet)
                .min(theirs.max_packet as usize)
                .min(self.links[0].max_message);
            if theirs.shared {
                lane.send = Operation::SendWithImmediate(hello.slot);
            }
        }
        let max_frame = self.limits(host).max_frame;
        let smallest_message = self.links.iter().map(|link| link.max_message).min();
        if max_frame.min(smallest_message.unwrap_or(0)) < Limits::MIN_FRAME {
            return Err(Failure::FramesTooSmall { max_frame }.into());
        }
        if host.config.coalesce {
            let sizes = self.lanes.iter().map(|lane| lane.max_packet);
            let fitting = sizes.filter(|&size| size <= BATCH_SIZE + OVERHEAD).max();
            self.batch_limit = fitting.unwrap_or(BATCH_SIZE).saturating_sub(HEADER);
            self.batch_limit = self.batch_limit.min(max_frame);
            self.batch.reserve_exact(self.batch_limit);
        }
        self.one_sided = self
            .links
            .iter()
            .zip(&hello.rails)
            .all(|(link, theirs)| theirs.reads_in.min(host.reads_in(link.device)) > 0);
        self.has_ring &= self.one_sided;
        self.peer_has_atomics = hello.atomics;
        self.peer_mailbox = RemoteMailbox(hello.mailbox);
        self.writer = RingWriter::new(hello.ring_slots);
        Ok(())
    }

    /// Posts the receives and readies every queue pair, given each rail's path and partition.
    pub(crate) fn activate(
        &mut self,
        host: &Host<V>,
        hello: &Hello,
        routes: &[(Path, u16)],
    ) -> Result<(), Cause> {
        for (rail, qp) in self.queue_pairs() {
            let mut access = Access::REMOTE_WRITE | Access::REMOTE_READ;
            if host.devices[self.links[rail].device].limits.atomics != Atomics::None {
                access = access | Access::REMOTE_ATOMIC;
            }
            let (path, pkey_index) = routes[rail];
            let init = Transition::Init {
                port: path.port,
                pkey_index,
                access,
            };
            host.verbs.modify_qp(qp, &init)?;
        }
        (0..self.lanes.len()).try_for_each(|class| self.repost(host, class))?;
        let lanes = hello.lanes.iter().map(|lane| lane.qp);
        let remotes = lanes.chain(hello.rails.iter().map(|rail| rail.qp));
        for ((rail, qp), remote) in self.queue_pairs().zip(remotes) {
            let (device, config) = (self.links[rail].device, &host.config);
            let receive = Transition::ReadyToReceive {
                path: routes[rail].0,
                remote,
                psn: hello.psn,
                reads_in: host.reads_in(device),
                min_rnr_timer: config.min_rnr_timer,
            };
            let reads_out = host.devices[device].limits.max_reads_out;
            let send = Transition::ReadyToSend {
                psn: self.psn,
                timeout: config.timeout,
                retry_count: config.retry_count,
                rnr_retry: config.rnr_retry,
                reads_out: reads_out.min(hello.rails[rail].reads_in),
            };
            host.verbs.modify_qp(qp, &receive)?;
            host.verbs.modify_qp(qp, &send)?;
        }
        // The hello has offered the ring, which the peer leaves alone unless this end opens it.
        self.has_ring = self.has_ring
            && (host.config.assume_write_order
                || host.verbs.writes_in_order(&self.lanes[0].queue.qp));
        self.activated = true;
        Ok(())
    }
}
