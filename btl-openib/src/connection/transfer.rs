//! Gets, puts and atomics: split into chunks, and spread over the rails.

use std::collections::VecDeque;

use btl::transport::{Cause, Done, Sink, Work};
use btl::{Buffer, OpId};
use slab::Slab;

use super::Connection;
use super::chunk::{Chunk, Span, Stage};
use super::isolation::STAGE_LEN;
use super::rail_qp::{RailQp, Validation};
use super::ticket::{Keys, Pins};
use crate::host::Host;
use crate::verbs::{LocalKey, Operation, Piece, Remote, SendRequest, Verbs};

/// Shorter transfers are copied, unless their memory is a registered buffer.
const REGISTER_FROM: usize = 32 << 10;
/// Staged chunks up to this length use a send buffer, and so need not lock the node's pool.
const SMALL_STAGE: usize = 4 << 10;
const MAX_STAGE: usize = 256 << 10;
const MIN_STRIPE: usize = 64 << 10;
/// Keeps completions coming during a long transfer, which shows that the link is alive.
const MAX_CHUNK: usize = 4 << 20;

/// A connection's unfinished work.
pub(super) struct Transfers<V: Verbs> {
    all: Slab<Transfer<V>>,
    /// What is still to be posted, in order.
    pub(super) waiting: VecDeque<Span>,
    pub(super) timewait: Vec<Timewait>,
    pub(super) reads: u32,
    /// Send buffers that hold staged chunks.
    buffers: u32,
}

/// Parts of puts that a lost spare rail had not finished, until they can be sent again.
pub(super) struct Timewait {
    pub(super) position: usize,
    pub(super) ticks: u32,
    pub(super) spans: Vec<Span>,
}

struct Transfer<V: Verbs> {
    /// Before `work`, so that a registration goes before its memory.
    local: Option<Local<V>>,
    work: Work,
    id: OpId,
    remote: Keys,
    len: usize,
    finished: usize,
}

/// How the device reaches a transfer's local memory.
enum Local<V: Verbs> {
    Pinned(Pins<V>),
    /// A landing in the pool, which is registered as a whole.
    InPool,
    /// Through copies, on the first rail.
    Staged,
}

impl<V: Verbs> Transfers<V> {
    pub(super) fn new() -> Self {
        Self {
            all: Slab::new(),
            waiting: VecDeque::new(),
            timewait: Vec::new(),
            reads: 0,
            buffers: 0,
        }
    }

    pub(super) fn any_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn is_read(&self, span: &Span) -> bool {
        self.all[span.transfer].is_read()
    }

    /// The landings of unfinished gets. The queue pairs must be gone.
    pub(super) fn into_landings(self) -> impl Iterator<Item = (OpId, Buffer)> {
        self.all.into_iter().filter_map(|(_, transfer)| {
            drop(transfer.local);
            match transfer.work {
                Work::Get(landing) => Some((transfer.id, landing)),
                _ => None,
            }
        })
    }
}

impl<V: Verbs> Transfer<V> {
    /// Atomics count against a device's limit on reads too.
    fn is_read(&self) -> bool {
        !matches!(self.work, Work::Put(_))
    }

    /// Copies and atomics go on the first rail, and so do puts too short to be worth a flush.
    fn may_use(&self, rail_qp: &RailQp<V>) -> bool {
        let can_flush = self.len >= REGISTER_FROM && rail_qp.queue.depth() >= 2;
        rail_qp.flush.is_none()
            || rail_qp.validation == Validation::Done
                && !rail_qp.broken
                && !matches!(self.local, Some(Local::Staged))
                && (self.is_read() || can_flush)
    }

    fn operation(&self, remote: Remote) -> Operation {
        match self.work {
            Work::Get(_) => Operation::Read(remote),
            Work::Put(_) => Operation::Write(remote),
            Work::FetchAdd(add) => Operation::FetchAdd { remote, add },
            Work::CompareSwap { expected, new } => Operation::CompareSwap {
                remote,
                expected,
                new,
            },
        }
    }

