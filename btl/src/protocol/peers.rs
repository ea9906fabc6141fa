//! Adding and connecting peers: the inputs of each [`Lifecycle`], and what its actions come to.

use super::frame::Frame;
use super::lifecycle::{Action, Failure, Input, Lifecycle, Reroute, Signal, Standing};
use super::links::Tombstone;
use super::{Deferred, Engine, Notice, TransportId, Violation};
use crate::transport::{Admission, Cause, HungUp, Limits, NodeId, Refusal, Round};
use crate::{Error, Peer, Result, Status, Traffic};

/// The longest frame that the node makes, whatever a transport would take.
const MAX_FRAME: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the peer could not use it, and called on another transport")]
struct PeerMovedOn;

/// A refusal together with the earlier break of the connection, which is the real cause.
#[derive(Debug, thiserror::Error)]
#[error("the peer has given this node up, after their connection broke: {0}")]
struct GivenUpAfter(Cause);

fn is_active(lifecycle: Lifecycle) -> bool {
    lifecycle.is_connecting() || lifecycle.is_connected()
}

impl Engine {
    pub(crate) fn peer_count(&self) -> usize {
        self.links.len()
    }

    /// The peers that the application knows of.
    pub(crate) fn peers(&self) -> impl Iterator<Item = Peer> {
        let all = self.links.iter().map(|link| link.peer);
        all.filter(|peer| !self.shared.unopened.contains_key(peer))
    }

    /// Keeps a new peer from the application until both sides have said hello, and then gives it
    /// `notice`. If the peer ends before that, there is a [`Deferred::NotOpened`] and no notice.
    pub(crate) fn hold_until_open(&mut self, peer: Peer, notice: Notice) {
        self.shared.unopened.insert(peer, notice);
    }

    /// Fails if the handle is stale.
    pub(crate) fn check(&self, peer: Peer) -> Result<()> {
        self.links.checked(peer).map(drop)
    }

    /// Fails if the peer has ended, and so nothing more will come from it.
    pub(crate) fn check_not_ended(&self, peer: Peer) -> Result<()> {
        let ended = self.links.checked(peer)?.ended.as_ref();
        ended.map_or(Ok(()), |ended| Err(ended.error.clone()))
    }

    /// The transport that holds the peer, or else the last that did.
    #[inline]
    pub(crate) fn transport(&self, peer: Peer) -> Option<TransportId> {
        self.links.get(peer).map(|link| link.transport)
    }

    pub(crate) fn round(&self, peer: Peer) -> Option<Round> {
        self.links.get(peer).map(|link| link.rounds.ours)
    }

    pub(crate) fn traffic(&self, peer: Peer) -> Result<Traffic> {
        Ok(self.links.checked(peer)?.traffic())
    }

    pub(crate) fn status(&self, peer: Peer) -> Result<Status> {
        let link = self.links.checked(peer)?;
        Ok(match (&link.ended, &link.flow) {
            (Some(ended), _) => Status::Ended(ended.error.clone()),
            (_, Some(flow)) if link.lifecycle.is_open() => Status::Connected {
                eager_limit: flow.limits.eager_limit,
                fetch_from: Some(flow.limits.fetch_from).filter(|&len| len < usize::MAX),
                frame_size: flow.limits.max_frame,
            },
            _ if link.lifecycle.is_unused() => Status::Unused,
            _ => Status::Connecting,
        })
    }

    fn is(&self, peer: Peer, test: impl FnOnce(Lifecycle) -> bool) -> bool {
        self.links.get(peer).is_some_and(|it| test(it.lifecycle))
    }

    pub(crate) fn is_connecting(&self, peer: Peer) -> bool {
        self.is(peer, Lifecycle::is_connecting)
    }

    pub(crate) fn is_connected(&self, peer: Peer) -> bool {
        self.is(peer, Lifecycle::is_connected)
    }

    pub(crate) fn is_unrouted(&self, peer: Peer) -> bool {
        self.is(peer, Lifecycle::is_unrouted)
    }

    #[inline]
    pub(crate) fn is_leaving(&self, peer: Peer) -> bool {
        self.is(peer, Lifecycle::is_leaving)
    }

    /// The latest handle on a node.
    pub(crate) fn latest(&self, node: NodeId) -> Option<Peer> {
        self.links.of_node(node).last().map(|link| link.peer)
    }

    /// The latest handle on a node, unless that is departing.
    pub(crate) fn current(&self, node: NodeId) -> Option<Peer> {
        self.latest(node).filter(|&peer| !self.is_departing(peer))
    }

