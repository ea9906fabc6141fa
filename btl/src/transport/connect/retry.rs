//! How often and when a failed attempt is repeated.

use std::time::Duration;

use super::settings;
use crate::params::Params;

/// The budget for reaching one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryPolicy {
    /// The most attempts.
    pub(crate) attempts: u32,
    /// The most time for all attempts and the pauses between them.
    pub timeout: Duration,
    /// The most time for one attempt.
    pub(crate) attempt_timeout: Duration,
    /// The first pause, before jitter.
    pub(crate) backoff: Duration,
    /// The longest pause, before jitter.
    pub(crate) backoff_max: Duration,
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
    pub(crate) fn spent(&self) -> Duration {
        self.spent
    }

    fn left(&self) -> Duration {
        self.policy.timeout.saturating_sub(self.spent)
    }
}
