//! Reads the kernel's routing tables over netlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::verbs::{IpNet, IpRoute};

/// The kernel puts no more than this into one datagram of a dump.
const DATAGRAM: usize = 32 << 10;

/// Every next hop of every unicast route, with the index of its interface.
pub(super) fn dump() -> io::Result<Vec<(u32, IpRoute)>> {
    // Protocol 0 is NETLINK_ROUTE.
    let (family, flags) = (net::AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::RAW, flags, None)?;
    let request = request();
    retry_on_intr(|| net::send(&socket, &request, SendFlags::empty()))?;
    let (mut buffer, mut routes) = (vec![0; DATAGRAM], Vec::new());
    loop {
        let (len, _) = retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..len];
        while let Some(&[a, b, c, d, low, high]) = rest.first_chunk() {
            let len = u32::from_ne_bytes([a, b, c, d]) as usize;
            let message = rest.get(..len).filter(|_| len > 0);
            let message = message.ok_or(io::ErrorKind::InvalidData)?;
            match u16::from_ne_bytes([low, high]).into() {
                libc::NLMSG_DONE => return Ok(routes),
                libc::NLMSG_ERROR => return Err(io::ErrorKind::Unsupported.into()),
                _ => routes.extend(next_hops(message).unwrap_or_default()),
            }
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn request() -> Vec<u8> {
    let mut message = NetlinkMessage::from(RouteNetlinkMessage::GetRoute(RouteMessage::default()));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// `None` for anything but a unicast IP route.
fn next_hops(message: &[u8]) -> Option<Vec<(u32, IpRoute)>> {
    let NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route)) =
        NetlinkMessage::deserialize(message).ok()?.payload
    else {
        return None;
    };
    let mut destination: IpAddr = match (route.header.kind, route.header.address_family) {
        (RouteType::Unicast, AddressFamily::Inet) => Ipv4Addr::UNSPECIFIED.into(),
        (RouteType::Unicast, AddressFamily::Inet6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let (mut source, mut hops) = (None, Vec::new());
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(interface) => hops.push((*interface, gateway(&route.attributes))),
            RouteAttribute::MultiPath(paths) => hops.extend(
                (paths.iter()).map(|path| (path.interface_index, gateway(&path.attributes))),
            ),
            _ => {}
        }
    }
    let destination = IpNet::new(destination, route.header.destination_prefix_length).ok()?;
    let through = |gateway| IpRoute {
        destination,
        gateway,
        source,
    };
    let hops = hops.into_iter();
    Some(hops.map(|(index, via)| (index, through(via))).collect())
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet(ip)) => Some((*ip).into()),
        RouteAttribute::Via(RouteVia::Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::route::RouteNextHop;

    use super::*;

    #[test]
    fn the_kernel_answers() {
        dump().unwrap();
    }

    #[test]
    fn a_multipath_route_counts_for_each_of_its_interfaces() {
        let hop = |index: u8| {
            let mut hop = RouteNextHop::default();
            let gateway = RouteAddress::Inet([10, index, 0, 0].into());
            (hop.interface_index, hop.attributes) =
                (index.into(), vec![RouteAttribute::Gateway(gateway)]);
            hop
        };
        let read = |kind| {
            let mut route = RouteMessage::default();
            (route.header.address_family, route.header.kind) = (AddressFamily::Inet, kind);
            route.attributes = vec![RouteAttribute::MultiPath(vec![hop(2), hop(3)])];
            let mut message = NetlinkMessage::from(RouteNetlinkMessage::NewRoute(route));
            message.finalize();
            let mut bytes = vec![0; message.buffer_len()];
            message.serialize(&mut bytes);
            next_hops(&bytes)
        };
        let expected = [2, 3].map(|index: u8| {
            let route = IpRoute {
                destination: "0.0.0.0/0".parse().unwrap(),
                gateway: Some([10, index, 0, 0].into()),
                source: None,
            };
            (index.into(), route)
        });
        assert_eq!(read(RouteType::Unicast), Some(expected.to_vec()));
        assert_eq!(read(RouteType::BlackHole), None);
    }
}
