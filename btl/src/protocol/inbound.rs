//! Long messages and puts on their way in: where they land, and in which order they are delivered.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::flow::Flow;
use super::frame::{Frame, Header, Verdict};
use super::serve::Remainder;
use super::{Shared, Violation};
use crate::event::{Choice, Pending};
use crate::transport::{Landing, Module, Ticket, Work};
use crate::{Error, Event, Incoming, OpId, Peer, Traffic};

/// The most messages that a sender offers before the first is answered.
pub(crate) const MAX_OFFERS: usize = 8;

/// If the pool has served nobody for this long, stalled peers hold it, and fetches go round it.
pub(crate) const POOL_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Inbound {
    /// What the next body frame belongs to.
    stream: Option<Stream>,
    /// Offered messages, oldest first.
    fetches: VecDeque<Fetch>,
    /// Set once this node is about to say goodbye, so that a busy sender cannot hold it.
    pub(crate) closed: bool,
    /// Set once a message has been turned away for that. Later ones would follow a gap.
    pub(crate) deaf: bool,
}

pub(crate) enum Stream {
    Message {
        header: Header,
        landing: Landing,
        filled: usize,
    },
    Put {
        id: OpId,
        rest: Remainder,
    },
    /// A refused message, of which this many bytes may still come.
    Discard(u64),
}

struct Fetch {
    header: Header,
    ticket: Ticket,
    stage: Stage,
}

enum Stage {
    Offered,
    /// The handler named no buffer, and the pool has had no room since this moment.
    Waiting(Option<Instant>),
    Started(OpId),
    Landed(Landing),
    Failed(Verdict, Error, Option<Vec<u8>>),
}

/// Where the handler would have a message land.
enum Destination {
    Buffer(Vec<u8>),
    Layer,
    Nowhere(Verdict, Option<Vec<u8>>),
}

/// How far [`Flow::advance_fetches`] came.
pub(crate) enum Fetching {
    /// There is an event for the handler, which may hand a buffer back for the next fetch.
    Delivered,
    WaitsForPool,
    Idle,
}

impl Inbound {
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.stream.is_none() && self.fetches.is_empty()
    }

    pub(crate) fn is_fetching(&self) -> bool {
        !self.fetches.is_empty()
    }

    pub(crate) fn open(&mut self, stream: Stream) -> Result<(), Violation> {
        if self.stream.is_some() {
            return Err(Violation::Unexpected("announcement"));
        }
        self.stream = Some(stream);
        Ok(())
    }

    pub(crate) fn on_offer(&mut self, header: Header, ticket: Ticket) -> Result<(), Violation> {
        if self.stream.is_some() || self.fetches.len() >= MAX_OFFERS {
            return Err(Violation::Unexpected("offer"));
        }
        self.fetches.push_back(Fetch {
            header,
            ticket,
            stage: Stage::Offered,
        });
        Ok(())
    }

    pub(crate) fn on_abort(&mut self) -> Result<(), Violation> {
        match self
            .stream
            .take_if(|stream| matches!(stream, Stream::Discard(_)))
        {
            Some(_) => Ok(()),
            None => Err(Violation::Unexpected("abort")),
        }
    }

    pub(crate) fn fetched(&mut self, id: OpId, landing: Option<Landing>, error: Option<Error>) {
        let started = |fetch: &&mut Fetch| matches!(fetch.stage, Stage::Started(own) if own == id);
        if let Some(fetch) = self.fetches.iter_mut().find(started) {
            fetch.stage = match (landing, error) {
                (landing, Some(error)) => {
                    Stage::Failed(Verdict::FetchFailed, error, landing.and_then(into_buffer))
                }
                (Some(landing), None) => Stage::Landed(landing),
                (None, None) => return,
            };
        }
    }

    /// Reports every message that the handler has heard of. Those that landed before the first
    /// gap are still delivered.
    pub(crate) fn fail(self, peer: Peer, shared: &mut Shared, error: &Error) {
        let mut lost = Vec::new();
        for Fetch { header, stage, .. } in self.fetches {
            match stage {
                Stage::Landed(landing) if lost.is_empty() => {
                    shared
                        .ready
                        .push_back(Pending::Message(peer, header.tag, landing));
                }
                Stage::Landed(landing) => lost.push((header, into_buffer(landing))),
                Stage::Failed(_, _, buffer) => lost.push((header, buffer)),
                Stage::Waiting(_) | Stage::Started(_) => lost.push((header, None)),
                Stage::Offered => break,
            }
        }
        if let Some(Stream::Message {
            header, landing, ..
        }) = self.stream
        {
            lost.push((header, into_buffer(landing)));
        }
        for (Header { tag, .. }, buffer) in lost {
            shared.emit(Event::Dropped {
                peer,
                tag,
                error: error.clone(),
                buffer,
            });
        }
    }
}