    fn start(&mut self) -> *const u8 {
        match &mut self.work {
            Work::Get(landing) => landing.as_mut_ptr(),
            Work::Put(bytes) => bytes.as_ptr(),
            Work::FetchAdd(_) | Work::CompareSwap { .. } => std::ptr::null(),
        }
    }
}

impl<V: Verbs> Connection<V> {
    /// Queues work on the peer's memory at `remote`.
    pub(crate) fn queue_transfer(&mut self, id: OpId, remote: Keys, work: Work) {
        let len = match &work {
            Work::Get(landing) => landing.len(),
            Work::Put(bytes) => bytes.len(),
            Work::FetchAdd(_) | Work::CompareSwap { .. } => size_of::<u64>(),
        };
        let transfer = self.transfers.all.insert(Transfer {
            local: None,
            work,
            id,
            remote,
            len,
            finished: 0,
        });
        self.transfers.waiting.push_back(Span {
            transfer,
            offset: 0,
            len,
        });
    }

    /// Starts large work at once. Small work waits for the flush, and so can share a doorbell.
    pub(crate) fn start_transfers(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        let last = self.transfers.waiting.back();
        if last.is_some_and(|span| span.len >= REGISTER_FROM) {
            self.issue_transfers(host)?;
        }
        self.unflushed |= self.transfers.any_waiting();
        Ok(())
    }

    /// Posts chunks in order until something runs out.
    pub(super) fn issue_transfers(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        if !self.transfers.any_waiting() {
            return Ok(());
        }
        while let Some(&span) = self.transfers.waiting.front()
            && let Some(posted) = self.issue_chunk(host, span)?
        {
            let rest = &mut self.transfers.waiting[0];
            (rest.offset, rest.len) = (span.offset + posted, span.len - posted);
            if rest.len == 0 {
                self.transfers.waiting.pop_front();
            }
        }
        // One rail's failure must not keep the others' chains back.
        let posted = self.rail_qps.iter_mut().map(|rail_qp| {
            rail_qp.queue.signal_last();
            rail_qp.doorbell(host)
        });
        posted.reduce(Result::and).unwrap_or(Ok(()))
    }

