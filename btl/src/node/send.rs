//! Sending messages.

use bytes::Bytes;

use super::Node;
use crate::protocol::{Batch, Cursor, Source, Task, message_label};
use crate::{OpId, Peer, Rejected, Result, Tag};

impl Node {
    /// Sends a message of any size. `data` is the caller's again when this returns.
    ///
    /// What cannot go out on the spot is copied into the peer's queue and goes during later calls
    /// of [`Node::progress`] or [`Node::wait`]. To avoid copying long messages, use
    /// [`Node::send_owned`]. A message on an idle connection leaves at once; one that follows
    /// closely on another, or finds such a one waiting, may wait for the next `progress` or `wait`.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`](crate::Error::WouldBlock) if the queue is full;
    /// [`Error::MessageTooLarge`](crate::Error::MessageTooLarge); or why the peer is gone.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        if self.batch.follows(peer) {
            if self.batch.push(tag, data) || self.push_to_new_batch(peer, tag, data) {
                return Ok(());
            }
        } else {
            self.end_batch();
        }
        if let Some(link) = self.engine.links.get_mut(peer)
            && data.len() < link.direct_below
            && self.transports[link.transport.0]
                .module
                .send(peer, message_label(tag), data)
        {
            link.traffic.count_sent(data.len());
            self.batch.note_sent(peer);
            return Ok(());
        }
        self.send_through_queue(peer, tag, data)
    }

    /// Passes on what has been gathered, and starts anew with this message if that is worth it.
    #[inline(never)]
    fn push_to_new_batch(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> bool {
        let was_open = self.batch.is_open();
        self.end_batch();
        if data.len() <= Batch::MAX_MESSAGE
            && let Some(link) = self.engine.links.get(peer)
            && data.len() < link.direct_below
            && let Some(flow) = &link.flow
        {
            let clock = &self.engine.shared.clock;
            self.batch
                .open(flow.limits.batch_size, was_open, || clock.now());
        }
        let pushed = self.batch.push(tag, data);
        if !pushed {
            self.end_batch();
        }
        pushed
    }

    /// Passes on the messages that have been gathered. It comes before anything that must follow
    /// them, or that changes whether their peer takes more.
    #[inline]
    pub(super) fn end_batch(&mut self) {
        if self.batch.is_open() {
            self.send_batch();
        }
    }

    #[inline(never)]
    fn send_batch(&mut self) {
        if let Some((peer, traffic, frame)) = self.batch.close()
            && let Some(link) = self.engine.links.get_mut(peer)
        {
            link.traffic += traffic;
            let module = &mut *self.transports[link.transport.0].module;
            self.engine.send_batch(peer, frame, module);
        }
    }

    #[inline(never)]
    fn send_through_queue(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        // If the queue can be emptied first, this message need not be copied into it.
        let transport = self.engine.links.checked(peer)?.transport;
        self.pump(peer);
        let module = &mut *self.transports[transport.0].module;
        self.engine.send(peer, tag, data, Some(module))?;
        self.connect_if_needed(peer);
        Ok(())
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
        let len = data.len();
        let allowed = self.engine.check_length(peer, len);
        self.submit(peer, allowed, data, |data| Task::Send {
            tag,
            len,
            source: Source::Owned(data),
        })
    }

    /// Sends any number of pieces as one message, as [`Node::send_owned`] sends one.
    pub fn send_vectored(
        &mut self,
        peer: Peer,
        tag: Tag,
        pieces: Vec<Bytes>,
    ) -> Result<OpId, Rejected<Vec<Bytes>>> {
        let len = pieces.iter().map(Bytes::len).fold(0, usize::saturating_add);
        let allowed = self.engine.check_length(peer, len);
        self.submit(peer, allowed, pieces, |pieces| {
            let source = Source::Pieces {
                pieces,
                cursor: Cursor::default(),
            };
            Task::Send { tag, len, source }
        })
    }

    /// Asks a peer to hold back new messages, or lets it go on.
    ///
    /// A node that is not driven at all slows its senders by itself. This is for one that must go
    /// on calling `progress` while it has nowhere to put a peer's messages. Those already on their
    /// way still arrive; after them the peer's queue fills and its sends answer would-block.
    pub fn throttle(&mut self, peer: Peer, on: bool) -> Result<()> {
        self.engine.links.checked(peer)?;
        self.engine.throttle(peer, |why| why.by_caller = on);
        self.pump(peer);
        Ok(())
    }

    /// Accepts an operation on `buffer` and starts it, or hands the buffer back.
    pub(super) fn submit<B>(
        &mut self,
        peer: Peer,
        allowed: Result<()>,
        buffer: B,
        task: impl FnOnce(B) -> Task,
    ) -> Result<OpId, Rejected<B>> {
        self.end_batch();
        if let Err(error) = allowed.and_then(|()| self.engine.claim_room(peer)) {
            return Err(Rejected { error, buffer });
        }
        let id = self.engine.submit(peer, task(buffer));
        self.pump(peer);
        Ok(id)
    }
}
