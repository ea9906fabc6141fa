//! Carrying out what the states of [`crate::setup`] ask for.

use std::time::Instant;

use btl::Peer;
use btl::transport::connect::{Backoff, ConnectError};
use btl::transport::{Cause, HungUp, Sink};

use super::{Endpoint, OpenIbModule};
use crate::connection::Connection;
use crate::control::Signal;
use crate::error::{Failure, Violation};
use crate::host::Host;
use crate::setup::message::{Hello, Message};
use crate::setup::rdmacm::{Input, Owner, Resolver, Terms};
use crate::setup::{Action, Event, Method, State};
use crate::verbs::{Path, Verbs};

/// What is kept only while a connection is being made.
pub(super) struct Handshake<V: Verbs> {
    ours: Hello,
    theirs: Option<Hello>,
    /// One for each rail, with rdma_cm.
    resolvers: Vec<Resolver<V>>,
}

impl<V: Verbs> OpenIbModule<V> {
    pub(super) fn want(&mut self, peer: Peer) {
        if self.step(peer, Event::Wanted) == [Action::Call] {
            self.control.connect(peer);
        }
    }

    /// Ends a connection. The node hears of it once what has arrived is delivered.
    #[cold]
    pub(super) fn fail(&mut self, peer: Peer, cause: Cause) {
        if self.step(peer, Event::Broke(cause)) == [Action::ReportFailed] {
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
                return self.abort(peer, cause);
            }
        }
    }

    /// Gives up a connection that is being made, and tells the peer why.
    fn abort(&mut self, peer: Peer, cause: Cause) {
        self.host.explain(&cause, self.endpoints.len());
        self.say(peer, &Message::Abort(cause.to_string()));
        self.fail(peer, cause);
    }

    fn say(&mut self, peer: Peer, message: &Message) {
        self.control.send(peer, &message.to_bytes());
    }

    fn act(&mut self, peer: Peer, action: Action, sink: &mut dyn Sink) -> Result<(), Cause> {
        match action {
            Action::Call => self.control.connect(peer),
            Action::Offer => self.make_offer(peer)?,
            Action::Route => self.find_routes(peer, sink)?,
            Action::Activate => self.activate(peer)?,
            Action::ReportConnected => self.report_connected(peer, sink),
            Action::ReportFailed => self.failures.push(peer),
        }
        Ok(())
    }

    pub(super) fn serve_control(&mut self, now: Instant, sink: &mut dyn Sink) {
        for (peer, signal) in self.control.service(now, sink) {
            match signal {
                Signal::Opened => self.advance(peer, Event::Opened, sink),
                Signal::Closed(cause) => self.control_closed(peer, cause),
                Signal::Message(bytes) => match Message::read(&bytes) {
                    Ok(message) => self.hear(peer, message, now, sink),
                    Err(violation) => self.abort(peer, violation.into()),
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

    fn hear(&mut self, peer: Peer, message: Message, now: Instant, sink: &mut dyn Sink) {
        match message {
            Message::Hello(hello) => {
                if let Some(handshake) = self.handshake(peer) {
                    handshake.theirs.get_or_insert(hello);
                }
                self.advance(peer, Event::PeerOffered, sink);
            }
            Message::Ready => self.advance(peer, Event::PeerReady, sink),
            Message::Probe => self.say(peer, &Message::Echo),
            Message::Echo => self.feed_all(peer, || Input::Echo, now, sink),
            Message::Abort(why) => self.fail(peer, Failure::PeerGaveUp(why).into()),
        }
    }

    fn handshake(&mut self, peer: Peer) -> Option<&mut Handshake<V>> {
        self.endpoints.get_mut(peer)?.handshake.as_deref_mut()
    }

    fn make_offer(&mut self, peer: Peer) -> Result<(), Cause> {
        // Shares that were given back are free only after a poll.
        self.poll_into_backlog();
        let endpoint = self.endpoints.get_mut(peer).ok_or(Violation::OutOfTurn)?;
        let rails: Vec<_> = endpoint.rails.iter().map(|pair| pair.local()).collect();
        let connection = Box::new(Connection::new(&mut self.host, peer, &rails)?);
        let mut ours = endpoint.connection.insert(connection).hello(&self.host);
        let mut resolvers = Vec::new();
        if let (Method::RdmaCm, Some(channel)) = (endpoint.method, &self.cm)
            && self.node > endpoint.node
        {
            ours.nonce = nonce()?;
            for position in 0..rails.len() {
                let terms = endpoint.terms(&self.host, peer, position, &ours, ours.nonce)?;
                let (resolver, address) = Resolver::listen(&self.host.verbs, channel, terms)?;
                ours.rails[position].listener = Some(address);
                resolvers.push(resolver);
            }
        }
        let message = Message::Hello(ours.clone());
        endpoint.handshake = Some(Box::new(Handshake {
            ours,
            theirs: None,
            resolvers,
        }));
        self.say(peer, &message);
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
            for (position, rail) in theirs.rails.iter().enumerate() {
                let remote = rail.listener.ok_or(Violation::Field("rdma_cm address"))?;
                let ours = &handshake.ours;
                let terms = endpoint.terms(&self.host, peer, position, ours, theirs.nonce)?;
                let backoff = Backoff::new(self.host.config.retry, self.host.random.u64(..));
                (handshake.resolvers).push(Resolver::call(terms, remote, backoff, now));
            }
            self.dialling.push(peer);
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
        let positions = 0..endpoint.rails.len();
        let routes = positions.map(|position| endpoint.route(&self.host, position));
        let routes = routes.collect::<Result<Vec<_>, _>>()?;
        let theirs = endpoint.handshake.as_ref().and_then(|h| h.theirs.as_ref());
        let (Some(connection), Some(theirs)) = (&mut endpoint.connection, theirs) else {
            return Err(Violation::OutOfTurn.into());
        };
        connection.activate(&self.host, theirs, &routes)?;
        self.say(peer, &Message::Ready);
        Ok(())
    }

    fn report_connected(&mut self, peer: Peer, sink: &mut dyn Sink) {
        self.start_ticking();
        self.dialling.retain(|&dialling| dialling != peer);
        if let Some(endpoint) = self.endpoints.get_mut(peer)
            && let Some(connection) = &endpoint.connection
        {
            let (method, rails) = (endpoint.method.name(), endpoint.rails.len());
            tracing::debug!(%peer, method, rails, "openib connected");
            endpoint.handshake = None;
            endpoint.delivering = true;
            sink.connected(peer, connection.limits(&self.host));
        }
    }

    pub(super) fn serve_dialling(&mut self, now: Instant, sink: &mut dyn Sink) {
        for peer in self.dialling.clone() {
            self.feed_all(peer, || Input::Time, now, sink);
        }
    }

    pub(super) fn dial_deadline(&self) -> Option<Instant> {
        let endpoints = self.dialling.iter().filter_map(|&p| self.endpoints.get(p));
        let handshakes = endpoints.filter_map(|endpoint| endpoint.handshake.as_ref());
        let resolvers = handshakes.flat_map(|handshake| &handshake.resolvers);
        resolvers.filter_map(Resolver::deadline).min()
    }

    fn feed_all(&mut self, peer: Peer, input: fn() -> Input<V>, now: Instant, sink: &mut dyn Sink) {
        let slot = peer.index();
        for rail in 0..self.handshake(peer).map_or(0, |h| h.resolvers.len()) {
            self.feed(Owner { slot, rail }, input(), now, sink);
        }
    }

    /// Moves one rail's rdma_cm exchange on.
    pub(super) fn feed(
        &mut self,
        owner: Owner,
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
        let Some(resolver) = handshake.and_then(|h| h.resolvers.get_mut(owner.rail)) else {
            return;
        };
        match resolver.handle(&self.host.verbs, channel, input, now) {
            Ok(output) => {
                self.cm_retries += u64::from(output.retried);
                if output.probe_peer {
                    self.say(peer, &Message::Probe);
                }
                self.advance_if_routed(peer, sink);
            }
            Err(cause) => self.abort(peer, cause),
        }
    }
}

impl<V: Verbs> Endpoint<V> {
    fn terms(
        &self,
        host: &Host<V>,
        peer: Peer,
        position: usize,
        ours: &Hello,
        nonce: u128,
    ) -> Result<Terms, Failure> {
        let pair = &self.rails[position];
        let rail = &host.rails[pair.local()];
        let no_address = || Failure::NoIpAddress {
            rail: pair.describe(&rail.port),
        };
        Ok(Terms {
            owner: Owner {
                slot: peer.index(),
                rail: position,
            },
            local: pair.ip(&rail.port).ok_or_else(no_address)?,
            qp: ours.rails[position].qp,
            nonce,
        })
    }

    /// A rail's path and partition.
    fn route(&self, host: &Host<V>, position: usize) -> Result<(Path, u16), Failure> {
        let pair = &self.rails[position];
        let (rail, config) = (&host.rails[pair.local()], &host.config);
        let own = pair.path(&rail.port, config.service_level, config.traffic_class);
        let resolver = self
            .handshake
            .as_ref()
            .and_then(|h| h.resolvers.get(position));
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
