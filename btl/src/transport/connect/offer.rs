//! One address that a listener offers to its peers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut, TryGetError};

/// How likely an address is to lead to its host, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Preference {
    /// From `btl.advertise`. It has a port of its own.
    Advertised,
    /// It has carried the rendezvous, or is that of a default route.
    Likely,
    Plain,
    /// The link-local address of a bridge, or of an interface that has another.
    Spare,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) address: SocketAddr,
    pub(super) preference: Preference,
}

/// An offer's first byte holds this flag and its preference.
const IPV6: u8 = 0x80;

impl Offer {
    /// For one that is not advertised.
    pub(super) fn encoded_len(address: IpAddr) -> usize {
        if address.is_ipv4() { 1 + 4 } else { 1 + 16 }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match self.address.ip() {
            IpAddr::V4(ip) => {
                out.put_u8(self.preference as u8);
                out.put_u32(ip.into());
            }
            IpAddr::V6(ip) => {
                out.put_u8(self.preference as u8 | IPV6);
                out.put_u128(ip.into());
            }
        }
        if self.preference == Preference::Advertised {
            out.put_u16_le(self.address.port());
        }
    }

    /// `port` is the listener's own.
    pub(super) fn read(from: &mut &[u8], port: u16) -> Result<Self, TryGetError> {
        let first = from.try_get_u8()?;
        let ip: IpAddr = match first & IPV6 {
            0 => Ipv4Addr::from(from.try_get_u32()?).into(),
            _ => Ipv6Addr::from(from.try_get_u128()?).to_canonical(),
        };
        let (preference, port) = match first & !IPV6 {
            0 => (Preference::Advertised, from.try_get_u16_le()?),
            1 => (Preference::Likely, port),
            2 => (Preference::Plain, port),
            _ => (Preference::Spare, port),
        };
        let address = SocketAddr::new(ip, port);
        Ok(Self {
            address,
            preference,
        })
    }
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
