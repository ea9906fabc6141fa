//! The calls with which Open MPI puts, gets, does atomics and flushes.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use btl::Access;

use crate::host::{self, Code, EndpointId, Module};
use crate::memory::{self, Handle, RemoteHandle};
use crate::operation::{Action, Completion, CompletionFn};
use crate::state::STATE;

const ATOMIC_ADD: c_int = 1;

impl Action {
    /// Does it with the processor, and returns an atomic's previous value.
    ///
    /// # Safety
    ///
    /// `target` must be a window's memory, and aligned for an atomic.
    unsafe fn apply(self, target: *mut u8) -> Option<u64> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Put(data) => target.copy_from(data.as_ptr(), data.len()),
                Self::Get(mut landing) => target.copy_to(landing.as_mut_ptr(), landing.len()),
                Self::Add(amount) => {
                    return Some(AtomicU64::from_ptr(target.cast()).fetch_add(amount, SeqCst));
                }
                Self::CompareSwap { expected, new } => {
                    let word = AtomicU64::from_ptr(target.cast());
                    let swapped = word.compare_exchange(expected, new, SeqCst, SeqCst);
                    return Some(swapped.unwrap_or_else(|found| found));
                }
            }
        }
        None
    }
}

/// Starts an action at an address that `remote` covers.
///
/// # Safety
///
/// With no handle, the address must be in this process. Windows name memory that the ranks of a host
/// share in that way, and may give no endpoint either.
unsafe fn begin(
    completion: Completion,
    remote: Option<&RemoteHandle>,
    address: u64,
    action: Action,
) -> Code {
    // The window then takes a lock, and uses a get and a put.
    if matches!(action, Action::Add(_) | Action::CompareSwap { .. }) && !address.is_multiple_of(8) {
        return Code::NOT_SUPPORTED;
    }
    if let Some(remote) = remote {
        return STATE.lock().begin(completion, remote, address, action);
    }
    let target = ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: the caller's promise.
    completion.store(unsafe { action.apply(target) });
    let tables = &mut STATE.lock().tables;
    let serial = tables.transfers.insert(completion, None);
    tables.end(serial, Code::SUCCESS);
    Code::SUCCESS
}

/// Defines `btl_put` or `btl_get`.
macro_rules! rdma {
    ($name:ident, $action:path, $access:expr) => {
        /// # Safety
        ///
        /// The local bytes, and their handle if there is one, must be the transfer's until it ends.
        /// See [`begin`] too.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            _: *mut Module,
            to: EndpointId,
            local: *mut u8,
            address: u64,
            handle: *const Handle,
            remote: Option<&RemoteHandle>,
            len: usize,
            _flags: c_int,
            _order: c_int,
            callback: Option<CompletionFn>,
            context: *mut c_void,
            data: *mut c_void,
        ) -> Code {
            // SAFETY: the caller's promise.
            let buffer = unsafe { memory::local(local, len, handle, $access) };
            let completion = Completion {
                to,
                local,
                handle: handle.cast(),
                callback,
                context,
                data,
            };
            // SAFETY: the caller's promise.
            unsafe { begin(completion, remote, address, $action(buffer)) }
        }
    };
}

rdma!(rs_put, Action::Put, Access::READ);
rdma!(rs_get, Action::Get, Access::ALL);

/// # Safety
///
/// As for [`begin`].
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_atomic_op(
    module: *mut Module,
    to: EndpointId,
    address: u64,
    remote: Option<&RemoteHandle>,
    op: c_int,
    operand: u64,
    flags: c_int,
    order: c_int,
    callback: Option<CompletionFn>,
    context: *mut c_void,
    data: *mut c_void,
) -> Code {
    let (local, handle) = (ptr::null_mut(), ptr::null());
    // SAFETY: the caller's promise, and there is no place for a result.
    unsafe {
        rs_atomic_fop(
            module, to, local, address, handle, remote, op, operand, flags, order, callback,
            context, data,
        )
    }
}

/// # Safety
///
/// `local` must be null, or 8 bytes that are the operation's until it ends. See [`begin`] too.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_atomic_fop(
    _: *mut Module,
    to: EndpointId,
    local: *mut u8,
    address: u64,
    handle: *const Handle,
    remote: Option<&RemoteHandle>,
    op: c_int,
    operand: u64,
    flags: c_int,
    _order: c_int,
    callback: Option<CompletionFn>,
    context: *mut c_void,
    data: *mut c_void,
) -> Code {
    if op != ATOMIC_ADD || flags != 0 {
        return Code::NOT_SUPPORTED;
    }
    let completion = Completion {
        to,
        local,
        handle: handle.cast(),
        callback,
        context,
        data,
    };
    // SAFETY: the caller's promise.
    unsafe { begin(completion, remote, address, Action::Add(operand)) }
}

/// # Safety
///
/// As for [`rs_atomic_fop`].
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_atomic_cswap(
    _: *mut Module,
    to: EndpointId,
    local: *mut u8,
    address: u64,
    handle: *const Handle,
    remote: Option<&RemoteHandle>,
    expected: u64,
    new: u64,
    flags: c_int,
    _order: c_int,
    callback: Option<CompletionFn>,
    context: *mut c_void,
    data: *mut c_void,
) -> Code {
    if flags != 0 {
        return Code::NOT_SUPPORTED;
    }
    let completion = Completion {
        to,
        local,
        handle: handle.cast(),
        callback,
        context,
        data,
    };
    // SAFETY: the caller's promise.
    unsafe {
        begin(
            completion,
            remote,
            address,
            Action::CompareSwap { expected, new },
        )
    }
}

/// Waits for the transfers that have been started so far, with any peer, and for their callbacks.
/// A window frees what those read as soon as this returns.
#[unsafe(no_mangle)]
extern "C" fn rs_flush(_: *mut Module, _: EndpointId) -> Code {
    let last = STATE.lock().tables.transfers.last();
    loop {
        // Callers loop on this call alone, so it polls even with nothing to wait for.
        host::opal_progress();
        if STATE.lock().tables.transfers.are_over_up_to(last) {
            return Code::SUCCESS;
        }
    }
}
