//! The part of libibverbs and librdmacm that the transport uses, as one trait.
//!
//! Everything above this module is generic over [`Verbs`], so the same code drives a device and
//! the simulator. Objects are released when dropped, and each keeps the objects it was made from
//! alive, so they may be dropped in any order. No call waits for a peer.

mod cm;
mod device;
mod driver;
mod error;
#[cfg(feature = "sim")]
mod faults;
mod memory;
mod network;
mod port;
mod queue;
pub mod real;
#[cfg(feature = "sim")]
pub mod sim;
mod work;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub use cm::*;
pub use device::*;
pub use driver::Driver;
pub(crate) use driver::pages;
pub use error::*;
#[cfg(feature = "sim")]
pub use faults::{Faults, Faulty};
pub use memory::*;
pub use network::*;
pub use port::*;
pub use queue::*;
pub use work::*;

/// An object that reports events through a descriptor.
pub trait Pollable {
    /// A non-blocking descriptor that is readable while an event waits.
    ///
    /// Only a simulator that was told to do without descriptors answers `None`.
    fn fd(&self) -> Option<BorrowedFd<'_>>;
}

/// Registered memory.
pub trait MemoryRegion {
    /// The key for local work requests.
    fn local_key(&self) -> LocalKey;
    /// The key for peers' work requests.
    fn remote_key(&self) -> RemoteKey;
}

/// A completion queue.
pub trait CompletionQueue {
    /// `cq->cqe`, which may be more than was asked for, and on bnxt_re more than the queue holds.
    fn reported_size(&self) -> u32;
}

/// A reliable-connected queue pair.
pub trait QueuePair {
    /// The number that peers and completions know it by.
    fn number(&self) -> QpNumber;
    /// The capacities the device granted, each at least what was asked for.
    fn caps(&self) -> QpCaps;
}

