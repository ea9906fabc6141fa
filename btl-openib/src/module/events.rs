//! What devices and rdma_cm report outside completions, and the periodic look at connections.

use std::time::{Duration, Instant};

use btl::Peer;
use btl::help::show;
use btl::transport::{Cause, Sink};

use super::{Endpoint, OpenIbModule};
use crate::HELP;
use crate::connection::Connection;
use crate::connection::watch::TICKS_PER_TIMEOUT;
use crate::error::Failure;
use crate::setup::State;
use crate::setup::rdmacm::{Input, Owner};
use crate::sizing::Queue;
use crate::verbs::{AsyncEvent, Pollable, QpNumber, SrqTag, Verbs};

/// The most events taken from one source in one call. The rest keep its descriptor readable.
const EVENT_BATCH: usize = 256;

/// One of the module's descriptors.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Control,
    RdmaCm,
    Device(usize),
    Completions(usize),
}

impl Source {
    pub(super) fn key(self) -> u64 {
        match self {
            Self::Control => 0,
            Self::RdmaCm => 1,
            Self::Device(index) => 2 + 2 * index as u64,
            Self::Completions(index) => 3 + 2 * index as u64,
        }
    }
}

impl<V: Verbs> OpenIbModule<V> {
    fn is_ready(&self, object: &impl Pollable, source: Source) -> bool {
        object.fd().is_none() || self.poller.ready().any(|key| key == source.key())
    }

    pub(super) fn read_events(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.poller.refresh();
        for device in 0..self.host.devices.len() {
            if self.host.devices[device].fault.is_none()
                && let Err(cause) = self.read_device_events(device)
            {
                self.fail_device(device, cause);
            }
        }
        if (self.cm.as_ref()).is_some_and(|cm| self.is_ready(cm, Source::RdmaCm)) {
            self.read_cm_events(now, sink);
        }
    }

    fn read_device_events(&mut self, index: usize) -> Result<(), Cause> {
        let channel = self.host.devices[index].queues.channel();
        if self.is_ready(channel, Source::Completions(index)) {
            let notified = self.host.verbs.drain_channel(channel)? > 0;
            self.host.devices[index].armed &= !notified;
        }
        if self.is_ready(&self.host.devices[index].context, Source::Device(index)) {
            self.read_async_events(index)?;
        }
        Ok(())
    }

    pub(super) fn read_async_events(&mut self, index: usize) -> Result<(), Cause> {
        for _ in 0..EVENT_BATCH {
            let context = &self.host.devices[index].context;
            match self.host.verbs.next_async_event(context)? {
                Some(event) => self.device_event(index, event)?,
                None => break,
            }
        }
        Ok(())
    }

    fn read_cm_events(&mut self, now: Instant, sink: &mut dyn Sink) {
        for _ in 0..EVENT_BATCH {
            match self.cm.as_ref().map(|cm| self.host.verbs.cm_next_event(cm)) {
                Some(Ok(Some(event))) => {
                    self.feed(Owner::of(event.token), Input::Event(event.kind), now, sink);
                }
                Some(Err(error)) => {
                    // An event may be lost, so no exchange under way can be trusted to end.
                    return self.fail_where(&error.into(), |e| e.handshake.is_some());
                }
                Some(Ok(None)) | None => return,
            }
        }
    }

    /// An error is the end of the device.
    fn device_event(&mut self, index: usize, event: AsyncEvent) -> Result<(), Failure> {
        let (help, device) = (&self.host.help, &self.host.devices[index].domain.name);
        tracing::debug!(device, ?event, "asynchronous event");
        let mut in_use = self.host.rails.iter().map(|rail| &rail.port);
        let mut uses = |port| in_use.any(|p| p.device == index && p.number == port);
        let fatal = |what| {
            let device = device.clone();
            Err(Failure::Device { device, what })
        };
        match event {
            AsyncEvent::CqError(tag) => {
                show!(help, HELP, "CQ error", device, queue = Queue::from_tag(tag));
                return fatal("a completion queue error");
            }
            AsyncEvent::SrqError(tag) => {
                show!(help, HELP, "SRQ error", device, class = tag.0 + 1);
                return fatal("a shared receive queue error");
            }
            AsyncEvent::DeviceFatal => {
                show!(help, HELP, "device fatal", device);
                return fatal("a fatal error");
            }
            AsyncEvent::PortDown(port) if uses(port) => {
                show!(help, HELP, "port down", device, port)
            }
            AsyncEvent::PortChanged(port) if uses(port) => self.port_changed(index, port),
            AsyncEvent::QpFatal(qp) => self.queue_pair_broke(index, qp, "a fatal queue pair error"),
            AsyncEvent::QpRequestError(qp) => {
                self.queue_pair_broke(index, qp, "an invalid request")
            }
            AsyncEvent::QpAccessError(qp) => {
                self.queue_pair_broke(index, qp, "an access violation")
            }
            AsyncEvent::SrqLimit(tag) => self.shared_queue_ran_dry(index, tag),
            AsyncEvent::LastReceiveReached(qp) => {
                let device = &mut self.host.devices[index];
                device.flushed.insert(qp);
                device.reports_flushes = Some(true);
            }
            AsyncEvent::PortDown(_)
            | AsyncEvent::PortChanged(_)
            | AsyncEvent::PortActive(_)
            | AsyncEvent::Other(_) => {}
        }
        Ok(())
    }

