//! A node's own regions: who is attached to each, and on what terms.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};

use super::frame::{AtomicRoute, Denial, Frame, Grant, Place};
use super::lifecycle::Standing;
use super::links::TransportId;
use super::{Deferred, Engine, Notice, Violation, Wire};
use crate::process::Process;
use crate::region::Span;
use crate::transport::{Atomics, Memory, NodeId, RegionId};
use crate::{Access, Completion, OpId, Peer, Region, RegionKey};

pub(super) struct Regions {
    table: BTreeMap<RegionId, Registered>,
    issued: u64,
    dropped: (Sender<RegionId>, Receiver<RegionId>),
}

struct Registered {
    memory: Memory,
    key: RegionKey,
    /// The peers that are attached, each with the way its atomics go.
    holders: BTreeMap<Peer, AtomicRoute>,
    /// Who does the atomics. The first peer to attach settles it, since a device's atomics and
    /// the processor's are not atomic with each other.
    atomics_by: Option<AtomicsBy>,
    revoked: Option<Revoked>,
}

#[derive(Clone, Copy, PartialEq)]
enum AtomicsBy {
    Processor,
    Transport(TransportId),
}

#[derive(Clone, Copy)]
struct Revoked {
    /// The operation to complete, unless the region was simply dropped.
    report: Option<OpId>,
}

impl Regions {
    pub(super) fn new() -> Self {
        Self {
            table: BTreeMap::new(),
            issued: 0,
            dropped: mpsc::channel(),
        }
    }

    fn add(
        &mut self,
        owner: NodeId,
        secret: u64,
        memory: Memory,
        access: Access,
        process: Process,
    ) -> Region {
        let (region, len) = (RegionId(self.issued), memory.len() as u64);
        let key = RegionKey {
            owner,
            region,
            secret,
            len,
            access,
        };
        self.issued += 1;
        let registered = Registered {
            memory: memory.clone(),
            key,
            holders: BTreeMap::new(),
            atomics_by: None,
            revoked: None,
        };
        self.table.insert(region, registered);
        Region {
            key,
            memory,
            dropped: self.dropped.0.clone(),
            process,
        }
    }

    /// The memory for an operation that a peer asks for in frames. An honest peer has made the
    /// same checks, so a failure is a violation.
    pub(super) fn reach(
        &self,
        peer: Peer,
        place: Place,
        len: u64,
        needs: Access,
    ) -> Result<&Memory, Violation> {
        let region = self.table.get(&place.region).ok_or(Violation::Trespass)?;
        let atomics = region.holders.get(&peer).ok_or(Violation::Trespass)?;
        let span = Span {
            offset: place.offset,
            len,
            needs,
        };
        let mixed = needs == Access::ATOMIC
            && matches!(atomics, AtomicRoute::TicketOnly | AtomicRoute::Refused);
        match span.check(region.key.len, region.key.access) {
            Ok(()) if len > 0 && !mixed => Ok(&region.memory),
            _ => Err(Violation::Trespass),
        }
    }
}

impl Engine {
    /// Answers a peer that wants to use a region.
    pub(crate) fn attach(&mut self, peer: Peer, id: RegionId, secret: u64, wire: &mut impl Wire) {
        self.revoke_dropped();
        let Some(transport) = self
            .links
            .get(peer)
            .filter(|link| link.lifecycle.is_open())
            .map(|link| link.transport)
        else {
            return;
        };
        let answer = match self.regions.table.get_mut(&id) {
            None if id.0 < self.regions.issued => Err(Denial::Revoked),
            None => Err(Denial::NotRegistered),
            Some(region) if region.key.secret != secret => Err(Denial::NotRegistered),
            Some(region) if region.revoked.is_some() => Err(Denial::Revoked),
            Some(region) => {
                let RegionKey { len, access, .. } = region.key;
                let export = (len > 0)
                    .then(|| wire.export(id, &region.memory, access))
                    .flatten();
                let offered = export.map_or(Atomics::None, |export| export.atomics);
                let mut reachable =
                    (self.links.iter()).filter(|link| link.lifecycle.standing() != Standing::Ended);
                let by = *region.atomics_by.get_or_insert_with(|| {
                    let alone = offered == Atomics::Transport
                        && (self.shared.config.device_atomics
                            || reachable.all(|link| link.transport == transport));
                    if alone {
                        AtomicsBy::Transport(transport)
                    } else {
                        AtomicsBy::Processor
                    }
                });
                let atomics = match (by, offered) {
                    (AtomicsBy::Processor, Atomics::Processor) => AtomicRoute::Either,
                    (AtomicsBy::Processor, _) => AtomicRoute::Frames,
                    (AtomicsBy::Transport(by), Atomics::Transport) if by == transport => {
                        AtomicRoute::TicketOnly
                    }
                    (AtomicsBy::Transport(_), _) => AtomicRoute::Refused,
                };
                region.holders.insert(peer, atomics);
                Ok(Grant {
                    len,
                    access,
                    atomics,
                    ticket: export.map(|export| export.ticket),
                })
            }
        };
        self.tell(peer, Frame::Attached(id, answer));
    }

