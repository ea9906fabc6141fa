//! Connections that wait for one side's `add_procs`: making that call, or warning of them.
//!
//! A wait is counted in checks that this node made, and not in time, so that a node which was
//! itself busy does not blame its peers.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Node;
use crate::help::show;
use crate::protocol::Notice;
use crate::transport::NodeId;
use crate::{Address, HELP, Peer};

/// How many checks make up `btl.connect_warning`.
const CHECKS: u32 = 4;

pub(super) struct Unanswered {
    pub(super) own_address: Address,
    admits_callers: bool,
    /// The addresses that callers have sent, and that are yet to be added.
    introduced: Vec<Address>,
    /// The peers that this node is calling, each with the checks that it has been through.
    calls: BTreeMap<Peer, u32>,
    /// The nodes that are calling this one, and are not its peers.
    callers: BTreeMap<NodeId, Caller>,
    next_check: Option<Instant>,
}

#[derive(Default)]
struct Caller {
    checks: u32,
    /// Whether its transport has asked about it since the last check, as it does while it waits.
    is_waiting: bool,
}

impl Unanswered {
    pub(super) fn new(own_address: Address, admits_callers: bool) -> Self {
        Self {
            own_address,
            admits_callers,
            introduced: Vec::new(),
            calls: BTreeMap::new(),
            callers: BTreeMap::new(),
            next_check: None,
        }
    }

    pub(super) fn wants_address(&self, node: NodeId) -> bool {
        self.admits_callers && self.callers.contains_key(&node)
    }

    pub(super) fn introduce(&mut self, address: Address) {
        if self.wants_address(address.identity().node()) {
            self.introduced.push(address);
        }
    }

    pub(super) fn stop_admitting(&mut self) {
        self.admits_callers = false;
        self.introduced.clear();
    }

    pub(super) fn note_call(&mut self, peer: Peer) {
        self.calls.entry(peer).or_default();
    }

    pub(super) fn note_caller(&mut self, node: NodeId, is_waiting: bool) {
        match is_waiting {
            true => self.callers.entry(node).or_default().is_waiting = true,
            false => drop(self.callers.remove(&node)),
        }
    }

    pub(super) fn note_end(&mut self, peer: Peer) {
        self.calls.remove(&peer);
    }

    pub(super) fn callers(&self) -> impl Iterator<Item = NodeId> {
        self.callers.keys().copied()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_check
    }
}

impl Node {
    pub(super) fn add_introduced(&mut self) {
        for address in std::mem::take(&mut self.unanswered.introduced) {
            // It may have called at several addresses, or been added meanwhile.
            if self.engine.current(address.identity().node()).is_none() {
                match self.add_addresses(std::slice::from_ref(&address)) {
                    Ok(peers) => self.engine.notify(Notice::Admitted(peers[0])),
                    Err(error) => {
                        let node = address.identity();
                        show!(&self.help, HELP, "caller could not be added", node, error);
                    }
                }
            }
        }
    }

    /// Call it after the transports' `service`, in which they ask about waiting callers.
    pub(super) fn check_unanswered(&mut self, now: Instant) {
        let (waits, time) = (&mut self.unanswered, self.engine.config().connect_warning);
        let is_due = waits.next_check.take_if(|due| *due <= now).is_some();
        if is_due {
            let waited = format!("{time:?}");
            let is_long = |checks: &mut u32| {
                *checks = checks.saturating_add(1);
                *checks == CHECKS
            };
            waits.calls.retain(|&peer, checks| {
                let path = self.paths.get(peer);
                let path = path.filter(|_| self.engine.is_connecting(peer));
                if let Some(path) = path.filter(|_| is_long(checks)) {
                    let node = path.address.identity();
                    let transport = self.transports.get(path.passed_over.len());
                    let state = transport.and_then(|it| it.module.describe(peer));
                    let state = state.unwrap_or_else(|| "not connected yet".into());
                    let own = self.address.identity().node();
                    show!(
                        &self.help,
                        HELP,
                        "peer does not answer",
                        own,
                        peer,
                        node,
                        state,
                        waited
                    );
                }
                path.is_some()
            });
            waits.callers.retain(|node, caller| {
                if caller.is_waiting && is_long(&mut caller.checks) {
                    let own = self.address.identity().node();
                    show!(
                        &self.help,
                        HELP,
                        "caller was never added",
                        own,
                        node,
                        waited
                    );
                }
                std::mem::take(&mut caller.is_waiting)
            });
        }
        if !(waits.calls.is_empty() && waits.callers.is_empty()) {
            waits.next_check.get_or_insert(now + time / CHECKS);
            if is_due {
                self.reconsider_callers();
            }
        }
    }
}
