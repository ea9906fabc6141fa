//! Makes chosen calls fail, over the simulator or a real device.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::*;

/// A plan of calls that are to fail, and a count of those made. Clones share both.
///
/// A call that fails this way has no other effect.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<Plan>>);

#[derive(Debug, Default)]
struct Plan {
    rules: Vec<Rule>,
    counts: BTreeMap<Call, u64>,
    fired: Option<Call>,
}

#[derive(Debug)]
struct Rule {
    call: Option<Call>,
    skip: u64,
    repeats: bool,
    code: i32,
}

impl Faults {
    /// Fails every `call` from now on with `code`, an errno of either sign.
    pub fn always(&self, call: Call, code: i32) {
        self.0.lock().rules.push(Rule {
            call: Some(call),
            skip: 0,
            repeats: true,
            code,
        });
    }

    /// Lets `call` pass `skip` times, then fails it once.
    pub fn once(&self, call: Call, skip: u64, code: i32) {
        self.0.lock().rules.push(Rule {
            call: Some(call),
            skip,
            repeats: false,
            code,
        });
    }

    /// Lets `skip` calls of any kind pass, then fails one.
    pub fn once_any(&self, skip: u64, code: i32) {
        self.0.lock().rules.push(Rule {
            call: None,
            skip,
            repeats: false,
            code,
        });
    }

    /// Drops the plan, and says which call it failed last, if any.
    pub fn clear(&self) -> Option<Call> {
        let mut plan = self.0.lock();
        plan.rules.clear();
        plan.fired.take()
    }

    /// How often `call` has been made.
    pub fn count(&self, call: Call) -> u64 {
        self.0.lock().counts.get(&call).copied().unwrap_or(0)
    }

    pub(super) fn check(&self, call: Call) -> Result<()> {
        let mut plan = self.0.lock();
        *plan.counts.entry(call).or_default() += 1;
        let mut code = None;
        plan.rules.retain_mut(|rule| {
            if rule.call.is_some_and(|only| only != call) {
                return true;
            }
            if rule.skip > 0 {
                rule.skip -= 1;
                return true;
            }
            code = Some(rule.code);
            rule.repeats
        });
        let Some(code) = code else { return Ok(()) };
        plan.fired = Some(call);
        Err(Error::new(call, code))
    }
}

/// Another provider, with the calls that [`Faulty::faults`] names failing before they reach it.
#[derive(Clone, Debug)]
pub struct Faulty<V> {
    inner: V,
    faults: Faults,
}

impl<V> Faulty<V> {
    /// Wraps `inner`. Nothing fails yet.
    pub fn new(inner: V) -> Self {
        Self {
            inner,
            faults: Faults::default(),
        }
    }

    /// The plan.
    pub fn faults(&self) -> &Faults {
        &self.faults
    }
}

macro_rules! forward {
    ($($call:ident => fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($arg: $type),*) -> Result<$output> {
            self.faults.check(Call::$call)?;
            self.inner.$name($($arg),*)
        }
    )*};
}

macro_rules! forward_post {
    ($($call:ident => fn $name:ident($queue:ty, $request:ty);)*) => {$(
        unsafe fn $name(&self, queue: &$queue, requests: &[$request]) -> PostResult {
            self.faults.check(Call::$call).map_err(|error| PostError { posted: 0, error })?;
            // SAFETY: the caller's promise is passed on unchanged.
            unsafe { self.inner.$name(queue, requests) }
        }
    )*};
}

impl<V: Verbs> Verbs for Faulty<V> {
    type Context = V::Context;
    type Pd = V::Pd;
    type Mr = V::Mr;
    type Channel = V::Channel;
    type Cq = V::Cq;
    type Srq = V::Srq;
    type Qp = V::Qp;
    type CmChannel = V::CmChannel;
    type CmId = V::CmId;

