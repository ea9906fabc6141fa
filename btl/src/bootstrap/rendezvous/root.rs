//! The meeting point: a thread of rank 0 that admits ranks and completes their collectives.
//!
//! It has a thread of its own so that ranks are admitted, and strangers dropped, while rank 0 is
//! busy. Rank 0 talks to it over a socket pair, like any other member.

use std::io;
use std::time::{Duration, Instant};

use super::Rendezvous;
use super::door::{Arrival, Door};
use super::wire::{Fault, Message};
use crate::bootstrap::Job;
use crate::bootstrap::job::check_room;
use crate::bootstrap::link::{Link, drain, sleep_on};
use crate::bootstrap::patience::Patience;
use crate::error::name_ranks;
use crate::transport::connect::Exhausted;

const TIME_TO_DRAIN: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Root {
    door: Door,
    patience: Patience,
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
    /// The rank has dropped its job, and its process has yet to end.
    Leaving(Link),
    Succeeded,
    Failed,
}

impl Root {
    pub(super) fn new(door: Door, rank_zero: Link, job: &Rendezvous) -> Self {
        let size = job.size;
        let others = (1..size).map(|_| Seat::Vacant);
        Self {
            door,
            patience: job.patience(),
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
        let served = self.door.serve();
        for arrival in self.door.take_arrivals() {
            self.admit(arrival);
        }
        if let Err(error) = served {
            // Those that have greeted get to hear why.
            if self.vacant > 0 && !self.door.expects_arrivals() {
                self.fail_with(&error);
            }
            std::thread::sleep(ACCEPT_PAUSE);
        }
        self.look_for_absentees();
        Ok(())
    }

    /// Returns the members that need attention.
    fn sleep(&self) -> io::Result<Vec<usize>> {
        let members = self.seats.iter().enumerate();
        let (ranks, mut watched): (Vec<_>, Vec<_>) = members
            .filter_map(|(rank, seat)| match seat {
                Seat::Taken(link) | Seat::Leaving(link) => Some((rank, link.interest())),
                _ => None,
            })
            .unzip();
        watched.extend(self.door.interests());

        let forming =
            (self.is_forming()).then(|| self.patience.left().min(self.patience.until_notice()));
        let caller = (self.door.deadline()).map(|at| at.saturating_duration_since(Instant::now()));
        let patience = forming
            .into_iter()
            .chain(caller)
            .min()
            .unwrap_or(Duration::MAX);
        sleep_on(&mut watched, patience)?;

        let woken = ranks.into_iter().zip(&watched);
        Ok(woken
            .filter(|(_, fd)| !fd.revents().is_empty())
            .map(|(rank, _)| rank)
            .collect())
    }

    fn admit(
        &mut self,
        Arrival {
            mut link,
            rank,
            size,
        }: Arrival,
    ) {
        let root = self.seats.len();
        let fault = match self.seats.get(rank) {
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
            Some(Seat::Failed) if size == root => Fault::Replacement { rank },
            // It is ahead of rank 0, in the next job at this address.
            Some(Seat::Leaving(_) | Seat::Succeeded) if size == root => {
                return link.send(Message::Later.encode());
            }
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
        let (Seat::Taken(link) | Seat::Leaving(link)) = &mut self.seats[rank] else {
            return;
        };
        let had = link.input.len();
        let is_open = link.pump().is_ok();
        self.received += link.input.len() - had;
        while let Seat::Taken(link) | Seat::Leaving(link) = &mut self.seats[rank] {
            // After a fault only the member's leaving matters, and memory may have run out.
            let limit = if self.fault.is_some() {
                0
            } else {
                Job::MAX_CONTRIBUTION
            };
            match Message::take(&mut link.input, limit) {
                Ok(None) if is_open => return,
                Ok(Some(Message::Contribution(_))) | Err(_) if self.fault.is_some() => {
                    link.discard_input()
                }
                Ok(Some(Message::Contribution(bytes))) if self.contributions[rank].is_none() => {
                    self.contribute(rank, bytes);
                }
                Ok(Some(Message::Leaving)) => self.unseat(rank, Seat::Leaving),
                Ok(Some(Message::Succeeded)) => self.unseat(rank, |_| Seat::Succeeded),
                _ => self.unseat(rank, |_| Seat::Failed),
            }
        }
    }

    fn unseat(&mut self, rank: usize, next: impl FnOnce(Link) -> Seat) {
        let seat = std::mem::replace(&mut self.seats[rank], Seat::Failed);
        self.gone
            .extend(matches!(seat, Seat::Taken(_)).then_some(rank));
        if let Seat::Taken(link) | Seat::Leaving(link) = seat {
            self.seats[rank] = next(link);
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
        } else if self.is_forming() {
            let seats = self.seats.iter().enumerate();
            let vacant = || {
                Vec::from_iter(
                    seats
                        .clone()
                        .filter(|it| matches!(it.1, Seat::Vacant))
                        .map(|it| it.0),
                )
            };
            if !self.patience.left().is_zero() {
                let what = || format!("{} to call it{}", name_ranks(&vacant()), self.door.place());
                return self.patience.mention(what);
            }
            self.fail(Fault::Missing {
                ranks: vacant(),
                refused: self.refused + self.door.wrong_keys,
                waited: self.patience.timeout,
            });
        }
    }

    fn is_forming(&self) -> bool {
        self.vacant > 0 && self.fault.is_none()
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
