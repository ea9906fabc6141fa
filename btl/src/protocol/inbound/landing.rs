//! Finding where a long message lands: the question to the application, and what its answer starts.

use super::{Arrival, Fetch, Filling, Outcome, Stage, Stream};
use crate::protocol::Flow;
use crate::protocol::credit::cost_of;
use crate::protocol::frame::{Envelope, Frame, Verdict};
use crate::protocol::{Choice, Engine, Shared, Violation, Wire};
use crate::transport::{Ticket, Work};
use crate::{Buffer, Peer, Tag};

/// Asks the application where a long message should land. [`Engine::answer`] takes its choice.
pub(crate) struct LandingRequest {
    pub(crate) peer: Peer,
    pub(crate) tag: Tag,
    pub(crate) len: usize,
    pub(crate) header: Vec<u8>,
    /// How many of the messages before it have its tag, are not delivered yet, and
    /// do not land in borrowed memory.
    pub(crate) unclaimed: usize,
    about: About,
}

enum About {
    Announced(Envelope),
    /// The offer at this place in the queue.
    Offered(usize, Ticket),
}

/// The spare if it suits. Otherwise zeroed memory whose pages cost nothing until bytes arrive in
/// them, so that an announcement alone uses none. `None` if the system refuses.
fn allocate(spare: &mut Vec<u8>, len: usize) -> Option<Buffer> {
    if (spare.capacity() / 2..=spare.capacity()).contains(&len) {
        spare.resize(len, 0);
        return Some(std::mem::take(spare).into());
    }
    bytemuck::allocation::try_zeroed_vec(len)
        .ok()
        .map(Buffer::from)
}

impl Flow {
    /// The buffer that the application has named, or memory of the layer's.
    fn find_landing(
        &mut self,
        shared: &mut Shared,
        arrival: &mut Arrival,
        choice: Choice,
    ) -> Outcome {
        let (tag, len) = (arrival.envelope.tag, arrival.envelope.len as usize);
        match choice {
            Choice::Buffer(mut buffer) => {
                (arrival.is_named, arrival.is_borrowed) = (true, buffer.is_borrowed());
                buffer.settle();
                let capacity = buffer.capacity();
                if capacity < len {
                    let capacity = capacity as u64;
                    return Err((Verdict::TooSmall { capacity }, Some(buffer)));
                }
                buffer.resize(len);
                Ok(buffer)
            }
            Choice::Closing => Err((Verdict::Closing, None)),
            Choice::Declined => Err((Verdict::NoBuffer, None)),
            Choice::LeftToLayer | Choice::Heap if len > shared.config.allocation_limit => {
                Err((Verdict::NoBuffer, None))
            }
            Choice::LeftToLayer | Choice::Heap | Choice::AnySize | Choice::Later => {
                // Waiting for the pool would let the peers that hold it stall this one.
                let may_borrow = !matches!(choice, Choice::Heap);
                let block = may_borrow
                    .then(|| shared.pool.take(self.peer, len))
                    .flatten();
                let landing = block.or_else(|| allocate(&mut shared.spare_landing, len));
                let landing = landing.ok_or((Verdict::NoBuffer, None))?;
                arrival.held = cost_of(tag, (arrival.header.len() + len) as u64);
                self.grants.hold(arrival.held);
                Ok(landing)
            }
        }
    }

    pub(in crate::protocol) fn on_announce(
        &mut self,
        shared: &mut Shared,
        envelope: Envelope,
    ) -> Result<Option<LandingRequest>, Violation> {
        if self.inbound.stream.is_some() || envelope.tag.is_reserved() {
            return Err(Violation::Unexpected("announcement"));
        }
        self.admit_message(envelope.tag, envelope.len)?;
        self.direction.note_received(envelope.len);
        let header = self.inbound.take_header(envelope.tag);
        if let Some(refusal) = refuse_length(shared, envelope) {
            self.begin_stream(shared, Arrival::new(envelope, header, shared.now), refusal);
            return Ok(None);
        }
        Ok(Some(LandingRequest {
            peer: self.peer,
            tag: envelope.tag,
            len: envelope.len as usize,
            header,
            unclaimed: 0,
            about: About::Announced(envelope),
        }))
    }

    fn begin_stream(&mut self, shared: &mut Shared, arrival: Arrival, found: Outcome) {
        self.inbound.stream = Some(match found {
            Ok(landing) => Stream::Message(arrival, Filling::new(landing)),
            refusal => {
                let len = arrival.envelope.len;
                self.settle(shared, arrival, refusal);
                Stream::Discard(len)
            }
        });
    }

