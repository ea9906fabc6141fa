//! Devices, ports, protection domains and registrations.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use super::handle::{Handle, check, got_event, non_null, optional_function, set_nonblocking};
use super::sys;
use crate::verbs::*;

const LINK_LAYER_ETHERNET: u8 = 2;
const PORT_FLAG_GRH_REQUIRED: u8 = 1;
const FORK_UNNEEDED: c_uint = 2;

pub(super) fn prepare_for_fork() -> ForkSafety {
    let status = optional_function(c"ibv_is_fork_initialized").map(|function| {
        // SAFETY: this is the function's signature in verbs.h, and it has no preconditions.
        unsafe { mem::transmute::<NonNull<c_void>, unsafe extern "C" fn() -> c_uint>(function)() }
    });
    if status == Some(FORK_UNNEEDED) {
        return ForkSafety::Native;
    }
    // SAFETY: no preconditions. It fails if the process has already registered memory without it.
    match unsafe { sys::ibv_fork_init() } {
        0 => ForkSafety::PagesWithheld,
        _ => ForkSafety::Unprotected,
    }
}

/// Visits the devices while the list that keeps them valid is held.
fn with_devices<T>(visit: impl FnOnce(&[*mut sys::ibv_device]) -> T) -> Result<T> {
    let mut count: c_int = 0;
    // SAFETY: `count` is writable.
    match non_null(Call::GetDeviceList, || unsafe {
        sys::ibv_get_device_list(&mut count)
    }) {
        // The kernel has no RDMA support, or libibverbs is not installed.
        Err(error) if matches!(error.errno(), libc::ENOSYS | libc::EOPNOTSUPP) => Ok(visit(&[])),
        Err(error) => Err(error),
        // SAFETY: the list holds `count` devices, and is freed once, after its last use.
        Ok(list) => unsafe {
            let result = visit(std::slice::from_raw_parts(list.as_ptr(), count as usize));
            sys::ibv_free_device_list(list.as_ptr());
            Ok(result)
        },
    }
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// # Safety
///
/// `device` must be listed or open.
pub(super) unsafe fn name_of(device: *mut sys::ibv_device) -> String {
    // SAFETY: the caller vouches for the device, whose name never changes.
    text(unsafe { &(*device).name })
}

/// # Safety
///
/// `device` must be listed or open.
unsafe fn sysfs_of(device: *mut sys::ibv_device) -> PathBuf {
    // SAFETY: the caller vouches for the device, whose path never changes.
    text(unsafe { &(*device).ibdev_path }).into()
}

pub(super) fn list() -> Result<Vec<DeviceInfo>> {
    // SAFETY: every device is listed for the length of the visit.
    let describe = |&device: &*mut sys::ibv_device| unsafe {
        let cores = std::fs::read_to_string(sysfs_of(device).join("device/local_cpulist"));
        DeviceInfo {
            name: name_of(device),
            guid: u64::from_be(sys::ibv_get_device_guid(device)),
            infiniband_transport: (*device).transport_type
                == sys::ibv_transport_type::IBV_TRANSPORT_IB,
            near_cores: cores
                .ok()
                .and_then(|list| parse_core_list(&list))
                .unwrap_or_default(),
        }
    };
    with_devices(|devices| devices.iter().map(describe).collect())
}

/// Reads the kernel's notation for a set of cores, such as `0-3,8`.
fn parse_core_list(list: &str) -> Option<Vec<usize>> {
    let mut cores = Vec::new();
    for part in list.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cores.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(cores)
}

/// An open device.
pub struct Context(pub(super) Arc<Handle<sys::ibv_context>>);

impl Pollable for Context {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the context keeps its descriptor open for as long as it lives.
        Some(unsafe { BorrowedFd::borrow_raw((*self.0.raw()).async_fd) })
    }
}

