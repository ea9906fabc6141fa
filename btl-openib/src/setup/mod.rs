//! The states of a connection.
//!
//! ```text
//! Idle ─▶ Calling ─▶ Offered ─▶ Routing ─▶ Confirming ─▶ Validating ─▶ Connected
//!   └────────────────▶ ▲           any state ─▶ Failed
//!                      └── again, without a rail that does not work
//! ```
//!
//! Once the control channel is open both ends do the same, so it does not matter who called. No
//! state that waits for the peer's program has a deadline: the channel lasts while the peer lives,
//! however busy it is.

pub(crate) mod message;
pub(crate) mod rdmacm;

use btl::transport::Cause;

use crate::protocol::Violation;

#[derive(Clone, Debug)]
pub(crate) enum State {
    Idle,
    Calling,
    /// This end's queue pairs exist, and the peer has been told of them.
    Offered,
    /// The peer's are known, and the paths are being found.
    Routing {
        peer_ready: bool,
    },
    /// This end can receive, and waits to hear that the peer can.
    Confirming,
    /// Both can, and the first rail has yet to carry something.
    Validating,
    Connected,
    /// For good, with the first cause.
    Failed(Cause),
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// The node has something to send.
    Wanted,
    Opened,
    PeerOffered,
    Routed,
    PeerReady,
    Validated,
    /// A rail of this end's offer is left out.
    FewerRails,
    Broke(Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Call,
    /// Create the queue pairs and describe them to the peer.
    Offer,
    Route,
    /// Move the queue pairs to RTS and tell the peer.
    Activate,
    /// Send an empty write on each rail.
    Validate,
    ReportConnected,
    ReportFailed,
}

impl State {
    pub(crate) fn step(&mut self, event: Event) -> &'static [Action] {
        use Action::*;
        let routing = |peer_ready| Self::Routing { peer_ready };
        let (next, actions): (_, &[_]) = match (&*self, event) {
            (Self::Failed(_), _) => return &[],
            (_, Event::Broke(cause)) => (Self::Failed(cause), &[ReportFailed]),
            (Self::Idle, Event::Wanted) => (Self::Calling, &[Call]),
            (_, Event::Wanted) => return &[],
            (Self::Idle | Self::Calling, Event::Opened) => (Self::Offered, &[Offer]),
            (Self::Offered, Event::PeerOffered) => (routing(false), &[Route]),
            (Self::Routing { peer_ready: false }, Event::PeerReady) => (routing(true), &[]),
            (Self::Routing { peer_ready: false }, Event::Routed) => (Self::Confirming, &[Activate]),
            (Self::Routing { peer_ready: true }, Event::Routed) => {
                (Self::Validating, &[Activate, Validate])
            }
            (Self::Confirming, Event::PeerReady) => (Self::Validating, &[Validate]),
            (Self::Validating, Event::Validated) => (Self::Connected, &[ReportConnected]),
            (
                Self::Offered | Self::Routing { .. } | Self::Confirming | Self::Validating,
                Event::FewerRails,
            ) => (Self::Offered, &[Offer]),
            // A peer's first packet can overtake its `Ready` message, and rdma_cm may find a path
            // twice.
            (Self::Validating | Self::Connected, Event::PeerReady) => return &[],
            (Self::Confirming | Self::Validating | Self::Connected, Event::Routed) => return &[],
            _ => (Self::Failed(Violation::OutOfTurn.into()), &[ReportFailed]),
        };
        *self = next;
        actions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every order of seven events.
    fn orders() -> impl Iterator<Item = [Event; 7]> {
        (0..7u32.pow(7)).map(|order| {
            std::array::from_fn(|place| match order / 7u32.pow(place as u32) % 7 {
                0 => Event::Wanted,
                1 => Event::Opened,
                2 => Event::PeerOffered,
                3 => Event::Routed,
                4 => Event::PeerReady,
                5 => Event::Validated,
                _ => Event::Broke(Violation::NoCredit.into()),
            })
        })
    }

    #[test]
    fn nothing_happens_twice_or_before_both_ends_are_ready() {
        for events in orders() {
            let (mut state, mut done, mut peer_ready) = (State::Idle, Vec::new(), false);
            for event in events {
                peer_ready |= matches!(event, Event::PeerReady);
                for action in state.step(event) {
                    assert!(!done.contains(action) && !done.contains(&Action::ReportFailed));
                    if *action == Action::ReportConnected {
                        assert!(
                            peer_ready && done.ends_with(&[Action::Activate, Action::Validate])
                        );
                    }
                    done.push(*action);
                }
            }
        }
    }

    #[test]
    fn a_failure_keeps_its_first_cause() {
        let mut state = State::Calling;
        state.step(Event::Broke(Violation::Field("first").into()));
        assert!(orders().flatten().all(|event| state.step(event).is_empty()));
        assert!(matches!(state, State::Failed(cause) if cause.to_string().contains("first")));
    }
}
