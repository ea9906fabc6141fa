//! Opens rank 0's port, once the host has the name or the address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::Rendezvous;
use super::call::look_up;
use crate::bootstrap::startup_timer::StartupTimer;
use crate::bootstrap::{BootstrapError, Result};
use crate::help::{Help, printable};
use crate::transport::connect::{
    ConnectError, ConnectErrorKind, HostPort, SocketSizes, lacks_loopback, listen_at,
};

const PAUSE: Duration = Duration::from_millis(200);

impl Rendezvous {
    pub(super) fn listen(&self, root: &HostPort, timer: &mut StartupTimer) -> Result<OwnedFd> {
        let place = self.listen.as_ref().unwrap_or(root);
        loop {
            let (cause, may_pass) = match look_up(place, timer.left()) {
                Ok(resolved) => match self.bind(place, &resolved) {
                    Ok(listener) => return Ok(listener),
                    Err(cause) => {
                        let is_unassigned = cause.kind() == io::ErrorKind::AddrNotAvailable;
                        (cause, is_unassigned)
                    }
                },
                Err(cause) => (cause, true),
            };
            if !may_pass || timer.left() <= PAUSE {
                return Err(self.explain_closed_port(place, cause));
            }
            timer.warn_if_long(|| {
                format!(
                    "{} to become an address of this host ({cause}); behind port mapping, set \
                     BTL_BOOTSTRAP_LISTEN=0.0.0.0:PORT",
                    printable(place)
                )
            });
            std::thread::sleep(PAUSE);
        }
    }

    /// Other hosts may know a name by another address than this one does, or will later: one of
    /// another family, or a real one where this host has a loopback one. So once the name is this
    /// host's, it stands for every interface.
    fn bind(&self, place: &HostPort, resolved: &[SocketAddr]) -> io::Result<OwnedFd> {
        let host = place.host().to_ascii_lowercase();
        let is_name = place.literal().is_none() && !host.contains('%');
        let means_loopback = host.contains("localhost") || host.starts_with("127.");
        if !is_name || means_loopback || self.listen.is_some() {
            return bind_first(resolved.iter().copied());
        }
        let any_port = |mut address: SocketAddr| {
            address.set_port(0);
            address
        };
        if !resolved.iter().any(|it| it.ip().is_loopback()) {
            bind_first(resolved.iter().copied().map(any_port))?;
        }
        let all: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        bind_first(all.map(|ip| SocketAddr::new(ip, place.port())))
    }

    /// What holds the port may be another rank 0 of this very job.
    fn explain_closed_port(&self, place: &HostPort, cause: io::Error) -> BootstrapError {
        let brief = self.timeout.min(Duration::from_secs(2));
        if cause.kind() == io::ErrorKind::AddrInUse
            && let Err(duplicate @ BootstrapError::DuplicateRank { .. }) =
                self.call(place, &mut StartupTimer::new(0, brief, Help::tracing()))
        {
            return duplicate;
        }
        BootstrapError::Listen {
            root: printable(place),
            cause: Arc::new(cause),
        }
    }
}

fn bind_first(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<OwnedFd> {
    let bind = |address: SocketAddr| match lacks_loopback(address.ip()) {
        true => Err(io::Error::other(ConnectError(ConnectErrorKind::NoLoopback))),
        // The kernel cuts the backlog down to its own limit.
        false => Ok(listen_at(address, i32::MAX, SocketSizes::CONTROL)?),
    };
    let none = Err(io::ErrorKind::AddrNotAvailable.into());
    addresses
        .into_iter()
        .fold(none, |bound, address| match bound {
            // Another rank 0 must not be passed over for the name's next address.
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind(address),
            bound => bound,
        })
}
