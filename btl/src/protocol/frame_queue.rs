//! Frames that wait for room in a transport.

use bytes::{Buf, BufMut};

use super::frame::{Frame, MAX_FIELDS};
use crate::transport::Label;

/// Label and length.
pub(super) const OVERHEAD: usize = 8;

/// Frames laid end to end in one buffer, which is reused, so that queueing allocates nothing.
#[derive(Debug, Default)]
pub(super) struct FrameQueue {
    bytes: Vec<u8>,
    /// Where the first frame starts.
    head: usize,
}

impl FrameQueue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The memory that the waiting frames take.
    pub(super) fn size(&self) -> usize {
        self.bytes.len() - self.head
    }

    pub(super) fn push(&mut self, label: Label, payload: &[u8]) {
        self.push_header(label, payload.len());
        self.bytes.put_slice(payload);
    }

    pub(super) fn push_frame(&mut self, frame: Frame) {
        let buffer = &mut [0; MAX_FIELDS];
        let (label, fields) = frame.encode(buffer);
        self.push(label, fields);
    }

    /// Adds a frame of `len` bytes for the caller to fill.
    pub(super) fn push_blank(&mut self, label: Label, len: usize) -> &mut [u8] {
        self.push_header(label, len);
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        &mut self.bytes[start..]
    }

    fn push_header(&mut self, label: Label, len: usize) {
        if self.head > self.size() {
            self.bytes.drain(..self.head);
            self.head = 0;
        }
        self.bytes.put_u32_le(label.0);
        self.bytes.put_u32_le(len as u32);
    }

    /// The length of the first frame's payload.
    pub(super) fn first_len(&self) -> Option<u32> {
        let mut first = &self.bytes[self.head..];
        first
            .try_get_u32_le()
            .and_then(|_label| first.try_get_u32_le())
            .ok()
    }

    /// Shows the first frame to `take`, and removes it if that answers `true`, as this then does.
    pub(super) fn pop_if(&mut self, take: impl FnOnce(Label, &[u8]) -> bool) -> bool {
        let mut first = &self.bytes[self.head..];
        let (Ok(label), Ok(len)) = (first.try_get_u32_le(), first.try_get_u32_le()) else {
            return false;
        };
        let len = len as usize;
        if !take(Label(label), &first[..len]) {
            return false;
        }
        self.head += OVERHEAD + len;
        if self.head == self.bytes.len() {
            self.bytes.clear();
            self.head = 0;
        }
        true
    }
}
