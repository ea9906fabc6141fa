//! Completion queues that fit the job.
//!
//! Completion queues come in pairs: a high-priority (HP) and a low-priority (LP) one. This file is
//! the whole life of a pair, in order:
//!
//! 1. [`Layout::asked`] gives the size *asked* for a number of peers.
//! 2. [`CompletionQueues::add_peers`] grows both queues toward it. Where the device refuses,
//!    `largest_accepted` finds what it will take: the size *granted*.
//! 3. A failure, here or in a later step of `add_procs` (`module/peers.rs`), ends in
//!    [`CompletionQueues::roll_back`].
//! 4. A connection takes a [`Share`] of what was granted and posts no more work than that.
//! 5. A connection that ends gives its share back.
//!
//! The arithmetic of shares, which is why a queue cannot overrun, is in `ledger.rs`. A device has one
//! pair until that cannot hold a new peer's share; `pairs.rs` then opens another.

mod layout;
mod ledger;
mod pairs;
mod queue;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use btl_help_text::{Catalog, Help, show};
use libc::{EINVAL, ENOMEM, ENOSYS, EOPNOTSUPP};

pub(crate) use layout::{FEWEST_SENDS, Layout, Scale, Window};
use ledger::Ledger;
pub(crate) use ledger::Share;
pub(crate) use pairs::CqPairs;
pub(crate) use queue::{CqPairId, PerQueue, Queue};

use crate::verbs::{self, Completion, CompletionQueue, Driver, POLL_BATCH, Verbs};

/// The help topics about queue sizes.
pub(crate) static HELP: Catalog = Catalog::new("openib queues", include_str!("help.txt"));

/// The stored sizes of a completion queue, in entries. Both are 0 until it is created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    /// What the peers now held need for full windows.
    pub(crate) asked: u64,
    /// What the device gave: more if it rounds up, less if the queue was resized lower.
    pub(crate) granted: u32,
}

/// Why peers could not be added.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    /// The device failed in a way that a smaller size does not mend.
    #[error(
        "the {queue} completion queue of {device} could not go from {previous} to {asked} \
         entries: {source}; see the kernel log for the driver's reason"
    )]
    Device {
        /// The device's name.
        device: String,
        /// The queue.
        queue: Queue,
        /// The size it had.
        previous: u32,
        /// The size asked.
        asked: u64,
        /// The failed call.
        source: verbs::Error,
    },
    /// Not even the smallest windows fit.
    #[error(
        "the {queue} completion queue of {device} holds {granted} entries, but {peers} peers need \
         {needed} even with the smallest windows; use fewer P classes in openib.receive_queues"
    )]
    NoRoom {
        /// The device's name.
        device: String,
        /// The queue.
        queue: Queue,
        /// The most it could be grown to.
        granted: u32,
        /// The peers there would have been.
        peers: u64,
        /// The least they need.
        needed: u64,
    },
}

/// The state to which a failed `add_procs` returns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checkpoint(Ledger);

/// A pair of completion queues, and the account of who may fill them.
pub(crate) struct CompletionQueues<V: Verbs> {
    verbs: V,
    device: String,
    max_cqe: u32,
    driver: Driver,
    layout: Layout,
    channel: Arc<V::Channel>,
    pair: CqPairId,
    /// What a further pair is made to hold even if its peers ask for less.
    least: PerQueue<u32>,
    /// Created for the first peers, so that a driver that cannot resize still fits most jobs.
    cqs: PerQueue<Option<V::Cq>>,
    ledger: Ledger,
}

impl<V: Verbs> CompletionQueues<V> {
    /// Prepares queues that will notify through `channel`, on a device with this name and limit.
    pub(crate) fn new(
        verbs: V,
        channel: V::Channel,
        device: &str,
        max_cqe: u32,
        layout: Layout,
    ) -> Self {
        Self {
            verbs,
            device: device.to_owned(),
            max_cqe,
            driver: Driver::Other,
            layout,
            channel: Arc::new(channel),
            pair: CqPairId::FIRST,
            least: PerQueue::default(),
            cqs: PerQueue::default(),
            ledger: Ledger::default(),
        }
    }

