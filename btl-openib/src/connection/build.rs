//! Making a connection's queue pairs, and joining them to the peer's.

use std::collections::{HashMap, VecDeque};

use btl::Peer;
use btl::transport::{Cause, Limits, NodeId};

use super::rail_qp::{Flush, SendEntries, Validation};
use super::ring::{RingReader, RingWriter};
use super::ring_memory::{RemoteRing, RingMemory};
use super::send_queue::SendQueue;
use super::transfer::Transfers;
use super::{ClassQp, Connection, Isolation, OwnReceives, RailQp};
use crate::device::tag::{Posted, WorkTag};
use crate::device::{Pages, ReceiveBuffers};
use crate::error::{Failure, RailFailure};
use crate::host::Host;
use crate::protocol::credit::{CreditAccount, MAX_WINDOW, SHARED_RESERVE};
use crate::protocol::packet::{HEADER, OVERHEAD, stride};
use crate::protocol::ring;
use crate::protocol::{RailSet, Violation};
use crate::setup::message::{ClassOffer, Hello, RailOffer};
use crate::sizing::{CqPairId, Queue, Scale, Window};
use crate::verbs::{
    Access, Atomics, Operation, Path, Psn, QpCaps, QueuePair, Remote, Transition, Verbs,
};

/// Frames are coalesced into packets of the largest class up to this size.
const BATCH_SIZE: usize = 4096;
/// With fewer send entries than this, writes of the ring's control bytes would crowd out packets.
const RING_ENTRIES: u32 = 16;

/// A rail on which to create a [`RailQp`].
#[derive(Clone, Copy)]
pub(crate) struct RailPlan {
    pub(crate) position: usize,
    /// An index into [`Host::ports`].
    pub(crate) local_port: usize,
    pub(crate) pair: CqPairId,
}

impl<V: Verbs> Connection<V> {
    /// Creates the queue pairs on these rails. A failure leaves nothing behind.
    pub(crate) fn new(
        host: &mut Host<V>,
        (peer, node): (Peer, NodeId),
        rails: &[RailPlan],
    ) -> Result<Self, Cause> {
        let device = &host.devices[host.ports[rails[0].local_port].port.device];
        let (layout, slots) = (device.layout(), host.config.ring_slots);
        let classes = layout.classes().iter().enumerate();
        let receives = classes
            .filter(|it| !it.1.is_shared())
            .map(|(index, class)| {
                let window = layout.window_at(index, Scale::FULL);
                stride(class.size) * (window.buffers.min(MAX_WINDOW) + window.reserve) as usize
            });
        let mut pages = Pages::map(receives.chain([ring::size(slots)]), "a connection")?;
        let mut connection = Self {
            class_qps: Vec::new(),
            rail_qps: Vec::new(),
            ring_memory: RingMemory::new(&device.domain, &mut pages, slots)?,
            transfers: Transfers::new(),
            offers: HashMap::new(),
            peer,
            node,
            psn: Psn(host.random.u32(..1 << 24)),
            peer_ring: RemoteRing::default(),
            activated: false,
            one_sided: false,
            peer_has_atomics: false,
            next_sequence: 0,
            batch: Vec::new(),
            batch_limit: 0,
            unflushed: false,
            stalled: false,
            stall_detector: Default::default(),
            writer: RingWriter::default(),
            expected_sequence: host.random.u32(..),
            early: Vec::new(),
            early_count: 0,
            has_ring: false,
            reader: RingReader::new(slots),
        };
        match connection.create_queues(host, rails, &mut pages) {
            Ok(()) => Ok(connection),
            Err(cause) => {
                if let (_, Some(rest)) = connection.retire(host) {
                    rest.destroy(host);
                }
                Err(cause)
            }
        }
    }

    fn create_queues(
        &mut self,
        host: &mut Host<V>,
        rails: &[RailPlan],
        pages: &mut Pages,
    ) -> Result<(), Cause> {
        for &plan in rails {
            let added = self.add_rail_qp(host, plan);
            added.map_err(|cause| RailFailure::at(plan.position, cause))?;
        }
        let classes = host.config.receive_queues.classes().len();
        (0..classes).try_for_each(|class| self.add_class_qp(host, class, pages))?;
        self.early.resize_with(classes + 1, VecDeque::new);
        // A ring is written through the first class's queue pair, on which a service's client has
        // no remote access.
        self.has_ring = host.config.ring_slots > 0
            && self.node.is_member()
            && self.class_qps[0].own.is_some()
            && self.rail_qps[0].entries.most() >= RING_ENTRIES;
        Ok(())
    }

    fn slot(&self) -> u32 {
        self.peer.index() as u32
    }

    /// What this connection may post in a class.
    fn window(&self, host: &Host<V>, class: usize) -> Window {
        let SendEntries { pair, share, .. } = &self.rail_qps[0].entries;
        host.devices[self.device()].queues[*pair].window(share, class)
    }

