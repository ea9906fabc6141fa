//! Reads from the environment how this process was started.

use std::{env, fmt};

use super::{BootstrapError, Result, pmi_socket};

pub(super) const RANK: &str = "BTL_RANK";
pub(super) const SIZE: &str = "BTL_SIZE";
pub(super) const ROOT: &str = "BTL_ROOT";
pub(super) const KEY: &str = "BTL_KEY";

/// How the ranks of a job find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// They meet at rank 0, which `BTL_ROOT` names.
    Rendezvous,
    /// Through a launcher that speaks PMI-1.
    Pmi1,
    /// Through a launcher that speaks PMIx.
    Pmix,
    /// They are threads of one process: see [`Job::in_process`](super::Job::in_process).
    InProcess,
}

impl Launcher {
    /// What [`from_env`](super::from_env) would use, without joining anything; `None` for a lone process.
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

pub(super) fn is_told_to_run_alone() -> bool {
    number(SIZE).is_ok_and(|size| size == 1) && env::var_os(RANK).is_none()
}

pub(super) fn text(name: &'static str) -> Result<String> {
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