impl Context {
    pub(super) fn open(name: &str) -> Result<Self> {
        // SAFETY: the devices are listed during the visit, and an open one outlives the list.
        let context = Self(with_devices(|devices| unsafe {
            let device = devices.iter().find(|&&device| name_of(device) == name);
            let device = *device.ok_or(Error::new(Call::OpenDevice, libc::ENODEV))?;
            Handle::new(
                Call::OpenDevice,
                || sys::ibv_open_device(device),
                sys::ibv_close_device,
                vec![],
            )
        })??);
        context
            .fd()
            .map_or(Ok(()), |fd| set_nonblocking(Call::OpenDevice, fd))?;
        Ok(context)
    }

    pub(super) fn limits(&self) -> Result<DeviceLimits> {
        // SAFETY: the struct holds only integers.
        let mut attr: sys::ibv_device_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open and `attr` is writable.
        check(Call::QueryDevice, unsafe {
            sys::ibv_query_device(self.0.raw(), &mut attr)
        })?;
        let count = |value: c_int| value.max(0) as u32;
        let small = |value: c_int| value.clamp(0, u8::MAX.into()) as u8;
        // SAFETY: an open context keeps its device.
        let parent = unsafe { sysfs_of((*self.0.raw()).device) }.join("device/driver");
        let parent = std::fs::read_link(parent).unwrap_or_default();
        let parent = parent.file_name().unwrap_or_default().to_string_lossy();
        Ok(DeviceLimits {
            driver: Driver::identify(&parent, attr.vendor_id),
            ports: attr.phys_port_cnt,
            max_cqe: count(attr.max_cqe),
            max_qp: count(attr.max_qp),
            max_qp_wr: count(attr.max_qp_wr),
            max_srq: count(attr.max_srq),
            max_srq_wr: count(attr.max_srq_wr),
            max_mr: count(attr.max_mr),
            max_mr_size: attr.max_mr_size,
            max_reads_in: small(attr.max_qp_rd_atom),
            max_reads_out: small(attr.max_qp_init_rd_atom),
            atomics: match attr.atomic_cap {
                sys::ibv_atomic_cap::IBV_ATOMIC_HCA => Atomics::Device,
                sys::ibv_atomic_cap::IBV_ATOMIC_GLOB => Atomics::Global,
                _ => Atomics::None,
            },
        })
    }

    fn port_attr(&self, port: PortNumber) -> Result<sys::ibv_port_attr> {
        #[cfg(feature = "rdma-sys")]
        use sys::___ibv_query_port as query_port;
        #[cfg(not(feature = "rdma-sys"))]
        use sys::ibv_query_port as query_port;
        // Zeroed, because the bindings may fill only the fields that old libraries know.
        // SAFETY: the struct holds only integers.
        let mut attr: sys::ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open and `attr` is writable.
        check(Call::QueryPort, unsafe {
            query_port(self.0.raw(), port.0, &mut attr)
        })?;
        Ok(attr)
    }

