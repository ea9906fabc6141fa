//! The system calls of connection set-up.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use super::listing::{Target, UnixName};
use super::{ConnectError, ConnectErrorKind, LOOPBACK, SocketSizes};
use crate::process::close_on_fork;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

impl SocketSizes {
    /// A socket with these sizes. Those that a listener accepts inherit them.
    fn stream(self, address: IpAddr) -> Result<OwnedFd> {
        let socket = stream(family(address))?;
        if let Some(size) = self.send_buffer {
            sockopt::set_socket_send_buffer_size(&socket, size)?;
        }
        if let Some(size) = self.receive_buffer {
            sockopt::set_socket_recv_buffer_size(&socket, size)?;
        }
        if let Some(size) = self.max_segment {
            // Without it the socket still works on any sound path.
            let _ = socket2::SockRef::from(&socket).set_tcp_mss(size);
        }
        Ok(socket)
    }
}

/// Like every socket from this file, it does not block, and no child process inherits it.
fn stream(family: AddressFamily) -> Result<OwnedFd> {
    let open = || net::socket_with(family, SocketType::STREAM, FLAGS, None);
    close_on_fork(|| open().map(|socket| [socket])).map(|[socket]| socket)
}

fn family(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    }
}

fn abstract_address(name: UnixName) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.to_string().as_bytes())
}

pub(super) fn listen_unix(name: UnixName, backlog: i32) -> Result<OwnedFd> {
    let socket = stream(AddressFamily::UNIX)?;
    net::bind(&socket, &abstract_address(name)?)?;
    net::listen(&socket, backlog)?;
    Ok(socket)
}

/// Listens on the first free one of `ports`, on all IPv4 addresses and, if asked, all IPv6 ones.
pub(super) fn listen_tcp(
    ipv6: bool,
    ports: RangeInclusive<u16>,
    backlog: i32,
    sizes: SocketSizes,
) -> std::result::Result<(OwnedFd, u16), ConnectError> {
    let any: IpAddr = match ipv6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    };
    let listen = |port| {
        let socket = sizes.stream(any)?;
        if ipv6 {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // The last job's connections may linger on a fixed port.
        sockopt::set_socket_reuseaddr(&socket, port != 0)?;
        net::bind(&socket, &SocketAddr::new(any, port))?;
        net::listen(&socket, backlog)?;
        let port = local_address(&socket)?.port();
        Ok((socket, port))
    };
    let (first, last) = (*ports.start(), *ports.end());
    match ports
        .map(listen)
        .find(|it| !matches!(it, Err(Errno::ADDRINUSE)))
    {
        Some(result) => result.map_err(|errno| ConnectError::system("listen on TCP", errno)),
        None if first == 0 => Err(super::Exhausted::Ports.into()),
        None => Err(ConnectError(ConnectErrorKind::NoPort { first, last })),
    }
}

/// Listens at one address. `[::]` takes IPv4 calls too.
pub(crate) fn listen_at(address: SocketAddr, backlog: i32, sizes: SocketSizes) -> Result<OwnedFd> {
    let socket = sizes.stream(address.ip())?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // The connections of a server that has just ended may linger on the port.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, backlog)?;
    Ok(socket)
}

/// Calling a local port that nobody listens on, TCP now and then connects a socket to itself. That
/// is a refusal, and must not keep the port from its listener.
pub(crate) fn check_not_own_echo(socket: &OwnedFd, called: SocketAddr) -> Result<()> {
    if local_address(socket)? != called {
        return Ok(());
    }
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
    Err(Errno::CONNREFUSED)
}

pub(crate) fn local_address(socket: &OwnedFd) -> Result<SocketAddr> {
    net::getsockname(socket)?.try_into()
}

pub(crate) fn accept(listener: &OwnedFd) -> Result<OwnedFd> {
    let open = || net::accept_with(listener, FLAGS);
    close_on_fork(|| open().map(|socket| [socket])).map(|[socket]| socket)
}

