//! Handles for peers, and the tags that messages carry.

use std::fmt;

/// A handle for a peer, from `Node::add_procs`.
///
/// It means something only to the node that issued it. Once the peer is deleted the handle is
/// stale for good: using it is an error, even after another peer has taken its place.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer {
    index: u32,
    generation: u32,
}

impl Peer {
    /// The bit of a generation that marks a client.
    pub(crate) const CLIENT: u32 = 1 << 31;

    pub(crate) const fn new(index: u32, generation: u32) -> Self {
        Self { index, generation }
    }

    /// Whether it is, or was, the handle of a service's client.
    pub(crate) const fn is_client(self) -> bool {
        self.generation & Self::CLIENT != 0
    }

    /// A handle that no node issued, for testing a transport's parts on their own.
    #[cfg(any(test, feature = "testing"))]
    pub const fn for_tests(index: u32) -> Self {
        Self::new(index, 0)
    }

    /// A small number that no other current peer of the node has, for indexing a table.
    ///
    /// A node that has deleted no peer numbers them from 0 in the order they were added.
    #[inline]
    pub const fn index(self) -> usize {
        self.index as usize
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({}, generation {})", self.index, self.generation)
    }
}

/// A number that travels with a message and tells the receiver what it is.
///
/// All 65,536 values are the application's. Constants of this type work in patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(u32);

impl Tag {
    /// Set in tags that the library's own layers, such as byte streams, use among themselves.
    const RESERVED: u32 = 1 << 16;
    pub(crate) const MASK: u32 = Self::RESERVED | 0xffff;

    /// The tag with this number.
    pub const fn new(number: u16) -> Self {
        Self(number as u32)
    }

    /// The tag's number.
    pub const fn get(self) -> u16 {
        self.0 as u16
    }

    /// A tag that equals none that an application can make.
    pub(crate) const fn reserved(number: u16) -> Self {
        Self(Self::RESERVED | number as u32)
    }

    /// For messages of those layers that nobody misses if the receiver has left.
    pub(crate) const ADVISORY: Self = Self::reserved(0);

    pub(crate) const fn is_advisory(self) -> bool {
        self.0 == Self::ADVISORY.0
    }

    pub(crate) const fn is_reserved(self) -> bool {
        self.0 & Self::RESERVED != 0
    }

    #[inline]
    pub(crate) const fn to_bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) const fn from_bits(bits: u32) -> Self {
        Self(bits & Self::MASK)
    }
}

impl From<u16> for Tag {
    fn from(number: u16) -> Self {
        Self::new(number)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tag {}", self.get())
    }
}

/// Names one operation in flight. A node never issues the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(pub(crate) u64);

impl OpId {
    /// An id that no node issued, for testing a transport's parts on their own.
    #[cfg(any(test, feature = "testing"))]
    pub const fn for_tests(number: u64) -> Self {
        Self(number)
    }
}
