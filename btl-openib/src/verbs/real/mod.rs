//! The verbs trait on this host's devices. Nothing outside this module names the binding.
//!
//! Only the classic verbs are used: rdma-sys gets the extended ones wrong on 64-bit hosts.

mod cm;
mod device;
mod handle;
mod ipoib;
mod memlock;
mod network;
mod post;
mod queue;
mod routes;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

#[cfg(not(feature = "rdma-sys"))]
use rdma_mummy_sys as sys;
#[cfg(feature = "rdma-sys")]
use rdma_sys as sys;

pub use cm::{CmChannel, CmId};
pub use device::{Context, Mr, Pd};
pub use memlock::locked_memory_limit;
pub use queue::{Channel, Cq, Qp, Srq};

use super::*;

/// libibverbs and librdmacm.
#[derive(Clone, Copy, Debug, Default)]
pub struct Real;

impl Verbs for Real {
    type Context = Context;
    type Pd = Pd;
    type Mr = Mr;
    type Channel = Channel;
    type Cq = Cq;
    type Srq = Srq;
    type Qp = Qp;
    type CmChannel = CmChannel;
    type CmId = CmId;

    fn prepare_for_fork(&self) -> ForkSafety {
        device::prepare_for_fork()
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        device::list()
    }

    fn open(&self, name: &str) -> Result<Context> {
        Context::open(name)
    }

    fn query_device(&self, context: &Context) -> Result<DeviceLimits> {
        context.limits()
    }

    fn query_port(&self, context: &Context, port: PortNumber) -> Result<PortInfo> {
        context.port(port)
    }

    fn query_gids(&self, context: &Context, port: PortNumber) -> Result<Vec<GidEntry>> {
        context.gids(port)
    }

    fn query_pkeys(&self, context: &Context, port: PortNumber) -> Result<Vec<Pkey>> {
        context.pkeys(port)
    }

    fn next_async_event(&self, context: &Context) -> Result<Option<AsyncEvent>> {
        context.next_event()
    }

    fn alloc_pd(&self, context: &Context) -> Result<Pd> {
        Pd::new(context)
    }

    fn lockable(&self, _: &Pd) -> Option<u64> {
        memlock::lockable()
    }

    unsafe fn register(&self, pd: &Pd, start: *mut u8, len: usize, access: Access) -> Result<Mr> {
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { Mr::new(pd, start, len, access) }
    }

    fn create_channel(&self, context: &Context) -> Result<Channel> {
        Channel::new(context)
    }

    fn next_notification(&self, channel: &Channel) -> Result<Option<CqTag>> {
        channel.next_notification()
    }

    fn create_cq(&self, channel: &Channel, entries: u32, tag: CqTag) -> Result<Cq> {
        Cq::new(channel, entries, tag)
    }

    fn resize_cq(&self, cq: &mut Cq, entries: u32) -> Result<()> {
        cq.resize(entries)
    }

    fn arm_cq(&self, cq: &Cq) -> Result<()> {
        cq.arm()
    }

    #[inline]
    fn poll_cq(&self, cq: &Cq, out: &mut [Completion]) -> Result<usize> {
        post::poll(cq, out)
    }

    fn create_srq(&self, pd: &Pd, depth: u32, tag: SrqTag) -> Result<Srq> {
        Srq::new(pd, depth, tag)
    }

    fn arm_srq(&self, srq: &Srq, limit: u32) -> Result<()> {
        srq.arm(limit)
    }

    unsafe fn post_srq_recv(&self, srq: &Srq, requests: &[RecvRequest]) -> PostResult {
        // SAFETY: the queue is live, and the caller vouches for the buffers.
        post::receives(Call::PostSrqRecv, requests, |chain, bad| unsafe {
            sys::ibv_post_srq_recv(srq.raw(), chain, bad)
        })
    }

    fn create_qp(&self, pd: &Pd, spec: QpSpec<'_, Cq, Srq>) -> Result<Qp> {
        Qp::new(pd, &spec)
    }

    fn modify_qp(&self, qp: &Qp, transition: &Transition) -> Result<()> {
        qp.modify(transition)
    }

    fn ip_interfaces(
        &self,
        context: &Context,
        port: PortNumber,
        gids: &[GidEntry],
    ) -> Vec<IpInterface> {
        network::interfaces(&context.sysfs(), port, gids)
    }

    fn traffic_class(&self, context: &Context, port: PortNumber) -> Option<u8> {
        network::traffic_class(&context.sysfs(), port)
    }

    fn ipoib_address(&self, gid: Gid, pkey: Pkey) -> Option<IpAddr> {
        ipoib::address(gid, pkey)
    }

    fn writes_in_order(&self, qp: &Qp) -> bool {
        qp.writes_in_order()
    }

    #[inline]
    unsafe fn post_send(&self, qp: &Qp, requests: &[SendRequest]) -> PostResult {
        // SAFETY: the queue pair is live, and the caller vouches for the memory.
        post::sends(requests, |chain, bad| unsafe {
            sys::ibv_post_send(qp.raw(), chain, bad)
        })
    }

    unsafe fn post_recv(&self, qp: &Qp, requests: &[RecvRequest]) -> PostResult {
        // SAFETY: the queue pair is live, and the caller vouches for the buffers.
        post::receives(Call::PostRecv, requests, |chain, bad| unsafe {
            sys::ibv_post_recv(qp.raw(), chain, bad)
        })
    }

    fn cm_channel(&self) -> Result<CmChannel> {
        CmChannel::new()
    }

    fn cm_next_event(&self, channel: &CmChannel) -> Result<Option<CmEvent<CmId>>> {
        channel.next_event()
    }

    fn cm_create_id(&self, channel: &CmChannel, token: CmToken) -> Result<CmId> {
        CmId::new(channel, token)
    }

    fn cm_listen(&self, id: &CmId, address: SocketAddr, backlog: u32) -> Result<SocketAddr> {
        id.listen(address, backlog)
    }

    fn cm_resolve_address(
        &self,
        id: &CmId,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        id.resolve_address(source, destination, timeout)
    }

    fn cm_resolve_route(&self, id: &CmId, timeout: Duration) -> Result<()> {
        id.resolve_route(timeout)
    }

    fn cm_connect(&self, id: &CmId, offer: &CmOffer<'_>) -> Result<()> {
        id.connect(offer)
    }

    fn cm_route(&self, id: &CmId) -> Result<CmRoute> {
        id.route()
    }

    fn cm_accept(&self, id: &CmId, offer: &CmOffer<'_>) -> Result<()> {
        id.accept(offer)
    }

    fn cm_establish(&self, id: &CmId) -> Result<()> {
        id.establish()
    }
}