/// Starts connecting. The first [`send`] that does not answer `AGAIN` tells how it went.
pub(super) fn dial(target: Target, peer_timeout: Duration, sizes: SocketSizes) -> Result<OwnedFd> {
    let (socket, result);
    match target {
        Target::Unix(name) => {
            socket = stream(AddressFamily::UNIX)?;
            result = net::connect(&socket, &abstract_address(name)?);
        }
        Target::Tcp(address) => {
            socket = sizes.stream(address.ip())?;
            tune(&socket, peer_timeout)?;
            result = net::connect(&socket, &address);
        }
    }
    match result {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

/// [`dial`] for a TCP address.
pub(crate) fn dial_tcp(
    address: SocketAddr,
    peer_timeout: Duration,
    sizes: SocketSizes,
) -> Result<OwnedFd> {
    dial(Target::Tcp(address), peer_timeout, sizes)
}

/// A TCP socket that is connected to itself, and so reads what it writes.
pub(super) fn tcp_mirror(peer_timeout: Duration, sizes: SocketSizes) -> Result<OwnedFd> {
    let socket = sizes.stream(LOOPBACK)?;
    net::bind(&socket, &SocketAddr::new(LOOPBACK, 0))?;
    match net::connect(&socket, &local_address(&socket)?) {
        // Only now, since the kernel starts no keepalive timer when two SYNs cross.
        Ok(()) | Err(Errno::INPROGRESS) => tune(&socket, peer_timeout).map(|()| socket),
        Err(errno) => Err(errno),
    }
}

pub(crate) fn unix_pair() -> Result<(OwnedFd, OwnedFd)> {
    let open = || net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
    close_on_fork(|| open().map(<[OwnedFd; 2]>::from)).map(Into::into)
}

/// The process that made the other end of a Unix socket, or 0 if it has no id in this process's
/// namespace.
pub fn peer_pid(socket: impl AsFd) -> io::Result<i32> {
    credentials(socket).map(|peer| peer.pid)
}

/// Whether the process that made the other end of a Unix socket is known to be this user's.
pub fn is_own_user(socket: impl AsFd) -> bool {
    credentials(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

fn credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    // rustix's own type for the answer cannot hold 0.
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, into) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `peer` and `len` are valid for writing, and `len` is the size of `peer`.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The number of an error that came from a system call.
pub(crate) fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Sends a handshake message, which always fits in a new socket's buffer.
pub(crate) fn send(socket: &OwnedFd, message: &[u8]) -> Result<()> {
    match net::send(socket, message, SendFlags::NOSIGNAL)? {
        sent if sent == message.len() => Ok(()),
        _ => Err(Errno::NOBUFS),
    }
}

/// Adds what has arrived to `inbox`, up to `len` bytes in all. The stream's end is a reset.
pub(crate) fn receive(socket: &OwnedFd, inbox: &mut Vec<u8>, len: usize) -> Result<()> {
    let had = inbox.len();
    inbox.resize(len, 0);
    let result = rustix::io::read(socket, &mut inbox[had..]);
    inbox.truncate(had + result.unwrap_or(0));
    match result {
        Ok(0) => Err(Errno::CONNRESET),
        Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
        Err(errno) => Err(errno),
    }
}

/// Whether the other host has acknowledged all that was written to a TCP socket.
pub(super) fn is_acknowledged(socket: &OwnedFd) -> bool {
    let mut queued: libc::c_int = 0;
    // SAFETY: on a socket this request is SIOCOUTQ, which writes one int through the pointer.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    status != 0 || queued == 0
}

/// Makes a TCP socket send at once, and fail within `timeout` (at least 3 s) of losing the other
/// host.
///
/// The other host's kernel answers the probes, so a paused process is not lost, with one exception:
/// `TCP_USER_TIMEOUT`, which this sets, also ends a connection whose reader leaves the window shut
/// for that long. Whoever may fill the window must clear it and watch unacknowledged data itself.
pub(crate) fn tune(socket: impl AsFd, timeout: Duration) -> Result<()> {
    /// The kernel's limit on both periods.
    const LONGEST: u64 = 32767;
    // Kernel timers count whole seconds here and run up to an eighth late.
    let seconds = (timeout.as_secs().saturating_mul(4) / 5).clamp(2, 2 * LONGEST);
    let interval = (seconds / 12).max(1);
    let probes = (seconds * 2 / 3 / interval).max(1);
    let idle = seconds - probes * interval;
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(idle))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(&socket, probes as u32)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    // Just short of the last probe's time, since the kernel checks only then.
    sockopt::set_tcp_user_timeout(&socket, seconds as u32 * 1000 - 100)
}
