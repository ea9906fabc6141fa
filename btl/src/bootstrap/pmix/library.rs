//! The few calls of libpmix that a client needs, found at run time.
//!
//! The layouts and constants are those of `pmix_common.h` for the library `libpmix.so.2`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::bootstrap::{BootstrapError, Result};
use crate::help::printable;
use crate::process::with_signals_blocked;

pub(super) type Status = c_int;
const SUCCESS: Status = 0;
pub(super) const TIMEOUT: Status = -24;
/// A non-blocking call finished at once and will not call back.
const OPERATION_SUCCEEDED: Status = -157;
const EVERY_RANK: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    bytes: *mut u8,
    size: usize,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    string: *mut c_char,
    object: ByteObject,
    /// The largest member of the C union.
    room: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

// What a C compiler makes of the header.
#[cfg(target_pointer_width = "64")]
const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Proc>() == 260 && offset_of!(Proc, rank) == 256);
    assert!(size_of::<Value>() == 32 && offset_of!(Value, data) == 8);
    assert!(size_of::<Info>() == 552 && offset_of!(Info, value) == 520);
};

impl Value {
    fn empty(kind: u16) -> Self {
        let data = Data { room: [0; 3] };
        Self { kind, data }
    }
}

impl Info {
    /// A directive that is switched on.
    fn flag(key: &[u8]) -> Self {
        let mut info = Self {
            key: [0; 512],
            flags: 0,
            value: Value::empty(BOOL),
        };
        info.key[..key.len()].copy_from_slice(key);
        info.value.data.flag = true;
        info
    }
}

type Callback = unsafe extern "C" fn(Status, *mut c_void);

#[derive(Clone, Copy)]
struct Calls {
    abort: unsafe extern "C" fn(c_int, *const c_char, *mut Proc, usize) -> Status,
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> Status,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Calls {
    fn load(path: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the library is libpmix, whose initialisers need nothing of us, and each type is
        // that of the symbol in pmix.h. It is never unloaded, so the pointers stay valid. Its
        // plug-ins look its symbols up globally.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                abort: *library.get(b"PMIx_Abort\0")?,
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence_nb\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
            })
        }
    }
}

/// What the library may read until a fence calls back.
struct Fence {
    everyone: Proc,
    collect: Info,
    done: Sender<Status>,
}

/// # Safety
/// `fence` comes from `Box::<Fence>::into_raw` and is used by nobody afterwards.
unsafe extern "C" fn fence_done(status: Status, fence: *mut c_void) {
    // SAFETY: the caller's promise.
    let fence = unsafe { Box::from_raw(fence.cast::<Fence>()) };
    let _ = fence.done.send(status);
}

/// An initialised PMIx client.
#[derive(Clone)]
pub(super) struct Client {
    calls: Calls,
    me: Proc,
}

impl Client {
    pub(super) fn connect(path: &str) -> Result<Self> {
        /// A `PMIx_Init` that finds no server fails, and yet leaves the library set up for a job of
        /// one. The next call would succeed, in that job.
        static FAILURE: OnceLock<BootstrapError> = OnceLock::new();
        if let Some(failure) = FAILURE.get() {
            return Err(failure.clone());
        }
        let calls = Calls::load(path).map_err(|error| BootstrapError::NoPmixLibrary {
            cause: error.to_string(),
        })?;
        let mut me = Proc {
            namespace: [0; 256],
            rank: 0,
        };
        // SAFETY: `me` is writable, and an empty list of directives may be null.
        let init = || unsafe { (calls.init)(&mut me, ptr::null_mut(), 0) };
        // The library starts a thread.
        let status = with_signals_blocked(init);
        let client = Self { calls, me };
        match client.check("PMIx_Init", status) {
            Ok(()) => Ok(client),
            Err(failure) => Err(FAILURE.get_or_init(|| no_server(failure)).clone()),
        }
    }

    pub(super) fn rank(&self) -> u32 {
        self.me.rank
    }

    pub(super) fn job_size(&self) -> Result<u32> {
        let value = self.get(EVERY_RANK, c"pmix.job.size", UINT32, &[])?;
        // SAFETY: `get` checked which member is set.
        Ok(unsafe { value.uint32 })
    }

    /// The job's ranks on this host, or none if the launcher does not say.
    pub(super) fn local_ranks(&self) -> Vec<usize> {
        let value = self.get(EVERY_RANK, c"pmix.lpeers", STRING, &[]);
        // SAFETY: `get` checked which member is set.
        let list = value.map_or(ptr::null_mut(), |value| unsafe { value.string });
        if list.is_null() {
            return Vec::new();
        }
        // SAFETY: it is a C string from `malloc`, and belongs to the caller.
        unsafe {
            let text = CStr::from_ptr(list).to_string_lossy().into_owned();
            libc::free(list.cast());
            text.split(',').filter_map(|it| it.parse().ok()).collect()
        }
    }

