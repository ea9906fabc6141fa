//! A joined job and its collectives, whatever carries them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::exit::{Ending, ExitHook, at_exit};
use super::{BootstrapError, Launcher, Result};
use crate::Address;
use crate::buffer::check_free_memory;
use crate::process::Process;

/// One contribution from each rank, in rank order.
pub(super) type Gathered = Vec<Vec<u8>>;

/// A way to run one collective at a time.
pub(super) trait Backend: Send {
    /// Enters the next collective: an all-gather, or without a contribution a barrier.
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()>;

    /// Waits at most `max_wait` for the others. What a barrier returns has no meaning.
    fn poll(&mut self, max_wait: Duration) -> Result<Option<Gathered>>;

    /// The job is being dropped.
    fn leave(&mut self, _has_failed: bool) {}

    /// What tells the others how this rank has ended. It outlives the backend.
    fn exit_hook(&self) -> Option<ExitHook> {
        None
    }
}

/// This process's membership of a job: its rank, the job's size, and collectives for start-up.
///
/// Every rank must call the same collectives in the same order. They wait as long as the others
/// live, unless there is a [timeout](Self::set_timeout), and after one has failed every later one
/// returns the same error. Dropping the job leaves it; that is safe as soon as this rank's last
/// collective has returned. A forked child's copy refuses collectives, and dropping it does
/// nothing.
pub struct Job {
    rank: usize,
    size: usize,
    launcher: Option<Launcher>,
    backend: Option<Box<dyn Backend>>,
    broken: Option<BootstrapError>,
    /// Whether the others would wait in vain if the process ended now.
    has_failed: Arc<AtomicBool>,
    /// `None` once it has been put off until the process exits.
    exit_hook: Option<ExitHook>,
    timeout: Option<Duration>,
    process: Process,
}

impl Job {
    /// The most bytes that one rank can give to [`all_gather`](Self::all_gather).
    pub const MAX_CONTRIBUTION: usize = 64 * 1024;

    /// The most ranks a job can have.
    pub const MAX_SIZE: usize = 1 << 20;

    pub(super) fn new(
        launcher: Launcher,
        rank: usize,
        size: usize,
        backend: impl Backend + 'static,
    ) -> Self {
        let mut job = Self::alone();
        (job.rank, job.size, job.launcher) = (rank, size, Some(launcher));
        job.exit_hook = backend.exit_hook();
        job.backend = Some(Box::new(backend));
        job
    }

    /// A job of this process alone, whatever the environment says.
    pub fn alone() -> Self {
        Self {
            rank: 0,
            size: 1,
            launcher: None,
            backend: None,
            broken: None,
            has_failed: Arc::default(),
            exit_hook: None,
            timeout: None,
            process: Process::current(),
        }
    }

    /// Defers the exit hook until the exit status is known. A rank that fails with `?` drops its
    /// job first, and Hydra ignores the exit status of a rank that has already finalized.
    pub(super) fn tell_launcher_at_exit(&mut self) {
        let (has_failed, process) = (Arc::clone(&self.has_failed), self.process);
        if let Some(exit_hook) = self.exit_hook.take() {
            at_exit(move |status| {
                if process.is_current() {
                    exit_hook(Ending::new(status, has_failed.load(Ordering::Relaxed)));
                }
            });
        }
    }

    /// This process's index in the job, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How the job was formed; `None` for a lone process.
    pub fn launcher(&self) -> Option<Launcher> {
        self.launcher
    }

    /// Gives `address` to every rank and returns theirs, this one included, in rank order.
    pub fn exchange(&mut self, address: &Address) -> Result<Vec<Address>> {
        let parse = |(rank, bytes): (usize, &Vec<u8>)| {
            Address::from_bytes(bytes).map_err(|cause| BootstrapError::BadAddress { rank, cause })
        };
        let gathered = self.all_gather(address.as_bytes())?;
        gathered.iter().enumerate().map(parse).collect()
    }

