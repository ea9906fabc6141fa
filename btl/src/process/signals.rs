//! Blocking signals: in the library's own threads, which leave them all to the program's, and
//! around a call that would raise `SIGPIPE`.

use std::io;
use std::thread::{self, JoinHandle};

/// The kernel raises these in the thread at fault, and kills the process if they are blocked.
const FAULTS: [libc::c_int; 6] = [
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// Puts the thread's earlier mask back when it is dropped.
struct Blocked(libc::sigset_t);

impl Blocked {
    fn new(signals: &libc::sigset_t) -> Self {
        let mut earlier = empty_set();
        // SAFETY: both sets are initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, signals, &mut earlier) };
        Self(earlier)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set is one that `pthread_sigmask` filled in.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}

fn empty_set() -> libc::sigset_t {
    // SAFETY: a set is an array of integers, and zeros are the empty one.
    unsafe { std::mem::zeroed() }
}

/// Runs `start` with signals blocked. The threads that it starts inherit that mask.
pub(crate) fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    let mut all = empty_set();
    // SAFETY: the set is initialised, and the signals exist.
    unsafe {
        libc::sigfillset(&mut all);
        for fault in FAULTS {
            libc::sigdelset(&mut all, fault);
        }
    }
    let _blocked = Blocked::new(&all);
    start()
}

/// Runs a `write` of `len` bytes that has no flag against `SIGPIPE`, such as `splice`. That signal
/// would end a C program, so it is blocked for the call and taken if the call may have raised it.
pub fn without_sigpipe<E>(
    len: usize,
    write: impl FnOnce() -> Result<usize, E>,
) -> Result<usize, E> {
    let (mut sigpipe, mut pending) = (empty_set(), empty_set());
    // SAFETY: the set is initialised, and the signal exists.
    unsafe { libc::sigaddset(&mut sigpipe, libc::SIGPIPE) };
    let blocked = Blocked::new(&sigpipe);
    // One that was pending already is the program's, and must stay so.
    // SAFETY: both sets are initialised.
    let was_pending = unsafe {
        libc::sigismember(&blocked.0, libc::SIGPIPE) == 1
            && libc::sigpending(&mut pending) == 0
            && libc::sigismember(&pending, libc::SIGPIPE) == 1
    };
    let written = write();
    if !was_pending && written.as_ref().ok() != Some(&len) {
        // SAFETY: the set is initialised, and zeros are a valid time.
        unsafe { libc::sigtimedwait(&sigpipe, std::ptr::null_mut(), &std::mem::zeroed()) };
    }
    written
}

/// Starts a thread that takes no signal.
pub(crate) fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    with_signals_blocked(|| thread::Builder::new().name(name.into()).spawn(body))
}
