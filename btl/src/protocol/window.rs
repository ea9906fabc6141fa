//! One-sided operations, at the node that starts them.
//!
//! The first operation on a region *attaches* to it: the owner checks the key, and answers with
//! the terms and perhaps a ticket for the transport. Every operation is checked against those
//! terms here, so a device never sees one that it would answer by breaking the connection. To
//! revoke the region the owner asks for the window to be closed, and waits until it is.
//!
//! The key of a *published* region has the terms and the tickets in it, so nobody attaches.

use std::sync::atomic::Ordering;

use super::attachments::Window;
use super::frame::{Atomic, AtomicRoute, Frame};
use super::op::{Op, Stage, Task};
use super::wire::{Step, Writer};
use super::{Engine, Flow, Shared, Violation, Wire};
use crate::clock::Tick;
use crate::copy::copy_incoming;
use crate::region::{Approach, Narrowing};
use crate::transport::{Import, Ticket, Volatile, Work};
use crate::{Access, Buffer, Error, OpId, Peer};

/// Tracks whether the peer is alive, since loads and stores on its mapped memory succeed even after
/// it has died.
#[derive(Default)]
pub(super) struct Mapped {
    /// When the peer was last found alive.
    checked: Tick,
    /// Whether its memory has been touched since the last flush.
    unconfirmed: bool,
}

impl Mapped {
    /// Whether the peer has outlived every access so far.
    pub(super) fn confirm(&mut self, wire: &mut impl Wire) -> bool {
        self.unconfirmed = self.unconfirmed && !wire.is_alive();
        !self.unconfirmed
    }
}

impl Atomic {
    /// Does the atomic on this processor. `None` if there is no aligned word at `offset`.
    pub(super) fn apply(self, memory: &Buffer<Volatile>, offset: usize) -> Option<u64> {
        let word = memory.word(offset)?;
        Some(match self {
            Self::FetchAdd(amount) => word.fetch_add(amount, Ordering::SeqCst),
            Self::CompareSwap { expected, new } => word
                .compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })
    }
}

impl Flow {
    /// The next bytes of the oldest get that the peer is answering in frames.
    pub(super) fn on_data(&mut self, shared: &mut Shared, data: &[u8]) -> Result<(), Violation> {
        let op = self.gets.front().and_then(|&id| self.ops.get_mut(id));
        let Some(Op {
            id,
            task: Task::Get { buffer, .. },
            ..
        }) = op
        else {
            return Err(Violation::Unexpected("answer to a get"));
        };
        let room = buffer[self.got..].get_mut(..data.len());
        copy_incoming(room.ok_or(Violation::Overrun)?, data);
        self.got += data.len();
        if self.got == buffer.len() {
            let id = *id;
            self.got = 0;
            self.gets.pop_front();
            self.complete(shared, id, Ok(0));
        }
        Ok(())
    }

    /// Starts the put, get or atomic at the head of the queue.
    pub(super) fn start_one_sided(
        &mut self,
        shared: &mut Shared,
        writer: &mut Writer<'_, impl Wire>,
        id: OpId,
    ) -> Result<Step, Violation> {
        let peer = self.peer;
        let op = self.ops.queued(id);
        let (target, span) = op.task.target().expect("the operation is one-sided");
        let (name, approach) = (target.place.name, op.approach());
        if let Some(Approach::Published(tickets)) = approach {
            let ticket = (writer.wire.own_ticket(tickets)).filter(|_| span.needs != Access::ATOMIC);
            return Ok(match ticket {
                _ if span.len == 0 => self.finish_head(shared, id, Ok(0)),
                Some(ticket) if self.start_in_transport(writer, id, &ticket) => Step::Moved,
                _ => self.start_in_frames(writer, id),
            });
        }
        let open = match self.windows.get_mut(name) {
            None => {
                let narrowing = match approach {
                    Some(Approach::Attach(narrowing)) => *narrowing,
                    _ => Narrowing::default(),
                };
                (self.windows).begin(name, shared.config.max_attachments, &mut self.control);
                self.control.push_frame(Frame::Attach(name, narrowing));
                return Ok(Step::Idle);
            }
            Some(Window::Attaching) => return Ok(Step::Idle),
            Some(&mut Window::Denied(denial)) => {
                self.windows.forget(name);
                return Ok(self.finish_head(shared, id, Err(denial.into_error(peer))));
            }
            Some(Window::Open(open)) => open,
        };
        // A window that was used only once is the first to be closed.
        open.is_recent = open.import.is_some();

        let grant = &open.grant;
        let import =
            open.import
                .get_or_insert_with(|| match (&grant.ticket, grant.len.try_into()) {
                    (Some(ticket), Ok(len)) => writer.wire.import(ticket, len, grant.access),
                    _ => Import::Frames,
                });
        let is_atomic = span.needs == Access::ATOMIC;
        let mixed = match grant.atomics {
            AtomicRoute::Refused => is_atomic,
            AtomicRoute::TicketOnly => is_atomic && !matches!(import, Import::Native),
            AtomicRoute::Frames | AtomicRoute::Either => false,
        };
        let allowed = if open.revoked {
            Err(Error::RegionRevoked { peer })
        } else if mixed {
            Err(Error::MixedAtomics { peer })
        } else {
            span.check(grant.len, grant.access)
        };
        if allowed.is_err() || span.len == 0 {
            return Ok(self.finish_head(shared, id, allowed.map(|()| 0)));
        }

        let by_ticket = !is_atomic || grant.atomics != AtomicRoute::Frames;
        let step = match (import, grant.ticket) {
            (Import::Mapped(memory), _) if by_ticket => {
                // Wait: the transport is about to report the failure, which ends the operation.
                if !writer.wire.may_access(&mut self.mapped.checked) {
                    return Ok(Step::Idle);
                }
                self.mapped.unconfirmed = true;
                let previous = op.task.apply(memory, span.offset as usize);
                writer.spend(span.len as usize);
                return Ok(self.finish_head(shared, id, Ok(previous.ok_or(Violation::Ticket)?)));
            }
            (Import::Native, Some(ticket)) if by_ticket => {
                let started = self.start_in_transport(writer, id, &ticket);
                started.then_some(Step::Moved).ok_or(Violation::Ticket)?
            }
            _ => self.start_in_frames(writer, id),
        };
        if let (Step::Moved, Some(Window::Open(open))) = (step, self.windows.get_mut(name)) {
            open.in_flight += 1;
        }
        Ok(step)
    }