    /// Keeps to what this driver can do.
    pub(crate) fn with_driver(self, driver: Driver) -> Self {
        Self {
            driver,
            max_cqe: driver.largest_cq(self.max_cqe),
            ..self
        }
    }

    /// Prepares a further pair on the same device, twice the size of this one.
    fn further(&self, pair: CqPairId) -> Self {
        Self {
            verbs: self.verbs.clone(),
            device: self.device.clone(),
            layout: self.layout.clone(),
            channel: Arc::clone(&self.channel),
            pair,
            least: PerQueue::from_fn(|queue| self.ledger.granted[queue].saturating_mul(2)),
            cqs: PerQueue::default(),
            ledger: self.ledger.beside(),
            ..*self
        }
    }

    /// Makes room for `count` more peers, counted once for each port that reaches them.
    ///
    /// On failure everything is as it was before the call.
    pub(crate) fn add_peers(&mut self, count: usize, help: &Help) -> Result<(), Error> {
        if count == 0 {
            return Ok(());
        }
        let before = self.checkpoint();
        if let Err(error) = self.make_room(count as u64) {
            self.roll_back(before);
            return Err(error);
        }
        for queue in Queue::BOTH {
            let Size { asked, granted } = self.size(queue);
            if u64::from(granted) < asked {
                let device = &self.device;
                show!(
                    help,
                    HELP,
                    "CQ resized lower",
                    device,
                    queue,
                    asked,
                    actual = granted
                );
            }
        }
        Ok(())
    }

    fn make_room(&mut self, count: u64) -> Result<(), Error> {
        self.ledger.add_peers(count);
        for queue in Queue::BOTH {
            let Size {
                asked,
                granted: previous,
            } = self.size(queue);
            // More than was asked only while connections to deleted peers still hold shares, or for
            // the few sends that each connection has if all classes are shared.
            let wanted = asked.max(self.ledger.wanted(&self.layout, queue));
            let wanted = wanted.max(self.least[queue].into());
            let target = wanted.min(self.max_cqe.into()) as u32;
            if target > previous {
                let granted =
                    self.grow(queue, previous, target)
                        .map_err(|source| Error::Device {
                            device: self.device.clone(),
                            queue,
                            previous,
                            asked,
                            source,
                        })?;
                tracing::debug!(device = self.device, %queue, asked, granted, "sized a CQ");
                self.ledger.granted[queue] = granted;
            }
        }
        self.ledger
            .admit(&self.layout)
            .map_err(|(queue, needed)| Error::NoRoom {
                device: self.device.clone(),
                queue,
                granted: self.ledger.granted[queue],
                peers: self.ledger.peers(),
                needed,
            })
    }

    /// Brings a queue as near to `target` as the device allows, and returns the size granted.
    fn grow(&mut self, queue: Queue, previous: u32, target: u32) -> verbs::Result<u32> {
        let (verbs, driver, slot) = (&self.verbs, self.driver, &mut self.cqs[queue]);
        let holds = |cq: &V::Cq, asked| driver.usable_entries(asked, cq.reported_size());
        let Some(cq) = slot else {
            let create = |size| verbs.create_cq(&self.channel, size, queue.tag(self.pair));
            // Each trial is destroyed before the next, which might otherwise lack its memory.
            let size = largest_accepted(1, target, |size| {
                *slot = None;
                Ok(holds(slot.insert(create(size)?), size))
            })?;
            return match slot {
                Some(cq) => Ok(holds(cq, size)),
                None => Ok(holds(slot.insert(create(size)?), size)),
            };
        };
        if !driver.survives_refused_resize() {
            return Ok(previous);
        }
        let mut granted = previous;
        let outcome = largest_accepted(previous, target, |size| {
            verbs.resize_cq(cq, size)?;
            granted = holds(cq, size);
            Ok(granted)
        });
        match outcome {
            // The driver cannot resize, or lacks the memory for any new queue: this one stays.
            Err(error) if !matches!(error.errno(), ENOSYS | EOPNOTSUPP | ENOMEM) => Err(error),
            _ => Ok(granted),
        }
    }

