//! Some of the rails that reach a peer.

/// The most rails that one connection uses.
pub(crate) const MAX_RAILS: usize = 4;

/// Rails by their *position* among those that reach a peer, which is the same at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailSet(pub(crate) u8);

impl RailSet {
    pub(crate) fn of(positions: impl Iterator<Item = usize>) -> Self {
        Self(positions.map(|position| 1 << position).sum())
    }

    pub(crate) fn contains(self, position: usize) -> bool {
        position < MAX_RAILS && self.0 & 1 << position != 0
    }

    pub(crate) fn without(self, position: usize) -> Self {
        Self(self.0 & !(1 << position))
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (0..MAX_RAILS).filter(move |&position| self.contains(position))
    }

    /// The rail that carries packets.
    pub(crate) fn first(self) -> Option<usize> {
        self.iter().next()
    }
}
