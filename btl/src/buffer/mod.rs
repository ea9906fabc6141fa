//! Memory that operations and transports work on, whoever owns it.

mod allocation;
mod convert;
mod mapping;
mod pool;
#[cfg(test)]
mod tests;
mod volatile;

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

pub use allocation::Allocation;
pub(crate) use allocation::Loan;
use bytes::Bytes;
pub use convert::IntoBuffer;
pub(crate) use mapping::check_free_memory;
pub use pool::{Pool, PoolUsage};
pub use volatile::Volatile;

use self::allocation::Backing;
use self::mapping::{Mapping, Sharing};
use self::pool::Lease;
use crate::{Access, Error, Result};

/// Bytes that an operation takes, and its completion hands back. In between they are a `[u8]`.
///
/// | From | Is |
/// |---|---|
/// | a `Vec<u8>` or [`Bytes`] | ordinary memory, which a device registers for each operation |
/// | [`allocate`](Buffer::allocate) | registered, and mapped by the peers on this host that it is sent to |
/// | [`register`](Buffer::register) | registered, and never mapped |
/// | [`from_raw_parts`](Buffer::from_raw_parts) | likewise, in memory that something else owns |
///
/// A device registers a registered buffer once, when it first carries any piece of it, and until
/// the last piece is dropped. A buffer belongs to no node, so all nodes and handles can use it.
///
/// ```
/// let mut first = btl::Buffer::allocate(1 << 20)?;
/// let mut second = first.split_off(4096);
/// (first[0], second[0]) = (1, 2);
/// assert!(first.unsplit(second).is_ok());
/// assert_eq!((first[0], first[4096], first.len()), (1, 2, 1 << 20));
/// # Ok::<(), btl::Error>(())
/// ```
///
/// Some buffers are [not writable](Buffer::is_writable). Borrowing one mutably first turns it into
/// a copy on the heap.
pub struct Buffer<Kind = Stable> {
    start: NonNull<u8>,
    len: usize,
    owner: Owner,
    kind: Kind,
}

/// Marks a [`Buffer`] whose bytes only its holder changes.
#[derive(Clone, Copy, Debug)]
pub struct Stable(());

/// What keeps a buffer's bytes allocated and initialised.
enum Owner {
    /// The bytes are reached only through `start` while it is here. Its length is the buffer's.
    Vec(Vec<u8>),
    Bytes(Bytes),
    /// `start` is not used.
    Pieces(Box<Pieces>),
    /// A block of a node's staging pool.
    Block {
        _lease: Lease,
    },
    /// `capacity` bytes from `start`, which no other part of the allocation covers, unless by
    /// [`Buffer::view`].
    Part {
        allocation: Arc<Allocation>,
        capacity: usize,
        is_writable: bool,
    },
    /// Some of the bytes of a buffer that others may be viewing too.
    Shared(Arc<Buffer>),
}

struct Pieces {
    pieces: Vec<Bytes>,
    /// Made only if somebody asks for one slice.
    joined: OnceLock<Vec<u8>>,
}

// SAFETY: every owner is `Send` and `Sync`, and `start` only points into what the owner keeps.
unsafe impl<Kind: Send> Send for Buffer<Kind> {}
// SAFETY: as above. Through `&self`, stable bytes are only read and volatile ones never lent.
unsafe impl<Kind: Sync> Sync for Buffer<Kind> {}

impl<Kind> Buffer<Kind> {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn allocation(&self) -> Option<&Allocation> {
        match &self.owner {
            Owner::Part { allocation, .. } => Some(allocation),
            Owner::Shared(whole) => whole.allocation(),
            _ => None,
        }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.allocation().is_some_and(Allocation::is_foreign)
    }
}

impl Buffer {
    fn new(start: NonNull<u8>, len: usize, owner: Owner) -> Self {
        let kind = Stable(());
        Self {
            start,
            len,
            owner,
            kind,
        }
    }