    /// Most such events, such as a container getting an address, leave this node's address alone.
    fn port_changed(&self, index: usize, number: crate::verbs::PortNumber) {
        let (verbs, device) = (&self.host.verbs, &self.host.devices[index]);
        let mut ports = self.host.rails.iter().map(|rail| &rail.port);
        let Some(port) = ports.find(|port| port.device == index && port.number == number) else {
            return;
        };
        let same_lid =
            (verbs.query_port(&device.context, number)).is_ok_and(|now| now.lid == port.info.lid);
        let same_gid = (verbs.query_gids(&device.context, number))
            .is_ok_and(|now| port.gids.iter().all(|gid| now.contains(gid)));
        if !(same_lid && same_gid) {
            let device = &device.domain.name;
            show!(self.host.help, HELP, "port changed", device, port = number);
        }
    }

    /// The peer that has this queue pair, by a search of them all.
    pub(super) fn peer_with(&self, device: usize, qp: QpNumber) -> Option<Peer> {
        let owns = |c: &Connection<V>| c.has_queue_pair(device, qp);
        let mut endpoints = self.endpoints.iter();
        endpoints.find_map(|(peer, e)| e.connection.as_deref().is_some_and(owns).then_some(peer))
    }

    fn queue_pair_broke(&mut self, index: usize, qp: QpNumber, what: &'static str) {
        if let Some(peer) = self.peer_with(index, qp) {
            let device = self.host.devices[index].domain.name.clone();
            show!(self.host.help, HELP, "QP fatal", device, qp, what);
            self.fail(peer, Failure::Device { device, what }.into());
        }
    }

    /// It is reported once, so the queue is not armed again.
    fn shared_queue_ran_dry(&self, index: usize, tag: SrqTag) {
        let (device, class) = (&self.host.devices[index], tag.0 as usize);
        if let Some(Some(_)) = device.stock.shared.get(class) {
            let size = self.host.config.layout.classes()[class].size;
            let buffers = device.queues.shared_window(class).buffers;
            let device = &device.domain.name;
            show!(self.host.help, HELP, "SRQ limit", device, size, buffers);
        }
    }

    /// Gives up a device, and every peer that is connected or connecting through it.
    #[cold]
    pub(super) fn fail_device(&mut self, index: usize, cause: Cause) {
        let device = &mut self.host.devices[index];
        if device.fault.is_some() {
            return;
        }
        device.fault = Some(cause.clone());
        // Nobody reads them any more, and they would keep the node awake.
        let descriptors = [device.context.fd(), device.queues.channel().fd()];
        (descriptors.into_iter().flatten()).for_each(|fd| self.poller.unwatch(fd));
        let uses = |c: &Connection<V>| c.devices().any(|device| device == index);
        self.fail_where(&cause, |e| e.connection.as_deref().is_some_and(uses));
    }

    fn fail_where(&mut self, cause: &Cause, affected: impl Fn(&Endpoint<V>) -> bool) {
        for peer in self.peers_where(affected) {
            self.fail(peer, cause.clone());
        }
    }

    fn peers_where(&self, wanted: impl Fn(&Endpoint<V>) -> bool) -> Vec<Peer> {
        let endpoints = self.endpoints.iter().filter(|(_, e)| wanted(e));
        endpoints.map(|(peer, _)| peer).collect()
    }

    fn tick_interval(&self) -> Duration {
        self.host.config.peer_timeout / TICKS_PER_TIMEOUT
    }

    pub(super) fn start_ticking(&mut self) {
        let first = self.host.clock.now().checked_add(self.tick_interval());
        self.next_tick = self.next_tick.or(first);
    }

    pub(super) fn tick(&mut self, now: Instant) {
        let Some(due) = self.next_tick.take_if(|due| *due <= now) else {
            return;
        };
        let connected = self.peers_where(|endpoint| matches!(endpoint.state, State::Connected));
        if !connected.is_empty() {
            // A late tick does not put off the next, as long as that leaves time for an answer.
            let interval = self.tick_interval();
            self.next_tick = now.checked_add(interval - (now - due).min(interval / 2));
        }
        for peer in connected {
            self.with_connection(peer, Connection::tick);
        }
    }
}
