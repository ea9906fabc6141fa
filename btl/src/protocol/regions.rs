//! A node's own regions: who is attached to each, and on what terms.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::frame::{AtomicRoute, Denial, Frame, Grant};
use super::lifecycle::Standing;
use super::{Deferred, Engine, Notice, Violation, Wire};
use crate::config::{MAX_ATTACHMENTS, MAX_OPERATIONS};
use crate::region::{AtomicsBy, Exposure, Name, Narrowing};
use crate::transport::{Atomics, RegionId, Volatile};
use crate::{Access, Buffer, Completion, OpId, Peer};

#[derive(Default)]
pub(super) struct Regions {
    table: BTreeMap<RegionId, Registered>,
    issued: u64,
    /// When the revocations that have a deadline run out of time.
    deadlines: BTreeSet<(Instant, RegionId)>,
}

struct Registered {
    exposure: Arc<Exposure>,
    secret: u128,
    /// The peers that are attached, each with the secret of the key that it used.
    holders: BTreeSet<(Peer, u128)>,
    /// The peers that have been served in frames without attaching.
    callers: BTreeSet<Peer>,
    revoked: Option<Revocation>,
}

/// The default is that of a region which was simply dropped.
#[derive(Clone, Copy, Default)]
pub(crate) struct Revocation {
    /// The operation to complete.
    pub(crate) report: Option<OpId>,
    /// When to cut off the peers that have not detached, and how long they will have had.
    pub(crate) deadline: Option<(Instant, Duration)>,
}

/// What one key gives a peer that has attached with it.
pub(super) struct Terms {
    pub(super) memory: Buffer<Volatile>,
    pub(super) access: Access,
    pub(super) atomics: AtomicRoute,
    /// What transports know the memory as. A narrowed key's part is exported on its own, so that a
    /// device holds the peer to it.
    export: RegionId,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it did not let go of a revoked region within {0:?}; it must call progress or wait, or the \
     revocation needs a later deadline"
)]
struct Unresponsive(Duration);

impl Regions {
    fn issue(&mut self) -> RegionId {
        self.issued += 1;
        RegionId(self.issued - 1)
    }

    /// The part of a live region that a key covers, and the rights that it gives.
    fn open(
        &mut self,
        name: Name,
        narrowing: &Narrowing,
    ) -> Result<(&mut Registered, Buffer<Volatile>, Access), Denial> {
        let region = match self.table.get_mut(&name.region) {
            Some(region) => region,
            None if name.region.0 < self.issued => return Err(Denial::Revoked),
            None => return Err(Denial::NotRegistered),
        };
        let Exposure { memory, access, .. } = &*region.exposure;
        let narrowed = narrowing.apply(memory.len() as u64, *access, region.secret);
        let proved = narrowed.filter(|&(_, secret)| secret == name.secret);
        let (part, _) = proved.ok_or(Denial::NotRegistered)?;
        let memory = match narrowing.is_empty() {
            _ if region.revoked.is_some() => return Err(Denial::Revoked),
            true => Some(memory.clone()),
            false => memory.part(part.offset as usize, part.len as usize),
        };
        Ok((region, memory.ok_or(Denial::NotRegistered)?, part.access))
    }

    /// The memory and rights for a peer that has not attached. Only a published region has any.
    pub(super) fn open_published(
        &mut self,
        peer: Peer,
        name: Name,
    ) -> Result<(Buffer<Volatile>, Access), Denial> {
        let (region, memory, access) = self.open(name, &Narrowing::default())?;
        if !memory.is_foreign() {
            return Err(Denial::NotRegistered);
        }
        region.callers.insert(peer);
        Ok((memory, access))
    }
}

impl Engine {
    pub(crate) fn add_region(&mut self, secret: u128, exposure: Arc<Exposure>) -> RegionId {
        let registered = Registered {
            exposure,
            secret,
            holders: BTreeSet::new(),
            callers: BTreeSet::new(),
            revoked: None,
        };
        let id = self.regions.issue();
        self.regions.table.insert(id, registered);
        id
    }

    /// Answers a peer that wants to use a region.
    pub(crate) fn attach(
        &mut self,
        peer: Peer,
        name: Name,
        narrowing: &Narrowing,
        wire: &mut impl Wire,
    ) {
        let Some(flow) = self.links.get_mut(peer).and_then(|it| it.open_flow()) else {
            return;
        };
        if flow.attached.len() >= MAX_ATTACHMENTS + MAX_OPERATIONS {
            return self.failed(peer, Violation::Flood.into());
        } else if flow.attached.contains_key(&name) {
            return self.failed(peer, Violation::Unexpected("attachment").into());
        }
        let answer = self.grant(peer, name, narrowing, wire);
        if let Some(flow) = self.links.flow(peer) {
            let answer = answer.map(|(grant, terms)| {
                flow.attached.insert(name, terms);
                grant
            });
            flow.tell(&mut self.shared, Frame::Attached(name, answer));
        }
    }

