//! One rank's side of a benchmark at one size: what it sends, and how it waits.
//!
//! A payload starts in the sender's own memory. Up to the eager limit it is sent as a slice and copied
//! out of the transport into the receiver's buffer; above it the layer gets a reference to it and
//! lands it in a buffer that the receiver names.

use btl::{Buffer, Node, OpId, Peer, Status, Tag};

use super::inbox::{DATA, DONE, Inbox, PLAN, READY, ROUNDS, SHARED, SIGNAL, SPARE};
use super::payload::{Aligned, Contents, Spares};
use super::plan::Plan;
use crate::cli::{Bench, Buffers};
use crate::failure::Result;
use crate::rank::Rank;

/// A rank that is ready for a benchmark, and has yet to lead or follow.
pub(super) struct Side<'a> {
    pub(super) node: &'a mut Node,
    pub(super) inbox: Inbox,
    outbox: Outbox,
    /// What a server must be told.
    pub(super) plan: Option<Plan>,
}

/// A [`Side`] while the benchmark runs.
pub(super) struct Endpoint<'a> {
    pub(super) node: &'a mut Node,
    pub(super) inbox: &'a mut Inbox,
    pub(super) outbox: &'a mut Outbox,
}

pub(super) struct Outbox {
    pub(super) rank: usize,
    /// The payload of messages up to the eager limit.
    slice: Aligned,
    is_eager: bool,
    /// The payload of longer ones, if nobody writes to it.
    shared: Buffer,
    kind: Buffers,
    /// How many payloads have been made for each rank.
    sent: Vec<u64>,
}

impl Outbox {
    #[inline]
    pub(super) fn next_number(&mut self, peer: Peer) -> u64 {
        let sent = &mut self.sent[peer.index()];
        std::mem::replace(sent, *sent + 1)
    }
}

impl<'a> Side<'a> {
    /// Readies this rank for messages of `size`, which it will send to `partner` if at all.
    pub(super) fn new(
        node: &'a mut Node,
        (rank, ranks): (usize, usize),
        partner: Peer,
        size: usize,
        bench: &Bench,
    ) -> Result<Self> {
        let is_eager = match node.route(partner)?.status {
            Status::Connected { eager_limit, .. } => size <= eager_limit,
            Status::Ended(error) => return Err(error.into()),
            _ => false,
        };
        let inbox = Inbox::new(size, bench, ranks);
        let outbox = Outbox {
            rank,
            slice: Aligned::new(if is_eager { size } else { 0 })?,
            is_eager,
            shared: Buffer::default(),
            kind: bench.buffers,
            sent: vec![0; ranks],
        };
        Ok(Self {
            node,
            inbox,
            outbox,
            plan: None,
        })
    }

    /// [`Side::new`] for a rank of a job.
    pub(super) fn of_rank(
        rank: &'a mut Rank<'_>,
        partner: Peer,
        size: usize,
        bench: &Bench,
    ) -> Result<Self> {
        let place = (rank.id(), rank.peers.len());
        Self::new(&mut rank.node, place, partner, size, bench)
    }

