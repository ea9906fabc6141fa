//! A client's call to a service: resolving, dialling, proving the key, and trying again.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::socket::Broken;
use super::wire::Malformed;
use super::{Client, Message, ServiceError, Socket, Token, Watcher};
use crate::config::{LONGEST_CLOSE_TIMEOUT, QUIET};
use crate::help::{Help, show};
use crate::params::Params;
use crate::process::{random, spawn};
use crate::proof::{Key, Mask, Nonce, OPENING_LEN, Unproved};
use crate::transport::Interest;
use crate::transport::Secret;
use crate::transport::connect::{
    self, Backoff, ConnectError, ConnectErrorKind, Exhausted, HostPort, RetryPolicy, Setback,
    SocketSizes,
};
use crate::{Address, Error, HELP};

pub(crate) struct Call {
    token: Token,
    server: Arc<str>,
    place: HostPort,
    sizes: SocketSizes,
    /// `None` once the user has been told of the wait.
    help: Option<Help>,
    key: Key,
    request: Message,
    stage: Stage,
    /// The addresses that this attempt has yet to try, the next one last.
    untried: Vec<SocketAddr>,
    /// `None` if there is only one attempt.
    backoff: Option<Backoff>,
    /// How the last try at an address ended.
    trouble: Option<io::Error>,
    started: Instant,
    deadline: Instant,
    attempt_timeout: Duration,
    peer_timeout: Duration,
}

enum Stage {
    Resting(Instant),
    /// A thread looks the name up, and then closes the other end of the socket.
    Resolving(Socket, mpsc::Receiver<io::Result<Vec<SocketAddr>>>),
    Connecting(Socket, SocketAddr, Instant),
    /// The server's host has taken the call. It has until the deadline, since it may be busy.
    Greeted(Socket, Nonce),
    Requested(Socket, Mask),
    /// The node is connecting on a transport.
    Welcomed,
}

pub(crate) enum Progress {
    Pending,
    /// Add this address. If no connection comes of it, [`Call::try_again`] may follow.
    Welcomed(Socket, Address),
    Failed(Error),
}

/// Why a step went no further.
enum Stop {
    /// Another address, or a later attempt, may do better.
    Passing(io::Error),
    Final(Error),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        match Exhausted::of(&errno.into()) {
            None => Self::Passing(errno.into()),
            Some(_) => Self::Final(Error::system("connect to a service", errno)),
        }
    }
}

impl From<ServiceError> for Stop {
    fn from(error: ServiceError) -> Self {
        Self::Final(error.into())
    }
}

impl Call {
    pub(crate) fn new(
        token: Token,
        server: &str,
        client: Client,
        (own, params, sizes, help): (&Address, &Params, SocketSizes, &Help),
        now: Instant,
    ) -> Result<Self, ServiceError> {
        let server: Arc<str> = server.trim().into();
        let place = HostPort::parse(&server).ok().filter(|it| it.port() > 0);
        let Some(place) = place else {
            return Err(ServiceError::NotHostAndPort { text: server });
        };
        let mut policy = RetryPolicy::from_params(params);
        let timeout = client.timeout.unwrap_or(policy.timeout);
        // Only the deadline ends the retries.
        (policy.attempts, policy.timeout) = (u32::MAX, Duration::MAX);
        Ok(Self {
            token,
            server,
            place,
            sizes,
            help: Some(help.clone()),
            key: client.checked_key()?,
            request: Message::Request {
                name: client.name,
                address: own.with_identity(own.identity().node(), Secret::NONE),
            },
            stage: Stage::Resting(now),
            untried: Vec::new(),
            backoff: (client.retries).then(|| Backoff::new(policy, fastrand::u64(..))),
            trouble: None,
            started: now,
            deadline: now + timeout.min(365 * LONGEST_CLOSE_TIMEOUT),
            attempt_timeout: policy.attempt_timeout,
            peer_timeout: params.get(&connect::PEER_TIMEOUT),
        })
    }

