//! Sending messages.

use bytes::Bytes;

use super::Node;
use super::wire::PeerWire;
use crate::clock::Tick;
use crate::protocol::{Source, Task, message_label};
use crate::{OpId, Peer, Rejected, Result, Tag};

impl Node {
    /// Sends a message of any size. `data` is the caller's again when this returns.
    ///
    /// A short message has left when the call returns, if the peer is connected and has room, and
    /// all that was accepted for it before has left. What cannot go out on the spot is copied into
    /// the peer's queue and goes during later calls; [`Node::wait_sent`] waits for that. To avoid
    /// copying long messages, use [`Node::send_owned`], and to send many short ones faster,
    /// [`Node::batch`].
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
        self.finish_call();
        accepted
    }

    /// Sends a message from memory that the layer holds until the [`Completion`](crate::Completion)
    /// hands it back. Long messages are not copied on this side.
    ///
    /// A `Vec<u8>` converts with no copy. Clones of one [`Bytes`] can be in flight together, to
    /// any peers. The completion of a message above the eager limit says whether the receiver has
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
    pub fn send_owned(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: impl Into<Bytes>,
    ) -> Result<OpId, Rejected<Bytes>> {
        let data = data.into();
        self.send_source(peer, tag, data.len(), data, Source::Owned)
    }

    /// Sends any number of pieces as one message, as [`Node::send_owned`] sends one.
    pub fn send_vectored(
        &mut self,
        peer: Peer,
        tag: Tag,
        pieces: Vec<Bytes>,
    ) -> Result<OpId, Rejected<Vec<Bytes>>> {
        let len = pieces.iter().map(Bytes::len).fold(0, usize::saturating_add);
        self.send_source(peer, tag, len, pieces, Source::pieces)
    }

    fn send_source<B>(
        &mut self,
        peer: Peer,
        tag: Tag,
        len: usize,
        buffer: B,
        source: impl FnOnce(B) -> Source,
    ) -> Result<OpId, Rejected<B>> {
        let allowed = self
            .begin_call()
            .and_then(|()| self.engine.check_length(peer, len));
        if let Err(error) = allowed.and_then(|()| self.engine.claim_room(peer, Some(tag))) {
            return Err(Rejected { error, buffer });
        }
        let source = source(buffer);
        let id = self.start(peer, Task::Send { tag, len, source });
        if self.engine.holds_back(peer, len) {
            self.look_for_room(peer);
        }
        self.finish_call();
        Ok(id)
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
