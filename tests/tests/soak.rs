//! A few seconds of what `scripts/soak` does for minutes.

use std::process::Command;

use btl_tests::{Run, build_folder, in_private_network};

fn soak(transport: &str) -> Command {
    let mut command = Command::new(build_folder().join("btl-soak"));
    command.args([
        "--btl",
        transport,
        "--minutes",
        "0.05",
        "--cycles",
        "100",
        "--seed",
        "1",
    ]);
    command
}

#[test]
fn threads_on_loopback_survive() {
    soak("loopback").run().success();
}

#[test]
fn processes_on_sm_survive() {
    soak("sm").run().success();
}

#[test]
fn hosts_on_tcp_survive() {
    let mut command = in_private_network(&soak("tcp"));
    command.env("BTL_TCP_IF_INCLUDE", "eth0").run().success();
}
