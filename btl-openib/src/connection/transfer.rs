//! Gets, puts and atomics: split into chunks, and spread over the rails.

use std::collections::VecDeque;

use btl::transport::{Cause, Done, Sink, Work};
use btl::{Buffer, OpId};
use slab::Slab;

use super::Connection;
use super::ticket::{Keys, Pins};
use crate::device::SendBuffer;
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
    /// Those with chunks still to post, in order.
    waiting: VecDeque<usize>,
    pub(super) reads: u32,
    /// Send buffers that hold staged chunks.
    buffers: u32,
}

struct Transfer<V: Verbs> {
    /// Before `work`, so that a registration goes before its memory.
    local: Option<Local<V>>,
    work: Work,
    id: OpId,
    remote: Keys,
    len: usize,
    posted: usize,
    finished: usize,
}

/// How the device gets at a transfer's memory.
enum Local<V: Verbs> {
    Pinned(Pins<V>),
    /// A landing in the pool, which is registered as a whole.
    InPool,
    /// Through copies, on the first rail.
    Staged,
}

/// One work request of a transfer.
pub(super) struct Chunk {
    transfer: usize,
    offset: usize,
    len: usize,
    pub(super) stage: Option<Stage>,
}

pub(super) enum Stage {
    Buffer(SendBuffer),
    Block(Buffer),
}

impl<V: Verbs> Transfers<V> {
    pub(super) fn new() -> Self {
        Self {
            all: Slab::new(),
            waiting: VecDeque::new(),
            reads: 0,
            buffers: 0,
        }
    }

    pub(super) fn any_waiting(&self) -> bool {
        !self.waiting.is_empty()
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
        let key = self.transfers.all.insert(Transfer {
            local: None,
            work,
            id,
            remote,
            len,
            posted: 0,
            finished: 0,
        });
        self.transfers.waiting.push_back(key);
    }

