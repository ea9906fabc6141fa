//! Many descriptors as one.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use btl::transport::connect::ConnectError;
use rustix::event::{Timespec, epoll};

const BATCH: usize = 64;

pub(crate) struct Poller {
    epoll: OwnedFd,
    ready: Vec<u64>,
}

impl Poller {
    pub(crate) fn new() -> Result<Self, ConnectError> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|error| ConnectError::system("create an epoll descriptor", error))?;
        let ready = Vec::with_capacity(BATCH);
        Ok(Self { epoll, ready })
    }

    pub(crate) fn watch(&self, fd: BorrowedFd<'_>, key: u64) -> Result<(), ConnectError> {
        let key = epoll::EventData::new_u64(key);
        epoll::add(&self.epoll, fd, key, epoll::EventFlags::IN)
            .map_err(|error| ConnectError::system("watch a descriptor", error))
    }

    /// Closing a descriptor is not enough while a forked child has a copy.
    pub(crate) fn unwatch(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Records which descriptors are readable. Any that are missed stay readable for the next time.
    pub(crate) fn refresh(&mut self) {
        self.ready.clear();
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
        let at_once = Some(&Timespec::default());
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, at_once) {
            self.ready
                .extend(events.iter().map(|event| event.data.u64()));
        }
    }

    pub(crate) fn ready(&self) -> impl Iterator<Item = u64> {
        self.ready.iter().copied()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
