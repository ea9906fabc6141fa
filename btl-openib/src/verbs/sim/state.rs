//! A fabric's hosts, devices, ports, memory and events.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use btl::transport::EventFd;
use libc::{EINVAL, EIO, ENOMEM};

use super::{Counts, Live, Outage, PortProfile, Profile, State};
use crate::verbs::*;

/// The outcome of a call, before the call's name is attached to the errno.
pub(super) type Errno<T> = std::result::Result<T, i32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HostId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DeviceId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PortId(pub(super) usize);

/// Names an object of any kind. Never reused, so a stale key finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) u32);

/// Where an object was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Home {
    pub(super) host: HostId,
    pub(super) device: DeviceId,
    pub(super) context: Key,
}

pub(super) struct Host {
    pub(super) devices: Vec<DeviceId>,
    pub(super) dead: bool,
    pub(super) dies_in_send: bool,
    pub(super) live: Live,
    pub(super) counts: Counts,
}

pub(super) struct Device {
    pub(super) profile: Profile,
    pub(super) ports: Range<usize>,
    pub(super) qps: BTreeMap<QpNumber, Key>,
    /// Numbers are reused at once, which is the hardest case for code that meets late completions.
    pub(super) free_numbers: Vec<QpNumber>,
    pub(super) contexts: Vec<Key>,
    pub(super) srqs: u32,
    mrs: u32,
    pinned: u64,
    /// Writes that were acknowledged and are not in memory yet, by address.
    pub(super) late_writes: Vec<(u64, Vec<u8>)>,
}

pub(super) struct Port {
    pub(super) id: PortId,
    pub(super) host: HostId,
    pub(super) device: DeviceId,
    pub(super) number: PortNumber,
    pub(super) profile: PortProfile,
    pub(super) gids: Vec<GidEntry>,
}

impl Port {
    pub(super) fn ip(&self) -> IpAddr {
        self.profile.subnets(self.id.0 as u32)[0].addr()
    }

    pub(super) fn lid(&self) -> Lid {
        match self.profile.link_layer() {
            LinkLayer::InfiniBand => Lid((self.id.0 + 1) as u16),
            LinkLayer::Ethernet => Lid(0),
        }
    }
}

pub(super) struct MrState {
    home: Home,
    pd: Key,
    range: Range<u64>,
    access: Access,
    /// Posted requests that name it.
    users: usize,
}

/// Makes a descriptor readable while events wait, if the fabric has descriptors.
#[derive(Clone, Default)]
pub(super) struct Signal(Option<Arc<EventFd>>);

impl Signal {
    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_deref().map(AsFd::as_fd)
    }

    pub(super) fn set(&self, readable: bool) {
        match &self.0 {
            Some(fd) if readable => fd.set(),
            Some(fd) => fd.clear(),
            None => {}
        }
    }
}

/// Events that wait to be taken.
pub(super) struct EventQueue<T> {
    pub(super) signal: Signal,
    events: VecDeque<T>,
}

impl<T> EventQueue<T> {
    pub(super) fn new(signal: Signal) -> Self {
        Self {
            signal,
            events: VecDeque::new(),
        }
    }

    pub(super) fn edit<R>(&mut self, edit: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let was_empty = self.events.is_empty();
        let result = edit(&mut self.events);
        if was_empty != self.events.is_empty() {
            self.signal.set(was_empty);
        }
        result
    }
}

/// Set in remote keys only, so that confusing them with local ones fails.
pub(super) const REMOTE_KEY: u32 = 1 << 31;

pub(super) fn link(a: HostId, b: HostId) -> (HostId, HostId) {
    (a.min(b), a.max(b))
}

/// The state behind a handle, which exists for as long as the handle does.
pub(super) fn held<T>(table: &mut BTreeMap<Key, T>, key: Key) -> &mut T {
    table.get_mut(&key).expect("a live handle has its state")
}

pub(super) fn require(condition: bool, errno: i32) -> Errno<()> {
    if condition { Ok(()) } else { Err(errno) }
}

