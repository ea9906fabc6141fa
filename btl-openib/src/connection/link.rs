//! A connection's presence on one rail: its bulk queue pair and its completion entries.

use std::time::{Duration, Instant};

use btl::transport::Cause;

use super::send::Holds;
use super::send_queue::{LongRequests, SendQueue};
use super::ticket::RailDomain;
use super::transfer::{Chunk, Stage};
use super::watch::{SPARE_STRIKES, STRIKES, Verdict, Watch};
use super::{Connection, Isolation, mailbox::Signal};
use crate::device::Device;
use crate::error::{Failure, RailFailure};
use crate::host::Host;
use crate::sizing::{FEWEST_SENDS, PairId, Share};
use crate::verbs::{Operation, Piece, Remote, SendRequest, Verbs};

/// How soon a proof that found no send entry is tried again.
const PROOF_RETRY: Duration = Duration::from_millis(1);

pub(super) struct Link<V: Verbs> {
    /// Carries reads, writes and atomics, and so never waits for the peer to post a receive.
    pub(super) queue: SendQueue<V, Option<Chunk>>,
    /// Its place among the rails that reach the peer.
    pub(super) position: usize,
    pub(super) rail: usize,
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
    pub(super) proof: Proof,
    /// The device has refused a request. A later completion would be taken for that one's too.
    pub(super) broken: bool,
    pub(super) watch: Watch,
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
pub(super) enum Proof {
    Due,
    Awaited { until: Option<Instant> },
    Done,
}

/// The send requests that may be outstanding on all of a rail's queue pairs together.
pub(crate) struct SendEntries {
    pub(crate) pair: PairId,
    pub(crate) share: Share,
    own: u32,
    /// The send entries of the shared classes, which a connection with no per-peer class may borrow.
    borrowable: u32,
    used: u32,
}

impl SendEntries {
    pub(super) fn take<V: Verbs>(device: &mut Device<V>, pair: PairId) -> Result<Self, Cause> {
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

impl<V: Verbs> Link<V> {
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

    /// Posts an empty write if there is room, and says whether there was. It is not checked
    /// against its key, so one `target` suits every rail.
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
    /// Starts the proofs that are due, and fails a rail whose time is up. All completions must have
    /// been taken in.
    pub(crate) fn prove(&mut self, host: &mut Host<V>, now: Instant) -> Result<(), Cause> {
        let target = self.peer_mailbox.signal(Signal::PeerPolls);
        let timeout = host.config.proof_timeout();
        // Spares first, so that a dead one is not tried in place of a dead first rail.
        for link in self.links.iter_mut().rev() {
            let proof = link.proof;
            match proof {
                Proof::Due if link.probe(host, target)? => {
                    // Making the connections before this one may have taken seconds.
                    let until = host.clock.now().checked_add(timeout);
                    link.proof = Proof::Awaited { until };
                }
                Proof::Awaited { until: Some(until) } if until <= now => {
                    return Err(RailFailure::at(link.position, Failure::Unproved(timeout)));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn is_proved(&self) -> bool {
        self.links.iter().all(|link| link.proof == Proof::Done)
    }

    pub(crate) fn is_rail_proved(&self, position: usize) -> bool {
        (self.link_at(position)).is_some_and(|index| self.links[index].proof == Proof::Done)
    }

    /// Whether long packets have been sent on a rail that passed its proof, and none has arrived.
    pub(crate) fn loses_long_packets(&self, position: usize) -> bool {
        let Some(index) = self
            .link_at(position)
            .filter(|_| self.is_rail_proved(position))
        else {
            return false;
        };
        let lanes = self
            .lanes
            .iter()
            .filter(|_| index == 0)
            .map(|it| it.queue.long);
        matches!(
            lanes.fold(self.links[index].queue.long, Ord::max),
            LongRequests::Posted(_)
        )
    }

    /// When [`prove`](Self::prove) is due again.
    pub(crate) fn proof_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = self.links.iter().filter_map(|link| match link.proof {
            Proof::Due => Some(now + PROOF_RETRY),
            Proof::Awaited { until } => until,
            Proof::Done => None,
        });
        deadlines.min()
    }

    /// A packet from the peer proves the first rail as well as a write to it does.
    pub(crate) fn first_rail_works(&mut self) {
        self.links[0].proof = Proof::Done;
    }

    /// The peer's program has answered on the control socket.
    pub(crate) fn peer_polls(&mut self) {
        self.lane_watch.answered();
    }

    /// The periodic look at a connection. Answers whether to ask the peer for an echo.
    pub(crate) fn tick(&mut self, host: &mut Host<V>) -> Result<bool, Cause> {
        self.tick_timewait();
        let target = self.peer_mailbox.signal(Signal::PeerPolls);
        let timeout = host.config.peer_timeout;
        let mut outcome = Ok(());
        for (index, link) in self.links.iter_mut().enumerate() {
            let (strikes, silence) = match index {
                0 => (STRIKES, Failure::Silent(timeout)),
                _ => {
                    let strikes = host.config.retry_ticks().clamp(SPARE_STRIKES, STRIKES);
                    (strikes, Failure::SpareSilent(host.config.tick() * strikes))
                }
            };
            let ticked = match link.watch.tick(link.queue.outstanding() > 0, strikes) {
                Verdict::Probe => link.probe(host, target).map(drop),
                Verdict::Alive => Ok(()),
                Verdict::Lost => Err(RailFailure::at(link.position, silence)),
            };
            outcome = outcome.and(ticked);
        }
        outcome?;
        self.close_ring_if_cold(host)?;
        self.chase_completions(host)?;
        let awaited = self.lanes.iter().map(|lane| lane.queue.awaited());
        match self.lane_watch.tick(awaited) {
            Verdict::Lost => Err(RailFailure::at(
                self.links[0].position,
                Failure::Silent(timeout),
            )),
            verdict => Ok(verdict == Verdict::Probe),
        }
    }

    /// Its reads, if they have gone unanswered for a whole tick.
    pub(crate) fn stalled_reads(&self) -> u32 {
        match self.links.iter().any(|link| link.watch.is_silent()) {
            true => self.transfers.reads,
            false => 0,
        }
    }

    /// Counts, by class, the send buffers of queues that completed nothing since the last call.
    pub(crate) fn count_stalled_buffers(&mut self, by_class: &mut [u32]) {
        for (lane, count) in self.lanes.iter_mut().zip(by_class.iter_mut()) {
            let stalled = lane.queue.stalled();
            *count += stalled.filter(|it| matches!(it, Holds::Buffer(_))).count() as u32;
        }
        for chunk in self.links[0].queue.stalled().flatten() {
            if let Some(Stage::Buffer(buffer)) = &chunk.stage {
                by_class[usize::from(buffer.class)] += 1;
            }
        }
    }
}
