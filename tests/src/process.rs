//! Children with captured output, which end with their test at the latest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;

use crate::PATIENCE;

/// Starts a [`Command`] for a test.
///
/// Unless the command says otherwise, the tcp transport is confined to the loopback interface
/// and no inherited variable makes the child a rank.
pub trait Run {
    /// Starts it. It is killed when the result is dropped or the calling thread ends.
    fn start(&mut self) -> Running;

    /// Starts it and waits for its end.
    #[track_caller]
    fn run(&mut self) -> Finished {
        self.start().finish()
    }
}

const ONLY_INTERFACE: &str = "BTL_TCP_IF_INCLUDE";

impl Run for Command {
    fn start(&mut self) -> Running {
        for name in [
            "BTL_RANK",
            "BTL_SIZE",
            "PMI_FD",
            "PMIX_RANK",
            ONLY_INTERFACE,
        ] {
            if self.get_envs().all(|(set, _)| set != name) {
                match name {
                    ONLY_INTERFACE => self.env(name, "lo"),
                    _ => self.env_remove(name),
                };
            }
        }
        let (stdout, stderr) = (Capture::new(), Capture::new());
        self.stdin(Stdio::null())
            .stdout(stdout.end())
            .stderr(stderr.end());
        // SAFETY: one system call, which neither allocates nor locks.
        unsafe { self.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let command = format!("{self:?}");
        let child = self
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command}: {error}"));
        Running {
            command,
            child,
            stdout,
            stderr,
        }
    }
}

/// A file rather than a pipe, so that no writer ever waits for the test.
#[derive(Debug)]
struct Capture(File);

impl Capture {
    fn new() -> Self {
        let file = memfd_create("output", MemfdFlags::CLOEXEC).unwrap();
        fcntl_setfl(&file, OFlags::APPEND).unwrap();
        Self(file.into())
    }

    fn end(&self) -> File {
        self.0.try_clone().unwrap()
    }

    fn text(&self) -> String {
        let mut bytes = vec![0; self.0.metadata().unwrap().len() as usize];
        self.0.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// A child that has been started.
#[derive(Debug)]
pub struct Running {
    command: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// Its process id.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Sends it a signal, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(self.pid(), signal).unwrap();
        }
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Waits until `text` has appeared `times` times in its output. Panics if it ends first.
    #[track_caller]
    pub fn await_output(&mut self, text: &str, times: usize) {
        let seen = |running: &Self| running.output().matches(text).count() >= times;
        self.wait_until(|running| seen(running) || running.child.try_wait().unwrap().is_some());
        assert!(
            seen(self),
            "{} ended without {text:?}:\n{}",
            self.command,
            self.output()
        );
    }

    /// Waits for its end, and panics if it hangs.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        self.wait_until(|running| running.child.try_wait().unwrap().is_some());
        Finished {
            command: self.command.clone(),
            status: self.child.wait().unwrap(),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        }
    }

    fn output(&self) -> String {
        self.stdout.text() + &self.stderr.text()
    }

    #[track_caller]
    fn wait_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(
                start.elapsed() < PATIENCE,
                "{} hangs:\n{}",
                self.command,
                self.output()
            );
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A child that has ended. `Display` shows everything about it, for a failed assertion.
#[derive(Debug)]
pub struct Finished {
    command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Asserts that it exited with 0.
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    /// Asserts that it exited with `code`, and that nothing panicked.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self}");
        assert!(!self.stderr.contains("panicked at"), "{self}");
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} from {self}");
        self
    }

    /// Standard output as one JSON object a line.
    #[track_caller]
    pub fn rows(&self) -> Vec<Value> {
        let rows: Result<_, _> = self.stdout.lines().map(serde_json::from_str).collect();
        rows.unwrap_or_else(|error| panic!("{error} in {self}"))
    }

    /// The [rows](Self::rows) whose `test` is `test`.
    #[track_caller]
    pub fn rows_of(&self, test: &str) -> Vec<Value> {
        self.rows()
            .into_iter()
            .filter(|row| row["test"] == test)
            .collect()
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            command,
            status,
            stdout,
            stderr,
        } = self;
        write!(
            f,
            "{command}\n{status}\n--- stdout\n{stdout}--- stderr\n{stderr}"
        )
    }
}

/// The children of a process, in no particular order.
pub fn children_of(parent: Pid) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let parent = parent.to_string();
    pids.filter(|&pid| stat_field(pid, 1).as_ref() == Some(&parent))
        .collect()
}

/// Whether a process exists and is not merely waiting to be reaped.
pub fn is_alive(pid: Pid) -> bool {
    stat_field(pid, 0).is_some_and(|state| state != "Z" && state != "X")
}

/// Counts from the first field after the process's name.
fn stat_field(pid: Pid, index: usize) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').nth(index)?.to_owned())
}
