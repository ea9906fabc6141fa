//! Who a node is and where it runs.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bytes::{Buf, BufMut, TryGetError};

use crate::proof::{Key, Purpose};

/// Names one node for its whole life. It is random, so a restarted process has a new one.
///
/// A service and its client know each other under other ids, whose second halves the server draws
/// anew for each connection. So no client can pass for another node, and none is ever added twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId([u8; 16]);

impl NodeId {
    /// The id as it travels.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }

    /// The inverse of [`NodeId::to_bytes`].
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// Whether it is the id from a node's own address, and so not that of a service's client or of
    /// a client's server.
    pub const fn is_member(self) -> bool {
        !(self.is_client() || self.is_server())
    }

    /// Whether it names a client of this node's service.
    pub const fn is_client(self) -> bool {
        self.0[15] & ROLE == CLIENT
    }

    /// Whether it names a service of which this node is a client.
    pub const fn is_server(self) -> bool {
        self.0[15] & ROLE == SERVER
    }

    /// The id that `peer` has for this node. Compare that with `peer` to tell two ends apart.
    #[must_use]
    pub fn as_known_to(self, peer: Self) -> Self {
        match peer.is_member() {
            true => self,
            false => self.with_second_half(peer.connection(), (peer.0[15] & ROLE) ^ ROLE),
        }
    }

    pub(crate) fn as_new_client(self, random: [u8; 8]) -> Self {
        self.with_second_half(random, CLIENT)
    }

    /// What both ids of a service's connection have in common.
    pub(crate) fn connection(self) -> [u8; 8] {
        let bare = Self::with_role(self.0, MEMBER);
        std::array::from_fn(|at| bare.0[8 + at])
    }

    /// Whether a peer with this id is the node whose own id is `own`.
    pub(crate) fn stands_for(self, own: Self) -> bool {
        self == own || (!self.is_member() && self.0[..8] == own.0[..8])
    }

    fn with_second_half(mut self, half: [u8; 8], role: u8) -> Self {
        self.0[8..].copy_from_slice(&half);
        Self::with_role(self.0, role)
    }

    fn with_role(mut bytes: [u8; 16], role: u8) -> Self {
        bytes[15] = bytes[15] & !ROLE | role;
        Self(bytes)
    }
}

/// The bits of an id's last byte that say what the node is to the one that holds the id.
const ROLE: u8 = 0b11;
const MEMBER: u8 = 0;
const CLIENT: u8 = 1;
const SERVER: u8 = 2;

/// Shows the first 48 bits, which tell the nodes of a job apart; `{:#}` shows all.
impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = if f.alternate() { 16 } else { 6 };
        f.write_str(&hex::encode(&self.0[..shown]))
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodeId({self})")
    }
}

/// Random bytes that only the holders of a node's address know.
#[derive(Clone, Copy)]
pub struct Secret([u8; 16]);

impl Secret {
    /// For an address that nobody is to call.
    pub(crate) const NONE: Self = Self([0; 16]);

    /// Hides the secret from whoever lacks `mask`, or reveals it again.
    pub(crate) fn masked(self, mask: [u8; 16]) -> Self {
        Self(std::array::from_fn(|at| self.0[at] ^ mask[at]))
    }

    /// The secret, to key a proof with. Never send it.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The part of a node's address that all transports share. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Identity(Arc<Fields>);

#[derive(Debug)]
struct Fields {
    node: NodeId,
    secret: Secret,
    /// The kernel's boot id. Unlike a host name, two hosts never share it.
    boot: [u8; 16],
    network_namespace: u64,
    pid_namespace: u64,
    pid: u32,
    host: Box<str>,
}

impl Identity {
    const MAX_HOST_LEN: usize = 64;

