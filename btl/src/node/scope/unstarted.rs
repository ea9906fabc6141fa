//! A scope's transfers that wait for room. Its closure must not wait for them, since the peer may
//! make room only for a receive that the closure has yet to post.

use std::collections::{BTreeMap, VecDeque};

use crate::node::Node;
use crate::{Buffer, OpId, Peer, Rejected, Result};

/// Offers the node a transfer on a buffer.
pub(super) trait Start:
    Fn(&mut Node, Buffer) -> Result<OpId, Rejected<Buffer>> + 'static
{
}

impl<F: Fn(&mut Node, Buffer) -> Result<OpId, Rejected<Buffer>> + 'static> Start for F {}

type Transfer = (Buffer, Box<dyn Start>);

/// For each peer, oldest first. No queue is empty.
#[derive(Default)]
pub(super) struct Unstarted(BTreeMap<Peer, VecDeque<Transfer>>);

impl Unstarted {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Starts a transfer, or gives `None` and keeps it.
    pub(super) fn offer(
        &mut self,
        node: &mut Node,
        peer: Peer,
        mut buffer: Buffer,
        start: impl Start,
    ) -> Result<Option<OpId>> {
        if !self.0.contains_key(&peer) {
            match start(node, buffer) {
                Err(rejected) if rejected.error.is_would_block() => buffer = rejected.buffer,
                started => return Ok(Some(started?)),
            }
        }
        self.0
            .entry(peer)
            .or_default()
            .push_back((buffer, Box::new(start)));
        Ok(None)
    }

    /// Starts those that there is room for now.
    pub(super) fn retry(
        &mut self,
        node: &mut Node,
        mut started: impl FnMut(OpId, Peer),
    ) -> Result<()> {
        for (&peer, queue) in &mut self.0 {
            while let Some((buffer, start)) = queue.pop_front() {
                match start(node, buffer) {
                    Err(rejected) if rejected.error.is_would_block() => {
                        queue.push_front((rejected.buffer, start));
                        break;
                    }
                    id => started(id?, peer),
                }
            }
        }
        self.0.retain(|_, queue| !queue.is_empty());
        Ok(())
    }
}
