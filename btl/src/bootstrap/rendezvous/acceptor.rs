//! The root's listener: it drops strangers, and passes on the callers that have proved the key.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bytes::Buf;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::wire::{LONGEST_HELLO, Message};
use crate::bootstrap::buffered_socket::BufferedSocket;
use crate::process::{keep_files_free, random};
use crate::proof::{Key, Nonces, OPENING_LEN, TAG_LEN, Unproved};
use crate::transport::connect::{accept, local_address, note_working_address, tune};

/// The most callers that have not greeted. The oldest is dropped first; a real rank calls again.
const MOST_STRANGERS: usize = 128;
const TIME_TO_SAY_HELLO: Duration = Duration::from_secs(10);

pub(super) struct RootAcceptor {
    listener: OwnedFd,
    key: Key,
    host_timeout: Duration,
    /// Oldest first, like `greeted`.
    strangers: VecDeque<Caller>,
    greeted: VecDeque<Caller>,
    arrivals: Vec<Arrival>,
    /// How many callers had another key.
    pub(super) wrong_keys: usize,
}

struct Caller {
    connection: BufferedSocket,
    since: Instant,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Stranger,
    Challenged(Nonces),
    /// Its hello is due.
    Proved,
}

/// A caller that holds the key, and the place that it claims.
pub(super) struct Arrival {
    pub(super) connection: BufferedSocket,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl RootAcceptor {
    pub(super) fn new(listener: OwnedFd, key: Key, host_timeout: Duration) -> Self {
        Self {
            listener,
            key,
            host_timeout,
            strangers: VecDeque::new(),
            greeted: VecDeque::new(),
            arrivals: Vec::new(),
            wrong_keys: 0,
        }
    }

    /// " at ADDRESS" for error messages, or nothing if the address is unknown.
    pub(super) fn place(&self) -> String {
        local_address(&self.listener).map_or(String::new(), |address| format!(" at {address}"))
    }

    fn callers(&self) -> impl Iterator<Item = &Caller> {
        self.strangers.iter().chain(&self.greeted)
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let callers = self.callers().map(|caller| caller.connection.interest());
        callers.chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.callers().map(|it| it.since + TIME_TO_SAY_HELLO).min()
    }

    /// Hears every caller, and accepts new ones. It fails if the process has no room for one.
    pub(super) fn serve(&mut self) -> io::Result<()> {
        let greeted = std::mem::take(&mut self.greeted);
        for caller in greeted
            .into_iter()
            .chain(std::mem::take(&mut self.strangers))
        {
            self.hear(caller);
        }
        // Accept at most half the limit, so that every caller is read once before it can be
        // evicted.
        for _ in 0..MOST_STRANGERS / 2 {
            match accept(&self.listener) {
                Ok(socket) => self.take_in(socket),
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS))
                    if self.strangers.pop_front().is_none() =>
                {
                    return Err(errno.into());
                }
                Err(_) => break,
            }
        }
        Ok(())
    }

    pub(super) fn take_arrivals(&mut self) -> Vec<Arrival> {
        std::mem::take(&mut self.arrivals)
    }

    /// Whether some caller has greeted, and is yet to arrive.
    pub(super) fn expects_arrivals(&self) -> bool {
        !self.greeted.is_empty()
    }

    fn take_in(&mut self, socket: OwnedFd) {
        keep_files_free(&socket);
        if self.strangers.len() == MOST_STRANGERS {
            self.strangers.pop_front();
        }
        if tune(&socket, self.host_timeout).is_ok() {
            self.hear(Caller {
                connection: BufferedSocket::new(socket),
                since: Instant::now(),
                stage: Stage::Stranger,
            });
        }
    }

    fn hear(&mut self, mut caller: Caller) {
        if caller.connection.pump().is_err() {
            return;
        }
        match self.advance(&mut caller) {
            Ok(Some((rank, size))) => {
                let connection = caller.connection;
                let own = local_address(&connection.socket);
                own.iter().for_each(|own| note_working_address(own.ip()));
                self.arrivals.push(Arrival {
                    connection,
                    rank,
                    size,
                });
            }
            Ok(None) if caller.since.elapsed() >= TIME_TO_SAY_HELLO => {}
            Ok(None) if matches!(caller.stage, Stage::Stranger) => self.strangers.push_back(caller),
            Ok(None) => self.greeted.push_back(caller),
            Err(why) => {
                tracing::debug!(%why, "dropped a caller at the job's root");
                self.wrong_keys += usize::from(why == Unproved::WrongKey);
                if let Some(answer) = why.answer() {
                    caller.connection.send(answer.into());
                }
            }
        }
    }

    /// Takes in what the caller has said, and gives its rank and size once it has said all.
    fn advance(&self, caller: &mut Caller) -> Result<Option<(usize, usize)>, Unproved> {
        let Caller {
            connection, stage, ..
        } = caller;
        if let Stage::Stranger = stage
            && let Some(caller) = self.key.read_greeting(&connection.input)?
        {
            // Refuse a nonce that is in use, so that a replayed greeting holds only one socket.
            let is_same =
                |it: &Caller| matches!(it.stage, Stage::Challenged(n) if n.caller == caller);
            let listener = random().ok().filter(|_| !self.greeted.iter().any(is_same));
            let listener = listener.ok_or(Unproved::Junk)?;
            let nonces = Nonces { caller, listener };
            connection.input.advance(OPENING_LEN);
            connection.send(self.key.challenge(nonces).into());
            *stage = Stage::Challenged(nonces);
        }
        if let Stage::Challenged(nonces) = *stage
            && let Some(response) = connection.input.get(..TAG_LEN)
        {
            let checked = self.key.check_response(nonces, response);
            checked.map_err(|_| Unproved::Junk)?;
            connection.input.advance(TAG_LEN);
            *stage = Stage::Proved;
        }
        let Stage::Proved = stage else {
            return Ok(None);
        };
        match Message::take(&mut connection.input, LONGEST_HELLO) {
            Ok(Some(Message::Hello { rank, size })) => Ok(Some((rank, size))),
            Ok(None) => Ok(None),
            _ => Err(Unproved::Junk),
        }
    }
}
