//! MPICH's Hydra (PMI-1) and Open MPI's mpirun (PMIx), each in a network of its own.

use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use btl::bootstrap::{self, BootstrapError, Job};
use btl_tests::{Finished, Run, children_of, harness, harness_path, in_private_network};
use rustix::process::{Signal, getppid, kill_process};
use rustix::thread::sched_getaffinity;

use crate::scenarios::FLOWING;
use crate::scenarios::Launcher::{self, Hydra, Mpirun};
use crate::scenarios::failures::{assert_new_threads_block_signals, threads};

#[test]
fn hydra_carries_a_job() {
    Hydra.carries_a_job("sm", false);
    Hydra.carries_a_job("tcp", false);
}

#[test]
fn mpirun_carries_a_job() {
    Mpirun.carries_a_job("sm", false);
    Mpirun.carries_a_job("tcp", false);
}

/// Run alone it starts itself under both launchers.
#[test]
fn contributions_of_any_length_arrive() {
    if let Some(launcher) = bootstrap::Launcher::detect() {
        let mut job = bootstrap::from_env().unwrap();
        assert!(matches!(
            bootstrap::from_env(),
            Err(BootstrapError::AlreadyJoined)
        ));
        let bytes = |rank: usize, length| {
            Vec::from_iter((0..length).map(|at: usize| (at / 3 + rank) as u8))
        };
        for length in [0, 1, 316, 317, 4096, Job::MAX_CONTRIBUTION] {
            let all = job.all_gather(&bytes(job.rank(), length)).unwrap();
            assert!(all.into_iter().eq((0..3).map(|rank| bytes(rank, length))));
            job.barrier().unwrap();
        }
        return println!("gathered by {launcher}");
    }
    for (launcher, protocol) in [(Hydra, "PMI-1"), (Mpirun, "PMIx")] {
        let run = rerun(launcher, 3).success();
        assert_eq!(
            run.stdout
                .matches(&format!("gathered by {protocol}"))
                .count(),
            3,
            "{run}"
        );
    }
}

/// Rank 1 does what a `?` in `main` does, while rank 0 waits for it.
#[test]
fn a_failing_rank_ends_the_job() {
    if bootstrap::Launcher::detect().is_some() {
        let mut job = bootstrap::from_env().unwrap();
        job.barrier().unwrap();
        if job.rank() == 1 {
            drop(job);
            eprintln!("rank 1 fails");
            std::process::exit(3);
        }
        return assert!(job.barrier().is_err());
    }
    for launcher in [Hydra, Mpirun] {
        let run = rerun(launcher, 2).says("rank 1 fails");
        assert!(!run.status.success(), "{run}");
    }
}

/// The launcher is paused while rank 1 fails, as on a busy host.
#[test]
fn a_slow_launcher_shows_all_that_a_failing_rank_wrote() {
    if bootstrap::Launcher::detect().is_some() {
        let mut job = bootstrap::from_env().unwrap();
        job.barrier().unwrap();
        if job.rank() == 1 {
            let launcher = getppid().unwrap();
            // The report is longer than one of the launcher's reads, and must fit while it is paused.
            rustix::pipe::fcntl_setpipe_size(std::io::stderr(), 1 << 20).unwrap();
            kill_process(launcher, Signal::STOP).unwrap();
            let resume = format!("sleep 0.1; kill -CONT {launcher}");
            let _resuming = Command::new("sh").args(["-c", &resume]).spawn().unwrap();
            eprintln!("{}and that is why", "a line of its report\n".repeat(20_000));
            std::process::exit(3);
        }
        return assert!(job.barrier().is_err());
    }
    for launcher in [Hydra, Mpirun] {
        rerun(launcher, 2).says("and that is why");
    }
}

/// Run alone it starts itself with a launcher's variables and no launcher.
#[test]
fn a_rank_without_its_pmix_server_never_becomes_a_job_of_one() {
    if bootstrap::Launcher::detect().is_some() {
        for _ in 0..2 {
            eprintln!("{}", bootstrap::from_env().unwrap_err());
        }
        return;
    }
    let mut orphan = this_test();
    orphan.env("PMIX_RANK", "0").env("PMIX_NAMESPACE", "gone");
    orphan.env("TMPDIR", btl_tests::scratch_folder());
    let run = in_private_network(&orphan).run().success();
    assert_eq!(run.stderr.matches("PMIx_Init answered").count(), 2, "{run}");
    run.says("PMIX_NAMESPACE, PMIX_RANK").says("unset");
}

