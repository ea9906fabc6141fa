//! Completion channels, completion queues, shared receive queues and queue pairs.

use std::ffi::{c_int, c_uint, c_void};
use std::mem;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::handle::{Handle, Parent, check, got_event, int, optional_function, set_nonblocking};
use super::{Context, Pd, sys};
use crate::verbs::*;

/// A completion channel.
pub struct Channel(Arc<Handle<sys::ibv_comp_channel>>);

impl Pollable for Channel {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel keeps its descriptor open for as long as it lives.
        Some(unsafe { BorrowedFd::borrow_raw((*self.0.raw()).fd) })
    }
}

impl Channel {
    pub(super) fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context is open, and the new channel has no other owner.
        let channel = Self(unsafe {
            let create = || sys::ibv_create_comp_channel(context.0.raw());
            Handle::new(
                Call::CreateChannel,
                create,
                sys::ibv_destroy_comp_channel,
                vec![context.0.clone()],
            )?
        });
        channel
            .fd()
            .map_or(Ok(()), |fd| set_nonblocking(Call::CreateChannel, fd))?;
        Ok(channel)
    }

    pub(super) fn next_notification(&self) -> Result<Option<CqTag>> {
        let (mut cq, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and both results are writable.
        let code = unsafe { sys::ibv_get_cq_event(self.0.raw(), &mut cq, &mut tag) };
        if !got_event(Call::GetCqEvent, code)? {
            return Ok(None);
        }
        // SAFETY: a queue cannot be destroyed until its event is acknowledged.
        unsafe { sys::ibv_ack_cq_events(cq, 1) };
        Ok(Some(CqTag(tag.addr() as u32)))
    }
}

/// A completion queue.
pub struct Cq(Arc<Handle<sys::ibv_cq>>);

impl CompletionQueue for Cq {
    fn reported_size(&self) -> u32 {
        // SAFETY: the queue is live, and only `resize`, which has it exclusively, changes this.
        unsafe { (*self.raw()).cqe }.max(0) as u32
    }
}

impl Cq {
    pub(super) fn new(channel: &Channel, entries: u32, tag: CqTag) -> Result<Self> {
        let (raw, tag) = (channel.0.raw(), ptr::without_provenance_mut(tag.0 as usize));
        // SAFETY: the channel and its context are live, and the new queue has no other owner.
        unsafe {
            let create = || sys::ibv_create_cq((*raw).context, int(entries), tag, raw, 0);
            Handle::new(
                Call::CreateCq,
                create,
                sys::ibv_destroy_cq,
                vec![channel.0.clone()],
            )
            .map(Self)
        }
    }

    pub(super) fn resize(&mut self, entries: u32) -> Result<()> {
        // SAFETY: the queue is live.
        check(Call::ResizeCq, unsafe {
            sys::ibv_resize_cq(self.raw(), int(entries))
        })
    }

    pub(super) fn arm(&self) -> Result<()> {
        // SAFETY: the queue is live.
        check(Call::ArmCq, unsafe {
            sys::ibv_req_notify_cq(self.raw(), 0)
        })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw()
    }
}

/// A shared receive queue.
pub struct Srq(Arc<Handle<sys::ibv_srq>>);

impl Srq {
    pub(super) fn new(pd: &Pd, depth: u32, tag: SrqTag) -> Result<Self> {
        let mut init = sys::ibv_srq_init_attr {
            srq_context: ptr::without_provenance_mut(tag.0 as usize),
            attr: sys::ibv_srq_attr {
                max_wr: depth,
                max_sge: 1,
                srq_limit: 0,
            },
        };
        // SAFETY: the domain is live, and the new queue has no other owner.
        unsafe {
            let create = || sys::ibv_create_srq(pd.0.raw(), &mut init);
            Handle::new(
                Call::CreateSrq,
                create,
                sys::ibv_destroy_srq,
                vec![pd.0.clone()],
            )
            .map(Self)
        }
    }

    pub(super) fn arm(&self, limit: u32) -> Result<()> {
        let mut attr = sys::ibv_srq_attr {
            max_wr: 0,
            max_sge: 0,
            srq_limit: limit,
        };
        let mask = sys::ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 as c_int;
        // SAFETY: the queue is live.
        check(Call::ModifySrq, unsafe {
            sys::ibv_modify_srq(self.raw(), &mut attr, mask)
        })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.0.raw()
    }
}

/// A reliable-connected queue pair.
pub struct Qp {
    handle: Arc<Handle<sys::ibv_qp>>,
    number: QpNumber,
    caps: QpCaps,
}

impl QueuePair for Qp {
    #[inline]
    fn number(&self) -> QpNumber {
        self.number
    }

    #[inline]
    fn caps(&self) -> QpCaps {
        self.caps
    }
}

