//! Registered buffers that packets leave from, which all of a device's peers share.

use btl::transport::Cause;

use super::{Domain, Registered};
use crate::verbs::{Access, Piece, Verbs};

/// The sole right to one send buffer, until it is given back.
#[derive(Debug)]
pub(crate) struct SendBuffer {
    pub(crate) class: u8,
    slab: u16,
    index: u32,
}

/// A device's send buffers of one class.
///
/// A posted buffer cannot be taken back. So a peer gets fewer as they run low, and those that
/// stalled peers hold are replaced from further slabs, which are freed once they are unused.
pub(crate) struct SendBuffers<V: Verbs> {
    slabs: Vec<Registered<V>>,
    class: u8,
    pub(super) stride: usize,
    /// The buffers in the first slab. Each further one has half as many.
    count: u32,
    /// The first slab's are at the end, and so are used first.
    free: Vec<SendBuffer>,
}

impl<V: Verbs> SendBuffers<V> {
    pub(super) fn new(
        domain: &Domain<V>,
        class: usize,
        stride: usize,
        count: u32,
    ) -> Result<Self, Cause> {
        let mut buffers = Self {
            slabs: Vec::new(),
            class: class as u8,
            stride,
            count,
            free: Vec::new(),
        };
        buffers.add_slab(domain, count)?;
        Ok(buffers)
    }

    fn add_slab(&mut self, domain: &Domain<V>, count: u32) -> Result<(), Cause> {
        let (len, access) = (
            self.stride * count as usize,
            Access::LOCAL_WRITE | Access::RELAXED,
        );
        let (class, slab) = (self.class, self.slabs.len() as u16);
        (self.slabs).push(domain.allocate(len, access, "send buffers")?);
        let added = (0..count).rev();
        (self.free).splice(..0, added.map(|index| SendBuffer { class, slab, index }));
        Ok(())
    }

    /// Whether a queue that holds this many may have another: at most a quarter of them, and of
    /// those that the others leave. Its unsignalled requests do not count against the second limit,
    /// since only a further request makes them complete.
    #[inline]
    pub(crate) fn can_lend(&self, held: u32, unsignalled: u32) -> bool {
        held < self.count / 4 && 3 * held.saturating_sub(unsignalled) < self.free.len() as u32
    }

    /// Whether a queue with this many unsignalled requests should ask for a completion.
    #[inline]
    pub(crate) fn wants_back(&self, unsignalled: u32) -> bool {
        unsignalled >= self.count / 8 || (self.free.len() as u32) < self.count / 2
    }

    pub(super) fn is_low(&self) -> bool {
        self.free.len() as u32 <= self.count / 8
    }

    /// Adds a slab if `stalled` buffers leave the other peers less than half of the first.
    pub(super) fn replace_stalled(
        &mut self,
        domain: &Domain<V>,
        stalled: u32,
    ) -> Result<(), Cause> {
        let half = self.count / 2;
        let total = self.count + half * (self.slabs.len() as u32 - 1);
        match total - stalled < half && self.slabs.len() <= u16::MAX.into() {
            true => self.add_slab(domain, half),
            false => Ok(()),
        }
    }

    /// Frees further slabs that are unused, while enough buffers stay free.
    pub(super) fn shrink(&mut self) {
        let half = self.count as usize / 2;
        while self.slabs.len() > 1 && self.free.len() >= 2 * half {
            let last = self.slabs.len() as u16 - 1;
            if self.free.iter().filter(|it| it.slab == last).count() < half {
                return;
            }
            self.free.retain(|buffer| buffer.slab != last);
            self.slabs.pop();
        }
    }

    #[inline]
    pub(super) fn lend(&mut self) -> Option<SendBuffer> {
        self.free.pop()
    }

    #[inline]
    pub(super) fn take_back(&mut self, buffer: SendBuffer) {
        match buffer.slab {
            0 => self.free.push(buffer),
            _ => self.free.insert(0, buffer),
        }
    }

    /// Writes `parts` one after another into a buffer that is not posted.
    #[inline]
    pub(super) fn fill(&self, buffer: &mut SendBuffer, parts: &[&[u8]]) -> Piece {
        let (memory, offset) = self.place(buffer);
        let start = memory.at(offset, self.stride);
        // SAFETY: the range is inside, and `buffer` is the only claim to it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, self.stride) };
        let mut len = 0;
        for part in parts {
            bytes[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        memory.piece(offset, len)
    }

    /// A buffer whose request has completed.
    pub(super) fn read<'a>(&'a self, buffer: &'a SendBuffer) -> &'a [u8] {
        let (memory, offset) = self.place(buffer);
        // SAFETY: the range is inside, and nothing can write it while `buffer` is borrowed.
        unsafe { std::slice::from_raw_parts(memory.at(offset, self.stride), self.stride) }
    }

    #[inline]
    fn place(&self, buffer: &SendBuffer) -> (&Registered<V>, usize) {
        let memory = &self.slabs[usize::from(buffer.slab)];
        (memory, buffer.index as usize * self.stride)
    }
}
