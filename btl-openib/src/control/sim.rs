//! The control channel in memory, so that simulated jobs need no sockets and repeat exactly.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use btl::Peer;
use btl::transport::connect::ConnectError;
use btl::transport::{
    Admission, Cause, EventFd, NodeId, PeerMap, Proc, Reach, Refusal, Round, Sink,
};
use parking_lot::Mutex;

use super::{Control, ControlEvent};
use crate::error::Failure;

/// Stands in for the control sockets of one simulated job. Clones share one network.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct SimSockets(Arc<Mutex<Network>>);

#[derive(Debug, Default)]
struct Network {
    nodes: BTreeMap<NodeId, NodeQueue>,
    next_connection: u64,
}

#[derive(Debug)]
struct NodeQueue {
    event_fd: Arc<EventFd>,
    inbox: VecDeque<(NodeId, ConnectionId, Packet)>,
}

/// Tells a connection's packets from those of earlier connections between the same nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ConnectionId(u64);

#[derive(Debug)]
enum Packet {
    Connect(Round),
    Accept,
    Refuse(Refusal),
    Message(Vec<u8>),
    Close,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Connecting(ConnectionId),
    Open(ConnectionId),
    Closed,
}

struct PeerState {
    node: NodeId,
    round: Round,
    state: State,
}

/// One node's end of a [`SimSockets`].
struct SimControl {
    network: SimSockets,
    node: NodeId,
    event_fd: Arc<EventFd>,
    states: PeerMap<PeerState>,
    peers: BTreeMap<NodeId, Peer>,
    /// Connection requests that the node has not admitted yet.
    waiting: Vec<(NodeId, ConnectionId, Round)>,
}

impl SimSockets {
    pub(crate) fn attach(&self, node: NodeId) -> Result<Box<dyn Control>, Cause> {
        let event_fd =
            EventFd::new().map_err(|error| ConnectError::system("create an eventfd", error));
        let event_fd = Arc::new(event_fd?);
        let queue = NodeQueue {
            event_fd: Arc::clone(&event_fd),
            inbox: VecDeque::new(),
        };
        self.0.lock().nodes.insert(node, queue);
        Ok(Box::new(SimControl {
            network: self.clone(),
            node,
            event_fd,
            states: PeerMap::default(),
            peers: BTreeMap::new(),
            waiting: Vec::new(),
        }))
    }
}

impl NodeQueue {
    fn push(&mut self, from: NodeId, connection: ConnectionId, packet: Packet) {
        if self.inbox.is_empty() {
            self.event_fd.set();
        }
        self.inbox.push_back((from, connection, packet));
    }
}

impl SimControl {
    /// A packet to a node that is gone is answered with `Close`.
    fn transmit(&self, to: NodeId, connection: ConnectionId, packet: Packet) {
        let nodes = &mut self.network.0.lock().nodes;
        if let Some(queue) = nodes.get_mut(&to) {
            queue.push(self.node, connection, packet);
        } else if let Some(own) = nodes.get_mut(&self.node) {
            own.push(to, connection, Packet::Close);
        }
    }

    fn take_inbox(&self) -> VecDeque<(NodeId, ConnectionId, Packet)> {
        match self.network.0.lock().nodes.get_mut(&self.node) {
            Some(queue) if !queue.inbox.is_empty() => {
                self.event_fd.clear();
                std::mem::take(&mut queue.inbox)
            }
            _ => VecDeque::new(),
        }
    }

    fn receive(
        &mut self,
        from: NodeId,
        connection: ConnectionId,
        packet: Packet,
    ) -> Option<(Peer, ControlEvent)> {
        match packet {
            Packet::Connect(round) => self.waiting.push((from, connection, round)),
            Packet::Close => self.waiting.retain(|request| request.1 != connection),
            _ => {}
        }
        let peer = *self.peers.get(&from)?;
        let entry = self.states.get_mut(peer)?;
        if ![State::Connecting(connection), State::Open(connection)].contains(&entry.state) {
            return None;
        }
        let (state, event) = match packet {
            Packet::Connect(_) => return None,
            Packet::Accept => (State::Open(connection), ControlEvent::Opened),
            Packet::Message(message) => (entry.state, ControlEvent::Message(message)),
            Packet::Refuse(refusal) => (State::Closed, ControlEvent::Closed(refusal.into())),
            Packet::Close => (State::Closed, ControlEvent::Closed(Failure::HungUp.into())),
        };
        entry.state = state;
        Some((peer, event))
    }

