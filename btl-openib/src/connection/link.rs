//! A connection's presence on one rail: its bulk queue pair and its completion entries.

use std::time::{Duration, Instant};

use btl::transport::Cause;

use super::send::Holds;
use super::send_queue::SendQueue;
use super::transfer::{Chunk, Stage};
use super::watch::{SPARE_STRIKES, STRIKES, TICKS_PER_TIMEOUT, Verdict, Watch};
use super::{Connection, mailbox::Signal};
use crate::device::Device;
use crate::error::{Failure, RailFailure};
use crate::host::Host;
use crate::sizing::{PairId, Share};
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
    pub(super) watch: Watch,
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
    pub(super) most: u32,
    /// Whether they are the device's, shared with other peers, for want of a per-peer class.
    pub(super) borrowed: bool,
    used: u32,
}

impl SendEntries {
    pub(super) fn take<V: Verbs>(device: &mut Device<V>, pair: PairId) -> Result<Self, Cause> {
        let share = device.take_share(pair)?;
        let borrowed = share.sends() == 0;
        Ok(Self {
            pair,
            most: match borrowed {
                true => device.shared_entries(),
                false => share.sends(),
            },
            share,
            borrowed,
            used: 0,
        })
    }

    /// The queue pairs must be gone.
    pub(super) fn give_back<V: Verbs>(self, device: &mut Device<V>) {
        device.lent_entries -= self.used * u32::from(self.borrowed);
        device.queues[self.pair].give_back(self.share);
    }
}

impl<V: Verbs> Link<V> {
    #[inline]
    pub(super) fn free_entries(&self, host: &Host<V>) -> u32 {
        match self.entries.borrowed {
            true => self.entries.most - host.devices[self.device].lent_entries,
            false => self.entries.most - self.entries.used,
        }
    }

    /// The entries that data may take. Of borrowed ones, that is a quarter of what others leave.
    #[inline]
    pub(super) fn entries_for_data(&self, host: &Host<V>) -> u32 {
        let free = self.free_entries(host);
        match self.entries.borrowed && 3 * self.entries.used >= free {
            true => 0,
            false => free,
        }
    }

    #[inline]
    pub(super) fn take_entry(&mut self, host: &mut Host<V>) {
        self.entries.used += 1;
        if self.entries.borrowed {
            host.devices[self.device].lent_entries += 1;
        }
    }

    #[inline]
    pub(super) fn return_entry(&mut self, host: &mut Host<V>) {
        self.entries.used -= 1;
        if self.entries.borrowed {
            host.devices[self.device].lent_entries -= 1;
        }
    }

    pub(super) fn doorbell(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        let posted = self.queue.doorbell(&host.verbs, &mut host.counters);
        posted.map_err(|cause| RailFailure::at(self.position, cause))
    }

    /// Posts an empty write if there is room, and says whether there was. It is not checked
    /// against its key, so one `target` suits every rail.
    fn probe(&mut self, host: &mut Host<V>, target: Remote) -> Result<bool, Cause> {
        if self.queue.room() == 0 || self.free_entries(host) == 0 {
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
                    let until = now.checked_add(timeout);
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

    /// The periodic look at a connection.
    pub(crate) fn tick(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        self.tick_timewait();
        let target = self.peer_mailbox.signal(Signal::PeerPolls);
        let timeout = host.config.peer_timeout;
        let mut outcome = Ok(());
        for (index, link) in self.links.iter_mut().enumerate() {
            let (strikes, silence) = match index {
                0 => (STRIKES, Failure::Silent(timeout)),
                _ => {
                    let waited = timeout / TICKS_PER_TIMEOUT * SPARE_STRIKES;
                    (SPARE_STRIKES, Failure::SpareSilent(waited))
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
        self.chase_completions(host)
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
