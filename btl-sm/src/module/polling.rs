//! Which rings are polled, when a peer's bell is rung, and when this node may sleep.

use std::time::Instant;

use btl::Peer;
use btl::transport::{Label, Sink};

use super::{SmModule, enlist, group};
use crate::channel::Extent;
use crate::ring::{Payload, SHORT};
use crate::single_copy::{Copied, Fetched};

/// A ring that was empty for this many polls is parked, so that idle peers cost nothing.
const PARK_AFTER: u32 = 2048;

impl SmModule {
    #[inline(always)]
    pub(super) fn poll_rings(&mut self, sink: &mut dyn Sink) -> bool {
        let rung = self.bell.take();
        if rung != 0 {
            self.start_polling(rung);
        }
        let (mut moved, mut stale) = (false, false);
        for &peer in &self.polled {
            let Some(channel) = self.channels.get_mut(peer) else {
                continue;
            };
            if channel.rings.has_frame() {
                (moved, channel.idle_polls) = (true, Some(0));
                if let Err(error) = channel.read_frames(peer, sink, Extent::UntilTurn) {
                    sink.failed(peer, error.into());
                }
            } else if self.polled.len() > 1
                && let Some(idle) = &mut channel.idle_polls
            {
                *idle += 1;
                stale |= *idle >= PARK_AFTER;
            }
        }
        if stale {
            self.park(PARK_AFTER);
        }
        if !self.copying.is_empty() {
            moved |= self.copy(sink);
        }
        if self.published.has_long() {
            moved |= self.help_with_gets();
        }
        if let Some(own) = self.own.as_mut().filter(|own| !own.is_empty()) {
            own.deliver(sink);
            moved = true;
        }
        moved
    }

    pub(super) fn fall_asleep(&mut self) -> bool {
        if self.channels.is_empty() {
            return true;
        }
        self.park(0);
        let mut quiet = self.bell.fall_asleep() && self.polled.is_empty();
        self.refused.retain(|&peer| {
            let writer = self
                .channels
                .get_mut(peer)
                .map(|channel| &mut channel.rings.writer);
            writer.is_some_and(|writer| {
                quiet &= writer.await_room();
                writer.was_refused()
            })
        });
        let copies = |&peer: &Peer| {
            self.channels
                .get(peer)
                .is_some_and(|c| c.single_copy.has_work())
        };
        quiet && !self.copying.iter().any(copies)
    }

    #[cold]
    pub(super) fn start_polling(&mut self, mut groups: u64) {
        while groups != 0 {
            for &peer in &self.groups[groups.trailing_zeros() as usize] {
                if let Some(channel) = self.channels.get_mut(peer)
                    && channel.idle_polls.replace(0).is_none()
                {
                    self.polled.push(peer);
                }
            }
            groups &= groups - 1;
        }
    }

    /// Stops polling the rings that have been empty for `idle` polls, and still are.
    #[cold]
    fn park(&mut self, idle: u32) {
        self.polled.retain(|&peer| {
            let Some(channel) = self.channels.get_mut(peer) else {
                return false;
            };
            if channel.idle_polls >= Some(idle) {
                channel.idle_polls = (!channel.rings.park()).then_some(0);
                if let Some(since) = channel.rings.parker.unfenced_at() {
                    self.recheck.plan(group(peer), since, Instant::now());
                }
            }
            channel.idle_polls.is_some()
        });
    }

    #[inline(always)]
    pub(super) fn publish_frame<'a>(
        &mut self,
        peer: Peer,
        label: Label,
        data: impl Payload<'a>,
    ) -> bool {
        if let Some(channel) = self.channels.get_mut(peer)
            && channel.rings.post(label, data)
        {
            channel.publish();
            return true;
        }
        self.send_in_ring(peer, label, data, true)
    }

    /// Writes a frame. Unless it is the `last`, a later frame or a flush must publish it.
    #[inline(never)]
    pub(super) fn send_in_ring<'a>(
        &mut self,
        peer: Peer,
        label: Label,
        data: impl Payload<'a>,
        last: bool,
    ) -> bool {
        let Some(channel) = self.channels.get_mut(peer) else {
            return self.own(peer).is_some_and(|own| own.send(label, data));
        };
        if !channel.rings.write(label, data) {
            enlist(&mut self.refused, peer);
            return false;
        }
        if last {
            channel.publish();
            if data.len() <= SHORT {
                channel.rings.writer.clear_ahead();
            }
        } else {
            // A reader that parked a while ago can start while the rest is written.
            channel.unpublished = true;
            channel.notify();
        }
        true
    }

    #[inline(never)]
    fn help_with_gets(&mut self) -> bool {
        let mut moved = false;
        for &peer in &self.polled {
            if let Some(channel) = self.channels.get_mut(peer)
                && channel.single_copy.help(&self.published)
            {
                (moved, channel.idle_polls) = (true, Some(0));
                self.pieces_written += 1;
                channel.publish();
            }
        }
        moved
    }

    #[inline(never)]
    fn copy(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.copying.retain(|&peer| {
            let Some(channel) = self.channels.get_mut(peer) else {
                return false;
            };
            let transfers = channel.report_transfers(peer, sink);
            self.single_copies += transfers;
            moved |= transfers > 0;
            match channel.single_copy.fetch() {
                Ok(Fetched::Nothing) => {}
                Ok(Fetched::UnderWay) => moved = true,
                Ok(Fetched::Over(id, done, copied)) => {
                    self.single_copies += u64::from(copied == Copied::ByKernel);
                    self.mapped_copies += u64::from(copied == Copied::FromMapping);
                    moved = true;
                    sink.finished(peer, id, done);
                }
                Err(error) => sink.failed(peer, error.into()),
            }
            let pieces = channel.push();
            self.pieces_written += pieces;
            moved |= pieces > 0;
            channel.single_copy.is_busy()
        });
        moved
    }
}
