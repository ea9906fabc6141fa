//! The data path: chains of work requests built on the stack, and batched polling.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::ptr;

use super::handle::failure;
use super::{Cq, sys};
use crate::verbs::*;

// The device reads a request's piece where it is, as its scatter list.
const _: () = assert!(
    size_of::<Piece>() == size_of::<sys::ibv_sge>()
        && offset_of!(Piece, address) == offset_of!(sys::ibv_sge, addr)
        && offset_of!(Piece, len) == offset_of!(sys::ibv_sge, length)
        && offset_of!(Piece, key) == offset_of!(sys::ibv_sge, lkey)
);

#[inline]
pub(super) fn sends(
    requests: &[SendRequest],
    post: impl Fn(*mut sys::ibv_send_wr, *mut *mut sys::ibv_send_wr) -> c_int,
) -> PostResult {
    in_chains(Call::PostSend, requests, send_wr, post)
}

#[inline]
pub(super) fn receives(
    call: Call,
    requests: &[RecvRequest],
    post: impl Fn(*mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> c_int,
) -> PostResult {
    let recv_wr = |request: &RecvRequest, next| sys::ibv_recv_wr {
        wr_id: request.id.0,
        next,
        sg_list: ptr::from_ref(&request.buffer).cast_mut().cast(),
        num_sge: (request.buffer.len > 0).into(),
    };
    in_chains(call, requests, recv_wr, post)
}

#[inline]
fn in_chains<Request, Wr>(
    call: Call,
    requests: &[Request],
    convert: impl Fn(&Request, *mut Wr) -> Wr,
    post: impl Fn(*mut Wr, *mut *mut Wr) -> c_int,
) -> PostResult {
    let mut storage = MaybeUninit::<[Wr; POST_BATCH]>::uninit();
    let first = storage.as_mut_ptr().cast::<Wr>();
    for (chains_done, chain) in requests.chunks(POST_BATCH).enumerate() {
        for (index, request) in chain.iter().enumerate() {
            let next = if index + 1 < chain.len() {
                first.wrapping_add(index + 1)
            } else {
                ptr::null_mut()
            };
            // SAFETY: a chain has at most `POST_BATCH` requests, so the slot is inside `storage`.
            unsafe { first.add(index).write(convert(request, next)) };
        }
        let mut bad = first;
        let code = post(first, &mut bad);
        if code != 0 {
            // A provider that names no request of this chain has taken none of it.
            let taken = (0..chain.len())
                .find(|&index| first.wrapping_add(index) == bad)
                .unwrap_or(0);
            return Err(PostError {
                posted: chains_done * POST_BATCH + taken,
                error: failure(call, code),
            });
        }
    }
    Ok(())
}

#[inline]
fn send_wr(request: &SendRequest, next: *mut sys::ibv_send_wr) -> sys::ibv_send_wr {
    use sys::ibv_send_flags as Flags;
    use sys::ibv_wr_opcode::*;
    let rdma = |remote: Remote| sys::wr_t {
        rdma: sys::rdma_t {
            remote_addr: remote.address,
            rkey: remote.key.0,
        },
    };
    let atomic = |remote: Remote, compare_add, swap| sys::wr_t {
        atomic: sys::atomic_t {
            remote_addr: remote.address,
            compare_add,
            swap,
            rkey: remote.key.0,
        },
    };
    let (opcode, wr, immediate) = match request.operation {
        Operation::Send => (IBV_WR_SEND, rdma(Remote::default()), 0),
        Operation::SendWithImmediate(value) => {
            (IBV_WR_SEND_WITH_IMM, rdma(Remote::default()), value)
        }
        Operation::Write(remote) => (IBV_WR_RDMA_WRITE, rdma(remote), 0),
        Operation::Read(remote) => (IBV_WR_RDMA_READ, rdma(remote), 0),
        Operation::FetchAdd { remote, add } => {
            (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(remote, add, 0), 0)
        }
        Operation::CompareSwap {
            remote,
            expected,
            new,
        } => (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(remote, expected, new), 0),
    };
    let flag = |wanted: bool, flag: Flags| if wanted { flag.0 } else { 0 };
    sys::ibv_send_wr {
        wr_id: request.id.0,
        next,
        // irdma reads the first entry of any list that is there.
        sg_list: match request.local.len {
            0 => ptr::null_mut(),
            _ => ptr::from_ref(&request.local).cast_mut().cast(),
        },
        num_sge: (request.local.len > 0).into(),
        opcode,
        send_flags: flag(request.signalled, Flags::IBV_SEND_SIGNALED)
            | flag(request.inline, Flags::IBV_SEND_INLINE),
        imm_data_invalidated_rkey_union: sys::imm_data_invalidated_rkey_union_t {
            imm_data: immediate.to_be(),
        },
        wr,
        qp_type: sys::qp_type_t {
            xrc: sys::xrc_t { remote_srqn: 0 },
        },
        bind_mw_tso_union: sys::bind_mw_tso_union_t {
            tso: sys::tso_t {
                hdr: ptr::null_mut(),
                hdr_sz: 0,
                mss: 0,
            },
        },
    }
}

#[inline]
pub(super) fn poll(cq: &Cq, out: &mut [Completion]) -> Result<usize> {
    let mut storage = MaybeUninit::<[sys::ibv_wc; POLL_BATCH]>::uninit();
    let first = storage.as_mut_ptr().cast::<sys::ibv_wc>();
    // SAFETY: the queue is live, and `storage` has room for as many entries as are asked for.
    let code = unsafe { sys::ibv_poll_cq(cq.raw(), out.len().min(POLL_BATCH) as c_int, first) };
    // The negative value is the provider's own, and errno is not set.
    let count = usize::try_from(code).map_err(|_| Error::new(Call::PollCq, libc::EIO))?;
    for (index, slot) in out.iter_mut().enumerate().take(count) {
        // SAFETY: the provider filled `count` entries.
        *slot = unsafe { completion(first.add(index)) };
    }
    Ok(count)
}

/// Reads field by field, because providers leave unset those that do not apply.
///
/// # Safety
///
/// `wc` must have been filled by `ibv_poll_cq`.
#[inline]
unsafe fn completion(wc: *const sys::ibv_wc) -> Completion {
    use sys::ibv_wc_status::*;
    // SAFETY: the identifier, status and queue pair are always set; the opcode and flags on
    // success; the length for receives; and the immediate value when its flag is.
    unsafe {
        let status = match (*wc).status {
            IBV_WC_SUCCESS => Status::Success,
            IBV_WC_WR_FLUSH_ERR => Status::Flushed,
            IBV_WC_LOC_LEN_ERR => Status::LocalLength,
            IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
            IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
            IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
            IBV_WC_REM_OP_ERR => Status::RemoteOperation,
            IBV_WC_RETRY_EXC_ERR => Status::RetryExceeded,
            IBV_WC_RNR_RETRY_EXC_ERR => Status::RnrRetryExceeded,
            other => Status::Other(other as u8),
        };
        let received =
            status == Status::Success && (*wc).opcode & sys::ibv_wc_opcode::IBV_WC_RECV != 0;
        let has_immediate = received && (*wc).wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
        Completion {
            id: WorkId((*wc).wr_id),
            status,
            qp: QpNumber((*wc).qp_num),
            len: if received { (*wc).byte_len } else { 0 },
            immediate: has_immediate
                .then(|| u32::from_be((*wc).imm_data_invalidated_rkey_union.imm_data)),
        }
    }
}
