//! The decisions of one call: events and time go in, actions come out.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::handshake::Verdict;
use super::{Backoff, RetryPolicy, Setback, Trouble};
use crate::transport::Refusal;

/// The head start that each address has on the next.
pub(super) const STAGGER: Duration = Duration::from_millis(250);
/// After this many addresses the head start shrinks to a tenth, or a host with dozens of them would
/// take too long.
const FULLY_STAGGERED: u32 = 8;

/// An address is published only once it listens, so refusals on this host mean that it has closed.
/// They are given this long to prove otherwise.
const LOCAL_RETRY_TIME: Duration = Duration::from_millis(800);

/// The place of an address among those of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RouteId(pub(super) usize);

/// What happened to the socket of a route.
#[derive(Clone, Debug)]
pub(super) enum Event {
    /// It connected, and took the greeting.
    Greeted,
    /// The other host has acknowledged the greeting, or the peer has answered it.
    Delivered,
    Answered(Verdict),
    Broke(Trouble),
    /// The peer's process, on this host, has ended.
    PeerGone,
}

/// What to do for a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Connect a new socket and greet.
    Open(RouteId),
    /// Report [`Event::Delivered`], or a time-out.
    CheckDelivery(RouteId),
    Close(RouteId),
}

#[derive(Clone, Debug)]
pub(super) enum State {
    Calling,
    /// Confirm on this route's socket.
    Welcomed(RouteId),
    Failed(Failure),
}

#[derive(Clone, Debug)]
pub(super) enum Failure {
    Refused(Refusal),
    PeerExhausted,
    Gone,
    /// The budget and last trouble of every route.
    Unreachable(Vec<(Backoff, Trouble)>),
}

#[derive(Clone, Debug)]
enum Stage {
    Resting {
        until: Instant,
    },
    Connecting {
        since: Instant,
    },
    /// A listener with a full backlog may let the connection look made and yet drop it.
    Greeted {
        since: Instant,
    },
    /// The listener may be busy for as long as it likes; keepalive watches its host.
    Delivered {
        since: Instant,
    },
    Abandoned(Trouble),
}

#[derive(Debug)]
struct Route {
    stage: Stage,
    backoff: Backoff,
    last_setback: Option<Setback>,
}

impl Route {
    fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Resting { until } => Some(until),
            Stage::Connecting { since } | Stage::Greeted { since } => {
                Some(since + self.backoff.allowance())
            }
            Stage::Delivered { .. } | Stage::Abandoned(_) => None,
        }
    }
}

/// A call to one peer. Its addresses race, each with a budget of its own.
#[derive(Debug)]
pub(super) struct Dial {
    state: State,
    routes: Vec<Route>,
    actions: VecDeque<Action>,
    same_network: bool,
    refused_since: Option<Instant>,
}

impl Dial {
    pub(super) fn new(
        routes: usize,
        policy: RetryPolicy,
        same_network: bool,
        seeds: &mut fastrand::Rng,
        now: Instant,
    ) -> Self {
        let route = |place: u32| Route {
            stage: Stage::Resting {
                until: now
                    + STAGGER * place.min(FULLY_STAGGERED)
                    + STAGGER / 10 * place.saturating_sub(FULLY_STAGGERED),
            },
            backoff: Backoff::new(policy, seeds.u64(..)),
            last_setback: None,
        };
        Self {
            state: State::Calling,
            routes: (0..routes as u32).map(route).collect(),
            actions: VecDeque::new(),
            same_network,
            refused_since: None,
        }
    }

    pub(super) fn state(&self) -> &State {
        &self.state
    }

    pub(super) fn failures(&self, route: RouteId) -> u32 {
        self.routes[route.0].backoff.attempts()
    }

    pub(super) fn last_setback(&self, route: RouteId) -> Option<Setback> {
        self.routes[route.0].last_setback
    }

    /// Whether every other route has failed at least once.
    pub(super) fn others_have_failed(&self, route: RouteId) -> bool {
        let mut others = (0..self.routes.len())
            .map(RouteId)
            .filter(|&it| it != route);
        others.all(|it| self.failures(it) > 0)
    }

