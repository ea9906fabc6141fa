//! Waiting: spin while an answer is likely to come soon, then sleep.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use super::event::Handler;
use super::progress::{counting, passive};
use super::{Node, Operations, Waker};
use crate::process::CoreContention;
use crate::{Error, Event, Peer, Result};

/// How often to ask a transport whether it has drained, which it need not signal.
pub(super) const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

/// When a wait of several steps times out.
pub(super) struct Deadline(Option<(Instant, Duration)>);

impl Deadline {
    pub(super) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.map(|timeout| (Instant::now(), timeout)))
    }

    pub(super) fn left(&self) -> Option<Duration> {
        self.0
            .map(|(start, timeout)| timeout.saturating_sub(start.elapsed()))
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            Some((start, timeout)) if start.elapsed() >= timeout => {
                Err(Error::TimedOut { timeout })
            }
            _ => Ok(()),
        }
    }
}

/// What earlier waits have shown about how to wait.
pub(super) struct Pace {
    /// The polls in one burst; their cost ranges from nanoseconds to microseconds.
    polls: u32,
    contention: CoreContention,
    /// Whether the last wait slept to its end with nothing happening.
    dormant: bool,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            polls: 16,
            contention: CoreContention::default(),
            dormant: false,
        }
    }
}

impl Pace {
    fn note_burst(&mut self, took: Duration) {
        let burst = self.contention.burst();
        if took < burst / 2 {
            self.polls = (self.polls * 2).min(1024);
        } else if took > burst * 2 {
            self.polls = (self.polls / 2).max(1);
        }
    }

    /// Has the next wait spin before it sleeps, however the last one ended.
    pub(super) fn expect_work(&mut self) {
        self.dormant = false;
    }
}

