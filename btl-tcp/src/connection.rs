//! One socket to one peer.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use btl::transport::Clock;

use crate::TcpError;
use crate::alignment;
use crate::bulk::Bulk;
use crate::inbox::{Buffers, Delivery, Inbox, Read};
use crate::liveness::Liveness;
use crate::outbox::Outbox;
use crate::poller::{PollState, Poller};
use crate::record::{self, HEADER, PROBE_LEN};
use crate::settings::Settings;
use crate::socket;
use crate::stall::{self, Stall};
use crate::stripe::RateEstimate;
use crate::traffic::{InterfaceId, Traffic};
use crate::zero_copy::{MIN_SPLICE, SplicedMessages, Splicer};

/// Up to this length, joining header and payload is cheaper than a vectored write.
const JOIN: usize = 2 << 10;

/// The bytes that each end of a spare rail sends first.
const PROBE: u64 = (HEADER + PROBE_LEN) as u64;

/// What all connections of a module share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) peer_timeout: Duration,
    pub(crate) poller: Poller,
    pub(crate) buffers: Buffers,
    pub(crate) traffic: Traffic,
    pub(crate) splicer: Splicer,
    pub(crate) spliced: Vec<SplicedMessages>,
    /// A blocked connection has written something since the last `arm`.
    pub(crate) made_room: bool,
    pub(crate) clock: Clock,
    /// When to tell peers of the bytes that wait on spare rails, if any may.
    pub(crate) next_report: Option<Instant>,
}

impl Shared {
    pub(crate) fn new(
        settings: Settings,
        peer_timeout: Duration,
        poller: Poller,
        clock: Clock,
    ) -> Self {
        Self {
            settings,
            peer_timeout,
            poller,
            buffers: Buffers::default(),
            traffic: Traffic::default(),
            splicer: Splicer::default(),
            spliced: Vec::new(),
            made_room: false,
            clock,
            next_report: None,
        }
    }

    pub(crate) fn schedule_report(&mut self) {
        (self.next_report).get_or_insert_with(|| self.clock.now() + stall::REPORT_PERIOD);
    }
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) socket: OwnedFd,
    pub(crate) interface: InterfaceId,
    pub(crate) poll_state: PollState,
    pub(crate) liveness: Liveness,
    pub(crate) stall: Stall,
    pub(crate) rate_estimate: RateEstimate,
    pub(crate) outbox: Outbox,
    inbox: Inbox,
    pub(crate) bytes_read: u64,
    pub(crate) bytes_written: u64,
    /// How many of those the other host had acknowledged when the kernel was last asked.
    bytes_acknowledged: u64,
    /// The socket did not take all of the last write.
    pub(crate) blocked: bool,
    /// Why nothing more can be written. What has arrived may still be read.
    pub(crate) broken: Option<TcpError>,
    /// Whether chunks may be spliced rather than copied.
    pub(crate) splices: bool,
}

impl Connection {
    pub(crate) fn new(
        socket: OwnedFd,
        interface: InterfaceId,
        poll_state: PollState,
        shared: &mut Shared,
    ) -> Self {
        let configured = socket::configure(&socket, &shared.settings);
        let mut connection = Self {
            socket,
            interface,
            poll_state,
            liveness: Liveness::new(Instant::now()),
            stall: Stall::default(),
            rate_estimate: RateEstimate::default(),
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            bytes_read: 0,
            bytes_written: 0,
            bytes_acknowledged: 0,
            blocked: false,
            broken: configured.err().map(|errno| TcpError::Broken(errno.into())),
            splices: false,
        };
        connection.update_interest(shared);
        connection
    }

