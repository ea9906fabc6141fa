//! The simulated rdma_cm.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use libc::{EADDRINUSE, EADDRNOTAVAIL, EINVAL, ENODEV, ETIMEDOUT};

use super::Outage;
use super::State;
use super::state::{Errno, EventQueue, HostId, Key, PortId, held, require};
use crate::verbs::*;

/// How far an rdma_cm identifier has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CmState {
    /// Just created.
    Idle,
    /// Waiting for requests.
    Listening,
    /// Its destination is known.
    AddressResolved,
    /// Its route is known.
    RouteResolved,
    /// It has sent a request.
    Connecting,
    /// Its request was accepted.
    Responded,
    /// It stands for a request that has not been answered.
    Requested,
    /// It has accepted.
    Accepted,
    /// Connected.
    Established,
    /// Rejected, failed or disconnected.
    Closed,
}

#[derive(Clone)]
struct Id {
    host: HostId,
    channel: Key,
    token: CmToken,
    state: CmState,
    /// The local and the remote port.
    ports: Option<(PortId, PortId)>,
    /// The local and the remote IP address.
    ips: Option<(IpAddr, IpAddr)>,
    /// The address listened on, or connected to.
    address: Option<SocketAddr>,
    /// For a listener, how many more unread requests it takes.
    backlog: u32,
    other: Option<Key>,
    /// The other side's queue pair and first sequence number.
    offered: Option<(QpNumber, Psn)>,
}

#[derive(Default)]
pub(super) struct Cm {
    pub(super) channels: BTreeMap<Key, EventQueue<(Key, CmEventKind<Key>)>>,
    ids: BTreeMap<Key, Id>,
    listeners: BTreeMap<(HostId, u16), Key>,
}

fn psn(key: Key) -> Psn {
    Psn(key.0.wrapping_mul(0x9e37_79b9) >> 8)
}

fn padded(data: &[u8], size: usize) -> Errno<Vec<u8>> {
    require(data.len() <= size, EINVAL)?;
    Ok(data
        .iter()
        .copied()
        .chain(std::iter::repeat(0))
        .take(size)
        .collect())
}

fn rejected(reason: Rejection) -> CmEventKind<Key> {
    CmEventKind::Rejected {
        reason,
        data: vec![0; CM_REJECT_DATA],
    }
}

/// The same event with another kind of identifier in it.
pub(super) fn with_id<A, B>(event: CmEventKind<A>, convert: impl FnOnce(A) -> B) -> CmEventKind<B> {
    use CmEventKind::*;
    match event {
        ConnectRequest { id, data } => ConnectRequest {
            id: convert(id),
            data,
        },
        AddressResolved => AddressResolved,
        AddressError { errno } => AddressError { errno },
        RouteResolved => RouteResolved,
        RouteError { errno } => RouteError { errno },
        ConnectResponse { data } => ConnectResponse { data },
        ConnectError { errno } => ConnectError { errno },
        Unreachable { errno } => Unreachable { errno },
        Rejected { reason, data } => Rejected { reason, data },
        Established => Established,
        Disconnected => Disconnected,
        DeviceRemoval => DeviceRemoval,
        AddressChange => AddressChange,
        TimewaitExit => TimewaitExit,
        Other(code) => Other(code),
    }
}

impl State {
    pub(super) fn cm_create(&mut self, host: HostId, channel: Key, token: CmToken) -> Key {
        let (key, state) = (self.new_key(), CmState::Idle);
        let id = Id {
            host,
            channel,
            token,
            state,
            ports: None,
            ips: None,
            address: None,
            backlog: 0,
            other: None,
            offered: None,
        };
        self.cm.ids.insert(key, id);
        self.live(host).cm_ids += 1;
        key
    }

    pub(super) fn cm_next(&mut self, channel: Key) -> Option<(CmToken, CmEventKind<Key>)> {
        let (key, event) =
            held(&mut self.cm.channels, channel).edit(|events| events.pop_front())?;
        let id = held(&mut self.cm.ids, key);
        id.backlog += u32::from(matches!(event, CmEventKind::ConnectRequest { .. }));
        Some((id.token, event))
    }

    /// The identifier, which must be in this state.
    fn cm_in(&mut self, key: Key, state: CmState) -> Errno<&mut Id> {
        Some(held(&mut self.cm.ids, key))
            .filter(|id| id.state == state)
            .ok_or(EINVAL)
    }

    fn cm_report(&mut self, key: Key, state: CmState, event: CmEventKind<Key>) {
        let id = held(&mut self.cm.ids, key);
        id.state = state;
        held(&mut self.cm.channels, id.channel).edit(|events| events.push_back((key, event)));
    }

    /// The other end, if it is still there and a message would reach it.
    fn cm_other(&self, key: Key) -> Option<Key> {
        let id = &self.cm.ids[&key];
        let (other, (from, to)) = id.other.zip(id.ports)?;
        let open = self.cm.ids.get(&other)?.state != CmState::Closed;
        (open && self.outage(from, to).is_none()).then_some(other)
    }

