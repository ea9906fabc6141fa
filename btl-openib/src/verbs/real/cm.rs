//! rdma_cm, used without handing it a queue pair.
//!
//! librdmacm opens devices for itself, and could only manage queue pairs made on its own contexts.
//! So it is told a queue pair's number and asked for the route, as rdma_establish(3) describes.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, ptr};

use socket2::SockAddr;

use super::handle::{Handle, check, got_event, int, set_nonblocking};
use super::{device, sys};
use crate::verbs::*;

/// Reasons in an InfiniBand connection rejection.
const INVALID_SERVICE_ID: c_int = 8;
const CONSUMER_DEFINED: c_int = 28;

/// An rdma_cm event channel.
pub struct CmChannel(Arc<Handle<sys::rdma_event_channel>>);

impl Pollable for CmChannel {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel keeps its descriptor open for as long as it lives.
        Some(unsafe { BorrowedFd::borrow_raw((*self.0.raw()).fd) })
    }
}

impl CmChannel {
    pub(super) fn new() -> Result<Self> {
        unsafe extern "C" fn destroy(channel: *mut sys::rdma_event_channel) -> c_int {
            // SAFETY: only the channel's handle calls this, once.
            unsafe { sys::rdma_destroy_event_channel(channel) };
            0
        }
        // SAFETY: the new channel has no other owner.
        let channel = Self(unsafe {
            Handle::new(
                Call::CmCreateChannel,
                || sys::rdma_create_event_channel(),
                destroy,
                vec![],
            )?
        });
        channel
            .fd()
            .map_or(Ok(()), |fd| set_nonblocking(Call::CmCreateChannel, fd))?;
        Ok(channel)
    }

    pub(super) fn next_event(&self) -> Result<Option<CmEvent<CmId>>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is writable.
        if !got_event(Call::CmGetEvent, unsafe {
            sys::rdma_get_cm_event(self.0.raw(), &mut raw)
        })? {
            return Ok(None);
        }
        // SAFETY: the event is valid until it is acknowledged, which happens once, after its use.
        unsafe {
            let event = self.read(&*raw);
            sys::rdma_ack_cm_event(raw);
            event.map(Some)
        }
    }

    /// # Safety
    ///
    /// `event` must be unacknowledged, from this channel, and read only once.
    unsafe fn read(&self, event: &sys::rdma_cm_event) -> Result<CmEvent<CmId>> {
        use sys::rdma_cm_event_type::*;
        // Some statuses are a negated errno and some a code of the transport.
        let errno = event.status.min(0).saturating_neg();
        // SAFETY: connected identifiers get the `conn` form, whose data lives as long as the event.
        let data = || unsafe {
            let sys::rdma_conn_param {
                private_data,
                private_data_len,
                ..
            } = event.param.conn;
            match private_data.is_null() {
                true => Vec::new(),
                false => std::slice::from_raw_parts(private_data.cast(), private_data_len.into())
                    .to_vec(),
            }
        };
        // SAFETY: an identifier cannot be destroyed while it has an unacknowledged event. That of
        // a request inherits its listener's context.
        let token = CmToken(unsafe { (*event.id).context }.addr());
        let kind = match event.event {
            RDMA_CM_EVENT_ADDR_RESOLVED => CmEventKind::AddressResolved,
            RDMA_CM_EVENT_ADDR_ERROR => CmEventKind::AddressError { errno },
            RDMA_CM_EVENT_ROUTE_RESOLVED => CmEventKind::RouteResolved,
            RDMA_CM_EVENT_ROUTE_ERROR => CmEventKind::RouteError { errno },
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: a request comes with a new identifier, which its reader owns.
                let id = unsafe { CmId::adopt(self, event.id)? };
                CmEventKind::ConnectRequest { id, data: data() }
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => CmEventKind::ConnectResponse { data: data() },
            RDMA_CM_EVENT_CONNECT_ERROR => CmEventKind::ConnectError { errno },
            RDMA_CM_EVENT_UNREACHABLE => CmEventKind::Unreachable { errno },
            RDMA_CM_EVENT_REJECTED => {
                let reason = match event.status {
                    INVALID_SERVICE_ID => Rejection::NoListener,
                    CONSUMER_DEFINED => Rejection::ByPeer,
                    other => Rejection::Other(other),
                };
                CmEventKind::Rejected {
                    reason,
                    data: data(),
                }
            }
            RDMA_CM_EVENT_ESTABLISHED => CmEventKind::Established,
            RDMA_CM_EVENT_DISCONNECTED => CmEventKind::Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => CmEventKind::DeviceRemoval,
            RDMA_CM_EVENT_ADDR_CHANGE => CmEventKind::AddressChange,
            RDMA_CM_EVENT_TIMEWAIT_EXIT => CmEventKind::TimewaitExit,
            other => CmEventKind::Other(other),
        };
        Ok(CmEvent { token, kind })
    }
}

