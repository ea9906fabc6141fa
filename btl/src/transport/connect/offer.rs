//! One address that a listener offers to its peers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut, TryGetError};

/// How likely an address is to lead to its host, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Merit {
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
    pub(super) merit: Merit,
}

/// An offer's first byte holds this flag and its merit.
const IPV6: u8 = 0x80;

impl Offer {
    /// For one that is not advertised.
    pub(super) fn encoded_len(address: IpAddr) -> usize {
        if address.is_ipv4() { 1 + 4 } else { 1 + 16 }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match self.address.ip() {
            IpAddr::V4(ip) => {
                out.put_u8(self.merit as u8);
                out.put_u32(ip.into());
            }
            IpAddr::V6(ip) => {
                out.put_u8(self.merit as u8 | IPV6);
                out.put_u128(ip.into());
            }
        }
        if self.merit == Merit::Advertised {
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
        let (merit, port) = match first & !IPV6 {
            0 => (Merit::Advertised, from.try_get_u16_le()?),
            1 => (Merit::Likely, port),
            2 => (Merit::Plain, port),
            _ => (Merit::Spare, port),
        };
        let address = SocketAddr::new(ip, port);
        Ok(Self { address, merit })
    }
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
