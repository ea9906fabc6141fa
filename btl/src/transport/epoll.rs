//! Many descriptors as one.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// Longer than this and `epoll_wait`'s milliseconds overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

/// A level-triggered epoll set. Its own descriptor is readable while any in the set is ready, so
/// it can serve as [`Module::descriptor`](super::Module::descriptor).
#[derive(Debug)]
pub struct Epoll(OwnedFd);

/// What an [`Epoll`] watches a descriptor for. Errors and hang-ups are always reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Only errors and hang-ups.
    None,
    /// Bytes to read, or a connection to accept.
    Read,
    /// Room to write, or the end of a `connect`.
    Write,
    /// Either.
    ReadWrite,
}

/// A descriptor that an [`Epoll`] found ready.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ready {
    /// The token that it was added with.
    pub token: u64,
    /// Whether it has room to write, if it is watched for that.
    pub is_writable: bool,
}

/// Room for the `N` results of one wait, so that waiting allocates nothing.
#[derive(Debug)]
pub struct ReadyList<const N: usize>([MaybeUninit<epoll::Event>; N]);

impl<const N: usize> Default for ReadyList<N> {
    #[inline]
    fn default() -> Self {
        Self([const { MaybeUninit::uninit() }; N])
    }
}

impl Epoll {
    /// An empty set, which is closed on `exec`.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Starts watching a descriptor.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        let token = EventData::new_u64(token);
        Ok(epoll::add(&self.0, fd, token, interest.flags())?)
    }

    /// Changes how a descriptor is watched. It fails only if that is not in the set.
    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        let token = EventData::new_u64(token);
        Ok(epoll::modify(&self.0, fd, token, interest.flags())?)
    }

    /// Stops watching a descriptor, if it is in the set. Closing it is not enough while a forked
    /// child holds a copy.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Up to `N` descriptors that are ready now. If there are more, successive calls take turns
    /// among them.
    #[inline]
    pub fn poll<'a, const N: usize>(
        &self,
        list: &'a mut ReadyList<N>,
    ) -> impl ExactSizeIterator<Item = Ready> + Clone + use<'a, N> {
        self.wait(list, Some(Duration::ZERO))
    }

    /// [`Epoll::poll`] that sleeps until a descriptor is ready. A signal ends the wait early, as
    /// does the passing of a day.
    #[inline]
    pub(crate) fn wait<'a, const N: usize>(
        &self,
        list: &'a mut ReadyList<N>,
        timeout: Option<Duration>,
    ) -> impl ExactSizeIterator<Item = Ready> + Clone + use<'a, N> {
        let timeout = timeout.map(timespec);
        let events = epoll::wait(&self.0, &mut list.0[..], timeout.as_ref());
        let events: &[_] = events.map_or(&[], |(events, _)| events);
        events.iter().map(|event| Ready {
            token: { event.data }.u64(),
            is_writable: { event.flags }.contains(EventFlags::OUT),
        })
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Self::None => EventFlags::empty(),
            Self::Read => EventFlags::IN,
            Self::Write => EventFlags::OUT,
            Self::ReadWrite => EventFlags::IN | EventFlags::OUT,
        }
    }
}

/// The duration for a system call, cut to the longest wait.
#[inline]
pub(crate) fn timespec(duration: Duration) -> Timespec {
    let duration = duration.min(LONGEST_WAIT);
    Timespec {
        tv_sec: duration.as_secs() as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}
