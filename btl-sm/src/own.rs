//! A node's connection to itself: a bounded queue of frames, with no socket and no shared memory.

use btl::Peer;
use btl::transport::{Label, Limits, Sink};
use bytes::BufMut;

use crate::ring::Payload;

const MAX_FRAME: usize = 16 << 10;
const CAPACITY: usize = 128 << 10;
/// A frame's label and length. Payloads are padded to a multiple of it, which keeps them aligned.
const HEADER: usize = 8;

pub(crate) struct Own {
    pub(crate) peer: Peer,
    state: State,
    frames: Vec<u8>,
}

#[derive(PartialEq)]
enum State {
    Unused,
    Wanted,
    Connected,
}

impl Own {
    pub(crate) fn new(peer: Peer) -> Self {
        Self {
            peer,
            state: State::Unused,
            frames: Vec::new(),
        }
    }

    pub(crate) fn connect(&mut self) {
        if self.state == State::Unused {
            self.state = State::Wanted;
        }
    }

    pub(crate) fn service(&mut self, sink: &mut dyn Sink) {
        if self.state == State::Wanted {
            self.state = State::Connected;
            sink.connected(self.peer, Limits::new(MAX_FRAME));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(crate) fn send<'a>(&mut self, label: Label, payload: impl Payload<'a>) -> bool {
        let end = self.frames.len() + HEADER + payload.len().next_multiple_of(HEADER);
        if end <= CAPACITY {
            self.frames.put_u32_ne(label.0);
            self.frames.put_u32_ne(payload.len() as u32);
            payload.for_each(0, |_, bytes| self.frames.put_slice(bytes));
            self.frames.resize(end, 0);
        }
        end <= CAPACITY
    }

    #[inline(never)]
    pub(crate) fn deliver(&mut self, sink: &mut dyn Sink) {
        let mut rest = &self.frames[..];
        while let Some((&[a, b, c, d, e, f, g, h], after)) = rest.split_first_chunk() {
            let len = u32::from_ne_bytes([e, f, g, h]) as usize;
            sink.frame(
                self.peer,
                Label(u32::from_ne_bytes([a, b, c, d])),
                &after[..len],
            );
            rest = &after[len.next_multiple_of(HEADER)..];
        }
        self.frames.clear();
    }
}
