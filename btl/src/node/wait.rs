//! Waiting: spin while an answer is likely to come soon, then sleep.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use super::Node;
use super::progress::counting;
use crate::protocol::POOL_PATIENCE;
use crate::{Event, Result};

/// How long to poll between two readings of the clock, where that is cheap to read.
const BURST: Duration = Duration::from_micros(2);

/// For how many bursts to poll before offering the core to other processes.
const SELFISH: u32 = 10;

/// How often to ask a transport whether it has drained, which it need not signal.
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

/// What earlier waits have shown about how to wait.
pub(super) struct Pace {
    /// [`BURST`], or more on a host where reading the clock takes a system call.
    burst: Duration,
    /// The polls in one burst; their cost ranges from nanoseconds to microseconds.
    polls: u32,
    /// What `sched_yield` costs when nobody takes the core.
    lone_yield: Duration,
    /// Until then, others are taken to want the core.
    crowded_until: Option<Instant>,
    /// Whether the last wait slept to its end with nothing happening.
    dormant: bool,
}

impl Default for Pace {
    fn default() -> Self {
        let reading = (0..8).map(|_| Instant::now().elapsed()).min();
        Self {
            burst: BURST.max(reading.unwrap_or_default() * 32),
            polls: 16,
            lone_yield: Duration::from_micros(50),
            crowded_until: None,
            dormant: false,
        }
    }
}

impl Pace {
    fn note_burst(&mut self, took: Duration) {
        if took < self.burst / 2 {
            self.polls = (self.polls * 2).min(1024);
        } else if took > self.burst * 2 {
            self.polls = (self.polls / 2).max(1);
        }
    }

    /// Offers the core to others, and returns the time afterwards.
    fn offer_core(&mut self, before: Instant) -> Instant {
        std::thread::yield_now();
        let after = Instant::now();
        let took = after - before;
        self.lone_yield = self.lone_yield.min(took);
        if took > self.lone_yield * 4 + Duration::from_micros(3) {
            // A yield can cost a whole time slice, where a sleeper gets the core back when woken.
            // Sleeping instead for a multiple of that keeps the cost of finding out small.
            self.crowded_until = Some(after + (took * 8).min(Duration::from_millis(100)));
        }
        after
    }

    fn is_crowded(&self, now: Instant) -> bool {
        self.crowded_until.is_some_and(|until| now < until)
    }
}

impl Node {
    /// Like [`Node::progress`], but waits until there is an event or `timeout` has passed.
    ///
    /// It returns the number of events, which is 0 only after the timeout; `None` waits for ever.
    /// It polls for up to `btl.spin_time`, less if other processes want the core, and then sleeps.
    pub fn wait(
        &mut self,
        timeout: impl Into<Option<Duration>>,
        handler: impl FnMut(Event<'_>),
    ) -> Result<usize> {
        let events = Cell::new(0);
        let handler = &mut counting(&events, handler);
        let timeout = timeout.into();
        self.enter_handler()?;
        self.round(handler);
        if events.get() == 0 && timeout != Some(Duration::ZERO) {
            self.burst(&events, handler);
            if events.get() == 0 {
                self.spin_and_sleep(timeout, &events, handler);
            }
        }
        self.pace.dormant &= events.get() == 0;
        self.in_handler = false;
        Ok(events.get())
    }

    #[inline]
    fn burst(&mut self, events: &Cell<usize>, handler: &mut impl FnMut(Event<'_>)) {
        for _ in 0..self.pace.polls {
            self.poll(handler);
            if events.get() > 0 {
                return;
            }
        }
    }

    fn spin_and_sleep(
        &mut self,
        timeout: Option<Duration>,
        events: &Cell<usize>,
        handler: &mut impl FnMut(Event<'_>),
    ) {
        let mut now = Instant::now();
        let end = timeout.and_then(|timeout| now.checked_add(timeout));
        let mut last_moved = now;
        while events.get() == 0 && end.is_none_or(|end| now < end) {
            if self.engine.shared.moved {
                (last_moved, self.pace.dormant) = (now, false);
            }
            let idle = now - last_moved;
            let sleep = self.pace.dormant
                || idle >= self.engine.shared.config.spin_time
                || (idle >= self.pace.burst && self.pace.is_crowded(now));
            if !sleep && idle >= self.pace.burst * SELFISH {
                now = self.pace.offer_core(now);
            }
            self.round(handler);
            if events.get() > 0 {
                return;
            }
            if sleep && let Some(delay) = self.prepare_to_sleep() {
                let left = end.map(|end| end.saturating_duration_since(Instant::now()));
                self.look(left.into_iter().chain(delay).min(), handler);
                self.poll(handler);
                self.pace.dormant = true;
                now = Instant::now();
            } else {
                self.burst(events, handler);
                let before = std::mem::replace(&mut now, Instant::now());
                if events.get() == 0 && !self.engine.shared.moved {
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
        let Some(delay) = self.prepare_to_sleep() else {
            return false;
        };
        self.poller.set_timer(delay);
        self.look_now = true;
        true
    }

    /// `None` if there is work; else how long the node may sleep if no descriptor wakes it.
    fn prepare_to_sleep(&mut self) -> Option<Option<Duration>> {
        self.end_batch();
        self.batch.note_progress();
        self.engine.revoke_dropped();
        self.pump_listed();
        let shared = &self.engine.shared;
        let has_notes = !shared.ready.is_empty() || !shared.chores.is_empty();
        if shared.moved || has_notes {
            return None;
        }
        if !self.transports.iter_mut().all(|t| !t.due && t.module.arm()) {
            return None;
        }
        let now = self.engine.shared.clock.now();
        let deadlines = self.transports.iter().filter_map(|t| t.module.deadline());
        let delays = deadlines.map(|deadline| deadline.saturating_duration_since(now));
        let draining = (!self.leaving.is_empty()).then_some(DRAIN_INTERVAL);
        let stalled = self.waits_for_pool.then_some(POOL_PATIENCE / 4);
        Some(delays.chain(draining).chain(stalled).min())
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
