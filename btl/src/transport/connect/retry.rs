//! What is worth another attempt, and when.

use std::io;
use std::time::Duration;

use super::settings;
use crate::params::Params;

/// The ways in which a busy listener or a booting network fails an attempt. Nothing else is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Setback {
    /// Nobody listens there.
    #[error("refused")]
    Refused,
    /// Nothing came back.
    #[error("timed out")]
    TimedOut,
    /// The other end hung up during the handshake.
    #[error("reset")]
    Reset,
    /// A Unix socket's listener has too many callers waiting.
    #[error("listen backlog full")]
    BacklogFull,
    /// This host or a router has no route there.
    #[error("network is unreachable")]
    NetworkUnreachable,
    /// No host on the link answers for the address.
    #[error("no route to host")]
    HostUnreachable,
    /// This host has no address to call from, or no port is free on it.
    #[error("no source address, or no free port in net.ipv4.ip_local_port_range")]
    NoSourceAddress,
    /// A firewall or a network policy forbids it.
    #[error("prohibited by a firewall or a network policy")]
    Prohibited,
}

impl Setback {
    /// The setback that an error of `connect` or of a handshake stands for, if it is one.
    pub(crate) fn of(error: &io::Error) -> Option<Self> {
        use io::ErrorKind::*;
        match error.kind() {
            ConnectionRefused => Some(Self::Refused),
            TimedOut => Some(Self::TimedOut),
            ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof => Some(Self::Reset),
            WouldBlock => Some(Self::BacklogFull),
            NetworkUnreachable | NetworkDown => Some(Self::NetworkUnreachable),
            HostUnreachable => Some(Self::HostUnreachable),
            AddrNotAvailable => Some(Self::NoSourceAddress),
            PermissionDenied => Some(Self::Prohibited),
            _ => match error.raw_os_error()? {
                libc::EHOSTDOWN => Some(Self::HostUnreachable),
                // A blackhole route gives `EINVAL`.
                libc::EINVAL | libc::ENODEV | libc::ENONET => Some(Self::NetworkUnreachable),
                _ => None,
            },
        }
    }

    /// Whether a listener with a full backlog can cause it.
    pub(super) fn suggests_backlog(self) -> bool {
        use Setback::*;
        matches!(self, Refused | TimedOut | Reset | BacklogFull)
    }
}

/// The budget for reaching one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryPolicy {
    /// The most attempts.
    pub attempts: u32,
    /// The most time for all attempts and the pauses between them.
    pub timeout: Duration,
    /// The most time for one attempt.
    pub attempt_timeout: Duration,
    /// The first pause, before jitter.
    pub backoff: Duration,
    /// The longest pause, before jitter.
    pub backoff_max: Duration,
}

impl RetryPolicy {
    /// The policy that the `btl.connect_*` parameters describe.
    pub fn from_params(params: &Params) -> Self {
        Self {
            attempts: params.get(&settings::ATTEMPTS),
            timeout: params.get(&settings::TIMEOUT),
            attempt_timeout: params.get(&settings::ATTEMPT_TIMEOUT),
            backoff: params.get(&settings::BACKOFF),
            backoff_max: params.get(&settings::BACKOFF_MAX),
        }
    }
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self::from_params(&Params::default())
    }
}

/// What is left of a [`RetryPolicy`]'s budget.
///
/// It adds up attempts and pauses instead of watching a clock, so that a caller who was busy
/// elsewhere for minutes still has its budget when it comes back.
#[derive(Clone, Debug)]
pub struct Backoff {
    policy: RetryPolicy,
    jitter: fastrand::Rng,
    attempts: u32,
    spent: Duration,
}

impl Backoff {
    /// A full budget. Callers that may collide need different seeds.
    pub fn new(policy: RetryPolicy, seed: u64) -> Self {
        Self {
            policy,
            jitter: fastrand::Rng::with_seed(seed),
            attempts: 0,
            spent: Duration::ZERO,
        }
    }

    /// How long the next attempt may take.
    pub fn allowance(&self) -> Duration {
        self.policy.attempt_timeout.min(self.left())
    }

    /// Books a failed attempt. Answers the pause before the next, or `None` if the budget is spent.
    pub fn failed(&mut self, took: Duration) -> Option<Duration> {
        let doublings = self.attempts.min(31);
        self.attempts = self.attempts.saturating_add(1);
        self.spent += took.min(self.allowance());
        let longest = self.policy.backoff.saturating_mul(1 << doublings);
        let half = longest.min(self.policy.backoff_max) / 2;
        // The last pause is cut short, so that the last attempt comes just before the deadline.
        let reserve = self.policy.timeout / 50;
        if self.attempts >= self.policy.attempts || self.left() <= reserve {
            return None;
        }
        let pause = (half + half.mul_f64(self.jitter.f64())).min(self.left() - reserve);
        self.spent += pause;
        Some(pause)
    }

    /// How many attempts have failed.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The time that they and their pauses have used.
    pub fn spent(&self) -> Duration {
        self.spent
    }

    fn left(&self) -> Duration {
        self.policy.timeout.saturating_sub(self.spent)
    }
}