/// An rdma_cm identifier.
pub struct CmId(Arc<Handle<sys::rdma_cm_id>>);

impl std::fmt::Debug for CmId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CmId").field(&self.0.raw()).finish()
    }
}

impl CmId {
    pub(super) fn new(channel: &CmChannel, token: CmToken) -> Result<Self> {
        let (mut raw, context) = (ptr::null_mut(), ptr::without_provenance_mut(token.0));
        // SAFETY: the channel is live, and the new identifier has no other owner.
        unsafe {
            check(
                Call::CmCreateId,
                sys::rdma_create_id(
                    channel.0.raw(),
                    &mut raw,
                    context,
                    sys::rdma_port_space::RDMA_PS_TCP,
                ),
            )?;
            Self::adopt(channel, raw)
        }
    }

    /// # Safety
    ///
    /// `raw` must be an identifier on `channel` that nothing else owns.
    unsafe fn adopt(channel: &CmChannel, raw: *mut sys::rdma_cm_id) -> Result<Self> {
        // SAFETY: the caller hands over the identifier.
        unsafe {
            Handle::new(
                Call::CmCreateId,
                || raw,
                sys::rdma_destroy_id,
                vec![channel.0.clone()],
            )
        }
        .map(Self)
    }

    pub(super) fn listen(&self, mut address: SocketAddr, backlog: u32) -> Result<SocketAddr> {
        let (id, wanted) = (self.0.raw(), SockAddr::from(address));
        // SAFETY: the identifier is live and the address is only read. Binding fills in the source
        // address, whose port is at the same offset in both families.
        unsafe {
            check(
                Call::CmBind,
                sys::rdma_bind_addr(id, wanted.as_ptr().cast_mut().cast()),
            )?;
            check(Call::CmListen, sys::rdma_listen(id, int(backlog)))?;
            address.set_port(u16::from_be(
                (*id).route.addr.src_addr_union.src_sin.sin_port,
            ));
        }
        Ok(address)
    }

