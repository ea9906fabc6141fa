//! The time that a node and its transports go by.

#[cfg(any(test, feature = "testing"))]
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A source of time: the system's, or in tests one that moves only when told to.
#[derive(Clone, Debug, Default)]
pub struct Clock {
    #[cfg(any(test, feature = "testing"))]
    manual: Option<Arc<parking_lot::Mutex<Instant>>>,
    _private: (),
}

impl Clock {
    /// The present moment.
    #[inline]
    pub fn now(&self) -> Instant {
        #[cfg(any(test, feature = "testing"))]
        if let Some(now) = &self.manual {
            return *now.lock();
        }
        Instant::now()
    }

    #[inline]
    pub(crate) fn is_manual(&self) -> bool {
        #[cfg(any(test, feature = "testing"))]
        return self.manual.is_some();
        #[cfg(not(any(test, feature = "testing")))]
        false
    }
}

#[cfg(any(test, feature = "testing"))]
impl Clock {
    /// A clock that stands still between calls of [`Clock::advance`]; its clones move with it.
    ///
    /// A node on such a clock services every transport in every `progress`, so that a run does
    /// not depend on real time. Drive it with the calls that do not block.
    pub fn manual() -> Self {
        Self {
            manual: Some(Arc::new(parking_lot::Mutex::new(Instant::now()))),
            _private: (),
        }
    }

    /// Moves a manual clock forward. The system's clock is not affected.
    pub fn advance(&self, by: Duration) {
        if let Some(now) = &self.manual {
            *now.lock() += by;
        }
    }
}

/// The kernel's tick count: it changes every few milliseconds and costs a few cycles to read.
///
/// The default stands for never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

impl Tick {
    #[inline]
    pub(crate) fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
        Self((time.tv_sec as u64) << 32 | time.tv_nsec as u64)
    }

    pub(crate) fn since(self, earlier: Self) -> Option<Duration> {
        let uptime = |tick: Self| Duration::new(tick.0 >> 32, tick.0 as u32);
        (earlier != Self::default()).then(|| uptime(self).saturating_sub(uptime(earlier)))
    }
}
