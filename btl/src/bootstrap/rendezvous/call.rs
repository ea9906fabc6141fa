//! Calls rank 0 until it answers or the time is up.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Buf;
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt;

use super::wire::Message;
use super::{Member, Rendezvous, RootThread, out_of_turn, protocol};
use crate::bootstrap::link::{Link, sleep_on};
use crate::bootstrap::{BootstrapError, Result};
use crate::process::random;
use crate::transport::connect::proof::{OPENING_LEN, Unproved};
use crate::transport::connect::{
    Backoff, Exhausted, RetryPolicy, Setback, check_not_own_echo, dial_tcp,
};

/// Why an attempt did not get this rank in, where another may.
enum Miss {
    NoAnswer(io::Error),
    /// Rank 0 is still in a job that this rank has left.
    EarlierJob,
}

impl Rendezvous {
    /// Returns once the root has admitted this rank.
    pub(super) fn call(&self, addresses: &[SocketAddr], timeout: Duration) -> Result<Member> {
        let mut policy = RetryPolicy::from_params(&self.params);
        // Rank 0 may not have started yet, so only time counts.
        (policy.attempts, policy.timeout) = (u32::MAX, timeout);
        let attempt_timeout = policy.attempt_timeout;
        let mut backoff = Backoff::new(policy, fastrand::u64(..));
        let (start, mut is_early) = (Instant::now(), false);
        loop {
            let began = Instant::now();
            let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
            for address in addresses {
                let left = timeout.saturating_sub(start.elapsed());
                match self.attempt(address, left.min(attempt_timeout), start + timeout)? {
                    Ok(member) => return Ok(member),
                    Err(Miss::EarlierJob) => {
                        (cause, is_early) = (io::ErrorKind::ConnectionRefused.into(), true);
                    }
                    // An address that may yet answer outweighs one that never will.
                    Err(Miss::NoAnswer(error)) if Setback::of(&cause).is_none() => {
                        // The last attempt may be cut short by the deadline.
                        is_early &= error.kind() == io::ErrorKind::TimedOut;
                        cause = error;
                    }
                    Err(_) => {}
                }
            }
            if Setback::of(&cause).is_none() && Exhausted::of(&cause).is_some() {
                return Err(BootstrapError::system("connect to rank 0")(cause));
            }
            match backoff.failed(began.elapsed()) {
                Some(delay)
                    if Setback::of(&cause).is_some() && start.elapsed() + delay < timeout =>
                {
                    std::thread::sleep(delay)
                }
                _ if is_early => {
                    let (rank, waited) = (self.rank, start.elapsed());
                    return Err(BootstrapError::EarlierJob { rank, waited });
                }
                _ => {
                    return Err(BootstrapError::RootUnreachable {
                        root: self.root.clone(),
                        attempts: backoff.attempts(),
                        waited: start.elapsed(),
                        cause: Arc::new(cause),
                    });
                }
            }
        }
    }

    /// The outer error is final.
    ///
    /// Once connected it waits until `deadline`. A slow root that saw this rank hang up after its
    /// hello would take it for dead.
    fn attempt(
        &self,
        address: &SocketAddr,
        patience: Duration,
        deadline: Instant,
    ) -> Result<Result<Member, Miss>> {
        let mut member = match self.connect(address, patience) {
            Ok(socket) => Member {
                link: Link::new(socket),
                size: self.size,
                _root: RootThread(None),
            },
            Err(error) => return Ok(Err(Miss::NoAnswer(error))),
        };
        let (key, mut is_proved) = (self.key(), false);
        let nonce = random().map_err(BootstrapError::system("draw a nonce"))?;
        member.link.send(key.greet(nonce).into());
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Err(error) = member.link.pump_within(left) {
                return Ok(Err(Miss::NoAnswer(error)));
            }
            if is_proved {
                match member.take()? {
                    Some(Message::Admitted) => return Ok(Ok(member)),
                    Some(Message::Later) => return Ok(Err(Miss::EarlierJob)),
                    Some(_) => return Err(out_of_turn()),
                    None => {}
                }
            } else if let Some(response) =
                key.respond(nonce, &member.link.input).map_err(unproved)?
            {
                let (rank, size) = (self.rank, self.size);
                let hello = Message::Hello { rank, size }.encode();
                member.link.input.advance(OPENING_LEN);
                member.link.send([&response[..], &hello].concat().into());
                is_proved = true;
            }
        }
        Ok(Err(Miss::NoAnswer(io::ErrorKind::TimedOut.into())))
    }

    fn connect(&self, address: &SocketAddr, patience: Duration) -> io::Result<OwnedFd> {
        let socket = dial_tcp(*address, self.host_timeout())?;
        let deadline = Instant::now() + patience.max(Duration::from_millis(1));
        let mut watched = [PollFd::new(&socket, PollFlags::OUT)];
        while watched[0].revents().is_empty() {
            let left = deadline.checked_duration_since(Instant::now());
            sleep_on(&mut watched, left.ok_or(io::ErrorKind::TimedOut)?)?;
        }
        sockopt::socket_error(&socket)??;
        check_not_own_echo(&socket, *address)?;
        Ok(socket)
    }
}

fn unproved(why: Unproved) -> BootstrapError {
    match why {
        Unproved::WrongKey => BootstrapError::WrongKey,
        why => protocol(why),
    }
}