    /// Chains the start of `span`, and returns how much that is. `None` means wait.
    fn issue_chunk(&mut self, host: &mut Host<V>, span: Span) -> Result<Option<usize>, Cause> {
        let (key, offset) = (span.transfer, span.offset);
        if self.transfers.all[key].local.is_none() {
            self.transfers.all[key].local = Some(self.prepare(host, key));
        }
        let transfer = &self.transfers.all[key];
        let staged = matches!(transfer.local, Some(Local::Staged));
        let (rail, stripe) = self.next_stripe(transfer);
        let (mut len, is_read) = (stripe.min(span.len), transfer.is_read());
        let rail_qp = &self.rail_qps[rail];
        let flush = rail_qp.flush.filter(|_| !is_read);
        if rail_qp.queue.room().min(rail_qp.entries_for_data(host)) <= u32::from(flush.is_some()) {
            host.reads.remove_waiter(self.peer);
            return Ok(None);
        }
        if is_read && !host.reads.may_start(self.peer, self.transfers.reads) {
            return Ok(None);
        }
        let inline = !is_read && transfer.len <= self.rail_qps[rail].inline;
        let mut stage = None;
        if staged && !inline {
            let Some(found) = self.find_stage(host, len)? else {
                host.reads.remove_waiter(self.peer);
                return Ok(None);
            };
            (stage, len) = (Some(found.0), found.1);
        }
        if is_read {
            host.reads.start(self.peer);
            self.transfers.reads += 1;
        }

        let (transfer, rail_qp) = (&mut self.transfers.all[key], &mut self.rail_qps[rail]);
        let device = &mut host.devices[rail_qp.device];
        let source = match &transfer.work {
            Work::Put(bytes) => &bytes[offset..offset + len],
            _ => &[],
        };
        let local = match &mut stage {
            Some(Stage::Buffer(buffer)) => device.shared.fill(buffer, &[source]),
            Some(Stage::Block(block)) => {
                block[..source.len()].copy_from_slice(source);
                Piece::new(block.as_mut_ptr(), 0, device.pool_key())
            }
            Some(Stage::Own(stage)) => {
                let isolation = rail_qp.isolation.as_mut().expect("it has lent the stage");
                let (bytes, piece) = isolation.bytes(stage);
                bytes[..source.len()].copy_from_slice(source);
                piece
            }
            None => {
                let key = match &transfer.local {
                    Some(Local::Pinned(pins)) => pins.local_key(rail_qp.position),
                    Some(Local::InPool) => device.pool_key(),
                    _ => LocalKey::default(),
                };
                Piece::new(transfer.start().wrapping_add(offset), 0, key)
            }
        };
        let mut request = SendRequest {
            operation: transfer.operation(transfer.remote.at(rail_qp.position, offset)),
            local: Piece {
                len: len as u32,
                ..local
            },
            signalled: rail_qp.queue.is_due_a_signal() || len >= REGISTER_FROM,
            inline,
            ..SendRequest::default()
        };
        if let Some(flush) = flush {
            let write = SendRequest {
                signalled: false,
                ..request
            };
            rail_qp.take_entry(host);
            // SAFETY: as below, since the read that holds the chunk is retired after the write.
            unsafe { rail_qp.queue.push(write, None) };
            (request.operation, request.local) = (Operation::Read(flush.theirs), flush.landing);
        }
        rail_qp.take_entry(host);
        rail_qp.load += ((len as u64) << 10) / rail_qp.megabits;
        host.ports[rail_qp.local_port].bytes += len as u64;
        host.counters.staged_bytes += if stage.is_some() { len as u64 } else { 0 };
        let chunk = Chunk {
            span: Span { len, ..span },
            stage,
        };
        // SAFETY: the chunk owns its stage. Other memory belongs to the transfer, does not move
        // with it, and is left alone until all its chunks are retired or their queue pairs are gone.
        // A flush lands in a byte that the device keeps and nobody reads.
        unsafe { rail_qp.queue.push(request, Some(chunk)) };
        Ok(Some(len))
    }

    /// The rail that will be free soonest, and how much of the transfer it gets next.
    fn next_stripe(&self, transfer: &Transfer<V>) -> (usize, usize) {
        let usable =
            (0..self.rail_qps.len()).filter(|&rail| transfer.may_use(&self.rail_qps[rail]));
        let total: u64 = usable
            .clone()
            .map(|rail| self.rail_qps[rail].megabits)
            .sum();
        let rail = usable
            .min_by_key(|&rail| self.rail_qps[rail].load)
            .unwrap_or(0);
        let part = transfer.len as u128 * u128::from(self.rail_qps[rail].megabits);
        let stripe = (part.div_ceil(total.into()) as usize).clamp(MIN_STRIPE, MAX_CHUNK);
        (rail, stripe.min(self.rail_qps[rail].max_message))
    }

    fn prepare(&mut self, host: &mut Host<V>, key: usize) -> Local<V> {
        let (rails, is_shared) = (
            self.rail_qps.iter().map(RailQp::domain),
            !self.node.is_client(),
        );
        let transfer = &mut self.transfers.all[key];
        let pins = match &mut transfer.work {
            Work::Get(landing)
                if is_shared
                    && landing.is_pooled()
                    && rails.clone().all(|rail| host.register_pool(rail.device)) =>
            {
                return Local::InPool;
            }
            Work::Get(piece) | Work::Put(piece) if is_shared && piece.registered().is_some() => {
                (piece.registered()).and_then(|whole| Pins::of_registered(host, rails, whole))
            }
            _ if transfer.len < REGISTER_FROM => None,
            Work::Put(bytes) => Pins::of_bytes(host, rails, bytes, false),
            // SAFETY: a landing does not move, and a transfer drops `local` before giving it up.
            Work::Get(landing) => unsafe { Pins::of_landing(host, rails, landing) },
            Work::FetchAdd(_) | Work::CompareSwap { .. } => None,
        };
        pins.map_or(Local::Staged, Local::Pinned)
    }

