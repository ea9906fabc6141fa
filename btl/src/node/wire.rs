//! A transport's module, as the engine sees it for one peer.

use super::Transport;
use crate::clock::Tick;
use crate::protocol::{Engine, Wire};
use crate::region::Tickets;
use crate::transport::{Export, Import, Label, Module, RegionId, Ticket, Volatile, Work};
use crate::{Access, Buffer, OpId, Peer};

pub(super) struct PeerWire<'a> {
    pub(super) module: &'a mut dyn Module,
    name: &'static str,
    peer: Peer,
}

impl<'a> PeerWire<'a> {
    /// `None` if the handle is stale.
    #[inline]
    pub(super) fn new(
        engine: &Engine,
        transports: &'a mut [Transport],
        peer: Peer,
    ) -> Option<Self> {
        let transport = &mut transports[engine.transport(peer)?.0];
        let (module, name) = (&mut *transport.module, transport.name);
        Some(Self { module, name, peer })
    }
}

impl Wire for PeerWire<'_> {
    #[inline]
    fn send(&mut self, label: Label, payload: &[u8]) -> bool {
        self.module.send_more(self.peer, label, payload)
    }

    fn is_drained(&mut self) -> bool {
        self.module.flush(self.peer) && self.module.is_drained(self.peer)
    }

    fn is_alive(&mut self) -> bool {
        self.module.is_alive(self.peer)
    }

    /// Asking the kernel costs ten times what a short put does, so that is done once in a tick.
    #[inline]
    fn may_access(&mut self, checked: &mut Tick) -> bool {
        let now = Tick::now();
        if *checked != now && self.is_alive() {
            *checked = now;
        }
        *checked == now && !self.module.has_deleted(self.peer)
    }

    fn offer(&mut self, id: OpId, source: Buffer) -> Option<Ticket> {
        self.module.offer(self.peer, id, source)
    }

    fn withdraw(&mut self, id: OpId) {
        self.module.withdraw(self.peer, id);
    }

    fn export(
        &mut self,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Export> {
        self.module.export(self.peer, region, memory, access)
    }

    fn import(&mut self, ticket: &Ticket, len: usize, access: Access) -> Import {
        self.module.import(self.peer, ticket, len, access)
    }

    fn own_ticket(&self, tickets: &Tickets) -> Option<Ticket> {
        tickets.find(self.name)
    }

    fn start(&mut self, id: OpId, ticket: &Ticket, offset: u64, work: Work) -> Result<(), Work> {
        self.module.start(self.peer, id, ticket, offset, work)
    }
}
