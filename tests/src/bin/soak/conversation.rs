//! Checked traffic with one peer, in rounds.
//!
//! A round is a burst of numbered messages and some one-sided operations, and then the count of
//! messages so far. It is over when the peer has agreed and every operation has completed.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use btl::{Access, Completion, Error, Message, Node, OpId, Peer, Region, RegionKey, Tag};
use fastrand::Rng;

use crate::Result;
use crate::control::{End, How, Slot, Totals};
use crate::one_sided::Mirror;
use crate::script::{self, AGREED, COUNT, KEY};

pub(crate) struct Conversation {
    pub(crate) peer: Peer,
    pub(crate) slot: Slot,
    /// How it is ending, once that is known.
    pub(crate) ending: Option<How>,
    /// The round that the supervisor waits for.
    pub(crate) awaited: u64,
    seed: u64,
    brief: bool,
    rng: Rng,
    sent: u64,
    received: u64,
    rounds: u64,
    /// When the next round starts; `None` during one.
    resting_until: Option<Instant>,
    unsent: u32,
    unstarted: u32,
    agreed: bool,
    notes: VecDeque<(Tag, Vec<u8>)>,
    sends: HashSet<OpId>,
    /// Only a `Writable` event clears this, so a missing one shows as a hang.
    blocked: bool,
    /// An operation has failed, so the end must follow.
    doomed: bool,
    region: Option<Region>,
    mirror: Option<Mirror>,
    next_key: Option<RegionKey>,
}

impl Conversation {
    pub(crate) fn new(peer: Peer, slot: Slot, seed: u64, brief: bool) -> Self {
        Self {
            peer,
            slot,
            ending: None,
            awaited: 0,
            seed,
            brief,
            rng: Rng::with_seed(seed ^ slot as u64),
            sent: 0,
            received: 0,
            rounds: 0,
            resting_until: Some(Instant::now()),
            unsent: 0,
            unstarted: 0,
            agreed: false,
            notes: VecDeque::new(),
            sends: HashSet::new(),
            blocked: false,
            doomed: false,
            region: None,
            mirror: None,
            next_key: None,
        }
    }

    pub(crate) fn await_new_round(&mut self) {
        self.awaited = if self.brief { 1 } else { self.rounds + 1 };
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.rounds - u64::from(self.resting_until.is_none()) < self.awaited
    }

    pub(crate) fn next_round(&self) -> Option<Instant> {
        let goes_on = self.ending.is_none() && !self.doomed && !(self.brief && self.rounds > 0);
        self.resting_until.filter(|_| goes_on)
    }

    pub(crate) fn has_operations(&self) -> bool {
        !self.sends.is_empty() || self.mirror.as_ref().is_some_and(Mirror::is_busy)
    }

    pub(crate) fn end(&self, how: How) -> End {
        let (sent, received) = (self.sent, self.received);
        End {
            how,
            sent,
            received,
        }
    }

    pub(crate) fn unblock(&mut self) {
        self.blocked = false;
    }

    /// Does all that can be done now, and then rests for about `rest` if the round is over.
    pub(crate) fn advance(
        &mut self,
        node: &mut Node,
        revokes: &mut HashSet<OpId>,
        rest: Duration,
    ) -> Result<()> {
        if self.next_round().is_some_and(|due| due <= Instant::now()) {
            self.start_round(node, revokes)?;
        }
        if !self.blocked && !self.doomed && self.ending.is_none() {
            match self.submit(node) {
                Err(error) if error.is_would_block() => self.blocked = true,
                Err(error) => self.fail(error)?,
                Ok(()) => {}
            }
        }
        let over = self.agreed && self.unstarted == 0 && !self.has_operations();
        if over && self.resting_until.is_none() {
            self.resting_until = Some(Instant::now() + rest.mul_f32(2.0 * self.rng.f32()));
        }
        Ok(())
    }

    fn start_round(&mut self, node: &mut Node, revokes: &mut HashSet<OpId>) -> Result<()> {
        if self.region.is_none() || self.rng.u32(..16) == 0 {
            let len = if self.brief {
                4096
            } else {
                self.rng.usize(16..512 << 10)
            };
            let region = match self.rng.bool() {
                true => node.allocate_region(len, Access::ALL)?,
                false => node.register_region(vec![0; len], Access::ALL)?,
            };
            self.notes.push_back((KEY, region.key().to_bytes()));
            // Half of the old regions are just dropped.
            if let Some(old) = self.region.replace(region).filter(|_| self.rng.bool()) {
                revokes.insert(node.revoke(old)?);
            }
        }
        (self.unsent, self.unstarted) = match self.rng.u32(..50) {
            _ if self.brief => (2, 2),
            0 => (self.rng.u32(500..2000), 8),
            _ => (self.rng.u32(1..40), self.rng.u32(..8)),
        };
        (self.rounds, self.resting_until, self.agreed) = (self.rounds + 1, None, false);
        Ok(())
    }

