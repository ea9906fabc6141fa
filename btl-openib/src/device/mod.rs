//! An open device, and what all its connections share.

mod memory;
mod stock;

use std::collections::{HashMap, HashSet};
use std::sync::Weak;

use btl::help::Help;
use btl::transport::{Cause, Pool};

use self::memory::PinnedBuffers;
pub(crate) use self::memory::{Domain, Pinned, Registered};
pub(crate) use self::stock::{ReceiveBuffers, SendBuffer, Stock, send_buffer_count, stride};
use crate::error::Failure;
use crate::params::Config;
use crate::sizing::{CompletionQueues, Queue, Share};
use crate::verbs::{
    Access, DeviceLimits, LocalKey, MemoryRegion, QpCaps, QpNumber, QpSpec, QueuePair, Verbs,
};

/// The node's pool, which is registered when it is first needed.
enum PoolState<V: Verbs> {
    Untried,
    Registered(Registered<V>),
    Refused,
}

pub(crate) struct Device<V: Verbs> {
    pub(crate) stock: Stock<V>,
    pool: PoolState<V>,
    /// Registrations in use, by address, length and whether peers may read.
    pinned: HashMap<(usize, usize, bool), Weak<Pinned<V>>>,
    buffers: PinnedBuffers<V>,
    pub(crate) queues: CompletionQueues<V>,
    pub(crate) domain: Domain<V>,
    pub(crate) context: V::Context,
    pub(crate) limits: DeviceLimits,
    /// The peers whose packets go through it.
    pub(crate) stock_users: u32,
    /// Stopped queue pairs that it has reported to hold no shared buffer any more.
    pub(crate) flushed: HashSet<QpNumber>,
    /// Whether it makes such reports, once that has shown.
    pub(crate) reports_flushes: Option<bool>,
    /// Send entries of shared classes that connections hold.
    pub(crate) lent_entries: u32,
    /// The most inline data that it has not refused.
    inline: u32,
    /// Whether both completion queues will notify.
    pub(crate) armed: bool,
    /// Polls of HP since the last of LP.
    pub(crate) lp_skipped: u32,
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
        let (channel, layout) = (verbs.create_channel(&context)?, config.layout.clone());
        Ok(Self {
            stock: Stock::empty(),
            pool: PoolState::Untried,
            pinned: HashMap::new(),
            buffers: Default::default(),
            queues: CompletionQueues::new(verbs.clone(), channel, &name, limits.max_cqe, layout),
            domain: Domain {
                verbs: verbs.clone(),
                pd: verbs.alloc_pd(&context)?,
                name,
            },
            context,
            limits,
            stock_users: 0,
            flushed: HashSet::new(),
            reports_flushes: None,
            lent_entries: 0,
            inline: config.max_inline,
            armed: false,
            lp_skipped: 0,
            fault: None,
        })
    }

    /// Sizes the completion queues for `links` more, one for each peer and rail.
    pub(crate) fn make_room(&mut self, links: usize, help: &Help) -> Result<(), Cause> {
        self.armed &= links == 0;
        Ok(self.queues.add_peers(links, help)?)
    }

    /// Counts a peer whose packets go through this device. [`Device::stock_up`] must follow.
    pub(crate) fn add_stock_user(&mut self) {
        self.stock_users += 1;
    }

    pub(crate) fn remove_stock_user(&mut self) {
        self.stock_users -= 1;
    }

    /// Makes the shared buffers if they have become necessary.
    pub(crate) fn stock_up(&mut self) -> Result<(), Cause> {
        if self.stock_users > 0 && self.stock.outgoing.is_empty() {
            self.stock = Stock::new(&self.domain, &self.queues)?;
        }
        self.stock.divide_among(self.stock_users);
        Ok(())
    }

    /// Releases what the remaining peers do not need. No completion may still refer to it.
    pub(crate) fn trim(&mut self) {
        self.stock.divide_among(self.stock_users);
        if self.stock_users == 0 {
            self.stock = Stock::empty();
        }
        if self.queues.peers() == 0 {
            self.pool = PoolState::Untried;
        }
    }

    pub(crate) fn take_share(&mut self) -> Result<Share, Cause> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let share = self.queues.take_share();
        share.ok_or_else(|| self.no_room())
    }

    fn no_room(&self) -> Cause {
        let device = self.domain.name.clone();
        Failure::NoShare { device }.into()
    }

    /// The send entries of all shared classes together.
    pub(crate) fn shared_entries(&self) -> u32 {
        let classes = self.queues.layout().classes().iter().enumerate();
        let shared = classes.filter(|(_, class)| class.is_shared());
        shared
            .map(|(i, _)| self.queues.shared_window(i).sends)
            .sum()
    }

    /// Creates a queue pair with as much inline data as the device allows, and says how much.
    pub(crate) fn create_qp(
        &mut self,
        send_depth: u32,
        recv_depth: u32,
        receive_on: Queue,
        shared_class: Option<usize>,
    ) -> Result<(V::Qp, usize), Cause> {
        let cq = |queue| self.queues.cq(queue).ok_or_else(|| self.no_room());
        let (send_cq, recv_cq) = (cq(Queue::Lp)?, cq(receive_on)?);
        let shared = shared_class.and_then(|class| self.stock.shared[class].as_ref());
        let mut inline = self.inline;
        loop {
            let spec = QpSpec {
                send_cq,
                recv_cq,
                srq: shared.map(|queue| &queue.srq),
                caps: QpCaps {
                    send_depth: send_depth.min(self.limits.max_qp_wr),
                    recv_depth,
                    inline,
                },
            };
            match self.domain.verbs.create_qp(&self.domain.pd, spec) {
                Ok(qp) => {
                    self.inline = inline;
                    let granted = if inline == 0 { 0 } else { qp.caps().inline };
                    return Ok((qp, granted as usize));
                }
                Err(e) if inline > 0 && matches!(e.errno(), libc::EINVAL | libc::ENOMEM) => {
                    inline = if inline > 16 { inline / 2 } else { 0 };
                }
                Err(source) => {
                    let (device, max_qp) = (self.domain.name.clone(), self.limits.max_qp);
                    return Err(Failure::QueuePair {
                        device,
                        max_qp,
                        source,
                    }
                    .into());
                }
            }
        }
    }

    /// Whether the pool is registered. It fails only on the first attempt.
    pub(crate) fn register_pool(&mut self, pool: &Pool) -> Result<bool, Cause> {
        if let PoolState::Untried = self.pool {
            self.pool = PoolState::Refused;
            let (memory, purpose) = (pool.memory().clone(), "the staging pool");
            let registered = self.domain.register(memory, Access::LOCAL_WRITE, purpose)?;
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
