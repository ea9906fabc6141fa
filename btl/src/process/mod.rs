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

/// Bytes from the kernel's generator, fit for secrets.
pub(crate) fn random<const N: usize>() -> rustix::io::Result<[u8; N]> {
    const { assert!(N <= 256, "a longer request may be cut short") };
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))?;
    Ok(bytes)
}
