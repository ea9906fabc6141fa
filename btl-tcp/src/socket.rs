//! The system calls on a connected socket.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use crate::black_hole::Sample;
use crate::settings::Settings;

pub(crate) fn configure(socket: &OwnedFd, settings: &Settings) -> Result<()> {
    // This timeout would take a paused reader for a lost one; `liveness` does its job.
    sockopt::set_tcp_user_timeout(socket, 0)?;
    if remote_address(socket).is_some_and(|address| address.ip().is_loopback()) {
        // There is no congestion to control, and algorithms that pace, such as BBR, only add delay.
        // Reno is always there and always allowed.
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
    let limit = settings.unsent_limit as libc::c_int;
    // SAFETY: the pointer and length describe `limit`, which the kernel only reads. Where the
    // option is unknown, replies merely wait longer behind bulk data.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const limit).cast(),
            size_of_val(&limit) as libc::socklen_t,
        );
    }
    Ok(())
}

/// Closes a socket with a reset, so that the kernel lets go of its unsent bytes and their pages.
pub(crate) fn abort(socket: OwnedFd) {
    reset_on_close(&socket);
}

/// Makes closing send a reset. A FIN would wait behind bytes that cannot get through.
pub(crate) fn reset_on_close(socket: &OwnedFd) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

pub(crate) fn remote_address(socket: &OwnedFd) -> Option<SocketAddr> {
    let mut address = SocketAddr::try_from(net::getpeername(socket).ok()??).ok()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

pub(crate) fn local_address(socket: &OwnedFd) -> Option<SocketAddr> {
    net::getsockname(socket).ok()?.try_into().ok()
}

/// Writes what the socket takes of `parts`, which may be nothing.
#[inline]
pub(crate) fn write(socket: &OwnedFd, parts: &[IoSlice<'_>]) -> Result<usize> {
    send(socket, parts, SendFlags::NOSIGNAL)
}

/// Like [`write()`], with `MSG_MORE`.
pub(crate) fn write_ahead(socket: &OwnedFd, parts: &[IoSlice<'_>]) -> Result<usize> {
    send(socket, parts, SendFlags::NOSIGNAL | SendFlags::MORE)
}

#[inline]
fn send(socket: &OwnedFd, parts: &[IoSlice<'_>], flags: SendFlags) -> Result<usize> {
    let result = match parts {
        [] => Ok(0),
        [whole] => net::send(socket, whole, flags),
        _ => net::sendmsg(socket, parts, &mut Default::default(), flags),
    };
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => result,
    }
}

/// Reads what has arrived, which may be nothing, into `first` and then `second`. End-of-file
/// is returned as `ECONNRESET`.
#[inline]
pub(crate) fn read(socket: &OwnedFd, first: &mut [u8], second: &mut [u8]) -> Result<usize> {
    let result = if first.is_empty() {
        net::recv(socket, second, RecvFlags::empty()).map(|(len, _)| len)
    } else {
        let parts = &mut [IoSliceMut::new(first), IoSliceMut::new(second)];
        net::recvmsg(socket, parts, &mut Default::default(), RecvFlags::empty()).map(|m| m.bytes)
    };
    match result {
        Ok(0) => Err(Errno::CONNRESET),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => result,
    }
}

/// Throws away what has arrived. It fails if the stream ends there.
pub(crate) fn discard(socket: &OwnedFd) -> Result<()> {
    let (mut left, scrap) = (unread(socket), &mut [0; 16 << 10]);
    // One more read than the queued bytes need, to see end-of-file.
    while let len @ 1.. = read(socket, &mut [], scrap)?
        && len <= left
    {
        left -= len;
    }
    Ok(())
}

/// The bytes that have arrived and wait to be read.
pub(crate) fn unread(socket: &OwnedFd) -> usize {
    rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize
}

/// The bytes written that the other host has not acknowledged.
pub(crate) fn unacknowledged(socket: &OwnedFd) -> usize {
    let mut queued: libc::c_int = 0;
    // SAFETY: on a socket this request is SIOCOUTQ, which writes one int through the pointer.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    queued.try_into().unwrap_or(0)
}

/// The start of the kernel's `struct tcp_info`, which not every C library declares this far.
pub(crate) struct Info {
    fields: [u8; Self::LEN],
    /// How many bytes of it the kernel has filled.
    len: usize,
}

impl Info {
    const RETRANSMITS: usize = 2;
    const PROBES: usize = 3;
    const SND_MSS: usize = 16;
    const UNACKED: usize = 24;
    const PMTU: usize = 60;
    const BYTES_ACKED: usize = 120;
    const SEGS_IN: usize = 140;
    const DELIVERY_RATE: usize = 160;
    const SND_WND: usize = 228;
    const LEN: usize = 232;

    /// Fields that the kernel does not fill read as zero.
    pub(crate) fn of(socket: &OwnedFd) -> Self {
        let mut info = [0; Self::LEN];
        let mut len = Self::LEN as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes to `info`, which has that many, and then
        // the count to `len`.
        unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                info.as_mut_ptr().cast(),
                &raw mut len,
            );
        }
        Self {
            fields: info,
            len: len as usize,
        }
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|i| self.fields[at + i])
    }

    /// How many segments have come in, keepalive probes and bare acknowledgements included.
    pub(crate) fn segments_in(&self) -> u32 {
        u32::from_ne_bytes(self.field(Self::SEGS_IN))
    }

    /// The bytes a second that were lately acknowledged.
    pub(crate) fn delivery_rate(&self) -> u64 {
        u64::from_ne_bytes(self.field(Self::DELIVERY_RATE))
    }

    /// The longest packet that the kernel takes the path to carry.
    pub(crate) fn path_mtu(&self) -> u32 {
        u32::from_ne_bytes(self.field(Self::PMTU))
    }

    pub(crate) fn sample(&self, socket: &OwnedFd) -> Sample {
        let number = |at| u32::from_ne_bytes(self.field(at));
        // Older kernels do not tell, and then only retransmissions show that it is open.
        let window = (self.len == Self::LEN).then(|| number(Self::SND_WND));
        let is_probing = self.fields[Self::PROBES] > 0 && number(Self::UNACKED) == 0;
        Sample {
            unacknowledged: unacknowledged(socket),
            acknowledged: u64::from_ne_bytes(self.field(Self::BYTES_ACKED)),
            retransmits: self.fields[Self::RETRANSMITS],
            is_refused_locally: is_probing && window >= Some(number(Self::SND_MSS)),
            window_is_shut: window == Some(0),
            segments_in: self.segments_in(),
        }
    }
}
