//! `run`, and the commands that launch their own ranks.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use btl_tests::{Run, children_of, eventually, harness, harness_path, is_alive};
use rustix::process::{Pid, Signal, kill_process};

use crate::scenarios::{FLOWING, assert_clean};

fn run_script(options: &str, script: &str) -> Command {
    let mut command = harness(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

fn lines(text: &str) -> BTreeSet<&str> {
    text.lines().collect()
}

fn rank_of(launcher: Pid, rank: usize) -> Pid {
    let is_it = |pid: &Pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap();
        environment
            .split(|&byte| byte == 0)
            .any(|entry| entry == format!("BTL_RANK={rank}").as_bytes())
    };
    children_of(launcher).into_iter().find(is_it).unwrap()
}

#[test]
fn each_rank_gets_its_place_the_parameters_and_the_arguments_untouched() {
    let script = r#"echo "$BTL_RANK/$BTL_SIZE $BTL_TRANSPORTS $BTL_POOL_SIZE $0""#;
    let mut command = run_script("-n 3 --btl sm --param pool_size=1m", script);
    let run = command.arg("$(a b) --json").run().success();
    let expected = (0..3).map(|rank| format!("{rank}/3 sm 1m $(a b) --json"));
    assert!(lines(&run.stdout).into_iter().eq(expected), "{run}");
}

#[test]
fn a_rank_can_join_one_job_after_another() {
    let script =
        r#"for _ in 1 2 3; do "$0" pingpong --sizes 8 --seconds 0.01 --json || exit; done"#;
    let rows = run_script("--btl tcp", script)
        .arg(harness_path())
        .run()
        .success()
        .rows();
    assert!(
        rows.len() == 3 && rows.iter().all(|row| row["btl"] == "tcp"),
        "{rows:?}"
    );
}

#[test]
fn a_failing_rank_is_named_and_the_rest_are_stopped() {
    let script = r#"[ "$BTL_RANK" = 1 ] && exit 7; trap '' TERM; sleep 3600"#;
    let run = run_script("-n 3", script).run().exits(1);
    run.says("rank 1 exited with status 7; stopped ranks 0, 2");
}

#[test]
fn with_a_flag_the_rest_go_on() {
    let script = r#"[ "$BTL_RANK" = 1 ] && exit 7; sleep 2; echo done"#;
    let run = run_script("-n 3 --keep-going", script).run().exits(1);
    assert_eq!(
        run.says("rank 1 exited with status 7").stdout,
        "done\ndone\n"
    );
}

#[test]
fn a_signal_is_passed_on_and_the_ranks_get_time_to_end() {
    const SAVER: &str =
        "trap 'sleep 0.3; echo saved; exit 0' INT TERM; echo up; while :; do sleep 0.1; done";
    let wrapped = format!(r#"sh -c "{SAVER}"; exit 9"#);
    for (script, signal, saved, status) in [
        (SAVER, Signal::TERM, 2, 0),
        (SAVER, Signal::INT, 2, 0),
        (&wrapped, Signal::TERM, 2, 143),
        ("trap '' INT; echo up; sleep 3600", Signal::INT, 0, 130),
    ] {
        let mut launcher = run_script("", script).start();
        launcher.await_output("up", 2);
        launcher.signal(signal);
        let run = launcher.finish().exits(status);
        assert_eq!(run.stdout.matches("saved").count(), saved, "{run}");
    }
}

#[test]
fn a_program_that_cannot_start_is_named() {
    harness("run -- /no/such/program")
        .run()
        .exits(1)
        .says("/no/such/program")
        .says("No such file");
}

#[test]
fn a_killed_rank_is_named_with_its_signal() {
    let line = "stress --btl sm -n 3 --seconds 3600 --after-loss 0.2 --mix small --json -v";
    let mut launcher = harness(line).start();
    launcher.await_output(FLOWING, 3);
    kill_process(rank_of(launcher.pid(), 1), Signal::KILL).unwrap();
    let run = launcher
        .finish()
        .exits(1)
        .says("rank 1 was killed by signal 9")
        .says("rank 1 was lost");
    assert_clean(&run, "sm");
}

#[test]
fn ranks_never_outlive_their_launcher() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut launcher = harness("stress --btl sm --seconds 3600 --mix small -v").start();
        launcher.await_output(FLOWING, 2);
        let ranks = children_of(launcher.pid());
        assert_eq!(ranks.len(), 2);
        launcher.signal(signal);
        eventually("the ranks are gone", || {
            !ranks.iter().copied().any(is_alive)
        });
    }
}

#[test]
fn nor_do_the_processes_that_ranks_start() {
    for (script, kill) in [
        ("sleep 3600 & echo $!; wait", true),
        ("sleep 3600 & echo $!", false),
    ] {
        let mut launcher = run_script("", script).start();
        launcher.await_output("\n", 2);
        if kill {
            launcher.signal(Signal::KILL);
        }
        for pid in launcher.finish().stdout.lines() {
            let pid = Pid::from_raw(pid.parse().unwrap()).unwrap();
            eventually("a rank's child is gone", || !is_alive(pid));
        }
    }
}

#[test]
fn ranks_get_cores_of_their_own_within_the_inherited_binding() {
    const SHOW: &str = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let inherited = Command::new("sh").args(["-c", SHOW]).run().stdout;
    let processors = rustix::thread::sched_getaffinity(None).unwrap();
    let places = |options: &str| run_script(options, SHOW).run().success().stdout;
    assert_eq!(
        lines(&places("-n 2")).len(),
        processors.count().min(2) as usize
    );
    assert_eq!(lines(&places("-n 2 --bind none")), lines(&inherited));
    assert_eq!(
        lines(&places(&format!("-n {}", processors.count() + 1))),
        lines(&inherited)
    );

    let last = inherited.trim().rsplit([',', '-']).next().unwrap();
    let mut confined = Command::new("taskset");
    confined
        .args(["-c", last])
        .arg(harness_path())
        .args(["run", "-n", "1", "--", "sh", "-c", SHOW]);
    assert_eq!(confined.run().success().stdout.trim(), last);
}

#[test]
fn the_same_warning_from_many_ranks_is_shown_once() {
    let line = "stress -n 4 --seconds 0.05 --btl sm,tcp --param tcp.if_include=no_such_interface";
    let run = harness(line).run().success().says("(from ranks 0-3)");
    assert_eq!(
        run.stderr.matches("transport failed to open").count(),
        1,
        "{run}"
    );
}

#[test]
fn progress_is_drawn_on_a_terminal() {
    let mut terminal = Command::new("script");
    let line = r#""$HARNESS" pingpong --btl sm --sizes 8 --seconds 0.3"#;
    terminal
        .args(["-qec", line, "/dev/null"])
        .env("HARNESS", harness_path())
        .env("TERM", "xterm");
    let run = terminal.run().success();
    assert!(run.stdout.contains("pingpong 8 B ["), "{run}");
}
