//! Long messages between one pair of nodes: what is on offer, being served, and being fetched.

use std::collections::VecDeque;
use std::ops::Range;

use btl::transport::connect::Lane;
use btl::{Buffer, OpId};
use bytes::{Buf, Bytes};

use crate::Violation;
use crate::outbox::Part;
use crate::record::{Chunk, FetchId, OfferId, Request};

/// The most requests that a node has unanswered at one peer.
pub(crate) const MAX_REQUESTS: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Bulk {
    serial: u64,
    offers: VecDeque<Offer>,
    /// What remains of each request, oldest first.
    serving: VecDeque<Piece>,
    /// What dropped rails did not deliver. It goes ahead of `serving`.
    resending: VecDeque<Piece>,
    /// The first `requested` of them have been asked for.
    fetches: VecDeque<Fetch>,
    requested: usize,
}

#[derive(Debug)]
struct Offer {
    op: OpId,
    id: OfferId,
    source: Bytes,
    is_borrowed: bool,
    requested: bool,
    /// The chunks that spare rails have taken. They go with the offer, which ends only once the
    /// peer has every byte.
    striped: Vec<Striped>,
}

/// Bytes of an offer that belong at `offset` in a fetch's landing.
#[derive(Clone, Debug)]
struct Piece {
    offer: OfferId,
    fetch: FetchId,
    offset: u64,
    bytes: Bytes,
    is_borrowed: bool,
}

impl Piece {
    fn advance(&mut self, len: usize) {
        self.bytes.advance(len);
        self.offset += len as u64;
    }
}

/// A place in the bytes that one spare rail carries to the peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pub(crate) lane: Lane,
    pub(crate) offset: u64,
}

#[derive(Debug)]
struct Striped {
    start: Position,
    piece: Piece,
}

#[derive(Debug)]
struct Fetch {
    id: OpId,
    request: Request,
    landing: Buffer,
    announced: usize,
    landed: usize,
}

/// The part of a landing that the next bytes of one socket belong in.
#[derive(Debug)]
pub(crate) struct Arrival {
    fetch: FetchId,
    range: Range<usize>,
}

impl Arrival {
    pub(crate) fn is_complete(&self) -> bool {
        self.range.is_empty()
    }
}

/// The `len` bytes at `offset`, if there are any and they lie within `size`.
fn span(offset: u64, len: u64, size: usize) -> Option<Range<usize>> {
    let end = offset.checked_add(len)?;
    (len > 0 && end <= size as u64).then_some(offset as usize..end as usize)
}

impl Bulk {
    pub(crate) fn offer(&mut self, op: OpId, source: Buffer) -> OfferId {
        self.serial += 1;
        self.offers.push_back(Offer {
            op,
            id: OfferId(self.serial),
            is_borrowed: source.is_borrowed(),
            source: source.into_bytes(),
            requested: false,
            striped: Vec::new(),
        });
        OfferId(self.serial)
    }

    pub(crate) fn withdraw(&mut self, op: OpId) {
        self.offers.retain(|offer| offer.op != op);
    }

    /// The messages of which a socket may hold some part.
    pub(crate) fn sources_in_use(&self) -> Vec<Bytes> {
        let requested = self
            .offers
            .iter()
            .filter(|offer| offer.requested && !offer.is_borrowed);
        requested.map(|offer| offer.source.clone()).collect()
    }

    pub(crate) fn requested(&mut self, request: Request) -> Result<(), Violation> {
        if self.serving.len() >= MAX_REQUESTS {
            return Err(Violation::TooManyRequests);
        }
        // One request for each offer bounds what is remembered of its chunks.
        let is_open = |offer: &&mut Offer| offer.id == request.offer && !offer.requested;
        let offer = self.offers.iter_mut().find(is_open);
        let Offer {
            source,
            requested,
            is_borrowed,
            ..
        } = offer.ok_or(Violation::NotOffered)?;
        *requested = true;
        let range = span(request.offset, request.len, source.len()).ok_or(Violation::NotOffered)?;
        self.serving.push_back(Piece {
            offer: request.offer,
            fetch: request.fetch,
            offset: 0,
            bytes: source.slice(range),
            is_borrowed: *is_borrowed,
        });
        Ok(())
    }

    #[inline]
    pub(crate) fn is_serving(&self) -> bool {
        !(self.serving.is_empty() && self.resending.is_empty())
    }

    /// The bytes that are requested and in no chunk yet.
    pub(crate) fn backlog(&self) -> usize {
        let pieces = self.resending.iter().chain(&self.serving);
        pieces.map(|piece| piece.bytes.len()).sum()
    }

