//! The buffers that benchmarks send from and receive into, and what is done to their contents.

use std::hint::black_box;
use std::io;
use std::ops::{Deref, DerefMut};

use btl::Buffer;

use super::WINDOW;
use crate::cli::{Bench, Buffers};
use crate::failure::{Failure, Result};
use crate::pattern::Pattern;

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    /// Left alone, as in the OSU benchmarks.
    Ignored,
    Touched,
    Verified,
}

impl Contents {
    pub(super) fn of(bench: &Bench) -> Self {
        match (bench.verify, bench.touch) {
            (true, _) => Self::Verified,
            (_, true) => Self::Touched,
            _ => Self::Ignored,
        }
    }

    /// Readies message `number` of `sender`.
    #[inline(never)]
    pub(super) fn produce(self, bytes: &mut [u8], sender: usize, number: u64) {
        match self {
            Self::Ignored => {}
            Self::Touched => bytes
                .iter_mut()
                .step_by(CACHE_LINE)
                .for_each(|byte| *byte = byte.wrapping_add(1)),
            Self::Verified => Pattern::new(sender, number).fill(bytes),
        }
    }

    #[inline(never)]
    pub(super) fn consume(self, bytes: &[u8], sender: usize, number: u64) -> Result<()> {
        match self {
            Self::Ignored => {}
            Self::Touched => {
                black_box(
                    bytes
                        .iter()
                        .step_by(CACHE_LINE)
                        .fold(0, |sum: u8, &byte| sum.wrapping_add(byte)),
                );
            }
            Self::Verified => {
                let length = bytes.len();
                let corrupt = |mismatch| Failure::Corrupt {
                    sender,
                    number,
                    length,
                    mismatch,
                };
                Pattern::new(sender, number).check(bytes).map_err(corrupt)?;
            }
        }
        Ok(())
    }
}

/// Heap memory whose pages exist: untouched ones would all be the kernel's one page of zeros.
pub(super) fn allocate(length: usize) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    let refused =
        |_| Failure::io(format!("allocate {length} bytes"))(io::ErrorKind::OutOfMemory.into());
    buffer.try_reserve_exact(length).map_err(refused)?;
    buffer.resize(length, 1);
    Ok(buffer)
}

/// Heap memory that starts at a page, like the buffers of MPI benchmarks.
#[derive(Default)]
pub(super) struct Aligned {
    memory: Vec<u8>,
    start: usize,
}

impl Aligned {
    pub(super) fn new(length: usize) -> Result<Self> {
        let mut memory = allocate(length + PAGE)?;
        let start = memory.as_ptr().addr().wrapping_neg() % PAGE;
        memory.truncate(start + length);
        Ok(Self { memory, start })
    }
}

impl Deref for Aligned {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}

/// Buffers of one size that operations own in turn. The one that came back last goes out first.
pub(super) struct Spares {
    size: usize,
    kind: Buffers,
    free: Vec<Buffer>,
    unmade: usize,
    /// Registered memory that is yet to be split, so that its spares share one registration.
    rest: Buffer,
}

impl Spares {
    /// How many buffers of `size` a rank affords, out of the `wanted`.
    pub(super) fn affordable(size: usize, wanted: usize) -> usize {
        const BUDGET: usize = 256 << 20;
        (BUDGET / size.max(1)).clamp(1, wanted)
    }

    /// They are allocated when first needed, which is during the warm-up.
    pub(super) fn new(size: usize, kind: Buffers, most: usize) -> Self {
        Self {
            size,
            free: Vec::new(),
            unmade: most,
            kind,
            rest: Buffer::default(),
        }
    }

    /// `None` while all are in use.
    #[inline]
    pub(super) fn take(&mut self) -> Result<Option<Buffer>> {
        if self.free.is_empty() && self.unmade > 0 {
            return self.make().map(Some);
        }
        Ok(self.free.pop())
    }

    #[cold]
    pub(super) fn make(&mut self) -> Result<Buffer> {
        let count = Self::affordable(self.size, self.unmade.clamp(1, WINDOW));
        self.unmade = self.unmade.saturating_sub(1);
        if self.kind == Buffers::Heap {
            return allocate(self.size).map(Buffer::from);
        }
        let stride = self.size.next_multiple_of(CACHE_LINE);
        if self.rest.is_empty() {
            self.rest = Buffer::allocate(count * stride)?;
        }
        let mut spare = self.rest.split_off(self.rest.len() - stride);
        spare.resize(self.size);
        spare.fill(1);
        Ok(spare)
    }

    #[inline]
    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }
}
