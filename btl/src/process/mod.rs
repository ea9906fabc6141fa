//! What the library asks of the process that it lives in: forks, signals, limits, cores and random bytes.

mod core_contention;
mod event_fd;
mod exhausted;
mod file_limit;
mod fork;
mod signals;

pub(crate) use core_contention::CoreContention;
pub use event_fd::EventFd;
pub use exhausted::Exhausted;
pub(crate) use file_limit::keep_files_free;
pub use file_limit::raise_file_limit;
pub(crate) use fork::{Forked, Process, close_on_fork, forks};
pub use signals::without_sigpipe;
pub(crate) use signals::{spawn, with_signals_blocked};

/// Whether a process of this host has ended, reaped or not. If that cannot be told, it is `false`.
pub(crate) fn has_ended(pid: u32) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::io::Errno;
    use rustix::process::{Pid, PidfdFlags, pidfd_open};
    let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else {
        return false;
    };
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => {
            let mut ended = [PollFd::new(&process, PollFlags::IN)];
            poll(&mut ended, Some(&Timespec::default())) == Ok(1)
        }
        Err(_) => rustix::process::test_kill_process(pid) == Err(Errno::SRCH),
    }
}

/// Bytes from the kernel's generator, fit for secrets.
pub(crate) fn random<const N: usize>() -> rustix::io::Result<[u8; N]> {
    const { assert!(N <= 256, "a longer request may be cut short") };
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))?;
    Ok(bytes)
}
