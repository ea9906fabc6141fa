//! A joined job and its collectives, whatever carries them.

use std::time::Duration;
use std::{fmt, io};

use super::{BootstrapError, Launcher, Result};
use crate::Address;
use crate::transport::check_free_memory;

/// One contribution from each rank, in rank order.
pub(super) type Gathered = Vec<Vec<u8>>;

/// A way to run one collective at a time.
pub(super) trait Backend: Send {
    /// Enters the next collective: an all-gather, or without a contribution a barrier.
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()>;

    /// Waits at most `patience` for the others. What a barrier returns has no meaning.
    fn poll(&mut self, patience: Duration) -> Result<Option<Gathered>>;

    /// Tells the launcher that this rank ends in good order.
    fn finalize(self: Box<Self>) {}
}

/// This process's membership of a job: its rank, the job's size, and collectives for start-up.
///
/// Every rank must call the same collectives in the same order. They wait as long as the others
/// live, and after one has failed every later one returns the same error. Dropping the job leaves
/// it; that is safe as soon as this rank's last collective has returned. Dropping a forked child's
/// copy does nothing.
pub struct Job {
    rank: usize,
    size: usize,
    launcher: Option<Launcher>,
    backend: Option<Box<dyn Backend>>,
    broken: Option<BootstrapError>,
    process: u32,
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
        Self {
            rank,
            size,
            launcher: Some(launcher),
            backend: Some(Box::new(backend)),
            broken: None,
            process: std::process::id(),
        }
    }

    /// A job of this process alone, whatever the environment says.
    pub fn alone() -> Self {
        Self {
            rank: 0,
            size: 1,
            launcher: None,
            backend: None,
            broken: None,
            process: std::process::id(),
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

    /// Leaves the job as a failure, so that a launcher stops the other ranks when this process ends.
    ///
    /// Dropping the job tells the launcher that all is well, unless the thread is panicking. With
    /// PMI-1 and glibc that word is held back until the process exits with status 0.
    pub fn abandon(mut self) {
        self.broken = Some(BootstrapError::Abandoned);
    }

    fn collective<E: From<BootstrapError>>(
        &mut self,
        contribution: Option<&[u8]>,
        patience: Duration,
        mut serve: impl FnMut() -> Result<(), E>,
    ) -> Result<Gathered, E> {
        if let Some(cause) = &self.broken {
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
        // This stays if `serve` fails or panics.
        self.broken = Some(BootstrapError::Abandoned);
        let mut remember = |cause: &BootstrapError| self.broken = Some(cause.clone());
        backend.enter(contribution).inspect_err(&mut remember)?;
        loop {
            if let Some(gathered) = backend.poll(patience).inspect_err(&mut remember)? {
                self.broken = None;
                return Ok(gathered);
            }
            serve()?;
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

impl Drop for Job {
    fn drop(&mut self) {
        let Some(backend) = self.backend.take() else {
            return;
        };
        if self.process != std::process::id() {
            // The parent of this forked child is still a rank, and has the backend's threads.
            std::mem::forget(backend);
        } else if self.broken.is_none() && !std::thread::panicking() {
            backend.finalize();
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
