//! The verbs trait on a simulated host.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use libc::{EIO, ENODEV};

use super::State;
use super::objects::*;
use super::queues::Phase;
use super::state::{Errno, EventQueue, Home, Key, held};
use super::{Counts, SharedFlush, Sim, cm};
use crate::verbs::*;

impl Sim {
    /// Runs one call, unless it is planned to fail or the host is dead.
    ///
    /// `body` must not drop a handle, since that takes the fabric's lock too.
    fn call<T>(&self, call: Call, body: impl FnOnce(&mut State) -> Errno<T>) -> Result<T> {
        self.faults.check(call)?;
        let mut state = self.fabric.lock();
        if state.hosts[self.host.0].dead {
            Err(EIO)
        } else {
            body(&mut state)
        }
        .map_err(|code| Error::new(call, code))
    }

    fn post<R>(
        &self,
        call: Call,
        requests: &[R],
        doorbells: fn(&mut Counts) -> &mut u64,
        mut post_one: impl FnMut(&mut State, &R) -> Errno<()>,
    ) -> PostResult {
        let mut posted = 0;
        let outcome = self.call(call, |state| {
            *doorbells(&mut state.hosts[self.host.0].counts) +=
                requests.len().div_ceil(POST_BATCH) as u64;
            let outcome = requests
                .iter()
                .try_for_each(|request| post_one(state, request).map(|()| posted += 1));
            state.wake_stalled();
            outcome
        });
        outcome.map_err(|error| PostError { posted, error })
    }

    fn cm_id(&self, channel: &CmChannel, key: Key) -> CmId {
        CmId {
            owner: Owner::new(&self.fabric, key, &[&channel.owner], State::cm_destroy),
        }
    }
}