    pub(super) fn port(&self, port: PortNumber) -> Result<PortInfo> {
        use sys::ibv_port_state::*;
        let attr = self.port_attr(port)?;
        Ok(PortInfo {
            state: match attr.state {
                IBV_PORT_INIT => PortState::Init,
                IBV_PORT_ARMED => PortState::Armed,
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                _ => PortState::Down,
            },
            // Drivers from before RoCE leave the link layer unspecified.
            link_layer: match attr.link_layer {
                LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            lid: Lid(attr.lid),
            needs_global_route: attr.link_layer == LINK_LAYER_ETHERNET
                || attr.flags & PORT_FLAG_GRH_REQUIRED != 0,
            active_mtu: mtu(attr.active_mtu),
            max_mtu: mtu(attr.max_mtu),
            max_message: attr.max_msg_sz,
            megabits: megabits(attr.active_width, attr.active_speed),
        })
    }

    /// The device's folder in sysfs.
    pub(super) fn sysfs(&self) -> PathBuf {
        // SAFETY: an open context keeps its device.
        unsafe { sysfs_of((*self.0.raw()).device) }
    }

    pub(super) fn gids(&self, port: PortNumber) -> Result<Vec<GidEntry>> {
        let attr = self.port_attr(port)?;
        let types = self.sysfs().join(format!("ports/{port}/gid_attrs/types"));
        let mut entries = Vec::new();
        // A path names its source GID in 8 bits, so later entries are of no use.
        for index in (0..=u8::MAX).take_while(|&index| c_int::from(index) < attr.gid_tbl_len) {
            let mut raw = sys::ibv_gid { raw: [0; 16] };
            // SAFETY: the context is open and `raw` is writable.
            let code = unsafe { sys::ibv_query_gid(self.0.raw(), port.0, index.into(), &mut raw) };
            match check(Call::QueryGid, code) {
                // The entry is empty, or belongs to another network namespace.
                Err(error)
                    if matches!(error.errno(), libc::ENODATA | libc::ENOENT | libc::EINVAL) =>
                {
                    continue;
                }
                outcome => outcome?,
            }
            // SAFETY: both forms of the union are 16 plain bytes.
            let gid = Gid(unsafe { raw.raw });
            if gid.0[8..] == [0; 8] && matches!(gid.subnet_prefix() >> 48, 0 | 0xfe80) {
                continue;
            }
            // Kernels without this file have only the first version of RoCE.
            let kind = match std::fs::read_to_string(types.join(index.to_string())) {
                _ if attr.link_layer != LINK_LAYER_ETHERNET => GidKind::InfiniBand,
                Ok(kind) if kind.trim() == "RoCE v2" => GidKind::RoceV2,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(Error::new(
                        Call::QueryGid,
                        error.raw_os_error().unwrap_or_default(),
                    ));
                }
                _ => GidKind::RoceV1,
            };
            entries.push(GidEntry { index, gid, kind });
        }
        Ok(entries)
    }

    pub(super) fn pkeys(&self, port: PortNumber) -> Result<Vec<Pkey>> {
        let read = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open and `key` is writable.
            check(Call::QueryPkey, unsafe {
                sys::ibv_query_pkey(self.0.raw(), port.0, index.into(), &mut key)
            })?;
            Ok(Pkey(u16::from_be(key)))
        };
        (0..self.port_attr(port)?.pkey_tbl_len).map(read).collect()
    }

    pub(super) fn next_event(&self) -> Result<Option<AsyncEvent>> {
        // Never made into a value: newer libraries send event types that the binding's enum lacks.
        let mut storage = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let raw = storage.as_mut_ptr();
        // SAFETY: the context is open and `raw` is writable.
        if !got_event(Call::GetAsyncEvent, unsafe {
            sys::ibv_get_async_event(self.0.raw(), raw)
        })? {
            return Ok(None);
        }
        // SAFETY: the event's type says which member of the union is set, and the object it names
        // cannot be destroyed until the event is acknowledged.
        unsafe {
            let element = &(*raw).element;
            let qp = || QpNumber((*element.qp).qp_num);
            let srq = || SrqTag((*element.srq).srq_context.addr() as u32);
            let port = || PortNumber(element.port_num as u8);
            // The values of `enum ibv_event_type`.
            let event = match (&raw const (*raw).event_type).cast::<u32>().read() {
                0 => AsyncEvent::CqError(CqTag((*element.cq).cq_context.addr() as u32)),
                1 => AsyncEvent::QpFatal(qp()),
                2 => AsyncEvent::QpRequestError(qp()),
                3 => AsyncEvent::QpAccessError(qp()),
                8 => AsyncEvent::DeviceFatal,
                9 => AsyncEvent::PortActive(port()),
                10 => AsyncEvent::PortDown(port()),
                11..=13 | 17 | 18 => AsyncEvent::PortChanged(port()),
                14 => AsyncEvent::SrqError(srq()),
                15 => AsyncEvent::SrqLimit(srq()),
                16 => AsyncEvent::LastReceiveReached(qp()),
                other => AsyncEvent::Other(other),
            };
            sys::ibv_ack_async_event(raw);
            Ok(Some(event))
        }
    }
}

