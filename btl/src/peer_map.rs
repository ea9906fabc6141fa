//! A module's table of what it keeps for each peer.

use crate::Peer;

/// A map from [`Peer`] to `T` in which a look-up is one array access. A stale handle finds nothing.
#[derive(Debug)]
pub struct PeerMap<T> {
    slots: Vec<Option<(Peer, T)>>,
    len: usize,
}

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            len: 0,
        }
    }
}

impl<T> PeerMap<T> {
    /// How many peers have an entry.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no peer has an entry.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Sets the peer's entry, in place of any with the same [`Peer::index`].
    pub fn insert(&mut self, peer: Peer, value: T) {
        if self.slots.len() <= peer.index() {
            if self.slots.capacity() <= peer.index() {
                // Doubling would leave as much unused as the peers themselves take.
                let wanted = peer.index() + peer.index() / 8 + 4;
                self.slots.reserve_exact(wanted - self.slots.len());
            }
            self.slots.resize_with(peer.index() + 1, || None);
        }
        if self.slots[peer.index()].replace((peer, value)).is_none() {
            self.len += 1;
        }
    }

    /// Takes the peer's entry out.
    pub fn remove(&mut self, peer: Peer) -> Option<T> {
        let slot = self.slots.get_mut(peer.index())?;
        let (_, value) = slot.take_if(|(held, _)| *held == peer)?;
        self.len -= 1;
        Some(value)
    }

    /// The peer's entry.
    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&T> {
        match self.slots.get(peer.index())? {
            Some((held, value)) if *held == peer => Some(value),
            _ => None,
        }
    }

    /// The peer's entry, to change.
    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut T> {
        match self.slots.get_mut(peer.index())? {
            Some((held, value)) if *held == peer => Some(value),
            _ => None,
        }
    }

    /// The peer that has this [`Peer::index`], if it has an entry.
    #[inline]
    pub fn peer_at(&self, index: usize) -> Option<Peer> {
        self.slots.get(index)?.as_ref().map(|(peer, _)| *peer)
    }

    /// All entries, in order of index.
    pub fn iter(&self) -> impl Iterator<Item = (Peer, &T)> {
        self.slots.iter().flatten().map(|(peer, v)| (*peer, v))
    }

    /// All entries, in order of index, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Peer, &mut T)> {
        self.slots.iter_mut().flatten().map(|(peer, v)| (*peer, v))
    }
}