    /// Starts large work at once. Small work waits for the flush, and so can share a doorbell.
    pub(crate) fn start_transfers(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        let last = self.transfers.waiting.back();
        if last.is_some_and(|&key| self.transfers.all[key].len >= REGISTER_FROM) {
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
        while let Some(&key) = self.transfers.waiting.front() {
            if !self.issue_chunk(host, key)? {
                break;
            }
            let transfer = &self.transfers.all[key];
            if transfer.posted == transfer.len {
                self.transfers.waiting.pop_front();
            }
        }
        self.links.iter_mut().try_for_each(|link| {
            link.queue.signal_last();
            link.queue.doorbell(&host.verbs, &mut host.counters)
        })
    }

    fn issue_chunk(&mut self, host: &mut Host<V>, key: usize) -> Result<bool, Cause> {
        if self.transfers.all[key].local.is_none() {
            self.transfers.all[key].local = Some(self.prepare(host, key));
        }
        let transfer = &self.transfers.all[key];
        let staged = matches!(transfer.local, Some(Local::Staged));
        let (rail, mut len) = self.next_stripe(transfer, staged);
        let (offset, is_read) = (transfer.posted, transfer.is_read());
        if !self.links[rail].has_room(host) {
            host.reads.leave_line(self.peer);
            return Ok(false);
        }
        if is_read && !host.reads.may_start(self.peer, self.transfers.reads) {
            return Ok(false);
        }
        let inline = !is_read && transfer.len <= self.links[rail].inline;
        let mut stage = None;
        if staged && !inline {
            let Some(found) = self.find_stage(host, len)? else {
                host.reads.leave_line(self.peer);
                return Ok(false);
            };
            (stage, len) = (Some(found.0), found.1);
        }
        if is_read {
            host.reads.start(self.peer);
            self.transfers.reads += 1;
        }

        let (transfer, link) = (&mut self.transfers.all[key], &mut self.links[rail]);
        let device = &mut host.devices[link.device];
        let source = match &transfer.work {
            Work::Put(bytes) => &bytes[offset..offset + len],
            _ => &[],
        };
        let local = match &mut stage {
            Some(Stage::Buffer(buffer)) => device.stock.fill(buffer, &[source]),
            Some(Stage::Block(block)) => {
                block[..source.len()].copy_from_slice(source);
                Piece::new(block.as_mut_ptr(), 0, device.pool_key())
            }
            None => {
                let key = match &transfer.local {
                    Some(Local::Pinned(pins)) => pins.local_key(rail),
                    Some(Local::InPool) => device.pool_key(),
                    _ => LocalKey::default(),
                };
                Piece::new(transfer.start().wrapping_add(offset), 0, key)
            }
        };
        let request = SendRequest {
            operation: transfer.operation(transfer.remote.at(rail, offset)),
            local: Piece {
                len: len as u32,
                ..local
            },
            signalled: link.queue.is_due_a_signal() || len >= REGISTER_FROM,
            inline,
            ..SendRequest::default()
        };
        transfer.posted += len;
        link.take_entry(host);
        link.load += ((len as u64) << 10) / link.megabits;
        host.rails[link.rail].bytes += len as u64;
        host.counters.staged_bytes += if stage.is_some() { len as u64 } else { 0 };
        let chunk = Chunk {
            transfer: key,
            offset,
            len,
            stage,
        };
        // SAFETY: the chunk owns its stage. Other memory belongs to the transfer, does not move
        // with it, and is left alone until all its chunks are retired or the queue pairs are gone.
        unsafe { link.queue.push(request, Some(chunk)) };
        Ok(true)
    }

    /// The rail that will be free soonest, and how much of the transfer it gets next.
    fn next_stripe(&self, transfer: &Transfer<V>, staged: bool) -> (usize, usize) {
        let rails = if staged { 1 } else { self.links.len() };
        let rail = (0..rails).min_by_key(|&rail| self.links[rail].load);
        let rail = rail.unwrap_or(0);
        let total: u64 = self.links[..rails].iter().map(|link| link.megabits).sum();
        let part = transfer.len as u128 * u128::from(self.links[rail].megabits);
        let stripe = (part.div_ceil(total.into()) as usize).clamp(MIN_STRIPE, MAX_CHUNK);
        let left = transfer.len - transfer.posted;
        (rail, stripe.min(self.links[rail].max_message).min(left))
    }

    fn prepare(&mut self, host: &mut Host<V>, key: usize) -> Local<V> {
        let devices = self.links.iter().map(|link| link.device);
        let transfer = &mut self.transfers.all[key];
        let pins = match &mut transfer.work {
            Work::Get(landing)
                if landing.is_pooled() && devices.clone().all(|d| host.register_pool(d)) =>
            {
                return Local::InPool;
            }
            Work::Get(piece) | Work::Put(piece) if piece.registered().is_some() => {
                (piece.registered()).and_then(|whole| Pins::of_registered(host, devices, whole))
            }
            _ if transfer.len < REGISTER_FROM => None,
            Work::Put(bytes) => Pins::of_bytes(host, devices, bytes, false),
            // SAFETY: a landing does not move, and a transfer drops `local` before giving it up.
            Work::Get(landing) => unsafe { Pins::of_landing(host, devices, landing) },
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
        let device = self.device();
        let (class, room) = host.devices[device].stock.class_for(len);
        let small = len <= room.min(SMALL_STAGE);
        // Never wait for the pool: the landings of transfers queued behind this one may hold it.
        if !small && host.register_pool(device) {
            let len = len.min(MAX_STAGE).min(host.pool.share());
            if let Some(block) = host.pool.take(self.peer, len) {
                return Ok(Some((Stage::Block(block), len)));
            }
        }
        let stock = &mut host.devices[device].stock;
        if !stock.outgoing[class].can_lend(self.transfers.buffers) {
            return Ok(None);
        }
        self.transfers.buffers += 1;
        Ok(Some((Stage::Buffer(stock.lend(class)?), len.min(room))))
    }

    /// Takes in the completion of a rail's request, and with it those before.
    pub(crate) fn chunks_done(
        &mut self,
        host: &mut Host<V>,
        rail: usize,
        completed: u32,
        sink: &mut dyn Sink,
    ) {
        self.links[rail].watch.heard();
        while let Some(chunk) = self.links[rail].queue.retire(completed) {
            self.links[rail].return_entries(host, 1);
            if let Some((id, done)) = chunk.and_then(|chunk| self.finish_chunk(host, chunk)) {
                sink.finished(self.peer, id, done);
            }
        }
    }

    fn finish_chunk(&mut self, host: &mut Host<V>, chunk: Chunk) -> Option<(OpId, Done)> {
        let stock = &mut host.devices[self.links[0].device].stock;
        let transfer = &mut self.transfers.all[chunk.transfer];
        let mut word = [0; size_of::<u64>()];
        if transfer.is_read() {
            host.reads.finish(1);
            self.transfers.reads -= 1;
        }
        if let Some(stage) = chunk.stage {
            let arrived = match &stage {
                Stage::Buffer(buffer) => stock.read(buffer, chunk.len),
                Stage::Block(block) => &block[..chunk.len],
            };
            match &mut transfer.work {
                Work::Put(_) => {}
                Work::Get(landing) => landing[chunk.offset..][..chunk.len].copy_from_slice(arrived),
                Work::FetchAdd(_) | Work::CompareSwap { .. } => word.copy_from_slice(arrived),
            }
            if let Stage::Buffer(buffer) = stage {
                self.transfers.buffers -= 1;
                stock.take_back(buffer);
            }
        }
        transfer.finished += chunk.len;
        if transfer.finished < transfer.len {
            return None;
        }
        let transfer = self.transfers.all.remove(chunk.transfer);
        drop(transfer.local);
        let done = match transfer.work {
            Work::Get(landing) => Done::Get(landing),
            Work::Put(_) => Done::Put,
            Work::FetchAdd(_) | Work::CompareSwap { .. } => Done::Atomic(u64::from_ne_bytes(word)),
        };
        Some((transfer.id, done))
    }
}
