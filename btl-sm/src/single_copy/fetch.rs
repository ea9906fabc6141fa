//! The receiver's side of long messages: it takes the pieces that the sender pushes, and reads
//! from the sender's memory whatever does not come.
//!
//! A piece is only a copy of bytes that the receiver can read for itself, so any may be dropped.
//! That is how pieces never hold up the frames behind them.

use std::io;
use std::time::{Duration, Instant};

use btl::transport::{Done, Volatile, copy_incoming};
use btl::{Buffer, OpId};

use super::job::{Job, MAX_PIECE};
use crate::error::SmError;
use crate::process::Process;
use crate::ring::Piece;

/// How long to wait for the next piece: a few times what a busy sender takes to write one.
const PATIENCE: Duration = Duration::from_micros(10);

/// The first read of a message. Later ones double, so a sender that returns can soon take over.
const FIRST_READ: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Fetcher {
    /// The node asks for one at a time.
    fetch: Option<Fetch>,
    /// The sender has been told to push nothing before this position.
    unwanted_before: u64,
    /// Whether the ring's next piece has been left there once already.
    has_left_piece: bool,
    /// Whether the patience has run out since the last piece.
    is_sender_away: bool,
}

struct Fetch {
    id: OpId,
    source: Source,
    landing: Buffer,
    /// The message's position.
    start: u64,
    filled: usize,
    /// How much of that this side has read for itself.
    read: usize,
    waiting_since: Option<Instant>,
}

pub(super) enum Source {
    Process(Process, u64),
    Mapping(Buffer<Volatile>, usize),
}

/// What one step of the receiver came to.
pub(crate) enum Fetched {
    Nothing,
    UnderWay,
    Over(OpId, Done, Copied),
}

/// How the bytes of a message came.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Copied {
    /// All in pieces that the sender pushed.
    ThroughRing,
    /// Some or all from the sender's memory.
    ByKernel,
    FromMapping,
}

impl Fetch {
    fn position(&self, offset: usize) -> u64 {
        self.start.saturating_add(offset as u64)
    }

    /// Copies what is new in the piece. `false` if the piece lies further on.
    fn take(&mut self, piece: Piece<'_>) -> bool {
        let room = self.landing.len() - self.filled;
        let known = self.position(self.filled).checked_sub(piece.position);
        let Some(known) = known.filter(|_| room > 0) else {
            return false;
        };
        let new = piece.bytes.get(known as usize..).unwrap_or_default();
        let new = &new[..new.len().min(room)];
        copy_incoming(&mut self.landing[self.filled..][..new.len()], new);
        (self.filled, self.waiting_since) = (self.filled + new.len(), None);
        true
    }

    fn finish(self, error: Option<io::Error>) -> Fetched {
        let copied = match self.source {
            Source::Mapping(..) => Copied::FromMapping,
            Source::Process(..) if self.read > 0 => Copied::ByKernel,
            Source::Process(..) => Copied::ThroughRing,
        };
        let done = match error {
            None => Done::Get(self.landing),
            Some(error) => Done::Failed(SmError::Unreadable(error).into(), Some(self.landing)),
        };
        Fetched::Over(self.id, done, copied)
    }
}

impl Fetcher {
    pub(super) fn is_busy(&self) -> bool {
        self.fetch.is_some()
    }

    pub(super) fn start(&mut self, id: OpId, source: Source, start: u64, landing: Buffer) {
        self.has_left_piece = false;
        self.fetch = Some(Fetch {
            id,
            source,
            landing,
            start,
            filled: 0,
            read: 0,
            waiting_since: None,
        });
    }

    pub(super) fn cancel(&mut self) -> Option<(OpId, Buffer)> {
        self.fetch.take().map(|fetch| (fetch.id, fetch.landing))
    }

    fn want_nothing_before(&mut self, position: u64, job: &Job) {
        self.unwanted_before = self.unwanted_before.max(position);
        job.set_unwanted_before(self.unwanted_before);
    }

    /// Takes or drops a piece, or answers `false` to leave it in the ring. That happens once to a
    /// piece whose fetch has not started, which gives the node one turn to start it.
    pub(super) fn take(&mut self, piece: Piece<'_>, may_leave: bool, job: &Job) -> bool {
        self.is_sender_away = false;
        let end = piece.position.saturating_add(piece.bytes.len() as u64);
        if self.fetch.as_mut().is_some_and(|it| it.take(piece)) || end <= self.unwanted_before {
            return true;
        }
        self.has_left_piece = may_leave && !self.has_left_piece;
        if !self.has_left_piece {
            self.want_nothing_before(piece.message_end, job);
        }
        !self.has_left_piece
    }

    /// Ends the fetch if it is whole, and otherwise reads a part unless pieces are to be expected.
    pub(super) fn step(&mut self, job: &Job) -> Result<Fetched, SmError> {
        let Some(mut fetch) = self.fetch.take() else {
            return Ok(Fetched::Nothing);
        };
        let len = fetch.landing.len();
        if fetch.filled == len {
            return Ok(fetch.finish(None));
        }
        let is_pushed = matches!(fetch.source, Source::Process(..))
            && fetch.position(fetch.filled) >= self.unwanted_before;
        if is_pushed && !self.is_sender_away {
            let now = Instant::now();
            self.is_sender_away = now - *fetch.waiting_since.get_or_insert(now) >= PATIENCE;
            self.fetch = Some(fetch);
            return Ok(Fetched::UnderWay);
        }

        let most = if is_pushed { fetch.read } else { MAX_PIECE };
        let (offset, count) = (fetch.filled, most.clamp(FIRST_READ, MAX_PIECE));
        let end = len.min(offset + count);
        self.want_nothing_before(fetch.position(end), job);
        let into = &mut fetch.landing[offset..end];
        let read = job.while_offered(|| match &fetch.source {
            Source::Process(process, address) => {
                process.read(address.wrapping_add(offset as u64), into)
            }
            Source::Mapping(mapping, start) => (mapping.read(start.saturating_add(offset), into))
                .ok_or_else(|| io::ErrorKind::InvalidInput.into()),
        });
        let outcome = match read {
            Some(Ok(())) => {
                (fetch.filled, fetch.read) = (end, fetch.read + end - offset);
                if end == len {
                    return Ok(fetch.finish(None));
                }
                Ok(Fetched::UnderWay)
            }
            Some(Err(error)) if error.raw_os_error() != Some(libc::ESRCH) => {
                job.set_readable(false);
                self.want_nothing_before(fetch.position(len), job);
                return Ok(fetch.finish(Some(error)));
            }
            Some(Err(_)) | None => {
                // The sender may have reused the memory by the time that it was read.
                into.fill(0);
                Err(SmError::Closed)
            }
        };
        self.fetch = Some(fetch);
        outcome
    }
}
