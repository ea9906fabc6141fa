//! A service's port: accepts callers, drops strangers, and yields those who prove the key.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{Message, Newcomer, Service, ServiceError, Socket, Token, Watcher};
use crate::Address;
use crate::help::Help;
use crate::params::Params;
use crate::process::random;
use crate::proof::{Key, Mask, Nonce, Nonces, OPENING_LEN, TAG_LEN};
use crate::transport::Interest;
use crate::transport::connect::{
    self, ACCEPTS_PER_SERVICE, HostPort, SocketSizes, Stranger, Strangers,
};

pub(crate) struct Listener {
    socket: Socket,
    address: SocketAddr,
    key: Key,
    service: Service,
    /// The clients that it has admitted, and that the node has not forgotten.
    pub(crate) clients: usize,
    /// The callers that have not greeted.
    strangers: Strangers<Token, Socket>,
    /// The callers that have greeted, and whose request is due.
    challenged: BTreeMap<Token, (Caller, Challenge)>,
    max_challenged: usize,
    /// Their nonces. A second use of one is refused, so that a replayed greeting holds only one
    /// socket.
    nonces: HashSet<Nonce>,
    peer_timeout: Duration,
    help: Help,
}

type Caller = Stranger<Token, Socket>;

struct Challenge {
    nonces: Nonces,
    is_met: bool,
}

/// A caller that has proved the key, and waits for an answer.
pub(crate) struct Request {
    pub(crate) socket: Socket,
    pub(crate) newcomer: Newcomer,
    pub(crate) address: Address,
    /// For the secret in the welcome.
    pub(crate) mask: Mask,
}