    /// The next offer that may be fetched. A message that is over is delivered first, since the
    /// handler may then have a buffer for the next.
    fn next_offer(&mut self, shared: &Shared, window: u64) -> Option<LandingRequest> {
        let (fetches, limit) = (&mut self.inbound.fetches, self.limits.fetches);
        let is_due = !self.inbound.is_postponed && self.grants.has_room(window);
        for at in 0..fetches.len().min(limit) {
            if !is_due || matches!(fetches[0].stage, Stage::Over(_)) {
                break;
            }
            let (Stage::Offered(ticket), envelope) =
                (&fetches[at].stage, fetches[at].arrival.envelope)
            else {
                continue;
            };
            let about = About::Offered(at, *ticket);
            if let Some(refusal) = refuse_length(shared, envelope) {
                self.grants.arrive(cost_of(envelope.tag, envelope.len));
                fetches[at].stage = Stage::Over(refusal);
                continue;
            }
            let earlier = fetches.range(..at).map(|fetch| &fetch.arrival);
            let is_alike = |it: &&Arrival| it.envelope.tag == envelope.tag;
            return Some(LandingRequest {
                peer: self.peer,
                tag: envelope.tag,
                len: envelope.len as usize,
                unclaimed: earlier
                    .filter(is_alike)
                    .filter(|it| !it.is_borrowed)
                    .count(),
                header: fetches[at].arrival.header.clone(),
                about,
            });
        }
        None
    }

    fn start_fetch(
        &mut self,
        shared: &mut Shared,
        wire: &mut dyn Wire,
        (at, ticket): (usize, &Ticket),
        choice: Choice,
    ) {
        let Some(Fetch { mut arrival, .. }) = self.inbound.fetches.remove(at) else {
            return;
        };
        let Envelope { tag, len, .. } = arrival.envelope;
        self.grants.arrive(cost_of(tag, len));
        let landing = match self.find_landing(shared, &mut arrival, choice) {
            Ok(landing) => landing,
            refusal => {
                let stage = Stage::Over(refusal);
                return self.inbound.fetches.insert(at, Fetch { arrival, stage });
            }
        };
        let id = shared.serial.next();
        let stage = Stage::Started(id);
        self.inbound.fetches.insert(at, Fetch { arrival, stage });
        shared.moved = true;
        self.mark_unflushed(shared);
        let work = Work::Get(landing);
        let started = match ticket.is_empty() {
            true => Err(work),
            false => wire.start(id, ticket, 0, work),
        };
        if let Err(Work::Get(landing)) = started {
            self.on_fetched(id, landing, false);
        }
    }
}

/// The outcome of a message that is too long to ask about.
fn refuse_length(shared: &Shared, envelope: Envelope) -> Option<Outcome> {
    let limit = shared.config.message_limit as u64;
    (envelope.len > limit).then_some(Err((Verdict::TooLarge { limit }, None)))
}

impl Engine {
    /// The question about the peer's next offer, if one may be fetched now.
    #[inline]
    pub(crate) fn next_offer(&mut self, peer: Peer) -> Option<LandingRequest> {
        let link = self.links.get_mut(peer)?;
        let lifecycle = link.lifecycle;
        let flow = link.open_flow().filter(|flow| flow.inbound.is_fetching())?;
        let window = flow.open_window(lifecycle, &self.shared.config);
        flow.next_offer(&self.shared, window)
    }

    /// Acts on the application's choice. An offer needs the `wire`.
    pub(crate) fn answer(
        &mut self,
        question: LandingRequest,
        choice: Choice,
        wire: Option<&mut dyn Wire>,
    ) {
        let Some(link) = self.links.get_mut(question.peer) else {
            return;
        };
        let (lifecycle, shared) = (link.lifecycle, &mut self.shared);
        let flow = link.flow();
        match (question.about, choice, wire) {
            (About::Announced(envelope), choice, _) => {
                let mut arrival = Arrival::new(envelope, question.header, shared.now);
                let found = flow.find_landing(shared, &mut arrival, choice);
                flow.begin_stream(shared, arrival, found);
            }
            (About::Offered(..), Choice::Later, _) | (_, _, None) => {
                flow.inbound.is_postponed = true
            }
            (About::Offered(at, ticket), choice, Some(wire)) => {
                flow.start_fetch(shared, wire, (at, &ticket), choice);
            }
        }
        flow.refresh(lifecycle, &shared.config);
    }

    /// Undoes [`Choice::Later`].
    pub(crate) fn ask_again(&mut self, peer: Peer) {
        if let Some(flow) = self.links.flow(peer)
            && std::mem::take(&mut flow.inbound.is_postponed)
        {
            flow.list(&mut self.shared);
            self.shared.moved = true;
        }
    }

    /// Lets the peer's next message come if there is any room at all, though credit otherwise goes
    /// back in large steps. It answers `false` if none can come until earlier ones are released.
    pub(crate) fn make_room(&mut self, peer: Peer) -> bool {
        let window = self.shared.config.inbox_limit as u64;
        let Some(flow) = self.links.get_mut(peer).and_then(|link| link.open_flow()) else {
            return true;
        };
        let (has_room, has_credit) = (flow.grants.has_room(window), flow.grants.is_open());
        if has_room && !has_credit {
            let limit = flow.grants.grant(window);
            flow.tell(&mut self.shared, Frame::Credit(limit));
        }
        has_room || flow.inbound.is_busy() || (has_credit && !flow.inbound.is_fetching())
    }
}
