//! Finds the harness binary, building it where cargo is at hand.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The harness with `arguments`, split at white space.
pub fn harness(arguments: &str) -> Command {
    let mut command = Command::new(harness_path());
    command.args(arguments.split_whitespace());
    command
}

/// `BTL_TEST_HARNESS` if that is set, else the `btl-harness` of this test's target directory.
///
/// Under `cargo test` it is brought up to date first, with the features that
/// `BTL_TEST_HARNESS_FEATURES` names or else the default ones. A test binary that is started
/// directly, as in a guest, takes what is there.
pub fn harness_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(locate);
    &PATH
}

/// `target/PROFILE`, found from this test's own path so that a copy of the folder works too.
pub fn build_folder() -> PathBuf {
    let test = env::current_exe().expect("the path of this test");
    let profile = test.ancestors().nth(2);
    profile.expect("a test in target/PROFILE/deps").into()
}

/// `target/tmp`, for the files of tests.
pub fn scratch_folder() -> PathBuf {
    let folder = build_folder().with_file_name("tmp");
    std::fs::create_dir_all(&folder).expect("a writable target directory");
    folder
}

fn locate() -> PathBuf {
    if let Some(path) = env::var_os("BTL_TEST_HARNESS") {
        return path.into();
    }
    let profile = build_folder();
    if let Some(cargo) = env::var_os("CARGO") {
        build(Command::new(cargo), &profile);
    }
    let path = profile.join("btl-harness");
    assert!(
        path.exists(),
        "{path:?} is missing: run `cargo build -p btl-harness`"
    );
    path
}

fn build(mut cargo: Command, profile: &Path) {
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args([
        "build",
        "--quiet",
        "--package",
        "btl-harness",
        "--target-dir",
    ]);
    cargo.arg(profile.parent().expect("a target directory"));
    if let Some(name) = profile.file_name().filter(|name| *name != "debug") {
        cargo.arg("--profile").arg(name);
    }
    if let Some(features) = env::var_os("BTL_TEST_HARNESS_FEATURES") {
        cargo
            .args(["--no-default-features", "--features"])
            .arg(features);
    }
    // Build scripts that watch these would run again for each way of starting cargo.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    let output = cargo.output().expect("cargo runs");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
