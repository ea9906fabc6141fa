//! Open MPI, as far as the component calls it. `c/glue.c` is the other side, and checks the values.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

use btl::Peer;

/// One of Open MPI's return codes.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct Code(c_int);

impl Code {
    pub(crate) const SUCCESS: Self = Self(0);
    /// From `send`: it is over, and no callback follows.
    pub(crate) const DONE: Self = Self(1);
    pub(crate) const ERROR: Self = Self(-1);
    pub(crate) const OUT_OF_RESOURCE: Self = Self(-2);
    pub(crate) const BUSY: Self = Self(-4);
    pub(crate) const NOT_SUPPORTED: Self = Self(-8);
    pub(crate) const UNREACHABLE: Self = Self(-12);
}

/// `mca_btl_base_module_t`, of which there is one.
#[repr(C)]
pub(crate) struct Module([u8; 0]);

/// `opal_convertor_t`.
#[repr(C)]
pub(crate) struct Convertor([u8; 0]);

/// What Open MPI holds as a pointer to an endpoint, and never follows: a peer's index, plus two.
/// ob1 tells BTLs apart by their endpoints, and that of `self` is 1.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct EndpointId(usize);

impl EndpointId {
    pub(crate) const NONE: Self = Self(0);

    #[inline]
    pub(crate) fn of(peer: Peer) -> Self {
        Self::at(peer.index())
    }

    #[inline]
    pub(crate) fn at(index: usize) -> Self {
        Self(index + 2)
    }

    /// No peer has the index of `NONE` or of `MCA_BTL_ENDPOINT_ANY`.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.wrapping_sub(2)
    }
}

/// An `opal_proc_t` that Open MPI keeps from `add_procs` until `del_procs`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct Proc(NonNull<c_void>);

impl Proc {
    pub(crate) fn own() -> Self {
        opal_proc_local_get()
    }

    pub(crate) fn is_in_own_job(self) -> bool {
        rs_host_job(self) == rs_host_job(Self::own())
    }

    /// What the process has published. It may wait for the launcher.
    pub(crate) fn look_up(self) -> Option<Vec<u8>> {
        let mut len = 0;
        let found = rs_host_look_up(self, &mut len)?.as_ptr();
        // SAFETY: the modex returns `len` bytes from `malloc`, which are the caller's.
        unsafe {
            let bytes = std::slice::from_raw_parts(found, len).to_vec();
            libc::free(found.cast());
            Some(bytes)
        }
    }
}

impl fmt::Display for Proc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", rs_host_rank(*self))?;
        match self.is_in_own_job() {
            true => Ok(()),
            false => write!(f, " of job {}", rs_host_job(*self)),
        }
    }
}

unsafe extern "C" {
    static mut rs_host_module: Module;
    static mut opal_uses_threads: bool;
    /// The bytes of `mca_btl_base_descriptor_t` before `des_segments`.
    pub(crate) safe static rs_host_descriptor_offset: usize;

    safe fn opal_proc_local_get() -> Proc;
    pub(crate) safe fn opal_progress();
    pub(crate) fn opal_bitmap_set_bit(bitmap: NonNull<c_void>, bit: c_int) -> c_int;
    pub(crate) fn opal_convertor_pack(
        convertor: *mut Convertor,
        into: &mut libc::iovec,
        pieces: &mut u32,
        len: &mut usize,
    ) -> i32;

    pub(crate) fn rs_host_register_param(
        name: *const c_char,
        help: *const c_char,
        value: *mut *mut c_char,
    );
    fn rs_host_publish(address: *const u8, len: usize) -> bool;
    safe fn rs_host_look_up(proc: Proc, len: &mut usize) -> Option<NonNull<u8>>;
    safe fn rs_host_job(proc: Proc) -> u32;
    safe fn rs_host_rank(proc: Proc) -> u32;
    /// Where the convertor's next bytes are, unless they have to be packed.
    pub(crate) fn rs_host_contiguous(convertor: *const Convertor) -> *const u8;
    pub(crate) fn rs_host_deliver(from: EndpointId, tag: u8, data: *mut u8, len: usize);
    /// Calls the error callback, which returns only during finalization and with fault tolerance.
    pub(crate) safe fn rs_host_fail(proc: Option<Proc>);
    safe fn rs_host_job_folder() -> *const c_char;
    safe fn rs_host_is_verbose() -> bool;

    pub(crate) safe fn rs_host_open_cache();
    pub(crate) safe fn rs_host_close_cache();
    /// The cache's entry for these bytes, and the handle in it.
    pub(crate) fn rs_host_acquire(
        base: *mut u8,
        len: usize,
        rights: u32,
        handle: &mut *mut c_void,
    ) -> Option<NonNull<c_void>>;
    pub(crate) fn rs_host_release(entry: NonNull<c_void>);
}

pub(crate) fn module() -> *mut Module {
    &raw mut rs_host_module
}

/// Whether several threads may be inside MPI at a time.
#[inline]
pub(crate) fn uses_threads() -> bool {
    // SAFETY: Open MPI sets it while it initializes, and reads it everywhere like this.
    unsafe { opal_uses_threads }
}

/// Gives the other processes this one's address.
pub(crate) fn publish(address: &[u8]) -> bool {
    // SAFETY: the modex copies the bytes.
    unsafe { rs_host_publish(address.as_ptr(), address.len()) }
}

/// Texts from btl have their control characters escaped, so none has a NUL.
pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).unwrap_or_default()
}

/// The folder that the job's ranks on this host share, and that the launcher removes.
pub(crate) fn job_folder() -> Option<PathBuf> {
    let path = rs_host_job_folder();
    // SAFETY: it is null, or a string that Open MPI keeps until after the module has closed.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    Some(OsStr::from_bytes(path.to_bytes()).into())
}

/// Whether `btl_base_verbose` is set.
pub(crate) fn is_verbose() -> bool {
    rs_host_is_verbose()
}
