//! Where the nodes of a process find and call each other.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use btl::Address;
use btl::transport::{NodeId, Refusal, Round};
use parking_lot::Mutex;

use crate::doorbell::Doorbell;
use crate::pipe::Pipe;

static HUBS: Mutex<BTreeMap<NodeId, Arc<Hub>>> = Mutex::new(BTreeMap::new());

/// The part of a node that other nodes can reach.
pub(crate) struct Hub {
    pub(crate) doorbell: Arc<Doorbell>,
    /// Calls that the node has not looked at; `None` once it has closed.
    calls: Mutex<Option<Vec<Call>>>,
}

/// A request for a connection.
pub(crate) struct Call {
    pub(crate) from: NodeId,
    pub(crate) round: Round,
    /// The caller's address. It is taken when the called node asks for it.
    pub(crate) address: Option<Address>,
    /// The called node's end.
    pub(crate) pipe: Pipe,
    pub(crate) answer: Arc<OnceLock<Answer>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Accepted,
    Refused(Refusal),
}

impl Hub {
    pub(crate) fn open(node: NodeId) -> std::io::Result<Arc<Self>> {
        let hub = Arc::new(Self {
            doorbell: Arc::new(Doorbell::new()?),
            calls: Mutex::new(Some(Vec::new())),
        });
        HUBS.lock().insert(node, Arc::clone(&hub));
        Ok(hub)
    }

    pub(crate) fn close(&self, node: NodeId) {
        HUBS.lock().remove(&node);
        let unanswered = self.calls.lock().take();
        drop(unanswered);
    }

    pub(crate) fn find(node: NodeId) -> Option<Arc<Self>> {
        HUBS.lock().get(&node).cloned()
    }

    /// Queues a connection request. If the node has closed, the request's pipe is dropped, and the
    /// caller finds its own end closed.
    pub(crate) fn call(&self, call: Call) {
        if let Some(calls) = &mut *self.calls.lock() {
            calls.push(call);
        }
        self.doorbell.ring();
    }

    /// Clears the doorbell, and returns the calls left since the last time.
    pub(crate) fn take_calls(&self) -> Vec<Call> {
        self.doorbell.clear();
        self.calls
            .lock()
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }
}
