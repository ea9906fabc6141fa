//! One connected peer: its links, and the long messages that cross them.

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
use crate::black_hole::{BlackHole, Verdict};
use crate::bulk::{Bulk, Position};
use crate::inbox::Delivery;
use crate::link::{Link, Shared};
use crate::record::{CHUNK_RECORD, HEADER};
use crate::socket::{self, Info};
use crate::stripe::{self, Load};
use crate::zero_copy::Remains;

/// The most reads of one socket in one `progress`.
const READS_PER_TURN: usize = 4;
/// Chunks on several rails are smaller by this factor, so that short messages are shared too.
const STRIPES_PER_CHUNK: usize = 4;

#[derive(Debug)]
pub(crate) struct Endpoint {
    peer: Peer,
    /// The first is the main link, which alone carries frames and so keeps them in order.
    pub(crate) links: Vec<Link>,
    pub(crate) bulk: Bulk,
    failover: Failover,
    pub(crate) black_hole: BlackHole,
    /// It is on the module's list of those with work.
    listed: bool,
    /// The last look found a rail that has room for the next chunk and should take it.
    can_serve: bool,
}

impl Endpoint {
    pub(crate) fn new(peer: Peer, main: Link) -> Self {
        Self {
            peer,
            links: vec![main],
            bulk: Bulk::default(),
            failover: Failover::default(),
            black_hole: BlackHole::default(),
            listed: false,
            can_serve: false,
        }
    }

    #[inline]
    pub(crate) fn main(&mut self) -> &mut Link {
        &mut self.links[0]
    }

    #[inline]
    pub(crate) fn place(&self, lane: Lane) -> Option<usize> {
        self.links.iter().position(|link| link.watch.lane() == lane)
    }

    /// Puts the peer on `list` if it has work that no event on a socket will announce.
    #[inline]
    pub(crate) fn enlist(&mut self, list: &mut Vec<Peer>) {
        if !self.listed
            && (self.can_serve
                || !self.failover.notices.is_empty()
                || self.links.iter().any(Link::has_work))
        {
            self.listed = true;
            list.push(self.peer);
        }
    }

    pub(crate) fn delist(&mut self) {
        self.listed = false;
    }

    /// Reads one link and, if it may have room again, writes to it. Answers whether bytes moved.
    #[inline]
    pub(crate) fn attend(
        &mut self,
        place: usize,
        writable: bool,
        shared: &mut Shared,
        sink: &mut dyn Sink,
    ) -> bool {
        let mut moved = false;
        for _ in 0..READS_PER_TURN {
            let (len, more) = self.read(place, shared, sink);
            moved |= len > 0;
            if !more || sink.has_enough() {
                break;
            }
        }
        let link = &mut self.links[place];
        if writable && link.blocked {
            moved |= link.flush(shared);
        }
        if moved {
            self.request(shared);
            self.can_serve = self.bulk.is_serving();
        }
        moved
    }

    /// Answers how much it read, and whether more is likely to be there.
    #[inline]
    fn read(&mut self, place: usize, shared: &mut Shared, sink: &mut dyn Sink) -> (usize, bool) {
        let link = &mut self.links[place];
        if matches!(link.broken, Some(TcpError::Nonsense(_))) {
            return (0, false);
        }
        let mut to = Delivery {
            peer: self.peer,
            lane: link.watch.lane(),
            bulk: &mut self.bulk,
            notices: &mut self.failover.notices,
            sink,
        };
        match link.read(&mut to, shared) {
            Ok(read) => return (read.len, read.full),
            Err(error @ TcpError::Nonsense(_)) => link.broken = Some(error),
            // A socket tells its error once, and after that only that it has ended.
            Err(error) => drop(link.broken.get_or_insert(error)),
        }
        (0, false)
    }

    /// Writes a record to the main link, like [`Link::send`].
    #[inline]
    pub(crate) fn send(
        &mut self,
        header: [u8; HEADER],
        payload: &[u8],
        more: bool,
        shared: &mut Shared,
    ) {
        let link = &mut self.links[0];
        let was_blocked = link.blocked;
        link.send(header, payload, more, shared);
        // The write has taken a waiting chunk along, so no event will ask for the next.
        if was_blocked && !link.blocked {
            self.can_serve = self.bulk.is_serving();
        }
    }

    /// Asks for the fetches whose turn has come. They are few, so they need no room.
    #[inline]
    pub(crate) fn request(&mut self, shared: &mut Shared) {
        while let Some(request) = self.bulk.next_request() {
            let (header, fields) = request.encode();
            self.send(header, &fields, false, shared);
        }
    }

    /// Writes what was held back, and one more chunk on each rail. Answers whether bytes moved.
    pub(crate) fn pump(&mut self, shared: &mut Shared) -> bool {
        let served = std::mem::take(&mut self.can_serve) && self.load_chunks(shared);
        let open = self.links.iter_mut().filter(|link| !link.blocked);
        let moved = open.fold(false, |moved, link| link.flush(shared) | moved);
        self.can_serve = served && self.bulk.is_serving();
        moved
    }

    /// Writes what it can, and answers whether the kernel has every frame.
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

    /// Reads all that has arrived on the main link, and once more to meet its end.
    pub(crate) fn read_all(&mut self, shared: &mut Shared, sink: &mut dyn Sink) {
        let mut waiting = socket::unread(&self.main().socket);
        while let (len @ 1.., _) = self.read(0, shared, sink)
            && len <= waiting
        {
            waiting -= len;
        }
        self.can_serve = self.bulk.is_serving();
    }

