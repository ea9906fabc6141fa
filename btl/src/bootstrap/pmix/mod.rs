//! Collectives over PMIx: put, commit, fence, get.

mod library;
mod program_number;

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use self::library::{Client, Status, TIMEOUT};
use self::program_number::ProgramNumber;
use super::exit::{Ending, ExitHook, await_output};
use super::job::{Backend, Gathered, check_place, check_room};
use super::startup_timer::StartupTimer;
use super::{BootstrapError, Job, Launcher, Result};
use crate::help::Help;

pub(super) fn join(library: &str, timeout: Duration) -> Result<Job> {
    let client = Client::connect(library)?;
    let (rank, size) = (client.rank() as usize, client.job_size()? as usize);
    check_place(("PMIX_RANK", rank), ("the PMIx job size", size))?;
    let program = ProgramNumber::begin(
        &client,
        &mut StartupTimer::new(rank, timeout, Help::default()),
    )?;
    let pmix = Pmix {
        program,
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
    fence: Option<Receiver<Status>>,
}

impl Pmix {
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
        Ok(())
    }

    fn poll(&mut self, max_wait: Duration) -> Result<Option<Gathered>> {
        let fence = self.fence.as_ref().ok_or(BootstrapError::Abandoned)?;
        match fence.recv_timeout(max_wait) {
            Ok(TIMEOUT) => return Err(BootstrapError::LauncherTimeout),
            Ok(status) => {
                (self.client.check("PMIx_Fence", status)).map_err(|it| self.explain(it))?
            }
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => return Err(BootstrapError::Abandoned),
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
