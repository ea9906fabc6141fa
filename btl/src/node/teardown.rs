//! Deleting peers and closing the node: deliver first, then say goodbye, then release.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use super::event::{Handler, deliver};
use super::wire::PeerWire;
use super::{Event, Node};
use crate::help::show;
use crate::protocol::{Choice, Notice};
use crate::{Completion, Error, HELP, Peer, Result};

impl Node {
    /// Deletes peers: delivers what was accepted for them, tells them, and releases all they used.
    ///
    /// `Ok` means that each of them was alive and held every message. A peer need not call anything
    /// for that, unless it has a long message to take or no room. One that has not answered the
    /// goodbye is listened to for `btl.linger`, in case it is about to close too.
    ///
    /// The call blocks for at most `btl.close_timeout`. Events that come up meanwhile, the
    /// completions of these peers' operations among them, are kept for the next `progress`, and
    /// long messages land in memory of the layer's, whatever `btl.allocation_limit` says. To
    /// handle them yourself use [`Node::begin_del_procs`], which does not block.
    ///
    /// # Errors
    ///
    /// [`Error::StalePeer`], and nothing is deleted. Or the first reason why something was not
    /// delivered, such as a refusal, [`Error::PeerLost`], [`Error::Undelivered`] or
    /// [`Error::CloseTimeout`]; then all the peers are deleted nonetheless. A loss that
    /// [`Event::Lost`] has reported is not reported again.
    pub fn del_procs(&mut self, peers: &[Peer]) -> Result<()> {
        self.begin_del_procs(peers)?;
        let mut kept = VecDeque::new();
        let result = self.await_deletions(peers, |event| kept.extend(event.keep()));
        self.kept = kept;
        result
    }

    /// Starts deleting peers, as [`Node::del_procs`] does, and returns at once.
    ///
    /// They take no new operations. Each gets an [`Event::Deleted`] when it is gone.
    ///
    /// # Errors
    ///
    /// [`Error::StalePeer`], and nothing is deleted.
    pub fn begin_del_procs(&mut self, peers: &[Peer]) -> Result<()> {
        self.begin_del_procs_within(peers, None)
    }

    /// [`Node::begin_del_procs`], with `timeout` in place of the node's close timeout.
    pub(crate) fn begin_del_procs_within(
        &mut self,
        peers: &[Peer],
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.begin_call()?;
        peers.iter().try_for_each(|&peer| self.engine.check(peer))?;
        let now = self.clock.now();
        let timeout = timeout.unwrap_or(self.engine.config().close_timeout);
        for &peer in peers {
            self.engine.delete(peer, now, timeout);
        }
        Ok(())
    }

    /// Deletes a peer at once, whatever it is doing, and whether or not it is being deleted.
    ///
    /// Nothing more is sent to it or read from it. It gets the messages that had already left, and
    /// then [`Event::Lost`]. The next `progress` or `wait` has the completion of each operation,
    /// with [`Error::Aborted`] and its buffer, and then [`Event::Deleted`].
    ///
    /// # Errors
    ///
    /// [`Error::StalePeer`].
    pub fn abort(&mut self, peer: Peer) -> Result<()> {
        self.begin_call()?;
        self.engine.check(peer)?;
        self.engine.abort(peer);
        self.finish_call();
        Ok(())
    }

    /// Drops the node at once as a failure, as a panic would. Its peers get [`Event::Lost`].
    pub fn abandon(mut self) {
        self.is_abandoned = true;
    }

    /// Replaces `btl.close_timeout` for the deletions that begin from now on, in
    /// [`Node::del_procs`], [`Node::close`] or a drop. It is at most a day.
    pub fn set_close_timeout(&mut self, timeout: Duration) {
        self.engine.set_close_timeout(timeout);
    }

    /// Deletes all peers, as [`Node::del_procs`] does, and releases everything.
    ///
    /// Dropping the node does the same, but can only warn.
    ///
    /// # Errors
    ///
    /// Those of `del_procs`, and any loss that only a handler would have been told of, such as a
    /// failed operation. Messages that still arrive are discarded: their sender gets
    /// [`Event::Undelivered`] or, if it may have left already, this call fails with
    /// [`Error::Unreceived`].
    pub fn close(self) -> Result<()> {
        { self }.close_without_handler()
    }

