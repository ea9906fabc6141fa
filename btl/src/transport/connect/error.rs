//! Why there is no listener, or no connection.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::TryGetError;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Setback;

/// Why a [`Connector`](super::Connector) cannot listen, or cannot reach a peer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// Every address of the peer has been given up.
    #[error("cannot connect to {peer}: {}; {}", list(routes), remedy(routes))]
    #[non_exhaustive]
    Unreachable {
        /// Who was called.
        peer: String,
        /// What happened at each address.
        routes: Vec<RouteFailure>,
    },
    /// The peer was on this host and no longer listens.
    #[error("cannot connect to {peer}: its process has ended, or has closed the node")]
    #[non_exhaustive]
    Gone {
        /// Who was called.
        peer: String,
    },
    /// The peer seemed to be on this host, and is not.
    #[error(
        "{peer} does not listen on this host; if it is running, it is on another with the same boot \
         id, as machines resumed from one snapshot are"
    )]
    #[non_exhaustive]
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
    Exhausted(#[from] Exhausted),
    /// The peer has no descriptor left for the connection.
    #[error("{peer} has reached its limit on open files; raise it there with `ulimit -n`")]
    #[non_exhaustive]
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
    #[non_exhaustive]
    NoRoute {
        /// The addresses that it offers.
        listed: String,
    },
    /// The peer's address ends too soon.
    #[error("the peer's listener address is truncated")]
    Truncated,
    /// The peer's address is of another version or kind.
    #[error("the peer's listener address has format {found}, and this node reads {expected}")]
    #[non_exhaustive]
    Format {
        /// The format that it has.
        found: u8,
        /// The one that this listener has.
        expected: u8,
    },
    /// An entry of an interface list cannot be read.
    #[error("{entry:?} is no interface name (eth0, ib*) or subnet (10.1.0.0/16, fd00::/64)")]
    #[non_exhaustive]
    BadInterface {
        /// The entry.
        entry: String,
    },
    /// An interface list is written as NCCL has it.
    #[error("{given:?} is NCCL's notation; here write {equivalent:?}")]
    #[non_exhaustive]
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
    #[non_exhaustive]
    Unmapped {
        /// The entry.
        advertised: String,
    },
    /// The interface lists leave nothing.
    #[error(
        "if_include and if_exclude leave no interface (a name is matched whole, and eth* matches \
         its start); this host has: {present}"
    )]
    #[non_exhaustive]
    NoInterface {
        /// The interfaces that there are.
        present: String,
    },
    /// No port in the allowed range can be listened on.
    #[error("TCP ports {first} to {last} are all taken; raise btl.listen_port_range")]
    #[non_exhaustive]
    NoPort {
        /// The first that was tried.
        first: u16,
        /// The last that was tried.
        last: u16,
    },
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What it was for.
        action: &'static str,
        /// Its error.
        cause: Arc<io::Error>,
    },
}

impl From<TryGetError> for ConnectError {
    fn from(_: TryGetError) -> Self {
        Self::Truncated
    }
}

impl ConnectError {
    /// The error of a system call that was to do `action`. It names the limit, if one was hit.
    pub fn system(action: &'static str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        match Exhausted::of(&error) {
            Some(limit) => limit.into(),
            None => Self::System {
                action,
                cause: Arc::new(error),
            },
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
#[non_exhaustive]
pub struct RouteFailure {
    /// The address.
    pub address: String,
    /// How often it was tried.
    pub attempts: u32,
    /// How much of `btl.connect_timeout` that used.
    pub spent: Duration,
    /// How the last attempt ended.
    pub last: Trouble,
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
#[non_exhaustive]
pub enum Trouble {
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

/// A limit of the process or the host that has been reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Exhausted {
    /// `RLIMIT_NOFILE`, which has this value.
    #[error(
        "this process has reached its limit of {0} open files (RLIMIT_NOFILE) and needs one for \
         each connected peer; raise it with `ulimit -n`"
    )]
    ProcessFiles(u64),
    /// `RLIMIT_NOFILE` again, as the bound on what a user has sent over Unix sockets.
    #[error(
        "this user has over {0} descriptors in flight to processes that have not received them \
         yet (RLIMIT_NOFILE); raise the limit with `ulimit -n`"
    )]
    FilesInFlight(u64),
    /// `RLIMIT_FSIZE`, which has this value.
    #[error(
        "shared memory counts as a file, and this process may make none above {0} bytes \
         (RLIMIT_FSIZE); raise the limit with `ulimit -f`"
    )]
    FileSize(u64),
    /// Processes and threads.
    #[error(
        "no more processes or threads can be started; check `ulimit -u` (RLIMIT_NPROC), the \
         cgroup's pids.max and, for a thread's stack, `ulimit -v` and `ulimit -d`"
    )]
    Tasks,
    /// `fs.file-max`.
    #[error("this host has reached its limit on open files; raise the sysctl fs.file-max")]
    HostFiles,
    /// `fs.epoll.max_user_watches`.
    #[error("this user has too many epoll watches; raise the sysctl fs.epoll.max_user_watches")]
    Watches,
    /// Memory or address space.
    #[error(
        "the kernel has no memory for it; check the size asked for, `ulimit -v`, `ulimit -d`, \
         the cgroup's memory limit, the sysctl vm.max_map_count and, for a socket, \
         net.ipv4.tcp_mem"
    )]
    Memory,
    /// `net.ipv4.ip_local_port_range`.
    #[error("no local port is free; widen the sysctl net.ipv4.ip_local_port_range")]
    Ports,
}

impl Exhausted {
    /// The limit behind an error of a call on sockets, epoll or memory, or of starting a process
    /// or thread, if there is one. Do not pass the `EAGAIN` of a call that would block.
    pub fn of(error: &io::Error) -> Option<Self> {
        match Errno::from_io_error(error)? {
            Errno::MFILE => Some(Self::process_files()),
            Errno::TOOMANYREFS => soft_limit(Resource::Nofile).map(Self::FilesInFlight),
            Errno::FBIG => soft_limit(Resource::Fsize).map(Self::FileSize),
            Errno::AGAIN => Some(Self::Tasks),
            Errno::NFILE => Some(Self::HostFiles),
            Errno::NOSPC => Some(Self::Watches),
            Errno::NOMEM | Errno::NOBUFS => Some(Self::Memory),
            _ => None,
        }
    }

    pub(super) fn process_files() -> Self {
        Self::ProcessFiles(soft_limit(Resource::Nofile).unwrap_or(u64::MAX))
    }
}

fn soft_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).current
}
