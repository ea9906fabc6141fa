//! Bulk and one-sided work that a module does on a peer's memory.

use std::ops::Deref;

use super::Cause;
use crate::Buffer;

/// What a peer's module needs in order to reach offered or exported memory, such as an address
/// and a remote key. The node carries it from one module to the other and reads none of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    len: u8,
    bytes: [u8; Self::MAX_LEN],
}

impl Ticket {
    /// The most bytes a ticket can hold.
    pub const MAX_LEN: usize = 95;

    /// A ticket of these bytes, unless they are too many.
    pub fn new(content: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::MAX_LEN];
        bytes.get_mut(..content.len())?.copy_from_slice(content);
        let len = content.len() as u8;
        Some(Self { len, bytes })
    }
}

impl Deref for Ticket {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Ticket({} bytes)", self.len)
    }
}

/// One operation for [`Module::start`](super::Module::start).
///
/// A module is given atomics only if its peer's [`Export`] said that it can do them.
#[derive(Debug)]
pub enum Work {
    /// Fill this buffer, the *landing*, from the peer's memory. It is writable.
    Get(Buffer),
    /// Write these bytes. It is finished once they are in the peer's memory.
    Put(Buffer),
    /// Add to an aligned 64-bit word, wrapping.
    FetchAdd(u64),
    /// Replace an aligned 64-bit word if it has the expected value.
    CompareSwap {
        /// The value it must have.
        expected: u64,
        /// The value it then gets.
        new: u64,
    },
}

/// How [`Work`] ended.
#[derive(Debug)]
pub enum Done {
    /// A get has filled its landing.
    Get(Buffer),
    /// A put is in the peer's memory.
    Put,
    /// An atomic is done, and the word had this value before.
    Atomic(u64),
    /// This one operation failed; the connection goes on. A get hands its landing back.
    Failed(Cause, Option<Buffer>),
}

/// Names a region among those of one node. A node never issues the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RegionId(pub(crate) u64);

/// A module's answer to [`Module::export`](super::Module::export).
#[derive(Clone, Copy, Debug)]
pub struct Export {
    pub(crate) ticket: Ticket,
    pub(crate) atomics: Atomics,
}

impl Export {
    /// The peer's module gets `ticket` in `import` and `start`. `atomics` says what atomics through
    /// it are atomic with.
    pub fn new(ticket: Ticket, atomics: Atomics) -> Self {
        Self { ticket, atomics }
    }
}

/// What a transport's own atomics on a region are atomic with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomics {
    /// It has none. The node serves atomics through frames.
    None,
    /// With those of all other peers of this module, but not with the processor's. The node
    /// allows them only while nothing else can reach the word.
    Transport,
    /// With the processor's.
    Processor,
}
