//! The node's side of [`Sink`]: sorting what transports report, and running the handler.

use super::batch;
use super::frame::{self, Frame};
use super::link::{State, TransportId};
use super::{Chore, Ending, Engine, MAX_OPS, Violation};
use crate::event::{Body, Pending};
use crate::transport::{
    Admission, Cause, Done, HungUp, Label, Limits, NodeId, Refusal, Round, Sink,
};
use crate::{Error, Event, Message, OpId, Peer, Traffic};

/// Far more than the answers to all that an honest peer can have in flight.
const MAX_CONTROL_BYTES: usize = MAX_OPS * 1024;

/// The longest frame that the node makes, whatever a transport would take.
const MAX_FRAME: usize = 1 << 20;

/// The engine and a handler, for the length of one call into a transport.
pub(crate) struct Receiver<'a, H> {
    pub(crate) engine: &'a mut Engine,
    pub(crate) transport: TransportId,
    pub(crate) handler: &'a mut H,
}

impl Engine {
    /// Runs the handler on the events that wait for it.
    #[inline]
    pub(crate) fn deliver(&mut self, handler: &mut impl FnMut(Event<'_>)) {
        while let Some(pending) = self.shared.ready.pop_front() {
            match pending {
                Pending::Message(peer, tag, mut landing) => {
                    handler(Event::Message(Message::new(
                        peer,
                        tag,
                        Body::Landed(&mut landing),
                        self,
                    )));
                }
                Pending::Other(event) => handler(event),
            }
        }
    }

    /// Stops listening to a peer. What follows needs its transport, so it is left to a chore.
    pub(crate) fn break_link(&mut self, peer: Peer, ending: Ending) {
        if let Some(link) = self.links.get_mut(peer)
            && matches!(
                link.state,
                State::Connecting | State::Greeting(_) | State::Up
            )
        {
            link.state = State::Broken;
            link.refresh();
            self.shared.chores.push_back(Chore::End(peer, ending));
        }
    }

    fn receive(
        &mut self,
        peer: Peer,
        label: Label,
        payload: &[u8],
        handler: &mut impl FnMut(Event<'_>),
    ) -> Result<(), Violation> {
        let Some(link) = self.links.get_mut(peer) else {
            return Ok(());
        };
        let (shared, traffic) = (&mut self.shared, &mut link.traffic);
        let flow = match (&link.state, link.flow.as_deref_mut()) {
            (State::Up, Some(flow)) => flow,
            (&State::Greeting(limits), Some(flow)) => {
                let Frame::Hello(round) = Frame::decode(label, payload)? else {
                    return Err(Violation::Unexpected("first frame"));
                };
                flow.limits = limits;
                flow.list(shared);
                shared
                    .chores
                    .extend(link.gave_up_on.map(|_| Chore::WarnOfFallback(peer)));
                link.their_round = Some(round);
                link.state = State::Up;
                link.refresh();
                return Ok(());
            }
            _ => return Ok(()),
        };
        if flow.control.size() > MAX_CONTROL_BYTES {
            return Err(Violation::Flood);
        }
        flow.list(shared);
        match label {
            frame::BODY => flow.on_body(shared, traffic, payload)?,
            frame::DATA => flow.on_data(shared, payload)?,
            _ if frame::message_tag(label).is_some() && flow.inbound.deaf => {}
            _ if frame::message_tag(label).is_some() => {
                return Err(Violation::Unexpected("message"));
            }
            _ => match Frame::decode(label, payload)? {
                Frame::Hello(_) => return Err(Violation::Unexpected("hello")),
                Frame::Throttle(on) => flow.throttled = on,
                Frame::Announce(header) => flow.on_announce(shared, traffic, header, handler)?,
                Frame::Offer(header, ticket) => flow.inbound.on_offer(header, ticket)?,
                Frame::Abort => flow.inbound.on_abort()?,
                Frame::Outcome(id, verdict) => flow.on_outcome(shared, id, verdict)?,
                Frame::Attached(region, answer) => flow.on_attached(region, answer)?,
                Frame::Revoke(region) => flow.on_revoke(region)?,
                Frame::Put(id, place, len) => flow.on_put(&self.regions, id, place, len)?,
                Frame::Get(_, place, len) => flow.on_get(&self.regions, place, len)?,
                Frame::Atomic(id, at, atomic) => flow.on_atomic(&self.regions, id, at, atomic)?,
                Frame::Attach(region, secret) => {
                    shared.chores.push_back(Chore::Attach(peer, region, secret));
                }
                Frame::Detached(region) => return self.on_detached(peer, region),
                Frame::Goodbye => {
                    self.break_link(peer, Ending::Left);
                    return Ok(());
                }
            },
        }
        link.refresh();
        Ok(())
    }
}

impl<H: FnMut(Event<'_>)> Receiver<'_, H> {
    /// Everything but a short message, kept out of line so that `frame` stays small.
    #[inline(never)]
    fn other_frame(&mut self, peer: Peer, label: Label, payload: &[u8]) {
        if let Err(violation) = self.engine.receive(peer, label, payload, self.handler) {
            self.engine
                .break_link(peer, Ending::Failed(violation.into()));
        }
        self.engine.deliver(self.handler);
    }

    #[inline(never)]
    fn batch(&mut self, peer: Peer, payload: &[u8]) {
        let link = self.engine.links.get(peer);
        let mut traffic = Traffic::default();
        // Nothing that a handler can do changes what is expected.
        let unpacked = if link.is_some_and(|link| link.expects_message) {
            let (engine, handler) = (&mut *self.engine, &mut *self.handler);
            batch::unpack(
                payload,
                #[inline(always)]
                |tag, data| {
                    traffic.count_received(data.len());
                    handler(Event::Message(Message::new(
                        peer,
                        tag,
                        Body::Lent(data),
                        engine,
                    )));
                },
            )
        } else {
            batch::unpack(payload, |tag, data| {
                self.other_frame(peer, frame::message(tag), data)
            })
        };
        if let Some(link) = self.engine.links.get_mut(peer) {
            link.traffic += traffic;
        }
        if let Err(violation) = unpacked {
            self.engine
                .break_link(peer, Ending::Failed(violation.into()));
        }
    }
}

impl<H: FnMut(Event<'_>)> Sink for Receiver<'_, H> {
    fn frame(&mut self, peer: Peer, label: Label, payload: &[u8]) {
        if let Some(tag) = frame::message_tag(label)
            && let Some(link) = self.engine.links.get_mut(peer)
            && link.expects_message
        {
            link.traffic.count_received(payload.len());
            let message = Message::new(peer, tag, Body::Lent(payload), self.engine);
            (self.handler)(Event::Message(message));
        } else if label == frame::BATCH {
            self.batch(peer, payload);
        } else {
            self.other_frame(peer, label, payload);
        }
    }

    fn admit(&mut self, node: NodeId, round: Round) -> Admission {
        let Engine { links, shared, .. } = &mut *self.engine;
        let unless_over = |last_round: Option<Round>| match last_round {
            Some(last) if round <= last => Admission::Refuse(Refusal::Deleted),
            _ => Admission::Later,
        };
        let Some(link) = links.of_node(node) else {
            return unless_over(links.epitaph(node).map(|epitaph| epitaph.their_last_round));
        };
        let peer = link.peer;
        match &link.state {
            State::Ended(error) if matches!(**error, Error::Unreachable { .. }) => {
                // A failed attempt says nothing about a caller that has added this node anew.
                // Refusing that too would have the two turn each other away for ever.
                match link.gave_up_on.is_some() && round > link.epitaph().their_last_round {
                    true => Admission::Later,
                    false => Admission::Refuse(Refusal::OtherTransport),
                }
            }
            State::Ended(_) => unless_over(Some(link.epitaph().their_last_round)),
            State::Up | State::Broken => Admission::Later,
            // Both ends only ever move to a worse transport, and so they meet.
            _ if self.transport < link.transport => Admission::Refuse(Refusal::OtherTransport),
            _ if self.transport > link.transport => {
                shared.chores.push_back(Chore::Follow(peer, self.transport));
                Admission::Later
            }
            State::Greeting(_) => Admission::Later,
            State::Idle | State::Connecting => {
                self.engine.mark_connecting(peer);
                Admission::Accept(peer)
            }
        }
    }

    fn connected(&mut self, peer: Peer, mut limits: Limits) {
        let link = self.engine.links.get_mut(peer);
        let Some(link) = link.filter(|link| matches!(link.state, State::Connecting)) else {
            return;
        };
        limits.max_frame = limits.max_frame.clamp(Limits::MIN_FRAME, MAX_FRAME);
        limits.eager_limit = limits
            .eager_limit
            .clamp(Limits::MIN_FRAME, limits.max_frame);
        limits.fetch_from = limits.fetch_from.max(limits.eager_limit + 1);
        limits.fetches = limits.fetches.max(1);
        limits.batch_size = limits.batch_size.min(limits.max_frame);
        link.state = State::Greeting(limits);
        let hello = Frame::Hello(link.round);
        let flow = link.flow();
        flow.control.push_frame(hello);
        flow.list(&mut self.engine.shared);
    }

    fn failed(&mut self, peer: Peer, cause: Cause) {
        let link = self.engine.links.get(peer);
        let was_greeting = link.is_some_and(|link| matches!(link.state, State::Greeting(_)));
        let ending = match cause.downcast_ref() {
            Some(Refusal::Deleted) => Ending::Left,
            _ if was_greeting || cause.is::<HungUp>() => Ending::HungUp(cause),
            _ => Ending::Failed(cause),
        };
        self.engine.break_link(peer, ending);
    }

    fn finished(&mut self, peer: Peer, id: OpId, done: Done) {
        let Engine { links, shared, .. } = &mut *self.engine;
        if let Some(flow) = links
            .get_mut(peer)
            .and_then(|link| link.flow.as_deref_mut())
        {
            flow.on_finished(shared, id, done);
            flow.list(shared);
        }
    }
}
