//! Opens rank 0's port, once the host has the name or the address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::Rendezvous;
use super::call::look_up;
use crate::bootstrap::patience::Patience;
use crate::bootstrap::{BootstrapError, Result};
use crate::help::{Help, printable};
use crate::transport::connect::{ConnectError, HostPort, SocketSizes, lacks_loopback, listen_at};

const PAUSE: Duration = Duration::from_millis(200);

impl Rendezvous {
    pub(super) fn listen(&self, root: &HostPort, patience: &mut Patience) -> Result<OwnedFd> {
        let place = self.listen.as_ref().unwrap_or(root);
        loop {
            let (cause, may_pass) = match look_up(place, patience.left()) {
                Ok(resolved) => match bind_first(&listening_addresses(place, &resolved)) {
                    Ok(listener) => return Ok(listener),
                    Err(cause) => {
                        let is_unassigned = cause.kind() == io::ErrorKind::AddrNotAvailable;
                        (cause, is_unassigned)
                    }
                },
                Err(cause) => (cause, true),
            };
            if !may_pass || patience.left() <= PAUSE {
                return Err(self.explain_closed_port(place, cause));
            }
            patience.mention(|| {
                format!(
                    "{} to become an address of this host ({cause}); behind port mapping, set \
                     BTL_BOOTSTRAP_LISTEN=0.0.0.0:PORT",
                    printable(place)
                )
            });
            std::thread::sleep(PAUSE);
        }
    }

    /// What holds the port may be another rank 0 of this very job.
    fn explain_closed_port(&self, place: &HostPort, cause: io::Error) -> BootstrapError {
        let brief = self.timeout.min(Duration::from_secs(2));
        if cause.kind() == io::ErrorKind::AddrInUse
            && let Err(duplicate @ BootstrapError::DuplicateRank { .. }) =
                self.call(place, &mut Patience::new(0, brief, Help::tracing()))
        {
            return duplicate;
        }
        BootstrapError::Listen {
            root: printable(place),
            cause: Arc::new(cause),
        }
    }
}

fn bind_first(addresses: &[SocketAddr]) -> io::Result<OwnedFd> {
    let bind = |&address: &SocketAddr| match lacks_loopback(address.ip()) {
        true => Err(io::Error::other(ConnectError::NoLoopback)),
        // The kernel cuts the backlog down to its own limit.
        false => Ok(listen_at(address, i32::MAX, SocketSizes::CONTROL)?),
    };
    let none = Err(io::ErrorKind::AddrNotAvailable.into());
    (addresses.iter()).fold(none, |bound, address| match bound {
        // Another rank 0 must not be passed over for the name's next address.
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind(address),
        bound => bound,
    })
}

/// Many hosts map their own name to a loopback address, while all other hosts know it as a real
/// one. Listening there would shut those hosts out, so such a name stands for every interface.
pub(super) fn listening_addresses(place: &HostPort, resolved: &[SocketAddr]) -> Vec<SocketAddr> {
    let host = place.host().to_ascii_lowercase();
    let means_loopback =
        place.literal().is_some() || host.contains("localhost") || host.starts_with("127.");
    let widen = |address: &SocketAddr| match address.ip() {
        ip if means_loopback || !ip.is_loopback() => *address,
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, address.port()).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, address.port()).into(),
    };
    resolved.iter().map(widen).collect()
}
