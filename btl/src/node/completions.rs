//! Waiting for particular operations, or for a word to change.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::wait::Deadline;
use super::{Event, Node};
use crate::protocol::Notice;
use crate::{Completion, Error, OpId, Region, Result};

/// How long a wait may see no event before it makes sure that its operations are in flight.
const DOUBT_AFTER: Duration = Duration::from_millis(100);

impl Node {
    /// Waits for one operation's completion. All other events go to `handler`.
    ///
    /// ```
    /// # fn f(node: &mut btl::Node, peer: btl::Peer, key: &btl::RegionKey) -> btl::Result<()> {
    /// let id = node.get(peer, key, 0, vec![0; 4096])?;
    /// let page = node.wait_for(id, None, |_| {})?.into_buffer()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`] or [`Error::Woken`], after which the operation goes on and can be waited
    /// for again; [`Error::NotInFlight`]. The operation's own error is in its completion.
    pub fn wait_for(
        &mut self,
        id: OpId,
        timeout: impl Into<Option<Duration>>,
        handler: impl FnMut(Event<'_>),
    ) -> Result<Completion> {
        let mut completions = self.wait_for_all(&[id], timeout, handler)?;
        completions.pop().ok_or(Error::NotInFlight)
    }

    /// [`Node::wait_for`] for several operations. The completions are in the order of `ids`.
    ///
    /// After an error, those that had come are kept for the next wait or handler.
    pub fn wait_for_all(
        &mut self,
        ids: &[OpId],
        timeout: impl Into<Option<Duration>>,
        mut handler: impl FnMut(Event<'_>),
    ) -> Result<Vec<Completion>> {
        let mut slots: BTreeMap<_, _> = ids.iter().map(|&id| (id, None)).collect();
        let outcome = self.fill(&mut slots, timeout.into(), &mut handler);
        let completions = ids.iter().filter_map(|id| slots.remove(id)?);
        match outcome {
            Ok(()) => Ok(completions.collect()),
            Err(error) => {
                (self.kept).extend(completions.filter_map(|it| Event::Completed(it).keep()));
                Err(error)
            }
        }
    }

    fn fill(
        &mut self,
        slots: &mut BTreeMap<OpId, Option<Completion>>,
        timeout: Option<Duration>,
        handler: &mut impl FnMut(Event<'_>),
    ) -> Result<()> {
        let (deadline, doubt) = (Deadline::after(timeout), Deadline::after(Some(DOUBT_AFTER)));
        let (mut missing, mut woken, mut doubt) = (slots.len(), false, Some(doubt));
        while missing > 0 {
            let limits = doubt.iter().chain([&deadline]).filter_map(Deadline::left);
            self.wait(limits.min(), |event| match event {
                Event::Completed(completion) if slots.contains_key(&completion.id) => {
                    slots.insert(completion.id, Some(completion));
                    missing -= 1;
                }
                Event::Woken => woken = true,
                event => handler(event),
            })?;
            if missing == 0 && woken {
                self.engine.notify(Notice::Woken);
            } else if woken {
                return Err(Error::Woken);
            } else if missing > 0 {
                let is_lost =
                    |(&id, slot): (_, &Option<_>)| slot.is_none() && !self.is_in_flight(id);
                if doubt.take_if(|it| it.check().is_err()).is_some() && slots.iter().any(is_lost) {
                    return Err(Error::NotInFlight);
                }
                deadline.check()?;
            }
        }
        Ok(())
    }

    fn is_in_flight(&self, id: OpId) -> bool {
        self.engine.is_in_flight(id) || self.services.as_ref().is_some_and(|it| it.is_calling(id))
    }

    /// Waits until the word at `offset` in one of this node's regions is not `old`, and returns it.
    /// Events go to `handler` meanwhile.
    ///
    /// A device, or a peer that has mapped the region, writes it without telling the node. So after
    /// `btl.spin_time` the call looks once a millisecond.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], [`Error::Woken`], and those of [`Region::load`].
    pub fn wait_for_change(
        &mut self,
        region: &Region,
        offset: usize,
        old: u64,
        timeout: impl Into<Option<Duration>>,
        mut handler: impl FnMut(Event<'_>),
    ) -> Result<u64> {
        let (deadline, woken) = (Deadline::after(timeout.into()), Cell::new(false));
        let is_over = |_: &mut Self| woken.get() || !region.load(offset).is_ok_and(|it| it == old);
        self.pace.expect_work();
        loop {
            let nap = (deadline.left().unwrap_or(Duration::MAX)).min(Region::LOOK_INTERVAL);
            self.wait_until(Some(nap), is_over, |event| match event {
                Event::Woken => woken.set(true),
                event => handler(event),
            })?;
            match region.load(offset)? {
                _ if woken.get() => return Err(Error::Woken),
                value if value != old => return Ok(value),
                _ => deadline.check()?,
            }
        }
    }
}
