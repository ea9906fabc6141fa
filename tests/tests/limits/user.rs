//! Processes of an ordinary user, with limits of the test's choice.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use btl::bootstrap::{Job, test_ranks};
use btl_tests::{Finished, PATIENCE, Run, harness_path};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};

/// The soft limit on open files of an ordinary login.
pub(crate) const LOGIN_FILES: u64 = 1024;

/// Several limits count all processes of a user, so these tests take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An id from a range that distributions leave unused, apart from that of other test runs.
fn user_of(test_process: u32) -> u32 {
    60600 + test_process % 500
}

/// Runs `body` as `size` ranks of an ordinary login.
pub(crate) fn ranks(size: usize, body: impl FnOnce(&mut Job)) {
    let _turn = take_turn();
    let as_user = |job: &mut Job| {
        if process::geteuid().is_root() {
            let user = user_of(std::os::unix::process::parent_id());
            // SAFETY: both calls take only a number.
            assert!(unsafe { libc::setgid(user) == 0 && libc::setuid(user) == 0 });
            // A change of user resets these two.
            process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
            process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        }
        set_soft(Resource::Nofile, LOGIN_FILES);
        body(job);
    };
    test_ranks(size, PATIENCE, as_user).unwrap_or_else(|error| panic!("{error}"));
}

/// Runs the harness as an ordinary user under `limits`, which are options of `prlimit`.
pub(crate) fn harness(limits: &str, arguments: &str) -> Finished {
    let _turn = take_turn();
    let mut command = Command::new("setpriv");
    if process::geteuid().is_root() {
        let user = user_of(std::process::id());
        command.args([format!("--reuid={user}"), format!("--regid={user}")]);
        // The capability opens root's folders for reading, and lifts no limit.
        let options = "--clear-groups --inh-caps=+dac_read_search --ambient-caps=+dac_read_search";
        command.args(options.split(' '));
    }
    command.args(["--pdeathsig=KILL", "prlimit"]);
    command.args(limits.split(' ')).arg(harness_path());
    command.args(arguments.split(' ')).run()
}

pub(crate) fn set_soft(resource: Resource, value: u64) {
    let mut limit = getrlimit(resource);
    limit.current = Some(value);
    setrlimit(resource, limit).unwrap();
}

/// Sets both limits, as `ulimit` does.
pub(crate) fn set_hard(resource: Resource, value: u64) {
    let (current, maximum) = (Some(value), Some(value));
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}
