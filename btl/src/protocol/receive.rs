//! Sorting the frames that arrive, and the credit that their messages hold.

use super::credit::cost;
use super::frame::{self, Frame};
use super::lifecycle::{Input, Signal};
use super::{Deferred, Engine, Flow, LandingRequest, Violation};
use crate::config::MAX_OPERATIONS;
use crate::transport::{Done, Label};
use crate::{OpId, Peer, Tag};

/// Far more than the answers to all that an honest peer can have in flight.
const MAX_CONTROL_BYTES: usize = MAX_OPERATIONS * 1024;

/// Far more segments than wait for a peer that reads its connection, with all its streams.
const MAX_SEGMENTS: usize = 1 << 22;

/// More than it takes to open and end all the streams that a peer may open ahead of this node.
const MAX_EARLY_SEGMENT_BYTES: usize = 8 << 20;

/// A frame that the application must hear of at once.
pub(crate) enum Arrived {
    /// Its payload is a whole message, with this tag and header.
    Message(Tag, Vec<u8>),
    Announcement(LandingRequest),
}

impl Engine {
    /// The fast path: gives the tag if the frame is a message that may go straight to the handler.
    #[inline(always)]
    pub(crate) fn accept_directly(&mut self, peer: Peer, label: Label, len: usize) -> Option<Tag> {
        let tag = Tag::new(label.0.try_into().ok()?);
        let flow = self.links.flow(peer)?;
        (flow.grants)
            .arrive_below(flow.direct_until, cost(1, len as u64))
            .then_some(())?;
        flow.traffic.count_received(len);
        flow.heard = self.shared.now;
        Some(tag)
    }

    /// Whether the messages of a batch may go straight to the handler, ahead of
    /// [`Engine::count_batch`]. Nothing that a handler can do changes that.
    #[inline]
    pub(crate) fn accepts_batch(&mut self, peer: Peer) -> bool {
        let flow = self.links.flow(peer);
        flow.is_some_and(|flow| flow.direct_until > 0 && flow.grants.is_open())
    }

    #[inline]
    pub(crate) fn count_batch(&mut self, peer: Peer, messages: u64, bytes: u64) {
        if let Some(flow) = self.links.flow(peer) {
            flow.heard = self.shared.now;
            flow.traffic.messages_received += messages;
            flow.traffic.bytes_received += bytes;
            let cost = cost(messages, bytes);
            if !flow.grants.arrive_below(flow.direct_until, cost) {
                flow.grants.arrive(cost);
                flow.list(&mut self.shared);
            }
        }
    }

    /// Takes in any frame but a batch.
    pub(crate) fn receive(&mut self, peer: Peer, label: Label, payload: &[u8]) -> Option<Arrived> {
        let sorted = self.sort(peer, label, payload);
        if let Some(link) = self.links.get_mut(peer)
            && let Some(flow) = &mut link.flow
        {
            flow.refresh(link.lifecycle, &self.shared.config);
        }
        sorted.unwrap_or_else(|violation| {
            self.failed(peer, violation.into());
            None
        })
    }

