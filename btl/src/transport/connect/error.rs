//! Why there is no listener, or no connection.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::TryGetError;
use rustix::io::Errno;

use crate::process::Exhausted;

/// Why a [`Connector`](super::Connector) cannot listen, or cannot reach a peer.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct ConnectError(pub(crate) ConnectErrorKind);

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ConnectErrorKind {
    /// Every address of the peer has been given up.
    #[error("cannot connect to {peer}: {}; {}", list(routes), remedy(routes))]
    Unreachable {
        /// Who was called.
        peer: String,
        /// What happened at each address.
        routes: Vec<RouteFailure>,
    },
    /// The peer was on this host and no longer listens.
    #[error("cannot connect to {peer}: its process has ended, or has closed the node")]
    Gone {
        /// Who was called.
        peer: String,
    },
    /// The peer seemed to be on this host, and is not.
    #[error(
        "{peer} does not listen on this host; if it is running, it is on another with the same boot \
         id, as machines resumed from one snapshot are"
    )]
    NotHere {
        /// Who was called.
        peer: String,
    },
    /// Processes of this network namespace cannot reach each other over IP.
    #[error(
        "the loopback interface is down or has no address; `ip link set lo up` brings it up, and `ip address add 127.0.0.1/8 dev lo` gives it one"
    )]
    NoLoopback,
    /// This process or host has run out of something.
    #[error(transparent)]
    Exhausted(Exhausted),
    /// The peer has no descriptor left for the connection.
    #[error("{peer} has reached its limit on open files; raise it there with `ulimit -n`")]
    PeerExhausted {
        /// Who was called.
        peer: String,
    },
    /// Unix sockets do not reach the peer.
    #[error("the peer is on another host or in another network namespace")]
    OtherNetwork,
    /// None of the peer's addresses can lead to it from here.
    #[error(
        "the peer offers no IP address that can be reached from here (it lists: {listed}); \
         compare if_include and if_exclude on both hosts, or behind NAT set btl.advertise"
    )]
    NoRoute {
        /// The addresses that it offers.
        listed: String,
    },
    /// The peer's address ends too soon.
    #[error("the peer's listener address is truncated")]
    Truncated,
    /// The peer's address is of another version or kind.
    #[error("the peer's listener address has format {found}, and this node reads {expected}")]
    Format {
        /// The format that it has.
        found: u8,
        /// The one that this listener has.
        expected: u8,
    },
    /// An entry of an interface list cannot be read.
    #[error("{entry:?} is no interface name (eth0, ib*) or subnet (10.1.0.0/16, fd00::/64)")]
    BadInterface {
        /// The entry.
        entry: String,
    },
    /// An interface list is written as NCCL has it.
    #[error("{given:?} is NCCL's notation; here write {equivalent:?}")]
    NcclSyntax {
        /// The list.
        given: String,
        /// The setting that means the same.
        equivalent: String,
    },
    /// `btl.advertise` has a port that stands for none of the listener's.
    #[error(
        "btl.advertise={advertised} names a port, so btl.listen_port_min must name the one that it \
         leads to, and btl.listen_port_range must not take it past 65535"
    )]
    Unmapped {
        /// The entry.
        advertised: String,
    },
    /// The interface lists leave nothing.
    #[error(
        "if_include and if_exclude leave no interface (a name is matched whole, and eth* matches \
         its start); this host has: {present}"
    )]
    NoInterface {
        /// The interfaces that there are.
        present: String,
    },
    /// No port in the allowed range can be listened on.
    #[error("TCP ports {first} to {last} are all taken; raise btl.listen_port_range")]
    NoPort {
        /// The first that was tried.
        first: u16,
        /// The last that was tried.
        last: u16,
    },
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What it was for.
        action: &'static str,
        /// Its error.
        cause: Arc<io::Error>,
    },
}

impl From<TryGetError> for ConnectError {
    fn from(_: TryGetError) -> Self {
        Self(ConnectErrorKind::Truncated)
    }
}

impl From<Exhausted> for ConnectError {
    fn from(limit: Exhausted) -> Self {
        Self(ConnectErrorKind::Exhausted(limit))
    }
}

impl ConnectError {
    /// The error of a system call that was to do `action`. It names the limit, if one was hit.
    pub fn system(action: &'static str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        match Exhausted::of(&error) {
            Some(limit) => limit.into(),
            None => Self(ConnectErrorKind::System {
                action,
                cause: Arc::new(error),
            }),
        }
    }

    /// The limit of this process or host that was hit, if that is the error.
    pub fn exhausted(&self) -> Option<Exhausted> {
        match self.0 {
            ConnectErrorKind::Exhausted(limit) => Some(limit),
            _ => None,
        }
    }
}

