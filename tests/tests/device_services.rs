//! Services over openib.

#[path = "services/checks.rs"]
mod checks;

use std::process::Command;

use btl_tests::{Run, build_folder};

checks::run_on!(openib);

#[test]
fn clients_leave_nothing_behind() {
    let run = Command::new(build_folder().join("btl-churn"))
        .args(["openib", "30"])
        .run();
    let run = run.success();
    assert!(run.stdout.contains("after 30 clients"), "{run}");
}
