//! How an operation ends.

use crate::{Buffer, OpId, Peer, Rejected, Result};

/// The end of an operation. Every accepted operation has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the call that started it returned.
    pub id: OpId,
    /// The peer it went to. It is `None` for [`Node::revoke`](crate::Node::revoke), and for a
    /// [`Node::begin_connect_to`](crate::Node::begin_connect_to) that has failed.
    pub peer: Option<Peer>,
    /// Whether it succeeded.
    pub result: Result<()>,
    /// For an atomic that succeeded, the value that the word had before.
    pub previous: Option<u64>,
    /// The word from [`Node::with_context`](crate::Node::with_context), or else 0.
    pub context: u64,
    /// The memory that was handed over for it, whether it succeeded or not. It is empty if there
    /// was none, or if it is withheld.
    pub buffer: Buffer,
    /// Whether a paused peer or a device may still write the memory, so that the layer frees it
    /// once they cannot. Only a `get` that has failed or a `revoke` ends like this.
    pub withheld: bool,
}

impl Completion {
    /// The buffer of an operation that has succeeded.
    ///
    /// # Errors
    ///
    /// Why it failed, with the buffer.
    pub fn into_buffer(self) -> Result<Buffer, Rejected<Buffer>> {
        let buffer = self.buffer;
        match self.result {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Rejected { error, buffer }),
        }
    }
}
