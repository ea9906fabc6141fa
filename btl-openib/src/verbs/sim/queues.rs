//! Completion queues, receive queues and queue pairs: their limits, states and flushing.

use std::collections::VecDeque;

use libc::{EINVAL, ENOMEM};

use super::SharedFlush;
use super::State;
use super::state::{Errno, Home, Key, PortId, held, require};
use crate::verbs::*;

pub(super) struct CqState {
    home: Home,
    channel: Key,
    pub(super) tag: CqTag,
    granted: u32,
    entries: VecDeque<(Completion, Frees)>,
    pub(super) armed: bool,
    overrun: bool,
}

/// The queue slots that become free when a completion is polled, and no sooner.
#[derive(Clone, Copy)]
pub(super) enum Frees {
    /// Those of a queue pair's sends, up to this many posted.
    Sends(Key, u64),
    Receive(Key),
    SharedReceive(Key),
}

#[derive(Default)]
pub(super) struct Receives {
    pub(super) posted: VecDeque<RecvRequest>,
    occupied: u32,
    depth: u32,
}

pub(super) struct SrqState {
    home: Home,
    pub(super) pd: Key,
    tag: SrqTag,
    limit: u32,
    pub(super) receives: Receives,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error,
}

/// What the transitions so far have set.
#[derive(Clone, Copy, Default)]
pub(super) struct Attributes {
    pub(super) port: Option<PortId>,
    pub(super) pkey: Option<Pkey>,
    pub(super) access: Access,
    pub(super) path: Option<Path>,
    pub(super) remote: QpNumber,
    pub(super) recv_psn: u32,
    pub(super) send_psn: u32,
    pub(super) reads_in: u8,
    pub(super) reads_out: u8,
    pub(super) retries_for_ever: bool,
    pub(super) waits_for_receives: bool,
}

pub(super) struct QpState {
    pub(super) home: Home,
    pub(super) pd: Key,
    pub(super) number: QpNumber,
    pub(super) send_cq: Key,
    pub(super) recv_cq: Key,
    pub(super) srq: Option<Key>,
    pub(super) phase: Phase,
    pub(super) attributes: Attributes,
    pub(super) receives: Receives,
    pub(super) sends: VecDeque<SendRequest>,
    /// The data of the inline requests among `sends`, in order.
    pub(super) inline: VecDeque<u8>,
    /// Whether it is in the fabric's `ready` or `stalled` list.
    pub(super) listed: bool,
    /// Whether the first of `sends` has already been counted as finding no receive.
    pub(super) waiting: bool,
    /// A shared receive that is yet to be flushed.
    pub(super) begun: Option<(RecvRequest, Key, Frees)>,
    caps: QpCaps,
    posted: u64,
    retired: u64,
}

impl State {
    pub(super) fn create_cq(
        &mut self,
        home: Home,
        channel: Key,
        entries: u32,
        tag: CqTag,
    ) -> Errno<(Key, u32)> {
        let key = self.new_key();
        let profile = self.profile(home);
        let granted = profile.grant_cq(entries)?;
        let reported = if profile.doubles_cq_sizes {
            2 * granted + 1
        } else {
            granted
        };
        self.pin_ring(home, key, profile.limits.driver.cq_bytes(entries))?;
        let entries = VecDeque::new();
        self.cqs.insert(
            key,
            CqState {
                home,
                channel,
                tag,
                granted,
                entries,
                armed: false,
                overrun: false,
            },
        );
        self.live(home.host).cqs += 1;
        Ok((key, reported))
    }

    pub(super) fn resize_cq(&mut self, key: Key, entries: u32) -> Errno<u32> {
        let home = self.cqs[&key].home;
        let profile = self.profile(home);
        let (granted, driver) = (profile.grant_cq(entries)?, profile.limits.driver);
        if profile.resize_breaks_cq {
            (self.violations).push("a refused resize has unmapped a completion queue".to_owned());
            return Err(libc::EOPNOTSUPP);
        }
        require(self.cqs[&key].entries.len() <= entries as usize, EINVAL)?;
        self.pin_ring(home, key, driver.cq_bytes(entries))?;
        held(&mut self.cqs, key).granted = granted;
        Ok(granted)
    }

