//! Reads from the environment how this process was started.

use std::env;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{BootstrapError, Job, Rendezvous, Result, foreign, pmi, pmi_socket, pmix};
use crate::params::{Declaration, Param, Params, Settings};
use crate::transport::connect::{HostPort, NotHostPort};

pub(super) const RANK: &str = "BTL_RANK";
pub(super) const SIZE: &str = "BTL_SIZE";
pub(super) const ROOT: &str = "BTL_ROOT";
pub(super) const KEY: &str = "BTL_KEY";
pub(super) const LONGEST_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) static TIMEOUT: Param<Duration> = Param::duration(
    "bootstrap.timeout",
    "60s",
    Duration::from_millis(1)..=LONGEST_TIMEOUT,
    "How long a rank waits for rank 0, and rank 0 for its own address and then for the other \
     ranks. Under a launcher, how long a rank waits for a PMI-1 reply or for its host's PMIx ranks.",
);
pub(super) static LISTEN: Param<Option<HostPort>> = Param::custom(
    "bootstrap.listen",
    "",
    &parse_listen,
    "The host:port at which rank 0 listens, such as 0.0.0.0:7000 behind port mapping. Empty means \
     BTL_ROOT.",
);
static LIBPMIX: Param<String> = Param::text(
    "bootstrap.libpmix",
    "libpmix.so.2",
    "The name or path of the library to load under a launcher that speaks PMIx.",
);

pub(crate) static PARAMS: &[&dyn Declaration] = &[&TIMEOUT, &LISTEN, &LIBPMIX];

fn parse_listen(text: &str) -> Result<Option<HostPort>, NotHostPort> {
    match (!text.is_empty())
        .then(|| HostPort::parse(text))
        .transpose()?
    {
        Some(place) if place.port() == 0 => Err(NotHostPort::Shape),
        place => Ok(place),
    }
}

/// How the ranks of a job find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// They meet at rank 0: see [`Rendezvous`].
    Rendezvous,
    /// Through a launcher that speaks PMI-1.
    Pmi1,
    /// Through a launcher that speaks PMIx.
    Pmix,
    /// They are threads of one process: see [`Job::in_process`].
    InProcess,
}

impl Launcher {
    /// What [`from_env`] would use, without joining anything; `None` for a lone process.
    pub fn detect() -> Option<Self> {
        let set = |name| env::var_os(name).is_some();
        if is_told_to_run_alone() {
            None
        } else if set(RANK) || set(SIZE) {
            Some(Self::Rendezvous)
        } else if set("PMIX_RANK") && !number("PMI_FD").is_ok_and(pmi_socket::is_launchers) {
            // One launcher may start another's daemons, leaving both sets of variables. A
            // descriptor that is still open comes from the nearer one.
            Some(Self::Pmix)
        } else if set("PMI_FD") || set("PMI_PORT") {
            Some(Self::Pmi1)
        } else {
            None
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rendezvous => "BTL_ROOT",
            Self::Pmi1 => "PMI-1",
            Self::Pmix => "PMIx",
            Self::InProcess => "threads",
        })
    }
}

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
            job.say_farewell_at_exit();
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

fn is_told_to_run_alone() -> bool {
    number(SIZE).is_ok_and(|size| size == 1) && env::var_os(RANK).is_none()
}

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

fn text(name: &'static str) -> Result<String> {
    env::var(name).map_err(|error| {
        let problem = match error {
            env::VarError::NotUnicode(_) => "is not valid UTF-8",
            env::VarError::NotPresent if name.starts_with("BTL_") => {
                "is not set; a rank needs all of BTL_RANK, BTL_SIZE, BTL_ROOT and BTL_KEY"
            }
            env::VarError::NotPresent => {
                "is not set; PMI-1 needs PMI_FD, PMI_RANK and PMI_SIZE (PMI_PORT is not supported)"
            }
        };
        BootstrapError::setting(name, problem)
    })
}

pub(super) fn number(name: &'static str) -> Result<usize> {
    let text = text(name)?;
    let refuse = |_| BootstrapError::setting(name, format!("is {text:?}, not a whole number"));
    text.trim().parse().map_err(refuse)
}
