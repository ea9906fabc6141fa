//! The options and the output of the benchmarks and of stress.

use btl_tests::{HandJob, Run, harness};

use crate::scenarios::{assert_clean, benchmark, number};
use crate::scratch;

#[test]
fn the_table_names_the_best_transport_that_is_allowed() {
    for (choice, transport) in [
        ("", "sm"),
        ("--btl tcp,sm", "sm"),
        ("--btl ^sm,openib", "tcp"),
    ] {
        let run = harness(&format!("pingpong --sizes 4K --seconds 0.01 {choice}"))
            .run()
            .success();
        let last: Vec<_> = run
            .stdout
            .lines()
            .last()
            .unwrap()
            .split_whitespace()
            .collect();
        assert_eq!(last[..3], [transport, "4", "KiB"], "{run}");
    }
}

#[test]
fn plain_and_touched_runs_measure_every_size() {
    for command in [
        "pingpong",
        "stream",
        "stream --op put",
        "stream --op get",
        "gather -n 3",
        "gather -n 3 --own-buffers",
        "all-to-all -n 3",
    ] {
        for contents in ["", "--touch"] {
            let line =
                format!("{command} --btl sm --sizes 8,200k --seconds 0.01 --json {contents}");
            let rows = harness(&line).run().success().rows();
            assert_eq!(rows.last().unwrap()["bytes"], 200 << 10);
            assert!(
                rows.iter().all(|row| number(row, "value") > 0.0),
                "{rows:?}"
            );
        }
    }
}

#[test]
fn all_to_all_delivers_every_byte() {
    for (ranks, transport) in [(2, "sm"), (4, "sm"), (3, "tcp")] {
        let command = format!("all-to-all -n {ranks}");
        let run = benchmark(
            &command,
            transport,
            "all-to-all",
            &[0, 8, 5000, 70_000, 3 << 20],
        );
        assert_eq!(run.rows()[0]["ranks"], ranks);
    }
}

#[test]
fn idle_peers_join_a_pingpong() {
    let run = benchmark("pingpong --idle-peers 6", "sm", "latency", &[8]);
    assert_eq!(run.rows()[0]["idle_peers"], 6);
}

/// Only the rank that checks is told to verify, so its peer sends no pattern.
#[test]
fn verification_notices_wrong_bytes() {
    for (command, checker) in [
        ("pingpong", 0),
        ("pingpong", 1),
        ("stream", 1),
        ("gather", 0),
        ("all-to-all", 1),
    ] {
        for size in ["8", "1m"] {
            let job = HandJob::new(2);
            let start = |rank| {
                let verify = if rank == checker { "--verify" } else { "" };
                job.rank(
                    rank,
                    harness(&format!("{command} --btl sm --sizes {size} {verify}")),
                )
                .start()
            };
            let (checks, other) = (start(checker), start(1 - checker));
            checks.finish().exits(1).says("is corrupt: byte 0");
            other.finish().exits(1);
        }
    }
}

#[test]
fn verification_notices_wrong_bytes_in_a_region() {
    for (op, checker) in [("put", 1), ("get", 0)] {
        let job = HandJob::new(2);
        let start = |rank| {
            let contents = if rank == checker {
                "--verify"
            } else {
                "--touch"
            };
            job.rank(
                rank,
                harness(&format!("stream --op {op} --btl sm --sizes 8 {contents}")),
            )
            .start()
        };
        let (checks, _other) = (start(checker), start(1 - checker));
        checks.finish().exits(1).says("is corrupt");
    }
}

#[test]
fn a_plot_shows_the_transport_the_sizes_and_the_series() {
    let path = scratch("latency <&>.svg");
    let mut command = harness("pingpong --btl loopback --sizes 0,1k,8 --seconds 0.01 --plot");
    command.arg(&path).run().success();
    let svg = std::fs::read_to_string(path).unwrap();
    for text in ["<svg", "Latency over loopback", "1 KiB", "p99", "<polyline"] {
        assert!(svg.contains(text), "no {text} in {svg}");
    }
}

#[test]
fn the_mix_chooses_what_stress_does() {
    let run = |mix| {
        let line = format!("stress --btl sm -n 3 --seconds 0.3 --mix {mix} --json");
        harness(&line).run().success()
    };
    let small = assert_clean(&run("small"), "sm");
    assert!(number(&small, "bytes") <= 256.0 * number(&small, "messages"));
    assert!(
        small["one_sided"] == 0 && small["deletions"] == 0,
        "{small}"
    );
    let churn = &run("churn").rows()[0];
    assert!(
        churn["messages"] == 0 && number(churn, "deletions") >= 3.0,
        "{churn}"
    );
}
