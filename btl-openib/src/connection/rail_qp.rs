//! A connection's RDMA queue pair on one rail, its completion entries, and the checks that it works.

use std::time::{Duration, Instant};

use btl::transport::Cause;

use super::chunk::{Chunk, Stage};
use super::keepalive::{Keepalive, MISSED_TICKS, SPARE_MISSED_TICKS, Verdict};
use super::send::Holds;
use super::send_queue::{LongRequests, SendQueue};
use super::ticket::RailDomain;
use super::{Connection, Isolation};
use crate::device::Device;
use crate::error::{Failure, RailFailure};
use crate::host::Host;
use crate::protocol::ring::ControlByte;
use crate::sizing::{CqPairId, FEWEST_SENDS, Share};
use crate::verbs::{Operation, Piece, Remote, SendRequest, Verbs};

/// How soon a validation is tried again if it found no free send entry.
const VALIDATION_RETRY: Duration = Duration::from_millis(1);

pub(super) struct RailQp<V: Verbs> {
    /// Carries reads, writes and atomics, and so never waits for the peer to post a receive.
    pub(super) queue: SendQueue<V, Option<Chunk>>,
    /// The rail's index among those that reach the peer, which is the same at both ends.
    pub(super) position: usize,
    pub(super) local_port: usize,
    pub(super) device: usize,
    pub(super) entries: SendEntries,
    pub(super) inline: usize,
    /// The longest request that both ports take.
    pub(super) max_message: usize,
    pub(super) megabits: u64,
    /// How long the bytes given to it keep it busy, for choosing among rails.
    pub(super) load: u64,
    /// `None` on the first rail.
    pub(super) flush: Option<Flush>,
    pub(super) validation: Validation,
    /// `ibv_post_send` has failed. Nothing more is posted, since its completion would also retire
    /// the request that failed.
    pub(super) broken: bool,
    pub(super) keepalive: Keepalive,
    /// `Some` for a service's client.
    pub(super) isolation: Option<Box<Isolation<V>>>,
}

/// The read that follows a write on a spare rail.
///
/// A device acknowledges a write before the bytes are in memory, and a later message comes through
/// another device. A read is answered only after the writes before it are in memory.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    pub(super) ours: Remote,
    pub(super) theirs: Remote,
    pub(super) landing: Piece,
}

/// No data goes on a rail until an empty write on it has been acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Validation {
    Due,
    Awaited { until: Option<Instant> },
    Done,
}

/// The send requests that may be outstanding on all of a rail's queue pairs together.
pub(crate) struct SendEntries {
    pub(crate) pair: CqPairId,
    pub(crate) share: Share,
    own: u32,
    /// The send entries of the shared classes, which a connection with no per-peer class may borrow.
    borrowable: u32,
    used: u32,
}

impl SendEntries {
    pub(super) fn take<V: Verbs>(device: &mut Device<V>, pair: CqPairId) -> Result<Self, Cause> {
        let share = device.take_share(pair)?;
        let (own, borrowable) = match share.sends() {
            0 => (FEWEST_SENDS, device.shared_entries()),
            own => (own, 0),
        };
        Ok(Self {
            pair,
            share,
            own,
            borrowable,
            used: 0,
        })
    }

    #[inline]
    pub(super) fn most(&self) -> u32 {
        self.own + self.borrowable
    }

    #[inline]
    pub(super) fn may_borrow(&self) -> bool {
        self.borrowable > 0
    }

    #[inline]
    fn borrowed(&self) -> u32 {
        self.used.saturating_sub(self.own)
    }

    /// The queue pairs must be gone.
    pub(super) fn give_back<V: Verbs>(self, device: &mut Device<V>) {
        device.lent_entries -= self.borrowed();
        device.queues[self.pair].give_back(self.share);
    }
}

impl<V: Verbs> RailQp<V> {
    pub(super) fn domain(&self) -> RailDomain<'_, V> {
        RailDomain {
            position: self.position,
            device: self.device,
            own: self.isolation.as_ref().map(|it| &it.domain),
        }
    }

    /// Its own entries that are free, and those that it could borrow.
    #[inline]
    fn free_entries(&self, host: &Host<V>) -> (u32, u32) {
        let SendEntries { own, used, .. } = self.entries;
        let unlent = match self.entries.borrowable {
            0 => 0,
            all => all - host.devices[self.device].lent_entries,
        };
        (own.saturating_sub(used), unlent)
    }

    /// The entries that data may take. It borrows at most a quarter of what the others leave.
    #[inline]
    pub(super) fn entries_for_data(&self, host: &Host<V>) -> u32 {
        let (own, unlent) = self.free_entries(host);
        own + if 3 * self.entries.borrowed() < unlent {
            unlent
        } else {
            0
        }
    }

    #[inline]
    pub(super) fn take_entry(&mut self, host: &mut Host<V>) {
        self.entries.used += 1;
        if self.entries.borrowed() > 0 {
            host.devices[self.device].lent_entries += 1;
        }
    }

    #[inline]
    pub(super) fn return_entry(&mut self, host: &mut Host<V>) {
        if self.entries.borrowed() > 0 {
            host.devices[self.device].lent_entries -= 1;
        }
        self.entries.used -= 1;
    }

    pub(super) fn doorbell(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        let posted = self.queue.doorbell(&host.verbs, &mut host.counters);
        self.broken |= posted.is_err();
        posted.map_err(|cause| RailFailure::at(self.position, cause))
    }

    /// Posts an empty write if there is room, and returns whether there was. A device does not check
    /// the key of an empty write, so one `target` suits every rail.
    fn probe(&mut self, host: &mut Host<V>, target: Remote) -> Result<bool, Cause> {
        if self.broken || self.queue.room() == 0 || self.free_entries(host) == (0, 0) {
            return Ok(false);
        }
        let probe = SendRequest {
            operation: Operation::Write(target),
            local: Piece::EMPTY,
            signalled: true,
            ..SendRequest::default()
        };
        self.take_entry(host);
        // SAFETY: it names no local memory.
        unsafe { self.queue.push(probe, None) };
        self.doorbell(host).map(|()| true)
    }
}

