//! What the protocol needs of the transport that holds a peer.

use super::frame::{Frame, MAX_FIELDS};
use crate::clock::Tick;
use crate::region::Tickets;
use crate::transport::{Export, Import, Label, RegionId, Ticket, Volatile, Work};
use crate::{Access, Buffer, OpId};

/// A place in the node's list of open transports; a lower one is a better transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransportId(pub(crate) usize);

/// One peer's connection. Each method is the [`Module`](crate::transport::Module)'s of its name.
pub(crate) trait Wire {
    /// The frame may be held back until the node flushes the peer.
    fn send(&mut self, label: Label, payload: &[u8]) -> bool;
    fn is_drained(&mut self) -> bool;
    fn is_alive(&mut self) -> bool;
    /// Whether memory that the peer exported may be touched now. `checked` is when the peer was
    /// last found alive.
    fn may_access(&mut self, checked: &mut Tick) -> bool;
    fn offer(&mut self, id: OpId, source: Buffer) -> Option<Ticket>;
    fn withdraw(&mut self, id: OpId);
    fn export(
        &mut self,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Export>;
    fn import(&mut self, ticket: &Ticket, len: usize, access: Access) -> Import;
    /// This transport's ticket, among those in a key.
    fn own_ticket(&self, tickets: &Tickets) -> Option<Ticket>;
    fn start(&mut self, id: OpId, ticket: &Ticket, offset: u64, work: Work) -> Result<(), Work>;
}

/// How one try at the head of a queue went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    /// It moved, and there may be more to do.
    Moved,
    /// The transport has no room.
    Full,
    /// There is nothing to do until the peer or the transport reports something.
    Idle,
}

impl Step {
    pub(super) fn taken(taken: bool) -> Self {
        if taken { Self::Moved } else { Self::Full }
    }
}

/// One turn moves about this many bytes for a peer, so that other peers and the caller get theirs.
const TURN: usize = 1 << 20;

/// What a frame costs of a turn, besides its bytes.
const FRAME_COST: usize = 256;

/// A wire for the length of one turn, with a count of what has gone through it.
pub(super) struct Writer<'a, W: ?Sized> {
    pub(super) wire: &'a mut W,
    spent: usize,
    /// The slice of the `send` that is under way, with its operation.
    pub(super) slice: Option<(OpId, &'a [u8])>,
}

impl<'a, W: Wire + ?Sized> Writer<'a, W> {
    pub(super) fn new(wire: &'a mut W) -> Self {
        Self {
            wire,
            spent: 0,
            slice: None,
        }
    }

    pub(super) fn slice_of(&self, id: OpId) -> Option<&'a [u8]> {
        self.slice.filter(|it| it.0 == id).map(|it| it.1)
    }

    pub(super) fn send(&mut self, label: Label, payload: &[u8]) -> bool {
        let taken = self.wire.send(label, payload);
        if taken {
            self.spend(payload.len());
        }
        taken
    }

    pub(super) fn send_frame(&mut self, frame: Frame) -> bool {
        let buffer = &mut [0; MAX_FIELDS];
        let (label, fields) = frame.encode(buffer);
        self.send(label, fields)
    }

    pub(super) fn spend(&mut self, bytes: usize) {
        self.spent = self.spent.saturating_add(bytes + FRAME_COST);
    }

    pub(super) fn has_moved(&self) -> bool {
        self.spent > 0
    }

    pub(super) fn is_spent(&self) -> bool {
        self.spent >= TURN
    }
}
