//! Bytes that are copied once, from one process's memory to another's.
//!
//! A long message in a registered buffer is read from a mapping of that. Any other is copied by the
//! kernel, half at the receiver's request and half at the sender's.

mod job;
mod mappings;
mod process;
mod published;
mod ticket;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, ptr};

use btl::transport::{Done, Ticket, Volatile};
use btl::{Buffer, OpId};
use job::{Job, MAX_PIECE, Pieces, ReceiverStep, Wanted};
pub(crate) use mappings::{Mappings, Place};
pub(crate) use process::{Process, Token};
pub(crate) use published::Published;
pub(crate) use ticket::{Offered, Remote};
pub(crate) use transfer::Starter;

use crate::error::SmError;
use crate::segment::Segment;

/// One connection's long messages, both ways.
pub(crate) struct SingleCopy {
    /// `None` if the peer's memory is out of reach.
    process: Option<Process>,
    outgoing: Job,
    offers: VecDeque<Offer>,
    issued: u64,
    may_write: bool,
    incoming: Job,
    /// The node asks for one at a time.
    fetch: Option<Fetch>,
    /// A get from a published region, whose owner is still writing its piece.
    get: Option<(OpId, Buffer)>,
    /// The puts and gets that are done, and have yet to be reported.
    pub(crate) transferred: Vec<(OpId, Done)>,
}

struct Offer {
    id: OpId,
    number: u64,
    source: Buffer,
}

struct Fetch {
    id: OpId,
    source: Source,
    landing: Buffer,
    /// How much has been read, if the sender is not asked to help.
    read_alone: Option<usize>,
    /// Why the copy was stopped, while the sender finishes the piece in hand.
    stopped: Option<io::Error>,
}

enum Source {
    Process(Process, u64),
    Mapping(Buffer<Volatile>, usize),
}

/// What one step of the receiver came to.
pub(crate) enum Fetched {
    Nothing,
    Piece,
    Over {
        id: OpId,
        done: Done,
        was_mapped: bool,
    },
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
        let (outgoing, offers) = (Job(outgoing), VecDeque::new());
        Self {
            process,
            outgoing,
            offers,
            issued: 0,
            may_write: true,
            incoming,
            fetch: None,
            get: None,
            transferred: Vec::new(),
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.fetch.is_some()
            || self.get.is_some()
            || !(self.offers.is_empty() && self.transferred.is_empty())
    }

    /// Whether there is something to report, or a fetch that can go on without the sender.
    pub(crate) fn has_work(&self) -> bool {
        let can_go_on = |it: &Fetch| it.read_alone.is_some() || !self.incoming.is_with_sender();
        self.fetch.as_ref().is_some_and(can_go_on)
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
        self.issued += 1;
        let (number, address) = (self.issued, source.as_ptr().expose_provenance() as u64);
        self.offers.push_back(Offer { id, number, source });
        Remote::Offer(Offered {
            number,
            address,
            place,
        })
        .to_ticket()
    }

    pub(crate) fn withdraw(&mut self, id: OpId) {
        self.offers.retain(|offer| offer.id != id);
    }