    /// A new node in this process.
    pub(crate) fn here(random: [u8; 32]) -> Self {
        let host = rustix::system::uname();
        let host = printable(host.nodename().to_bytes());
        let namespace = |kind| {
            std::fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |link| link.ino())
        };
        Self(Arc::new(Fields {
            node: NodeId::with_role(std::array::from_fn(|i| random[i]), MEMBER),
            secret: Secret(std::array::from_fn(|i| random[16 + i])),
            // Without /proc, the host name is the best that is left.
            boot: boot_id().unwrap_or_else(|| fold(host.as_bytes())),
            network_namespace: namespace("net"),
            pid_namespace: namespace("pid"),
            pid: std::process::id(),
            host,
        }))
    }

    /// A node in this process whose id and secret follow from `seed`.
    #[cfg(any(test, feature = "testing"))]
    pub fn for_tests(seed: u64) -> Self {
        let mut random = [0; 32];
        fastrand::Rng::with_seed(seed).fill(&mut random);
        Self::here(random)
    }

    /// The node's id.
    pub fn node(&self) -> NodeId {
        self.0.node
    }

    /// What both ends of a call to this node must prove that they hold.
    pub fn secret(&self) -> Secret {
        self.0.secret
    }

    /// What the client on one [connection](NodeId::connection) must prove, in place of the secret.
    pub(crate) fn secret_for(&self, connection: [u8; 8]) -> Secret {
        Secret(Key::new(Purpose::Client, &self.0.secret.0).derive(&connection))
    }

    /// The name of the node's host, for messages only. It holds printable ASCII.
    pub fn host(&self) -> &str {
        &self.0.host
    }

    /// Whether both nodes run on one kernel.
    pub fn same_host(&self, other: &Self) -> bool {
        self.0.boot == other.0.boot
    }

    /// Whether both nodes see the same loopback interface and abstract Unix sockets.
    pub fn same_network(&self, other: &Self) -> bool {
        self.same_host(other) && self.0.network_namespace == other.0.network_namespace
    }

    /// Whether both nodes are in one process.
    pub fn same_process(&self, other: &Self) -> bool {
        self.pid_seen_from(other) == Some(other.0.pid)
    }

    /// This node's process id, if that number means the same process to `viewer`.
    pub(crate) fn pid_seen_from(&self, viewer: &Self) -> Option<u32> {
        (self.same_host(viewer) && self.0.pid_namespace == viewer.0.pid_namespace)
            .then_some(self.0.pid)
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.0.node.0);
        out.put_slice(&self.0.secret.0);
        out.put_slice(&self.0.boot);
        out.put_u64_le(self.0.network_namespace);
        out.put_u64_le(self.0.pid_namespace);
        out.put_u32_le(self.0.pid);
        out.put_u8(self.0.host.len() as u8);
        out.put_slice(self.0.host.as_bytes());
    }

    pub(crate) fn read(from: &mut &[u8]) -> Result<Self, TryGetError> {
        Ok(Self(Arc::new(Fields {
            node: NodeId(from.try_get_u128_le()?.to_le_bytes()),
            secret: Secret(from.try_get_u128_le()?.to_le_bytes()),
            boot: from.try_get_u128_le()?.to_le_bytes(),
            network_namespace: from.try_get_u64_le()?,
            pid_namespace: from.try_get_u64_le()?,
            pid: from.try_get_u32_le()?,
            host: {
                let mut name = vec![0; from.try_get_u8()?.into()];
                from.try_copy_to_slice(&mut name)?;
                printable(&name)
            },
        })))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "node {} (pid {} on {})",
            self.0.node, self.0.pid, self.0.host
        )
    }
}

fn printable(name: &[u8]) -> Box<str> {
    name.iter()
        .take(Identity::MAX_HOST_LEN)
        .map(|&b| if b.is_ascii_graphic() { b as char } else { '?' })
        .collect()
}

fn boot_id() -> Option<[u8; 16]> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    hex::FromHex::from_hex(text.trim().replace('-', "")).ok()
}

fn fold(name: &[u8]) -> [u8; 16] {
    let hash = name.iter().fold(0u128, |hash, &b| {
        hash.wrapping_mul(257).wrapping_add(b.into())
    });
    hash.to_le_bytes()
}
