//! Memory that peers and devices may write at any time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
use std::sync::{Arc, LazyLock};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::connect::keep_files_free;
use crate::Buffer;

/// Address space that a new mapping must leave free. A mapping that fails has a fallback or an
/// error, whereas the heap allocation after one that only just fitted would abort the process.
const SPARE_BYTES: usize = 4 << 20;
/// Seven eighths of `vm.max_map_count`, for the same reason.
static MAX_MAPPINGS: LazyLock<usize> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    text.trim().parse().unwrap_or(65530) / 8 * 7
});
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A stretch of memory that others may write at any time, and that is therefore never lent as a
/// slice. Clones share it, and it stays at its address until the last one is dropped.
#[derive(Clone, Debug)]
pub struct Memory(Arc<Stretch>);

#[derive(Debug)]
struct Stretch {
    start: NonNull<u8>,
    len: usize,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    /// Owns the bytes, which are reached only through `start` for as long as it is here.
    Heap(Vec<u8>),
    Mapping {
        file: Option<OwnedFd>,
        writable: bool,
    },
}

// SAFETY: the bytes belong to no thread, and no reference to them is made but to atomics.
unsafe impl Send for Stretch {}
// SAFETY: as above.
unsafe impl Sync for Stretch {}

impl Memory {
    /// Zeroed pages of their own, which only this process and its devices can reach.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::anonymous(len, true)
    }

    /// Like [`Memory::private`], for an owner that lends parts as slices. So that no safe call
    /// can change those, this handle counts as read-only.
    pub(crate) fn for_lending(len: usize) -> io::Result<Self> {
        Self::anonymous(len, false)
    }

    fn anonymous(len: usize, writable: bool) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), len.max(1), access, MapFlags::PRIVATE)
        };
        Self::mapped(start.map_err(map_error)?.cast(), len, None, writable)
    }

    /// Zeroed pages of their own, which another process can map through [`Memory::file`].
    ///
    /// The file has no name in any file system, so nothing is left behind however the job ends.
    /// `name` shows in `/proc/PID/maps`.
    pub fn shareable(name: &str, len: usize) -> io::Result<Self> {
        Self::sealed(name, len, SealFlags::empty())
    }

    /// Like [`Memory::shareable`], but the kernel lets only this mapping write to it. Before Linux
    /// 5.1 it cannot, and the memory is private.
    pub(crate) fn shareable_read_only(name: &str, len: usize) -> io::Result<Self> {
        match Self::sealed(name, len, SealFlags::FUTURE_WRITE) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Self::private(len),
            sealed => sealed,
        }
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
        // The mapping needs an owner even if sealing has failed.
        let memory = Self::mapped(start, len, Some(file), true)?;
        Ok(sealed.map(|()| memory)?)
    }

    /// Maps the first `len` bytes of another process's [`Memory::file`].
    ///
    /// It refuses a file that is shorter or could shrink, since touching that raises `SIGBUS`.
    pub fn map(file: BorrowedFd<'_>, len: usize, writable: bool) -> io::Result<Self> {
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
        writable: bool,
    ) -> io::Result<Self> {
        let start = NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?;
        let backing = Backing::Mapping { file, writable };
        let stretch = Stretch {
            start,
            len,
            backing,
        };
        if MAPPINGS.fetch_add(1, Ordering::Relaxed) >= *MAX_MAPPINGS {
            return Err(Errno::NOMEM.into());
        }
        check_free_memory(SPARE_BYTES)?;
        Ok(Self(Arc::new(stretch)))
    }

    pub(crate) fn from_vec(mut bytes: Vec<u8>) -> Self {
        Self(Arc::new(Stretch {
            start: NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling()),
            len: bytes.len(),
            backing: Backing::Heap(bytes),
        }))
    }

    /// What the completion of a revocation hands back.
    pub(crate) fn into_buffer(mut self) -> Buffer {
        let is_mapping = self.has_own_pages();
        match Arc::get_mut(&mut self.0).map(|stretch| &mut stretch.backing) {
            Some(Backing::Heap(bytes)) => Buffer::Vec(std::mem::take(bytes)),
            _ if is_mapping => Buffer::None,
            _ => Buffer::Withheld,
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The first byte. It is valid for [`Memory::len`] bytes while any clone lives.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    /// Whether it starts on a page boundary and shares no page with other data.
    pub fn has_own_pages(&self) -> bool {
        matches!(self.0.backing, Backing::Mapping { .. })
    }

    /// The file behind memory from [`Memory::shareable`].
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        match &self.0.backing {
            Backing::Mapping { file, .. } => file.as_ref().map(AsFd::as_fd),
            Backing::Heap(_) => None,
        }
    }

    fn is_writable(&self) -> bool {
        !matches!(
            self.0.backing,
            Backing::Mapping {
                writable: false,
                ..
            }
        )
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.len()).then(|| self.as_ptr().wrapping_add(offset))
    }

    /// Copies bytes out. `None` if they are not all inside.
    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) -> Option<()> {
        let from = self.at(offset, into.len())?;
        fence(Ordering::Acquire);
        // SAFETY: `at` checked the range, and `into` is a reference, which this memory never is.
        unsafe { racy_copy(from, into.as_mut_ptr(), into.len()) };
        Some(())
    }

    /// Copies bytes in. `None` if they are not all inside, or the mapping is read-only.
    pub(crate) fn write(&self, offset: usize, from: &[u8]) -> Option<()> {
        let into = self.at(offset, from.len()).filter(|_| self.is_writable())?;
        // SAFETY: the range is inside and writable, and no reference covers it.
        unsafe { racy_copy(from.as_ptr(), into, from.len()) };
        fence(Ordering::Release);
        Some(())
    }

    /// The word at `offset`. `None` unless it is inside, aligned and writable.
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        let word = self.at(offset, 8)?.cast::<u64>();
        let usable = word.cast::<AtomicU64>().is_aligned() && self.is_writable();
        // SAFETY: just checked, and the memory lives as long as `self` is borrowed.
        usable.then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}

/// Copies bytes that another thread, process or device may be writing.
///
/// Rust has no byte-wise atomic copy. A call that the compiler cannot see through is one as far
/// as it can tell: it may assume nothing of the bytes, and the processor gives old or new ones.
///
/// # Safety
///
/// `from` must be valid for reading `len` bytes, and `into` for writing them.
unsafe fn racy_copy(from: *const u8, into: *mut u8, len: usize) {
    let opaque = std::hint::black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
    // SAFETY: the caller vouches for both ranges.
    unsafe { opaque(into.cast(), from.cast(), len) };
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

/// `EAGAIN` from `mmap` has a meaning of its own.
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

impl Drop for Stretch {
    fn drop(&mut self) {
        if let Backing::Mapping { .. } = self.backing {
            // SAFETY: this is the whole of a mapping made above, and its last user is gone.
            let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len.max(1)) };
            MAPPINGS.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
