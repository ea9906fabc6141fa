//! The open transport.

mod connecting;
mod endpoint;
mod events;
mod one_sided;
mod open;
mod peers;
mod progress;
mod rails;
mod sending;
mod sizes;
mod sleep;
mod stalled;
mod teardown;

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use btl::transport::{
    Cause, Epoll, Export, Import, Label, Module, NodeId, PeerMap, Proc, Reach, RegionId,
    ServiceRoute, Sink, Ticket, Volatile, Work,
};
use btl::{Access, Buffer, OpId, Peer};

use self::endpoint::Endpoint;
pub use self::sizes::{PairSizes, QueueSize, QueueSizes};
use crate::address::Address;
use crate::connection::{Connection, Draining};
use crate::control::Control;
use crate::device::Registered;
use crate::error::RailFailure;
use crate::host::Host;
use crate::setup::State;
use crate::verbs::real::Real;
use crate::verbs::{Completion, POLL_BATCH, Verbs};

/// The open transport, as `Node::module` finds it.
pub struct OpenIbModule<V: Verbs = Real> {
    // Connections come first, so that their queue pairs go before any memory of the others.
    endpoints: PeerMap<Endpoint<V>>,
    /// Deleted peers' queue pairs that wait for the last-WQE event, each with its deadline.
    draining: Vec<(Draining<V>, Instant)>,
    /// Each region's registrations, by device.
    regions: HashMap<RegionId, Vec<Option<Registered<V>>>>,
    /// The clients of a service in whose own domains each region is registered.
    client_regions: HashMap<RegionId, HashSet<Peer>>,
    host: Host<V>,
    cm: Option<V::CmChannel>,
    control: Box<dyn Control>,
    epoll: Epoll,
    node: NodeId,
    address: Address,
    facts: Vec<(String, String)>,

    /// Peers with something held back.
    unflushed: Vec<Peer>,
    /// Peers whose rings are polled.
    hot: Vec<Peer>,
    /// Peers with an rdma_cm request to make.
    resolving: Vec<Peer>,
    /// Peers with a rail that has yet to be validated.
    validating: Vec<Peer>,
    /// Rails that failed while completions were being handled.
    rail_failures: Vec<(Peer, RailFailure)>,
    /// Peers whose failure has not been reported to the node yet.
    failures: Vec<Peer>,
    /// Completions, with their devices, that were polled when there was no sink for them.
    backlog: Vec<(usize, Completion)>,
    polled: Box<[Completion; POLL_BATCH]>,
    next_tick: Option<Instant>,
    next_validation: Option<Instant>,
    next_stall_check: Instant,
    cm_retries: u64,
}

impl<V: Verbs> OpenIbModule<V> {
    /// Works on a peer's connection if that is up, then schedules its flush or records its failure.
    #[inline]
    fn with_connection<T>(
        &mut self,
        peer: Peer,
        work: impl FnOnce(&mut Connection<V>, &mut Host<V>) -> Result<T, Cause>,
    ) -> Option<T> {
        let endpoint = self.endpoints.get_mut(peer)?;
        let (State::Connected, Some(connection)) = (&endpoint.state, &mut endpoint.connection)
        else {
            return None;
        };
        let outcome = work(connection, &mut self.host);
        if connection.unflushed && !endpoint.listed {
            endpoint.listed = true;
            self.unflushed.push(peer);
        }
        outcome.map_err(|cause| self.fail(peer, cause)).ok()
    }
}

impl<V: Verbs> std::fmt::Debug for OpenIbModule<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenIbModule")
            .field("queue_sizes", &self.queue_sizes())
            .finish_non_exhaustive()
    }
}

impl<V: Verbs> Module for OpenIbModule<V> {
    fn address(&self) -> Vec<u8> {
        self.address.to_bytes()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        self.add_peers(procs)
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        self.delete_peers(peers)
    }

    fn connect(&mut self, peer: Peer) {
        self.start_connecting(peer);
    }

