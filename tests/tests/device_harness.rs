//! The harness over openib, between processes that share one RDMA device.

mod scenarios;

use std::process::Command;

use btl_tests::{Run, harness};
use scenarios::*;
use serde_json::json;

const OPENIB: &str = "openib";
const QUEUES: &str = "--param openib.receive_queues=\
    P,128,256,192,128:S,2048,256,128,32:S,12288,256,128,32:S,65536,256,128,32";

failures::failure_tests!(openib);

#[test]
fn verified_pingpong() {
    pingpong(OPENIB);
}

#[test]
fn twenty_mebibytes_arrive() {
    benchmark("pingpong", OPENIB, "latency", &[20 << 20]);
}

#[test]
fn verified_streams() {
    streams(OPENIB, &[0, 8, 70_001]);
}

#[test]
fn sixteen_ranks_gather_through_a_small_pool() {
    gather_through_a_small_pool(OPENIB, 64 << 10);
}

/// However short the run, each rank sends a burst to every other.
#[test]
fn sixteen_ranks_connect_all_to_all() {
    let line = "stress --btl openib -n 16 --seconds 0.001 --mix small --json";
    let row = assert_clean(&harness(line).run().success(), OPENIB);
    assert!(number(&row, "messages") >= 16.0 * 15.0, "{row}");
}

#[test]
fn stress_is_clean() {
    stress(OPENIB, 4);
}

#[test]
fn the_rest_go_on_after_a_rank_is_killed() {
    the_rest_go_on_after_a_kill(OPENIB, 2);
}

#[test]
fn a_counter_ends_exact() {
    a_counter_of_eight_ranks_ends_exact(OPENIB, 100);
}

#[test]
fn a_real_launcher_carries_a_job() {
    Launcher::Hydra.carries_a_job(OPENIB, true);
}

#[test]
fn queues_grow_with_the_peers_until_the_device_cuts_them() {
    let resources = || Command::new("rdma").arg("resource").run().success().stdout;
    let before = resources();
    let run = harness(&format!("scale --btl openib --add 2,62,61 {QUEUES} --json"))
        .run()
        .success();
    let rows = run.rows();
    let asked = rows
        .iter()
        .map(|row| json!([row["peers"], row["hp"]["asked"], row["lp"]["asked"]]));
    assert!(
        asked.eq([
            json!([2, 1032, 1000]),
            json!([64, 17152, 16992]),
            json!([125, 33012, 32852])
        ]),
        "{run}"
    );
    assert!(
        rows.iter()
            .all(|row| row["ok"] == true && row["ping"] == true),
        "{run}"
    );

    // Soft-RoCE cuts both queues in the last call; hardware has room for them.
    let queues = rows.iter().flat_map(|row| [&row["hp"], &row["lp"]]);
    let cut = queues
        .filter(|queue| number(queue, "actual") < number(queue, "asked"))
        .count();
    assert_eq!(
        run.stderr.matches("] CQ resized lower").count(),
        cut,
        "{run}"
    );
    if rows[2]["device"].as_str().unwrap().starts_with("rxe") {
        assert_eq!(
            (cut, number(&rows[2]["hp"], "actual")),
            (2, 32767.0),
            "{run}"
        );
    }
    assert_eq!(resources(), before);
}

#[test]
fn plan_and_doctor_look_at_the_device() {
    let plan = harness("plan --peers 10000000 --json")
        .run()
        .success()
        .rows()
        .remove(0);
    assert!(
        plan["findings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|finding| finding["ok"] == false),
        "{plan}"
    );
    let doctor = harness("doctor --btl openib -n 2 --json").run().success();
    let self_test =
        |row: &serde_json::Value| row["subject"] == "self-test" && row["severity"] == "ok";
    assert!(doctor.rows().iter().any(self_test), "{doctor}");
    assert_eq!(doctor.rows_of("pair")[0]["btl"], OPENIB);
}
