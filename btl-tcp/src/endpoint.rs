//! One connected peer: its connections, and the long messages that cross them.

mod failover;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use btl::Peer;
use btl::transport::Sink;
use btl::transport::connect::Lane;

use self::failover::Failover;
pub(crate) use self::failover::Loss;
use crate::TcpError;
use crate::alignment;
use crate::black_hole::{BlackHole, Verdict};
use crate::bulk::{Bulk, Position};
use crate::connection::{Connection, Shared};
use crate::inbox::Delivery;
use crate::record::{CHUNK_RECORD, HEADER};
use crate::socket::{self, Info};
use crate::stripe::{self, Load};
use crate::zero_copy::SplicedMessages;

/// The most reads of one socket in one `progress`.
const READS_PER_POLL: usize = 4;
/// Chunks on several rails are smaller by this factor, so that short messages are shared too.
const STRIPES_PER_CHUNK: usize = 4;

#[derive(Debug)]
pub(crate) struct Endpoint {
    peer: Peer,
    /// The first is the main connection, which alone carries frames and so keeps them in order.
    pub(crate) connections: Vec<Connection>,
    pub(crate) bulk: Bulk,
    failover: Failover,
    pub(crate) black_hole: BlackHole,
    /// Whether it is in the module's list of pending peers.
    pending: bool,
    /// The last check found a rail that has room for the next chunk and should take it.
    can_serve: bool,
}

impl Endpoint {
    pub(crate) fn new(peer: Peer, main: Connection) -> Self {
        Self {
            peer,
            connections: vec![main],
            bulk: Bulk::default(),
            failover: Failover::default(),
            black_hole: BlackHole::default(),
            pending: false,
            can_serve: false,
        }
    }

    #[inline]
    pub(crate) fn main(&mut self) -> &mut Connection {
        &mut self.connections[0]
    }

    #[inline]
    pub(crate) fn index_of(&self, lane: Lane) -> Option<usize> {
        self.connections
            .iter()
            .position(|connection| connection.poll_state.lane() == lane)
    }

    /// Puts the peer on `list` if it has work that no event on a socket will announce.
    #[inline]
    pub(crate) fn mark_pending(&mut self, list: &mut Vec<Peer>) {
        if !self.pending
            && (self.can_serve
                || !self.failover.notices.is_empty()
                || self.connections.iter().any(Connection::has_work))
        {
            self.pending = true;
            list.push(self.peer);
        }
    }

    pub(crate) fn clear_pending(&mut self) {
        self.pending = false;
    }

    /// Reads one connection and, if it may have room again, writes to it. Returns whether bytes
    /// moved.
    #[inline]
    pub(crate) fn handle_io(
        &mut self,
        index: usize,
        writable: bool,
        shared: &mut Shared,
        sink: &mut dyn Sink,
    ) -> bool {
        let mut moved = false;
        for _ in 0..READS_PER_POLL {
            let (len, more) = self.read(index, shared, sink);
            moved |= len > 0;
            if !more || sink.has_enough() {
                break;
            }
        }
        let connection = &mut self.connections[index];
        if writable && connection.blocked {
            moved |= connection.flush(shared);
        }
        if moved {
            self.request(shared);
            self.can_serve = self.bulk.is_serving();
        }
        moved
    }

    /// Returns how much it read, and whether more is likely to be there.
    #[inline]
    fn read(&mut self, index: usize, shared: &mut Shared, sink: &mut dyn Sink) -> (usize, bool) {
        let connection = &mut self.connections[index];
        if matches!(connection.broken, Some(TcpError::Violation(_))) {
            return (0, false);
        }
        let mut to = Delivery {
            peer: self.peer,
            lane: connection.poll_state.lane(),
            bulk: &mut self.bulk,
            notices: &mut self.failover.notices,
            sink,
        };
        match connection.read(&mut to, shared) {
            Ok(read) => return (read.len, read.full),
            Err(error @ TcpError::Violation(_)) => connection.broken = Some(error),
            // A socket reports its error once and end-of-file after that, so keep the first error.
            Err(error) => drop(connection.broken.get_or_insert(error)),
        }
        (0, false)
    }

