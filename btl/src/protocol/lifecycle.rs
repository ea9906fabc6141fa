//! The life of one peer handle, as a pure state machine. `docs/lifecycle.md` has its diagram.
//!
//! Inputs and time go in, and at most one action comes out of each step.

#[cfg(test)]
mod exhaustive;
mod leaving;

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use leaving::{Leaving, Ours, Theirs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lifecycle(State);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum State {
    /// No transport holds the peer: it is new, is changing transports, or waits for the end of an
    /// earlier handle on the same node. `Some` if a connection is wanted.
    Unrouted(Intent, Option<Attempt>),
    /// A transport holds the peer, and neither side has used it.
    Added {
        again: bool,
    },
    Connecting(Intent, Attempt),
    /// The transport has connected and the peer's hello is due. No message has been sent, so the
    /// connection can still be given up for another.
    Greeting(Intent, Attempt),
    Up {
        peer_is_deleting: bool,
    },
    Leaving(Leaving),
    /// The end is decided, and the transport has yet to release the peer.
    Releasing {
        end: End,
        deleted: bool,
    },
    /// The peer is gone, and the caller still has the handle.
    Ended,
}

/// What the caller wants of a peer that is not up yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Intent {
    Keep,
    /// `add_procs` was repeated, perhaps because the peer has deleted this node and will add it
    /// anew. A refusal then concerns the earlier call only.
    AddedAgain,
    Delete {
        deadline: Instant,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Attempt {
    hang_ups: u8,
}

impl Attempt {
    const FIRST: Self = Self { hang_ups: 0 };
    /// A peer may delete this node and add it again several times while it calls. One that always
    /// hangs up must not be called for ever.
    const MOST_HANG_UPS: u8 = 8;
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Input {
    /// `add_procs` has returned this handle once more.
    AddedAgain,
    /// The caller has something to send, or has called `connect`.
    Wanted,
    Delete {
        deadline: Instant,
    },
    /// The caller deletes the peer at once, with no goodbye.
    Abort,
    /// A transport has taken the peer on.
    Routed,
    /// No transport is left that reaches the peer.
    Unroutable,
    /// The peer calls, on a transport that is better than, the same as or worse than its holder.
    Called(Ordering),
    Connected,
    Failed(Failure),
    Received(Signal),
    /// A turn of a peer that [is leaving](Lifecycle::is_leaving).
    Turn(Turn),
    /// The transport has released the peer.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The peer refused the call, because it has deleted this node.
    Refused,
    /// It refused because it has lost this node.
    GivenUp,
    /// The peer dropped a connection that it had agreed to.
    HungUp,
    Broken,
}

/// The frames of the lifecycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Signal {
    Hello,
    /// The sender is deleting the receiver, and still has something to send first.
    Deleting,
    /// No message follows. It is repeated when the receipt changes.
    Goodbye(Receipt),
}

/// What a goodbye says of the messages that went the other way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Receipt {
    pub(super) received: u64,
    /// Whether its sender has seen the other goodbye, and so every message.
    pub(super) is_final: bool,
}

/// The time, and what is under way between the two nodes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub(super) now: Instant,
    /// How long to listen after the goodbye, for a peer that is about to leave too.
    pub(super) linger: Duration,
    pub(super) sending: Sending,
    /// Whether a message or a request of the peer's is half done.
    pub(super) receiving: bool,
    /// The messages that were accepted for the peer.
    pub(super) accepted: u64,
    /// The peer's messages that were delivered or reported dropped.
    pub(super) received: u64,
    /// Whether there were others, which a `close` had no handler for.
    pub(super) has_discarded: bool,
    /// Whether the peer's host holds every frame so far.
    pub(super) drained: bool,
    /// Whether [`Action::LastRead`] has just been carried out, and found the peer alive.
    pub(super) after_last_read: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sending {
    Busy,
    /// All has left, and the peer has yet to say whether it takes some long message.
    AwaitsOutcome,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Connect,
    /// Let the caller in.
    Accept,
    /// Tell the caller to use a worse transport.
    Refuse,
    /// Take the peer from its transport and offer it anew. [`Input::Routed`] or
    /// [`Input::Unroutable`] follows.
    Reroute(Reroute),
    Send(Signal),
    /// Messages may flow.
    Open,
    /// Read all that has arrived from the peer, and take another turn.
    LastRead,
    /// Take the peer from its transport for good. [`Input::Released`] follows.
    Release(End),
    /// Tell the caller. The handle is stale from here on if it was `deleted`.
    Report {
        end: End,
        deleted: bool,
    },
    /// The peer sent this signal out of turn.
    Reject(Signal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reroute {
    /// Call once more.
    Same,
    /// Call as a node that has added the peer anew.
    NextRound,
    /// The transport cannot connect.
    Next,
    /// The peer calls on a worse transport.
    Follow,
}

/// How a peer's life ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum End {
    /// No message went either way, and none was waiting to.
    Unused,
    Goodbye(Receipt),
    /// The peer is alive, holds every message and has not said goodbye.
    Held,
    /// The peer had deleted this node before they connected.
    Refused,
    /// No transport reaches the peer. That is reported only if a connection was `wanted`.
    Unreachable {
        wanted: bool,
    },
    /// The connection ended without a goodbye.
    Broken,
    TimedOut,
    Aborted,
    /// It had ended, and the caller had been told, before the deletion.
    Reported,
}

/// What the caller may do with a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Open,
    Deleting,
    PeerLeft,
    Ended,
}

impl Lifecycle {
    pub(super) const NEW: Self = Self(State::Unrouted(Intent::Keep, None));

    pub(super) fn step(&mut self, input: Input) -> Option<Action> {
        let (state, action) = match input {
            Input::AddedAgain => (self.0.added_again(), None),
            Input::Wanted => self.0.wanted(),
            Input::Delete { deadline } => self.0.delete(deadline),
            Input::Abort => self.0.abort(),
            Input::Routed => self.0.routed(),
            Input::Unroutable => match self.0 {
                State::Unrouted(_, wanted) => self.0.release(End::Unreachable {
                    wanted: wanted.is_some(),
                }),
                state => (state, None),
            },
            Input::Called(rank) => self.0.called(rank),
            Input::Connected => match self.0 {
                State::Connecting(intent, attempt) => (
                    State::Greeting(intent, attempt),
                    Some(Action::Send(Signal::Hello)),
                ),
                state => (state, None),
            },
            Input::Failed(failure) => self.0.failed(failure),
            Input::Received(signal) => self.0.received(signal),
            Input::Turn(turn) => self.0.turn(&turn),
            Input::Released => match self.0 {
                State::Releasing { end, deleted } => {
                    (State::Ended, Some(Action::Report { end, deleted }))
                }
                state => (state, None),
            },
        };
        self.0 = state;
        action
    }

    pub(super) fn standing(self) -> Standing {
        match self.0 {
            state if state.is_deleted() => Standing::Deleting,
            State::Leaving(_)
            | State::Releasing {
                end: End::Goodbye(_) | End::Refused,
                ..
            } => Standing::PeerLeft,
            State::Ended => Standing::Ended,
            _ => Standing::Open,
        }
    }

    /// Whether the handle is over or soon will be, so that `add_procs` must make a new one.
    pub(super) fn is_departing(self) -> bool {
        self.standing() != Standing::Open
            || matches!(
                self.0,
                State::Releasing { .. }
                    | State::Up {
                        peer_is_deleting: true
                    }
            )
    }

    #[inline]
    pub(super) fn is_deleted(self) -> bool {
        self.0.is_deleted()
    }

    pub(super) fn is_unrouted(self) -> bool {
        matches!(self.0, State::Unrouted(..))
    }

    /// Whether neither side has asked for a connection.
    pub(super) fn is_unused(self) -> bool {
        matches!(self.0, State::Added { .. } | State::Unrouted(_, None))
    }

    /// Whether the transport is making a connection.
    pub(super) fn is_connecting(self) -> bool {
        matches!(self.0, State::Connecting(..))
    }

    /// Whether the transport carries frames.
    #[inline]
    pub(super) fn is_connected(self) -> bool {
        matches!(
            self.0,
            State::Greeting(..) | State::Up { .. } | State::Leaving(_)
        )
    }

    /// Whether both sides have said hello, and the connection has not ended.
    #[inline]
    pub(super) fn is_open(self) -> bool {
        match self.0 {
            State::Up { .. } | State::Leaving(Leaving::Answering { .. }) => true,
            State::Leaving(Leaving::Deleting { theirs, .. }) => theirs != Theirs::HelloDue,
            _ => false,
        }
    }

    /// Whether messages flow, and neither side has begun its goodbye.
    #[inline]
    pub(super) fn is_up(self) -> bool {
        matches!(self.0, State::Up { .. })
    }

    /// Whether it needs an [`Input::Turn`] now and then, since nothing signals time or draining.
    #[inline]
    pub(super) fn is_leaving(self) -> bool {
        match self.0 {
            State::Leaving(_) => true,
            State::Releasing { .. } => false,
            state => state.is_deleted(),
        }
    }

    /// Whether [`Turn::drained`] matters.
    pub(super) fn has_said_goodbye(self) -> bool {
        matches!(self.0, State::Leaving(leaving) if matches!(leaving.ours(), Ours::Said { .. }))
    }

    /// Whether each node is deleting the other, and the peer has more to send first.
    #[inline]
    pub(super) fn are_both_deleting(self) -> bool {
        matches!(
            self.0,
            State::Leaving(Leaving::Deleting {
                theirs: Theirs::Deleting,
                ..
            })
        )
    }
}

type Next = (State, Option<Action>);

impl State {
    #[inline]
    fn is_deleted(self) -> bool {
        match self {
            Self::Unrouted(intent, _) | Self::Connecting(intent, _) | Self::Greeting(intent, _) => {
                matches!(intent, Intent::Delete { .. })
            }
            Self::Leaving(leaving) => matches!(leaving, Leaving::Deleting { .. }),
            Self::Releasing { deleted, .. } => deleted,
            Self::Added { .. } | Self::Up { .. } | Self::Ended => false,
        }
    }

    fn release(self, end: End) -> Next {
        let deleted = self.is_deleted();
        (Self::Releasing { end, deleted }, Some(Action::Release(end)))
    }

    fn added_again(self) -> Self {
        match self {
            Self::Added { .. } => Self::Added { again: true },
            Self::Connecting(Intent::Keep, attempt) => {
                Self::Connecting(Intent::AddedAgain, attempt)
            }
            Self::Greeting(Intent::Keep, attempt) => Self::Greeting(Intent::AddedAgain, attempt),
            state => state,
        }
    }

    /// The intent and the attempt of a peer that a transport holds and has not connected.
    fn unconnected(self) -> Option<(Intent, Attempt)> {
        match self {
            Self::Added { again: false } => Some((Intent::Keep, Attempt::FIRST)),
            Self::Added { again: true } => Some((Intent::AddedAgain, Attempt::FIRST)),
            Self::Connecting(intent, attempt) => Some((intent, attempt)),
            _ => None,
        }
    }

    fn wanted(self) -> Next {
        match (self, self.unconnected()) {
            (Self::Added { .. }, Some((intent, attempt))) => {
                (Self::Connecting(intent, attempt), Some(Action::Connect))
            }
            (Self::Unrouted(intent, None), _) => {
                (Self::Unrouted(intent, Some(Attempt::FIRST)), None)
            }
            _ => (self, None),
        }
    }

    fn routed(self) -> Next {
        match self {
            Self::Unrouted(intent, Some(attempt)) => {
                (Self::Connecting(intent, attempt), Some(Action::Connect))
            }
            Self::Unrouted(_, None) => (Self::Added { again: false }, None),
            _ => (self, None),
        }
    }

    /// Both ends only ever move to a worse transport, so they end up on the same one.
    fn called(self, rank: Ordering) -> Next {
        let Some((intent, attempt)) = self.unconnected() else {
            return (self, None);
        };
        match rank {
            Ordering::Less => (self, Some(Action::Refuse)),
            Ordering::Equal => (Self::Connecting(intent, attempt), Some(Action::Accept)),
            Ordering::Greater => (
                Self::Unrouted(intent, Some(attempt)),
                Some(Action::Reroute(Reroute::Follow)),
            ),
        }
    }

    fn delete(self, deadline: Instant) -> Next {
        // A second deletion can only bring the deadline forward.
        let deadline = self.deadline().map_or(deadline, |set| set.min(deadline));
        let intent = Intent::Delete { deadline };
        let deleting = |ours, theirs| {
            Self::Leaving(Leaving::Deleting {
                deadline,
                ours,
                theirs,
            })
        };
        let state = match self {
            Self::Leaving(Leaving::Deleting { ours, theirs, .. }) => deleting(ours, theirs),
            Self::Added { .. } | Self::Unrouted(_, None) => return Self::deleted(End::Unused),
            Self::Ended => return Self::deleted(End::Reported),
            Self::Unrouted(_, wanted) => Self::Unrouted(intent, wanted),
            Self::Connecting(_, attempt) => Self::Connecting(intent, attempt),
            Self::Greeting(_, attempt) => Self::Greeting(intent, attempt),
            Self::Up { peer_is_deleting } => deleting(
                Ours::Unannounced,
                match peer_is_deleting {
                    true => Theirs::Deleting,
                    false => Theirs::Open,
                },
            ),
            Self::Leaving(leaving) => deleting(
                match leaving.ours() {
                    Ours::Sending => Ours::Unannounced,
                    ours => ours,
                },
                leaving.theirs(),
            ),
            Self::Releasing { end, .. } => Self::Releasing { end, deleted: true },
        };
        (state, None)
    }

    fn abort(self) -> Next {
        match self {
            Self::Releasing { end, .. } => (Self::Releasing { end, deleted: true }, None),
            Self::Ended => Self::deleted(End::Reported),
            _ => Self::deleted(End::Aborted),
        }
    }

    /// The caller's deletion ends the peer at once.
    fn deleted(end: End) -> Next {
        let state = Self::Releasing { end, deleted: true };
        (state, Some(Action::Release(end)))
    }

    /// When the deletion that is under way gives up.
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Unrouted(Intent::Delete { deadline }, _)
            | Self::Connecting(Intent::Delete { deadline }, _)
            | Self::Greeting(Intent::Delete { deadline }, _)
            | Self::Leaving(Leaving::Deleting { deadline, .. }) => Some(deadline),
            _ => None,
        }
    }

    fn failed(self, failure: Failure) -> Next {
        match self {
            Self::Connecting(intent, attempt) => self.not_connected(intent, attempt, failure),
            Self::Greeting(intent, attempt) => self.not_connected(intent, attempt, Failure::HungUp),
            Self::Up { .. } => self.release(End::Broken),
            Self::Leaving(leaving) => self.release(match leaving.theirs() {
                Theirs::HelloDue => End::Unused,
                Theirs::Open | Theirs::Deleting => End::Broken,
                Theirs::Said(receipt) => End::Goodbye(receipt),
            }),
            _ => (self, None),
        }
    }

    fn not_connected(self, intent: Intent, attempt: Attempt, failure: Failure) -> Next {
        let (intent, attempt, how) = match (failure, intent, attempt) {
            (Failure::Refused | Failure::GivenUp, Intent::AddedAgain, _) => {
                (Intent::Keep, Attempt::FIRST, Reroute::NextRound)
            }
            (Failure::Refused, ..) => return self.release(End::Refused),
            (Failure::GivenUp, ..) => return self.release(End::Broken),
            // The peer may have deleted this node just then. Calling again finds that out.
            (Failure::HungUp, _, Attempt { hang_ups }) if hang_ups < Attempt::MOST_HANG_UPS => {
                let hang_ups = hang_ups + 1;
                (intent, Attempt { hang_ups }, Reroute::Same)
            }
            (Failure::HungUp | Failure::Broken, ..) => (intent, attempt, Reroute::Next),
        };
        (
            Self::Unrouted(intent, Some(attempt)),
            Some(Action::Reroute(how)),
        )
    }

    fn received(self, signal: Signal) -> Next {
        let up = |peer_is_deleting| Self::Up { peer_is_deleting };
        let state = match (self, signal) {
            (Self::Greeting(Intent::Delete { deadline }, _), Signal::Hello) => {
                Self::Leaving(Leaving::Deleting {
                    deadline,
                    ours: Ours::Unannounced,
                    theirs: Theirs::Open,
                })
            }
            (Self::Greeting(..), Signal::Hello) => up(false),
            (Self::Up { .. }, Signal::Deleting) => up(true),
            (Self::Up { .. }, Signal::Goodbye(receipt)) => Self::Leaving(Leaving::Answering {
                ours: Ours::Sending,
                receipt,
            }),
            (Self::Leaving(leaving), _) => match leaving.received(signal) {
                Some(leaving) => Self::Leaving(leaving),
                None => return (self, Some(Action::Reject(signal))),
            },
            _ => return (self, Some(Action::Reject(signal))),
        };
        (state, (signal == Signal::Hello).then_some(Action::Open))
    }

    fn turn(self, turn: &Turn) -> Next {
        match self {
            // The peer may be up already, and have sent messages, so it is owed a goodbye.
            Self::Greeting(Intent::Delete { deadline }, _) if turn.sending == Sending::Done => {
                let leaving = Leaving::Deleting {
                    deadline,
                    ours: Ours::Unannounced,
                    theirs: Theirs::HelloDue,
                };
                Self::Leaving(leaving).turn(turn)
            }
            Self::Unrouted(Intent::Delete { deadline }, _)
            | Self::Connecting(Intent::Delete { deadline }, _)
            | Self::Greeting(Intent::Delete { deadline }, _) => match turn.sending {
                Sending::Done => self.release(End::Unused),
                _ if turn.now >= deadline => self.release(End::TimedOut),
                _ => (self, None),
            },
            Self::Leaving(mut leaving) => match leaving.turn(turn) {
                Some(Action::Release(end)) => self.release(end),
                action => (Self::Leaving(leaving), action),
            },
            _ => (self, None),
        }
    }
}
