//! An open transport: the contract between it and the node.

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Instant;

use super::socket_sizes::SocketSizes;
use super::{Cause, Export, Identity, Label, RegionId, Round, Sink, Ticket, Volatile, Work};
use crate::{Access, Buffer, OpId, Peer, Rail};

/// An open transport.
///
/// It carries *frames*, each a [`Label`] and a payload, to the peers it holds: once, intact and
/// in order, within bounded memory. The node builds everything else on that, so the methods
/// without a default make a complete transport. The others let it move bulk data faster.
///
/// No method blocks or panics, whatever a peer does. Calls come from one thread at a time.
///
/// # The life of a peer
///
/// 1. [`add_procs`](Module::add_procs) takes it on, with no connection yet.
/// 2. The node calls [`connect`](Module::connect), or the peer calls in and [`Sink::admit`]
///    accepts it, or both at once.
/// 3. On each side the module reports [`Sink::connected`]. Frames may flow.
/// 4. If the connection cannot be made, breaks or is closed by the peer, the module delivers the
///    frames that did arrive and then reports [`Sink::failed`], once.
/// 5. [`del_procs`](Module::del_procs) releases it, at any point after step 1.
///
/// A peer that is alive but calls nothing has not failed, at any step. The peer may be this very
/// node, if `add_procs` accepts it; two ends are then one, and one `connected` is due.
pub trait Module: Any + Send {
    /// What peers need in order to reach this module; they get it as [`Proc::address`].
    ///
    /// Start it with a version, and keep it short: a whole address has at most 4096 bytes.
    fn address(&self) -> Vec<u8>;

    /// Takes on the peers that this transport can reach, and answers for each of `procs` in turn.
    ///
    /// On error the module is exactly as it was before the call.
    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause>;