    /// Writes a record to the main connection, like [`Connection::send`].
    #[inline]
    pub(crate) fn send(
        &mut self,
        header: [u8; HEADER],
        payload: &[u8],
        more: bool,
        shared: &mut Shared,
    ) {
        let connection = &mut self.connections[0];
        let was_blocked = connection.blocked;
        connection.send(header, payload, more, shared);
        // The write has taken a waiting chunk along, so no event will ask for the next.
        if was_blocked && !connection.blocked {
            self.can_serve = self.bulk.is_serving();
        }
    }

    /// Sends the fetch requests that are due. They are few, so they bypass the check for room.
    #[inline]
    pub(crate) fn request(&mut self, shared: &mut Shared) {
        while let Some(request) = self.bulk.next_request() {
            let (header, fields) = request.encode();
            self.send(header, &fields, false, shared);
        }
    }

    /// Writes what was held back, and one more chunk on each rail. Returns whether bytes moved.
    pub(crate) fn write_pending(&mut self, shared: &mut Shared) -> bool {
        let served = std::mem::take(&mut self.can_serve) && self.load_chunks(shared);
        let open = self
            .connections
            .iter_mut()
            .filter(|connection| !connection.blocked);
        let moved = open.fold(false, |moved, connection| connection.flush(shared) | moved);
        self.can_serve = served && self.bulk.is_serving();
        moved
    }

    /// Writes what it can, and returns whether the kernel has every frame.
    #[inline]
    pub(crate) fn flush(&mut self, shared: &mut Shared) -> bool {
        if self.main().flush(shared) {
            self.can_serve = self.bulk.is_serving();
        }
        self.main().outbox.is_empty()
    }

    /// Whether the other host has every frame. Closing with unread input resets the connection,
    /// which discards all that the other host has not acknowledged.
    pub(crate) fn is_drained(&mut self) -> bool {
        self.main().outbox.is_empty() && socket::unacknowledged(&self.main().socket) == 0
    }

    /// Reads all that has arrived on the main connection, and once more to see end-of-file.
    pub(crate) fn read_all(&mut self, shared: &mut Shared, sink: &mut dyn Sink) {
        let mut waiting = socket::unread(&self.main().socket);
        while let (len @ 1.., _) = self.read(0, shared, sink)
            && len <= waiting
        {
            waiting -= len;
        }
        self.can_serve = self.bulk.is_serving();
    }

    /// Gives chunks to the rails, and returns whether any took one. If none did, the best rail is
    /// blocked, and its `EPOLLOUT` will resume the transfer.
    fn load_chunks(&mut self, shared: &mut Shared) -> bool {
        let is_free =
            |connection: &Connection| !connection.blocked && !connection.outbox.has_chunk();
        if !self.connections.iter().any(is_free) {
            return false;
        }
        let size = shared.settings.chunk_size;
        let spares: Vec<usize> = (1..self.connections.len())
            .filter(|&index| {
                self.connections[index].broken.is_none() && self.connections[index].is_validated()
            })
            .collect();
        if spares.is_empty() {
            return is_free(self.main()) && self.load_chunk(0, size, shared);
        }
        let (size, indices) = (size / STRIPES_PER_CHUNK, [&[0], &spares[..]].concat());
        let chosen = stripe::choose_rails(&self.loads(&indices), size, self.bulk.backlog());
        let mut loaded = false;
        for (&index, takes) in indices.iter().zip(chosen) {
            if takes && is_free(&self.connections[index]) && self.load_chunk(index, size, shared) {
                for &other in &indices {
                    self.connections[other].rate_estimate.note(other == index);
                }
                loaded = true;
            }
        }
        loaded
    }

    /// Returns whether there was a chunk to give the connection.
    fn load_chunk(&mut self, index: usize, size: usize, shared: &mut Shared) -> bool {
        let connection = &mut self.connections[index];
        if self.bulk.is_serving() {
            alignment::pad(&mut connection.outbox, CHUNK_RECORD, size);
        }
        let start = (index > 0).then(|| Position {
            lane: connection.poll_state.lane(),
            offset: connection.bytes_taken() + CHUNK_RECORD as u64,
        });
        let Some((chunk, bytes)) = self.bulk.next_chunk(size, start) else {
            return false;
        };
        let (header, fields) = chunk.encode();
        connection.outbox.push(&header);
        connection.outbox.push(&fields);
        connection.outbox.push_chunk(bytes);
        if start.is_some() {
            shared.schedule_report();
        }
        true
    }