    fn grant(
        &mut self,
        peer: Peer,
        name: Name,
        narrowing: &Narrowing,
        wire: &mut impl Wire,
    ) -> Result<(Grant, Terms), Denial> {
        let transport = self.transport(peer).unwrap_or_default();
        let id = match narrowing.is_empty() {
            true => name.region,
            false => self.regions.issue(),
        };
        let (region, memory, access) = self.regions.open(name, narrowing)?;
        let export = (!memory.is_empty())
            .then(|| wire.export(id, &memory, access))
            .flatten();
        let offered = export.map_or(Atomics::None, |export| export.atomics);
        let by = *region.exposure.atomics_by.get_or_init(|| {
            let links = self.links.iter();
            let mut reachable = links.filter(|link| link.lifecycle.standing() != Standing::Ended);
            let alone = offered == Atomics::Transport
                && (self.shared.config.device_atomics
                    || reachable.all(|link| link.transport == transport));
            match alone {
                true => AtomicsBy::Transport(transport.0),
                false => AtomicsBy::Processor,
            }
        });
        let atomics = match (by, offered) {
            (AtomicsBy::Processor, Atomics::Processor) => AtomicRoute::Either,
            (AtomicsBy::Processor, _) => AtomicRoute::Frames,
            (AtomicsBy::Transport(by), Atomics::Transport) if by == transport.0 => {
                AtomicRoute::TicketOnly
            }
            (AtomicsBy::Transport(_), _) => AtomicRoute::Refused,
        };
        region.holders.insert((peer, name.secret));
        let grant = Grant {
            len: memory.len() as u64,
            access,
            atomics,
            ticket: export.map(|export| export.ticket),
        };
        let terms = Terms {
            memory,
            access,
            atomics,
            export: id,
        };
        Ok((grant, terms))
    }

    /// An id for the completion of a revocation.
    pub(crate) fn next_op_id(&mut self) -> OpId {
        self.shared.serial.next()
    }

    /// Asks every attached peer to stop using the region. It is released when they all have.
    pub(crate) fn revoke(&mut self, id: RegionId, revocation: Revocation) {
        let region = self.regions.table.get_mut(&id);
        let Some(region) = region.filter(|it| it.revoked.is_none()) else {
            return;
        };
        region.revoked = Some(revocation);
        for peer in std::mem::take(&mut region.callers) {
            if let Some(flow) = self.links.flow(peer) {
                flow.stop_serving(&mut self.shared, id);
            }
        }
        if region.holders.is_empty() {
            self.shared.deferred.push_back(Deferred::Unexport(id));
        } else if let Some((deadline, _)) = revocation.deadline {
            self.regions.deadlines.insert((deadline, id));
        }
        for &(peer, secret) in &region.holders {
            if let Some(flow) = self.links.get_mut(peer).and_then(|it| it.open_flow()) {
                let name = Name { region: id, secret };
                flow.tell(&mut self.shared, Frame::Revoke(name));
                flow.revoking.insert(name, self.shared.now);
            }
        }
    }

    /// Whether this is a revocation that has not completed.
    pub(super) fn is_revoking(&self, id: OpId) -> bool {
        let regions = self.regions.table.values();
        let mut reports = regions.filter_map(|region| region.revoked?.report);
        reports.any(|report| report == id)
    }

    pub(crate) fn revocation_deadline(&self) -> Option<Instant> {
        self.regions.deadlines.first().map(|first| first.0)
    }

    /// Cuts off the peers that hold up a revocation past its deadline.
    pub(crate) fn enforce_revocations(&mut self, now: Instant) {
        while self.revocation_deadline().is_some_and(|due| due <= now)
            && let Some((_, id)) = self.regions.deadlines.pop_first()
            && let Some(region) = self.regions.table.get(&id)
            && let Some((_, timeout)) = region.revoked.and_then(|it| it.deadline)
        {
            for (peer, _) in region.holders.clone() {
                self.failed(peer, Unresponsive(timeout).into());
            }
        }
    }

    pub(super) fn on_detached(&mut self, peer: Peer, name: Name) -> Result<(), Violation> {
        let terms = self.links.flow(peer).and_then(|flow| {
            flow.revoking.remove(&name);
            flow.attached.remove(&name)
        });
        self.detach(
            peer,
            name,
            terms.ok_or(Violation::Unexpected("detachment"))?,
        );
        Ok(())
    }

    /// Detaches a peer that is gone from every region.
    pub(super) fn detach_everywhere(&mut self, peer: Peer, attached: BTreeMap<Name, Terms>) {
        for (name, terms) in attached {
            self.detach(peer, name, terms);
        }
    }

    fn detach(&mut self, peer: Peer, name: Name, terms: Terms) {
        let deferred = &mut self.shared.deferred;
        if terms.export != name.region {
            deferred.push_back(Deferred::Unexport(terms.export));
        }
        if let Some(region) = self.regions.table.get_mut(&name.region) {
            region.holders.remove(&(peer, name.secret));
            if region.revoked.is_some() && region.holders.is_empty() {
                deferred.push_back(Deferred::Unexport(name.region));
            }
        }
    }

    /// Hands back a region that no peer and no transport uses any more.
    pub(crate) fn release_region(&mut self, id: RegionId) {
        let Some(region) = self.regions.table.remove(&id) else {
            return;
        };
        let Revocation { report, deadline } = region.revoked.unwrap_or_default();
        if let Some((deadline, _)) = deadline {
            self.regions.deadlines.remove(&(deadline, id));
        }
        if let Some(id) = report {
            let buffer = match region.exposure.is_callers {
                true => Arc::into_inner(region.exposure).and_then(|it| it.memory.into_stable()),
                false => Some(Buffer::default()),
            };
            self.shared.notices.push_back(Notice::Completed(Completion {
                id,
                peer: None,
                result: Ok(()),
                previous: None,
                context: 0,
                withheld: buffer.is_none(),
                buffer: buffer.unwrap_or_default(),
            }));
        }
    }
}
