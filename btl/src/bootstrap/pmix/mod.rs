//! Collectives over PMIx: put, commit, fence, get.
//!
//! A server may take an earlier program's orderly exit for a death, and count one rank too few from
//! then on. A fence then ends without the last rank, whose own fence does not end. So the values
//! of this host's ranks decide when a collective is over.

mod library;
mod program_number;

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use self::library::{Client, Status, TIMEOUT};
use self::program_number::ProgramNumber;
use super::exit::{Ending, ExitHook, await_output};
use super::job::{Backend, Gathered, check_place, check_room};
use super::startup_timer::StartupTimer;
use super::{BootstrapError, Job, Launcher, Result};
use crate::help::Help;

/// How often to ask the server for the values, where the fence cannot be relied on.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) fn join(library: &str, timeout: Duration) -> Result<Job> {
    let client = Client::connect(library)?;
    let (rank, size) = (client.rank() as usize, client.job_size()? as usize);
    check_place(("PMIX_RANK", rank), ("the PMIx job size", size))?;
    let local_ranks = client.local_ranks();
    let program = ProgramNumber::begin(
        &client,
        &local_ranks,
        &mut StartupTimer::new(rank, timeout, Help::default()),
    )?;
    let pmix = Pmix {
        program,
        local_ranks,
        next_check: Instant::now(),
        client,
        size,
        collective_number: 0,
        fence: None,
    };
    Ok(Job::new(Launcher::Pmix, rank, size, pmix))
}

struct Pmix {
    client: Client,
    size: usize,
    program: ProgramNumber,
    /// Libraries cache what they have fetched, so each collective has its own key.
    collective_number: u64,
    /// `None` once it has ended.
    fence: Option<Receiver<Status>>,
    local_ranks: Vec<usize>,
    next_check: Instant,
}

impl Pmix {
    /// The ranks of this host that have not entered the present collective.
    fn late_ranks(&self) -> impl Iterator<Item = u32> {
        let key = self.program.key(self.collective_number);
        let ranks = self.local_ranks.iter().map(|&rank| rank as u32);
        ranks.filter(move |&rank| !self.client.has_published(rank, &key))
    }

    /// Waits up to `max_wait` for the fence, and answers whether it ended in that time.
    fn await_fence(&mut self, max_wait: Duration) -> Result<bool> {
        let Some(fence) = &self.fence else {
            std::thread::sleep(max_wait);
            return Ok(false);
        };
        match fence.recv_timeout(max_wait) {
            Ok(TIMEOUT) => Err(BootstrapError::LauncherTimeout),
            Ok(status) => {
                self.fence = None;
                (self.client.check("PMIx_Fence", status)).map_err(|it| self.explain(it))?;
                Ok(true)
            }
            Err(RecvTimeoutError::Timeout) => Ok(false),
            Err(RecvTimeoutError::Disconnected) => Err(BootstrapError::Abandoned),
        }
    }

    /// Whether no rank is left to wait for.
    fn is_over(&mut self, max_wait: Duration) -> Result<bool> {
        let until_check = self.next_check.saturating_duration_since(Instant::now());
        if !self.await_fence(max_wait.min(until_check))? && max_wait < until_check {
            return Ok(false);
        }
        self.next_check = Instant::now() + CHECK_INTERVAL;
        if self.fence.is_none() {
            let is_running = |rank| self.program.is_running(&self.client, rank);
            return Ok(!self.late_ranks().any(is_running));
        }
        let have_all_come =
            self.local_ranks.len() == self.size && self.late_ranks().next().is_none();
        if have_all_come {
            // A server that counts correctly ends the fence now, and must not see the next before.
            self.await_fence(CHECK_INTERVAL)?;
        }
        Ok(have_all_come)
    }

    /// Adds the likely reason to the error of a fence that ended without some rank.
    fn explain(&self, mut error: BootstrapError) -> BootstrapError {
        if let (BootstrapError::Protocol { problem, .. }, 1) = (&mut error, self.collective_number)
        {
            problem.push_str(
                "; a rank has ended. If a script runs programs in turn, the launcher cannot wait \
                 for a rank that is still in an earlier one: raise BTL_BOOTSTRAP_TIMEOUT, so that \
                 btl does",
            );
        }
        error
    }
}

impl Backend for Pmix {
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()> {
        self.collective_number += 1;
        // A barrier gathers too. Under Slurm a fence with nothing to collect may wait for one node's
        // ranks only, and any fence may succeed without a rank that has died.
        let bytes = contribution.unwrap_or_default();
        // A leading byte keeps an empty contribution from being taken for no value.
        self.client.publish(
            &self.program.key(self.collective_number),
            &[&[0], bytes].concat(),
        )?;
        self.fence = Some(self.client.start_fence());
        self.next_check = Instant::now() + CHECK_INTERVAL;
        Ok(())
    }

    fn poll(&mut self, max_wait: Duration) -> Result<Option<Gathered>> {
        if !self.is_over(max_wait)? {
            return Ok(None);
        }
        let key = &self.program.key(self.collective_number);
        let fetch = |rank| {
            check_room(0).map_err(BootstrapError::system("gather from the ranks"))?;
            let value = (self.client.fetch(rank as u32, key)).map_err(|it| self.explain(it))?;
            Ok(value.get(1..).unwrap_or_default().to_vec())
        };
        (0..self.size).map(fetch).collect::<Result<_>>().map(Some)
    }

    fn exit_hook(&self) -> Option<ExitHook> {
        let client = self.client.clone();
        // Nothing more can be done about an error.
        Some(Box::new(move |ending| {
            let _ = match ending {
                Ending::Success => client.finalize(),
                Ending::Failure(status) => {
                    await_output();
                    client.abort(status)
                }
            };
        }))
    }
}
