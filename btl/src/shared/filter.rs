//! Which messages a receive takes.

use std::ops::RangeInclusive;

use super::Delivery;
use crate::{Peer, Tag};

/// Which deliveries a caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Filter {
    Any,
    Joined,
    Tag(Tag),
    /// Every delivery from or about the peer except `Joined`, or only its messages with one tag.
    Peer(Peer, Option<Tag>),
}

impl Filter {
    /// All the filters that name the peer.
    pub(super) fn of_peer(peer: Peer) -> RangeInclusive<Self> {
        Self::Peer(peer, None)..=Self::Peer(peer, Some(Tag::new(u16::MAX)))
    }

    pub(super) fn kind(self) -> u8 {
        match self {
            Self::Any => 1,
            Self::Joined => 2,
            Self::Tag(_) => 4,
            Self::Peer(_, None) => 8,
            Self::Peer(_, Some(_)) => 16,
        }
    }

    /// Those of the `kinds` that let the delivery pass, other than `Any`.
    #[inline]
    pub(super) fn passing(delivery: &Delivery, kinds: u8) -> impl Iterator<Item = Self> + use<> {
        let (peer, tag) = (delivery.peer(), delivery.tag());
        let general = match delivery {
            Delivery::Joined { .. } => Self::Joined,
            _ => Self::Peer(peer, None),
        };
        let all = [
            Some(general),
            tag.map(Self::Tag),
            tag.map(|_| Self::Peer(peer, tag)),
        ];
        all.into_iter()
            .flatten()
            .filter(move |it| it.kind() & kinds != 0)
    }
}
