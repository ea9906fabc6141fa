//! One connection: its socket, and from the peer's hello on a ring each way.

use std::os::fd::{AsFd, OwnedFd};

use btl::Access;
use btl::transport::wire::Reader as Fields;
use btl::transport::{Cause, HungUp, Label, Limits, Memory, Ticket};
use rustix::io::Errno;

use crate::bell::{Bell, Clapper};
use crate::error::{SmError, system};
use crate::notes::Note;
use crate::params::Config;
use crate::ring::{Duplex, RingSize, Side};
use crate::segment::Segment;
use crate::single_copy::{Process, SingleCopy, Token};

/// Notes read from one socket in one go, so that a chatty peer cannot hold the node.
const NOTES_AT_A_TIME: usize = 512;

/// A connection on which this node has said hello, and the peer has not yet.
pub(crate) struct Greeting {
    pub(crate) socket: OwnedFd,
    incoming: Segment,
    size: RingSize,
}

pub(crate) struct Channel {
    pub(crate) rings: Duplex,
    pub(crate) remote: Remote,
    /// Whether frames were written that the peer may have parked too early to see.
    pub(crate) unpublished: bool,
    /// How many polls in a row have found nothing; `None` while the ring is parked.
    pub(crate) idle_polls: Option<u32>,
    pub(crate) single_copy: SingleCopy,
    exported: u64,
    /// The memory of the region that the peer exported last. It attaches to one at a time.
    imported: Option<(u64, OwnedFd)>,
}

/// The means of getting the peer's attention.
pub(crate) struct Remote {
    pub(crate) socket: OwnedFd,
    clapper: Clapper,
}

impl Remote {
    #[cold]
    pub(crate) fn ring(&self) {
        if self.clapper.ring() {
            // If the socket is full the peer has notes to wake it, and if it is closed that shows.
            let _ = Note::Wake.send(&self.socket, &[]);
        }
    }
}

fn map(file: impl AsFd, len: usize) -> Result<Segment, Cause> {
    let memory = Memory::map(file.as_fd(), len, true).map_err(system("map shared memory"))?;
    Ok(Segment::new(memory))
}

impl Greeting {
    /// Makes the ring that the peer is to write, and sends it. Its reader makes it so that the
    /// reader decides how much memory to spend on its peers.
    pub(crate) fn send(
        socket: OwnedFd,
        size: RingSize,
        bell: &Memory,
        group: u8,
        token: Token,
    ) -> Result<Self, Cause> {
        let ring =
            Memory::shareable("btl-sm-ring", size.segment_len()).map_err(system("make a ring"))?;
        let files: Vec<_> = [&ring, bell].into_iter().filter_map(Memory::file).collect();
        // A second mapping holds no descriptor, as `ring` would for the connection's life.
        let incoming = map(files[0], size.segment_len())?;
        let hello = Note::Hello {
            ring_size: size,
            group,
            token,
        };
        hello.send(&socket, &files).map_err(|error| match error {
            Errno::PIPE | Errno::CONNRESET => HungUp.into(),
            error => system("send a ring to the peer")(error),
        })?;
        Ok(Self {
            socket,
            incoming,
            size,
        })
    }

    /// Reads the peer's hello, or hands the greeting back if it has not come.
    pub(crate) fn finish(
        self,
        side: Side,
        config: &Config,
    ) -> Result<Result<Channel, Self>, Cause> {
        let received = Note::receive(&self.socket).map_err(|cause| match cause.downcast_ref() {
            Some(SmError::Closed) => HungUp.into(),
            _ => cause,
        });
        let Some((note, files)) = received? else {
            return Ok(Err(self));
        };
        let (
            Note::Hello {
                ring_size,
                group,
                token,
            },
            [ring, bell],
        ) = (note, &files[..])
        else {
            return Err(SmError::BadNote.into());
        };
        let outgoing = map(ring, ring_size.segment_len())?;
        let process = config.single_copy_from.and_then(|_| {
            let process = Process::probe(&self.socket, token);
            process
                .inspect_err(|error| tracing::debug!(%error, "no single copy from a peer"))
                .ok()
        });
        Ok(Ok(Channel {
            remote: Remote {
                socket: self.socket,
                clapper: Clapper::new(map(bell, Bell::LEN)?, group),
            },
            single_copy: SingleCopy::new(process, outgoing.clone(), self.incoming.clone()),
            rings: Duplex::new(side, (outgoing, ring_size), (self.incoming, self.size)),
            unpublished: false,
            idle_polls: None,
            exported: 0,
            imported: None,
        }))
    }
}

impl Channel {
    pub(crate) fn limits(&self, config: &Config) -> Limits {
        let mut limits = Limits::new(self.rings.writer.size().max_frame());
        limits.fetch_from = config.single_copy_from.unwrap_or(usize::MAX);
        limits.batch_size = config.batch_size;
        limits
    }

    /// Sees to it that the peer will find the frames written so far, asleep or not.
    #[inline]
    pub(crate) fn publish(&mut self) {
        self.unpublished = false;
        if self.rings.publish() {
            self.remote.ring();
        }
    }

    /// Rings the peer's bell if it is known not to be polling this node's ring. Unlike
    /// [`Channel::publish`] it does not wait for earlier writes, and so may miss a peer that parks.
    #[inline]
    pub(crate) fn notify(&self) {
        if self.rings.writer.unpark_reader() {
            self.remote.ring();
        }
    }

    #[inline]
    pub(crate) fn read_frames(&mut self, deliver: impl FnMut(Label, &[u8])) -> Result<(), SmError> {
        self.rings
            .read(deliver, || self.remote.ring())
            .map_err(|_| SmError::Corrupt)
    }

    /// Reads the notes that have come. It fails when the peer is gone.
    pub(crate) fn read_notes(&mut self) -> Result<(), Cause> {
        for _ in 0..NOTES_AT_A_TIME {
            match Note::receive(&self.remote.socket)? {
                None => break,
                Some((Note::Wake, _)) => {}
                Some((Note::Region(ticket), mut files)) => {
                    self.imported = files.pop().map(|file| (ticket, file))
                }
                Some((Note::Hello { .. }, _)) => return Err(SmError::BadNote.into()),
            }
        }
        Ok(())
    }

    /// Sends a region's memory ahead of the frame that will carry the ticket.
    pub(crate) fn export(&mut self, memory: &Memory) -> Option<Ticket> {
        self.exported += 1;
        Note::Region(self.exported)
            .send(&self.remote.socket, &[memory.file()?])
            .ok()?;
        Ticket::new(&self.exported.to_le_bytes())
    }

    pub(crate) fn import(&mut self, ticket: &Ticket, len: usize, access: Access) -> Option<Memory> {
        let ticket = Fields::new(ticket).u64().ok()?;
        // A closed socket stays closed, so `service` will come across that too.
        let _ = self.read_notes();
        let (_, file) = self.imported.take_if(|(number, _)| *number == ticket)?;
        Memory::map(file.as_fd(), len, access != Access::READ).ok()
    }
}