    /// The value, if the server of this host has it now.
    pub(super) fn published(&self, rank: u32, key: &CStr) -> Option<Vec<u8>> {
        (self.fetch_with(rank, key, &[Info::flag(b"pmix.immediate")])).ok()
    }

    pub(super) fn has_published(&self, rank: u32, key: &CStr) -> bool {
        self.published(rank, key).is_some()
    }

    pub(super) fn publish(&self, key: &CStr, bytes: &[u8]) -> Result<()> {
        let mut value = Value::empty(BYTE_OBJECT);
        value.data.object = ByteObject {
            bytes: bytes.as_ptr().cast_mut(),
            size: bytes.len(),
        };
        // SAFETY: the call only reads key and value, and has copied them when it returns.
        let status = unsafe { (self.calls.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value) };
        self.check("PMIx_Put", status)?;
        // SAFETY: the library is initialised.
        self.check("PMIx_Commit", unsafe { (self.calls.commit)() })
    }

    pub(super) fn fetch(&self, rank: u32, key: &CStr) -> Result<Vec<u8>> {
        self.fetch_with(rank, key, &[])
    }

    fn fetch_with(&self, rank: u32, key: &CStr, directives: &[Info]) -> Result<Vec<u8>> {
        let value = self.get(rank, key, BYTE_OBJECT, directives)?;
        // SAFETY: `get` checked which member is set. Its bytes are `size` long, come from
        // `malloc` and belong to the caller.
        unsafe {
            let ByteObject { bytes, size } = value.object;
            if bytes.is_null() {
                return Ok(Vec::new());
            }
            let copy = std::slice::from_raw_parts(bytes, size).to_vec();
            libc::free(bytes.cast());
            Ok(copy)
        }
    }

    fn get(&self, rank: u32, key: &CStr, kind: u16, directives: &[Info]) -> Result<Data> {
        let owner = Proc { rank, ..self.me };
        let mut value: *mut Value = ptr::null_mut();
        let count = directives.len();
        let list = if count == 0 {
            ptr::null()
        } else {
            directives.as_ptr()
        };
        // SAFETY: every pointer is valid for the call, and an empty list of directives may be null.
        let status = unsafe { (self.calls.get)(&owner, key.as_ptr(), list, count, &mut value) };
        self.check(&format!("PMIx_Get of {key:?}"), status)?;
        if !value.is_null() {
            // SAFETY: a successful call hands over a value from `malloc`.
            let found = unsafe {
                let found = value.read();
                libc::free(value.cast());
                found
            };
            if found.kind == kind {
                return Ok(found.data);
            }
        }
        Err(fault(format!("{key:?} has a value of the wrong type")))
    }

    /// Starts a fence over the whole job, which collects what was published; its status arrives on
    /// the channel.
    pub(super) fn start_fence(&self) -> Receiver<Status> {
        let collect = Info::flag(b"pmix.collect");
        let (done, outcome) = mpsc::channel();
        let everyone = Proc {
            rank: EVERY_RANK,
            ..self.me
        };
        let fence = Box::into_raw(Box::new(Fence {
            everyone,
            collect,
            done,
        }));
        // SAFETY: `fence` lives until `fence_done`, which runs once: from the library if the call
        // answers SUCCESS, and from here otherwise.
        unsafe {
            let (everyone, collect) = (&raw const (*fence).everyone, &raw const (*fence).collect);
            match (self.calls.fence)(everyone, 1, collect, 1, fence_done, fence.cast()) {
                SUCCESS => {}
                OPERATION_SUCCEEDED => fence_done(SUCCESS, fence.cast()),
                failure => fence_done(failure, fence.cast()),
            }
        }
        outcome
    }

    /// Asks the launcher to end the whole job.
    pub(super) fn abort(&self, exit_status: c_int) -> Result<()> {
        let message = c"a rank of this btl job has failed".as_ptr();
        // SAFETY: the message is a C string, and no list of processes means all of the job's.
        let status = unsafe { (self.calls.abort)(exit_status, message, ptr::null_mut(), 0) };
        self.check("PMIx_Abort", status)
    }

    pub(super) fn finalize(&self) -> Result<()> {
        // SAFETY: an empty list of directives may be null. Later calls would fail, harmlessly.
        let status = unsafe { (self.calls.finalize)(ptr::null(), 0) };
        self.check("PMIx_Finalize", status)
    }

    pub(super) fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the call returns a static C string for any status.
        let name = unsafe { CStr::from_ptr((self.calls.error_string)(status)) }.to_string_lossy();
        Err(fault(format!("{call} answered {name} ({status})")))
    }
}

fn fault(problem: String) -> BootstrapError {
    let protocol = "PMIx";
    BootstrapError::Protocol { protocol, problem }
}

fn no_server(failure: BootstrapError) -> BootstrapError {
    let names = std::env::vars_os().map(|(name, _)| printable(name.display()));
    let mut names = Vec::from_iter(names.filter(|name| name.starts_with("PMIX_")));
    names.sort();
    BootstrapError::NoPmixServer {
        cause: failure.to_string(),
        variables: names.join(", "),
    }
}
