//! openib between two hosts, each a guest with a soft-RoCE device.
//!
//! The guests boot once and run all of `two_guests.sh`. Each test judges a part of what they left.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use btl_tests::harness_path;
use serde_json::Value;

/// By name.
static FILES: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let out = env::temp_dir().join(format!("btl-two-guests-{}", std::process::id()));
    let guests = Command::new(package.join("../scripts/rxe-guest"))
        .args(["--two", "bash"])
        .arg(package.join("tests/two_guests.sh"))
        .arg(harness_path())
        .env("RXE_OUT", &out)
        .env("RXE_TIMEOUT", "600")
        .status();
    let entries = fs::read_dir(&out).into_iter().flatten().flatten();
    let files: HashMap<_, _> = entries
        .map(|entry| {
            let text = fs::read_to_string(entry.path()).unwrap();
            (entry.file_name().into_string().unwrap(), text)
        })
        .collect();
    let _ = fs::remove_dir_all(&out);
    assert!(guests.unwrap().success(), "the guests failed: {files:#?}");
    files
});

#[derive(Debug)]
struct Rank {
    status: &'static str,
    rows: Vec<Value>,
    stderr: &'static str,
}

fn rank(job: &str, rank: usize) -> Rank {
    let file = |kind| FILES[&format!("{job}.{rank}.{kind}")].trim();
    let rows = file("stdout").lines();
    Rank {
        status: file("status"),
        rows: rows.map(|row| serde_json::from_str(row).unwrap()).collect(),
        stderr: file("stderr"),
    }
}

fn pingpong_passed(job: &str) {
    let ranks = [rank(job, 0), rank(job, 1)];
    assert!(ranks.iter().all(|rank| rank.status == "0"), "{ranks:#?}");
    let rows = &ranks[0].rows;
    assert!(
        rows.len() == 4 && rows.iter().all(|row| row["btl"] == "openib"),
        "{rows:?}"
    );
}

#[test]
fn pingpong_with_each_method() {
    pingpong_passed("socket");
    pingpong_passed("rdmacm");
}

