//! The meeting point: a thread of rank 0 that admits ranks and completes their collectives.
//!
//! It has a thread of its own so that ranks are admitted, and strangers dropped, while rank 0 is
//! busy. Rank 0 talks to it over a socket pair, like any other member.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::Rendezvous;
use super::call::tune;
use super::wire::{Fault, Garbled, LONGEST_HELLO, Message};
use crate::bootstrap::Job;
use crate::bootstrap::job::check_room;
use crate::bootstrap::link::{Link, drain, sleep_on};
use crate::transport::connect::{Exhausted, keep_files_free};

/// Callers that have not shown the key. The oldest gives way; if it was a rank, it calls again.
const MOST_CALLERS: usize = 128;
const TIME_TO_SAY_HELLO: Duration = Duration::from_secs(10);
const TIME_TO_DRAIN: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Root {
    listener: TcpListener,
    key: Vec<u8>,
    opened: Instant,
    timeout: Duration,
    host_timeout: Duration,
    callers: VecDeque<(Link, Instant)>,
    seats: Vec<Seat>,
    /// Seats never taken. The job has formed when there are none.
    vacant: usize,
    refused: usize,
    /// Ranks that have gone, in the order they went.
    gone: Vec<usize>,
    contributions: Vec<Option<Vec<u8>>>,
    contributed: usize,
    /// Bytes read from members since the last collective ended.
    received: usize,
    fault: Option<Fault>,
}

enum Seat {
    Vacant,
    Taken(Link),
    Left,
}

impl Root {
    pub(super) fn new(listener: TcpListener, rank_zero: Link, job: &Rendezvous) -> Self {
        let size = job.size;
        let others = (1..size).map(|_| Seat::Vacant);
        Self {
            listener,
            key: job.key.clone(),
            opened: Instant::now(),
            timeout: job.timeout,
            host_timeout: job.host_timeout(),
            callers: VecDeque::new(),
            seats: [Seat::Taken(rank_zero)].into_iter().chain(others).collect(),
            vacant: size - 1,
            refused: 0,
            gone: Vec::new(),
            contributions: vec![None; size],
            contributed: 0,
            received: 0,
            fault: None,
        }
    }

    /// Serves until rank 0 leaves, then delivers what the others are still owed.
    pub(super) fn run(mut self) {
        self.announce_if_formed();
        while matches!(self.seats[0], Seat::Taken(_)) {
            if let Err(error) = self.turn() {
                self.fail_with(&error);
                break;
            }
        }
        if let Some(&rank) = self.gone.first() {
            self.fail(Fault::Lost { rank });
        }
        let links = self.seats.into_iter().filter_map(|seat| match seat {
            Seat::Taken(link) => Some(link),
            _ => None,
        });
        drain(links.collect(), Instant::now() + TIME_TO_DRAIN);
    }

    fn turn(&mut self) -> io::Result<()> {
        // Members first: a rank that left and came back for a new job is no duplicate.
        for rank in self.sleep()? {
            self.hear_member(rank);
        }
        for (link, since) in std::mem::take(&mut self.callers) {
            self.hear_caller(link, since);
        }
        self.accept();
        self.look_for_absentees();
        Ok(())
    }

    /// Returns the members that need attention.
    fn sleep(&self) -> io::Result<Vec<usize>> {
        let members = self.seats.iter().enumerate();
        let (ranks, mut watched): (Vec<_>, Vec<_>) = members
            .filter_map(|(rank, seat)| match seat {
                Seat::Taken(link) => Some((rank, link.interest())),
                _ => None,
            })
            .unzip();
        watched.extend(self.callers.iter().map(|(link, _)| link.interest()));
        watched.push(PollFd::new(&self.listener, PollFlags::IN));

        let forming = (self.vacant > 0 && self.fault.is_none()).then(|| self.opened + self.timeout);
        let greeting = self
            .callers
            .front()
            .map(|(_, since)| *since + TIME_TO_SAY_HELLO);
        let next = forming.into_iter().chain(greeting).min();
        let patience = next.map_or(Duration::MAX, |at| {
            at.saturating_duration_since(Instant::now())
        });
        sleep_on(&mut watched, patience)?;

        let woken = ranks.into_iter().zip(&watched);
        Ok(woken
            .filter(|(_, fd)| !fd.revents().is_empty())
            .map(|(rank, _)| rank)
            .collect())
    }

