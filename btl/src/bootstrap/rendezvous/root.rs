//! The meeting point: a thread of rank 0 that admits ranks and completes their collectives.
//!
//! It has a thread of its own so that ranks are admitted, and strangers dropped, while rank 0 is
//! busy. Rank 0 talks to it over a socket pair, like any other member.

use std::io;
use std::time::{Duration, Instant};

use super::Rendezvous;
use super::acceptor::{Arrival, RootAcceptor};
use super::wire::{Fault, Message};
use crate::bootstrap::Job;
use crate::bootstrap::buffered_socket::{BufferedSocket, drain, sleep_on};
use crate::bootstrap::job::check_room;
use crate::bootstrap::startup_timer::StartupTimer;
use crate::error::name_ranks;
use crate::transport::connect::Exhausted;

const TIME_TO_DRAIN: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Root {
    acceptor: RootAcceptor,
    timer: StartupTimer,
    slots: Vec<RankSlot>,
    /// Slots never taken. The job has formed when there are none.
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

enum RankSlot {
    Vacant,
    Taken(BufferedSocket),
    /// The rank has dropped its job, and its process has yet to end.
    Leaving(BufferedSocket),
    Succeeded,
    Failed,
}

impl Root {
    pub(super) fn new(acceptor: RootAcceptor, rank_zero: BufferedSocket, job: &Rendezvous) -> Self {
        let size = job.size;
        let others = (1..size).map(|_| RankSlot::Vacant);
        Self {
            acceptor,
            timer: job.startup_timer(),
            slots: [RankSlot::Taken(rank_zero)]
                .into_iter()
                .chain(others)
                .collect(),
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
        while matches!(self.slots[0], RankSlot::Taken(_)) {
            if let Err(error) = self.turn() {
                self.fail_with(&error);
                break;
            }
        }
        if let Some(&rank) = self.gone.first() {
            self.fail(Fault::Lost { rank });
        }
        let connections = self.slots.into_iter().filter_map(|slot| match slot {
            RankSlot::Taken(connection) => Some(connection),
            _ => None,
        });
        drain(connections.collect(), Instant::now() + TIME_TO_DRAIN);
    }

    fn turn(&mut self) -> io::Result<()> {
        // Read members before new callers, or a rank that has left and called for the next job
        // would look like a duplicate.
        for rank in self.sleep()? {
            self.hear_member(rank);
        }
        let served = self.acceptor.serve();
        for arrival in self.acceptor.take_arrivals() {
            self.admit(arrival);
        }
        if let Err(error) = served {
            // Stay until the callers that have greeted have been told why the job failed.
            if self.vacant > 0 && !self.acceptor.expects_arrivals() {
                self.fail_with(&error);
            }
            std::thread::sleep(ACCEPT_PAUSE);
        }
        self.look_for_absentees();
        Ok(())
    }

    /// Returns the members that need attention.
    fn sleep(&self) -> io::Result<Vec<usize>> {
        let members = self.slots.iter().enumerate();
        let (ranks, mut watched): (Vec<_>, Vec<_>) = members
            .filter_map(|(rank, slot)| match slot {
                RankSlot::Taken(connection) | RankSlot::Leaving(connection) => {
                    Some((rank, connection.interest()))
                }
                _ => None,
            })
            .unzip();
        watched.extend(self.acceptor.interests());

        let forming =
            (self.is_forming()).then(|| self.timer.left().min(self.timer.until_warning()));
        let caller =
            (self.acceptor.deadline()).map(|at| at.saturating_duration_since(Instant::now()));
        let max_wait = forming
            .into_iter()
            .chain(caller)
            .min()
            .unwrap_or(Duration::MAX);
        sleep_on(&mut watched, max_wait)?;

        let woken = ranks.into_iter().zip(&watched);
        Ok(woken
            .filter(|(_, fd)| !fd.revents().is_empty())
            .map(|(rank, _)| rank)
            .collect())
    }

    fn admit(
        &mut self,
        Arrival {
            mut connection,
            rank,
            size,
        }: Arrival,
    ) {
        let root = self.slots.len();
        let fault = match self.slots.get(rank) {
            Some(RankSlot::Vacant) if size == root => match &self.fault {
                Some(fault) => fault.clone(),
                None => {
                    connection.send(Message::Admitted.encode());
                    self.slots[rank] = RankSlot::Taken(connection);
                    self.vacant -= 1;
                    return self.announce_if_formed();
                }
            },
            Some(RankSlot::Taken(_)) if size == root => Fault::Duplicate { rank },
            Some(RankSlot::Failed) if size == root => Fault::Replacement { rank },
            // It is ahead of rank 0, in the next job at this address.
            Some(RankSlot::Leaving(_) | RankSlot::Succeeded) if size == root => {
                return connection.send(Message::Later.encode());
            }
            _ => Fault::WrongSize { root },
        };
        tracing::warn!(rank, ?fault, "turned a caller away from the job");
        connection.send(Message::Failed(fault.clone()).encode());
        match fault {
            // There is no telling which of the two processes is the real rank.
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
        let (RankSlot::Taken(connection) | RankSlot::Leaving(connection)) = &mut self.slots[rank]
        else {
            return;
        };
        let had = connection.input.len();
        let is_open = connection.pump().is_ok();
        self.received += connection.input.len() - had;
        while let RankSlot::Taken(connection) | RankSlot::Leaving(connection) =
            &mut self.slots[rank]
        {
            // After a fault only the member's leaving matters, and memory may have run out.
            let limit = if self.fault.is_some() {
                0
            } else {
                Job::MAX_CONTRIBUTION
            };
            match Message::take(&mut connection.input, limit) {
                Ok(None) if is_open => return,
                Ok(Some(Message::Contribution(_))) | Err(_) if self.fault.is_some() => {
                    connection.discard_input()
                }
                Ok(Some(Message::Contribution(bytes))) if self.contributions[rank].is_none() => {
                    self.contribute(rank, bytes);
                }
                Ok(Some(Message::Leaving)) => self.unseat(rank, RankSlot::Leaving),
                Ok(Some(Message::Succeeded)) => self.unseat(rank, |_| RankSlot::Succeeded),
                _ => self.unseat(rank, |_| RankSlot::Failed),
            }
        }
    }

    fn unseat(&mut self, rank: usize, next: impl FnOnce(BufferedSocket) -> RankSlot) {
        let slot = std::mem::replace(&mut self.slots[rank], RankSlot::Failed);
        self.gone
            .extend(matches!(slot, RankSlot::Taken(_)).then_some(rank));
        if let RankSlot::Taken(connection) | RankSlot::Leaving(connection) = slot {
            self.slots[rank] = next(connection);
        }
    }

    fn contribute(&mut self, rank: usize, bytes: Vec<u8>) {
        self.contributions[rank] = Some(bytes);
        self.contributed += 1;
        if self.contributed == self.slots.len() {
            (self.contributed, self.received) = (0, 0);
            let all = self
                .contributions
                .iter_mut()
                .filter_map(Option::take)
                .collect();
            self.broadcast(&Message::Gathered(all));
        }
    }

    /// Fails the collective if a rank has left without entering it. Leaving is harmless while
    /// nobody waits.
    fn look_for_absentees(&mut self) {
        let awaited = self.vacant > 0 || self.contributed > 0;
        let mut absent = self
            .gone
            .iter()
            .filter(|&&rank| self.contributions[rank].is_none());
        if awaited && let Some(&rank) = absent.next() {
            self.fail(Fault::Lost { rank });
        } else if self.is_forming() {
            let slots = self.slots.iter().enumerate();
            let vacant = || {
                Vec::from_iter(
                    slots
                        .clone()
                        .filter(|it| matches!(it.1, RankSlot::Vacant))
                        .map(|it| it.0),
                )
            };
            if !self.timer.left().is_zero() {
                let what = || {
                    format!(
                        "{} to call it{}",
                        name_ranks(&vacant()),
                        self.acceptor.place()
                    )
                };
                return self.timer.warn_if_long(what);
            }
            self.fail(Fault::Missing {
                ranks: vacant(),
                refused: self.refused + self.acceptor.wrong_keys,
                waited: self.timer.timeout,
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
        for slot in &mut self.slots {
            if let RankSlot::Taken(connection) = slot {
                connection.send(frame.clone());
            }
        }
    }
}
