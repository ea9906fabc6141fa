//! Whose clients a server shares memory with.

use btl::transport::NodeId;
use bytes::{Buf, TryGetError};

/// A node's user, and whether it shares memory with other users. Its address carries this, so that
/// both sides can skip sm without trying it.
#[derive(Clone, Copy)]
pub(crate) struct Users {
    own: u32,
    allows_others: bool,
}

impl Users {
    pub(crate) fn here(allows_others: bool) -> Self {
        let own = rustix::process::geteuid().as_raw();
        Self { own, allows_others }
    }

    pub(crate) fn to_bytes(self) -> [u8; 5] {
        let [a, b, c, d] = self.own.to_le_bytes();
        [a, b, c, d, self.allows_others.into()]
    }

    pub(crate) fn read(from: &mut &[u8]) -> Result<Self, TryGetError> {
        let (own, allows_others) = (from.try_get_u32_le()?, from.try_get_u8()? != 0);
        Ok(Self { own, allows_others })
    }

    pub(crate) fn may_connect(self, peer: NodeId, theirs: Self) -> bool {
        let server = if peer.is_client() { self } else { theirs };
        peer.is_member() || self.own == theirs.own || server.allows_others
    }
}
