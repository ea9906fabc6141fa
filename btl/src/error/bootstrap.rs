//! What can go wrong while a job forms or in one of its collectives.

use std::io;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use crate::AddressError;
use crate::process::Exhausted;

/// Why a job could not be joined, or a collective could not finish.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BootstrapError {
    /// A variable that describes the job is missing or makes no sense.
    #[error("{name} {problem}")]
    #[non_exhaustive]
    Setting {
        /// The environment variable.
        name: &'static str,
        /// What is wrong with it, and what it should be.
        problem: String,
    },
    /// A parameter has a bad value.
    #[error(transparent)]
    Param(#[from] crate::params::ParamError),
    /// [`from_env`](crate::bootstrap::from_env) was called twice under one launcher.
    #[error("this process has already joined its job; keep the Job that the first call returned")]
    AlreadyJoined,
    /// Rank 0 could not listen at the root address.
    #[error(
        "rank 0 cannot listen at {root}: {}; \
         BTL_ROOT must name rank 0's host and a port that is free there, unless \
         BTL_BOOTSTRAP_LISTEN does, as behind port mapping",
        name_listen_cause(cause)
    )]
    #[non_exhaustive]
    Listen {
        /// The root address.
        root: String,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
    /// Rank 0 never answered.
    #[error(
        "rank 0 did not answer at {root} ({attempts} attempts in {waited:.1?}): {cause}; \
         start it, check BTL_ROOT and firewalls, or raise BTL_BOOTSTRAP_TIMEOUT. If its job had \
         formed already, no rank can join that again"
    )]
    #[non_exhaustive]
    RootUnreachable {
        /// The root address.
        root: String,
        /// How often it was tried.
        attempts: u32,
        /// For how long.
        waited: Duration,
        /// How the last attempt ended.
        cause: Arc<io::Error>,
    },
    /// What answers at the root address has another key.
    #[error(
        "wrong key: what answers at BTL_ROOT does not hold this rank's; BTL_KEY must be the same \
         for every rank, and BTL_ROOT must name rank 0 of this job"
    )]
    WrongKey,
    /// The job has lost this rank, and takes no other process in its place.
    #[error(
        "rank {rank} of this job has died or failed, and no process can take its place; start \
         the whole job again, or give the new node's address to the others' add_procs yourself"
    )]
    #[non_exhaustive]
    Replacement {
        /// The rank that was lost.
        rank: usize,
    },
    /// This rank has left a job in good order, and rank 0 has not.
    #[error(
        "rank 0 is still in the job that rank {rank} has left, after {waited:.1?}; a rank cannot \
         join a job twice. If rank 0 is about to start the next, raise BTL_BOOTSTRAP_TIMEOUT"
    )]
    #[non_exhaustive]
    EarlierJob {
        /// This rank.
        rank: usize,
        /// How long it waited for rank 0 to start the next job.
        waited: Duration,
    },
    /// Two processes claimed the same rank.
    #[error("duplicate rank: two processes say they are rank {rank}; give each its own BTL_RANK")]
    #[non_exhaustive]
    DuplicateRank {
        /// The rank claimed twice.
        rank: usize,
    },
    /// This rank and rank 0 disagree about the number of ranks.
    #[error("BTL_SIZE is {ours} here and {root} at rank 0; it must be the same for every rank")]
    #[non_exhaustive]
    SizeMismatch {
        /// The size this rank was given.
        ours: usize,
        /// The size rank 0 was given.
        root: usize,
    },
    /// Some ranks did not arrive in time.
    #[error(
        "missing {} after {waited:.1?}{}; start every rank, or raise BTL_BOOTSTRAP_TIMEOUT",
        name_ranks(ranks),
        name_refusals(*refused)
    )]
    #[non_exhaustive]
    MissingRanks {
        /// Those that never came, in rising order.
        ranks: Vec<usize>,
        /// How many callers rank 0 turned away for a wrong key or size.
        refused: usize,
        /// How long rank 0 waited.
        waited: Duration,
    },
    /// A rank ended, or dropped its [`Job`](crate::bootstrap::Job), without taking part in this collective.
    #[error("rank {rank} left the job or died while others waited for it")]
    #[non_exhaustive]
    RankLost {
        /// The first rank to go.
        rank: usize,
    },
    /// The time from [`Job::set_timeout`](crate::bootstrap::Job::set_timeout) has passed.
    #[error("not every rank reached the collective within {waited:?}, which is the job's timeout")]
    #[non_exhaustive]
    TimedOut {
        /// The timeout.
        waited: Duration,
    },
    /// The launcher did not wait for a busy rank.
    #[error(
        "the launcher gave up on a collective that some rank had not reached, and the job ends \
         with this process; under Slurm, raise SLURM_PMIX_TIMEOUT (in seconds, 300 unless set) \
         or use srun --mpi=pmi2, which has no such limit"
    )]
    LauncherTimeout,
    /// The job is a forked child's copy.
    #[error("this process was forked from the rank, and cannot take part in its collectives")]
    Forked,
    /// The launcher, or rank 0, refused a request or answered with nonsense.
    #[error("{protocol}: {problem}")]
    #[non_exhaustive]
    Protocol {
        /// Which protocol was spoken.
        protocol: &'static str,
        /// The request and the answer.
        problem: String,
    },
    /// The launcher speaks PMIx, and libpmix could not be loaded.
    #[error(
        "the launcher speaks PMIx but libpmix could not be loaded: {cause}; \
         install it (Debian: libpmix2) or set BTL_BOOTSTRAP_LIBPMIX to its path. If no launcher \
         started this process, unset PMIX_RANK"
    )]
    #[non_exhaustive]
    NoPmixLibrary {
        /// The dynamic loader's answer.
        cause: String,
    },
    /// The environment names a PMIx server, and none answers.
    #[error(
        "no PMIx server answers ({cause}). These variables led there: {variables}. If no launcher \
         started this process, they are left over from another job: `unset ${{!PMIX_@}}` in bash \
         removes them"
    )]
    #[non_exhaustive]
    NoPmixServer {
        /// The library's answer.
        cause: String,
        /// The names of the `PMIX_` variables that are set.
        variables: String,
    },
    /// The launcher's socket was closed before this program used it.
    #[error(
        "the launcher has closed this rank's PMI socket. Hydra and srun --mpi=pmi2 serve one \
         program for each rank, and an earlier one has probably used it; launch each program by \
         itself, or use mpirun or srun --mpi=pmix"
    )]
    LauncherUsedUp,
    /// A contribution is longer than [`Job::MAX_CONTRIBUTION`](crate::bootstrap::Job::MAX_CONTRIBUTION).
    #[error("{len} bytes are too many for a bootstrap collective (limit {limit})")]
    #[non_exhaustive]
    TooLong {
        /// The length offered.
        len: usize,
        /// The most that is carried.
        limit: usize,
    },
    /// What a rank gave to an address exchange is no address.
    #[error("rank {rank} sent no valid address: {cause}")]
    #[non_exhaustive]
    BadAddress {
        /// The sender.
        rank: usize,
        /// Why it was not accepted.
        cause: AddressError,
    },
    /// This rank walked out of an earlier collective, so it is out of step with the others.
    #[error("an earlier collective was abandoned, so this rank is out of step with its job")]
    Abandoned,
    /// A rank started by [`test_ranks`](crate::bootstrap::test_ranks) failed.
    #[error("rank {rank} failed ({status}); its output:\n{output}")]
    #[non_exhaustive]
    RankFailed {
        /// The first rank seen to fail.
        rank: usize,
        /// How it ended.
        status: ExitStatus,
        /// What it printed.
        output: String,
    },
    /// Ranks started by [`test_ranks`](crate::bootstrap::test_ranks) did not end in time.
    #[error("{} still running after {waited:.1?}", name_ranks(ranks))]
    #[non_exhaustive]
    RanksHung {
        /// Those that were stopped.
        ranks: Vec<usize>,
        /// The time they were given.
        waited: Duration,
    },
    /// A system call failed.
    #[error("cannot {action}: {}", name_cause(cause))]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
}

impl BootstrapError {
    pub(crate) fn setting(name: &'static str, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self::Setting { name, problem }
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            action,
            cause: Arc::new(cause.into()),
        }
    }
}

pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    let shown = shown.join(", ");
    match ranks.len() {
        1 => format!("rank {shown}"),
        all if all > SHOWN => format!("ranks {shown} and {} more", all - SHOWN),
        _ => format!("ranks {shown}"),
    }
}

fn name_refusals(refused: usize) -> String {
    match refused {
        0 => String::new(),
        _ => format!(" ({refused} turned away for a wrong key or size)"),
    }
}

fn name_cause(cause: &io::Error) -> String {
    Exhausted::of(cause).map_or_else(|| cause.to_string(), |limit| limit.to_string())
}

fn name_listen_cause(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::AddrNotAvailable => "that is no address of this host".into(),
        _ => name_cause(cause),
    }
}
