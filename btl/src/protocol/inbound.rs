//! Long messages and puts on their way in: where they land, and in which order they are delivered.

use std::collections::VecDeque;

use super::credit::cost_of;
use super::flow::Flow;
use super::frame::{Frame, Header, Verdict};
use super::inspect::Unfinished;
use super::serve::Remainder;
use super::{Ask, Choice, Landed, Notice, Returned, Shared, Violation, Wire};
use crate::clock::Tick;
use crate::snapshot::{Awaited, OperationKind};
use crate::transport::{Landing, Ticket, Work};
use crate::{Error, OpId, Peer, Tag};

/// The most messages that a sender offers before the first is answered.
pub(super) const MAX_OFFERS: usize = 8;

#[derive(Default)]
pub(super) struct Inbound {
    /// What the next body frame belongs to.
    stream: Option<Stream>,
    /// Offered messages, oldest first.
    fetches: VecDeque<Fetch>,
    /// How many messages this node has turned down.
    pub(super) refused: u64,
}

pub(super) enum Stream {
    Message(Arrival, Filling),
    /// The offered message with this id, which could not be fetched.
    Resent(OpId),
    Put {
        id: OpId,
        rest: Remainder,
    },
    /// A refused message, of which this many bytes may still come.
    Discard(u64),
}

/// A long message that the application has been asked about.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    header: Header,
    /// The credit that it holds. One in a buffer of the application's holds none.
    held: u64,
    /// Whether it lands in a buffer of the application's.
    is_named: bool,
    /// When it was announced.
    since: Tick,
}

/// A landing that body frames are filling.
pub(super) struct Filling {
    landing: Landing,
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
type Outcome = Result<Landing, (Verdict, Option<Landing>)>;

impl Filling {
    fn new(landing: Landing) -> Self {
        Self { landing, filled: 0 }
    }

    /// Answers whether it is now full.
    fn fill(&mut self, data: &[u8]) -> Result<bool, Violation> {
        let room = self.landing[self.filled..].get_mut(..data.len());
        room.ok_or(Violation::Overrun)?.copy_from_slice(data);
        self.filled += data.len();
        Ok(self.filled == self.landing.len())
    }
}

impl Arrival {
    fn new(header: Header, since: Tick) -> Self {
        Self {
            header,
            held: 0,
            is_named: false,
            since,
        }
    }

    /// `landing` is `None` if the transport has kept it.
    fn dropped(self, peer: Peer, error: Error, landing: Option<Landing>) -> Notice {
        let returned = match landing {
            Some(Landing::Heap(buffer)) if self.is_named => Returned::Buffer(buffer),
            _ if self.is_named => Returned::Withheld,
            _ => Returned::NoneNamed,
        };
        Notice::Dropped(peer, self.header.tag, error, returned)
    }