    /// Gives `bytes` (a region key, say) to every rank and returns theirs in rank order.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collective(Some(bytes), ASLEEP, || Ok(()))
    }

    /// [`all_gather`](Self::all_gather), calling `serve` as [`barrier_with`](Self::barrier_with) does.
    pub fn all_gather_with<E: From<BootstrapError>>(
        &mut self,
        bytes: &[u8],
        serve: impl FnMut() -> Result<(), E>,
    ) -> Result<Vec<Vec<u8>>, E> {
        self.collective(Some(bytes), Duration::ZERO, serve)
    }

    /// Sleeps until every rank has called it.
    ///
    /// The node is not driven meanwhile. If a peer may still need this one to receive, to finish a
    /// send or to answer a one-sided operation, use [`barrier_with`](Self::barrier_with).
    pub fn barrier(&mut self) -> Result<()> {
        self.collective(None, ASLEEP, || Ok(())).map(drop)
    }

    /// A barrier that calls `serve` over and over until every rank has arrived.
    ///
    /// `serve` sets the pace, so let it wait on the node for a millisecond or so. If it fails, its
    /// error is returned and the job can run no more collectives.
    pub fn barrier_with<E: From<BootstrapError>>(
        &mut self,
        serve: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        self.collective(None, Duration::ZERO, serve).map(drop)
    }

    /// Has later collectives fail with [`BootstrapError::TimedOut`] after this long.
    ///
    /// This rank is then out of step with the others, and has failed.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    /// Leaves the job as a failure. A launcher is told to abort it when this process ends, and
    /// without one the others' next collective fails.
    ///
    /// The same happens if a collective has failed, a panic drops the job, or the process exits
    /// with a status other than 0.
    pub fn abandon(self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    fn collective<E: From<BootstrapError>>(
        &mut self,
        contribution: Option<&[u8]>,
        max_wait: Duration,
        mut serve: impl FnMut() -> Result<(), E>,
    ) -> Result<Gathered, E> {
        if !self.process.is_current() {
            return Err(BootstrapError::Forked.into());
        } else if let Some(cause) = &self.broken {
            return Err(cause.clone().into());
        }
        let bytes = contribution.unwrap_or_default();
        let (len, limit) = (bytes.len(), Self::MAX_CONTRIBUTION);
        if len > limit {
            return Err(BootstrapError::TooLong { len, limit }.into());
        }
        let Some(backend) = &mut self.backend else {
            return Ok(vec![bytes.to_vec()]);
        };
        // Mark the job as broken up front, so that it stays so if `serve` fails, panics or exits.
        self.broken = Some(BootstrapError::Abandoned);
        self.has_failed.store(true, Ordering::Relaxed);
        let mut remember = |cause: &BootstrapError| self.broken = Some(cause.clone());
        let (start, waited) = (Instant::now(), self.timeout.unwrap_or(Duration::MAX));
        backend.enter(contribution).inspect_err(&mut remember)?;
        loop {
            let left = waited.saturating_sub(start.elapsed());
            let polled = match backend.poll(max_wait.min(left)) {
                Ok(None) if left.is_zero() => Err(BootstrapError::TimedOut { waited }),
                polled => polled,
            };
            if let Some(gathered) = polled.inspect_err(&mut remember)? {
                self.broken = None;
                self.has_failed.store(false, Ordering::Relaxed);
                return Ok(gathered);
            }
            serve()?;
            if !self.process.is_current() {
                return Err(BootstrapError::Forked.into());
            }
        }
    }
}

/// Fails unless the heap has room to copy and decode `held` bytes and one more contribution.
/// The buffers that do so abort the process if they cannot grow.
pub(super) fn check_room(held: usize) -> io::Result<()> {
    /// What `malloc` asks of the kernel beyond a request, for two threads.
    const SLACK: usize = 256 << 10;
    check_free_memory(4 * (held + Job::MAX_CONTRIBUTION) + SLACK)
}

const ASLEEP: Duration = Duration::from_secs(60);

pub(super) fn check_place(
    (rank_name, rank): (&'static str, usize),
    (size_name, size): (&'static str, usize),
) -> Result<()> {
    if !(1..=Job::MAX_SIZE).contains(&size) {
        let problem = format!("is {size}; a job has 1 to {} ranks", Job::MAX_SIZE);
        return Err(BootstrapError::setting(size_name, problem));
    }
    if rank >= size {
        let problem = format!("is {rank}; a job of {size} has ranks 0 to {}", size - 1);
        return Err(BootstrapError::setting(rank_name, problem));
    }
    Ok(())
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The parent of this forked child is still a rank, and has the backend's threads.
            return std::mem::forget(self.backend.take());
        }
        let panicking = std::thread::panicking();
        let has_failed = self.has_failed.fetch_or(panicking, Ordering::Relaxed) || panicking;
        if let Some(backend) = &mut self.backend {
            backend.leave(has_failed);
        }
        if let Some(exit_hook) = self.exit_hook.take() {
            exit_hook(Ending::new(0, has_failed));
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("launcher", &self.launcher)
            .finish_non_exhaustive()
    }
}
