//! The open transport, as the node sees it.

mod connections;
mod progress;
mod rails;
#[cfg(test)]
mod tests;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use btl::help::{Help, show};
use btl::transport::connect::{
    ConnectError, Connector, Interfaces, PEER_TIMEOUT, drop_after_close,
};
use btl::transport::{
    Cause, Context, Identity, Label, Module, PeerMap, Proc, Reach, ServiceRoute, Sink, Ticket, Work,
};
use btl::{Buffer, OpId, Peer, Rail};
use bytes::{Buf, BufMut};

use crate::connection::Shared;
use crate::endpoint::Endpoint;
use crate::poller::Poller;
use crate::record::{self, MAX_FRAME, OfferId};
use crate::settings::{self, Settings};
use crate::{HELP, TcpError, diagnose, zero_copy};

/// The version of the address and of the records.
const VERSION: u8 = 4;

/// What is kept of a peer, connected or not.
#[derive(Debug)]
struct PeerEntry {
    /// The longer of the two nodes' `btl.peer_timeout`, since a paused peer probes at its own pace.
    timeout: Duration,
    /// Whether this node has the lower id.
    is_lower: bool,
    /// This side opens the spare rails, and has not done so yet.
    must_open_rails: bool,
    /// Chunks for it may go by reference.
    zero_copy: bool,
    /// The peer is lost, and its endpoint is kept only for the landings in it.
    lost: bool,
    endpoint: Option<Box<Endpoint>>,
}

#[derive(Debug, Default)]
struct Peers(PeerMap<PeerEntry>);

impl Peers {
    #[inline]
    fn connected(&mut self, peer: Peer) -> Option<&mut Endpoint> {
        let entry = self.0.get_mut(peer).filter(|entry| !entry.lost)?;
        entry.endpoint.as_deref_mut()
    }
}

#[derive(Debug)]
pub(crate) struct TcpModule {
    identity: Identity,
    help: Help,
    interfaces: Interfaces,
    connector: Connector,
    peers: Peers,
    shared: Shared,
    /// The peers with work that no event on a socket will announce.
    pending: Vec<Peer>,
    next_liveness_check: Option<Instant>,
}

impl TcpModule {
    pub(crate) fn open(context: &Context<'_>) -> Result<Self, ConnectError> {
        let interfaces = settings::interfaces(context.params)?;
        let settings = Settings::new(context.params);
        for finding in diagnose::capped_buffers(settings.sizes) {
            let (param, detail, remedy) = (
                finding.subject,
                finding.detail,
                finding.remedy.unwrap_or_default(),
            );
            show!(
                context.help,
                HELP,
                "buffer size capped",
                param,
                detail,
                remedy
            );
        }
        let connector = Connector::tcp_with(context, interfaces.clone(), settings.sizes)?;
        let poller = Poller::new(connector.descriptor(), Instant::now())
            .map_err(|error| ConnectError::system("create an epoll descriptor", error))?;
        Ok(Self {
            identity: context.identity.clone(),
            help: context.help.clone(),
            interfaces,
            connector,
            peers: Peers::default(),
            shared: Shared::new(
                settings,
                context.params.get(&PEER_TIMEOUT),
                poller,
                context.clock.clone(),
            ),
            pending: Vec::new(),
            next_liveness_check: None,
        })
    }

    fn add(&mut self, proc: &Proc<'_>) -> Reach {
        let mut from = proc.address;
        let (found, expected) = (from.try_get_u8().map_err(ConnectError::from)?, VERSION);
        if found != expected {
            return Err(TcpError::Version { found, expected }.into());
        }
        let timeout =
            Duration::from_millis(from.try_get_u32_le().map_err(ConnectError::from)?.into());
        // A service and its client are connected already, and have no other rails.
        let is_member = proc.identity.node().is_member();
        if is_member {
            (self.connector).add(proc.peer, proc.identity, from, proc.round)?;
        }
        let is_lower = self.identity.node() < proc.identity.node();
        let entry = PeerEntry {
            timeout: timeout.max(self.shared.peer_timeout),
            is_lower,
            must_open_rails: is_member && is_lower,
            // A hostile client could acknowledge spliced pages unread, and read them after their
            // reuse.
            zero_copy: self.shared.settings.zero_copy
                && !proc.identity.node().is_client()
                && zero_copy::is_safe_between(&self.identity, proc.identity),
            lost: false,
            endpoint: None,
        };
        self.peers.0.insert(proc.peer, entry);
        Ok(())
    }

    #[inline]
    fn send_frame(&mut self, peer: Peer, label: Label, payload: &[u8], more: bool) -> bool {
        let Some(endpoint) = self.peers.connected(peer) else {
            return false;
        };
        if !endpoint.main().has_room(&self.shared) {
            // The socket may have made room since it last refused bytes.
            endpoint.flush(&mut self.shared);
        }
        let fits = endpoint.main().has_room(&self.shared) && payload.len() <= MAX_FRAME;
        if fits {
            let header = record::frame_header(label, payload.len());
            endpoint.send(header, payload, more, &mut self.shared);
        } else {
            self.shared.traffic.stalls += 1;
        }
        endpoint.mark_pending(&mut self.pending);
        fits
    }
}

