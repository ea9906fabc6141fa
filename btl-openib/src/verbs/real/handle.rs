//! Ownership of the libraries' objects, and their conventions for reporting errors.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::verbs::{Call, Error, Result};

/// An object that must outlive another.
pub(super) type Parent = Arc<dyn Send + Sync>;

/// Owns one object of libibverbs or librdmacm, and keeps those it was made from.
pub(super) struct Handle<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: u32,
    _parents: Vec<Parent>,
}

// SAFETY: both libraries allow their objects to be used and destroyed from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: they also lock internally wherever calls on one object could clash.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what `create` returns, which is null with errno set on failure.
    ///
    /// # Safety
    ///
    /// `create` must return null or an object that nothing else owns and `destroy` releases.
    pub(super) unsafe fn new(
        call: Call,
        create: impl FnOnce() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: Vec<Parent>,
    ) -> Result<Arc<Self>> {
        let raw = non_null(call, create)?;
        Ok(Arc::new(Self {
            raw,
            destroy,
            process: std::process::id(),
            _parents: parents,
        }))
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, and would destroy its parent's object.
        if std::process::id() != self.process {
            return;
        }
        // SAFETY: this is the only owner. Its children are gone, since each held on to it, and
        // every event was acknowledged when it was read, so the call does not wait.
        let code = unsafe { (self.destroy)(self.raw()) };
        if code != 0 {
            // With the order right, this happens only once the device itself is gone.
            tracing::warn!(
                object = std::any::type_name::<T>(),
                code,
                "could not destroy an RDMA object"
            );
        }
    }
}

/// Makes a call that returns null on failure.
pub(super) fn non_null<T>(call: Call, create: impl FnOnce() -> *mut T) -> Result<NonNull<T>> {
    // Some providers refuse their arguments without setting errno; an old value would mislead.
    // SAFETY: the location of this thread's errno is always writable.
    unsafe { *libc::__errno_location() = 0 };
    NonNull::new(create()).ok_or_else(|| failure(call, -1))
}

/// Reads the result of a call that returns 0 on success.
#[inline]
pub(super) fn check(call: Call, code: c_int) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(failure(call, code))
    }
}

/// Failure is an errno, a negated one, or -1 with errno set, depending on call and provider.
#[cold]
pub(super) fn failure(call: Call, code: c_int) -> Error {
    let errno = std::io::Error::last_os_error()
        .raw_os_error()
        .filter(|&errno| errno != 0);
    Error::new(
        call,
        if code == -1 {
            errno.unwrap_or(libc::EINVAL)
        } else {
            code
        },
    )
}

/// Reads the result of taking an event from a non-blocking descriptor: whether there was one.
pub(super) fn got_event(call: Call, code: c_int) -> Result<bool> {
    match check(call, code) {
        Err(error) if matches!(error.errno(), libc::EAGAIN | libc::EINTR) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

pub(super) fn set_nonblocking(call: Call, fd: BorrowedFd<'_>) -> Result<()> {
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
    let outcome = fcntl_getfl(fd).and_then(|flags| fcntl_setfl(fd, flags | OFlags::NONBLOCK));
    outcome.map_err(|errno| Error::new(call, errno.raw_os_error()))
}

/// Finds a function that only newer versions of libibverbs have. Linking to it would keep the
/// program from starting with an older one.
pub(super) fn optional_function(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both strings end in a nul. RTLD_NOLOAD only finds the copy that the binding loaded,
    // which stays loaded after this reference to it is closed.
    unsafe {
        let library = NonNull::new(libc::dlopen(
            c"libibverbs.so.1".as_ptr(),
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        ))?;
        let function = libc::dlsym(library.as_ptr(), name.as_ptr());
        libc::dlclose(library.as_ptr());
        NonNull::new(function)
    }
}

/// A count as the C `int` that a call takes. One that is too large is left to the call to refuse.
pub(super) fn int(count: impl TryInto<c_int>) -> c_int {
    count.try_into().unwrap_or(c_int::MAX)
}
