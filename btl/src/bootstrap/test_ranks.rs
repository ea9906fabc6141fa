//! Runs one `#[test]` as several processes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{BootstrapError, Job, LocalJob, Result, from_env};

/// Names the test that a process is a rank of.
const TEST: &str = "BTL_TEST_RANK_OF";
/// A test binary that finds no test of the given name also exits with 0.
const FINISHED: &str = "btl: this rank reached the end of its test";

/// Runs `body` in `size` processes, from inside an ordinary `#[test]`.
///
/// The test binary is started again for each rank with only the calling test selected, so code
/// before and after the call runs in every process. Call it once in a test, on the test's own
/// thread. The first rank to panic or die ends them all, as does `timeout`; the error then holds
/// that rank's output.
///
/// ```no_run
/// # use std::time::Duration;
/// // In a #[test] function:
/// btl::bootstrap::test_ranks(3, Duration::from_secs(60), |job| {
///     let ranks = job.all_gather(&[job.rank() as u8]).unwrap();
///     assert_eq!(ranks, [[0], [1], [2]]);
/// })
/// .unwrap_or_else(|error| panic!("{error}"));
/// ```
pub fn test_ranks(size: usize, timeout: Duration, body: impl FnOnce(&mut Job)) -> Result<()> {
    if env::var_os(TEST).is_some() {
        body(&mut from_env()?);
        return writeln!(io::stderr(), "{FINISHED}").map_err(BootstrapError::system("report"));
    }
    let thread = thread::current();
    let test = thread
        .name()
        .filter(|name| *name != "main")
        .ok_or_else(|| {
            let problem = "must be called on the thread of a #[test] function";
            BootstrapError::setting("test_ranks", problem)
        })?;

    let mut job = LocalJob::new(size)?;
    let mut logs = Vec::new();
    for rank in 0..size {
        let (command, log) = rerun(test).map_err(BootstrapError::system("prepare a rank"))?;
        job.spawn(rank, command)?;
        logs.push(log);
    }
    let start = Instant::now();
    let mut failure = None;
    let mut max_wait = timeout;
    while let Some((rank, status)) = job.next_exit(max_wait.saturating_sub(start.elapsed()))? {
        let output =
            read(&mut logs[rank]).map_err(BootstrapError::system("read a rank's output"))?;
        if status.success() && output.contains(FINISHED) {
            continue;
        }
        // A rank that only lost its peer can end before the one at fault, so show both.
        match &mut failure {
            Some(BootstrapError::RankFailed { output: all, .. }) => {
                all.push_str(&format!("\nrank {rank} failed too ({status}):\n{output}"));
            }
            _ => {
                max_wait = start.elapsed() + Duration::from_secs(1);
                failure = Some(BootstrapError::RankFailed {
                    rank,
                    status,
                    output,
                });
            }
        }
    }
    let (ranks, waited) = (Vec::from_iter(job.running()), timeout);
    match failure {
        Some(failure) => Err(failure),
        None if ranks.is_empty() => Ok(()),
        None => Err(BootstrapError::RanksHung { ranks, waited }),
    }
}

fn rerun(test: &str) -> io::Result<(Command, File)> {
    let log = File::from(memfd_create("rank-output", MemfdFlags::CLOEXEC)?);
    let mut command = Command::new(env::current_exe()?);
    command
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(TEST, test)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?);
    Ok((command, log))
}

fn read(log: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
