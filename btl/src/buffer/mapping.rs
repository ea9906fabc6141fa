//! Pages of their own, private or in a file that other processes can map.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::process::keep_files_free;

/// Address space that a new mapping must leave free. A mapping that fails has a fallback or an
/// error, whereas the heap allocation after one that only just fitted would abort the process.
const SPARE_BYTES: usize = 4 << 20;
/// Seven eighths of `vm.max_map_count`, for the same reason.
static MAX_MAPPINGS: LazyLock<usize> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    text.trim().parse().unwrap_or(65530) / 8 * 7
});
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// What other processes can do with a new mapping.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    Private,
    /// Before Linux 5.1 the kernel cannot refuse their writes, and the mapping is private.
    ReadOnly,
    Writable,
}

pub(super) struct Mapping {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    pub(super) is_writable: bool,
    file: Option<OwnedFd>,
}

impl Mapping {
    /// Zeroed pages. Unless they are private, `name` shows in `/proc/PID/maps`.
    pub(super) fn new(name: &str, len: usize, sharing: Sharing) -> io::Result<Self> {
        match sharing {
            Sharing::Private => Self::anonymous(len),
            Sharing::Writable => Self::sealed(name, len, SealFlags::empty()),
            Sharing::ReadOnly => match Self::sealed(name, len, SealFlags::FUTURE_WRITE) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => Self::anonymous(len),
                sealed => sealed,
            },
        }
    }

    fn anonymous(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), len.max(1), access, MapFlags::PRIVATE)
        };
        Self::mapped(start.map_err(map_error)?.cast(), len, None, true)
    }

    fn sealed(name: &str, len: usize, further_seals: SealFlags) -> io::Result<Self> {
        let size = len.max(1) as u64;
        // The kernel would raise `SIGXFSZ` along with this error.
        if (getrlimit(Resource::Fsize).current).is_some_and(|limit| size > limit) {
            return Err(Errno::FBIG.into());
        }
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        keep_files_free(&file);
        rustix::fs::ftruncate(&file, size)?;
        let start = map_file(file.as_fd(), len, true)?;
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | further_seals;
        let sealed = rustix::fs::fcntl_add_seals(&file, seals);
        // Make the `Mapping` first, so that the pages are unmapped if sealing has failed.
        let mapping = Self::mapped(start, len, Some(file), true)?;
        Ok(sealed.map(|()| mapping)?)
    }

    /// The first `len` bytes of another process's file.
    pub(super) fn of_file(file: BorrowedFd<'_>, len: usize, writable: bool) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || (rustix::fs::fstat(file)?.st_size as u64) < len.max(1) as u64 {
            let why = "the shared memory is too short, or is not sealed against shrinking";
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        Self::mapped(map_file(file, len, writable)?, len, None, writable)
    }

    fn mapped(
        start: *mut u8,
        len: usize,
        file: Option<OwnedFd>,
        is_writable: bool,
    ) -> io::Result<Self> {
        let mapping = Self {
            start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
            is_writable,
            file,
        };
        if MAPPINGS.fetch_add(1, Ordering::Relaxed) >= *MAX_MAPPINGS {
            return Err(Errno::NOMEM.into());
        }
        check_free_memory(SPARE_BYTES)?;
        Ok(mapping)
    }

    pub(super) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}

/// Fails with `ENOMEM` unless `ulimit -v` and `ulimit -d` leave the process `len` more bytes.
///
/// It reads the kernel's counts, since a trial allocation could starve another thread.
pub(crate) fn check_free_memory(len: usize) -> io::Result<()> {
    // Each limit with the field of `statm` that counts towards it.
    for (resource, field) in [(Resource::As, 0), (Resource::Data, 5)] {
        if let Some(limit) = getrlimit(resource).current
            && let Ok(counts) = std::fs::read_to_string("/proc/self/statm")
            && let Some(Ok(pages)) = counts.split(' ').nth(field).map(str::parse::<u64>)
            && pages * rustix::param::page_size() as u64 + len as u64 > limit
        {
            return Err(Errno::NOMEM.into());
        }
    }
    Ok(())
}

fn map_file(file: BorrowedFd<'_>, len: usize, writable: bool) -> io::Result<*mut u8> {
    let mut access = ProtFlags::READ;
    access.set(ProtFlags::WRITE, writable);
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe {
        rustix::mm::mmap(
            ptr::null_mut(),
            len.max(1),
            access,
            MapFlags::SHARED,
            file,
            0,
        )
    };
    Ok(start.map_err(map_error)?.cast())
}

/// From `mmap`, `EAGAIN` means the limit on locked memory.
fn map_error(errno: Errno) -> io::Error {
    match errno {
        Errno::AGAIN => io::Error::new(
            io::ErrorKind::OutOfMemory,
            "this process locks all its memory (mlockall) and has reached its limit on that \
             (RLIMIT_MEMLOCK); raise it with `ulimit -l`",
        ),
        errno => errno.into(),
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping made above, and its last user is gone.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len.max(1)) };
        MAPPINGS.fetch_sub(1, Ordering::Relaxed);
    }
}