    pub(super) fn destroy_cq(&mut self, key: Key) {
        let Some(cq) = self.cqs.remove(&key) else {
            return;
        };
        held(&mut self.channels, cq.channel).edit(|events| events.retain(|&source| source != key));
        self.unpin_ring(cq.home, key);
        self.live(cq.home.host).cqs -= 1;
    }

    pub(super) fn complete(&mut self, key: Key, completion: Completion, frees: Frees) {
        let cq = held(&mut self.cqs, key);
        if cq.overrun {
            return;
        }
        if cq.entries.len() >= cq.granted as usize {
            cq.overrun = true;
            let (context, tag, granted) = (cq.home.context, cq.tag, cq.granted);
            self.violations.push(format!(
                "completion queue {} of {granted} entries overran",
                tag.0
            ));
            return self.raise(context, AsyncEvent::CqError(tag));
        }
        cq.entries.push_back((completion, frees));
        if std::mem::take(&mut cq.armed) {
            held(&mut self.channels, cq.channel).edit(|events| events.push_back(key));
        }
    }

    pub(super) fn poll(&mut self, key: Key, out: &mut [Completion]) -> usize {
        let cq = held(&mut self.cqs, key);
        let count = out.len().min(POLL_BATCH).min(cq.entries.len());
        for (slot, (completion, frees)) in out.iter_mut().zip(cq.entries.drain(..count)) {
            *slot = completion;
            // Completions outlive their queue pair, as they do on soft-RoCE.
            match frees {
                Frees::Sends(qp, posted) => self.qps.get_mut(&qp).map(|qp| qp.retired = posted),
                Frees::Receive(qp) => self.qps.get_mut(&qp).map(|qp| qp.receives.occupied -= 1),
                Frees::SharedReceive(srq) => self
                    .srqs
                    .get_mut(&srq)
                    .map(|srq| srq.receives.occupied -= 1),
            };
        }
        count
    }

    pub(super) fn create_srq(
        &mut self,
        home: Home,
        pd: Key,
        depth: u32,
        tag: SrqTag,
    ) -> Errno<Key> {
        let device = &mut self.devices[home.device.0];
        require(
            (1..=device.profile.limits.max_srq_wr).contains(&depth),
            EINVAL,
        )?;
        require(device.srqs < device.profile.limits.max_srq, ENOMEM)?;
        let (driver, key) = (device.profile.limits.driver, self.new_key());
        self.pin_ring(home, key, driver.srq_bytes(depth))?;
        self.devices[home.device.0].srqs += 1;
        let receives = Receives {
            depth,
            ..Receives::default()
        };
        self.srqs.insert(
            key,
            SrqState {
                home,
                pd,
                tag,
                limit: 0,
                receives,
            },
        );
        self.live(home.host).srqs += 1;
        Ok(key)
    }

    pub(super) fn arm_srq(&mut self, key: Key, limit: u32) -> Errno<()> {
        let srq = held(&mut self.srqs, key);
        require(limit <= srq.receives.depth, EINVAL)?;
        srq.limit = limit;
        Ok(())
    }

    pub(super) fn destroy_srq(&mut self, key: Key) {
        let Some(srq) = self.srqs.remove(&key) else {
            return;
        };
        for request in srq.receives.posted {
            self.count_users(request.buffer, -1);
        }
        self.devices[srq.home.device.0].srqs -= 1;
        self.unpin_ring(srq.home, key);
        self.live(srq.home.host).srqs -= 1;
    }

