//! Carrying out what the states of [`crate::setup`] ask for.

use std::time::Instant;

use btl::Peer;
use btl::transport::connect::{Backoff, ConnectError};
use btl::transport::{Cause, HungUp, Sink};

use super::OpenIbModule;
use super::endpoint::{Endpoint, Handshake};
use crate::connection::{Connection, RailPlan};
use crate::control::ControlEvent;
use crate::error::{Failure, RailFailure};
use crate::host::Host;
use crate::method::Method;
use crate::protocol::{RailSet, Violation};
use crate::setup::message::{Hello, Message};
use crate::setup::rdmacm::{Input, Resolver, ResolverConfig, ResolverId};
use crate::setup::{Action, Event, State};
use crate::verbs::{Path, Verbs};

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn start_connecting(&mut self, peer: Peer) {
        if self.step(peer, Event::Wanted) == [Action::Call] {
            self.control.connect(peer);
        }
    }

    /// Ends a connection, or one of its rails. That takes effect once what has arrived is delivered.
    #[cold]
    pub(super) fn fail(&mut self, peer: Peer, cause: Cause) {
        match self.survivable(peer, cause) {
            Ok(failure) => self.rail_failures.push((peer, failure)),
            Err(cause) => self.end(peer, cause),
        }
    }

    /// Like [`fail`](Self::fail), but drops a rail at once. That polls the completion queues.
    pub(super) fn abort(&mut self, peer: Peer, cause: Cause, sink: &mut dyn Sink) {
        self.host.explain(&cause, self.endpoints.len());
        match self.survivable(peer, cause) {
            Ok(failure) => self.lose_rail(peer, failure, sink),
            Err(cause) => self.end(peer, cause),
        }
    }

    /// Fails the connection. The peer is told why, or it would take this node for dead.
    fn end(&mut self, peer: Peer, cause: Cause) {
        let is_peers_doing = matches!(
            cause.downcast_ref(),
            Some(Failure::HungUp | Failure::PeerGaveUp(_))
        );
        let is_connected = self.endpoints.get(peer).is_some_and(|it| it.delivering);
        let message = if is_connected {
            Message::Broke
        } else {
            Message::Abort
        };
        let abort = (!is_peers_doing).then(|| message(cause.to_string()));
        if self.step(peer, Event::Broke(cause)) == [Action::ReportFailed] {
            abort
                .iter()
                .for_each(|abort| self.send_control(peer, abort));
            self.failures.push(peer);
        }
    }

    fn step(&mut self, peer: Peer, event: Event) -> &'static [Action] {
        let endpoint = self.endpoints.get_mut(peer);
        endpoint.map_or(&[], |endpoint| endpoint.state.step(event))
    }

    pub(super) fn advance(&mut self, peer: Peer, event: Event, sink: &mut dyn Sink) {
        for action in self.step(peer, event) {
            if let Err(cause) = self.act(peer, *action, sink) {
                return self.abort(peer, cause, sink);
            }
        }
    }

    pub(super) fn send_control(&mut self, peer: Peer, message: &Message) {
        self.control.send(peer, &message.to_bytes());
    }

    fn act(&mut self, peer: Peer, action: Action, sink: &mut dyn Sink) -> Result<(), Cause> {
        match action {
            Action::Call => self.control.connect(peer),
            Action::Offer => self.make_offer(peer)?,
            Action::Route => self.find_routes(peer, sink)?,
            Action::Activate => self.activate(peer)?,
            Action::Validate => {
                self.validating.push(peer);
                self.next_validation = Some(self.host.clock.now());
            }
            Action::ReportConnected => self.report_connected(peer, sink),
            Action::ReportFailed => self.failures.push(peer),
        }
        Ok(())
    }

    pub(super) fn serve_control(&mut self, now: Instant, sink: &mut dyn Sink) {
        for (peer, event) in self.control.service(now, sink) {
            match event {
                ControlEvent::Opened => self.advance(peer, Event::Opened, sink),
                ControlEvent::Closed(cause) => self.control_closed(peer, cause),
                ControlEvent::Message(bytes) => match Message::read(&bytes) {
                    Ok(message) => self.on_control_message(peer, message, now, sink),
                    Err(violation) => self.fail(peer, violation.into()),
                },
            }
        }
    }

    fn control_closed(&mut self, peer: Peer, cause: Cause) {
        let hung_up = matches!(cause.downcast_ref(), Some(Failure::HungUp));
        match hung_up && self.handshake(peer).is_some() {
            true => self.fail(peer, HungUp.into()),
            false => self.fail(peer, cause),
        }
    }

    fn on_control_message(
        &mut self,
        peer: Peer,
        message: Message,
        now: Instant,
        sink: &mut dyn Sink,
    ) {
        match message {
            Message::Hello(hello) => self.on_hello(peer, hello, sink),
            // It may be about an offer that this end has since replaced.
            Message::Ready(rails) if self.offered(peer).is_some_and(|ours| ours != rails) => {}
            Message::Ready(_) => self.advance(peer, Event::PeerReady, sink),
            Message::RailLost(position) => self.peer_lost_rail(peer, position.into(), sink),
            Message::Probe => self.send_control(peer, &Message::Echo),
            Message::Echo => {
                let connection = self.endpoints.get_mut(peer).and_then(|it| it.activated());
                connection.into_iter().for_each(Connection::peer_polls);
                self.drive_resolvers(peer, || Input::Echo, now, sink);
            }
            Message::Broke(_) if self.handshake(peer).is_some() => self.fail(peer, HungUp.into()),
            Message::Abort(why) | Message::Broke(why) => {
                self.fail(peer, Failure::PeerGaveUp(why).into())
            }
        }
    }

    /// Both ends settle on the rails that are in both their hellos.
    fn on_hello(&mut self, peer: Peer, hello: Hello, sink: &mut dyn Sink) {
        let endpoint = self.endpoints.get(peer);
        let Some(endpoint) = endpoint.filter(|it| !matches!(it.state, State::Failed(_))) else {
            return;
        };
        let common = RailSet(endpoint.usable.0 & hello.positions.0);
        let cause = Failure::PeerLostRail.into();
        if endpoint.delivering || common.first().is_none() {
            let path = endpoint.describe(&self.host, endpoint.usable.first().unwrap_or(0));
            return self.fail(peer, Failure::Path { path, cause }.into());
        }
        if self.offered(peer) != Some(common) {
            self.start_again(peer, common, &cause, sink);
        }
        // If this end has offered fewer, the peer will send another hello.
        let agreed = |it: &&mut Handshake<V>| it.ours.positions == hello.positions;
        if let Some(handshake) = self.handshake(peer).filter(agreed) {
            handshake.theirs.get_or_insert(hello);
            self.advance(peer, Event::PeerOffered, sink);
        }
    }

    /// The rails of this end's last hello, until the connection is reported.
    fn offered(&mut self, peer: Peer) -> Option<RailSet> {
        Some(self.handshake(peer)?.ours.positions)
    }

    fn handshake(&mut self, peer: Peer) -> Option<&mut Handshake<V>> {
        self.endpoints.get_mut(peer)?.handshake.as_deref_mut()
    }

    fn make_offer(&mut self, peer: Peer) -> Result<(), Cause> {
        // Shares that were given back are free only after a poll.
        self.poll_into_backlog();
        let endpoint = self.endpoints.get_mut(peer).ok_or(Violation::OutOfTurn)?;
        let mut rails = Vec::new();
        for position in endpoint.usable.iter() {
            if let Some(fault) = &self.host.devices[endpoint.device(&self.host, position)].fault {
                return Err(RailFailure::at(position, fault.clone()));
            }
            rails.push(RailPlan {
                position,
                local_port: endpoint.rails[position].local(),
                pair: endpoint.cq_pairs[position],
            });
        }
        // The first rail may have moved to a device that had no shared buffers.
        let first = endpoint.first_device(&self.host);
        self.host.devices[first].ensure_buffers(&self.host.help)?;
        let connection = Box::new(Connection::new(
            &mut self.host,
            (peer, endpoint.node),
            &rails,
        )?);
        let mut ours = endpoint.connection.insert(connection).hello(&self.host);
        let mut resolvers = Vec::new();
        if let (Method::RdmaCm, Some(channel)) = (endpoint.method, &self.cm)
            && self.node.as_known_to(endpoint.node) > endpoint.node
        {
            ours.nonce = nonce()?;
            for (index, position) in ours.positions.iter().enumerate() {
                let resolver_config =
                    endpoint.resolver_config(&self.host, peer, index, &ours, ours.nonce)?;
                let (resolver, address) =
                    Resolver::listen(&self.host.verbs, channel, resolver_config)
                        .map_err(|cause| RailFailure::at(position, cause))?;
                ours.rails[index].listener = Some(address);
                resolvers.push(resolver);
            }
        }
        let message = Message::Hello(ours.clone());
        endpoint.handshake = Some(Box::new(Handshake {
            ours,
            theirs: None,
            resolvers,
        }));
        self.send_control(peer, &message);
        Ok(())
    }

    fn find_routes(&mut self, peer: Peer, sink: &mut dyn Sink) -> Result<(), Cause> {
        let endpoint = self.endpoints.get_mut(peer).ok_or(Violation::OutOfTurn)?;
        let mut handshake = endpoint.handshake.take().ok_or(Violation::OutOfTurn)?;
        let (Some(connection), Some(theirs)) = (&mut endpoint.connection, &handshake.theirs) else {
            return Err(Violation::OutOfTurn.into());
        };
        connection.agree(&self.host, theirs)?;
        if endpoint.method == Method::RdmaCm && handshake.resolvers.is_empty() {
            let now = self.host.clock.now();
            for (index, rail) in theirs.rails.iter().enumerate() {
                let remote = rail.listener.ok_or(Violation::Field("rdma_cm address"))?;
                let ours = &handshake.ours;
                let resolver_config =
                    endpoint.resolver_config(&self.host, peer, index, ours, theirs.nonce)?;
                let backoff = Backoff::new(self.host.config.retry, self.host.random.u64(..));
                (handshake.resolvers).push(Resolver::call(resolver_config, remote, backoff, now));
            }
            self.resolving.push(peer);
        }
        endpoint.handshake = Some(handshake);
        self.advance_if_routed(peer, sink);
        Ok(())
    }

    fn advance_if_routed(&mut self, peer: Peer, sink: &mut dyn Sink) {
        let routed = |handshake: &mut Handshake<V>| {
            handshake.theirs.is_some() && handshake.resolvers.iter().all(|r| r.route.is_some())
        };
        if self.handshake(peer).is_some_and(routed) {
            self.advance(peer, Event::Routed, sink);
        }
    }

    fn activate(&mut self, peer: Peer) -> Result<(), Cause> {
        let endpoint = self.endpoints.get_mut(peer).ok_or(Violation::OutOfTurn)?;
        let routes = endpoint.usable.iter().enumerate().map(|(index, position)| {
            let route = endpoint.route(&self.host, index, position);
            route.map_err(|cause| RailFailure::at(position, cause))
        });
        let routes = routes.collect::<Result<Vec<_>, _>>()?;
        let theirs = endpoint.handshake.as_ref().and_then(|h| h.theirs.as_ref());
        let (Some(connection), Some(theirs)) = (&mut endpoint.connection, theirs) else {
            return Err(Violation::OutOfTurn.into());
        };
        connection.activate(&self.host, theirs, &routes)?;
        let ready = Message::Ready(endpoint.usable);
        self.send_control(peer, &ready);
        Ok(())
    }

    fn report_connected(&mut self, peer: Peer, sink: &mut dyn Sink) {
        self.start_ticking();
        self.resolving.retain(|&resolving| resolving != peer);
        if let Some(endpoint) = self.endpoints.get_mut(peer)
            && let Some(connection) = &mut endpoint.connection
        {
            let (method, rails) = (endpoint.method.name(), endpoint.usable.iter().count());
            connection.first_rail_works();
            tracing::debug!(%peer, method, rails, "openib connected");
            endpoint.handshake = None;
            endpoint.delivering = true;
            sink.connected(peer, connection.limits(&self.host));
        }
    }

    pub(super) fn serve_resolvers(&mut self, now: Instant, sink: &mut dyn Sink) {
        for peer in self.resolving.clone() {
            self.drive_resolvers(peer, || Input::Time, now, sink);
        }
    }

    pub(super) fn resolver_deadline(&self) -> Option<Instant> {
        let endpoints = self.resolving.iter().filter_map(|&p| self.endpoints.get(p));
        let handshakes = endpoints.filter_map(|endpoint| endpoint.handshake.as_ref());
        let resolvers = handshakes.flat_map(|handshake| &handshake.resolvers);
        resolvers.filter_map(Resolver::deadline).min()
    }

    fn drive_resolvers(
        &mut self,
        peer: Peer,
        input: fn() -> Input<V>,
        now: Instant,
        sink: &mut dyn Sink,
    ) {
        let slot = peer.index();
        for rail in 0..self.handshake(peer).map_or(0, |h| h.resolvers.len()) {
            self.drive_resolver(ResolverId { slot, rail }, input(), now, sink);
        }
    }

    /// Moves one rail's rdma_cm exchange on.
    pub(super) fn drive_resolver(
        &mut self,
        owner: ResolverId,
        input: Input<V>,
        now: Instant,
        sink: &mut dyn Sink,
    ) {
        let (Some(peer), Some(channel)) = (self.endpoints.peer_at(owner.slot), &self.cm) else {
            return;
        };
        let endpoint = self.endpoints.get_mut(peer);
        let endpoint = endpoint.filter(|endpoint| !matches!(endpoint.state, State::Failed(_)));
        let handshake = endpoint.and_then(|endpoint| endpoint.handshake.as_mut());
        let Some((resolver, position)) = handshake.and_then(|it| {
            let position = it.ours.positions.iter().nth(owner.rail);
            it.resolvers.get_mut(owner.rail).zip(position)
        }) else {
            return;
        };
        match resolver.handle(&self.host.verbs, channel, input, now) {
            Ok(output) => {
                self.cm_retries += u64::from(output.retried);
                if output.probe_peer {
                    self.send_control(peer, &Message::Probe);
                }
                self.advance_if_routed(peer, sink);
            }
            Err(cause) => self.abort(peer, RailFailure::at(position, cause), sink),
        }
    }
}

