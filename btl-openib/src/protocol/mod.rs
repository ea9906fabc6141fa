//! What the two ends of a connection agree on: packets, credits, the ring's layout and rail numbers.

pub(crate) mod credit;
pub(crate) mod packet;
mod rail_set;
pub(crate) mod ring;

use bytes::TryGetError;

pub(crate) use self::rail_set::{MAX_RAILS, RailSet};

/// The peer broke the protocol, and loses its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("the peer sent something that is truncated")]
    Truncated,
    #[error("the peer sent an impossible {0}")]
    Field(&'static str),
    #[error("the peer sent more packets than it had credits for")]
    NoCredit,
    #[error("the peer's set-up messages came out of turn")]
    OutOfTurn,
}

impl From<TryGetError> for Violation {
    fn from(_: TryGetError) -> Self {
        Self::Truncated
    }
}