/// An unknown code counts as the size that every port supports.
pub(super) fn mtu(code: sys::ibv_mtu::Type) -> Mtu {
    u8::try_from(code)
        .ok()
        .and_then(Mtu::from_code)
        .unwrap_or(Mtu::B256)
}

fn megabits(width: u8, speed: u8) -> u32 {
    let lanes = match width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    lanes
        * match speed {
            1 => 2_500,
            2 => 5_000,
            4 | 8 => 10_000,
            16 => 14_000,
            32 => 25_000,
            64 => 50_000,
            128 => 100_000,
            _ => 0,
        }
}

/// A protection domain.
pub struct Pd(pub(super) Arc<Handle<sys::ibv_pd>>);

impl Pd {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let parents = vec![context.0.clone() as _];
        // SAFETY: the context is open, and the new domain has no other owner.
        unsafe {
            Handle::new(
                Call::AllocPd,
                || sys::ibv_alloc_pd(context.0.raw()),
                sys::ibv_dealloc_pd,
                parents,
            )
        }
        .map(Self)
    }
}

/// Registered memory.
pub struct Mr {
    _handle: Arc<Handle<sys::ibv_mr>>,
    local: LocalKey,
    remote: RemoteKey,
}

impl Mr {
    /// # Safety
    ///
    /// As for [`Verbs::register`].
    pub(super) unsafe fn new(pd: &Pd, start: *mut u8, len: usize, access: Access) -> Result<Self> {
        // SAFETY: the domain is live, the caller vouches for the memory, and the new registration
        // has no other owner.
        unsafe {
            let register = |access: Access| {
                let call =
                    || sys::ibv_reg_mr(pd.0.raw(), start.cast(), len, access.bits() as c_int);
                Handle::new(Call::RegMr, call, sys::ibv_dereg_mr, vec![pd.0.clone()])
            };
            // Most drivers without relaxed ordering ignore the flag, but some refuse it.
            let is_refusal =
                |error: &Error| matches!(error.errno(), libc::EINVAL | libc::EOPNOTSUPP);
            let handle = match register(access) {
                Err(error) if is_refusal(&error) => register(access.without(Access::RELAXED)),
                outcome => outcome,
            }?;
            let (local, remote) = (
                LocalKey((*handle.raw()).lkey),
                RemoteKey((*handle.raw()).rkey),
            );
            Ok(Self {
                _handle: handle,
                local,
                remote,
            })
        }
    }
}

impl MemoryRegion for Mr {
    #[inline]
    fn local_key(&self) -> LocalKey {
        self.local
    }

    #[inline]
    fn remote_key(&self) -> RemoteKey {
        self.remote
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_core_lists() {
        assert_eq!(
            parse_core_list("0-2,8,10-11\n"),
            Some(vec![0, 1, 2, 8, 10, 11])
        );
        assert_eq!(parse_core_list("\n"), None);
    }

    #[test]
    fn access_bits_are_the_librarys() {
        use sys::ibv_access_flags as flags;
        assert_eq!(Access::LOCAL_WRITE.bits(), flags::IBV_ACCESS_LOCAL_WRITE.0);
        assert_eq!(
            Access::REMOTE_WRITE.bits(),
            flags::IBV_ACCESS_REMOTE_WRITE.0
        );
        assert_eq!(Access::REMOTE_READ.bits(), flags::IBV_ACCESS_REMOTE_READ.0);
        assert_eq!(
            Access::REMOTE_ATOMIC.bits(),
            flags::IBV_ACCESS_REMOTE_ATOMIC.0
        );
    }
}
