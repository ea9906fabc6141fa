//! Put, get, atomics and flush.
//!
//! With a key they are the node's own operations. A get with no key asks the owner, who answers with
//! a message from the one buffer into the other. That is the faster way wherever the transport does
//! not read the owner's memory by itself.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use btl::{Access, Buffer, Error, Incoming, Peer, RegionKey, Tag};
use slab::Slab;

use crate::host::{self, Code, EndpointId, Module};
use crate::memory::{self, Handle, RemoteHandle};
use crate::state::{Books, Callback, STATE, State, Work};

/// Three words: the asker's slot, an address and a length. Open MPI's own tags are below these.
pub(crate) const ASK: Tag = Tag::new(256);
/// The bytes, with that slot as their header.
const ANSWER: Tag = Tag::new(257);

const ATOMIC_ADD: c_int = 1;

type CompletionFn = unsafe extern "C" fn(
    *mut Module,
    EndpointId,
    *mut u8,
    *const Handle,
    *mut c_void,
    *mut c_void,
    Code,
);

/// How Open MPI wants to hear of a transfer's end.
pub(crate) struct Completion {
    to: EndpointId,
    /// The local bytes. A fetching atomic leaves the word's previous value here.
    local: *mut u8,
    handle: *const Handle,
    callback: Option<CompletionFn>,
    context: *mut c_void,
    data: *mut c_void,
}

impl Completion {
    /// Leaves an atomic's result where it was asked for.
    fn store(&self, previous: Option<u64>) {
        if let Some(previous) = previous.filter(|_| !self.local.is_null()) {
            // SAFETY: a fetching atomic's caller has given these 8 bytes for its result.
            unsafe { self.local.cast::<u64>().write_unaligned(previous) };
        }
    }

    pub(crate) fn report(self, code: Code) {
        let Self {
            to,
            local,
            handle,
            context,
            data,
            ..
        } = self;
        if let Some(callback) = self.callback {
            // SAFETY: these are the arguments that Open MPI gave with the callback.
            unsafe { callback(host::module(), to, local, handle, context, data, code) }
        }
    }
}

struct Transfer {
    completion: Completion,
    serial: u64,
    /// Where an answer is to land, until the node has that.
    landing: Option<Buffer>,
}

/// Those that have not ended. The node knows each by its slot plus one.
#[derive(Default)]
pub(crate) struct Transfers {
    slots: Slab<Transfer>,
    started: u64,
}

pub(crate) enum Operation {
    At {
        slot: usize,
        place: Box<(RegionKey, u64)>,
        action: Action,
    },
    Ask([u64; 3]),
    Answer(u64, Buffer),
}

pub(crate) enum Action {
    Put(Buffer),
    Get(Buffer),
    Add(u64),
    CompareSwap { expected: u64, new: u64 },
}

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
    let Some(remote) = remote else {
        // SAFETY: the caller's promise.
        completion
            .store(unsafe { action.apply(ptr::with_exposed_provenance_mut(address as usize)) });
        let callback = Callback::Transferred(completion, Code::SUCCESS);
        STATE.lock().books.callbacks.push_back(callback);
        return Code::SUCCESS;
    };
    let mut state = STATE.lock();
    let books = &mut state.books;
    let Some((peer, endpoint)) = books.endpoint(completion.to) else {
        return Code::UNREACHABLE;
    };
    let (is_first, slot) = (
        endpoint.waiting.is_empty(),
        books.transfers.slots.vacant_key(),
    );
    let (operation, landing) = match (action, remote.has_key()) {
        (Action::Get(landing), false) => {
            let request = [slot as u64, address, landing.len() as u64];
            (Operation::Ask(request), Some(landing))
        }
        (action, _) => {
            let Some(place) = remote.locate(address).map(Box::new) else {
                return Code::ERROR;
            };
            (
                Operation::At {
                    slot,
                    place,
                    action,
                },
                None,
            )
        }
    };
    books.transfers.started += 1;
    books.transfers.slots.insert(Transfer {
        completion,
        serial: books.transfers.started,
        landing,
    });
    match is_first {
        true => state.start(peer, operation),
        false => state.books.enqueue(peer, operation),
    }
    Code::SUCCESS
}

impl State {
    /// Hands an operation to the node, or puts it first among what waits.
    pub(crate) fn start(&mut self, peer: Peer, operation: Operation) {
        let Err((error, operation)) = self.try_start(peer, operation) else {
            return;
        };
        if error.is_would_block() {
            if let Some(endpoint) = self.books.busy_endpoint(peer) {
                endpoint.waiting.push_front(Work::Transfer(operation));
            }
            return;
        }
        self.books.fail(peer, &error);
        match operation {
            Operation::At { slot, .. } => self.books.end(slot, Code::ERROR),
            Operation::Ask([slot, ..]) => self.books.end(slot as usize, Code::ERROR),
            Operation::Answer(..) => {}
        }
    }

