//! What a forked child inherits: objects that it may not use, and none of the connections.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::fs::{FileType, fstat};

use super::EventFd;

/// How many forks lie between the process that loaded the library and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// By descriptor number, the inode of the last socket that the library opened under it.
///
/// Closing a socket needs no call here, since its inode then no longer matches. So sockets can be
/// handed to transports as plain descriptors. The lock is the standard library's, because
/// unlocking that in a child touches nothing that another thread may have held.
static SOCKETS: Mutex<Vec<Option<u64>>> = Mutex::new(Vec::new());

type Sockets = MutexGuard<'static, Vec<Option<u64>>>;

thread_local! {
    /// The lock, while this thread is inside `fork`.
    static HELD: Cell<Option<Sockets>> = const { Cell::new(None) };
}

/// The process that made an object. A forked child's copy of it names the parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

/// An object was used in a child of the process that made it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forked;

impl Process {
    pub(crate) fn current() -> Self {
        install_handlers();
        Self(forks())
    }

    /// What [`forks`] answers in that process.
    pub(crate) fn forks(self) -> u32 {
        self.0
    }

    /// It costs one load.
    #[inline(always)]
    pub(crate) fn is_current(self) -> bool {
        self.0 == forks()
    }

    /// Fails in a forked child.
    #[inline(always)]
    pub(crate) fn check(self) -> Result<(), Forked> {
        match self.is_current() {
            true => Ok(()),
            false => Err(Forked),
        }
    }
}

#[inline(always)]
pub(crate) fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// Opens sockets that a forked child will not hold, so that they end with this process.
///
/// Forks wait for `open`, which therefore must not block.
pub(crate) fn close_on_fork<const N: usize, E>(
    open: impl FnOnce() -> Result<[OwnedFd; N], E>,
) -> Result<[OwnedFd; N], E> {
    install_handlers();
    let mut sockets = lock();
    let opened = open()?;
    for number in opened.iter().map(AsRawFd::as_raw_fd) {
        let len = sockets.len().max(number as usize + 1);
        sockets.resize(len, None);
        sockets[number as usize] = socket_inode(number);
    }
    Ok(opened)
}

fn lock() -> Sockets {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn socket_inode(number: RawFd) -> Option<u64> {
    // SAFETY: the number is not negative, and is only looked at. If it is closed, `fstat` fails.
    let status = fstat(unsafe { BorrowedFd::borrow_raw(number) }).ok()?;
    (FileType::from_raw_mode(status.st_mode).is_socket()).then_some(status.st_ino as _)
}

fn install_handlers() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handlers take no argument and never unwind.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

extern "C" fn before_fork() {
    let _ = HELD.try_with(|held| held.set(Some(lock())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

/// It makes system calls only, as the child of a process with threads must.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(mut sockets)) = HELD.try_with(Cell::take) else {
        return;
    };
    let mut placeholder = None;
    for (number, inode) in (0..).zip(sockets.drain(..)) {
        if inode.is_some() && inode == socket_inode(number) {
            // SAFETY: the descriptor is one of the library's sockets, which this process may not
            // use. Its number is taken again at once, so its owner can still close it.
            unsafe { replace(number, &mut placeholder) };
        }
    }
}

/// Makes `number` a copy of the placeholder, or the placeholder itself if there is none yet.
///
/// # Safety
///
/// Whoever owns the descriptor must do nothing more with it but close it, and no other thread may
/// be running.
unsafe fn replace(number: RawFd, placeholder: &mut Option<RawFd>) {
    if let Some(placeholder) = *placeholder {
        // SAFETY: the caller's promise.
        unsafe { libc::dup3(placeholder, number, libc::O_CLOEXEC) };
        return;
    }
    // Closing first leaves room even in a process that is at its limit on open files.
    // SAFETY: the caller's promise.
    unsafe { libc::close(number) };
    let Ok(new) = EventFd::new() else {
        return;
    };
    if new.as_fd().as_raw_fd() == number {
        std::mem::forget(new);
    } else {
        // SAFETY: `number` has just been closed.
        unsafe { libc::dup3(new.as_fd().as_raw_fd(), number, libc::O_CLOEXEC) };
    }
    *placeholder = Some(number);
}