    /// When [`Dial::tick`] has something to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let calling = matches!(self.state, State::Calling);
        (self.routes.iter().filter_map(Route::deadline).min()).filter(|_| calling)
    }

    pub(super) fn next_action(&mut self) -> Option<Action> {
        let calling = matches!(self.state, State::Calling);
        self.actions.pop_front().filter(|_| calling)
    }

    pub(super) fn tick(&mut self, now: Instant) {
        for id in (0..self.routes.len()).map(RouteId) {
            let route = &mut self.routes[id.0];
            if route.deadline().is_none_or(|due| due > now) {
                continue;
            }
            match route.stage {
                Stage::Resting { .. } => {
                    route.stage = Stage::Connecting { since: now };
                    self.actions.push_back(Action::Open(id));
                }
                Stage::Greeted { .. } => self.actions.push_back(Action::CheckDelivery(id)),
                _ => self.handle(id, Event::Broke(Trouble::Setback(Setback::TimedOut)), now),
            }
        }
    }

    /// Any event is allowed in any state; one that makes no sense there changes nothing.
    pub(super) fn handle(&mut self, id: RouteId, event: Event, now: Instant) {
        let State::Calling = self.state else { return };
        let route = &mut self.routes[id.0];
        let (since, greeted) = match route.stage {
            Stage::Connecting { since } => (since, false),
            Stage::Greeted { since } | Stage::Delivered { since } => (since, true),
            Stage::Resting { .. } | Stage::Abandoned(_) => return,
        };
        match (event, greeted) {
            (Event::Greeted, false) => route.stage = Stage::Greeted { since: now },
            (Event::Delivered, true) => route.stage = Stage::Delivered { since },
            (Event::Answered(verdict), true) => match verdict {
                Verdict::Welcome => self.state = State::Welcomed(id),
                Verdict::Refused(why) => self.state = State::Failed(Failure::Refused(why)),
                Verdict::Exhausted => self.state = State::Failed(Failure::PeerExhausted),
            },
            (Event::Broke(trouble), _) => self.broke(id, trouble, since, now),
            (Event::PeerGone, _) => self.state = State::Failed(Failure::Gone),
            (Event::Greeted, true) | (Event::Delivered | Event::Answered(_), false) => {}
        }
    }

    fn broke(&mut self, id: RouteId, trouble: Trouble, since: Instant, now: Instant) {
        self.actions.push_back(Action::Close(id));
        let refused = matches!(trouble, Trouble::Setback(Setback::Refused));
        self.refused_since = refused.then(|| self.refused_since.unwrap_or(now));
        let closed = |first| now.duration_since(first) >= LOCAL_RETRY_TIME;
        if self.same_network && self.refused_since.is_some_and(closed) {
            self.state = State::Failed(Failure::Gone);
            return;
        }

        let route = &mut self.routes[id.0];
        route.stage = match (route.backoff.failed(now.duration_since(since)), trouble) {
            (Some(pause), Trouble::Setback(setback)) => {
                route.last_setback = Some(setback);
                Stage::Resting { until: now + pause }
            }
            (_, trouble) => Stage::Abandoned(trouble),
        };
        self.hurry_next(now);

        let ends = self.routes.iter().map(|route| match &route.stage {
            Stage::Abandoned(trouble) => Some((route.backoff.clone(), trouble.clone())),
            _ => None,
        });
        if let Some(ends) = ends.collect() {
            self.state = State::Failed(Failure::Unreachable(ends));
        }
    }

    /// Starts the next route at once, since the one before it has failed.
    fn hurry_next(&mut self, now: Instant) {
        let untried = |route: &&mut Route| {
            matches!(route.stage, Stage::Resting { .. }) && route.backoff.attempts() == 0
        };
        if let Some(route) = self.routes.iter_mut().find(untried) {
            route.stage = Stage::Resting { until: now };
        }
    }
}

#[cfg(test)]
mod tests;
