//! How a region that is dropped, on any thread, tells its node.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::transport::RegionId;

/// The regions that have been dropped and not yet revoked.
#[derive(Debug)]
pub(crate) struct Dropped {
    regions: Mutex<Vec<RegionId>>,
    /// Readable once there are some, so that a node that sleeps releases them too.
    descriptor: OwnedFd,
}

impl Dropped {
    pub(crate) fn new() -> rustix::io::Result<Self> {
        Ok(Self {
            regions: Mutex::default(),
            descriptor: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub(super) fn push(&self, region: RegionId) {
        let mut regions = self.regions.lock();
        if regions.is_empty() {
            // It fails only if the counter is full, and then the descriptor is readable anyway.
            let _ = rustix::io::write(&self.descriptor, &1u64.to_ne_bytes());
        }
        regions.push(region);
    }

    /// Makes the descriptor unreadable. [`Dropped::take`] must follow.
    pub(crate) fn clear_descriptor(&self) {
        let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
    }

    pub(crate) fn take(&self) -> Vec<RegionId> {
        std::mem::take(&mut self.regions.lock())
    }
}

impl AsFd for Dropped {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