    fn port_with(&self, ip: IpAddr) -> Option<PortId> {
        self.by_gid.get(&ip.into()).copied()
    }

    pub(super) fn cm_listen(
        &mut self,
        key: Key,
        mut address: SocketAddr,
        backlog: u32,
    ) -> Errno<SocketAddr> {
        let host = self.cm_in(key, CmState::Idle)?.host;
        let local = self
            .port_with(address.ip())
            .is_some_and(|port| self.ports[port.0].host == host);
        require(local || address.ip().is_unspecified(), EADDRNOTAVAIL)?;
        let is_free = |port: &u16| !self.cm.listeners.contains_key(&(host, *port));
        address.set_port(
            match address.port() {
                // From a different start each time, so that a restarted listener gets a new port.
                0 => (32768 + (key.0 % 16384) as u16..=u16::MAX).find(is_free),
                port => Some(port).filter(is_free),
            }
            .ok_or(EADDRINUSE)?,
        );
        self.cm.listeners.insert((host, address.port()), key);
        let id = held(&mut self.cm.ids, key);
        (id.state, id.address) = (CmState::Listening, Some(address));
        id.backlog = if backlog == 0 { 1024 } else { backlog };
        Ok(address)
    }

    pub(super) fn cm_resolve_address(
        &mut self,
        key: Key,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Errno<()> {
        let host = self.cm_in(key, CmState::Idle)?.host;
        let source = source
            .map(|source| source.ip())
            .filter(|ip| !ip.is_unspecified());
        let wanted = source.map(|ip| {
            self.port_with(ip)
                .filter(|port| self.ports[port.0].host == host)
                .ok_or(ENODEV)
        });
        let wanted = wanted.transpose()?;
        let ports = self.port_with(destination.ip()).and_then(|to| {
            let mut candidates = self
                .ports_of(host)
                .map(|port| port.id)
                .filter(|&from| wanted.is_none_or(|port| port == from));
            Some((
                candidates.find(|&from| self.outage(from, to) != Some(Outage::Reported))?,
                to,
            ))
        });
        let local = source.or(ports.map(|(from, _)| self.ports[from.0].ip()));
        let id = held(&mut self.cm.ids, key);
        id.ips = local.map(|local| (local, destination.ip()));
        (id.ports, id.address) = (ports, Some(destination));
        match ports {
            Some(_) => self.cm_report(key, CmState::AddressResolved, CmEventKind::AddressResolved),
            None => self.cm_report(
                key,
                CmState::Closed,
                CmEventKind::AddressError { errno: ETIMEDOUT },
            ),
        }
        Ok(())
    }

    pub(super) fn cm_resolve_route(&mut self, key: Key) -> Errno<()> {
        self.cm_in(key, CmState::AddressResolved)?;
        self.cm_report(key, CmState::RouteResolved, CmEventKind::RouteResolved);
        Ok(())
    }

    pub(super) fn cm_connect(&mut self, key: Key, offer: &CmOffer<'_>) -> Errno<()> {
        let data = padded(offer.data, CM_REQUEST_DATA)?;
        let id = self.cm_in(key, CmState::RouteResolved)?;
        let ((from, to), address) = id.ports.zip(id.address).ok_or(EINVAL)?;
        id.state = CmState::Connecting;
        let ips = id.ips.map(|(local, remote)| (remote, local));
        let listener = self
            .cm
            .listeners
            .get(&(self.ports[to.0].host, address.port()))
            .copied()
            .filter(|listener| {
                self.cm.ids[listener]
                    .address
                    .is_some_and(|bound| bound.ip().is_unspecified() || bound == address)
            });
        match (self.outage(from, to), listener) {
            (Some(Outage::Silent), _) => {}
            (Some(Outage::Reported), _) => {
                self.cm_report(
                    key,
                    CmState::Closed,
                    CmEventKind::Unreachable { errno: ETIMEDOUT },
                );
            }
            (None, None) => self.cm_report(key, CmState::Closed, rejected(Rejection::NoListener)),
            // The kernel drops a request beyond the backlog, so that it may be sent again.
            (None, Some(listener)) if self.cm.ids[&listener].backlog == 0 => {}
            (None, Some(listener)) => {
                let request = self.cm_spawn(listener);
                let id = held(&mut self.cm.ids, request);
                id.ips = ips;
                (id.ports, id.other, id.offered) =
                    (Some((to, from)), Some(key), Some((offer.qp, psn(key))));
                held(&mut self.cm.ids, key).other = Some(request);
                self.cm_report(
                    listener,
                    CmState::Listening,
                    CmEventKind::ConnectRequest { id: request, data },
                );
            }
        }
        Ok(())
    }

    /// Makes the identifier for a request that `listener` is about to report.
    fn cm_spawn(&mut self, listener: Key) -> Key {
        let id = held(&mut self.cm.ids, listener);
        id.backlog = id.backlog.saturating_sub(1);
        let Id {
            host,
            channel,
            token,
            ..
        } = *id;
        let request = self.cm_create(host, channel, token);
        held(&mut self.cm.ids, request).state = CmState::Requested;
        request
    }

    pub(super) fn cm_route(&self, key: Key) -> Errno<CmRoute> {
        let id = &self.cm.ids[&key];
        require(id.state != CmState::Closed, EINVAL)?;
        let ((from, to), (remote, send_psn)) = id.ports.zip(id.offered).ok_or(EINVAL)?;
        let (from, to) = (&self.ports[from.0], &self.ports[to.0]);
        let spoken = |entry: &&GidEntry| to.gids.iter().any(|theirs| theirs.kind == entry.kind);
        let (local, remote_ip) = id.ips.ok_or(EINVAL)?;
        let bound = |it: &&GidEntry| it.kind == GidKind::InfiniBand || it.gid.ip() == local;
        let source = from.gids.iter().filter(bound).rfind(spoken).ok_or(EINVAL)?;
        let global = (source.kind != GidKind::InfiniBand).then(|| GlobalRoute {
            gid: remote_ip.into(),
            source_index: source.index,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
        });
        let mtu = from.profile.mtu.min(to.profile.mtu);
        Ok(CmRoute {
            device: self.devices[from.device.0].profile.name.clone(),
            path: Path {
                port: from.number,
                lid: to.lid(),
                global,
                service_level: 0,
                mtu,
            },
            pkey_index: from.pkey_index_of(local),
            remote,
            recv_psn: psn(key),
            send_psn,
        })
    }

    pub(super) fn cm_accept(&mut self, key: Key, offer: &CmOffer<'_>) -> Errno<()> {
        let data = padded(offer.data, CM_ACCEPT_DATA)?;
        let id = self.cm_in(key, CmState::Requested)?;
        id.state = CmState::Accepted;
        let outage = id.ports.and_then(|(from, to)| self.outage(from, to));
        if let Some(other) = self.cm_other(key) {
            held(&mut self.cm.ids, other).offered = Some((offer.qp, psn(key)));
            self.cm_report(
                other,
                CmState::Responded,
                CmEventKind::ConnectResponse { data },
            );
        } else if outage != Some(Outage::Silent) {
            self.cm_report(
                key,
                CmState::Closed,
                CmEventKind::Unreachable { errno: ETIMEDOUT },
            );
        }
        Ok(())
    }

    pub(super) fn cm_establish(&mut self, key: Key) -> Errno<()> {
        self.cm_in(key, CmState::Responded)?.state = CmState::Established;
        if let Some(other) = self.cm_other(key) {
            self.cm_report(other, CmState::Established, CmEventKind::Established);
        }
        Ok(())
    }

    /// Ends whatever an identifier is doing, and tells the other end as the kernel would.
    fn cm_close(&mut self, key: Key) {
        let id = held(&mut self.cm.ids, key);
        let event = match std::mem::replace(&mut id.state, CmState::Closed) {
            CmState::Listening => {
                let port = id.address.map_or(0, |address| address.port());
                self.cm.listeners.remove(&(id.host, port));
                return;
            }
            CmState::Requested | CmState::Accepted | CmState::Responded => {
                rejected(Rejection::ByPeer)
            }
            CmState::Established => CmEventKind::Disconnected,
            // On soft-RoCE the other end never hears that a request was withdrawn.
            _ => return,
        };
        if let Some(other) = self.cm_other(key) {
            self.cm_report(other, CmState::Closed, event);
        }
    }

    pub(super) fn cm_destroy(&mut self, key: Key) {
        self.cm_close(key);
        let Some(id) = self.cm.ids.remove(&key) else {
            return;
        };
        self.live(id.host).cm_ids -= 1;
        let mut unread_requests = Vec::new();
        held(&mut self.cm.channels, id.channel).edit(|events| {
            events.retain(|(owner, event)| {
                match event {
                    CmEventKind::ConnectRequest { id, .. } if *owner == key => {
                        unread_requests.push(*id)
                    }
                    _ => {}
                }
                *owner != key
            });
        });
        for request in unread_requests {
            self.cm_destroy(request);
        }
    }

    fn cm_keys_of(&self, host: HostId) -> Vec<Key> {
        self.cm
            .ids
            .iter()
            .filter(|(_, id)| id.host == host)
            .map(|(key, _)| *key)
            .collect()
    }

    pub(super) fn cm_close_all(&mut self, host: HostId) {
        for key in self.cm_keys_of(host) {
            self.cm_close(key);
        }
    }

    pub(super) fn cm_ids_of(&self, host: HostId) -> Vec<(CmToken, CmState)> {
        let ids = self.cm.ids.values().filter(|id| id.host == host);
        ids.map(|id| (id.token, id.state)).collect()
    }

    pub(super) fn cm_inject(&mut self, host: HostId, token: CmToken, event: &CmEventKind<()>) {
        let mut keys = self.cm_keys_of(host).into_iter();
        // The oldest: unread requests share their listener's token, but have no owner yet.
        let Some(key) = keys.find(|key| self.cm.ids[key].token == token) else {
            return;
        };
        let event = with_id(event.clone(), |()| self.cm_spawn(key));
        held(&mut self.cm.channels, self.cm.ids[&key].channel)
            .edit(|events| events.push_front((key, event)));
    }
}
