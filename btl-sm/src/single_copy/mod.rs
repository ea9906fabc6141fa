//! Long messages, copied once from the sender's memory to the receiver's, by both at a time.

mod job;
mod process;

use std::collections::VecDeque;
use std::io;

use btl::transport::wire::Reader;
use btl::transport::{Done, Landing, Ticket};
use btl::{Bytes, OpId};
use job::{Job, Pieces, Turn};
pub(crate) use process::{Process, Token};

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
}

struct Offer {
    id: OpId,
    number: u64,
    source: Bytes,
}

struct Fetch {
    id: OpId,
    source: u64,
    landing: Landing,
    /// Why the copy was stopped, while the sender finishes the piece in hand.
    stopped: Option<io::Error>,
}

/// What one step of the receiver came to.
pub(crate) enum Fetched {
    Nothing,
    Piece,
    Over(OpId, Done),
}

/// Memory that a peer may still be touching although its connection is gone, because it was
/// paused in the middle of a copy.
pub(crate) struct Remains {
    copy: SingleCopy,
    landing: Option<Landing>,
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
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.fetch.is_some() || !self.offers.is_empty()
    }

    /// Whether a fetch can go on without the sender.
    pub(crate) fn has_work(&self) -> bool {
        self.fetch.is_some() && !self.incoming.is_with_sender()
    }

    /// `None` if the peer cannot read this process's memory.
    pub(crate) fn offer(&mut self, id: OpId, source: &Bytes) -> Option<Ticket> {
        self.outgoing.is_readable().then_some(())?;
        self.issued += 1;
        self.offers.push_back(Offer {
            id,
            number: self.issued,
            source: source.clone(),
        });
        let address = source.as_ptr().expose_provenance() as u64;
        Ticket::new([self.issued, address].map(u64::to_le_bytes).as_flattened())
    }

    pub(crate) fn withdraw(&mut self, id: OpId) {
        self.offers.retain(|offer| offer.id != id);
    }

    /// Writes a piece of the message that the peer is fetching, and answers whether there was one.
    pub(crate) fn help(&mut self) -> bool {
        let Some(process) = self
            .process
            .filter(|_| self.may_write && !self.offers.is_empty())
        else {
            return false;
        };
        let find = |number| {
            let offer = self.offers.iter().find(|offer| offer.number == number)?;
            Some((&offer.source, Pieces(offer.source.len())))
        };
        let Some((source, piece, destination)) = self.outgoing.claim(find) else {
            return false;
        };
        self.may_write = process.write(destination, &source[piece]).is_ok();
        self.outgoing.unclaim(self.may_write);
        true
    }

    pub(crate) fn start(
        &mut self,
        id: OpId,
        ticket: &Ticket,
        mut landing: Landing,
    ) -> Result<(), Landing> {
        let mut ticket = Reader::new(ticket);
        let (Ok(number), Ok(source), Some(_), None) =
            (ticket.u64(), ticket.u64(), self.process, &self.fetch)
        else {
            return Err(landing);
        };
        let destination = landing.as_mut_ptr().expose_provenance() as u64;
        self.incoming
            .publish(number, destination, Pieces(landing.len()));
        self.fetch = Some(Fetch {
            id,
            source,
            landing,
            stopped: None,
        });
        Ok(())
    }

    /// Reads a piece of the message that is being fetched, or finishes it.
    pub(crate) fn fetch(&mut self) -> Result<Fetched, SmError> {
        let (Some(fetch), Some(process)) = (&mut self.fetch, &self.process) else {
            return Ok(Fetched::Nothing);
        };
        let piece = match self.incoming.next_turn(Pieces(fetch.landing.len())) {
            Turn::Read(piece) => piece,
            Turn::Wait => return Ok(Fetched::Nothing),
            Turn::Corrupt => return Err(SmError::Corrupt),
            Turn::Done => return Ok(self.fetch.take().map_or(Fetched::Nothing, Fetch::finish)),
        };
        let source = fetch.source.wrapping_add(piece.start as u64);
        match self
            .incoming
            .while_offered(|| process.read(source, &mut fetch.landing[piece]))
        {
            Some(Ok(())) => {}
            Some(Err(error)) if error.raw_os_error() != Some(libc::ESRCH) => {
                self.incoming.set_readable(false);
                self.incoming.stop();
                fetch.stopped = Some(error);
            }
            Some(Err(_)) | None => return Err(SmError::Closed),
        }
        Ok(Fetched::Piece)
    }

    /// Ends all copies. Returns the landing of the fetch, unless the sender is still writing to it,
    /// and whatever must outlive the connection.
    pub(crate) fn close(mut self) -> (Option<(OpId, Landing)>, Option<Remains>) {
        self.outgoing.withdraw_all();
        self.incoming.stop();
        let mut returned = self.fetch.take().map(|fetch| (fetch.id, fetch.landing));
        let withheld = returned.take_if(|_| self.incoming.is_writing());
        let landing = withheld.map(|(_, landing)| landing);
        let remains = Remains {
            copy: self,
            landing,
        };
        (returned, remains.is_in_use().then_some(remains))
    }
}

impl Fetch {
    fn finish(self) -> Fetched {
        Fetched::Over(
            self.id,
            match self.stopped {
                None => Done::Get(self.landing),
                Some(error) => Done::Failed(SmError::Unreadable(error).into(), Some(self.landing)),
            },
        )
    }
}

impl Remains {
    pub(crate) fn is_in_use(&self) -> bool {
        (self.landing.is_some() && self.copy.incoming.is_writing())
            || (!self.copy.offers.is_empty() && self.copy.outgoing.is_reading())
    }
}
