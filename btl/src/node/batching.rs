//! When frames leave: before the call returns, or at the end of a batching scope.

use super::Node;
use super::sink::ToBacklog;
use super::wire::PeerWire;
use crate::clock::Tick;
use crate::protocol::{BATCH, Batch, Extras, Task, message_label};
use crate::{OpId, Peer, Result, Tag};

/// Ends a scope, also when a panic unwinds through it.
struct Batching<'a> {
    node: &'a mut Node,
    was_batching: bool,
}

impl Drop for Batching<'_> {
    #[inline]
    fn drop(&mut self) {
        self.node.mode.set_batching(self.was_batching);
        // Do not flush after a handler's panic, which may have left a transport in any state.
        if self.node.mode.is_plain() {
            self.node.end_batch();
            self.node.flush_held();
        }
    }
}

impl Node {
    /// Runs `scope`, in which messages and operations may be held back so that several share a
    /// frame, a packet or a system call. They are all sent when it ends.
    ///
    /// That multiplies the rate of short messages. Scopes nest, and may send to any peers.
    /// [`Node::progress`] and [`Node::wait`] work inside one, and send what it holds so far.
    ///
    /// ```
    /// # fn f(node: &mut btl::Node, peer: btl::Peer, keys: &[u64]) -> btl::Result<()> {
    /// node.batch(|node| {
    ///     keys.iter()
    ///         .try_for_each(|key| node.send(peer, btl::Tag::new(1), &key.to_le_bytes()))
    /// })
    /// # }
    /// ```
    #[inline]
    pub fn batch<T>(&mut self, scope: impl FnOnce(&mut Self) -> T) -> T {
        let was_batching = self.mode.set_batching(true);
        let guard = Batching {
            node: self,
            was_batching,
        };
        scope(guard.node)
    }

    /// Sends, inside a scope, a message that does not join the batch as it stands.
    #[inline(never)]
    pub(super) fn send_in_scope(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.begin_call()?;
        if data.len() <= Batch::MAX_MESSAGE
            && let Some(limits) = self.engine.batch_limits(peer)
        {
            self.batch.open(peer, limits);
            if self.batch.push(peer, tag, data) {
                return Ok(());
            }
            self.end_batch();
        }
        let sent = self.engine.send_directly(peer, data.len(), |transport| {
            let module = &mut self.transports[transport.0].module;
            module.send_more(peer, message_label(tag), data)
        });
        if !sent {
            return self.send_through_queue(peer, tag, data);
        }
        self.engine.mark_unflushed(peer);
        Ok(())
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
        self.engine
            .send_batch(&mut self.batch, Tick::now, |id, peer, frame| {
                self.transports[id.0].module.send_more(peer, BATCH, frame)
            });
    }

    /// Begins a call that has no handler and may use the transports.
    #[inline]
    pub(super) fn begin_call(&mut self) -> Result<()> {
        self.mode.check()?;
        self.end_batch();
        Ok(())
    }

    /// Ends a call that has no handler: carries out what it decided and, outside a scope, sends
    /// what it wrote.
    pub(super) fn finish_call(&mut self) {
        self.run_deferred();
        if self.mode.is_plain() {
            self.flush_held();
        }
    }

    /// Sends what is held back, and looks for room where that is lacking.
    fn flush_held(&mut self) {
        while let Some(peer) = self.engine.next_unflushed() {
            let is_queued = self.engine.take_overflow(peer);
            if !self.flush_peer(peer) || is_queued {
                self.look_for_room(peer);
                self.flush_peer(peer);
            }
        }
    }

    /// Reads the peer's credit and answers, and sends whatever they unblock.
    pub(super) fn look_for_room(&mut self, peer: Peer) {
        self.read_ahead(peer);
        while self.pump(peer) {}
    }

    /// Takes in the peer's credit and answers, and keeps its other frames for the next handler.
    pub(super) fn read_ahead(&mut self, peer: Peer) {
        if self.engine.has_room_for_backlog(peer) {
            self.poll_peer(peer, &mut ToBacklog);
        }
    }

    /// Sends what can go of a newly accepted operation.
    #[inline]
    pub(super) fn start(&mut self, peer: Peer, mut task: Task, extras: Extras) -> OpId {
        let wire = PeerWire::new(&self.engine, &mut self.transports, peer);
        match wire.and_then(|mut wire| self.engine.apply_directly(peer, &mut task, &mut wire)) {
            Some(previous) => self
                .engine
                .report_applied(peer, task, extras.context, previous),
            None => self.start_through_queue(peer, task, extras),
        }
    }

    fn start_through_queue(&mut self, peer: Peer, task: Task, extras: Extras) -> OpId {
        let message = match task {
            Task::Send { len, .. } => Some(len),
            _ => None,
        };
        let id = self.engine.submit(peer, task, extras);
        self.pump(peer);
        self.engine.date(peer, id, Tick::now);
        if message.is_some_and(|len| self.engine.should_read_ahead(peer, len)) {
            self.look_for_room(peer);
        }
        // Holding an offer back gains nothing, and the receiver could be copying meanwhile.
        if message.is_some() && self.mode.is_batching() && self.engine.has_offers(peer) {
            self.flush_peer(peer);
        }
        self.finish_call();
        id
    }

    /// Moves a turn's worth of a peer's queue into its transport, and answers whether there is more.
    pub(super) fn pump(&mut self, peer: Peer) -> bool {
        let wire = PeerWire::new(&self.engine, &mut self.transports, peer);
        wire.is_some_and(|mut wire| self.engine.pump(peer, &mut wire))
    }

    /// Pumps every peer that is due a turn.
    pub(super) fn pump_listed(&mut self) {
        for at in 0..self.engine.listed_count() {
            if let Some(peer) = self.engine.listed(at) {
                self.pump(peer);
            }
        }
    }
}
