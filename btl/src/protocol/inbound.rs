//! Long messages and puts on their way in: how they are filled, and in which order they are delivered.

mod landing;

use std::collections::VecDeque;

pub(crate) use self::landing::LandingRequest;
use super::credit::cost_of;
use super::frame::{Envelope, Frame, MAX_HEADER, Verdict};
use super::remainder::Remainder;
use super::unfinished::Unfinished;
use super::{Flow, Landed, Notice, Returned, Shared, Violation};
use crate::clock::Tick;
use crate::copy::copy_incoming;
use crate::snapshot::{Awaited, OperationKind};
use crate::transport::{RegionId, Ticket};
use crate::{Buffer, Error, OpId, Peer, Tag};

/// The most messages that a sender offers before the first is answered.
pub(super) const MAX_OFFERS: usize = 8;

#[derive(Default)]
pub(super) struct Inbound {
    /// What the next body frame belongs to.
    stream: Option<Stream>,
    /// Offered messages, oldest first.
    fetches: VecDeque<Fetch>,
    /// The header of the next message, as far as it has come.
    header: Vec<u8>,
    /// Whether the application wants to be asked about the next offer only later.
    is_postponed: bool,
    /// How many messages this node has turned down.
    pub(super) refused: u64,
}

pub(super) enum Stream {
    Message(Arrival, Filling),
    /// The offered message with this id, which could not be fetched.
    Resent(OpId),
    Put(Remainder),
    /// A refused message or put, of which this many bytes may still come.
    Discard(u64),
}

/// A long message that the application has been asked about.
pub(super) struct Arrival {
    envelope: Envelope,
    header: Vec<u8>,
    /// The credit that it holds. One in a buffer of the application's holds none.
    held: u64,
    /// Whether it lands in a buffer of the application's.
    is_named: bool,
    is_borrowed: bool,
    /// When it was announced.
    since: Tick,
}

/// A landing that body frames are filling.
pub(super) struct Filling {
    landing: Buffer,
    filled: usize,
}

struct Fetch {
    arrival: Arrival,
    stage: Stage,
}

enum Stage {
    Offered(Ticket),
    /// The transport is fetching it under this id.
    Started(OpId),
    /// The fetch has failed, and the sender has been asked for frames.
    Resent(Filling),
    Over(Outcome),
}

/// A message that has landed, or why it is turned down and the buffer that was named for it.
type Outcome = Result<Buffer, (Verdict, Option<Buffer>)>;

impl Filling {
    fn new(landing: Buffer) -> Self {
        Self { landing, filled: 0 }
    }

    /// Answers whether it is now full.
    fn fill(&mut self, data: &[u8]) -> Result<bool, Violation> {
        let room = self.landing[self.filled..].get_mut(..data.len());
        copy_incoming(room.ok_or(Violation::Overrun)?, data);
        self.filled += data.len();
        Ok(self.filled == self.landing.len())
    }
}

impl Arrival {
    fn new(envelope: Envelope, header: Vec<u8>, since: Tick) -> Self {
        Self {
            envelope,
            header,
            is_borrowed: false,
            held: 0,
            is_named: false,
            since,
        }
    }

    /// `landing` is `None` if the transport has kept it.
    fn dropped(self, peer: Peer, error: Error, landing: Option<Buffer>) -> Notice {
        let returned = match landing {
            Some(buffer) if self.is_named => Returned::Buffer(buffer),
            _ if self.is_named => Returned::Withheld,
            _ => Returned::NoneNamed,
        };
        Notice::Dropped(peer, self.envelope.tag, error, returned)
    }

    fn landed(self, peer: Peer, landing: Buffer) -> Notice {
        Notice::Message(Landed {
            peer,
            tag: self.envelope.tag,
            header: self.header,
            landing,
            held: self.held,
        })
    }
}