impl Listener {
    /// Listens at the first of the addresses that `text` resolves to which can be had.
    pub(crate) fn open(
        text: &str,
        resolved: io::Result<Vec<SocketAddr>>,
        service: Service,
        (watcher, params, help, sizes): (&mut Watcher, &Params, &Help, SocketSizes),
    ) -> Result<Self, ServiceError> {
        let key = service.key.clone()?;
        let backlog = params.get(&connect::BACKLOG);
        let mut listen = |address| {
            let fd = connect::listen_at(address, backlog as i32, sizes)?;
            let (address, token) = (connect::local_address(&fd)?, watcher.issue());
            io::Result::Ok((watcher.watch(fd, token, Interest::Read)?, address))
        };
        let none = Err(io::ErrorKind::AddrNotAvailable.into());
        let first =
            |all: Vec<_>| (all.into_iter()).fold(none, |got, it| got.or_else(|_| listen(it)));
        let (socket, address) = resolved
            .and_then(first)
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::InvalidInput if cause.raw_os_error().is_none() => {
                    ServiceError::NotHostAndPort { text: text.into() }
                }
                _ => ServiceError::CannotListen {
                    address: text.into(),
                    cause: Arc::new(cause),
                },
            })?;
        Ok(Self {
            socket,
            address,
            key,
            service,
            clients: 0,
            strangers: Strangers::new(params),
            challenged: BTreeMap::new(),
            max_challenged: backlog as usize,
            nonces: HashSet::new(),
            peer_timeout: params.get(&connect::PEER_TIMEOUT),
            help: help.clone(),
        })
    }

    /// Looks a `host:port` up, which may block.
    pub(crate) fn resolve(text: &str) -> io::Result<Vec<SocketAddr>> {
        HostPort::parse(text)
            .map_err(|_| io::ErrorKind::InvalidInput)?
            .resolve()
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn token(&self) -> Token {
        self.socket.token()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let challenged = self.challenged.values().next().map(|it| it.0.deadline);
        challenged
            .into_iter()
            .chain(self.strangers.deadline())
            .min()
    }

    /// `others` count against the limit too.
    pub(crate) fn is_full(&self, others: usize) -> bool {
        self.clients + others >= self.service.max_clients
    }

    /// Why a newcomer is turned away, if it is.
    pub(crate) fn refusal(&mut self, newcomer: &Newcomer, others: usize) -> Option<Message> {
        if self.is_full(others) {
            return Some(Message::Full(self.service.max_clients as u64));
        }
        let screen = self.service.screen.as_mut()?;
        screen(newcomer).err().map(Message::Refused)
    }

    /// Takes the next step on a socket that is ready, if it is one of this listener's.
    pub(crate) fn on_ready(
        &mut self,
        token: Token,
        watcher: &mut Watcher,
        now: Instant,
    ) -> Option<Request> {
        if token == self.token() {
            self.accept(watcher, now);
        }
        self.hear_greeting(token);
        self.hear_request(token)
    }

    pub(crate) fn run_timers(&mut self, now: Instant) {
        while let Some(oldest) = self.strangers.expired(now) {
            self.strangers.remove(oldest);
        }
        while let Some((&token, (oldest, _))) = self.challenged.first_key_value()
            && oldest.deadline <= now
        {
            self.take_challenged(token);
        }
        if self.strangers.end_pause(now) {
            self.socket.set_interest(Interest::Read);
        }
    }

    fn accept(&mut self, watcher: &mut Watcher, now: Instant) {
        for _ in 0..ACCEPTS_PER_SERVICE {
            let token = watcher.issue();
            let accepted = connect::accept(self.socket.fd());
            let socket = match accepted.and_then(|fd| watcher.watch(fd, token, Interest::Read)) {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED | Errno::INTR) => continue,
                Err(errno) => return self.pause(errno, now),
            };
            if connect::tune(socket.fd(), self.peer_timeout).is_ok() {
                self.strangers.push(token, socket, now);
                self.hear_greeting(token);
            }
            while self.strangers.surplus().is_some() {
                self.evict_stranger();
            }
        }
    }

    fn evict_stranger(&mut self) {
        if let Some(oldest) = self.strangers.oldest() {
            self.hear_greeting(oldest);
            self.strangers.remove(oldest);
        }
    }

    fn pause(&mut self, errno: Errno, now: Instant) {
        self.strangers.pause(errno, &self.help, now);
        self.evict_stranger();
        self.socket.set_interest(Interest::None);
    }

    fn hear_greeting(&mut self, token: Token) -> Option<()> {
        let greeting = self.strangers.socket(token)?.read_up_to(OPENING_LEN);
        let greeted = match greeting.map(|it| self.key.read_greeting(it)) {
            Ok(Ok(None)) => return None,
            over => over,
        };
        let mut caller = self.strangers.remove(token)?;
        let theirs = match greeted.ok()? {
            Ok(nonce) => nonce?,
            Err(why) => return connect::send(caller.socket.fd(), &why.answer()?).ok(),
        };
        let nonces = Nonces {
            caller: theirs,
            listener: random().ok()?,
        };
        connect::send(caller.socket.fd(), &self.key.challenge(nonces)).ok()?;
        caller.socket.consume();
        self.nonces.insert(theirs).then_some(())?;
        if self.challenged.len() >= self.max_challenged {
            self.take_challenged(*self.challenged.keys().next()?);
        }
        let is_met = false;
        (self.challenged).insert(token, (caller, Challenge { nonces, is_met }));
        None
    }

    fn hear_request(&mut self, token: Token) -> Option<Request> {
        let (Caller { socket, .. }, challenge) = self.challenged.get_mut(&token)?;
        let heard = challenge.hear(&self.key, socket).transpose()?;
        let (Caller { socket, .. }, challenge) = self.take_challenged(token)?;
        let Ok(Message::Request { name, address }) = heard else {
            tracing::debug!("dropped a caller that did not prove the key, or made no request");
            return None;
        };
        let from = SocketAddr::try_from(rustix::net::getpeername(socket.fd()).ok()??).ok()?;
        Some(Request {
            socket,
            newcomer: Newcomer {
                address: SocketAddr::new(from.ip().to_canonical(), from.port()),
                name,
            },
            address,
            mask: self.key.mask(challenge.nonces),
        })
    }

    fn take_challenged(&mut self, token: Token) -> Option<(Caller, Challenge)> {
        let taken = self.challenged.remove(&token)?;
        self.nonces.remove(&taken.1.nonces.caller);
        Some(taken)
    }
}

impl Challenge {
    /// Checks the response, and then reads the message behind it.
    fn hear(&mut self, key: &Key, socket: &mut Socket) -> Result<Option<Message>, ()> {
        if !self.is_met {
            let response = socket.read_up_to(TAG_LEN).map_err(drop)?;
            if response.len() < TAG_LEN {
                return Ok(None);
            }
            key.check_response(self.nonces, response).map_err(drop)?;
            socket.consume();
            self.is_met = true;
        }
        socket.receive().map_err(drop)
    }
}
