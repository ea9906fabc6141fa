//! The records with which snapshots and stall warnings describe work in flight.

use crate::clock::Tick;
use crate::snapshot::{Awaited, OperationKind};

/// One unfinished thing.
#[derive(Clone, Copy)]
pub(super) struct Unfinished {
    pub(super) kind: OperationKind,
    pub(super) bytes: u64,
    pub(super) since: Tick,
    pub(super) waits_for: Awaited,
    /// Tells it from others of its kind.
    pub(super) number: u64,
    /// How many of its bytes have moved.
    pub(super) moved: usize,
}

/// The watch on a peer that has, or lately had, unfinished work.
#[derive(Default)]
pub(super) struct StallWatch {
    /// The oldest work at the last check, and how far it had come.
    pub(super) seen: Option<(OperationKind, Awaited, Tick, u64, usize)>,
    /// For how many checks that has not changed.
    pub(super) checks: u32,
}
