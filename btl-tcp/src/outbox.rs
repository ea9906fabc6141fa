//! Bytes that wait to be written to one socket.

use std::io::IoSlice;

use bytes::{Buf, Bytes};

/// The bytes of one chunk of a long message.
#[derive(Debug)]
pub(crate) struct Part {
    pub(crate) bytes: Bytes,
    /// Borrowed pages never go into a socket by reference, where a paused peer would keep them.
    pub(crate) is_borrowed: bool,
}

/// Copies of records, with at most one chunk's bytes lent in between.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    copied: Vec<u8>,
    /// How much of `copied` has been written.
    written: usize,
    chunk: Bytes,
    chunk_is_borrowed: bool,
    /// Where in `copied` the chunk belongs, if there is one.
    chunk_at: usize,
}

impl Outbox {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.copied.is_empty() && self.chunk.is_empty()
    }

    /// The waiting bytes that take memory of their own.
    #[inline]
    pub(crate) fn copied(&self) -> usize {
        self.copied.len() - self.written
    }

    pub(crate) fn len(&self) -> usize {
        self.copied() + self.chunk.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.copied.extend_from_slice(bytes);
    }

    pub(crate) fn has_chunk(&self) -> bool {
        !self.chunk.is_empty()
    }

    pub(crate) fn push_chunk(&mut self, chunk: Part) {
        debug_assert!(!self.has_chunk());
        (self.chunk, self.chunk_is_borrowed) = (chunk.bytes, chunk.is_borrowed);
        self.chunk_at = self.copied.len();
    }

    /// Which of the parts that [`Outbox::write`] offers is the chunk, if it has `len` bytes left
    /// and may go by reference.
    pub(crate) fn index_of_chunk(&self, len: usize) -> Option<usize> {
        (self.chunk.len() >= len && !self.chunk_is_borrowed)
            .then_some(usize::from(self.written < self.chunk_at))
    }

    /// Offers `write` all that waits and then `extra`, and keeps a copy of what it leaves.
    #[inline]
    pub(crate) fn write<E>(
        &mut self,
        extra: [&[u8]; 2],
        write: impl FnOnce(&[IoSlice<'_>]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let split = match self.has_chunk() {
            true => self.chunk_at,
            false => self.copied.len(),
        };
        let (before, after) = (&self.copied[self.written..split], &self.copied[split..]);
        let mut parts = [IoSlice::new(&[]); 5];
        let mut count = 0;
        for part in [before, &self.chunk, after, extra[0], extra[1]] {
            parts[count] = IoSlice::new(part);
            count += usize::from(!part.is_empty());
        }
        let total = write(&parts[..count])?;

        let mut left = total;
        let mut take = |len: usize| {
            let taken = left.min(len);
            left -= taken;
            taken
        };
        let (before, chunk, after) = (
            take(before.len()),
            take(self.chunk.len()),
            take(after.len()),
        );
        self.written += before + after;
        if chunk > 0 {
            self.chunk.advance(chunk);
            if self.chunk.is_empty() {
                // An empty view would still keep the sender's buffer from going back to it.
                self.chunk = Bytes::new();
            }
        }
        if self.written >= self.copied() {
            self.copied.drain(..self.written);
            self.chunk_at = self.chunk_at.saturating_sub(self.written);
            self.written = 0;
        }
        for part in extra {
            self.push(&part[take(part.len())..]);
        }
        Ok(total)
    }

    /// Gives back the memory of past bursts.
    pub(crate) fn shrink(&mut self) {
        self.copied.shrink_to(1 << 10);
    }
}