impl<V: Verbs> Endpoint<V> {
    fn resolver_config(
        &self,
        host: &Host<V>,
        peer: Peer,
        index: usize,
        ours: &Hello,
        nonce: u128,
    ) -> Result<ResolverConfig, Cause> {
        let position = ours.positions.iter().nth(index).unwrap_or(0);
        let pair = &self.rails[position];
        let rail = &host.ports[pair.local()];
        let no_address = || {
            let rail = rail.name.clone();
            RailFailure::at(position, Failure::NoIpAddress { rail })
        };
        Ok(ResolverConfig {
            owner: ResolverId {
                slot: peer.index(),
                rail: index,
            },
            local: pair.ip(&rail.port).ok_or_else(no_address)?,
            qp: ours.rails[index].qp,
            nonce,
        })
    }

    /// A rail's path and partition.
    fn route(&self, host: &Host<V>, index: usize, position: usize) -> Result<(Path, u16), Failure> {
        let pair = &self.rails[position];
        let (rail, config) = (&host.ports[pair.local()], &host.config);
        let own = pair.path(&rail.port, config.service_level, config.traffic_class);
        let resolver = self.handshake.as_ref().and_then(|h| h.resolvers.get(index));
        let Some(route) = resolver.and_then(|resolver| resolver.route.as_ref()) else {
            return Ok((own, pair.pkey_index(&rail.port)));
        };
        let found = format!("{}:{}", route.device, route.path.port);
        if found != rail.name {
            let rail = rail.name.clone();
            return Err(Failure::OtherRoute { rail, found });
        }
        let mut path = route.path;
        // Both ends must set one size, and rdma_cm may know only this end's.
        path.mtu = own.mtu.min(path.mtu);
        if config.service_level != 0 {
            path.service_level = config.service_level;
        }
        let class = config.traffic_class.or(rail.port.traffic_class);
        if let Some((global, class)) = path.global.as_mut().zip(class) {
            global.traffic_class = class;
        }
        Ok((path, route.pkey_index))
    }
}

fn nonce() -> Result<u128, ConnectError> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| ConnectError::system("get random bytes", error))?;
    Ok(u128::from_le_bytes(bytes))
}
