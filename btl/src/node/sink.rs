//! The node's side of [`Sink`]: passing what transports report to the engine and the handler.

use super::event::{Body, Handler, ask, deliver, tell_message};
use super::unanswered::Unanswered;
use crate::protocol::{Arrived, BATCH, Engine, TransportId, message_label, unpack};
use crate::transport::{Admission, Cause, Done, Label, Limits, NodeId, Round, Sink};
use crate::{Address, OpId, Peer};

/// The node, for the length of one call into a transport.
pub(super) struct NodeSink<'a, R> {
    pub(super) engine: &'a mut Engine,
    pub(super) unanswered: &'a mut Unanswered,
    pub(super) transport: TransportId,
    pub(super) receiver: &'a mut R,
}

/// What becomes of a connection's frames and of its end, which must keep their order.
pub(super) trait Receiver {
    fn frame(&mut self, engine: &mut Engine, peer: Peer, label: Label, payload: &[u8]);
    fn failed(&mut self, engine: &mut Engine, peer: Peer, cause: Cause);
}

/// Keeps them for the next `progress`, in a call that has no handler.
pub(super) struct ToBacklog;

impl Receiver for ToBacklog {
    fn frame(&mut self, engine: &mut Engine, peer: Peer, label: Label, payload: &[u8]) {
        engine.defer_frame(peer, label, payload);
    }

    fn failed(&mut self, engine: &mut Engine, peer: Peer, cause: Cause) {
        engine.defer_failure(peer, cause);
    }
}

impl<H: Handler> Receiver for H {
    #[inline(always)]
    fn frame(&mut self, engine: &mut Engine, peer: Peer, label: Label, payload: &[u8]) {
        if is_aligned(payload)
            && let Some(tag) = engine.accept_directly(peer, label, payload.len())
        {
            tell_message(engine, self, (peer, tag, &[]), Body::Lent(payload));
        } else {
            other_frame(engine, peer, label, payload, self);
        }
    }

    fn failed(&mut self, engine: &mut Engine, peer: Peer, cause: Cause) {
        engine.failed(peer, cause);
    }
}

#[inline(always)]
fn is_aligned(payload: &[u8]) -> bool {
    payload.as_ptr().addr().is_multiple_of(8)
}

/// Lends `payload` aligned to 8 bytes, which takes a copy if its transport did not see to that.
#[inline(always)]
fn aligned(payload: &[u8], borrower: impl FnOnce(&[u8])) {
    let (mut short, mut long);
    let words: &mut [u64] = match payload.len().div_ceil(8) {
        _ if is_aligned(payload) => return borrower(payload),
        ..=128 => {
            short = [0; 128];
            &mut short
        }
        len => {
            long = vec![0; len];
            &mut long
        }
    };
    let copy = &mut bytemuck::cast_slice_mut(words)[..payload.len()];
    copy.copy_from_slice(payload);
    borrower(copy);
}

/// Everything but the usual short message, kept out of line so that `frame` stays small.
#[inline(never)]
fn other_frame(
    engine: &mut Engine,
    peer: Peer,
    label: Label,
    payload: &[u8],
    handler: &mut impl Handler,
) {
    if label == BATCH {
        return aligned(payload, |frame| batch(engine, peer, frame, handler));
    }
    match engine.receive(peer, label, payload) {
        Some(Arrived::Message(tag, header)) => aligned(payload, |data| {
            tell_message(engine, handler, (peer, tag, &header), Body::Lent(data));
        }),
        Some(Arrived::Announcement(question)) => {
            let choice = ask(engine, handler, &question);
            engine.answer(question, choice, None);
        }
        None => {}
    }
    deliver(engine, handler);
}

#[inline(never)]
fn batch(engine: &mut Engine, peer: Peer, frame: &[u8], handler: &mut impl Handler) {
    let unpacked = if engine.accepts_batch(peer) {
        let (mut messages, mut bytes) = (0, 0);
        let unpacked = unpack(
            frame,
            #[inline(always)]
            |tag, data| {
                (messages, bytes) = (messages + 1, bytes + data.len() as u64);
                tell_message(engine, handler, (peer, tag, &[]), Body::Lent(data));
            },
        );
        engine.count_batch(peer, messages, bytes);
        unpacked
    } else {
        unpack(frame, |tag, data| {
            other_frame(engine, peer, message_label(tag), data, handler);
        })
    };
    if let Err(violation) = unpacked {
        engine.failed(peer, violation.into());
    }
}

impl<R: Receiver> Sink for NodeSink<'_, R> {
    fn frame(&mut self, peer: Peer, label: Label, payload: &[u8]) {
        self.receiver.frame(self.engine, peer, label, payload);
    }

    fn has_enough(&mut self) -> bool {
        self.engine.set_has_enough(false)
    }

    fn admit(&mut self, node: NodeId, round: Round) -> Admission {
        let admission = self.engine.admit(self.transport, node, round);
        self.unanswered.note_caller(node, admission.is_none());
        admission.unwrap_or(Admission::Later)
    }

    fn wants_address(&self, node: NodeId) -> bool {
        self.unanswered.wants_address(node)
    }

    fn own_address(&self) -> Option<Address> {
        Some(self.unanswered.own_address.clone())
    }

    fn introduce(&mut self, address: Address) {
        self.unanswered.introduce(address);
    }

    fn connected(&mut self, peer: Peer, limits: Limits) {
        self.engine.connected(peer, limits);
    }

    fn failed(&mut self, peer: Peer, cause: Cause) {
        self.receiver.failed(self.engine, peer, cause);
    }

    fn finished(&mut self, peer: Peer, id: OpId, done: Done) {
        self.engine.finished(peer, id, done);
    }
}
