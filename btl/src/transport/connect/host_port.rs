//! A `host:port` as a user writes it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use super::offer::is_link_local;

/// Text that may name a socket address, now or once a name resolves or an interface exists.
#[derive(Clone, Debug)]
pub(crate) struct HostPort {
    host: String,
    port: u16,
}

/// Why text can never name a socket address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum NotHostPort {
    #[error("write it as node0:7000, 10.0.0.1:7000 or [fd00::1]:7000")]
    Shape,
    #[error("a link-local address needs its interface, as in [fe80::1%eth0]:7000")]
    NoScope,
}

impl HostPort {
    pub(crate) fn parse(text: &str) -> Result<Self, NotHostPort> {
        let (host, port) = text.trim().rsplit_once(':').ok_or(NotHostPort::Shape)?;
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let host = bracketed.unwrap_or(host);
        let (address, scope) = host.split_once('%').unwrap_or((host, ""));
        let is_sound = match address.parse::<IpAddr>() {
            Ok(ip) if is_link_local(ip) && scope.is_empty() => return Err(NotHostPort::NoScope),
            Ok(ip) => !ip.is_multicast() && (ip.is_ipv6() || scope.is_empty()),
            Err(_) => is_name(host),
        };
        let port = port.parse().ok().filter(|_| is_sound);
        Ok(Self {
            host: host.into(),
            port: port.ok_or(NotHostPort::Shape)?,
        })
    }

    pub(crate) fn host(&self) -> &str {
        &self.host
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    /// The address, if it takes no looking up.
    pub(crate) fn literal(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.host.parse().ok()?, self.port))
    }

    /// Looks the host up, which may block.
    pub(crate) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        (self.host(), self.port)
            .to_socket_addrs()
            .map(Vec::from_iter)
            .map_err(|error| match self.host.contains('%') {
                true => io::Error::new(io::ErrorKind::NotFound, "this host has no such interface"),
                false => error,
            })
    }
}

/// Whether a resolver could ever know it. It also reads numbers such as `127.1`.
fn is_name(host: &str) -> bool {
    let is_number = host.chars().all(|c| c.is_ascii_digit() || c == '.');
    match is_number {
        true => host.split('.').all(|part| part.parse::<u8>().is_ok()),
        false => host
            .chars()
            .all(|c| c.is_alphanumeric() || "-._".contains(c)),
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}
