//! Jobs without a launcher, and an embedder's own multi-process tests.

use std::time::Duration;

use btl::bootstrap::{BootstrapError, test_ranks};
use btl_tests::{HandJob, PATIENCE, Run, harness};
use rustix::process::Signal;

use crate::scenarios::{FLOWING, assert_clean};

const PINGPONG: &str = "pingpong --btl sm --sizes 8 --seconds 0.01 --json";

#[test]
fn ranks_start_in_any_order_and_only_rank_0_reports() {
    let job = HandJob::new(3);
    let early = [2, 1].map(|rank| job.rank(rank, harness(PINGPONG)).start());
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(
        job.rank(0, harness(PINGPONG)).run().success().rows().len(),
        1
    );
    for rank in early {
        assert_eq!(rank.finish().success().stdout, "");
    }
}

#[test]
fn an_absent_root_and_a_missing_rank_are_named() {
    let job = HandJob::new(2);
    let alone = |rank| {
        job.rank(rank, harness(PINGPONG))
            .env("BTL_BOOTSTRAP_TIMEOUT", "300ms")
            .run()
    };
    alone(1)
        .exits(1)
        .says(&format!("rank 0 did not answer at {}", job.root()));
    alone(0).exits(1).says("missing rank 1 ");
}

#[test]
fn a_wrong_key_is_named_and_the_job_does_not_mind() {
    let job = HandJob::new(2);
    let root = job.rank(0, harness(PINGPONG)).start();
    job.rank(1, harness(PINGPONG))
        .env("BTL_KEY", "another")
        .run()
        .exits(1)
        .says("wrong key");
    job.rank(1, harness(PINGPONG)).run().success();
    root.finish().success();
}

#[test]
fn a_duplicate_rank_is_named() {
    let job = HandJob::new(3);
    for rank in [1, 1, 0].map(|rank| job.rank(rank, harness(PINGPONG)).start()) {
        rank.finish()
            .exits(1)
            .says("duplicate rank: two processes say they are rank 1");
    }
}

#[test]
fn more_ranks_than_rank_0_has_descriptors_for_is_named() {
    let job = HandJob::new(8);
    let mut root = std::process::Command::new("sh");
    root.args(["-c", r#"ulimit -n 8; exec "$@""#, "sh"]);
    root.arg(btl_tests::harness_path())
        .args(PINGPONG.split(' '));
    let _others = Vec::from_iter((1..8).map(|rank| job.rank(rank, harness(PINGPONG)).start()));
    job.rank(0, root)
        .run()
        .exits(1)
        .says("limit of 8 open files");
}

#[test]
fn a_half_described_job_is_named() {
    let job = HandJob::new(2);
    job.rank(1, harness(PINGPONG))
        .env_remove("BTL_ROOT")
        .run()
        .exits(2)
        .says("BTL_ROOT is not set");
    job.rank(1, harness(PINGPONG))
        .env("BTL_RANK", "one")
        .run()
        .exits(2)
        .says("BTL_RANK is \"one\"");
    job.rank(2, harness(PINGPONG))
        .run()
        .exits(2)
        .says("BTL_RANK is 2");
    HandJob::new(1)
        .rank(0, harness("stress -n 4"))
        .run()
        .exits(2)
        .says("the launcher started 1");
    harness(PINGPONG)
        .env("PMI_FD", "900")
        .run()
        .exits(2)
        .says("PMI_FD is 900");
    harness(PINGPONG)
        .env("SLURM_STEP_NUM_TASKS", "2")
        .run()
        .exits(2)
        .says("srun --mpi=pmi2");
    let mut without_library = harness("pingpong --param bootstrap.libpmix=/no/such/libpmix.so");
    without_library
        .env("PMIX_RANK", "0")
        .run()
        .exits(1)
        .says("/no/such/libpmix.so");
}

#[test]
fn ranks_that_share_no_transport_say_why() {
    let job = HandJob::new(2);
    let start = |(rank, transport)| {
        job.rank(rank, harness(&format!("pingpong --btl {transport}")))
            .start()
    };
    let [root, other] = [(0, "sm"), (1, "tcp")].map(start);
    root.finish()
        .exits(1)
        .says("sm: the peer has not opened this transport");
    other.finish().exits(1);
}

#[test]
fn a_paused_rank_is_not_lost() {
    let job = HandJob::new(2);
    let line = "stress --btl sm --seconds 4 --mix small,large --param peer_timeout=3s --json -v";
    let [root, mut paused] = [0, 1].map(|rank| job.rank(rank, harness(line)).start());
    paused.await_output(FLOWING, 1);
    paused.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(4));
    paused.signal(Signal::CONT);
    assert_clean(&root.finish().success(), "sm");
}

#[test]
fn a_killed_rank_fails_the_barrier_of_the_others() {
    let outcome = test_ranks(3, PATIENCE, |job| {
        if job.rank() == 2 {
            rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        let error = job.barrier().unwrap_err();
        assert!(
            matches!(error, BootstrapError::RankLost { rank: 2, .. }),
            "{error}"
        );
    });
    // In the ranks themselves it is `Ok`.
    if std::env::var_os("BTL_RANK").is_none() {
        let error = outcome.unwrap_err().to_string();
        assert!(
            error.starts_with("rank 2 failed (signal: 9") && !error.contains("panicked"),
            "{error}"
        );
    }
}

#[test]
fn a_test_rank_that_panics_ends_the_others_and_fails_its_test() {
    let panics = test_ranks(2, PATIENCE, |job| {
        assert_ne!(job.rank(), 1, "the reason");
        loop {
            std::thread::park();
        }
    });
    assert!(panics.unwrap_err().to_string().contains("the reason"));
}

/// Run alone it starts itself as the ranks. Rank 1 ends as `BY` says, and is started again.
#[test]
fn a_rank_that_is_started_again_is_told_so_at_once() {
    const BY: &str = "ENDS_BY";
    if let Ok(by) = std::env::var(BY) {
        let job = btl::bootstrap::from_env().unwrap_or_else(|error| {
            eprintln!("{error}");
            std::process::exit(5)
        });
        println!("joined");
        if by == "error" {
            drop(job);
            std::process::exit(1);
        }
        return std::thread::sleep(PATIENCE);
    }
    for by in ["signal", "error"] {
        let job = HandJob::new(2);
        let start = |rank, by| {
            let mut command = job.rank(rank, crate::launchers::this_test());
            command
                .env(BY, by)
                .env("BTL_BOOTSTRAP_TIMEOUT", "1h")
                .start()
        };
        let (_root, mut first) = (start(0, "signal"), start(1, by));
        first.await_output("joined", 1);
        if by == "signal" {
            first.signal(Signal::KILL);
        }
        first.finish();
        let again = start(1, by).finish().exits(5);
        again.says("rank 1 of this job has died or failed");
    }
}
