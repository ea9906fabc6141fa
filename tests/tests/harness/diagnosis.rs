//! `info`, `plan`, `scale`, `doctor` and the completions, on a host that needs no device.

use std::process::Command;

use btl_tests::{HandJob, Run, harness, harness_path};
use serde_json::{Value, json};

use crate::scenarios::number;
use crate::scratch;

fn find(rows: &[Value], field: &str, value: &str) -> Value {
    let found = rows.iter().find(|row| row[field] == value);
    found
        .unwrap_or_else(|| panic!("no {field} {value} in {rows:?}"))
        .clone()
}

#[test]
fn info_gives_each_value_with_its_origin() {
    let file = scratch("info \"quoted\".toml");
    let text = "\u{feff}[btl]\r\npool_size = \"1m\"\r\nqueue_limit = 1\r\nspin_time = \"1us\"\r\n";
    std::fs::write(&file, text).unwrap();
    let mut info = harness("info --json --btl ^tcp --param spin_time=3us --config");
    let rows = info
        .arg(&file)
        .envs([("BTL_QUEUE_LIMIT", "2"), ("BTL_SPIN_TIME", "2us")])
        .run()
        .success()
        .rows();
    for (name, value, origin) in [
        ("btl.message_limit", "16g", "default"),
        ("btl.pool_size", "1m", "quoted"),
        ("btl.queue_limit", "2", "BTL_QUEUE_LIMIT"),
        ("btl.spin_time", "3us", ""),
    ] {
        let row = find(&rows, "name", name);
        assert!(
            row["value"] == value && row["origin"].as_str().unwrap().contains(origin),
            "{row}"
        );
    }
    assert_eq!(find(&rows, "btl", "sm")["open"], true);
    assert_eq!(find(&rows, "btl", "tcp")["open"], false);
}

#[test]
fn plan_follows_the_sizing_rule() {
    let queues = "P,128,256,192,128:S,2048,256,128,32:S,12288,256,128,32:S,65536,256,128,32";
    let plan = |peers: u32| {
        let line = format!("plan --peers {peers} --param openib.receive_queues={queues} --json");
        harness(&line).run().success().rows().remove(0)
    };
    for (peers, hp, lp) in [
        (1, 1000, 1000),
        (64, 17_152, 16_992),
        (100_000_000, 26_000_000_512_u64, 26_000_000_352_u64),
    ] {
        let row = plan(peers);
        assert_eq!(
            [&row["test"], &row["hp"], &row["lp"]],
            [&json!("plan"), &json!({"asked": hp}), &json!({"asked": lp})]
        );
    }
    let (one, many) = (plan(1), plan(64));
    assert_eq!(
        number(&many, "queue_pairs"),
        64.0 * number(&one, "queue_pairs")
    );
    assert!(number(&many, "pinned_bytes") >= number(&one, "pinned_bytes") + 63.0 * 128.0 * 260.0);
}

#[test]
fn plan_counts_the_rings_of_a_named_driver() {
    let plan = |driver: &str| {
        let line = format!("plan --peers 1000 --profile {driver} --json");
        harness(&line).run().success().rows().remove(0)
    };
    let [mlx5, irdma, bnxt_re] = ["mlx5", "irdma", "bnxt_re"].map(plan);
    let each = |row: &serde_json::Value| row["pinned_per_peer"].as_u64().unwrap();
    assert!(each(&mlx5) < each(&bnxt_re) && each(&bnxt_re) < each(&irdma));
    assert_eq!([&mlx5["cq_pairs"], &bnxt_re["cq_pairs"]], [1, 8]);
}

#[test]
fn scale_counts_peers_and_pings_on_any_transport() {
    for transport in ["loopback", "sm", "tcp"] {
        let rows = harness(&format!("scale --btl {transport} --add 2,20,1 --json"))
            .run()
            .success()
            .rows();
        assert!(
            rows.iter()
                .map(|row| number(row, "peers"))
                .eq([2.0, 22.0, 23.0]),
            "{rows:?}"
        );
        assert!(
            rows.iter()
                .all(|row| row["ok"] == true && row["ping"] == true && row["btl"] == transport)
        );
    }
}

#[test]
fn doctor_tests_each_transport() {
    let rows = harness("doctor --btl ^openib --json")
        .run()
        .success()
        .rows();
    let tests = rows
        .iter()
        .filter(|row| row["subject"] == "self-test" && row["severity"] == "ok");
    assert!(
        tests
            .map(|row| &row["area"])
            .eq(["loopback", "sm", "tcp"].iter()),
        "{rows:?}"
    );
}

#[test]
fn doctor_says_what_to_type() {
    let mut limited = Command::new("sh");
    limited
        .args(["-c", r#"ulimit -n 200 && exec "$@""#, "sh"])
        .arg(harness_path());
    let line = "doctor --btl tcp --param tcp.if_include=no_such_interface --json";
    let rows = limited.args(line.split(' ')).run().exits(1).rows();
    assert!(
        find(&rows, "subject", "open files")["remedy"]
            .as_str()
            .unwrap()
            .contains("ulimit -n")
    );
    assert_eq!(find(&rows, "subject", "self-test")["severity"], "problem");
    assert!(
        rows.iter()
            .all(|row| row["severity"] == "ok" || row["remedy"].is_string()),
        "{rows:?}"
    );
}

#[test]
fn doctor_as_a_job_shows_each_pairs_transport_and_why() {
    let job = HandJob::new(4);
    let choices = ["sm,tcp", "sm,tcp", "tcp", "sm"].into_iter().enumerate();
    let start = |(rank, choice)| {
        job.rank(rank, harness(&format!("doctor --btl {choice} --json")))
            .start()
    };
    let mut ranks: Vec<_> = choices.map(start).collect();
    let pairs = ranks.remove(0).finish().exits(1).rows_of("pair");
    let routes = pairs
        .iter()
        .map(|pair| json!([pair["from"], pair["to"], pair["btl"]]));
    let expected = json!([
        [0, 1, "sm"],
        [0, 2, "tcp"],
        [0, 3, "sm"],
        [1, 2, "tcp"],
        [1, 3, "sm"],
        [2, 3, null]
    ]);
    assert_eq!(Value::from_iter(routes), expected);
    assert_eq!(
        pairs[1]["passed_over"]["sm"],
        "the peer has not opened this transport"
    );
    assert!(
        pairs[5]["error"]
            .as_str()
            .unwrap()
            .contains("no transport reaches")
    );
}

#[test]
fn bash_completes_a_command() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(btl-harness ping); COMP_CWORD=1
        $(complete -p btl-harness | sed 's/.*-F //; s/ .*//') btl-harness ping btl-harness
        echo "${COMPREPLY[@]}""#;
    let run = Command::new("bash")
        .args(["-c", script])
        .arg(harness_path())
        .run()
        .success();
    assert_eq!(run.stdout, "pingpong\n");
}
