//! The keys and rights of registered memory.

use std::ops::BitOr;

/// The key with which local work requests name a registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct LocalKey(pub u32);

/// The key with which a peer names a registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteKey(pub u32);

/// What may be done to memory, beyond reading it locally. Combine with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access(u32);

impl Access {
    /// The local device may only read.
    pub const NONE: Self = Self(0);
    /// Receives, reads and atomics may land here. Remote writes and atomics require it too.
    pub const LOCAL_WRITE: Self = Self(1);
    /// Peers may write.
    pub const REMOTE_WRITE: Self = Self(2);
    /// Peers may read.
    pub const REMOTE_READ: Self = Self(4);
    /// Peers may use atomics.
    pub const REMOTE_ATOMIC: Self = Self(8);
    /// The device may write the bytes in any order, if it can. Only for memory that is read after
    /// a completion, never for memory that is polled.
    pub const RELAXED: Self = Self(1 << 20);

    /// Whether all of `other` is allowed.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// All but `other`.
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The value as `ibv_access_flags`.
    pub fn bits(self) -> u32 {
        self.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