    /// If both nodes connect at once, the request from the higher id is accepted.
    fn accept(&mut self, peer: Peer, from: NodeId, connection: ConnectionId) -> bool {
        match self.states.get(peer).map(|entry| entry.state) {
            Some(State::Idle) => {}
            Some(State::Connecting(own)) if self.node < from => {
                self.transmit(from, own, Packet::Close)
            }
            _ => return false,
        }
        if let Some(entry) = self.states.get_mut(peer) {
            entry.state = State::Open(connection);
        }
        self.transmit(from, connection, Packet::Accept);
        true
    }
}

impl Control for SimControl {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add(&mut self, proc: &Proc<'_>, _: &[u8]) -> Reach {
        let (node, round, state) = (proc.identity.node(), proc.round, State::Idle);
        self.peers.insert(node, proc.peer);
        (self.states).insert(proc.peer, PeerState { node, round, state });
        Ok(())
    }

    fn forget(&mut self, peer: Peer) {
        if let Some(entry) = self.states.remove(peer) {
            self.peers.remove(&entry.node);
            if let State::Connecting(connection) | State::Open(connection) = entry.state {
                self.transmit(entry.node, connection, Packet::Close);
            }
        }
    }

    fn connect(&mut self, peer: Peer) {
        let idle = |entry: &&mut PeerState| entry.state == State::Idle;
        let Some(entry) = self.states.get_mut(peer).filter(idle) else {
            return;
        };
        let connection = {
            let mut network = self.network.0.lock();
            network.next_connection += 1;
            ConnectionId(network.next_connection)
        };
        entry.state = State::Connecting(connection);
        let (node, round) = (entry.node, entry.round);
        self.transmit(node, connection, Packet::Connect(round));
    }

    fn send(&mut self, peer: Peer, message: &[u8]) {
        let mut message = message.to_vec();
        crate::verbs::sim::damage::in_transit(&mut message);
        if let Some(entry) = self.states.get(peer)
            && let State::Open(connection) = entry.state
        {
            self.transmit(entry.node, connection, Packet::Message(message));
        }
    }

    fn is_open(&self, peer: Peer) -> bool {
        let Some(State::Open(connection)) = self.states.get(peer).map(|entry| entry.state) else {
            return false;
        };
        let network = self.network.0.lock();
        let mut unread = network
            .nodes
            .get(&self.node)
            .into_iter()
            .flat_map(|it| &it.inbox);
        !unread.any(|(_, on, packet)| *on == connection && matches!(packet, Packet::Close))
    }

    fn service(&mut self, _: Instant, sink: &mut dyn Sink) -> Vec<(Peer, ControlEvent)> {
        let inbox = self.take_inbox().into_iter();
        let mut events: Vec<_> = inbox
            .filter_map(|(from, connection, packet)| self.receive(from, connection, packet))
            .collect();
        for (from, connection, round) in std::mem::take(&mut self.waiting) {
            match sink.admit(from, round) {
                Admission::Refuse(refusal) => {
                    self.transmit(from, connection, Packet::Refuse(refusal))
                }
                Admission::Accept(peer) if self.accept(peer, from, connection) => {
                    events.push((peer, ControlEvent::Opened));
                }
                _ => self.waiting.push((from, connection, round)),
            }
        }
        events
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.event_fd.as_fd()]
    }
}

impl Drop for SimControl {
    fn drop(&mut self) {
        let queue = self.network.0.lock().nodes.remove(&self.node);
        let unread = queue.into_iter().flat_map(|queue| queue.inbox);
        let unread = unread.map(|(from, connection, _)| (from, connection));
        let waiting = self
            .waiting
            .iter()
            .map(|&(from, connection, _)| (from, connection));
        for (from, connection) in unread.chain(waiting) {
            self.transmit(from, connection, Packet::Close);
        }
        for peer in std::mem::take(&mut self.peers).into_values() {
            self.forget(peer);
        }
    }
}
