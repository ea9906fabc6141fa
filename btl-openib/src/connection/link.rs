//! A connection's presence on one rail: its bulk queue pair and its completion entries.

use btl::transport::Cause;

use super::send_queue::SendQueue;
use super::transfer::Chunk;
use super::watch::{Verdict, Watch};
use super::{Connection, mailbox::Signal};
use crate::error::Failure;
use crate::host::Host;
use crate::verbs::{Operation, Piece, SendRequest, Verbs};

pub(super) struct Link<V: Verbs> {
    /// Carries reads, writes and atomics, and so never waits for the peer to post a receive.
    pub(super) queue: SendQueue<V, Option<Chunk>>,
    pub(super) rail: usize,
    pub(super) device: usize,
    /// The send requests that may be outstanding on all its queue pairs together.
    pub(super) entries: u32,
    /// Whether those are the device's, shared with other peers, for want of a per-peer class.
    pub(super) borrows: bool,
    pub(super) used: u32,
    pub(super) inline: usize,
    /// The longest request that both ports take.
    pub(super) max_message: usize,
    pub(super) megabits: u64,
    /// How long the bytes given to it keep it busy, for choosing among rails.
    pub(super) load: u64,
    pub(super) watch: Watch,
}

impl<V: Verbs> Link<V> {
    #[inline]
    pub(super) fn free_entries(&self, host: &Host<V>) -> u32 {
        match self.borrows {
            true => self.entries - host.devices[self.device].lent_entries,
            false => self.entries - self.used,
        }
    }

    #[inline]
    pub(super) fn has_room(&self, host: &Host<V>) -> bool {
        self.queue.room() > 0 && self.free_entries(host) > 0
    }

    #[inline]
    pub(super) fn take_entry(&mut self, host: &mut Host<V>) {
        self.used += 1;
        if self.borrows {
            host.devices[self.device].lent_entries += 1;
        }
    }

    #[inline]
    pub(super) fn return_entries(&mut self, host: &mut Host<V>, count: u32) {
        self.used -= count;
        if self.borrows {
            host.devices[self.device].lent_entries -= count;
        }
    }
}

impl<V: Verbs> Connection<V> {
    /// The periodic look at a connection.
    pub(crate) fn tick(&mut self, host: &mut Host<V>) -> Result<(), Cause> {
        let probe = SendRequest {
            // A write of no bytes is not checked against its key, so this one suits every rail.
            operation: Operation::Write(self.peer_mailbox.signal(Signal::PeerPolls)),
            local: Piece::EMPTY,
            signalled: true,
            ..SendRequest::default()
        };
        for link in &mut self.links {
            match link.watch.tick(link.queue.outstanding() > 0) {
                Verdict::Probe if link.has_room(host) => {
                    link.take_entry(host);
                    // SAFETY: it names no local memory.
                    unsafe { link.queue.push(probe, None) };
                    link.queue.doorbell(&host.verbs, &mut host.counters)?;
                }
                Verdict::Alive | Verdict::Probe => {}
                Verdict::Lost => {
                    let rail = host.rails[link.rail].name.clone();
                    let timeout = host.config.peer_timeout;
                    return Err(Failure::Silent { rail, timeout }.into());
                }
            }
        }
        self.close_ring_if_cold(host)?;
        self.chase_completions(host)
    }
}
