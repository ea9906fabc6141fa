//! What a listener keeps of the callers that have proved nothing yet, and its pause when it
//! cannot accept.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{ConnectError, HELP, settings};
use crate::help::{Help, show};
use crate::params::Params;

/// How long a caller has to greet. A peer that was slower calls again.
pub(super) const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the listener is left alone after it could not accept.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) const ACCEPTS_PER_SERVICE: usize = 256;

/// The callers that a listener drops when their time is up or there are too many, oldest first.
#[derive(Debug)]
pub(crate) struct Strangers<Id, Socket = ()> {
    callers: VecDeque<Stranger<Id, Socket>>,
    limit: usize,
    paused_until: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct Stranger<Id, Socket> {
    id: Id,
    pub(crate) socket: Socket,
    pub(crate) deadline: Instant,
}

impl<Id: Copy + PartialEq, Socket> Strangers<Id, Socket> {
    pub(crate) fn new(params: &Params) -> Self {
        Self {
            callers: VecDeque::new(),
            limit: params.get(&settings::PENDING) as usize,
            paused_until: None,
        }
    }

    pub(crate) fn push(&mut self, id: Id, socket: Socket, now: Instant) {
        let deadline = now + GREETING_TIMEOUT;
        self.callers.push_back(Stranger {
            id,
            socket,
            deadline,
        });
    }

    pub(crate) fn socket(&mut self, id: Id) -> Option<&mut Socket> {
        let caller = self.callers.iter_mut().find(|it| it.id == id)?;
        Some(&mut caller.socket)
    }

    pub(crate) fn remove(&mut self, id: Id) -> Option<Stranger<Id, Socket>> {
        let place = self.callers.iter().position(|it| it.id == id)?;
        self.callers.remove(place)
    }

    pub(crate) fn oldest(&self) -> Option<Id> {
        self.callers.front().map(|it| it.id)
    }

    /// The oldest, while there are too many.
    pub(crate) fn surplus(&self) -> Option<Id> {
        self.oldest().filter(|_| self.callers.len() > self.limit)
    }

    /// The oldest, if its time is up.
    pub(crate) fn expired(&self, now: Instant) -> Option<Id> {
        let oldest = self.callers.front()?;
        (oldest.deadline <= now).then_some(oldest.id)
    }

    /// The oldest, if it has had long enough that its descriptor may go to another caller.
    pub(crate) fn dispensable(&self, now: Instant) -> Option<Id> {
        self.expired(now + GREETING_TIMEOUT - ACCEPT_PAUSE)
    }

    /// Warns that `accept` has failed. The caller must stop watching the listener until
    /// [`Strangers::end_pause`], since that stays readable and would keep the node spinning.
    pub(crate) fn pause(&mut self, errno: Errno, help: &Help, now: Instant) {
        let limit = ConnectError::system("accept", errno);
        show!(help, HELP, "cannot accept", limit);
        self.paused_until = Some(now + ACCEPT_PAUSE);
    }

    /// Whether a pause has just ended.
    pub(crate) fn end_pause(&mut self, now: Instant) -> bool {
        self.paused_until.take_if(|due| *due <= now).is_some()
    }

    /// When the oldest expires or the pause ends.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let expiry = self.callers.front().map(|it| it.deadline);
        expiry.into_iter().chain(self.paused_until).min()
    }
}