    fn add_rail_qp(&mut self, host: &mut Host<V>, plan: RailPlan) -> Result<(), Cause> {
        let port = &host.ports[plan.local_port].port;
        let device = &mut host.devices[port.device];
        let is_first = self.rail_qps.is_empty();
        let isolation = (self.node.is_client()).then(|| Isolation::new(device, is_first));
        let mut isolation = isolation.transpose()?.map(Box::new);
        let flush = (!is_first).then(|| match &mut isolation {
            Some(isolation) => isolation.flush_bytes(),
            None => device.flush_bytes(),
        });
        let flush = flush.transpose()?.map(|(ours, landing)| Flush {
            ours,
            theirs: Remote::default(),
            landing,
        });
        let entries = SendEntries::take(device, plan.pair)?;
        let caps = device.footprint.bulk(entries.most());
        let domain = isolation.as_ref().map(|it| &it.domain);
        let qp = match device.create_qp(plan.pair, caps, Queue::Lp, None, domain) {
            Ok(qp) => qp,
            Err(cause) => {
                entries.give_back(device);
                return Err(cause);
            }
        };
        let tag = WorkTag::new(Posted::Bulk, self.slot(), plan.position);
        self.rail_qps.push(RailQp {
            inline: inline_of(&qp, caps),
            queue: SendQueue::new(qp, tag, caps.send_depth),
            position: plan.position,
            local_port: plan.local_port,
            device: port.device,
            entries,
            max_message: port.info.max_message as usize,
            megabits: 1,
            load: 0,
            flush,
            validation: Validation::Due,
            broken: false,
            keepalive: Default::default(),
            isolation,
        });
        Ok(())
    }

    fn add_class_qp(
        &mut self,
        host: &mut Host<V>,
        class: usize,
        pages: &mut Pages,
    ) -> Result<(), Cause> {
        let (window, entries) = (self.window(host, class), &self.rail_qps[0].entries);
        let device = &mut host.devices[self.device()];
        let size = device.layout().classes()[class].size;
        let shared = device.shared.receives[class].is_some().then_some(class);
        let credits = window.buffers.min(MAX_WINDOW);
        let (own, receives) = match shared {
            Some(_) => (None, 0),
            None => {
                let tag = WorkTag::new(Posted::Receive, self.slot(), class);
                let receives = credits + window.reserve;
                let buffers = ReceiveBuffers::new(&device.domain, pages, tag, size, receives)?;
                let low = window.low + window.reserve;
                (Some(OwnReceives { buffers, low }), receives)
            }
        };
        let caps = device.footprint.class_qp(class, entries.most(), receives);
        let queue = device.layout().receive_queue(class);
        let qp = device.create_qp(entries.pair, caps, queue, shared, None)?;
        let shared = device.shared.receives[class].as_mut();
        let credits = shared.map_or(credits, |queue| queue.credits.promise());
        let tag = WorkTag::new(Posted::Packet, self.slot(), class);
        self.class_qps.push(ClassQp {
            inline: inline_of(&qp, caps),
            queue: SendQueue::new(qp, tag, caps.send_depth),
            own,
            send: Operation::Send,
            max_packet: size as usize + OVERHEAD,
            credits: 0,
            buffers: 0,
            account: CreditAccount::new(credits, 0, 1),
        });
        Ok(())
    }

    /// What the peer needs in order to join its queue pairs to these.
    pub(crate) fn hello(&self, host: &Host<V>) -> Hello {
        let class_qps = self
            .class_qps
            .iter()
            .enumerate()
            .map(|(class, class_qp)| ClassOffer {
                qp: class_qp.queue.qp.number(),
                max_packet: class_qp.max_packet as u32,
                shared: class_qp.own.is_none(),
                credits: class_qp.account.window(),
                reserve: match class_qp.own {
                    Some(_) => self.window(host, class).reserve,
                    None => SHARED_RESERVE,
                },
            });
        let rails = self.rail_qps.iter().map(|rail_qp| RailOffer {
            qp: rail_qp.queue.qp.number(),
            max_message: rail_qp.max_message as u32,
            megabits: host.ports[rail_qp.local_port].port.info.megabits,
            reads_in: host.reads_in(rail_qp.device),
            flush: rail_qp.flush.map(|flush| flush.ours).unwrap_or_default(),
            listener: None,
        });
        let has_atomics = |(_, d): (usize, usize)| host.devices[d].limits.atomics != Atomics::None;
        Hello {
            slot: self.slot(),
            positions: RailSet::of(self.rail_qps.iter().map(|rail_qp| rail_qp.position)),
            psn: self.psn,
            first_sequence: self.expected_sequence,
            nonce: 0,
            ring_memory: self.ring_memory.remote(),
            ring_slots: host.config.ring_slots * u32::from(self.has_ring),
            atomics: self.devices().all(has_atomics),
            class_qps: class_qps.collect(),
            rails: rails.collect(),
        }
    }

