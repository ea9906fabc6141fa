//! Runs each example as a job and checks its answer.

use btl_tests::{Run, build_folder, harness};

/// What an example prints, line by line, when `ranks` processes may use only `transport`.
fn run(example: &str, ranks: usize, transport: &str, arguments: &str) -> Vec<String> {
    let program = build_folder().join("examples").join(example);
    assert!(
        program.exists(),
        "{program:?} is missing: run `cargo build -p btl-tests --examples`"
    );
    let mut job = harness(&format!("run -n {ranks} --"));
    job.arg(program)
        .args(arguments.split_whitespace())
        .env("BTL_TRANSPORTS", transport);
    job.run()
        .success()
        .stdout
        .lines()
        .map(str::to_owned)
        .collect()
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

pub(crate) fn hello(transport: &str) {
    let expected = [1, 2].map(|rank| format!("hello from rank {rank}, over {transport}"));
    assert_eq!(run("hello", 3, transport, ""), expected);
}

pub(crate) fn all_reduce(transport: &str) {
    // Fewer elements than ranks, and a number that the ranks do not divide.
    for len in [2u64, 100_001] {
        let total = len * (len - 1) / 2 * (1 + 2 + 3);
        let expected = [0, 1, 2].map(|rank| format!("rank {rank}: the sums add up to {total}"));
        assert_eq!(
            sorted(run("all_reduce", 3, transport, &len.to_string())),
            expected
        );
    }
}

/// The answer does not depend on how many ranks share the plate.
pub(crate) fn halo(transport: &str) {
    // Rows that fit one frame, and rows that are fetched.
    for columns in ["10", "40000"] {
        let alone = run("halo", 1, "loopback", columns);
        assert_eq!(alone.len(), 12);
        assert_eq!(sorted(run("halo", 3, transport, columns)), alone);
    }
}

pub(crate) fn key_value(transport: &str) {
    let expected = [
        "France -> Paris",
        "Japan -> Tokyo",
        "Atlantis -> nothing",
        "Kenya -> Nairobi",
        "Peru -> Lima",
    ];
    let lines = run(
        "key_value",
        2,
        transport,
        "France Japan Atlantis Kenya Peru",
    );
    assert_eq!(lines, expected.map(|answer| format!("rank 1: {answer}")));
}

#[cfg(feature = "timely")]
pub(crate) fn timely_word_count(transport: &str) {
    let [theirs, ours] = ["sockets", "btl"]
        .map(|over| run("timely_word_count", 3, transport, &format!("{over} 200000")));
    assert!(theirs[0].starts_with("200000 words, "), "{theirs:?}");
    assert_eq!(ours[0], theirs[0]);
    assert!(ours[1].ends_with(&format!("over {transport}")), "{ours:?}");
}
