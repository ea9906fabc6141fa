//! A peer's turn: what the engine does for it once its transport can be called.

use super::frame::Frame;
use super::wire::{Step, Writer};
use super::{Engine, Notice, Wire};
use crate::{OpId, Peer};

impl Engine {
    /// How many peers are due a turn.
    #[inline]
    pub(crate) fn listed_count(&self) -> usize {
        self.shared.listed.len()
    }

    /// One of the peers that are due a turn. It stays listed.
    pub(crate) fn listed(&self, at: usize) -> Option<Peer> {
        self.shared.listed.get(at).copied()
    }

    /// Whether all of the node's own frames for the peer have gone to the transport.
    pub(crate) fn has_answered(&mut self, peer: Peer) -> bool {
        self.links
            .flow(peer)
            .is_none_or(|flow| flow.control.is_empty())
    }

    /// The peer to give a [`Engine::turn`] next.
    #[inline]
    pub(crate) fn next_listed(&mut self) -> Option<Peer> {
        self.shared.listed.pop_front()
    }

    /// The next peer for which the transport may be holding frames back.
    #[inline]
    pub(crate) fn next_unflushed(&mut self) -> Option<Peer> {
        let peer = self.shared.unflushed.pop()?;
        if let Some(flow) = self.links.flow(peer) {
            flow.unflushed = false;
        }
        Some(peer)
    }

    /// Delivers a fetched message and sends what can go. The peer is listed again if it waits for something
    /// that nobody will report.
    pub(crate) fn turn(&mut self, peer: Peer, wire: &mut impl Wire) {
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        let (lifecycle, shared) = (link.lifecycle, &mut self.shared);
        let mut again = lifecycle.is_leaving();
        if let Some(flow) = link.open_flow().filter(|flow| flow.inbound.is_fetching()) {
            again |= flow.settle_fetch(shared);
        }
        again |= self.send_queued(peer, wire, None) != Step::Idle;
        if let Some(link) = self.links.get_mut(peer)
            && let Some(flow) = &mut link.flow
        {
            let shared = &mut self.shared;
            flow.listed = false;
            // Notices that nobody has collected can block a caller too.
            if again || (flow.blocked.any() && !shared.notices.is_empty()) {
                flow.list(shared);
            }
            flow.refresh(link.lifecycle, &shared.config);
        }
    }

    /// Moves what it can of a peer's queues into its transport, and answers whether it stopped
    /// only because a turn's worth had gone.
    pub(crate) fn pump(&mut self, peer: Peer, wire: &mut impl Wire) -> bool {
        self.pump_with(peer, wire, None)
    }

    /// [`Engine::pump`] during the `send` of this operation and slice.
    pub(crate) fn pump_with(
        &mut self,
        peer: Peer,
        wire: &mut impl Wire,
        slice: Option<(OpId, &[u8])>,
    ) -> bool {
        let step = self.send_queued(peer, wire, slice);
        if let Some(link) = self.links.get_mut(peer)
            && let Some(flow) = &mut link.flow
        {
            if step != Step::Idle {
                flow.list(&mut self.shared);
            }
            flow.refresh(link.lifecycle, &self.shared.config);
        }
        step == Step::Moved
    }

    fn send_queued(
        &mut self,
        peer: Peer,
        wire: &mut impl Wire,
        slice: Option<(OpId, &[u8])>,
    ) -> Step {
        let Some(link) = self.links.get_mut(peer) else {
            return Step::Idle;
        };
        let (lifecycle, shared) = (link.lifecycle, &mut self.shared);
        let Some(flow) = link.flow.as_deref_mut() else {
            return Step::Idle;
        };
        let writer = &mut Writer::new(wire);
        writer.slice = slice;
        let step = if lifecycle.is_open() {
            let window = flow.open_window(lifecycle, &shared.config);
            if flow.grants.is_due(window) {
                let limit = flow.grants.grant(window);
                flow.control.push_frame(Frame::Credit(limit));
            }
            flow.pump(shared, writer)
        } else if lifecycle.is_connected() {
            Ok(flow.pump_control(writer))
        } else {
            Ok(Step::Idle)
        };
        if writer.has_moved() {
            shared.moved = true;
            flow.mark_unflushed(shared);
        }
        if flow.blocked.any() && flow.take_writable(shared) && link.check_open().is_ok() {
            shared.notices.push_back(Notice::Writable(peer));
        }
        step.unwrap_or_else(|violation| {
            self.failed(peer, violation.into());
            Step::Idle
        })
    }
}
