//! Every mistake gets a message that names it, once, and the right exit code.

use std::fs;

use btl_tests::{Run, harness};

use crate::scratch;

#[test]
fn bad_usage_is_named_and_exits_with_2() {
    for (line, named) in [
        ("", "Usage"),
        ("pingpnog", "pingpong"),
        ("pingpong --btl smm", "no transport named \"smm\""),
        ("pingpong --btl sm,^tcp", "^"),
        ("pingpong --btl=", "--btl needs"),
        ("pingpong --param openib.cq_sise=5", "openib.cq_size"),
        (
            "pingpong --param btl.max_operations=0",
            "btl.max_operations",
        ),
        ("pingpong --param nonsense", "NAME=VALUE"),
        ("pingpong --config /no/such/file.toml", "/no/such/file.toml"),
        ("pingpong --sizes 8,4x", "4x"),
        ("pingpong --sizes 8,,4", "--sizes"),
        ("pingpong --sizes 17g", "btl.message_limit"),
        (
            "pingpong --sizes 60000g --param message_limit=65000g",
            "too much for two buffers",
        ),
        ("pingpong --seconds 0", "above 0"),
        ("pingpong --seconds -1", "above 0"),
        ("pingpong --seconds nan", "above 0"),
        ("pingpong --seconds 1e30", "up to"),
        ("pingpong -n 1", "at least 2 ranks"),
        ("pingpong --verify --touch", "cannot be used with"),
        (
            "pingpong --plot /no/such/folder/a.svg",
            "/no/such/folder/a.svg",
        ),
        ("pingpong --plot notes.txt", ".svg"),
        ("stream --op swap", "put"),
        ("stress -n 0", "1..=4096"),
        ("stress -n 1000000", "1..=4096"),
        ("stress --mix tiny", "one-sided"),
        ("scale --add 4000,4000", "limit is 4096"),
        (
            "plan --peers 4 --param openib.receive_queues=P,128,lots",
            "lots",
        ),
        (
            "plan --peers 4 --param openib.receive_queues=X,128,256",
            "X",
        ),
        ("run -n 2", "PROGRAM"),
    ] {
        let run = harness(line).run().exits(2).says(named);
        assert_eq!(run.stdout, "", "{run}");
        assert!(run.stderr.matches("btl-harness: ").count() <= 1, "{run}");
    }
}

/// Whether or not this host has devices, it has none of that name.
#[test]
fn openib_without_a_device_is_one_clear_error() {
    for command in ["pingpong", "stress -n 4", "scale --add 1"] {
        let line = format!("{command} --btl openib --param openib.if_include=no_such_device");
        let run = harness(&line).run().exits(1).says("device");
        assert_eq!(
            run.stderr
                .matches("no transport could be opened: openib")
                .count(),
            1,
            "{run}"
        );
    }
}

#[test]
fn a_failed_run_leaves_an_older_plot_alone() {
    let path = scratch("older.svg");
    fs::write(&path, "older").unwrap();
    let mut command =
        harness("stream --btl openib --param openib.if_include=no_such_device --plot");
    command.arg(&path).run().exits(1);
    assert_eq!(fs::read_to_string(path).unwrap(), "older");
}

#[test]
fn a_bad_config_file_is_named_with_its_line() {
    let path = scratch("bad.toml");
    fs::write(&path, "[btl]\npool_size = \"huge\"\n").unwrap();
    harness("info --config")
        .arg(&path)
        .run()
        .exits(2)
        .says("line 2")
        .says("huge");
}

/// The limit rises until start-up succeeds, so each of its steps in turn is the one to run out.
#[test]
fn a_descriptor_limit_that_runs_out_is_named() {
    let succeeds = |limit: u32| {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &format!(r#"ulimit -n {limit} && exec "$@""#), "sh"]);
        shell.arg(btl_tests::harness_path());
        let line = "pingpong --btl tcp --sizes 8 --seconds 0.01 --param connect_timeout=2s";
        let run = shell.args(line.split(' ')).run();
        run.status.success() || {
            run.exits(1).says("ulimit -n");
            false
        }
    };
    assert!(
        (5..64)
            .position(succeeds)
            .is_some_and(|failures| failures > 0)
    );
}

#[test]
fn a_full_standard_output_is_an_error_and_no_panic() {
    for line in [
        "info",
        "completions bash",
        "pingpong --btl sm --sizes 8 --seconds 0.01",
    ] {
        let mut shell = std::process::Command::new("sh");
        shell
            .args(["-c", r#"exec "$@" >/dev/full"#, "sh"])
            .arg(btl_tests::harness_path());
        shell
            .args(line.split(' '))
            .run()
            .exits(1)
            .says("cannot write to standard output");
    }
}

#[test]
fn the_names_of_open_mpi_and_nccl_get_their_equivalents() {
    for (given, equivalent) in [
        ("--btl self,vader,tcp", "loopback,sm,tcp"),
        ("--param NCCL_SOCKET_IFNAME=lo", "`tcp.if_include`"),
        ("--btl ^vader", "\"^sm\""),
        ("--param btl=self,tcp", "`btl.transports`"),
        ("--param btl_tcp_if_include=eth0", "`tcp.if_include`"),
        (
            "--param OMPI_MCA_btl_openib_receive_queues=x",
            "`openib.receive_queues`",
        ),
        ("--param btl_tcp_port_min_v4=7000", "`btl.listen_port_min`"),
        (
            "--param btl_vader_single_copy_mechanism=none",
            "`sm.single_copy`",
        ),
        (
            "--param oob_tcp_if_include=eth0",
            "`openib.control_if_include`",
        ),
        (
            "--btl tcp --param tcp.if_include=^lo,docker",
            "if_exclude=lo*,docker*",
        ),
    ] {
        let run = harness(&format!("pingpong {given}")).run().says(equivalent);
        assert!(!run.status.success(), "{run}");
    }
    let mut variable = harness("info");
    variable
        .env("BTL_TCP_PORT_MIN_V4", "7000")
        .run()
        .says("BTL_LISTEN_PORT_MIN");
}