    fn loads(&self, indices: &[usize]) -> Vec<Load> {
        let connections = indices.iter().map(|&index| &self.connections[index]);
        let measure = |connection: &Connection| Info::of(&connection.socket).delivery_rate();
        let measured: Vec<_> = connections.clone().map(measure).collect();
        let fastest = measured.iter().copied().max().unwrap_or(0);
        let load = |(connection, rate): (&Connection, u64)| Load {
            queued: connection.outbox.len() + socket::unacknowledged(&connection.socket),
            rate: connection.rate_estimate.rate(rate, fastest),
        };
        connections.zip(measured).map(load).collect()
    }

    /// Deals with broken connections and the peer's notices. `warn` hears of each spare rail that
    /// both ends have dropped. An error ends the peer, after the frames that have arrived.
    pub(crate) fn check(
        &mut self,
        shared: &mut Shared,
        sink: &mut dyn Sink,
        warn: impl FnMut(&Loss),
    ) -> Result<(), TcpError> {
        while let Some(index) = self
            .connections
            .iter()
            .position(|connection| connection.broken.is_some())
        {
            self.read_all(shared, sink);
            let connection = &mut self.connections[index];
            let lane = connection.poll_state.lane();
            match connection.broken.take() {
                Some(error) if index == 0 || matches!(error, TcpError::Violation(_)) => {
                    return Err(self.explain(error, shared));
                }
                Some(error) => self.drop_rail(lane, error.into(), shared),
                None => {}
            }
        }
        if !self.failover.notices.is_empty() {
            self.handle_notices(shared, warn);
        }
        Ok(())
    }

    /// Replaces `Closed` or `Silent` by `LongPacketsLost` if an MTU black hole is the likely cause.
    fn explain(&self, error: TcpError, shared: &Shared) -> TcpError {
        let main = &self.connections[0];
        let is_reported = self.black_hole.reported_at == Some(main.bytes_read);
        match error {
            TcpError::Closed | TcpError::Silent { .. }
                if is_reported || self.black_hole.is_likely() =>
            {
                socket::reset_on_close(&main.socket);
                let mtu = Info::of(&main.socket).path_mtu();
                let interface = shared.traffic.interface(main.interface).into();
                TcpError::LongPacketsLost { mtu, interface }
            }
            error => error,
        }
    }

    /// A call that tests the path has connected.
    pub(crate) fn path_tested(&mut self, by_peer: bool) {
        let main = &self.connections[0];
        let sample = Info::of(&main.socket).sample(&main.socket);
        self.black_hole.short_packets_pass(sample.retransmits);
        if by_peer {
            let arrived = main.bytes_read + socket::unread(&main.socket) as u64;
            self.black_hole.reported_at = Some(arrived);
        }
    }

    /// Closes every connection.
    pub(crate) fn hang_up(&mut self, shared: &mut Shared) {
        let lent = self.connections.iter().any(|connection| connection.splices);
        let sockets = self
            .connections
            .drain(..)
            .map(|connection| connection.close(shared))
            .chain(self.failover.take_sockets())
            .collect();
        let sources = self.bulk.sources_in_use();
        if lent && !sources.is_empty() {
            let mut spliced = SplicedMessages { sources, sockets };
            shared
                .spliced
                .extend(spliced.is_in_use().then_some(spliced));
        }
        shared.splicer.close_pipe();
    }

    /// Marks the connections whose other host has been silent for most of `timeout`. Returns whether
    /// to test the main connection's path.
    pub(crate) fn check_liveness(&mut self, timeout: Duration, now: Instant) -> bool {
        let mut verdict = Verdict::Wait;
        for connection in &mut self.connections {
            let info = Info::of(&connection.socket);
            let segments = info.segments_in();
            if connection.poll_state.lane() == Lane::MAIN {
                verdict = (self.black_hole).judge(info.sample(&connection.socket), timeout, now);
            }
            // With input left unread, it may be this side's shut window that keeps the peer quiet.
            if connection.liveness.is_lost(segments, timeout, now)
                && socket::unread(&connection.socket) == 0
            {
                connection
                    .broken
                    .get_or_insert(TcpError::Silent { timeout });
            }
            if !connection.poll_state.is_hot() {
                connection.outbox.shrink();
            }
        }
        if verdict == Verdict::Lost {
            self.main()
                .broken
                .get_or_insert(TcpError::Silent { timeout });
        }
        verdict == Verdict::Test
    }
}
