//! `btl.advertise`: where peers call a node that is behind NAT or port mapping.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::offer::{Offer, Preference};
use super::{ConnectError, ConnectErrorKind};
use crate::help::printable;

pub(super) const MOST_ADVERTISED: usize = 4;

/// An outside address, and perhaps the outside port that stands for `btl.listen_port_min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Advertised {
    ip: IpAddr,
    first_port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BadAdvertisement {
    #[error(
        "`{}` is not an address that a peer can call; write 203.0.113.7, 203.0.113.7:31000 or \
         [2001:db8::7]:31000",
        printable(.0)
    )]
    Entry(String),
    #[error("at most {MOST_ADVERTISED} addresses can be advertised")]
    TooMany,
}

pub(super) fn parse(text: &str) -> Result<Vec<Advertised>, BadAdvertisement> {
    let parse_one = |entry: &str| {
        let with_port = entry
            .parse()
            .map(|it: SocketAddr| (it.ip(), Some(it.port())));
        let bare = entry.trim_matches(['[', ']']).parse();
        match with_port.or(bare.map(|ip| (ip, None))) {
            Ok((ip, first_port))
                if !ip.is_unspecified() && !ip.is_multicast() && first_port != Some(0) =>
            {
                Ok(Advertised { ip, first_port })
            }
            _ => Err(BadAdvertisement::Entry(entry.into())),
        }
    };
    let entries = text.split(',').map(str::trim).filter(|it| !it.is_empty());
    match entries.map(parse_one).collect::<Result<Vec<_>, _>>()? {
        all if all.len() > MOST_ADVERTISED => Err(BadAdvertisement::TooMany),
        all => Ok(all),
    }
}

impl Advertised {
    /// The offer of a listener at `port`, in a range that starts at `first`.
    pub(super) fn offer(self, port: u16, first: u16) -> Result<Offer, ConnectError> {
        let port = match self.first_port {
            None => Some(port),
            Some(_) if first == 0 => None,
            Some(outside) => outside.checked_add(port - first),
        };
        let unmapped = || {
            ConnectError(ConnectErrorKind::Unmapped {
                advertised: self.to_string(),
            })
        };
        Ok(Offer {
            address: SocketAddr::new(self.ip, port.ok_or_else(unmapped)?),
            preference: Preference::Advertised,
        })
    }
}

impl fmt::Display for Advertised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first_port {
            Some(port) => SocketAddr::new(self.ip, port).fmt(f),
            None => self.ip.fmt(f),
        }
    }
}
