//! An open device, and what all its connections share.

mod memory;
mod receives;
mod sends;
mod shared;
pub(crate) mod tag;

use std::collections::{HashMap, HashSet};
use std::sync::Weak;

use btl::help::{Help, show};
use btl::transport::{Cause, Pool};

use self::memory::PinnedBuffers;
pub(crate) use self::memory::{Domain, Pages, Pinned, Registered};
pub(crate) use self::receives::ReceiveBuffers;
pub(crate) use self::sends::SendBuffer;
use self::shared::SharedBuffers;
use crate::HELP;
use crate::error::Failure;
use crate::footprint::Footprint;
use crate::params::Config;
use crate::sizing::{
    CompletionQueues, CqPairId, CqPairs, Layout, Queue, Scale, Share, largest_accepted,
};
use crate::verbs::{
    Access, DeviceLimits, LocalKey, MemoryRegion, Piece, QpCaps, QpNumber, QpSpec, Remote, Verbs,
};

/// Under a tight limit, the application's memory leaves this much for further connections.
const HEADROOM: u64 = 512 << 10;

/// The node's pool, which is registered when it is first needed.
enum PoolState<V: Verbs> {
    Untried,
    Registered(Registered<V>),
    Refused,
}

pub(crate) struct Device<V: Verbs> {
    pub(crate) shared: SharedBuffers<V>,
    pool: PoolState<V>,
    /// The source and the target of the one-byte RDMA read that flushes earlier writes.
    flush_bytes: Option<Registered<V>>,
    /// Registrations in use, by address, length and whether peers may read.
    pinned: HashMap<(usize, usize, bool), Weak<Pinned<V>>>,
    buffers: PinnedBuffers<V>,
    pub(crate) queues: CqPairs<V>,
    pub(crate) domain: Domain<V>,
    pub(crate) context: V::Context,
    pub(crate) limits: DeviceLimits,
    pub(crate) footprint: Footprint,
    /// Whether its buffers may be cut down to the locked-memory limit.
    fits_to_limit: bool,
    /// The peers whose packets go through it. [`Device::ensure_buffers`] must follow a rise.
    pub(crate) buffer_users: u32,
    /// The queue pairs for which it has raised `IBV_EVENT_QP_LAST_WQE_REACHED`.
    pub(crate) flushed: HashSet<QpNumber>,
    /// Whether it raises that event at all; `None` until that is known.
    pub(crate) raises_last_wqe: Option<bool>,
    /// Send entries of shared classes that connections hold.
    pub(crate) lent_entries: u32,
    /// Why it is of no further use.
    pub(crate) fault: Option<Cause>,
}

impl<V: Verbs> Device<V> {
    pub(crate) fn new(
        verbs: &V,
        name: String,
        context: V::Context,
        limits: DeviceLimits,
        config: &Config,
    ) -> Result<Self, Cause> {
        let (channel, layout) = (verbs.create_channel(&context)?, config.layout_on(&limits));
        let footprint = Footprint::new(config, layout.clone(), limits.driver);
        let first = CompletionQueues::new(verbs.clone(), channel, &name, limits.max_cqe, layout);
        Ok(Self {
            shared: SharedBuffers::empty(),
            pool: PoolState::Untried,
            flush_bytes: None,
            pinned: HashMap::new(),
            buffers: Default::default(),
            queues: CqPairs::new(first.with_driver(limits.driver)),
            domain: Domain {
                verbs: verbs.clone(),
                pd: verbs.alloc_pd(&context)?,
                name,
                headroom: 0,
            },
            context,
            limits,
            footprint,
            fits_to_limit: config.fits_to_limit,
            buffer_users: 0,
            flushed: HashSet::new(),
            raises_last_wqe: None,
            lent_entries: 0,
            fault: None,
        })
    }

    /// The classes as they are on this device.
    pub(crate) fn layout(&self) -> &Layout {
        self.queues.first().layout()
    }

    /// The bytes that can still be pinned, if buffers are to be fitted to that.
    fn lockable(&self) -> Option<u64> {
        self.fits_to_limit.then(|| self.domain.lockable()).flatten()
    }

    /// Makes the shared buffers if they have become necessary.
    pub(crate) fn ensure_buffers(&mut self, help: &Help) -> Result<(), Cause> {
        if self.buffer_users > 0 && self.shared.sends.is_empty() {
            let lockable = self.lockable();
            let scale = lockable.map_or(Scale::FULL, |it| self.footprint.fit_shared(it));
            self.shared = SharedBuffers::new(&self.domain, self.queues.first(), scale)?;
            if let Some(lockable) = lockable.filter(|_| scale < Scale::FULL) {
                let [wanted, pinned] = [Scale::FULL, scale].map(|it| self.footprint.shared(it));
                let device = &self.domain.name;
                show!(
                    help,
                    HELP,
                    "buffers fitted",
                    device,
                    lockable,
                    wanted,
                    pinned
                );
                self.domain.headroom = HEADROOM.min(lockable / 8);
            }
        }
        self.shared.divide_among(self.buffer_users);
        Ok(())
    }

