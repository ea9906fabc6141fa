//! What the module keeps for each peer.

use btl::transport::NodeId;
use btl::{Buffer, OpId};

use super::connecting::Handshake;
use crate::connection::{Connection, Draining, MAX_RAILS, RailSet};
use crate::host::Host;
use crate::ports::Pair;
use crate::setup::{Method, State};
use crate::sizing::PairId;
use crate::verbs::Verbs;

pub(super) struct Endpoint<V: Verbs> {
    pub(super) state: State,
    pub(super) method: Method,
    pub(super) node: NodeId,
    /// The rails that reach the peer, best first. An index here is a rail's *position*.
    pub(super) rails: Box<[Pair]>,
    /// Those that have not failed. Never empty.
    pub(super) usable: RailSet,
    /// The completion queues that count the peer on each usable rail.
    pub(super) cq_pairs: [PairId; MAX_RAILS],
    pub(super) connection: Option<Box<Connection<V>>>,
    pub(super) handshake: Option<Box<Handshake<V>>>,
    /// From the report that it is connected to the report that it has failed.
    pub(super) delivering: bool,
    /// Whether it is in the module's list of peers with something held back.
    pub(super) listed: bool,
}

impl<V: Verbs> Endpoint<V> {
    pub(super) fn device(&self, host: &Host<V>, position: usize) -> usize {
        host.rails[self.rails[position].local()].port.device
    }

    /// The device that the peer's packets go through.
    pub(super) fn first_device(&self, host: &Host<V>) -> usize {
        self.device(host, self.usable.first().unwrap_or(0))
    }

    /// Both ends of a rail, for errors and warnings.
    pub(super) fn describe(&self, host: &Host<V>, position: usize) -> String {
        let pair = &self.rails[position];
        pair.describe(&host.rails[pair.local()].port)
    }

    /// The connection, from when the peer is told that it can receive until it fails.
    pub(super) fn activated(&mut self) -> Option<&mut Connection<V>> {
        let is_failed = matches!(self.state, State::Failed(_));
        (self.connection.as_deref_mut()).filter(|it| it.activated && !is_failed)
    }

    /// [`Connection::retire`], if there is a connection.
    pub(super) fn retire(
        &mut self,
        host: &mut Host<V>,
    ) -> (Vec<(OpId, Buffer)>, Option<Draining<V>>) {
        self.handshake = None;
        let connection = self.connection.take();
        connection.map_or((Vec::new(), None), |it| it.retire(host))
    }
}
