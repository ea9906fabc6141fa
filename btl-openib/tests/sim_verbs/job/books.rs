//! A member's record of its handles and operations, and the checks on every event it is given.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use btl::{Completion, Error, Event, Message, OpId, Peer};

use super::model::{Fate, Model};
use super::streams::{Contents, StreamId, pattern};

/// What a held message counts for against `btl.inbox_limit`, besides its bytes.
const OVERHEAD: usize = 64;
/// The default of `btl.close_timeout`.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether a long message lands in a buffer of the member's, and so takes none of its inbox.
fn is_given_a_buffer(len: usize) -> bool {
    len.is_multiple_of(3)
}

#[derive(Debug)]
pub enum Operation {
    Send,
    Put(Contents),
    Get { offset: usize, len: usize },
    Add,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Standing {
    Open,
    Blocked,
    Ended,
    Deleting,
}

/// What a member knows about one of its handles.
pub struct Contact {
    pub other: usize,
    pub stream: StreamId,
    pub standing: Standing,
    /// The lengths of the messages that it holds in its inbox.
    pub inbox: Vec<usize>,
    pub deleted_at: Option<Instant>,
    /// The sends whose completions have failed.
    failed_sends: usize,
    /// Whether `Lost` has come, which a deletion does not repeat.
    is_lost: bool,
}

impl Contact {
    pub fn new(other: usize, stream: StreamId, standing: Standing) -> Self {
        Self {
            other,
            stream,
            standing,
            inbox: Vec::new(),
            deleted_at: None,
            failed_sends: 0,
            is_lost: false,
        }
    }
}

#[derive(Default)]
pub struct Books {
    pub rank: usize,
    pub inbox_limit: usize,
    /// Whether messages stay in the inbox.
    pub is_hoarding: bool,
    pub contacts: BTreeMap<Peer, Contact>,
    /// The last handle that `add_procs` gave for each member.
    pub latest: BTreeMap<usize, Peer>,
    pub operations: HashMap<OpId, (Peer, Operation)>,
}

impl Books {
    pub fn contact_of(&mut self, other: usize) -> Option<(Peer, &mut Contact)> {
        let peer = *self.latest.get(&other)?;
        Some((peer, self.contacts.get_mut(&peer)?))
    }

    fn contact(&mut self, peer: Peer) -> &mut Contact {
        let found = self.contacts.get_mut(&peer);
        found.expect("an event names a handle that is not held")
    }

    pub fn handle(&mut self, event: Event<'_>, model: &mut Model) {
        let rank = self.rank;
        trace!("{rank}: {event:?}");
        model.note(
            rank,
            match &event {
                Event::Message(message) => message.data().len(),
                _ => 0,
            },
        );
        match event {
            Event::Message(message) => self.received(&message, model),
            Event::Incoming(incoming) if is_given_a_buffer(incoming.len()) => {
                let buffer = vec![0; incoming.len()];
                incoming.land_in(buffer);
            }
            Event::Dropped {
                peer, tag, error, ..
            } => {
                let other = self.contact(peer).other;
                model.account_for(rank, other, &error);
                (model.streams).arrived(other, rank, StreamId(tag.get()), None);
            }
            Event::Refused { peer, error, .. } => {
                model.account_for(rank, self.contact(peer).other, &error);
            }
            Event::Completed(completion) => self.completed(completion, model),
            Event::Writable(peer) if self.contact(peer).standing == Standing::Blocked => {
                self.contact(peer).standing = Standing::Open;
            }
            Event::Undelivered { peer, messages, .. } => {
                let contact = self.contact(peer);
                (model.streams).report(contact.stream, messages as usize + contact.failed_sends);
            }
            Event::Left(peer) => {
                let other = self.contact(peer).other;
                assert!(model.has_deleted(other, rank), "{other} left unasked");
                self.ended(peer);
            }
            Event::Lost { peer, error, .. } => {
                model.totals.peers_lost += 1;
                self.contact(peer).is_lost = true;
                self.failed(peer, &error, model);
                self.ended(peer);
            }
            Event::Deleted { peer, result, .. } => {
                let (rank, contact) = (self.rank, self.contact(peer));
                let began = contact.deleted_at.expect("nobody deleted it");
                match model.clock.now() - began >= CLOSE_TIMEOUT {
                    true => model.note_timeout(rank, contact.other),
                    false => assert!(!matches!(result, Err(Error::CloseTimeout { .. }))),
                }
                match result {
                    Ok(()) => self.delivered(peer, model),
                    Err(error) => self.failed(peer, &error, model),
                }
                self.ended(peer);
                self.contacts.remove(&peer);
            }
            _ => {}
        }
    }

