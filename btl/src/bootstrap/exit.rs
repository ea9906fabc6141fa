//! Puts off an action until the process is known to have succeeded.

type Action = Box<dyn FnOnce() + Send>;

/// Runs `action` when this process, and not a forked child, calls `exit(0)` or returns from `main`.
#[cfg(target_env = "gnu")]
pub(super) fn on_successful_exit(action: Action) {
    use std::ffi::{c_int, c_void};

    struct Deferred {
        process: u32,
        action: Action,
    }

    unsafe extern "C" {
        fn on_exit(
            handler: unsafe extern "C" fn(c_int, *mut c_void),
            argument: *mut c_void,
        ) -> c_int;
    }

    /// # Safety
    /// `deferred` comes from `Box::<Deferred>::into_raw` and is used by nobody afterwards.
    unsafe extern "C" fn run(status: c_int, deferred: *mut c_void) {
        // SAFETY: the caller's promise.
        let deferred = unsafe { Box::from_raw(deferred.cast::<Deferred>()) };
        if status == 0 && deferred.process == std::process::id() {
            (deferred.action)();
        }
    }

    let process = std::process::id();
    let deferred = Box::into_raw(Box::new(Deferred { process, action })).cast();
    // SAFETY: `run` gets the pointer once: from glibc if it took the handler, else from here.
    unsafe {
        if on_exit(run, deferred) != 0 {
            run(0, deferred);
        }
    }
}

/// Other C libraries do not pass the status to exit handlers, so this runs `action` at once.
#[cfg(not(target_env = "gnu"))]
pub(super) fn on_successful_exit(action: Action) {
    action();
}