    /// Whether it needs a call that no event on its socket will ask for.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.broken.is_some() || !(self.blocked || self.outbox.is_empty())
    }

    /// Whether it takes a frame. A blocked connection still takes up to a batch, and one frame of
    /// any length. Otherwise a long message's chunks, which keep it blocked, would starve frames.
    #[inline]
    pub(crate) fn has_room(&self, shared: &Shared) -> bool {
        self.broken.is_none()
            && !(self.blocked && self.outbox.copied() >= shared.settings.batch_size)
    }

    /// How many bytes it has taken, written or not.
    pub(crate) fn bytes_taken(&self) -> u64 {
        self.bytes_written + self.outbox.len() as u64
    }

    /// Whether the other host has acknowledged the first `count` bytes.
    pub(crate) fn has_delivered(&mut self, count: u64) -> bool {
        if self.bytes_acknowledged < count {
            let waiting = socket::unacknowledged(&self.socket) as u64;
            self.bytes_acknowledged = self.bytes_written.saturating_sub(waiting);
        }
        self.bytes_acknowledged >= count
    }

    /// Writes exactly the [`PROBE`] bytes that validation counts, with no padding ahead of them.
    pub(crate) fn send_probe(&mut self, shared: &mut Shared) {
        let (header, zeros) = record::padding(PROBE_LEN);
        self.write([&header, zeros], shared);
    }

    /// Whether a spare rail has carried a probe each way.
    pub(crate) fn is_validated(&mut self) -> bool {
        self.bytes_read >= PROBE && self.has_delivered(PROBE)
    }

    /// [`is_validated`](Self::is_validated), asking the kernel every time.
    pub(crate) fn has_passed_probe(&self) -> bool {
        let waiting = socket::unacknowledged(&self.socket) as u64;
        self.bytes_read >= PROBE && self.bytes_written >= PROBE + waiting
    }

    /// Writes a record. If `more` follow and it fits in a batch, it waits for them.
    #[inline]
    pub(crate) fn send(
        &mut self,
        header: [u8; HEADER],
        payload: &[u8],
        more: bool,
        shared: &mut Shared,
    ) {
        // Copying a frame that would fill a quarter of a batch costs more than the write it saves.
        let room = shared.settings.batch_size;
        let fits =
            HEADER + payload.len() <= room.saturating_sub(self.outbox.copied()).min(room / 4);
        let hold = more && (fits || self.blocked);
        let mut extra = [&header[..], payload];
        if hold || payload.len() <= JOIN {
            self.outbox.push(&header);
            self.outbox.push(payload);
            extra = [&[], &[]];
        } else {
            alignment::pad(&mut self.outbox, HEADER, payload.len());
        }
        if !hold {
            self.write(extra, shared);
        }
    }

    /// Writes what waits. Returns whether the socket took anything.
    #[inline]
    pub(crate) fn flush(&mut self, shared: &mut Shared) -> bool {
        self.broken.is_none() && !self.outbox.is_empty() && self.write([&[], &[]], shared)
    }

    fn write(&mut self, extra: [&[u8]; 2], shared: &mut Shared) -> bool {
        let lent = (self.outbox.index_of_chunk(MIN_SPLICE)).filter(|_| self.splices);
        let written = self.outbox.write(extra, |parts| match lent {
            Some(lent) => shared.splicer.write(&self.socket, parts, lent),
            None => socket::write(&self.socket, parts),
        });
        let written = written.unwrap_or_else(|errno| {
            self.broken = Some(TcpError::of(errno, shared.peer_timeout));
            0
        });
        self.bytes_written += written as u64;
        shared.traffic.wrote(self.interface, written);
        if written > 0 {
            shared.made_room |= self.blocked;
            shared.poller.note_traffic(&mut self.poll_state);
        }
        self.blocked = !self.outbox.is_empty();
        if !self.poll_state.is_hot() {
            self.update_interest(shared);
        }
        written > 0
    }

    /// Reads once, and delivers what that completes.
    #[inline]
    pub(crate) fn read(
        &mut self,
        to: &mut Delivery<'_>,
        shared: &mut Shared,
    ) -> Result<Read, TcpError> {
        let read = self
            .inbox
            .receive(&mut shared.buffers, to, |first, second| {
                socket::read(&self.socket, first, second)
                    .map_err(|errno| TcpError::of(errno, shared.peer_timeout))
            })?;
        self.bytes_read += read.len as u64;
        shared.traffic.read(self.interface, read.len);
        if read.len > 0 {
            shared.poller.note_traffic(&mut self.poll_state);
        }
        Ok(read)
    }

    /// Tells epoll what the connection now waits for.
    pub(crate) fn update_interest(&mut self, shared: &mut Shared) {
        let updated = (shared.poller).update(&mut self.poll_state, &self.socket, self.blocked);
        if let Err(error) = updated {
            self.broken.get_or_insert(TcpError::Broken(error));
        }
    }

    /// Closes a connection whose peer lives on. Whatever still arrives on it reaches no landing.
    pub(crate) fn abandon(mut self, bulk: &mut Bulk, shared: &mut Shared) -> OwnedFd {
        self.inbox.abandon(bulk);
        self.close(shared)
    }

    /// Shuts the socket for writing. Dropping it does the rest.
    pub(crate) fn close(mut self, shared: &mut Shared) -> OwnedFd {
        shared.poller.remove(&mut self.poll_state, &self.socket);
        // The peer must see the close even while a forked child holds a copy of the socket.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        self.socket
    }
}
