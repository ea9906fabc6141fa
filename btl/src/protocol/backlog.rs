//! What arrives during a call that has no handler, such as a `send` that looks for credit.
//!
//! Answers to this node's own frames take effect at once. The rest is copied, and is replayed in
//! the next `progress`. Credit bounds the messages among it.

use super::Engine;
use super::frame;
use super::frame_queue::FrameQueue;
use crate::Peer;
use crate::transport::{Cause, Label};

#[derive(Default)]
pub(crate) struct Backlog {
    frames: FrameQueue,
    /// The peer has begun to leave in one of the frames.
    has_goodbye: bool,
    /// It follows the frames.
    failure: Option<Cause>,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.failure.is_none()
    }

    /// Whether it holds the end of the connection, or the start of that.
    pub(super) fn ends(&self) -> bool {
        self.has_goodbye || self.failure.is_some()
    }

    /// Hands `each` the frames, and returns the failure.
    pub(crate) fn replay(mut self, mut each: impl FnMut(Label, &[u8])) -> Option<Cause> {
        while self.frames.pop_if(|label, payload| {
            each(label, payload);
            true
        }) {}
        self.failure
    }
}

impl Engine {
    /// Whether the peer's frames may be read without a handler. Puts need no credit, so past a
    /// limit they must wait in the transport.
    pub(crate) fn has_room_for_backlog(&self, peer: Peer) -> bool {
        let limit = self.shared.config.inbox_limit.max(1 << 20) * 2;
        let link = self
            .links
            .get(peer)
            .filter(|it| it.lifecycle.is_connected());
        let flow = link.and_then(|link| link.flow.as_ref());
        flow.is_some_and(|flow| {
            flow.backlog.failure.is_none() && flow.backlog.frames.size() < limit
        })
    }

    pub(crate) fn defer_frame(&mut self, peer: Peer, label: Label, payload: &[u8]) {
        if frame::is_answer(label) {
            self.receive(peer, label, payload);
        } else if let Some(backlog) = self.backlog(peer) {
            backlog.has_goodbye |= frame::is_goodbye(label);
            backlog.frames.push(label, payload);
        }
    }

    pub(crate) fn defer_failure(&mut self, peer: Peer, cause: Cause) {
        if let Some(backlog) = self.backlog(peer) {
            backlog.failure.get_or_insert(cause);
        }
    }

    fn backlog(&mut self, peer: Peer) -> Option<&mut Backlog> {
        let backlog = &mut self.links.get_mut(peer)?.flow().backlog;
        if backlog.is_empty() {
            self.shared.backlogged.push(peer);
        }
        Some(backlog)
    }

    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        !self.shared.backlogged.is_empty()
    }

    /// The node replays every backlog before it lets a transport report anything newer.
    pub(crate) fn next_backlog(&mut self) -> Option<(Peer, Backlog)> {
        let peer = self.shared.backlogged.pop()?;
        let backlog = self.links.flow(peer).map(|flow| &mut flow.backlog);
        Some((peer, backlog.map(std::mem::take).unwrap_or_default()))
    }
}
