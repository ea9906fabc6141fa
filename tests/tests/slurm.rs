//! Jobs on two Slurm nodes, under both protocols. Run it inside `scripts/slurm-cluster`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, exit};
use std::thread::sleep;
use std::time::Duration;

use btl::bootstrap::{self, Job, Launcher};
use btl_tests::{Finished, PATIENCE, Run, harness_path, scratch_folder};
use rustix::process::{Signal, getpid, kill_process};

const PROTOCOLS: [&str; 2] = ["pmi2", "pmix"];
/// Tells the ranks of a test which of its cases to play.
const CASE: &str = "TEST_CASE";

/// Two ranks on each node.
fn srun(protocol: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("srun");
    command.args(["--nodes=2", "--ntasks=4", "--mpi", protocol]);
    command.arg(program).env("BTL_TCP_IF_INCLUDE", "eth0");
    command
}

/// Starts the calling test as the ranks of a job.
fn this_test(protocol: &str, case: impl AsRef<OsStr>) -> Command {
    let mut command = srun(protocol, std::env::current_exe().unwrap());
    let test = std::thread::current();
    command.args([test.name().unwrap(), "--exact", "--nocapture"]);
    command.env(CASE, case);
    command
}

fn as_rank() -> Option<(Job, String)> {
    Launcher::detect()?;
    Some((bootstrap::from_env().unwrap(), std::env::var(CASE).unwrap()))
}

#[track_caller]
fn assert_failed(run: &Finished) {
    assert!(
        !run.status.success() && !run.stdout.contains("passed the barrier"),
        "{run}"
    );
}

#[test]
fn ranks_on_one_node_get_sm_and_the_others_tcp() {
    for protocol in PROTOCOLS {
        let mut command = srun(protocol, harness_path());
        let run = command
            .args(["doctor", "--btl", "sm,tcp", "--json"])
            .run()
            .success();
        let pairs = run.rows_of("pair");
        let count = |transport: &str| pairs.iter().filter(|it| it["btl"] == transport).count();
        assert!(count("sm") > 0 && count("tcp") == 2 * count("sm"), "{run}");
    }
}

/// Each rank in turn comes late, and makes a file just before it arrives.
#[test]
fn a_barrier_waits_for_the_ranks_of_both_nodes() {
    let Some((mut job, folder)) = as_rank() else {
        for protocol in PROTOCOLS {
            let folder = scratch_folder().join(protocol);
            let _ = std::fs::remove_dir_all(&folder);
            std::fs::create_dir(&folder).unwrap();
            this_test(protocol, folder).run().success();
        }
        return;
    };
    for late in 0..job.size() {
        let mark = Path::new(&folder).join(late.to_string());
        if job.rank() == late {
            sleep(Duration::from_millis(300));
            std::fs::write(&mark, "").unwrap();
        }
        job.barrier().unwrap();
        assert!(
            mark.exists(),
            "rank {} passed before rank {late} came",
            job.rank()
        );
    }
}

#[test]
fn a_rank_that_fails_ends_the_step() {
    let Some((mut job, case)) = as_rank() else {
        for case in ["abandons", "returns an error", "exits", "panics"] {
            for protocol in PROTOCOLS {
                assert_failed(&this_test(protocol, case).run().says("rank 1 fails"));
            }
        }
        return;
    };
    job.barrier().unwrap();
    if job.rank() != 1 {
        job.barrier().unwrap();
        return println!("passed the barrier");
    }
    eprintln!("rank 1 fails");
    match case.as_str() {
        "abandons" => job.abandon(),
        "returns an error" => {
            drop(job);
            exit(1)
        }
        "exits" => exit(1),
        _ => panic!("a bug"),
    }
}

/// Slurm completes a fence that the rest of a node enters after one of its ranks has died. That
/// races with its ending of the step, so the test tries several times.
#[test]
fn a_barrier_does_not_pass_without_a_rank_that_has_died() {
    let Some((mut job, case)) = as_rank() else {
        for case in ["exits", "is killed"].repeat(15) {
            assert_failed(&this_test("pmix", case).run().says("rank 1 dies"));
        }
        return;
    };
    let ids = job.all_gather(std::process::id().to_string().as_bytes());
    let victims_file = format!("/proc/{}/fd/0", ids.unwrap()[1].escape_ascii());
    match job.rank() {
        0 => while Path::new(&victims_file).exists() {},
        1 => {
            sleep(Duration::from_millis(50));
            eprintln!("rank 1 dies");
            if case == "is killed" {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            exit(1)
        }
        _ => {}
    }
    job.barrier().unwrap();
    println!("passed the barrier");
}

#[test]
fn a_fence_that_slurm_gives_up_ends_every_rank_and_names_the_setting() {
    let Some((mut job, _)) = as_rank() else {
        let run = this_test("pmix", "").env("SLURM_PMIX_TIMEOUT", "2").run();
        return assert_failed(&run.says("raise SLURM_PMIX_TIMEOUT"));
    };
    if job.rank() == 3 {
        sleep(2 * PATIENCE);
    }
    match job.barrier() {
        Ok(()) => println!("passed the barrier"),
        Err(error) => eprintln!("{error}"),
    }
}

#[test]
fn a_shell_of_an_interactive_step_is_told_how_to_run_alone() {
    let in_shell = |protocol: &str, line: &str| {
        // Only the first task gets the terminal, which `script` provides.
        let task = format!("[ -t 0 ] || exit 0; {line}; echo status $?");
        let srun = format!(r#"srun --nodes=2 --ntasks=4 --mpi={protocol} --pty sh -c "$TASK""#);
        let mut command = Command::new("script");
        command.args(["-qec", &srun, "/dev/null"]).env("TASK", task);
        command.env("HARNESS", harness_path()).run().stdout
    };
    for protocol in ["none", "pmi2", "pmix"] {
        let together = "timeout 2 $HARNESS info --btl sm";
        let said = in_shell(
            protocol,
            &format!("echo alone: $(BTL_SIZE=1 {together} | grep -c btl.linger); {together}"),
        );
        let expected = ["alone: 1", "one task of an interactive", "BTL_SIZE=1"];
        assert!(expected.iter().all(|it| said.contains(it)), "{said}");
    }
}

/// One node has two ranks and the other has one.
#[test]
fn a_script_runs_programs_in_turn_under_pmix() {
    let in_turn = |protocol: &str| {
        let mut command = Command::new("srun");
        command.args(["--nodes=2", "--ntasks=3", "--mpi", protocol, "sh", "-c"]);
        command.arg(r#"for n in 1 2 3 4; do "$0" doctor --btl sm,tcp --json || exit; done"#);
        command
            .arg(harness_path())
            .env("BTL_TCP_IF_INCLUDE", "eth0")
            .run()
    };
    assert_eq!(in_turn("pmix").success().rows_of("pair").len(), 4 * 3);
    in_turn("pmi2").says("serve one program for each rank");
}
