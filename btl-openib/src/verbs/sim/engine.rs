//! Carries out posted work: finds the other end, checks the request and moves the bytes.

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use super::Outage;
use super::State;
use super::queues::{Phase, QpState};
use super::state::{DeviceId, Key, PortId, held};
use crate::verbs::*;

/// Why a request did not succeed.
enum Stop {
    /// It is to be tried again when something has changed.
    Stall,
    Fail(Status),
}

impl State {
    /// Carries out whatever must not linger.
    pub(super) fn run_due(&mut self) {
        if !self.reordering {
            return self.run_all();
        }
        while let Some(index) = self.ready.iter().position(|&key| self.is_awaited(key)) {
            self.step(index);
        }
    }

    pub(super) fn run_all(&mut self) {
        while !self.ready.is_empty() {
            self.step_any();
        }
    }

    /// Carries out a few lingering requests: time passes while a host polls.
    pub(super) fn run_some(&mut self) {
        if !self.ready.is_empty() {
            for _ in 0..self.rng.usize(1..=2 * self.ready.len()) {
                self.step_any();
            }
        }
    }

    pub(super) fn wake_stalled(&mut self) {
        self.ready.append(&mut self.stalled);
        self.run_due();
    }

    /// Whether a host may be asleep waiting for this queue pair's work.
    fn is_awaited(&self, key: Key) -> bool {
        let qp = &self.qps[&key];
        let wakes_peer = self
            .other_end(qp)
            .is_ok_and(|peer| self.cqs[&self.qps[&peer].recv_cq].armed);
        wakes_peer || self.cqs[&qp.send_cq].armed
    }

    fn step_any(&mut self) {
        if !self.ready.is_empty() {
            let index = self.rng.usize(..self.ready.len());
            self.step(index);
        }
    }

    /// Tries the oldest request of `ready[index]`.
    fn step(&mut self, index: usize) {
        let key = self.ready.swap_remove(index);
        if let Some(&request) = self.qps[&key].sends.front() {
            match self.carry_out(key, &request) {
                Ok(()) => self.finish_send(key, Status::Success),
                Err(Stop::Stall) => return self.stalled.push(key),
                Err(Stop::Fail(status)) => {
                    self.finish_send(key, status);
                    self.enter_error(key);
                    // Others may be waiting for a receive on a queue pair that has now failed.
                    self.ready.append(&mut self.stalled);
                }
            }
        }
        let qp = held(&mut self.qps, key);
        qp.listed = !qp.sends.is_empty();
        if qp.listed {
            self.ready.push(key);
        }
    }

    /// The port that a queue pair's path leads to, and the protocol it speaks there.
    fn destination(&self, qp: &QpState) -> Option<(PortId, GidKind)> {
        let (path, from) = (qp.attributes.path?, &self.ports[qp.attributes.port?.0]);
        if from.profile.link_layer() == LinkLayer::InfiniBand {
            let to = self.ports.get(usize::from(path.lid.0).checked_sub(1)?)?;
            let named = path.global.is_none_or(|route| to.gids[0].gid == route.gid);
            return named.then_some((to.id, GidKind::InfiniBand));
        }
        let route = path.global?;
        let (to, kind) = (
            *self.by_gid.get(&route.gid)?,
            from.gids[usize::from(route.source_index)].kind,
        );
        let same_family = from.gids[usize::from(route.source_index)]
            .gid
            .ip()
            .is_ipv4()
            == route.gid.ip().is_ipv4();
        same_family.then_some((to, kind))
    }

    /// The queue pair that answers this one's packets.
    fn other_end(&self, qp: &QpState) -> std::result::Result<Key, Stop> {
        let ours = &qp.attributes;
        let no_answer = || {
            if ours.retries_for_ever {
                Stop::Stall
            } else {
                Stop::Fail(Status::RetryExceeded)
            }
        };
        let (from, (to, kind)) = ours.port.zip(self.destination(qp)).ok_or_else(no_answer)?;
        match self.outage(from, to) {
            _ if self.hosts[qp.home.host.0].dead => return Err(Stop::Stall),
            Some(Outage::Silent) => return Err(Stop::Stall),
            Some(Outage::Reported) => return Err(no_answer()),
            None => {}
        }
        let key = *self.devices[self.ports[to.0].device.0]
            .qps
            .get(&ours.remote)
            .ok_or_else(no_answer)?;
        let peer = &self.qps[&key];
        let theirs = &peer.attributes;
        let same_partition = ours.pkey.zip(theirs.pkey).is_some_and(|(a, b)| {
            a.partition() == b.partition() && (a.is_full_member() || b.is_full_member())
        });
        let answers = !self.hosts[peer.home.host.0].dead
            && matches!(peer.phase, Phase::ReadyToReceive | Phase::ReadyToSend)
            && (theirs.port, theirs.remote, theirs.recv_psn)
                == (Some(to), qp.number, ours.send_psn)
            && self.destination(peer) == Some((from, kind))
            && theirs.path.map(|path| path.mtu) == ours.path.map(|path| path.mtu)
            && same_partition;
        if answers { Ok(key) } else { Err(no_answer()) }
    }

