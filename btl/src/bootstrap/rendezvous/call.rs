//! Calls rank 0 until it answers or the time is up.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::wire::Message;
use super::{Member, Rendezvous, RootThread, out_of_turn};
use crate::bootstrap::link::Link;
use crate::bootstrap::{BootstrapError, Result};
use crate::transport::connect::{Backoff, Exhausted, RetryPolicy, Setback, keep_alive};

impl Rendezvous {
    /// Returns once the root has admitted this rank.
    pub(super) fn call(&self, addresses: &[SocketAddr], timeout: Duration) -> Result<Member> {
        let mut policy = RetryPolicy::from_params(&self.params);
        // Rank 0 may not have started yet, so only time counts.
        (policy.attempts, policy.timeout) = (u32::MAX, timeout);
        let attempt_timeout = policy.attempt_timeout;
        let mut backoff = Backoff::new(policy, fastrand::u64(..));
        let start = Instant::now();
        loop {
            let began = Instant::now();
            let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
            for address in addresses {
                let left = timeout.saturating_sub(start.elapsed());
                match self.attempt(address, left.min(attempt_timeout), start + timeout)? {
                    Ok(member) => return Ok(member),
                    // An address that may yet answer outweighs one that never will.
                    Err(error) if Setback::of(&cause).is_none() => cause = error,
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

    /// The outer error is the root's answer; the inner one means that there was none.
    ///
    /// Once connected it waits until `deadline`. A slow root that saw this rank hang up after its
    /// hello would take it for dead.
    fn attempt(
        &self,
        address: &SocketAddr,
        patience: Duration,
        deadline: Instant,
    ) -> Result<io::Result<Member>> {
        let mut member = match self.connect(address, patience) {
            Ok(stream) => Member {
                link: Link::new(stream),
                size: self.size,
                _root: RootThread(None),
            },
            Err(error) => return Ok(Err(error)),
        };
        let (rank, size, key) = (self.rank, self.size, self.key.clone());
        member
            .link
            .send(Message::Hello { rank, size, key }.encode());
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Err(error) = member.link.pump_within(left) {
                return Ok(Err(error));
            }
            match member.take()? {
                Some(Message::Admitted) => return Ok(Ok(member)),
                Some(_) => return Err(out_of_turn()),
                None => {}
            }
        }
        Ok(Err(io::ErrorKind::TimedOut.into()))
    }

    fn connect(&self, address: &SocketAddr, patience: Duration) -> io::Result<TcpStream> {
        let stream = TcpStream::connect_timeout(address, patience.max(Duration::from_millis(1)))?;
        // Calling a local port that nobody listens on, TCP now and then connects a socket to itself.
        if stream.local_addr()? == *address {
            rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        tune(&stream, self.host_timeout())?;
        Ok(stream)
    }
}

/// The kernel answers keep-alive probes, so a busy rank is not taken for a vanished host.
pub(super) fn tune(stream: &TcpStream, host_timeout: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    keep_alive(stream, host_timeout)
}
