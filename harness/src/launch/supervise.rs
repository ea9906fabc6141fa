//! Waits for the ranks of a local job, and stops them when one fails or the launcher is signalled.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use btl::bootstrap::LocalJob;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::process_group::ProcessGroup;
use crate::failure::{Result, tell};
use crate::job_failure::{JobFailure, describe};

/// Between asking the ranks to end and killing them.
const TIME_TO_END: Duration = Duration::from_secs(5);
/// How often to look for a signal.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// The signals that are passed on to the ranks of `run`.
pub(super) struct Interrupts<'a> {
    signals: Signals,
    group: &'a ProcessGroup,
}

impl<'a> Interrupts<'a> {
    pub(super) fn catch(group: &'a ProcessGroup) -> io::Result<Self> {
        Signals::new([SIGINT, SIGTERM]).map(|signals| Self { signals, group })
    }

    fn pass_on(&mut self) -> Option<i32> {
        let number = self.signals.pending().next()?;
        self.group.signal(Signal::from_named_raw(number)?);
        Some(number)
    }
}

/// After the first failure the others get `grace` to end by themselves and say what they saw.
pub(super) fn supervise(
    mut job: LocalJob,
    pids: &[Pid],
    grace: Duration,
    mut interrupts: Option<&mut Interrupts<'_>>,
) -> Result<()> {
    let (mut failed, mut stopped, mut signal) = (Vec::new(), Vec::new(), None);
    let mut first_failure: Option<Instant> = None;
    // When the ranks were asked to end.
    let mut asked: Option<Instant> = None;
    while asked.is_none_or(|asked| asked.elapsed() < TIME_TO_END) {
        if let Some(number) = interrupts.as_mut().and_then(|it| it.pass_on()) {
            signal.get_or_insert(number);
            asked.get_or_insert_with(Instant::now);
        } else if asked.is_none() && first_failure.is_some_and(|at| at.elapsed() >= grace) {
            stopped = job.running().collect();
            for &rank in &stopped {
                // The id is still the rank's, because it has not been waited for.
                let _ = kill_process(pids[rank], Signal::TERM);
            }
            asked = Some(Instant::now());
        }
        match job.next_exit(LOOK_INTERVAL)? {
            Some((rank, status)) if !status.success() && !stopped.contains(&rank) => {
                if grace == Duration::MAX && asked.is_none() {
                    tell(format_args!(
                        "btl-harness: rank {rank} {}",
                        describe(status)
                    ));
                }
                failed.push((rank, status));
                first_failure.get_or_insert_with(Instant::now);
            }
            _ if job.running().next().is_some() => {}
            // A wrapper script dies of the signal at once, while its program saves its work.
            _ if signal.is_some()
                && interrupts.as_ref().is_some_and(|it| it.group.has_members()) =>
            {
                std::thread::sleep(LOOK_INTERVAL);
            }
            _ => break,
        }
        if asked.is_none() && job.running().next().is_none() {
            break;
        }
    }
    if stopped.is_empty() {
        stopped = job.running().collect();
    }
    if failed.is_empty() && stopped.is_empty() {
        return Ok(());
    }
    // A rank that notices a death can end before the dying one does.
    failed.sort_by_key(|(_, status)| status.signal().is_none());
    Err(JobFailure {
        failed,
        stopped,
        signal,
    }
    .into())
}