/// A provider of RDMA devices. Clones share the provider.
pub trait Verbs: Clone + Send + Sync + 'static {
    /// An open device. Its descriptor signals asynchronous events.
    type Context: Pollable + Send + 'static;
    /// A protection domain.
    type Pd: Send + 'static;
    /// A registration.
    type Mr: MemoryRegion + Send + Sync + 'static;
    /// A completion channel. Its descriptor signals completions on armed queues.
    type Channel: Pollable + Send + Sync + 'static;
    /// A completion queue.
    type Cq: CompletionQueue + Send + 'static;
    /// A shared receive queue.
    type Srq: Send + 'static;
    /// A queue pair. Once it is dropped the device touches none of the memory posted to it.
    type Qp: QueuePair + Send + 'static;
    /// An rdma_cm event channel.
    type CmChannel: Pollable + Send + 'static;
    /// An rdma_cm identifier: a listener or one end of a connection.
    type CmId: Send + 'static;

    /// Makes registered memory survive `fork`, if the kernel does not. Call before registering.
    fn prepare_for_fork(&self) -> ForkSafety;
    /// Lists the devices. A host without RDMA support has none, which is not an error.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;
    /// Opens the device with this name.
    fn open(&self, name: &str) -> Result<Self::Context>;
    /// Reads a device's limits.
    fn query_device(&self, context: &Self::Context) -> Result<DeviceLimits>;
    /// Reads a port's present state.
    fn query_port(&self, context: &Self::Context, port: PortNumber) -> Result<PortInfo>;
    /// Lists the filled entries of a port's GID table.
    fn query_gids(&self, context: &Self::Context, port: PortNumber) -> Result<Vec<GidEntry>>;
    /// Reads a port's partition table. A key's position is its index.
    fn query_pkeys(&self, context: &Self::Context, port: PortNumber) -> Result<Vec<Pkey>>;
    /// The address of the IP-over-InfiniBand interface of the port with this GID, if it has one.
    fn ipoib_address(&self, gid: Gid, pkey: Pkey) -> Option<IpAddr>;
    /// The interfaces behind these GIDs of a RoCE port, as far as the system tells.
    fn ip_interfaces(
        &self,
        context: &Self::Context,
        port: PortNumber,
        gids: &[GidEntry],
    ) -> Vec<IpInterface>;
    /// The traffic class that is configured for a RoCE port, if one is.
    fn traffic_class(&self, context: &Self::Context, port: PortNumber) -> Option<u8>;
    /// Takes and acknowledges the next asynchronous event, if one waits. A system call.
    fn next_async_event(&self, context: &Self::Context) -> Result<Option<AsyncEvent>>;

    /// Allocates a protection domain.
    fn alloc_pd(&self, context: &Self::Context) -> Result<Self::Pd>;
    /// The bytes that the process can still pin, if there is a limit.
    fn lockable(&self, pd: &Self::Pd) -> Option<u64>;
    /// Registers `len` bytes at `start`. Work requests address them by their virtual address.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated until the registration is dropped. While `access` lets a
    /// peer write to it, no Rust reference may assume that it is unchanged.
    unsafe fn register(
        &self,
        pd: &Self::Pd,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self::Mr>;

    /// Creates a completion channel.
    fn create_channel(&self, context: &Self::Context) -> Result<Self::Channel>;
    /// Takes and acknowledges the next notification, if one waits. A system call.
    ///
    /// A queue that has notified is no longer armed.
    fn next_notification(&self, channel: &Self::Channel) -> Result<Option<CqTag>>;
    /// Creates a completion queue of at least `entries` on the channel's device.
    fn create_cq(&self, channel: &Self::Channel, entries: u32, tag: CqTag) -> Result<Self::Cq>;
    /// Resizes a queue to at least `entries`, keeping its completions. A failure changes nothing,
    /// except on bnxt_re.
    fn resize_cq(&self, cq: &mut Self::Cq, entries: u32) -> Result<()>;
    /// Asks for one notification when the next completion is added.
    ///
    /// Completions already in the queue do not notify: arm, poll again, then sleep.
    fn arm_cq(&self, cq: &Self::Cq) -> Result<()>;
    /// Moves up to [`POLL_BATCH`] completions to the front of `out` and returns how many.
    fn poll_cq(&self, cq: &Self::Cq, out: &mut [Completion]) -> Result<usize>;

    /// Creates a shared receive queue for at least `depth` receives.
    fn create_srq(&self, pd: &Self::Pd, depth: u32, tag: SrqTag) -> Result<Self::Srq>;
    /// Asks for one [`AsyncEvent::SrqLimit`] when fewer than `limit` receives remain posted.
    fn arm_srq(&self, srq: &Self::Srq, limit: u32) -> Result<()>;
    /// Posts receives to a shared queue.
    ///
    /// # Safety
    ///
    /// As for [`Verbs::post_recv`]; the queue is gone only once its queue pairs are too.
    unsafe fn post_srq_recv(&self, srq: &Self::Srq, requests: &[RecvRequest]) -> PostResult;

    /// Creates a queue pair in the RESET state.
    ///
    /// A device refuses more inline data than it can take, and has no way to tell its limit.
    fn create_qp(&self, pd: &Self::Pd, spec: QpSpec<'_, Self::Cq, Self::Srq>) -> Result<Self::Qp>;
    /// Moves a queue pair to another state.
    fn modify_qp(&self, qp: &Self::Qp, transition: &Transition) -> Result<()>;
    /// Whether the device promises that an incoming RDMA write lands front to back, so that
    /// seeing its last byte in memory shows that all of it is there.
    ///
    /// Ask once the queue pair is ready to send: until then mlx5 always answers no.
    fn writes_in_order(&self, qp: &Self::Qp) -> bool;
    /// Posts sends as a chain: one doorbell for every [`POST_BATCH`] requests, and no allocation.
    ///
    /// An unsignalled request holds its slot until a later signalled one has been polled.
    /// It still produces a completion if it fails or is flushed.
    ///
    /// # Safety
    ///
    /// The local memory of each request must stay valid, and unchanged or unread as its operation
    /// requires, until it or a later request of this queue pair completes or the queue pair is
    /// dropped. Inline data needs no registration and need only be readable during this call.
    unsafe fn post_send(&self, qp: &Self::Qp, requests: &[SendRequest]) -> PostResult;
    /// Posts receives as a chain, with no allocation.
    ///
    /// # Safety
    ///
    /// Each buffer belongs to the device until its completion is polled or the queue is dropped.
    unsafe fn post_recv(&self, qp: &Self::Qp, requests: &[RecvRequest]) -> PostResult;

    /// Creates an rdma_cm event channel. Fails where the kernel or library lacks rdma_cm.
    fn cm_channel(&self) -> Result<Self::CmChannel>;
    /// Takes and acknowledges the next event, if one waits. A system call.
    fn cm_next_event(&self, channel: &Self::CmChannel) -> Result<Option<CmEvent<Self::CmId>>>;
    /// Creates an identifier whose events carry `token`. None arrives after it is dropped,
    /// which refuses or ends its connection. A request's identifier has its listener's token.
    fn cm_create_id(&self, channel: &Self::CmChannel, token: CmToken) -> Result<Self::CmId>;
    /// Binds and listens, and returns the address bound: port 0 picks a free port.
    fn cm_listen(&self, id: &Self::CmId, address: SocketAddr, backlog: u32) -> Result<SocketAddr>;
    /// Starts to resolve an address: `AddressResolved` or `AddressError` follows.
    fn cm_resolve_address(
        &self,
        id: &Self::CmId,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Result<()>;
    /// Starts to resolve the route: `RouteResolved` or `RouteError` follows.
    fn cm_resolve_route(&self, id: &Self::CmId, timeout: Duration) -> Result<()>;
    /// Sends a request with at most [`CM_REQUEST_DATA`] bytes. `ConnectResponse`, `Rejected`,
    /// `Unreachable`, `ConnectError` or nothing at all follows.
    ///
    /// rdma_cm never touches a queue pair: the caller readies its own from [`Verbs::cm_route`].
    fn cm_connect(&self, id: &Self::CmId, offer: &CmOffer<'_>) -> Result<()>;
    /// The route of an identifier that has had `ConnectRequest` or `ConnectResponse`.
    fn cm_route(&self, id: &Self::CmId) -> Result<CmRoute>;
    /// Accepts a request with at most [`CM_ACCEPT_DATA`] bytes. `Established` follows once the
    /// other side has called [`Verbs::cm_establish`].
    fn cm_accept(&self, id: &Self::CmId, offer: &CmOffer<'_>) -> Result<()>;
    /// Completes a connection after `ConnectResponse`. No event follows on this side.
    fn cm_establish(&self, id: &Self::CmId) -> Result<()>;
}
