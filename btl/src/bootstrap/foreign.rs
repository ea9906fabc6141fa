//! Signs that this process is one of several, under a launcher that btl cannot use.
//!
//! Processes that each took themselves for the whole job would give wrong answers in silence.

use std::env;

use super::environment::{ROOT, number};
use super::{BootstrapError, HELP, Launcher, Result};
use crate::help::{Help, show};

const SLURM_TASKS: &str = "SLURM_STEP_NUM_TASKS";

/// A launcher, and the variables in which it gives the job's size and the process's rank.
const LAUNCHERS: &[(&str, Option<&str>, &str)] = &[
    (
        "Open MPI",
        Some("OMPI_COMM_WORLD_SIZE"),
        "OMPI_COMM_WORLD_RANK",
    ),
    (
        "MVAPICH",
        Some("MV2_COMM_WORLD_SIZE"),
        "MV2_COMM_WORLD_RANK",
    ),
    ("an MPI launcher", Some("PMI_SIZE"), "PMI_RANK"),
    ("torchrun or the like", Some("WORLD_SIZE"), "RANK"),
    ("Horovod", Some("HOROVOD_SIZE"), "HOROVOD_RANK"),
    ("Flux", Some("FLUX_JOB_SIZE"), "FLUX_TASK_RANK"),
    ("jsrun", Some("JSM_NAMESPACE_SIZE"), "JSM_NAMESPACE_RANK"),
    (
        "AWS Batch",
        Some("AWS_BATCH_JOB_NUM_NODES"),
        "AWS_BATCH_JOB_NODE_INDEX",
    ),
    (
        "a LeaderWorkerSet",
        Some("LWS_GROUP_SIZE"),
        "LWS_WORKER_INDEX",
    ),
    ("an indexed Kubernetes Job", None, "JOB_COMPLETION_INDEX"),
    ("Cray PALS", None, "PALS_RANKID"),
    ("aprun", None, "ALPS_APP_PE"),
];

const RUN_ALONE: &str = "To run alone, set BTL_SIZE=1";

/// Fails unless the process may take itself for a job of one.
pub(super) fn check_alone() -> Result<()> {
    for &(launcher, size, rank) in LAUNCHERS {
        // Some launchers give only the rank. A rank above 0 then proves that there are others, but
        // rank 0 cannot tell.
        let (name, least) = size.map_or((rank, 0), |size| (size, 2));
        if let Some(value) = number(name).ok().filter(|&value| value >= least) {
            let size = size.map_or("the number of processes".into(), |it| format!("${it}"));
            let problem = format!(
                "is {value}, so this seems to be one of several processes under {launcher}, which \
                 offers neither PMI_FD nor PMIx. Set BTL_RANK to ${rank}, BTL_SIZE to {size}, \
                 BTL_ROOT and BTL_KEY. {RUN_ALONE}"
            );
            return Err(BootstrapError::setting(name, problem));
        }
    }
    if let Ok(tasks @ 2..) = number(SLURM_TASKS) {
        let problem = match is_interactive_task() {
            true => format!(
                "is {tasks}: this is one task of an interactive step (srun --pty), whose other \
                 tasks do not run this program. {RUN_ALONE}; to start all ranks from this shell, \
                 use srun --overlap --mpi=pmi2"
            ),
            false => format!(
                "is {tasks} but srun offers no PMI; use srun --mpi=pmi2 or --mpi=pmix. {RUN_ALONE}"
            ),
        };
        return Err(BootstrapError::setting(SLURM_TASKS, problem));
    }
    if env::var_os(ROOT).is_some() {
        let problem = format!("is set, and BTL_RANK and BTL_SIZE are not. {RUN_ALONE}");
        return Err(BootstrapError::setting(ROOT, problem));
    }
    Ok(())
}

/// Whether the process was started from the task of `srun --pty`, and is not that task itself.
fn is_interactive_task() -> bool {
    env::var_os("SLURM_PTY_PORT").is_some()
        && number("SLURM_TASK_PID").ok() != Some(std::process::id() as usize)
}

/// Under Slurm's own PMI the task may be a script that all tasks run, so this is only a warning.
pub(super) fn warn_of_interactive_step(launcher: Launcher) {
    let is_slurms = match launcher {
        Launcher::Pmi1 => env::var_os("PMI_JOBID").is_some(),
        Launcher::Pmix => env::var("PMIX_NAMESPACE").is_ok_and(|it| it.starts_with("slurm.")),
        _ => false,
    };
    if let (true, Ok(tasks @ 2..)) = (is_slurms && is_interactive_task(), number(SLURM_TASKS)) {
        show!(&Help::default(), HELP, "interactive step", tasks);
    }
}
