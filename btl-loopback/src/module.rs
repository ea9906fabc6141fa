//! A node's loopback connections.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use btl::transport::{
    Admission, Cause, Identity, Label, Limits, Module, NodeId, PeerMap, Proc, Reach, Round, Sink,
};
use btl::{Address, Buffer, OpId, Peer};

use crate::hub::{Answer, Call, Hub};
use crate::pipe::{MAX_FRAME, Pipe};

#[derive(Debug, thiserror::Error)]
enum LoopbackError {
    #[error("the peer is in another process")]
    OtherProcess,
    #[error("no such node is open in this process")]
    NotOpen,
    #[error("the peer's node has dropped the connection")]
    Closed,
}

pub(crate) struct LoopbackModule {
    identity: Identity,
    hub: Arc<Hub>,
    endpoints: PeerMap<Endpoint>,
    /// The peers with a pipe that carries frames.
    connected: Vec<Peer>,
    /// Calls that the node is not ready for.
    waiting: Vec<Call>,
    scratch: Vec<u8>,
}

struct Endpoint {
    node: NodeId,
    round: Round,
    state: State,
}

enum State {
    Idle,
    /// To be connected in the next `service`.
    Wanted,
    Calling(Pipe, Arc<OnceLock<Answer>>),
    Connected(Pipe),
    Failed,
}

impl LoopbackModule {
    pub(crate) fn new(identity: Identity) -> std::io::Result<Self> {
        Ok(Self {
            hub: Hub::open(identity.node())?,
            identity,
            endpoints: PeerMap::default(),
            connected: Vec::new(),
            waiting: Vec::new(),
            scratch: Vec::new(),
        })
    }

    fn pipe(&mut self, peer: Peer) -> Option<&mut Pipe> {
        match &mut self.endpoints.get_mut(peer)?.state {
            State::Connected(pipe) => Some(pipe),
            _ => None,
        }
    }

    /// Makes the calls that are wanted, and acts on answers and on ends that have closed.
    fn advance(&mut self, sink: &mut dyn Sink) {
        let me = self.identity.node();
        for (peer, endpoint) in self.endpoints.iter_mut() {
            let was_connected = matches!(endpoint.state, State::Connected(_));
            let next = match std::mem::replace(&mut endpoint.state, State::Failed) {
                State::Wanted if endpoint.node == me => {
                    Ok(State::Connected(Pipe::to_self(&self.hub.doorbell)))
                }
                State::Wanted => call(&self.hub, (me, sink.own_address()), endpoint),
                State::Calling(pipe, answer) => match (pipe.is_closed(), answer.get()) {
                    (_, Some(Answer::Accepted)) => Ok(State::Connected(pipe)),
                    (_, Some(Answer::Refused(refusal))) => Err((*refusal).into()),
                    (true, None) => Err(LoopbackError::Closed.into()),
                    (false, None) => Ok(State::Calling(pipe, answer)),
                },
                State::Connected(mut pipe) if pipe.is_closed() => {
                    pipe.receive(&mut self.scratch, |label, data| {
                        sink.frame(peer, label, data)
                    });
                    Err(LoopbackError::Closed.into())
                }
                unchanged => Ok(unchanged),
            };
            match next {
                Ok(state) => endpoint.state = state,
                Err(cause) => sink.failed(peer, cause),
            }
            if !was_connected && matches!(endpoint.state, State::Connected(_)) {
                self.connected.push(peer);
                sink.connected(peer, Limits::new(MAX_FRAME));
            }
        }
    }

    /// Answers a call, or hands it back to wait.
    fn answer(&mut self, mut call: Call, sink: &mut dyn Sink) -> Option<Call> {
        if call.pipe.is_closed() {
            return None;
        }
        let peer = match sink.admit(call.from, call.round) {
            Admission::Later => {
                if let Some(address) = call.address.take_if(|_| sink.wants_address(call.from)) {
                    sink.introduce(address);
                }
                return Some(call);
            }
            Admission::Accept(peer) => peer,
            Admission::Refuse(refusal) => {
                call.answer.get_or_init(|| Answer::Refused(refusal));
                return None;
            }
        };
        let endpoint = self.endpoints.get_mut(peer)?;
        // When both nodes call at once, the call from the lower id wins. The other stays queued
        // until its caller accepts the winner and drops it.
        if matches!(endpoint.state, State::Calling(..)) && self.identity.node() < call.from {
            return Some(call);
        }
        call.answer.get_or_init(|| Answer::Accepted);
        call.pipe.other().ring();
        endpoint.state = State::Connected(call.pipe);
        self.connected.push(peer);
        sink.connected(peer, Limits::new(MAX_FRAME));
        None
    }
}

