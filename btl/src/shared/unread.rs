//! The bytes of a stream that have arrived and are yet to be read.

use std::collections::VecDeque;
use std::sync::Arc;

/// Short segments are joined into chunks of up to this length.
const CHUNK: usize = 64 << 10;

/// The most chunks that a node keeps for reuse.
const SPARES: usize = 32;

/// A reader that borrows a chunk outside the lock holds a clone of it.
pub(super) type Chunk = Arc<Vec<u8>>;

/// Chunks that no stream is using. The last is the likeliest to be in the cache.
#[derive(Default)]
pub(super) struct Spares(Vec<Chunk>);

#[derive(Default)]
pub(super) struct Unread {
    /// None is empty.
    chunks: VecDeque<Chunk>,
    /// How much of the first has been read.
    offset: usize,
}

impl Unread {
    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub(super) fn push(&mut self, data: &[u8], spares: &mut Spares) {
        let last = self.chunks.back_mut().and_then(Arc::get_mut);
        match last.filter(|last| last.len() + data.len() <= CHUNK) {
            _ if data.is_empty() => {}
            Some(last) => last.extend_from_slice(data),
            None => {
                let mut chunk = spares.0.pop().unwrap_or_default();
                let bytes = Arc::make_mut(&mut chunk);
                bytes.clear();
                bytes.extend_from_slice(data);
                self.chunks.push_back(chunk);
            }
        }
    }

    /// The first chunk, and where its unread bytes start.
    pub(super) fn first(&self) -> Option<(&Chunk, usize)> {
        Some((self.chunks.front()?, self.offset))
    }

    /// Hands up to `room` bytes to `sink`, and returns how many.
    pub(super) fn take(
        &mut self,
        room: usize,
        spares: &mut Spares,
        mut sink: impl FnMut(&[u8]),
    ) -> usize {
        let mut taken = 0;
        while let Some(first) = self.chunks.front().filter(|_| taken < room) {
            let piece = &first[self.offset..];
            let piece = &piece[..piece.len().min(room - taken)];
            sink(piece);
            (taken, self.offset) = (taken + piece.len(), self.offset + piece.len());
            if self.offset == first.len() {
                self.offset = 0;
                let used = self.chunks.pop_front();
                let is_free = |it: &Chunk| Arc::strong_count(it) == 1 && spares.0.len() < SPARES;
                spares.0.extend(used.filter(is_free));
            }
        }
        taken
    }
}