    #[allow(clippy::result_large_err, reason = "the operation is tried again")]
    fn try_start(&mut self, peer: Peer, operation: Operation) -> Result<(), (Error, Operation)> {
        match operation {
            Operation::At {
                slot,
                place,
                action,
            } => {
                let (mut node, (key, at)) = (self.node.with_context(slot as u64 + 1), &*place);
                let started = match action {
                    Action::Put(data) => (node.put(peer, key, *at, data))
                        .map_err(|it| (it.error, Action::Put(it.buffer))),
                    Action::Get(landing) => (node.get(peer, key, *at, landing))
                        .map_err(|it| (it.error, Action::Get(it.buffer))),
                    Action::Add(amount) => {
                        (node.fetch_add(peer, key, *at, amount)).map_err(|error| (error, action))
                    }
                    Action::CompareSwap { expected, new } => node
                        .compare_swap(peer, key, *at, expected, new)
                        .map_err(|error| (error, action)),
                };
                let again = |(error, action)| {
                    (
                        error,
                        Operation::At {
                            slot,
                            place,
                            action,
                        },
                    )
                };
                started.map(drop).map_err(again)
            }
            Operation::Ask(request) => (self.node.send(peer, ASK, bytemuck::bytes_of(&request)))
                .map_err(|error| (error, operation)),
            Operation::Answer(slot, data) => {
                let sent = (self.node).send_with_header(peer, ANSWER, &slot.to_ne_bytes(), data);
                (sent.map(drop)).map_err(|it| (it.error, Operation::Answer(slot, it.buffer)))
            }
        }
    }
}

impl Books {
    fn enqueue(&mut self, peer: Peer, operation: Operation) {
        if let Some(endpoint) = self.busy_endpoint(peer) {
            endpoint.waiting.push_back(Work::Transfer(operation));
        }
    }

    fn end(&mut self, slot: usize, code: Code) {
        if let Some(transfer) = self.transfers.slots.try_remove(slot) {
            (self.callbacks).push_back(Callback::Transferred(transfer.completion, code));
        }
    }

    /// The transfer that an answer with this header is for.
    fn asker(&mut self, header: &[u8]) -> Option<(usize, &mut Transfer)> {
        let slot = u64::from_ne_bytes(header.try_into().ok()?) as usize;
        Some((slot, self.transfers.slots.get_mut(slot)?))
    }

    pub(crate) fn on_incoming(&mut self, incoming: Incoming<'_>) {
        let asker = self.asker(incoming.header());
        if let Some(landing) = asker.and_then(|(_, transfer)| transfer.landing.take()) {
            incoming.land_in(landing);
        }
    }

    #[inline(never)]
    pub(crate) fn on_ask(&mut self, from: Peer, request: &[u8]) {
        let [slot, address, len]: [u64; 3] = bytemuck::pod_read_unaligned(request);
        let start = ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: ob1 has given the peer this range of a send's buffer, and keeps it until the peer
        // says that it has the bytes. Like ob1, this trusts the ranks of the job.
        let data = unsafe { Buffer::from_raw_parts(start, len as usize, Access::READ, ()) };
        self.enqueue(from, Operation::Answer(slot, data));
    }

    #[inline(never)]
    pub(crate) fn on_answer(&mut self, header: &[u8], data: &[u8]) {
        if let Some((slot, transfer)) = self.asker(header) {
            // An answer that is one frame is not announced.
            if let Some(mut landing) = transfer.landing.take() {
                landing.copy_from_slice(data);
            }
            self.end(slot, Code::SUCCESS);
        }
    }

    pub(crate) fn on_completion(&mut self, completion: btl::Completion) {
        // One-sided windows ignore a failure that only their callback hears of.
        if let (Some(peer), Err(error)) = (completion.peer, &completion.result) {
            self.fail(peer, error);
        }
        let slot = (completion.context as usize).wrapping_sub(1);
        let Some(transfer) = self.transfers.slots.get(slot) else {
            return;
        };
        transfer.completion.store(completion.previous);
        self.end(
            slot,
            completion.result.map_or(Code::ERROR, |()| Code::SUCCESS),
        );
    }

    /// Fails the gets that a peer which is gone will never answer.
    pub(crate) fn end_transfers_with(&mut self, peer: Peer) {
        let slots = self.transfers.slots.iter();
        let slots = slots.filter(|(_, it)| it.completion.to == EndpointId::of(peer));
        for slot in slots.map(|it| it.0).collect::<Vec<_>>() {
            self.end(slot, Code::UNREACHABLE);
        }
    }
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
                handle,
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
        handle,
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
        handle,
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

/// Waits for the transfers that have been started so far: with one peer, or with all.
#[unsafe(no_mangle)]
extern "C" fn rs_flush(_: *mut Module, with: EndpointId) -> Code {
    let last = STATE.lock().books.transfers.started;
    let is_awaited =
        |it: &Transfer| it.serial <= last && [EndpointId::NONE, it.completion.to].contains(&with);
    loop {
        // Callers loop on this call alone, so it polls even with nothing to wait for.
        host::opal_progress();
        let state = STATE.lock();
        if !state
            .books
            .transfers
            .slots
            .iter()
            .any(|(_, it)| is_awaited(it))
        {
            return Code::SUCCESS;
        }
    }
}