    fn carry_out(&mut self, key: Key, request: &SendRequest) -> std::result::Result<(), Stop> {
        use Operation::*;
        let (qp, len) = (&self.qps[&key], u64::from(request.local.len));
        let fetches = matches!(
            request.operation,
            Read(_) | FetchAdd { .. } | CompareSwap { .. }
        );
        let needs = if fetches {
            Access::LOCAL_WRITE
        } else {
            Access::NONE
        };
        if !request.inline && !self.allows_local(qp.pd, request.local, needs) {
            return Err(Stop::Fail(Status::LocalProtection));
        }
        if qp
            .attributes
            .port
            .is_some_and(|port| len > self.ports[port.0].profile.max_message.into())
        {
            return Err(Stop::Fail(Status::LocalLength));
        }
        let peer = self.other_end(qp)?;
        if fetches && !(1..=self.qps[&peer].attributes.reads_in).contains(&qp.attributes.reads_out)
        {
            return Err(self.refuse(peer, Status::RemoteInvalidRequest));
        }
        let target = self.qps[&peer].home.device;
        if !matches!(request.operation, Write(_)) {
            self.land_writes(target);
        }
        match request.operation {
            Send => self.deliver(key, peer, request, None),
            SendWithImmediate(value) => self.deliver(key, peer, request, Some(value)),
            Write(remote) => {
                self.check_remote(peer, remote, len, Access::REMOTE_WRITE)?;
                self.gather(key, request);
                let device = &mut self.devices[target.0];
                if device.profile.lands_writes_late {
                    (device.late_writes).push((remote.address, self.wire.clone()));
                } else {
                    // SAFETY: the range was just found inside a live registration.
                    unsafe { store(remote.address, &self.wire) };
                }
                Ok(())
            }
            Read(remote) => {
                self.check_remote(peer, remote, len, Access::REMOTE_READ)?;
                self.wire.clear();
                // SAFETY: the remote range and the local piece are inside live registrations.
                unsafe {
                    load(&mut self.wire, remote.address, len as usize);
                    store(request.local.address, &self.wire);
                }
                Ok(())
            }
            FetchAdd { remote, add } => {
                self.atomic(peer, request, remote, |old| Some(old.wrapping_add(add)))
            }
            CompareSwap {
                remote,
                expected,
                new,
            } => self.atomic(peer, request, remote, |old| {
                (old == expected).then_some(new)
            }),
        }
    }

    pub(super) fn land_writes(&mut self, device: DeviceId) {
        for (address, bytes) in self.devices[device.0].late_writes.drain(..) {
            // SAFETY: the range was inside a registration, and this is called before one ends.
            unsafe { store(address, &bytes) };
        }
    }