    /// Writes a piece of what the peer is fetching or getting, and answers whether there was one.
    pub(crate) fn help(&mut self, published: &Published) -> bool {
        let Some(process) = self.process.filter(|_| self.may_write) else {
            return false;
        };
        let find = |wanted| {
            let source = match wanted {
                Wanted::Offer(number) => {
                    let offer = self.offers.iter().find(|offer| offer.number == number)?;
                    ptr::from_ref(&offer.source[..])
                }
                Wanted::Region { token, offset, len } => published.readable(token, offset, len)?,
            };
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
        mut landing: Buffer,
    ) -> Result<(), Buffer> {
        let mapped = (offered.place).and_then(|it| Some((mappings.get(it.buffer)?, it.offset)));
        let source = match (mapped, self.process) {
            _ if self.fetch.is_some() => return Err(landing),
            (Some((mapping, offset)), _) => Source::Mapping(mapping.clone(), offset as usize),
            (None, Some(process)) => Source::Process(process, offered.address),
            (None, None) => return Err(landing),
        };
        // A sender that is paused in the middle of its write would prolong the borrow.
        let is_alone =
            landing.is_borrowed() || self.get.is_some() || matches!(source, Source::Mapping(..));
        if !is_alone {
            let destination = landing.as_mut_ptr().expose_provenance() as u64;
            (self.incoming).publish(
                Wanted::Offer(offered.number),
                destination,
                Pieces(landing.len()),
            );
        }
        self.fetch = Some(Fetch {
            id,
            source,
            landing,
            read_alone: is_alone.then_some(0),
            stopped: None,
        });
        Ok(())
    }

    /// Reads a piece of the message that is being fetched, and finishes it if that was the last.
    pub(crate) fn fetch(&mut self) -> Result<Fetched, SmError> {
        let Some(fetch) = &mut self.fetch else {
            return Ok(Fetched::Nothing);
        };
        let len = fetch.landing.len();
        let piece = match &mut fetch.read_alone {
            Some(read) => std::mem::replace(read, len.min(*read + MAX_PIECE))..*read,
            None => match self.incoming.next_turn(Pieces(len)) {
                ReceiverStep::Read(piece) => piece,
                ReceiverStep::Wait => return Ok(Fetched::Nothing),
                ReceiverStep::Corrupt => return Err(SmError::Corrupt),
                ReceiverStep::Done => return Ok(self.finish()),
            },
        };
        let (offset, into) = (piece.start, &mut fetch.landing[piece]);
        let read = self.incoming.while_offered(|| match &fetch.source {
            Source::Process(process, address) => {
                process.read(address.wrapping_add(offset as u64), into)
            }
            Source::Mapping(mapping, start) => (mapping.read(start.saturating_add(offset), into))
                .ok_or_else(|| io::ErrorKind::InvalidInput.into()),
        });
        match read {
            Some(Ok(())) => {}
            Some(Err(error)) if error.raw_os_error() != Some(libc::ESRCH) => {
                self.incoming.set_readable(false);
                self.incoming.stop();
                fetch.stopped = Some(error);
            }
            Some(Err(_)) | None => {
                // The sender may have reused the memory during the read, so do not leak what was
                // read.
                into.fill(0);
                return Err(SmError::Closed);
            }
        }
        Ok(match fetch.read_alone {
            Some(read) if read == len || fetch.stopped.is_some() => self.finish(),
            _ => Fetched::Piece,
        })
    }

    fn finish(&mut self) -> Fetched {
        self.fetch.take().map_or(Fetched::Nothing, Fetch::finish)
    }

    /// Ends all copies. Returns the landings, but for one that the sender is still writing to, and
    /// whatever must outlive the connection.
    pub(crate) fn close(
        mut self,
        published: &Published,
    ) -> (Vec<(OpId, Buffer)>, Option<RetainedMemory>) {
        self.outgoing.withdraw_all();
        self.incoming.stop();
        // A read of these that is still under way is discarded by its reader.
        self.offers.retain(|offer| !offer.source.is_borrowed());
        let mut fetch = self.fetch.take();
        let helped = fetch.take_if(|it| it.read_alone.is_none());
        let mut helped = helped.map(|it| (it.id, it.landing)).or(self.get.take());
        let withheld = helped.take_if(|_| self.incoming.is_writing());
        let mut returned = Vec::from_iter(fetch.map(|fetch| (fetch.id, fetch.landing)));
        returned.extend(helped);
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

impl Fetch {
    fn finish(self) -> Fetched {
        Fetched::Over {
            id: self.id,
            was_mapped: matches!(self.source, Source::Mapping(..)),
            done: match self.stopped {
                None => Done::Get(self.landing),
                Some(error) => Done::Failed(SmError::Unreadable(error).into(), Some(self.landing)),
            },
        }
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
