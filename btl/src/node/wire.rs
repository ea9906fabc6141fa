//! A transport's module, as the engine sees it for one peer.

use bytes::Bytes;

use super::Transport;
use crate::clock::Tick;
use crate::protocol::{Engine, Wire};
use crate::transport::{Export, Import, Label, Memory, Module, RegionId, Ticket, Work};
use crate::{Access, OpId, Peer};

pub(super) struct PeerWire<'a> {
    pub(super) module: &'a mut dyn Module,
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
        let module = &mut *transports[engine.transport(peer)?.0].module;
        Some(Self { module, peer })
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

    fn offer(&mut self, id: OpId, source: &Bytes) -> Option<Ticket> {
        self.module.offer(self.peer, id, source)
    }

    fn withdraw(&mut self, id: OpId) {
        self.module.withdraw(self.peer, id);
    }

    fn export(&mut self, region: RegionId, memory: &Memory, access: Access) -> Option<Export> {
        self.module.export(self.peer, region, memory, access)
    }

    fn import(&mut self, ticket: &Ticket, len: usize, access: Access) -> Import {
        self.module.import(self.peer, ticket, len, access)
    }

    fn start(&mut self, id: OpId, ticket: &Ticket, offset: u64, work: Work) -> Result<(), Work> {
        self.module.start(self.peer, id, ticket, offset, work)
    }
}
