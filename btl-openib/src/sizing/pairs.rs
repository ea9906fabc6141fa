//! A device's pairs of completion queues: which pair a peer gets, and which pairs are polled.
//!
//! A pair is *active* or *idle*. Active pairs are polled on every pass. An idle pair is armed, so
//! its first completion notifies, and one idle pair is polled on each pass, so a node that spins
//! need not wait for the notification.

use std::ops::{Index, IndexMut};

use btl_help_text::Help;
use slab::Slab;

use super::{Checkpoint, CompletionQueues, CqPairId, Error, Queue};
use crate::verbs::{self, Verbs};

/// The empty polls after which a pair is idle.
const IDLE_AFTER: u32 = 1024;

struct Pair<V: Verbs> {
    queues: CompletionQueues<V>,
    /// Whether both queues will notify.
    armed: bool,
    /// Polls since the last completion, up to [`IDLE_AFTER`].
    empty_polls: u32,
    /// Polls of HP since the last of LP.
    lp_skipped: u32,
}

pub(crate) struct CqPairs<V: Verbs> {
    all: Slab<Pair<V>>,
    active: Vec<CqPairId>,
    /// The slot of the idle pair that was polled last.
    cursor: usize,
}

impl<V: Verbs> CqPairs<V> {
    pub(crate) fn new(first: CompletionQueues<V>) -> Self {
        let mut pairs = Self {
            all: Slab::new(),
            active: Vec::new(),
            cursor: 0,
        };
        pairs.insert(first);
        pairs
    }

    fn insert(&mut self, queues: CompletionQueues<V>) {
        self.active.push(queues.pair);
        self.all.insert(Pair {
            queues,
            armed: false,
            empty_polls: 0,
            lp_skipped: 0,
        });
    }

    /// Makes room for `count` more peers, and returns how many of them each pair has taken.
    ///
    /// After a failure the caller must [roll back](Self::roll_back).
    pub(crate) fn add_peers(
        &mut self,
        count: usize,
        help: &Help,
    ) -> Result<Vec<(CqPairId, usize)>, Error> {
        let (mut placed, mut left) = (Vec::new(), count);
        let mut existing = Vec::from_iter(self.ids()).into_iter();
        while left > 0 {
            let id = existing.next().unwrap_or_else(|| self.open_further());
            let taken = self.add_to(id, left, help)?;
            placed.push((id, taken));
            left -= taken;
        }
        Ok(placed)
    }

    /// A pair in use takes all the peers or none. An empty one takes a part if it must.
    fn add_to(&mut self, id: CqPairId, mut count: usize, help: &Help) -> Result<usize, Error> {
        let pair = &mut self.all[id.0 as usize];
        let is_empty = pair.queues.is_unused();
        loop {
            match pair.queues.add_peers(count, help) {
                Err(Error::NoRoom { .. }) if !is_empty => return Ok(0),
                Err(Error::NoRoom { .. }) if count > 1 => count = count.div_ceil(2),
                outcome => break outcome?,
            }
        }
        // Its queues may be new or resized.
        self.notified(id);
        Ok(count)
    }

    fn open_further(&mut self) -> CqPairId {
        let id = CqPairId(self.all.vacant_key() as u32);
        let largest = (self
            .ids()
            .max_by_key(|&id| self[id].size(Queue::Lp).granted))
        .unwrap_or(CqPairId::FIRST);
        self.insert(self[largest].further(id));
        id
    }

    /// Records the state before an `add_procs`.
    pub(crate) fn checkpoint(&self) -> Vec<(CqPairId, Checkpoint)> {
        self.ids().map(|id| (id, self[id].checkpoint())).collect()
    }

    /// Rolls each pair back, and destroys those that were made since.
    pub(crate) fn roll_back(&mut self, checkpoint: &[(CqPairId, Checkpoint)]) {
        for &(id, before) in checkpoint {
            self[id].roll_back(before);
        }
        self.retain(|queues| checkpoint.iter().any(|&(id, _)| id == queues.pair));
    }

    /// Destroys the further pairs whose last peer has gone. Their completions must have been polled.
    pub(crate) fn free_unused(&mut self) {
        self.retain(|queues| queues.pair == CqPairId::FIRST || !queues.is_unused());
    }

    fn retain(&mut self, keep: impl Fn(&CompletionQueues<V>) -> bool) {
        self.all.retain(|_, pair| keep(&pair.queues));
        self.active.retain(|id| self.all.contains(id.0 as usize));
    }

