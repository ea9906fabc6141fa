//! Which of a peer's addresses to call, and in what order.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::Interfaces;
use super::interfaces::LOOPBACK;
use super::offer::{Offer, Preference, is_link_local};

/// Any of a peer's link-local addresses may be on any link, so the guesses need a bound.
const MOST_LINK_LOCAL: usize = 16;

impl Interfaces {
    /// Where a peer in this network namespace listens. `port` is its own.
    pub(super) fn local_candidates(&self, offers: &[Offer], port: u16) -> Vec<SocketAddr> {
        let is_named = |offer: &&Offer| {
            let ip = offer.address.ip();
            self.included
                && offer.preference != Preference::Advertised
                && !is_link_local(ip)
                && self.chosen.iter().any(|it| it.address() == ip)
        };
        match Vec::from_iter(offers.iter().filter(is_named).map(|it| it.address)) {
            named if named.is_empty() => vec![SocketAddr::new(LOOPBACK, port)],
            named => named,
        }
    }

    /// Whether the offers could all be those of this network namespace. Link-local addresses come
    /// and go with containers, and count only if the peer relies on them.
    pub(super) fn has_all(&self, offers: &[Offer]) -> bool {
        let is_minor =
            |it: &Offer| is_link_local(it.address.ip()) && it.preference > Preference::Likely;
        let has_others = !offers.iter().all(is_minor);
        offers.iter().all(|it| {
            (it.preference != Preference::Advertised && self.is_own(it.address.ip()))
                || (has_others && is_minor(it))
        })
    }

    /// Those of the offers that may lead to a peer in another network namespace.
    pub(super) fn remote_candidates(&self, offers: &[Offer]) -> Vec<SocketAddr> {
        let mut ranked = Vec::new();
        for &Offer {
            address,
            preference,
        } in offers
        {
            let (ip, near) = (address.ip(), self.facing(address));
            let is_barred = near.is_none()
                && !ip.is_loopback()
                && self.passed_over.iter().any(|it| it.subnet.contains(&ip));
            // An address that this host has too, such as a container bridge's, leads back here.
            let leads_back = self.is_own(ip) || ip.is_loopback() || ip.is_unspecified();
            let rank = match (preference, near) {
                _ if is_barred || is_link_local(ip) => continue,
                (Preference::Advertised, _) => 0,
                _ if leads_back => continue,
                (_, Some(near)) if !near.doubtful => 1,
                (Preference::Likely, _) => 2,
                (_, None) => 3,
                (_, Some(_)) => 4,
            };
            ranked.push((rank, address));
        }
        let link_local = self.link_local_candidates(offers).into_iter();
        ranked.extend(link_local.take(MOST_LINK_LOCAL));
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().map(|(_, address)| address).collect()
    }

    /// Each link-local offer on each of this host's links, unless both have better addresses.
    fn link_local_candidates(&self, offers: &[Offer]) -> Vec<(u8, SocketAddr)> {
        let mut guesses = Vec::new();
        for offer in offers {
            let ip = offer.address.ip();
            let IpAddr::V6(remote) = ip else { continue };
            if !is_link_local(ip) || self.is_own(ip) {
                continue;
            }
            for link in self.chosen.iter().filter(|it| it.is_link_local()) {
                let (best, worst) = (
                    link.preference.min(offer.preference),
                    link.preference.max(offer.preference),
                );
                if best != Preference::Spare {
                    let address = SocketAddrV6::new(remote, offer.address.port(), 0, link.index);
                    guesses.push((best, worst, address));
                }
            }
        }
        guesses.sort_by_key(|&(best, worst, _)| (best, worst));
        let rank = |worst| if worst <= Preference::Likely { 2 } else { 5 };
        (guesses.into_iter())
            .map(|(_, worst, address)| (rank(worst), address.into()))
            .collect()
    }
}