    forward! {
        GetDeviceList => fn devices() -> Vec<DeviceInfo>;
        OpenDevice => fn open(name: &str) -> V::Context;
        QueryDevice => fn query_device(context: &V::Context) -> DeviceLimits;
        QueryPort => fn query_port(context: &V::Context, port: PortNumber) -> PortInfo;
        QueryGid => fn query_gids(context: &V::Context, port: PortNumber) -> Vec<GidEntry>;
        QueryPkey => fn query_pkeys(context: &V::Context, port: PortNumber) -> Vec<Pkey>;
        GetAsyncEvent => fn next_async_event(context: &V::Context) -> Option<AsyncEvent>;
        AllocPd => fn alloc_pd(context: &V::Context) -> V::Pd;
        CreateChannel => fn create_channel(context: &V::Context) -> V::Channel;
        GetCqEvent => fn next_notification(channel: &V::Channel) -> Option<CqTag>;
        CreateCq => fn create_cq(channel: &V::Channel, entries: u32, tag: CqTag) -> V::Cq;
        ResizeCq => fn resize_cq(cq: &mut V::Cq, entries: u32) -> ();
        ArmCq => fn arm_cq(cq: &V::Cq) -> ();
        PollCq => fn poll_cq(cq: &V::Cq, out: &mut [Completion]) -> usize;
        CreateSrq => fn create_srq(pd: &V::Pd, depth: u32, tag: SrqTag) -> V::Srq;
        ModifySrq => fn arm_srq(srq: &V::Srq, limit: u32) -> ();
        CreateQp => fn create_qp(pd: &V::Pd, spec: QpSpec<'_, V::Cq, V::Srq>) -> V::Qp;
        ModifyQp => fn modify_qp(qp: &V::Qp, transition: &Transition) -> ();
        CmCreateChannel => fn cm_channel() -> V::CmChannel;
        CmGetEvent => fn cm_next_event(channel: &V::CmChannel) -> Option<CmEvent<V::CmId>>;
        CmCreateId => fn cm_create_id(channel: &V::CmChannel, token: CmToken) -> V::CmId;
        CmListen => fn cm_listen(id: &V::CmId, address: SocketAddr, backlog: u32) -> SocketAddr;
        CmResolveAddress => fn cm_resolve_address(
            id: &V::CmId, source: Option<SocketAddr>, destination: SocketAddr, timeout: Duration
        ) -> ();
        CmResolveRoute => fn cm_resolve_route(id: &V::CmId, timeout: Duration) -> ();
        CmConnect => fn cm_connect(id: &V::CmId, offer: &CmOffer<'_>) -> ();
        CmInitQpAttr => fn cm_route(id: &V::CmId) -> CmRoute;
        CmAccept => fn cm_accept(id: &V::CmId, offer: &CmOffer<'_>) -> ();
        CmEstablish => fn cm_establish(id: &V::CmId) -> ();
    }

    forward_post! {
        PostSend => fn post_send(V::Qp, SendRequest);
        PostRecv => fn post_recv(V::Qp, RecvRequest);
        PostSrqRecv => fn post_srq_recv(V::Srq, RecvRequest);
    }

    unsafe fn register(
        &self,
        pd: &V::Pd,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<V::Mr> {
        self.faults.check(Call::RegMr)?;
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { self.inner.register(pd, start, len, access) }
    }

    fn prepare_for_fork(&self) -> ForkSafety {
        self.inner.prepare_for_fork()
    }

    fn ip_interfaces(
        &self,
        context: &V::Context,
        port: PortNumber,
        gids: &[GidEntry],
    ) -> Vec<IpInterface> {
        self.inner.ip_interfaces(context, port, gids)
    }

    fn traffic_class(&self, context: &V::Context, port: PortNumber) -> Option<u8> {
        self.inner.traffic_class(context, port)
    }

    fn ipoib_address(&self, gid: Gid, pkey: Pkey) -> Option<IpAddr> {
        self.inner.ipoib_address(gid, pkey)
    }

    fn lockable(&self, pd: &V::Pd) -> Option<u64> {
        self.inner.lockable(pd)
    }

    fn writes_in_order(&self, qp: &V::Qp) -> bool {
        self.inner.writes_in_order(qp)
    }
}