    fn endpoint(&mut self) -> Endpoint<'_> {
        let Self {
            node,
            inbox,
            outbox,
            ..
        } = self;
        Endpoint {
            node,
            inbox,
            outbox,
        }
    }

    /// Names no buffer for what arrives, so that long messages go through the staging pool.
    pub(super) fn leave_landing_to_the_layer(&mut self) {
        self.inbox.keeps = false;
    }

    /// On rank 0: waits for `followers`, runs `measure`, and lets them go on to the next size.
    pub(super) fn lead<T>(
        mut self,
        followers: &[Peer],
        measure: impl FnOnce(&mut Endpoint<'_>) -> Result<T>,
    ) -> Result<T> {
        let (tag, note) = self
            .plan
            .map_or((READY, Vec::new()), |it| (PLAN, it.to_bytes()));
        let endpoint = &mut self.endpoint();
        // They answer rather than volunteer, so that nothing comes before this endpoint exists.
        followers
            .iter()
            .try_for_each(|&peer| endpoint.tell(peer, tag, &note))?;
        endpoint.until(|inbox| inbox.ready == followers.len())?;
        let measured = measure(endpoint)?;
        endpoint.until(|inbox| inbox.in_flight == 0)?;
        followers
            .iter()
            .try_for_each(|&peer| endpoint.tell(peer, DONE, &[]))?;
        endpoint.until(|inbox| inbox.ready == 2 * followers.len())?;
        Ok(measured)
    }

    /// On the other ranks: calls `answer` whenever `is_due`, which is told how often it has.
    #[inline]
    pub(super) fn follow(
        mut self,
        leader: Peer,
        note: &[u8],
        is_due: impl Fn(&Inbox, u64) -> bool,
        mut answer: impl FnMut(&mut Endpoint<'_>) -> Result<()>,
    ) -> Result<()> {
        let endpoint = &mut self.endpoint();
        endpoint.until(|inbox| inbox.ready == 1)?;
        endpoint.tell(leader, READY, note)?;
        for answered in 0.. {
            endpoint.until(|inbox| is_due(inbox, answered) || inbox.done)?;
            if endpoint.inbox.done {
                break;
            }
            answer(endpoint)?;
        }
        endpoint.until(|inbox| inbox.in_flight == 0)?;
        endpoint.tell(leader, READY, &[])
    }
}

impl Endpoint<'_> {
    /// Runs `window`, inside a batching scope if `batch` says so.
    #[inline(always)]
    pub(super) fn window(
        &mut self,
        batch: bool,
        window: impl FnOnce(&mut Endpoint<'_>) -> Result<()>,
    ) -> Result<()> {
        if !batch {
            return window(self);
        }
        let (inbox, outbox) = (&mut *self.inbox, &mut *self.outbox);
        (self.node).batch(|node| {
            window(&mut Endpoint {
                node,
                inbox,
                outbox,
            })
        })
    }

    /// Sends the next message.
    #[inline(always)]
    pub(super) fn send(&mut self, peer: Peer) -> Result<()> {
        if !self.outbox.is_eager {
            return self.send_owned(peer);
        }
        if self.inbox.contents != Contents::Ignored {
            let number = self.outbox.next_number(peer);
            (self.inbox.contents).produce(&mut self.outbox.slice, self.outbox.rank, number);
        }
        while let Err(error) = self.node.send(peer, DATA, &self.outbox.slice) {
            self.wait_for_room(error)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn send_owned(&mut self, peer: Peer) -> Result<()> {
        let (payload, context) = self.next_payload(peer)?;
        self.start(payload, |node, payload| {
            node.with_context(context).send_owned(peer, DATA, payload)
        })
    }

    /// The payload of the next owned send or put, and its context.
    #[inline]
    pub(super) fn next_payload(&mut self, peer: Peer) -> Result<(Buffer, u64)> {
        if self.inbox.contents == Contents::Ignored {
            if self.outbox.shared.len() != self.inbox.size {
                self.outbox.shared = Spares::new(self.inbox.size, self.outbox.kind, 1).make()?;
            }
            return Ok((self.outbox.shared.share(), SHARED));
        }
        let mut buffer = self.spare()?;
        let number = self.outbox.next_number(peer);
        (self.inbox.contents).produce(&mut buffer, self.outbox.rank, number);
        Ok((buffer, SPARE))
    }

    #[inline]
    pub(super) fn spare(&mut self) -> Result<Buffer> {
        loop {
            match self.inbox.spares.take()? {
                Some(buffer) => return Ok(buffer),
                None => self.wait()?,
            }
        }
    }

    /// Offers an operation until it is accepted.
    #[inline]
    pub(super) fn start(
        &mut self,
        mut buffer: Buffer,
        operation: impl Fn(&mut Node, Buffer) -> Result<OpId, btl::Rejected<Buffer>>,
    ) -> Result<()> {
        loop {
            match operation(self.node, buffer) {
                Ok(_) => {
                    self.inbox.in_flight += 1;
                    return Ok(());
                }
                Err(rejected) => {
                    buffer = rejected.buffer;
                    self.wait_for_room(rejected.error)?;
                }
            }
        }
    }

    #[inline]
    pub(super) fn signal(&mut self, peer: Peer) -> Result<()> {
        self.tell(peer, SIGNAL, &[])
    }

    /// Asks a follower for this many more rounds.
    pub(super) fn ask_for_rounds(&mut self, peer: Peer, rounds: u64) -> Result<()> {
        self.tell(peer, ROUNDS, &rounds.to_le_bytes())
    }

    fn tell(&mut self, peer: Peer, tag: Tag, note: &[u8]) -> Result<()> {
        while let Err(error) = self.node.send(peer, tag, note) {
            self.wait_for_room(error)?;
        }
        Ok(())
    }

    #[cold]
    fn wait_for_room(&mut self, error: btl::Error) -> Result<()> {
        if error.is_would_block() {
            self.wait()
        } else {
            Err(error.into())
        }
    }

    #[inline(always)]
    pub(super) fn until(&mut self, is_over: impl Fn(&Inbox) -> bool) -> Result<()> {
        while !is_over(self.inbox) {
            self.wait()?;
        }
        Ok(())
    }

    #[inline]
    fn wait(&mut self) -> Result<()> {
        let inbox = &mut *self.inbox;
        self.node.wait(
            None,
            #[inline(always)]
            |event| inbox.handle(event),
        )?;
        if inbox.failure.is_some() {
            return inbox.failure.take().map_or(Ok(()), Err);
        }
        Ok(())
    }
}
