//! Shared memory as words and bytes. All of the ring's `unsafe` is here.

#[cfg(all(test, btl_loom))]
pub(crate) use model::{Segment, fence};
#[cfg(not(all(test, btl_loom)))]
pub(crate) use real::{Segment, fence};

#[cfg(not(all(test, btl_loom)))]
mod real {
    use std::ptr;
    use std::sync::atomic::AtomicU64;
    pub(crate) use std::sync::atomic::fence;

    use btl::Buffer;
    use btl::transport::Volatile;

    /// A writable mapping that another process has too. Each method panics outside its bounds,
    /// which its callers never let a peer bring about.
    #[derive(Clone)]
    pub(crate) struct Segment {
        /// Copies of the memory's start and length, to spare the fast path a load.
        start: *mut u8,
        len: usize,
        _memory: Buffer<Volatile>,
    }

    // SAFETY: `start` points into `_memory`, which is `Send`.
    unsafe impl Send for Segment {}

    impl Segment {
        pub(crate) fn new(memory: Buffer<Volatile>) -> Self {
            assert!(
                memory.word(0).is_some(),
                "the memory is aligned and writable"
            );
            Self {
                start: memory.as_ptr(),
                len: memory.len(),
                _memory: memory,
            }
        }

        #[cfg(test)]
        pub(crate) fn for_tests(len: usize) -> Self {
            Self::new(Buffer::private(len).unwrap())
        }

        #[inline]
        fn at(&self, offset: usize, len: usize) -> *mut u8 {
            assert!(len <= self.len && offset <= self.len - len);
            self.start.wrapping_add(offset)
        }

        /// The word that holds the byte at `offset`.
        #[inline]
        pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
            // SAFETY: the word is inside the mapping, which lives as long as `self`, and aligned
            // because the mapping is.
            unsafe { AtomicU64::from_ptr(self.at(offset & !7, 8).cast()) }
        }

        #[inline]
        pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
            let (from, into, len) = (bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len());
            // SAFETY: both ranges are valid for `len` bytes. They are apart, since the only
            // references into a segment are `lend`'s, and a node writes to one ring of a pair and
            // one half of its mailbox, and lends from the others.
            unsafe {
                if (8..=16).contains(&len) {
                    // Two overlapping words cost less than the call to memcpy.
                    ptr::copy_nonoverlapping(from, into, 8);
                    ptr::copy_nonoverlapping(from.add(len - 8), into.add(len - 8), 8);
                } else {
                    ptr::copy_nonoverlapping(from, into, len);
                }
            }
        }

        /// Like `write`, with stores that bypass the cache where the processor has them.
        pub(crate) fn write_streaming(&self, offset: usize, bytes: &[u8]) {
            #[cfg(target_arch = "x86_64")]
            if let Some((head, bytes)) = bytes.split_at_checked(offset.wrapping_neg() % 64) {
                use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
                self.write(offset, head);
                let offset = offset + head.len();
                let (into, whole) = (self.at(offset, bytes.len()), bytes.len() & !15);
                // SAFETY: both ranges are valid for `whole` bytes and apart, as in `write`, and `into`
                // is aligned because `offset` is. The fence orders these stores like ordinary ones.
                unsafe {
                    for at in (0..whole).step_by(16) {
                        _mm_stream_si128(
                            into.add(at).cast(),
                            _mm_loadu_si128(bytes.as_ptr().add(at).cast()),
                        );
                    }
                    _mm_sfence();
                }
                return self.write(offset + whole, &bytes[whole..]);
            }
            self.write(offset, bytes);
        }

        /// Lends bytes that the other side has published, and will not write until they are
        /// released.
        #[inline]
        pub(crate) fn lend<T>(
            &self,
            offset: usize,
            len: usize,
            borrower: impl FnOnce(&[u8]) -> T,
        ) -> T {
            // SAFETY: the range is inside the mapping, and the ring's protocol keeps the other
            // side off it. A process that breaks the protocol can change what is read, as one
            // that may trace this process could anyway; no offset or length is read twice.
            borrower(unsafe { std::slice::from_raw_parts(self.at(offset, len), len) })
        }

        /// Starts fetching a cache line, ahead of a read.
        #[inline]
        pub(crate) fn prefetch(&self, offset: usize) {
            let _line = self.start.wrapping_add(offset);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch has no effect on memory and cannot fault.
            unsafe {
                std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T1);
            }
        }

        /// Starts taking a cache line from the other side, ahead of a write.
        #[inline]
        pub(crate) fn prefetch_for_write(&self, offset: usize) {
            let _line = self.start.wrapping_add(offset);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch has no effect on memory and cannot fault.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
            }
        }
    }
}

/// The same on loom's atomics. Bytes move by relaxed accesses, so that a missing release or
/// acquire shows as stale data.
#[cfg(all(test, btl_loom))]
mod model {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    use loom::sync::atomic::AtomicU64;
    pub(crate) use loom::sync::atomic::fence;

    #[derive(Clone)]
    pub(crate) struct Segment(Arc<[AtomicU64]>);

    impl Segment {
        pub(crate) fn new(memory: btl::Buffer<btl::transport::Volatile>) -> Self {
            Self::for_tests(memory.len())
        }

        pub(crate) fn for_tests(len: usize) -> Self {
            Self((0..len.div_ceil(8)).map(|_| AtomicU64::new(0)).collect())
        }

        pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
            &self.0[offset / 8]
        }

        pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
            for (word, bytes) in self.0[offset / 8..].iter().zip(bytes.chunks(8)) {
                let padded = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
                word.store(u64::from_ne_bytes(padded), Relaxed);
            }
        }

        pub(crate) fn lend<T>(
            &self,
            offset: usize,
            len: usize,
            borrower: impl FnOnce(&[u8]) -> T,
        ) -> T {
            let words = self.0[offset / 8..]
                .iter()
                .flat_map(|word| word.load(Relaxed).to_ne_bytes());
            borrower(&words.take(len).collect::<Vec<_>>())
        }

        pub(crate) fn write_streaming(&self, offset: usize, bytes: &[u8]) {
            self.write(offset, bytes);
        }

        pub(crate) fn prefetch(&self, _offset: usize) {}

        pub(crate) fn prefetch_for_write(&self, _offset: usize) {}
    }
}
