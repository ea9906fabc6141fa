//! What a frame is written from.

/// The bytes of a frame, in one slice or in two.
pub(crate) trait Payload<'a>: Copy {
    fn len(self) -> usize;

    /// Passes each slice to `write`, with its offset from `start`.
    fn for_each(self, start: usize, write: impl FnMut(usize, &'a [u8]));
}

impl<'a, T: AsRef<[u8]> + ?Sized> Payload<'a> for &'a T {
    #[inline(always)]
    fn len(self) -> usize {
        self.as_ref().len()
    }

    #[inline(always)]
    fn for_each(self, start: usize, mut write: impl FnMut(usize, &'a [u8])) {
        write(start, self.as_ref());
    }
}

impl<'a> Payload<'a> for [&'a [u8]; 2] {
    #[inline(always)]
    fn len(self) -> usize {
        self[0].len() + self[1].len()
    }

    #[inline(always)]
    fn for_each(self, start: usize, mut write: impl FnMut(usize, &'a [u8])) {
        write(start, self[0]);
        write(start + self[0].len(), self[1]);
    }
}
