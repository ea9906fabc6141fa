//! Ends whatever the ranks of `run` have started, when the launcher ends.
//!
//! The kernel kills a rank when its parent dies, but not the rank's own children, and a rank is
//! often a wrapper script. So the ranks join the process group of a shell that waits for the end
//! of a pipe which only the launcher holds, and then kills its group.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

pub(super) struct Sweeper(Child);

impl Sweeper {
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
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // `wait` closes the pipe first.
        let _ = self.0.wait();
    }
}