impl Verbs for Sim {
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
        ForkSafety::Native
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.call(Call::GetDeviceList, |state| {
            let describe = |device: &super::state::DeviceId| {
                let profile = &state.devices[device.0].profile;
                DeviceInfo {
                    name: profile.name.clone(),
                    guid: 2 << 56 | device.0 as u64,
                    infiniband_transport: true,
                    near_cores: profile.near_cores.clone(),
                }
            };
            Ok(state.hosts[self.host.0]
                .devices
                .iter()
                .map(describe)
                .collect())
        })
    }

    fn open(&self, name: &str) -> Result<Context> {
        let (home, signal) = self.call(Call::OpenDevice, |state| {
            let mut devices = state.hosts[self.host.0].devices.iter().copied();
            let device = devices
                .find(|device| state.devices[device.0].profile.name == name)
                .ok_or(ENODEV)?;
            let (signal, context) = (state.new_signal()?, state.new_key());
            state
                .contexts
                .insert(context, EventQueue::new(signal.clone()));
            state.devices[device.0].contexts.push(context);
            state.live(self.host).contexts += 1;
            Ok((
                Home {
                    host: self.host,
                    device,
                    context,
                },
                signal,
            ))
        })?;
        let owner = Owner::new(&self.fabric, home.context, &[], move |state, key| {
            state.contexts.remove(&key);
            state.devices[home.device.0]
                .contexts
                .retain(|&other| other != key);
            state.live(home.host).contexts -= 1;
        });
        Ok(Context {
            owner,
            home,
            signal,
        })
    }

    fn query_device(&self, context: &Context) -> Result<DeviceLimits> {
        self.call(Call::QueryDevice, |state| {
            Ok(state.profile(context.home).limits)
        })
    }

    fn query_port(&self, context: &Context, port: PortNumber) -> Result<PortInfo> {
        self.call(Call::QueryPort, |state| {
            let port = state.port(context.home.device, port)?;
            Ok(PortInfo {
                state: port.profile.state,
                link_layer: port.profile.link_layer(),
                lid: port.lid(),
                needs_global_route: port.profile.link_layer() == LinkLayer::Ethernet,
                active_mtu: port.profile.mtu,
                max_mtu: Mtu::B4096,
                max_message: port.profile.max_message,
                megabits: port.profile.megabits,
            })
        })
    }

    fn query_gids(&self, context: &Context, port: PortNumber) -> Result<Vec<GidEntry>> {
        self.call(Call::QueryGid, |state| {
            Ok(state.port(context.home.device, port)?.gids.clone())
        })
    }

    fn query_pkeys(&self, context: &Context, port: PortNumber) -> Result<Vec<Pkey>> {
        self.call(Call::QueryPkey, |state| {
            Ok(state.port(context.home.device, port)?.profile.pkeys.clone())
        })
    }

    fn next_async_event(&self, context: &Context) -> Result<Option<AsyncEvent>> {
        self.call(Call::GetAsyncEvent, |state| {
            let event =
                held(&mut state.contexts, context.owner.key).edit(|events| events.pop_front());
            if event.is_none() && state.profile(context.home).shared_flush == SharedFlush::Late {
                state.finish_late_flush(context.owner.key);
            }
            Ok(event)
        })
    }

    fn alloc_pd(&self, context: &Context) -> Result<Pd> {
        let home = context.home;
        let key = self.call(Call::AllocPd, |state| {
            state.live(home.host).pds += 1;
            Ok(state.new_key())
        })?;
        let owner = Owner::new(&self.fabric, key, &[&context.owner], move |state, _| {
            state.live(home.host).pds -= 1
        });
        Ok(Pd { owner, home })
    }

    fn lockable(&self, pd: &Pd) -> Option<u64> {
        self.fabric.lock().lockable(pd.home)
    }

    unsafe fn register(&self, pd: &Pd, start: *mut u8, len: usize, access: Access) -> Result<Mr> {
        let start = start.expose_provenance() as u64;
        let key = self.call(Call::RegMr, |state| {
            state.register(pd.home, pd.owner.key, start..start + len as u64, access)
        })?;
        Ok(Mr {
            owner: Owner::new(&self.fabric, key, &[&pd.owner], State::deregister),
        })
    }

    fn create_channel(&self, context: &Context) -> Result<Channel> {
        let home = context.home;
        let (key, signal) = self.call(Call::CreateChannel, |state| {
            let (signal, key) = (state.new_signal()?, state.new_key());
            state.channels.insert(key, EventQueue::new(signal.clone()));
            state.live(home.host).channels += 1;
            Ok((key, signal))
        })?;
        let owner = Owner::new(&self.fabric, key, &[&context.owner], move |state, key| {
            state.channels.remove(&key);
            state.live(home.host).channels -= 1;
        });
        Ok(Channel {
            owner,
            home,
            signal,
        })
    }

    fn next_notification(&self, channel: &Channel) -> Result<Option<CqTag>> {
        self.call(Call::GetCqEvent, |state| {
            let cq = held(&mut state.channels, channel.owner.key).edit(|events| events.pop_front());
            Ok(cq.map(|cq| state.cqs[&cq].tag))
        })
    }

    fn create_cq(&self, channel: &Channel, entries: u32, tag: CqTag) -> Result<Cq> {
        let (key, granted) = self.call(Call::CreateCq, |state| {
            state.create_cq(channel.home, channel.owner.key, entries, tag)
        })?;
        Ok(Cq {
            owner: Owner::new(&self.fabric, key, &[&channel.owner], State::destroy_cq),
            granted,
        })
    }

    fn resize_cq(&self, cq: &mut Cq, entries: u32) -> Result<()> {
        cq.granted = self.call(Call::ResizeCq, |state| {
            state.resize_cq(cq.owner.key, entries)
        })?;
        Ok(())
    }

    fn arm_cq(&self, cq: &Cq) -> Result<()> {
        self.call(Call::ArmCq, |state| {
            held(&mut state.cqs, cq.owner.key).armed = true;
            state.run_due();
            Ok(())
        })
    }

    fn poll_cq(&self, cq: &Cq, out: &mut [Completion]) -> Result<usize> {
        self.call(Call::PollCq, |state| {
            state.run_some();
            Ok(state.poll(cq.owner.key, out))
        })
    }

    fn create_srq(&self, pd: &Pd, depth: u32, tag: SrqTag) -> Result<Srq> {
        let key = self.call(Call::CreateSrq, |state| {
            state.create_srq(pd.home, pd.owner.key, depth, tag)
        })?;
        Ok(Srq {
            owner: Owner::new(&self.fabric, key, &[&pd.owner], State::destroy_srq),
        })
    }

    fn arm_srq(&self, srq: &Srq, limit: u32) -> Result<()> {
        self.call(Call::ModifySrq, |state| state.arm_srq(srq.owner.key, limit))
    }

    unsafe fn post_srq_recv(&self, srq: &Srq, requests: &[RecvRequest]) -> PostResult {
        let post_one = |state: &mut State, request: &_| state.post_srq_recv(srq.owner.key, request);
        self.post(
            Call::PostSrqRecv,
            requests,
            |counts| &mut counts.recv_doorbells,
            post_one,
        )
    }

    fn create_qp(&self, pd: &Pd, spec: QpSpec<'_, Cq, Srq>) -> Result<Qp> {
        let (send_cq, recv_cq) = (&spec.send_cq.owner, &spec.recv_cq.owner);
        let (srq, caps) = (spec.srq.map(|srq| &srq.owner), spec.caps);
        let keys = QpSpec {
            send_cq: &send_cq.key,
            recv_cq: &recv_cq.key,
            srq: srq.map(|srq| &srq.key),
            caps,
        };
        let (key, number) = self.call(Call::CreateQp, |state| {
            state.create_qp(pd.home, pd.owner.key, &keys)
        })?;
        let parents: Vec<_> = [send_cq, recv_cq, &pd.owner]
            .into_iter()
            .chain(srq)
            .collect();
        Ok(Qp {
            owner: Owner::new(&self.fabric, key, &parents, State::destroy_qp),
            home: pd.home,
            number,
            caps,
        })
    }

    fn modify_qp(&self, qp: &Qp, transition: &Transition) -> Result<()> {
        self.call(Call::ModifyQp, |state| {
            state.modify_qp(qp.owner.key, transition)?;
            state.wake_stalled();
            Ok(())
        })
    }

    fn ip_interfaces(
        &self,
        context: &Context,
        port: PortNumber,
        _: &[GidEntry],
    ) -> Vec<IpInterface> {
        let state = self.fabric.lock();
        Vec::from_iter(
            state
                .port(context.home.device, port)
                .map(|it| it.interface()),
        )
    }

    fn traffic_class(&self, context: &Context, port: PortNumber) -> Option<u8> {
        let state = self.fabric.lock();
        let port = state.port(context.home.device, port).ok()?;
        port.profile.traffic_class
    }

    fn ipoib_address(&self, gid: Gid, pkey: Pkey) -> Option<IpAddr> {
        let state = self.fabric.lock();
        state.ports[state.by_gid.get(&gid)?.0].ipoib_address(pkey)
    }

    fn writes_in_order(&self, qp: &Qp) -> bool {
        let state = self.fabric.lock();
        state.profile(qp.home).writes_in_order
            && state.qps[&qp.owner.key].phase == Phase::ReadyToSend
    }

    unsafe fn post_send(&self, qp: &Qp, requests: &[SendRequest]) -> PostResult {
        // SAFETY: the caller promises that inline data is readable during this call.
        let post_one =
            |state: &mut State, request: &_| unsafe { state.post_send(qp.owner.key, request) };
        self.post(
            Call::PostSend,
            requests,
            |counts| &mut counts.send_doorbells,
            post_one,
        )
    }

    unsafe fn post_recv(&self, qp: &Qp, requests: &[RecvRequest]) -> PostResult {
        let post_one = |state: &mut State, request: &_| state.post_recv(qp.owner.key, request);
        self.post(
            Call::PostRecv,
            requests,
            |counts| &mut counts.recv_doorbells,
            post_one,
        )
    }

    fn cm_channel(&self) -> Result<CmChannel> {
        let host = self.host;
        let (key, signal) = self.call(Call::CmCreateChannel, |state| {
            let (signal, key) = (state.new_signal()?, state.new_key());
            state
                .cm
                .channels
                .insert(key, EventQueue::new(signal.clone()));
            state.live(host).cm_channels += 1;
            Ok((key, signal))
        })?;
        let owner = Owner::new(&self.fabric, key, &[], move |state, key| {
            state.cm.channels.remove(&key);
            state.live(host).cm_channels -= 1;
        });
        Ok(CmChannel { owner, signal })
    }

    fn cm_next_event(&self, channel: &CmChannel) -> Result<Option<CmEvent<CmId>>> {
        let next = self.call(Call::CmGetEvent, |state| {
            Ok(state.cm_next(channel.owner.key))
        })?;
        Ok(next.map(|(token, kind)| CmEvent {
            token,
            kind: cm::with_id(kind, |key| self.cm_id(channel, key)),
        }))
    }

    fn cm_create_id(&self, channel: &CmChannel, token: CmToken) -> Result<CmId> {
        let key = self.call(Call::CmCreateId, |state| {
            Ok(state.cm_create(self.host, channel.owner.key, token))
        })?;
        Ok(self.cm_id(channel, key))
    }

    fn cm_listen(&self, id: &CmId, address: SocketAddr, backlog: u32) -> Result<SocketAddr> {
        self.call(Call::CmListen, |state| {
            state.cm_listen(id.owner.key, address, backlog)
        })
    }

    fn cm_resolve_address(
        &self,
        id: &CmId,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        _timeout: Duration,
    ) -> Result<()> {
        self.call(Call::CmResolveAddress, |state| {
            state.cm_resolve_address(id.owner.key, source, destination)
        })
    }

    fn cm_resolve_route(&self, id: &CmId, _timeout: Duration) -> Result<()> {
        self.call(Call::CmResolveRoute, |state| {
            state.cm_resolve_route(id.owner.key)
        })
    }

    fn cm_connect(&self, id: &CmId, offer: &CmOffer<'_>) -> Result<()> {
        self.call(Call::CmConnect, |state| {
            state.cm_connect(id.owner.key, offer)
        })
    }

    fn cm_route(&self, id: &CmId) -> Result<CmRoute> {
        self.call(Call::CmInitQpAttr, |state| state.cm_route(id.owner.key))
    }

    fn cm_accept(&self, id: &CmId, offer: &CmOffer<'_>) -> Result<()> {
        self.call(Call::CmAccept, |state| state.cm_accept(id.owner.key, offer))
    }

    fn cm_establish(&self, id: &CmId) -> Result<()> {
        self.call(Call::CmEstablish, |state| state.cm_establish(id.owner.key))
    }
}