    /// [`Node::close`] with a handler for the last events, among them the messages that still
    /// arrive and the completion of every operation in flight.
    pub fn close_with(mut self, handler: impl FnMut(Event<'_>)) -> Result<()> {
        self.delete_all(handler)
    }

    fn close_without_handler(&mut self) -> Result<()> {
        let mut losses = Losses::default();
        let deleted = self.delete_all(|event| losses.note(event));
        deleted.and(losses.into_result())
    }

    fn delete_all(&mut self, handler: impl FnMut(Event<'_>)) -> Result<()> {
        self.end_services();
        let peers: Vec<Peer> = self.engine.peers().collect();
        self.begin_del_procs(&peers)?;
        let deleted = self.await_deletions(&peers, handler);
        let mut losses = Losses::default();
        let set_aside = self.set_aside.drain(..).map(|kept| kept.0);
        for notice in set_aside.chain(self.engine.take_set_aside()) {
            if let Notice::Message(message) = notice {
                losses.note_message(message.peer);
            }
        }
        deleted.and(losses.into_result())
    }

    fn await_deletions(
        &mut self,
        peers: &[Peer],
        mut handler: impl FnMut(Event<'_>),
    ) -> Result<()> {
        let mut awaited: HashSet<Peer> = peers.iter().copied().collect();
        let mut outcome = Ok(());
        loop {
            let timeout = awaited.is_empty().then_some(Duration::ZERO);
            self.wait(timeout, |event| match event {
                Event::Deleted { peer, result } if awaited.remove(&peer) => {
                    outcome = outcome.clone().and(result);
                }
                event => handler(event),
            })?;
            if awaited.is_empty() {
                return outcome;
            }
        }
    }

    /// Takes the goodbye to or from a peer as far as it can go now.
    #[inline(never)]
    pub(super) fn advance_goodbye(&mut self, peer: Peer, handler: &mut impl Handler) {
        if !self.goodbye_turn(peer, false) {
            return;
        }
        // The messages that have landed come before those that are read now.
        deliver(&mut self.engine, handler);
        let wire = PeerWire::new(&self.engine, &mut self.transports, peer);
        let is_alive = wire.is_some_and(|wire| wire.module.is_alive(peer));
        self.poll_peer(peer, handler);
        // Otherwise the transport is about to report the failure.
        if is_alive {
            self.goodbye_turn(peer, true);
        }
    }

    fn goodbye_turn(&mut self, peer: Peer, after_last_read: bool) -> bool {
        let now = self.clock.now();
        let wire = PeerWire::new(&self.engine, &mut self.transports, peer);
        wire.is_some_and(|mut wire| {
            (self.engine).advance_goodbye(peer, &mut wire, now, after_last_read)
        })
    }
}

/// The losses among the events of a close that has no handler.
#[derive(Default)]
struct Losses {
    first_error: Option<Error>,
    first_sender: Option<Peer>,
    messages: u64,
}

impl Losses {
    fn note(&mut self, event: Event<'_>) {
        let error = match event {
            Event::Message(message) if message.tag().is_advisory() || message.discard() => return,
            Event::Message(message) => return self.note_message(message.peer()),
            Event::Incoming(incoming) => return *incoming.choice = Choice::Closing,
            Event::Dropped {
                error: Error::Aborted { .. },
                ..
            } => return,
            Event::Dropped { peer, .. } => return self.note_message(peer),
            Event::Undelivered { peer, messages } => Some(Error::Undelivered { peer, messages }),
            Event::Refused { error, .. } | Event::Lost { error, .. } => Some(error),
            Event::Completed(Completion { result, .. }) | Event::Deleted { result, .. } => {
                result.err()
            }
            Event::Writable(_) | Event::Left(_) | Event::Woken => None,
            Event::Joined { .. } | Event::Admitted(_) => None,
        };
        // Do not report the losses of an abort, which the caller asked for.
        let error = error.filter(|error| !matches!(error, Error::Aborted { .. }));
        self.first_error = self.first_error.take().or(error);
    }

    fn note_message(&mut self, peer: Peer) {
        self.first_sender.get_or_insert(peer);
        self.messages += 1;
    }

    fn into_result(self) -> Result<()> {
        let messages = self.messages;
        let unreceived = (self.first_sender).map(|peer| Error::Unreceived { peer, messages });
        self.first_error.or(unreceived).map_or(Ok(()), Err)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.mode.is_forked() {
            // The parent of this forked child still uses the connections and the devices.
            std::mem::forget((std::mem::take(&mut self.transports), self.services.take()));
            return;
        }
        // After a panic, send no goodbye, so that peers see a failure and not an orderly leave.
        if self.mode.check().is_ok()
            && !self.is_abandoned
            && !std::thread::panicking()
            && !self.clock.is_manual()
            && let Err(error) = self.close_without_handler()
        {
            show!(
                &self.help,
                HELP,
                "node dropped with undelivered messages",
                error
            );
        }
        self.help.report_repeats();
    }
}