fn call(
    own: &Arc<Hub>,
    (from, address): (NodeId, Option<Address>),
    to: &Endpoint,
) -> Result<State, Cause> {
    let hub = Hub::find(to.node).ok_or(LoopbackError::NotOpen)?;
    let ((near, pipe), answer) = (Pipe::pair(&own.doorbell, &hub.doorbell), Arc::default());
    hub.call(Call {
        from,
        round: to.round,
        address,
        pipe,
        answer: Arc::clone(&answer),
    });
    Ok(State::Calling(near, answer))
}

impl Module for LoopbackModule {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        let elsewhere = Cause::from(LoopbackError::OtherProcess);
        let reach = |proc: &Proc<'_>| {
            if !proc.identity.same_process(&self.identity) {
                return Err(elsewhere.clone());
            }
            let (node, round) = (proc.identity.node(), proc.round);
            self.endpoints.insert(
                proc.peer,
                Endpoint {
                    node,
                    round,
                    state: State::Idle,
                },
            );
            Ok(())
        };
        Ok(procs.iter().map(reach).collect())
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        for &peer in peers {
            self.endpoints.remove(peer);
        }
        self.connected
            .retain(|&peer| self.endpoints.get(peer).is_some());
        Vec::new()
    }

    fn connect(&mut self, peer: Peer) {
        if let Some(Endpoint {
            state: state @ State::Idle,
            ..
        }) = self.endpoints.get_mut(peer)
        {
            *state = State::Wanted;
        }
    }

    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.pipe(peer)
            .is_some_and(|pipe| pipe.send(label, payload))
    }

    fn flush(&mut self, _peer: Peer) -> bool {
        true
    }

    fn is_drained(&mut self, peer: Peer) -> bool {
        // A ring keeps its frames after the sender has gone, so it is always drained. The exception
        // is a ring to this node itself, which goes with it.
        let to_self = self
            .endpoints
            .get(peer)
            .is_some_and(|e| e.node == self.identity.node());
        !to_self || self.pipe(peer).is_none_or(|pipe| pipe.is_empty())
    }

    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink) {
        if let Some(Endpoint {
            state: State::Connected(pipe),
            ..
        }) = self.endpoints.get_mut(peer)
        {
            pipe.receive(&mut self.scratch, |label, data| {
                sink.frame(peer, label, data)
            });
        }
    }

    fn is_alive(&mut self, peer: Peer) -> bool {
        self.pipe(peer).is_some_and(|pipe| !pipe.is_closed())
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        for &peer in &self.connected {
            if let Some(Endpoint {
                state: State::Connected(pipe),
                ..
            }) = self.endpoints.get_mut(peer)
            {
                moved |= pipe.receive(&mut self.scratch, |label, data| {
                    sink.frame(peer, label, data)
                });
            }
        }
        moved
    }

    fn service(&mut self, _now: Instant, sink: &mut dyn Sink) {
        // Calls are taken first, so that an answer or a close which came before a call is acted
        // on before it.
        let mut calls = std::mem::take(&mut self.waiting);
        calls.extend(self.hub.take_calls());
        self.advance(sink);
        self.waiting = calls
            .into_iter()
            .filter_map(|call| self.answer(call, sink))
            .collect();
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.hub.doorbell.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.hub.doorbell.fall_asleep();
        !(0..self.connected.len())
            .any(|at| self.pipe(self.connected[at]).is_some_and(|p| p.has_work()))
    }
}

impl Drop for LoopbackModule {
    fn drop(&mut self) {
        self.hub.close(self.identity.node());
    }
}