    /// `len` zeroed, registered bytes.
    ///
    /// A process of the same user on this host maps the whole buffer, read-only, when it is first
    /// sent a long piece of it. It can then read every piece until the last is dropped. For a
    /// buffer that nobody maps, use [`Buffer::register`].
    ///
    /// Each takes a descriptor and whole pages, so split one large buffer rather than making many
    /// small ones. If the process has no descriptor or mapping left, the buffer is private.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if there is not that much memory.
    pub fn allocate(len: usize) -> Result<Self> {
        if let Ok(mapping) = Mapping::new("btl-buffer", len, Sharing::ReadOnly) {
            return Ok(Allocation::of_mapping(mapping).registered().into_buffer());
        }
        let refused = |()| Error::system("allocate a buffer", rustix::io::Errno::NOMEM);
        let bytes = bytemuck::allocation::try_zeroed_vec(len).map_err(refused)?;
        Ok(Self::register(bytes))
    }

    /// Takes over a vector as a registered buffer, which no peer maps. [`Buffer::into_vec`] gives
    /// it back.
    ///
    /// A device has one key for the whole of any registered buffer, so a peer that is sent one long
    /// piece through it could read the others.
    pub fn register(mut bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        bytes.resize(bytes.capacity(), 0);
        let mut buffer = Allocation::of_vec(bytes).registered().into_buffer();
        buffer.len = len;
        buffer
    }

    /// Makes a registered buffer of memory that something else owns, such as an arena or a mapped
    /// file. [`Node::register_region`](crate::Node::register_region) makes a region of that.
    ///
    /// The memory is read-only unless `access` contains [`Access::WRITE`]. `owner` is dropped, on
    /// any thread, once no piece of the buffer is left and no peer or device can touch it. That is
    /// normally when the caller drops the last piece. It is later if a completion has said
    /// `withheld`, or has failed and handed back a buffer that is no longer writable.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped:
    ///
    /// - `start` must be valid for reading `len` initialised bytes from any thread, and for
    ///   writing them if `access` allows that. They must not be unmapped, mapped anew, discarded
    ///   with `madvise` or cut off their file, unless no operation is using the buffer, and neither
    ///   a piece of it nor a key to it is ever used again.
    /// - While bytes of the buffer are lent as `&[u8]`, sent or put from, nothing may write them.
    /// - While they are lent as `&mut [u8]`, landed in or got into, nothing else may touch them.
    /// - While they are in a region, no Rust reference may cover them, except one to atomics or a
    ///   shared one to bytes that nobody writes.
    ///
    /// An operation or a region lasts until a completion hands the buffer back, writable if it was
    /// before. If none does, as when a region is dropped, it lasts until `owner` is dropped.
    ///
    /// Otherwise the memory is free to use through other pointers, so buffers and regions may
    /// overlap. `start` may be null if `len` is 0.
    pub unsafe fn from_raw_parts(
        start: *mut u8,
        len: usize,
        access: Access,
        owner: impl Send + 'static,
    ) -> Self {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        let backing = Backing::Foreign {
            _owner: Box::new(owner),
        };
        let allocation = Allocation::new(start, len, access.contains(Access::WRITE), backing);
        allocation.registered().into_buffer()
    }

    /// Another buffer of some of the bytes of a [foreign](Buffer::from_raw_parts) one, and as
    /// writable. It shares that one's registrations, so a cache can keep one buffer and give each
    /// transfer a view. `None` if the memory is not foreign, has been shared, or ends before `range`.
    ///
    /// # Safety
    ///
    /// The rules of [`Buffer::from_raw_parts`] must hold between the view and all that it overlaps.
    pub unsafe fn view(&self, range: Range<usize>) -> Option<Self> {
        let Owner::Part {
            allocation,
            is_writable,
            ..
        } = &self.owner
        else {
            return None;
        };
        (allocation.is_foreign() && range.start <= range.end && range.end <= self.len).then(|| {
            let owner = Owner::Part {
                allocation: Arc::clone(allocation),
                capacity: range.len(),
                is_writable: *is_writable,
            };
            // SAFETY: the range starts within the buffer, or at its end.
            Self::new(unsafe { self.start.add(range.start) }, range.len(), owner)
        })
    }