impl Inbound {
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.stream.is_none() && self.fetches.is_empty()
    }

    /// Whether a message that comes now is in order, and has no header.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.is_idle() && self.header.is_empty()
    }

    /// The header that has come for a message with this tag. A stream's segments have none.
    pub(super) fn take_header(&mut self, tag: Tag) -> Vec<u8> {
        match tag.is_reserved() {
            true => Vec::new(),
            false => std::mem::take(&mut self.header),
        }
    }

    /// Stops answering the put that is coming in, if it is to this published region.
    pub(super) fn discard_put(&mut self, region: RegionId) -> Option<OpId> {
        let Some(Stream::Put(rest)) = &self.stream else {
            return None;
        };
        let (id, len) = (rest.published == Some(region)).then_some((rest.id, rest.len))?;
        self.stream = Some(Stream::Discard(len as u64));
        Some(id)
    }

    pub(super) fn is_fetching(&self) -> bool {
        !self.fetches.is_empty()
    }

    /// Whether something is half received. An offer that waits for room has not begun.
    pub(super) fn is_busy(&self) -> bool {
        let has_begun = |fetch: &Fetch| !matches!(fetch.stage, Stage::Offered(_));
        self.stream.is_some() || self.fetches.front().is_some_and(has_begun)
    }

    /// How many long messages have been announced and have not been delivered.
    pub(super) fn arrivals(&self) -> usize {
        self.fetches.len() + usize::from(matches!(self.stream, Some(Stream::Message(..))))
    }

    /// The first of those.
    pub(super) fn oldest(&self) -> Option<Unfinished> {
        let (arrival, waits_for, moved) = match (self.fetches.front(), &self.stream) {
            (Some(Fetch { arrival, stage }), _) => match stage {
                Stage::Offered(_) | Stage::Over(_) => (arrival, Awaited::OwnInbox, 0),
                Stage::Started(_) => (arrival, Awaited::Transport, 0),
                Stage::Resent(filling) => (arrival, Awaited::Data, filling.filled),
            },
            (None, Some(Stream::Message(arrival, filling))) => {
                (arrival, Awaited::Data, filling.filled)
            }
            (None, _) => return None,
        };
        Some(Unfinished {
            kind: OperationKind::Receive,
            bytes: arrival.envelope.len,
            since: arrival.since,
            waits_for,
            number: arrival.envelope.id.0,
            moved,
        })
    }

    pub(super) fn open(&mut self, stream: Stream) -> Result<(), Violation> {
        if self.stream.is_some() {
            return Err(Violation::Unexpected("announcement"));
        }
        self.stream = Some(stream);
        Ok(())
    }

    pub(super) fn on_offer(
        &mut self,
        envelope: Envelope,
        ticket: Ticket,
        now: Tick,
    ) -> Result<(), Violation> {
        if self.stream.is_some() || self.fetches.len() >= MAX_OFFERS || envelope.tag.is_reserved() {
            return Err(Violation::Unexpected("offer"));
        }
        let header = self.take_header(envelope.tag);
        self.fetches.push_back(Fetch {
            arrival: Arrival::new(envelope, header, now),
            stage: Stage::Offered(ticket),
        });
        Ok(())
    }

    pub(super) fn on_resume(&mut self, id: OpId) -> Result<(), Violation> {
        self.resent(id)?;
        self.open(Stream::Resent(id))
    }

    /// The stage of the offered message that is to come in frames.
    fn resent(&mut self, id: OpId) -> Result<&mut Stage, Violation> {
        let mut fetches = self.fetches.iter_mut();
        let fetch =
            fetches.find(|it| it.arrival.envelope.id == id && matches!(it.stage, Stage::Resent(_)));
        Ok(&mut fetch.ok_or(Violation::Unexpected("resent message"))?.stage)
    }

    pub(super) fn on_abort(&mut self) -> Result<(), Violation> {
        let is_refused = |stream: &mut Stream| matches!(stream, Stream::Discard(_));
        let aborted = self.stream.take_if(is_refused);
        aborted.map(drop).ok_or(Violation::Unexpected("abort"))
    }

    /// Reports every message that the handler has heard of. Those that landed before the first
    /// gap are still delivered.
    pub(super) fn fail(self, peer: Peer, shared: &mut Shared, error: &Error) {
        let mut lost = Vec::new();
        for Fetch { arrival, stage } in self.fetches {
            let landing = match stage {
                Stage::Over(Ok(landing)) if lost.is_empty() => {
                    shared.notices.push_back(arrival.landed(peer, landing));
                    continue;
                }
                Stage::Over(Ok(landing)) | Stage::Resent(Filling { landing, .. }) => Some(landing),
                Stage::Over(Err((_, landing))) => landing,
                Stage::Started(_) => None,
                Stage::Offered(_) => break,
            };
            lost.push((arrival, landing));
        }
        if let Some(Stream::Message(arrival, filling)) = self.stream {
            lost.push((arrival, Some(filling.landing)));
        }
        for (arrival, landing) in lost {
            let notice = arrival.dropped(peer, error.clone(), landing);
            shared.notices.push_back(notice);
        }
    }
}

