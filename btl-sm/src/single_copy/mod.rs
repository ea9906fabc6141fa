//! Long messages, puts and gets that need nothing of the side whose memory they read.
//!
//! A long message in a registered buffer is read from a mapping of that. Any other comes through
//! the ring while its sender is calling, since two cores that copy at once are faster than the
//! kernel's one copy. What does not come that way, the receiver has the kernel copy.

mod fetch;
mod job;
mod mappings;
mod offers;
mod published;
#[cfg(all(test, not(btl_loom)))]
mod tests;
mod ticket;
mod transfer;

use std::ptr;
use std::sync::Arc;

use btl::transport::{Done, Ticket};
use btl::{Buffer, OpId};
pub(crate) use fetch::{Copied, Fetched};
use fetch::{Fetcher, Source};
use job::{Job, Pieces, Wanted};
pub(crate) use mappings::{Mappings, Place};
use offers::Offers;
pub(crate) use published::Published;
pub(crate) use ticket::{Offered, Remote};
pub(crate) use transfer::Starter;

use crate::error::SmError;
use crate::process::Process;
use crate::ring::{Piece, Writer};
use crate::segment::Segment;

/// One connection's long messages, both ways.
pub(crate) struct SingleCopy {
    /// `None` if the peer's memory is out of reach.
    process: Option<Process>,
    outgoing: Job,
    offers: Offers,
    may_write: bool,
    incoming: Job,
    fetcher: Fetcher,
    /// A get from a published region, whose owner is still writing its piece.
    get: Option<(OpId, Buffer)>,
    /// The puts and gets that are done, and have yet to be reported.
    pub(crate) transferred: Vec<(OpId, Done)>,
}

/// Memory that a peer may still be touching although its connection is gone, because it was
/// paused in the middle of a copy.
pub(crate) struct RetainedMemory {
    copy: SingleCopy,
    landing: Option<Buffer>,
    region: Option<Arc<published::Region>>,
}

impl SingleCopy {
    pub(crate) fn new(process: Option<Process>, outgoing: Segment, incoming: Segment) -> Self {
        let incoming = Job(incoming);
        incoming.set_readable(process.is_some());
        Self {
            process,
            outgoing: Job(outgoing),
            offers: Offers::default(),
            may_write: true,
            incoming,
            fetcher: Fetcher::default(),
            get: None,
            transferred: Vec::new(),
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.fetcher.is_busy()
            || self.get.is_some()
            || !(self.offers.is_empty() && self.transferred.is_empty())
    }

    /// Whether there is something to report or to fetch.
    pub(crate) fn has_work(&self) -> bool {
        self.fetcher.is_busy()
            || (self.get.is_some() && !self.incoming.is_writing())
            || !self.transferred.is_empty()
    }

    /// `None` if the peer can neither read this process's memory nor find the message at `place`.
    pub(crate) fn offer(
        &mut self,
        id: OpId,
        source: Buffer,
        place: Option<Place>,
    ) -> Option<Ticket> {
        (place.is_some() || self.outgoing.is_readable()).then_some(())?;
        let address = source.as_ptr().expose_provenance() as u64;
        let position = self.offers.add(id, source, place.is_some());
        Remote::Offer(Offered {
            position,
            address,
            place,
        })
        .to_ticket()
    }

    pub(crate) fn withdraw(&mut self, id: OpId) {
        self.offers.withdraw(id);
    }

    /// Writes pieces of the offered messages into the ring, and counts them.
    #[inline]
    pub(crate) fn push(&mut self, ring: &mut Writer) -> u64 {
        match self.offers.has_unpushed() {
            true => self.offers.push(ring, &self.outgoing),
            false => 0,
        }
    }

    /// See [`Fetcher::take`].
    pub(crate) fn take(&mut self, piece: Piece<'_>, may_leave: bool) -> bool {
        self.fetcher.take(piece, may_leave, &self.incoming)
    }

    /// Writes a piece of what the peer is getting, and answers whether there was one.
    pub(crate) fn help(&mut self, published: &Published) -> bool {
        let Some(process) = self.process.filter(|_| self.may_write) else {
            return false;
        };
        let find = |Wanted { token, offset, len }| {
            let source = published.readable(token, offset, len)?;
            Some((source.cast::<u8>(), Pieces(source.len())))
        };
        let Some((source, piece, destination)) = self.outgoing.claim(find) else {
            return false;
        };
        let bytes = ptr::slice_from_raw_parts(source.wrapping_add(piece.start), piece.len());
        self.may_write = process.write(destination, bytes).is_ok();
        self.outgoing.unclaim(self.may_write);
        true
    }

    pub(crate) fn start(
        &mut self,
        id: OpId,
        offered: Offered,
        mappings: &Mappings,
        landing: Buffer,
    ) -> Result<(), Buffer> {
        let mapped = (offered.place).and_then(|it| Some((mappings.get(it.buffer)?, it.offset)));
        let source = match (mapped, self.process) {
            _ if self.fetcher.is_busy() => return Err(landing),
            (Some((mapping, offset)), _) => Source::Mapping(mapping.clone(), offset as usize),
            (None, Some(process)) => Source::Process(process, offered.address),
            (None, None) => return Err(landing),
        };
        self.fetcher.start(id, source, offered.position, landing);
        Ok(())
    }

    /// See [`Fetcher::step`].
    pub(crate) fn fetch(&mut self) -> Result<Fetched, SmError> {
        self.fetcher.step(&self.incoming)
    }

    /// Ends all copies. Returns the landings, but for one that the peer is still writing to, and
    /// whatever must outlive the connection.
    pub(crate) fn close(
        mut self,
        published: &Published,
    ) -> (Vec<(OpId, Buffer)>, Option<RetainedMemory>) {
        self.outgoing.withdraw_all();
        self.incoming.stop();
        // A read of these that is still under way is discarded by its reader.
        self.offers.withdraw_borrowed();
        let withheld = self.get.take_if(|_| self.incoming.is_writing());
        let mut returned = Vec::from_iter(self.fetcher.cancel());
        returned.extend(self.get.take());
        returned.extend(self.transferred.drain(..).filter_map(|done| match done {
            (id, Done::Get(landing)) => Some((id, landing)),
            _ => None,
        }));
        let retained = RetainedMemory {
            region: published.touched_by(&self),
            copy: self,
            landing: withheld.map(|(_, landing)| landing),
        };
        (returned, retained.is_in_use().then_some(retained))
    }
}

impl RetainedMemory {
    pub(crate) fn is_in_use(&self) -> bool {
        (self.landing.is_some() && self.copy.incoming.is_writing())
            || (!self.copy.offers.is_empty() && self.copy.outgoing.is_reading())
            || self
                .region
                .as_ref()
                .is_some_and(|it| self.copy.is_touching(it))
    }
}
