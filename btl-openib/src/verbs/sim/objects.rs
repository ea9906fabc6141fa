//! The handles to simulated objects.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::Fabric;
use super::State;
use super::state::{Home, Key, REMOTE_KEY, Signal};
use crate::verbs::*;

type Destroy = dyn Fn(&mut State, Key) + Send + Sync;

/// Destroys an object when its handle and all its children are gone.
pub(super) struct Owner {
    fabric: Fabric,
    pub(super) key: Key,
    destroy: Box<Destroy>,
    _parents: Vec<Arc<Owner>>,
}

impl Owner {
    pub(super) fn new(
        fabric: &Fabric,
        key: Key,
        parents: &[&Arc<Self>],
        destroy: impl Fn(&mut State, Key) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let _parents = parents.iter().copied().cloned().collect();
        Arc::new(Self {
            fabric: fabric.clone(),
            key,
            destroy: Box::new(destroy),
            _parents,
        })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.fabric.change(|state| (self.destroy)(state, self.key));
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        pub struct $name {
            pub(super) owner: Arc<Owner>,
            $(pub(super) $field: $type,)*
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.owner.key.0).finish()
            }
        }
    )*};
}

handles! {
    /// An open simulated device.
    Context { home: Home, signal: Signal }
    /// A simulated protection domain.
    Pd { home: Home }
    /// A simulated registration.
    Mr {}
    /// A simulated completion channel.
    Channel { home: Home, signal: Signal }
    /// A simulated completion queue.
    Cq { granted: u32 }
    /// A simulated shared receive queue.
    Srq {}
    /// A simulated queue pair.
    Qp { home: Home, number: QpNumber, caps: QpCaps }
    /// A simulated rdma_cm event channel.
    CmChannel { signal: Signal }
    /// A simulated rdma_cm identifier.
    CmId {}
}

impl Pollable for Context {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.signal.fd()
    }
}

impl Pollable for Channel {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.signal.fd()
    }
}

impl Pollable for CmChannel {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.signal.fd()
    }
}

impl MemoryRegion for Mr {
    fn local_key(&self) -> LocalKey {
        LocalKey(self.owner.key.0)
    }

    fn remote_key(&self) -> RemoteKey {
        RemoteKey(self.owner.key.0 | REMOTE_KEY)
    }
}

impl CompletionQueue for Cq {
    fn reported_size(&self) -> u32 {
        self.granted
    }
}

impl QueuePair for Qp {
    fn number(&self) -> QpNumber {
        self.number
    }

    fn caps(&self) -> QpCaps {
        self.caps
    }
}