    pub(crate) fn add_region(
        &mut self,
        owner: NodeId,
        secret: u64,
        memory: Memory,
        access: Access,
    ) -> Region {
        self.regions
            .add(owner, secret, memory, access, self.shared.process)
    }

    /// Starts revoking a region, and returns the id of the completion.
    pub(crate) fn revoke_region(&mut self, id: RegionId) -> OpId {
        let report = self.shared.serial.next();
        self.revoke(id, Some(report));
        report
    }

    /// Asks every attached peer to stop using the region. It is released when they all have.
    fn revoke(&mut self, id: RegionId, report: Option<OpId>) {
        let Some(region) = self
            .regions
            .table
            .get_mut(&id)
            .filter(|r| r.revoked.is_none())
        else {
            return;
        };
        region.revoked = Some(Revoked { report });
        if region.holders.is_empty() {
            self.shared.deferred.push_back(Deferred::Unexport(id));
        }
        for peer in region.holders.keys().copied().collect::<Vec<_>>() {
            self.tell(peer, Frame::Revoke(id));
            if let Some(flow) = self.links.flow(peer) {
                flow.revoking.insert(id, self.shared.now);
            }
        }
    }

    pub(crate) fn revoke_dropped(&mut self) {
        while let Ok(id) = self.regions.dropped.1.try_recv() {
            self.revoke(id, None);
        }
    }

    pub(super) fn on_detached(&mut self, peer: Peer, id: RegionId) -> Result<(), Violation> {
        let region = self
            .regions
            .table
            .get_mut(&id)
            .filter(|region| region.revoked.is_some());
        let region = region.filter(|region| region.holders.contains_key(&peer));
        let region = region.ok_or(Violation::Unexpected("detachment"))?;
        self.shared.deferred.extend(region.detach(peer));
        if let Some(flow) = self.links.flow(peer) {
            flow.revoking.remove(&id);
        }
        Ok(())
    }

    /// Detaches a peer that is gone from every region.
    pub(super) fn detach_everywhere(&mut self, peer: Peer) {
        let released = self
            .regions
            .table
            .values_mut()
            .filter_map(|region| region.detach(peer));
        self.shared.deferred.extend(released);
    }

    /// Hands back a region that no peer and no transport uses any more.
    pub(crate) fn release_region(&mut self, id: RegionId) {
        if let Some(region) = self.regions.table.remove(&id)
            && let Some(Revoked { report: Some(id) }) = region.revoked
        {
            self.shared.notices.push_back(Notice::Completed(Completion {
                id,
                peer: None,
                result: Ok(()),
                previous: None,
                buffer: region.memory.into_buffer(),
            }));
        }
    }

    fn tell(&mut self, peer: Peer, frame: Frame) {
        if let Some(flow) = self.links.get_mut(peer).and_then(|it| it.open_flow()) {
            flow.tell(&mut self.shared, frame);
        }
    }
}

impl Registered {
    fn detach(&mut self, peer: Peer) -> Option<Deferred> {
        self.holders.remove(&peer)?;
        (self.revoked.is_some() && self.holders.is_empty())
            .then_some(Deferred::Unexport(self.key.region))
    }
}