    fn sort(
        &mut self,
        peer: Peer,
        label: Label,
        payload: &[u8],
    ) -> Result<Option<Arrived>, Violation> {
        let link = self.links.get_mut(peer);
        let Some(link) = link.filter(|link| link.lifecycle.is_connected()) else {
            return Ok(None);
        };
        let (is_open, shared) = (link.lifecycle.is_open(), &mut self.shared);
        let flow = link.flow();
        if flow.control.size() > MAX_CONTROL_BYTES || flow.queues.segments.len() > MAX_SEGMENTS {
            return Err(Violation::Flood);
        }
        flow.heard = shared.now;
        flow.list(shared);
        if !is_open {
            let Frame::Hello(round, limit) = Frame::decode(label, payload)? else {
                return Err(Violation::Unexpected("first frame"));
            };
            flow.limits = flow.offered_limits;
            flow.credit.set_limit(limit);
            link.rounds.theirs = round;
            self.step(peer, Input::Received(Signal::Hello), None);
            return Ok(None);
        }
        if let Some(tag) = frame::message_tag(label) {
            flow.admit_message(tag, payload.len() as u64)?;
            flow.count_received(tag, payload.len());
            if tag.is_reserved() && !shared.has_streams {
                flow.early_segments.push(label, payload);
                let fits = flow.early_segments.size() <= MAX_EARLY_SEGMENT_BYTES;
                return fits.then_some(None).ok_or(Violation::Flood);
            }
            return Ok(Some(Arrived::Message(tag, flow.inbound.take_header(tag))));
        }
        match label {
            frame::BODY => flow.on_body(shared, payload)?,
            frame::HEADER => flow.on_header(payload)?,
            frame::DATA => flow.on_data(shared, payload)?,
            _ => match Frame::decode(label, payload)? {
                Frame::Hello(..) => self.step(peer, Input::Received(Signal::Hello), None),
                Frame::Deleting => self.step(peer, Input::Received(Signal::Deleting), None),
                Frame::Goodbye(receipt) => {
                    self.step(peer, Input::Received(Signal::Goodbye(receipt)), None);
                }
                Frame::Credit(limit) => flow.credit.set_limit(limit),
                Frame::Announce(envelope) => {
                    return Ok(flow
                        .on_announce(shared, envelope)?
                        .map(Arrived::Announcement));
                }
                Frame::Offer(envelope, ticket) => {
                    flow.inbound.on_offer(envelope, ticket, shared.now)?
                }
                Frame::Resend(id) => flow.on_resend(id)?,
                Frame::Resume(id) => flow.inbound.on_resume(id)?,
                Frame::Abort => flow.inbound.on_abort()?,
                Frame::Outcome(id, verdict) => flow.on_outcome(shared, id, verdict)?,
                Frame::Attach(name, narrowing) => {
                    (shared.deferred).push_back(Deferred::Attach(peer, name, narrowing.into()));
                }
                Frame::Attached(name, answer) => flow.windows.on_attached(name, answer)?,
                Frame::Revoke(name) => flow.windows.on_revoke(name, &mut flow.control),
                Frame::Detached(name) => self.on_detached(peer, name)?,
                Frame::Put(id, place, len) => flow.on_put(&mut self.regions, id, place, len)?,
                Frame::Get(id, place, len) => flow.on_get(&mut self.regions, id, place, len)?,
                Frame::Atomic(id, at, atomic) => {
                    flow.on_atomic(&mut self.regions, id, at, atomic)?
                }
            },
        }
        Ok(None)
    }

    /// The transport has finished work that it was given.
    pub(crate) fn finished(&mut self, peer: Peer, id: OpId, done: Done) {
        if let Some(flow) = self.links.flow(peer) {
            flow.on_finished(&mut self.shared, id, done);
            self.shared.moved = true;
            flow.list(&mut self.shared);
        }
    }

    /// Stops or resumes granting the peer credit.
    pub(crate) fn throttle(&mut self, peer: Peer, on: bool) {
        if let Some(link) = self.links.get_mut(peer).filter(|it| it.ended.is_none()) {
            let flow = link.flow();
            flow.grants.throttled = on;
            flow.list(&mut self.shared);
            self.shared.moved |= flow.inbound.is_fetching();
        }
    }

    /// Notes a message that no handler will see, before the peer's next turn.
    pub(crate) fn discard_message(&mut self, peer: Peer) {
        if let Some(flow) = self.links.flow(peer) {
            flow.discarded += 1;
        }
    }

    /// Counts a message of the peer's against its limit until [`Engine::release`].
    pub(crate) fn hold(&mut self, peer: Peer, len: usize) {
        if let Some(flow) = self.links.flow(peer) {
            flow.grants.hold(cost(1, len as u64));
        }
    }

    /// Undoes [`Engine::hold`], and answers whether the peer is now due a turn.
    pub(crate) fn release(&mut self, peer: Peer, len: usize) -> bool {
        self.release_credit(peer, cost(1, len as u64))
    }

    pub(super) fn release_credit(&mut self, peer: Peer, cost: u64) -> bool {
        let Some(link) = self.links.get_mut(peer) else {
            return false;
        };
        let (lifecycle, shared) = (link.lifecycle, &mut self.shared);
        let Some(flow) = link.open_flow() else {
            return false;
        };
        flow.grants.release(cost);
        let window = Flow::window(lifecycle, &shared.config);
        let is_due = flow.grants.is_due(window) || flow.inbound.is_fetching();
        if is_due {
            flow.list(shared);
            shared.moved = true;
        }
        flow.refresh(lifecycle, &shared.config);
        is_due
    }
}
