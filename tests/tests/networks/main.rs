//! Jobs and services on networks that boot late, mislead or are faulty, made of namespaces.

mod doctor;
mod late;
mod shapes;

use std::process::Command;

use btl_tests::{Finished, Run, harness_path};

/// Runs a script after `hosts.sh`. It reaches no real network, and all that it starts ends with it.
fn scenario(script: &str) -> Finished {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]);
    command.args(["bash", "-c", &[include_str!("hosts.sh"), script].concat()]);
    command.env("HARNESS", harness_path()).run()
}

/// Asserts that `pingpong` has carried both sizes over tcp.
#[track_caller]
fn carried(run: Finished) -> Finished {
    let run = run.success();
    let rows = run.rows_of("latency");
    assert!(
        rows.len() == 2 && rows.iter().all(|row| row["btl"] == "tcp"),
        "{run}"
    );
    run
}
