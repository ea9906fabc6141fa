//! One connection: its socket, and from the peer's hello on a ring each way.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use btl::help::{Help, show};
use btl::transport::connect::{Exhausted, is_own_user};
use btl::transport::{Cause, HungUp, Label, Limits, Sink, Ticket, Volatile, Work};
use btl::{Access, Buffer, OpId, Peer};
use bytes::Buf;
use rustix::io::Errno;

use crate::HELP;
use crate::bell::{Bell, PeerBell};
use crate::control::ControlMessage;
use crate::error::{SmError, system};
use crate::params::Config;
use crate::process::{Process, Token};
use crate::ring::{Duplex, Piece, Recipient, RingSize, Side};
use crate::segment::Segment;
use crate::single_copy::{self, Mappings, SingleCopy, Starter};

/// The most control messages read from one socket at a time, so that one peer cannot hold the node.
const MESSAGES_AT_A_TIME: usize = 512;

/// A connection on which a hello is still due, from either side.
pub(crate) struct Greeting {
    pub(crate) socket: OwnedFd,
    /// The ring that this node's hello carried, once that is sent.
    incoming: Option<(Segment, RingSize)>,
    received: Option<PeerHello>,
}

/// What the peer's hello carried.
struct PeerHello {
    outgoing: (Segment, RingSize),
    peer_bell: PeerBell,
    process: Option<Process>,
}

pub(crate) struct Channel {
    pub(crate) rings: Duplex,
    pub(crate) remote: Remote,
    /// Whether frames were written that the peer may have parked too early to see.
    pub(crate) unpublished: bool,
    /// How many polls in a row have found nothing; `None` while the ring is parked.
    pub(crate) idle_polls: Option<u32>,
    pub(crate) single_copy: SingleCopy,
    pub(crate) mappings: Mappings,
    help: Help,
    exported: u64,
    /// The memory of the region that the peer exported last. It attaches to one at a time.
    /// The kernel drops the descriptor if this process has no room for it.
    imported: Option<(u64, Option<OwnedFd>)>,
}

/// How much of a ring to read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    All,
    /// Up to where the node would sooner have a turn first.
    UntilTurn,
}

struct ToNode<'a> {
    peer: Peer,
    sink: &'a mut dyn Sink,
    single_copy: &'a mut SingleCopy,
    extent: Extent,
}

impl Recipient for ToNode<'_> {
    #[inline(always)]
    fn frame(&mut self, label: Label, payload: &[u8]) {
        self.sink.frame(self.peer, label, payload);
    }

    fn piece(&mut self, piece: Piece<'_>) -> bool {
        self.single_copy
            .take(piece, self.extent == Extent::UntilTurn)
    }

    fn has_enough(&mut self) -> bool {
        self.extent == Extent::UntilTurn && self.sink.has_enough()
    }
}

/// The means of getting the peer's attention.
pub(crate) struct Remote {
    pub(crate) socket: Arc<OwnedFd>,
    peer_bell: PeerBell,
}

impl Remote {
    #[cold]
    pub(crate) fn ring(&self) {
        if self.peer_bell.ring() {
            // A failure needs no handling: a full socket will wake the peer anyway, and `service`
            // reports a closed one.
            let _ = ControlMessage::Wake.send(&self.socket, &[]);
        }
    }
}

fn map(file: impl AsFd, len: usize) -> Result<Segment, Cause> {
    let memory = Buffer::map(file.as_fd(), len, true).map_err(system("map shared memory"))?;
    Ok(Segment::new(memory))
}

