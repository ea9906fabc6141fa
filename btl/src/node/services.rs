//! Listening for clients, and calling services.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::joining::{Joinings, Purpose};
use super::sink::Receiver;
use super::{Event, Node, Transport, random};
use crate::protocol::Notice;
use crate::service::{Call, Client, Listener, Message, Progress, Request, Service, Socket};
use crate::service::{Token, Watcher};
use crate::transport::ServiceRoute;
use crate::transport::connect::SocketSizes;
use crate::{Address, Completion, Error, OpId, Peer, Result};

/// For this long after a step on a service's socket, every `progress` looks at the descriptors.
/// Otherwise each of a client's round trips would take a busy node a kernel tick.
const HURRY: Duration = Duration::from_millis(2);

/// It is made on first use, so that a node with no service pays nothing.
pub(super) struct Services {
    watcher: Watcher,
    listeners: Vec<Listener>,
    /// The listener that each client came through.
    clients: HashMap<Peer, Token>,
    /// Clients that are gone, and still count against the listeners' limits.
    departed: usize,
    /// When the first of them will have to make way for a newcomer.
    departed_until: Option<Instant>,
    /// Whether one has done so.
    has_displaced: bool,
    calls: BTreeMap<Token, Outgoing>,
    timers: BTreeSet<(Instant, Token)>,
    pub(super) joinings: Joinings,
    hurry_until: Option<Instant>,
}

struct Outgoing {
    id: OpId,
    call: Call,
    /// Its entry in [`Services::timers`].
    timer: Instant,
}

impl Services {
    pub(super) fn deadline(&self) -> Option<Instant> {
        let call = self.timers.first().map(|first| first.0);
        let listeners = self.listeners.iter().filter_map(Listener::deadline);
        listeners.chain(call).chain(self.joinings.deadline()).min()
    }

    pub(super) fn is_calling(&self, id: OpId) -> bool {
        self.calls.values().any(|it| it.id == id)
    }

    pub(super) fn forget(&mut self, peer: Peer) {
        if let Some(token) = self.clients.remove(&peer)
            && let Some(listener) = self.listeners.iter_mut().find(|it| it.token() == token)
        {
            listener.clients -= 1;
        }
    }

    pub(super) fn take_call(&mut self, token: Token) -> Option<(OpId, Call)> {
        let Outgoing { id, call, timer } = self.calls.remove(&token)?;
        self.timers.remove(&(timer, token));
        Some((id, call))
    }

    fn keep_call(&mut self, token: Token, id: OpId, call: Call) {
        let timer = call.deadline();
        self.timers.insert((timer, token));
        self.calls.insert(token, Outgoing { id, call, timer });
    }
}

fn completion(id: OpId, outcome: Result<Peer>) -> Notice {
    Notice::Completed(Completion {
        id,
        peer: outcome.as_ref().ok().copied(),
        result: outcome.map(drop),
        previous: None,
        context: 0,
        buffer: Default::default(),
        withheld: false,
    })
}

impl Node {
    /// Listens for clients at a `host:port`, and returns the address that it got. Port 0 takes a
    /// free one. A host name is looked up within this call.
    ///
    /// Each client becomes a peer with an [`Event::Joined`]. After its [`Event::Left`] or
    /// [`Event::Lost`] the node forgets it, and its handle is stale. A node may listen at several
    /// addresses, and have other peers too.
    ///
    /// # Errors
    ///
    /// [`Error::Service`].
    pub fn listen(&mut self, address: impl Display, service: Service) -> Result<SocketAddr> {
        let text = address.to_string();
        self.listen_resolved(&text, Listener::resolve(&text), service)
    }

    /// [`Node::listen`] for a caller that has looked the name up.
    pub(crate) fn listen_resolved(
        &mut self,
        text: &str,
        resolved: io::Result<Vec<SocketAddr>>,
        service: Service,
    ) -> Result<SocketAddr> {
        self.begin_call()?;
        let (params, help) = (self.params.clone(), self.help.clone());
        let sizes = self.service_socket_sizes();
        let services = self.services()?;
        let context = (&mut services.watcher, &params, &help, sizes);
        let listener = Listener::open(text, resolved, service, context)?;
        let address = listener.address();
        services.listeners.push(listener);
        Ok(address)
    }

    /// Closes all of the node's service ports. The clients that it has stay.
    pub fn stop_listening(&mut self) -> Result<()> {
        self.begin_call()?;
        if let Some(services) = &mut self.services {
            services.listeners.clear();
        }
        Ok(())
    }

