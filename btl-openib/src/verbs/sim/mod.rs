//! A deterministic fabric of simulated devices.
//!
//! It enforces what hardware enforces: queue-pair states and addressing, keys and bounds, queue
//! depths and completion-queue overrun. It has no clock and no thread: work is carried out inside
//! the calls of whoever posts or polls, so the same seed and calls give the same run.

mod calls;
mod cm;
pub(crate) mod damage;
mod drivers;
mod engine;
mod network;
mod objects;
mod profile;
mod queues;
mod state;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use cm::Cm;
pub use cm::CmState;
pub use objects::*;
pub use profile::{Network, PortProfile, Profile, SharedFlush};
use queues::{CqState, QpState, SrqState};
use state::{Device, EventQueue, Host, HostId, Key, MrState, Port, PortId};

use super::{AsyncEvent, CmEventKind, CmToken, Faults, Gid, PortNumber, PortState};

/// A network that any number of simulated hosts share. Clones are the same fabric.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<State>>);

/// Everything on a fabric. All maps are ordered, so that nothing depends on a hasher's seed.
#[derive(Default)]
struct State {
    rng: fastrand::Rng,
    descriptors: bool,
    reordering: bool,
    violations: Vec<String>,
    hosts: Vec<Host>,
    devices: Vec<Device>,
    ports: Vec<Port>,
    by_gid: BTreeMap<Gid, PortId>,
    cuts: BTreeMap<(HostId, HostId), Outage>,
    contexts: BTreeMap<Key, EventQueue<AsyncEvent>>,
    /// The queues that have notified, for each completion channel.
    channels: BTreeMap<Key, EventQueue<Key>>,
    cqs: BTreeMap<Key, CqState>,
    srqs: BTreeMap<Key, SrqState>,
    qps: BTreeMap<Key, QpState>,
    /// Queue pairs with work that can be tried.
    ready: Vec<Key>,
    /// Queue pairs whose next request waits for a receive or a link.
    stalled: Vec<Key>,
    /// The bytes of the request being carried out.
    wire: Vec<u8>,
    cm: Cm,
    mrs: BTreeMap<Key, MrState>,
    /// What the driver has pinned for each queue.
    rings: BTreeMap<Key, u64>,
    last_key: u32,
}

/// How a cut link shows itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// As if every timeout had run out: sends fail and rdma_cm reports `Unreachable`.
    Reported,
    /// Sends wait until the link is mended, and rdma_cm messages are lost.
    Silent,
}

/// The objects that a host holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(
    missing_docs,
    reason = "each field counts the objects it is named after"
)]
pub struct Live {
    pub contexts: usize,
    pub pds: usize,
    pub mrs: usize,
    pub registered_bytes: u64,
    pub ring_bytes: u64,
    pub channels: usize,
    pub cqs: usize,
    pub srqs: usize,
    pub qps: usize,
    pub cm_channels: usize,
    pub cm_ids: usize,
}

/// What a host has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Chains posted to send queues.
    pub send_doorbells: u64,
    /// Chains posted to receive queues, shared or not.
    pub recv_doorbells: u64,
    /// Send requests of any operation.
    pub requests: u64,
    /// Those that were signalled.
    pub signalled: u64,
    /// Those that were inline.
    pub inline: u64,
    /// Those that were RDMA writes.
    pub writes: u64,
    /// Those that were RDMA reads.
    pub reads: u64,
    /// Bytes in all of them.
    pub bytes: u64,
    /// Sends of this host that found no receive posted.
    pub rnr_stalls: u64,
}

