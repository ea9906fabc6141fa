//! What peers may do to a region.

use std::fmt;
use std::ops::BitOr;

/// What the holders of a region's key may do. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// Allows `get`.
    pub const READ: Self = Self(1);
    /// Allows `put`.
    pub const WRITE: Self = Self(2);
    /// Allows `fetch_add` and `compare_swap`.
    pub const ATOMIC: Self = Self(4);
    /// Allows everything.
    pub const ALL: Self = Self(7);

    /// Whether every right in `other` is among these.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) const fn to_bits(self) -> u8 {
        self.0
    }

    pub(crate) const fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rights = [
            (Self::READ, "read"),
            (Self::WRITE, "write"),
            (Self::ATOMIC, "atomic"),
        ];
        let held = rights.iter().filter(|(right, _)| self.contains(*right));
        match held
            .map(|(_, name)| *name)
            .collect::<Vec<_>>()
            .join("+")
            .as_str()
        {
            "" => f.write_str("no"),
            names => f.write_str(names),
        }
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Access({self})")
    }
}
