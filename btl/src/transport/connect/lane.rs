//! Further connections to one peer.

/// Tells the connections to one peer apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane(pub u8);

impl Lane {
    /// The connection that [`Connector::connect`](super::Connector::connect) makes.
    pub const MAIN: Self = Self(0);
}