    /// Whether the handle is over or soon will be, so that `add_procs` must make a new one.
    pub(crate) fn is_departing(&self, peer: Peer) -> bool {
        self.links.get(peer).is_none_or(|link| {
            let flow = link.flow.as_ref();
            let unread = link.lifecycle.is_open() && flow.is_some_and(|it| it.backlog.ends());
            link.lifecycle.is_departing() || unread
        })
    }

    /// Whether a transport may still hold some handle on the node, so that a new one must wait.
    pub(crate) fn is_occupied(&self, node: NodeId) -> bool {
        let mut links = self.links.of_node(node);
        links.any(|link| link.lifecycle.standing() != Standing::Ended)
    }

    /// Makes a handle that is in force only after [`Engine::commit`].
    pub(crate) fn draft(&mut self, node: NodeId) -> Peer {
        self.links.draft(node)
    }

    pub(crate) fn discard(&mut self, draft: Peer) {
        self.links.discard(draft);
    }

    /// Puts a draft in force. If an earlier handle on its node has yet to end, the draft gets a
    /// [`Deferred::Route`] then; otherwise the node routes it.
    pub(crate) fn commit(&mut self, draft: Peer) {
        if let Some(earlier) = self.links.commit(draft)
            && self.is(earlier, |it| it.standing() == Standing::Ended)
        {
            self.forget(earlier);
        }
    }

    /// `add_procs` has returned the handle once more.
    pub(crate) fn added_again(&mut self, peer: Peer) {
        self.step(peer, Input::AddedAgain, None);
    }

    /// The transport that has taken on a peer which had none, or `None` if no transport will.
    pub(crate) fn routed(&mut self, peer: Peer, transport: Option<TransportId>) {
        match (self.links.get_mut(peer), transport) {
            (Some(link), Some(transport)) if link.lifecycle.is_unrouted() => {
                link.transport = transport;
                self.step(peer, Input::Routed, None);
            }
            _ => self.step(peer, Input::Unroutable, None),
        }
    }

    /// Has the connection opened, unless it is there or on its way.
    pub(crate) fn connect(&mut self, peer: Peer) -> Result<()> {
        if self.links.open(peer)?.lifecycle.is_unused() {
            self.step(peer, Input::Wanted, None);
        }
        Ok(())
    }

    /// Answers a call on `transport`. `None` if the caller waits for this node's `add_procs`.
    pub(crate) fn admit(
        &mut self,
        transport: TransportId,
        node: NodeId,
        round: Round,
    ) -> Option<Admission> {
        let Some(link) = self.links.of_node(node).next() else {
            if !node.is_member() {
                return Some(Admission::Refuse(Refusal::Deleted));
            }
            let Tombstone { rounds, refusal } = self.links.tombstone(node)?;
            return rounds.covers(round).then_some(Admission::Refuse(refusal));
        };
        if let Some(ended) = &link.ended {
            // A failed attempt says nothing about a caller that has added this node anew.
            // Refusing that too would have the two turn each other away for ever.
            let is_past = link.rounds.covers(round);
            return match ended.error {
                Error::Unreachable { .. } if is_past || ended.traffic.retries == 0 => {
                    Some(Admission::Refuse(Refusal::OtherTransport))
                }
                Error::PeerLost { .. } => is_past.then_some(Admission::Refuse(Refusal::Lost)),
                _ => is_past.then_some(Admission::Refuse(Refusal::Deleted)),
            };
        }
        let (peer, rank) = (link.peer, transport.cmp(&link.transport));
        Some(match self.transition(peer, Input::Called(rank)) {
            Some(Action::Accept) => Admission::Accept(peer),
            Some(Action::Refuse) => Admission::Refuse(Refusal::OtherTransport),
            Some(Action::Reroute(_)) => {
                self.reroute(peer, transport, Some(PeerMovedOn.into()));
                Admission::Later
            }
            _ => Admission::Later,
        })
    }

    /// The transport has connected. Its limits count only from the peer's hello on, since what is
    /// queued until then must suit any transport that takes over.
    pub(crate) fn connected(&mut self, peer: Peer, mut limits: Limits) {
        let link = self.links.get_mut(peer);
        let Some(link) = link.filter(|link| link.lifecycle.is_connecting()) else {
            return;
        };
        limits.max_frame = limits.max_frame.clamp(Limits::MIN_FRAME, MAX_FRAME);
        limits.eager_limit = limits
            .eager_limit
            .clamp(Limits::MIN_FRAME, limits.max_frame);
        limits.fetch_from = limits.fetch_from.max(limits.eager_limit + 1);
        limits.fetch_mapped_from = limits.fetch_mapped_from.max(limits.eager_limit + 1);
        limits.fetches = limits.fetches.max(1);
        limits.batch_size = limits.batch_size.min(limits.max_frame);
        link.flow().offered_limits = limits;
        self.step(peer, Input::Connected, None);
    }

