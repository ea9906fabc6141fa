//! Forks, panics and signals. A forked child that drops what it inherited, as one that returns from
//! `main` does, takes nothing from its parent.

use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

use btl::bootstrap::{self, LocalJob, test_ranks};
use btl::shared::SharedNode;
use btl_tests::PATIENCE;

use crate::launchers::rerun;
use crate::scenarios::Launcher::{Hydra, Mpirun};
use crate::scenarios::failures::{exit_status, failure_tests, fork};
use crate::scenarios::open;

failure_tests!(sm);
failure_tests!(tcp);

/// Has a forked child drop its copy of `value` and exit.
fn drop_in_a_child<T>(value: T) -> T {
    let mut value = Some(value);
    assert_eq!(exit_status(fork(|| value = None)), Some(0));
    value.unwrap()
}

/// Run alone it starts itself in each of the three ways.
#[test]
fn a_job_goes_on() {
    if bootstrap::Launcher::detect().is_some() {
        let mut job = drop_in_a_child(bootstrap::from_env().unwrap());
        assert_eq!(job.all_gather(b"x").unwrap(), [b"x", b"x"]);
        return println!("went on");
    }
    let mut by_hand = btl_tests::harness("run --");
    by_hand.arg(std::env::current_exe().unwrap());
    by_hand.args(["forks::a_job_goes_on", "--exact", "--nocapture"]);
    for run in [
        btl_tests::Run::run(&mut by_hand),
        rerun(Hydra, 2),
        rerun(Mpirun, 2),
    ] {
        let run = run.success();
        assert_eq!(run.stdout.matches("went on").count(), 2, "{run}");
    }
}

#[test]
fn a_shared_node_its_streams_and_local_ranks_go_on() {
    test_ranks(2, PATIENCE, |job| {
        let node = SharedNode::new(open("sm")).unwrap();
        let peers = node.add_procs(&job.exchange(node.address()).unwrap());
        let stream = node.stream(peers.unwrap()[1 - job.rank()], 0).unwrap();
        let mut sleepers = LocalJob::new(1).unwrap();
        let mut sleep = Command::new("sleep");
        sleep.arg("3600");
        sleepers.spawn(0, sleep).unwrap();

        let (_node, mut stream, mut sleepers) = drop_in_a_child((node, stream, sleepers));
        let mut word = [0; 5];
        stream.write_all(b"still").unwrap();
        stream.read_exact(&mut word).unwrap();
        assert_eq!(&word, b"still");
        assert_eq!(sleepers.next_exit(Duration::from_millis(50)).unwrap(), None);
    })
    .unwrap_or_else(|error| panic!("{error}"));
}