pub(super) fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        return "none".into();
    }
    items.join(", ")
}

fn remedy(routes: &[RouteFailure]) -> &'static str {
    if routes.iter().any(RouteFailure::suggests_backlog) {
        "if the peer is running and no firewall is in the way, raise btl.listen_backlog and \
         net.core.somaxconn there, or btl.connect_timeout and btl.connect_attempts here"
    } else {
        "check the routes and firewalls between the hosts, choose a network that they share with \
         if_include, or behind NAT set or correct the peer's btl.advertise"
    }
}

/// What became of one address of a peer.
#[derive(Clone, Debug)]
pub(crate) struct RouteFailure {
    /// The address.
    pub(super) address: String,
    /// How often it was tried.
    pub(super) attempts: u32,
    /// How much of `btl.connect_timeout` that used.
    pub(super) spent: Duration,
    /// How the last attempt ended.
    pub(super) last: Trouble,
}

impl RouteFailure {
    pub(super) fn suggests_backlog(&self) -> bool {
        matches!(self.last, Trouble::Setback(it) if it.suggests_backlog())
    }
}

impl fmt::Display for RouteFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.attempts == 1 { "" } else { "s" };
        write!(
            f,
            "{} ({}; {} attempt{plural} in {:.1?})",
            self.address, self.last, self.attempts, self.spent
        )
    }
}

/// How one attempt ended.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Trouble {
    /// In a way that is worth another attempt.
    #[error(transparent)]
    Setback(Setback),
    /// What answered did not prove the secret: another node, another release or another program.
    #[error("something else answered")]
    Stranger,
    /// This process or host has run out of something.
    #[error(transparent)]
    Exhausted(Exhausted),
    /// The address is a loopback one, which does not work here.
    #[error("loopback is down or has no address")]
    NoLoopback,
    /// With any other error.
    #[error("{0}")]
    System(Arc<io::Error>),
}

impl Trouble {
    pub(super) fn of(errno: Errno) -> Self {
        let error = io::Error::from(errno);
        Setback::of(&error)
            .map(Self::Setback)
            .or_else(|| Exhausted::of(&error).map(Self::Exhausted))
            .unwrap_or_else(|| Self::System(Arc::new(error)))
    }
}

/// The ways in which a busy listener or a booting network fails an attempt. Nothing else is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Setback {
    /// Nobody listens there.
    #[error("refused")]
    Refused,
    /// Nothing came back.
    #[error("timed out")]
    TimedOut,
    /// The other end hung up during the handshake.
    #[error("reset")]
    Reset,
    /// A Unix socket's listener has too many callers waiting.
    #[error("listen backlog full")]
    BacklogFull,
    /// This host or a router has no route there.
    #[error("network is unreachable")]
    NetworkUnreachable,
    /// No host on the link answers for the address.
    #[error("no route to host")]
    HostUnreachable,
    /// This host has no address to call from, or no port is free on it.
    #[error("no source address, or no free port in net.ipv4.ip_local_port_range")]
    NoSourceAddress,
    /// A firewall or a network policy forbids it.
    #[error("prohibited by a firewall or a network policy")]
    Prohibited,
}

impl Setback {
    /// The setback that an error of `connect` or of a handshake stands for, if it is one.
    pub(crate) fn of(error: &io::Error) -> Option<Self> {
        use io::ErrorKind::*;
        match error.kind() {
            ConnectionRefused => Some(Self::Refused),
            TimedOut => Some(Self::TimedOut),
            ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof => Some(Self::Reset),
            WouldBlock => Some(Self::BacklogFull),
            NetworkUnreachable | NetworkDown => Some(Self::NetworkUnreachable),
            HostUnreachable => Some(Self::HostUnreachable),
            AddrNotAvailable => Some(Self::NoSourceAddress),
            PermissionDenied => Some(Self::Prohibited),
            _ => match error.raw_os_error()? {
                libc::EHOSTDOWN => Some(Self::HostUnreachable),
                // A blackhole route gives `EINVAL`.
                libc::EINVAL | libc::ENODEV | libc::ENONET => Some(Self::NetworkUnreachable),
                _ => None,
            },
        }
    }

    /// Whether a listener with a full backlog can cause it.
    pub(super) fn suggests_backlog(self) -> bool {
        use Setback::*;
        matches!(self, Refused | TimedOut | Reset | BacklogFull)
    }
}