    /// # Safety
    ///
    /// `lease` must keep `len` initialised bytes at `start` for this buffer alone.
    unsafe fn of_block(start: NonNull<u8>, len: usize, lease: Lease) -> Self {
        Self::new(start, len, Owner::Block { _lease: lease })
    }

    /// The longest message that can land in it. That is 0 unless it is writable.
    pub fn capacity(&self) -> usize {
        match &self.owner {
            _ if !self.is_writable() => 0,
            Owner::Vec(bytes) => bytes.capacity(),
            Owner::Part { capacity, .. } => *capacity,
            _ => self.len,
        }
    }

    /// Sets the length, which a message that lands does too. Within its capacity a buffer stays
    /// where it is, and a registered one keeps the bytes that it had there. Beyond that it becomes
    /// a vector, extended with zeros.
    pub fn resize(&mut self, len: usize) {
        self.reclaim();
        match self.owner {
            _ if len == self.len => {}
            Owner::Part { capacity, .. } if len <= capacity => self.len = len,
            _ => {
                let mut bytes = std::mem::take(self).into_vec();
                bytes.resize(len, 0);
                *self = bytes.into();
            }
        }
    }

    /// Whether it can be written where it is. It cannot while it has other
    /// [shares](Buffer::share), if it is read-only foreign memory, or if this process is a forked
    /// child and the buffer its parent's from [`Buffer::allocate`].
    #[inline]
    pub fn is_writable(&self) -> bool {
        match &self.owner {
            Owner::Vec(_) | Owner::Block { .. } => true,
            Owner::Bytes(bytes) => bytes.is_unique(),
            Owner::Pieces(_) => false,
            Owner::Part {
                allocation,
                is_writable,
                ..
            } => *is_writable && !allocation.is_parents(),
            Owner::Shared(whole) => self.is_last_share_of(whole) && whole.is_writable(),
        }
    }

    /// A second, read-only buffer of the same bytes, so that they can be in flight more than once.
    /// When all shares but one are dropped, that one is writable again.
    #[must_use]
    #[inline]
    pub fn share(&mut self) -> Self {
        let (start, len) = (self.start_pointer(), self.len);
        let whole = match &self.owner {
            Owner::Bytes(bytes) => return bytes.clone().into(),
            Owner::Shared(whole) => Arc::clone(whole),
            _ => {
                let whole = Arc::new(std::mem::take(self));
                *self = Self::new(start, len, Owner::Shared(Arc::clone(&whole)));
                whole
            }
        };
        Self::new(start, len, Owner::Shared(whole))
    }