impl Flow {
    /// Checks that a message which comes in frames is in order and within its credit.
    pub(super) fn admit_message(&mut self, tag: Tag, len: u64) -> Result<(), Violation> {
        if tag.is_reserved() {
            return Ok(());
        } else if !self.inbound.is_idle() {
            return Err(Violation::Unexpected("message"));
        } else if !self.grants.is_open() {
            return Err(Violation::NoCredit);
        }
        self.grants.arrive(cost_of(tag, len));
        Ok(())
    }

    pub(super) fn on_header(&mut self, part: &[u8]) -> Result<(), Violation> {
        if self.inbound.header.len() + part.len() > MAX_HEADER {
            return Err(Violation::Overrun);
        }
        self.inbound.header.extend_from_slice(part);
        self.grants.arrive(part.len() as u64);
        Ok(())
    }

    /// Answers the sender, and queues the notice that ends a message.
    fn settle(&mut self, shared: &mut Shared, arrival: Arrival, outcome: Outcome) {
        let (peer, Envelope { id, tag, len }) = (self.peer, arrival.envelope);
        let (verdict, notice) = match outcome {
            Ok(landing) => {
                self.count_received(tag, landing.len());
                (Verdict::Done(0), Some(arrival.landed(peer, landing)))
            }
            Err((verdict, landing)) => {
                self.inbound.refused += 1;
                self.discarded += u64::from(verdict == Verdict::Closing);
                let error = verdict.into_result(peer, len).err();
                let error = error.filter(|_| verdict != Verdict::Closing);
                (
                    verdict,
                    error.map(|error| arrival.dropped(peer, error, landing)),
                )
            }
        };
        shared.notices.extend(notice);
        self.control.push_frame(Frame::Outcome(id, verdict));
    }

    pub(super) fn on_body(&mut self, shared: &mut Shared, data: &[u8]) -> Result<(), Violation> {
        let stream = self.inbound.stream.as_mut();
        let finished = match stream.ok_or(Violation::Unexpected("body"))? {
            Stream::Message(_, filling) => filling.fill(data)?,
            &mut Stream::Resent(id) => self.inbound.resent(id)?.fill(data)?,
            Stream::Put(rest) if data.len() > rest.len => return Err(Violation::Overrun),
            Stream::Put(rest) => {
                rest.memory.write(rest.offset, data);
                rest.advance(data.len());
                rest.len == 0
            }
            Stream::Discard(left) => {
                *left = left
                    .checked_sub(data.len() as u64)
                    .ok_or(Violation::Overrun)?;
                *left == 0
            }
        };
        match self.inbound.stream.take_if(|_| finished) {
            Some(Stream::Message(arrival, filling)) => {
                self.settle(shared, arrival, Ok(filling.landing));
            }
            Some(Stream::Put(Remainder { id, .. })) => {
                self.control
                    .push_frame(Frame::Outcome(id, Verdict::Done(0)));
            }
            Some(Stream::Resent(_) | Stream::Discard(_)) | None => {}
        }
        Ok(())
    }

    /// The transport is done with a fetch. One that has failed is asked for again in frames, since
    /// a fast path can stop working at any time.
    pub(super) fn on_fetched(&mut self, id: OpId, landing: Buffer, succeeded: bool) {
        let is_this = |fetch: &&mut Fetch| matches!(fetch.stage, Stage::Started(own) if own == id);
        let Some(fetch) = self.inbound.fetches.iter_mut().find(is_this) else {
            return;
        };
        if succeeded {
            fetch.stage = Stage::Over(Ok(landing));
        } else {
            fetch.stage = Stage::Resent(Filling::new(landing));
            let resend = Frame::Resend(fetch.arrival.envelope.id);
            self.control.push_frame(resend);
        }
    }

    /// Delivers the oldest offered message if it is over, and answers whether it was.
    pub(super) fn settle_fetch(&mut self, shared: &mut Shared) -> bool {
        let first = self.inbound.fetches.front();
        if first.is_some_and(|first| matches!(first.stage, Stage::Over(_)))
            && let Some(Fetch {
                arrival,
                stage: Stage::Over(outcome),
            }) = self.inbound.fetches.pop_front()
        {
            self.settle(shared, arrival, outcome);
            return true;
        }
        false
    }
}

impl Stage {
    /// Takes a body frame of a resent message, and answers whether it was the last.
    fn fill(&mut self, data: &[u8]) -> Result<bool, Violation> {
        let Self::Resent(filling) = self else {
            return Err(Violation::Unexpected("body"));
        };
        let is_full = filling.fill(data)?;
        if is_full {
            let landing = std::mem::take(&mut filling.landing);
            *self = Self::Over(Ok(landing));
        }
        Ok(is_full)
    }
}
