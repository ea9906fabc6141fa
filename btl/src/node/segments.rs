//! Carrying the segments of a shared node's byte streams.
//!
//! Each is one frame. They need no credit, since streams have windows of their own.

use super::Node;
use crate::clock::Tick;
use crate::protocol::message_label;
use crate::snapshot::Awaited;
use crate::{Peer, Result, Tag};

impl Node {
    /// Hands `each` the segments that have come so far. Later ones go to the handler.
    pub(crate) fn claim_streams(&mut self, each: impl FnMut(Peer, Tag, &[u8])) {
        self.engine.claim_streams(each);
    }

    /// The longest segment for the peer. It fails if the peer takes none.
    #[inline]
    pub(crate) fn segment_len(&mut self, peer: Peer) -> Result<usize> {
        self.mode.check()?;
        self.engine.segment_len(peer)
    }

    /// How many segments wait for room in the transport.
    #[inline]
    pub(crate) fn queued_segments(&mut self, peer: Peer) -> usize {
        self.engine.queued_segments(peer)
    }

    /// Asks for an [`Event::Writable`] once no segment is queued.
    pub(crate) fn await_segment_room(&mut self, peer: Peer) {
        self.engine.await_segment_room(peer);
    }

    /// Accepts a segment, whatever is queued, and answers whether the transport has taken it. If
    /// not, it is copied. [`Node::flush_segments`] must follow.
    #[inline]
    pub(crate) fn send_segment(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<bool> {
        self.mode.check()?;
        self.engine
            .send_segment(peer, tag, data, Tick::now, |transport| {
                let module = &mut self.transports[transport.0].module;
                module.send_more(peer, message_label(tag), data)
            })
    }

    #[inline]
    pub(crate) fn flush_segments(&mut self) {
        if self.mode.is_plain() {
            self.finish_call();
        }
    }

    /// Records, for snapshots and the stall event, that a write of so many bytes to this stream is
    /// blocked. `None` clears the record.
    pub(crate) fn note_blocked_write(
        &mut self,
        peer: Peer,
        stream: u64,
        write: Option<(usize, Awaited)>,
    ) {
        self.engine.set_time(Tick::now());
        self.engine.note_blocked_write(peer, stream, write);
    }
}