impl Greeting {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            incoming: None,
            received: None,
        }
    }

    /// Makes the ring that the peer is to write, and sends it. The reader allocates each ring so
    /// that it controls how much memory its peers cost it.
    ///
    /// After an error it can be called again.
    pub(crate) fn send(
        &mut self,
        size: RingSize,
        bell: &Buffer<Volatile>,
        group: u8,
        token: Token,
    ) -> Result<(), Cause> {
        let ring =
            Buffer::shareable("btl-sm-ring", size.segment_len()).map_err(system("make a ring"))?;
        let files: Vec<_> = [&ring, bell].into_iter().filter_map(Buffer::file).collect();
        // Map the file again and drop `ring`, which would hold a descriptor for the connection's
        // life.
        let incoming = map(files[0], size.segment_len())?;
        let hello = ControlMessage::Hello {
            ring_size: size,
            group,
            token,
        };
        hello
            .send(&self.socket, &files)
            .map_err(|error| match error {
                Errno::PIPE | Errno::CONNRESET => HungUp.into(),
                error => system("send a ring to the peer")(error),
            })?;
        self.incoming = Some((incoming, size));
        Ok(())
    }

    /// Reads the peer's hello if it has come. That does not wait for this node's own, which may
    /// in turn be waiting for these descriptors to arrive.
    pub(crate) fn receive(&mut self, config: &Config) -> Result<(), Cause> {
        let received =
            ControlMessage::receive(&self.socket).map_err(|cause| match cause.downcast_ref() {
                Some(SmError::Closed) => HungUp.into(),
                _ => cause,
            });
        let Some((message, files)) = received? else {
            return Ok(());
        };
        let (
            ControlMessage::Hello {
                ring_size,
                group,
                token,
            },
            [ring, bell],
            None,
        ) = (message, &files[..], &self.received)
        else {
            return Err(SmError::BadControlMessage.into());
        };
        let process = config.single_copy_from.and_then(|_| {
            let process = Process::probe(&self.socket, token);
            process
                .inspect_err(|error| tracing::debug!(%error, "no single copy from a peer"))
                .ok()
        });
        self.received = Some(PeerHello {
            outgoing: (map(ring, ring_size.segment_len())?, ring_size),
            peer_bell: PeerBell::new(map(bell, Bell::LEN)?, group),
            process,
        });
        Ok(())
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.incoming.is_some() && self.received.is_some()
    }

    /// The channel, if the greeting is complete.
    pub(crate) fn finish(self, side: Side, help: &Help) -> Option<Channel> {
        let (incoming, hello) = self.incoming.zip(self.received)?;
        let outgoing = hello.outgoing;
        let socket = Arc::new(self.socket);
        Some(Channel {
            mappings: Mappings::new(is_own_user(&socket).then(|| Arc::clone(&socket))),
            help: help.clone(),
            remote: Remote {
                socket,
                peer_bell: hello.peer_bell,
            },
            single_copy: SingleCopy::new(hello.process, outgoing.0.clone(), incoming.0.clone()),
            rings: Duplex::new(side, outgoing, incoming),
            unpublished: false,
            idle_polls: None,
            exported: 0,
            imported: None,
        })
    }
}

impl Channel {
    pub(crate) fn limits(&self, config: &Config) -> Limits {
        let mut limits = Limits::new(self.rings.writer.size().max_frame());
        limits.eager_limit = self.rings.writer.size().eager_limit();
        limits.fetch_from = config.single_copy_from.unwrap_or(usize::MAX);
        limits.fetch_mapped_from = 0;
        limits.batch_size = config.batch_size;
        limits
    }

    /// Makes sure that the peer finds the frames written so far, even if it has parked the ring.
    #[inline]
    pub(crate) fn publish(&mut self) {
        self.unpublished = false;
        if self.rings.unparker.after_frames() {
            self.remote.ring();
        }
    }

    /// Rings the peer's bell if it is known not to be polling this node's ring. Unlike
    /// [`Channel::publish`] it does not wait for earlier writes, and so may miss a peer that parks.
    #[inline]
    pub(crate) fn notify(&mut self) {
        if self.rings.unparker.unpark() {
            self.remote.ring();
        }
    }

    /// Writes pieces of the offered messages into the ring, and counts them.
    #[inline]
    pub(crate) fn push(&mut self) -> u64 {
        let pieces = self.single_copy.push(&mut self.rings.writer);
        if pieces > 0 {
            self.publish();
        }
        pieces
    }

    #[inline(always)]
    pub(crate) fn read_frames(
        &mut self,
        peer: Peer,
        sink: &mut dyn Sink,
        extent: Extent,
    ) -> Result<(), SmError> {
        let to = &mut ToNode {
            peer,
            sink,
            single_copy: &mut self.single_copy,
            extent,
        };
        let read = self.rings.read_to(to, || self.remote.ring());
        read.map_err(|_| SmError::Corrupt)
    }