    #[inline]
    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.send_now(peer, label, [payload, &[]])
    }

    #[inline]
    fn send_now(&mut self, peer: Peer, label: Label, payload: [&[u8]; 2]) -> bool {
        self.try_sending(peer, |connection, host| {
            connection.send(host, label, payload)
        })
    }

    fn send_more(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.try_sending(peer, |connection, host| {
            connection.send_more(host, label, payload)
        })
    }

    fn flush(&mut self, peer: Peer) -> bool {
        self.try_sending(peer, |connection, host| {
            connection.flush(host)?;
            Ok(connection.is_flushed())
        })
    }

    fn is_drained(&mut self, peer: Peer) -> bool {
        self.with_connection(peer, |connection, host| {
            connection.force_completions(host)?;
            Ok(connection.is_drained())
        })
        .unwrap_or(false)
    }

    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink) {
        self.poll_one(peer, sink);
    }

    fn is_alive(&mut self, peer: Peer) -> bool {
        let endpoint = self.endpoints.get(peer);
        endpoint.is_some_and(|it| matches!(it.state, State::Connected))
            && self.control.is_open(peer)
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        self.poll(sink)
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.read_events(now, sink);
        self.serve_control(now, sink);
        self.serve_resolvers(now, sink);
        self.serve_validations(now, sink);
        self.finish_draining(now);
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        let checks_stalls = is_due(self.stall_check_deadline());
        // No peer is judged silent while its completions wait to be polled.
        if checks_stalls || is_due(self.next_tick) {
            self.poll_into_backlog();
        }
        // A node with no connection left calls no `progress`.
        self.process_backlog(sink);
        if checks_stalls {
            self.replace_stalled_buffers(now);
        }
        self.tick(now);
        self.report_failures(sink);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn deadline(&self) -> Option<Instant> {
        let timers = [
            self.has_failures().then(|| self.host.clock.now()),
            self.next_tick,
            self.next_validation,
            self.draining.first().map(|&(_, until)| until),
            self.stall_check_deadline(),
            self.resolver_deadline(),
            self.control.deadline(),
        ];
        timers.into_iter().flatten().min()
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }

    fn offer(&mut self, peer: Peer, id: OpId, source: Buffer) -> Option<Ticket> {
        self.offer_bytes(peer, id, source)
    }

    fn withdraw(&mut self, peer: Peer, id: OpId) {
        if let Some(connection) = self
            .endpoints
            .get_mut(peer)
            .and_then(|e| e.connection.as_mut())
        {
            connection.offers.remove(&id);
        }
    }

    fn export(
        &mut self,
        peer: Peer,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Export> {
        self.export_region(peer, region, memory, access)
    }

    fn publish(
        &mut self,
        region: RegionId,
        memory: &Buffer<Volatile>,
        access: Access,
    ) -> Option<Ticket> {
        self.publish_region(region, memory, access)
    }

    fn unexport(&mut self, region: RegionId) {
        self.unexport_region(region);
    }

    fn import(&mut self, peer: Peer, ticket: &Ticket, _: usize, _: Access) -> Import {
        self.import_region(peer, ticket)
    }

    fn start(
        &mut self,
        peer: Peer,
        id: OpId,
        ticket: &Ticket,
        offset: u64,
        work: Work,
    ) -> Result<(), Work> {
        self.start_work(peer, id, ticket, offset, work)
    }

    fn service_route(&self) -> ServiceRoute {
        ServiceRoute::Call
    }

    fn describe(&self, peer: Peer) -> Option<String> {
        self.control.describe(peer)
    }

    fn rails(&self, peer: Peer) -> Vec<btl::Rail> {
        let endpoint = self.endpoints.get(peer).filter(|it| it.delivering);
        endpoint.map_or(Vec::new(), |endpoint| endpoint.report_rails(&self.host))
    }

    fn facts(&self) -> Vec<(String, String)> {
        [self.facts.clone(), self.queue_facts(), self.control.facts()].concat()
    }

    fn counters(&self) -> Vec<(String, u64)> {
        let host = &self.host;
        let others = [
            ("read_stalls", host.reads.stalls),
            ("retries", self.control.retries() + self.cm_retries),
        ];
        let totals = host.counters.named().chain(others);
        let rails = host.ports.iter();
        totals
            .map(|(name, total)| (name.to_owned(), total))
            .chain(rails.map(|rail| (format!("bytes.{}", rail.name), rail.bytes)))
            .collect()
    }
}
