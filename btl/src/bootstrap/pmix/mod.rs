//! Collectives over PMIx: put, commit, fence, get.

mod library;

use std::ffi::CString;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use self::library::{Client, Status, TIMEOUT};
use super::detect::check_place;
use super::exit::{Ending, Farewell};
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
        key: None,
        fence: None,
    };
    Ok(Job::new(Launcher::Pmix, rank, size, pmix))
}

struct Pmix {
    client: Client,
    size: usize,
    /// Libraries cache what they have fetched, so each collective has its own key.
    round: u64,
    /// The key to fetch after the fence; none in a barrier.
    key: Option<CString>,
    fence: Option<Receiver<Status>>,
}

impl Backend for Pmix {
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()> {
        self.round += 1;
        self.key = None;
        if let Some(bytes) = contribution {
            let key = CString::new(format!("btl.{}", self.round)).unwrap_or_default();
            // A leading byte keeps an empty contribution from being taken for no value.
            self.client.publish(&key, &[&[0], bytes].concat())?;
            self.key = Some(key);
        } else {
            // Under Slurm, a fence with nothing to collect may wait for one node's ranks only.
            self.client.publish(c"btl.barrier", &[0])?;
        }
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
        let Some(key) = &self.key else {
            return Ok(Some(Vec::new()));
        };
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
                Ending::Failure(status) => client.abort(status),
            };
        }))
    }
}
