//! What a rank of a benchmark makes of each event.

use btl::{Completion, Event, Message, Peer, Tag};
use bytes::Buf;

use super::WINDOW;
use super::payload::{Aligned, Contents, Spares};
use crate::cli::Bench;
use crate::failure::{Failure, Result};

pub(super) const DATA: Tag = Tag::new(0);
/// An acknowledgement, or the word to go on.
pub(super) const SIGNAL: Tag = Tag::new(1);
/// Rank 0 has finished with this size.
pub(super) const DONE: Tag = Tag::new(2);
/// Opens and closes a size. Its payload is kept in [`Inbox::note`].
pub(super) const READY: Tag = Tag::new(3);
/// Opens a size in place of the leader's `READY`, for a follower that has no command line.
pub(super) const PLAN: Tag = Tag::new(4);
/// Stands for as many `SIGNAL`s as its payload says.
pub(super) const ROUNDS: Tag = Tag::new(5);

/// The context of an operation whose buffer is a share of the one payload.
pub(super) const SHARED: u64 = 0;
/// That of an operation whose buffer is a spare.
pub(super) const SPARE: u64 = 1;
/// That of the first get, whose buffer is a spare too. Later ones count up from it.
pub(super) const FIRST_GET: u64 = 2;

/// More long messages than any transport lands at a time.
const LANDINGS: usize = 8;

/// What has arrived since this size began.
pub(super) struct Inbox {
    pub(super) size: usize,
    pub(super) contents: Contents,
    pub(super) messages: u64,
    pub(super) signals: u64,
    pub(super) note: Vec<u8>,
    pub(super) done: bool,
    /// Operations that have not completed.
    pub(super) in_flight: usize,
    /// The buffers of this rank's operations, if each needs its own.
    pub(super) spares: Spares,
    pub(super) ready: usize,
    /// Whether payloads end in this rank's own memory, or are read where the layer put them.
    pub(super) keeps: bool,
    buffer: Aligned,
    landings: Spares,
    /// How many of `landings` the layer has.
    lent: usize,
    /// Messages consumed from each rank.
    consumed: Vec<u64>,
    pub(super) failure: Option<Failure>,
}

impl Inbox {
    pub(super) fn new(size: usize, bench: &Bench, ranks: usize) -> Self {
        Self {
            size,
            contents: Contents::of(bench),
            messages: 0,
            signals: 0,
            note: Vec::new(),
            done: false,
            in_flight: 0,
            spares: Spares::new(size, bench.buffers, Spares::affordable(size, WINDOW)),
            ready: 0,
            keeps: true,
            buffer: Aligned::default(),
            landings: Spares::new(size, bench.buffers, LANDINGS),
            lent: 0,
            consumed: vec![0; ranks],
            failure: None,
        }
    }

    #[inline(always)]
    pub(super) fn handle(&mut self, event: Event<'_>) {
        match event {
            // The buffer has the size of the messages only once the first has come that way.
            Event::Message(message)
                if message.tag() == DATA
                    && message.data().len() == self.buffer.len()
                    && self.size == self.buffer.len() =>
            {
                self.buffer.copy_from_slice(message.data());
                self.messages += 1;
                if self.contents != Contents::Ignored {
                    self.consume_buffer(message.peer());
                }
            }
            event => {
                if let Err(failure) = self.handle_other(event) {
                    self.failure.get_or_insert(failure);
                }
            }
        }
    }

    #[inline(never)]
    fn consume_buffer(&mut self, sender: Peer) {
        let number = self.next_number(sender);
        if let Err(failure) = self.contents.consume(&self.buffer, sender.index(), number) {
            self.failure.get_or_insert(failure);
        }
    }

    fn next_number(&mut self, sender: Peer) -> u64 {
        let consumed = &mut self.consumed[sender.index()];
        std::mem::replace(consumed, *consumed + 1)
    }

    #[inline(never)]
    fn handle_other(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Message(message) => return self.receive(message),
            Event::Incoming(incoming) if self.keeps => {
                if let Some(buffer) = self.landings.take()? {
                    self.lent += 1;
                    incoming.land_in(buffer);
                }
            }
            Event::Completed(completion) => return self.complete(completion),
            Event::Left(peer) => return Err(Failure::Left { rank: peer.index() }),
            Event::Lost { error, .. }
            | Event::Dropped { error, .. }
            | Event::Refused { error, .. } => {
                return Err(error.into());
            }
            _ => {}
        }
        Ok(())
    }

    fn receive(&mut self, message: Message<'_>) -> Result<()> {
        match message.tag() {
            SIGNAL => self.signals += 1,
            ROUNDS if message.data().len() == 8 => self.signals += message.data().get_u64_le(),
            DONE => self.done = true,
            READY => {
                self.ready += 1;
                self.note = message.into_vec();
            }
            DATA if message.data().len() == self.size => {
                let sender = message.peer();
                self.messages += 1;
                if self.keeps && self.lent == 0 {
                    self.buffer = Aligned::new(self.size)?;
                    self.buffer.copy_from_slice(message.data());
                }
                let number = self.next_number(sender);
                self.contents
                    .consume(message.data(), sender.index(), number)?;
                if self.lent > 0 {
                    self.lent -= 1;
                    self.landings.give_back(message.into_buffer());
                }
            }
            _ => return Err(Failure::Unexpected(format!("{message:?}"))),
        }
        Ok(())
    }

    fn complete(&mut self, completion: Completion) -> Result<()> {
        self.in_flight -= 1;
        completion.result?;
        if let Some((number, owner)) =
            (completion.context.checked_sub(FIRST_GET)).zip(completion.peer)
            && self.contents != Contents::Ignored
        {
            (self.contents).consume(&completion.buffer, owner.index(), number)?;
        }
        if completion.context != SHARED {
            self.spares.give_back(completion.buffer);
        }
        Ok(())
    }
}
