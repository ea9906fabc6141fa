//! Collectives over PMIx: put, commit, fence, get.

mod library;

use std::ffi::CString;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use self::library::{Client, Status, TIMEOUT};
use super::detect::check_place;
use super::exit::{Ending, Farewell, await_output};
use super::job::{Backend, Gathered, check_room};
use super::{BootstrapError, Job, Launcher, Result};

pub(super) fn join(library: &str) -> Result<Job> {
    let client = Client::connect(library)?;
    let (rank, size) = (client.rank() as usize, client.job_size()? as usize);
    check_place(("PMIX_RANK", rank), ("the PMIx job size", size))?;
    let pmix = Pmix {
        client,
        size,
        round: 0,
        fence: None,
    };
    Ok(Job::new(Launcher::Pmix, rank, size, pmix))
}

struct Pmix {
    client: Client,
    size: usize,
    round: u64,
    fence: Option<Receiver<Status>>,
}

impl Pmix {
    /// Libraries cache what they have fetched, so each collective has its own key.
    fn key(&self) -> CString {
        CString::new(format!("btl.{}", self.round)).unwrap_or_default()
    }
}

impl Backend for Pmix {
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()> {
        self.round += 1;
        // A barrier gathers too. Under Slurm a fence with nothing to collect may wait for one node's
        // ranks only, and any fence may succeed without a rank that has died.
        let bytes = contribution.unwrap_or_default();
        // A leading byte keeps an empty contribution from being taken for no value.
        self.client.publish(&self.key(), &[&[0], bytes].concat())?;
        self.fence = Some(self.client.start_fence());
        Ok(())
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<Gathered>> {
        let fence = self.fence.as_ref().ok_or(BootstrapError::Abandoned)?;
        match fence.recv_timeout(patience) {
            Ok(TIMEOUT) => return Err(BootstrapError::LauncherTimeout),
            Ok(status) => self.client.check("PMIx_Fence", status)?,
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => return Err(BootstrapError::Abandoned),
        }
        let key = &self.key();
        let fetch = |rank| {
            check_room(0).map_err(BootstrapError::system("gather from the ranks"))?;
            let value = self.client.fetch(rank as u32, key)?;
            Ok(value.get(1..).unwrap_or_default().to_vec())
        };
        (0..self.size).map(fetch).collect::<Result<_>>().map(Some)
    }

    fn farewell(&self) -> Option<Farewell> {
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
