//! Checks that read the source: its layers, and the files that are generated from it.
//!
//! `BTL_TEST_RECORD=1 cargo test -p btl-tests --test recorded` writes those anew.

mod imports;
mod layers;
mod public_api;
mod reference;
mod tracing_events;

use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[track_caller]
fn check(file: &str, current: &str) {
    let path = root().join(file);
    if std::env::var_os("BTL_TEST_RECORD").is_some() {
        std::fs::write(&path, current).unwrap();
    }
    let recorded = std::fs::read_to_string(&path).unwrap();
    let only_in = |sign: &str, one: &str, other: &str| -> String {
        let lines = one
            .lines()
            .filter(|line| !other.lines().any(|same| same == *line));
        lines.map(|line| format!("{sign} {line}\n")).collect()
    };
    assert!(
        recorded == current,
        "{file} is out of date:\n{}{}If that is meant, run this test with BTL_TEST_RECORD=1.",
        only_in("-", &recorded, current),
        only_in("+", current, &recorded),
    );
}
