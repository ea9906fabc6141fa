//! Turning the bytes of one socket back into records.

use btl::transport::{Done, Sink};
use btl::{Peer, transport::connect::Lane};
use bytemuck::Zeroable;

use crate::alignment::{LINE, Line};
use crate::bulk::{Arrival, Bulk};
use crate::record::{Notice, Record};
use crate::{TcpError, Violation};

/// How much is read when it is not known what comes.
const READ_AHEAD: usize = (64 << 10) + PEEK;
/// The same while a chunk is due, of which whatever is read ahead must be copied.
const READ_AHEAD_OF_CHUNK: usize = 8 << 10;
/// How far a read goes past the end of something long, so as to learn what comes next.
const PEEK: usize = 256;
/// Records from this size on are read to their end and little further, and so never moved.
const LONG: usize = 32 << 10;

/// Read buffers. A socket holds one only while a record is incomplete, so that a thousand peers
/// share one that stays in the cache.
#[derive(Debug, Default)]
pub(crate) struct Buffers(Vec<Vec<Line>>);

impl Buffers {
    const MAX_SPARE: usize = 8;

    fn take(&mut self) -> Vec<Line> {
        self.0.pop().unwrap_or_default()
    }

    fn give_back(&mut self, buffer: Vec<Line>) {
        if self.0.len() < Self::MAX_SPARE {
            self.0.push(buffer);
        }
    }
}

/// Where records go.
pub(crate) struct Delivery<'a> {
    pub(crate) peer: Peer,
    pub(crate) lane: Lane,
    pub(crate) bulk: &'a mut Bulk,
    pub(crate) notices: &'a mut Vec<Notice>,
    pub(crate) sink: &'a mut dyn Sink,
}

/// The result of one read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Read {
    pub(crate) len: usize,
    /// It filled all the room it had, so more is likely to be there.
    pub(crate) full: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Inbox {
    /// Starts with the `filled` bytes of an incomplete record.
    buffer: Option<Vec<Line>>,
    filled: usize,
    /// That record's size, as far as it is known.
    due: usize,
    /// The rest of a chunk, which comes before any record.
    arrival: Option<Arrival>,
}

impl Inbox {
    /// Calls `read` once, with room in a landing and in a buffer, and delivers what is complete.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        buffers: &mut Buffers,
        to: &mut Delivery<'_>,
        read: impl FnOnce(&mut [u8], &mut [u8]) -> Result<usize, TcpError>,
    ) -> Result<Read, TcpError> {
        let mut buffer = self.buffer.take().unwrap_or_else(|| buffers.take());
        let result = self.read_into(&mut buffer, to, read);
        match self.filled {
            0 => buffers.give_back(buffer),
            _ => self.buffer = Some(buffer),
        }
        result
    }

    #[inline]
    fn read_into(
        &mut self,
        buffer: &mut Vec<Line>,
        to: &mut Delivery<'_>,
        read: impl FnOnce(&mut [u8], &mut [u8]) -> Result<usize, TcpError>,
    ) -> Result<Read, TcpError> {
        let end = match self.arrival {
            Some(_) => PEEK,
            None if self.due >= LONG => self.due + PEEK,
            None if to.bulk.is_fetching() => self.due + READ_AHEAD_OF_CHUNK,
            None => self.due + READ_AHEAD,
        };
        if buffer.len() * LINE < end {
            buffer.resize(end.div_ceil(LINE), Line::zeroed());
        }
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(buffer);
        let landing = match &self.arrival {
            Some(arrival) => to.bulk.room(arrival)?,
            None => &mut [],
        };
        let direct = landing.len();
        let len = read(landing, &mut buffer[self.filled..end])?;
        let full = len == direct + end - self.filled;
        if len > 0 {
            self.landed(len.min(direct), to);
            self.filled += len.saturating_sub(direct);
            let used = self.deliver(&buffer[..self.filled], to)?;
            if used > 0 {
                buffer.copy_within(used..self.filled, 0);
                self.filled -= used;
            }
        }
        Ok(Read { len, full })
    }

    /// Delivers the complete records in `bytes`, and returns how long they are.
    #[inline]
    fn deliver(&mut self, bytes: &[u8], to: &mut Delivery<'_>) -> Result<usize, Violation> {
        let mut rest = bytes;
        loop {
            let (size, record) = Record::decode(rest)?;
            let Some(record) = record else {
                self.due = size;
                return Ok(bytes.len() - rest.len());
            };
            rest = &rest[size..];
            match (record, to.lane) {
                (Record::Frame(label, payload), Lane::MAIN) => {
                    to.sink.frame(to.peer, label, payload);
                }
                (Record::Request(request), Lane::MAIN) => to.bulk.requested(request)?,
                (Record::Notice(notice), Lane::MAIN) => to.notices.push(notice),
                (Record::Padding, _) => {}
                (Record::Chunk(chunk), _) => {
                    let arrival = to.bulk.announced(chunk)?;
                    let room = to.bulk.room(&arrival)?;
                    let here;
                    (here, rest) = rest.split_at(rest.len().min(room.len()));
                    room[..here.len()].copy_from_slice(here);
                    self.arrival = Some(arrival);
                    self.landed(here.len(), to);
                }
                _ => return Err(Violation::WrongRail),
            }
        }
    }

    /// Gives up the rest of the chunk that is arriving, so that another rail may bring it.
    pub(crate) fn abandon(&mut self, bulk: &mut Bulk) {
        if let Some(arrival) = self.arrival.take() {
            bulk.abandon(arrival);
        }
    }

    fn landed(&mut self, len: usize, to: &mut Delivery<'_>) {
        let Some(arrival) = &mut self.arrival else {
            return;
        };
        let finished = to.bulk.landed(arrival, len);
        self.arrival.take_if(|arrival| arrival.is_complete());
        if let Some((id, landing)) = finished {
            to.sink.finished(to.peer, id, Done::Get(landing));
        }
    }
}