    fn landed(self, peer: Peer, landing: Landing) -> Notice {
        Notice::Message(Landed {
            peer,
            tag: self.header.tag,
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
            bytes: arrival.header.len,
            since: arrival.since,
            waits_for,
            number: arrival.header.id.0,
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
        header: Header,
        ticket: Ticket,
        now: Tick,
    ) -> Result<(), Violation> {
        if self.stream.is_some() || self.fetches.len() >= MAX_OFFERS || header.tag.is_reserved() {
            return Err(Violation::Unexpected("offer"));
        }
        self.fetches.push_back(Fetch {
            arrival: Arrival::new(header, now),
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
            fetches.find(|it| it.arrival.header.id == id && matches!(it.stage, Stage::Resent(_)));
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

/// The spare if it suits. Otherwise zeroed memory whose pages cost nothing until bytes arrive in
/// them, so that an announcement alone uses none. `None` if the system refuses.
fn allocate(spare: &mut Vec<u8>, len: usize) -> Option<Landing> {
    if (spare.capacity() / 2..=spare.capacity()).contains(&len) {
        spare.resize(len, 0);
        return Some(Landing::Heap(std::mem::take(spare)));
    }
    bytemuck::allocation::try_zeroed_vec(len)
        .ok()
        .map(Landing::Heap)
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

    /// Asks the handler where a message should land, and finds the memory if it names none.
    fn find_landing(
        &mut self,
        shared: &mut Shared,
        arrival: &mut Arrival,
        ask: &mut impl Ask,
    ) -> Outcome {
        let (Header { tag, len, .. }, config) = (arrival.header, &shared.config);
        let limit = config.message_limit as u64;
        if len > limit {
            return Err((Verdict::TooLarge { limit }, None));
        }
        let len = len as usize;
        let choice = ask(self.peer, tag, len);
        arrival.is_named = matches!(choice, Choice::Buffer(_));
        match choice {
            Choice::Buffer(mut buffer) if buffer.capacity() >= len => {
                buffer.resize(len, 0);
                Ok(Landing::Heap(buffer))
            }
            Choice::Buffer(buffer) => {
                let capacity = buffer.capacity() as u64;
                Err((Verdict::TooSmall { capacity }, Some(Landing::Heap(buffer))))
            }
            Choice::Closing => Err((Verdict::Closing, None)),
            Choice::Declined => Err((Verdict::NoBuffer, None)),
            Choice::LeftToLayer if len > config.allocation_limit => Err((Verdict::NoBuffer, None)),
            Choice::LeftToLayer | Choice::AnySize => {
                // Waiting for the pool would let the peers that hold it stall this one.
                let block = shared.pool.take(self.peer, len).map(Landing::Pool);
                let landing = block.or_else(|| allocate(&mut shared.spare_landing, len));
                let landing = landing.ok_or((Verdict::NoBuffer, None))?;
                arrival.held = cost_of(tag, len as u64);
                self.grants.hold(arrival.held);
                Ok(landing)
            }
        }
    }

    /// Answers the sender, and queues the notice that ends a message.
    fn settle(&mut self, shared: &mut Shared, arrival: Arrival, outcome: Outcome) {
        let (peer, Header { id, tag, len }) = (self.peer, arrival.header);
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

    pub(super) fn on_announce(
        &mut self,
        shared: &mut Shared,
        header: Header,
        ask: &mut impl Ask,
    ) -> Result<(), Violation> {
        if self.inbound.stream.is_some() {
            return Err(Violation::Unexpected("announcement"));
        }
        self.admit_message(header.tag, header.len)?;
        let mut arrival = Arrival::new(header, shared.now);
        let stream = match self.find_landing(shared, &mut arrival, ask) {
            Ok(landing) => Stream::Message(arrival, Filling::new(landing)),
            refusal => {
                self.settle(shared, arrival, refusal);
                Stream::Discard(header.len)
            }
        };
        self.inbound.open(stream)
    }

    pub(super) fn on_body(&mut self, shared: &mut Shared, data: &[u8]) -> Result<(), Violation> {
        let stream = self.inbound.stream.as_mut();
        let finished = match stream.ok_or(Violation::Unexpected("body"))? {
            Stream::Message(_, filling) => filling.fill(data)?,
            &mut Stream::Resent(id) => self.inbound.resent(id)?.fill(data)?,
            Stream::Put { rest, .. } if data.len() > rest.len => return Err(Violation::Overrun),
            Stream::Put { rest, .. } => {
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
            Some(Stream::Put { id, .. }) => {
                self.control
                    .push_frame(Frame::Outcome(id, Verdict::Done(0)));
            }
            Some(Stream::Resent(_) | Stream::Discard(_)) | None => {}
        }
        Ok(())
    }

    /// The transport is done with a fetch. One that has failed is asked for again in frames, since
    /// a fast path can stop working at any time.
    pub(super) fn on_fetched(&mut self, id: OpId, landing: Landing, succeeded: bool) {
        let is_this = |fetch: &&mut Fetch| matches!(fetch.stage, Stage::Started(own) if own == id);
        let Some(fetch) = self.inbound.fetches.iter_mut().find(is_this) else {
            return;
        };
        if succeeded {
            fetch.stage = Stage::Over(Ok(landing));
        } else {
            fetch.stage = Stage::Resent(Filling::new(landing));
            let resend = Frame::Resend(fetch.arrival.header.id);
            self.control.push_frame(resend);
        }
    }

    /// Delivers the oldest offered message if it is over, or else starts what may start. Answers
    /// whether there is a notice, on which the handler may hand a buffer back for the next fetch.
    pub(super) fn advance_fetches(
        &mut self,
        shared: &mut Shared,
        wire: &mut impl Wire,
        window: u64,
        ask: &mut impl Ask,
    ) -> bool {
        for at in 0..self.inbound.fetches.len().min(self.limits.fetches) {
            if let Stage::Offered(ticket) = self.inbound.fetches[at].stage {
                if !self.grants.has_room(window) {
                    break;
                }
                self.start_fetch(shared, wire, at, &ticket, ask);
            }
            if matches!(self.inbound.fetches[0].stage, Stage::Over(_))
                && let Some(Fetch {
                    arrival,
                    stage: Stage::Over(outcome),
                }) = self.inbound.fetches.pop_front()
            {
                self.settle(shared, arrival, outcome);
                return true;
            }
        }
        false
    }

    fn start_fetch(
        &mut self,
        shared: &mut Shared,
        wire: &mut impl Wire,
        at: usize,
        ticket: &Ticket,
        ask: &mut impl Ask,
    ) {
        let mut arrival = self.inbound.fetches[at].arrival;
        self.grants
            .arrive(cost_of(arrival.header.tag, arrival.header.len));
        let found = self.find_landing(shared, &mut arrival, ask);
        let fetch = &mut self.inbound.fetches[at];
        fetch.arrival = arrival;
        let Ok(landing) = found else {
            fetch.stage = Stage::Over(found);
            return;
        };
        let id = shared.serial.next();
        fetch.stage = Stage::Started(id);
        shared.moved = true;
        self.mark_unflushed(shared);
        if let Err(Work::Get(landing)) = wire.start(id, ticket, 0, Work::Get(landing)) {
            self.on_fetched(id, landing, false);
        }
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
            let landing = std::mem::replace(&mut filling.landing, Landing::Heap(Vec::new()));
            *self = Self::Over(Ok(landing));
        }
        Ok(is_full)
    }
}
