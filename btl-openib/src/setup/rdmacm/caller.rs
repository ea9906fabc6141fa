//! The states of the end that sends the rdma_cm request.

use std::time::{Duration, Instant};

use btl::transport::connect::Backoff;

use crate::error::CmFailure;
use crate::verbs::{CmEventKind, Rejection};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The next attempt starts at the deadline.
    Pausing,
    ResolvingAddress,
    ResolvingRoute,
    /// `heard` is whether the peer has shown, since the request left, that it is not busy.
    Requesting {
        heard: bool,
    },
    /// The request is unanswered. That is no failure if the peer is busy, so it is sent a `Probe`.
    ProbingPeer,
    /// The request lapsed while the peer was busy. The next attempt starts when it is back.
    AwaitingPeer,
    Established,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    /// Start from a fresh identifier.
    ResolveAddress,
    ResolveRoute,
    Request,
    Establish,
    ProbePeer,
    /// Drop the identifier.
    Release,
    GiveUp(CmFailure),
}

#[derive(Debug)]
pub(super) struct Caller {
    phase: Phase,
    since: Instant,
    deadline: Option<Instant>,
    /// How long the attempt took in its earlier phases.
    took: Duration,
    pub(super) backoff: Backoff,
}

impl Caller {
    pub(super) fn new(backoff: Backoff, now: Instant) -> Self {
        Self {
            phase: Phase::Pausing,
            since: now,
            deadline: Some(now),
            took: Duration::ZERO,
            backoff,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// How long one phase may take. A request has two, before and after asking the peer.
    pub(super) fn phase_timeout(&self) -> Duration {
        self.backoff.allowance() / 2
    }

    fn enter(&mut self, phase: Phase, now: Instant, step: Step) -> Step {
        if self.deadline.is_some() && self.phase != Phase::Pausing {
            self.took += now
                .saturating_duration_since(self.since)
                .min(self.phase_timeout());
        }
        let timed = !matches!(
            phase,
            Phase::ProbingPeer | Phase::AwaitingPeer | Phase::Established
        );
        (self.phase, self.since) = (phase, now);
        self.deadline = timed.then(|| now + self.phase_timeout());
        step
    }

    pub(super) fn on_time(&mut self, now: Instant) -> Step {
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return Step::Wait;
        }
        match self.phase {
            Phase::Pausing => self.enter(Phase::ResolvingAddress, now, Step::ResolveAddress),
            Phase::Requesting { heard: false } => {
                self.enter(Phase::ProbingPeer, now, Step::ProbePeer)
            }
            _ => self.on_failure(CmFailure::Silence, now),
        }
    }

    pub(super) fn on_echo(&mut self, now: Instant) -> Step {
        match self.phase {
            Phase::ProbingPeer => self.enter(Phase::Requesting { heard: true }, now, Step::Wait),
            Phase::AwaitingPeer => self.enter(Phase::ResolvingAddress, now, Step::ResolveAddress),
            _ => Step::Wait,
        }
    }

    pub(super) fn on_event<Id>(&mut self, event: &CmEventKind<Id>, now: Instant) -> Step {
        use CmEventKind as E;
        let failure = match (self.phase, event) {
            (_, E::DeviceRemoval) => return Step::GiveUp(CmFailure::DeviceRemoval),
            (_, E::TimewaitExit | E::Other(_) | E::ConnectRequest { .. }) => return Step::Wait,
            (Phase::Pausing | Phase::AwaitingPeer, _) => return Step::Wait,
            // The path is known. Whether the peer lives is for the control channel to say.
            (Phase::Established, _) => return Step::Release,
            (Phase::ResolvingAddress, E::AddressResolved) => {
                return self.enter(Phase::ResolvingRoute, now, Step::ResolveRoute);
            }
            (Phase::ResolvingRoute, E::RouteResolved) => {
                return self.enter(Phase::Requesting { heard: false }, now, Step::Request);
            }
            (Phase::Requesting { .. } | Phase::ProbingPeer, E::ConnectResponse { .. }) => {
                return self.enter(Phase::Established, now, Step::Establish);
            }
            (_, &E::AddressError { errno }) => CmFailure::Address(errno),
            (_, &E::RouteError { errno }) => CmFailure::Route(errno),
            (_, E::Unreachable { .. }) => CmFailure::Unreachable,
            (_, &E::ConnectError { errno }) => CmFailure::Connect(errno),
            (_, &E::Rejected { reason, .. }) => match reason {
                Rejection::NoListener => CmFailure::NoListener,
                Rejection::ByPeer => CmFailure::Rejected,
                Rejection::Other(code) => CmFailure::RejectedWith(code),
            },
            (_, E::Disconnected | E::AddressChange) => CmFailure::Disconnected,
            (
                _,
                E::AddressResolved | E::RouteResolved | E::ConnectResponse { .. } | E::Established,
            ) => CmFailure::OutOfTurn,
        };
        self.on_failure(failure, now)
    }

    pub(super) fn on_failure(&mut self, failure: CmFailure, now: Instant) -> Step {
        if !failure.is_worth_a_retry() {
            return Step::GiveUp(failure);
        }
        if self.phase == Phase::ProbingPeer {
            self.took = Duration::ZERO;
            return self.enter(Phase::AwaitingPeer, now, Step::Release);
        }
        self.enter(Phase::Pausing, now, Step::Wait);
        match self.backoff.failed(std::mem::take(&mut self.took)) {
            Some(pause) => {
                self.deadline = Some(now + pause);
                Step::Release
            }
            None => Step::GiveUp(failure),
        }
    }
}

#[cfg(test)]
mod tests {
    use btl::transport::connect::RetryPolicy;

    use super::*;

    type Event = CmEventKind<()>;

    fn requesting(now: Instant) -> Caller {
        let mut caller = Caller::new(Backoff::new(RetryPolicy::default(), 1), now);
        assert_eq!(caller.on_time(now), Step::ResolveAddress);
        assert_eq!(
            caller.on_event(&Event::AddressResolved, now),
            Step::ResolveRoute
        );
        assert_eq!(caller.on_event(&Event::RouteResolved, now), Step::Request);
        caller
    }

    #[test]
    fn a_request_that_lapses_while_the_peer_is_busy_costs_no_attempt() {
        let now = Instant::now();
        let (mut caller, later) = (requesting(now), now + Duration::from_secs(600));
        assert_eq!(caller.on_time(later), Step::ProbePeer);
        assert_eq!(
            caller.on_event(&Event::Unreachable { errno: 0 }, later),
            Step::Release
        );
        assert_eq!(caller.deadline(), None);
        assert_eq!(caller.on_echo(later), Step::ResolveAddress);
        assert_eq!(caller.backoff.attempts(), 0);
    }

    #[test]
    fn once_the_path_is_known_only_a_removed_device_matters() {
        let now = Instant::now();
        let mut caller = requesting(now);
        let response = Event::ConnectResponse { data: Vec::new() };
        assert_eq!(caller.on_event(&response, now), Step::Establish);
        for event in [
            response,
            Event::Disconnected,
            Event::ConnectError { errno: 0 },
        ] {
            assert_eq!(caller.on_event(&event, now), Step::Release);
            assert_eq!(caller.deadline(), None);
        }
        let removal = caller.on_event(&Event::DeviceRemoval, now);
        assert_eq!(removal, Step::GiveUp(CmFailure::DeviceRemoval));
    }
}
