//! Telling the launcher how this rank has ended, once that is known.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;

/// How long a failing rank waits for the launcher to read its output.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

/// How a rank ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    Success,
    /// With this exit status, which is not 0.
    Failure(c_int),
}

impl Ending {
    /// A rank that has left its job as a failure has failed, even if it exits with 0.
    pub(super) fn new(status: c_int, has_failed: bool) -> Self {
        match status {
            0 if has_failed => Self::Failure(1),
            0 => Self::Success,
            status => Self::Failure(status),
        }
    }
}

/// Tells whoever started the job.
pub(super) type ExitHook = Box<dyn FnOnce(Ending) + Send>;

/// Waits until the launcher has read what this rank wrote. Once it is told to abort the job it stops
/// forwarding output, and the reason for the failure would be lost.
pub(super) fn await_output() {
    let has_unread = |fd: BorrowedFd<'_>| {
        fstat(fd).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo())
            && ioctl_fionread(fd).is_ok_and(|bytes| bytes > 0)
    };
    let start = Instant::now();
    while (has_unread(std::io::stdout().as_fd()) || has_unread(std::io::stderr().as_fd()))
        && start.elapsed() < OUTPUT_TIMEOUT
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}

type Action = Box<dyn FnOnce(c_int) + Send>;

/// A process joins one job through its environment.
static AT_EXIT: Mutex<Option<Action>> = Mutex::new(None);

/// Calls `action` with the status when this process calls `exit` or returns from `main`.
///
/// Only glibc passes the status to exit handlers. With other C libraries it is given as 0.
pub(super) fn at_exit(action: impl FnOnce(c_int) + Send + 'static) {
    if let Ok(mut slot) = AT_EXIT.lock() {
        *slot = Some(Box::new(action));
    }
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::c_void;
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn handler(status: c_int, _: *mut c_void) {
            run(status);
        }
        // SAFETY: the handler does not use its argument.
        unsafe { on_exit(handler, std::ptr::null_mut()) };
    }
    #[cfg(not(target_env = "gnu"))]
    {
        extern "C" fn handler() {
            run(0);
        }
        // SAFETY: the call has no preconditions.
        unsafe { libc::atexit(handler) };
    }
}

fn run(status: c_int) {
    if let Some(action) = AT_EXIT.try_lock().ok().and_then(|mut slot| slot.take()) {
        // A launcher that is told of a failure kills this process too, before `exit` would flush.
        // SAFETY: null stands for every open stream.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        action(status);
    }
}