fn into_buffer(landing: Landing) -> Option<Vec<u8>> {
    match landing {
        Landing::Heap(buffer) => Some(buffer),
        Landing::Pool(_) => None,
    }
}

/// Zeroed memory whose pages cost nothing until bytes arrive in them, so that an announcement
/// alone uses none. `None` if the system refuses.
fn allocate(len: usize) -> Option<Landing> {
    bytemuck::allocation::try_zeroed_vec(len)
        .ok()
        .map(Landing::Heap)
}

impl Flow {
    /// Asks the handler where a message should land.
    fn ask(
        &self,
        shared: &Shared,
        Header { tag, len, .. }: Header,
        handler: &mut impl FnMut(Event<'_>),
    ) -> Destination {
        let limit = shared.config.message_limit as u64;
        if len > limit {
            return Destination::Nowhere(Verdict::TooLarge { limit }, None);
        } else if self.inbound.closed {
            return Destination::Nowhere(Verdict::Leaving, None);
        }
        let (peer, len, mut choice) = (self.peer, len as usize, Choice::LeftToLayer);
        handler(Event::Incoming(Incoming {
            peer,
            tag,
            len,
            choice: &mut choice,
        }));
        match choice {
            Choice::Buffer(mut buffer) if buffer.capacity() >= len => {
                buffer.resize(len, 0);
                Destination::Buffer(buffer)
            }
            Choice::Buffer(buffer) => {
                let capacity = buffer.capacity() as u64;
                Destination::Nowhere(Verdict::TooSmall { capacity }, Some(buffer))
            }
            Choice::LeftToLayer if len <= shared.config.allocation_limit => Destination::Layer,
            Choice::LeftToLayer | Choice::Declined => Destination::Nowhere(Verdict::NoBuffer, None),
        }
    }

    fn refusal(&self, header: Header, verdict: Verdict, buffer: Option<Vec<u8>>) -> Stage {
        let peer = self.peer;
        let error = verdict
            .into_result(peer, header.len)
            .err()
            .filter(|_| verdict != Verdict::Leaving);
        Stage::Failed(verdict, error.unwrap_or(Error::Cancelled { peer }), buffer)
    }

    /// Answers the sender, and queues the event that ends a message.
    fn settle(&mut self, shared: &mut Shared, traffic: &mut Traffic, header: Header, end: Stage) {
        let (peer, tag) = (self.peer, header.tag);
        let verdict = match end {
            Stage::Landed(landing) => {
                traffic.count_received(landing.len());
                shared.ready.push_back(Pending::Message(peer, tag, landing));
                Verdict::Done(0)
            }
            Stage::Failed(verdict, error, buffer) => {
                self.inbound.deaf |= verdict == Verdict::Leaving;
                shared.emit(Event::Dropped {
                    peer,
                    tag,
                    error,
                    buffer,
                });
                verdict
            }
            Stage::Offered | Stage::Waiting(_) | Stage::Started(_) => return,
        };
        self.control.push_frame(Frame::Outcome(header.id, verdict));
    }

    pub(crate) fn on_announce(
        &mut self,
        shared: &mut Shared,
        traffic: &mut Traffic,
        header: Header,
        handler: &mut impl FnMut(Event<'_>),
    ) -> Result<(), Violation> {
        if !self.inbound.is_idle() {
            return Err(Violation::Unexpected("announcement"));
        }
        // The bytes are right behind, so there is no waiting for the pool.
        let len = header.len as usize;
        let landing = match self.ask(shared, header, handler) {
            Destination::Buffer(buffer) => Ok(Landing::Heap(buffer)),
            Destination::Layer => {
                let block = shared.pool.try_take(self.peer, len).map(Landing::Pool);
                block
                    .or_else(|| allocate(len))
                    .ok_or((Verdict::NoBuffer, None))
            }
            Destination::Nowhere(verdict, buffer) => Err((verdict, buffer)),
        };
        let stream = match landing {
            Ok(landing) => Stream::Message {
                header,
                landing,
                filled: 0,
            },
            Err((verdict, buffer)) => {
                self.settle(
                    shared,
                    traffic,
                    header,
                    self.refusal(header, verdict, buffer),
                );
                Stream::Discard(header.len)
            }
        };
        self.inbound.open(stream)
    }

    pub(crate) fn on_body(
        &mut self,
        shared: &mut Shared,
        traffic: &mut Traffic,
        data: &[u8],
    ) -> Result<(), Violation> {
        let finished = match self
            .inbound
            .stream
            .as_mut()
            .ok_or(Violation::Unexpected("body"))?
        {
            Stream::Message {
                landing, filled, ..
            } => {
                let room = landing[*filled..].get_mut(..data.len());
                room.ok_or(Violation::Overrun)?.copy_from_slice(data);
                *filled += data.len();
                *filled == landing.len()
            }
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
            Some(Stream::Message {
                header, landing, ..
            }) => {
                self.settle(shared, traffic, header, Stage::Landed(landing));
            }
            Some(Stream::Put { id, .. }) => {
                self.control
                    .push_frame(Frame::Outcome(id, Verdict::Done(0)));
            }
            Some(Stream::Discard(_)) | None => {}
        }
        Ok(())
    }

    /// Delivers the oldest offered message if it is over, or else starts what may start.
    pub(crate) fn advance_fetches(
        &mut self,
        shared: &mut Shared,
        traffic: &mut Traffic,
        module: &mut dyn Module,
        handler: &mut impl FnMut(Event<'_>),
    ) -> Result<Fetching, Violation> {
        for at in 0..self.inbound.fetches.len().min(self.limits.fetches) {
            let Fetch { header, ticket, .. } = self.inbound.fetches[at];
            let mut stage = std::mem::replace(&mut self.inbound.fetches[at].stage, Stage::Offered);
            let mut landing = None;
            if let Stage::Offered = stage {
                stage = match self.ask(shared, header, handler) {
                    Destination::Buffer(buffer) => {
                        landing = Some(Landing::Heap(buffer));
                        Stage::Offered
                    }
                    Destination::Layer => Stage::Waiting(None),
                    Destination::Nowhere(verdict, buffer) => self.refusal(header, verdict, buffer),
                };
            }
            if let Stage::Waiting(since) = &mut stage {
                match self.find_memory(shared, header.len as usize, since) {
                    Some(None) => stage = self.refusal(header, Verdict::NoBuffer, None),
                    found => landing = found.flatten(),
                }
            }
            let mut started = Ok(());
            if let Some(landing) = landing {
                let id = shared.serial.next();
                stage = Stage::Started(id);
                shared.moved = true;
                started = module
                    .start(self.peer, id, &ticket, 0, Work::Get(landing))
                    .map_err(|work| (id, work));
            }

            if at == 0 && matches!(stage, Stage::Landed(_) | Stage::Failed(..)) {
                self.inbound.fetches.pop_front();
                self.settle(shared, traffic, header, stage);
                return Ok(Fetching::Delivered);
            }
            let waits = matches!(stage, Stage::Waiting(_));
            self.inbound.fetches[at].stage = stage;
            if let Err((id, Work::Get(landing))) = started {
                let (peer, cause) = (self.peer, Violation::Ticket.into());
                self.inbound
                    .fetched(id, Some(landing), Some(Error::Transfer { peer, cause }));
                return Err(Violation::Ticket);
            } else if waits {
                return Ok(Fetching::WaitsForPool);
            }
        }
        Ok(Fetching::Idle)
    }

    /// Memory for a fetch whose receiver named none. `None` if it must wait for the pool, and
    /// `Some(None)` if there is none to be had.
    fn find_memory(
        &self,
        shared: &mut Shared,
        len: usize,
        waiting_since: &mut Option<Instant>,
    ) -> Option<Option<Landing>> {
        if len <= shared.pool.share() {
            let now = shared.clock.now();
            if let Some(block) = shared.pool.take(self.peer, len) {
                shared.pool_served = now;
                return Some(Some(Landing::Pool(block)));
            }
            if now < shared.pool_served.max(*waiting_since.get_or_insert(now)) + POOL_PATIENCE {
                return None;
            }
            shared.pool.leave_line(self.peer);
        }
        Some(allocate(len))
    }
}