    pub(super) fn create_qp(
        &mut self,
        home: Home,
        pd: Key,
        spec: &QpSpec<'_, Key, Key>,
    ) -> Errno<(Key, QpNumber)> {
        let (send_cq, recv_cq, srq, caps) =
            (*spec.send_cq, *spec.recv_cq, spec.srq.copied(), spec.caps);
        require(
            [send_cq, recv_cq]
                .iter()
                .all(|cq| self.cqs[cq].home == home),
            EINVAL,
        )?;
        require(srq.is_none_or(|srq| self.srqs[&srq].home == home), EINVAL)?;
        let device = &mut self.devices[home.device.0];
        let limits = device.profile.limits;
        require(caps.send_depth <= limits.max_qp_wr, EINVAL)?;
        require(srq.is_some() || caps.recv_depth <= limits.max_qp_wr, EINVAL)?;
        require(caps.inline <= device.profile.max_inline, EINVAL)?;
        require(device.qps.len() < limits.max_qp as usize, ENOMEM)?;
        let key = self.new_key();
        let recv_depth = caps.recv_depth * u32::from(srq.is_none());
        let ring = limits.driver.qp_bytes(QpCaps { recv_depth, ..caps });
        self.pin_ring(home, key, ring)?;
        let device = &mut self.devices[home.device.0];
        let number = device
            .free_numbers
            .pop()
            .unwrap_or(QpNumber(17 + device.qps.len() as u32));
        device.qps.insert(number, key);
        self.qps.insert(
            key,
            QpState {
                home,
                pd,
                number,
                send_cq,
                recv_cq,
                srq,
                phase: Phase::Reset,
                attributes: Attributes::default(),
                receives: Receives {
                    depth: caps.recv_depth,
                    ..Receives::default()
                },
                sends: VecDeque::new(),
                inline: VecDeque::new(),
                listed: false,
                waiting: false,
                begun: None,
                caps,
                posted: 0,
                retired: 0,
            },
        );
        self.live(home.host).qps += 1;
        Ok((key, number))
    }

    pub(super) fn destroy_qp(&mut self, key: Key) {
        let Some(qp) = self.qps.remove(&key) else {
            return;
        };
        for request in qp.sends.iter().filter(|request| !request.inline) {
            self.count_users(request.local, -1);
        }
        for request in qp.receives.posted {
            self.count_users(request.buffer, -1);
        }
        let mut free_slots = 0;
        if let Some((request, ..)) = qp.begun {
            self.count_users(request.buffer, -1);
            free_slots += u32::from(self.profile(qp.home).shared_flush == SharedFlush::Unreported);
        }
        if self.profile(qp.home).discards_completions {
            for cq in [qp.send_cq, qp.recv_cq] {
                held(&mut self.cqs, cq).entries.retain(|(it, frees)| {
                    let is_shared = matches!(frees, Frees::SharedReceive(_));
                    free_slots += u32::from(it.qp == qp.number && is_shared);
                    it.qp != qp.number
                });
            }
        }
        if let Some(srq) = qp.srq {
            held(&mut self.srqs, srq).receives.occupied -= free_slots;
        }
        self.unpin_ring(qp.home, key);
        if qp.listed {
            self.ready.retain(|&other| other != key);
            self.stalled.retain(|&other| other != key);
        }
        // The kernel, too, withdraws the unread events of a destroyed object.
        held(&mut self.contexts, qp.home.context).edit(|events| {
            use AsyncEvent::{LastReceiveReached, QpAccessError, QpFatal, QpRequestError};
            let its_own = [QpFatal, QpRequestError, QpAccessError, LastReceiveReached]
                .map(|event| event(qp.number));
            events.retain(|event| !its_own.contains(event));
        });
        let device = &mut self.devices[qp.home.device.0];
        device.qps.remove(&qp.number);
        device.free_numbers.push(qp.number);
        self.live(qp.home.host).qps -= 1;
    }