    /// Registered space for up to `len` bytes, and how many it takes. `None` means wait.
    fn find_stage(
        &mut self,
        host: &mut Host<V>,
        len: usize,
    ) -> Result<Option<(Stage, usize)>, Cause> {
        if let Some(isolation) = &mut self.rail_qps[0].isolation {
            return Ok((isolation.lend()).map(|stage| (Stage::Own(stage), len.min(STAGE_LEN))));
        }
        let device = self.device();
        let (class, room) = host.devices[device].shared.class_for(len);
        let small = len <= room.min(SMALL_STAGE);
        // Never wait for the pool: the landings of transfers queued behind this one may hold it.
        if !small && host.register_pool(device) {
            let len = len.min(MAX_STAGE).min(host.pool.share());
            if let Some(block) = host.pool.take(self.peer, len) {
                return Ok(Some((Stage::Block(block), len)));
            }
        }
        let shared = &mut host.devices[device].shared;
        if !shared.sends[class].can_lend(self.transfers.buffers, 0) {
            return Ok(None);
        }
        self.transfers.buffers += 1;
        Ok(Some((Stage::Buffer(shared.lend(class)?), len.min(room))))
    }

    /// Handles the completion of a rail's request, and with it those before.
    pub(crate) fn chunks_done(
        &mut self,
        host: &mut Host<V>,
        position: usize,
        completed: u32,
        sink: &mut dyn Sink,
    ) {
        let Some(rail) = self.index_of_rail(position) else {
            return;
        };
        let load = self.rail_qps[0].load;
        let rail_qp = &mut self.rail_qps[rail];
        rail_qp.keepalive.heard();
        if std::mem::replace(&mut rail_qp.validation, Validation::Done) != Validation::Done {
            rail_qp.load = load;
        }
        while let Some(chunk) = self.rail_qps[rail].queue.retire(completed) {
            self.rail_qps[rail].return_entry(host);
            if let Some((id, done)) = chunk.and_then(|chunk| self.finish_chunk(host, chunk)) {
                sink.finished(self.peer, id, done);
            }
        }
    }

    fn finish_chunk(&mut self, host: &mut Host<V>, chunk: Chunk) -> Option<(OpId, Done)> {
        let shared = &mut host.devices[self.rail_qps[0].device].shared;
        let span = chunk.span;
        let transfer = &mut self.transfers.all[span.transfer];
        let mut word = [0; size_of::<u64>()];
        if transfer.is_read() {
            host.reads.finish(1);
            self.transfers.reads -= 1;
        }
        if let Some(stage) = chunk.stage {
            let mut isolation = self.rail_qps[0].isolation.as_deref_mut();
            let arrived = match (&stage, &mut isolation) {
                (Stage::Buffer(buffer), _) => shared.read(buffer, span.len),
                (Stage::Block(block), _) => &block[..span.len],
                (Stage::Own(stage), Some(isolation)) => &isolation.bytes(stage).0[..span.len],
                (Stage::Own(_), None) => unreachable!("only an isolation lends such stages"),
            };
            match &mut transfer.work {
                Work::Put(_) => {}
                Work::Get(landing) => landing[span.offset..][..span.len].copy_from_slice(arrived),
                Work::FetchAdd(_) | Work::CompareSwap { .. } => word.copy_from_slice(arrived),
            }
            match (stage, isolation) {
                (Stage::Buffer(buffer), _) => {
                    self.transfers.buffers -= 1;
                    shared.take_back(buffer);
                }
                (Stage::Own(stage), Some(isolation)) => isolation.take_back(stage),
                _ => {}
            }
        }
        transfer.finished += span.len;
        if transfer.finished < transfer.len {
            return None;
        }
        let transfer = self.transfers.all.remove(span.transfer);
        drop(transfer.local);
        let done = match transfer.work {
            Work::Get(landing) => Done::Get(landing),
            Work::Put(_) => Done::Put,
            Work::FetchAdd(_) | Work::CompareSwap { .. } => Done::Atomic(u64::from_ne_bytes(word)),
        };
        Some((transfer.id, done))
    }
}