    /// The connection could not be made or has ended, or the peer has broken the protocol.
    pub(crate) fn failed(&mut self, peer: Peer, mut cause: Cause) {
        let failure = match cause.downcast_ref() {
            Some(Refusal::Deleted) => Failure::Refused,
            Some(Refusal::Lost) => Failure::GivenUp,
            _ if cause.is::<HungUp>() => Failure::HungUp,
            _ => Failure::Broken,
        };
        if let Some(link) = self.links.get_mut(peer) {
            if link.lifecycle.is_connected() {
                link.flow().last_break = Some(cause.clone());
            } else if failure == Failure::GivenUp
                && let Some(earlier) = link.flow().last_break.take()
            {
                cause = GivenUpAfter(earlier).into();
            }
        }
        self.step(peer, Input::Failed(failure), Some(cause));
    }

    /// Moves a lifecycle on, and keeps what follows from its state up to date.
    pub(super) fn transition(&mut self, peer: Peer, input: Input) -> Option<Action> {
        let link = self.links.get_mut(peer)?;
        let active = &mut self.active[link.transport.0];
        *active -= usize::from(is_active(link.lifecycle));
        let action = link.lifecycle.step(input);
        *active += usize::from(is_active(link.lifecycle));
        if let Some(flow) = &mut link.flow {
            flow.refresh(link.lifecycle, &self.shared.config);
        }
        action
    }

    /// Moves a lifecycle on and carries out its action. `cause` goes with a failure.
    pub(super) fn step(&mut self, peer: Peer, input: Input, cause: Option<Cause>) {
        if let Some(action) = self.transition(peer, input) {
            self.carry_out(peer, action, cause);
        }
    }

    pub(super) fn carry_out(&mut self, peer: Peer, action: Action, cause: Option<Cause>) {
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        let (shared, transport) = (&mut self.shared, link.transport);
        shared.moved = true;
        match action {
            Action::Connect => shared.deferred.push_back(Deferred::Connect(peer)),
            Action::Open => {
                shared.notices.extend(shared.unopened.remove(&peer));
                shared.deferred.push_back(Deferred::Opened(peer));
            }
            Action::Release(_) => shared.deferred.push_back(Deferred::Release(peer, cause)),
            Action::Send(signal) => {
                let frame = match signal {
                    Signal::Hello => {
                        let window = shared.config.inbox_limit as u64;
                        Frame::Hello(link.rounds.ours, link.flow().grants.grant(window))
                    }
                    Signal::Deleting => Frame::Deleting,
                    Signal::Goodbye(receipt) => Frame::Goodbye(receipt),
                };
                link.flow().tell(shared, frame);
            }
            Action::Reroute(Reroute::Next) => {
                self.reroute(peer, TransportId(transport.0 + 1), cause);
            }
            Action::Reroute(how) => {
                if how == Reroute::NextRound {
                    link.rounds = link.rounds.next();
                }
                self.reroute(peer, transport, None);
            }
            Action::Reject(signal) => {
                let what = match signal {
                    Signal::Hello => "hello",
                    Signal::Deleting | Signal::Goodbye(_) => "goodbye",
                };
                self.failed(peer, Violation::Unexpected(what).into());
            }
            // These actions are replies, which the code that gave the input carries out.
            Action::Accept | Action::Refuse | Action::LastRead | Action::Report { .. } => {}
        }
    }

    fn reroute(&mut self, peer: Peer, first: TransportId, cause: Option<Cause>) {
        if let Some(link) = self.links.get_mut(peer) {
            let flow = link.flow();
            flow.traffic.retries += 1;
            flow.control = Default::default();
            let route = Deferred::Route { peer, first, cause };
            self.shared.deferred.push_back(route);
        }
    }

    /// Takes a handle out of the table. Returns the next one on its node, if that may now start.
    pub(super) fn forget(&mut self, peer: Peer) -> Option<Peer> {
        let (link, successor) = self.links.remove(peer);
        let forget = Deferred::Forget(peer, link.transport, link.traffic());
        self.shared.deferred.push_back(forget);
        successor
    }
}
