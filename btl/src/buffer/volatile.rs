//! Buffers that peers and devices may write at any time: regions, rings and the staging pool.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::mapping::{Mapping, Sharing};
use super::{Allocation, Buffer, Owner};

/// Marks a [`Buffer`] that others may write at any time, and that is therefore never lent as a
/// slice. Its clones share the bytes, which stay at their address until the last is dropped.
#[derive(Clone, Copy, Debug)]
pub struct Volatile {
    rights: Rights,
    /// Whether whoever is given this buffer may also be given its file.
    shows_file: bool,
}

/// What safe calls may do to the bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rights {
    /// Nothing, since parts of them are lent as slices.
    None,
    Read,
    ReadWrite,
}

impl Buffer {
    /// [`Buffer::<Volatile>::into_stable`] undoes it.
    pub(crate) fn into_volatile(mut self) -> Buffer<Volatile> {
        self.settle();
        let is_plain = !matches!(self.owner, Owner::Bytes(_) | Owner::Shared(_));
        let rights = match is_plain && self.is_writable() {
            true => Rights::ReadWrite,
            false => Rights::Read,
        };
        Buffer {
            start: self.start_pointer(),
            len: self.len,
            owner: Owner::Shared(Arc::new(self)),
            kind: Volatile {
                rights,
                shows_file: false,
            },
        }
    }
}

impl Buffer<Volatile> {
    fn of_mapping(mapping: Mapping) -> Self {
        let mut buffer = Allocation::of_mapping(mapping)
            .into_buffer()
            .into_volatile();
        buffer.kind.shows_file = true;
        buffer
    }

    /// Zeroed pages of their own, which only this process and its devices can reach.
    pub fn private(len: usize) -> io::Result<Self> {
        Mapping::new("", len, Sharing::Private).map(Self::of_mapping)
    }

    /// Like [`Buffer::private`], for an owner that lends parts as slices.
    pub(crate) fn for_lending(len: usize) -> io::Result<Self> {
        let mut buffer = Self::private(len)?;
        buffer.kind.rights = Rights::None;
        Ok(buffer)
    }

    /// Zeroed pages of their own, which another process can map through [`Buffer::file`].
    ///
    /// The file has no name in any file system, so nothing is left behind however the job ends.
    /// `name` shows in `/proc/PID/maps`.
    pub fn shareable(name: &str, len: usize) -> io::Result<Self> {
        Mapping::new(name, len, Sharing::Writable).map(Self::of_mapping)
    }

    /// Like [`Buffer::shareable`], but the kernel lets only this mapping write to it.
    pub(crate) fn shareable_read_only(name: &str, len: usize) -> io::Result<Self> {
        Mapping::new(name, len, Sharing::ReadOnly).map(Self::of_mapping)
    }

    /// Maps the first `len` bytes of another process's [`Buffer::file`] or [`Allocation::file`].
    ///
    /// It refuses a file that is shorter or could shrink, since touching that raises `SIGBUS`.
    pub fn map(file: BorrowedFd<'_>, len: usize, writable: bool) -> io::Result<Self> {
        Mapping::of_file(file, len, writable).map(Self::of_mapping)
    }

    /// The buffer that this was made of, unless a clone or a part is left.
    pub(crate) fn into_stable(self) -> Option<Buffer> {
        match self.owner {
            Owner::Shared(whole) => Arc::into_inner(whole),
            _ => None,
        }
    }

    /// `len` bytes from `offset`, if they are inside. The part has no file.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Option<Self> {
        let mut part = self.clone();
        part.start = std::ptr::NonNull::new(self.at(offset, len)?)?;
        (part.len, part.kind.shows_file) = (len, false);
        Some(part)
    }

    /// The first byte. It is valid for [`Buffer::len`] bytes while any clone lives.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Whether its pages may be written.
    pub fn has_writable_pages(&self) -> bool {
        self.kind.rights != Rights::Read
    }

    /// Whether it shares no page with data that is not the layer's.
    pub fn has_own_pages(&self) -> bool {
        self.allocation().is_some_and(Allocation::has_own_pages)
    }

    /// The file behind memory from [`Buffer::shareable`].
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.allocation().filter(|_| self.kind.shows_file)?.file()
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.len).then(|| self.as_ptr().wrapping_add(offset))
    }

    /// Copies bytes out. `None` if they are not all inside.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Option<()> {
        let from = self
            .at(offset, into.len())
            .filter(|_| self.kind.rights != Rights::None)?;
        fence(Ordering::Acquire);
        // SAFETY: `at` checked the range, which no mutable reference covers.
        unsafe { racy_copy(from, into.as_mut_ptr(), into.len()) };
        Some(())
    }

    /// Copies bytes in. `None` if they are not all inside, or the memory is read-only.
    pub(crate) fn write(&self, offset: usize, from: &[u8]) -> Option<()> {
        let into = self
            .at(offset, from.len())
            .filter(|_| self.kind.rights == Rights::ReadWrite)?;
        // SAFETY: the range is inside and writable, and no reference covers it.
        unsafe { racy_copy(from.as_ptr(), into, from.len()) };
        fence(Ordering::Release);
        Some(())
    }

    /// The word at `offset`. `None` unless it is inside, aligned and writable.
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        let word = self.at(offset, 8)?.cast::<u64>();
        let usable = word.cast::<AtomicU64>().is_aligned() && self.kind.rights == Rights::ReadWrite;
        // SAFETY: just checked, and the memory lives as long as `self` is borrowed.
        usable.then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}

impl Clone for Buffer<Volatile> {
    fn clone(&self) -> Self {
        let Owner::Shared(whole) = &self.owner else {
            unreachable!("`into_volatile` makes every volatile buffer")
        };
        Self {
            owner: Owner::Shared(Arc::clone(whole)),
            ..*self
        }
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
    let opaque = std::hint::black_box(std::ptr::copy::<u8> as unsafe fn(_, _, _));
    // SAFETY: the caller vouches for both ranges.
    unsafe { opaque(from, into, len) };
}