    fn submit(&mut self, node: &mut Node) -> btl::Result<()> {
        self.send_notes(node)?;
        if !self.mirror.as_ref().is_some_and(Mirror::is_busy) {
            if let Some(key) = self.next_key.take() {
                self.mirror = Some(Mirror::new(key));
            }
            let usable = self.mirror.as_mut().filter(|mirror| !mirror.is_revoked());
            if let Some(mirror) = usable.filter(|_| self.unstarted > 0) {
                mirror.start(node, self.peer, &mut self.rng)?;
                self.unstarted -= 1;
            }
        }
        while self.unsent > 0 {
            self.send_numbered(node)?;
            (self.sent, self.unsent) = (self.sent + 1, self.unsent - 1);
            if self.unsent == 0 {
                self.notes
                    .push_back((COUNT, self.sent.to_le_bytes().into()));
            }
        }
        self.send_notes(node)
    }

    fn send_notes(&mut self, node: &mut Node) -> btl::Result<()> {
        while let Some((tag, data)) = self.notes.front() {
            node.send(self.peer, *tag, data)?;
            self.notes.pop_front();
        }
        Ok(())
    }

    fn send_numbered(&mut self, node: &mut Node) -> btl::Result<()> {
        let (tag, mut data) = script::message(self.seed, self.sent, self.brief);
        let id = match self.rng.u32(..4) {
            0 => node.send_owned(self.peer, tag, data)?,
            1 => {
                let first = data.split_to(self.rng.usize(..=data.len()));
                let second = data.split_to(self.rng.usize(..=data.len()));
                node.send_vectored(self.peer, tag, vec![first, second, data])?
            }
            _ => return node.send(self.peer, tag, &data),
        };
        self.sends.insert(id);
        Ok(())
    }

    pub(crate) fn receive(&mut self, message: &Message<'_>, totals: &mut Totals) -> Result<()> {
        let (data, number) = (message.data(), self.received);
        match message.tag() {
            KEY => self.next_key = Some(RegionKey::from_bytes(data)?),
            AGREED => self.agreed = true,
            COUNT if data == number.to_le_bytes() => self.notes.push_back((AGREED, Vec::new())),
            COUNT => {
                let sent = u64::from_le_bytes(data.try_into()?);
                return Err(format!("{sent} messages were sent, and {number} came").into());
            }
            tag => {
                let (due, content) = script::message(self.seed, number, self.brief);
                if tag != due {
                    return Err(format!("lost or reordered: {tag} came when {due} was due").into());
                } else if data != content {
                    let len = content.len();
                    return Err(format!("message {number}, of {len} bytes, is corrupt").into());
                }
                self.received += 1;
                totals.messages += 1;
                totals.bytes += data.len() as u64;
            }
        }
        Ok(())
    }

    pub(crate) fn complete(&mut self, completion: Completion, totals: &mut Totals) -> Result<()> {
        if let Err(error) = &completion.result {
            self.fail(error.clone())?;
        }
        match self.mirror.as_mut().filter(|it| it.awaits(completion.id)) {
            Some(mirror) => totals.one_sided += u64::from(mirror.finish(completion)?),
            None if self.sends.remove(&completion.id) => {}
            None => return Err(format!("{completion:?} is of nothing in flight").into()),
        }
        Ok(())
    }

    /// A node that is deleting a peer turns its long messages down, and still delivers short ones.
    pub(crate) fn miss(&mut self, error: Error) -> Result<()> {
        self.received += u64::from(matches!(error, Error::Cancelled { .. }));
        self.fail(error)
    }

    /// Only the peer's end, or that of its region, excuses a failure.
    pub(crate) fn fail(&mut self, error: Error) -> Result<()> {
        match error {
            Error::RegionRevoked { .. } => {}
            Error::PeerLost { .. }
            | Error::PeerLeft { .. }
            | Error::Unreachable { .. }
            | Error::Cancelled { .. } => self.doomed = true,
            error => return Err(error.into()),
        }
        Ok(())
    }
}
