//! Calls rank 0 until it answers or the time is up.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Buf;
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt;

use super::wire::Message;
use super::{Member, Rendezvous, RootThread, out_of_turn, protocol};
use crate::bootstrap::buffered_socket::{BufferedSocket, sleep_on};
use crate::bootstrap::startup_timer::StartupTimer;
use crate::bootstrap::{BootstrapError, Result};
use crate::help::printable;
use crate::process::{random, spawn};
use crate::proof::{OPENING_LEN, Unproved};
use crate::transport::connect::{
    Backoff, ConnectError, ConnectErrorKind, HostPort, RetryPolicy, Setback, SocketSizes,
    check_not_own_echo, dial_tcp, lacks_loopback, local_address, note_working_address,
};

/// Why an attempt did not get this rank in, least hopeful first.
enum Miss {
    /// No later attempt at this address will do better.
    Final(io::Error),
    Passing(io::Error),
    /// Rank 0 is still in a job that this rank has left.
    EarlierJob,
}

impl Miss {
    fn of(error: io::Error) -> Self {
        match Setback::of(&error) {
            Some(_) => Self::Passing(error),
            None => Self::Final(error),
        }
    }
}

/// Gives the resolver at most `max_wait`, since it may wait far longer for a server that is down.
pub(super) fn look_up(place: &HostPort, max_wait: Duration) -> io::Result<Vec<SocketAddr>> {
    if let Some(address) = place.literal() {
        return Ok(vec![address]);
    }
    let ((answer, answered), place) = (mpsc::channel(), place.clone());
    spawn("btl-resolver", move || drop(answer.send(place.resolve())))?;
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "the name has not resolved");
    (answered.recv_timeout(max_wait.max(Duration::from_secs(1)))).map_err(silent)?
}

impl Rendezvous {
    /// Returns once the root has admitted this rank.
    pub(super) fn call(&self, root: &HostPort, timer: &mut StartupTimer) -> Result<Member> {
        let mut policy = RetryPolicy::from_params(&self.params);
        // Rank 0 may not have started yet, so only the deadline counts.
        (policy.attempts, policy.timeout) = (u32::MAX, Duration::MAX);
        let mut backoff = Backoff::new(policy, fastrand::u64(..));
        let mut is_early = false;
        loop {
            let cause = match self.try_each_address(root, policy.attempt_timeout, timer)? {
                Ok(member) => return Ok(member),
                Err(Miss::Final(cause)) => {
                    return Err(BootstrapError::system("connect to rank 0")(cause));
                }
                Err(Miss::Passing(cause)) => {
                    // The last attempt may be cut short by the deadline.
                    is_early &= cause.kind() == io::ErrorKind::TimedOut;
                    cause
                }
                Err(Miss::EarlierJob) => {
                    is_early = true;
                    io::Error::other("it is still in the last job")
                }
            };
            let (pause, waited) = (backoff.failed(Duration::ZERO), timer.waited());
            match pause.filter(|&pause| pause < timer.left()) {
                Some(pause) => {
                    timer.warn_if_long(|| format!("rank 0 at {} ({cause})", printable(root)));
                    std::thread::sleep(pause);
                }
                None if is_early => {
                    let rank = self.rank;
                    return Err(BootstrapError::EarlierJob { rank, waited });
                }
                None => {
                    return Err(BootstrapError::RootUnreachable {
                        root: printable(root),
                        attempts: backoff.attempts(),
                        waited,
                        cause: Arc::new(cause),
                    });
                }
            }
        }
    }

    /// Looks the name up anew, since it may have moved. The outer error is final.
    fn try_each_address(
        &self,
        root: &HostPort,
        attempt_timeout: Duration,
        timer: &StartupTimer,
    ) -> Result<Result<Member, Miss>> {
        let addresses = match look_up(root, timer.left()) {
            Ok(addresses) => addresses,
            Err(error) => return Ok(Err(Miss::Passing(error))),
        };
        let mut best = Miss::Final(io::ErrorKind::AddrNotAvailable.into());
        for address in addresses {
            let (now, left) = (Instant::now(), timer.left());
            let deadlines = (now + left.min(attempt_timeout), now + left);
            let miss = match self.attempt(address, deadlines) {
                Ok(Ok(member)) => return Ok(Ok(member)),
                Ok(Err(miss)) => miss,
                // A name may lead to another program until it is brought up to date.
                Err(BootstrapError::Protocol { problem, .. }) if root.literal().is_none() => {
                    Miss::Passing(io::Error::other(format!("at {address}, {problem}")))
                }
                Err(error) => return Err(error),
            };
            if matches!((&best, &miss), (Miss::Final(_), _) | (_, Miss::EarlierJob)) {
                best = miss;
            }
        }
        Ok(Err(best))
    }

    /// The outer error is final.
    ///
    /// The root has until `soon` to prove the key, and then until `deadline`. A slow root that saw
    /// this rank hang up after its hello would take it for dead.
    fn attempt(
        &self,
        address: SocketAddr,
        (soon, deadline): (Instant, Instant),
    ) -> Result<Result<Member, Miss>> {
        if lacks_loopback(address.ip()) {
            return Ok(Err(Miss::Final(io::Error::other(ConnectError(
                ConnectErrorKind::NoLoopback,
            )))));
        }
        let mut member = match self.connect(address, soon) {
            Ok(socket) => Member {
                connection: BufferedSocket::new(socket),
                size: self.size,
                _root: RootThread(None),
            },
            Err(error) => return Ok(Err(Miss::of(error))),
        };
        let (key, mut is_proved) = (self.key(), false);
        let nonce = random().map_err(BootstrapError::system("draw a nonce"))?;
        member.connection.send(key.greet(nonce).into());
        let mut until = soon;
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            if let Err(error) = member.connection.pump_within(left) {
                return Ok(Err(Miss::of(error)));
            }
            if is_proved {
                match member.take()? {
                    Some(Message::Admitted) => return Ok(Ok(member)),
                    Some(Message::Later) => return Ok(Err(Miss::EarlierJob)),
                    Some(_) => return Err(out_of_turn()),
                    None => {}
                }
            } else if let Some(response) = key
                .respond(nonce, &member.connection.input)
                .map_err(unproved)?
            {
                let (rank, size) = (self.rank, self.size);
                let hello = Message::Hello { rank, size }.encode();
                member.connection.input.advance(OPENING_LEN);
                member
                    .connection
                    .send([&response[..], &hello].concat().into());
                (is_proved, until) = (true, deadline);
                let own = local_address(&member.connection.socket);
                own.iter().for_each(|own| note_working_address(own.ip()));
            }
        }
        Ok(Err(Miss::Passing(io::ErrorKind::TimedOut.into())))
    }

    fn connect(&self, address: SocketAddr, deadline: Instant) -> io::Result<OwnedFd> {
        let socket = dial_tcp(address, self.host_timeout(), SocketSizes::CONTROL)?;
        let mut watched = [PollFd::new(&socket, PollFlags::OUT)];
        while watched[0].revents().is_empty() {
            let left = deadline.checked_duration_since(Instant::now());
            sleep_on(&mut watched, left.ok_or(io::ErrorKind::TimedOut)?)?;
        }
        sockopt::socket_error(&socket)??;
        check_not_own_echo(&socket, address)?;
        Ok(socket)
    }
}

fn unproved(why: Unproved) -> BootstrapError {
    match why {
        Unproved::WrongKey => BootstrapError::WrongKey,
        why => protocol(why),
    }
}