    /// Releases what the remaining peers do not need. No completion may still refer to it.
    pub(crate) fn trim(&mut self) {
        self.shared.divide_among(self.buffer_users);
        if self.buffer_users == 0 {
            self.shared = SharedBuffers::empty();
        }
        self.queues.free_unused();
        if self.queues.iter().all(|pair| pair.peers() == 0) {
            (self.pool, self.flush_bytes) = (PoolState::Untried, None);
        }
    }

    /// A connection's share of a pair, with windows that the locked-memory limit has room for.
    pub(crate) fn take_share(&mut self, pair: CqPairId) -> Result<Share, Cause> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let unconnected = self.queues.iter().map(|it| it.unconnected()).sum();
        let share = self.queues[pair].take_share();
        let mut share = share.ok_or_else(|| self.no_room())?;
        if let Some(lockable) = self.lockable() {
            share.limit_windows(self.footprint.fit_connection(lockable, unconnected));
        }
        Ok(share)
    }

    fn no_room(&self) -> Cause {
        let device = self.domain.name.clone();
        Failure::NoShare { device }.into()
    }

    /// The send entries of all shared classes together.
    pub(crate) fn shared_entries(&self) -> u32 {
        let classes = self.layout().classes().iter().enumerate();
        let shared = classes.filter(|(_, class)| class.is_shared());
        (shared.map(|(i, _)| self.queues.first().shared_window(i).sends)).sum()
    }

    /// Creates a queue pair with as much of `caps.inline` as the device allows, in the device's
    /// domain unless another is named.
    pub(crate) fn create_qp(
        &mut self,
        pair: CqPairId,
        caps: QpCaps,
        receive_on: Queue,
        shared_class: Option<usize>,
        domain: Option<&Domain<V>>,
    ) -> Result<V::Qp, Cause> {
        let cq = |queue| self.queues[pair].cq(queue).ok_or_else(|| self.no_room());
        let (send_cq, recv_cq) = (cq(Queue::Lp)?, cq(receive_on)?);
        let shared = shared_class.and_then(|class| self.shared.receives[class].as_ref());
        let create = |inline| {
            let spec = QpSpec {
                send_cq,
                recv_cq,
                srq: shared.map(|queue| &queue.srq),
                caps: QpCaps {
                    send_depth: caps.send_depth.min(self.limits.max_qp_wr),
                    inline,
                    ..caps
                },
            };
            let domain = domain.unwrap_or(&self.domain);
            domain.verbs.create_qp(&domain.pd, spec)
        };
        // No call tells a device's limit, so it is searched for once.
        let mut last = None;
        let found = largest_accepted(0, caps.inline, |inline| {
            last = None;
            last = Some(create(inline)?);
            Ok(inline)
        });
        let made = found.and_then(|inline| Ok((inline, last.map_or_else(|| create(inline), Ok)?)));
        let (inline, qp) = made.map_err(|source| Failure::QueuePair {
            device: self.domain.name.clone(),
            max_qp: self.limits.max_qp,
            source,
        })?;
        if inline < caps.inline {
            self.footprint.inline = inline;
        }
        Ok(qp)
    }

    /// The byte that peers read to flush their writes, and the one where this node's reads land.
    pub(crate) fn flush_bytes(&mut self) -> Result<(Remote, Piece), Cause> {
        self.domain.flush_bytes(&mut self.flush_bytes)
    }

    /// Whether the pool is registered. It fails only on the first attempt.
    pub(crate) fn register_pool(&mut self, pool: &Pool) -> Result<bool, Cause> {
        if let PoolState::Untried = self.pool {
            self.pool = PoolState::Refused;
            let (memory, purpose) = (pool.memory().clone(), "the staging pool");
            let access = Access::LOCAL_WRITE | Access::RELAXED;
            let registered = self.domain.register(memory, access, purpose)?;
            self.pool = PoolState::Registered(registered);
        }
        Ok(matches!(self.pool, PoolState::Registered(_)))
    }

    pub(crate) fn pool_key(&self) -> LocalKey {
        match &self.pool {
            PoolState::Registered(pool) => pool.region.local_key(),
            _ => LocalKey::default(),
        }
    }
}