    fn atomic(
        &mut self,
        peer: Key,
        request: &SendRequest,
        remote: Remote,
        update: impl FnMut(u64) -> Option<u64>,
    ) -> std::result::Result<(), Stop> {
        if !remote.address.is_multiple_of(8) {
            return Err(self.refuse(peer, Status::RemoteInvalidRequest));
        }
        self.check_remote(peer, remote, 8, Access::REMOTE_ATOMIC)?;
        // SAFETY: the word is aligned and inside a live registration that peers may change.
        let word = unsafe {
            AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(remote.address as usize))
        };
        let (Ok(old) | Err(old)) = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, update);
        // SAFETY: `carry_out` found the local piece, of 8 bytes, inside a live registration.
        unsafe { store(request.local.address, &old.to_ne_bytes()) };
        Ok(())
    }

    /// Uses up a receive of `peer`.
    fn deliver(
        &mut self,
        key: Key,
        peer: Key,
        request: &SendRequest,
        immediate: Option<u32>,
    ) -> std::result::Result<(), Stop> {
        let Some((RecvRequest { id, buffer }, pd, frees)) = self.take_receive(peer) else {
            let qp = held(&mut self.qps, key);
            self.hosts[qp.home.host.0].counts.rnr_stalls += u64::from(!qp.waiting);
            qp.waiting = true;
            let waits = qp.attributes.waits_for_receives;
            return Err(if waits {
                Stop::Stall
            } else {
                Stop::Fail(Status::RnrRetryExceeded)
            });
        };
        let (len, sender) = (request.local.len, self.qps[&key].home.host);
        if self.hosts[sender.0].dies_in_send
            && immediate.is_some()
            && (257..=buffer.len).contains(&len)
            && self.allows_local(pd, buffer, Access::LOCAL_WRITE)
        {
            self.gather(key, request);
            // SAFETY: the buffer was found long enough and inside a live registration.
            unsafe { store(buffer.address, &self.wire[..256]) };
            held(&mut self.qps, peer).begun = Some((RecvRequest { id, buffer }, pd, frees));
            self.hosts[sender.0].dead = true;
            return Err(Stop::Stall);
        }
        self.count_users(buffer, -1);
        let (theirs, ours) = if len > buffer.len {
            (Status::LocalLength, Status::RemoteInvalidRequest)
        } else if !self.allows_local(pd, buffer, Access::LOCAL_WRITE) {
            (Status::LocalProtection, Status::RemoteOperation)
        } else {
            self.gather(key, request);
            // SAFETY: the buffer was found long enough and inside a live registration.
            unsafe { store(buffer.address, &self.wire) };
            (Status::Success, Status::Success)
        };
        let QpState {
            recv_cq, number, ..
        } = self.qps[&peer];
        self.complete(
            recv_cq,
            Completion {
                id,
                status: theirs,
                qp: number,
                len,
                immediate,
            },
            frees,
        );
        if ours == Status::Success {
            return Ok(());
        }
        self.enter_error(peer);
        Err(Stop::Fail(ours))
    }

    fn check_remote(
        &mut self,
        peer: Key,
        remote: Remote,
        len: u64,
        access: Access,
    ) -> std::result::Result<(), Stop> {
        let qp = &self.qps[&peer];
        if !qp.attributes.access.contains(access) {
            Err(self.refuse(peer, Status::RemoteInvalidRequest))
        } else if !self.allows_remote(qp.pd, remote, len, access) {
            Err(self.refuse(peer, Status::RemoteAccess))
        } else {
            Ok(())
        }
    }

    /// A refused request breaks the responder's queue pair as well as the requester's.
    fn refuse(&mut self, peer: Key, status: Status) -> Stop {
        let QpState { home, number, .. } = self.qps[&peer];
        self.raise(
            home.context,
            match status {
                Status::RemoteAccess => AsyncEvent::QpAccessError(number),
                _ => AsyncEvent::QpRequestError(number),
            },
        );
        self.enter_error(peer);
        Stop::Fail(status)
    }

    /// Puts the bytes of a queue pair's oldest request, which has been checked, on the wire.
    fn gather(&mut self, key: Key, request: &SendRequest) {
        self.wire.clear();
        if request.inline {
            self.wire
                .extend(self.qps[&key].inline.range(..request.local.len as usize));
        } else {
            let Piece { address, len, .. } = request.local;
            // SAFETY: `carry_out` found the piece inside a live registration.
            unsafe { load(&mut self.wire, address, len as usize) };
        }
        crate::verbs::sim::damage::in_transit(&mut self.wire);
    }
}

/// # Safety
///
/// The `len` bytes at `address` must be readable.
unsafe fn load(wire: &mut Vec<u8>, address: u64, len: usize) {
    wire.reserve(len);
    // SAFETY: the caller vouches for the source, and `len` more bytes were just reserved.
    unsafe {
        let end = wire.as_mut_ptr().add(wire.len());
        end.copy_from_nonoverlapping(ptr::with_exposed_provenance(address as usize), len);
        wire.set_len(wire.len() + len);
    }
}

/// Writes the last bytes last, since another thread may be polling them.
///
/// # Safety
///
/// As many bytes at `address` must be writable.
unsafe fn store(address: u64, bytes: &[u8]) {
    let start = ptr::with_exposed_provenance_mut::<u8>(address as usize);
    let body = bytes.len().saturating_sub(8);
    // SAFETY: every access is within the range that the caller vouches for.
    unsafe {
        start.copy_from_nonoverlapping(bytes.as_ptr(), body);
        for (offset, &byte) in bytes.iter().enumerate().skip(body) {
            AtomicU8::from_ptr(start.add(offset)).store(byte, Ordering::Release);
        }
    }
}
