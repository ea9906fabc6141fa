//! Where a listener is, as its peers learn it.

use std::fmt;
use std::net::SocketAddr;

use bytes::{Buf, BufMut};

use super::advertise::MOST_ADVERTISED;
use super::offer::{Offer, Preference};
use super::{ConnectError, ConnectErrorKind, Interfaces, error};
use crate::transport::Identity;

/// The first byte of a listing gives both its kind and its version.
const UNIX: u8 = 1;
const TCP: u8 = 3;

/// The most bytes of offers that are read.
const LONGEST_OFFERS: usize = Interfaces::ROOM + MOST_ADVERTISED * (1 + 16 + 2);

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

/// How near a peer seems to be. It is a guess, since hosts that were resumed from one snapshot
/// share a boot id and the numbers of their namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Locality {
    /// In this network namespace, where a refusal means that it has closed.
    Network,
    /// On this host, where its process id may show that it has ended.
    Host,
    Elsewhere,
}

/// Where to call a peer.
#[derive(Debug)]
pub(super) struct Plan {
    /// Best first.
    pub(super) targets: Box<[Target]>,
    pub(super) locality: Locality,
    /// Whether it advertises addresses.
    pub(super) is_mapped: bool,
}

/// Where this node listens.
#[derive(Debug)]
pub(super) enum Listing {
    Unix(UnixName),
    Tcp {
        port: u16,
        interfaces: Interfaces,
        advertised: Vec<Offer>,
    },
}

impl Listing {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![self.format()];
        match self {
            Self::Unix(name) => out.put_slice(&name.0),
            Self::Tcp {
                port,
                interfaces,
                advertised,
            } => {
                let own = interfaces.offered().iter().map(|it| Offer {
                    address: SocketAddr::new(it.address(), *port),
                    preference: it.preference,
                });
                out.put_u16_le(*port);
                out.put_u8((advertised.len() + own.len()) as u8);
                (advertised.iter().copied().chain(own)).for_each(|it| it.write(&mut out));
            }
        }
        out
    }

    /// Where `own` calls `peer`, given that one's encoded listing.
    pub(super) fn plan(
        &self,
        mut from: &[u8],
        own: &Identity,
        peer: &Identity,
    ) -> Result<Plan, ConnectError> {
        let (found, expected) = (from.try_get_u8()?, self.format());
        if found != expected {
            return Err(ConnectError(ConnectErrorKind::Format { found, expected }));
        }
        let same_network = own.same_network(peer);
        let Self::Tcp { interfaces, .. } = self else {
            let name = UnixName(from.try_get_u128_le()?.to_le_bytes());
            let plan = || Plan {
                targets: [Target::Unix(name)].into(),
                locality: Locality::Network,
                is_mapped: false,
            };
            return same_network
                .then(plan)
                .ok_or(ConnectError(ConnectErrorKind::OtherNetwork));
        };
        let (port, count) = (from.try_get_u16_le()?, from.try_get_u8()?);
        from = from.get(..LONGEST_OFFERS).unwrap_or(from);
        let offers = (0..count).map(|_| Offer::read(&mut from, port));
        let offers = offers.collect::<Result<Vec<_>, _>>()?;

        let is_mapped = offers
            .iter()
            .any(|it| it.preference == Preference::Advertised);
        let locality = match same_network {
            true if interfaces.has_all(&offers) => Locality::Network,
            false if own.same_host(peer) && own.host() == peer.host() && !is_mapped => {
                Locality::Host
            }
            _ => Locality::Elsewhere,
        };
        let mut candidates = Vec::new();
        if same_network {
            candidates = interfaces.local_candidates(&offers, port);
        }
        if locality != Locality::Network {
            candidates.extend(interfaces.remote_candidates(&offers));
        }
        if candidates.is_empty() {
            let listed = offers
                .iter()
                .filter(|it| it.preference != Preference::Spare);
            let listed = error::list(listed.map(|it| it.address.ip()));
            return Err(ConnectError(ConnectErrorKind::NoRoute { listed }));
        }
        let targets = candidates.into_iter().map(Target::Tcp).collect();
        Ok(Plan {
            targets,
            locality,
            is_mapped,
        })
    }

    fn format(&self) -> u8 {
        match self {
            Self::Unix(_) => UNIX,
            Self::Tcp { .. } => TCP,
        }
    }
}
