//! The buffers that the application has provided for long messages.

use std::collections::{BTreeMap, HashMap};

use crate::{Buffer, Incoming, Peer};

#[derive(Default)]
pub(super) struct Landings {
    /// By capacity. No list is empty.
    provided: BTreeMap<usize, Vec<Buffer>>,
    /// Those that messages are landing in, by address, each with its sender.
    in_use: HashMap<usize, Peer>,
}

impl Landings {
    pub(super) fn provide(&mut self, mut buffer: Buffer) {
        buffer.settle();
        let alike = self.provided.entry(buffer.capacity()).or_default();
        alike.push(buffer);
    }

    /// Lands a message in the smallest provided buffer that fits, or else in the vector that its
    /// receiver will get.
    pub(super) fn find_room(&mut self, incoming: Incoming<'_>) {
        let fitting = self.provided.range_mut(incoming.len()..).next();
        let Some((capacity, Some(buffer), is_last)) =
            fitting.map(|(&capacity, buffers)| (capacity, buffers.pop(), buffers.is_empty()))
        else {
            return incoming.land_on_heap();
        };
        if is_last {
            self.provided.remove(&capacity);
        }
        self.in_use.insert(buffer.as_ptr().addr(), incoming.peer());
        incoming.land_in(buffer);
    }

    /// Whether the buffer of a message that is over was a provided one.
    #[inline]
    pub(super) fn finish(&mut self, buffer: &Buffer) -> bool {
        !self.in_use.is_empty() && self.in_use.remove(&buffer.as_ptr().addr()).is_some()
    }

    /// Takes back the provided buffer of a message that was dropped.
    pub(super) fn take_back(&mut self, buffer: Buffer) {
        if self.finish(&buffer) {
            self.provide(buffer);
        }
    }

    /// Forgets the buffers that a peer's end has withheld.
    pub(super) fn forget(&mut self, peer: Peer) {
        self.in_use.retain(|_, sender| *sender != peer);
    }
}