    /// The next chunk, of at most `size` bytes. For a spare rail, `start` is where they will begin.
    pub(crate) fn next_chunk(
        &mut self,
        size: usize,
        start: Option<Position>,
    ) -> Option<(Chunk, Part)> {
        let queue = match self.resending.is_empty() {
            true => &mut self.serving,
            false => &mut self.resending,
        };
        let rest = queue.front_mut()?;
        let mut piece = rest.clone();
        piece.bytes.truncate(size);
        rest.advance(piece.bytes.len());
        if rest.bytes.is_empty() {
            queue.pop_front();
        }
        if let Some(start) = start
            && let Some(offer) = self.offers.iter_mut().find(|offer| offer.id == piece.offer)
        {
            let piece = piece.clone();
            offer.striped.push(Striped { start, piece });
        }
        let Piece {
            fetch,
            offset,
            bytes,
            is_borrowed,
            ..
        } = piece;
        let len = bytes.len() as u32;
        Some((Chunk { fetch, offset, len }, Part { bytes, is_borrowed }))
    }

    /// Serves again all that a dropped rail took from `end` on, which is where the peer stopped
    /// reading it.
    pub(crate) fn resend(&mut self, end: Position) {
        for offer in &mut self.offers {
            let on_rail = offer.striped.extract_if(.., |it| it.start.lane == end.lane);
            for Striped { start, mut piece } in on_rail {
                let delivered = end.offset.saturating_sub(start.offset);
                if delivered < piece.bytes.len() as u64 {
                    piece.advance(delivered as usize);
                    self.resending.push_back(piece);
                }
            }
        }
    }

    pub(crate) fn fetch(&mut self, id: OpId, offer: OfferId, offset: u64, landing: Buffer) {
        self.serial += 1;
        self.fetches.push_back(Fetch {
            id,
            request: Request {
                fetch: FetchId(self.serial),
                offer,
                offset,
                len: landing.len() as u64,
            },
            landing,
            announced: 0,
            landed: 0,
        });
    }

    #[inline]
    pub(crate) fn is_fetching(&self) -> bool {
        self.requested > 0
    }

    /// A request to send now.
    #[inline]
    pub(crate) fn next_request(&mut self) -> Option<Request> {
        let fetch = self.fetches.get(self.requested)?;
        (self.requested < MAX_REQUESTS).then(|| {
            self.requested += 1;
            fetch.request
        })
    }

    fn index(&self, id: FetchId) -> Result<usize, Violation> {
        let mut asked = self.fetches.iter().take(self.requested);
        (asked.position(|fetch| fetch.request.fetch == id)).ok_or(Violation::NotRequested)
    }

    pub(crate) fn announced(&mut self, chunk: Chunk) -> Result<Arrival, Violation> {
        let index = self.index(chunk.fetch)?;
        let fetch = &mut self.fetches[index];
        // Counting at the start of a chunk keeps a fetch from ending while another rail fills it.
        let range = span(chunk.offset, chunk.len.into(), fetch.landing.len())
            .filter(|range| range.len() <= fetch.landing.len() - fetch.announced)
            .ok_or(Violation::NotRequested)?;
        fetch.announced += range.len();
        Ok(Arrival {
            fetch: chunk.fetch,
            range,
        })
    }

    /// Lets the bytes that an arrival still lacks be announced again.
    pub(crate) fn abandon(&mut self, arrival: Arrival) {
        if let Ok(index) = self.index(arrival.fetch) {
            self.fetches[index].announced -= arrival.range.len();
        }
    }

    pub(crate) fn room(&mut self, arrival: &Arrival) -> Result<&mut [u8], Violation> {
        let index = self.index(arrival.fetch)?;
        Ok(&mut self.fetches[index].landing[arrival.range.clone()])
    }

    /// Records that the next `len` bytes of a chunk have arrived. Returns the fetch if that ends it.
    pub(crate) fn landed(&mut self, arrival: &mut Arrival, len: usize) -> Option<(OpId, Buffer)> {
        arrival.range.start += len;
        let index = self.index(arrival.fetch).ok()?;
        let fetch = &mut self.fetches[index];
        fetch.landed += len;
        if fetch.landed < fetch.landing.len() {
            return None;
        }
        self.requested -= 1;
        let fetch = self.fetches.remove(index)?;
        Some((fetch.id, fetch.landing))
    }

    pub(crate) fn into_landings(self) -> impl Iterator<Item = (OpId, Buffer)> {
        (self.fetches.into_iter()).map(|fetch| (fetch.id, fetch.landing))
    }
}