    /// When [`Call::step`] is due even if no socket is ready.
    pub(crate) fn deadline(&self) -> Instant {
        match self.stage {
            Stage::Resting(until) | Stage::Connecting(_, _, until) => until.min(self.deadline),
            _ => self.deadline,
        }
    }

    /// Goes as far as it can without waiting.
    pub(crate) fn step(&mut self, watcher: &Watcher, now: Instant) -> Progress {
        loop {
            let before = std::mem::discriminant(&self.stage);
            match self.advance(watcher, now) {
                Ok(Some((socket, address))) => return Progress::Welcomed(socket, address),
                Err(Stop::Final(error)) => return Progress::Failed(error),
                Err(Stop::Passing(trouble)) => {
                    if let Err(error) = self.try_again(trouble, now) {
                        return Progress::Failed(error);
                    }
                }
                Ok(None) if std::mem::discriminant(&self.stage) != before => {}
                Ok(None) if now >= self.deadline => return Progress::Failed(self.no_answer(now)),
                Ok(None) => return Progress::Pending,
            }
        }
    }

    /// Goes on to the next address or the next attempt, or fails if there is none.
    pub(crate) fn try_again(&mut self, trouble: io::Error, now: Instant) -> Result<(), Error> {
        tracing::debug!(server = &*self.server, %trouble, "a call to a service has failed");
        let is_long = self.backoff.is_some() && now - self.started >= QUIET;
        if let Some(help) = self.help.take_if(|_| is_long) {
            show!(
                &help,
                HELP,
                "service does not answer",
                server = self.server,
                trouble
            );
        }
        (self.trouble, self.stage) = (Some(trouble), Stage::Resting(now));
        if self.untried.is_empty() {
            let pause = self
                .backoff
                .as_mut()
                .and_then(|it| it.failed(Duration::ZERO));
            let pause = pause.ok_or_else(|| self.no_answer(now))?;
            self.stage = Stage::Resting(now + pause);
        }
        Ok(())
    }

    fn no_answer(&mut self, now: Instant) -> Error {
        let timed_out = |what| io::Error::new(io::ErrorKind::TimedOut, what);
        let cause = match (&self.stage, self.trouble.take()) {
            (Stage::Greeted(..) | Stage::Requested(..), _) => {
                timed_out("the host took the call, and no program has answered")
            }
            (Stage::Welcomed, _) => timed_out("the server answered, and no transport connected"),
            (_, Some(trouble)) => trouble,
            (Stage::Resolving(..), None) => timed_out("the name has not resolved"),
            (_, None) => io::ErrorKind::TimedOut.into(),
        };
        Error::from(ServiceError::NoAnswer {
            server: Arc::clone(&self.server),
            waited: now - self.started,
            cause: Arc::new(cause),
        })
    }