    /// Reads the control messages that have come. It fails when the peer is gone.
    pub(crate) fn read_control_messages(&mut self) -> Result<(), Cause> {
        let mut has_mapped = false;
        for _ in 0..MESSAGES_AT_A_TIME {
            match ControlMessage::receive(&self.remote.socket)? {
                None => break,
                Some((ControlMessage::Wake, _)) => {}
                Some((ControlMessage::Region(ticket), mut files)) => {
                    self.imported = Some((ticket, files.pop()))
                }
                Some((ControlMessage::Buffer { id, len }, mut files)) => {
                    has_mapped = true;
                    let mapped = self.mappings.map(id, len, files.pop());
                    mapped.unwrap_or_else(|error| {
                        show!(
                            &self.help,
                            HELP,
                            "buffer not mapped",
                            cause = describe(error)
                        )
                    });
                }
                Some((ControlMessage::BufferDropped(id), _)) => {
                    has_mapped = true;
                    self.mappings.unmap(id);
                }
                Some((ControlMessage::Hello { .. }, _)) => {
                    return Err(SmError::BadControlMessage.into());
                }
            }
        }
        if has_mapped {
            // The peer may have more such control messages, for which the socket has had no room.
            let _ = ControlMessage::Wake.send(&self.remote.socket, &[]);
        }
        self.mappings.report_dropped();
        Ok(())
    }

    pub(crate) fn start(
        &mut self,
        id: OpId,
        ticket: &Ticket,
        offset: u64,
        work: Work,
        config: &Config,
    ) -> Result<(), Work> {
        match (single_copy::Remote::from_ticket(ticket), work) {
            (Ok(single_copy::Remote::Offer(offered)), Work::Get(landing)) => {
                if offered
                    .place
                    .is_some_and(|it| self.mappings.get(it.buffer).is_none())
                {
                    // The error can be ignored, since `service` will find the closed socket too.
                    let _ = self.read_control_messages();
                }
                let started = self.single_copy.start(id, offered, &self.mappings, landing);
                started.map_err(Work::Get)
            }
            (Ok(single_copy::Remote::Region(region)), work) => {
                let (writer, unparker) = (&self.rings.writer, &mut self.rings.unparker);
                let starter = Starter {
                    long_from: config.single_copy_from.unwrap_or(usize::MAX),
                    has_deleted: || writer.is_closed(),
                    call_owner: || {
                        if unparker.unpark() {
                            self.remote.ring();
                        }
                    },
                };
                (self.single_copy).transfer(id, (region, offset), work, starter)
            }
            (_, work) => Err(work),
        }
    }

    /// Reports the puts and gets that are done, and counts them.
    pub(crate) fn report_transfers(&mut self, peer: Peer, sink: &mut dyn Sink) -> u64 {
        self.single_copy.settle_get();
        let transferred = self.single_copy.transferred.drain(..);
        let count = transferred.len() as u64;
        transferred.for_each(|(id, done)| sink.finished(peer, id, done));
        count
    }

    /// Sends a region's memory ahead of the frame that will carry the ticket.
    pub(crate) fn export(&mut self, memory: &Buffer<Volatile>) -> Option<Ticket> {
        self.exported += 1;
        ControlMessage::Region(self.exported)
            .send(&self.remote.socket, &[memory.file()?])
            .map_err(|errno| warn_unmapped(&self.help, errno.into()))
            .ok()?;
        Ticket::new(&self.exported.to_le_bytes())
    }

    pub(crate) fn import(
        &mut self,
        ticket: &Ticket,
        len: usize,
        access: Access,
    ) -> Option<Buffer<Volatile>> {
        let ticket = (&ticket[..]).try_get_u64_le().ok()?;
        // The error can be ignored, since `service` will find the closed socket too.
        let _ = self.read_control_messages();
        let (_, file) = self.imported.take_if(|(number, _)| *number == ticket)?;
        file.ok_or(Errno::MFILE.into())
            .and_then(|file| Buffer::map(file.as_fd(), len, access != Access::READ))
            .map_err(|error| warn_unmapped(&self.help, error))
            .ok()
    }
}

/// Says why a region is not mapped, unless it is only that the socket is closed or full.
fn warn_unmapped(help: &Help, error: io::Error) {
    if !matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::BrokenPipe
    ) {
        show!(help, HELP, "region not mapped", cause = describe(error));
    }
}

/// The limit that an error is due to, or else the error.
fn describe(error: io::Error) -> String {
    Exhausted::of(&error).map_or_else(|| error.to_string(), |limit| limit.to_string())
}
