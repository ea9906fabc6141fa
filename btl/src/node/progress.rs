//! One round of work: poll the transports, then act on what they reported.

use std::cell::Cell;
use std::time::Duration;

use super::Node;
use crate::clock::Tick;
use crate::protocol::{Ending, Fetching, Receiver, State, Step, TransportId, Wire};
use crate::{Error, Event, Peer, Result};

impl Node {
    /// Does whatever can be done without waiting, and returns how many events `handler` was given.
    ///
    /// # Errors
    ///
    /// [`Error::Poisoned`] if a handler has panicked before. What goes wrong with a peer is an
    /// [`Event`], never an error of this call.
    pub fn progress(&mut self, handler: impl FnMut(Event<'_>)) -> Result<usize> {
        let events = Cell::new(0);
        let handler = &mut counting(&events, handler);
        self.enter_handler()?;
        self.round(handler);
        self.in_handler = false;
        Ok(events.get())
    }

    #[inline]
    pub(super) fn enter_handler(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.in_handler, true) {
            true => Err(Error::Poisoned),
            false => Ok(()),
        }
    }

    /// [`Node::poll`], and a look at the descriptors if the last was a while ago.
    #[inline]
    pub(super) fn round(&mut self, handler: &mut impl FnMut(Event<'_>)) {
        self.end_batch();
        self.batch.note_progress();
        self.engine.shared.moved = false;
        // What was put aside is older than anything that the transports have.
        self.engine.deliver(handler);
        let tick = Tick::now();
        if tick != self.tick || self.look_now {
            self.tick = tick;
            self.look(Some(Duration::ZERO), handler);
        }
        self.poll(handler);
    }

    /// The fast path, which makes no system call of its own.
    #[inline]
    pub(super) fn poll(&mut self, handler: &mut impl FnMut(Event<'_>)) {
        for (id, transport) in self.transports.iter_mut().enumerate() {
            if self.engine.active[id] > 0 {
                let engine = &mut self.engine;
                let sink = &mut Receiver {
                    engine,
                    transport: TransportId(id),
                    handler,
                };
                let moved = transport.module.progress(sink);
                self.engine.shared.moved |= moved;
            }
        }
        if self.engine.shared.has_notes() || !self.leaving.is_empty() {
            self.work_off(handler);
        }
    }

    /// Waits up to `timeout` for a descriptor, then services the transports that are due.
    #[inline(never)]
    pub(super) fn look(&mut self, timeout: Option<Duration>, handler: &mut impl FnMut(Event<'_>)) {
        let simulated = self.engine.shared.clock.is_manual();
        self.look_now = simulated;
        if !simulated {
            self.poller
                .wait(timeout, |id| self.transports[id.0].due = true);
        }
        let now = self.engine.shared.clock.now();
        for (id, transport) in self.transports.iter_mut().enumerate() {
            let due = std::mem::take(&mut transport.due);
            if due || simulated || transport.module.deadline().is_some_and(|at| at <= now) {
                let engine = &mut self.engine;
                let sink = &mut Receiver {
                    engine,
                    transport: TransportId(id),
                    handler,
                };
                transport.module.service(now, sink);
            }
        }
        self.engine.revoke_dropped();
    }

    #[inline(never)]
    fn work_off(&mut self, handler: &mut impl FnMut(Event<'_>)) {
        loop {
            self.do_chores();
            self.waits_for_pool = false;
            for _ in 0..self.engine.shared.listed.len() {
                if let Some(peer) = self.engine.shared.listed.pop_front() {
                    self.serve(peer, handler);
                }
            }
            for transport in self.transports.iter_mut().filter(|t| t.unflushed) {
                transport.unflushed = false;
                transport.module.flush();
            }
            self.advance_deletions();
            let shared = &mut self.engine.shared;
            if shared.ready.is_empty() && shared.chores.is_empty() {
                return;
            }
            shared.moved = true;
            self.engine.deliver(handler);
        }
    }

    /// Gives a listed peer its turn, and lists it again if it waits for something that nobody
    /// will report.
    fn serve(&mut self, peer: Peer, handler: &mut impl FnMut(Event<'_>)) {
        let mut again = false;
        let (links, shared) = (&mut self.engine.links, &mut self.engine.shared);
        if let Some(link) = links
            .get_mut(peer)
            .filter(|link| matches!(link.state, State::Up))
            && let Some(flow) = link.flow.as_mut().filter(|flow| flow.inbound.is_fetching())
        {
            self.transports[link.transport.0].unflushed = true;
            let module = &mut *self.transports[link.transport.0].module;
            match flow.advance_fetches(shared, &mut link.traffic, module, handler) {
                Ok(Fetching::Idle) => {}
                Ok(Fetching::Delivered) => again = true,
                Ok(Fetching::WaitsForPool) => (again, self.waits_for_pool) = (true, true),
                Err(violation) => self
                    .engine
                    .break_link(peer, Ending::Failed(violation.into())),
            }
        }
        again |= self.pump(peer);
        if let Some(flow) = self
            .engine
            .links
            .get_mut(peer)
            .and_then(|link| link.flow.as_mut())
        {
            flow.listed = false;
            if again {
                flow.list(&mut self.engine.shared);
            }
        }
    }

    /// Moves what it can of a peer's queue into its transport, and answers whether to try again
    /// in the next round. The peer stays listed if it was.
    pub(super) fn pump(&mut self, peer: Peer) -> bool {
        self.connect_if_needed(peer);
        let (links, shared) = (&mut self.engine.links, &mut self.engine.shared);
        let Some(link) = links.get_mut(peer) else {
            return false;
        };
        let Some(flow) = link.flow.as_deref_mut() else {
            return false;
        };
        let transport = &mut self.transports[link.transport.0];
        let wire = &mut Wire::new(&mut *transport.module, peer);
        let step = match link.state {
            State::Up => flow.pump(shared, wire, link.leaving.is_some()),
            State::Greeting(_) => Ok(flow.pump_control(wire)),
            State::Idle | State::Connecting => Ok(Step::Idle),
            State::Broken | State::Ended(_) => return false,
        };
        shared.moved |= wire.has_moved();
        transport.unflushed |= wire.has_moved();
        if flow.is_writable_again(shared) {
            flow.blocked = None;
            shared.emit(Event::Writable(peer));
        }
        let waits_for_handler = flow.blocked.is_some() && !shared.ready.is_empty();
        link.refresh();
        match step {
            Ok(step) => step != Step::Idle || waits_for_handler,
            Err(violation) => {
                self.engine
                    .break_link(peer, Ending::Failed(violation.into()));
                false
            }
        }
    }

    /// Pumps every listed peer, from a call that has no handler.
    pub(super) fn pump_listed(&mut self) {
        for at in 0..self.engine.shared.listed.len() {
            self.pump(self.engine.shared.listed[at]);
        }
    }

    pub(super) fn connect_if_needed(&mut self, peer: Peer) {
        if let Some(link) = self.engine.links.get(peer)
            && matches!(link.state, State::Idle)
            && link
                .flow
                .as_ref()
                .is_some_and(|flow| !flow.queue.is_empty())
        {
            self.start_connecting(peer);
        }
    }
}

/// Counts the events that pass through to `handler`.
#[inline]
pub(super) fn counting(
    events: &Cell<usize>,
    mut handler: impl FnMut(Event<'_>),
) -> impl FnMut(Event<'_>) {
    // An event that is built in memory and read back costs more than the rest of its delivery.
    // The call is there because only an argument may have an attribute.
    std::convert::identity(
        #[inline(always)]
        move |event: Event<'_>| {
            events.set(events.get() + 1);
            handler(event);
        },
    )
}
