//! Why a command failed, and the exit code that says so.

use std::ffi::OsString;
use std::io::{self, Write};

use btl::bootstrap::BootstrapError;
use btl::service::ServiceError;

use crate::job_failure::JobFailure;
use crate::pattern::Mismatch;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Usage(String),
    /// Boxed, like the other large ones, to keep the results of the timed loops small.
    #[error(transparent)]
    Btl(Box<btl::Error>),
    #[error("{0}, in BTL_KEY")]
    WrongKey(Box<btl::Error>),
    #[error(transparent)]
    Bootstrap(Box<BootstrapError>),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("{program:?}: {cause}")]
    Start {
        program: OsString,
        cause: Box<BootstrapError>,
    },
    #[error(transparent)]
    Ranks(#[from] JobFailure),
    #[error("rank {rank}: {failure}")]
    AtRank { rank: usize, failure: Box<Failure> },
    #[error("rank {rank} left in the middle of the run")]
    Left { rank: usize },
    #[error("message {number} of {length} bytes from rank {sender} is corrupt: {mismatch}")]
    Corrupt {
        sender: usize,
        number: u64,
        length: usize,
        mismatch: Mismatch,
    },
    #[error("got {0}, which is not part of this command; do all ranks run the same command line?")]
    Unexpected(String),
    #[error("no answer came within {0:?}")]
    Silence(std::time::Duration),
    /// What a stress run found wrong.
    #[error("{0}")]
    Stress(String),
    /// Standard error has been told why, perhaps by another rank.
    #[error("failed")]
    Shown,
    /// The same, for bad usage that only came to light in a running job.
    #[error("bad usage")]
    ShownUsage,
}

impl Failure {
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io {
            action: action.into(),
            cause,
        }
    }

    pub(crate) fn at_rank(self, rank: usize) -> Self {
        match self {
            Self::Shown | Self::ShownUsage | Self::Usage(_) => self,
            _ => Self::AtRank {
                rank,
                failure: self.into(),
            },
        }
    }

    pub(crate) fn show(&self) {
        if !matches!(self, Self::Shown | Self::ShownUsage) {
            tell(format_args!("btl-harness: {self}"));
        }
    }

    pub(crate) fn is_bad_usage(&self) -> bool {
        match self {
            Self::Usage(_) | Self::ShownUsage => true,
            Self::Btl(error) => matches!(
                **error,
                btl::Error::Param(_)
                    | btl::Error::Service(
                        ServiceError::NotHostAndPort { .. } | ServiceError::KeyLength { .. }
                    )
            ),
            Self::Bootstrap(error) => matches!(**error, BootstrapError::Setting { .. }),
            Self::AtRank { failure, .. } => failure.is_bad_usage(),
            _ => false,
        }
    }

    pub(crate) fn exit_code(&self) -> u8 {
        match self {
            // As a shell reports a command that the signal has killed.
            Self::Ranks(JobFailure {
                signal: Some(number),
                ..
            }) => 128 + *number as u8,
            _ if self.is_bad_usage() => BAD_USAGE,
            _ => FAILED,
        }
    }
}

impl From<btl::Error> for Failure {
    #[cold]
    fn from(error: btl::Error) -> Self {
        Self::Btl(error.into())
    }
}

impl<B> From<btl::Rejected<B>> for Failure {
    fn from(rejected: btl::Rejected<B>) -> Self {
        rejected.error.into()
    }
}

impl From<BootstrapError> for Failure {
    fn from(error: BootstrapError) -> Self {
        Self::Bootstrap(error.into())
    }
}

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub(crate) fn tell(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
