//! The memory behind the pieces of a buffer, and what transports have set up for it.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::mapping::Mapping;
use super::{Buffer, Owner};
use crate::process::Process;

/// The whole of a registered buffer, however it has been split. A transport prepares it once.
pub struct Allocation {
    start: NonNull<u8>,
    len: usize,
    is_writable: bool,
    /// `Some` if it is registered.
    id: Option<u64>,
    process: Process,
    releases: Mutex<Vec<Release>>,
    backing: Backing,
}

struct Release {
    state: Weak<dyn Send + Sync>,
    run: Box<dyn FnOnce() + Send>,
}

pub(super) enum Backing {
    /// The bytes are reached only through `start` while it is here.
    Heap(Vec<u8>),
    Mapping(Mapping),
    Foreign {
        _owner: Box<dyn Send>,
    },
    /// It stands for whatever a [`Loan`] has lent.
    Loan,
}

// SAFETY: `start` points into what the backing keeps, which belongs to no thread.
unsafe impl Send for Allocation {}
// SAFETY: as above, and a foreign owner, which need not be `Sync`, is only ever dropped.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub(super) fn new(start: NonNull<u8>, len: usize, is_writable: bool, backing: Backing) -> Self {
        Self {
            start,
            len,
            is_writable,
            id: None,
            process: Process::current(),
            releases: Mutex::default(),
            backing,
        }
    }

    pub(super) fn of_vec(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Self::new(start, bytes.len(), true, Backing::Heap(bytes))
    }

    pub(super) fn of_mapping(mapping: Mapping) -> Self {
        let (start, len, is_writable) = (mapping.start, mapping.len, mapping.is_writable);
        Self::new(start, len, is_writable, Backing::Mapping(mapping))
    }

    pub(super) fn registered(mut self) -> Self {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        self.id = Some(ISSUED.fetch_add(1, Ordering::Relaxed));
        self
    }

    pub(super) fn into_buffer(self) -> Buffer {
        let (start, len, is_writable) = (self.start, self.len, self.is_writable);
        let owner = Owner::Part {
            allocation: Arc::new(self),
            capacity: len,
            is_writable,
        };
        Buffer::new(start, len, owner)
    }

    /// A number that no other allocation of this process has, or ever will.
    pub fn id(&self) -> u64 {
        self.id.unwrap_or(u64::MAX)
    }

    /// All its bytes. They are allocated for as long as it lives, and other pieces may be in use.
    pub fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    /// Whether its pages may be written.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Whether it starts on a page boundary and shares no page with other data.
    pub fn has_own_pages(&self) -> bool {
        matches!(self.backing, Backing::Mapping(_))
    }

    /// The file through which another process can map it, unless it is private.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        match &self.backing {
            Backing::Mapping(mapping) => mapping.file(),
            _ => None,
        }
    }

    /// Has `release` called before the memory is freed, on the thread that drops the last piece. It
    /// is not called if `state` is gone by then, nor in a forked child.
    pub fn on_release<T: Send + Sync + 'static>(
        &self,
        state: &Arc<T>,
        release: impl FnOnce(&T) + Send + 'static,
    ) {
        let mut releases = self.releases.lock();
        // Prune the list before it grows, since a buffer may outlive any number of connections.
        if releases.len() == releases.capacity() {
            releases.retain(|release| release.state.strong_count() > 0);
        }
        let state = Arc::downgrade(state);
        releases.push(Release {
            state: state.clone(),
            run: Box::new(move || {
                if let Some(state) = state.upgrade() {
                    release(&state);
                }
            }),
        });
    }

    pub(super) fn is_registered(&self) -> bool {
        self.id.is_some()
    }

    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.backing, Backing::Foreign { .. })
    }

    pub(super) fn is_loan(&self) -> bool {
        matches!(self.backing, Backing::Loan)
    }

    /// Whether this process is a forked child, whose writes would reach its parent.
    #[inline]
    pub(super) fn is_parents(&self) -> bool {
        !self.process.is_current() && self.file().is_some()
    }

    /// Takes out the vector, if there is one and it begins at `start`.
    pub(super) fn take_vec(&mut self, start: NonNull<u8>) -> Option<Vec<u8>> {
        match &mut self.backing {
            Backing::Heap(bytes) if start == self.start => Some(std::mem::take(bytes)),
            _ => None,
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.releases
                .get_mut()
                .drain(..)
                .for_each(|release| (release.run)());
        }
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes)", self.len)
    }
}

/// Makes buffers of borrowed memory, and knows when the last of them is gone.
pub(crate) struct Loan(Arc<Allocation>);

impl Loan {
    pub(crate) fn new() -> Self {
        let nothing = Allocation::new(NonNull::dangling(), 0, false, Backing::Loan);
        Self(Arc::new(nothing))
    }

    /// # Safety
    ///
    /// `bytes` must stay borrowed, mutably if `is_writable`, until [`Loan::is_returned`].
    pub(crate) unsafe fn lend(&self, bytes: NonNull<[u8]>, is_writable: bool) -> Buffer {
        let owner = Owner::Part {
            allocation: Arc::clone(&self.0),
            capacity: bytes.len(),
            is_writable,
        };
        Buffer::new(bytes.cast(), bytes.len(), owner)
    }

    /// Whether every buffer that it has made has been dropped.
    pub(crate) fn is_returned(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some()
    }
}
