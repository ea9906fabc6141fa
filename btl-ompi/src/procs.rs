//! `add_procs` and `del_procs`.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use btl::help::show;
use btl::{Address, Peer, Route, Status};

use crate::host::{self, Code, EndpointId, Module, Proc};
use crate::state::{Endpoint, STATE, State};
use crate::{HELP, output};

/// How long `MPI_Init` waits for the connections to the other ranks of its host. Any that is
/// still missing opens when both sides poll.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(10);

/// # Safety
///
/// Both arrays must have `count` elements, and so must the bitmap if there is one.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_add_procs(
    _: *mut Module,
    count: usize,
    procs: *const Proc,
    endpoints: *mut EndpointId,
    reachable: Option<NonNull<c_void>>,
) -> Code {
    // SAFETY: the caller's promise.
    let procs: Vec<Proc> = (0..count).map(|at| unsafe { *procs.add(at) }).collect();
    // The modex may wait for the launcher, so it is asked before the lock is taken.
    let published: Vec<_> = procs.iter().map(|proc| proc.look_up()).collect();
    let Some(added) = STATE.lock().add(&procs, published) else {
        return Code::ERROR;
    };
    for (at, id) in added.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            endpoints.add(at).write(id);
            if let Some(bitmap) = reachable.filter(|_| id != EndpointId::NONE) {
                host::opal_bitmap_set_bit(bitmap, at as i32);
            }
        }
    }
    Code::SUCCESS
}

/// # Safety
///
/// `endpoints` must have `count` elements.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_del_procs(
    _: *mut Module,
    count: usize,
    _procs: *const Proc,
    endpoints: *const EndpointId,
) -> Code {
    let mut state = STATE.lock();
    for at in 0..count {
        // SAFETY: the caller's promise.
        match state.tables.endpoint(unsafe { *endpoints.add(at) }) {
            Some((peer, endpoint)) if endpoint.is_clear() => state.delete(peer),
            // What it has accepted is still to be sent, at the latest when the module closes.
            Some((_, endpoint)) => endpoint.proc = None,
            None => {}
        }
    }
    Code::SUCCESS
}

impl State {
    /// An endpoint for each process, or `NONE`. One that has published nothing does not use rs.
    fn add(&mut self, procs: &[Proc], published: Vec<Option<Vec<u8>>>) -> Option<Vec<EndpointId>> {
        let (mut places, mut addresses) = (Vec::new(), Vec::new());
        for (at, bytes) in published.iter().enumerate() {
            match bytes.as_deref().map(Address::from_bytes) {
                Some(Ok(address)) => {
                    places.push(at);
                    addresses.push(address);
                }
                Some(Err(error)) => self.warn_of(procs[at], error),
                None => {}
            }
        }
        let peers = (self.node.add_procs(&addresses))
            .inspect_err(|error| self.warn_of(procs[places[0]], error))
            .ok()?;

        let (mut ids, mut neighbours) = (vec![EndpointId::NONE; procs.len()], Vec::new());
        for (at, peer) in places.into_iter().zip(peers) {
            let (proc, route) = (procs[at], self.node.route(peer).ok()?);
            let Some(transport) = route.transport else {
                self.warn_of(proc, &route.passed_over);
                self.delete(peer);
                continue;
            };
            if host::is_verbose() && proc != Proc::own() {
                describe(proc, transport, &route);
            }
            self.uses_device |= transport == "openib";
            if transport == "sm" && proc.is_in_own_job() {
                neighbours.push(peer);
            }
            self.tables.admit(peer).proc = Some(proc);
            ids[at] = EndpointId::of(peer);
        }
        if !std::mem::replace(&mut self.has_added, true) {
            self.connect_neighbours(neighbours);
        }
        Some(ids)
    }

    fn warn_of(&self, peer: Proc, error: impl std::fmt::Display) {
        show!(self.help, HELP, "peer out of reach", peer, error);
    }

    /// Every rank makes its first `add_procs` while it initializes. Afterwards a short message on
    /// the host needs nothing of its receiver, as programs have come to expect of shared memory.
    fn connect_neighbours(&mut self, mut peers: Vec<Peer>) {
        peers.retain(|&peer| self.node.connect(peer).is_ok());
        let deadline = Instant::now() + NEIGHBOUR_TIMEOUT;
        while let Some(&peer) = peers.last().filter(|_| Instant::now() < deadline) {
            if (self.node.route(peer)).is_ok_and(|it| matches!(it.status, Status::Connecting)) {
                let _ = self.nap();
            } else {
                peers.pop();
            }
        }
    }

    /// Passes all waiting work to the node. An MPI session ends with no barrier, so a peer may still
    /// need that work.
    pub(crate) fn drain(&mut self) {
        self.serve_busy();
        while !self.tables.busy.is_empty() && self.nap().is_ok() {
            self.serve_busy();
        }
    }

    fn nap(&mut self) -> btl::Result<usize> {
        let time = Duration::from_millis(1);
        self.node.wait(time, |event| self.tables.note(event))
    }

    /// It does not wait, since Open MPI deletes one peer at a time. Closing the node waits for all.
    fn delete(&mut self, peer: Peer) {
        self.tables.endpoints.remove(peer);
        // It fails only if the handle is stale, and then there is nothing to delete.
        let _ = self.node.begin_del_procs(&[peer]);
    }
}

impl crate::state::Tables {
    pub(crate) fn admit(&mut self, peer: Peer) -> &mut Endpoint {
        if self.endpoints.get(peer).is_none() {
            self.endpoints.insert(peer, Endpoint::default());
        }
        self.endpoints.get_mut(peer).expect("it was just inserted")
    }
}

fn describe(proc: Proc, transport: &str, route: &Route) {
    let (host, reasons) = (btl::help::printable(&route.host), &route.passed_over);
    output::say(format_args!(
        "reaches {proc} on {host} over {transport} ({reasons})"
    ));
}