    pub(super) fn modify_qp(&mut self, key: Key, transition: &Transition) -> Errno<()> {
        let QpState {
            home,
            phase,
            mut attributes,
            ..
        } = self.qps[&key];
        let (profile, set) = (self.profile(home), &mut attributes);
        let phase = match (phase, *transition) {
            (_, Transition::Error) => {
                self.enter_error(key);
                return Ok(());
            }
            (
                Phase::Reset | Phase::Init,
                Transition::Init {
                    port,
                    pkey_index,
                    access,
                },
            ) => {
                let port = self.port(home.device, port)?;
                set.pkey = Some(
                    *port
                        .profile
                        .pkeys
                        .get(usize::from(pkey_index))
                        .ok_or(EINVAL)?,
                );
                (set.port, set.access) = (Some(port.id), access);
                Phase::Init
            }
            (
                Phase::Init,
                Transition::ReadyToReceive {
                    path,
                    remote,
                    psn,
                    reads_in,
                    min_rnr_timer,
                },
            ) => {
                let port = self.port(home.device, path.port)?;
                require(
                    Some(port.id) == set.port && path.mtu <= port.profile.mtu,
                    EINVAL,
                )?;
                require(
                    match path.global {
                        Some(route) => usize::from(route.source_index) < port.gids.len(),
                        None => port.profile.link_layer() == LinkLayer::InfiniBand,
                    },
                    EINVAL,
                )?;
                require(reads_in <= profile.limits.max_reads_in, EINVAL)?;
                require(min_rnr_timer < 32 && path.service_level < 16, EINVAL)?;
                (set.path, set.remote, set.reads_in) = (Some(path), remote, reads_in);
                set.recv_psn = psn.0 & 0xff_ffff;
                Phase::ReadyToReceive
            }
            (
                Phase::ReadyToReceive,
                Transition::ReadyToSend {
                    psn,
                    timeout,
                    retry_count,
                    rnr_retry,
                    reads_out,
                },
            ) => {
                require(timeout < 32 && retry_count < 8 && rnr_retry < 8, EINVAL)?;
                require(reads_out <= profile.limits.max_reads_out, EINVAL)?;
                (set.send_psn, set.reads_out) = (psn.0 & 0xff_ffff, reads_out);
                set.retries_for_ever = timeout == 0 || (retry_count == 7 && profile.endless_retry);
                set.waits_for_receives = rnr_retry == 7;
                Phase::ReadyToSend
            }
            _ => return Err(EINVAL),
        };
        let qp = held(&mut self.qps, key);
        (qp.phase, qp.attributes) = (phase, attributes);
        Ok(())
    }

    /// Moves a queue pair to the error state and flushes what it holds.
    pub(super) fn enter_error(&mut self, key: Key) {
        let qp = held(&mut self.qps, key);
        let newly = std::mem::replace(&mut qp.phase, Phase::Error) != Phase::Error;
        let (context, number, recv_cq, shared) =
            (qp.home.context, qp.number, qp.recv_cq, qp.srq.is_some());
        while !self.qps[&key].sends.is_empty() {
            self.finish_send(key, Status::Flushed);
        }
        while let Some(request) = held(&mut self.qps, key).receives.posted.pop_front() {
            self.count_users(request.buffer, -1);
            let flushed = Completion {
                id: request.id,
                status: Status::Flushed,
                qp: number,
                ..Completion::default()
            };
            self.complete(recv_cq, flushed, Frees::Receive(key));
        }
        if !(newly && shared) {
            return;
        }
        let flush = self.profile(self.qps[&key].home).shared_flush;
        match flush {
            SharedFlush::Late if self.begin_receive(key) => {}
            SharedFlush::Unreported => {}
            _ if self.qps[&key].begun.is_some() => self.flush_begun(key),
            _ => self.raise(context, AsyncEvent::LastReceiveReached(number)),
        }
    }

    fn begin_receive(&mut self, key: Key) -> bool {
        let begun = self.qps[&key].begun.or_else(|| self.take_receive(key));
        held(&mut self.qps, key).begun = begun;
        begun.is_some()
    }

    /// Ends one of a context's [late](SharedFlush::Late) flushes, if it has any.
    pub(super) fn finish_late_flush(&mut self, context: Key) {
        let is_late = |qp: &QpState| {
            qp.home.context == context && qp.phase == Phase::Error && qp.begun.is_some()
        };
        if let Some((&key, _)) = self.qps.iter().find(|(_, qp)| is_late(qp)) {
            self.flush_begun(key);
        }
    }

    fn flush_begun(&mut self, key: Key) {
        let state = held(&mut self.qps, key);
        let (context, qp, cq) = (state.home.context, state.number, state.recv_cq);
        if let Some((request, _, frees)) = state.begun.take() {
            self.count_users(request.buffer, -1);
            let flushed = Completion {
                id: request.id,
                status: Status::Flushed,
                qp,
                ..Completion::default()
            };
            self.complete(cq, flushed, frees);
            self.raise(context, AsyncEvent::LastReceiveReached(qp));
        }
    }