    /// Lowers each size and capability to what both ends support.
    pub(crate) fn agree(&mut self, host: &Host<V>, hello: &Hello) -> Result<(), Cause> {
        if hello.class_qps.len() != self.class_qps.len() || hello.rails.len() != self.rail_qps.len()
        {
            return Err(Violation::Field("number of queue pairs").into());
        }
        for (rail_qp, theirs) in self.rail_qps.iter_mut().zip(&hello.rails) {
            let megabits = host.ports[rail_qp.local_port].port.info.megabits;
            rail_qp.megabits = megabits.min(theirs.megabits).max(1).into();
            rail_qp.max_message = rail_qp.max_message.min(theirs.max_message as usize);
            if let Some(flush) = &mut rail_qp.flush {
                flush.theirs = theirs.flush;
            }
        }
        for (class, theirs) in hello.class_qps.iter().enumerate() {
            let batch = self.window(host, class).credit_batch;
            let class_qp = &mut self.class_qps[class];
            class_qp.account = CreditAccount::new(class_qp.account.window(), batch, theirs.reserve);
            class_qp.credits = theirs.credits;
            class_qp.max_packet = (class_qp.max_packet)
                .min(theirs.max_packet as usize)
                .min(self.rail_qps[0].max_message);
            if theirs.shared {
                class_qp.send = Operation::SendWithImmediate(hello.slot);
            }
        }
        let max_frame = self.limits(host).max_frame;
        let smallest_message = self
            .rail_qps
            .iter()
            .map(|rail_qp| rail_qp.max_message)
            .min();
        if max_frame.min(smallest_message.unwrap_or(0)) < Limits::MIN_FRAME {
            return Err(Failure::FramesTooSmall { max_frame }.into());
        }
        if host.config.coalesce {
            let sizes = self.class_qps.iter().map(|class_qp| class_qp.max_packet);
            let fitting = sizes.filter(|&size| size <= BATCH_SIZE + OVERHEAD).max();
            self.batch_limit = fitting.unwrap_or(BATCH_SIZE).saturating_sub(HEADER);
            self.batch_limit = self.batch_limit.min(max_frame);
            self.batch.reserve_exact(self.batch_limit);
        }
        self.one_sided = self
            .rail_qps
            .iter()
            .zip(&hello.rails)
            .all(|(rail_qp, theirs)| theirs.reads_in.min(host.reads_in(rail_qp.device)) > 0);
        self.has_ring &= self.one_sided;
        self.peer_has_atomics = hello.atomics;
        self.next_sequence = hello.first_sequence;
        self.peer_ring = RemoteRing(hello.ring_memory);
        self.writer = RingWriter::new(hello.ring_slots * u32::from(self.node.is_member()));
        Ok(())
    }

    /// Posts the receives and moves every queue pair to RTS, given each rail's path and partition.
    pub(crate) fn activate(
        &mut self,
        host: &Host<V>,
        hello: &Hello,
        routes: &[(Path, u16)],
    ) -> Result<(), Cause> {
        for (place, (rail, qp)) in self.queue_pairs().enumerate() {
            let mut access = Access::REMOTE_WRITE | Access::REMOTE_READ;
            if host.devices[self.rail_qps[rail].device].limits.atomics != Atomics::None {
                access = access | Access::REMOTE_ATOMIC;
            }
            if place < self.class_qps.len() && self.node.is_client() {
                access = Access::NONE;
            }
            let (path, pkey_index) = routes[rail];
            let init = Transition::Init {
                port: path.port,
                pkey_index,
                access,
            };
            self.modify(host, rail, qp, &init)?;
        }
        (0..self.class_qps.len()).try_for_each(|class| self.repost(host, class))?;
        let class_qps = hello.class_qps.iter().map(|class_qp| class_qp.qp);
        let remotes = class_qps.chain(hello.rails.iter().map(|rail| rail.qp));
        for ((rail, qp), remote) in self.queue_pairs().zip(remotes) {
            let (device, config) = (self.rail_qps[rail].device, &host.config);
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
            self.modify(host, rail, qp, &receive)?;
            self.modify(host, rail, qp, &send)?;
        }
        // The hello has offered the ring, which the peer leaves alone unless this end opens it.
        self.has_ring = self.has_ring
            && (host.config.assume_write_order
                || host.verbs.writes_in_order(&self.class_qps[0].queue.qp));
        self.activated = true;
        Ok(())
    }

    /// On RoCE the kernel looks the peer's port up here, so a path that leads nowhere fails here.
    fn modify(
        &self,
        host: &Host<V>,
        rail_qp: usize,
        qp: &V::Qp,
        to: &Transition,
    ) -> Result<(), Cause> {
        let modified = host.verbs.modify_qp(qp, to);
        modified.map_err(|error| RailFailure::at(self.rail_qps[rail_qp].position, error))
    }
}

/// The inline size to use. A driver may grant more than was asked, but asking for 0 turns it off.
fn inline_of(qp: &impl QueuePair, asked: QpCaps) -> usize {
    match asked.inline {
        0 => 0,
        _ => qp.caps().inline as usize,
    }
}
