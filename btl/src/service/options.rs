//! What a server and a client say about themselves.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use super::ServiceError;
use super::wire::MAX_TEXT;
use crate::proof::{Key, Purpose};

const MAX_KEY: usize = 1024;

type ClientFilter = Box<dyn FnMut(&Newcomer) -> Result<(), String> + Send>;

/// The terms on which a node listens.
#[must_use]
pub struct Service {
    pub(super) key: Result<Key, ServiceError>,
    pub(super) max_clients: usize,
    pub(super) screen: Option<ClientFilter>,
}

/// The terms on which a node connects to a service.
#[derive(Clone, Debug)]
#[must_use]
pub struct Client {
    pub(super) key: Result<Key, ServiceError>,
    pub(super) name: String,
    pub(super) timeout: Option<Duration>,
    pub(super) retries: bool,
}

/// A client that has proved the key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Newcomer {
    /// Where its call came from.
    pub address: SocketAddr,
    /// What it gave to [`Client::name`]. It may be any text, and nothing checks it.
    pub name: String,
}

fn key(secret: &[u8]) -> Result<Key, ServiceError> {
    match secret.len() {
        1..=MAX_KEY => Ok(Key::new(Purpose::Service, secret)),
        len => Err(ServiceError::KeyLength { len }),
    }
}

impl Service {
    /// A service for those who hold `key`, of 1 to 1024 bytes. Use 16 random bytes or more, since
    /// whoever records a handshake can try guesses against it.
    pub fn new(key: impl AsRef<[u8]>) -> Self {
        Self {
            key: self::key(key.as_ref()),
            max_clients: 16_384,
            screen: None,
        }
    }

    /// Turns newcomers away while there are this many clients, in place of 16,384.
    pub fn max_clients(mut self, limit: usize) -> Self {
        self.max_clients = limit;
        self
    }

    /// Has `screen` decide on each newcomer, before it is added. The client gets the text of an
    /// `Err`, up to 1024 bytes, in [`ServiceError::Refused`].
    ///
    /// It runs inside the call that drives the node, so it must not block or use a handle on it.
    pub fn screen(
        mut self,
        screen: impl FnMut(&Newcomer) -> Result<(), String> + Send + 'static,
    ) -> Self {
        self.screen = Some(Box::new(screen));
        self
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service")
            .field("max_clients", &self.max_clients)
            .finish_non_exhaustive()
    }
}

impl Client {
    /// A client of the service that has this key.
    pub fn new(key: impl AsRef<[u8]>) -> Self {
        Self {
            key: self::key(key.as_ref()),
            name: String::new(),
            timeout: None,
            retries: true,
        }
    }

    /// Up to 1024 bytes that the server gets as [`Newcomer::name`]. They are not encrypted.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How long connecting may take in all, in place of `btl.connect_timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// With `false`, fails once each of the server's addresses has been tried, as a `TcpStream`
    /// does. By default a server that is not up yet is called again until the timeout.
    pub fn retry(mut self, retry: bool) -> Self {
        self.retries = retry;
        self
    }

    pub(super) fn checked_key(&self) -> Result<Key, ServiceError> {
        match self.name.len() {
            ..=MAX_TEXT => self.key.clone(),
            len => Err(ServiceError::NameLength { len }),
        }
    }
}
