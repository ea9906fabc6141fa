//! Whether a node may be used, and how, in one word that the fast path tests once.

use crate::process::{Process, forks};
use crate::{Error, Result};

const BATCHING: u32 = 1 << 31;
/// Set while a handler may run, and so left set by one that panics.
const IN_HANDLER: u32 = 1 << 30;

/// The flags above, over the count of forks when the node opened. In a forked child the count has
/// moved on, and no test for a usable node passes.
pub(super) struct Mode(u32);

impl Mode {
    pub(super) fn new(process: Process) -> Self {
        Self(process.forks())
    }

    #[inline(always)]
    fn flags(&self) -> u32 {
        self.0 ^ forks()
    }

    /// Whether the node is usable, and outside a batching scope.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.flags() == 0
    }

    /// Whether the node is usable, and inside a batching scope.
    #[inline(always)]
    pub(super) fn is_batching(&self) -> bool {
        self.flags() == BATCHING
    }

    pub(super) fn is_forked(&self) -> bool {
        self.flags() & !(BATCHING | IN_HANDLER) != 0
    }

    /// Fails in a forked child, and after a handler has panicked.
    #[inline(always)]
    pub(super) fn check(&self) -> Result<()> {
        match self.flags() & !BATCHING {
            0 => Ok(()),
            _ => Err(self.refusal()),
        }
    }

    #[cold]
    pub(super) fn refusal(&self) -> Error {
        match self.is_forked() {
            true => Error::Forked,
            false => Error::Poisoned,
        }
    }

    pub(super) fn poison(&mut self) {
        self.0 |= IN_HANDLER;
    }

    /// Answers whether a scope was open before.
    #[inline]
    pub(super) fn set_batching(&mut self, on: bool) -> bool {
        let was = self.0 & BATCHING != 0;
        self.0 = self.0 & !BATCHING | if on { BATCHING } else { 0 };
        was
    }

    #[inline(always)]
    pub(super) fn enter_handler(&mut self) -> Result<()> {
        self.check()?;
        self.0 |= IN_HANDLER;
        Ok(())
    }

    /// It subtracts, because a mask would be compiled to a store of one byte, and the next load of
    /// the word would stall on that.
    #[inline(always)]
    pub(super) fn leave_handler(&mut self) {
        self.0 -= IN_HANDLER;
    }
}
