//! What a module tells and asks the node.

use super::{Cause, Done, Label, Limits, NodeId};
use crate::{Address, OpId, Peer};

/// The node, as a module sees it during `progress` and `service`.
///
/// The application's handler runs inside these calls and may panic. The module need not work
/// after that, but it must be safe to drop.
pub trait Sink {
    /// A frame has arrived from a connected peer.
    ///
    /// A message whose payload is aligned to 8 bytes is lent as it is; any other is copied first.
    fn frame(&mut self, peer: Peer, label: Label, payload: &[u8]);

    /// Whether the application would sooner have the peer's other frames in the next `progress`,
    /// because it can then copy them straight to where they go. A module may ask after a long frame.
    fn has_enough(&mut self) -> bool {
        false
    }

    /// Asks what to do with a connection that has proved this node's secret.
    fn admit(&mut self, node: NodeId, round: Round) -> Admission;

    /// Whether a caller that got [`Admission::Later`] would be added if the node had its address.
    /// The module then gets it from the caller's [`Sink::own_address`], for [`Sink::introduce`].
    fn wants_address(&self, _node: NodeId) -> bool {
        false
    }

    /// This node's whole address, which holds its secret.
    fn own_address(&self) -> Option<Address> {
        None
    }

    /// The address of a caller that has proved this node's secret.
    fn introduce(&mut self, _address: Address) {}

    /// Both ends are ready for frames.
    fn connected(&mut self, peer: Peer, limits: Limits);

    /// The peer's connection could not be made or has ended. `del_procs` follows.
    fn failed(&mut self, peer: Peer, cause: Cause);

    /// Work given to [`Module::start`](super::Module::start) is over.
    fn finished(&mut self, peer: Peer, id: OpId, done: Done);
}

/// Rises each time that the caller adds the called node again. It tells a call from a peer that was
/// deleted from the call of one that has been added anew.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Round(pub u32);

/// The node's answer to [`Sink::admit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The caller is this peer, which the module holds and has not reported connected.
    Accept(Peer),
    /// The node is not ready for the caller; most often it has not added it yet. Let the caller
    /// wait, for as long as it likes, and ask again in every `service`.
    Later,
    /// Turn the caller away for good.
    Refuse(Refusal),
}

/// Why a node turns a caller away. The caller's module passes it to [`Sink::failed`] as the
/// whole cause, so that its node can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The called node has deleted the caller.
    #[error("the peer has deleted this node")]
    Deleted,
    /// The called node cannot use this transport for the caller.
    #[error("the peer cannot use this transport for this node")]
    OtherTransport,
    /// The called node has given the caller up, and has not added it again.
    #[error("the peer has lost its connection to this node, and has not added it again")]
    Lost,
}

/// The cause for [`Sink::failed`] when the peer drops a connection that it had agreed to, before
/// [`Sink::connected`]. The node calls again, a few times at most, to learn whether it has been deleted.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the peer hung up while the connection was being made")]
pub struct HungUp;