    /// Connects to the service at a `host:port`, on the best transport that reaches it. Other
    /// peers are served meanwhile, and their events go to `handler`.
    ///
    /// Each call makes a new peer, as each `TcpStream::connect` makes a new socket. End it with
    /// [`Node::del_procs`], also after the server has gone.
    ///
    /// # Errors
    ///
    /// [`Error::Service`]; [`Error::Unreachable`] if no transport could connect; [`Error::Woken`].
    pub fn connect_to(
        &mut self,
        server: impl Display,
        client: Client,
        handler: impl FnMut(Event<'_>),
    ) -> Result<Peer> {
        let id = self.begin_connect_to(server, client)?;
        let completion = self.wait_for(id, None, handler);
        let completion = completion.inspect_err(|_| self.cancel_connect_to(id))?;
        let peer = completion.peer;
        (completion.result).map(|()| peer.expect("a call that succeeded has its peer"))
    }

    /// Starts a [`Node::connect_to`], and returns at once. Its [`Completion`] has the peer, and
    /// comes before any other event about that.
    pub fn begin_connect_to(&mut self, server: impl Display, client: Client) -> Result<OpId> {
        self.begin_call()?;
        let (token, now) = (self.services()?.watcher.issue(), self.clock.now());
        let own = (
            &self.address,
            &self.params,
            self.service_socket_sizes(),
            &self.help,
        );
        let call = Call::new(token, &server.to_string(), client, own, now)?;
        let id = self.engine.next_op_id();
        self.services()?.keep_call(token, id, call);
        self.reconsider_callers();
        Ok(id)
    }

    /// Ends a call that has not connected, with no completion.
    pub(crate) fn cancel_connect_to(&mut self, id: OpId) {
        let Some(services) = self.services.as_mut().filter(|_| self.mode.check().is_ok()) else {
            return;
        };
        let token = services.calls.iter().find(|it| it.1.id == id);
        if let Some((&token, _)) = token {
            services.take_call(token);
            self.abandon_joining(token);
        }
    }

    /// Closes the ports, fails the calls, and drops the peers that have not connected.
    pub(crate) fn end_services(&mut self) {
        self.unanswered.stop_admitting();
        let Some(services) = self.services.as_mut().filter(|_| self.mode.check().is_ok()) else {
            return;
        };
        services.listeners.clear();
        services.timers.clear();
        for Outgoing { id, .. } in std::mem::take(&mut services.calls).into_values() {
            self.engine.notify(completion(id, Err(Error::Closed)));
        }
        for token in services.joinings.tokens() {
            self.abandon_joining(token);
        }
    }

    /// Counts this many departed clients against each listener's limit. From `until` on, a new
    /// client may take the place of one.
    pub(crate) fn set_departed_clients(&mut self, count: usize, until: Option<Instant>) {
        if let Some(services) = &mut self.services {
            (services.departed, services.departed_until) = (count, until);
        }
    }

    /// Whether a newcomer has taken a departed client's place since the last call.
    #[inline]
    pub(crate) fn take_displacement(&mut self) -> bool {
        (self.services.as_mut()).is_some_and(|it| std::mem::take(&mut it.has_displaced))
    }

    /// The socket sizes of the transport that may adopt a service's sockets.
    fn service_socket_sizes(&self) -> SocketSizes {
        let wanted = |it: &Transport| match it.module.service_route() {
            ServiceRoute::Socket(sizes) => Some(sizes),
            _ => None,
        };
        self.transports.iter().find_map(wanted).unwrap_or_default()
    }

    fn services(&mut self) -> Result<&mut Services> {
        if self.services.is_none() {
            let watcher = Watcher::new()
                .and_then(|watcher| self.poller.watch_services(&watcher).map(|()| watcher))
                .map_err(|errno| Error::system("make an epoll set for services", errno))?;
            self.services = Some(Box::new(Services {
                watcher,
                listeners: Vec::new(),
                clients: HashMap::new(),
                departed: 0,
                departed_until: None,
                has_displaced: false,
                calls: BTreeMap::new(),
                timers: BTreeSet::new(),
                joinings: Joinings::default(),
                hurry_until: None,
            }));
        }
        Ok(self.open_services())
    }

    pub(super) fn open_services(&mut self) -> &mut Services {
        self.services.as_mut().expect("a service has been used")
    }

    /// Attends to the sockets if some are `ready`, and then to the timers.
    pub(super) fn run_services(&mut self, ready: bool, now: Instant, to: &mut impl Receiver) {
        if self.services.is_none() {
            return;
        }
        // A peer that has just connected must not be taken for one that never did.
        self.run_deferred();
        if ready {
            let services = self.open_services();
            services.hurry_until = Some(now + HURRY);
            for token in services.watcher.ready() {
                self.on_ready(token, now);
            }
        }
        while let Some(&(due, token)) = self.open_services().timers.first()
            && due <= now
        {
            self.step_call(token, now);
        }
        self.advance_joinings(now, to);
        let services = self.open_services();
        (services.listeners.iter_mut()).for_each(|listener| listener.run_timers(now));
        services.hurry_until.take_if(|until| *until <= now);
        self.service_now |= services.hurry_until.is_some() && !services.joinings.is_empty();
    }

    fn on_ready(&mut self, token: Token, now: Instant) {
        if self.hear_joining(token) {
            return;
        }
        self.step_call(token, now);
        for place in 0..self.open_services().listeners.len() {
            let services = self.open_services();
            let listener = &mut services.listeners[place];
            if let Some(request) = listener.on_ready(token, &mut services.watcher, now) {
                self.answer(place, request, now);
            }
        }
    }

    fn answer(&mut self, place: usize, request: Request, now: Instant) {
        let services = self.open_services();
        let listener = &mut services.listeners[place];
        let displaces = listener.is_full(services.departed)
            && services.departed_until.is_some_and(|until| until <= now);
        let others = services.departed - usize::from(displaces);
        let refusal = listener.refusal(&request.newcomer, others);
        services.has_displaced |= displaces && refusal.is_none();
        let added = match refusal {
            Some(refusal) => Err(refusal),
            None => {
                (self.add_client(&request)).map_err(|error| Message::Refused(error.to_string()))
            }
        };
        let (peer, welcome) = match added {
            Ok(added) => added,
            Err(refusal) => {
                tracing::debug!(from = %request.newcomer.address, ?refusal, "refused a client");
                let _ = request.socket.send(&refusal);
                return;
            }
        };
        // A failure needs no handling, since the next read finds the socket closed.
        let _ = request.socket.send(&Message::Welcome(welcome));
        let joined = Notice::Joined(peer, Box::new(request.newcomer));
        self.engine.hold_until_open(peer, joined);
        let services = self.open_services();
        services.listeners[place].clients += 1;
        (services.clients).insert(peer, services.listeners[place].token());
        self.begin_joining(peer, request.socket, Purpose::Admit, now);
    }

    /// Adds a client under a new id, and gives this node's address as that client is to know it.
    fn add_client(&mut self, request: &Request) -> Result<(Peer, Address)> {
        let (own, theirs) = (self.address.identity(), request.address.identity());
        let id = theirs.node().as_new_client(random()?);
        let (own_id, secret) = (own.node().as_known_to(id), own.secret_for(id.connection()));
        let welcome = self.address.with_identity(own_id, secret);
        let peer = self.add_reachable(&request.address.with_identity(id, secret))?;
        Ok((peer, welcome.masked(request.mask)))
    }

    fn step_call(&mut self, token: Token, now: Instant) {
        let services = self.open_services();
        let Some((id, mut call)) = services.take_call(token) else {
            return;
        };
        let outcome = match call.step(&services.watcher, now) {
            Progress::Pending => Ok(()),
            Progress::Welcomed(socket, address) => self.add_server(id, socket, &address, now),
            Progress::Failed(error) => Err(error),
        };
        match outcome {
            Ok(()) => self.open_services().keep_call(token, id, call),
            Err(error) => {
                self.abandon_joining(token);
                self.engine.notify(completion(id, Err(error)));
            }
        }
    }

    fn add_server(&mut self, id: OpId, socket: Socket, at: &Address, now: Instant) -> Result<()> {
        let peer = self.add_reachable(at)?;
        self.engine.hold_until_open(peer, completion(id, Ok(peer)));
        self.begin_joining(peer, socket, Purpose::Call, now);
        self.engine.connect(peer)
    }

    /// Fails a call that was welcomed and did not connect. `trouble` is given if the server has
    /// hung up, as one that restarts does.
    pub(super) fn fail_call(&mut self, token: Token, error: Error, trouble: Option<io::Error>) {
        let now = self.clock.now();
        let Some((id, mut call)) = self.open_services().take_call(token) else {
            return;
        };
        match trouble.map_or(Err(error), |trouble| call.try_again(trouble, now)) {
            Ok(()) => self.open_services().keep_call(token, id, call),
            Err(error) => self.engine.notify(completion(id, Err(error))),
        }
    }
}