    /// Takes one step, and gives the welcome if that was the last.
    fn advance(
        &mut self,
        watcher: &Watcher,
        now: Instant,
    ) -> Result<Option<(Socket, Address)>, Stop> {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Welcomed) {
            Stage::Resting(until) if until <= now && now < self.deadline => {
                match self.untried.pop().or_else(|| self.place.literal()) {
                    Some(address) => self.dial(address, watcher, now)?,
                    None => self.resolve(watcher)?,
                }
            }
            Stage::Resolving(socket, answer) => match answer.try_recv() {
                Err(mpsc::TryRecvError::Empty) => Stage::Resolving(socket, answer),
                answer => {
                    let addresses = answer.map_err(io::Error::other).and_then(|it| it);
                    self.untried = addresses.map_err(Stop::Passing)?;
                    self.untried.reverse();
                    let first = self.untried.pop().ok_or(Errno::ADDRNOTAVAIL)?;
                    self.dial(first, watcher, now)?
                }
            },
            Stage::Connecting(socket, to, until) => self.greet(socket, to, until, now)?,
            Stage::Greeted(socket, nonce) => self.request(socket, nonce)?,
            Stage::Requested(mut socket, mask) => match self.answer(&mut socket)? {
                Some(address) => return Ok(Some((socket, address.masked(mask)))),
                None => Stage::Requested(socket, mask),
            },
            stage @ (Stage::Resting(_) | Stage::Welcomed) => stage,
        };
        Ok(None)
    }

    fn resolve(&self, watcher: &Watcher) -> Result<Stage, Stop> {
        let (ours, theirs) = connect::unix_pair()?;
        let ((answer, answered), place) = (mpsc::channel(), self.place.clone());
        let look_up = move || {
            let _ = answer.send(place.resolve());
            drop(theirs);
        };
        let socket = watcher.watch(ours, self.token, Interest::Read)?;
        spawn("btl-resolver", look_up).map_err(|error| {
            Stop::Final(Error::system("start a thread to resolve a name", error))
        })?;
        Ok(Stage::Resolving(socket, answered))
    }

    fn dial(&self, address: SocketAddr, watcher: &Watcher, now: Instant) -> Result<Stage, Stop> {
        // A permanent error ends the call, unless another address may yet answer.
        let may_yet_answer = (self.trouble.as_ref()).is_some_and(|it| Setback::of(it).is_some());
        let dialled = match connect::lacks_loopback(address.ip()) {
            true => Err(io::Error::other(ConnectError(ConnectErrorKind::NoLoopback))),
            false => connect::dial_tcp(address, self.peer_timeout, self.sizes).map_err(Into::into),
        };
        let fd = dialled.map_err(|error| match Setback::of(&error) {
            None if self.untried.is_empty() && !may_yet_answer => {
                Stop::Final(Error::system("connect to a service", error))
            }
            _ => Stop::Passing(error),
        })?;
        let socket = watcher.watch(fd, self.token, Interest::Write)?;
        Ok(Stage::Connecting(
            socket,
            address,
            now + self.attempt_timeout,
        ))
    }

    fn greet(
        &self,
        socket: Socket,
        to: SocketAddr,
        until: Instant,
        now: Instant,
    ) -> Result<Stage, Stop> {
        let nonce = random()?;
        match connect::send(socket.fd(), &self.key.greet(nonce)) {
            Err(Errno::AGAIN | Errno::INTR) if now >= until => Err(Errno::TIMEDOUT.into()),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Stage::Connecting(socket, to, until)),
            Err(errno) => Err(errno.into()),
            Ok(()) => {
                connect::check_not_own_echo(socket.fd(), to)?;
                socket.set_interest(Interest::Read);
                Ok(Stage::Greeted(socket, nonce))
            }
        }
    }

    fn request(&self, mut socket: Socket, nonce: Nonce) -> Result<Stage, Stop> {
        let server = Arc::clone(&self.server);
        let (response, nonces) = match self.key.answer(nonce, socket.read_up_to(OPENING_LEN)?) {
            Ok(Some(answer)) => answer,
            Ok(None) => return Ok(Stage::Greeted(socket, nonce)),
            Err(Unproved::WrongKey) => return Err(ServiceError::WrongKey { server }.into()),
            Err(why) => {
                let cause = why.into();
                return Err(ServiceError::NotAService { server, cause }.into());
            }
        };
        socket.consume();
        connect::send(
            socket.fd(),
            &[&response[..], &self.request.encode()].concat(),
        )?;
        Ok(Stage::Requested(socket, self.key.mask(nonces)))
    }

    fn answer(&self, socket: &mut Socket) -> Result<Option<Address>, Stop> {
        let server = Arc::clone(&self.server);
        let malformed = match socket.receive() {
            Ok(None) => return Ok(None),
            Ok(Some(Message::Welcome(address))) => return Ok(Some(address)),
            Ok(Some(Message::Full(limit))) => Err(ServiceError::Full { server, limit })?,
            Ok(Some(Message::Refused(reason))) => Err(ServiceError::Refused {
                server,
                reason: reason.into(),
            })?,
            Ok(Some(_)) => Malformed::Unexpected,
            Err(Broken::Malformed(malformed)) => malformed,
            Err(Broken::Socket(errno)) => return Err(errno.into()),
        };
        let (server, cause) = (Arc::clone(&self.server), malformed.into());
        Err(ServiceError::NotAService { server, cause }.into())
    }
}
