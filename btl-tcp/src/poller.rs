//! Which sockets to poll, and when.
//!
//! The few sockets with recent traffic are *hot*: every `progress` just reads them, which is one
//! system call where epoll and a read would be two. The rest are found by epoll, at a pace meant to
//! cost a node busy on another transport little.

use std::io::Result;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use btl::Peer;
use btl::transport::connect::Lane;
use btl::transport::{Epoll, Interest, Ready, ReadyList};

pub(crate) const MAX_HOT: usize = 4;
/// How long a socket stays hot without traffic.
const HOT_TIMEOUT: Duration = Duration::from_micros(500);
/// The time between two polls while the hot set has room.
const EPOLL_INTERVAL: Duration = Duration::from_micros(40);
/// The most calls of `progress` between two polls.
const MAX_STRIDE: u32 = 4096;

/// After this many reads and writes with no sleep between, a hot socket leaves epoll, since
/// the kernel otherwise runs epoll's callback for every packet.
const STREAK_TO_LEAVE: u32 = 32;

const CONNECTOR: u64 = u64::MAX;

/// What an epoll event is about.
pub(crate) enum Source {
    Connector,
    Connection { peer_index: usize, lane: Lane },
}

impl Source {
    pub(crate) fn of(ready: Ready) -> Self {
        match ready.token {
            CONNECTOR => Self::Connector,
            token => Self::Connection {
                peer_index: (token >> 8) as usize,
                lane: Lane(token as u8),
            },
        }
    }
}

/// One socket's place in epoll and in the hot set.
#[derive(Debug)]
pub(crate) struct PollState {
    peer: Peer,
    lane: Lane,
    /// `None` while it is not in epoll.
    interest: Option<Interest>,
    hot: bool,
    streak: u32,
    /// Whether it has had traffic since the last poll, and else when it last had.
    had_traffic: bool,
    last_traffic: Instant,
}

impl PollState {
    pub(crate) fn new(peer: Peer, lane: Lane, now: Instant) -> Self {
        Self {
            peer,
            lane,
            interest: None,
            hot: false,
            streak: 0,
            had_traffic: false,
            last_traffic: now,
        }
    }

    #[inline]
    pub(crate) fn lane(&self) -> Lane {
        self.lane
    }

    pub(crate) fn is_hot(&self) -> bool {
        self.hot
    }

    pub(crate) fn end_streak(&mut self) {
        self.streak = 0;
    }
}

#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Epoll,
    hot: Vec<(Peer, Lane)>,
    /// A socket has had traffic since the last poll and found the hot set full.
    hot_set_overflowed: bool,
    overflow_until: Instant,
    /// The calls of `progress` between two polls. Counting them is cheaper than reading the clock.
    stride: u32,
    countdown: u32,
    polled_at: Instant,
}

impl Poller {
    pub(crate) fn new(connector: BorrowedFd<'_>, now: Instant) -> Result<Self> {
        let epoll = Epoll::new()?;
        epoll.add(connector, CONNECTOR, Interest::Read)?;
        Ok(Self {
            epoll,
            hot: Vec::with_capacity(MAX_HOT),
            hot_set_overflowed: false,
            overflow_until: now,
            stride: 1,
            countdown: 1,
            polled_at: now,
        })
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    #[inline]
    pub(crate) fn hot(&self, index: usize) -> Option<(Peer, Lane)> {
        self.hot.get(index).copied()
    }

    #[inline]
    pub(crate) fn hot_count(&self) -> usize {
        self.hot.len()
    }

    /// Records traffic on a socket.
    #[inline]
    pub(crate) fn note_traffic(&mut self, poll_state: &mut PollState) {
        poll_state.had_traffic = true;
        poll_state.streak = poll_state.streak.saturating_add(1);
        if poll_state.hot {
            return;
        }
        // The stride was measured on calls that were far cheaper than they are about to be.
        (self.stride, self.countdown) = (1, 1);
        if self.hot.len() < MAX_HOT {
            poll_state.hot = true;
            self.hot.push((poll_state.peer, poll_state.lane));
        } else {
            self.hot_set_overflowed = true;
        }
    }

    /// Takes a socket out of the hot set if it has been quiet for long.
    pub(crate) fn expire_if_idle(&mut self, poll_state: &mut PollState, now: Instant) {
        if std::mem::take(&mut poll_state.had_traffic) {
            poll_state.last_traffic = now;
        } else if now.duration_since(poll_state.last_traffic) >= HOT_TIMEOUT {
            self.drop_from_hot(poll_state);
        }
    }

    fn drop_from_hot(&mut self, poll_state: &mut PollState) {
        (poll_state.hot, poll_state.streak) = (false, 0);
        self.hot
            .retain(|&connection| connection != (poll_state.peer, poll_state.lane));
    }

    /// Brings a socket's place in epoll up to date.
    pub(crate) fn update(
        &self,
        poll_state: &mut PollState,
        socket: &OwnedFd,
        blocked: bool,
    ) -> Result<()> {
        let interest = match (
            poll_state.hot && poll_state.streak >= STREAK_TO_LEAVE,
            blocked,
        ) {
            (true, _) => None,
            (false, true) => Some(Interest::ReadWrite),
            (false, false) => Some(Interest::Read),
        };
        let token = (poll_state.peer.index() as u64) << 8 | u64::from(poll_state.lane.0);
        match (poll_state.interest, interest) {
            (old, new) if old == new => {}
            (_, None) => self.epoll.remove(socket),
            (None, Some(new)) => self.epoll.add(socket, token, new)?,
            (Some(_), Some(new)) => self.epoll.modify(socket, token, new)?,
        }
        poll_state.interest = interest;
        Ok(())
    }

    pub(crate) fn remove(&mut self, poll_state: &mut PollState, socket: &OwnedFd) {
        self.drop_from_hot(poll_state);
        if poll_state.interest.take().is_some() {
            self.epoll.remove(socket);
        }
    }

    /// Counts a call of `progress`, and returns whether it is to poll.
    #[inline]
    pub(crate) fn is_due(&mut self) -> bool {
        self.countdown = self.countdown.saturating_sub(1);
        self.countdown == 0
    }

    /// The sockets that are ready. It also sets when the next poll is due.
    pub(crate) fn poll<'a, const N: usize>(
        &mut self,
        list: &'a mut ReadyList<N>,
        now: Instant,
    ) -> impl Iterator<Item = Ready> + use<'a, N> {
        if std::mem::take(&mut self.hot_set_overflowed) {
            self.overflow_until = now + HOT_TIMEOUT;
        }
        let calls = u128::from(self.stride - self.countdown).max(1);
        let took = now.duration_since(self.polled_at).as_nanos().max(1);
        let fitting = (calls * EPOLL_INTERVAL.as_nanos() / took).min(MAX_STRIDE.into()) as u32;
        self.stride = match now < self.overflow_until {
            true => 1,
            false => fitting.clamp(1, 2 * self.stride),
        };
        (self.countdown, self.polled_at) = (self.stride, now);
        self.epoll.poll(list)
    }
}