/// The second program must read nothing that the first has published. Rank 1 lingers in each.
#[test]
fn a_script_runs_programs_in_turn_where_the_launcher_allows() {
    const TURN: &str = "PROGRAM_NUMBER";
    if let Ok(turn) = std::env::var(TURN) {
        let mut job = bootstrap::from_env().unwrap_or_else(|error| panic!("{error}"));
        let all = job.all_gather(turn.as_bytes()).unwrap();
        assert_eq!(all, [turn.as_bytes(); 3]);
        std::thread::sleep(Duration::from_millis(100) * u32::from(job.rank() == 1));
        return println!("program {turn} has gathered");
    }
    let in_turn = |launcher: Launcher, store: &str| {
        let (mut command, test) = (launcher.command(3), this_test());
        let script = format!(r#"for n in 1 2 3 4; do {TURN}=$n "$@" || exit; done"#);
        command
            .args(["sh", "-c", &script, "sh"])
            .env("PMIX_MCA_gds", store);
        in_private_network(command.arg(test.get_program()).args(test.get_args())).run()
    };
    for store in ["^none", "hash"] {
        let run = in_turn(Mpirun, store).success();
        assert_eq!(run.stdout.matches("has gathered").count(), 12, "{run}");
    }
    in_turn(Hydra, "").says("serve one program for each rank");
}

#[test]
fn processes_of_an_unknown_launcher_do_not_run_alone_unless_told_to() {
    for (name, value, said) in [
        ("WORLD_SIZE", "2", "torchrun"),
        ("OMPI_COMM_WORLD_SIZE", "4", "$OMPI_COMM_WORLD_RANK"),
        ("PMI_SIZE", "2", "PMI_FD"),
        ("JOB_COMPLETION_INDEX", "0", "Kubernetes"),
        ("SLURM_STEP_NUM_TASKS", "4", "--mpi=pmi2"),
        ("BTL_ROOT", "127.0.0.1:1", "BTL_RANK"),
    ] {
        let info = || {
            let mut command = harness("info --btl sm");
            command.env(name, value);
            command
        };
        info()
            .run()
            .exits(2)
            .says(name)
            .says(said)
            .says("BTL_SIZE=1");
        info().env("BTL_SIZE", "1").run().success();
    }
    harness("info --btl sm")
        .env("WORLD_SIZE", "1")
        .run()
        .success();
}

/// Run alone it starts itself with each kind of descriptor that a stale `PMI_FD` may name.
#[test]
fn nothing_is_written_to_a_descriptor_that_is_not_the_launchers() {
    const KIND: &str = "DESCRIPTOR_KIND";
    let Ok(kind) = std::env::var(KIND) else {
        for kind in ["own pair", "own inheritable pair", "tcp", "closed"] {
            let mut rank = this_test();
            rank.envs([
                (KIND, kind),
                ("PMI_FD", "77"),
                ("PMI_RANK", "0"),
                ("PMI_SIZE", "2"),
            ]);
            rank.run().success().says("is not the launcher's socket");
        }
        return;
    };
    let (ours, other): (OwnedFd, OwnedFd) = match kind.as_str() {
        "tcp" => {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            (ours.into(), listener.accept().unwrap().0.into())
        }
        _ => UnixStream::pair()
            .map(|(a, b)| (a.into(), b.into()))
            .unwrap(),
    };
    if kind != "closed" {
        let flags = if kind == "own pair" {
            libc::O_CLOEXEC
        } else {
            0
        };
        // SAFETY: nothing in this process has descriptor 77.
        assert_eq!(unsafe { libc::dup3(ours.as_raw_fd(), 77, flags) }, 77);
    }
    eprintln!("{}", bootstrap::from_env().unwrap_err());
    assert_eq!(rustix::io::ioctl_fionread(other), Ok(0));
}

/// Run alone it starts itself under `mpirun`.
#[test]
fn the_thread_of_libpmix_blocks_signals() {
    if bootstrap::Launcher::detect().is_none() {
        return drop(rerun(Mpirun, 1).success());
    }
    let before = threads();
    let _job = bootstrap::from_env().unwrap();
    assert!(assert_new_threads_block_signals(&before) > 0);
}

/// Runs the calling test alone.
pub(crate) fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        std::thread::current().name().unwrap(),
        "--exact",
        "--nocapture",
    ]);
    command
}

/// Starts the calling test as the ranks of a job.
pub(crate) fn rerun(launcher: Launcher, ranks: usize) -> Finished {
    let (mut command, test) = (launcher.command(ranks), this_test());
    command.arg(test.get_program()).args(test.get_args());
    in_private_network(&command).run()
}

#[test]
fn a_launchers_binding_is_left_alone() {
    let mut command = Hydra.command(2);
    command.args(["-bind-to", "hwthread"]).arg(harness_path());
    command.args("stress --btl sm --mix small --seconds 600 -v".split(' '));
    let mut job = in_private_network(&command).start();
    job.await_output(FLOWING, 2);
    let ranks = children_of(job.pid()).into_iter().flat_map(children_of);
    let bindings: Vec<_> = ranks
        .map(|rank| sched_getaffinity(Some(rank)).unwrap().count())
        .collect();
    job.signal(Signal::TERM);
    job.finish();
    assert_eq!(bindings, [1, 1]);
}
