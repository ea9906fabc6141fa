//! One rank's state for another: counting, deleting and adding again, and ending.
//!
//! A deletion delivers what the deleting side has sent, and promises nothing to the other side.
//! So the deleting side asks the other to pause first, and itself goes on sending up to the last
//! moment.

use btl::{Node, Peer, RegionKey};

use super::Shared;
use super::one_sided::Cycle;
use super::verdict::Tally;
use super::wire::{self, ACK, Direction, END, End, PAUSE, PAUSED, TALLY};
use crate::failure::Result;
use crate::rank::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    // The side that deletes:
    Asked,
    Granted,
    Deleting,
    // The side that is deleted:
    Pausing,
    Paused,
    // Both:
    Deleted,
    Lost,
}

pub(super) struct Partner {
    pub(super) rank: usize,
    pub(super) peer: Peer,
    pub(super) phase: Phase,
    /// Whether this side starts deletions. Only one of a pair does, so that the two never ask at
    /// once.
    pub(super) deletes: bool,
    pub(super) outward: Direction,
    inward: Direction,
    pub(super) sent: u64,
    pub(super) acknowledged: u64,
    pub(super) received: u64,
    /// One more than the highest number that has arrived.
    expected: u64,
    /// What this side last acknowledged.
    confirmed: u64,
    /// Operations that have not completed.
    pub(super) in_flight: usize,
    pub(super) cycle: Option<Cycle>,
    said_end: bool,
    pub(super) their_end: Option<End>,
    pub(super) owed_tally: Option<Vec<u8>>,
    pub(super) their_tally: Option<Tally>,
}

impl Partner {
    pub(super) fn new(id: usize, rank: usize, peer: Peer, key: Option<RegionKey>) -> Self {
        Self {
            rank,
            peer,
            phase: Phase::Open,
            deletes: (id < rank) == ((id + rank) % 2 == 1),
            outward: Direction::new(id, rank),
            inward: Direction::new(rank, id),
            sent: 0,
            acknowledged: 0,
            received: 0,
            expected: 0,
            confirmed: 0,
            in_flight: 0,
            cycle: key.map(|key| Cycle::new(key, id, Direction::new(id, rank))),
            said_end: false,
            their_end: None,
            owed_tally: None,
            their_tally: None,
        }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.phase == Phase::Lost
    }

    pub(super) fn lose(&mut self) {
        self.phase = Phase::Lost;
    }

    pub(super) fn is_finished(&self) -> bool {
        self.said_end && self.their_end.is_some()
    }

    pub(super) fn has_swapped_tallies(&self) -> bool {
        self.owed_tally.is_none() && self.their_tally.is_some()
    }

    /// The messages that the other side says it sent, and that never came.
    pub(super) fn missing(&self) -> u64 {
        self.their_end
            .map_or(0, |end| end.messages.saturating_sub(self.received))
    }

    #[inline]
    pub(super) fn check(&mut self, message: &[u8], tally: &mut Tally) {
        self.received += 1;
        tally.messages += 1;
        tally.bytes += message.len() as u64;
        tally.messages_after_loss += u64::from(!tally.losses.is_empty());
        match self.inward.read(message) {
            Some(number) if number >= self.expected => self.expected = number + 1,
            Some(_) => tally.reordered += 1,
            None => tally.corrupt += 1,
        }
    }

    pub(super) fn is_due_for_adding(&self) -> bool {
        self.phase == Phase::Deleted
    }

    pub(super) fn add_again(&mut self, rank: &mut Rank<'_>) -> Result<()> {
        self.peer = rank
            .node
            .add_procs(&rank.addresses[self.rank..=self.rank])?[0];
        rank.peers[self.rank] = self.peer;
        self.phase = Phase::Open;
        // This side may have nothing more to send, and must still hear of the other's death.
        Ok(rank.node.connect(self.peer)?)
    }

    /// Sends whatever is owed, and returns whether there was any. What would block stays owed.
    pub(super) fn send_control(
        &mut self,
        node: &mut Node,
        shared: &mut Shared,
        sending: bool,
    ) -> btl::Result<bool> {
        let owes_ack =
            self.received - self.confirmed >= shared.window / 4 && self.their_end.is_none();
        match self.phase {
            Phase::Open if owes_ack => {
                node.send(self.peer, ACK, &wire::pack([self.received, 0]))?;
                self.confirmed = self.received;
            }
            Phase::Open if !sending && !self.said_end && self.in_flight == 0 => {
                let additions = self.cycle.as_ref().map_or(0, Cycle::additions);
                node.send(self.peer, END, &wire::pack([self.sent, additions]))?;
                self.said_end = true;
            }
            Phase::Open if self.owed_tally.is_some() => {
                node.send(
                    self.peer,
                    TALLY,
                    self.owed_tally.as_deref().unwrap_or_default(),
                )?;
                self.owed_tally = None;
            }
            Phase::Pausing if self.in_flight == 0 => {
                node.send(self.peer, PAUSED, &[])?;
                self.phase = Phase::Paused;
            }
            Phase::Granted => {
                node.begin_del_procs(&[self.peer])?;
                self.phase = Phase::Deleting;
                shared.tally.deletions += 1;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn ask_to_pause(&mut self, node: &mut Node) -> btl::Result<()> {
        node.send(self.peer, PAUSE, &[])?;
        self.phase = Phase::Asked;
        Ok(())
    }
}

#[test]
fn loss_damage_and_disorder_are_each_counted() {
    let mut node = Node::builder().with(btl_loopback::Loopback).open().unwrap();
    let peer = node.add_procs(&[node.address().clone()]).unwrap()[0];
    let (mut partner, mut tally) = (Partner::new(0, 1, peer, None), Tally::default());
    let message = |from, number| {
        let mut message = vec![0; 40];
        Direction::new(from, 0).write(number, &mut message);
        message
    };
    for message in [
        message(1, 0),
        message(1, 2),
        message(1, 1),
        message(2, 3),
        message(1, 4)[..39].to_vec(),
    ] {
        partner.check(&message, &mut tally);
    }
    partner.their_end = Some(End {
        messages: 6,
        additions: 0,
    });
    assert_eq!(
        (tally.reordered, tally.corrupt, partner.missing()),
        (1, 2, 1)
    );
}