impl<V: Verbs> Connection<V> {
    /// Starts the validations that are due, and fails a rail whose validation has timed out. All
    /// completions must have been handled.
    pub(crate) fn validate(&mut self, host: &mut Host<V>, now: Instant) -> Result<(), Cause> {
        let target = self.peer_ring.control_byte(ControlByte::PeerPolls);
        let timeout = host.config.validation_timeout();
        // Spare rails fail first, so that a dead one does not replace a dead first rail.
        for rail_qp in self.rail_qps.iter_mut().rev() {
            let validation = rail_qp.validation;
            match validation {
                Validation::Due if rail_qp.probe(host, target)? => {
                    // Making the connections before this one may have taken seconds.
                    let until = host.clock.now().checked_add(timeout);
                    rail_qp.validation = Validation::Awaited { until };
                }
                Validation::Awaited { until: Some(until) } if until <= now => {
                    return Err(RailFailure::at(
                        rail_qp.position,
                        Failure::NotValidated(timeout),
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn is_validated(&self) -> bool {
        self.rail_qps
            .iter()
            .all(|rail_qp| rail_qp.validation == Validation::Done)
    }

    pub(crate) fn is_rail_validated(&self, position: usize) -> bool {
        (self.index_of_rail(position))
            .is_some_and(|index| self.rail_qps[index].validation == Validation::Done)
    }

    /// Whether long packets have been sent on a validated rail, and none has arrived.
    pub(crate) fn loses_long_packets(&self, position: usize) -> bool {
        let Some(index) = self
            .index_of_rail(position)
            .filter(|_| self.is_rail_validated(position))
        else {
            return false;
        };
        let class_qps = self
            .class_qps
            .iter()
            .filter(|_| index == 0)
            .map(|it| it.queue.long);
        matches!(
            class_qps.fold(self.rail_qps[index].queue.long, Ord::max),
            LongRequests::Posted(_)
        )
    }

    /// When [`validate`](Self::validate) is due again.
    pub(crate) fn validation_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = self
            .rail_qps
            .iter()
            .filter_map(|rail_qp| match rail_qp.validation {
                Validation::Due => Some(now + VALIDATION_RETRY),
                Validation::Awaited { until } => until,
                Validation::Done => None,
            });
        deadlines.min()
    }

    /// A packet from the peer validates the first rail, just as an acknowledged write does.
    pub(crate) fn first_rail_works(&mut self) {
        self.rail_qps[0].validation = Validation::Done;
    }

    /// The peer's program has answered on the control socket.
    pub(crate) fn peer_polls(&mut self) {
        self.stall_detector.answered();
    }

    /// Runs the periodic checks. Returns whether to send the peer a `Probe` on the control socket.
    pub(crate) fn tick(&mut self, host: &mut Host<V>) -> Result<bool, Cause> {
        self.tick_timewait();
        let target = self.peer_ring.control_byte(ControlByte::PeerPolls);
        let timeout = host.config.peer_timeout;
        let mut outcome = Ok(());
        for (index, rail_qp) in self.rail_qps.iter_mut().enumerate() {
            let (missed_ticks, silence) = match index {
                0 => (MISSED_TICKS, Failure::Silent(timeout)),
                _ => {
                    let missed_ticks = host
                        .config
                        .retry_ticks()
                        .clamp(SPARE_MISSED_TICKS, MISSED_TICKS);
                    (
                        missed_ticks,
                        Failure::SpareSilent(host.config.tick() * missed_ticks),
                    )
                }
            };
            let ticked = match rail_qp
                .keepalive
                .tick(rail_qp.queue.outstanding() > 0, missed_ticks)
            {
                Verdict::Probe => rail_qp.probe(host, target).map(drop),
                Verdict::Alive => Ok(()),
                Verdict::Lost => Err(RailFailure::at(rail_qp.position, silence)),
            };
            outcome = outcome.and(ticked);
        }
        outcome?;
        self.close_ring_if_idle(host)?;
        self.force_completions(host)?;
        let awaited = self
            .class_qps
            .iter()
            .map(|class_qp| class_qp.queue.awaited());
        match self.stall_detector.tick(awaited) {
            Verdict::Lost => Err(RailFailure::at(
                self.rail_qps[0].position,
                Failure::Silent(timeout),
            )),
            verdict => Ok(verdict == Verdict::Probe),
        }
    }

    /// Its reads, if they have gone unanswered for a whole tick.
    pub(crate) fn stalled_reads(&self) -> u32 {
        match self
            .rail_qps
            .iter()
            .any(|rail_qp| rail_qp.keepalive.is_silent())
        {
            true => self.transfers.reads,
            false => 0,
        }
    }

    /// Counts, by class, the send buffers of queues that completed nothing since the last call.
    pub(crate) fn count_stalled_buffers(&mut self, by_class: &mut [u32]) {
        for (class_qp, count) in self.class_qps.iter_mut().zip(by_class.iter_mut()) {
            let stalled = class_qp.queue.stalled();
            *count += stalled.filter(|it| matches!(it, Holds::Buffer(_))).count() as u32;
        }
        for chunk in self.rail_qps[0].queue.stalled().flatten() {
            if let Some(Stage::Buffer(buffer)) = &chunk.stage {
                by_class[usize::from(buffer.class)] += 1;
            }
        }
    }
}