    /// Records the state before an `add_procs`.
    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.ledger)
    }

    /// Returns the peer count and the stored sizes of both queues to `checkpoint`.
    ///
    /// No share may have been taken or given back since. A queue that grew meanwhile is not shrunk
    /// on the device, where that could fail too; its further entries just go unused.
    pub(crate) fn roll_back(&mut self, checkpoint: Checkpoint) {
        self.ledger = checkpoint.0;
        for queue in Queue::BOTH {
            if self.ledger.granted[queue] == 0 {
                self.cqs[queue] = None;
            }
        }
    }

    /// Sets entries aside for a connection, before it posts anything.
    ///
    /// `None` means that there is no room until other shares are given back and both queues have
    /// been polled. An added peer that holds no share always gets one after a poll.
    pub(crate) fn take_share(&mut self) -> Option<Share> {
        self.ledger.take(&self.layout)
    }

    /// What the holder of `share` may post in a class.
    pub(crate) fn window(&self, share: &Share, class: usize) -> Window {
        match self.layout.classes()[class].is_shared() {
            true => self.shared_window(class),
            false => self.layout.window(class, share.scales()),
        }
    }

    /// What the whole device may post in a shared class. Fixed by the first `add_peers`.
    pub(crate) fn shared_window(&self, class: usize) -> Window {
        self.layout.window(class, self.ledger.shared_scales())
    }

    /// Stops counting a peer. If its connection still holds a share, pass that too.
    pub(crate) fn remove_peer(&mut self, share: Option<&mut Share>) {
        self.ledger.remove_peer(share);
    }

    /// Takes back the share of a connection whose queue pairs have been destroyed.
    pub(crate) fn give_back(&mut self, share: Share) {
        self.ledger.give_back(share);
    }

    /// Polls a queue. Shares that were given back are free once their late completions are out.
    #[inline(always)]
    pub(crate) fn poll(&mut self, queue: Queue, out: &mut [Completion]) -> verbs::Result<usize> {
        let Some(cq) = &self.cqs[queue] else {
            return Ok(0);
        };
        let count = self.verbs.poll_cq(cq, out)?;
        self.ledger
            .polled(queue, count, count < out.len().min(POLL_BATCH));
        Ok(count)
    }

    /// The stored sizes of a queue.
    pub(crate) fn size(&self, queue: Queue) -> Size {
        match (self.ledger.peers(), self.ledger.granted[queue]) {
            (0, 0) => Size::default(),
            (peers, granted) => Size {
                asked: self.layout.asked(peers)[queue],
                granted,
            },
        }
    }

    /// The peers held.
    pub(crate) fn peers(&self) -> u64 {
        self.ledger.peers()
    }

    /// The peers held that have no connection.
    pub(crate) fn unconnected(&self) -> u64 {
        self.ledger.waiting()
    }

    /// A queue, once peers have been added.
    pub(crate) fn cq(&self, queue: Queue) -> Option<&V::Cq> {
        self.cqs[queue].as_ref()
    }

    /// The channel through which both queues notify.
    pub(crate) fn channel(&self) -> &V::Channel {
        &self.channel
    }

    /// The classes, and the queue on which each receives.
    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }
}

/// Finds by bisection the largest size from `floor` to `target` that `attempt` accepts.
///
/// `attempt` answers with the size granted. Sizes that succeed only ever rise, so a queue being
/// resized is left at the best one. EINVAL and ENOMEM mean "too large", except at `floor`; every
/// other error ends the search.
pub(crate) fn largest_accepted(
    floor: u32,
    target: u32,
    mut attempt: impl FnMut(u32) -> verbs::Result<u32>,
) -> verbs::Result<u32> {
    let too_large = |error: &verbs::Error| matches!(error.errno(), EINVAL | ENOMEM);
    match attempt(target) {
        Err(error) if too_large(&error) => {}
        outcome => return outcome.map(|_| target),
    }
    let (mut best, mut low, mut refused) = (None, floor, target);
    while low + 1 < refused {
        let size = low.midpoint(refused);
        match attempt(size) {
            Ok(granted) => (best, low) = (Some(size), granted.clamp(size, refused - 1)),
            Err(error) if too_large(&error) => refused = size,
            Err(error) => return Err(error),
        }
    }
    best.map_or_else(|| attempt(floor).map(|_| floor), Ok)
}
