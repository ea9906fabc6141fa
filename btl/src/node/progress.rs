//! One pass of work: poll the transports, then act on what they reported.

use std::cell::Cell;
use std::time::Duration;

use super::event::{Handler, ask, deliver};
use super::sink::{NodeSink, Receiver};
use super::wire::PeerWire;
use super::{Event, Node, Operations, Waker};
use crate::clock::Tick;
use crate::process::Process;
use crate::protocol::{Notice, TransportId};
use crate::{Peer, Result};

impl Node {
    /// Does whatever can be done without waiting, and returns how many events `handler` was given.
    ///
    /// # Errors
    ///
    /// [`Error::Poisoned`](crate::Error::Poisoned) if a handler has panicked before, and
    /// [`Error::Forked`](crate::Error::Forked) in a forked child. What goes wrong with a peer is
    /// an [`Event`], never an error of this call.
    pub fn progress(&mut self, handler: impl FnMut(Event<'_>)) -> Result<usize> {
        let events = Cell::new(0);
        let handler = &mut counting(&events, self.engine.process(), passive(handler));
        self.mode.enter_handler()?;
        self.pass(handler);
        self.mode.leave_handler();
        Ok(events.get())
    }

    /// [`Node::poll`], after a [`Node::service`] if the last was a while ago.
    #[inline]
    pub(super) fn pass(&mut self, handler: &mut impl Handler) {
        self.end_batch();
        self.engine.set_moved(false);
        if self.has_older_events() {
            self.catch_up(handler);
        }
        if Tick::now() != self.tick || self.service_now {
            self.service(Some(Duration::ZERO), handler);
        }
        self.poll(handler);
    }

    /// Whether calls that had no handler have left something for one.
    #[inline]
    pub(super) fn has_older_events(&self) -> bool {
        !self.kept.is_empty() || self.engine.has_output() || self.engine.has_backlog()
    }

    /// Delivers what is older than anything that the transports have.
    #[inline(never)]
    fn catch_up(&mut self, handler: &mut impl Handler) {
        self.engine.set_kept_completions(0);
        while let Some(event) = self.kept.pop_front() {
            event.deliver(&mut self.engine, handler);
        }
        deliver(&mut self.engine, handler);
        while let Some((peer, backlog)) = self.engine.next_backlog() {
            let engine = &mut self.engine;
            let failure = backlog.replay(|label, data| handler.frame(engine, peer, label, data));
            if let Some(cause) = failure {
                engine.failed(peer, cause);
            }
        }
    }

    /// The fast path, which makes no system call of its own.
    #[inline]
    pub(super) fn poll(&mut self, handler: &mut impl Handler) {
        for (id, transport) in self.transports.iter_mut().enumerate() {
            if self.engine.is_active(TransportId(id))
                && transport.module.progress(&mut NodeSink {
                    engine: &mut self.engine,
                    unanswered: &mut self.unanswered,
                    transport: TransportId(id),
                    receiver: handler,
                })
            {
                self.engine.set_moved(true);
            }
        }
        if self.engine.has_pending_work() {
            self.work_off(handler);
        }
    }

    /// Waits up to `timeout` for a descriptor, then services the transports that are due.
    #[inline(never)]
    pub(super) fn service(&mut self, timeout: Option<Duration>, receiver: &mut impl Receiver) {
        let simulated = self.clock.is_manual();
        self.service_now = simulated;
        let mark_due = |id: TransportId| self.transports[id.0].due = true;
        let has_sockets = simulated || self.poller.wait(timeout, mark_due);
        self.tick = Tick::now();
        self.engine.set_time(self.tick);
        if self.poller.waker.as_ref().is_some_and(Waker::take) {
            self.engine.notify(Notice::Woken);
        }
        let now = self.clock.now();
        for (id, transport) in self.transports.iter_mut().enumerate() {
            let due = std::mem::take(&mut transport.due);
            if due || simulated || transport.module.deadline().is_some_and(|at| at <= now) {
                let sink = &mut NodeSink {
                    engine: &mut self.engine,
                    unanswered: &mut self.unanswered,
                    transport: TransportId(id),
                    receiver,
                };
                transport.module.service(now, sink);
            }
        }
        self.add_introduced();
        self.run_services(has_sockets, now, receiver);
        self.revoke_dropped();
        self.engine.enforce_revocations(now);
        self.check_unanswered(now);
        self.check_stalls(now);
    }

    /// Hands `receiver` all that has arrived from one connected peer.
    pub(super) fn poll_peer(&mut self, peer: Peer, receiver: &mut impl Receiver) {
        if let Some(transport) = self.engine.transport(peer) {
            self.engine.set_time(Tick::now());
            let sink = &mut NodeSink {
                engine: &mut self.engine,
                unanswered: &mut self.unanswered,
                transport,
                receiver,
            };
            self.transports[transport.0].module.poll_peer(peer, sink);
        }
    }

    #[inline(never)]
    fn work_off(&mut self, handler: &mut impl Handler) {
        loop {
            self.run_deferred();
            for _ in 0..self.engine.listed_count() {
                if let Some(peer) = self.engine.next_listed() {
                    self.take_turn(peer, handler);
                }
            }
            self.flush_all();
            if !self.engine.has_output() {
                return;
            }
            self.engine.set_moved(true);
            deliver(&mut self.engine, handler);
        }
    }

    fn take_turn(&mut self, peer: Peer, handler: &mut impl Handler) {
        if let Some(mut wire) = PeerWire::new(&self.engine, &mut self.transports, peer) {
            while let Some(question) = self.engine.next_offer(peer) {
                let choice = ask(&mut self.engine, handler, &question);
                self.engine.answer(question, choice, Some(&mut wire));
            }
            self.engine.turn(peer, &mut wire);
        }
        if self.engine.is_leaving(peer) {
            self.advance_goodbye(peer, handler);
        }
    }

    /// Has the transports send what they hold back, for every peer.
    #[inline]
    pub(super) fn flush_all(&mut self) {
        while let Some(peer) = self.engine.next_unflushed() {
            self.flush_peer(peer);
        }
    }

    /// Has the transport send what it holds back, and answers whether all of that has left.
    pub(super) fn flush_peer(&mut self, peer: Peer) -> bool {
        let wire = PeerWire::new(&self.engine, &mut self.transports, peer);
        let wire = wire.filter(|_| self.engine.is_connected(peer));
        wire.is_none_or(|wire| wire.module.flush(peer))
    }
}

/// A handler that takes only the event.
#[inline]
pub(super) fn passive(mut handler: impl FnMut(Event<'_>)) -> impl Handler {
    std::convert::identity(
        #[inline(always)]
        move |_: &mut Operations<'_>, event: Event<'_>| handler(event),
    )
}

/// Counts the events that pass through to `handler`.
///
/// # Panics
///
/// If the handler forks and the child returns from it. Only unwinding can keep that child out of
/// the transport that called the handler, whose rings are its parent's.
#[inline]
pub(super) fn counting(
    events: &Cell<usize>,
    process: Process,
    mut handler: impl Handler,
) -> impl Handler {
    // An event that is built in memory and read back costs more than the rest of its delivery.
    // The call is there because only an argument may have an attribute.
    std::convert::identity(
        #[inline(always)]
        move |node: &mut Operations<'_>, event: Event<'_>| {
            events.set(events.get() + 1);
            handler(node, event);
            assert!(
                process.is_current(),
                "a forked child has returned from a btl event handler"
            );
        },
    )
}