impl Qp {
    pub(super) fn new(pd: &Pd, spec: &QpSpec<'_, Cq, Srq>) -> Result<Self> {
        let own_receives = u32::from(spec.srq.is_none());
        let mut init = sys::ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: spec.send_cq.raw(),
            recv_cq: spec.recv_cq.raw(),
            srq: spec.srq.map_or(ptr::null_mut(), Srq::raw),
            cap: sys::ibv_qp_cap {
                max_send_wr: spec.caps.send_depth,
                max_recv_wr: spec.caps.recv_depth * own_receives,
                max_send_sge: 1,
                max_recv_sge: own_receives,
                max_inline_data: spec.caps.inline,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        let mut parents: Vec<Parent> =
            vec![spec.send_cq.0.clone(), spec.recv_cq.0.clone(), pd.0.clone()];
        parents.extend(spec.srq.map(|srq| srq.0.clone() as Parent));
        // SAFETY: all that `init` names is live, and the new queue pair has no other owner.
        let handle = unsafe {
            Handle::new(
                Call::CreateQp,
                || sys::ibv_create_qp(pd.0.raw(), &mut init),
                sys::ibv_destroy_qp,
                parents,
            )?
        };
        // SAFETY: the queue pair is live, and its number never changes.
        let number = QpNumber(unsafe { (*handle.raw()).qp_num });
        let caps = QpCaps {
            send_depth: init.cap.max_send_wr,
            recv_depth: init.cap.max_recv_wr,
            inline: init.cap.max_inline_data,
        };
        Ok(Self {
            handle,
            number,
            caps,
        })
    }

    /// Sets exactly the attributes that ibv_modify_qp(3) requires of each transition.
    pub(super) fn modify(&self, transition: &Transition) -> Result<()> {
        use sys::ibv_qp_attr_mask as Mask;
        use sys::ibv_qp_state::*;
        // SAFETY: the struct holds only integers.
        let mut attr: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        let mask = match *transition {
            Transition::Init {
                port,
                pkey_index,
                access,
            } => {
                attr.qp_state = IBV_QPS_INIT;
                attr.port_num = port.0;
                attr.pkey_index = pkey_index;
                attr.qp_access_flags = access.bits();
                Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS
            }
            Transition::ReadyToReceive {
                path,
                remote,
                psn,
                reads_in,
                min_rnr_timer,
            } => {
                attr.qp_state = IBV_QPS_RTR;
                attr.ah_attr = address_vector(&path);
                attr.path_mtu = path.mtu.code().into();
                attr.dest_qp_num = remote.0;
                attr.rq_psn = psn.0 & 0xff_ffff;
                attr.max_dest_rd_atomic = reads_in;
                attr.min_rnr_timer = min_rnr_timer;
                Mask::IBV_QP_AV
                    | Mask::IBV_QP_PATH_MTU
                    | Mask::IBV_QP_DEST_QPN
                    | Mask::IBV_QP_RQ_PSN
                    | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | Mask::IBV_QP_MIN_RNR_TIMER
            }
            Transition::ReadyToSend {
                psn,
                timeout,
                retry_count,
                rnr_retry,
                reads_out,
            } => {
                attr.qp_state = IBV_QPS_RTS;
                attr.sq_psn = psn.0 & 0xff_ffff;
                attr.timeout = timeout;
                attr.retry_cnt = retry_count;
                attr.rnr_retry = rnr_retry;
                attr.max_rd_atomic = reads_out;
                Mask::IBV_QP_SQ_PSN
                    | Mask::IBV_QP_TIMEOUT
                    | Mask::IBV_QP_RETRY_CNT
                    | Mask::IBV_QP_RNR_RETRY
                    | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            }
            Transition::Error => {
                attr.qp_state = IBV_QPS_ERR;
                Mask(0)
            }
        };
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is live.
        check(Call::ModifyQp, unsafe {
            sys::ibv_modify_qp(self.raw(), &mut attr, mask)
        })
    }

    pub(super) fn writes_in_order(&self) -> bool {
        type Query = unsafe extern "C" fn(*mut sys::ibv_qp, c_uint, u32) -> c_int;
        optional_function(c"ibv_query_qp_data_in_order").is_some_and(|function| {
            // SAFETY: `Query` is the function's signature in verbs.h, and the queue pair is live.
            unsafe {
                let query = mem::transmute::<NonNull<c_void>, Query>(function);
                query(self.raw(), sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0) == 1
            }
        })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.handle.raw()
    }
}

fn address_vector(path: &Path) -> sys::ibv_ah_attr {
    let unused = GlobalRoute {
        gid: Gid::default(),
        source_index: 0,
        hop_limit: 0,
        traffic_class: 0,
        flow_label: 0,
    };
    let route = path.global.unwrap_or(unused);
    sys::ibv_ah_attr {
        grh: sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: route.gid.0 },
            flow_label: route.flow_label,
            sgid_index: route.source_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        },
        dlid: path.lid.0,
        sl: path.service_level,
        src_path_bits: 0,
        static_rate: 0,
        is_global: path.global.is_some().into(),
        port_num: path.port.0,
    }
}