    /// Answers whether the transport has taken the operation.
    fn start_in_transport(
        &mut self,
        writer: &mut Writer<'_, impl Wire>,
        id: OpId,
        ticket: &Ticket,
    ) -> bool {
        let op = self.ops.queued(id);
        let (_, span) = op.task.target().expect("the operation is one-sided");
        if let Err(work) = writer.wire.start(id, ticket, span.offset, op.task.work()) {
            op.task.take_back(work);
            return false;
        }
        writer.spend(0);
        op.stage = Stage::Started;
        self.writes += usize::from(span.needs != Access::READ);
        self.queues.pop_op(id);
        true
    }

    fn start_in_frames(&mut self, writer: &mut Writer<'_, impl Wire>, id: OpId) -> Step {
        let op = self.ops.queued(id);
        let (target, span) = op.task.target().expect("the operation is one-sided");
        if !writer.send_frame(match op.task {
            Task::Put { .. } => Frame::Put(id, target.place, span.len),
            Task::Atomic { atomic, .. } => Frame::Atomic(id, target.place, atomic),
            _ => Frame::Get(id, target.place, span.len),
        }) {
            return Step::Full;
        }
        op.stage = Stage::Sent;
        if span.needs == Access::READ {
            self.gets.push_back(id);
        } else if span.needs == Access::WRITE {
            self.streaming = Some((id, 0));
        }
        self.queues.pop_op(id);
        Step::Moved
    }
}

impl Engine {
    /// The fast path: does an operation on mapped memory at once if nothing has to go first, with
    /// no place in the peer's queue. It gives what [`Engine::report_applied`] takes.
    #[inline]
    pub(crate) fn apply_directly(
        &mut self,
        peer: Peer,
        task: &mut Task,
        wire: &mut impl Wire,
    ) -> Option<u64> {
        let flow = self.links.flow(peer).filter(|flow| flow.direct_below > 0)?;
        let (target, span) = task.target()?;
        let Window::Open(open) = flow.windows.get_mut(target.place.name)? else {
            return None;
        };
        let (Some(Import::Mapped(memory)), grant) = (&open.import, &open.grant) else {
            return None;
        };
        let is_allowed = !open.revoked
            && (span.needs != Access::ATOMIC || grant.atomics == AtomicRoute::Either)
            && span.check(grant.len, grant.access).is_ok();
        (is_allowed && wire.may_access(&mut flow.mapped.checked)).then_some(())?;
        let previous = task.apply(memory, span.offset as usize)?;
        (open.is_recent, flow.mapped.unconfirmed) = (true, true);
        flow.traffic.count_one_sided(Some(span.len));
        Some(previous)
    }

    #[inline]
    pub(crate) fn report_applied(
        &mut self,
        peer: Peer,
        task: Task,
        context: u64,
        previous: u64,
    ) -> OpId {
        let id = self.shared.serial.next();
        task.report((id, peer, context), &mut self.shared, Ok(previous));
        id
    }
}

impl Task {
    /// Does a one-sided operation by loads and stores, giving an atomic's previous value.
    #[inline]
    fn apply(&mut self, memory: &Buffer<Volatile>, offset: usize) -> Option<u64> {
        match self {
            Self::Put { data, .. } => memory.write(offset, data).map(|()| 0),
            Self::Get { buffer, .. } => memory.read(offset, buffer).map(|()| 0),
            Self::Atomic { atomic, .. } => atomic.apply(memory, offset),
            Self::Send { .. } | Self::Flush => None,
        }
    }

    /// A one-sided operation as a transport takes it.
    fn work(&mut self) -> Work {
        match self {
            Self::Put { data, .. } => Work::Put(data.share()),
            Self::Get { buffer, .. } => Work::Get(std::mem::take(buffer)),
            Self::Atomic { atomic, .. } => match *atomic {
                Atomic::FetchAdd(amount) => Work::FetchAdd(amount),
                Atomic::CompareSwap { expected, new } => Work::CompareSwap { expected, new },
            },
            Self::Send { .. } | Self::Flush => unreachable!("the operation is one-sided"),
        }
    }

    fn take_back(&mut self, work: Work) {
        if let (Self::Get { buffer, .. }, Work::Get(landing)) = (self, work) {
            *buffer = landing;
        }
    }
}