    /// Drops the peers at once and releases all they used; their other ends report failure.
    ///
    /// Draining is the node's business and is over by now. Nothing more is reported about these
    /// peers, and neither they nor a device may touch the memory of their offers and [`Work`]
    /// after this returns, unless the module keeps that memory for as long. It returns the landings
    /// of their unfinished [`Work::Get`]s; one that it keeps is reported as withheld.
    ///
    /// It may keep no [borrowed](Buffer::is_borrowed) buffer, or the process is aborted. A peer's
    /// read of one that is still under way must then fail.
    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, Buffer)>;

    /// Starts connecting to a peer, unless a connection is there or on its way.
    ///
    /// [`service`](Module::service) is called soon afterwards.
    fn connect(&mut self, peer: Peer);

    /// Takes one frame of at most [`Limits::max_frame`](super::Limits::max_frame) bytes for a connected peer.
    ///
    /// Answers `false` if there is no room now, or the connection has broken. The node offers the
    /// frame again after each `progress`, and [`arm`](Module::arm) must see to it that room, once
    /// made, wakes the node.
    ///
    /// If the connection has room, the frame and those before it have left when this returns.
    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool;

    /// [`send`](Module::send), but the frame may be held back so that it shares a write or a
    /// packet with the next. A `send` or a [`flush`](Module::flush) for the peer follows.
    fn send_more(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.send(peer, label, payload)
    }

    /// [`send`](Module::send) of a payload in two parts, for a module that can tell that a frame has
    /// wholly left. With `false`, which is the default, none of it has been taken.
    fn send_now(&mut self, _peer: Peer, _label: Label, _payload: [&[u8]; 2]) -> bool {
        false
    }

    /// Sends what is held back for a connected peer, [`Work`] included, and answers whether every
    /// frame has now left this process. What finds no room goes in a later `progress`.
    fn flush(&mut self, peer: Peer) -> bool;

    /// Whether the peer's side holds every frame that has left, so that its
    /// [`poll_peer`](Module::poll_peer) would find them even if the peer were deleted now.
    ///
    /// This must come true without the peer's application calling anything, unless the buffers
    /// between the two are full. The node asks at least once a millisecond while it waits.
    fn is_drained(&mut self, peer: Peer) -> bool;

    /// Hands `sink` every frame that this side holds from one connected peer, and takes in any room
    /// that the peer has made. It reports nothing about other peers.
    ///
    /// The node calls it when a send finds no room, and before it lets go of the peer.
    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink);

    /// Whether the other end of a connection is still there. If not, [`Sink::failed`] is due.
    ///
    /// It may ask the kernel. The default suits a module whose `poll_peer` finds the end itself.
    fn is_alive(&mut self, _peer: Peer) -> bool {
        true
    }

    /// The fast path: sends what has found room, and hands `sink` what has arrived or finished.
    ///
    /// It does a bounded amount of work and answers whether it did any. The node calls it in a
    /// tight loop, but only while some peer of this module is connecting or connected.
    fn progress(&mut self, sink: &mut dyn Sink) -> bool;

    /// The slow path: listeners, handshakes, timers, and whatever else made
    /// [`descriptor`](Module::descriptor) readable.
    ///
    /// The node calls it when the descriptor is readable or [`deadline`](Module::deadline) has
    /// passed, straight after sleeping and otherwise every few milliseconds. It also calls it
    /// when an answer of [`Admission::Later`](super::Admission::Later) may have changed.
    fn service(&mut self, now: Instant, sink: &mut dyn Sink);

    /// A descriptor, the same for the module's whole life, that is readable when it needs a call.
    ///
    /// `service` and `progress` between them must clear it.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// When [`service`](Module::service) is due even if nothing happens.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Prepares for sleep: asks for a wake-up, and then looks once more.
    ///
    /// Answers `true` if anything that gives `progress` work from now on, or makes room for a
    /// frame that `send` refused, will make the descriptor readable. Answers `false` if that has
    /// already happened. The next `progress` or `service` may withdraw the request.
    fn arm(&mut self) -> bool;

    /// Opens `source` for the peer to fetch with a [`Work::Get`] on the returned ticket.
    ///
    /// The node calls it for messages of [`Limits::fetch_from`](super::Limits::fetch_from) bytes or more. With `None` it
    /// sends the message in frames instead. The module keeps `source` until
    /// [`withdraw`](Module::withdraw) or `del_procs`.
    fn offer(&mut self, _peer: Peer, _id: OpId, _source: Buffer) -> Option<Ticket> {
        None
    }

    /// Ends an offer, after the peer has fetched or declined it.
    fn withdraw(&mut self, _peer: Peer, _id: OpId) {}

    /// Opens a region to a peer, which gets the ticket and uses it without this node's help.
    ///
    /// With `None` the node serves the peer's operations through frames instead. The module keeps
    /// a clone of `memory` until [`unexport`](Module::unexport).
    fn export(
        &mut self,
        _peer: Peer,
        _region: RegionId,
        _memory: &Buffer<Volatile>,
        _access: Access,
    ) -> Option<Export> {
        None
    }

    /// Opens a region to all peers at once. The ticket travels in the region's key, and goes
    /// straight to their modules' [`start`](Module::start).
    ///
    /// With `None` the node serves their operations through frames. Peers are not asked before
    /// [`unexport`](Module::unexport), so the module must itself keep them off the memory after
    /// that, or keep its clone of `memory` until they are done.
    fn publish(
        &mut self,
        _region: RegionId,
        _memory: &Buffer<Volatile>,
        _access: Access,
    ) -> Option<Ticket> {
        None
    }

    /// Closes a region, exported or published by this module or not. No peer that it was exported
    /// to uses it any more.
    fn unexport(&mut self, _region: RegionId) {}

    /// Decides how to use the ticket of a region of `len` bytes that the peer has exported.
    fn import(&mut self, _peer: Peer, _ticket: &Ticket, _len: usize, _access: Access) -> Import {
        Import::Frames
    }

    /// Whether the peer's module has deleted this node. If so, [`Sink::failed`] is due.
    ///
    /// The node asks before each access to [`Import::Mapped`] memory, so it should cost no more
    /// than a load. A module that maps nothing need not know.
    fn has_deleted(&self, _peer: Peer) -> bool {
        false
    }

    /// Starts `work` at `offset` in what the peer offered, exported or published under `ticket`.
    ///
    /// It ends in one [`Sink::finished`], or in `del_procs`. The module may hold work back until
    /// `flush`, queues what it cannot start yet, and may finish work in any order. If the fetch of
    /// an offered message fails, or work on a published region, the node uses frames. Lengths are
    /// above 0, and the node has checked bounds, alignment and access against what the peer
    /// declared; the ticket is the peer's word and unchecked. The default suits a module that
    /// issues no tickets: it hands the work back.
    fn start(
        &mut self,
        _peer: Peer,
        _id: OpId,
        _ticket: &Ticket,
        _offset: u64,
        work: Work,
    ) -> Result<(), Work> {
        Err(work)
    }

    /// How the transport connects a [service](crate::service) and its client, if it does.
    fn service_route(&self) -> ServiceRoute {
        ServiceRoute::None
    }

    /// For [`ServiceRoute::Socket`]: makes this socket the peer's connection, and reports
    /// [`Sink::connected`]. It is set up like the TCP sockets of a
    /// [`Connector`](super::connect::Connector).
    fn adopt(&mut self, _peer: Peer, _socket: OwnedFd, _sink: &mut dyn Sink) {}

    /// How far connecting to a peer has come, in words, for the node's snapshot.
    fn describe(&self, _peer: Peer) -> Option<String> {
        None
    }

    /// The links that serve a connected peer, or were meant to, for [`Route::rails`](crate::Route).
    fn rails(&self, _peer: Peer) -> Vec<Rail> {
        Vec::new()
    }

    /// What the module found and chose when it opened, as pairs of subject and text.
    fn facts(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Named running totals for the whole module, such as `retries`.
    fn counters(&self) -> Vec<(String, u64)> {
        Vec::new()
    }
}

/// How a transport connects peers whose ids are not [members'](super::NodeId::is_member).
///
/// To serve them it must let none reach memory but what was offered or exported to that very peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServiceRoute {
    /// It is not offered such peers.
    None,
    /// The client calls, through a [`Connector`](super::connect::Connector).
    Call,
    /// Both sides [`adopt`](Module::adopt) the TCP connection to the service's port, which is made with
    /// these sizes.
    Socket(SocketSizes),
}

/// A peer that [`Module::add_procs`] is asked to take on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Proc<'a> {
    /// The handle under which node and module speak of it.
    pub peer: Peer,
    /// Who and where it is.
    pub identity: &'a Identity,
    /// What its module of this transport gave as [`Module::address`].
    pub address: &'a [u8],
    /// To be presented when connecting to it, for its [`Sink::admit`].
    pub round: Round,
}

#[cfg(any(test, feature = "testing"))]
impl<'a> Proc<'a> {
    /// A peer that is added for the first time, for testing a module on its own.
    pub fn for_tests(peer: Peer, identity: &'a Identity, address: &'a [u8]) -> Self {
        Self {
            peer,
            identity,
            address,
            round: Round(0),
        }
    }
}

/// A module's answer about one [`Proc`]: it now holds the peer, or why it cannot reach it.
pub type Reach = Result<(), Cause>;

/// How a region that a peer exported is reached.
#[derive(Debug)]
#[non_exhaustive]
pub enum Import {
    /// Through frames, served by the peer's node.
    Frames,
    /// Through [`Module::start`].
    Native,
    /// By loads and stores on this mapping of it.
    Mapped(Buffer<Volatile>),
}
