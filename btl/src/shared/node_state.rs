//! The node inside a shared one, and how far it is from closing.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::panics::PanicWatch;
use crate::{Error, Node, Peer, Result};

pub(super) struct NodeState {
    /// Taken by the driver when it stops.
    pub(super) node: Option<Node>,
    pub(super) phase: Phase,
    pub(super) spin_time: Duration,
    /// Whether the node has been used under this hold of the lock, which undoes its arming.
    pub(super) is_disturbed: bool,
    /// Whether it has been used or has moved since `active_at`.
    pub(super) is_active: bool,
    pub(super) active_at: Instant,
    /// Whether a panic has dropped a handle or a stream.
    pub(super) has_seen_panic: bool,
    /// `Some` in an async node.
    pub(super) panic_watch: Option<PanicWatch>,
}

/// How the deletion of a peer has ended, once it has.
pub(super) type Outcome = Arc<OnceLock<Result<()>>>;

#[derive(Clone, Debug)]
pub(super) enum Phase {
    Running,
    /// A handle called `close`, and wants to know how the deletion of each peer goes.
    Closing(Vec<Outcome>),
    /// The handles, or the driver's runtime, are gone.
    Dropped,
    Closed(Result<()>),
}

impl NodeState {
    #[inline(always)]
    pub(super) fn node(&mut self) -> Result<&mut Node> {
        self.check_running()?;
        self.node_while_closing()
    }

    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        match self.phase {
            Phase::Running => Ok(()),
            _ => Err(Error::Closed),
        }
    }

    /// The node, also if `close` is under way.
    #[inline]
    pub(super) fn node_while_closing(&mut self) -> Result<&mut Node> {
        (self.is_disturbed, self.is_active) = (true, true);
        match &mut self.node {
            Some(node) => Ok(node),
            None => Err(Error::Closed),
        }
    }

    /// Gives back a delivery's credit. Most such calls leave the node armed.
    #[inline]
    pub(super) fn release(&mut self, peer: Peer, len: usize) {
        self.is_disturbed |= self.node.as_mut().is_some_and(|it| it.release(peer, len));
    }

    /// Has the node armed again before the lock is released, if somebody sleeps on it.
    pub(super) fn disturb(&mut self) {
        self.is_disturbed = true;
    }

    /// Somebody has slept on the descriptor.
    pub(super) fn note_sleep(&mut self) {
        self.node.iter_mut().for_each(Node::note_sleep);
    }

    /// When the node was last used, or last moved. Spinning is worthwhile only shortly after.
    pub(super) fn active_at(&mut self, now: Instant) -> Instant {
        if std::mem::take(&mut self.is_active) {
            self.active_at = now;
        }
        self.active_at
    }

    /// The node, if it is to end with no goodbye.
    pub(super) fn take_if_failed(&mut self) -> Option<Node> {
        let has_fired = self.panic_watch.as_ref().is_some_and(PanicWatch::has_fired);
        let has_failed = (self.has_seen_panic || has_fired) && matches!(self.phase, Phase::Dropped);
        self.node.take_if(|_| has_failed)
    }

    /// Has the driver stop, unless it is stopping already.
    pub(super) fn stop(&mut self, phase: Phase) {
        if matches!(self.phase, Phase::Running) {
            self.phase = phase;
        }
    }

    /// Whether the driver is to stop.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        match (&self.phase, &self.node) {
            (Phase::Running, Some(_)) => false,
            (Phase::Closing(_), Some(node)) => {
                node.check_usable().is_err() || node.peers().next().is_none()
            }
            _ => true,
        }
    }

    pub(super) fn node_to_drive(&mut self) -> Option<&mut Node> {
        let is_driven = matches!(self.phase, Phase::Running | Phase::Closing(_));
        self.node.as_mut().filter(|_| is_driven)
    }
}
