//! Joins the job through whichever launcher started this process.

use std::sync::atomic::{AtomicBool, Ordering};

use super::environment::{KEY, RANK, ROOT, SIZE, is_told_to_run_alone, number, text};
use super::job::check_place;
use super::rendezvous::Rendezvous;
use super::{BootstrapError, Job, Launcher, Result, foreign, pmi, pmi_socket, pmix};
use crate::config::bootstrap::{LIBPMIX, TIMEOUT};
use crate::params::{Params, Settings};

/// Joins the job that this process was started in, or makes a job of one.
///
/// A launcher expects each process once, so call this once and keep the [`Job`].
pub fn from_env() -> Result<Job> {
    from_params(&Settings::new().resolve(&crate::config::all_params())?)
}

/// [`from_env`], with the parameters of [`Builder::params`](crate::Builder::params) or
/// [`Node::params`](crate::Node::params).
pub fn from_params(params: &Params) -> Result<Job> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let Some(launcher) = Launcher::detect() else {
        if !is_told_to_run_alone() {
            foreign::check_alone()?;
        }
        return Ok(Job::alone());
    };
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(BootstrapError::AlreadyJoined);
    }
    foreign::warn_of_interactive_step(launcher);
    let mut joined = join(launcher, params);
    match &mut joined {
        Ok(job) => {
            job.tell_launcher_at_exit();
            tracing::debug!(job.rank = job.rank(), job.size = job.size(), %launcher, "joined")
        }
        Err(_) => JOINED.store(false, Ordering::Relaxed),
    }
    joined
}

fn join(launcher: Launcher, params: &Params) -> Result<Job> {
    match launcher {
        Launcher::Rendezvous => {
            Rendezvous::new(number(RANK)?, number(SIZE)?, text(ROOT)?, text(KEY)?)
                .params(params)
                .join()
        }
        Launcher::Pmi1 => {
            let socket = pmi_socket::claim(number("PMI_FD")?)?;
            let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
            check_place(("PMI_RANK", rank), ("PMI_SIZE", size))?;
            pmi::join(socket, rank, size, params.get(&TIMEOUT))
        }
        Launcher::Pmix => pmix::join(&params.get(&LIBPMIX), params.get(&TIMEOUT)),
        Launcher::InProcess => Ok(Job::alone()),
    }
}