    /// Ends the oldest send request of a queue pair.
    pub(super) fn finish_send(&mut self, key: Key, status: Status) {
        let qp = held(&mut self.qps, key);
        let Some(request) = qp.sends.pop_front() else {
            return;
        };
        qp.waiting = false;
        let (cq, frees) = (
            qp.send_cq,
            Frees::Sends(key, qp.posted - qp.sends.len() as u64),
        );
        let completion = Completion {
            id: request.id,
            status,
            qp: qp.number,
            ..Completion::default()
        };
        if request.inline {
            qp.inline.drain(..request.local.len as usize);
        } else {
            self.count_users(request.local, -1);
        }
        if request.signalled || status != Status::Success {
            self.complete(cq, completion, frees);
        }
    }

    /// # Safety
    ///
    /// The piece of an inline request must be readable.
    pub(super) unsafe fn post_send(&mut self, key: Key, request: &SendRequest) -> Errno<()> {
        let has_atomics = self.profile(self.qps[&key].home).limits.atomics != Atomics::None;
        let (qp, len) = (held(&mut self.qps, key), u64::from(request.local.len));
        let read = matches!(request.operation, Operation::Read(_));
        let write = matches!(request.operation, Operation::Write(_));
        let atomic = matches!(
            request.operation,
            Operation::FetchAdd { .. } | Operation::CompareSwap { .. }
        );
        require(
            matches!(qp.phase, Phase::ReadyToSend | Phase::Error),
            EINVAL,
        )?;
        require(!atomic || (has_atomics && len == 8), EINVAL)?;
        require(
            !request.inline || (!read && !atomic && len <= qp.caps.inline.into()),
            EINVAL,
        )?;
        require(qp.posted - qp.retired < qp.caps.send_depth.into(), ENOMEM)?;
        qp.posted += 1;
        qp.sends.push_back(*request);
        if request.inline && len > 0 {
            let piece = request.local;
            let start = std::ptr::with_exposed_provenance::<u8>(piece.address as usize);
            // SAFETY: the caller promises that inline data is readable.
            qp.inline
                .extend(unsafe { std::slice::from_raw_parts(start, piece.len as usize) });
        }
        let counts = &mut self.hosts[qp.home.host.0].counts;
        counts.requests += 1;
        counts.signalled += u64::from(request.signalled);
        counts.inline += u64::from(request.inline);
        counts.writes += u64::from(write);
        counts.reads += u64::from(read);
        counts.bytes += len;
        if !std::mem::replace(&mut qp.listed, true) {
            self.ready.push(key);
        }
        let broken = qp.phase == Phase::Error;
        if !request.inline {
            self.count_users(request.local, 1);
        }
        if broken {
            self.enter_error(key);
        }
        Ok(())
    }

    pub(super) fn post_recv(&mut self, key: Key, request: &RecvRequest) -> Errno<()> {
        let qp = held(&mut self.qps, key);
        require(qp.phase != Phase::Reset && qp.srq.is_none(), EINVAL)?;
        qp.receives.post(request)?;
        let broken = qp.phase == Phase::Error;
        self.count_users(request.buffer, 1);
        if broken {
            self.enter_error(key);
        }
        Ok(())
    }

    pub(super) fn post_srq_recv(&mut self, key: Key, request: &RecvRequest) -> Errno<()> {
        held(&mut self.srqs, key).receives.post(request)?;
        self.count_users(request.buffer, 1);
        Ok(())
    }

    /// Takes the receive that a queue pair's next message fills, and its protection domain.
    pub(super) fn take_receive(&mut self, key: Key) -> Option<(RecvRequest, Key, Frees)> {
        let qp = held(&mut self.qps, key);
        let Some(srq_key) = qp.srq else {
            return Some((qp.receives.posted.pop_front()?, qp.pd, Frees::Receive(key)));
        };
        let srq = held(&mut self.srqs, srq_key);
        let taken = (
            srq.receives.posted.pop_front()?,
            srq.pd,
            Frees::SharedReceive(srq_key),
        );
        if srq.receives.posted.len() < srq.limit as usize {
            srq.limit = 0;
            let (context, tag) = (srq.home.context, srq.tag);
            self.raise(context, AsyncEvent::SrqLimit(tag));
        }
        Some(taken)
    }
}

impl Receives {
    fn post(&mut self, request: &RecvRequest) -> Errno<()> {
        require(self.occupied < self.depth, ENOMEM)?;
        self.occupied += 1;
        self.posted.push_back(*request);
        Ok(())
    }
}
