//! The node's one descriptor: an epoll set of its transports' descriptors, a timer, the waker,
//! the signal of dropped regions and the sockets of services.

use std::io::Result;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Waker;
use crate::protocol::TransportId;
use crate::region::Dropped;
use crate::transport::{Epoll, EventFd, Interest, ReadyList, RegionId, timespec};

const TIMER: u64 = u64::MAX;
const WAKER: u64 = u64::MAX - 1;
const REGIONS: u64 = u64::MAX - 2;
const SERVICES: u64 = u64::MAX - 3;

pub(super) struct Poller {
    epoll: Epoll,
    timer: OwnedFd,
    timer_set_for: Option<Instant>,
    /// Made when the program first asks for it.
    pub(super) waker: Option<Waker>,
    /// Made with the first region.
    dropped: Option<Arc<Dropped>>,
}

impl Poller {
    pub(super) fn new<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        let epoll = Epoll::new()?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll.add(&timer, TIMER, Interest::Read)?;
        for (id, descriptor) in descriptors.enumerate() {
            epoll.add(descriptor, id as u64, Interest::Read)?;
        }
        Ok(Self {
            epoll,
            timer,
            timer_set_for: None,
            waker: None,
            dropped: None,
        })
    }

    fn watch(&self, descriptor: impl AsFd, token: u64) -> Result<()> {
        self.epoll.add(descriptor, token, Interest::Read)
    }

    pub(super) fn watch_waker(&self, descriptor: &EventFd) -> Result<()> {
        self.watch(descriptor, WAKER)
    }

    pub(super) fn watch_services(&self, descriptor: impl AsFd) -> Result<()> {
        self.watch(descriptor, SERVICES)
    }

    /// Where a new region says that it has been dropped.
    pub(super) fn watch_regions(&mut self) -> Result<Weak<Dropped>> {
        if self.dropped.is_none() {
            let dropped = Dropped::new()?;
            self.watch(&dropped, REGIONS)?;
            self.dropped = Some(Arc::new(dropped));
        }
        Ok(self
            .dropped
            .as_ref()
            .map(Arc::downgrade)
            .unwrap_or_default())
    }

    pub(super) fn dropped_regions(&self) -> Vec<RegionId> {
        self.dropped
            .as_deref()
            .map(Dropped::take)
            .unwrap_or_default()
    }

    /// Waits, and names each transport whose descriptor is readable. A signal ends the wait early.
    /// It answers whether a service's socket is ready.
    pub(super) fn wait(
        &mut self,
        timeout: Option<Duration>,
        mut readable: impl FnMut(TransportId),
    ) -> bool {
        let mut has_services = false;
        for ready in self.epoll.wait(&mut ReadyList::<16>::default(), timeout) {
            match ready.token {
                TIMER => self.set_timer(None, Instant::now()),
                WAKER => self.waker.iter().for_each(Waker::clear_descriptor),
                REGIONS => self.dropped.iter().for_each(|it| it.clear_descriptor()),
                SERVICES => has_services = true,
                id => readable(TransportId(id as usize)),
            }
        }
        has_services
    }

    /// Makes the descriptor readable at `deadline`, for a caller who does the sleeping.
    pub(super) fn set_timer(&mut self, deadline: Option<Instant>, now: Instant) {
        if std::mem::replace(&mut self.timer_set_for, deadline) != deadline {
            // A value of zero stops the timer, and any setting clears an expiry.
            let delay = |at: Instant| (at - now).max(Duration::from_nanos(1));
            let value = deadline.map_or(Duration::ZERO, delay);
            let setting = Itimerspec {
                it_interval: timespec(Duration::ZERO),
                it_value: timespec(value),
            };
            // It fails only for a bad descriptor or a malformed time.
            let _ =
                rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
