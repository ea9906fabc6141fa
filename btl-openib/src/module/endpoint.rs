//! What the module keeps for each peer.

use btl::transport::{Cause, NodeId};
use btl::{Buffer, OpId, Rail, RailState};

use crate::connection::{Connection, Draining};
use crate::error::Failure;
use crate::host::Host;
use crate::method::Method;
use crate::ports::PortPair;
use crate::protocol::{MAX_RAILS, RailSet};
use crate::setup::State;
use crate::setup::message::Hello;
use crate::setup::rdmacm::Resolver;
use crate::sizing::CqPairId;
use crate::verbs::{GidKind, Verbs};

pub(super) struct Endpoint<V: Verbs> {
    pub(super) state: State,
    pub(super) method: Method,
    pub(super) node: NodeId,
    /// The rails that reach the peer, best first. An index here is a rail's *position*.
    pub(super) rails: Box<[PortPair]>,
    /// Those that have not failed. Never empty.
    pub(super) usable: RailSet,
    /// The others, by position.
    pub(super) failed: Vec<(usize, Cause)>,
    /// The completion queues that count the peer on each usable rail.
    pub(super) cq_pairs: [CqPairId; MAX_RAILS],
    pub(super) connection: Option<Box<Connection<V>>>,
    pub(super) handshake: Option<Box<Handshake<V>>>,
    /// From the report that it is connected to the report that it has failed.
    pub(super) delivering: bool,
    /// Whether it is in the module's list of peers with something held back.
    pub(super) listed: bool,
}

/// What is kept only while a connection is being made.
pub(super) struct Handshake<V: Verbs> {
    pub(super) ours: Hello,
    pub(super) theirs: Option<Hello>,
    /// One for each rail, with rdma_cm.
    pub(super) resolvers: Vec<Resolver<V>>,
}

impl<V: Verbs> Endpoint<V> {
    pub(super) fn device(&self, host: &Host<V>, position: usize) -> usize {
        host.ports[self.rails[position].local()].port.device
    }

    /// The device that the peer's packets go through.
    pub(super) fn first_device(&self, host: &Host<V>) -> usize {
        self.device(host, self.usable.first().unwrap_or(0))
    }

    /// Both ends of a rail, for errors and warnings.
    pub(super) fn describe(&self, host: &Host<V>, position: usize) -> String {
        let pair = &self.rails[position];
        pair.describe(&host.ports[pair.local()].port)
    }

    /// Whether a RoCE rail's GID has left its entry of the port's table, to which queue pairs are tied.
    pub(super) fn has_lost_address(&self, host: &Host<V>, position: usize) -> bool {
        let pair = &self.rails[position];
        let port = &host.ports[pair.local()].port;
        let table = || (host.verbs).query_gids(&host.devices[port.device].context, port.number);
        let used = pair.gid(port);
        used.kind != GidKind::InfiniBand && table().is_ok_and(|now| !now.contains(&used))
    }

    /// Adds the likely reason to a rail's failure.
    pub(super) fn explain(&self, host: &Host<V>, position: usize, cause: Cause) -> Cause {
        let pair = &self.rails[position];
        if self.has_lost_address(host, position) {
            return Failure::AddressLost.into();
        }
        let kind = pair.gid(&host.ports[pair.local()].port).kind;
        if kind == GidKind::InfiniBand || !cause.downcast_ref().is_some_and(Failure::is_silence) {
            return cause;
        }
        let mtu = pair.mtu().bytes();
        match &self.connection {
            Some(it) if mtu > 1024 && it.loses_long_packets(position) => {
                Failure::LongPacketsLost { mtu }.into()
            }
            _ if kind == GidKind::RoceV2 => Failure::MaybeFirewalled(cause).into(),
            _ => cause,
        }
    }

    pub(super) fn report_rails(&self, host: &Host<V>) -> Vec<Rail> {
        let connection = self.connection.as_ref();
        let usable = self.usable.iter().map(|position| {
            match connection.is_some_and(|it| it.is_rail_validated(position)) {
                true => (position, RailState::Working),
                false => (position, RailState::Testing),
            }
        });
        let failed = self.failed.iter().cloned();
        let all =
            usable.chain(failed.map(|(position, cause)| (position, RailState::Failed(cause))));
        all.map(|(position, state)| Rail::new(self.describe(host, position), state))
            .collect()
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
