//! Whether the descriptor that `PMI_FD` names is the launcher's.
//!
//! The variable may be stale. `mpirun` inside `srun` closes the descriptor and passes the variable
//! on, and the number may since have become one of the program's own sockets.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock};

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketType, sockopt};

use super::{BootstrapError, Result};
use crate::transport::connect::peer_pid;

/// A copy of the launcher's socket. The inherited one stays open, since nothing here owns it.
static CLAIMED: OnceLock<Arc<OwnedFd>> = OnceLock::new();

pub(super) fn is_launchers(number: usize) -> bool {
    CLAIMED.get().is_some() || inherited(number).is_ok()
}

/// Takes the socket over, and keeps it from the programs that this one starts.
pub(super) fn claim(number: usize) -> Result<Arc<OwnedFd>> {
    if let Some(socket) = CLAIMED.get() {
        return Ok(Arc::clone(socket));
    }
    let socket = inherited(number).map_err(|why| {
        let problem = format!(
            "is {number}, which {why}, and so is not the launcher's socket; a wrapper has closed \
             that, or the variable is stale and should be unset"
        );
        BootstrapError::setting("PMI_FD", problem)
    })?;
    let copy = (socket.try_clone_to_owned())
        .and_then(|copy| Ok(fcntl_setfd(socket, FdFlags::CLOEXEC).map(|()| copy)?))
        .map_err(BootstrapError::system("take over the launcher's socket"))?;
    Ok(Arc::clone(CLAIMED.get_or_init(|| Arc::new(copy))))
}

/// Launchers hand down one end of a socket pair that they have made.
fn inherited(number: usize) -> Result<BorrowedFd<'static>, &'static str> {
    let number = RawFd::try_from(number).map_err(|_| "is not open")?;
    // SAFETY: the number is not negative. It is only asked about until it has proved to be the
    // launcher's, which stays open for the life of the process.
    let socket = unsafe { BorrowedFd::borrow_raw(number) };
    let flags = fcntl_getfd(socket).map_err(|_| "is not open")?;
    let is_unnamed = |address: Option<SocketAddrAny>| {
        let only_family = (AddressFamily::UNIX, size_of::<libc::sa_family_t>());
        address.is_some_and(|it| (it.address_family(), it.addr_len() as usize) == only_family)
    };
    if sockopt::socket_type(socket) != Ok(SocketType::STREAM)
        || !is_unnamed(net::getsockname(socket).ok())
        || !is_unnamed(net::getpeername(socket).ok().flatten())
    {
        Err("is no end of a socket pair")
    } else if flags.contains(FdFlags::CLOEXEC)
        || peer_pid(socket).is_ok_and(|maker| maker as u32 == std::process::id())
    {
        Err("this process has opened itself")
    } else {
        Ok(socket)
    }
}
