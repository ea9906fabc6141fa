//! The wire form of a node's port addresses, and its bounds.
//!
//! ```text
//! ports: count, port...
//! port:  MTU, global route, LID (2), Mbit/s (4), IPoIB keys, count, pkey (2)..., count, GID...
//! GID:   protocols | IPV4, address (4 or 16), prefix length, count, route...
//! route: on link, prefix length, the bytes of the destination that the prefix covers
//! ```
//!
//! Fields are one byte unless marked. A count of 0 keys means those of the port before.

use std::net::IpAddr;

use bytes::{Buf, TryGetError};

use super::address::{GidAddress, PortAddress, Protocols};
use super::routes::{Route, Routes};
use crate::verbs::{Gid, IpNet, Lid, Mtu, Pkey};

/// The most ports of one node.
pub(super) const MAX_PORTS: u8 = 16;
/// The most bytes for all of them. The rest of a node's address is for the control socket and the
/// other transports.
pub(super) const MAX_LEN: usize = btl::Address::MAX_LEN / 2;

const IPV4: u8 = 0x80;

/// The most of each thing that a port offers.
#[derive(Clone, Copy)]
struct Quota {
    gids: u8,
    /// For each GID.
    routes: u8,
    pkeys: u8,
}

const fn quota(gids: u8, routes: u8, pkeys: u8) -> Quota {
    Quota {
        gids,
        routes,
        pkeys,
    }
}

/// Routes shrink first, since that loses no destination. The last quota is small enough for any
/// ports.
const QUOTAS: [Quota; 8] = [
    quota(64, 16, 128),
    quota(64, 4, 128),
    quota(64, 1, 128),
    quota(32, 1, 64),
    quota(16, 1, 32),
    quota(8, 1, 16),
    quota(4, 1, 8),
    quota(2, 1, 8),
];
const MOST: Quota = QUOTAS[0];

