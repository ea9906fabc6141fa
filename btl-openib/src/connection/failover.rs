//! Going on without a spare rail.
//!
//! Destroying its queue pair stops this end's device, and its unfinished chunks are queued again.
//! A write that is still in the network could land after the put has completed, over newer bytes.
//! So puts wait until the peer has destroyed its queue pair too, or, if the peer is busy, until no
//! such packet can be left.

use super::Connection;
use super::chunk::Span;
use super::transfer::Timewait;
use crate::host::Host;
use crate::verbs::Verbs;

impl<V: Verbs> Connection<V> {
    /// Gives up the spare rail at `position`, if the connection still has it.
    pub(crate) fn lose_spare(&mut self, host: &mut Host<V>, position: usize) {
        let Some(index) = self.index_of_rail(position).filter(|&index| index > 0) else {
            return;
        };
        let spans = self.remove_spare(host, index).into_iter();
        let (gets, puts) = spans.partition(|span| self.transfers.is_read(span));
        self.send_again(gets);
        self.transfers.timewait.push(Timewait {
            position,
            // The tick under way does not count.
            ticks: host.config.retry_ticks() + 1,
            spans: puts,
        });
    }

    /// Destroys a spare rail's queue pair, and returns the spans that it had not finished.
    pub(super) fn remove_spare(&mut self, host: &mut Host<V>, index: usize) -> Vec<Span> {
        let rail_qp = self.rail_qps.remove(index);
        let chunks = rail_qp.queue.destroy().into_iter().flatten();
        let spans: Vec<_> = chunks.map(|chunk| chunk.span).collect();
        let reads = spans.iter().filter(|it| self.transfers.is_read(it)).count() as u32;
        self.transfers.reads -= reads;
        host.reads.finish(reads);
        rail_qp.entries.give_back(&mut host.devices[rail_qp.device]);
        spans
    }

    /// The peer has destroyed its end of the rail.
    pub(crate) fn peer_lost_spare(&mut self, position: usize) {
        self.end_timewait(|it| it.position == position);
    }

    pub(super) fn tick_timewait(&mut self) {
        self.end_timewait(|it| {
            it.ticks -= 1;
            it.ticks == 0
        });
    }

    fn end_timewait(&mut self, is_over: impl FnMut(&mut Timewait) -> bool) {
        let over = self.transfers.timewait.extract_if(.., is_over);
        let spans = over.flat_map(|it| it.spans).collect();
        self.send_again(spans);
    }

    fn send_again(&mut self, spans: Vec<Span>) {
        (spans.into_iter().rev()).for_each(|span| self.transfers.waiting.push_front(span));
        self.unflushed |= self.transfers.any_waiting();
    }
}
