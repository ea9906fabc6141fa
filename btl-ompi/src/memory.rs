//! Registration: what a handle holds, and when it needs a region or Open MPI's cache.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use btl::{Access, Buffer, Region, RegionKey};
use rustix::process::{Resource, getrlimit};

use crate::host::{self, Code, EndpointId, Module};
use crate::state::STATE;

/// `MCA_BTL_REG_FLAG_*`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct Rights(u32);

impl Rights {
    const LOCAL_WRITE: Self = Self(1);
    const REMOTE_READ: Self = Self(2);
    const REMOTE_WRITE: Self = Self(4);
    const REMOTE_ATOMIC: Self = Self(8);
    /// What ob1 asks for a receive buffer. Peers would write it only if a get were refused.
    const RECEIVE: Self = Self(Self::LOCAL_WRITE.0 | Self::REMOTE_WRITE.0);

    fn remote(self) -> Option<Access> {
        let all = [
            (Self::REMOTE_READ, Access::READ),
            (Self::REMOTE_WRITE, Access::WRITE),
            (Self::REMOTE_ATOMIC, Access::ATOMIC),
        ];
        let given = all.into_iter().filter(|it| self.0 & it.0.0 != 0);
        given.map(|it| it.1).reduce(|a, b| a | b)
    }

    fn local(self) -> Access {
        match self.0 & !Self::REMOTE_READ.0 {
            0 => Access::READ,
            _ => Access::ALL,
        }
    }
}

/// The part of a handle that Open MPI copies to peers, at any alignment.
#[repr(C)]
pub(crate) struct RemoteHandle {
    /// The address at which the region starts.
    base: [u8; 8],
    /// It is 0 if there is no region, and the owner sends the bytes on request.
    key_len: u8,
    key: [u8; 247],
}

impl RemoteHandle {
    const NO_KEY: Self = Self {
        base: [0; 8],
        key_len: 0,
        key: [0; 247],
    };

    fn of(base: *mut u8, region: &Region) -> Option<Self> {
        let (key, mut handle) = (region.key().to_bytes(), Self::NO_KEY);
        handle.key.get_mut(..key.len())?.copy_from_slice(&key);
        handle.key_len = key.len() as u8;
        handle.base = (base.addr() as u64).to_le_bytes();
        Some(handle)
    }

    pub(crate) fn has_key(&self) -> bool {
        self.key_len > 0
    }

    /// The region's key, and the offset of `address` in it.
    pub(crate) fn locate(&self, address: u64) -> Option<(RegionKey, u64)> {
        let key = RegionKey::from_bytes(self.key.get(..self.key_len.into())?).ok()?;
        Some((key, address.checked_sub(u64::from_le_bytes(self.base))?))
    }
}

#[repr(C)]
pub(crate) struct Handle {
    remote: RemoteHandle,
    base: *mut u8,
    memory: Buffer,
    region: Option<Region>,
    /// The cache's entry, if the handle is in one.
    entry: AtomicPtr<c_void>,
}

/// The handle of memory that needs neither a device nor a region.
static UNREGISTERED: RemoteHandle = RemoteHandle::NO_KEY;

/// The bytes that the cache's entries cover.
static CACHED: AtomicU64 = AtomicU64::new(0);

impl Handle {
    /// # Safety
    ///
    /// The memory must be the program's, with these rights, for as long as the handle is used.
    unsafe fn new(base: *mut u8, len: usize, rights: Rights) -> Option<Box<Self>> {
        // A window does a short atomic on the word around it, which is on the same page.
        let before = base.addr() % 8;
        let (base, len) = (
            base.wrapping_sub(before),
            (len + before).next_multiple_of(8),
        );
        // SAFETY: the caller's promise. MPI's rules keep the program off bytes that are in a
        // transfer, and its windows are reached through no Rust reference.
        let (memory, view) = unsafe {
            let memory = Buffer::from_raw_parts(base, len, rights.local(), ());
            let view = memory.view(0..len)?;
            (memory, view)
        };
        let (remote, region) = match rights.remote() {
            Some(access) => {
                let region = STATE.lock().node.register_region(view, access).ok()?;
                (RemoteHandle::of(base, &region)?, Some(region))
            }
            None => (RemoteHandle::NO_KEY, None),
        };
        Some(Box::new(Self {
            remote,
            base,
            memory,
            region,
            entry: AtomicPtr::default(),
        }))
    }
}