/// A peer's port address could not be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAddress {
    /// It ends early.
    #[error("a port address is truncated")]
    Truncated(#[from] TryGetError),
    /// A field has a value that no port has.
    #[error("a port address has an impossible {0}")]
    Impossible(&'static str),
}

/// Cuts the ports down until their wire form is within its bounds.
pub(super) fn fit(ports: &mut [PortAddress]) {
    for quota in QUOTAS {
        for port in &mut *ports {
            port.gids.truncate(quota.gids.into());
            port.pkeys.truncate(quota.pkeys.into());
            port.ipoib_pkeys = port.ipoib_pkeys.min(quota.pkeys);
            (port.gids.iter_mut()).for_each(|gid| gid.routes.summarise(quota.routes.into()));
        }
        let mut bytes = Vec::new();
        write_ports(ports, &mut bytes);
        if bytes.len() <= MAX_LEN {
            return;
        }
    }
}

/// Appends the wire form of the ports that were selected.
pub fn write_ports(ports: &[PortAddress], out: &mut Vec<u8>) {
    out.push(ports.len() as u8);
    let mut previous: &[Pkey] = &[];
    for port in ports {
        out.extend([port.mtu.code(), port.needs_global_route.into()]);
        out.extend(port.lid.0.to_le_bytes());
        out.extend(port.megabits.to_le_bytes());
        let pkeys: &[Pkey] = match port.pkeys == previous {
            true => &[],
            false => &port.pkeys,
        };
        previous = &port.pkeys;
        out.extend([port.ipoib_pkeys, pkeys.len() as u8]);
        out.extend(pkeys.iter().flat_map(|key| key.0.to_le_bytes()));
        out.push(port.gids.len() as u8);
        port.gids.iter().for_each(|gid| write_gid(gid, out));
    }
}

fn write_gid(address: &GidAddress, out: &mut Vec<u8>) {
    let (ip, routes) = (address.gid.ip(), &address.routes);
    out.push(address.protocols.0 | if ip.is_ipv4() { IPV4 } else { 0 });
    write_prefix(ip.into(), out);
    out.extend([routes.prefix_len, routes.others.len() as u8]);
    for route in &routes.others {
        out.extend([route.on_link.into(), route.destination.prefix_len()]);
        write_prefix(route.destination, out);
    }
}

fn write_prefix(prefix: IpNet, out: &mut Vec<u8>) {
    let len = prefix.prefix_len().div_ceil(8).into();
    match prefix.addr() {
        IpAddr::V4(ip) => out.extend(&ip.octets()[..len]),
        IpAddr::V6(ip) => out.extend(&ip.octets()[..len]),
    }
}

/// Reads what [`write_ports`] wrote. Each count is checked before anything is allocated for it.
pub fn read_ports(from: &mut &[u8]) -> Result<Vec<PortAddress>, BadAddress> {
    let (before, mut ports) = (from.len(), Vec::<PortAddress>::new());
    for _ in 0..count(from, 1, MAX_PORTS, "number of ports")? {
        let previous = ports.last().map(|port| &port.pkeys[..]);
        ports.push(read_port(from, previous)?);
        if before - from.len() > MAX_LEN {
            return Err(BadAddress::Impossible("length"));
        }
    }
    Ok(ports)
}

fn read_port(from: &mut &[u8], previous: Option<&[Pkey]>) -> Result<PortAddress, BadAddress> {
    use BadAddress::Impossible;
    let mtu = Mtu::from_code(from.try_get_u8()?).ok_or(Impossible("MTU"))?;
    let (needs_global_route, lid) = (from.try_get_u8()? != 0, Lid(from.try_get_u16_le()?));
    let (megabits, ipoib_pkeys) = (from.try_get_u32_le()?, from.try_get_u8()?);
    let least = previous.is_none().into();
    let pkeys = match count(from, least, MOST.pkeys, "number of partitions")? {
        0 => previous.unwrap_or_default().to_vec(),
        len => ((0..len).map(|_| from.try_get_u16_le().map(Pkey))).collect::<Result<_, _>>()?,
    };
    let gids = (0..count(from, 1, MOST.gids, "number of GIDs")?).map(|_| read_gid(from));
    Ok(PortAddress {
        gids: gids.collect::<Result<_, _>>()?,
        lid,
        pkeys,
        ipoib_pkeys,
        mtu,
        needs_global_route,
        megabits,
    })
}

fn read_gid(from: &mut &[u8]) -> Result<GidAddress, BadAddress> {
    let flags = from.try_get_u8()?;
    let (protocols, bits) = (flags & !IPV4, if flags & IPV4 != 0 { 32 } else { 128 });
    // InfiniBand alone, or either or both versions of RoCE.
    if !matches!(protocols, 0b001 | 0b010 | 0b100 | 0b110) {
        return Err(BadAddress::Impossible("GID type"));
    }
    let gid = Gid::from(read_prefix(from, bits, bits)?.addr());
    let prefix_len = count(from, 0, bits, "prefix length")?;
    let others = (0..count(from, 0, MOST.routes, "number of routes")?).map(|_| {
        let (on_link, len) = (
            from.try_get_u8()? != 0,
            count(from, 0, bits, "prefix length")?,
        );
        Ok(Route {
            destination: read_prefix(from, len, bits)?,
            on_link,
        })
    });
    let others = others.collect::<Result<_, BadAddress>>()?;
    Ok(GidAddress {
        gid,
        protocols: Protocols(protocols),
        routes: Routes { prefix_len, others },
    })
}

/// Reads the first `len` bits of an address that has `bits`.
fn read_prefix(from: &mut &[u8], len: u8, bits: u8) -> Result<IpNet, BadAddress> {
    let mut octets = [0; 16];
    from.try_copy_to_slice(&mut octets[..len.div_ceil(8).into()])?;
    let ip = match (bits, octets) {
        (32, [a, b, c, d, ..]) => IpAddr::from([a, b, c, d]),
        _ => IpAddr::from(octets),
    };
    IpNet::new(ip, len).map_err(|_| BadAddress::Impossible("prefix length"))
}

fn count(from: &mut &[u8], least: u8, most: u8, what: &'static str) -> Result<u8, BadAddress> {
    let value = Some(from.try_get_u8()?).filter(|value| (least..=most).contains(value));
    value.ok_or(BadAddress::Impossible(what))
}
