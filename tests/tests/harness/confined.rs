//! Jobs in containers, jobs that are killed, and jobs with too few cores.

use std::fs;
use std::process::Command;

use btl_tests::{Run, children_of, eventually, harness_path, in_private_network, is_alive};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::scenarios::{FLOWING, assert_clean};

/// Gives the command that follows its own processes, IPC objects and mounts. Killing `unshare`
/// ends all of those processes.
const CONTAINER: &str = "unshare --pid --ipc --mount --fork --kill-child --mount-proc";

/// Runs `script` as process 1 of a container that has only a loopback interface, with the harness
/// and `arguments` as `"$@"`.
fn in_container(script: &str, arguments: &str) -> Command {
    let mut words = CONTAINER.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["sh", "-ec", script, "sh"]);
    command.arg(harness_path()).args(arguments.split(' '));
    in_private_network(command.env("CONTAINER", CONTAINER))
}

/// Runs `script`, which starts two ranks, and returns the transport that they chose.
fn verified_pingpong(script: &str) -> String {
    let line = "pingpong --sizes 0,8,4k,1m --seconds 0.01 --verify --json";
    let mut job = in_container(script, line);
    job.env("BTL_SIZE", "2").env("BTL_KEY", "containers");
    // The container has no interface but those of the script.
    let run = job.env("BTL_TCP_IF_INCLUDE", "").run().success();
    let rows = run.rows_of("latency");
    assert_eq!(rows.len(), 4, "{run}");
    assert!(rows.iter().all(|row| row["btl"] == rows[0]["btl"]), "{run}");
    rows[0]["btl"].as_str().unwrap().to_owned()
}

/// Each rank is process 1 of its container, so neither can name the other to the kernel.
#[test]
fn containers_that_share_a_network_use_shared_memory() {
    let script = r#"
        export BTL_ROOT=127.0.0.1:7000
        own_shm='mount -t tmpfs none /dev/shm; exec "$@"'
        BTL_RANK=1 $CONTAINER sh -ec "$own_shm" sh "$@" &
        BTL_RANK=0 $CONTAINER sh -ec "$own_shm" sh "$@"
        wait $!
    "#;
    assert_eq!(verified_pingpong(script), "sm");
}

#[test]
fn containers_with_networks_of_their_own_use_tcp() {
    let script = r#"
        export PATH="$PATH:/usr/sbin:/sbin" BTL_ROOT=10.0.0.1:7000
        ip link add name eth0 type veth peer name eth1
        ip address add 10.0.0.1/24 dev eth0
        ip link set eth0 up
        BTL_RANK=1 unshare --net sh -ec '
            nsenter --net=/proc/1/ns/net ip link set eth1 netns $$
            ip address add 10.0.0.2/24 dev eth1
            ip link set eth1 up
            exec $CONTAINER "$@"' sh "$@" &
        BTL_RANK=0 $CONTAINER "$@"
        wait $!
    "#;
    assert_eq!(verified_pingpong(script), "tcp");
}

/// How many sockets of a kind are open in the network of `process`.
fn open_sockets(process: Pid, kind: &str) -> usize {
    let table = fs::read_to_string(format!("/proc/{process}/net/{kind}")).unwrap();
    // A connection in TIME_WAIT is listed with inode 0, and belongs to nobody.
    let column = if kind == "unix" { 6 } else { 9 };
    let has_inode = |line: &&str| line.split_whitespace().nth(column) != Some("0");
    table.lines().skip(1).filter(has_inode).count()
}

#[test]
fn a_killed_job_leaves_no_process_file_or_socket() {
    // Ranks 0 and 1 talk over sm, and rank 2 to both over tcp.
    let script = r#"
        mount -t tmpfs none /dev/shm
        mount -t tmpfs none "$TMPDIR"
        cd "$TMPDIR"
        "$1" run -n 3 --btl sm,tcp -- sh -c '
            [ "$BTL_RANK" != 2 ] || export BTL_TRANSPORTS=tcp
            exec "$@"' sh "$@" &
        exec sleep 3600
    "#;
    let temporary = btl_tests::scratch_folder();
    let temporary = temporary.to_str().unwrap();
    let mut job = in_container(
        script,
        "stress --seconds 3600 --mix small,large,one-sided -v",
    );
    let mut job = job.env("TMPDIR", temporary).start();
    job.await_output(FLOWING, 3);
    let init = children_of(job.pid())[0];
    let launcher = children_of(init)[0];
    let has_rings = |rank: &Pid| {
        let maps = fs::read_to_string(format!("/proc/{rank}/maps")).unwrap();
        maps.contains("btl-sm-ring")
    };
    assert_eq!(
        children_of(launcher).into_iter().filter(has_rings).count(),
        2
    );
    let sockets = || ["unix", "tcp"].map(|kind| open_sockets(init, kind));
    assert!(!sockets().contains(&0));

    // The kernel passes the same signal on to the ranks, so nobody gets to tidy up.
    kill_process(launcher, Signal::KILL).unwrap();
    // Every orphan of the container becomes a child of its first process.
    eventually("no process is left", || {
        !children_of(init).into_iter().any(is_alive)
    });
    eventually("no socket is left", || sockets() == [0, 0]);
    for folder in ["/dev/shm", temporary] {
        let files = Vec::from_iter(fs::read_dir(format!("/proc/{init}/root{folder}")).unwrap());
        assert!(files.is_empty(), "{files:?}");
    }
}

#[test]
fn eight_ranks_on_one_core_finish_a_checked_run() {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core));
    for transport in ["sm", "tcp"] {
        let mut job = Command::new("taskset");
        job.args(["-c", &core.unwrap().to_string()])
            .arg(harness_path());
        job.args("stress -n 8 --seconds 0.2 --json --btl".split(' '));
        let row = assert_clean(&job.arg(transport).run().success(), transport);
        assert_eq!(row["ranks"], 8);
    }
}