    pub(super) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let (source, destination) = (source.map(SockAddr::from), SockAddr::from(destination));
        let raw = |address: &SockAddr| address.as_ptr().cast_mut().cast();
        let (from, to) = (
            source.as_ref().map_or(ptr::null_mut(), raw),
            raw(&destination),
        );
        // SAFETY: the identifier is live, and the addresses outlive the call, which only reads them.
        check(Call::CmResolveAddress, unsafe {
            sys::rdma_resolve_addr(self.0.raw(), from, to, milliseconds(timeout))
        })
    }

    pub(super) fn resolve_route(&self, timeout: Duration) -> Result<()> {
        // SAFETY: the identifier is live.
        check(Call::CmResolveRoute, unsafe {
            sys::rdma_resolve_route(self.0.raw(), milliseconds(timeout))
        })
    }

    /// The identifier, for the calls that use its device without checking that it has one.
    fn bound(&self, call: Call) -> Result<*mut sys::rdma_cm_id> {
        let id = self.0.raw();
        // SAFETY: the identifier is live.
        if unsafe { (*id).verbs }.is_null() {
            Err(Error::new(call, libc::EINVAL))
        } else {
            Ok(id)
        }
    }

    pub(super) fn connect(&self, offer: &CmOffer<'_>) -> Result<()> {
        let mut param = conn_param(Call::CmConnect, offer, CM_REQUEST_DATA)?;
        // SAFETY: the identifier has a device, and the private data outlives the call.
        check(Call::CmConnect, unsafe {
            sys::rdma_connect(self.bound(Call::CmConnect)?, &mut param)
        })
    }

    pub(super) fn route(&self) -> Result<CmRoute> {
        use sys::ibv_qp_state::*;
        let id = self.bound(Call::CmInitQpAttr)?;
        // SAFETY: the struct holds only integers, and the identifier is live.
        let attributes = |state| unsafe {
            let mut attr = sys::ibv_qp_attr {
                qp_state: state,
                ..mem::zeroed()
            };
            check(
                Call::CmInitQpAttr,
                sys::rdma_init_qp_attr(id, &mut attr, &mut 0),
            )
            .map(|()| attr)
        };
        let (init, receive, send) = (
            attributes(IBV_QPS_INIT)?,
            attributes(IBV_QPS_RTR)?,
            attributes(IBV_QPS_RTS)?,
        );
        let vector = receive.ah_attr;
        let global = (vector.is_global != 0).then_some(GlobalRoute {
            // SAFETY: both forms of the union are 16 plain bytes.
            gid: Gid(unsafe { vector.grh.dgid.raw }),
            source_index: vector.grh.sgid_index,
            hop_limit: vector.grh.hop_limit,
            traffic_class: vector.grh.traffic_class,
            flow_label: vector.grh.flow_label,
        });
        Ok(CmRoute {
            // SAFETY: the identifier has an open context, which keeps its device.
            device: unsafe { device::name_of((*(*id).verbs).device) },
            path: Path {
                port: PortNumber(init.port_num),
                lid: Lid(vector.dlid),
                global,
                service_level: vector.sl,
                mtu: device::mtu(receive.path_mtu),
            },
            pkey_index: init.pkey_index,
            remote: QpNumber(receive.dest_qp_num),
            recv_psn: Psn(receive.rq_psn & 0xff_ffff),
            send_psn: Psn(send.sq_psn & 0xff_ffff),
        })
    }

    pub(super) fn accept(&self, offer: &CmOffer<'_>) -> Result<()> {
        let mut param = conn_param(Call::CmAccept, offer, CM_ACCEPT_DATA)?;
        // SAFETY: the identifier has a device, and the private data outlives the call.
        check(Call::CmAccept, unsafe {
            sys::rdma_accept(self.bound(Call::CmAccept)?, &mut param)
        })
    }

    pub(super) fn establish(&self) -> Result<()> {
        // SAFETY: the identifier is live and has no queue pair of its own.
        check(Call::CmEstablish, unsafe {
            sys::rdma_establish(self.0.raw())
        })
    }
}

/// The kernel refuses a timeout of 0.
fn milliseconds(timeout: Duration) -> c_int {
    int(timeout.as_millis()).max(1)
}

fn data_len(call: Call, data: &[u8], limit: usize) -> Result<u8> {
    if data.len() <= limit {
        Ok(data.len() as u8)
    } else {
        Err(Error::new(call, libc::EINVAL))
    }
}

/// Read depths and retry counts stay 0: they would only come back as advice for the queue pair.
fn conn_param(call: Call, offer: &CmOffer<'_>, limit: usize) -> Result<sys::rdma_conn_param> {
    Ok(sys::rdma_conn_param {
        private_data: offer.data.as_ptr().cast(),
        private_data_len: data_len(call, offer.data, limit)?,
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 0,
        retry_count: 0,
        rnr_retry_count: 0,
        srq: 0,
        qp_num: offer.qp.0,
    })
}