/// The local side of a transfer. With a handle, a device registers the memory only once.
///
/// # Safety
///
/// The bytes must be the transfer's until it completes, and the handle null or live.
pub(crate) unsafe fn local(
    start: *mut u8,
    len: usize,
    handle: *const Handle,
    access: Access,
) -> Buffer {
    // SAFETY: the caller's promise.
    unsafe {
        let is_whole = !handle.is_null() && !ptr::addr_eq(handle, &UNREGISTERED);
        let view = is_whole.then_some(handle).and_then(|handle| {
            let handle = &*handle;
            let offset = start.addr().checked_sub(handle.base.addr())?;
            handle.memory.view(offset..offset + len)
        });
        view.filter(|view| access == Access::READ || view.is_writable())
            .unwrap_or_else(|| Buffer::from_raw_parts(start, len, access, ()))
    }
}

/// # Safety
///
/// The memory must be the program's, with these rights, until the handle is deregistered.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_register_mem(
    _: *mut Module,
    peer: EndpointId,
    base: *mut u8,
    len: usize,
    rights: Rights,
) -> *const Handle {
    let mut state = STATE.lock();
    let (is_for_one, sizes) = (state.tables.endpoint(peer).is_some(), state.sizes(peer));
    let uses_device = sizes.map_or(state.uses_device, |it| it.is_device);
    drop(state);
    let rights = match rights {
        Rights::RECEIVE if is_for_one => Rights::LOCAL_WRITE,
        // It is one message's buffer, and its receiver asks for the bytes.
        Rights::REMOTE_READ
            if is_for_one && !uses_device && sizes.is_none_or(|it| len < it.read_from) =>
        {
            Rights(0)
        }
        rights => rights,
    };
    let mut cached = ptr::null_mut();
    // SAFETY: the caller's promise. The cache holds its entry's handle until the last release.
    unsafe {
        if !uses_device && rights.remote().is_none() {
            ptr::from_ref(&UNREGISTERED).cast()
        } else if uses_device
            && len > 0
            && let Some(entry) = host::rs_host_acquire(base, len, rights.0, &mut cached)
        {
            let handle: *const Handle = cached.cast();
            (*handle).entry.store(entry.as_ptr(), Ordering::Relaxed);
            handle
        } else {
            Handle::new(base, len, rights).map_or(ptr::null(), |it| Box::into_raw(it))
        }
    }
}

/// # Safety
///
/// The handle must be from [`rs_register_mem`], and not be used again.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_deregister_mem(_: *mut Module, handle: *mut Handle) -> Code {
    if ptr::addr_eq(handle, &UNREGISTERED) {
        return Code::SUCCESS;
    }
    // SAFETY: the caller's promise. A handle that has no entry is a box of the caller's alone.
    unsafe {
        if let Some(entry) = NonNull::new((*handle).entry.load(Ordering::Relaxed)) {
            host::rs_host_release(entry);
        } else if let Some(region) = Box::from_raw(handle).region {
            // A region that is handed back is dropped, which revokes it a little later.
            let _ = STATE.lock().node.revoke(region);
        }
    }
    Code::SUCCESS
}

/// Makes the handle of a new entry of the cache. On `None` the cache evicts its oldest entry and
/// asks again, until it has no unused one.
///
/// # Safety
///
/// As for [`rs_register_mem`]. The cache stops using an entry whose memory has been unmapped.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_cache_fill(
    base: *mut u8,
    len: usize,
    rights: Rights,
) -> Option<Box<Handle>> {
    // A device may pin an entry once as a region and once as a buffer, and connections need the rest.
    let budget = getrlimit(Resource::Memlock).current.map(|limit| limit / 4);
    let budget = budget.filter(|_| !rustix::process::geteuid().is_root());
    let cached = CACHED.load(Ordering::Relaxed);
    if cached > 0 && budget.is_some_and(|budget| cached + len as u64 > budget) {
        return None;
    }
    // SAFETY: the caller's promise.
    let handle = unsafe { Handle::new(base, len, rights) }?;
    CACHED.fetch_add(handle.memory.len() as u64, Ordering::Relaxed);
    Some(handle)
}

/// The cache holds its own lock, which a `free` under this module's may be waiting for. So the
/// region is only dropped, and the node revokes it before it registers another.
#[unsafe(no_mangle)]
extern "C" fn rs_cache_drop(handle: Box<Handle>) {
    CACHED.fetch_sub(handle.memory.len() as u64, Ordering::Relaxed);
}