    fn received(&mut self, message: &Message<'_>, model: &mut Model) {
        let (rank, limit, is_hoarding) = (self.rank, self.inbox_limit, self.is_hoarding);
        let (contact, data) = (self.contact(message.peer()), message.data());
        assert!(data.is_empty() || data.as_ptr().addr().is_multiple_of(8));
        let stream = StreamId(message.tag().get());
        (model.streams).arrived(contact.other, rank, stream, Some(data));
        model.totals.messages += 1;
        if is_hoarding && contact.standing != Standing::Deleting && !is_given_a_buffer(data.len()) {
            let held: usize = contact.inbox.iter().map(|len| len + OVERHEAD).sum();
            assert!(held < limit, "{rank} holds {held} bytes and gets more");
            model.totals.full_inboxes += u64::from(held + data.len() + OVERHEAD >= limit);
            contact.inbox.push(data.len());
            message.hold();
        }
    }

    /// A deletion has succeeded.
    fn delivered(&mut self, peer: Peer, model: &mut Model) {
        let contact = self.contact(peer);
        model.streams.vouch_for(contact.stream);
        if model.fates[contact.other] == Fate::Dead && !contact.is_lost {
            let owed = model.streams.in_flight(contact.stream);
            assert!(owed <= contact.failed_sends, "the dead hold nothing");
        }
    }

    /// A handle has ended with an error.
    fn failed(&mut self, peer: Peer, error: &Error, model: &mut Model) {
        let rank = self.rank;
        let &mut Contact { other, stream, .. } = self.contact(peer);
        model.account_for(rank, other, error);
        match error {
            Error::Undelivered { messages, .. } => model.streams.report(stream, *messages as usize),
            // It speaks for operations, which have completions of their own.
            Error::PeerLeft { .. } | Error::Cancelled { .. } => {}
            _ => {
                model.streams.break_outbound(stream);
                model.streams.break_inbound(other, rank);
            }
        }
    }

    fn ended(&mut self, peer: Peer) {
        assert!(
            self.operations.values().all(|(to, _)| *to != peer),
            "{} ended with {peer} before its operations did",
            self.rank
        );
        let contact = self.contact(peer);
        if contact.standing != Standing::Deleting {
            contact.standing = Standing::Ended;
        }
    }

    fn completed(&mut self, completion: Completion, model: &mut Model) {
        let rank = self.rank;
        let found = self.operations.remove(&completion.id);
        let (peer, operation) = found.expect("a second completion");
        let contact = self.contact(peer);
        let other = contact.other;
        model.totals.operations += 1;
        if let Err(error) = &completion.result {
            model.account_for(rank, other, error);
        }
        match (operation, completion.result) {
            (Operation::Send, Err(_)) => {
                contact.failed_sends += 1;
                model.streams.report(contact.stream, contact.failed_sends);
            }
            (Operation::Put(put), Ok(())) => drop(model.writes.insert((rank, other), put)),
            (Operation::Get { offset, len }, Ok(())) => assert!(
                completion.buffer.into_vec() == pattern(offset + len, other as u8)[offset..],
                "a get read other bytes"
            ),
            (Operation::Add, Ok(())) => model.added_to(other, completion.previous.unwrap()),
            _ => {}
        }
    }
}
