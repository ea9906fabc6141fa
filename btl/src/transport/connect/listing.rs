//! Where a listener is, as its peers learn it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use bytes::{Buf, BufMut};

use super::{ConnectError, Interfaces};

/// The first byte of a listing gives both its kind and its version.
const UNIX: u8 = 1;
const TCP: u8 = 2;

/// The random part of an abstract socket's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct UnixName(pub(super) [u8; 16]);

impl fmt::Display for UnixName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "btl-{}", hex::encode(self.0))
    }
}

/// One place to call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Unix(UnixName),
    Tcp(SocketAddr),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(name) => write!(f, "@{name}"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// Where this node listens.
#[derive(Debug)]
pub(super) enum Listing {
    Unix(UnixName),
    Tcp { port: u16, interfaces: Interfaces },
}

impl Listing {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![self.format()];
        match self {
            Self::Unix(name) => out.put_slice(&name.0),
            Self::Tcp { port, interfaces } => {
                out.put_u16_le(*port);
                out.put_u8(interfaces.offered().len() as u8);
                for interface in interfaces.offered() {
                    out.put_slice(&match interface.address() {
                        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                        IpAddr::V6(address) => address.octets(),
                    });
                }
            }
        }
        out
    }

    /// The places at which to call a peer whose listing is `encoded`, best first.
    pub(super) fn targets(
        &self,
        encoded: &[u8],
        same_network: bool,
    ) -> Result<Box<[Target]>, ConnectError> {
        let mut from = encoded;
        let (found, expected) = (from.try_get_u8()?, self.format());
        if found != expected {
            return Err(ConnectError::Format { found, expected });
        }
        let Self::Tcp { interfaces, .. } = self else {
            let name = UnixName(from.try_get_u128_le()?.to_le_bytes());
            if !same_network {
                return Err(ConnectError::OtherNetwork);
            }
            return Ok([Target::Unix(name)].into());
        };
        let port = from.try_get_u16_le()?;
        let listed = (0..usize::from(from.try_get_u8()?).min(Interfaces::MAX))
            .map(|_| Ok(IpAddr::from(from.try_get_u128()?.to_be_bytes()).to_canonical()))
            .collect::<Result<Vec<_>, ConnectError>>()?;
        let candidates = interfaces.candidates(&listed, same_network);
        if candidates.is_empty() {
            let listed = super::error::list(listed);
            return Err(ConnectError::NoRoute { listed });
        }
        let target = |address| Target::Tcp(SocketAddr::new(address, port));
        Ok(candidates.into_iter().map(target).collect())
    }

    fn format(&self) -> u8 {
        match self {
            Self::Unix(_) => UNIX,
            Self::Tcp { .. } => TCP,
        }
    }
}