    /// Splits it in two without a copy: this keeps the bytes before `at`, and the rest is returned.
    ///
    /// # Panics
    ///
    /// If `at` is above the length.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.len, "{at} is beyond {} bytes", self.len);
        self.settle();
        if let Owner::Vec(_) = self.owner {
            *self = Allocation::of_vec(std::mem::take(self).into_vec()).into_buffer();
        }
        let owner = match &mut self.owner {
            Owner::Bytes(bytes) => Owner::Bytes(bytes.split_off(at)),
            Owner::Part {
                allocation,
                capacity,
                is_writable,
            } => Owner::Part {
                allocation: Arc::clone(allocation),
                capacity: std::mem::replace(capacity, at) - at,
                is_writable: *is_writable,
            },
            _ => self.share().owner,
        };
        // SAFETY: `at` is within the buffer, or its end.
        let start = unsafe { self.start.add(at) };
        Self::new(start, std::mem::replace(&mut self.len, at) - at, owner)
    }

    /// [`Buffer::split_off`], but it returns the bytes before `at` and keeps the rest.
    #[must_use]
    pub fn split_to(&mut self, at: usize) -> Self {
        let rest = self.split_off(at);
        std::mem::replace(self, rest)
    }

    /// Undoes [`Buffer::split_off`]. This piece is first extended to its capacity.
    ///
    /// # Errors
    ///
    /// `next` itself, unless it is the piece that follows this one and neither is shared.
    pub fn unsplit(&mut self, mut next: Self) -> Result<(), Self> {
        self.reclaim();
        next.reclaim();
        match (&mut self.owner, &next.owner) {
            (
                Owner::Part {
                    allocation,
                    capacity,
                    ..
                },
                Owner::Part {
                    allocation: other,
                    capacity: more,
                    ..
                },
            ) if Arc::ptr_eq(allocation, other)
                && !allocation.is_loan()
                && self.start.as_ptr().wrapping_add(*capacity) == next.start.as_ptr() =>
            {
                self.len = *capacity + next.len;
                *capacity += more;
                Ok(())
            }
            _ => Err(next),
        }
    }

    /// For transports: the registered memory that the buffer is a piece of, if it is registered.
    pub fn registered(&self) -> Option<&Allocation> {
        self.allocation().filter(|it| it.is_registered())
    }

    /// For transports: whether the memory is [borrowed](crate::Scope). No other process may write
    /// such a buffer, and it must be dropped or handed back by the time that
    /// [`del_procs`](crate::transport::Module::del_procs) returns.
    #[inline]
    pub fn is_borrowed(&self) -> bool {
        self.allocation().is_some_and(Allocation::is_loan)
    }

    /// For transports: whether it is a block of a node's [`Pool`](crate::transport::Pool).
    pub fn is_pooled(&self) -> bool {
        matches!(self.owner, Owner::Block { .. })
    }

    /// It makes no slice, since foreign bytes may be in a region that overlaps.
    pub(crate) fn is_word_aligned(&self) -> bool {
        self.start_pointer().addr().get().is_multiple_of(8)
    }

    pub(crate) fn is_vec(&self) -> bool {
        matches!(self.owner, Owner::Vec(_))
    }

    /// The pieces of a buffer from `send_vectored`.
    pub(crate) fn pieces(&self) -> Option<&[Bytes]> {
        match &self.owner {
            Owner::Pieces(it) => Some(&it.pieces),
            _ => None,
        }
    }

    fn is_last_share_of(&self, whole: &Arc<Self>) -> bool {
        Arc::strong_count(whole) == 1 && self.len == whole.len
    }

    /// Turns the last share of a buffer back into that buffer.
    #[inline]
    pub(crate) fn reclaim(&mut self) {
        if let Owner::Shared(whole) = &mut self.owner
            && let Some(whole) = Arc::get_mut(whole).filter(|whole| whole.len == self.len)
        {
            *self = std::mem::take(whole);
        }
    }

    /// Makes it plainly writable if that takes no copy.
    #[inline]
    pub(crate) fn settle(&mut self) {
        self.reclaim();
        if matches!(&self.owner, Owner::Bytes(bytes) if bytes.is_unique()) {
            *self = std::mem::take(self).into_vec().into();
        }
    }

    #[inline]
    fn start_pointer(&self) -> NonNull<u8> {
        match &self.owner {
            Owner::Pieces(it) => {
                NonNull::from(&it.joined.get_or_init(|| it.pieces.concat())[..]).cast()
            }
            _ => self.start,
        }
    }

    #[cold]
    fn make_writable(&mut self) {
        self.settle();
        // `Bytes` and shares may have lost their last clone only after `settle` looked.
        if matches!(self.owner, Owner::Bytes(_) | Owner::Shared(_)) || !self.is_writable() {
            *self = std::mem::take(self).into_vec().into();
        }
    }
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes allocated and initialised, and they are written only
        // through `&mut` to the one buffer that covers them.
        unsafe { std::slice::from_raw_parts(self.start_pointer().as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if matches!(self.owner, Owner::Bytes(_) | Owner::Shared(_)) || !self.is_writable() {
            self.make_writable();
        }
        // SAFETY: the owner is now a vector, a block or a writable part. Each keeps these bytes
        // for this buffer alone, and gave `start` the right to write them.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Leaves out the bytes, which may be gigabytes.
impl<Kind> fmt::Debug for Buffer<Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
