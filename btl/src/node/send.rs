//! Sending messages.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Node;
use super::wire::PeerWire;
use crate::clock::Tick;
use crate::protocol::message_label;
use crate::{IntoBuffer, OpId, Peer, Rejected, Result, Tag};

/// A `send` of this length waits a little for a receiver that is taking it, and so need not copy.
const WAIT_FROM: usize = 4 << 20;
/// The longest that it waits with nothing leaving.
const LONGEST_STALL: Duration = Duration::from_millis(100);
/// How many times slower than a copy the receiver may be, and still be waited for.
const SLOWEST: u32 = 4;

/// About how long it takes to copy `len` bytes to fresh pages.
pub(super) fn time_to_copy(len: usize) -> Duration {
    Duration::from_nanos(len as u64)
}

impl Node {
    /// Sends a message of any size. `data` is the caller's again when this returns.
    ///
    /// A short message has left when the call returns, if the peer is connected and has room, and
    /// all that was accepted for it before has left. What cannot go out on the spot is copied into
    /// the peer's queue and goes during later calls; [`Node::wait_sent`] waits for that. To send
    /// many short messages faster, use [`Node::batch`].
    ///
    /// A message of 4 MiB or more goes out from `data` for as long as a connected receiver keeps
    /// up, and only the rest is copied. [`Node::scope`] and [`Node::send_owned`] never copy one.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`](crate::Error::WouldBlock) if the queue is full;
    /// [`Error::MessageTooLarge`](crate::Error::MessageTooLarge); or why the peer is gone.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        if !self.mode.is_plain() {
            return match self.mode.is_batching() && self.batch.push(peer, tag, data) {
                true => Ok(()),
                false => self.send_in_scope(peer, tag, data),
            };
        }
        let sent = self.engine.send_directly(peer, data.len(), |transport| {
            let module = &mut self.transports[transport.0].module;
            module.send(peer, message_label(tag), data)
        });
        match sent {
            true => Ok(()),
            false => self.send_through_queue(peer, tag, data),
        }
    }

    /// Sends two slices as one message if that can leave at once, and otherwise does nothing.
    ///
    /// After `true` the message needs no further call, and was copied only into the transport.
    /// After `false`, use [`Node::send`]: the peer is not connected, there is no room, something has
    /// to go first, or the message is above the eager limit. It is always `false` in a batching
    /// scope, on loopback, and on tcp, whose socket may take only a part.
    #[inline(always)]
    #[must_use]
    pub fn send_now(&mut self, peer: Peer, tag: Tag, parts: [&[u8]; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        self.mode.is_plain()
            && self.engine.send_directly(
                peer,
                len,
                #[inline(always)]
                |transport| {
                    let module = &mut self.transports[transport.0].module;
                    module.send_now(peer, message_label(tag), parts)
                },
            )
    }

    /// Whether all that was accepted for the peer has left. [`Node::wait_sent`] waits for that.
    ///
    /// # Errors
    ///
    /// Why the peer is gone.
    pub fn is_sent(&mut self, peer: Peer) -> Result<bool> {
        self.begin_call()?;
        self.has_sent_all(peer)
    }

    pub(super) fn has_sent_all(&mut self, peer: Peer) -> Result<bool> {
        Ok(self.engine.is_sent(peer)? && self.flush_peer(peer))
    }

    #[inline(never)]
    pub(super) fn send_through_queue(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.engine.check(peer)?;
        self.engine.set_time(Tick::now());
        // If the queue can be emptied first, this message need not be copied into it.
        if !self.engine.may_stream(peer, data.len()) {
            self.look_for_room(peer);
        }
        let mut wire = PeerWire::new(&self.engine, &mut self.transports, peer);
        let wire = wire.as_mut().map(|wire| wire as _);
        let accepted = self.engine.send(peer, tag, data, wire);
        if let Ok(Some(id)) = accepted {
            self.send_from_slice(peer, id, data);
            self.engine.copy_rest(peer, id, data);
        }
        self.finish_call();
        accepted.map(drop)
    }

    fn send_from_slice(&mut self, peer: Peer, id: OpId, data: &[u8]) {
        let may_wait =
            data.len() >= WAIT_FROM && self.engine.is_connected(peer) && !self.clock.is_manual();
        let stall = time_to_copy(data.len()).min(LONGEST_STALL);
        let (mut deadline, mut sent_before) = (may_wait.then(|| Instant::now() + stall), 0);
        while let Some(mut wire) = PeerWire::new(&self.engine, &mut self.transports, peer) {
            while self.engine.pump_with(peer, &mut wire, Some((id, data))) {}
            let (Some(deadline), Some(sent)) = (&mut deadline, self.engine.sent_of(peer, id))
            else {
                return;
            };
            let (now, earned) = (Instant::now(), time_to_copy(sent - sent_before) * SLOWEST);
            *deadline = (*deadline + earned).min(now + stall);
            if now >= *deadline {
                return;
            } else if std::mem::replace(&mut sent_before, sent) == sent {
                std::thread::yield_now();
            }
            self.flush_peer(peer);
            self.read_ahead(peer);
        }
    }

    /// Sends a message from memory that the layer holds until the [`Completion`](crate::Completion)
    /// hands it back. Long messages are not copied on this side.
    ///
    /// It takes a [`Buffer`](crate::Buffer), or a `Vec<u8>` or [`Bytes`] with no copy. Clones and
    /// shares can be in flight together, to any peers. The completion of a message above the eager limit says whether the receiver has
    /// it; that of a shorter one says that it is on its way.
    ///
    /// A buffer in flight cannot be changed:
    ///
    /// ```compile_fail,E0382
    /// # fn f(node: &mut btl::Node, peer: btl::Peer) -> btl::Result<()> {
    /// let mut data = vec![0; 1 << 20];
    /// node.send_owned(peer, btl::Tag::new(1), data)?;
    /// data[0] = 1;
    /// # Ok(()) }
    /// ```
    ///
    /// Nor can it be lent, and then freed:
    ///
    /// ```compile_fail,E0597
    /// # fn f(node: &mut btl::Node, peer: btl::Peer) -> btl::Result<()> {
    /// let data = vec![0; 1 << 20];
    /// node.send_owned(peer, btl::Tag::new(1), &data[..])?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Node::send`]. The buffer comes back with the error.
    pub fn send_owned<B: IntoBuffer>(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: B,
    ) -> Result<OpId, Rejected<B::Rejected>> {
        self.with_context(0).send_owned(peer, tag, data)
    }

    /// [`Node::send_owned`] with a header of up to [`Node::MAX_HEADER`] bytes, which is copied.
    ///
    /// The two are one message, and the payload travels as it would alone. The receiver has the
    /// header in [`Incoming::header`](crate::Incoming::header), before it names a buffer, and in
    /// [`Message::header`](crate::Message::header).
    pub fn send_with_header<B: IntoBuffer>(
        &mut self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: B,
    ) -> Result<OpId, Rejected<B::Rejected>> {
        self.with_context(0)
            .send_with_header(peer, tag, header, payload)
    }

    /// Sends any number of pieces as one message, as [`Node::send_owned`] sends one.
    pub fn send_vectored(
        &mut self,
        peer: Peer,
        tag: Tag,
        pieces: Vec<Bytes>,
    ) -> Result<OpId, Rejected<Vec<Bytes>>> {
        self.with_context(0).send_vectored(peer, tag, pieces)
    }

    /// Stops giving a peer credit for new messages, or gives it credit again.
    ///
    /// A node that is not driven at all slows its senders by itself. This is for one that must go
    /// on calling `progress` while it has nowhere to put a peer's messages. At most
    /// `btl.inbox_limit` bytes and one message still arrive, whatever the peer does. Then its
    /// queue fills and its sends answer would-block. Its one-sided operations go on.
    pub fn throttle(&mut self, peer: Peer, on: bool) -> Result<()> {
        self.begin_call()?;
        self.engine.check(peer)?;
        self.engine.throttle(peer, on);
        self.pump(peer);
        self.finish_call();
        Ok(())
    }

    /// Counts `len` bytes against the peer's `btl.inbox_limit`, as [`Message::hold`](crate::Message::hold)
    /// does for a message of that length.
    pub fn hold(&mut self, peer: Peer, len: usize) {
        self.engine.hold(peer, len);
    }

    /// Gives back the credit of a held message whose data has `len` bytes. The peer may have ended
    /// since.
    ///
    /// It answers `true` if that gave the node work, which undoes [`Node::arm`].
    pub fn release(&mut self, peer: Peer, len: usize) -> bool {
        let is_due = self.engine.release(peer, len);
        if is_due && self.begin_call().is_ok() {
            self.pump(peer);
            self.finish_call();
        }
        is_due
    }
}
