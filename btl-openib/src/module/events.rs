//! What devices and rdma_cm report outside completions, and the periodic checks of connections.

use std::time::Instant;

use btl::Peer;
use btl::help::show;
use btl::transport::{Cause, ReadyList, Sink};

use super::{Endpoint, OpenIbModule};
use crate::HELP;
use crate::connection::Connection;
use crate::error::{Failure, RailFailure};
use crate::ports::Port;
use crate::setup::State;
use crate::setup::message::Message;
use crate::setup::rdmacm::{Input, ResolverId};
use crate::sizing::{CqPairId, Queue};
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
    pub(super) fn read_events(&mut self, now: Instant, sink: &mut dyn Sink) {
        // A descriptor that does not fit in the list stays readable for the next call.
        let mut list = ReadyList::<64>::default();
        let ready = self.epoll.poll(&mut list);
        let is_ready = |object: &dyn Pollable, source: Source| {
            object.fd().is_none() || ready.clone().any(|it| it.token == source.key())
        };
        for device in 0..self.host.devices.len() {
            let channel = self.host.devices[device].queues.first().channel();
            if is_ready(channel, Source::Completions(device)) {
                self.read_notifications(device);
            }
            if is_ready(&self.host.devices[device].context, Source::Device(device)) {
                self.read_async_events(device);
            }
        }
        if (self.cm.as_ref()).is_some_and(|cm| is_ready(cm, Source::RdmaCm)) {
            self.read_cm_events(now, sink);
        }
    }

    fn read_notifications(&mut self, index: usize) {
        let device = &mut self.host.devices[index];
        while device.fault.is_none() {
            match (self.host.verbs).next_notification(device.queues.first().channel()) {
                Ok(Some(tag)) => device.queues.notified(CqPairId::from_tag(tag)),
                Ok(None) => return,
                Err(error) => return self.fail_device(index, error.into()),
            }
        }
    }

    pub(super) fn read_async_events(&mut self, index: usize) {
        for _ in 0..EVENT_BATCH {
            let device = &self.host.devices[index];
            if device.fault.is_some() {
                return;
            }
            let taken_in = match self.host.verbs.next_async_event(&device.context) {
                Ok(Some(event)) => self.device_event(index, event).map_err(Cause::from),
                Ok(None) => return,
                Err(error) => Err(error.into()),
            };
            taken_in.unwrap_or_else(|cause| self.fail_device(index, cause));
        }
    }

    fn read_cm_events(&mut self, now: Instant, sink: &mut dyn Sink) {
        for _ in 0..EVENT_BATCH {
            match self.cm.as_ref().map(|cm| self.host.verbs.cm_next_event(cm)) {
                Some(Ok(Some(event))) => {
                    self.drive_resolver(
                        ResolverId::of(event.token),
                        Input::Event(event.kind),
                        now,
                        sink,
                    );
                }
                Some(Err(error)) => {
                    // An event may be lost, so no exchange under way can be trusted to end.
                    let peers = self.peers_where(|e| e.handshake.is_some()).into_iter();
                    return peers.for_each(|peer| self.fail(peer, error.into()));
                }
                Some(Ok(None)) | None => return,
            }
        }
    }

    /// An error means that the device can no longer be used.
    fn device_event(&mut self, index: usize, event: AsyncEvent) -> Result<(), Failure> {
        let (help, device) = (&self.host.help, &self.host.devices[index].domain.name);
        tracing::debug!(device, ?event, "asynchronous event");
        let mut in_use = self.host.ports.iter().map(|rail| &rail.port);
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
            AsyncEvent::SrqLimit(tag) => self.on_srq_limit(index, tag),
            AsyncEvent::LastReceiveReached(qp) => {
                let device = &mut self.host.devices[index];
                device.flushed.insert(qp);
                device.raises_last_wqe = Some(true);
            }
            AsyncEvent::PortDown(_)
            | AsyncEvent::PortChanged(_)
            | AsyncEvent::PortActive(_)
            | AsyncEvent::Other(_) => {}
        }
        Ok(())
    }

    /// Most such events, such as a container getting an address, leave this node's address alone.
    fn port_changed(&mut self, index: usize, number: crate::verbs::PortNumber) {
        let is_it = |port: &Port| port.device == index && port.number == number;
        let Some(rail) = self.host.ports.iter().position(|it| is_it(&it.port)) else {
            return;
        };
        let (verbs, device) = (&self.host.verbs, &self.host.devices[index]);
        let (port, table) = (
            &self.host.ports[rail].port,
            verbs.query_gids(&device.context, number),
        );
        let table = table.unwrap_or_default();
        let same_lid =
            (verbs.query_port(&device.context, number)).is_ok_and(|now| now.lid == port.info.lid);
        if same_lid && port.gids.iter().all(|gid| table.contains(gid)) {
            return;
        }
        let device = &device.domain.name;
        show!(self.host.help, HELP, "port changed", device, port = number);

        let mut lost = Vec::new();
        for (peer, endpoint) in self.endpoints.iter() {
            let devices = endpoint.connection.iter().flat_map(|it| it.devices());
            let affected = devices.filter(|&(position, _)| {
                endpoint.rails[position].local() == rail
                    && endpoint.has_lost_address(&self.host, position)
            });
            lost.extend(affected.map(|(position, _)| (peer, position)));
        }
        for (peer, position) in lost {
            self.fail(peer, RailFailure::at(position, Failure::AddressLost));
        }
        // An address that comes back may get another entry, which later connections must use.
        for old in &mut self.host.ports[rail].port.gids {
            let new = table
                .iter()
                .find(|it| (it.gid, it.kind) == (old.gid, old.kind));
            *old = new.copied().unwrap_or(*old);
        }
    }

    /// The peer that has this queue pair and the position of its rail, by a search of them all.
    pub(super) fn peer_with(&self, device: usize, qp: QpNumber) -> Option<(Peer, usize)> {
        let mut endpoints = self.endpoints.iter();
        endpoints.find_map(|(peer, e)| Some((peer, e.connection.as_ref()?.rail_with(device, qp)?)))
    }

    fn queue_pair_broke(&mut self, index: usize, qp: QpNumber, what: &'static str) {
        if let Some((peer, position)) = self.peer_with(index, qp) {
            let device = self.host.devices[index].domain.name.clone();
            show!(self.host.help, HELP, "QP fatal", device, qp, what);
            let cause = Failure::Device { device, what };
            self.fail(peer, RailFailure::at(position, cause));
        }
    }

    /// Warns that a shared receive queue ran empty. Once is enough, so its limit is not armed again.
    fn on_srq_limit(&self, index: usize, tag: SrqTag) {
        let (device, class) = (&self.host.devices[index], tag.0 as usize);
        if let Some(Some(queue)) = device.shared.receives.get(class) {
            let size = device.layout().classes()[class].size;
            let buffers = queue.buffers.count();
            let device = &device.domain.name;
            show!(self.host.help, HELP, "SRQ limit", device, size, buffers);
        }
    }

    /// Gives up a device, and every rail that is connected or connecting through it.
    #[cold]
    pub(super) fn fail_device(&mut self, index: usize, cause: Cause) {
        let device = &mut self.host.devices[index];
        if device.fault.is_some() {
            return;
        }
        device.fault = Some(cause.clone());
        // Nobody reads them any more, and they would keep the node awake.
        let descriptors = [device.context.fd(), device.queues.first().channel().fd()];
        (descriptors.into_iter().flatten()).for_each(|fd| self.epoll.remove(fd));
        let mut rails = Vec::new();
        for (peer, endpoint) in self.endpoints.iter() {
            let devices = endpoint.connection.iter().flat_map(|it| it.devices());
            rails.extend(devices.filter(|it| it.1 == index).map(|it| (peer, it.0)));
        }
        for (peer, position) in rails {
            self.fail(peer, RailFailure::at(position, cause.clone()));
        }
    }

    fn peers_where(&self, wanted: impl Fn(&Endpoint<V>) -> bool) -> Vec<Peer> {
        let endpoints = self.endpoints.iter().filter(|(_, e)| wanted(e));
        endpoints.map(|(peer, _)| peer).collect()
    }

    pub(super) fn start_ticking(&mut self) {
        let first = self.host.clock.now().checked_add(self.host.config.tick());
        self.next_tick = self.next_tick.or(first);
    }

    pub(super) fn tick(&mut self, now: Instant) {
        let Some(due) = self.next_tick.take_if(|due| *due <= now) else {
            return;
        };
        let connected = self.peers_where(|endpoint| matches!(endpoint.state, State::Connected));
        if !connected.is_empty() {
            // A late tick does not put off the next, as long as that leaves time for an answer.
            let interval = self.host.config.tick();
            self.next_tick = now.checked_add(interval - (now - due).min(interval / 2));
        }
        for peer in connected {
            if self.with_connection(peer, Connection::tick) == Some(true) {
                self.send_control(peer, &Message::Probe);
            }
        }
        let connections = self.endpoints.iter().flat_map(|(_, it)| &it.connection);
        self.host.reads.stalled = connections.map(|it| it.stalled_reads()).sum();
        (self.host.devices.iter_mut()).for_each(|device| device.shared.shrink());
    }
}