    /// The first pair comes first.
    pub(crate) fn ids(&self) -> impl Iterator<Item = CqPairId> {
        self.iter().map(|queues| queues.pair)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &CompletionQueues<V>> {
        self.all.iter().map(|(_, pair)| &pair.queues)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    /// The pair that has the channel, the classes and the sizes of the shared classes.
    #[inline]
    pub(crate) fn first(&self) -> &CompletionQueues<V> {
        &self[CqPairId::FIRST]
    }

    /// For going through the pairs from the first without borrowing them.
    pub(crate) fn after(&self, id: CqPairId) -> Option<CqPairId> {
        let mut later = id.0 as usize + 1..self.all.capacity();
        (later.find(|&slot| self.all.contains(slot))).map(|slot| CqPairId(slot as u32))
    }

    pub(crate) fn active(&self) -> &[CqPairId] {
        &self.active
    }

    /// The idle pair whose turn it is.
    pub(crate) fn next_idle(&mut self) -> Option<CqPairId> {
        let (slots, cursor) = (self.all.capacity(), self.cursor);
        let is_idle = |slot: &usize| self.all.get(*slot).is_some_and(Pair::is_idle);
        self.cursor = (cursor + 1..slots).chain(0..=cursor).find(is_idle)?;
        Some(CqPairId(self.cursor as u32))
    }

    /// Whether LP is to be polled after a poll of HP, which has found something or not.
    #[inline]
    pub(crate) fn is_lp_due(&mut self, id: CqPairId, hp_is_busy: bool, ratio: u32) -> bool {
        let skipped = &mut self.all[id.0 as usize].lp_skipped;
        let due = !hp_is_busy || *skipped + 1 >= ratio;
        *skipped = if due { 0 } else { *skipped + 1 };
        due
    }

    /// Records how a poll of a pair ended.
    pub(crate) fn polled(&mut self, id: CqPairId, found: bool) -> verbs::Result<()> {
        let pair = &mut self.all[id.0 as usize];
        if found {
            self.activate(id);
        } else if !pair.armed && pair.empty_polls + 1 == IDLE_AFTER {
            // A completion from just before the arming does not notify, so poll the pair once more.
            pair.arm()?;
        } else if !pair.is_idle() {
            pair.empty_polls += 1;
            if pair.is_idle() {
                self.active.retain(|&other| other != id);
            }
        }
        Ok(())
    }

    /// Handles a pair's notification. It may have been freed since.
    pub(crate) fn notified(&mut self, id: CqPairId) {
        if let Some(pair) = self.all.get_mut(id.0 as usize) {
            pair.armed = false;
            self.activate(id);
        }
    }

    fn activate(&mut self, id: CqPairId) {
        let pair = &mut self.all[id.0 as usize];
        if pair.is_idle() {
            self.active.push(id);
        }
        pair.empty_polls = 0;
    }

    /// Has every pair notify of its next completion. The active ones must be polled afterwards.
    pub(crate) fn arm(&mut self) -> verbs::Result<()> {
        (self.active.iter()).try_for_each(|id| self.all[id.0 as usize].arm())
    }
}

impl<V: Verbs> Pair<V> {
    fn is_idle(&self) -> bool {
        self.empty_polls == IDLE_AFTER
    }

    fn arm(&mut self) -> verbs::Result<()> {
        if std::mem::replace(&mut self.armed, true) {
            return Ok(());
        }
        let mut cqs = Queue::BOTH.into_iter().filter_map(|q| self.queues.cq(q));
        cqs.try_for_each(|cq| self.queues.verbs.arm_cq(cq))
    }
}

impl<V: Verbs> CompletionQueues<V> {
    fn is_unused(&self) -> bool {
        self.peers() == 0 && self.ledger.shares == 0
    }
}

impl<V: Verbs> Index<CqPairId> for CqPairs<V> {
    type Output = CompletionQueues<V>;

    #[inline]
    fn index(&self, id: CqPairId) -> &Self::Output {
        &self.all[id.0 as usize].queues
    }
}

impl<V: Verbs> IndexMut<CqPairId> for CqPairs<V> {
    #[inline]
    fn index_mut(&mut self, id: CqPairId) -> &mut Self::Output {
        &mut self.all[id.0 as usize].queues
    }
}
