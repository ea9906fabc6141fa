//! The node's one descriptor: an epoll set of its transports' descriptors, a timer, the waker,
//! the signal of dropped regions and the sockets of services.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Result;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::Waker;
use crate::protocol::TransportId;
use crate::region::Dropped;
use crate::transport::RegionId;

const TIMER: u64 = u64::MAX;
const WAKER: u64 = u64::MAX - 1;
const REGIONS: u64 = u64::MAX - 2;
const SERVICES: u64 = u64::MAX - 3;

/// Longer than this and `epoll_wait`'s milliseconds overflow.
const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

pub(super) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    timer_set_for: Option<Instant>,
    /// Made when the program first asks for it.
    pub(super) waker: Option<Waker>,
    /// Made with the first region.
    dropped: Option<Arc<Dropped>>,
}

impl Poller {
    pub(super) fn new<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        for (id, descriptor) in descriptors.enumerate() {
            epoll::add(
                &epoll,
                descriptor,
                EventData::new_u64(id as u64),
                EventFlags::IN,
            )?;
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
        let token = EventData::new_u64(token);
        epoll::add(&self.epoll, descriptor, token, EventFlags::IN)
    }

    pub(super) fn watch_waker(&self, descriptor: &OwnedFd) -> Result<()> {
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
        let mut events = [MaybeUninit::uninit(); 16];
        let timeout = timeout.map(timespec);
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else {
            return false;
        };
        let mut has_services = false;
        for event in events {
            match event.data.u64() {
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

fn timespec(duration: Duration) -> Timespec {
    let duration = duration.min(LONGEST_SLEEP);
    Timespec {
        tv_sec: duration.as_secs() as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}