    /// Answers whether any rail took one. If none did, one that is blocked is the one to wait for.
    fn load_chunks(&mut self, shared: &mut Shared) -> bool {
        let is_free = |link: &Link| !link.blocked && !link.outbox.has_chunk();
        if !self.links.iter().any(is_free) {
            return false;
        }
        let size = shared.settings.chunk_size;
        let spares: Vec<usize> = (1..self.links.len())
            .filter(|&place| self.links[place].broken.is_none() && self.links[place].is_proved())
            .collect();
        if spares.is_empty() {
            return is_free(self.main()) && self.load_chunk(0, size, shared);
        }
        let (size, places) = (size / STRIPES_PER_CHUNK, [&[0], &spares[..]].concat());
        let takers = stripe::takers(&self.loads(&places), size, self.bulk.backlog());
        let mut loaded = false;
        for (&place, takes) in places.iter().zip(takers) {
            if takes && is_free(&self.links[place]) && self.load_chunk(place, size, shared) {
                for &other in &places {
                    self.links[other].standing.note(other == place);
                }
                loaded = true;
            }
        }
        loaded
    }

    /// Answers whether there was a chunk to give the link.
    fn load_chunk(&mut self, place: usize, size: usize, shared: &mut Shared) -> bool {
        let link = &mut self.links[place];
        let start = (place > 0).then(|| Position {
            lane: link.watch.lane(),
            offset: link.bytes_taken() + CHUNK_RECORD as u64,
        });
        let Some((chunk, bytes)) = self.bulk.next_chunk(size, start) else {
            return false;
        };
        let (header, fields) = chunk.encode();
        link.outbox.push(&header);
        link.outbox.push(&fields);
        link.outbox.push_chunk(bytes);
        if start.is_some() {
            shared.schedule_report();
        }
        true
    }

    fn loads(&self, places: &[usize]) -> Vec<Load> {
        let links = places.iter().map(|&place| &self.links[place]);
        let measure = |link: &Link| Info::of(&link.socket).delivery_rate();
        let measured: Vec<_> = links.clone().map(measure).collect();
        let fastest = measured.iter().copied().max().unwrap_or(0);
        let load = |(link, rate): (&Link, u64)| Load {
            queued: link.outbox.len() + socket::unacknowledged(&link.socket),
            rate: link.standing.rate(rate, fastest),
        };
        links.zip(measured).map(load).collect()
    }

    /// Deals with broken links and the peer's notices. `warn` hears of each spare rail that both
    /// ends have dropped. An error ends the peer, after the frames that have arrived.
    pub(crate) fn check(
        &mut self,
        shared: &mut Shared,
        sink: &mut dyn Sink,
        warn: impl FnMut(&Loss),
    ) -> Result<(), TcpError> {
        while let Some(place) = self.links.iter().position(|link| link.broken.is_some()) {
            self.read_all(shared, sink);
            let link = &mut self.links[place];
            let lane = link.watch.lane();
            match link.broken.take() {
                Some(error) if place == 0 || matches!(error, TcpError::Nonsense(_)) => {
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

    /// Puts the likely cause in place of the main link's end or silence.
    fn explain(&self, error: TcpError, shared: &Shared) -> TcpError {
        let main = &self.links[0];
        let is_reported = self.black_hole.reported_at == Some(main.bytes_read);
        match error {
            TcpError::Closed | TcpError::Silent { .. }
                if is_reported || self.black_hole.is_likely() =>
            {
                socket::reset_on_close(&main.socket);
                let mtu = Info::of(&main.socket).path_mtu();
                let interface = shared.traffic.interface(main.rail).into();
                TcpError::LongPacketsLost { mtu, interface }
            }
            error => error,
        }
    }

    /// A call that tests the path has connected.
    pub(crate) fn path_tested(&mut self, by_peer: bool) {
        let main = &self.links[0];
        let sample = Info::of(&main.socket).sample(&main.socket);
        self.black_hole.short_packets_pass(sample.retransmits);
        if by_peer {
            let arrived = main.bytes_read + socket::unread(&main.socket) as u64;
            self.black_hole.reported_at = Some(arrived);
        }
    }

    /// Closes every link.
    pub(crate) fn hang_up(&mut self, shared: &mut Shared) {
        let lent = self.links.iter().any(|link| link.lends);
        let sockets = self
            .links
            .drain(..)
            .map(|link| link.close(shared))
            .chain(self.failover.take_sockets())
            .collect();
        let sources = self.bulk.sources_in_use();
        if lent && !sources.is_empty() {
            let mut remains = Remains { sources, sockets };
            shared
                .remains
                .extend(remains.is_in_use().then_some(remains));
        }
        shared.splicer.rest();
    }

    /// Marks the links whose other host has been silent for most of `timeout`. Answers whether
    /// to test the main link's path.
    pub(crate) fn take_pulse(&mut self, timeout: Duration, now: Instant) -> bool {
        let mut verdict = Verdict::Wait;
        for link in &mut self.links {
            let info = Info::of(&link.socket);
            let segments = info.segments_in();
            if link.watch.lane() == Lane::MAIN {
                verdict = (self.black_hole).judge(info.sample(&link.socket), timeout, now);
            }
            // With input left unread, it may be this side's shut window that keeps the peer quiet.
            if link.pulse.has_stopped(segments, timeout, now) && socket::unread(&link.socket) == 0 {
                link.broken.get_or_insert(TcpError::Silent { timeout });
            }
            if !link.watch.is_hot() {
                link.outbox.shrink();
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