impl Node {
    /// Like [`Node::progress`], but waits until there is an event or `timeout` has passed.
    ///
    /// It returns the number of events, which is 0 only after the timeout; `None` waits for ever.
    /// A signal does not end it, unless its handler calls a [`Waker`].
    /// It polls for up to `btl.spin_time`, less if other processes want the core, and then sleeps.
    pub fn wait(
        &mut self,
        timeout: impl Into<Option<Duration>>,
        handler: impl FnMut(Event<'_>),
    ) -> Result<usize> {
        self.drive(timeout, passive(handler))
    }

    /// [`Node::wait`] with a handler that can act on any event: send, put, get or start an atomic.
    /// With a timeout of zero it is [`Node::progress`].
    ///
    /// ```
    /// # use btl::{Event, Node, Peer, Tag};
    /// // Passes on each page that a get has fetched.
    /// fn relay(node: &mut Node, next: Peer) -> btl::Result<()> {
    ///     let mut outcome = Ok(());
    ///     node.drive(None, |node, event| match event {
    ///         Event::Completed(get) if get.context == 1 && get.result.is_ok() => {
    ///             outcome = node.send_owned(next, Tag::new(1), get.buffer).map(drop);
    ///         }
    ///         _ => {}
    ///     })?;
    ///     Ok(outcome?)
    /// }
    /// ```
    #[inline]
    pub fn drive(
        &mut self,
        timeout: impl Into<Option<Duration>>,
        handler: impl FnMut(&mut Operations<'_>, Event<'_>),
    ) -> Result<usize> {
        let events = Cell::new(0);
        let handler = &mut counting(&events, self.engine.process(), handler);
        let timeout = timeout.into();
        self.mode.enter_handler()?;
        self.pass(handler);
        if events.get() == 0 && timeout != Some(Duration::ZERO) {
            let has_event = |_: &mut Self| events.get() > 0;
            if !self.burst(has_event, handler) {
                self.spin_and_sleep(timeout, has_event, handler);
            }
        }
        self.pace.dormant &= events.get() == 0;
        self.mode.leave_handler();
        Ok(events.get())
    }

    /// Waits until all that was accepted for `peer` has left this process, so that it arrives
    /// while the caller computes. Events go to `handler` meanwhile, as in [`Node::wait`].
    ///
    /// It answers `false` if `timeout` passed or a [`Waker`] woke it first. A message that the
    /// receiver fetches has left once it has been fetched.
    ///
    /// # Errors
    ///
    /// Why the peer is gone, or [`Error::Poisoned`](crate::Error::Poisoned).
    pub fn wait_sent(
        &mut self,
        peer: Peer,
        timeout: impl Into<Option<Duration>>,
        mut handler: impl FnMut(Event<'_>),
    ) -> Result<bool> {
        let woken = Cell::new(false);
        self.engine.check(peer)?;
        let is_over = |node: &mut Self| woken.get() || node.has_sent_all(peer).unwrap_or(true);
        self.wait_until(timeout.into(), is_over, |event| {
            woken.set(woken.get() || matches!(event, Event::Woken));
            handler(event);
        })?;
        self.has_sent_all(peer)
    }

    /// Drives the node until `is_over` or the timeout, however many events there are.
    pub(super) fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        is_over: impl Fn(&mut Self) -> bool + Copy,
        handler: impl FnMut(Event<'_>),
    ) -> Result<()> {
        let events = Cell::new(0);
        let handler = &mut counting(&events, self.engine.process(), passive(handler));
        self.mode.enter_handler()?;
        self.pass(handler);
        if !is_over(self) {
            self.spin_and_sleep(timeout, is_over, handler);
        }
        self.mode.leave_handler();
        Ok(())
    }

    /// Polls for a moment unless others are waiting for the core, and answers whether the wait is over.
    #[inline]
    fn burst(&mut self, is_over: impl Fn(&mut Self) -> bool, handler: &mut impl Handler) -> bool {
        if self.pace.contention.takes_turns() {
            return false;
        }
        for _ in 0..self.pace.polls {
            self.poll(handler);
            if is_over(self) {
                return true;
            }
        }
        false
    }

    fn spin_and_sleep(
        &mut self,
        timeout: Option<Duration>,
        is_over: impl Fn(&mut Self) -> bool + Copy,
        handler: &mut impl Handler,
    ) {
        let mut now = Instant::now();
        let end = timeout.and_then(|timeout| now.checked_add(timeout));
        let mut last_moved = now;
        while end.is_none_or(|end| now < end) {
            if self.engine.has_moved() {
                (last_moved, self.pace.dormant) = (now, false);
            }
            let idle = now - last_moved;
            let spin_time = self.engine.config().spin_time;
            let sleep =
                self.pace.dormant || !self.pace.contention.allows_spinning(idle, spin_time, now);
            if !sleep && !self.engine.has_moved() && self.pace.contention.should_yield(idle) {
                now = self.pace.contention.offer_core(now);
            }
            self.service_now |= self.poller.waker.as_ref().is_some_and(Waker::is_due);
            self.pass(handler);
            if is_over(self) {
                return;
            }
            if sleep && let Some(deadline) = self.prepare_to_sleep() {
                let delay = deadline.map(|at| at.saturating_duration_since(self.clock.now()));
                let left = end.map(|end| end.saturating_duration_since(Instant::now()));
                self.service(left.into_iter().chain(delay).min(), handler);
                self.poll(handler);
                self.pace.dormant = true;
                if is_over(self) {
                    return;
                }
                now = Instant::now();
            } else if self.burst(is_over, handler) {
                return;
            } else {
                let before = std::mem::replace(&mut now, Instant::now());
                if !self.engine.has_moved() && !self.pace.contention.takes_turns() {
                    self.pace.note_burst(now - before);
                }
            }
        }
    }

    /// Prepares for a sleep on the node's descriptor ([`AsFd`]) in the caller's own event loop.
    ///
    /// If it answers `true`, the descriptor will become readable when `progress` has work. If it
    /// answers `false` there is work already. Any call that sends or changes something undoes it.
    ///
    /// ```no_run
    /// # fn wait_until_readable(_: std::os::fd::BorrowedFd<'_>) {}
    /// # fn f(mut node: btl::Node) -> btl::Result<()> {
    /// # use std::os::fd::AsFd;
    /// loop {
    ///     node.progress(|event| println!("{event:?}"))?;
    ///     if node.arm() {
    ///         wait_until_readable(node.as_fd());
    ///     }
    /// }
    /// # }
    /// ```
    #[must_use]
    pub fn arm(&mut self) -> bool {
        let is_armed = self.arm_for_another(None);
        self.service_now |= is_armed;
        is_armed
    }

    /// [`Node::arm`] for a sleeper who will call [`Node::note_sleep`] when it wakes. The
    /// descriptor becomes readable by `latest` too.
    pub(crate) fn arm_for_another(&mut self, latest: Option<Instant>) -> bool {
        let prepared = self
            .mode
            .check()
            .ok()
            .and_then(|()| self.prepare_to_sleep());
        prepared.is_some_and(|deadline| {
            let deadline = deadline.into_iter().chain(latest).min();
            self.poller.set_timer(deadline, self.clock.now());
            true
        })
    }

    /// Has the next `progress` look at the descriptors.
    pub(crate) fn note_sleep(&mut self) {
        self.service_now = true;
    }

    /// `None` if there is work; else until when the node may sleep if no descriptor wakes it.
    fn prepare_to_sleep(&mut self) -> Option<Option<Instant>> {
        self.end_batch();
        self.pump_listed();
        self.flush_all();
        if self.engine.has_moved() || self.has_older_events() {
            return None;
        }
        if !self.transports.iter_mut().all(|t| !t.due && t.module.arm()) {
            return None;
        }
        let now = self.clock.now();
        let stall_check = self.next_stall_check(now);
        let deadlines = self.transports.iter().filter_map(|t| t.module.deadline());
        let deadlines = deadlines
            .chain(self.unanswered.deadline())
            .chain(self.engine.revocation_deadline())
            .chain(self.services.as_ref().and_then(|it| it.deadline()))
            .chain(stall_check);
        let mut listed = (0..self.engine.listed_count()).filter_map(|at| self.engine.listed(at));
        let leaving = listed.any(|peer| self.engine.is_leaving(peer));
        Some(
            deadlines
                .chain(leaving.then_some(now + DRAIN_INTERVAL))
                .min(),
        )
    }
}

/// Readable when the node has work, once [`Node::arm`] has answered `true`.
impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl AsRawFd for Node {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
