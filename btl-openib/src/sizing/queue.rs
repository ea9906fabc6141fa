//! The names of a device's completion queues.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::verbs::CqTag;

/// One of a device's pairs of completion queues. A number is used again once its pair is freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CqPairId(pub(super) u32);

impl CqPairId {
    /// The pair that lasts as long as the device.
    pub(crate) const FIRST: Self = Self(0);

    /// The pair that an event names.
    pub(crate) fn from_tag(tag: CqTag) -> Self {
        Self(tag.0 >> 1)
    }
}

/// One of the two completion queues of a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Receives of small messages.
    Hp,
    /// Other receives, and all sends.
    Lp,
}

impl Queue {
    /// Both, in the order they are grown and polled.
    pub(crate) const BOTH: [Self; 2] = [Self::Hp, Self::Lp];

    /// The queue that an asynchronous event names.
    pub(crate) fn from_tag(tag: CqTag) -> Self {
        if tag.0 & 1 == Self::Hp as u32 {
            Self::Hp
        } else {
            Self::Lp
        }
    }

    pub(super) fn tag(self, pair: CqPairId) -> CqTag {
        CqTag(pair.0 << 1 | self as u32)
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hp => "high-priority (HP)",
            Self::Lp => "low-priority (LP)",
        })
    }
}

/// A value for each [`Queue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PerQueue<T>(pub(super) [T; 2]);

impl<T> PerQueue<T> {
    pub(crate) fn from_fn(value: impl FnMut(Queue) -> T) -> Self {
        Self(Queue::BOTH.map(value))
    }
}

impl<T> Index<Queue> for PerQueue<T> {
    type Output = T;

    fn index(&self, queue: Queue) -> &T {
        &self.0[queue as usize]
    }
}

impl<T> IndexMut<Queue> for PerQueue<T> {
    fn index_mut(&mut self, queue: Queue) -> &mut T {
        &mut self.0[queue as usize]
    }
}
