//! Transfers from and into borrowed memory, which are over before the borrow is.

mod loans;
mod transfers;
mod unstarted;

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::time::Duration;

use self::loans::Lender;
pub use self::transfers::Received;
use self::transfers::Transfers;
use self::unstarted::Start;
use super::event::Kept;
use super::progress::passive;
use super::wait::{DRAIN_INTERVAL, Deadline};
use super::{Event, Node};
use crate::protocol::Notice;
use crate::{Buffer, Error, Peer, RegionKey, Result, Tag};

/// Starts transfers on slices that live for `'data`. See [`Node::scope`].
pub struct Scope<'node, 'data> {
    /// Declared before `lender`, whose destructor checks that these buffers have been dropped.
    transfers: Transfers,
    lender: Lender<'node>,
    /// The events that are not the scope's, for the node's next handler.
    kept: VecDeque<Kept>,
    /// How many of them are completions. They count against the node's limit once the scope ends.
    kept_completions: usize,
    timeout: Option<Duration>,
    /// Invariant, or a shorter borrow could pass for one of `'data`.
    data: PhantomData<&'data mut &'data ()>,
}

type Handler<'a> = Option<&'a mut dyn FnMut(Event<'_>)>;

impl Node {
    /// Runs `body`, which starts sends, receives, puts and gets on borrowed slices, and waits until
    /// they are all over. It returns the length and header of each message, in the order of
    /// the receives.
    ///
    /// ```
    /// # use btl::{Node, Peer, Tag};
    /// fn swap(node: &mut Node, peer: Peer, ours: &[u8], theirs: &mut [u8]) -> btl::Result<usize> {
    ///     let received = node.scope(None, |scope| {
    ///         scope.receive(peer, Tag::new(1), theirs)?;
    ///         scope.send(peer, Tag::new(1), ours)
    ///     })?;
    ///     Ok(received[0].len)
    /// }
    /// ```
    ///
    /// Events that are not the scope's are kept for the next handler, and their messages for the
    /// next scope's receives too. So a peer may be a step ahead. A handler that gets such a
    /// message calls [`Message::set_aside`](crate::Message::set_aside).
    ///
    /// A slice cannot be used, or freed, before the call returns:
    ///
    /// ```compile_fail,E0597
    /// # fn f(node: &mut btl::Node, peer: btl::Peer) -> btl::Result<Vec<btl::Received>> {
    /// node.scope(None, |scope| {
    ///     let data = vec![0; 1 << 20];
    ///     scope.send(peer, btl::Tag::new(1), &data)
    /// })
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0506
    /// # fn f(node: &mut btl::Node, peer: btl::Peer, data: &mut [u8]) -> btl::Result<Vec<btl::Received>> {
    /// node.scope(None, |scope| {
    ///     scope.send(peer, btl::Tag::new(1), data)?;
    ///     data[0] = 1;
    ///     Ok(())
    /// })
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// The first error of `body` or of a transfer. The transfers that have not begun are then given
    /// up, and the others are waited for. [`Error::InboxFull`] means that a receive's message is
    /// behind `btl.inbox_limit` bytes of kept ones.
    ///
    /// [`Error::TimedOut`] if one wait takes longer than `timeout`, or [`Error::Woken`]. Each peer
    /// with a transfer that has begun is then [aborted](Node::abort), as it is after a panic.
    pub fn scope<'data>(
        &mut self,
        timeout: impl Into<Option<Duration>>,
        body: impl FnOnce(&mut Scope<'_, 'data>) -> Result<()>,
    ) -> Result<Vec<Received>> {
        self.mode.check()?;
        let mut scope = Scope {
            transfers: Transfers::default(),
            kept: std::mem::take(&mut self.kept),
            kept_completions: self.engine.set_kept_completions(0),
            lender: Lender::new(self),
            timeout: timeout.into(),
            data: PhantomData,
        };
        if let Err(error) = body(&mut scope) {
            scope.transfers.fail(error);
        }
        scope.finish(None)?;
        scope.send_last_frames()?;
        Ok(std::mem::take(&mut scope.transfers.received))
    }
}