impl Module for TcpModule {
    fn address(&self) -> Vec<u8> {
        let mut address = vec![VERSION];
        address.put_u32_le(self.shared.peer_timeout.as_millis() as u32);
        address.extend(self.connector.address());
        address
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        Ok(procs.iter().map(|proc| self.add(proc)).collect())
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)> {
        let mut landings = Vec::new();
        for &peer in peers {
            self.connector.forget(peer);
            if let Some(mut endpoint) = self.peers.0.remove(peer).and_then(|entry| entry.endpoint) {
                endpoint.hang_up(&mut self.shared);
                landings.extend(endpoint.bulk.into_landings());
            }
        }
        landings
    }

    fn connect(&mut self, peer: Peer) {
        self.connector.connect(peer);
    }

    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.send_frame(peer, label, payload, false)
    }

    fn send_more(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.send_frame(peer, label, payload, true)
    }

    fn flush(&mut self, peer: Peer) -> bool {
        self.peers.connected(peer).is_some_and(|endpoint| {
            let flushed = endpoint.flush(&mut self.shared);
            endpoint.mark_pending(&mut self.pending);
            flushed
        })
    }

    fn is_drained(&mut self, peer: Peer) -> bool {
        self.peers.connected(peer).is_some_and(Endpoint::is_drained)
    }

    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink) {
        if let Some(endpoint) = self.peers.connected(peer) {
            endpoint.read_all(&mut self.shared, sink);
            endpoint.mark_pending(&mut self.pending);
            self.check_peer(peer, sink);
        }
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        let due = self.shared.poller.is_due();
        if !due && self.pending.is_empty() && self.shared.poller.hot_count() == 0 {
            return false;
        }
        self.poll_once(due, sink)
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.poll(sink);
        self.service_connector(now, sink);
        if self
            .next_liveness_check
            .take_if(|due| *due <= now)
            .is_some()
        {
            self.check_liveness(now);
        }
        if self.shared.next_report.take_if(|due| *due <= now).is_some() {
            self.report_rails();
        }
        self.check(sink);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.poller.descriptor()
    }

    fn deadline(&self) -> Option<Instant> {
        let timers = [
            self.connector.deadline(),
            self.next_liveness_check,
            self.shared.next_report,
        ];
        timers.into_iter().flatten().min()
    }

    fn arm(&mut self) -> bool {
        self.write_pending();
        self.for_each_hot(|connection, shared| {
            connection.poll_state.end_streak();
            connection.update_interest(shared);
        });
        // Epoll is level-triggered, so whatever came before this makes the descriptor readable too.
        !std::mem::take(&mut self.shared.made_room) && self.pending.is_empty()
    }

    fn offer(&mut self, peer: Peer, id: OpId, source: Buffer) -> Option<Ticket> {
        let offer = self.peers.connected(peer)?.bulk.offer(id, source);
        self.open_rails(peer);
        Ticket::new(&offer.0.to_le_bytes())
    }

    fn withdraw(&mut self, peer: Peer, id: OpId) {
        if let Some(endpoint) = self
            .peers
            .0
            .get_mut(peer)
            .and_then(|it| it.endpoint.as_mut())
        {
            endpoint.bulk.withdraw(id);
        }
    }

    fn start(
        &mut self,
        peer: Peer,
        id: OpId,
        ticket: &Ticket,
        offset: u64,
        work: Work,
    ) -> Result<(), Work> {
        let endpoint = self
            .peers
            .0
            .get_mut(peer)
            .and_then(|it| it.endpoint.as_mut());
        let (Some(endpoint), Ok(offer)) = (endpoint, <[u8; 8]>::try_from(&ticket[..])) else {
            return Err(work);
        };
        let Work::Get(landing) = work else {
            return Err(work);
        };
        let offer = OfferId(u64::from_le_bytes(offer));
        endpoint.bulk.fetch(id, offer, offset, landing);
        if let Some(endpoint) = self.peers.connected(peer) {
            endpoint.request(&mut self.shared);
            endpoint.mark_pending(&mut self.pending);
            self.open_rails(peer);
        }
        Ok(())
    }

    fn service_route(&self) -> ServiceRoute {
        ServiceRoute::Socket(self.shared.settings.sizes)
    }

    fn adopt(&mut self, peer: Peer, socket: OwnedFd, sink: &mut dyn Sink) {
        self.establish(peer, socket, self.shared.clock.now(), sink);
    }

    fn describe(&self, peer: Peer) -> Option<String> {
        self.connector.describe(peer)
    }

    fn rails(&self, peer: Peer) -> Vec<Rail> {
        let endpoint = self.peers.0.get(peer).and_then(|it| it.endpoint.as_ref());
        endpoint.map_or(Vec::new(), |endpoint| endpoint.rails(&self.shared))
    }

    fn facts(&self) -> Vec<(String, String)> {
        self.connector.facts()
    }

    fn counters(&self) -> Vec<(String, u64)> {
        let retries = ("retries".to_owned(), self.connector.retries());
        let by_reference = ("zero_copy_bytes".to_owned(), self.shared.splicer.bytes);
        self.shared
            .traffic
            .counters()
            .chain([by_reference, retries])
            .collect()
    }
}

impl Drop for TcpModule {
    fn drop(&mut self) {
        let peers: Vec<Peer> = self.peers.0.iter().map(|(peer, _)| peer).collect();
        self.del_procs(&peers);
        for mut spliced in self.shared.spliced.drain(..) {
            if spliced.is_in_use() {
                drop_after_close(spliced.sockets, spliced.sources);
            }
        }
    }
}
