//! One-sided operations, at the node that starts them.
//!
//! The first operation on a region *attaches* to it: the owner checks the key, and answers with
//! the terms and perhaps a ticket for the transport. Every operation is checked against those
//! terms here, so a device never sees one that it would answer by breaking the connection. To
//! revoke the region the owner asks for the window to be closed, and waits until it is.

use std::collections::btree_map::Entry;
use std::sync::atomic::Ordering;

use super::flow::Flow;
use super::frame::{Atomic, AtomicRoute, Denial, Frame, Grant};
use super::op::{Op, Stage, Task};
use super::outbound::Step;
use super::wire::Writer;
use super::{Shared, Violation, Wire};
use crate::clock::Tick;
use crate::transport::{Import, Landing, Memory, RegionId, Work};
use crate::{Access, Error, OpId};

/// This node's way into one region of a peer.
pub(super) enum Window {
    Attaching,
    Denied(Denial),
    Open(Box<Open>),
}

pub(super) struct Open {
    secret: Option<u64>,
    grant: Grant,
    /// `None` until the transport has seen the ticket.
    import: Option<Import>,
    in_flight: usize,
    revoked: bool,
}

/// Loads and stores on a peer's memory succeed whatever has become of the peer, so it is asked.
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
    pub(super) fn apply(self, memory: &Memory, offset: usize) -> Option<u64> {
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
    pub(super) fn on_attached(
        &mut self,
        region: RegionId,
        answer: Result<Grant, Denial>,
    ) -> Result<(), Violation> {
        let Some(window @ Window::Attaching) = self.windows.get_mut(&region) else {
            return Err(Violation::Unexpected("grant"));
        };
        *window = answer.map_or_else(Window::Denied, |grant| {
            Window::Open(Box::new(Open {
                secret: None,
                grant,
                import: None,
                in_flight: 0,
                revoked: false,
            }))
        });
        Ok(())
    }

    pub(super) fn on_revoke(&mut self, region: RegionId) -> Result<(), Violation> {
        let Some(Window::Open(open)) = self.windows.get_mut(&region) else {
            return Err(Violation::Unexpected("revocation"));
        };
        open.revoked = true;
        self.close_if_revoked(region);
        Ok(())
    }

    /// An operation on the region is no longer in flight.
    pub(super) fn leave_window(&mut self, region: RegionId) {
        if let Some(Window::Open(open)) = self.windows.get_mut(&region) {
            open.in_flight -= 1;
            self.close_if_revoked(region);
        }
    }

    fn close_if_revoked(&mut self, region: RegionId) {
        if let Entry::Occupied(window) = self.windows.entry(region)
            && matches!(window.get(), Window::Open(open) if open.revoked && open.in_flight == 0)
        {
            window.remove();
            self.control.push_frame(Frame::Detached(region));
        }
    }

    /// The next bytes of the oldest get that the peer is answering in frames.
    pub(super) fn on_data(&mut self, shared: &mut Shared, data: &[u8]) -> Result<(), Violation> {
        let op = self.gets.front().and_then(|&id| self.ops.get_mut(id));
        let Some(Op {
            id,
            task: Task::Get { buffer, filled, .. },
            ..
        }) = op
        else {
            return Err(Violation::Unexpected("answer to a get"));
        };
        let room = buffer[*filled..].get_mut(..data.len());
        room.ok_or(Violation::Overrun)?.copy_from_slice(data);
        *filled += data.len();
        if *filled == buffer.len() {
            let id = *id;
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
        let region = target.place.region;
        let open = match self.windows.get_mut(&region) {
            None => {
                self.windows.insert(region, Window::Attaching);
                self.control
                    .push_frame(Frame::Attach(region, target.secret));
                return Ok(Step::Idle);
            }
            Some(Window::Attaching) => return Ok(Step::Idle),
            Some(&mut Window::Denied(denial)) => {
                self.windows.remove(&region);
                let error = match denial {
                    Denial::NotRegistered => Error::NotRegistered { peer },
                    Denial::Revoked => Error::RegionRevoked { peer },
                };
                return Ok(self.finish_head(shared, id, Err(error)));
            }
            Some(Window::Open(open)) => open,
        };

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
        // The operation that asked for the window is the first to find it open.
        let allowed = if *open.secret.get_or_insert(target.secret) != target.secret {
            Err(Error::NotRegistered { peer })
        } else if open.revoked {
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
        match (import, &grant.ticket) {
            (Import::Mapped(memory), _) if by_ticket => {
                // The failure that ends the operation is on its way.
                if !writer.wire.may_access(&mut self.mapped.checked) {
                    return Ok(Step::Idle);
                }
                self.mapped.unconfirmed = true;
                let previous = op.task.apply(memory, span.offset as usize);
                writer.spend(span.len as usize);
                return Ok(self.finish_head(shared, id, Ok(previous.ok_or(Violation::Ticket)?)));
            }
            (Import::Native, Some(ticket)) if by_ticket => {
                if let Err(work) = writer.wire.start(id, ticket, span.offset, op.task.work()) {
                    op.task.take_back(work);
                    return Err(Violation::Ticket);
                }
                writer.spend(0);
                op.stage = Stage::Started;
                self.writes += usize::from(span.needs != Access::READ);
            }
            _ => {
                let taken = match op.task {
                    Task::Put { .. } => writer.send_frame(Frame::Put(id, target.place, span.len)),
                    Task::Atomic { atomic, .. } => {
                        writer.send_frame(Frame::Atomic(id, target.place, atomic))
                    }
                    _ => writer.send_frame(Frame::Get(id, target.place, span.len)),
                };
                if !taken {
                    return Ok(Step::Full);
                }
                op.stage = Stage::Sent;
                if span.needs == Access::READ {
                    self.gets.push_back(id);
                } else if span.needs == Access::WRITE {
                    self.streaming = Some((id, 0));
                }
            }
        }
        open.in_flight += 1;
        self.queues.pop_op(id);
        Ok(Step::Moved)
    }
}

impl Task {
    /// Does a one-sided operation by loads and stores, giving an atomic's previous value.
    fn apply(&mut self, memory: &Memory, offset: usize) -> Option<u64> {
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
            Self::Put { data, .. } => Work::Put(data.clone()),
            Self::Get { buffer, .. } => Work::Get(Landing::Heap(std::mem::take(buffer))),
            Self::Atomic { atomic, .. } => match *atomic {
                Atomic::FetchAdd(amount) => Work::FetchAdd(amount),
                Atomic::CompareSwap { expected, new } => Work::CompareSwap { expected, new },
            },
            Self::Send { .. } | Self::Flush => unreachable!("the operation is one-sided"),
        }
    }

    fn take_back(&mut self, work: Work) {
        if let (Self::Get { buffer, .. }, Work::Get(Landing::Heap(landing))) = (self, work) {
            *buffer = landing;
        }
    }
}