    fn accept(&mut self) {
        // Half a list at most, so that every caller is heard before it can be pushed out.
        for _ in 0..MOST_CALLERS / 2 {
            let error = match self.listener.accept() {
                Ok((stream, _)) => {
                    keep_files_free(&stream);
                    if self.callers.len() == MOST_CALLERS {
                        self.callers.pop_front();
                    }
                    if tune(&stream, self.host_timeout).is_ok() {
                        self.hear_caller(Link::new(stream), Instant::now());
                    }
                    continue;
                }
                Err(error) => error,
            };
            if let Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) =
                Errno::from_io_error(&error)
                && self.callers.pop_front().is_none()
            {
                if self.vacant > 0 {
                    self.fail_with(&error);
                }
                std::thread::sleep(ACCEPT_PAUSE);
            }
            return;
        }
    }

    fn hear_caller(&mut self, mut link: Link, since: Instant) {
        if link.pump().is_err() {
            return;
        }
        match Message::take(&mut link.input, LONGEST_HELLO) {
            Ok(Some(Message::Hello { rank, size, key })) => self.admit(link, rank, size, &key),
            Ok(None) if since.elapsed() < TIME_TO_SAY_HELLO => {
                self.callers.push_back((link, since))
            }
            // Any frame of ours shows the caller which version this is.
            Err(Garbled::Version(_)) => link.send(Message::Failed(Fault::WrongKey).encode()),
            _ => tracing::debug!("dropped a stranger at the job's root"),
        }
    }

    fn admit(&mut self, mut link: Link, rank: usize, size: usize, key: &[u8]) {
        let root = self.seats.len();
        let fault = match self.seats.get(rank) {
            _ if !same_secret(key, &self.key) => Fault::WrongKey,
            Some(Seat::Vacant) if size == root => match &self.fault {
                Some(fault) => fault.clone(),
                None => {
                    link.send(Message::Admitted.encode());
                    self.seats[rank] = Seat::Taken(link);
                    self.vacant -= 1;
                    return self.announce_if_formed();
                }
            },
            Some(Seat::Taken(_)) if size == root => Fault::Duplicate { rank },
            // It is ahead of us, in the next job at this address, and will call again.
            Some(Seat::Left) if size == root => return,
            _ => Fault::WrongSize { root },
        };
        tracing::warn!(rank, ?fault, "turned a caller away from the job");
        link.send(Message::Failed(fault.clone()).encode());
        match fault {
            // Nobody can tell which of the two is meant to have the seat.
            Fault::Duplicate { .. } if self.vacant > 0 => self.fail(fault),
            _ => self.refused += 1,
        }
    }

    fn announce_if_formed(&mut self) {
        if self.vacant == 0 {
            self.broadcast(&Message::Formed);
        }
    }

    fn hear_member(&mut self, rank: usize) {
        if let Err(error) = check_room(self.received) {
            self.fail_with(&error);
        }
        let Seat::Taken(link) = &mut self.seats[rank] else {
            return;
        };
        let had = link.input.len();
        let heard = link.pump().ok();
        self.received += link.input.len() - had;
        if self.fault.is_some() {
            // Only the member's leaving matters now.
            link.input = Default::default();
        }
        match heard.map(|()| Message::take(&mut link.input, Job::MAX_CONTRIBUTION)) {
            Some(Ok(None)) => {}
            Some(Ok(Some(Message::Contribution(bytes)))) if self.contributions[rank].is_none() => {
                self.contribute(rank, bytes);
            }
            _ => {
                self.seats[rank] = Seat::Left;
                self.gone.push(rank);
            }
        }
    }

    fn contribute(&mut self, rank: usize, bytes: Vec<u8>) {
        self.contributions[rank] = Some(bytes);
        self.contributed += 1;
        if self.contributed == self.seats.len() {
            (self.contributed, self.received) = (0, 0);
            let all = self
                .contributions
                .iter_mut()
                .filter_map(Option::take)
                .collect();
            self.broadcast(&Message::Gathered(all));
        }
    }

    /// A rank may leave whenever it likes, as long as nobody waits for it.
    fn look_for_absentees(&mut self) {
        let awaited = self.vacant > 0 || self.contributed > 0;
        let mut absent = self
            .gone
            .iter()
            .filter(|&&rank| self.contributions[rank].is_none());
        if awaited && let Some(&rank) = absent.next() {
            self.fail(Fault::Lost { rank });
        } else if self.vacant > 0 && self.opened.elapsed() >= self.timeout {
            let ranks = (0..self.seats.len()).filter(|&at| matches!(self.seats[at], Seat::Vacant));
            self.fail(Fault::Missing {
                ranks: ranks.collect(),
                refused: self.refused,
                waited: self.timeout,
            });
        }
    }

    fn fail_with(&mut self, error: &io::Error) {
        let errno = error.raw_os_error().unwrap_or_default();
        self.fail(match Exhausted::of(error) {
            Some(Exhausted::ProcessFiles(limit)) => Fault::OpenFiles { limit },
            _ => Fault::System { errno },
        });
    }

    fn fail(&mut self, fault: Fault) {
        self.broadcast(&Message::Failed(fault.clone()));
        self.fault.get_or_insert(fault);
    }

    /// Nothing follows a failure.
    fn broadcast(&mut self, message: &Message) {
        if self.fault.is_some() {
            return;
        }
        let frame = message.encode();
        for seat in &mut self.seats {
            if let Seat::Taken(link) = seat {
                link.send(frame.clone());
            }
        }
    }
}

/// Takes the same time wherever the first difference is.
fn same_secret(a: &[u8], b: &[u8]) -> bool {
    let differences = a.iter().zip(b).fold(0, |all, (a, b)| all | (a ^ b));
    a.len() == b.len() && std::hint::black_box(differences) == 0
}