impl<'data> Scope<'_, 'data> {
    /// [`Node::send_owned`] from a slice. No call of a scope answers would-block: a transfer that
    /// finds no room starts when there is some.
    pub fn send(&mut self, peer: Peer, tag: Tag, data: &'data [u8]) -> Result<()> {
        self.send_with_header(peer, tag, &[], data)
    }

    /// [`Node::send_with_header`] from a slice.
    pub fn send_with_header(
        &mut self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: &'data [u8],
    ) -> Result<()> {
        let payload = self.lend(peer, payload);
        let header = header.to_vec();
        self.start(peer, payload, move |node, payload| {
            node.send_with_header(peer, tag, &header, payload)
        })
    }

    /// Receives the peer's next message with this tag at the start of `buffer`.
    ///
    /// A message that is longer fails the scope with [`Error::BufferTooSmall`], and is kept.
    pub fn receive(&mut self, peer: Peer, tag: Tag, buffer: &'data mut [u8]) -> Result<()> {
        // Connect, so that the peer's death is noticed. An error is ignored, since the message of a
        // peer that has ended may still be here.
        let _ = self.lender.node.connect(peer);
        let buffer = self.lend_mut(peer, buffer);
        self.transfers.post(peer, tag, buffer);
        let Node {
            engine, set_aside, ..
        } = &mut *self.lender.node;
        self.transfers.end_postponement(engine);
        set_aside.extend(engine.take_set_aside().map(Kept));
        // Search `set_aside` first, since its messages are the older.
        for queue in [set_aside, &mut self.kept] {
            if let Some(at) = queue.iter().position(|it| it.is_message(peer, tag))
                && let Some(message) = queue.remove(at)
            {
                let offer = |event: Event<'_>| {
                    if let Some(unclaimed) = self.transfers.claim(event).and_then(Event::keep) {
                        queue.insert(at, unclaimed);
                    }
                };
                message.deliver(engine, &mut passive(offer));
                break;
            }
        }
        Ok(())
    }

    /// [`Node::put`] from a slice.
    pub fn put(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: &'data [u8],
    ) -> Result<()> {
        let (data, key) = (self.lend(peer, data), *key);
        self.start(peer, data, move |node, data| {
            node.put(peer, &key, offset, data)
        })
    }

    /// [`Node::get`] into a slice.
    pub fn get(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: &'data mut [u8],
    ) -> Result<()> {
        let (buffer, key) = (self.lend_mut(peer, buffer), *key);
        self.start(peer, buffer, move |node, buffer| {
            node.get(peer, &key, offset, buffer)
        })
    }

    /// Moves the transfers on without waiting, as between two pieces of a computation.
    pub fn progress(&mut self) -> Result<()> {
        self.drive(Some(Duration::ZERO), None)
    }

    /// Waits for the transfers so far. All other events go to `handler`, and are not kept.
    pub fn wait(&mut self, mut handler: impl FnMut(Event<'_>)) -> Result<()> {
        self.return_kept_events();
        self.finish(Some(&mut handler))
    }

    fn lend(&mut self, peer: Peer, data: &'data [u8]) -> Buffer {
        // SAFETY: `'data` outlasts the call that owns this scope, and so the lender.
        unsafe { self.lender.lend(peer, NonNull::from(data), false) }
    }

    fn lend_mut(&mut self, peer: Peer, data: &'data mut [u8]) -> Buffer {
        // SAFETY: as in `lend`, and the borrow is mutable.
        unsafe { self.lender.lend(peer, NonNull::from(data), true) }
    }

    fn start(&mut self, peer: Peer, buffer: Buffer, start: impl Start) -> Result<()> {
        self.transfers.start(self.lender.node, peer, buffer, start)
    }

    fn finish(&mut self, mut handler: Handler<'_>) -> Result<()> {
        let deadline = Deadline::after(self.timeout);
        // What has already ended is collected even if there is nothing to wait for.
        self.drive(
            Some(Duration::ZERO),
            handler.as_mut().map(|it| &mut **it as _),
        )?;
        while !self.transfers.are_over()
            && let Ok(()) = self.wait_once(&deadline, handler.as_mut().map(|it| &mut **it as _))
        {
        }
        self.transfers.error.clone().map_or(Ok(()), Err)
    }

    /// The caller may now compute, while a peer's own scope waits for an answer that has found no
    /// room yet. A peer that is not waiting may make none, so this lasts at most `btl.linger`.
    fn send_last_frames(&mut self) -> Result<()> {
        let mut deadline = None;
        for peer in self.lender.peers() {
            while !(self.lender.node.engine.has_answered(peer) && self.lender.node.flush_peer(peer))
            {
                let linger = self.lender.node.engine.config().linger;
                let limit = Some(linger.min(self.timeout.unwrap_or(linger)));
                if deadline
                    .get_or_insert(Deadline::after(limit))
                    .check()
                    .is_err()
                {
                    return Ok(());
                }
                self.drive(Some(DRAIN_INTERVAL), None)?;
            }
        }
        Ok(())
    }

    /// An error ends all the scope's waiting.
    fn wait_once(&mut self, deadline: &Deadline, handler: Handler<'_>) -> Result<()> {
        let woken = self
            .kept
            .iter()
            .position(|it| matches!(it.0, Notice::Woken));
        if woken.and_then(|at| self.kept.remove(at)).is_some() {
            self.transfers.interrupt(Error::Woken);
        }
        let limits = [deadline.left(), self.transfers.postponement_left()];
        let waited = (self.transfers.interruption.clone().map_or(Ok(()), Err))
            .and_then(|()| deadline.check())
            .and_then(|()| self.drive(limits.into_iter().flatten().min(), handler));
        waited.inspect_err(|error| self.transfers.interrupt(error.clone()))
    }

    fn drive(&mut self, timeout: Option<Duration>, mut handler: Handler<'_>) -> Result<()> {
        let (node, transfers, kept) = (&mut *self.lender.node, &mut self.transfers, &mut self.kept);
        let completions = &mut self.kept_completions;
        node.wait(timeout, |event| {
            match (transfers.claim(event), &mut handler) {
                (Some(Event::Woken), _) => kept.push_back(Kept(Notice::Woken)),
                (Some(Event::Writable(peer)), None)
                    if kept.iter().any(|it| it.is_writable(peer)) => {}
                (Some(event), Some(handler)) => handler(event),
                (Some(event), None) => {
                    *completions += usize::from(matches!(event, Event::Completed(_)));
                    kept.extend(transfers.postpone(event).and_then(Event::keep));
                }
                (None, _) => {}
            }
        })?;
        transfers.start_waiting(node);
        transfers.review(&mut node.engine);
        Ok(())
    }

    /// Hands the node what was kept or postponed, for its next handler.
    fn return_kept_events(&mut self) {
        let node = &mut *self.lender.node;
        self.kept.append(&mut node.kept);
        node.kept = std::mem::take(&mut self.kept);
        (node.engine).set_kept_completions(std::mem::take(&mut self.kept_completions));
        self.transfers.end_postponement(&mut node.engine);
    }
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        let busy = self.transfers.give_up();
        let mut unfinished = self.lender.borrowers();
        if !(busy.is_empty() && unfinished.is_empty()) {
            unfinished.extend(busy);
            for peer in unfinished {
                // It fails for a peer that is gone. If the node is poisoned, the lender takes over.
                let _ = self.lender.node.abort(peer);
            }
            let _ = self.progress();
        }
        self.return_kept_events();
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