impl Fabric {
    /// An empty fabric on which work is carried out as it is posted, with no descriptors.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State::new(seed))))
    }

    /// Gives objects made from now on real descriptors, which a node needs in order to sleep.
    pub fn with_descriptors(self) -> Self {
        self.lock().descriptors = true;
        self
    }

    /// Lets work linger, and carries it out in random order across queue pairs as hosts poll.
    ///
    /// Work that an armed completion queue is waiting for never lingers.
    pub fn with_reordering(self) -> Self {
        self.lock().reordering = true;
        self
    }

    /// Adds a host with one device.
    pub fn host(&self, device: Profile) -> Sim {
        self.host_with(vec![device])
    }

    /// Adds a host with any number of devices.
    pub fn host_with(&self, devices: Vec<Profile>) -> Sim {
        let host = self.lock().add_host(devices);
        Sim {
            fabric: self.clone(),
            host,
            faults: Faults::default(),
        }
    }

    /// Cuts the link between two hosts, both ways.
    pub fn cut(&self, a: &Sim, b: &Sim, outage: Outage) {
        self.change(|state| state.cuts.insert(state::link(a.host, b.host), outage));
    }

    /// Mends a cut link.
    pub fn mend(&self, a: &Sim, b: &Sim) {
        self.change(|state| state.cuts.remove(&state::link(a.host, b.host)));
    }

    /// Carries out all lingering work.
    pub fn settle(&self) {
        self.lock().run_all();
    }

    /// The rules broken so far that a device would not have refused on the spot: an overrun
    /// completion queue, or a registration dropped while posted work refers to it.
    pub fn violations(&self) -> Vec<String> {
        self.lock().violations.clone()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Makes a change after which stalled work may be able to go on.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.wake_stalled();
        result
    }
}

/// One host on a [`Fabric`], as a provider of verbs. Clones are the same host.
#[derive(Clone)]
pub struct Sim {
    fabric: Fabric,
    host: HostId,
    faults: Faults,
}

impl std::fmt::Debug for Sim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Sim").field(&self.host.0).finish()
    }
}

impl Sim {
    /// The fabric it is on.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The plan of calls that are to fail on this host.
    pub fn faults(&self) -> &Faults {
        &self.faults
    }

    /// The objects it holds.
    pub fn live(&self) -> Live {
        self.fabric.lock().hosts[self.host.0].live
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.fabric.lock().hosts[self.host.0].counts
    }

    /// The rdma_cm address of each port, in order. On RoCE it is in the GID table too.
    pub fn ips(&self) -> Vec<IpAddr> {
        self.fabric
            .lock()
            .ports_of(self.host)
            .map(|port| port.ip())
            .collect()
    }

    /// Ends the process: its queue pairs stop answering, its rdma_cm peers are told, and every
    /// later call fails with EIO. Its objects can still be dropped.
    pub fn kill(&self) {
        self.fabric.change(|state| {
            state.hosts[self.host.0].dead = true;
            state.cm_close_all(self.host);
        });
    }

    /// Has the host die in the middle of its next send of more than 256 bytes to a shared queue.
    pub fn kill_in_next_send(&self) {
        self.fabric.lock().hosts[self.host.0].dies_in_send = true;
    }

    /// The length and the rights of each registration.
    pub fn registrations(&self) -> Vec<(u64, super::Access)> {
        self.fabric.lock().registrations_of(self.host)
    }

    /// Changes the state of a port of the host's device number `device`, with the event to match.
    pub fn set_port_state(&self, device: usize, port: PortNumber, new: PortState) {
        self.fabric.change(|state| {
            let device = state.hosts[self.host.0].devices[device];
            let id = state
                .port_id(device, port)
                .expect("the device has that port");
            state.ports[id.0].profile.state = new;
            state.raise_on_device(
                device,
                match new {
                    PortState::Active => AsyncEvent::PortActive(port),
                    _ => AsyncEvent::PortDown(port),
                },
            );
        });
    }

    /// Reports an event on the host's device number `device`. Events that say that queue pairs
    /// went to the error state put them there.
    pub fn inject_async(&self, device: usize, event: AsyncEvent) {
        self.fabric
            .change(|state| state.inject_async(state.hosts[self.host.0].devices[device], event));
    }

    /// The numbers of the queue pairs on the host's device number `device`.
    pub fn queue_pairs(&self, device: usize) -> Vec<super::QpNumber> {
        let state = self.fabric.lock();
        state.devices[state.hosts[self.host.0].devices[device].0]
            .qps
            .keys()
            .copied()
            .collect()
    }

    /// The host's rdma_cm identifiers, oldest first.
    pub fn cm_ids(&self) -> Vec<(CmToken, CmState)> {
        self.fabric.lock().cm_ids_of(self.host)
    }

    /// Puts an event ahead of all others for the identifier with this token, whatever its
    /// state. A `ConnectRequest` comes with an identifier whose other end has gone.
    pub fn inject_cm(&self, token: CmToken, event: CmEventKind<()>) {
        self.fabric.lock().cm_inject(self.host, token, &event);
    }
}
