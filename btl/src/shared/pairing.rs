//! The streams between a node and one peer: the n-th that each opens on a channel are one.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::pipe::PipeId;
use crate::Error;

/// How many streams a peer may open ahead of this node.
pub(super) const MAX_UNOPENED: usize = 1 << 16;

/// How many streams of one client are accepted at a time. Each has a window of memory.
const MAX_ACCEPTED: usize = 1024;

#[derive(Default)]
pub(super) struct Pairing {
    channels: HashMap<u16, Opened>,
    /// The streams that only the peer has opened.
    pub(super) unopened: usize,
    /// Those that only this node has, as far as it knows.
    pub(super) ahead: usize,
    /// The streams that this node has opened, and not released.
    pub(super) open: usize,
    /// Those that are passed over for accepting until it releases one, by order of arrival.
    pub(super) held_back: BTreeMap<u64, PipeId>,
    /// The stream that the last control segment named, in each direction.
    pub(super) sending: Option<PipeId>,
    pub(super) receiving: Option<PipeId>,
    /// The streams whose writes wait for the peer's queue, oldest first. Some may be gone.
    pub(super) stalled: VecDeque<PipeId>,
    /// A broken segment may have belonged to any stream, so none can be trusted again.
    pub(super) failure: Option<Error>,
}

/// How many streams each side has opened on one channel.
#[derive(Clone, Copy, Default)]
pub(super) struct Opened {
    pub(super) ours: u32,
    pub(super) theirs: u32,
}

/// How far `count` is past `other`, or 0. Both wrap.
pub(super) fn lead(count: u32, other: u32) -> usize {
    (count.wrapping_sub(other) as i32).max(0) as usize
}

impl Pairing {
    /// Changes a channel's counts, and keeps `ahead` in step.
    pub(super) fn count(&mut self, channel: u16, change: impl FnOnce(&mut Opened)) {
        let opened = self.channels.entry(channel).or_default();
        self.ahead -= lead(opened.ours, opened.theirs);
        change(opened);
        self.ahead += lead(opened.ours, opened.theirs);
    }

    /// Whether a client's stream with this place in the order of arrival has to wait.
    pub(super) fn holds_back(&self, arrival: u64) -> bool {
        self.open >= MAX_ACCEPTED || self.held_back.range(..arrival).next().is_some()
    }

    pub(super) fn opened(&self, channel: u16) -> Opened {
        self.channels.get(&channel).copied().unwrap_or_default()
    }
}
