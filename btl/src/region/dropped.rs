//! How a region that is dropped, on any thread, tells its node.

use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;

use crate::transport::{EventFd, RegionId};

/// The regions that have been dropped and not yet revoked.
#[derive(Debug)]
pub(crate) struct Dropped {
    regions: Mutex<Vec<RegionId>>,
    /// Readable once there are some, so that a node that sleeps releases them too.
    descriptor: EventFd,
}

impl Dropped {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self {
            regions: Mutex::default(),
            descriptor: EventFd::new()?,
        })
    }

    pub(super) fn push(&self, region: RegionId) {
        let mut regions = self.regions.lock();
        if regions.is_empty() {
            self.descriptor.set();
        }
        regions.push(region);
    }

    /// Makes the descriptor unreadable. [`Dropped::take`] must follow.
    pub(crate) fn clear_descriptor(&self) {
        self.descriptor.clear();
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
