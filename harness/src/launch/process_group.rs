//! Ends whatever the ranks of `run` have started, when the launcher ends.
//!
//! The kernel kills a rank when its parent dies, but not the rank's own children, and a rank is
//! often a wrapper script. So the ranks join the process group of a shell that waits for the end
//! of a pipe which only the launcher holds, and then kills its group.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

pub(super) struct ProcessGroup(Child);

impl ProcessGroup {
    pub(super) fn start() -> io::Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
    }

    pub(super) fn adopt(&self, rank: &mut Command) {
        rank.process_group(self.0.id() as i32);
    }

    /// Signals the ranks and what they have started.
    pub(super) fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.0), signal);
    }

    /// Whether anything is running that a rank has started.
    pub(super) fn has_members(&self) -> bool {
        let group = self.0.id().to_string();
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter(|it| it.file_name() != *group).any(|entry| {
            let status = std::fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
            // The state, the parent and the group follow the name.
            let mut fields = status.rsplit(") ").next().unwrap_or("").split(' ');
            fields.next() != Some("Z") && fields.nth(1) == Some(&group)
        })
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // `wait` closes the pipe first.
        let _ = self.0.wait();
    }
}