impl State {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            ..Self::default()
        }
    }

    pub(super) fn add_host(&mut self, profiles: Vec<Profile>) -> HostId {
        let host = HostId(self.hosts.len());
        let mut devices = Vec::new();
        for mut profile in profiles {
            let (device, first_port) = (DeviceId(self.devices.len()), self.ports.len());
            profile.limits.ports = profile.ports.len() as u8;
            for (port, number) in profile.ports.iter().zip(1..) {
                let id = PortId(self.ports.len());
                let gids = port.gids(id.0 as u32);
                self.by_gid.extend(gids.iter().map(|entry| (entry.gid, id)));
                let own = port.subnets(id.0 as u32).into_iter().map(|it| it.addr());
                let ips = own.chain(port.ipoib_children.iter().map(|&(_, ip)| ip));
                self.by_gid.extend(ips.map(|ip| (ip.into(), id)));
                let (number, profile) = (PortNumber(number), port.clone());
                self.ports.push(Port {
                    id,
                    host,
                    device,
                    number,
                    profile,
                    gids,
                });
            }
            self.devices.push(Device {
                profile,
                ports: first_port..self.ports.len(),
                qps: BTreeMap::new(),
                free_numbers: Vec::new(),
                contexts: Vec::new(),
                srqs: 0,
                mrs: 0,
                pinned: 0,
                late_writes: Vec::new(),
            });
            devices.push(device);
        }
        self.hosts.push(Host {
            devices,
            dead: false,
            dies_in_send: false,
            live: Live::default(),
            counts: Counts::default(),
        });
        host
    }

    pub(super) fn new_key(&mut self) -> Key {
        self.last_key += 1;
        Key(self.last_key)
    }

    pub(super) fn new_signal(&self) -> Errno<Signal> {
        let create = || EventFd::new().map(Arc::new);
        self.descriptors
            .then(create)
            .transpose()
            .map(Signal)
            .map_err(|error| error.raw_os_error().unwrap_or(EIO))
    }

    pub(super) fn live(&mut self, host: HostId) -> &mut Live {
        &mut self.hosts[host.0].live
    }

    pub(super) fn profile(&self, home: Home) -> &Profile {
        &self.devices[home.device.0].profile
    }

    pub(super) fn port_id(&self, device: DeviceId, port: PortNumber) -> Errno<PortId> {
        let index = usize::from(port.0).checked_sub(1).ok_or(EINVAL)?;
        self.devices[device.0]
            .ports
            .clone()
            .nth(index)
            .map(PortId)
            .ok_or(EINVAL)
    }

    pub(super) fn port(&self, device: DeviceId, port: PortNumber) -> Errno<&Port> {
        Ok(&self.ports[self.port_id(device, port)?.0])
    }

    pub(super) fn ports_of(&self, host: HostId) -> impl Iterator<Item = &Port> {
        let devices = self.hosts[host.0].devices.iter();
        devices.flat_map(|device| &self.ports[self.devices[device.0].ports.clone()])
    }

    /// What keeps packets from passing between two ports, if anything.
    pub(super) fn outage(&self, a: PortId, b: PortId) -> Option<Outage> {
        let (a, b) = (&self.ports[a.0], &self.ports[b.0]);
        let up = |port: &Port| port.profile.state == PortState::Active;
        let joined = up(a) && up(b) && a.profile.link_layer() == b.profile.link_layer();
        let cut = self.cuts.get(&link(a.host, b.host)).copied();
        cut.or((!joined).then_some(Outage::Reported))
    }

    pub(super) fn raise(&mut self, context: Key, event: AsyncEvent) {
        held(&mut self.contexts, context).edit(|events| events.push_back(event));
    }

    pub(super) fn raise_on_device(&mut self, device: DeviceId, event: AsyncEvent) {
        for context in self.devices[device.0].contexts.clone() {
            self.raise(context, event);
        }
    }

    pub(super) fn inject_async(&mut self, device: DeviceId, event: AsyncEvent) {
        self.raise_on_device(device, event);
        for (number, key) in self.devices[device.0].qps.clone() {
            let hit = match event {
                AsyncEvent::QpFatal(qp)
                | AsyncEvent::QpRequestError(qp)
                | AsyncEvent::QpAccessError(qp) => qp == number,
                _ => event == AsyncEvent::DeviceFatal,
            };
            if hit {
                self.enter_error(key);
            }
        }
    }

    pub(super) fn lockable(&self, home: Home) -> Option<u64> {
        let device = &self.devices[home.device.0];
        let limit = device.profile.locked_memory;
        (limit < u64::MAX).then(|| limit - device.pinned)
    }

    /// Pins a queue's ring, and then lets go of the one that it had.
    pub(super) fn pin_ring(&mut self, home: Home, queue: Key, bytes: u64) -> Errno<()> {
        require(self.lockable(home).is_none_or(|it| bytes <= it), ENOMEM)?;
        self.unpin_ring(home, queue);
        self.rings.insert(queue, bytes);
        self.devices[home.device.0].pinned += bytes;
        self.live(home.host).ring_bytes += bytes;
        Ok(())
    }

    pub(super) fn unpin_ring(&mut self, home: Home, queue: Key) {
        let bytes = self.rings.remove(&queue).unwrap_or(0);
        self.devices[home.device.0].pinned -= bytes;
        self.live(home.host).ring_bytes -= bytes;
    }

    pub(super) fn registrations_of(&self, host: HostId) -> Vec<(u64, Access)> {
        let own = self.mrs.values().filter(|mr| mr.home.host == host);
        own.map(|mr| (mr.range.end - mr.range.start, mr.access))
            .collect()
    }

    pub(super) fn register(
        &mut self,
        home: Home,
        pd: Key,
        range: Range<u64>,
        access: Access,
    ) -> Errno<Key> {
        let (device, len) = (&mut self.devices[home.device.0], range.end - range.start);
        let remote_changes =
            access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
        require(
            access.contains(Access::LOCAL_WRITE) || !remote_changes,
            EINVAL,
        )?;
        require(
            (1..=device.profile.limits.max_mr_size).contains(&len),
            EINVAL,
        )?;
        require(device.mrs < device.profile.limits.max_mr, ENOMEM)?;
        require(device.pinned + len <= device.profile.locked_memory, ENOMEM)?;
        device.mrs += 1;
        device.pinned += len;
        self.live(home.host).mrs += 1;
        self.live(home.host).registered_bytes += len;
        let key = self.new_key();
        self.mrs.insert(
            key,
            MrState {
                home,
                pd,
                range,
                access,
                users: 0,
            },
        );
        Ok(key)
    }

    pub(super) fn deregister(&mut self, key: Key) {
        let Some(MrState {
            home, range, users, ..
        }) = self.mrs.remove(&key)
        else {
            return;
        };
        self.land_writes(home.device);
        let len = range.end - range.start;
        if users > 0 {
            self.violations.push(format!(
                "{len} bytes were deregistered under {users} posted requests"
            ));
        }
        self.devices[home.device.0].mrs -= 1;
        self.devices[home.device.0].pinned -= len;
        self.live(home.host).mrs -= 1;
        self.live(home.host).registered_bytes -= len;
    }

    /// Records that a posted request starts (1) or stops (-1) naming this piece.
    pub(super) fn count_users(&mut self, piece: Piece, change: isize) {
        if piece.len > 0
            && let Some(mr) = self.mrs.get_mut(&Key(piece.key.0))
        {
            mr.users = mr.users.saturating_add_signed(change);
        }
    }

    pub(super) fn allows_local(&self, pd: Key, piece: Piece, access: Access) -> bool {
        self.allows(
            pd,
            Key(piece.key.0),
            piece.address,
            piece.len.into(),
            access,
        )
    }

    pub(super) fn allows_remote(&self, pd: Key, remote: Remote, len: u64, access: Access) -> bool {
        self.allows(
            pd,
            Key(remote.key.0 ^ REMOTE_KEY),
            remote.address,
            len,
            access,
        )
    }

    /// As in the InfiniBand specification, the key of an empty transfer is not looked at.
    fn allows(&self, pd: Key, key: Key, address: u64, len: u64, access: Access) -> bool {
        len == 0
            || self.mrs.get(&key).is_some_and(|mr| {
                let inside =
                    address >= mr.range.start && address.saturating_add(len) <= mr.range.end;
                inside && mr.pd == pd && mr.access.contains(access)
            })
    }
}