#[test]
fn a_client_gets_openib_or_else_tcp() {
    let (client, log) = (rank("service", 0), &FILES["service.log"]);
    assert!(
        client.status == "0" && client.rows.len() == 4,
        "{client:#?}"
    );
    assert!(
        log.contains("over openib") && log.contains("over tcp"),
        "{log}"
    );
    let walled = &FILES["service-walled"];
    assert_eq!(walled.matches(r#""btl":"tcp""#).count(), 4, "{walled}");
}

#[test]
fn pingpong_with_each_method_under_packet_loss() {
    pingpong_passed("socket-lossy");
    pingpong_passed("rdmacm-lossy");
    for statistics in [&FILES["netem.1"], &FILES["netem.2"]] {
        assert!(
            statistics.contains("dropped") && !statistics.contains("dropped 0,"),
            "{statistics}"
        );
    }
}

#[test]
fn only_the_port_and_gid_on_the_shared_subnet_become_a_rail() {
    pingpong_passed("ring");
    let log = rank("ring", 0).stderr;
    assert!(log.contains("rxe1:1") && log.contains("rails=1"), "{log}");
}

fn warned_of_the_spare_rail(job: &str) {
    let warning = rank(job, 0).stderr;
    let named = ["] rail lost", "rxe2:1", "10.77.2.1", "10.77.2.2"];
    assert!(named.iter().all(|it| warning.contains(it)), "{warning}");
}

#[test]
fn a_spare_rail_that_is_cut_in_mid_transfer_loses_no_byte() {
    let ranks = [rank("spare-cut", 0), rank("spare-cut", 1)];
    assert!(ranks.iter().all(|rank| rank.status == "0"), "{ranks:#?}");
    let row = &ranks[0].rows[0];
    println!("{row}");
    assert!(
        row["btl"] == "openib" && row["losses"] == Value::Array(Vec::new()),
        "{row}"
    );
    assert!(row["corrupt"] == 0 && row["reordered"] == 0, "{row}");
    warned_of_the_spare_rail("spare-cut");
}

#[test]
fn a_rail_that_is_dead_from_the_start_is_left_out() {
    pingpong_passed("spare-dead");
    warned_of_the_spare_rail("spare-dead");
}

/// Rank 0's row for the pair, from a `doctor` that has ended with `status`.
fn doctors_pair(job: &str, status: &str) -> Value {
    let rank = rank(job, 0);
    assert_eq!(rank.status, status, "{rank:#?}");
    let pair = rank.rows.iter().find(|row| row["test"] == "pair");
    pair.unwrap().clone()
}

#[test]
fn doctor_names_the_dead_rail() {
    let pair = doctors_pair("spare-doctor", "1");
    let rails = pair["rails"].as_array().unwrap();
    let dead = Vec::from_iter(rails.iter().filter(|rail| rail["error"].is_string()));
    assert!(pair["error"].is_null() && rails.len() == 2, "{pair}");
    assert!(
        matches!(dead[..], [rail] if rail["name"].to_string().contains("rxe2:1")),
        "{pair}"
    );
}

#[test]
fn doctor_warns_of_a_firewall_that_drops_roce() {
    assert_eq!(doctors_pair("firewall", "0")["btl"], "tcp");
    let rows = rank("firewall", 0).rows;
    let names_the_port = |row: &Value| {
        row["severity"] == "warning" && row["detail"].to_string().contains("UDP port 4791")
    };
    assert!(rows.iter().any(names_the_port), "{rows:#?}");
}

#[test]
fn doctor_and_both_ranks_of_a_job_point_at_the_mtu() {
    let says_it = |text: &str| {
        text.contains("short messages pass and long ones do not") && text.contains("MTU")
    };
    let pair = doctors_pair("mtu-doctor", "1");
    assert!(
        pair["btl"] == "openib" && says_it(&pair["error"].to_string()),
        "{pair}"
    );
    assert!(
        (1400..1460).contains(&pair["largest"].as_u64().unwrap()),
        "{pair}"
    );
    let ranks = [rank("mtu-job", 0), rank("mtu-job", 1)];
    assert!(ranks.iter().all(|rank| says_it(rank.stderr)), "{ranks:#?}");
}

#[test]
fn an_address_error_is_named_at_both_ends() {
    // Rank 0 shows the errors of both.
    let ranks = [rank("address-error", 0), rank("address-error", 1)];
    assert!(ranks.iter().all(|rank| rank.status == "1"), "{ranks:#?}");
    let cause = "in 2 attempt(s); the last ended with \"address error";
    assert_eq!(ranks[0].stderr.matches(cause).count(), 2, "{ranks:#?}");
}

/// Without the report, the run would go on for minutes and then hang.
fn the_rest_went_on(job: &str) -> [Rank; 3] {
    let ranks = [0, 1, 2].map(|number| rank(job, number));
    assert!(ranks.iter().all(|rank| rank.status == "1"), "{ranks:#?}");
    let row = &ranks[0].rows[0];
    let losses = row["losses"].as_array().unwrap();
    assert!(
        !losses.is_empty() && losses.iter().all(|loss| loss["rank"] == 2),
        "{row}"
    );
    assert!(row["corrupt"] == 0 && row["reordered"] == 0, "{row}");
    assert!(row["messages_after_loss"].as_u64() > Some(0), "{row}");
    println!("{row}");
    ranks
}

#[test]
fn a_cut_link_is_reported_and_the_rest_go_on() {
    the_rest_went_on("link-cut");
}

#[test]
fn a_cut_that_spares_the_control_socket_is_reported_too() {
    let ranks = the_rest_went_on("rdma-cut");
    let by_probe = |rank: &Rank| rank.stderr.contains("through rxe0:1");
    assert!(ranks.iter().any(by_probe), "{ranks:#?}");
}
